"""Brings the SLI counts, usage, engine roll-ups and GPU flags up to date with the requests and samples.

Ingest only stores data and queues it, so that it stays fast. Counting then takes three steps: pending
roll-ups are folded, which queues their replicas; each queued replica's requests are counted; and each queued
node's samples are summed. Several collectors may count at once, because each job is claimed in a transaction.
"""

import time

import numpy as np
import sqlalchemy as sa

from tailgauge.analysis.diagnosis.replica.node_series import find_possible_nodes
from tailgauge.analysis.gpu_flags import find_gpu_flags
from tailgauge.analysis.slo.sli_counts import count_by_minute
from tailgauge.analysis.slo.usage import SpanTotalsByMinute, compute_usage_by_minute
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange, floor_to
from tailgauge.service.latency import engine_rollups
from tailgauge.service.runtime.worker_process import WorkerProcess
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.slo import count_queue, sli_counts
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry import rollups
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.gpu_flags import save_gpu_flags
from tailgauge.store.telemetry.samples import load_replica_series_labels, load_samples
from tailgauge_agent.shared.errors import UnavailableError

# An API request waits at most this long for counting, because clients give up after a minute.
_MAX_CATCH_UP_SECONDS = 40
# A summary waits at most this long, and only for data that is older than `_RECENT_US`.
_MAX_BACKLOG_SECONDS = 5
_RECENT_US = 3 * MINUTE_US
# In the background, counting pauses after this long, so that other tasks get the worker process.
_STEP_SECONDS = 1
# A fold rewrites every row that it touches, so a round folds only once. But a round that has a long backlog
# folds again this often, so that new requests do not wait behind it.
_REFOLD_INTERVAL_US = MINUTE_US
# Nodes get at least this share of the time, even if the replicas have used up all of it.
_MIN_NODE_TIME_RATIO = 0.25


class BackgroundCounter:
    """Counts in short steps. A round of steps is complete when nothing is left to count."""

    def __init__(self, worker_process: WorkerProcess) -> None:
        self.counted_until_us = 0  # Everything that had arrived by this time is counted.
        self._worker_process = worker_process
        self._folded_at_us: int | None = None  # When the current round last folded everything.

    def step(self, now_us: int, time_range: TimeRange = PLAUSIBLE_TIMES) -> bool:
        """Counts the range for a short time, and returns whether that completed a round."""
        if self._folded_at_us is None or now_us >= self._folded_at_us + _REFOLD_INTERVAL_US:
            is_folded = self._worker_process.call(fold_pending_rollups)
            self._folded_at_us = now_us if is_folded else None
        is_counted = self._worker_process.call(update_counts, time_range, now_us, _STEP_SECONDS, fold=False)
        if not is_counted or self._folded_at_us is None:
            return False
        self.counted_until_us = self._folded_at_us
        self._folded_at_us = None
        return True


def fold_pending_rollups(database: Database) -> bool:
    """Folds all pending roll-ups into their tables, and returns False if the time ran out first."""
    deadline = time.monotonic() + _MAX_CATCH_UP_SECONDS
    while rollups.fold_pending(database):
        if time.monotonic() > deadline:
            return False
    return True


def update_counts(
    database: Database, time_range: TimeRange, now_us: int, max_seconds: float, fold: bool = True
) -> bool:
    """Works off the range's queued jobs, newest first, and returns False if the time ran out first.

    Pass `fold=False` if the pending roll-ups were folded just before.
    """
    deadline = time.monotonic() + max_seconds
    if fold and not fold_pending_rollups(database):
        return False
    replicas_are_done = _run_jobs(database, "replica_id", time_range, deadline)
    # A minute's usage is summed only once the minute is over.
    past_minutes = time_range.clip_to(TimeRange(time_range.start_us, floor_to(now_us, MINUTE_US)))
    node_deadline = max(deadline, time.monotonic() + max_seconds * _MIN_NODE_TIME_RATIO)
    nodes_are_done = _run_jobs(database, "node", past_minutes, node_deadline)
    return replicas_are_done and nodes_are_done


def catch_up(database: Database, time_range: TimeRange, now_us: int, fold: bool = True) -> None:
    """Counts everything in the range, or raises an error, since no verdict may rest on partial counts."""
    if not update_counts(database, time_range, now_us, _MAX_CATCH_UP_SECONDS, fold):
        raise UnavailableError(
            "is still counting stored requests against the objectives; try again in a minute"
        )


def count_backlog(database: Database, time_range: TimeRange, now_us: int) -> None:
    """Spends a few seconds on the range's old data, such as a fresh import's, if it is not counted yet.

    Engine roll-ups exist only once that is done. Recent data is left to the background counter.
    """
    old_range = time_range.clip_to(TimeRange(time_range.start_us, floor_to(now_us - _RECENT_US, MINUTE_US)))
    with database.snapshot() as connection:
        is_behind = old_range.length_us and count_queue.is_behind(connection, old_range)
    if is_behind:
        update_counts(database, old_range, now_us, _MAX_BACKLOG_SECONDS)


