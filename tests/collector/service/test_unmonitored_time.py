"""Time that nobody monitored must not count as good, live or in files."""

import json

import numpy as np
import pytest

from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.config.loading import load_config
from tailgauge.model.sla_report import Report
from tailgauge.reports.sla.formats import render
from tests.collector.reports.reading import Page, figure, frame, pdf_pages, records, workbook
from tests.support.compliance import FAILED, unix, write_config
from tests.support.payloads import document, read_batches, read_spans, span, write_lines
from tests.support.programs import run
from tests.support.timelines import (
    CONTRACT,
    DAY,
    HOUR,
    MONDAY,
    agent_samples,
    deliver,
    get_report,
    minutes,
    rfc3339,
    rows_of,
    traffic,
)

# Six hours at 99% allow for 3.6 minutes, so every gap that can be seen uses up the budget. 90% allow for 36.
END = 6 * HOUR
TOGETHER = CONTRACT.split("credits")[0] + 'percentile = 90\ntenant = "acme"\n'  # On all deployments.
GAP = (100, 190)
SUCCEEDED = {"status": {"code": 1}}
IDLE = {"requests_running": 0, "requests_finished_per_second": 0}
MAINTENANCE = f'maintenance = [{{ reason = "Driver", start = {rfc3339(100)}, end = {rfc3339(180)} }}]\n'


def steady(*gaps, start=0, end=END, every=0.5, tenant="acme", **more):
    return traffic(minutes(start, end, every, gaps), tenant=tenant, **more)


def canary(**more):
    return traffic(minutes(0, END, 5), source="canary", **more)


# Each has the payloads, the verdict, and the periods that the report lists.
SCENARIOS = {
    "no gap": (lambda: [steady()], "met", []),
    "a gap that touches no whole hour": (lambda: [steady((70, 115))], "too_little_data", [(70, 115)]),
    "a gap within the budget": (lambda: [steady((70, 90))], "met", [(70, 90)]),
    "many small gaps": (
        lambda: [steady(*((start, start + 8) for start in range(40, 340, 50)))],
        "too_little_data",
        [(start, start + 8) for start in range(40, 340, 50)],
    ),
    "a crash loop": (
        lambda: [steady(*((start, start + 8) for start in range(100, 260, 16)), every=0.2)],
        "too_little_data",
        [(start, start + 8) for start in range(100, 260, 16)],
    ),
    "a gap within the budget, but not within what is left of it": (
        lambda: [steady((70, 90)), steady(start=200, end=260, every=1, ttft=5.0)],
        "too_little_data",
        [(70, 90)],
    ),
    "a breach beside a gap": (lambda: [steady(GAP, ttft=5.0)], "breached", [GAP]),
    "an agent sees it idle": (lambda: [steady(GAP), agent_samples(*GAP, **IDLE)], "met", []),
    "an agent sees it idle, and it has no count": (
        lambda: [steady(GAP), agent_samples(*GAP, requests_running=0)],
        "met",
        [],
    ),
    "an agent is up and the engine is gone": (
        lambda: [steady(GAP), agent_samples(*GAP, "gpu", power_watts=60)],
        "too_little_data",
        [GAP],
    ),
    "the engine hangs": (
        lambda: [
            steady(GAP),
            agent_samples(*GAP, **IDLE | {"requests_running": 8, "output_tokens_per_second": 0}),
        ],
        "too_little_data",
        [GAP],
    ),
    "the engine works and sends no spans": (
        lambda: [steady(GAP), agent_samples(*GAP, requests_running=2, output_tokens_per_second=50)],
        "too_little_data",
        [GAP],
    ),
    "the engine counts requests that left no span": (
        lambda: [steady(GAP), agent_samples(*GAP, requests_finished_per_second=2 / 60)],
        "too_little_data",
        [GAP],
    ),
    "a third of the spans go missing for an hour, beside some slow requests": (
        lambda: [
            steady(),
            steady((60, 120), end=300, every=1),
            steady(start=300, every=1, ttft=5.0),
            agent_samples(0, END, requests_finished_per_second=3 / 60),
        ],
        "too_little_data",
        [],
    ),
    "a few spans are missing all the time": (
        lambda: [steady(every=0.2), agent_samples(0, END, requests_finished_per_second=5.4 / 60)],
        "met",
        [],
    ),
    "the engine counts a canary that goes past the tap": (
        lambda: [
            steady(source="tap", fields=SUCCEEDED),
            traffic(minutes(60, 120), source="canary", fields=SUCCEEDED),
            steady(start=300, end=325, source="tap", fields=SUCCEEDED, ttft=5.0),
            agent_samples(0, 60, requests_finished_per_second=2 / 60),
            agent_samples(60, 120, requests_finished_per_second=3 / 60),
            agent_samples(120, END, requests_finished_per_second=2 / 60),
        ],
        "met",
        [],
    ),
    "a canary gets answers": (lambda: [steady(GAP), canary()], "met", []),
    "a canary fails": (
        lambda: [steady(GAP), traffic(minutes(*GAP, 10), source="canary", fields=FAILED)],
        "too_little_data",
        [GAP],
    ),
    "the tap is silent while the engine serves": (
        lambda: [steady((70, 115), source="tap"), steady()],
        "too_little_data",
        [(70, 115)],
    ),
    "another deployment goes on": (
        lambda: [steady(GAP), steady(deployment="code")],
        "too_little_data",
        [GAP],
    ),
    "it stops while another goes on": (
        lambda: [steady(end=200), steady(deployment="code")],
        "too_little_data",
        [(200, END)],
    ),
    "a new deployment begins": (lambda: [steady(start=200), steady(deployment="code")], "met", []),
    "a new deployment replaces it": (
        lambda: [steady(end=200), steady(start=195, deployment="v2")],
        "met",
        [],
    ),
    "sparse and regular": (lambda: [steady(every=3)], "met", []),
}
QUICK = ("many small gaps", "an agent sees it idle", "the engine hangs")


