"""Works out which labels a config's alerts can have, to find silences and routes that could never match."""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from tailgauge.config.errors import find_closest_word, join_with_or
from tailgauge.model.alerting.alerts import (
    ALERT_LABELS,
    COMMON_LABELS,
    GRADED_ALERTS,
    OBJECTIVE_ALERTS,
    AlertName,
    Severity,
)
from tailgauge.model.alerting.state import AlertLabels
from tailgauge.model.config import AlertRoute, CollectorConfig
from tailgauge.model.slo.objectives import WILDCARD, Objective, ObjectiveKind

# The labels whose values come from the data, so that the config alone cannot say which exist.
NAME_LABELS = ("deployment", "node", "model", "tenant")

_MAX_LISTED_VALUES = 15  # In the message for an unknown value.

# The labels that each alert can have besides the common ones. Alerts that are not listed have the default.
_DEFAULT_EXTRA_LABELS = ("deployment", "node")
_EXTRA_LABELS = {
    **dict.fromkeys(OBJECTIVE_ALERTS, ("objective", "deployment", "model", "tenant")),
    AlertName.SILENT_DEPLOYMENT: ("deployment",),
    AlertName.PROMETHEUS_ERROR: (),
    AlertName.CONFIG_ERROR: (),
    AlertName.WEEKLY_REPORT: ("tenant",),
}

_Severities = Mapping[AlertName, Severity | None]


class LabelMatchResult(NamedTuple):
    """Which alerts can have a given set of labels."""

    alert_names: list[AlertName]
    problem: str | None = None  # If there are none, why not.


def check_match(match: AlertLabels, config: CollectorConfig, with_reports: bool = False) -> LabelMatchResult:
    """Finds the alerts that can have all of these labels under this config.

    `with_reports` counts the announcement of a report as an alert, which it is for routes but not silences.
    """
    if problem := _find_bad_label_or_value(match, config):
        return LabelMatchResult([], problem)
    severities = dict(config.alert_policy.severities)
    if with_reports:
        severities[AlertName.WEEKLY_REPORT] = Severity.NOTICE

    if "alertname" in match:
        name = AlertName(match["alertname"])
        obstacle = _find_obstacle(name, match, severities, config)
        return LabelMatchResult([], obstacle) if obstacle else LabelMatchResult([name])

    obstacles = {name: _find_obstacle(name, match, severities, config) for name in severities}
    possible_names = [name for name, obstacle in obstacles.items() if not obstacle]
    if possible_names:
        return LabelMatchResult(possible_names)

    # The most helpful reason is that of an alert which nearly matches: it is on, and has all these labels.
    near_misses = [
        name
        for name, severity in severities.items()
        if severity
        and not _list_missing_labels(name, match)
        and (name not in OBJECTIVE_ALERTS or _list_objectives(name, match, config))
    ]
    reason = "none of this config's alerts has these labels together"
    if near_misses:
        reason = str(obstacles[near_misses[0]])
    labels = " and ".join(f"{label}={value}" for label, value in sorted(match.items()))
    return LabelMatchResult([], f"no alert has {labels}: {reason}")


def find_route_problem(route: AlertRoute, config: CollectorConfig) -> str | None:
    """Returns why a route can match no alert, or None if some combination of its values can."""
    problem = None
    for values in product(*route.match.values()):
        match = dict(zip(route.match, values, strict=True))
        problem = check_match(match, config, with_reports=True).problem
        if not problem:
            return None
    return problem


def find_bad_label(label: str) -> str | None:
    """Returns an error message if no alert has a label of this name."""
    if label in ALERT_LABELS:
        return None
    closest = find_closest_word(label, ALERT_LABELS)
    suggestion = f" (did you mean {closest!r}?)" if closest else ""
    return f"{label!r} is not a label{suggestion}; these are: {', '.join(ALERT_LABELS)}"


def describe_unknown_value(label: str, value: str, known_values: Collection[str]) -> str:
    """Says that a label has no such value, and suggests the closest one or lists those that exist."""
    message = f"there is no {label} {value!r}"
    if closest := find_closest_word(value, known_values):
        return f"{message}; did you mean {closest!r}?"
    if known_values:
        message += f"; these are: {', '.join(sorted(known_values)[:_MAX_LISTED_VALUES])}"
    if len(known_values) > _MAX_LISTED_VALUES:
        message += f" and {len(known_values) - _MAX_LISTED_VALUES:,} more"
    return message


def collect_configured_names(config: CollectorConfig, label: str) -> set[str]:
    """Returns the deployments, models or tenants that objectives name, whether or not they have data yet."""
    names = (getattr(objective, label, None) for objective in config.slo_policy.objectives)
    return {name for name in names if name and name != WILDCARD}