def _run_jobs(
    database: Database, column: count_queue.OwnerColumn, time_range: TimeRange, deadline: float
) -> bool:
    """Runs the jobs of replicas or of nodes, and returns False if the monotonic deadline passed first."""
    while True:
        with database.snapshot() as connection:
            jobs = count_queue.load_jobs(connection, column, time_range)
            replicas = load_replicas(connection) if jobs else {}
        for job in jobs:
            if time.monotonic() > deadline:
                return False
            _run_job(database, job, replicas)
        if sum(len(job.row_ids) for job in jobs) < count_queue.MAX_ROWS_PER_LOAD:
            return True


def _run_job(database: Database, job: count_queue.CountJob, replicas: dict[int, Replica]) -> None:
    if isinstance(job.owner, str):
        sli_counts.ensure_usage_partitions(database, job.time_range)
        engine_rollups.ensure_engine_partitions(database, job.time_range)
    else:
        sli_counts.ensure_count_partitions(database, job.time_range)
    with database.transaction() as connection:
        take_lock(connection, "count", job.owner)
        if not count_queue.claim_job(connection, job):
            return
        if isinstance(job.owner, str):
            _update_node_usage(connection, job.owner, job.time_range, replicas)
        else:
            _update_replica_counts(connection, replicas[job.owner], job.time_range)


def _update_replica_counts(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> None:
    if objectives := load_policy_history(connection).get_objectives_to_count(time_range):
        requests, cohorts = sli_counts.load_requests_to_count(connection, replica.id, time_range)
        minutes = list(count_by_minute(objectives, replica, requests, cohorts))
        sli_counts.save_sli_counts(connection, replica.id, time_range, minutes)
    # A node's usage holds the number of spans beside the engine's count, so it is now out of date too.
    nodes = _load_possible_nodes(connection, replica, time_range)
    nodes |= engine_rollups.load_nodes_behind(connection, replica, time_range)
    count_queue.enqueue(connection, "node", [(node, time_range) for node in nodes])


def _update_node_usage(
    connection: sa.Connection, node: str, time_range: TimeRange, replicas: dict[int, Replica]
) -> None:
    """Recomputes a node's usage, and its engine roll-ups and GPU flags, which come from the same samples."""
    # A sample covers the time before it, so the first ones of the next minute are needed too. The minute
    # before shows whether an engine sends histograms, whose samples are further apart.
    node_series = load_samples(connection, node, time_range.widen(MINUTE_US))
    engine_rollups.update_engine_rollups(connection, node, time_range, node_series, replicas)
    if not node_series:
        return
    # The extra microsecond also takes in the samples that only touch the range's edges.
    gpu_flags = find_gpu_flags(series.clip_to(time_range.widen(1)) for series in node_series)
    save_gpu_flags(connection, time_range, list(gpu_flags))
    span_totals = _load_span_totals(connection, node, time_range, replicas)
    minutes = compute_usage_by_minute(time_range, node_series, span_totals)
    sli_counts.save_usage(connection, node, time_range, minutes)


def _load_span_totals(
    connection: sa.Connection, node: str, time_range: TimeRange, replicas: dict[int, Replica]
) -> dict[Replica, SpanTotalsByMinute]:
    """Loads by minute what the spans of each replica that may be on this node reported."""
    candidate_ids = [replica_id for replica_id, replica in replicas.items() if replica.node in (None, node)]
    minute_count = time_range.length_us // MINUTE_US
    totals_by_replica: dict[Replica, SpanTotalsByMinute] = {}
    for replica_id, start_us, requests, tokens in rollups.load_minute_counts(
        connection, candidate_ids, time_range
    ):
        replica = replicas[replica_id]
        if replica not in totals_by_replica:
            totals_by_replica[replica] = SpanTotalsByMinute(np.zeros(minute_count), np.zeros(minute_count))
        minute = (start_us - time_range.start_us) // MINUTE_US
        totals_by_replica[replica].requests[minute] += requests
        totals_by_replica[replica].output_tokens[minute] += tokens

    node_totals = {}
    for replica, totals in totals_by_replica.items():
        nodes = _load_possible_nodes(connection, replica, time_range)
        if node in nodes:
            node_totals[replica] = totals.share_among(len(nodes))
    return node_totals


def _load_possible_nodes(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> set[str]:
    """Returns the replica's node, or if its spans name none, the nodes whose samples match it."""
    series_labels = [] if replica.node else load_replica_series_labels(connection, replica, time_range)
    return find_possible_nodes(replica, series_labels)
