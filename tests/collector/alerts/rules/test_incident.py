"""Tests which alerts an incident raises: one for each cause, with a severity that fits its size."""

import pytest

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules.incident import evaluate_incidents, list_silence_matches
from tailgauge.model.times import SECOND_US
from tests.support.alert_timeline import PAGER, TEAM, Timeline
from tests.support.incidents import (
    INDEXER,
    NEIGHBOR_HALF,
    THROTTLING_HALF,
    TRAINER,
    make_finding,
    make_share,
    make_stalls,
)
from tests.support.payloads import T0

NEIGHBOR = make_share("gpu_neighbor", 1, TRAINER)


def check(timeline, *findings, grown_slowdowns=None):
    """Returns the notifications of one check of these incidents, half a minute after the last."""
    now_us = (T0 + 100) * SECOND_US
    conditions = evaluate_incidents(findings, {}, grown_slowdowns or {}, DashboardLinks(None), now_us)
    return sorted(timeline.check(*conditions, after_seconds=30))


def list_alerts(timeline):
    return [tracked.alert for tracked in timeline.alerts.values()]


def fire(*findings):
    timeline = Timeline()
    check(timeline, *findings)
    return list_alerts(timeline)


@pytest.mark.parametrize(
    ("size", "severity"),
    [
        ({"slowdown": 1.08}, "warning"),
        ({"slowdown": 1.14}, "warning"),
        ({"slowdown": 1.35}, "critical"),
        ({"slowdown": None}, "critical"),
        ({"stalls": make_stalls(0.25, 4, 0.16)}, "critical"),
        ({"stalls": make_stalls(0.1, 4, 0.02), "slowdown": 1.02}, "critical"),
        ({"stalls": make_stalls(0.08, 2, 0.16)}, "warning"),
        ({"stalls": make_stalls(0.05, 10, 0.02)}, "warning"),
        ({"stalls": make_stalls(0.1, 0.4, 0.16), "slowdown": 1.33}, "critical"),
    ],
)
def test_a_neighbors_severity_follows_its_slowdown_or_its_stalls(size, severity):
    [alert] = fire(make_finding(NEIGHBOR, **size))

    assert (alert.name, alert.severity) == ("neighbor", severity)


def test_a_gpu_fault_is_critical_however_little_it_slows():
    [alert] = fire(make_finding(make_share("gpu_fault"), slowdown=1.13))

    assert alert.severity == "critical"


@pytest.mark.parametrize(("slowdown", "grown_slowdowns"), [(1.3, None), (1.11, {1: 1.5})])
def test_a_small_cost_wakes_nobody_until_it_grows_and_then_pages_once(slowdown, grown_slowdowns):
    timeline = Timeline((TEAM, PAGER))
    small = make_finding(NEIGHBOR, slowdown=1.1)

    assert check(timeline, small) == ["firing to team"]
    escalation = check(timeline, make_finding(NEIGHBOR, slowdown=slowdown), grown_slowdowns=grown_slowdowns)
    assert escalation == ["firing to pager", "firing to team", "resolved to team"]
    assert f"{1.5 if grown_slowdowns else 1.3:.2f}×" in timeline.latest_alert.observed
    assert check(timeline, small) == []


def test_the_alert_for_jitter_gives_the_stalls_and_not_the_mean():
    [alert] = fire(make_finding(make_share("cpu_neighbor", 1, INDEXER), stalls=make_stalls()))

    assert alert.title == "CPU neighbor: indexer causes jitter in chat on gpu-07"
    assert alert.observed == "27 stalls, one every 4.0 s, each adding 250 ms to a token gap of 160 ms"
    assert (alert.symptom, alert.stalls) == ("jitter", make_stalls())
    assert "1.04" not in alert.model_dump_json()


def test_an_unexplained_slowdown_is_called_one():
    findings = [make_finding(make_share("unexplained"))]

    [condition] = evaluate_incidents(findings, {}, {}, DashboardLinks(None), (T0 + 100) * SECOND_US)

    assert condition.content.title == "Unexplained slowdown in chat on gpu-07"


