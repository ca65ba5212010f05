"""One try at a delivery. Nothing here raises, and nothing returned or logged holds a URL or a secret."""

from collections.abc import Callable
from datetime import UTC, datetime

import httpx
from pydantic import SecretStr

from tailgauge.destinations import alertmanager, details, pagerduty, slack, webhook
from tailgauge.destinations.exchange import Reply, Request, exchange
from tailgauge.destinations.retries import Outcome, retry_after_seconds, usual_outcome
from tailgauge.model.alerts import Attempt, Message
from tailgauge.model.config import Destination, DestinationKind
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.urls import is_url

TIMEOUT_SECONDS = 15

_KINDS = {
    DestinationKind.WEBHOOK: (webhook.request, webhook.outcome),
    DestinationKind.SLACK: (slack.request, slack.outcome),
    DestinationKind.PAGERDUTY: (pagerduty.request, usual_outcome),
    DestinationKind.ALERTMANAGER: (alertmanager.request, usual_outcome),
}


def send(destination: Destination, message: Message, now: datetime) -> Attempt:
    build, judge = _KINDS[destination.kind]
    secret = destination.secret.get_secret_value().strip() if destination.secret else ""
    return _attempt(destination.url, secret, lambda url: build(url, secret, message, now), judge, now)


def ping(url: SecretStr) -> Attempt:
    """Tells a heartbeat service that tailgauge is at work."""
    return _attempt(url, "", Request, usual_outcome, datetime.now(UTC))


def _attempt(
    hidden_url: SecretStr,
    secret: str,
    build: Callable[[str], Request],
    judge: Callable[[Reply], Outcome],
    now: datetime,
) -> Attempt:
    url = hidden_url.get_secret_value().strip()
    if not is_url(url, ("http", "https")):
        return Attempt(outcome="failed", detail="the URL is not a valid http or https one")
    try:
        request = build(url)
    except TailgaugeError as error:
        return Attempt(outcome="failed", detail=str(error))
    except Exception as error:
        return Attempt(outcome="failed", detail=f"the message could not be written ({type(error).__name__})")
    try:
        reply = exchange(request, TIMEOUT_SECONDS)
    except Exception as error:
        return Attempt(outcome="retry", detail=details.of_error(error, TIMEOUT_SECONDS))
    outcome = judge(reply)
    if outcome == "delivered":
        return Attempt(outcome=outcome, detail=f"HTTP {reply.status}")
    detail = details.of_reply(reply, url, secret)
    if httpx.codes.is_success(reply.status):
        detail += " (not the reply of this kind of destination; check the URL)"
    wait_seconds = retry_after_seconds(reply, now) if outcome == "retry" else None
    return Attempt(outcome=outcome, detail=detail, retry_after_seconds=wait_seconds)
