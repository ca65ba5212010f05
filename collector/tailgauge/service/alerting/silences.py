"""Checks silences, routes and maintenance windows against the config and the names in the database.

A silence that can match nothing is rejected. Otherwise a typo would seem to work, and let a page through.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from tailgauge.alerts.silences import DeploymentPlacement, preview_silence
from tailgauge.config.alert_labels import (
    NAME_LABELS,
    check_match,
    collect_configured_names,
    describe_unknown_value,
    find_misspelled_names,
    find_route_problem,
)
from tailgauge.model.alerting.alerts import SilencePreview
from tailgauge.model.alerting.state import AlertLabels
from tailgauge.model.config import CollectorConfig
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import PLAUSIBLE_TIMES
from tailgauge.service.alerting.last_seen import load_active_replicas
from tailgauge.store.alerting import alerts
from tailgauge.store.alerting.label_values import load_label_values
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.renames import load_new_names
from tailgauge.store.telemetry.samples import load_replica_series_labels
from tailgauge_agent.shared.errors import TailgaugeError

_ALLOW_UNKNOWN_HINT = "To silence it ahead of time, give --allow-unknown (in the API, allow_unknown)"


def check_silence(
    connection: sa.Connection, config: CollectorConfig, match: AlertLabels, allow_unknown: bool, now_us: int
) -> SilencePreview:
    """Returns what a silence would cover. Raises `TailgaugeError` if it could cover nothing, now or later.

    With `allow_unknown`, a name or a placement that has not been seen yet is only a warning. Labels that no
    alert can have under this config are always an error.
    """
    if not match:
        raise TailgaugeError("a silence needs a label to match, such as deployment=chat")
    alert_names, config_problem = check_match(match, config)
    silences = alerts.load_silences(connection, now_us)
    preview = preview_silence(match, alert_names, alerts.load_alerts(connection), silences)
    if preview.covered:
        # A firing alert keeps its labels, whatever has happened to the config and the data since.
        return preview

    warnings = [
        describe_unknown_value(label, match[label], known_names)
        for label, known_names in _load_known_names(connection, config, match).items()
        if match[label] and match[label] not in known_names
    ]
    if config_problem and warnings:
        raise _build_rejection(_join_sentences(config_problem, f"Also, {warnings[0]}"))
    if config_problem:
        raise _build_rejection(config_problem)

    if not warnings:
        placement = _load_placement(connection, match.get("deployment"), now_us)
        obstacles = {name: placement.find_obstacle(name, match, silences) for name in alert_names}
        possible_names = [name for name in alert_names if not obstacles[name]]
        if possible_names:
            alert_names = possible_names
        else:
            warnings = [str(obstacles[alert_names[0]])]
    if warnings and not allow_unknown:
        raise _build_rejection(_join_sentences(warnings[0], _ALLOW_UNKNOWN_HINT))
    return preview.model_copy(update={"alert_names": alert_names, "warnings": warnings})


def find_config_problems(connection: sa.Connection, config: CollectorConfig) -> list[str]:
    """Returns a sentence for each route that can match no alert, and for each name that looks misspelled."""
    problems = []
    for number, route in enumerate(config.routes, 1):
        if problem := find_route_problem(route, config):
            problems.append(f"Route {number} can match no alert: {problem}")
    used_labels = {label for route in config.routes for label in route.match}
    if any(window.deployment for window in config.slo_policy.maintenance):
        used_labels.add("deployment")
    known_names = _load_known_names(connection, config, used_labels)
    if "deployment" in known_names:
        known_names["deployment"].update(load_new_names(connection))  # Their former names still apply.
    problems += find_misspelled_names(config, known_names)
    return problems


def _load_known_names(
    connection: sa.Connection, config: CollectorConfig, labels: Iterable[str]
) -> dict[str, set[str]]:
    """Returns the values that the data or the objectives have, for each of these labels that holds a name."""
    return {
        label: load_label_values(connection, label) | collect_configured_names(config, label)
        for label in labels
        if label in NAME_LABELS
    }


def _load_placement(connection: sa.Connection, deployment: str | None, now_us: int) -> DeploymentPlacement:
    deployments_by_node: dict[str, set[str]] = {}
    for replica in load_active_replicas(connection, now_us + 1):
        if replica.node:
            deployments_by_node.setdefault(replica.node, set()).add(replica.deployment)
    # An engine behind a tap may send no spans. Its incidents then get their node from the agent's samples.
    sampled_nodes = set()
    if deployment:
        series_labels = load_replica_series_labels(connection, Replica(deployment), PLAUSIBLE_TIMES)
        sampled_nodes = {node for node, _ in series_labels}
    return DeploymentPlacement(list(load_replicas(connection).values()), deployments_by_node, sampled_nodes)


def _join_sentences(first: str, second: str) -> str:
    return f"{first} {second}" if first.endswith("?") else f"{first}. {second}"


def _build_rejection(reason: str) -> TailgaugeError:
    return TailgaugeError(f"this silence would hold back no alert: {reason}")
