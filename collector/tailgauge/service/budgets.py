"""The objectives as they last stood. Working them out takes a large fleet seconds, which no page can wait."""

import threading

from tailgauge.model.standings import Standings
from tailgauge.model.times import MINUTE_US, to_unix_us
from tailgauge.service.standings import standings
from tailgauge.store.database import Database

STALE_AFTER_US = 15 * MINUTE_US


class Budgets:
    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._latest: Standings | None = None

    def refresh(self, now_us: int, fold: bool = True) -> Standings:
        with self._lock:
            self._latest = standings(self._database, now_us, fold)
            return self._latest

    def at_hand(self, now_us: int) -> Standings | None:
        latest = self._latest
        return latest if latest and now_us - to_unix_us(latest.as_of) <= STALE_AFTER_US else None

    def waited_for(self, now_us: int) -> Standings:
        if latest := self.at_hand(now_us):
            return latest
        with self._lock:  # They may be under way.
            latest = self.at_hand(now_us)
        return latest or self.refresh(now_us)
