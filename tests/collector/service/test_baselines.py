"""The stored normal, over time."""

from dataclasses import replace

import pytest

from tailgauge.model.times import PLAUSIBLE, SECOND_US
from tailgauge.service import lookups, queries
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.fleet import CODE, QWEN_14B
from tailgauge.simulator.spec import Restart
from tests.support.payloads import T0
from tests.support.scenes import seconds_of, troubled_node

LIGHT = {"workload": replace(CODE, requests_per_second=0.6)}


@pytest.fixture
def change(database):
    return lambda action, second=0: lookups.change_baselines(
        database, action, "chat", None, (T0 + second) * SECOND_US
    )


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [({"gpu_share_lost": 0.35}, "gpu_neighbor"), ({"unseen_slowdown": 1.4}, "unexplained")],
)
@pytest.mark.long
def test_an_incident_of_hours_is_not_learned_and_stays_one(live, on_record, sql, trouble, cause):
    node = troubled_node(start=400, end=9000, spec=LIGHT, **trouble)
    live(node, 380)
    for second in range(500, 9000, 1400):
        live(node, second)
    assert [(one.id, one.end) for one in on_record()] == [(1, None)]

    live(node, 9200)

    [incident] = on_record()
    assert (incident.cause, seconds_of(incident)) == (cause, pytest.approx((400, 9000), abs=10))
    assert incident.requests == pytest.approx(0.6 * 8600, rel=0.1)
    assert bool(incident.culprit) == (cause == "gpu_neighbor")


@pytest.mark.long
def test_a_slow_creep_does_not_become_the_normal(live, on_record):
    def conditions(now):
        return Conditions(unseen_slowdown=1 + 0.3 * max(now - T0 - 1200, 0) / 7200)

    node = troubled_node(spec=LIGHT | {"conditions": conditions})
    for second in range(600, 8401, 650):
        live(node, second)

    assert (on_record()[-1].cause, on_record()[-1].end) == ("unexplained", None)


def test_a_new_collector_goes_on_with_the_same_incident(live, service, database, on_record):
    node = troubled_node(gpu_share_lost=0.35)
    live(node, 350)
    [before] = on_record()

    service.worker = Worker(database, Metrics())
    live(node, 500)

    assert [(one.id, one.start, one.end is None) for one in on_record()] == [(before.id, before.start, False)]


def test_a_reset_accepts_a_slowdown_as_normal_and_keeps_its_history(live, on_record, change):
    node = troubled_node(end=9999, unseen_slowdown=1.4)
    live(node, 280)
    live(node, 400)

    assert [one.state for one in change("reset", 400).baselines] == ["learning"]
    live(node, 420)
    live(node, 700)

    assert [seconds_of(one) for one in on_record()] == [pytest.approx((300, 400), abs=10)]
    assert [one.state for one in change("unpin").baselines] == ["learned"]


def test_a_pinned_baseline_stays_as_it_is_until_unpinned(live, sql, change):
    node = troubled_node(spec=LIGHT)
    live(node, 200)
    assert [one.state for one in change("pin").baselines] == ["pinned"]
    pinned = sql("SELECT curves FROM baselines")

    live(node, 900)
    assert sql("SELECT curves FROM baselines") == pinned

    change("unpin")
    live(node, 930)
    assert sql("SELECT curves FROM baselines") != pinned


def test_a_regression_is_reported_and_no_incident_is_opened_for_it(live, database, sql):
    heavier = replace(QWEN_14B, name="Qwen-20B", parameters=20e9)
    node = troubled_node(spec={"restarts": (Restart(T0 + 400, model=heavier),)})
    for second in (390, 415, 440, 480, 600, 1500):
        live(node, second)

    summary = queries.summary(database, PLAUSIBLE)

    assert [(one.regression, one.tpot_ratio) for one in summary.redeploys] == [
        (True, pytest.approx(1.3, abs=0.1))
    ]
    assert sql("SELECT is_called FROM incidents_id_seq") == [(False,)]


@pytest.mark.long
def test_a_sibling_exposes_a_replica_that_was_slow_from_its_start(live, on_record):
    nodes = [
        troubled_node(start=0, end=400, unseen_slowdown=1.4),
        troubled_node(seed=1, spec={"node": "gpu-08"}),
    ]
    for second in (120, 180, 240, 500, 700):
        live(nodes, second)

    assert [(one.node, one.cause, seconds_of(one)) for one in on_record()] == [
        ("gpu-07", "hidden_contention", pytest.approx((0, 400), abs=15))
    ]


@pytest.mark.parametrize(
    ("spec", "seconds"), [({}, 20), ({"exact_engine_rates": False}, 30), ({"engine_series": False}, 30)]
)
def test_an_incident_opens_within_half_a_minute(live, on_record, spec, seconds):
    node = troubled_node(spec=spec, gpu_share_lost=0.35)
    live(node, 300)

    live(node, 300 + seconds)

    assert [(one.cause, one.end) for one in on_record()] == [("gpu_neighbor", None)]


@pytest.mark.long
def test_a_stall_opens_without_a_span_and_stays_open_as_long_as_it_lasts(live, on_record):
    node = troubled_node(end=9999, spec=LIGHT, stalled=True)
    live(node, 300)
    for second in (320, 900, 2400, 3600):
        live(node, second)

        assert [(one.id, one.cause, seconds_of(one)) for one in on_record()] == [
            (1, "engine_stall", (pytest.approx(300, abs=5), None))
        ]


def test_after_a_rollback_the_old_baseline_is_the_one_in_use(live, change):
    restarts = (Restart(T0 + 200, config="fp8"), Restart(T0 + 400, config="default"))
    node = troubled_node(spec=LIGHT | {"restarts": restarts})
    for second in (190, 390, 500):
        live(node, second)

    [pinned] = change("pin").baselines

    assert (pinned.since.timestamp() - T0, "default" in pinned.setup) == (pytest.approx(0, abs=10), True)
