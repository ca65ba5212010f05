"""A long history of scrapes is screened, and must give what the analysis of every second gives."""

from dataclasses import replace

import pytest

from tailgauge.analysis.diagnosis.screening import analyzer as screening
from tailgauge.analysis.recording import analyze_recording
from tailgauge.model.times import DAY_US, HOUR_US, TimeRange
from tailgauge.readers.prometheus.exporters import ExporterJoiner
from tailgauge.readers.prometheus.histograms import HistogramSteps
from tailgauge.readers.prometheus.pages import EnginePage, describe_targets
from tailgauge.readers.prometheus.targets import add_buckets, find_targets
from tailgauge.simulator.spec import ScrapeSpec
from tests.support.cluster import CPU_NEIGHBOR_POD, START_SECONDS, Cluster, Event
from tests.support.payloads import batch, read_batches, read_spans
from tests.support.payloads import series as make_series
from tests.support.scenes import simulate_scene

HOUR = 3600
EVENTS = (
    Event("cpu_neighbor", 0, 3000, 3480),
    Event("gpu_throttling", 0, 2 * HOUR, 2 * HOUR + 480),
    Event("harmless_job", 0, 3 * HOUR, 3 * HOUR + 600),
    Event("cpu_neighbor", 0, 4 * HOUR, 5 * HOUR + 1800, factor=1.3),
    Event("gpu_neighbor", 0, 7 * HOUR - 300, 8 * HOUR),
    Event("burst", 1, 2 * HOUR, 2 * HOUR + 240, factor=3),
    Event("cpu_quota", 1, 4 * HOUR, 4 * HOUR + 360),
    Event("rollout", 1, 6 * HOUR + 900, factor=1.25),
)


def read_cluster(replicas, hours, events):
    """Returns a cluster's series as the reader converts them, without the time that JSON would take."""
    cluster = Cluster(replicas=replicas, seconds=hours * HOUR, events=tuple(events), cpus=2)
    raw, bounds_ms = cluster.build_series(), (cluster.start_ms, cluster.end_ms)
    targets = find_targets(raw)
    add_buckets(targets, raw)
    joined = ExporterJoiner().join(describe_targets(targets), raw, *bounds_ms)
    return EnginePage(targets, joined, HistogramSteps(300_000), *bounds_ms).build_series()


def clip_to_hours(all_series, start, end):
    time_range = TimeRange(*(round(START_SECONDS + hours * HOUR) * 10**6 for hours in (start, end)))
    return [part for series in all_series if len((part := series.clip_to(time_range)).samples)]


@pytest.fixture(scope="module")
def history():
    return read_cluster(2, 7, EVENTS)


def analyze(series, monkeypatch, min_screened_us):
    """Returns the summary, and the time ranges that the screen chose for the full analysis."""
    chosen_ranges = []
    diagnose = screening.ScreenedAnalyzer._diagnose_in_parts

    def note_range(analyzer, time_range, siblings):
        chosen_ranges.append(time_range)
        return diagnose(analyzer, time_range, siblings)

    with monkeypatch.context() as patches:
        patches.setattr(screening, "MIN_SCREENED_US", min_screened_us)
        patches.setattr(screening.ScreenedAnalyzer, "_diagnose_in_parts", note_range)
        return analyze_recording(read_spans().to_requests(), series, []), chosen_ranges


def assert_same_result(screened, full):
    def describe(summary):
        return [(each.replica, each.cause, each.culprit, each.end is None) for each in summary.incidents]

    assert describe(screened) == describe(full)
    for incident, expected in zip(screened.incidents, full.incidents, strict=True):
        assert abs((incident.start - expected.start).total_seconds()) <= 30
        assert not expected.end or abs((incident.end - expected.end).total_seconds()) <= 30
        assert incident.slowdown == (expected.slowdown and pytest.approx(expected.slowdown, rel=0.05))
        assert incident.requests == (expected.requests and pytest.approx(expected.requests, rel=0.1))
    for deployment, expected in zip(screened.deployments, full.deployments, strict=True):
        assert dict(deployment.coverage) == pytest.approx(dict(expected.coverage), rel=0.01, abs=30)


@pytest.mark.long
def test_a_clusters_history_has_the_same_incidents_rollout_and_coverage(history, monkeypatch):
    screened, chosen_ranges = analyze(history, monkeypatch, screening.MIN_SCREENED_US)
    full, no_ranges = analyze(history, monkeypatch, DAY_US)

    assert_same_result(screened, full)
    assert len(full.incidents) == 6
    assert screened.incidents[0].culprit.pod == CPU_NEIGHBOR_POD
    [redeploy], [expected] = screened.redeploys, full.redeploys
    assert (redeploy.at, redeploy.regression) == (expected.at, True)
    assert redeploy.tpot_ratio == pytest.approx(expected.tpot_ratio, abs=0.03)
    assert chosen_ranges and not no_ranges


@pytest.mark.long
def test_a_harmless_job_is_not_analyzed_in_full(monkeypatch):
    series = read_cluster(1, 7, [Event("harmless_job", 0, 3 * HOUR, 3 * HOUR + 600)])

    screened, chosen_ranges = analyze(series, monkeypatch, screening.MIN_SCREENED_US)

    assert screened.deployments[0].coverage.diagnosed_seconds == pytest.approx(7 * HOUR, abs=60)
    harmless_us = (START_SECONDS + 3 * HOUR + 300) * 10**6
    assert not any(start_us <= harmless_us < end_us for start_us, end_us in chosen_ranges)


