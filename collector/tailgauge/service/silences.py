"""Checks a silence against the config and the stored names, and shows what it would cover."""

from collections.abc import Iterable

import sqlalchemy as sa

from tailgauge.alerts.silences import Placement, preview_silence
from tailgauge.config.alert_labels import (
    NAME_LABELS,
    check_match,
    configured_names,
    describe_unknown,
    find_misspelt_names,
    find_route_problem,
)
from tailgauge.model.alert_state import Labels
from tailgauge.model.alerts import SilencePreview
from tailgauge.model.config import Config
from tailgauge.model.requests import Replica
from tailgauge.model.times import DAY_US, PLAUSIBLE, Range
from tailgauge.store import alerts
from tailgauge.store.label_values import load_label_values
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.samples import sightings
from tailgauge_agent.errors import TailgaugeError

_AHEAD_OF_TIME = "To silence it ahead of time, give --allow-unknown (in the API, allow_unknown)"


def check_silence(
    connection: sa.Connection, config: Config, match: Labels, allow_unknown: bool, now_us: int
) -> SilencePreview:
    """Returns what a silence would cover, and raises `TailgaugeError` if that is nothing, now or later.

    With `allow_unknown`, it may name a deployment, node, model or tenant that has yet to be seen there.
    """
    if not match:
        raise TailgaugeError("a silence needs a label to match, such as deployment=chat")
    checked = check_match(match, config)
    firing, silences = alerts.load_alerts(connection), alerts.load_silences(connection, now_us)
    preview = preview_silence(match, checked.alert_names, firing, silences)
    if preview.covered:  # An alert keeps its labels, whatever has become of the config and the data since.
        return preview
    known = _load_known(connection, config, match)
    doubts = [
        describe_unknown(label, match[label], names)
        for label, names in known.items()
        if match[label] and match[label] not in names
    ]
    if checked.problem:
        raise _refusal(_join_sentences(checked.problem, f"Also, {doubts[0]}") if doubts else checked.problem)
    names = checked.alert_names
    if not doubts:
        placement = _load_placement(connection, match.get("deployment"), now_us)
        obstacles = {name: placement.find_obstacle(name, match, silences) for name in names}
        if possible := [name for name in names if not obstacles[name]]:
            names = possible
        else:
            doubts = [str(obstacles[names[0]])]
    if doubts and not allow_unknown:
        raise _refusal(_join_sentences(doubts[0], _AHEAD_OF_TIME))
    return preview.model_copy(update={"alert_names": names, "warnings": doubts})


def find_config_problems(connection: sa.Connection, config: Config) -> list[str]:
    """Returns a sentence for each route or maintenance window that cannot do what it was written for."""
    labels = {label for route in config.routes for label in route.match}
    labels |= {"deployment" for window in config.terms.maintenance if window.deployment}
    return [
        *(
            f"Route {number} can match no alert: {problem}"
            for number, route in enumerate(config.routes, 1)
            if (problem := find_route_problem(route, config))
        ),
        *find_misspelt_names(config, _load_known(connection, config, labels)),
    ]


def _join_sentences(first: str, second: str) -> str:
    return f"{first} {second}" if first.endswith("?") else f"{first}. {second}"


def _refusal(problem: str) -> TailgaugeError:
    return TailgaugeError(f"this silence would hold back no alert: {problem}")


def _load_known(connection: sa.Connection, config: Config, labels: Iterable[str]) -> dict[str, set[str]]:
    return {
        label: load_label_values(connection, label) | configured_names(config, label)
        for label in labels
        if label in NAME_LABELS
    }


def _load_placement(connection: sa.Connection, deployment: str | None, now_us: int) -> Placement:
    replicas = load_replicas(connection)
    running: dict[str, set[str]] = {}
    for replica_id in load_activity(connection, Range(now_us - 2 * DAY_US, now_us + 1)):
        if node := replicas[replica_id].node:
            running.setdefault(node, set()).add(replicas[replica_id].deployment)
    # Behind a tap, an engine may send no spans. Its incidents then get their node from the agent's samples.
    seen = sightings(connection, Replica(deployment), PLAUSIBLE) if deployment else []
    return Placement(list(replicas.values()), running, {node for node, _ in seen})
