"""The background worker: analyses each replica again wherever data has arrived."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import sqlalchemy as sa

from tailgauge.analysis.diagnosis import is_settled
from tailgauge.analysis.triage import GLANCE_US, Glance
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, Range, join_ranges
from tailgauge.service.crew import Crew
from tailgauge.service.evidence import keep_due_evidence
from tailgauge.service.helper import Helper
from tailgauge.service.ingest import now_us
from tailgauge.service.joining import DECODE_PATIENCE_US, count_lone_prefills, join
from tailgauge.service.metrics import Metrics
from tailgauge.service.reanalysis import ABANDONED_US, reanalyse
from tailgauge.service.rota import Rota
from tailgauge.service.studies import Fleet
from tailgauge.store import analysis_queue, baselines, incidents, rollups
from tailgauge.store.analysis_queue import Job
from tailgauge.store.database import BadValueError, Database, lock
from tailgauge.store.requests import load_pace
from tailgauge.store.samples import sightings
from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 10.0
_PASS_SECONDS = 3.0
_LEAST_A_PASS = 2
_MANY_WAITING = 20
_AHEAD_US = 15 * MINUTE_US  # Data from further in the future waits for its time.
_LONE_PREFILLS_STEP_US = 5 * MINUTE_US


class Worker:
    def __init__(self, database: Database, metrics: Metrics, clock_us: Callable[[], int] = now_us) -> None:
        self.clock_us = clock_us
        self.crew, self.helper = Crew(database), Helper(database)
        self.own_until_us = self._last_pass_us = self.clock_us()
        self.pressure: Callable[[], float] = lambda: 0  # From 0 to 1: how much ingest needs the core.
        self._last_problem: str | None = None
        self._own_jobs: set[int] = set()  # They stay in the queue, and bring nothing new to join.
        self._waiting_since_us: dict[int, int] = {}  # By replica.
        # A restart looks back over the time for which the collector may have been down.
        self._prefills_counted_until_us = self.clock_us() - DECODE_PATIENCE_US - HOUR_US
        self._rota = Rota()
        self._database = database
        self._metrics = metrics

    @property
    def analysed_until_us(self) -> int:
        """What had arrived by then is analysed, by whichever collector."""
        return min([self.own_until_us, *(one.analysed_until_us for one in self.crew.others)])

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            began = time.monotonic()
            try:
                # Beside a running worker, the counting folds at its own pace.
                caught_up, self._last_problem = self.work(stop, fold=False), None
                self.helper.wanted |= len(self._waiting_since_us) >= _MANY_WAITING
                if not caught_up:
                    stop.wait(_PASS_SECONDS * 6 * self.pressure() ** 3)
                    continue
            except Exception as error:
                if self._last_problem != str(error):
                    log.error(
                        "analysis is held up: %s", error, exc_info=not isinstance(error, UnavailableError)
                    )
                self._last_problem = str(error)
            # Resting longer after more work leaves most of a core to ingest.
            stop.wait(min(max(_REST_SECONDS, 3 * (time.monotonic() - began)), _LONGEST_REST_SECONDS))

    def work(self, stop: threading.Event, fold: bool = True) -> bool:
        """One pass, and whether it left nothing to do. Doing it on two collectors at once does no harm."""
        began_us, share = self.clock_us(), self.crew.share
        while fold and not stop.is_set() and rollups.fold_pending(self._database):
            pass
        with self._database.snapshot() as connection:
            changes = analysis_queue.waiting(connection, share, began_us + _AHEAD_US)
        self._join([change for change in changes if change.id not in self._own_jobs])
        with self._database.transaction() as connection:
            lock(connection, "queue")
            changes = analysis_queue.take(connection, changes)
            whole = join_ranges((change.span for change in changes), 2**62)
            fleet = Fleet(connection, whole[0], began_us + _AHEAD_US) if changes else None
            in_trouble = incidents.load_open(connection)
            work = list(_jobs(connection, changes, fleet, in_trouble)) if fleet else []
            jobs = [job for job in analysis_queue.add_jobs(connection, work) if share.has(job.replica_id)]
        self._own_jobs = {job.id for job in jobs}
        left = self._in_order(jobs, in_trouble, began_us)[::-1]
        deadline, begun = time.monotonic() + _PASS_SECONDS, set[int]()
        while fleet and left and not stop.is_set():
            is_owed = len(begun) < _LEAST_A_PASS and left[-1].replica_id not in begun
            if time.monotonic() > deadline and not is_owed:
                break
            begun.add(left[-1].replica_id)
            self._do(left.pop(), fleet)
        if stop.is_set():
            return False
        waiting = {job.replica_id for job in left}
        with self._database.transaction() as connection:
            incidents.close_abandoned(connection, self.clock_us() - ABANDONED_US)
        if self.crew.leads:
            keep_due_evidence(self._database, self.clock_us())
        self._waiting_since_us = {key: self._waiting_since_us.get(key, self._last_pass_us) for key in waiting}
        self._rota.served(begun, began_us)
        if len(changes) == analysis_queue.TAKE_ROWS:
            return False
        self._last_pass_us = began_us
        self.own_until_us = min(self._waiting_since_us.values(), default=began_us)
        self._metrics.analysed_until.set(self.own_until_us / 1e6)
        return not left

    def _in_order(self, jobs: list[Job], in_trouble: dict[int, list[Incident]], now_us: int) -> list[Job]:
        ids, glances = list({job.replica_id for job in jobs}), None
        with self._database.snapshot() as connection:
            settled = {key for key, one, _ in baselines.latest_baselines(connection, ids) if is_settled(one)}
            if self._waiting_since_us:  # Only a fleet that is too large for one pass needs a closer look.
                paces = load_pace(connection, ids, Range(now_us - GLANCE_US, now_us))
                glances = {key: Glance(*rest) for key, *rest in paces}
        return self._rota.in_order(jobs, settled, glances, in_trouble, now_us)

    def _join(self, changes: Sequence[analysis_queue.Change]) -> None:
        arrived = join_ranges((change.span for change in changes if change.replica_id), MINUTE_US)
        hours = [
            Range(at_us, at_us + HOUR_US).cut_to(one) for one in arrived for at_us in range(*one, HOUR_US)
        ]
        try:
            join(self._database, hours, self.clock_us())
            self._count_lone_prefills()
        except UnavailableError:
            raise
        except Exception:
            log.exception("views of the same requests could not be joined")
            self._metrics.analyses.labels("failed").inc()

    def _count_lone_prefills(self) -> None:
        """No arrival says that a decode leg will never come, so this goes by the clock."""
        now_us = self.clock_us()
        due = Range(self._prefills_counted_until_us, now_us - DECODE_PATIENCE_US)
        if due.end_us - due.start_us >= _LONE_PREFILLS_STEP_US:
            due = due.cut_to(Range(due.start_us, due.start_us + 2 * HOUR_US))
            count_lone_prefills(self._database, due, now_us)
            self._prefills_counted_until_us = due.end_us

    def _do(self, job: Job, fleet: Fleet) -> None:
        replica = fleet.replicas[job.replica_id]
        try:
            hurried = len(self._waiting_since_us) >= _MANY_WAITING
            self.helper.call(reanalyse, fleet, replica, job.span, self.clock_us(), hurried)
            self._metrics.analyses.labels("done").inc()
        except Exception as error:
            if isinstance(error, UnavailableError) and not isinstance(error, BadValueError):
                self._rota.served([replica.id], self.clock_us())  # In case it is the cause, others go first.
                raise
            # One replica's odd data must not stop the others. Its coverage shows the gap.
            log.exception("the analysis of %s failed", replica.label)
            self._metrics.analyses.labels("failed").inc()
        with self._database.transaction() as connection:
            analysis_queue.finish(connection, job)


def _jobs(
    connection: sa.Connection,
    changes: Sequence[analysis_queue.Change],
    fleet: Fleet,
    in_trouble: Collection[int],
) -> Iterator[tuple[int, Range]]:
    spans: dict[int | str | None, list[Range]] = {}
    for change in changes:
        spans.setdefault(change.node or change.replica_id, []).append(change.span)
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
