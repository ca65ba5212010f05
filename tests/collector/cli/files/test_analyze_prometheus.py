"""Tests `tailgauge analyze` on a real Prometheus that holds a real capture, and on its saved replies."""

import json
from datetime import datetime

import httpx2
import pytest
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tailgauge.cli.prometheus.source import parse_history_range
from tailgauge.model.prometheus import parse_selector
from tailgauge.model.times import DAY_US, HOUR_US, TimeRange
from tailgauge.service.prometheus import client
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support.prometheus import (
    CAPTURE,
    Response,
    format_reply,
    load_reply,
    running_prometheus,
    serving_responses,
)
from tests.support.scraped_engines import ScrapedEngine, clip

START_SECONDS = 1_798_688_700
RANGE = ["--from=2026-12-31T03:44:00Z", "--to=2026-12-31T04:01:00Z"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), load_reply()) as url:
        yield url


@pytest.fixture(scope="module")
def saved_summary():
    return analyze_json(CAPTURE)


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)])


def analyze_json(*arguments):
    result = analyze("--json", *arguments)
    assert (result.exception, result.stderr) == (None, "")
    return json.loads(result.stdout)


def analyze_in_vain(*arguments):
    """Returns the message of a command that must fail and print nothing."""
    result = analyze(*arguments)
    assert isinstance(result.exception, TailgaugeError), result.output
    assert result.output == ""
    return str(result.exception)


def list_incidents(summary):
    return [
        (incident["cause"], datetime.fromisoformat(incident["start"]).timestamp() - START_SECONDS)
        for incident in summary["incidents"]
    ]


def test_the_burst_is_own_load_and_the_neighbor_is_not(url, saved_summary):
    summary = analyze_json(f"--prometheus={url}", *RANGE)

    assert list_incidents(summary) == [
        ("own_load", pytest.approx(520, abs=20)),
        ("unexplained", pytest.approx(710, abs=20)),
    ]
    assert list_incidents(saved_summary) == list_incidents(summary)
    assert [deployment["requests"] for deployment in summary["deployments"]] == [183]


@pytest.mark.long
@pytest.mark.parametrize("last", ["10m", "4h"])
def test_a_server_and_its_saved_reply_together_count_once(url, last):
    result = analyze("--json", CAPTURE, f"--prometheus={url}", f"--last={last}", RANGE[1])

    assert [deployment["requests"] for deployment in json.loads(result.stdout)["deployments"]] == [183]


@pytest.mark.long
def test_a_server_that_gives_up_at_any_query_gives_no_verdict(url, monkeypatch):
    monkeypatch.setattr(client, "_RETRY_DELAYS_SECONDS", ())
    allowed_count = 1000

    def forward(request):
        if len(requests) > allowed_count:
            return Response(500, b"out of memory")
        return Response(body=session.get(request.path).content)

    with (
        httpx2.Client(base_url=url, verify=False) as session,
        serving_responses(forward) as (proxy_url, requests),
    ):
        analyze_json(f"--prometheus={proxy_url}", *RANGE)
        for allowed_count in range(0, len(requests), 3):  # noqa: B007
            requests.clear()
            assert "HTTP 500: out of memory" in analyze_in_vain(
                f"--prometheus={proxy_url}", *RANGE, "--check"
            )


@pytest.mark.long
def test_an_agents_samples_of_the_same_engine_win_and_count_once():
    samples = CAPTURE.parents[1] / "vllm-cpu-jitter/samples.jsonl.gz"

    summary = analyze_json(CAPTURE, samples)

    assert [deployment["requests"] for deployment in summary["deployments"]] == [183]
    assert ("cpu_neighbor", pytest.approx(710, abs=5)) in list_incidents(summary)


def test_credentials_come_from_variables_and_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILGAUGE_TOKEN", "for-the-collector")
    monkeypatch.setenv("TAILGAUGE_PROMETHEUS_TOKEN", "for-prometheus")
    (tmp_path / "headers").write_text("X-Api-Key: key\r\n\r\n")

    with serving_responses(lambda _: Response()) as (url, requests):
        headers = ["--prometheus-header=X-Scope-OrgID: a", f"--prometheus-header=@{tmp_path / 'headers'}"]
        assert "has no series of vLLM" in analyze_in_vain(f"--prometheus={url}", "--last=1m", *headers)

    sent = [requests[0].headers[name] for name in ("Authorization", "X-Scope-OrgID", "X-Api-Key")]
    assert sent == ["Bearer for-prometheus", "a", "key"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give the files to read, or a Prometheus"),
        ([CAPTURE, "--last=1h"], "--last works only with --prometheus"),
        (["--prometheus=localhost:9090"], "give one such as http://"),
        (["--prometheus=x", "--last=7"], "--last must be a duration"),
        (["--prometheus=x", "--last=7d", RANGE[0]], "not both"),
        (["--prometheus=x", "--from=2026-12-31"], "with its zone"),
        (["--prometheus=x", "--from=2026-12-31T05:00:00Z", RANGE[1]], "before --to"),
        (["--prometheus=x", '--selector=a="b"} or {c="d"'], "a selector must be label matchers"),
        (["--prometheus=x", "--prometheus-header=Bearer abc"], "a header must be a name and a value"),
    ],
)
def test_wrong_flags_are_explained(arguments, words):
    assert words in analyze_in_vain(*arguments)


