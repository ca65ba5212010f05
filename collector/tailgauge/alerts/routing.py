"""Who hears of an alert: routes, silences and maintenance."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailgauge.alerts.inhibition import Inhibition
from tailgauge.model.alert_state import Labels, Tracked
from tailgauge.model.alerts import Event, Severity, Silence
from tailgauge.model.config import Config, Destination, DestinationKind, Route
from tailgauge.model.history import Window
from tailgauge.model.times import SECOND_US

_FIXED = ("alertname", "severity", "simulated")


class Parcel(NamedTuple):
    destination: str
    event: Event
    group_key: str | None  # Parcels with the same one may share a message.
    wait_us: int


def dispatch(
    tracked: Tracked,
    event: Event | None,
    config: Config,
    silences: Sequence[Silence],
    windows: Sequence[Window],
    inhibition: Inhibition | None = None,
) -> tuple[Tracked, list[Parcel]]:
    """Whoever should know and does not is told. Later news goes to exactly those who were."""
    alert = tracked.alert
    scopes = full_scopes(tracked)
    muted = [_muted_by(scope, silences, windows) for scope in scopes]
    routes = routed([scope for scope, reason in zip(scopes, muted, strict=True) if not reason], config)
    known = {destination.name: destination for destination in config.destinations}
    # A destination that the routes no longer name is still owed the resolve.
    owed = {name: routes.get(name, Route(())) for name in tracked.told if name in known}
    parcels = [_parcel(known[name], route, event, alert.labels) for name, route in owed.items() if event]
    if alert.resolved_at:
        return tracked, parcels
    spared, spared_by = inhibition or Inhibition()
    due = [name for name in routes if name not in spared]
    untold = [] if tracked.clear_since_us else [name for name in due if name not in tracked.told]
    parcels += [_parcel(known[name], routes[name], Event.FIRING, alert.labels) for name in untold]
    is_inhibited = bool(routes) and not due and not tracked.told
    held_by = muted[0] if all(muted) else spared_by if is_inhibited else None
    alert = alert.model_copy(update={"silenced_by": held_by})
    inhibited = [name for name in routes if name in spared]
    changes = {"alert": alert, "told": [*tracked.told, *untold], "inhibited": inhibited}
    return tracked.model_copy(update=changes), parcels


def full_scopes(tracked: Tracked) -> list[Labels]:
    """Returns the labels that routes and silences see, for each thing that an alert hurts."""
    return [{label: tracked.alert.labels[label] for label in _FIXED} | scope for scope in tracked.scopes]


def routed(scopes: Sequence[Labels], config: Config) -> dict[str, Route]:
    """By destination, the first route that leads there."""
    found: dict[str, Route] = {}
    for route in config.routes or _default_routes(config):
        if any(all(scope.get(label) in wanted for label, wanted in route.match.items()) for scope in scopes):
            found = dict.fromkeys(route.to, route) | found
    return found


def _default_routes(config: Config) -> Iterator[Route]:
    for destination in config.destinations:
        pages = destination.kind is DestinationKind.PAGERDUTY
        yield Route((destination.name,), {"severity": (Severity.CRITICAL,)} if pages else {})


def _muted_by(labels: Labels, silences: Sequence[Silence], windows: Sequence[Window]) -> str | None:
    for silence in silences:
        if silence.match.items() <= labels.items():
            return f"silence {silence.id}"
    for window in windows:
        if window.applies_to(labels.get("deployment")):
            return f"maintenance: {window.reason}"
    return None


def _parcel(destination: Destination, route: Route, event: Event, labels: Labels) -> Parcel:
    if not destination.kind.takes_groups:
        return Parcel(destination.name, event, None, 0)
    key = json.dumps([event, {label: labels.get(label) for label in route.group_by}])
    return Parcel(destination.name, event, key, round(route.group_wait_seconds * SECOND_US))
