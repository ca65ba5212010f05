"""Covers the summary of a deployment whose latency comes, wholly or in part, from its engines' metrics."""

import numpy as np
import pytest

from tailgauge.analysis.recording import analyze_recording
from tailgauge.cli.exit_codes import choose_exit_code
from tailgauge.cli.files.analyze import read_recording
from tailgauge.model.captions import describe_tail_verdict, label_tail_verdict
from tailgauge.model.latency.captions import format_percentile
from tailgauge.readers.input_file import FileOptions
from tailgauge_agent.shared import protocol
from tests.support.counted_requests import CountedEngine, make_calls
from tests.support.counted_requests import summarize_counted as summarize
from tests.support.payloads import write_lines

GATEWAY = {"host.name": "edge-1", protocol.VANTAGE_KEY: "gateway", protocol.SOURCE_KEY: "envoy"}


def test_metrics_alone_give_exact_counts_and_means_and_only_bounds_on_percentiles():
    deployment = summarize([CountedEngine()])

    assert (deployment.counted_from, deployment.requests, deployment.errors) == ("metrics", 1200, None)
    assert (deployment.ttft_seconds, deployment.jitter.p99_over_p50, deployment.exact) == (None, None, False)
    ttft = deployment.bounds.ttft_seconds
    assert (ttft.count, ttft.mean) == (1200, pytest.approx(0.2))
    assert format_percentile(ttft, "p99") == "100 to 250 ms"
    assert (label_tail_verdict(deployment, None), choose_exit_code([deployment.verdict])) == ("undecided", 3)
    assert "--custom-histogram-buckets" in deployment.jitter.next_step


def test_the_suggested_edges_lead_to_a_verdict():
    edges = summarize([CountedEngine()]).jitter.suggested_edges_seconds

    deployment = summarize([CountedEngine(edges_seconds={"token_gap": edges})])

    assert (deployment.verdict, deployment.jitter.next_step) == ("met", None)


def test_replicas_with_different_edges_are_added_up():
    fine = CountedEngine(node="gpu-08", edges_seconds={"token_gap": (0.019, 0.021)}, requests_per_second=6)

    gaps = summarize([CountedEngine(), fine]).bounds.token_gap_seconds

    assert gaps.count == 48_000
    assert [format_percentile(gaps, name) for name in ("p50", "p99")] == ["19 to 21 ms", "19 to 25 ms"]


def test_a_recording_without_histograms_gives_its_mean_gap():
    deployment = summarize([CountedEngine(edges_seconds={})])

    assert (deployment.verdict, deployment.jitter.next_step) == ("too_little_data", None)
    assert describe_tail_verdict(deployment).startswith("The mean token gap is 20.0 ms.")


def test_an_idle_engine_is_a_deployment_without_a_verdict():
    deployment = summarize([CountedEngine(requests_per_second=1e-9)])

    assert (deployment.counted_from, deployment.requests) == ("metrics", 0)
    assert deployment.verdict == "too_little_data"


@pytest.mark.parametrize(("ratio", "errors", "verdict"), [(0, 0, "too_little_data"), (0.1, 120, "breached")])
def test_failures_count_where_the_engine_counts_them(ratio, errors, verdict):
    deployment = summarize([CountedEngine(failing_ratio=ratio)])

    assert (deployment.requests, deployment.errors, deployment.verdict) == (1200, errors, verdict)


@pytest.mark.parametrize(("scrape_seconds", "first_scrape_second"), [(1, 0), (15, 7), (60, 41)])
@pytest.mark.parametrize("traced", [[(277, 999)], [(0, 203)], [(0, 130), (433, 999)], [(250, 290)]])
def test_each_request_counts_once_when_spans_start_or_stop(scrape_seconds, first_scrape_second, traced):
    engine = CountedEngine(scrape_seconds=scrape_seconds, first_scrape_second=first_scrape_second)

    deployment = summarize([engine], *(engine.make_spans(*period) for period in traced))

    assert deployment.counted_from == "both"
    # A scrape that straddles the change is divided in whole requests.
    assert deployment.requests == pytest.approx(1200, abs=2)
    assert deployment.bounds.ttft_seconds.count == pytest.approx(1200, abs=2)
    assert deployment.bounds.token_gap_seconds.count == 12_000
    assert deployment.ttft_seconds.count == deployment.requests - deployment.untraced_requests


