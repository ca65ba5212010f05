"""Covers the stored roll-ups of engines' metrics, which must give what files do however data arrives."""

import pytest

from tailgauge.model.times import HOUR_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.service.slo.status import compute_slo_statuses
from tailgauge.service.telemetry.deployment_catalog import load_catalog
from tailgauge_agent.shared import protocol
from tests.support.counted_requests import CountedEngine, make_calls, summarize_counted
from tests.support.payloads import T0

T0_US = T0 * SECOND_US
DAY_SECONDS = 86_400
GATEWAY = {"host.name": "edge-1", protocol.VANTAGE_KEY: "gateway", protocol.SOURCE_KEY: "envoy"}
OBJECTIVE = '[[objective]]\nname = "fast"\nkind = "latency"\nmetric = "ttft"\nlimit = "250ms"'
COMPARED_FIELDS = ("counted_from", "requests", "untraced_requests", "errors", "verdict")


def deliver(harness, *payloads):
    """Ingests batches of samples and exports of spans, and counts after each."""
    for payload in payloads:
        is_batch = isinstance(payload, dict)
        (harness.ingest.accept_samples if is_batch else harness.ingest.accept_traces)(payload)
        harness.run("counting")


def summarize(harness, time_range=PLAUSIBLE_TIMES, **filters):
    [deployment] = load_summary(harness.database, time_range, **filters).deployments
    return deployment


def find_status(harness):
    statuses = compute_slo_statuses(harness.database, harness.now_us()).objectives
    return next(status for status in statuses if status.objective == "fast")


def assert_same_figures(stored, recorded):
    for name in COMPARED_FIELDS:
        assert getattr(stored, name) == getattr(recorded, name), name
    for name, bounds in recorded.bounds:
        stored_bounds = getattr(stored.bounds, name)
        assert bool(stored_bounds) == bool(bounds), name
        if bounds:
            assert stored_bounds.mean == pytest.approx(bounds.mean, rel=1e-3)
            assert stored_bounds.model_dump(exclude="mean") == bounds.model_dump(exclude="mean")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_the_order_in_which_samples_and_spans_arrive_makes_no_difference(start, order):
    harness = start("", T0 + 9000)
    # The spans start just before the hour ends, so they change the rows of two hours.
    engine = CountedEngine(scrape_seconds=15, first_scrape_second=3307, failing_ratio=0)
    spans = engine.make_spans(3577)
    payloads = [engine.make_samples(end=3500), engine.make_samples(3500), spans]

    deliver(harness, *(payloads[index] for index in order))

    recorded = summarize_counted([engine], spans)
    assert recorded.counted_from == "both"
    assert_same_figures(summarize(harness), recorded)
    assert_same_figures(
        summarize(harness, TimeRange(T0_US + 3300 * SECOND_US, T0_US + 4000 * SECOND_US)), recorded
    )


def test_a_replay_changes_nothing(start, sql):
    harness = start("", T0 + 9000)
    engine = CountedEngine()
    payloads = [engine.make_samples(), engine.make_spans(0, 203)]
    queries = [
        f"SELECT * FROM engine_rollups_{step} ORDER BY start_time, is_traced" for step in ("minute", "hour")
    ]
    deliver(harness, *payloads)
    rows = list(map(sql, queries))

    deliver(harness, *payloads)

    assert list(map(len, rows)) == [11, 2]
    assert list(map(sql, queries)) == rows


def test_minutes_that_a_sample_of_spans_might_have_missed_go_to_metrics_once_the_spans_stay_away(start):
    harness = start("", T0 + 9000)
    engine = CountedEngine(seconds=900, requests_per_second=0.05)
    deliver(harness, engine.make_spans(0, 300), engine.make_samples(end=480))
    assert (summarize(harness).counted_from, summarize(harness).requests) == ("spans", 15)

    deliver(harness, engine.make_samples(480))

    assert (summarize(harness).counted_from, summarize(harness).requests) == ("both", 45)


def test_a_gateways_late_spans_replace_the_metrics_of_every_node(start):
    harness = start("", T0 + 9000)
    engines = [CountedEngine(), CountedEngine(node="gpu-08")]
    deliver(harness, *(engine.make_samples() for engine in engines))
    assert (summarize(harness).counted_from, summarize(harness).requests) == ("metrics", 2400)

    deliver(harness, make_calls([end for engine in engines for end in engine.ends], GATEWAY))

    assert (summarize(harness).counted_from, summarize(harness).requests) == ("spans", 2400)


def test_gap_spans_that_stop_leave_the_later_gaps_to_the_histogram(start):
    harness = start("", T0 + 9000)
    engine = CountedEngine()

    deliver(harness, engine.make_samples(), engine.make_gap_spans(0, 200))

    deployment = summarize(harness)
    assert (deployment.token_gap_seconds.count, deployment.bounds.token_gap_seconds.count) == (4000, 12_000)


