"""Tests a running collector with engines that send no spans, or that start or stop sending them."""

import pytest

from tailgauge.analysis.diagnosis.recomputation import describe_recomputation
from tailgauge.analysis.recording import analyze_recording
from tailgauge.readers.bundles import read_bundle
from tailgauge.service.diagnosis.evidence import export_evidence_bundle
from tailgauge.service.diagnosis.replica_status import load_health
from tailgauge.simulator.spec import ScrapeSpec
from tailgauge_agent.shared.otlp.messages import Export
from tests.support.payloads import T0, batch, series
from tests.support.scenes import find_scene_incidents, get_incident_seconds, make_faulty_node, simulate_scene
from tests.support.service.harness import format_webhook_config, list_alert_events


def play(harness, node, seconds, is_traced=lambda second: True):
    """Sends a node's data in steps, with its spans only at some times. Yields after each step."""
    for second in seconds:
        harness.now = T0 + second
        spans, samples = node.advance(harness.now)
        harness.ingest.accept_samples(samples)
        harness.ingest.accept_traces(spans if is_traced(second) else Export())
        harness.analyze()
        harness.run("silence", "incidents")
        yield second


def get_health(harness):
    return load_health(harness.database, None, None, harness.now_us()).replicas


@pytest.mark.parametrize(
    "is_traced",
    [
        lambda second: False,
        pytest.param(lambda second: second > 400, marks=pytest.mark.long),
        pytest.param(lambda second: second <= 400, marks=pytest.mark.long),
    ],
    ids=["never", "spans start", "spans stop"],
)
def test_a_neighbor_is_one_incident_and_one_page_on_one_replica(start, hook, on_record, sql, is_traced):
    harness = start(format_webhook_config(hook.url))
    node = make_faulty_node(start=330, end=480, gpu_share_lost=0.35)
    states = {}
    incident_ids = set()

    for second in play(harness, node, (320, 390, 450, 560, 620), is_traced):
        [health] = get_health(harness)
        states[second] = health.state
        incident_ids.update(sql("SELECT id FROM incidents"))

    [incident] = on_record()
    assert (incident.deployment, incident.cause, incident.culprit.name) == (
        "chat",
        "gpu_neighbor",
        "embedder",
    )
    assert get_incident_seconds(incident) == pytest.approx((330, 480), abs=10)
    assert len(incident_ids) == 1
    assert states[320] == states[620] == "healthy"
    assert states[390] == states[450] == "degraded"
    assert list_alert_events(hook) == ["firing", "resolved"]
    assert sql("SELECT count(*) FROM replicas") == [(1,)]


def test_samples_that_are_analyzed_just_before_their_spans_leave_nothing_behind(service, sql):
    spans, samples = simulate_scene(60)
    service.ingest.accept_samples(samples)
    service.work()
    assert sql("SELECT count(*) FROM baselines") == [(1,)]

    service.ingest.accept_traces(spans)

    [(replica_id, gpus)] = sql("SELECT replica_id, gpus FROM replicas")
    assert gpus
    assert sql("SELECT count(*) FROM baselines") == [(0,)]
    assert sql("SELECT DISTINCT replica_id FROM replica_windows") == [(replica_id,)]


def test_an_engine_past_the_limit_on_deployments_is_filed_under_the_overflow_name(service, sql, monkeypatch):
    monkeypatch.setattr("tailgauge.store.telemetry.name_limits.MAX_NAMES_BY_LABEL", {"deployment": 1})

    for name in ("chat", "code"):
        service.ingest.accept_samples(make_faulty_node(name=name).advance(T0 + 5)[1])
    service.work()

    assert sql("SELECT deployment FROM replicas ORDER BY deployment = 'chat'") == [("(overflow)",), ("chat",)]


@pytest.mark.long
def test_an_incident_from_scrapes_is_that_of_the_files_and_its_bundle_gives_it_again(start, on_record):
    harness = start("")
    interval_seconds = 60  # The follower's tests scrape every 15 s.
    begin, end = 24 * interval_seconds, 34 * interval_seconds
    scrapes = ScrapeSpec(interval_seconds, container_pressure=True)
    options = {"start": begin, "end": end, "cpu_share_lost": 0.35, "spec": {"prometheus": scrapes}}
    seconds = [scrape * interval_seconds for scrape in (23, 28, 35, 40)]
    incident_ids = set()

    for _ in play(harness, make_faulty_node(**options), seconds):
        incident_ids.update(incident.id for incident in on_record())

    [incident] = on_record()
    [from_files] = find_scene_incidents(*simulate_scene(seconds[-1], **options))
    manifest, requests, samples = read_bundle(
        export_evidence_bundle(harness.database, 1, True, harness.now_us())
    )
    [recomputed] = analyze_recording(requests, samples, [], manifest).incidents
    assert (incident_ids, incident.cause, incident.culprit.name) == ({1}, "cpu_neighbor", "log-compactor")
    for other in (from_files, recomputed):
        assert other.cause == incident.cause
        assert get_incident_seconds(other) == pytest.approx(get_incident_seconds(incident), abs=5)
        assert other.slowdown == pytest.approx(incident.slowdown, rel=0.05)
    assert "gives the same finding" in describe_recomputation(manifest.incident, [recomputed])


def test_failures_that_only_the_engine_counts_are_one_incident(start, hook, on_record):
    harness = start(format_webhook_config(hook.url))
    states = []

    for first in range(0, 720, 120):
        harness.now = T0 + first + 120
        failed = 2 * (120 <= first < 360)
        rates = {"requests_failed_per_second": failed, "requests_succeeded_per_second": 4 - failed}
        rates |= {"requests_finished_per_second": 4, "output_tokens_per_second": 100, "requests_running": 2}
        rates |= {"prompt_tokens_per_second": 2000, "prefill_tokens_per_second": 2000}
        labels = {"deployment": "chat", "kind": "vllm"}
        harness.ingest.accept_samples(
            batch(series("engine", "1", range(first + 1, first + 121), labels, **rates))
        )
        harness.analyze()
        harness.run("silence", "incidents")
        states += [health.cause for health in get_health(harness)]

    [incident] = on_record()
    assert (incident.id, incident.cause, incident.requests) == (1, "request_failures", 480)
    assert get_incident_seconds(incident) == pytest.approx((120, 360), abs=5)
    assert states == [None, "request_failures", "request_failures", None, None, None]
    assert list_alert_events(hook) == ["firing", "resolved"]


@pytest.mark.long
def test_a_tap_that_is_put_in_front_during_an_incident_continues_it(start, hook, on_record):
    harness = start(format_webhook_config(hook.url))
    node = make_faulty_node(start=330, end=480, gpu_share_lost=0.35, spec={"token_gaps": "tap"})

    for _ in play(harness, node, (320, 390, 450, 560, 620), lambda second: second > 400):
        assert len(get_health(harness)) == 1

    [incident] = on_record()
    assert (incident.id, incident.cause) == (1, "gpu_neighbor")
    assert get_incident_seconds(incident) == pytest.approx((330, 480), abs=10)
    assert list_alert_events(hook) == ["firing", "resolved"]