@pytest.mark.parametrize(
    ("engine", "sampled_ratio"),
    [
        (CountedEngine(scrape_seconds=30, first_scrape_second=29), 1),
        (CountedEngine(), 0.1),
        (CountedEngine(seconds=6 * 3600, requests_per_second=0.05, scrape_seconds=60), 0.1),
    ],
)
def test_spans_keep_their_results_even_if_they_are_a_sample(engine, sampled_ratio):
    spans = engine.make_spans(sampled_ratio=sampled_ratio)

    with_metrics = summarize([engine], spans)

    assert with_metrics.model_dump(exclude={"bounds"}) == summarize([], spans).model_dump(exclude={"bounds"})
    assert with_metrics.bounds.ttft_seconds is None


def test_sampled_spans_carry_the_weight_of_the_requests_that_they_stand_for():
    busy = CountedEngine(requests_per_second=6)
    slow = CountedEngine(node="gpu-08", last_gap_seconds=0.5)

    tpot = summarize([busy, slow], busy.make_spans(sampled_ratio=0.1)).bounds.tpot_seconds

    assert [format_percentile(tpot, name) for name in ("p50", "p90")] == ["20.0 ms", "50 to 75 ms"]


@pytest.mark.parametrize(
    ("labels", "resource"),
    [
        ({}, None),
        ({"pod": "chat-0"}, {protocol.POD_KEY: "chat-0"}),
        ({"pod": "chat-0"}, {"host.name": "chat-0"}),
    ],
)
def test_spans_of_one_replica_leave_the_others_to_their_metrics(labels, resource):
    traced = CountedEngine(labels=labels)
    untraced = CountedEngine(node="gpu-08", labels={"pod": "chat-1"}, requests_per_second=1)

    deployment = summarize([traced, untraced], traced.make_spans(resource=resource))

    assert (deployment.requests, deployment.untraced_requests) == (1800, 600)


def test_an_engine_joins_the_deployment_that_its_spans_name():
    engine = CountedEngine(labels={"deployment": "prod/vllm", "pod": "vllm-0"})

    deployment = summarize([engine], engine.make_spans(300, resource={protocol.POD_KEY: "vllm-0"}))

    assert (deployment.name, deployment.requests) == ("chat", 1200)


def test_a_gateway_covers_every_engine_behind_it():
    engines = [CountedEngine(), CountedEngine(node="gpu-08")]
    ends = np.concatenate([engine.ends[engine.ends > 270] for engine in engines])

    deployment = summarize(engines, make_calls(ends, GATEWAY))

    assert (deployment.vantage, deployment.requests, deployment.untraced_requests) == ("gateway", 2400, 1080)


def test_a_canary_covers_nothing():
    canary = make_calls(range(1, 600, 10), GATEWAY | {protocol.SOURCE_KEY: protocol.CANARY_SOURCE})

    deployment = summarize([CountedEngine()], canary)

    assert (deployment.counted_from, deployment.requests) == ("metrics", 1200)
    assert [(view.source, view.requests) for view in deployment.views] == [("canary", 60)]


def test_gap_spans_without_request_spans_replace_only_the_gap_histogram():
    engine = CountedEngine()

    deployment = summarize([engine], engine.make_gap_spans())

    assert (deployment.requests, deployment.token_gap_seconds.count) == (1200, 12_000)
    assert (deployment.bounds.token_gap_seconds, deployment.verdict) == (None, "met")


@pytest.mark.parametrize("period", [(0, 200), (280, 600)])
@pytest.mark.parametrize("traces_requests", [True, False])
def test_each_gap_counts_once_when_gap_spans_start_or_stop_within_a_minute(period, traces_requests):
    engine = CountedEngine()
    request_spans = [engine.make_spans(*period)] if traces_requests else []

    deployment = summarize([engine], engine.make_gap_spans(*period), *request_spans)

    assert (deployment.requests, deployment.bounds.token_gap_seconds.count) == (1200, 12_000)


