"""How far this node's clock is from the collector's."""

import logging
import threading
import time
from typing import NamedTuple

import httpx

from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.urls import shown_url, unreachable

log = logging.getLogger(__name__)

NOTABLE_OFFSET_SECONDS = 1.0

_CHECK_SECONDS = 2
_MEASURE_SECONDS = 60
_TRIES = 3
_TIMEOUT_SECONDS = 3


class Offset(NamedTuple):
    error_seconds: float  # Half the round trip, which bounds the error.
    seconds: float  # Positive if this node is ahead.


class OffsetTracker:
    """This node's offset from the collector's clock at any moment.

    It counts from the last measurement by the time since boot, which setting the clock does not change. So
    the offset is right as soon as the clock is set, and stays known while the collector is down.
    """

    def __init__(self, session: httpx.Client) -> None:
        self._session = session
        self._collector_time_at_boot: float | None = None
        self._logged_seconds = 0.0

    def read_seconds(self) -> float | None:
        """Positive if this node is ahead. None until the collector has answered once."""
        if self._collector_time_at_boot is None:
            return None
        return _node_time_at_boot() - self._collector_time_at_boot

    def run(self, stop: threading.Event) -> None:
        """Measure once a minute. Do so sooner while the offset is unknown, and after the clock was set."""
        measured_at, time_at_boot = time.monotonic(), _node_time_at_boot()
        while not stop.wait(_CHECK_SECONDS):
            was_set = abs(_node_time_at_boot() - time_at_boot) >= NOTABLE_OFFSET_SECONDS
            if was_set or self.read_seconds() is None or time.monotonic() - measured_at >= _MEASURE_SECONDS:
                measured_at, time_at_boot = time.monotonic(), _node_time_at_boot()
                self.measure()

    def measure(self) -> None:
        """Move the offset no further than a measurement proves, as a busy collector answers late."""
        try:
            measured = measure_offset(self._session)
        except UnavailableError:
            return  # The sender reports the outage.
        before = self.read_seconds() or 0.0
        seconds = min(
            max(before, measured.seconds - measured.error_seconds), measured.seconds + measured.error_seconds
        )
        self._collector_time_at_boot = _node_time_at_boot() - seconds
        if abs(seconds) >= NOTABLE_OFFSET_SECONDS > abs(self._logged_seconds):
            log.warning(
                "this node's clock is %.1f s %s the collector's, which corrects its times by that;"
                " check NTP on both machines",
                abs(seconds),
                "ahead of" if seconds > 0 else "behind",
            )
        self._logged_seconds = seconds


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


def _node_time_at_boot() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