@pytest.fixture
def collector_at(pages):
    def started(config, *payloads, minute=END + 10):
        watch = pages(config, MONDAY + 60 * minute)
        deliver(watch, *payloads)
        return watch

    return started


def periods_of(report):
    return [
        tuple((unix(period[edge]) - MONDAY) / 60 for edge in ("start", "end"))
        for period in report["unmonitored"]
    ]


def judge_files(folder, config, *payloads):
    terms = load_config(write_config(folder, config)).terms
    spans = read_spans(*(payload for payload in payloads if not isinstance(payload, dict)))
    samples = read_batches(*(payload for payload in payloads if isinstance(payload, dict)))
    standings = judge_recorded(terms, spans.requests(), samples.series())
    return [standing for standing in standings if standing.objective == "first-token"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_files_are_judged_by_what_was_monitored(tmp_path, name):
    make_payloads, verdict, _ = SCENARIOS[name]

    assert [standing.verdict for standing in judge_files(tmp_path, TOGETHER, *make_payloads())] == [verdict]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in SCENARIOS]
)
def test_a_report_is_judged_by_what_was_monitored(collector_at, name):
    make_payloads, verdict, periods = SCENARIOS[name]

    report = get_report(collector_at(TOGETHER, *make_payloads()), end=END)

    assert report["verdict"] == verdict
    assert periods_of(report) == periods


@pytest.mark.long
@pytest.mark.parametrize(
    ("payloads", "period", "before_monitoring"),
    [
        (lambda: [steady((0, 90), start=-30)], (0, 90), False),
        (lambda: [steady(start=90)], (0, 90), True),
        (lambda: [steady(end=270)], (270, END), False),
        (lambda: [steady(start=-200, end=0), steady(start=-200, deployment="code")], (0, END), False),
    ],
)
def test_a_gap_at_the_edge_of_a_finished_range_counts(collector_at, payloads, period, before_monitoring):
    report = get_report(collector_at(TOGETHER, *payloads()), end=END)

    assert report["verdict"] == "too_little_data"
    assert periods_of(report) == [period]
    assert report["unmonitored"][0]["before_monitoring"] is before_monitoring


