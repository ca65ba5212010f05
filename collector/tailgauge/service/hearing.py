"""Who has sent data lately. Ingest notes it in memory, and the check for silence stores it."""

import threading

from tailgauge.model.alert_state import Heard
from tailgauge.model.times import MINUTE_US

_LIVE_US = 3 * MINUTE_US  # Older data is an import or a backlog, and its sender is not expected to go on.


class Hearing:
    def __init__(self) -> None:
        self.last_stored_us: int | None = None
        self._lock = threading.Lock()
        self._notes: dict[tuple[str, str, bool], Heard] = {}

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