def test_last_counts_back_from_now_or_from_to():
    now_us = 1_798_761_600_000_000  # 2027-01-01T00:00:00Z

    assert parse_history_range("7d", None, None, now_us) == TimeRange(now_us - 7 * DAY_US, now_us)
    assert parse_history_range(None, None, None, now_us) == TimeRange(now_us - DAY_US, now_us)
    end_us = now_us - DAY_US
    assert parse_history_range("1h", None, "2026-12-31T00:00:00Z", now_us) == TimeRange(
        end_us - HOUR_US, end_us
    )


def test_a_selector_may_lack_its_braces_and_quotes():
    assert parse_selector('{a="x,}", b !~ "y\\"",}') == ('a="x,}"', 'b!~"y\\""')
    assert parse_selector("namespace=llm,pod=~chat-.*") == ("namespace=`llm`", "pod=~`chat-.*`")


@pytest.mark.long
def test_replies_that_overlap_and_are_indented_read_as_one(tmp_path, saved_summary):
    middle_ms = (START_SECONDS + 450) * 1000
    (tmp_path / "first").write_bytes(format_reply(clip(load_reply(), 0, middle_ms + 60_000)))
    second = json.loads(format_reply(clip(load_reply(), middle_ms, 2**50)))
    (tmp_path / "second").write_text(json.dumps(second, indent=2), encoding="utf-16")

    assert analyze_json(tmp_path / "second", tmp_path / "first") == saved_summary


def test_a_saved_reply_says_which_exporters_and_histograms_it_lacks(tmp_path):
    gauges_and_counters = [
        series for series in ScrapedEngine().run(9).series if "_seconds" not in series.name
    ]
    document = json.loads(format_reply(gauges_and_counters))
    native = [[1_790_000_115, {"count": "6", "sum": "1.5", "buckets": [[0, "0.1", "1", "6"]]}]]
    document["data"]["result"].append(
        {"metric": {"__name__": "vllm:time_to_first_token_seconds"}, "histograms": native}
    )
    (tmp_path / "reply.json").write_text(json.dumps(document))

    result = analyze("--check", tmp_path / "reply.json")

    assert result.exit_code == 3
    assert "always_scrape_classic_histograms" in result.stderr
    assert "Not found for any replica: a GPU exporter" in result.stdout


def test_engines_that_no_known_label_tells_apart_cannot_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("tailgauge.cli.files.analyze.choose_exit_code", lambda _: 0)  # The other one passes.
    engines = [ScrapedEngine(shard=str(count)).start().run(20, requests=count) for count in (6, 60)]
    (tmp_path / "reply.json").write_bytes(format_reply(engines[0].series + engines[1].series))

    result = analyze("--check", tmp_path / "reply.json")

    assert "several engines have the address 10.0.0.1:8000" in result.stderr
    assert (result.exit_code, "--check cannot pass" in result.stderr) == (3, True)


REPLY = format_reply(ScrapedEngine().run(9).series)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (REPLY[:-2000], "cut off"),
        (REPLY + b"\n" + REPLY[:-2000], "may be missing there"),
        (REPLY[:-1] + b',"isPartial":true}', "is partial"),
        (
            REPLY + b'\n{"status":"error","errorType":"timeout","error":"timed out"}',
            "is an error (timed out)",
        ),
        (REPLY.replace(b"vllm:", b"other_"), "without any series of vLLM"),
        (format_reply(ScrapedEngine().run(1).series), "for one moment"),
        (format_reply(ScrapedEngine().run(5, 3_600_000).series), "too far apart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_saved_reply_that_lacks_data_gives_no_verdict(content, words, tmp_path):
    (tmp_path / "reply.json").write_bytes(content)

    assert words in analyze_in_vain(tmp_path / "reply.json")


def save_range_query(url, step_seconds, path):
    parameters = {
        "query": '{job="vllm"}',
        "start": START_SECONDS,
        "end": START_SECONDS + 900,
        "step": step_seconds,
    }
    path.write_bytes(httpx2.get(f"{url}/api/v1/query_range", params=parameters, verify=False).content)
    return path


@pytest.mark.parametrize("step_seconds", [5, 10, 14, 20, 25, 40])
def test_a_range_query_whose_steps_distort_the_scrapes_is_refused(url, step_seconds, tmp_path):
    assert "query_range" in analyze_in_vain(save_range_query(url, step_seconds, tmp_path / "reply.json"))


@pytest.mark.long
@pytest.mark.parametrize("step_seconds", [15, 30])
def test_a_range_query_whose_steps_hold_whole_scrapes_is_read(url, step_seconds, tmp_path):
    summary = analyze_json(save_range_query(url, step_seconds, tmp_path / "reply.json"))

    assert [cause for cause, _ in list_incidents(summary)] == ["own_load", "unexplained"]