def test_a_period_that_is_not_over_is_judged_from_the_first_request_until_now(collector_at):
    watch = collector_at(CONTRACT, steady(start=200), minute=END + 3)

    def current():
        return rows_of(watch.http.get("/api/v1/objectives").json())[0]

    assert (current()["verdict"], get_report(watch)["verdict"]) == ("met", "met")

    watch.now += 1800
    assert current()["verdict"] == "met"  # It is a new deployment, and may be on trial.

    watch.now += 1800
    watch.run("budgets")

    assert (current()["verdict"], get_report(watch)["verdict"]) == ("too_little_data",) * 2
    assert current()["budget"]["is_upper_bound"]
    assert current()["coverage"]["watched_ratio"] == pytest.approx(160 / 223)
    gauges = [line for line in watch.http.get("/metrics").text.splitlines() if "first-token" in line]
    assert [line[-3:] for line in gauges if 'verdict="met"' in line] == ["0.0"]
    assert not [line for line in gauges if "budget_left" in line]


def test_a_version_that_held_briefly_hides_no_gap(collector_at):
    watch = collector_at(CONTRACT, steady(end=END - 30), minute=END - 30)
    watch.configure(CONTRACT.replace('"1s"', '"2s"'))
    watch.now += 3600

    assert get_report(watch, end=END)["verdict"] == "too_little_data"


def test_maintenance_is_no_gap(collector_at):
    report = get_report(collector_at(MAINTENANCE + TOGETHER, steady(GAP)), end=END)

    assert (report["verdict"], periods_of(report)) == ("met", [(180, 190)])


def test_a_tenant_who_is_idle_while_others_are_served_is_monitored(collector_at):
    watch = collector_at(CONTRACT, steady(end=100), steady(tenant="globex"))

    report = get_report(watch, end=END, tenant="acme")

    assert (report["verdict"], report["unmonitored"]) == ("met", [])


def test_whole_hours_that_an_agent_accounts_for_hide_no_gap(collector_at):
    counted = agent_samples(0, END, requests_finished_per_second=2 / 60)

    report = get_report(collector_at(CONTRACT, steady((70, 80)), counted), end=END)

    assert rows_of(report)[0]["coverage"]["ratio"] > 0.95
    assert (report["verdict"], periods_of(report)) == ("too_little_data", [(70, 80)])


@pytest.mark.parametrize(
    "objective",
    [
        'kind = "availability"',
        'kind = "goodput"\nttft = "1s"\ntpot = "50ms"',
        'kind = "tokens_per_second"\nat_least = 10',
        'kind = "tail_ratio"\nmetric = "tpot"',
    ],
)
def test_a_gap_counts_for_every_kind_of_objective(tmp_path, objective):
    config = f'[[objective]]\nname = "first-token"\n{objective}\n'
    config += "target_percent = 99\n" * ("tail_ratio" not in objective)

    verdicts = [judge_files(tmp_path, config, steady(*gaps, source="tap"))[0].verdict for gaps in ([], [GAP])]

    assert verdicts == ["met", "too_little_data"]


@pytest.mark.parametrize(("by_day", "by_night"), [(0.1, 0.1), (1.5, 1.5), (3, 0.1)])
def test_pauses_that_are_normal_for_random_traffic_are_no_gaps(tmp_path, by_day, by_night):
    everything = minutes(0, 3 * DAY)
    rates = by_night + (by_day - by_night) * np.maximum(np.sin(everything / DAY * 2 * np.pi), 0)
    times = np.repeat(everything, np.random.default_rng(1).poisson(rates))

    [standing] = judge_files(tmp_path, CONTRACT, traffic(times))

    assert (standing.verdict, standing.coverage.watched_ratio) == ("met", 1)