def test_the_gap_histogram_adds_a_sure_breach_that_tpot_hides():
    engine = CountedEngine(last_gap_seconds=0.06)

    deployment = summarize([engine], engine.make_spans())

    assert (deployment.jitter.basis, deployment.jitter.verdict) == ("tpot", "met")
    assert deployment.verdict == "breached"
    assert "so P99 is 2.00 to 7.50× P50" in describe_tail_verdict(deployment)


def test_one_engines_gaps_are_no_verdict_on_a_deployment_whose_others_are_not_read():
    engine = CountedEngine(last_gap_seconds=0.06)
    unread = CountedEngine(node="gpu-08", last_gap_seconds=0.06)

    deployment = summarize([engine], engine.make_spans(), unread.make_spans())

    assert (deployment.bounds.token_gap_seconds, deployment.verdict) == (None, "met")


def test_a_few_spans_cannot_meet_the_limit_for_requests_of_which_only_the_mean_is_known():
    engine = CountedEngine(edges_seconds={})

    deployment = summarize([engine], engine.make_spans(480))

    assert deployment.verdict == "too_little_data"
    assert "That leaves out 960 requests without spans." in describe_tail_verdict(deployment)


@pytest.mark.parametrize(("sampled_ratio", "errors"), [(1, 120), (0.1, None)])
def test_spans_that_cannot_report_failures_do_not_hide_those_that_the_engine_counted(sampled_ratio, errors):
    succeeding = CountedEngine(requests_per_second=1.8)

    deployment = summarize(
        [CountedEngine(failing_ratio=0.1)], succeeding.make_spans(sampled_ratio=sampled_ratio)
    )

    assert (deployment.counted_from, deployment.errors) == ("spans", errors)
    assert deployment.verdict == ("breached" if errors else "met")


def test_an_agent_wins_over_a_prometheus_that_reports_the_same_engine(tmp_path):
    watched = CountedEngine(labels={"pod": "chat-0"})
    scraped = CountedEngine(
        scrape_seconds=30, labels={"pod": "chat-0", "replica": "chat-0", "origin": "prometheus"}
    )
    scrapes = scraped.make_samples()
    for entry in scrapes["series"]:
        entry["id"] = entry["id"].replace("1:1", "10.0.0.7:8000")
    paths = [
        write_lines(tmp_path / "a.jsonl", [watched.make_samples(300)]),
        write_lines(tmp_path / "b.jsonl", [scrapes]),
    ]

    [deployment] = analyze_recording(*read_recording(paths, FileOptions())).deployments

    assert (deployment.requests, deployment.bounds.ttft_seconds.count) == (1200, 1200)


def test_a_request_that_a_prefill_and_a_decode_engine_count_is_one_request():
    prefill = CountedEngine(node="gpu-06", is_prefill=True, requests_per_second=5, failing_ratio=0.2)

    deployment = summarize([prefill, CountedEngine(), CountedEngine(node="gpu-08")])

    assert (deployment.requests, deployment.errors) == (3000, 600)
    assert (deployment.bounds.tpot_seconds.count, deployment.bounds.ttft_seconds) == (2400, None)


@pytest.mark.parametrize(
    ("other", "requests"),
    [
        (CountedEngine(node="gpu-08", is_prefill=True), 2400),
        (CountedEngine(node="gpu-08", labels={"model": "llama"}), 2400),
        (CountedEngine(node="gpu-08", first_scrape_second=660), 2400),
        (CountedEngine(node="gpu-08", requests_per_second=0.1), 1260),
    ],
    ids=["alike", "another model", "later", "few requests"],
)
def test_replies_of_one_token_count_unless_another_engine_goes_on_with_them(other, requests):
    deployment = summarize([CountedEngine(is_prefill=True), other])

    assert deployment.requests == deployment.bounds.ttft_seconds.count == requests
