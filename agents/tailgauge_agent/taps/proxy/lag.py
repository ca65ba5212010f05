"""Noticing that the tap itself is late, which it would otherwise charge to the server."""

import asyncio
import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_LATE_SECONDS = 0.003  # The 2 ms that are promised, and 1 by which the loop rounds a wait up.
_TICKS_IN_A_VERDICT = 600
_LATE_SHARE = 0.01


class LagWatch:
    def __init__(self) -> None:
        self._lags_seconds: list[float] = []

    async def run(self, is_busy: Callable[[], bool]) -> None:
        while True:
            due_seconds = time.monotonic() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            lag_seconds = time.monotonic() - due_seconds
            if is_busy():
                self._lags_seconds.append(lag_seconds)
            if len(self._lags_seconds) >= _TICKS_IN_A_VERDICT:
                self.judge()

    def judge(self) -> None:
        lags_seconds, self._lags_seconds = self._lags_seconds, []
        late = sum(seconds > _LATE_SECONDS for seconds in lags_seconds)
        if late > _LATE_SHARE * len(lags_seconds):
            log.warning(
                "the tap cannot keep up: it was over 2 ms late at %d of %d checks, by up to %.0f ms, "
                "and its timings include that; give it a core of its own, or run more taps",
                late,
                len(lags_seconds),
                1000 * max(lags_seconds),
            )