@pytest.mark.parametrize(("gap_minutes", "verdict"), [(0, "met"), (200, "too_little_data")])
def test_pauses_between_conversations_are_no_gaps(tmp_path, gap_minutes, verdict):
    random = np.random.default_rng(3)
    starts = random.uniform(0, 3 * DAY, 6 * 72)
    times = np.concatenate(
        [start + random.exponential(0.7, random.integers(1, 8)).cumsum() for start in starts]
    )
    kept = times[(times < DAY) | (times >= DAY + gap_minutes)]

    [standing] = judge_files(tmp_path, CONTRACT, traffic(kept))

    assert standing.verdict == verdict
    assert standing.coverage.unmonitored_seconds / 60 == pytest.approx(gap_minutes, rel=0.25)


@pytest.mark.long
def test_analyze_does_not_pass_a_file_with_a_gap(tmp_path):
    spans = [span(MONDAY + 60 * minute) for minute in minutes(0, END, without=[GAP])]
    path = write_lines(tmp_path / "spans.jsonl", [document(spans)])

    done = run("tailgauge", "analyze", path, "--config", write_config(tmp_path, CONTRACT), "--check")

    assert done.returncode == 3
    assert "unmonitored for 90 min, from 14 Sep 01:40 UTC" in " ".join(done.stdout.split())


@pytest.mark.long
def test_every_format_lists_the_periods_and_an_older_report_still_opens(collector_at):
    document = get_report(collector_at(CONTRACT, steady(GAP)), end=END)
    report = Report.model_validate(document)

    assert [credit.state for credit in report.credits] == ["withheld"]
    for text in (Page(report).text, " ".join(pdf_pages(render(report, "pdf")))):
        assert "Unmonitored periods" in text
        assert all(part in text for part in ("01:40 UTC", "03:10 UTC", "1 h 30 min"))
    assert figure(frame(report), "unmonitored", "seconds")["value"].astype(float).tolist() == [5400]
    assert records(workbook(report)["Unmonitored"])[0]["Seconds"] == 5400

    del document["unmonitored"]
    assert "without a check for unmonitored" in Page(Report.model_validate_json(json.dumps(document))).text


@pytest.mark.long
def test_a_month_with_a_silent_gap_of_five_hours_is_not_met(collector_at):
    start, end = -13 * DAY, 17 * DAY
    gap = (610, 610 + 5 * HOUR)
    config = CONTRACT.split("kind")[0] + (
        'kind = "availability"\ntarget_percent = 99.5\ncontractual = true\nperiod = "month"\n'
        "credits = [{ below_percent = 99.5, credit_percent = 10 }]\n"
    )
    watch = collector_at(config, steady(gap, start=start, end=end, every=10, source="tap"), minute=end + 60)
    watch.run("counting")

    report = watch.http.get("/api/v1/report", params={"month": "2026-09"}).json()

    assert (report["verdict"], report["credits"][0]["state"]) == ("too_little_data", "withheld")
    assert periods_of(report) == [(gap[0] - 9, gap[1])]


@pytest.mark.parametrize(
    ("gaps", "slow_minutes", "state", "ending"),
    [
        ([], 10, "none", "not below any tier."),
        ([GAP], 10, "withheld", "Missing data could bring the credit to 25%."),
        (
            [GAP],
            20,
            "provisional",
            "Missing data could bring the credit to 25%. It is settled by the calendar week.",
        ),
    ],
)
def test_a_breach_owes_no_less_for_a_gap(collector_at, gaps, slow_minutes, state, ending):
    config = CONTRACT.replace("below_percent = 99", "below_percent = 95")
    watch = collector_at(config, steady(end=slow_minutes, ttft=5.0), steady(*gaps, start=slow_minutes))

    own, fleet = get_report(watch, end=END, tenant="acme"), get_report(watch, end=END)

    [credit] = own["credits"]
    assert (own["verdict"], credit["state"]) == ("breached", state)
    assert credit["reason"].endswith(ending)
    assert [one["state"] for one in fleet["credits"] if one["tenant"]] == [state] * bool(gaps)