def find_misspelled_names(
    config: CollectorConfig, known_names: Mapping[str, Collection[str]]
) -> Iterator[str]:
    """Yields a sentence for each name in a route or a maintenance window that only resembles a known one.

    `known_names` is keyed by label. A name that resembles none may be about to be deployed, and passes.
    """
    uses = []  # Where each name is used, its label, and the name.
    for number, route in enumerate(config.routes, 1):
        for label in NAME_LABELS:
            uses += [(f"Route {number}", label, name) for name in route.match.get(label, ())]
    for window in config.slo_policy.maintenance:
        if window.deployment:
            uses.append((f"The maintenance window “{window.reason}”", "deployment", window.deployment))
    for place, label, name in dict.fromkeys(uses):
        if name not in known_names[label] and find_closest_word(name, known_names[label]):
            yield f"{place} may be misspelled: {describe_unknown_value(label, name, known_names[label])}"


def _find_bad_label_or_value(match: AlertLabels, config: CollectorConfig) -> str | None:
    """Checks each label's name, and its value where the config knows all the possible ones."""
    possible_values: dict[str, list[str]] = {
        "alertname": [name.value for name in AlertName],
        "severity": [severity.value for severity in Severity],
        "simulated": ["true", "false"],
        "objective": [objective.name for objective in config.slo_policy.objectives],
    }
    for label, value in match.items():
        if problem := find_bad_label(label):
            return problem
        if not value:
            return f"the label {label} needs a value"
        if label in possible_values and value not in possible_values[label]:
            return describe_unknown_value(label, value, possible_values[label])
    return None


def _find_obstacle(
    name: AlertName, match: AlertLabels, severities: _Severities, config: CollectorConfig
) -> str | None:
    """Returns why no alert of this name can have these labels, or None if one can."""
    if name not in severities:
        if name is AlertName.WEEKLY_REPORT:
            return f"{name} is not an alert, so silences do not apply to it"
        return "a test alert bypasses all routes and silences"
    severity = severities[name]
    if severity is None:
        return f"{name} alerts are turned off"
    if missing_labels := _list_missing_labels(name, match):
        return f"{name} alerts have no label {join_with_or(missing_labels)}"
    if name in OBJECTIVE_ALERTS and (obstacle := _find_objective_obstacle(name, match, config)):
        return obstacle
    possible_severities = dict.fromkeys(
        [severity, severity.when_minor if name in GRADED_ALERTS else severity]
    )
    if match.get("severity", severity) not in possible_severities:
        return f"{name} alerts have the severity {' or '.join(possible_severities)}"
    if name is AlertName.CONFIG_ERROR and match.get("simulated") == "true":
        return f"{name} alerts are never simulated"
    return None


def _list_missing_labels(name: AlertName, match: AlertLabels) -> list[str]:
    """Returns the labels in `match` that alerts of this name never have."""
    return sorted(match.keys() - {*COMMON_LABELS, *_EXTRA_LABELS.get(name, _DEFAULT_EXTRA_LABELS)})


def _list_objectives(name: AlertName, match: AlertLabels, config: CollectorConfig) -> list[Objective]:
    """Returns the objectives that raise alerts of this name and fit any `objective` label in `match`."""
    return [
        objective
        for objective in config.slo_policy.objectives
        if match.get("objective") in (None, objective.name)
        and (objective.kind is ObjectiveKind.TAIL_RATIO) == (name is AlertName.TAIL_RATIO)
    ]


def _find_objective_obstacle(name: AlertName, match: AlertLabels, config: CollectorConfig) -> str | None:
    objectives = _list_objectives(name, match, config)
    if not objectives and "objective" in match:
        other_names = "fast_burn and slow_burn" if name is AlertName.TAIL_RATIO else "tail_ratio"
        return f"the objective {match['objective']} raises {other_names} alerts, not {name}"
    if not objectives:
        return f"no objective is configured that raises {name} alerts"
    obstacles = [_find_subject_obstacle(objective, match) for objective in objectives]
    return obstacles[0] if all(obstacles) else None


def _find_subject_obstacle(objective: Objective, match: AlertLabels) -> str | None:
    """Returns why this objective's alerts cannot have the deployment, model or tenant in `match`, or None."""
    for label in ("deployment", "model", "tenant"):
        if not match.get(label):
            continue
        configured_name = getattr(objective, label)
        # An alert always names its deployments, but a model or a tenant only if the objective does.
        if configured_name is None and label != "deployment":
            return f"the objective {objective.name} counts all {label}s together, so its alerts name none"
        if configured_name not in (None, WILDCARD, match[label]):
            return f"the objective {objective.name} is only for the {label} {configured_name}"
    return None
