"""How far this node's clock is from the collector's."""

import time
from typing import NamedTuple

import httpx

from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.urls import shown_url, unreachable

NOTABLE_OFFSET_SECONDS = 1.0

_TRIES = 3
_TIMEOUT_SECONDS = 3


class Offset(NamedTuple):
    error_seconds: float  # Half the round trip, which bounds the error.
    seconds: float  # Positive if this node is ahead.


def measure_offset(session: httpx.Client) -> Offset:
    return min(_one_try(session) for _ in range(_TRIES))


def _one_try(session: httpx.Client) -> Offset:
    sent_at, began = time.time(), time.monotonic()
    try:
        response = session.get("/healthz", auth=None, timeout=_TIMEOUT_SECONDS)
        theirs = float(response.json()["time_unix_ms"]) / 1000
    except httpx.HTTPError as error:
        raise unreachable(session, error) from None
    except (ValueError, KeyError, TypeError):
        raise UnavailableError(
            f"{shown_url(session)} does not answer as a tailgauge collector does"
        ) from None
    half_trip = (time.monotonic() - began) / 2
    return Offset(half_trip, sent_at + half_trip - theirs)
