"""Whether tailgauge itself works, and the heartbeat that stops when it does not."""

import logging
from collections.abc import Callable, Sequence

from tailgauge.destinations.sending import ping
from tailgauge.model.config import Config, Heartbeat
from tailgauge.model.times import SECOND_US
from tailgauge.model.units import counted, format_duration
from tailgauge.service.chores import Chore
from tailgauge.service.hearing import Hearing
from tailgauge.service.worker import Worker
from tailgauge.store import outbox
from tailgauge.store.database import Database
from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)

PARTS = ("ingest", "analysis", "alerting", "delivery")


class Vitals:
    def __init__(
        self,
        database: Database,
        config: Callable[[], Config],
        hearing: Hearing,
        worker: Worker,
        alerting: Sequence[Chore],
    ) -> None:
        self._database, self._config, self._hearing = database, config, hearing
        self._worker, self._alerting = worker, alerting
        self._started_us = worker.clock_us()
        self._beat_us: int | None = None
        self._last_trouble: object = None

    def stalls(self, now_us: int) -> dict[str, str]:
        """By part, what is wrong with it."""
        config = self._config()
        heartbeat = config.heartbeat
        patience_seconds = heartbeat.stalled_after_seconds if heartbeat else Heartbeat.stalled_after_seconds

        def overdue(since_us: int | None) -> str | None:
            seconds = (now_us - (since_us or self._started_us)) / SECOND_US
            return format_duration(seconds) if seconds > patience_seconds else None

        found = {}
        if (not heartbeat or heartbeat.needs_data) and (length := overdue(self._last_stored_us)):
            found["ingest"] = f"Nothing has been stored for {length}."
        if length := overdue(self._worker.analysed_until_us):
            found["analysis"] = f"The analysis is {length} behind."
        for chore in self._alerting:
            if length := overdue(chore.done_us):
                found["alerting"] = f"{chore.name.capitalize()} has not run for {length}."
        try:
            with self._database.snapshot() as connection:
                backlogs = {one.name: outbox.backlog(connection, one.name) for one in config.destinations}
        except UnavailableError:
            return found | {"ingest": "The database does not answer."}
        stuck = []
        for name, backlog in backlogs.items():
            if backlog.waiting_since_us and (length := overdue(backlog.waiting_since_us)):
                stuck.append(
                    f"{counted(backlog.pending, 'message')} to {name} could not be sent for {length}."
                )
            elif backlog.last_failure:
                stuck.append(f"The last message to {name} failed: {backlog.last_failure}.")
        return found | ({"delivery": " ".join(stuck)} if stuck else {})

    def beat(self, now_us: int) -> None:
        heartbeat = self._config().heartbeat
        if not heartbeat or (
            self._beat_us and now_us - self._beat_us < heartbeat.interval_seconds * SECOND_US
        ):
            return
        self._beat_us = now_us
        # A collector that restarts over and over must not beat on the strength of having just started.
        began = [chore.done_us for chore in self._alerting]
        if not all(began) or (heartbeat.needs_data and not self._last_stored_us):
            self._beat_us = None
        elif stalls := self.stalls(now_us):
            self._complain(set(stalls), f"the heartbeat is held back. {' '.join(stalls.values())}")
        elif (attempt := ping(heartbeat.url)).outcome != "delivered":
            self._complain(attempt.detail, f"the heartbeat did not arrive ({attempt.detail})")
        else:
            self._last_trouble = None

    @property
    def _last_stored_us(self) -> int | None:
        times_us = [self._hearing.last_stored_us, *(one.stored_us for one in self._worker.crew.others)]
        return max(filter(None, times_us), default=None)

    def _complain(self, trouble: object, text: str) -> None:
        if trouble != self._last_trouble:
            log.warning("%s", text)
        self._last_trouble = trouble
