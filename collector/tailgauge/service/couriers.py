"""Empties the outbox. Each destination has a thread of its own, so a dead one delays no other."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tailgauge.alerts.links import Links
from tailgauge.alerts.messages import GIVEN_UP_US, new_message, next_attempt_us, trial_messages
from tailgauge.destinations.sending import TIMEOUT_SECONDS, send
from tailgauge.model.alerts import Delivery, Event
from tailgauge.model.config import Config, Destination, DestinationKind
from tailgauge.model.times import MINUTE_US, SECOND_US, to_datetime
from tailgauge.service.chores import Chore
from tailgauge.store import alerts, outbox
from tailgauge.store.database import Database

log = logging.getLogger(__name__)

_LEASE_US = round((TIMEOUT_SECONDS + 5) * SECOND_US)
# Alertmanager forgets its alerts when it restarts, so they are repeated, and resolves for a while too.
_REPEAT_US = MINUTE_US
_RESOLVES_REPEATED_US = 5 * MINUTE_US
_POLL_SECONDS = 1


class Couriers:
    def __init__(self, database: Database, config: Callable[[], Config], clock_us: Callable[[], int]) -> None:
        self._database, self._config, self._clock_us = database, config, clock_us
        self._repeated_us: dict[str, int] = {}

    def run(self, stop: threading.Event) -> None:
        stops: dict[str, threading.Event] = {}
        while True:
            wanted = set() if stop.is_set() else {one.name for one in self._config().destinations}
            for name in stops.keys() - wanted:
                stops.pop(name).set()
            for name in wanted - stops.keys():
                work = partial(self.deliver, name)
                chore = Chore(f"delivery to {name}", work, self._clock_us, _POLL_SECONDS, _POLL_SECONDS)
                stops[name] = threading.Event()
                threading.Thread(target=chore.run, args=(stops[name],), name=chore.name, daemon=True).start()
            if stop.wait(_POLL_SECONDS) and not stops:
                return

    def deliver(self, name: str, now_us: int) -> bool:
        """Tries one message. False if another may follow at once."""
        destination = next((one for one in self._config().destinations if one.name == name), None)
        if destination is None:
            return True
        with self._database.transaction() as connection:
            claimed = outbox.claim(connection, name, now_us, _LEASE_US)
        if claimed is None:
            self._repeat(destination, now_us)
            return True
        attempt = send(destination, claimed.message, to_datetime(now_us))
        now_us = self._clock_us()
        next_us = next_attempt_us(attempt, claimed.attempts, claimed.created_us, now_us)
        with self._database.transaction() as connection:
            outbox.record(connection, claimed.id, attempt, next_us, now_us)
            if attempt.retry_after_seconds and next_us:
                outbox.hold_back(connection, name, next_us)
        if attempt.outcome != "delivered" and (claimed.attempts == 1 or not next_us):
            plan = "it will be tried again" if next_us else "it is given up"
            log.warning("a message to %s did not arrive (%s); %s", name, attempt.detail, plan)
        return destination.kind is DestinationKind.SLACK  # It takes one a second.

    def give_up_on_removed(self, now_us: int) -> None:
        with self._database.transaction() as connection:
            outbox.abandon_others(
                connection, [one.name for one in self._config().destinations], now_us - GIVEN_UP_US
            )

    def trial(self, name: str | None, links: Links) -> list[Delivery]:
        """Tried once, at once, and logged like any other."""

        def try_one(destination: Destination) -> list[int]:
            ids = []
            for message in trial_messages(links.page("sla"), self._clock_us()):
                attempt = send(destination, message, to_datetime(self._clock_us()))
                with self._database.transaction() as connection:
                    ids.append(outbox.enqueue(connection, destination.name, message))
                    outbox.record(connection, ids[-1], attempt, None, self._clock_us())
                if attempt.outcome != "delivered":
                    break
            return ids

        chosen = self._config().chosen_destinations(name)
        with ThreadPoolExecutor(len(chosen)) as pool:
            ids = [row_id for own in pool.map(try_one, chosen) for row_id in own]
        with self._database.snapshot() as connection:
            return outbox.load_deliveries(connection, len(ids), ids)

    def _repeat(self, destination: Destination, now_us: int) -> None:
        due = now_us - self._repeated_us.get(destination.name, 0) >= _REPEAT_US
        if destination.kind is DestinationKind.ALERTMANAGER and due:
            self._repeated_us[destination.name] = now_us
            with self._database.snapshot() as connection:
                on_record = alerts.load_alerts(connection, now_us - _RESOLVES_REPEATED_US)
            if told := [one.alert for one in on_record if destination.name in one.told]:
                attempt = send(destination, new_message(Event.FIRING, now_us, told), to_datetime(now_us))
                if attempt.outcome != "delivered":
                    log.warning(
                        "the alerts could not be repeated to %s (%s)", destination.name, attempt.detail
                    )
