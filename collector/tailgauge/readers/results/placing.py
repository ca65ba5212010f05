"""Where in time the requests of a file go, when it has no clock for them."""

import heapq
from collections.abc import Sequence
from datetime import datetime

from tailgauge.model.times import PLAUSIBLE, SECOND_US, rfc3339, to_unix_us
from tailgauge.readers.results.runs import Origin
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call

_LEAST_SECONDS = 0.001  # What a request of unknown length takes up.


def plausible_ns(unix_ns: float | None) -> int | None:
    if unix_ns is None or not PLAUSIBLE.start_us <= unix_ns / 1000 < PLAUSIBLE.end_us:
        return None
    return round(unix_ns)


def in_turn(calls: Sequence[Call], streams: int | None, requests_per_second: float | None) -> list[float]:
    """When each would begin, in seconds, if sent in order at this rate with so many at a time."""
    free_at = [0.0] * min(streams or len(calls), len(calls))
    offsets = []
    for position, call in enumerate(calls):
        offsets.append(max(free_at[0], position / requests_per_second if requests_per_second else 0))
        heapq.heapreplace(free_at, offsets[-1] + (call.e2e_seconds or _LEAST_SECONDS))
    return offsets


def place(
    calls: Sequence[Call],
    offsets_seconds: Sequence[float],
    origin: Origin,
    ended: datetime | None = None,
    began: datetime | None = None,
) -> str:
    """Sets their starts, and returns the words for what those rest on."""
    first = min(offsets_seconds)
    length = max(at + (call.e2e_seconds or 0) for at, call in zip(offsets_seconds, calls, strict=True))
    if began := began or origin.facts.start:
        start_us, words = to_unix_us(began), f"to begin at {rfc3339(began)}"
    else:
        start_us = to_unix_us(ended or origin.modified) - round((length - first) * SECOND_US)
        if ended:
            words = f"to end at its date, {rfc3339(ended)}"
        else:
            words = f"to end at the file's own time, {rfc3339(origin.modified)}"
            words += "; --start gives its true beginning, without which an imported copy counts again"
    if not (plausible_ns(start_us * 1000) and plausible_ns(start_us * 1000 + (length - first) * 1e9)):
        raise TailgaugeError(f"{origin.name} would lie outside 2015 to 2099; --start gives its beginning")
    for call, offset in zip(calls, offsets_seconds, strict=True):
        call.start_unix_ns = start_us * 1000 + round((offset - first) * 1e9)
    return words