def test_spans_from_the_node_of_a_scraped_engine_continue_its_deployment(start):
    harness = start("", T0 + 9000)
    engine = CountedEngine(labels={"deployment": "qwen", "replica": "gpu-07:8000", "origin": "prometheus"})

    deliver(harness, engine.make_samples(), engine.make_spans(300))

    deployment = summarize(harness)
    assert (deployment.name, deployment.requests, deployment.untraced_requests) == ("chat", 1200, 600)


def test_spans_that_passed_no_agent_cover_only_their_own_pod(start):
    harness = start("", T0 + 9000)
    traced = CountedEngine(labels={"pod": "chat-0"})
    untraced = CountedEngine(node="gpu-08", labels={"pod": "chat-1"}, requests_per_second=1)

    deliver(harness, untraced.make_samples(), traced.make_samples())
    deliver(harness, traced.make_spans(resource={"host.name": "chat-0"}))

    assert (summarize(harness).requests, summarize(harness).untraced_requests) == (1800, 600)


def test_ranges_that_follow_each_other_add_up_and_filters_apply(start):
    harness = start("", T0 + 9000)
    deliver(harness, CountedEngine(seconds=7500, scrape_seconds=60, requests_per_second=1).make_samples())
    cut_us = T0_US + HOUR_US + 100 * SECOND_US

    halves = [TimeRange(T0_US + SECOND_US, cut_us), TimeRange(cut_us, T0_US + 7500 * SECOND_US)]

    assert [summarize(harness, half).requests for half in halves] == [3660, 3840]
    assert summarize(harness, model="qwen").requests == 7500
    for filters in ({"model": "llama"}, {"tenant": "acme"}, {"deployment": "code"}):
        assert load_summary(harness.database, PLAUSIBLE_TIMES, **filters).deployments == []
    [known] = load_catalog(harness.database, 0).deployments
    assert (known.name, known.has_spans, known.last_request.timestamp()) == ("chat", False, T0 + 7500)


def test_the_api_counts_an_import_before_it_answers(pages):
    harness = pages("", T0 + 9000)
    harness.ingest.accept_samples(CountedEngine().make_samples())

    summary = harness.http.get("/api/v1/summary", params={"from": "2026-09-21T00:00:00Z"}).json()

    [deployment] = summary["deployments"]
    assert (deployment["requests"], deployment["ttft_seconds"]) == (1200, None)
    assert deployment["bounds"]["ttft_seconds"]["p99"] == {"lower": 0.1, "upper": 0.25}


def test_rollups_outlive_their_samples_and_still_give_way_to_late_spans(start, sql):
    harness = start("", T0 + 700)
    engine = CountedEngine()
    deliver(harness, engine.make_samples())
    before = summarize(harness)

    def expire_until(day):
        harness.now = T0 + day * DAY_SECONDS
        harness.analyze()
        for _ in range(3):
            harness.run("counting", "retention")
            harness.now += 3600

    expire_until(day=20)
    assert sql("SELECT count(*) FROM sample_chunks") == [(0,)]
    assert_same_figures(summarize(harness), before)

    deliver(harness, engine.make_spans())
    assert (summarize(harness).counted_from, summarize(harness).requests) == ("spans", 1200)


def test_a_request_of_a_prefill_and_a_decode_engine_counts_once(start):
    harness = start("", T0 + 900)
    engines = [
        CountedEngine(scrape_seconds=30),
        CountedEngine(scrape_seconds=30, node="gpu-08", is_prefill=True),
    ]

    deliver(harness, *(engine.make_samples() for engine in engines))

    assert summarize(harness).requests == 1200
    assert_same_figures(summarize(harness), summarize_counted(engines))


@pytest.mark.long
def test_the_time_between_two_pods_of_one_name_is_not_missing_data(start):
    harness = start(OBJECTIVE, T0 + 7200)
    later = CountedEngine(
        seconds=7200, scrape_seconds=60, labels={"pod": "chat-1", "pod_uid": "b"}
    ).make_samples(6000)
    for entry in later["series"]:
        entry["id"] = entry["id"].replace("1:1", "2:2")

    deliver(
        harness,
        CountedEngine(scrape_seconds=60, labels={"pod": "chat-1", "pod_uid": "a"}).make_samples(),
        CountedEngine(seconds=7200, scrape_seconds=60, node="gpu-08").make_samples(),
        later,
    )

    assert find_status(harness).verdict == "met"


def test_a_gateway_whose_spans_show_no_outcome_still_covers_what_the_engine_counted(start):
    harness = start(OBJECTIVE, T0 + 600)
    engine = CountedEngine(scrape_seconds=30, requests_per_second=0.5)

    deliver(harness, engine.make_samples(), make_calls(engine.ends, GATEWAY))

    assert (find_status(harness).verdict, find_status(harness).coverage.ratio) == ("met", 1)
