"""The background worker that analyzes each replica again wherever data has arrived.

Ingest records each arrival in the analysis queue. A pass of the worker turns those changes into jobs, and
does as many as fit in a few seconds. Jobs that are left stay in the queue, and come back as changes in the
next pass. With several collectors, each takes a share of the replicas.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tailgauge.analysis.diagnosis.analyzer import is_settled
from tailgauge.analysis.diagnosis.incidents.revisions import (
    MAX_INCIDENT_SILENCE_US,
)
from tailgauge.analysis.diagnosis.triage import TRIAGE_LOOKBACK_US, TriageSample
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange, merge_ranges
from tailgauge.service.clock import get_now_us
from tailgauge.service.correlation.joins import (
    MAX_DECODE_WAIT_US,
    correlate_stored_requests,
    count_lone_prefills,
)
from tailgauge.service.diagnosis.evidence import save_due_evidence
from tailgauge.service.diagnosis.job_planning import plan_jobs, split_into_hours
from tailgauge.service.diagnosis.loader import ReplicaLoader
from tailgauge.service.diagnosis.reanalysis import reanalyze_replica
from tailgauge.service.diagnosis.scheduler import AnalysisScheduler
from tailgauge.service.runtime.membership import Membership
from tailgauge.service.runtime.metrics import CollectorMetrics
from tailgauge.service.runtime.worker_process import WorkerProcess
from tailgauge.store.db.database import Database, RejectedValueError, take_lock
from tailgauge.store.diagnosis import analysis_queue, baselines, incidents
from tailgauge.store.diagnosis.analysis_queue import AnalysisJob, QueuedChange, ReplicaShard
from tailgauge.store.telemetry import rollups
from tailgauge.store.telemetry.requests import load_mean_latencies
from tailgauge_agent.shared.errors import UnavailableError

log = logging.getLogger(__name__)

# A pass starts no more jobs after this long, once it has analyzed this many replicas.
_PASS_SECONDS = 3.0
_MIN_REPLICAS_PER_PASS = 2
# Once it has caught up, the worker rests for this many times the length of its pass, within these bounds.
# That leaves most of a core to ingest.
_REST_FACTOR = 3
_MIN_REST_SECONDS = 2.0
_MAX_REST_SECONDS = 10.0
# While it is behind, it pauses for this long times the cube of the pressure on ingest. So it hardly pauses
# until ingest is nearly saturated.
_MAX_YIELD_SECONDS = 18.0
# With this many replicas left waiting after a pass, the worker is far behind. It then moves the analysis to a
# second process, and learns baselines less often.
_FAR_BEHIND_REPLICAS = 20
# Data that is dated further in the future than this waits for its time.
_MAX_FUTURE_US = 15 * MINUTE_US

# Prefills without a decode leg are counted in steps of between these lengths.
_MIN_PREFILL_COUNT_STEP_US = 5 * MINUTE_US
_MAX_PREFILL_COUNT_STEP_US = 2 * HOUR_US
# A new worker counts them this far back, which covers a time for which the collector may have been down.
_PREFILL_COUNT_LOOKBACK_US = HOUR_US


class _ClaimedWork(NamedTuple):
    """What one pass took from the queue."""

    jobs: list[AnalysisJob]
    loader: ReplicaLoader | None  # None if the queue was empty.
    open_incidents: dict[int, list[Incident]]
    is_queue_longer: bool  # The queue had more changes than one pass takes.


class AnalysisWorker:
    """Works through the analysis queue. Call `run` in a thread, or `run_pass` to do one pass."""

    def __init__(
        self, database: Database, metrics: CollectorMetrics, clock_us: Callable[[], int] = get_now_us
    ) -> None:
        self.clock_us = clock_us
        self.membership = Membership(database)
        self.worker_process = WorkerProcess(database)
        # This collector has analyzed everything in its share that had arrived by this time.
        self.locally_analyzed_until_us = self.clock_us()
        # Returns how much ingest needs the core, from 0 to 1. The collector replaces it.
        self.ingest_pressure: Callable[[], float] = lambda: 0
        self._database = database
        self._metrics = metrics
        self._scheduler = AnalysisScheduler()
        self.last_pass_us = self.locally_analyzed_until_us  # When the latest whole pass began.
        self._last_job_ids: set[int] = set()
        self._waiting_since_us: dict[int, int] = {}  # For each replica that the last pass had no time for.
        self._prefills_counted_until_us = self.clock_us() - MAX_DECODE_WAIT_US - _PREFILL_COUNT_LOOKBACK_US

    @property
    def analyzed_until_us(self) -> int:
        """Everything that had arrived by this time has been analyzed, by whichever collector."""
        others_us = [member.analyzed_until_us for member in self.membership.other_members]
        return min([self.locally_analyzed_until_us, *others_us])

    @property
    def _is_far_behind(self) -> bool:
        return len(self._waiting_since_us) >= _FAR_BEHIND_REPLICAS

    def run(self, stop: threading.Event) -> None:
        """Do passes until `stop` is set. A pass that fails is tried again, and each error is logged once."""
        last_error = None
        while not stop.is_set():
            began = time.monotonic()
            try:
                # In a running collector, another task folds the pending rollups.
                is_caught_up = self.run_pass(stop, fold=False)
                last_error = None
                if self._is_far_behind:
                    self.worker_process.is_enabled = True
                if not is_caught_up:
                    stop.wait(_MAX_YIELD_SECONDS * self.ingest_pressure() ** 3)
                    continue
            except Exception as error:
                if str(error) != last_error:
                    is_unexpected = not isinstance(error, UnavailableError)
                    log.error("analysis is held up: %s", error, exc_info=is_unexpected)
                last_error = str(error)
            rest_seconds = _REST_FACTOR * (time.monotonic() - began)
            stop.wait(min(max(_MIN_REST_SECONDS, rest_seconds), _MAX_REST_SECONDS))

    def run_pass(self, stop: threading.Event, fold: bool = True) -> bool:
        """Do one pass, and return whether nothing is left to do. Two collectors can safely do one at once.

        With `fold`, first fold all pending rollups, for a caller that runs no other task to do that.
        """
        began_us = self.clock_us()
        shard = self.membership.shard
        while fold and not stop.is_set() and rollups.fold_pending(self._database):
            pass
        with self._database.snapshot() as connection:
            changes = analysis_queue.load_changes(connection, shard, began_us + _MAX_FUTURE_US)
        # The jobs that the last pass left in the queue bring no new requests.
        self._correlate_requests([change for change in changes if change.id not in self._last_job_ids])
        work = self._claim_work(changes, shard, began_us)
        self._last_job_ids = {job.id for job in work.jobs}

        jobs = self._order_jobs(work, began_us)
        done_count = self._run_jobs(jobs, work.loader, stop) if work.loader else 0
        if stop.is_set():
            return False
        with self._database.transaction() as connection:
            incidents.close_abandoned_incidents(connection, self.clock_us() - MAX_INCIDENT_SILENCE_US)
        if self.membership.is_leader:
            save_due_evidence(self._database, self.clock_us())

        self._scheduler.record_analyzed({job.replica_id for job in jobs[:done_count]}, began_us)
        self._waiting_since_us = {
            job.replica_id: self._waiting_since_us.get(job.replica_id, self.last_pass_us)
            for job in jobs[done_count:]
        }
        if work.is_queue_longer:
            return False
        self.last_pass_us = began_us
        self.locally_analyzed_until_us = min(self._waiting_since_us.values(), default=began_us)
        self._metrics.analyzed_until.set(self.locally_analyzed_until_us / 1e6)
        return done_count == len(jobs)

    def _claim_work(self, changes: Sequence[QueuedChange], shard: ReplicaShard, now_us: int) -> _ClaimedWork:
        """Replace the changes in the queue with jobs.

        Jobs for other collectors' replicas stay there for them.
        """
        with self._database.transaction() as connection:
            take_lock(connection, "queue")
            changes = analysis_queue.claim_changes(connection, changes)
            open_incidents = incidents.load_open_incidents(connection)
            if not changes:
                return _ClaimedWork([], None, open_incidents, is_queue_longer=False)
            changed_range = TimeRange(
                min(change.time_range.start_us for change in changes),
                max(change.time_range.end_us for change in changes),
            )
            loader = ReplicaLoader(connection, changed_range, now_us + _MAX_FUTURE_US)
            jobs = analysis_queue.add_jobs(
                connection, list(plan_jobs(connection, changes, loader, open_incidents))
            )
        return _ClaimedWork(
            jobs=[job for job in jobs if shard.has_replica(job.replica_id)],
            loader=loader,
            open_incidents=open_incidents,
            is_queue_longer=len(changes) == analysis_queue.MAX_CHANGES_PER_PASS,
        )

    def _order_jobs(self, work: _ClaimedWork, now_us: int) -> list[AnalysisJob]:
        replica_ids = list({job.replica_id for job in work.jobs})
        triage_samples = None
        with self._database.snapshot() as connection:
            current_baselines = baselines.load_current_baselines(connection, replica_ids)
            settled_ids = {
                current.replica_id for current in current_baselines if is_settled(current.baseline)
            }
            if self._waiting_since_us:  # Only a fleet that is too large for one pass needs triage.
                rows = load_mean_latencies(
                    connection, replica_ids, TimeRange(now_us - TRIAGE_LOOKBACK_US, now_us)
                )
                triage_samples = {replica_id: TriageSample(*figures) for replica_id, *figures in rows}
        return self._scheduler.order_jobs(work.jobs, settled_ids, triage_samples, work.open_incidents, now_us)

    def _run_jobs(self, jobs: Sequence[AnalysisJob], loader: ReplicaLoader, stop: threading.Event) -> int:
        """Do jobs in order until the pass's time is up, and return how many were done."""
        deadline = time.monotonic() + _PASS_SECONDS
        analyzed_ids: set[int] = set()
        for done_count, job in enumerate(jobs):
            is_within_minimum = (
                len(analyzed_ids) < _MIN_REPLICAS_PER_PASS and job.replica_id not in analyzed_ids
            )
            if stop.is_set() or (time.monotonic() > deadline and not is_within_minimum):
                return done_count
            analyzed_ids.add(job.replica_id)
            self._run_job(job, loader)
        return len(jobs)

    def _run_job(self, job: AnalysisJob, loader: ReplicaLoader) -> None:
        """Do one job. If the database is unavailable, raise and leave the job in the queue."""
        replica = loader.replicas[job.replica_id]
        try:
            self.worker_process.call(
                reanalyze_replica, loader, replica, job.time_range, self.clock_us(), self._is_far_behind
            )
            self._metrics.analyses.labels("done").inc()
        except Exception as error:
            if isinstance(error, UnavailableError) and not isinstance(error, RejectedValueError):
                # In case this job is what caused the error, let the other replicas go first next time.
                self._scheduler.record_analyzed([replica.id], self.clock_us())
                raise
            # One replica's odd data must not stop the others. Its coverage will show the gap.
            log.exception("the analysis of %s failed", replica.label)
            self._metrics.analyses.labels("failed").inc()
        with self._database.transaction() as connection:
            analysis_queue.finish_job(connection, job)

    def _correlate_requests(self, changes: Sequence[QueuedChange]) -> None:
        """Match up what several sources saw of the newly arrived requests. A failure here is only logged."""
        request_ranges = merge_ranges(
            (change.time_range for change in changes if change.replica_id), MINUTE_US
        )
        try:
            hours = split_into_hours(request_ranges)
            correlate_stored_requests(self._database, hours, self.clock_us(), self._metrics.requests.record)
            self._count_lone_prefills()
        except UnavailableError:
            raise
        except Exception:
            log.exception("views of the same requests could not be joined")
            self._metrics.analyses.labels("failed").inc()

    def _count_lone_prefills(self) -> None:
        """Count the prefills whose decode leg never came.

        No arrival shows that, so this goes by the clock.
        """
        now_us = self.clock_us()
        start_us = self._prefills_counted_until_us
        end_us = min(now_us - MAX_DECODE_WAIT_US, start_us + _MAX_PREFILL_COUNT_STEP_US)
        if end_us - start_us >= _MIN_PREFILL_COUNT_STEP_US:
            count_lone_prefills(self._database, TimeRange(start_us, end_us), now_us)
            self._prefills_counted_until_us = end_us
