"""Standard Webhooks."""

import base64
import hmac
from datetime import datetime

import httpx

from tailgauge.destinations import wording
from tailgauge.destinations.exchange import Reply, Request
from tailgauge.destinations.retries import Outcome
from tailgauge.destinations.text import json_bytes
from tailgauge.model.alerts import Message
from tailgauge.model.times import rfc3339
from tailgauge_agent.errors import TailgaugeError


def request(url: str, secret: str, message: Message, now: datetime) -> Request:
    body = json_bytes({"type": message.event, "timestamp": rfc3339(message.at), "data": _data(message)})
    timestamp = int(now.timestamp())
    headers = {"webhook-id": message.id, "webhook-timestamp": str(timestamp)}
    if secret:
        signatures = (signature(each, message.id, timestamp, body) for each in secret.split())
        headers["webhook-signature"] = " ".join(signatures)
    return Request(url, body, headers)


def outcome(reply: Reply) -> Outcome:
    if httpx.codes.is_success(reply.status):
        return "delivered"
    return "failed" if reply.status == httpx.codes.GONE else "retry"


def signature(secret: str, message_id: str, timestamp: int, body: bytes) -> str:
    digest = hmac.digest(_key(secret), f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def _key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if not key:
        raise TailgaugeError("the signing secret is not whsec_ followed by base64")
    return key


def _data(message: Message) -> dict[str, object]:
    if report := message.report:
        return {"report": {"title": wording.report_title(report)} | report.model_dump(mode="json")}
    return {
        "alerts": [
            alert.model_dump(mode="json") | {"lasted_seconds": wording.lasted_seconds(alert)}
            for alert in message.alerts
        ]
    }
