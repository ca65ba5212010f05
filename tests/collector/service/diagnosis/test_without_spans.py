"""Tests a running collector with engines that send no spans, or that start or stop sending them."""

import pytest

from tailgauge.service.diagnosis.replica_status import load_health
from tailgauge_agent.shared.otlp.messages import Export
from tests.support.payloads import T0
from tests.support.scenes import get_incident_seconds, make_faulty_node, simulate_scene
from tests.support.service.harness import format_webhook_config, list_alert_events


def play(harness, node, seconds, is_traced=lambda second: True):
    """Sends a node's data in steps, with its spans only at some times. Yields after each step."""
    for second in seconds:
        harness.now = T0 + second
        spans, samples = node.advance(harness.now)
        harness.ingest.accept_samples(samples)
        harness.ingest.accept_traces(spans if is_traced(second) else Export())
        harness.analyze()
        harness.run("incidents")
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
