"""Counting the spans that will never arrive, and saying so without flooding the log."""

import logging
import math
import threading
import time

log = logging.getLogger(__name__)

_BETWEEN_WARNINGS_SECONDS = 60


class Losses:
    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._warned_seconds = -math.inf

    def add(self, count: int, reason: str) -> None:
        with self._lock:
            self.count += count
        if time.monotonic() - self._warned_seconds > _BETWEEN_WARNINGS_SECONDS:
            self._warned_seconds = time.monotonic()
            log.warning("spans are being lost, %d so far, and count against coverage: %s", self.count, reason)
