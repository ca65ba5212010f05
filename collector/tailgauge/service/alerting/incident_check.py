"""Loads the incidents that alerts may be about, and runs the alert rule for incidents on them."""

from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules.incident import INCIDENT_ALERTS, RECENT_INCIDENT_US, evaluate_incidents
from tailgauge.analysis.diagnosis.health import HEALTH_LOOKBACK_US, compute_lasting_slowdown
from tailgauge.model.alerting.alerts import MAX_CLOCK_LEAD_US
from tailgauge.model.alerting.state import AlertCondition
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import MIN_MAJOR_SLOWDOWN, Finding
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.times import TimeRange
from tailgauge.service.alerting.last_seen import load_active_replicas, load_metrics_lags_us
from tailgauge.store.alerting.alerts import load_alerts
from tailgauge.store.diagnosis.incidents import load_all_findings, load_finding
from tailgauge.store.diagnosis.windows import load_windows
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.samples import load_replica_series_labels
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

_ReplicaFinding = tuple[int, Finding]  # With the id of its replica.


def find_incident_conditions(
    connection: sa.Connection, links: DashboardLinks, now_us: int
) -> list[AlertCondition]:
    """Returns the conditions for recent incidents, and for older ones whose alerts are still firing."""
    recent = TimeRange(now_us - RECENT_INCIDENT_US, now_us + MAX_CLOCK_LEAD_US)
    replica_findings = _drop_imported(connection, _load_findings(connection, recent), recent)
    if not replica_findings:
        return []
    last_request_us = _load_last_requests_us(connection, replica_findings, recent)
    findings = _add_nodes_to_outages(connection, [finding for _, finding in replica_findings], now_us)
    grown_slowdowns = _load_grown_slowdowns(connection, replica_findings, now_us)
    return list(evaluate_incidents(findings, last_request_us, grown_slowdowns, links, now_us))


def _load_findings(connection: sa.Connection, recent: TimeRange) -> list[_ReplicaFinding]:
    replica_findings = list(load_all_findings(connection, recent))
    firing = load_alerts(connection, names=INCIDENT_ALERTS)
    alerted_ids = {incident_id for tracked in firing for incident_id in tracked.alert.incidents}
    for incident_id in alerted_ids - {finding.incident.id for _, finding in replica_findings}:
        # A later analysis may have withdrawn the incident.
        if replica_finding := load_finding(connection, incident_id):
            replica_findings.append(replica_finding)
    return replica_findings


def _drop_imported(
    connection: sa.Connection, replica_findings: list[_ReplicaFinding], recent: TimeRange
) -> list[_ReplicaFinding]:
    """Leaves out the incidents that rest only on an import from a Prometheus, which may reach up to now."""
    if not replica_findings:
        return []
    live_deployments = load_metrics_lags_us(connection).keys()
    replicas = load_replicas(connection)
    imported_ids = set()
    for replica_id in {replica_id for replica_id, _ in replica_findings} - load_activity(
        connection, recent
    ).keys():
        replica = replicas[replica_id]
        if replica.deployment not in live_deployments:
            series_labels = load_replica_series_labels(connection, replica, recent)
            if {labels.get(ORIGIN_LABEL) for _, labels in series_labels} == {PROMETHEUS_ORIGIN}:
                imported_ids.add(replica_id)
    return [
        (replica_id, finding) for replica_id, finding in replica_findings if replica_id not in imported_ids
    ]


