"""Tests how the collector learns, pins, resets and replaces a baseline as data keeps arriving."""

from dataclasses import replace

import pytest

from tailgauge.model.times import PLAUSIBLE_TIMES, SECOND_US
from tailgauge.service.diagnosis import replica_status
from tailgauge.service.diagnosis.rollouts import load_rollouts
from tailgauge.service.diagnosis.worker import AnalysisWorker
from tailgauge.service.latency import fleet_summary
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.demo_fleet import CODE, QWEN_14B
from tailgauge.simulator.spec import EngineRestart
from tailgauge.store.telemetry.dimensions import load_replicas
from tests.support.payloads import T0
from tests.support.scenes import get_incident_seconds, make_faulty_node

LIGHT_TRAFFIC = {"workload": replace(CODE, requests_per_second=0.6)}


@pytest.fixture
def change_baselines(database):
    """A function that pins, unpins or resets the baselines of "chat", at a second after T0."""
    return lambda action, second=0: replica_status.change_baselines(
        database, action, "chat", None, (T0 + second) * SECOND_US
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"gpu_share_lost": 0.35}, "gpu_neighbor"), ({"unseen_slowdown": 1.4}, "unexplained")],
)
@pytest.mark.long
def test_an_incident_of_hours_is_not_learned_and_stays_one(live, on_record, sql, fault, cause):
    node = make_faulty_node(start=400, end=9000, spec=LIGHT_TRAFFIC, **fault)
    live(node, 380)
    for second in range(500, 9000, 1400):
        live(node, second)
    assert [(incident.id, incident.end) for incident in on_record()] == [(1, None)]

    live(node, 9200)

    [incident] = on_record()
    assert (incident.cause, get_incident_seconds(incident)) == (cause, pytest.approx((400, 9000), abs=10))
    assert incident.requests == pytest.approx(0.6 * 8600, rel=0.1)
    assert bool(incident.culprit) == (cause == "gpu_neighbor")


@pytest.mark.long
def test_a_slow_creep_does_not_become_the_baseline(live, on_record):
    def conditions(now):
        return Conditions(unseen_slowdown=1 + 0.3 * max(now - T0 - 1200, 0) / 7200)

    node = make_faulty_node(spec=LIGHT_TRAFFIC | {"conditions": conditions})
    for second in range(600, 8401, 650):
        live(node, second)

    assert (on_record()[-1].cause, on_record()[-1].end) == ("unexplained", None)


def test_a_new_collector_goes_on_with_the_same_incident(live, service, database, on_record):
    node = make_faulty_node(gpu_share_lost=0.35)
    live(node, 350)
    [before] = on_record()

    service.worker = AnalysisWorker(database, CollectorMetrics())
    live(node, 500)

    assert [(incident.id, incident.start, incident.end is None) for incident in on_record()] == [
        (before.id, before.start, False)
    ]


def test_a_reset_accepts_a_slowdown_as_the_baseline_and_keeps_its_history(live, on_record, change_baselines):
    node = make_faulty_node(end=9999, unseen_slowdown=1.4)
    live(node, 280)
    live(node, 400)

    assert [status.state for status in change_baselines("reset", 400).baselines] == ["learning"]
    live(node, 420)
    live(node, 700)

    assert [get_incident_seconds(incident) for incident in on_record()] == [pytest.approx((300, 400), abs=10)]
    assert [status.state for status in change_baselines("unpin").baselines] == ["learned"]


def test_a_pinned_baseline_stays_as_it_is_until_unpinned(live, sql, change_baselines):
    node = make_faulty_node(spec=LIGHT_TRAFFIC)
    live(node, 200)
    assert [status.state for status in change_baselines("pin").baselines] == ["pinned"]
    pinned = sql("SELECT curves FROM baselines")

    live(node, 900)
    assert sql("SELECT curves FROM baselines") == pinned

    change_baselines("unpin")
    live(node, 930)
    assert sql("SELECT curves FROM baselines") != pinned


def test_a_regression_is_reported_and_no_incident_is_opened_for_it(live, database, sql):
    heavier = replace(QWEN_14B, name="Qwen-20B", parameters=20e9)
    node = make_faulty_node(spec={"restarts": (EngineRestart(T0 + 400, model=heavier),)})
    for second in (390, 415, 440, 480, 600, 1500):
        live(node, second)

    summary = fleet_summary.load_summary(database, PLAUSIBLE_TIMES)

    assert [(redeploy.regression, redeploy.tpot_ratio) for redeploy in summary.redeploys] == [
        (True, pytest.approx(1.3, abs=0.1))
    ]
    assert sql("SELECT is_called FROM incidents_id_seq") == [(False,)]


def test_a_new_pod_without_spans_is_compared_with_the_pod_that_it_replaced(live, database):
    heavier = replace(QWEN_14B, parameters=20e9)
    rollout = EngineRestart(
        T0 + 200, model=heavier, config="new", config_labels={"version": "2"}, pod="chat-b"
    )
    spec = {"traced": False, "pod": "chat-a", "config_labels": {"version": "1"}, "restarts": (rollout,)}
    node = make_faulty_node(spec=spec)

    for second in (190, 260, 400):
        live(node, second)

    with database.snapshot() as connection:
        [found] = load_rollouts(connection, load_replicas(connection).values(), PLAUSIBLE_TIMES)
    assert (found.changes, found.replicas, found.regression) == (["version 1 to 2"], ["gpu-07/chat-b"], True)
    assert found.at.timestamp() == T0 + 211  # The new engine's first sample.


@pytest.mark.long
def test_a_sibling_exposes_a_replica_that_was_slow_from_its_start(live, on_record):
    nodes = [
        make_faulty_node(start=0, end=400, unseen_slowdown=1.4),
        make_faulty_node(seed=1, spec={"node": "gpu-08"}),
    ]
    for second in (120, 180, 240, 500, 700):
        live(nodes, second)

    assert [(incident.node, incident.cause, get_incident_seconds(incident)) for incident in on_record()] == [
        ("gpu-07", "hidden_contention", pytest.approx((0, 400), abs=15))
    ]


@pytest.mark.parametrize(
    ("spec", "seconds"), [({}, 20), ({"exact_engine_rates": False}, 30), ({"engine_series": False}, 30)]
)
def test_an_incident_opens_within_half_a_minute(live, on_record, spec, seconds):
    node = make_faulty_node(spec=spec, gpu_share_lost=0.35)
    live(node, 300)

    live(node, 300 + seconds)

    assert [(incident.cause, incident.end) for incident in on_record()] == [("gpu_neighbor", None)]


@pytest.mark.long
def test_a_stall_opens_without_a_span_and_stays_open_as_long_as_it_lasts(live, on_record):
    node = make_faulty_node(end=9999, spec=LIGHT_TRAFFIC, stalled=True)
    live(node, 300)
    for second in (320, 900, 2400, 3600):
        live(node, second)

        assert [
            (incident.id, incident.cause, get_incident_seconds(incident)) for incident in on_record()
        ] == [(1, "engine_stall", (pytest.approx(300, abs=5), None))]


def test_after_a_rollback_the_old_baseline_is_the_one_in_use(live, change_baselines):
    restarts = (EngineRestart(T0 + 200, config="fp8"), EngineRestart(T0 + 400, config="default"))
    node = make_faulty_node(spec=LIGHT_TRAFFIC | {"restarts": restarts})
    for second in (190, 390, 500):
        live(node, second)

    [pinned] = change_baselines("pin").baselines

    assert (pinned.since.timestamp() - T0, "default" in pinned.setup) == (pytest.approx(0, abs=10), True)
