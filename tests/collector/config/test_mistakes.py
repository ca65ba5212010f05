import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tailgauge.config.loading import ConfigError, load_config
from tailgauge.model.config import Config

OBJECTIVE = '[[objective]]\nname = "a"\n'
LATENCY = OBJECTIVE + 'kind = "latency"\nmetric = "ttft"\n'
RATIO = OBJECTIVE + 'kind = "tail_ratio"\n'
UPTIME = OBJECTIVE + 'kind = "availability"\n'
CREDITS = UPTIME + "contractual = true\ncredits = [\n{ below_percent = 99, credit_percent = 10 },\n"
FLAGGED = '[[objective]]\nname = "tail-ratio"\n'
WINDOW = 'sla.zone = "Europe/Berlin"\n[[maintenance]]\nreason = "a"\n'
ONCE = WINDOW + "end = 2026-12-01T00:00:00\n"
WEEKLY = WINDOW + 'start = "02:00"\nend = "03:00"\n'
DESTINATION = '[[destination]]\nname = "on-call"\n'
MANAGER = DESTINATION + 'kind = "alertmanager"\nurl = "http://127.0.0.1:9093"\n'
ROUTE = MANAGER + '[[route]]\nto = "on-call"\n'

# The line that is to be named carries a "#!".
MISTAKES = [
    ("[server]\nprot = 1 #!", "server.prot is not a setting. Did you mean port?"),
    ("[server]\nport = 99999 #!", "from 0 to 65535"),
    ('[server]\ndashboard_url = "ftp://a" #!', "http or https"),
    ('[server]\ntrace_url = "https://jaeger.example/trace" #!', "with {trace_id} in it"),
    ('[server]\ntrace_url = "javascript:{trace_id}" #!', "http or https"),
    ('[server]\ndatabase_url = "mysql://a/b" #!', "postgresql://"),
    ("\nport = 1 #!", "Put it under [server]"),
    ("\n[[objectives]] #!", "Did you mean objective?"),
    ("\n[objective] #!", "[[objective]], with two brackets"),
    ("\n[[sla]] #!", "Write it as [sla]"),
    ('[sla]\nzone = "berlin" #!', 'Did you mean "Europe/Berlin"?'),
    ('[sla]\nzone = "../../x" #!', 'such as "UTC"'),
    ("[sla]\nmin_coverage_percent = 0.9 #!", "looks like a ratio. Write a percentage, such as 90."),
    ('\n[[objective]] #!\npreset = "chat"', "objective has no name"),
    ('\n[[objective]] #!\nname = "a"', "has no kind or preset"),
    (OBJECTIVE + 'kind = "Latancy" #!\nlimit = "1s"', 'Did you mean "latency"?'),
    (OBJECTIVE + 'preset = "mlperf-llama3-8b-server" #!', 'Did you mean "mlperf-llama3.1-8b-server"?'),
    (OBJECTIVE + 'preset = "chat"\nlimit = "1s" #!', "does not belong to a preset"),
    (UPTIME + 'preset = "chat" #!', "Remove one"),
    (UPTIME + "percentile = 99 #!", "this kind takes target_percent"),
    (UPTIME + "target_percent = 0.999 #!", "such as 99.9."),
    (UPTIME + "target_percent = 100 #!", "below 100"),
    (UPTIME + "target_percent = nan #!", "out of range"),
    (UPTIME + 'target_percent = "99.9%" #!', "no quotes or unit"),
    (UPTIME + 'period = "93d" #!', '"1d" to "92d"'),
    (UPTIME + 'period = "1m" #!', '"month"'),
    (UPTIME + 'period = "monthly" #!', 'Did you mean "month"?'),
    (UPTIME + "prompt_tokens_below = 2000 #!", "The nearest is 2048"),
    (UPTIME + "prompt_tokens_from = 512\nprompt_tokens_below = 512 #!", "leaves no prompts"),
    (UPTIME + "min_requests = true #!", "whole number"),
    (UPTIME + 'contractual = "yes" #!', "true or false"),
    (UPTIME + 'tenant = " " #!', "must be a name"),
    (UPTIME + "credits = [{ below_percent = 99, credit_percent = 10 }] #!", "Add contractual = true"),
    (CREDITS + "{ below_percent = 99.95, credit_percent = 5 }, #!\n]", "target of 99.9% or less"),
    (CREDITS + "{ below_percent = 95, credit_percent = 5 }, #!\n]", "Raise it to 10% or more"),
    (CREDITS + "{ below_percent = 99, credit_percent = 20 }, #!\n]", "the same in two tiers"),
    (CREDITS + "{ below_percent = 95, credit_percent = 0.25 }, #!\n]", "such as 25."),
    (LATENCY + "limit = 450 #!", "has no unit"),
    (LATENCY + 'limit = "450m" #!', "to 1h"),
    (LATENCY + 'limit = "1,5s" #!', "is not a duration"),
    (LATENCY + 'limt = "1s" #!', "Did you mean limit?"),
    (RATIO + 'metric = "ITL" #!', '"token_gap" for each pause between tokens, or "tpot"'),
    (RATIO + "limit = 1 #!", "must be above 1"),
    (RATIO + "base_percentile = 99 #!", "is not below percentile"),
    (RATIO + "percentile = 50 #!", "is not above base_percentile"),
    (RATIO + "confidence_percent = 95 #!", "does not belong to kind tail_ratio"),
    (OBJECTIVE + 'kind = "tokens_per_second"\nat_least = 0 #!', "must be above"),
    ('\n[[objective]] #!\nname = "a"\nkind = "goodput"', "has no ttft, tpot or e2e"),
    (UPTIME + '[[objective]]\nname = "a" #!\nkind = "availability"', "taken by the objective on line 1"),
    (OBJECTIVE + 'preset = "chat"\n[[objective]]\nname = "a-tpot" #!\nkind = "availability"', "on line 1"),
    (FLAGGED + 'kind = "availability" #!', "another name"),
    (FLAGGED + 'kind = "tail_ratio"\ndeployment = "chat" #!', "flagged for every deployment"),
    (FLAGGED + 'kind = "tail_ratio"\ntenant = "*" #!', "flagged for every deployment"),
    (ONCE + "start = 2026-03-29T02:30:00 #!", "does not exist in Europe/Berlin"),
    (ONCE + 'start = "2026-10-25 02:30" #!', "Add the offset, +02:00 or +01:00"),
    (ONCE + "start = 2026-11-01T00:00:30 #!", "whole minute"),
    (ONCE + "start = 2026-11-01 #!", "is not a date with a time"),
    (ONCE + "start = 0001-01-01T00:00:00+10:00 #!", "Check the year"),
    (WINDOW + "start = 2026-11-01T01:00:00\nend = 2026-11-01T00:00:00Z #!", "is not after start"),
    (WEEKLY + 'weekdays = [\n"sat",\n"sunn", #!\n]', 'Did you mean "sun"?'),
    (WEEKLY + 'weekday = ["sun"] #!', "Did you mean weekdays?"),
    (WEEKLY + "weekdays = [] #!", "is empty"),
    (WINDOW + 'weekdays = "sun"\nstart = "02:00"\nend = "25:00" #!', "is not a time of day"),
    (DESTINATION + 'kind = "pager_duty" #!\n[[route]]\nto = "on-call"', 'Did you mean "pagerduty"?'),
    ('\n[[destination]] #!\nname = "a"\nkind = "webhook"\nurl = "http://127.0.0.1"', "openssl rand"),
    ('\n[[destination]] #!\nname = "a"\nkind = "pagerduty"', "has no routing_key"),
    ('\n[[destination]] #!\nname = "a"\nkind = "slack"', "has no url"),
    (DESTINATION + 'kind = "alertmanager"\nurl = "127.0.0.1:9093" #!', "http or https"),
    (MANAGER + 'secret = { env = "A" } #!', "Use token"),
    (MANAGER + 'token = { env = "A", file = "b" } #!', "Remove one"),
    (MANAGER + 'token = { env = "$A" } #!', "with no $"),
    (MANAGER + 'token = { file = "." } #!', "other than a small file"),
    (MANAGER + MANAGER.replace('"on-call"', '"on-call" #!'), "taken by the destination on line 1"),
    (MANAGER + '[[route]]\nto = [\n"on-call",\n"oncall", #!\n]', 'Did you mean "on-call"?'),
    (ROUTE + 'match = { severty = "critical" } #!', "Did you mean severity?"),
    (ROUTE + '[route.match]\nseverity = "page" #!', 'Use "critical", "warning" or "notice"'),
    (ROUTE + 'match.alertname = "neighbour" #!', 'Did you mean "neighbor"?'),
    (ROUTE + 'match.tenant = "*" #!', "Leave the key out"),
    (ROUTE + 'group_by = ["nodes"] #!', 'Did you mean "node"?'),
    ('[alerts]\nagent_silent_after = "13h" #!', "from 1s to 12h"),
    ('[alerts.severity]\nfastburn = "off" #!', "Did you mean fast_burn?"),
    ("[alerts.severity]\nneighbor = false #!", '"off"'),
    ('\n[heartbeat] #!\ninterval = "1m"', "has no url"),
    ("[costs]\nper_kwh = -1 #!", "is negative"),
    (LATENCY + "limit = 450ms #!\n\n", "durations in straight double quotes"),
    (UPTIME + 'name = "b" #!\n', "given twice"),
    ('\nsla.issuer = "a #!\nsla.zone = "UTC"', "closing quote"),
    ("\nsla.issuer = '''a #!\n\nb\n", "closing quote"),
    ('\nreports.tenants = [ #!\n"a"\n\n', "list is not closed"),
    (MANAGER + 'token = { file = "C:\\secrets" } #!', "single quotes"),
    # Ways of writing TOML that a search for the key would get wrong.
    ('[sla]\nissuer = """\n[costs]\nzone = 1 \\"""\n"""""\nzone = 1 #!', "not a time zone"),
    ("[sla]\nissuer = '''\n# ''\nzone = \\'''\n# zone = 1\n'zone' = 1 #!", "not a time zone"),
    ('sla.issuer = "#=[\u2028{"\n\n "s\\u006ca" . "zone"=1 #!', "not a time zone"),
    ('reports = { weekly = true, tenants = [\n"a", # ]\n\n1, #!\n] }', "must be a name"),
    ('objective = [\n{name="a",preset="chat"},\n{name="b",preset="cat"} #!\n]', 'Did you mean "chat"?'),
    (
        f"{UPTIME}contractual = true\n[[objective.credits]]\nbelow_percent = 99\ncredit_percent = 5\n[sla]\n"
        '[[ objective ]]\nname = "b"\npreset = "chat"\ncontractual = true\n'
        "[[objective.credits]]\nbelow_percent = 99 #!\ncredit_percent = 5",
        "target of 95% or less",
    ),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_named_once_with_its_line_and_mend(mistakes, text, words):
    line = text[: text.index("#!")].count("\n") + 1

    for written in (text, text.replace("\n", "\r\n").encode("utf-16"), text.encode("utf-8-sig")):
        (mistake,) = mistakes(written)
        assert words in mistake.text
        assert mistake.line == line


def test_the_error_is_one_line_with_the_first_mistake_and_a_count(load, path):
    with pytest.raises(ConfigError) as raised:
        load("costs.per_kwh = true\nserver.agent = 7\nsla.zone = 1")

    assert [mistake.line for mistake in raised.value.mistakes] == [1, 2, 3]
    assert re.fullmatch(rf"{re.escape(str(path))}:1: costs.per_kwh .* 2 more mistakes\.", str(raised.value))


@pytest.mark.parametrize(
    ("raw", "line", "words"),
    [
        ('\n\nsla.issuer = "Müller"'.encode("cp1252"), 3, "Save it as UTF-8"),
        (b"a = " + b"[" * 5000, 1, "too deeply nested"),
        (b"a = " + b"1" * 5000, 1, "too long"),
    ],
    ids=["cp1252", "nested", "long"],
)
def test_a_file_that_cannot_be_parsed_is_a_mistake(mistakes, raw, line, words):
    assert [(mistake.line, words in mistake.text) for mistake in mistakes(raw)] == [(line, True)]


def test_a_missing_file_is_a_mistake_without_a_line(path):
    with pytest.raises(ConfigError, match=r"tailgauge\.toml: cannot read the file \(No such"):
        load_config(path)


VALUES = st.sampled_from(
    [
        *("0", "-1", "1e400", "nan", "9" * 400, "0.5", "true", "[]", "[[1], {}]", "[{}]", "{}", "02:00:00.5"),
        *(
            '""',
            '"*"',
            '"\\u0000"',
            '"~\\u0000"',
            '"0s"',
            '"http://["',
            '"tail-ratio"',
            '"goodput"',
            '"slack"',
        ),
        *("9999-12-31T23:59:00-23:00", "2026-01-01", '"2026-13-01T00:00"', "'''\n'''", '["a", "a"]'),
        *("{ env = [] }", '{ file = "" }', '{ file = "~nobody-here/a" }', f'{{ file = "{"a" * 300}" }}'),
    ]
)
EDITS = st.tuples(
    st.sampled_from(["value"] * 6 + ["drop", "move", "type"]), st.randoms(use_true_random=True), VALUES
)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=st.lists(EDITS, min_size=1, max_size=8), with_secrets=st.booleans())
def test_a_mutated_file_gives_a_config_or_mistakes_on_real_lines(load, full_example, edits, with_secrets):
    lines = [line for line in full_example.splitlines() if line and line[0] != "#"]
    for action, random, value in edits:
        at = random.randrange(len(lines))
        if action == "value":
            lines[at] = re.sub("= .*", lambda _, value=value: f"= {value}", lines[at], count=1)
        elif action == "type":
            column = random.randrange(len(lines[at]))
            lines[at] = lines[at][:column] + random.choice("\"'[]{}=,.#\\\r\nx0é") + lines[at][column + 1 :]
        elif action == "move":
            lines.insert(random.randrange(len(lines)), lines.pop(at))
        else:
            del lines[at]
    text = "\n".join(lines)

    try:
        assert isinstance(load(text, with_secrets), Config)
    except ConfigError as error:
        assert len(str(error).splitlines()) == 1
        for mistake in error.mistakes:
            assert mistake.line >= 1
            assert text.split("\n")[mistake.line - 1]
