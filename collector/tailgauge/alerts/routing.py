"""Decides which destinations are notified of an alert, given the routes, silences and maintenance windows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tailgauge.alerts.inhibition import Inhibition
from tailgauge.model.alerting.alerts import COMMON_LABELS, MessageEvent, Severity, Silence
from tailgauge.model.alerting.state import AlertLabels, TrackedAlert
from tailgauge.model.config import AlertRoute, CollectorConfig, Destination
from tailgauge.model.slo.history import MaintenanceWindow
from tailgauge.model.times import SECOND_US


class Notification(NamedTuple):
    """An order to queue news of one alert for one destination."""

    destination: str
    event: MessageEvent
    group_key: str | None = None  # Notifications with the same key may share a message.
    wait_us: int = 0  # How long the message waits for others of its group.


def route_alert(
    tracked: TrackedAlert,
    event: MessageEvent | None,
    config: CollectorConfig,
    silences: Sequence[Silence],
    maintenance_windows: Sequence[MaintenanceWindow],
    inhibition: Inhibition | None = None,
) -> tuple[TrackedAlert, list[Notification]]:
    """Returns the notifications that are due for an alert, and the alert updated to record them.

    A firing alert goes to each destination that should have it and has not had it yet. So it is sent as
    soon as a silence ends. An `event`, which is a correction or a resolve, goes to exactly the destinations
    that have had the alert, whatever the routes and silences say by then.
    """
    inhibition = inhibition or Inhibition()
    label_sets = list_label_sets(tracked)
    mute_reasons = [_find_mute_reason(labels, silences, maintenance_windows) for labels in label_sets]
    unmuted = [labels for labels, reason in zip(label_sets, mute_reasons, strict=True) if not reason]
    routes = match_routes(unmuted, config)
    destinations = {destination.name: destination for destination in config.destinations}

    def notify(name: str, event: MessageEvent) -> Notification:
        route = routes.get(name, AlertRoute(to=()))
        return _build_notification(destinations[name], route, event, tracked.alert.labels)

    notifications = []
    if event:
        notifications += [notify(name, event) for name in tracked.notified if name in destinations]
    if tracked.alert.resolved_at:
        return tracked, notifications

    inhibited = [name for name in routes if name in inhibition.destinations]
    uninhibited = [name for name in routes if name not in inhibition.destinations]
    # An alert that is only waiting to resolve is not sent to anybody new.
    is_clearing = bool(tracked.clear_since_us)
    newly_notified = [name for name in uninhibited if name not in tracked.notified and not is_clearing]
    notifications += [notify(name, MessageEvent.FIRING) for name in newly_notified]

    silenced_by = None
    if not unmuted:
        silenced_by = mute_reasons[0]
    elif inhibited and not uninhibited and not tracked.notified:
        silenced_by = inhibition.reason
    changes = {
        "alert": tracked.alert.model_copy(update={"silenced_by": silenced_by}),
        "notified": [*tracked.notified, *newly_notified],
        "inhibited": inhibited,
    }
    return tracked.model_copy(update=changes), notifications


def follow_renames(
    config: CollectorConfig, silences: Sequence[Silence], new_names: Mapping[str, str]
) -> tuple[CollectorConfig, list[Silence]]:
    """Extends the routes and silences that name a deployment to the name that it has since been given."""
    routes = []
    for route in config.routes:
        names = route.match.get("deployment", ())
        added = tuple(new_names[name] for name in names if name in new_names)
        routes.append(replace(route, match={**route.match, "deployment": names + added}) if added else route)
    renamed_silences = [
        silence.model_copy(update={"match": silence.match | {"deployment": new_names[name]}})
        for silence in silences
        if (name := silence.match.get("deployment", "")) in new_names
    ]
    return replace(config, routes=tuple(routes)), [*silences, *renamed_silences]


def list_label_sets(tracked: TrackedAlert) -> list[AlertLabels]:
    """Returns the labels that routes and silences match against: one set for each thing that is affected."""
    common_labels = {label: tracked.alert.labels[label] for label in COMMON_LABELS}
    return [common_labels | scope for scope in tracked.scopes]


def match_routes(label_sets: Sequence[AlertLabels], config: CollectorConfig) -> dict[str, AlertRoute]:
    """Returns the destinations that any of the label sets is routed to, each with the first such route."""
    routes: dict[str, AlertRoute] = {}
    for route in config.routes or _build_default_routes(config):
        if any(_route_matches(route, labels) for labels in label_sets):
            routes = dict.fromkeys(route.to, route) | routes
    return routes


def _route_matches(route: AlertRoute, labels: AlertLabels) -> bool:
    return all(labels.get(label) in values for label, values in route.match.items())


def _build_default_routes(config: CollectorConfig) -> Iterator[AlertRoute]:
    """Stands in for a config's missing routes. Pagers get critical alerts, and the others get everything."""
    for destination in config.destinations:
        if destination.traits.critical_only_by_default:
            yield AlertRoute(to=(destination.name,), match={"severity": (Severity.CRITICAL,)})
        else:
            yield AlertRoute(to=(destination.name,))


def _find_mute_reason(
    labels: AlertLabels, silences: Sequence[Silence], maintenance_windows: Sequence[MaintenanceWindow]
) -> str | None:
    """Names the silence or maintenance window that covers these labels, or returns None."""
    for silence in silences:
        if silence.matches(labels):
            return f"silence {silence.id}"
    for window in maintenance_windows:
        if window.applies_to(labels.get("deployment")):
            return f"maintenance: {window.reason}"
    return None


def _build_notification(
    destination: Destination, route: AlertRoute, event: MessageEvent, labels: AlertLabels
) -> Notification:
    if not destination.traits.groups_alerts:
        return Notification(destination.name, event)
    group_key = json.dumps([event, {label: labels.get(label) for label in route.group_by}])
    return Notification(destination.name, event, group_key, round(route.group_wait_seconds * SECOND_US))
