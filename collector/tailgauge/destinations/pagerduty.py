"""PagerDuty's Events API v2."""

import hashlib
from datetime import datetime

from tailgauge.destinations import wording
from tailgauge.destinations.exchange import Request
from tailgauge.destinations.text import fit, json_bytes, one_line, safe_link
from tailgauge.model.alerts import LABELS, Alert, Event, Message, Severity
from tailgauge.model.times import rfc3339
from tailgauge_agent.errors import TailgaugeError

# PagerDuty gives these in characters. Counting bytes is safe however it counts.
_SUMMARY_BYTES = 1024
_NAME_BYTES = 255
_DETAIL_BYTES = 10_000  # All of them together, escaped, stay within an event's 512,000.

_SEVERITIES = {Severity.CRITICAL: "critical", Severity.WARNING: "warning", Severity.NOTICE: "info"}


def request(url: str, secret: str, message: Message, now: datetime) -> Request:
    if not secret:
        raise TailgaugeError("PagerDuty needs a routing key")
    if len(message.alerts) != 1:
        raise TailgaugeError(f"a PagerDuty event holds one alert, not {len(message.alerts)}")
    (alert,) = message.alerts
    event: dict[str, object] = {
        "routing_key": secret,
        "event_action": "resolve" if message.event is Event.RESOLVED else "trigger",
        "dedup_key": _dedup_key(alert.id),
        "payload": _payload(alert, message.event),
        "client": "tailgauge",
    }
    if link := safe_link(alert.link):
        event |= {"client_url": link, "links": [{"href": link, "text": "Open in tailgauge"}]}
    return Request(url, json_bytes(event))


def _dedup_key(alert_id: str) -> str:
    encoded = alert_id.encode()
    return alert_id if len(encoded) <= _NAME_BYTES else hashlib.sha256(encoded).hexdigest()


def _payload(alert: Alert, event: Event) -> dict[str, object]:
    # The summary is all that a call or a text message gives.
    parts = [alert.title if event is Event.FIRING else wording.heading(alert, event)]
    if event is Event.RESOLVED:
        parts.append(wording.ending(alert))
    elif alert.cause or event is Event.UPDATED:
        parts.append(wording.cause(alert, event))
    labels = {name: alert.labels[name] for name in LABELS if alert.labels.get(name)}
    names = {
        "source": labels.get("node") or labels.get("deployment") or "tailgauge",
        "component": labels.get("deployment"),
        "class": alert.name.value,
    }
    details = wording.facts(alert, event) | labels
    return {
        "summary": fit(one_line(". ".join(part.removesuffix(".") for part in parts)), _SUMMARY_BYTES),
        "severity": _SEVERITIES[alert.severity],
        "timestamp": rfc3339(alert.started_at),
        **{key: fit(name, _NAME_BYTES) for key, name in names.items() if name},
        "custom_details": {key: fit(text, _DETAIL_BYTES) for key, text in details.items()},
    }