def test_a_neighbor_that_is_the_second_cause_is_named_even_if_the_first_raises_no_alert():
    finding = make_finding(make_share("cpu_quota", 0.5), NEIGHBOR_HALF)

    [alert] = fire(finding)

    assert (alert.name, alert.severity, alert.runbook) == ("neighbor", "critical", "gpu_neighbor")
    assert alert.title == "GPU neighbor: trainer hurts chat on gpu-07, together with CPU quota"
    assert (
        alert.evidence[0] == "Shares: 50% CPU quota; 48% GPU neighbor, by trainer (pid 7001); 2% unexplained"
    )
    assert list_silence_matches(finding.incident)[0] == {"alertname": "neighbor", "node": "gpu-07"}


@pytest.mark.parametrize(
    ("slowdown", "neighbor_share", "severity"),
    [(1.3, 0.45, "critical"), (1.8, 0.1, "warning"), (4, 0.1, "critical")],
)
def test_a_cause_with_a_small_part_in_a_major_incident_is_minor(slowdown, neighbor_share, severity):
    causes = make_share("gpu_throttling", 1 - neighbor_share), make_share("gpu_neighbor", neighbor_share)

    alerts = fire(make_finding(*causes, slowdown=slowdown))

    assert {alert.name: alert.severity for alert in alerts} == {"hardware": "critical", "neighbor": severity}


@pytest.mark.parametrize(
    ("other", "alert_count"),
    [(THROTTLING_HALF, 2), (make_share("cpu_quota", 0.5), 1), (make_share("cpu_neighbor", 0.5, TRAINER), 1)],
)
def test_causes_that_change_places_send_nothing_more_and_end_as_themselves(other, alert_count):
    timeline = Timeline()
    assert check(timeline, make_finding(NEIGHBOR_HALF, other)) == ["firing to team"] * alert_count

    assert check(timeline, make_finding(other, NEIGHBOR_HALF)) == []

    sent = [check(timeline, make_finding(other, NEIGHBOR_HALF, is_open=False)) for _ in range(3)]
    assert sent == [[], ["resolved to team"] * alert_count, []]
    assert all(alert.resolution.startswith("It was last seen") for alert in list_alerts(timeline))


def test_causes_on_two_nodes_keep_their_alerts_and_their_nodes_when_they_change_places():
    neighbor = NEIGHBOR_HALF.model_copy(update={"node": "worker"})
    throttling = THROTTLING_HALF.model_copy(update={"node": "head"})
    timeline = Timeline()
    check(timeline, make_finding(throttling, neighbor, node="head"))

    assert check(timeline, make_finding(neighbor, throttling, node="worker")) == []
    nodes = {alert.name: alert.labels["node"] for alert in list_alerts(timeline)}
    assert nodes == {"neighbor": "worker", "hardware": "head"}


def test_a_second_cause_that_later_data_drops_is_taken_back_and_the_first_goes_on():
    timeline = Timeline()
    check(timeline, make_finding(THROTTLING_HALF, NEIGHBOR_HALF))

    sent = [check(timeline, make_finding(make_share("gpu_throttling"))) for _ in range(2)]

    assert sent == [[], ["resolved to team"]]
    resolutions = {alert.name: alert.resolution for alert in list_alerts(timeline)}
    assert resolutions["hardware"] is None
    assert "no longer shows this cause" in resolutions["neighbor"]


def test_a_neighbor_is_one_alert_whether_it_is_a_replicas_first_cause_or_its_second():
    alerts = fire(
        make_finding(THROTTLING_HALF, NEIGHBOR_HALF), make_finding(NEIGHBOR, id=2, deployment="code")
    )

    assert {alert.name: sorted(alert.incidents) for alert in alerts} == {"hardware": [1], "neighbor": [1, 2]}
