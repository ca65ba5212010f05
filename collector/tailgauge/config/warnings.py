"""What is valid in a config, but probably not meant."""

from collections.abc import Iterator

from tailgauge.config.alert_labels import find_route_problem
from tailgauge.config.mistakes import nearest
from tailgauge.model.alerts import AlertName, Severity
from tailgauge.model.config import Config, Route
from tailgauge.model.objectives import DEFAULT_TAIL_RATIO, Latency, ObjectiveKind


def warnings_about(config: Config) -> list[str]:
    return [*_objectives(config), *_critical_alerts(config), *_routes(config)]


def _objectives(config: Config) -> Iterator[str]:
    if not config.destinations and config.terms.objectives != (DEFAULT_TAIL_RATIO,):
        yield "There are objectives but no destination, so nobody is told of a breach. Add a [[destination]]."
    for objective in (one for one in config.terms.objectives if one.contractual):
        start = f"{objective.name} is contractual, but engines' spans cannot show"
        if objective.metric is Latency.TOKEN_GAP:
            yield f"{start} token gaps. It can be met only where token gaps are recorded."
        if objective.kind is ObjectiveKind.AVAILABILITY:
            yield f"{start} failures. It can be met only where a gateway's or client's spans are recorded."


def _critical_alerts(config: Config) -> Iterator[str]:
    if not config.routes:
        return
    lost, partly_lost = [], []
    for name, severity in config.policy.severities.items():
        if severity is Severity.CRITICAL:
            taking = [route for route in config.routes if _may_take(route, name, severity)]
            if not taking:
                lost.append(name)
            elif all(set(route.match) - {"alertname", "severity", "simulated"} for route in taking):
                partly_lost.append(name)
    mend = 'Add a [[route]] with match = { severity = "critical" }.'
    if lost:
        yield f"No route takes these critical alerts: {', '.join(lost)}. {mend}"
    if partly_lost:
        yield f"Routes take these critical alerts only with certain labels: {', '.join(partly_lost)}. {mend}"


def _may_take(route: Route, name: AlertName, severity: Severity) -> bool:
    labels = {"alertname": name, "severity": severity, "simulated": "false"}
    return all(value in route.match.get(label, [value]) for label, value in labels.items())


def _routes(config: Config) -> Iterator[str]:
    used = {name for route in config.routes for name in route.to}
    for destination in config.destinations:
        if config.routes and destination.name not in used:
            yield f"No route uses the destination {destination.name}. Add it to a route's `to`."
    names = [objective.name for objective in config.terms.objectives]
    for number, route in enumerate(config.routes, 1):
        unknown = [name for name in route.match.get("objective", ()) if name not in names]
        if not unknown and (problem := find_route_problem(route, config)):
            yield f"Route {number} can match no alert: {problem}."
        for name in unknown:
            guess = f' Did you mean "{meant}"?' if (meant := nearest(name, names)) else ""
            yield f"Route {number} matches the objective {name}, and none has that name.{guess}"
