"""Which replies are worth another try, and when."""

from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

import httpx

from tailgauge.destinations.exchange import Reply

Outcome = Literal["delivered", "retry", "failed"]

# A wrong header must not hold back a page for days.
MAX_RETRY_AFTER_SECONDS = 3600


def usual_outcome(reply: Reply) -> Outcome:
    if httpx.codes.is_success(reply.status):
        return "delivered"
    is_busy = reply.status in (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)
    return "retry" if is_busy or httpx.codes.is_server_error(reply.status) else "failed"


def retry_after_seconds(reply: Reply, now: datetime) -> float | None:
    text = reply.headers.get("retry-after", "").strip()
    try:
        seconds = float(text) if text.replace(".", "").isdecimal() else _seconds_until(text, now)
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


def _seconds_until(http_date: str, now: datetime) -> float:
    moment = parsedate_to_datetime(http_date)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - now).total_seconds()
