"""The background worker: folds roll-ups, and analyses each replica again wherever data has arrived."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from tailgauge.analysis.counters import infer_node
from tailgauge.analysis.diagnosis import diagnose
from tailgauge.analysis.revise import revise
from tailgauge.model.requests import Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, Range, join_ranges
from tailgauge.service.ingest import now_us
from tailgauge.service.metrics import Metrics
from tailgauge.store import analysis_queue, incidents, rollups, tables
from tailgauge.store.database import Database, lock
from tailgauge.store.requests import load_replicas, load_requests
from tailgauge.store.samples import load_samples, sightings
from tailgauge.store.windows import save_windows
from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 10.0
_BACKLOG_SECONDS = 5.0
_REVISED_US = 10 * MINUTE_US  # Results this close to new data may change.
_BASELINE_US = 30 * MINUTE_US  # Read on each side of those, to learn from.
_LONGEST_INCIDENT_US = 2 * HOUR_US  # Until then an incident is compared with the time before it.
_ABANDONED_US = 3 * MINUTE_US


class Worker:
    def __init__(self, database: Database, metrics: Metrics) -> None:
        self.analysed_until_us = now_us()
        self._last_problem: str | None = None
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
        began_us = now_us()
        while not stop.is_set() and rollups.fold_pending(self._database):
            pass
        with self._database.transaction() as connection:
            lock(connection, "queue")
            changes = analysis_queue.waiting(connection)
            replicas = load_replicas(connection) if changes else {}
            jobs = analysis_queue.replace(connection, changes, list(_jobs(connection, changes, replicas)))
        # Every replica's newest data comes first. A backlog gets what is left of the pass.
        newest = {job.replica_id: job for job in sorted(jobs, key=lambda job: job.span)}
        backlog = sorted(set(jobs) - set(newest.values()), key=lambda job: job.span)
        for job in newest.values():
            if not stop.is_set():
                self._do(job, replicas[job.replica_id])
        deadline = time.monotonic() + _BACKLOG_SECONDS
        while backlog and time.monotonic() < deadline and not stop.is_set():
            job = backlog.pop()
            self._do(job, replicas[job.replica_id])
        if stop.is_set():
            return False
        with self._database.transaction() as connection:
            incidents.close_abandoned(connection, now_us() - _ABANDONED_US)
        if backlog or len(changes) == analysis_queue.TAKE_ROWS:
            return False
        self.analysed_until_us = began_us
        self._metrics.analysed_until.set(began_us / 1e6)
        return True

    def _do(self, job: analysis_queue.Job, replica: Replica) -> None:
        try:
            self._analyse(replica, job.span)
            self._metrics.analyses.labels("done").inc()
        except UnavailableError:
            raise
        except Exception:
            # One replica's odd data must not stop the others. Its coverage shows the gap.
            log.exception("the analysis of %s failed", replica.label)
            self._metrics.analyses.labels("failed").inc()
        with self._database.transaction() as connection:
            analysis_queue.finish(connection, [job.id])

    def _analyse(self, replica: Replica, changed: Range) -> None:
        zone = changed.widened(_REVISED_US).outer(MINUTE_US)
        with self._database.snapshot() as connection:
            on_record = incidents.load_findings(connection, zone, replica.id).values()
            earliest_us = min([zone.start_us, *(finding.seen.start_us for finding in on_record)])
            context = Range(max(earliest_us, zone.start_us - _LONGEST_INCIDENT_US), zone.end_us).widened(
                _BASELINE_US
            )
            requests = load_requests(connection, [replica.id], context)
            if requests.empty:
                return
            served = Range(int(requests["end_unix_us"].min()), int(requests["end_unix_us"].max()))
            node = replica.node or infer_node(
                replica, sightings(connection, replica, served.widened(MINUTE_US))
            )
            series = load_samples(connection, node, context) if node else []
        diagnosis = diagnose(replica, node, requests, series)
        silent = served.end_us < now_us() - _ABANDONED_US
        findings = [finding.closed() if silent else finding for finding in diagnosis.findings]
        windows = diagnosis.windows[diagnosis.windows["start_unix_us"].between(*zone, inclusive="left")]
        self._database.prepare(tables.replica_windows, windows["start_unix_us"].tolist())
        with self._database.transaction() as connection:
            lock(connection, "findings", replica.id)
            save_windows(connection, replica.id, windows)
            if diagnosis.learning:
                return  # Having lost its baseline is no ground to withdraw what was found with one.
            revisions = revise(incidents.load_findings(connection, context, replica.id), findings, zone)
            incidents.apply_revisions(connection, replica.id, revisions, now_us())


def _jobs(
    connection: sa.Connection, changes: Sequence[analysis_queue.Change], replicas: dict[int, Replica]
) -> Iterator[tuple[int, Range]]:
    if not changes:
        return
    whole = Range(
        min(change.span.start_us for change in changes), max(change.span.end_us for change in changes)
    )
    activity = rollups.load_activity(connection, whole.widened(MINUTE_US))
    spans: dict[int | str | None, list[Range]] = {}
    for change in changes:
        spans.setdefault(change.node or change.replica_id, []).append(change.span)
    for replica_id in activity.keys() & replicas.keys():
        replica, active = replicas[replica_id], activity[replica_id]
        lifetime = Range(active.first_end_unix_us, active.last_end_unix_us).widened(MINUTE_US)
        nodes = (
            {replica.node} if replica.node else {node for node, _ in sightings(connection, replica, lifetime)}
        )
        sampled = [span for node in nodes for span in spans.get(node, []) if span.overlaps(lifetime)]
        for span in join_ranges([*spans.get(replica_id, []), *sampled], HOUR_US):
            # An hour at a time bounds the memory that one job needs.
            for start_us in range(span.start_us, span.end_us, HOUR_US):
                yield replica_id, Range(start_us, min(start_us + HOUR_US, span.end_us))
