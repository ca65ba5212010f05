"""Wires up what the config drives: counting, alerts, delivery, reports, gauges and the heartbeat."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tailgauge.alerts.links import Links
from tailgauge.model.alerts import Alerts
from tailgauge.model.config import Config
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, Range, to_datetime, to_unix_us
from tailgauge.service import gauges, lookups, queries
from tailgauge.service.alerting import Alerter
from tailgauge.service.budgets import STALE_AFTER_US, Budgets
from tailgauge.service.chores import Chore
from tailgauge.service.counting import Rounds
from tailgauge.service.couriers import Couriers
from tailgauge.service.ingest import Ingest
from tailgauge.service.live_config import LiveConfig
from tailgauge.service.metrics import Metrics
from tailgauge.service.reporting import Reporter
from tailgauge.service.retaining import enforce_retention
from tailgauge.service.silences import find_config_problems
from tailgauge.service.standings import with_budgets
from tailgauge.service.vitals import PARTS, Vitals
from tailgauge.service.worker import Worker
from tailgauge.store import alerts, outbox, stages
from tailgauge.store.database import Database
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.serving import background

_RECENT_US = 5 * MINUTE_US
_MOST_RESOLVED = 200
_MOST_EXACT_REQUESTS = 10_000


class Compliance:
    def __init__(
        self,
        database: Database,
        ingest: Ingest,
        worker: Worker,
        metrics: Metrics,
        config: LiveConfig | None = None,
        dashboard_url: str | None = None,
        trace_url: str | None = None,
    ) -> None:
        self._database, self._worker, self._gauges = database, worker, metrics.gauges
        self.config, self.links = config or LiveConfig(), Links(dashboard_url, trace_url)
        self._for_budgets = Rounds(worker.helper)
        self._hearing = ingest.hearing
        worker.pressure = ingest.admission.saturation
        self.budgets = Budgets(database)
        self.reporter = Reporter(database, self._current, self.links)
        self.couriers = Couriers(database, self._current, self.clock_us)
        alerter = Alerter(database, self.config, ingest.hearing, self.links)
        # The least and the most rest between two runs, in seconds.
        self._alerting = [
            Chore("counting", Rounds(worker.helper).step, self.clock_us, 2, 45),
            Chore("the check of incidents", self._led(alerter.check_incidents), self.clock_us, 2, 5),
            Chore("the check of objectives", self._led(alerter.check_objectives), self.clock_us, 10, 60),
            Chore(
                "the check for silence",
                lambda now_us: alerter.check_silence(now_us, worker.crew.leads),
                self.clock_us,
                2,
                10,
            ),
        ]
        self.vitals = Vitals(database, self._current, ingest.hearing, worker, self._alerting)
        self.chores = [
            Chore("checking in", self._check_in, self.clock_us, 2, 2),
            Chore("reloading", lambda now_us: self._reload(alerter, now_us), self.clock_us, 1, 5),
            *self._alerting,
            Chore("the report schedule", self._led(self.reporter.keep_schedule), self.clock_us, 10, 300),
            Chore("the export of traffic", self._export_traffic, self.clock_us, 10, 60),
            Chore("the export of budgets", self._export_budgets, self.clock_us, 15, 300),
            Chore("retention", self._led(self._retain), self.clock_us, 600, 600),
            Chore("the heartbeat", self.vitals.beat, self.clock_us, 1, 1),
        ]

    def clock_us(self) -> int:
        return self._worker.clock_us()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.config.record(self._database, self.clock_us())
        self._check_in(self.clock_us())
        loops: list[Callable[[threading.Event], None]] = [self.couriers.run]
        loops += [partial(chore.run, pressure=self._worker.pressure) for chore in self.chores]
        try:
            with background("compliance", lambda stop: _side_by_side(loops, stop)):
                yield
        finally:
            with suppress(UnavailableError):  # The others then notice by themselves.
                self._worker.crew.leave()

    def alerts(self) -> Alerts:
        now_us = self.clock_us()
        with self._database.snapshot() as connection:
            found = [one.alert for one in alerts.load_alerts(connection, now_us - 7 * DAY_US)]
            silences = alerts.load_silences(connection, now_us)
            unmatchable = find_config_problems(connection, self._current())
        firing = sorted(
            (one for one in found if not one.resolved_at),
            key=lambda one: (-one.severity.rank, bool(one.silenced_by)),
        )
        checked_us = min(chore.done_us or 0 for chore in self._alerting)
        mistake = [f"The config file was not reloaded: {self.config.problem}"] if self.config.problem else []
        return Alerts(
            checked_at=to_datetime(checked_us) if checked_us else None,
            destinations=[one.name for one in self._current().destinations],
            problems=[*mistake, *self.vitals.stalls(now_us).values(), *unmatchable],
            alerts=[*firing, *[one for one in found if one.resolved_at][:_MOST_RESOLVED]],
            silences=silences,
        )

    def _current(self) -> Config:
        return self.config.current

    def _led(self, work: Callable[[int], object]) -> Callable[[int], object]:
        """Work that one collector does for all."""
        return lambda now_us: work(now_us) if self._worker.crew.leads else None

    def _check_in(self, now_us: int) -> None:
        self._worker.crew.check_in(self._worker.own_until_us, self._hearing.last_stored_us)

    def _retain(self, now_us: int) -> None:
        with self._database.transaction() as connection:
            stages.forget_stages(connection, now_us)
        self.config.follow_retention(self._database)
        enforce_retention(self._database, self._current(), now_us)

    def _reload(self, alerter: Alerter, now_us: int) -> None:
        self.config.reload(self._database, now_us)
        self._led(alerter.check_config)(now_us)

    def _export_traffic(self, now_us: int) -> None:
        stalls = self.vitals.stalls(now_us)
        with self._database.snapshot() as connection:
            firing = [one.alert for one in alerts.load_alerts(connection)]
            pending = {
                one.name: outbox.backlog(connection, one.name).pending for one in self._current().destinations
            }
        stalled = {part: part in stalls for part in PARTS}
        readings = list(gauges.of_alerting(firing, pending, stalled, not self.config.problem))
        # Whole minutes, which roll-ups answer alone.
        recent = Range(now_us - _RECENT_US, now_us).outer(MINUTE_US)
        summary = queries.summary(self._database, recent, max_exact_requests=_MOST_EXACT_REQUESTS)
        readings += gauges.of_traffic(summary, lookups.health(self._database, None, None, now_us))
        self._gauges.publish("traffic", readings, good_for_seconds=180)

    def _export_budgets(self, now_us: int) -> bool:
        self.couriers.give_up_on_removed(now_us)
        if not self._for_budgets.step(now_us, with_budgets(Range(now_us, now_us + MINUTE_US))):
            return False
        latest = self.budgets.refresh(self._for_budgets.counted_until_us, fold=False)
        left_us = to_unix_us(latest.as_of) + STALE_AFTER_US - now_us
        self._gauges.publish("budgets", list(gauges.of_objectives(latest)), left_us / SECOND_US)
        return True


def _side_by_side(loops: Sequence[Callable[[threading.Event], None]], stop: threading.Event) -> None:
    """One signal stops them all, so that their last steps end together and not one after another."""
    threads = [threading.Thread(target=loop, args=(stop,), daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
