"""Finds the agents and deployments that have stopped sending data, and runs their alert rules."""

import sqlalchemy as sa

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules.silent_sender import (
    SILENT_SENDER_ALERTS,
    EngineActivity,
    build_sender_key,
    evaluate_silent_agent,
    evaluate_silent_deployment,
    evaluate_silent_metrics,
    get_max_silence_us,
    has_outlasted_spans,
)
from tailgauge.analysis.slo.reader import CachedSliSource
from tailgauge.model.alerting.alerts import AlertName
from tailgauge.model.alerting.state import AlertCondition, LastSeen
from tailgauge.model.config import AlertPolicy
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.slo.sli import DeploymentUsage, SliSource
from tailgauge.model.times import MINUTE_US, TimeRange, ceil_to, floor_to
from tailgauge.service.alerting.last_seen import load_active_replicas
from tailgauge.store.alerting.alerts import load_alerts, load_last_seen
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge.store.telemetry.dimensions import load_replicas

# An engine's recent activity is read over at least this long. It is stored by the minute.
_MIN_ACTIVITY_WINDOW_US = 2 * MINUTE_US


def find_silent_sender_conditions(
    connection: sa.Connection,
    policy: AlertPolicy,
    links: DashboardLinks,
    listening_since_us: int,
    now_us: int,
) -> list[AlertCondition]:
    """Returns a condition for each sender that is overdue, or whose alert is still firing.

    Silence before `listening_since_us` does not count, because the collector could not receive data then.
    """
    firing = load_alerts(connection)
    firing_keys = {tracked.key for tracked in firing}

    def is_overdue(sender: LastSeen) -> bool:
        silence_us = now_us - max(sender.at_us, listening_since_us)
        return silence_us > get_max_silence_us(sender, policy)

    def has_alert(sender: LastSeen) -> bool:
        return build_sender_key(sender) in firing_keys

    all_senders = load_last_seen(connection, SILENT_SENDER_ALERTS)
    span_senders = {sender.name: sender for sender in all_senders if sender.kind == "deployment"}
    without_spans = {
        sender.name
        for sender in all_senders
        if sender.kind == "metrics" and is_overdue(sender)
        if has_outlasted_spans(sender, span_senders.get(sender.name), policy)
    }

    def may_alert(sender: LastSeen) -> bool:
        """A deployment that goes silent has one alert, which is about what it sent last."""
        if sender.kind == "agent":
            return True
        return (sender.name in without_spans) == (sender.kind == "metrics")

    senders = [
        sender for sender in all_senders if has_alert(sender) or (is_overdue(sender) and may_alert(sender))
    ]
    if not senders:
        return []

    active_replicas = load_active_replicas(connection, now_us)
    placements = sorted({(replica.node or "", replica.deployment) for replica in active_replicas})
    silent_nodes = {sender.name for sender in senders if sender.kind == "agent" and is_overdue(sender)}
    # No new alert fires for a deployment that has since been joined into another and lost its name, or for
    # one whose silence the alert for a stall already explains.
    alertable_deployments = {replica.deployment for replica in load_replicas(connection).values()}
    for tracked in firing:
        is_driver_stall = tracked.attribution and tracked.attribution.cause == Cause.DRIVER_STALL
        if tracked.alert.name is AlertName.ENGINE_STALL or is_driver_stall:
            alertable_deployments -= {tracked.alert.labels.get("deployment")}
    source = CachedSliSource(DatabaseSliSource(connection))

    conditions = []
    for sender in senders:
        if sender.kind == "agent":
            deployments = [deployment for node, deployment in placements if node == sender.name]
            conditions.append(evaluate_silent_agent(sender, deployments, policy, links, now_us))
        elif sender.name in alertable_deployments or has_alert(sender):
            nodes = [node for node, name in placements if name == sender.name and node in silent_nodes]
            if sender.kind == "metrics":
                conditions.append(evaluate_silent_metrics(sender, nodes, policy, links, now_us))
            else:
                engines = _load_engine_activity(source, sender, policy, now_us)
                conditions.append(evaluate_silent_deployment(sender, engines, nodes, policy, links, now_us))
    return conditions


def _load_engine_activity(
    source: SliSource,
    deployment: LastSeen,
    policy: AlertPolicy,
    now_us: int,
) -> EngineActivity:
    """Reads what the deployment's engines counted recently, and since its last span, in whole minutes."""
    end_us = floor_to(now_us, MINUTE_US)

    def load_since(start_us: int) -> DeploymentUsage:
        return source.load_usage(TimeRange(start_us, end_us)).get(deployment.name, DeploymentUsage())

    recent_us = max(floor_to(get_max_silence_us(deployment, policy), MINUTE_US), _MIN_ACTIVITY_WINDOW_US)
    after_last_span_us = min(ceil_to(deployment.at_us, MINUTE_US), end_us)
    stands_in_for_spans = any(
        engine.replica.deployment == deployment.name and engine.has_buckets and not engine.rollup.is_traced
        for engine in source.load_engine_totals(TimeRange(end_us - recent_us, end_us))
    )
    return EngineActivity(load_since(end_us - recent_us), load_since(after_last_span_us), stands_in_for_spans)