def _load_grown_slowdowns(
    connection: sa.Connection, replica_findings: Sequence[_ReplicaFinding], now_us: int
) -> dict[int | None, float]:
    """Returns, by incident id, the last minute's slowdown of each open minor incident that has turned major.

    An incident's slowdown is a mean over all of it, which would take many minutes to show that. But the
    replica's mean says nothing about stalls, nor about one incident while another is open beside it.
    """
    open_incidents = [
        (replica_id, finding.incident)
        for replica_id, finding in replica_findings
        if finding.incident.end is None
    ]
    open_counts = Counter(replica_id for replica_id, incident in open_incidents if incident.slowdown)
    candidates = [
        (replica_id, incident)
        for replica_id, incident in open_incidents
        if incident.is_minor and not incident.stalls and open_counts[replica_id] == 1
    ]
    if not candidates:
        return {}
    lags_us = load_metrics_lags_us(connection)
    slowdowns = {}
    for replica_id, incident in candidates:
        # A followed Prometheus is late, and the wait for its next scrape adds at most as much again.
        lag_us = lags_us.get(incident.deployment, 0)
        recent = TimeRange(now_us - HEALTH_LOOKBACK_US - 2 * lag_us, now_us)
        windows = load_windows(connection, recent, [replica_id])
        last_minute = windows[windows["start_unix_us"] > windows["start_unix_us"].max() - HEALTH_LOOKBACK_US]
        slowdowns[incident.id] = compute_lasting_slowdown(last_minute)
    return {
        incident_id: slowdown for incident_id, slowdown in slowdowns.items() if slowdown >= MIN_MAJOR_SLOWDOWN
    }


def _load_last_requests_us(
    connection: sa.Connection, replica_findings: Sequence[_ReplicaFinding], recent: TimeRange
) -> dict[int | None, int]:
    """Returns, by incident id, when its replica's latest request ended, or 0 if none did recently.

    For failing requests it is the latest of the whole deployment, since any replica's shows a recovery.
    For a replica without spans it is when its engine last produced tokens.
    """
    failing = {finding.incident.deployment for _, finding in replica_findings if _is_outage(finding)}
    replicas = load_replicas(connection) if failing else {}
    failing_ids = {replica_id for replica_id in replicas if replicas[replica_id].deployment in failing}
    activity = load_activity(connection, recent)
    ends_us = {replica_id: activity[replica_id].last_end_unix_us for replica_id in activity}
    if without_spans := {*failing_ids, *(replica_id for replica_id, _ in replica_findings)} - activity.keys():
        windows = load_windows(connection, recent, list(without_spans))
        decoding = windows[windows["decoded_tokens"] > 0]
        ends_us |= dict(zip(decoding["replica_id"].tolist(), decoding["start_unix_us"].tolist(), strict=True))

    last_request_us = {}
    for replica_id, finding in replica_findings:
        replica_ids = [replica_id]
        if _is_outage(finding):
            deployment = finding.incident.deployment
            replica_ids = [
                other_id for other_id in failing_ids if replicas[other_id].deployment == deployment
            ]
        last_request_us[finding.incident.id] = max((ends_us.get(key, 0) for key in replica_ids), default=0)
    return last_request_us


def _add_nodes_to_outages(connection: sa.Connection, findings: list[Finding], now_us: int) -> list[Finding]:
    """Gives an outage that has no node the node of its deployment, if all its engines are on one.

    A tap or a gateway does not know the node, and without one a silence for that node would not match.
    """

    def lacks_node(finding: Finding) -> bool:
        return _is_outage(finding) and finding.incident.node is None

    if not any(lacks_node(finding) for finding in findings):
        return findings
    nodes_by_deployment: dict[str, set[str | None]] = {}
    for replica in load_active_replicas(connection, now_us + 1):
        if replica.vantage is Vantage.ENGINE:
            nodes_by_deployment.setdefault(replica.deployment, set()).add(replica.node)

    def add_node(finding: Finding) -> Finding:
        nodes = nodes_by_deployment.get(finding.incident.deployment, set())
        if not lacks_node(finding) or len(nodes) != 1:
            return finding
        (only_node,) = nodes
        return finding._replace(incident=finding.incident.model_copy(update={"node": only_node}))

    return [add_node(finding) for finding in findings]


def _is_outage(finding: Finding) -> bool:
    return finding.incident.cause is Cause.REQUEST_FAILURES
