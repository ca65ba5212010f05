"""The background worker: folds roll-ups, and analyses each replica again wherever data has arrived."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import sqlalchemy as sa

from tailgauge.analysis.diagnosis import is_settled
from tailgauge.model.requests import Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, Range, join_ranges
from tailgauge.service.evidence import keep_due_evidence
from tailgauge.service.ingest import now_us
from tailgauge.service.joining import join
from tailgauge.service.metrics import Metrics
from tailgauge.service.reanalysis import ABANDONED_US, reanalyse
from tailgauge.service.studies import Fleet
from tailgauge.store import analysis_queue, baselines, incidents, rollups
from tailgauge.store.database import Database, lock
from tailgauge.store.samples import sightings
from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 10.0
_BACKLOG_SECONDS = 5.0


class Worker:
    def __init__(self, database: Database, metrics: Metrics, clock_us: Callable[[], int] = now_us) -> None:
        self.clock_us = clock_us
        self.analysed_until_us = self.clock_us()
        self._last_problem: str | None = None
        self._own_jobs: set[int] = set()  # They stay in the queue, and bring nothing new to join.
        self._database = database
        self._metrics = metrics

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            began = time.monotonic()
            try:
                caught_up, self._last_problem = self.work(stop), None
                if not caught_up:
                    continue
            except Exception as error:
                if self._last_problem != str(error):
                    log.error(
                        "analysis is held up: %s", error, exc_info=not isinstance(error, UnavailableError)
                    )
                self._last_problem = str(error)
            # Resting longer after more work leaves most of a core to ingest.
            stop.wait(min(max(_REST_SECONDS, 3 * (time.monotonic() - began)), _LONGEST_REST_SECONDS))

    def work(self, stop: threading.Event) -> bool:
        """One pass, and whether it left nothing to do. Doing it on two collectors at once does no harm."""
        began_us = self.clock_us()
        while not stop.is_set() and rollups.fold_pending(self._database):
            pass
        with self._database.snapshot() as connection:
            changes = analysis_queue.waiting(connection)
        self._join([change for change in changes if change.id not in self._own_jobs])
        with self._database.transaction() as connection:
            lock(connection, "queue")
            seen = {change.id for change in changes}
            changes = [change for change in analysis_queue.waiting(connection) if change.id in seen]
            whole = join_ranges((change.span for change in changes), 2**62)
            fleet = Fleet(connection, whole[0]) if changes else None
            work = list(_jobs(connection, changes, fleet)) if fleet else []
            jobs = sorted(analysis_queue.replace(connection, changes, work), key=lambda job: job.span)
            self._own_jobs = {job.id for job in jobs}
            latest = baselines.latest_baselines(connection, [job.replica_id for job in jobs])
            settled = {key for key, baseline, _ in latest if is_settled(baseline)}
        # Every replica's newest data comes first, unless its normal has yet to be learned from its oldest.
        # A backlog gets what is left of the pass.
        urgent = {job.replica_id: job for job in reversed(jobs)}
        urgent |= {job.replica_id: job for job in jobs if job.replica_id in settled}
        backlog = [job for job in reversed(jobs) if urgent[job.replica_id] != job]
        for job in urgent.values():
            if fleet and not stop.is_set():
                self._do(job, fleet)
        deadline = time.monotonic() + _BACKLOG_SECONDS
        while fleet and backlog and time.monotonic() < deadline and not stop.is_set():
            self._do(backlog.pop(), fleet)
        if stop.is_set():
            return False
        with self._database.transaction() as connection:
            incidents.close_abandoned(connection, self.clock_us() - ABANDONED_US)
        keep_due_evidence(self._database, self.clock_us())
        if backlog or len(changes) == analysis_queue.TAKE_ROWS:
            return False
        self.analysed_until_us = began_us
        self._metrics.analysed_until.set(began_us / 1e6)
        return True

    def _join(self, changes: Sequence[analysis_queue.Change]) -> None:
        arrived = join_ranges((change.span for change in changes if change.replica_id), MINUTE_US)
        hours = [
            Range(at_us, at_us + HOUR_US).cut_to(one) for one in arrived for at_us in range(*one, HOUR_US)
        ]
        try:
            join(self._database, hours, self.clock_us())
        except UnavailableError:
            raise
        except Exception:
            log.exception("views of the same requests could not be joined")
            self._metrics.analyses.labels("failed").inc()

    def _do(self, job: analysis_queue.Job, fleet: Fleet) -> None:
        replica = fleet.replicas[job.replica_id]
        try:
            reanalyse(self._database, fleet, replica, job.span, self.clock_us())
            self._metrics.analyses.labels("done").inc()
        except UnavailableError:
            raise
        except Exception:
            # One replica's odd data must not stop the others. Its coverage shows the gap.
            log.exception("the analysis of %s failed", replica.label)
            self._metrics.analyses.labels("failed").inc()
        with self._database.transaction() as connection:
            analysis_queue.finish(connection, [job.id])


def _jobs(
    connection: sa.Connection, changes: Sequence[analysis_queue.Change], fleet: Fleet
) -> Iterator[tuple[int, Range]]:
    spans: dict[int | str | None, list[Range]] = {}
    for change in changes:
        spans.setdefault(change.node or change.replica_id, []).append(change.span)
    in_trouble = incidents.load_open(connection)
    for replica, served in fleet.lifetimes.items():
        lifetime = served.widened(MINUTE_US)
        nodes = (
            {replica.node} if replica.node else {node for node, _ in sightings(connection, replica, lifetime)}
        )
        sampled = [
            span
            for node in nodes
            for span in join_ranges(spans.get(node, []), MINUTE_US)
            if span.overlaps(lifetime)
            # An engine that stalls sends no more spans.
            or (
                span.start_us > served.start_us
                and fleet.is_current(replica)
                and (replica.id in in_trouble or _still_runs(connection, replica, node, span))
            )
        ]
        for span in join_ranges([*spans.get(replica.id, []), *sampled], HOUR_US):
            # An hour at a time bounds the memory that one job needs.
            for start_us in range(span.start_us, span.end_us, HOUR_US):
                yield replica.id, Range(start_us, min(start_us + HOUR_US, span.end_us))


def _still_runs(connection: sa.Connection, replica: Replica, node: str, span: Range) -> bool:
    return any(seen_on == node for seen_on, _ in sightings(connection, replica, span))
