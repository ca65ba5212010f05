"""The queue of time ranges that have to be analyzed again, because data has arrived for them.

Ingest adds a "change" in the same transaction as its data, so neither a restart nor late data loses any work.
The worker replaces changes with "jobs", which are each about one replica, and deletes a job when it is done.
Both are rows of the same table, so an unfinished job is simply picked up again as a change.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from tailgauge.model.times import MINUTE_US, TimeRange, merge_ranges
from tailgauge.store.db import sql, tables

MAX_CHANGES_PER_PASS = 20_000
RECENT_DATA_US = 30 * MINUTE_US  # Older data is history, for which no alert is waiting.

_QUEUE = tables.analysis_queue


class QueuedChange(NamedTuple):
    """Says that requests arrived for a replica, or samples for a node. Exactly one of the two is set."""

    id: int
    replica_id: int | None
    node: str | None
    time_range: TimeRange


class ReplicaShard(NamedTuple):
    """The share of the replicas that one of several collectors works on."""

    position: int
    shard_count: int

    def has_replica(self, replica_id: int) -> bool:
        return abs(replica_id) % self.shard_count == self.position


class AnalysisJob(NamedTuple):
    """Says that one replica is to be analyzed around a time range. `id` is its row in the queue."""

    id: int
    replica_id: int
    time_range: TimeRange


def enqueue_changes(
    connection: sa.Connection,
    column: Literal["replica_id", "node"],
    changes: Iterable[tuple[int | str, TimeRange]],
) -> None:
    """Add changes, each a replica id or a node with a time range. Ranges within a minute are merged."""
    ranges_by_owner: dict[int | str, list[TimeRange]] = {}
    for owner, time_range in changes:
        ranges_by_owner.setdefault(owner, []).append(time_range)
    rows = [
        (owner, time_range)
        for owner, time_ranges in ranges_by_owner.items()
        for time_range in merge_ranges(time_ranges, MINUTE_US)
    ]
    add_to_queue(connection, _QUEUE, column, rows)


def add_to_queue(
    connection: sa.Connection, queue: sa.Table, column: str, rows: Sequence[tuple[int | str, TimeRange]]
) -> None:
    """Insert rows into a queue table in one statement. Each is a value for `column`, and a time range."""
    if not rows:
        return
    owners = [owner for owner, _ in rows]
    starts_us = [time_range.start_us for _, time_range in rows]
    ends_us = [time_range.end_us for _, time_range in rows]
    owner_type = "text" if column == "node" else "int8"
    connection.exec_driver_sql(
        f"""INSERT INTO {queue.name} ({column}, start_time, end_time)
        SELECT owner, timestamptz 'epoch' + start_us * interval '1 us',
            timestamptz 'epoch' + end_us * interval '1 us'
        FROM unnest(%b::{owner_type}[], %s::int8[], %s::int8[]) AS changes (owner, start_us, end_us)""",
        (owners, sql.format_array(starts_us), sql.format_array(ends_us)),
    )


def load_changes(connection: sa.Connection, shard: ReplicaShard, until_us: int) -> list[QueuedChange]:
    """Return the oldest changes of the shard's replicas, and of all nodes, that begin before `until_us`."""
    is_in_shard = sa.func.abs(_QUEUE.c.replica_id % shard.shard_count) == shard.position
    query = (
        sa.select(
            _QUEUE.c.id,
            _QUEUE.c.replica_id,
            _QUEUE.c.node,
            sql.to_unix_us(_QUEUE.c.start_time),
            sql.to_unix_us(_QUEUE.c.end_time),
        )
        .where(_QUEUE.c.replica_id.is_(None) | is_in_shard, _QUEUE.c.start_time < until_us)
        .order_by(_QUEUE.c.id)
        .limit(MAX_CHANGES_PER_PASS)
    )
    return [
        QueuedChange(change_id, replica_id, node, TimeRange(start_us, end_us))
        for change_id, replica_id, node, start_us, end_us in connection.execute(query)
    ]


def has_only_history(connection: sa.Connection, now_us: int, max_wait_us: int) -> bool:
    """Whether history is waiting to be analyzed, and no recent data is that is older than `max_wait_us`."""
    recent_us = now_us - max(RECENT_DATA_US, 2 * max_wait_us)
    has_history = sa.exists().where(_QUEUE.c.end_time < recent_us)
    has_overdue = sa.exists().where(
        sql.is_within(_QUEUE.c.end_time, TimeRange(recent_us, now_us - max_wait_us))
    )
    return bool(connection.scalar(sa.select(has_history & ~has_overdue)))


def claim_changes(connection: sa.Connection, changes: Sequence[QueuedChange]) -> list[QueuedChange]:
    """Delete the changes, and return those that no other collector had claimed first.

    The caller must add their jobs in the same transaction, or the work could be lost.
    """
    statement = sa.delete(_QUEUE).where(sql.is_among(_QUEUE.c.id, [change.id for change in changes]))
    claimed_ids = set(connection.scalars(statement.returning(_QUEUE.c.id)))
    return [change for change in changes if change.id in claimed_ids]


def add_jobs(connection: sa.Connection, planned_jobs: Sequence[tuple[int, TimeRange]]) -> list[AnalysisJob]:
    """Add a job for each replica id and time range, and return the jobs."""
    if not planned_jobs:
        return []
    rows = [
        {"replica_id": replica_id, "start_time": time_range.start_us, "end_time": time_range.end_us}
        for replica_id, time_range in planned_jobs
    ]
    inserted = connection.execute(sa.insert(_QUEUE).returning(_QUEUE), rows)
    return [AnalysisJob(row.id, row.replica_id, TimeRange(row.start_time, row.end_time)) for row in inserted]


def finish_job(connection: sa.Connection, job: AnalysisJob) -> None:
    """Delete a job that is done.

    If another collector has claimed it meanwhile, our results may have overwritten newer ones. The job is
    then queued again.
    """
    deleted_count = connection.execute(sa.delete(_QUEUE).where(_QUEUE.c.id == job.id)).rowcount
    if not deleted_count:
        enqueue_changes(connection, "replica_id", [(job.replica_id, job.time_range)])
