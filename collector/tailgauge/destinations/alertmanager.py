"""Prometheus Alertmanager's API v2."""

from datetime import datetime, timedelta
from urllib.parse import urlsplit

from tailgauge.destinations import wording
from tailgauge.destinations.exchange import Request
from tailgauge.destinations.text import json_bytes, safe_link
from tailgauge.model.alerts import Alert, Event, Message
from tailgauge.model.times import rfc3339
from tailgauge_agent.errors import TailgaugeError

_PATH = "/api/v2/alerts"
# Left to itself, Alertmanager would call an alert resolved once tailgauge had been down for five minutes.
_FIRING_FOR = timedelta(hours=1)
_TICK = timedelta(milliseconds=1)


def request(url: str, secret: str, message: Message, now: datetime) -> Request:
    if message.report:
        raise TailgaugeError("Alertmanager takes no reports")
    if not (secret.isascii() and secret.isprintable()):
        raise TailgaugeError("the bearer token holds a character that a header cannot")
    base = urlsplit(url)
    path = base.path.rstrip("/").removesuffix(_PATH) + _PATH
    body = json_bytes([_item(alert, message.event, now) for alert in message.alerts])
    headers = {"authorization": f"Bearer {secret}"} if secret else {}
    return Request(base._replace(path=path).geturl(), body, headers)


def _item(alert: Alert, event: Event, now: datetime) -> dict[str, object]:
    # Clocks differ. An end in the future would not resolve it, and one before the start is refused.
    end = min(alert.resolved_at, now) if alert.resolved_at else now + _FIRING_FOR
    start = min(alert.started_at, now, end - _TICK)
    annotations = {"summary": alert.title, "description": _description(alert, event)}
    annotations |= wording.facts(alert, event)
    item: dict[str, object] = {
        "labels": alert.labels | {"source": "tailgauge", "alert_id": alert.id},
        "annotations": annotations,
        "startsAt": rfc3339(start),
        "endsAt": rfc3339(end),
    }
    if link := safe_link(alert.link):
        item["generatorURL"] = annotations["link"] = link
    return item


def _description(alert: Alert, event: Event) -> str:
    """Most templates show only this and the summary."""
    lines = [
        *([wording.ending(alert)] if alert.resolved_at else []),
        wording.cause(alert, event),
        f"Observed: {alert.observed}",
        f"Expected: {alert.expected}",
        *(f"Evidence: {line}" for line in alert.evidence),
        f"Next step: {alert.next_step}",
    ]
    return "\n".join(lines)
