"""The event loop's selector, which knows how long bytes may have lain unread."""

import selectors
import time
from array import array

_LONGEST_WAIT_SECONDS = 0.001


class WatchfulSelector(selectors.DefaultSelector):
    """What a socket holds now arrived after `looked_seconds`, or the look before this one had found it."""

    def __init__(self) -> None:
        super().__init__()
        self.watching = False  # Short waits keep that bound tight, but cost CPU.
        self.looked_seconds = self._latest_seconds = time.monotonic()
        self.stalled_seconds = 0.0  # In all, while watching.
        self.lags_seconds: array[float] | None = None  # If set, it gets how late each look came.

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.watching and (timeout is None or timeout > _LONGEST_WAIT_SECONDS):
            timeout = _LONGEST_WAIT_SECONDS
        wait_seconds = timeout or 0
        if 0 < wait_seconds < _LONGEST_WAIT_SECONDS:
            # epoll would round it up to a millisecond, and each request would start late.
            time.sleep(wait_seconds)
            timeout = 0
        events = super().select(timeout)
        now_seconds = time.monotonic()
        lag_seconds = max(now_seconds - self._latest_seconds - wait_seconds, 0)
        if self.watching and lag_seconds > _LONGEST_WAIT_SECONDS:
            self.stalled_seconds += lag_seconds
        if self.lags_seconds is not None:
            self.lags_seconds.append(lag_seconds)
        self.looked_seconds, self._latest_seconds = self._latest_seconds, now_seconds
        return events
