"""Sets up and runs the collector's periodic tasks: counting, alerts, delivery, reports, gauges and retention.

Every collector runs all the tasks, but some do nothing unless it is the leader (see `membership`).
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tailgauge.alerts.links import DashboardLinks
from tailgauge.model.alerting.alerts import AlertsOverview
from tailgauge.model.config import CollectorConfig
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, TimeRange, to_datetime, to_unix_us
from tailgauge.service.alerting.evaluator import AlertEvaluator
from tailgauge.service.alerting.notifier import Notifier
from tailgauge.service.alerting.silences import find_config_problems
from tailgauge.service.diagnosis.replica_status import load_health
from tailgauge.service.diagnosis.worker import AnalysisWorker
from tailgauge.service.latency.deployment_traffic import load_engine_traffic
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.service.prometheus.follower import PrometheusFollower
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.service.retention.enforcement import enforce_retention
from tailgauge.service.runtime import gauges
from tailgauge.service.runtime.live_config import LiveConfig
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.service.runtime.periodic_task import PeriodicTask
from tailgauge.service.runtime.watchdog import WATCHED_PARTS, Watchdog
from tailgauge.service.sla.reporter import SlaReporter
from tailgauge.service.slo.counter import BackgroundCounter
from tailgauge.service.slo.status import extend_to_budget_periods
from tailgauge.service.slo.status_cache import MAX_STATUS_AGE_US, SloStatusCache
from tailgauge.service.telemetry.ingest import Ingest
from tailgauge.store.alerting import alerts, outbox
from tailgauge.store.correlation import stages
from tailgauge.store.db.database import Database
from tailgauge.store.prometheus import sources
from tailgauge_agent.shared.daemon import run_in_background
from tailgauge_agent.shared.errors import UnavailableError

# The overview of alerts includes those that resolved within this time, up to this many.
_RESOLVED_ALERTS_SHOWN_US = 7 * DAY_US
_MAX_RESOLVED_ALERTS = 200
# The traffic gauges describe the requests of this much recent time.
_TRAFFIC_WINDOW_US = 5 * MINUTE_US
# If they are not refreshed for this long, they are no longer exported.
_TRAFFIC_GAUGES_LIFETIME_SECONDS = 180
# With more requests than this in that window, the gauges' percentiles come from histograms, which is cheaper.
_MAX_EXACT_REQUESTS = 10_000

# How far a Prometheus was read is remembered for this long after it has left the config file.
_FORGET_SOURCE_AFTER_US = 30 * DAY_US

_Work = Callable[[int], object]  # Takes the current time in µs. See `PeriodicTask`.


class BackgroundJobs:
    """Owns the periodic tasks, and the objects that they share with the API's routes.

    Nothing runs outside `running()`, so a test can step through `tasks` on a clock that it controls.
    """

    def __init__(
        self,
        database: Database,
        ingest: Ingest,
        worker: AnalysisWorker,
        metrics: CollectorMetrics,
        config: LiveConfig | None = None,
        dashboard_url: str | None = None,
        trace_url: str | None = None,
    ) -> None:
        self._database = database
        self._worker = worker
        self._gauges = metrics.gauges
        self._request_metrics = metrics.requests
        metrics.requests.clock_us = self.clock_us
        self._last_seen = ingest.last_seen
        worker.ingest_pressure = ingest.admission.get_saturation_ratio

        self.config = config or LiveConfig()
        self.links = DashboardLinks(dashboard_url, trace_url)
        self.slo_status_cache = SloStatusCache(database)
        self.reporter = SlaReporter(database, self._get_config, self.links)
        self.notifier = Notifier(database, self._get_config, self.links, self.clock_us)
        self._evaluator = AlertEvaluator(database, self.config, ingest.last_seen, self.links)
        self.follower = PrometheusFollower(database, ingest, self._get_config, self.clock_us)
        self._budget_counter = BackgroundCounter(worker.worker_process)

        def every(min_seconds: float, max_seconds: float, name: str, work: _Work) -> PeriodicTask:
            """The rest between two runs is within these limits, and is longer after a slower run."""
            return PeriodicTask(name, work, self.clock_us, min_seconds, max_seconds)

        # Alerts depend on these, so the watchdog reports a stall if one of them stops.
        self._alerting_tasks = [
            every(2, 45, "counting", BackgroundCounter(worker.worker_process).step),
            every(2, 5, "the check of incidents", self._on_leader(self._evaluator.check_incidents)),
            every(10, 60, "the check of objectives", self._on_leader(self._evaluator.check_objectives)),
            every(2, 10, "the check for silence", self._check_silent_senders),
        ]
        self.watchdog = Watchdog(database, self._get_config, ingest.last_seen, worker, self._alerting_tasks)
        self.tasks = [
            every(2, 2, "checking in", self._check_in),
            every(1, 5, "reloading", self._reload_config),
            every(2, 2, "following Prometheus", self.follower.start_readings),
            *self._alerting_tasks,
            every(10, 300, "the report schedule", self._on_leader(self.reporter.run_schedule)),
            every(10, 60, "the export of traffic", self._export_traffic),
            every(5, 30, "the export of requests", self._export_requests),
            every(15, 300, "the export of budgets", self._export_budgets),
            every(
                30, 60, "the search for failed attempts", self._on_leader(ingest.count_unresolved_attempts)
            ),
            every(600, 600, "retention", self._on_leader(self._enforce_retention)),
            every(1, 1, "the heartbeat", self.watchdog.send_heartbeat_if_due),
        ]

    def clock_us(self) -> int:
        return self._worker.clock_us()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the tasks and the notifier in background threads for the duration of the block."""
        self.config.save_to_database(self._database, self.clock_us())
        self._check_in(self.clock_us())
        try:
            with run_in_background("background jobs", self._run_threads):
                yield
        finally:
            self.follower.close()
            # If the database is away, the other collectors will notice that this one stops checking in.
            with suppress(UnavailableError):
                self._worker.membership.leave()

    def load_alerts_overview(self) -> AlertsOverview:
        """Returns the alerts and silences, together with anything that is wrong with alerting itself."""
        now_us = self.clock_us()
        with self._database.snapshot() as connection:
            stored = alerts.load_alerts(connection, now_us - _RESOLVED_ALERTS_SHOWN_US)
            silences = alerts.load_silences(connection, now_us)
            config_problems = find_config_problems(connection, self._get_config())
        firing = [tracked.alert for tracked in stored if not tracked.alert.resolved_at]
        firing.sort(key=lambda alert: (-alert.severity.rank, bool(alert.silenced_by)))
        resolved = [tracked.alert for tracked in stored if tracked.alert.resolved_at][:_MAX_RESOLVED_ALERTS]

        problems = [*self.watchdog.find_stalls(now_us).values(), *config_problems]
        if self.config.reload_error:
            problems.insert(0, f"The config file was not reloaded: {self.config.reload_error}")
        checked_us = min(task.last_success_us or 0 for task in self._alerting_tasks)
        return AlertsOverview(
            checked_at=to_datetime(checked_us) if checked_us else None,
            destinations=self._get_config().destination_names,
            problems=problems,
            alerts=[self.links.add_runbook_url(alert) for alert in firing + resolved],
            silences=silences,
        )

    def _run_threads(self, stop: threading.Event) -> None:
        """One event stops all the threads, so that their last steps end together and shutdown is quick."""
        threads = [threading.Thread(target=self.notifier.run, args=(stop,), daemon=True)]
        for task in self.tasks:
            arguments = (stop, self._worker.ingest_pressure)
            threads.append(threading.Thread(target=task.run, args=arguments, daemon=True))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _get_config(self) -> CollectorConfig:
        return self.config.current

    def _on_leader(self, work: _Work) -> _Work:
        """Wraps work that one collector does for all, so that the others skip it."""
        return lambda now_us: work(now_us) if self._worker.membership.is_leader else None

    def _check_in(self, now_us: int) -> None:
        analyzed_until_us = self._worker.locally_analyzed_until_us
        self._worker.membership.check_in(analyzed_until_us, self._last_seen.last_stored_us)

    def _check_silent_senders(self, now_us: int) -> None:
        self._evaluator.check_silent_senders(now_us, self._worker.membership.is_leader)
        if self._worker.membership.is_leader:
            self._evaluator.check_prometheus_servers(now_us)

    def _reload_config(self, now_us: int) -> None:
        self.config.reload(self._database, now_us)
        if self._worker.membership.is_leader:
            self._evaluator.check_config(now_us)

    def _enforce_retention(self, now_us: int) -> None:
        with self._database.transaction() as connection:
            stages.delete_expired_stages(connection, now_us)
            sources.delete_idle_sources(connection, now_us - _FORGET_SOURCE_AFTER_US)
        self.config.adopt_stored_retention(self._database)
        enforce_retention(self._database, self._get_config(), now_us)

    def _export_traffic(self, now_us: int) -> None:
        """Refreshes the gauges for recent traffic, for alerts, and for the state of tailgauge itself."""
        stalls = self.watchdog.find_stalls(now_us)
        with self._database.snapshot() as connection:
            firing = [tracked.alert for tracked in alerts.load_alerts(connection)]
            names = self._get_config().destination_names
            pending_counts = {name: outbox.load_backlog(connection, name).pending for name in names}
            servers = load_source_statuses(connection, self._get_config(), now_us)
        stalled_parts = {part: part in stalls for part in WATCHED_PARTS}
        is_config_ok = not self.config.reload_error
        readings = list(gauges.read_alerting(firing, pending_counts, stalled_parts, is_config_ok))
        readings += gauges.read_prometheus_servers(servers)

        # A range of whole minutes can be answered from roll-ups alone.
        window = TimeRange(now_us - _TRAFFIC_WINDOW_US, now_us).align_outward(MINUTE_US)
        summary = load_summary(self._database, window, max_exact_requests=_MAX_EXACT_REQUESTS)
        readings += gauges.read_traffic(summary, load_health(self._database, None, None, now_us))
        with self._database.snapshot() as connection:
            readings += gauges.read_untraced(load_engine_traffic(connection, window, pool_replicas=False))
        self._gauges.publish("traffic", readings, _TRAFFIC_GAUGES_LIFETIME_SECONDS)

    def _export_requests(self, now_us: int) -> None:
        self._request_metrics.refresh(self._database, self._get_config().max_metric_tenants)

    def _export_budgets(self, now_us: int) -> bool:
        """Refreshes the objectives' statuses and gauges. Returns False if there is more to count first."""
        # This has nothing to do with budgets. It runs here because it is too small for a separate task.
        self.notifier.fail_orphaned_messages(now_us)
        budget_periods = extend_to_budget_periods(TimeRange(now_us, now_us + MINUTE_US))
        if not self._budget_counter.step(now_us, budget_periods):
            return False
        statuses = self.slo_status_cache.refresh(self._budget_counter.counted_until_us, fold=False)
        lifetime_us = to_unix_us(statuses.as_of) + MAX_STATUS_AGE_US - now_us
        self._gauges.publish("budgets", list(gauges.read_objectives(statuses)), lifetime_us / SECOND_US)
        return True
