"""Notices when a part of the collector has stalled, and sends the heartbeat only while none has."""

import logging
from collections.abc import Callable, Sequence

from tailgauge.destinations.delivery import send_heartbeat
from tailgauge.model.config import CollectorConfig, HeartbeatConfig
from tailgauge.model.times import SECOND_US
from tailgauge.model.units import format_count, format_duration
from tailgauge.service.alerting.last_seen import LastSeenTracker
from tailgauge.service.diagnosis.worker import AnalysisWorker
from tailgauge.service.runtime.periodic_task import PeriodicTask
from tailgauge.store.alerting import outbox
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis import analysis_queue
from tailgauge_agent.shared.errors import UnavailableError

log = logging.getLogger(__name__)

WATCHED_PARTS = ("ingest", "analysis", "alerting", "delivery")


class Watchdog:
    """Watches each of `WATCHED_PARTS` by the time at which it last made progress."""

    def __init__(
        self,
        database: Database,
        get_config: Callable[[], CollectorConfig],
        last_seen: LastSeenTracker,
        worker: AnalysisWorker,
        alerting_tasks: Sequence[PeriodicTask],
    ) -> None:
        self._database = database
        self._get_config = get_config
        self._last_seen = last_seen
        self._worker = worker
        self._alerting_tasks = alerting_tasks
        self._started_us = worker.clock_us()
        self._last_heartbeat_us: int | None = None  # When one was last due, whether or not it was sent.
        self._last_warning_topic: object = None

    def find_stalls(self, now_us: int) -> dict[str, str]:
        """Returns a description of each part that is stalled, by the part's name."""
        heartbeat = self._get_config().heartbeat
        stalls = {}
        needs_data = heartbeat is None or heartbeat.needs_data
        if needs_data and (delay := self._format_if_overdue(self._last_stored_us, now_us)):
            stalls["ingest"] = f"Nothing has been stored for {delay}."
        if delay := self._format_if_overdue(self._worker.analyzed_until_us, now_us):
            stalls["analysis"] = f"The analysis is {delay} behind."
        for task in self._alerting_tasks:
            if delay := self._format_if_overdue(task.last_success_us, now_us):
                stalls["alerting"] = f"{task.name.capitalize()} has not run for {delay}."
        try:
            if "analysis" in stalls and self._is_analyzing_history(now_us):
                del stalls["analysis"]
            if delivery_problems := self._find_delivery_problems(now_us):
                stalls["delivery"] = " ".join(delivery_problems)
        except UnavailableError:
            stalls["ingest"] = "The database does not answer."
        return stalls

    def send_heartbeat_if_due(self, now_us: int) -> None:
        """Calls the heartbeat's URL once in each interval, unless some part is stalled."""
        heartbeat = self._get_config().heartbeat
        if not heartbeat or not self._has_started_working(heartbeat):
            return
        last_us = self._last_heartbeat_us
        if last_us and now_us - last_us < heartbeat.interval_seconds * SECOND_US:
            return
        self._last_heartbeat_us = now_us

        if stalls := self.find_stalls(now_us):
            self._warn_once(set(stalls), f"the heartbeat is not being sent. {' '.join(stalls.values())}")
            return
        attempt = send_heartbeat(heartbeat.url)
        if attempt.outcome == "delivered":
            self._last_warning_topic = None
        else:
            self._warn_once(attempt.detail, f"the heartbeat did not arrive ({attempt.detail})")

    @property
    def _last_stored_us(self) -> int | None:
        """When any collector on this database last stored data."""
        times_us = [member.stored_us for member in self._worker.membership.other_members]
        times_us.append(self._last_seen.last_stored_us)
        return max((at_us for at_us in times_us if at_us), default=None)

    def _is_analyzing_history(self, now_us: int) -> bool:
        """Whether the analysis keeps up with new data, and is behind only with history, as of an import."""
        if self._format_if_overdue(self._worker.last_pass_us, now_us):
            return False
        with self._database.snapshot() as connection:
            return analysis_queue.has_only_history(connection, now_us, round(self._limit_seconds * SECOND_US))

    @property
    def _limit_seconds(self) -> float:
        heartbeat = self._get_config().heartbeat
        return heartbeat.stalled_after_seconds if heartbeat else HeartbeatConfig.stalled_after_seconds

    def _has_started_working(self, heartbeat: HeartbeatConfig) -> bool:
        """Whether each check has run and data has arrived, so that a crash loop does not look healthy."""
        if heartbeat.needs_data and not self._last_stored_us:
            return False
        return all(task.last_success_us for task in self._alerting_tasks)

    def _format_if_overdue(self, last_progress_us: int | None, now_us: int) -> str | None:
        """Returns the time since the last progress, or since the start, if it is long enough for a stall."""
        idle_seconds = (now_us - (last_progress_us or self._started_us)) / SECOND_US
        return format_duration(idle_seconds) if idle_seconds > self._limit_seconds else None

    def _find_delivery_problems(self, now_us: int) -> list[str]:
        """Returns a sentence for each destination whose messages are overdue, or whose latest one failed."""
        with self._database.snapshot() as connection:
            names = self._get_config().destination_names
            backlogs = {name: outbox.load_backlog(connection, name) for name in names}
        problems = []
        for name, backlog in backlogs.items():
            since_us = backlog.waiting_since_us
            if since_us and (delay := self._format_if_overdue(since_us, now_us)):
                messages = format_count(backlog.pending, "message")
                problems.append(f"{messages} to {name} could not be sent for {delay}.")
            elif backlog.last_failure:
                problems.append(f"The last message to {name} failed: {backlog.last_failure}.")
        return problems

    def _warn_once(self, topic: object, warning: str) -> None:
        """Logs a warning, unless the previous one had the same topic."""
        if topic != self._last_warning_topic:
            log.warning("%s", warning)
        self._last_warning_topic = topic
