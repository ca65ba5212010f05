"""Work that repeats in a thread of its own, and says when it last got done."""

import logging
import threading
import time
from collections.abc import Callable

from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)


class Chore:
    def __init__(
        self,
        name: str,
        work: Callable[[int], object],
        clock_us: Callable[[], int],
        rest_seconds: float,
        longest_rest_seconds: float,
    ) -> None:
        """`work` takes the time. It returns False if it has more to do."""
        self.name = name
        self.done_us: int | None = None
        self.problem: str | None = None
        self._work, self._clock_us = work, clock_us
        self._rest_seconds, self._longest_rest_seconds = rest_seconds, longest_rest_seconds

    def once(self) -> bool:
        began_us = self._clock_us()
        finished = self._work(began_us) is not False
        self.done_us, self.problem = began_us, None
        return finished

    def run(self, stop: threading.Event, pressure: Callable[[], float] = lambda: 0) -> None:
        """`pressure` says, from 0 to 1, how much ingest needs the core."""
        worked_seconds = 0.0  # In the runs that left more to do.
        while not stop.is_set():
            began = time.monotonic()
            try:
                if not self.once():
                    worked_seconds += time.monotonic() - began
                    stop.wait(
                        min(10 * pressure() ** 3 * (time.monotonic() - began), self._longest_rest_seconds)
                    )
                    continue
            except Exception as error:
                if self.problem != str(error) and not stop.is_set():
                    expected = isinstance(error, UnavailableError)
                    log.error("%s is held up: %s", self.name, error, exc_info=not expected)
                self.problem = str(error)
            # Resting longer after more work leaves the cores to ingest.
            rest_seconds = (10 + 30 * pressure() ** 3) * (worked_seconds + time.monotonic() - began)
            worked_seconds = 0
            stop.wait(min(max(self._rest_seconds, rest_seconds), self._longest_rest_seconds))
