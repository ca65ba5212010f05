"""Who has sent data lately. Ingest notes it in memory, and the check for silence stores it."""

import threading

import sqlalchemy as sa

from tailgauge.model.alert_state import Heard
from tailgauge.model.alerts import MAX_CLOCK_LAG_US
from tailgauge.model.requests import Replica
from tailgauge.model.times import MINUTE_US, SECOND_US, Range, ceil_to
from tailgauge.store.alerts import load_heard
from tailgauge.store.requests import load_replicas
from tailgauge.store.rollups import load_activity

_LIVE_US = 3 * MINUTE_US  # Older data is an import or a backlog, and its sender is not expected to go on.
# Unless it keeps arriving equally late, within this jitter and for this long: then a clock is behind.
_LAG_JITTER_US = 15 * SECOND_US
_STEADY_LAG_US = 30 * SECOND_US


class Hearing:
    def __init__(self) -> None:
        self.last_stored_us: int | None = None
        self._lock = threading.Lock()
        self._notes: dict[tuple[str, str, bool], Heard] = {}
        self._lags_us: dict[int, tuple[int, int]] = {}  # By replica, its lag and since when it has had it.

    def note_requests(self, replica: Replica, at_us: int, newest_data_us: int) -> None:
        lag_us = at_us - newest_data_us
        if _LIVE_US <= lag_us <= MAX_CLOCK_LAG_US and self._is_steady(replica.id, lag_us, at_us):
            self.note(Heard("lagging_replica", str(replica.id), at_us, replica.simulated), at_us)
            newest_data_us = at_us
        self.note(Heard("deployment", replica.deployment, at_us, replica.simulated), newest_data_us)

    def note(self, heard: Heard, newest_data_us: int) -> None:
        live = newest_data_us > heard.at_us - _LIVE_US
        with self._lock:
            self.last_stored_us = heard.at_us
            # An agent that works off its spool is alive. Old spans say nothing of a deployment.
            if live or heard.kind == "agent":
                self._notes[heard.kind, heard.name, live] = heard

    def take(self) -> tuple[list[Heard], list[Heard]]:
        """Those with live data, and the others."""
        with self._lock:
            notes, self._notes = self._notes, {}
        live = [heard for key, heard in notes.items() if key[2]]
        return live, [heard for key, heard in notes.items() if not key[2]]

    def _is_steady(self, replica_id: int, lag_us: int, at_us: int) -> bool:
        with self._lock:
            usual_us, since_us = self._lags_us.setdefault(replica_id, (lag_us, at_us))
            if abs(lag_us - usual_us) > _LAG_JITTER_US:
                self._lags_us[replica_id] = (lag_us, at_us)
                return False
        return at_us - since_us >= _STEADY_LAG_US


def load_clock_lags_us(connection: sa.Connection, now_us: int) -> dict[str, int]:
    """Returns by deployment how far the clock of a sender of its spans is behind, in whole minutes."""
    heard_us = {
        int(heard.name): heard.at_us
        for heard in load_heard(connection, ["lagging_replica"])
        if heard.at_us > now_us - MAX_CLOCK_LAG_US
    }
    if not heard_us:
        return {}
    replicas, lags_us = load_replicas(connection), dict[str, int]()
    for key, activity in load_activity(connection, Range(now_us - 2 * MAX_CLOCK_LAG_US, now_us + 1)).items():
        if (lag_us := heard_us.get(key, 0) - activity.last_end_unix_us) > 0:
            name = replicas[key].deployment
            lags_us[name] = max(lags_us.get(name, 0), ceil_to(lag_us, MINUTE_US))
    return lags_us
