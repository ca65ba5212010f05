"""The objectives as they last stood. Working them out takes a large fleet seconds, which no page can wait."""

import threading
import time
from contextlib import suppress

from tailgauge.model.standings import Standings
from tailgauge.model.times import MINUTE_US, SECOND_US, to_unix_us
from tailgauge.service.standings import standings
from tailgauge.store.database import Database
from tailgauge_agent.errors import UnavailableError

STALE_AFTER_US = 15 * MINUTE_US

_REFRESH_AFTER_US = 20 * SECOND_US  # A little longer than the background job rests when all is well.
_MAX_WAIT_SECONDS = 3


class Budgets:
    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._latest: Standings | None = None
        self._last_refresh_seconds = 0.0

    def refresh(self, now_us: int, fold: bool = True) -> Standings:
        with self._lock:
            return self._refresh(now_us, fold)

    def at_hand(self, now_us: int) -> Standings | None:
        latest = self._latest
        return latest if latest and now_us - to_unix_us(latest.as_of) <= STALE_AFTER_US else None

    def refreshed_if_quick(self, now_us: int) -> Standings | None:
        """Returns the standings at hand, after bringing them up to date if that takes little time."""
        latest = self.at_hand(now_us)
        is_due = latest and now_us - to_unix_us(latest.as_of) > _REFRESH_AFTER_US
        if is_due and self._last_refresh_seconds < _MAX_WAIT_SECONDS and not self._lock.locked():
            with suppress(UnavailableError):  # The page then says how old they are.
                return self.refresh(now_us)
        return latest

    def waited_for(self, now_us: int) -> Standings:
        if latest := self.refreshed_if_quick(now_us):
            return latest
        with self._lock:  # They may be under way.
            return self.at_hand(now_us) or self._refresh(now_us, fold=True)

    def _refresh(self, now_us: int, fold: bool) -> Standings:
        began_seconds = time.monotonic()
        try:
            judged = standings(self._database, now_us, fold)
        finally:
            self._last_refresh_seconds = time.monotonic() - began_seconds
        # The background job judges as of the start of its round, which a page may have overtaken.
        if self._latest is None or judged.as_of >= self._latest.as_of:
            self._latest = judged
        return judged
