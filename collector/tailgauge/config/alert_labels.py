"""Which labels the alerts of a config can carry, to find silences and routes that could match none."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from tailgauge.config.mistakes import either, nearest
from tailgauge.model.alert_state import Labels
from tailgauge.model.alerts import LABELS, OBJECTIVE_ALERTS, AlertName, Severity
from tailgauge.model.config import Config, Route
from tailgauge.model.objectives import EACH, Objective, ObjectiveKind

NAME_LABELS = ("deployment", "node", "model", "tenant")  # Their values come from the data.

_MAX_LISTED = 15
_ON_EVERY_ALERT = frozenset({"alertname", "severity", "simulated"})
_OF_INCIDENTS = ("deployment", "node")
_OTHER_LABELS = {
    **dict.fromkeys(OBJECTIVE_ALERTS, ("objective", "deployment", "model", "tenant")),
    AlertName.SILENT_DEPLOYMENT: ("deployment",),
    AlertName.CONFIG_ERROR: (),
    AlertName.WEEKLY_REPORT: ("tenant",),
}


@dataclass(frozen=True)
class MatchCheck:
    alert_names: list[AlertName]  # Those that can carry the labels.
    problem: str | None  # Why there are none.


def describe_unknown(label: str, value: str, known: Collection[str]) -> str:
    """Returns the sentence for a label's value that does not exist, with the nearest that does."""
    start = f"there is no {label} {value!r}"
    if meant := nearest(value, known):
        return f"{start}; did you mean {meant!r}?"
    more = f" and {len(known) - _MAX_LISTED:,} more" if len(known) > _MAX_LISTED else ""
    return f"{start}; these are: {', '.join(sorted(known)[:_MAX_LISTED])}{more}" if known else start


def configured_names(config: Config, label: str) -> set[str]:
    """Returns the deployments, models or tenants that objectives name, whether or not they have data yet."""
    return {getattr(objective, label, None) or EACH for objective in config.terms.objectives} - {EACH}


def check_match(match: Labels, config: Config, with_reports: bool = False) -> MatchCheck:
    """Finds the alerts that can have all of these labels. Only routes apply to reports' announcements."""
    if problem := _find_bad_value(match, config):
        return MatchCheck([], problem)
    severities = dict(config.policy.severities) | (
        {AlertName.WEEKLY_REPORT: Severity.NOTICE} if with_reports else {}
    )
    if "alertname" in match:
        name = AlertName(match["alertname"])
        problem = _find_obstacle(name, match, severities, config)
        return MatchCheck([] if problem else [name], problem)
    obstacles = {name: _find_obstacle(name, match, severities, config) for name in severities}
    if names := [name for name, obstacle in obstacles.items() if not obstacle]:
        return MatchCheck(names, None)
    # The alerts that have these labels at all say best what is wrong.
    closest = [
        str(obstacles[name])
        for name in severities
        if severities[name]
        and not _lacking(name, match)
        and (name not in OBJECTIVE_ALERTS or _objectives_of(name, match, config))
    ]
    pairs = " and ".join(f"{label}={value}" for label, value in sorted(match.items()))
    because = closest[0] if closest else "none of this config's alerts has these labels together"
    return MatchCheck([], f"no alert has {pairs}: {because}")


def find_route_problem(route: Route, config: Config) -> str | None:
    """Returns why a route can match no alert, or None if it can."""
    problem = None
    for values in product(*route.match.values()):
        match = dict(zip(route.match, values, strict=True))
        if not (problem := check_match(match, config, with_reports=True).problem):
            return None
    return problem


def find_misspelt_names(config: Config, known: Mapping[str, Collection[str]]) -> Iterator[str]:
    """Yields a sentence for each name in a route or a maintenance window that only resembles a known one.

    A name that resembles none may well be of something that has yet to be deployed.
    """
    named = [
        (f"Route {number}", label, value)
        for number, route in enumerate(config.routes, 1)
        for label in NAME_LABELS
        for value in route.match.get(label, ())
    ]
    named += [
        (f"The maintenance window “{window.reason}”", "deployment", window.deployment)
        for window in config.terms.maintenance
        if window.deployment
    ]
    for where, label, value in dict.fromkeys(named):
        if value not in known[label] and nearest(value, known[label]):
            yield f"{where} may be misspelt: {describe_unknown(label, value, known[label])}"


def find_bad_label(label: str) -> str | None:
    if label in LABELS:
        return None
    guess = f" (did you mean {meant!r}?)" if (meant := nearest(label, LABELS)) else ""
    return f"{label!r} is not a label{guess}; these are: {', '.join(LABELS)}"


def _find_bad_value(match: Labels, config: Config) -> str | None:
    choices: dict[str, list[str]] = {
        "alertname": [name.value for name in AlertName],
        "severity": [severity.value for severity in Severity],
        "simulated": ["true", "false"],
        "objective": [objective.name for objective in config.terms.objectives],
    }
    for label, value in match.items():
        if problem := find_bad_label(label):
            return problem
        if not value:
            return f"the label {label} needs a value"
        if label in choices and value not in choices[label]:
            return describe_unknown(label, value, choices[label])
    return None


def _lacking(name: AlertName, match: Labels) -> list[str]:
    return sorted(match.keys() - _ON_EVERY_ALERT - set(_OTHER_LABELS.get(name, _OF_INCIDENTS)))


def _find_obstacle(
    name: AlertName, match: Labels, severities: Mapping[AlertName, Severity | None], config: Config
) -> str | None:
    if name not in severities:
        return (
            f"{name} is not an alert, so silences do not apply to it"
            if name is AlertName.WEEKLY_REPORT
            else "a trial is sent past all routes and silences"
        )
    if (severity := severities[name]) is None:
        return f"{name} alerts are turned off"
    if lacking := _lacking(name, match):
        return f"{name} alerts have no label {either(lacking)}"
    if name in OBJECTIVE_ALERTS and (problem := _find_objective_obstacle(name, match, config)):
        return problem
    if match.get("severity", severity) != severity:
        return f"{name} alerts have the severity {severity}"
    if name is AlertName.CONFIG_ERROR and match.get("simulated") == "true":
        return f"{name} alerts are never simulated"
    return None


def _objectives_of(name: AlertName, match: Labels, config: Config) -> list[Objective]:
    return [
        objective
        for objective in config.terms.objectives
        if match.get("objective") in (None, objective.name)
        and (objective.kind is ObjectiveKind.TAIL_RATIO) == (name is AlertName.TAIL_RATIO)
    ]


def _find_objective_obstacle(name: AlertName, match: Labels, config: Config) -> str | None:
    judged = _objectives_of(name, match, config)
    if not judged and "objective" in match:
        alerts = "fast_burn and slow_burn" if name is AlertName.TAIL_RATIO else "tail_ratio"
        return f"the objective {match['objective']} is judged by {alerts} alerts, not by {name}"
    if not judged:
        return f"no objective is configured that raises {name} alerts"
    problems = [_find_subject_obstacle(objective, match) for objective in judged]
    return problems[0] if all(problems) else None


def _find_subject_obstacle(objective: Objective, match: Labels) -> str | None:
    for label in ("deployment", "model", "tenant"):
        value, scope = match.get(label), getattr(objective, label)
        # An alert always names its deployments, but a model or a tenant only if the objective does.
        if value and scope is None and label != "deployment":
            return f"the objective {objective.name} judges all {label}s together, so its alerts name none"
        if value and scope not in (None, EACH, value):
            return f"the objective {objective.name} is only for the {label} {scope}"
    return None