@pytest.mark.long
def test_bursts_are_usual_by_how_often_they_really_came(monkeypatch):
    starts = range(900, 12 * HOUR, 1200)
    series = read_cluster(1, 12, (Event("burst", 0, start, start + 120, factor=3) for start in starts))

    screened, chosen_ranges = analyze(series, monkeypatch, screening.MIN_SCREENED_US)

    full, _ = analyze(series, monkeypatch, DAY_US)
    assert 0 < len(screened.incidents) == len(full.incidents) < len(starts) / 4
    assert len(chosen_ranges) <= 4  # One analysis for each burst would take minutes for a week.


@pytest.mark.long
def test_a_pod_that_is_added_hours_after_a_rollout_is_no_second_one(monkeypatch):
    series = read_cluster(2, 5, (Event("rollout", replica, HOUR // 2, factor=1.25) for replica in (0, 1)))
    added = clip_to_hours([each for each in series if each.key.node == "gpu-01"], 4.5, 5)

    screened, _ = analyze([*(each for each in series if each.key.node == "gpu-00"), *added], monkeypatch, 0)

    [redeploy] = screened.redeploys
    assert redeploy.at.timestamp() < START_SECONDS + HOUR


@pytest.mark.long
def test_scrapes_with_too_little_traffic_to_judge_are_not_diagnosed_time(monkeypatch):
    series = read_cluster(1, 4, [Event("burst", 0, 0, factor=0.02)])

    screened, full = (analyze(series, monkeypatch, limit_us)[0] for limit_us in (0, DAY_US))

    expected_seconds = full.deployments[0].coverage.diagnosed_seconds
    assert screened.deployments[0].coverage.diagnosed_seconds == pytest.approx(expected_seconds, rel=0.02)


@pytest.mark.long
def test_short_lived_pods_are_screened_once_they_are_too_many_to_hold(history, monkeypatch):
    clipped = clip_to_hours(history, 1, 3)
    full, no_ranges = analyze(clipped, monkeypatch, screening.MIN_SCREENED_US)

    monkeypatch.setattr(screening, "_MAX_UNSCREENED_TOTAL_US", 3 * HOUR_US)
    screened, chosen_ranges = analyze(clipped, monkeypatch, screening.MIN_SCREENED_US)

    assert chosen_ranges and not no_ranges
    assert_same_result(screened, full)


@pytest.mark.long
def test_an_incident_that_is_too_long_to_analyze_at_once_stays_one(history, monkeypatch):
    on_node = [series for series in history if series.key.node == "gpu-00"]
    whole, _ = analyze(on_node, monkeypatch, 0)

    monkeypatch.setattr(screening, "_MAX_PART_US", HOUR_US // 2)

    assert_same_result(analyze(on_node, monkeypatch, 0)[0], whole)


@pytest.mark.long
def test_time_without_samples_or_counters_is_not_covered(history, monkeypatch):
    def drop_hours(series):
        hours = (series.samples.time_unix_ms / 1000 - START_SECONDS) / HOUR
        is_dropped = ((hours > 3.25) & (hours < 3.75)) | ((hours > 6) & (series.key.scope == "gpu"))
        return replace(series, samples=series.samples[~is_dropped])

    with_holes = [drop_hours(series) for series in history if series.key.node == "gpu-00"]

    [deployment] = analyze([series for series in with_holes if len(series.samples)], monkeypatch, 0)[
        0
    ].deployments

    assert deployment.coverage.diagnosed_seconds == pytest.approx(6.5 * HOUR, abs=60)
    assert deployment.coverage.gpu_counter_seconds == pytest.approx(5.5 * HOUR, abs=90)


def test_an_engine_that_hangs_after_idle_hours_has_an_outage_and_no_diagnosed_time(monkeypatch):
    labels = {"kind": "vllm", "deployment": "chat", "replica": "gpu-07", "origin": "prometheus"}
    engine = make_series(
        "engine",
        "1",
        range(15, 7 * HOUR, 15),
        labels,
        output_tokens_per_second=0,
        requests_waiting=0,
        requests_running=lambda second: 4 * (5 * HOUR < second < 5 * HOUR + 600),
    )
    series = read_batches(batch(engine) | {"interval_ms": 15_000}).build_series()

    screened, _ = analyze(series, monkeypatch, screening.MIN_SCREENED_US)

    assert [incident.cause for incident in screened.incidents] == ["engine_stall"]
    assert_same_result(screened, analyze(series, monkeypatch, DAY_US)[0])


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"unseen_slowdown": 1.2}, id="mild slowdown"),
        pytest.param({"stalled": True}, id="stall", marks=pytest.mark.long),
        pytest.param({"rejected_ratio": 0.3}, id="refusals", marks=pytest.mark.long),
        pytest.param({"prompt_factor": 4}, id="long prompts", marks=pytest.mark.long),
    ],
)
def test_the_screen_lets_each_symptom_through(fault, monkeypatch):
    _, samples = simulate_scene(1800, start=1200, end=1380, spec={"prometheus": ScrapeSpec(15)}, **fault)
    series = read_batches(samples).build_series()

    full, _ = analyze(series, monkeypatch, DAY_US)

    assert full.incidents
    assert_same_result(analyze(series, monkeypatch, 0)[0], full)
