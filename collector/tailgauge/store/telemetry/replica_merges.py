"""Hands what is stored about a replica that has only metrics to the replica that turns out to be the same."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, TimeRange
from tailgauge.store.db import tables
from tailgauge.store.db.database import take_lock
from tailgauge.store.diagnosis import analysis_queue
from tailgauge.store.diagnosis.windows import delete_windows_since

# A baseline that began less than this long before the first span is not worth keeping. Spans teach more.
_MIN_KEPT_BASELINE_US = 5 * MINUTE_US


def merge_replica(
    connection: sa.Connection, source: Replica, target: Replica, first_span_us: int | None
) -> None:
    """Moves the source's rows to the target, and deletes it. Where both have a row, the target's stays.

    `first_span_us` is when the target's spans began, if it has any.
    """
    # These keep out an analysis or a count that would write under the old id.
    take_lock(connection, "count", source.node)
    take_lock(connection, "failures", source.deployment)
    for replica_id in sorted((source.id, target.id)):
        take_lock(connection, "findings", replica_id)

    _delete_repeated_incidents(connection, source.id, target.id)
    if first_span_us:
        _delete_young_baselines(connection, source.id, first_span_us)
    # A job gets a new row, since a worker that has claimed the old one is about to delete it.
    queue = tables.analysis_queue
    jobs = connection.execute(sa.delete(queue).where(queue.c.replica_id == source.id).returning(queue))
    changes = [(target.id, TimeRange(job.start_time, job.end_time)) for job in jobs]
    analysis_queue.enqueue_changes(connection, "replica_id", changes)

    for table in tables.metadata.tables.values():
        if "replica_id" in table.c and table is not tables.replicas:
            _move_rows(connection, table, source, target.id)
    replicas = tables.replicas.c
    deleted = sa.delete(tables.replicas).where(replicas.replica_id == source.id)
    first_us, last_us = connection.execute(deleted.returning(replicas.first_time, replicas.last_time)).one()
    connection.execute(
        sa.update(tables.replicas)
        .where(replicas.replica_id == target.id)
        .values(
            first_time=sa.func.least(replicas.first_time, sa.literal(first_us, tables.Instant)),
            last_time=sa.func.greatest(replicas.last_time, sa.literal(last_us, tables.Instant)),
        )
    )


def hand_over_diagnosis(connection: sa.Connection, engine_id: int, view_id: int, first_span_us: int) -> None:
    """Lets a tap or a gateway go on where the diagnosis of an engine without spans stands.

    The view gets the incidents that last until its first span, and the baselines unless it has its own.
    """
    for replica_id in sorted((engine_id, view_id)):
        take_lock(connection, "findings", replica_id)
    incidents = tables.incidents.c
    goes_on = (incidents.replica_id == engine_id) & (
        incidents.is_open | (incidents.seen_until > first_span_us - WINDOW_US)
    )
    connection.execute(sa.update(tables.incidents).where(goes_on).values(replica_id=view_id))
    delete_windows_since(connection, engine_id, first_span_us)

    baselines = tables.baselines
    _delete_young_baselines(connection, engine_id, first_span_us)
    if not connection.scalar(sa.select(sa.exists().where(baselines.c.replica_id == view_id))):
        _copy_rows(connection, baselines, baselines.c.replica_id == engine_id, view_id)


def _delete_young_baselines(connection: sa.Connection, replica_id: int, first_span_us: int) -> None:
    baselines = tables.baselines.c
    is_young = baselines.since > first_span_us - _MIN_KEPT_BASELINE_US
    connection.execute(
        sa.delete(tables.baselines).where(baselines.replica_id == replica_id, is_young, ~baselines.pinned)
    )


def _delete_repeated_incidents(connection: sa.Connection, source_id: int, target_id: int) -> None:
    """Deletes the source's incidents at times for which the target already has one."""
    incidents = tables.incidents
    other = incidents.alias()
    is_repeated = sa.exists().where(
        other.c.replica_id == target_id,
        other.c.start_time < incidents.c.seen_until,
        other.c.seen_until > incidents.c.start_time,
    )
    connection.execute(sa.delete(incidents).where(incidents.c.replica_id == source_id, is_repeated))


def _move_rows(connection: sa.Connection, table: sa.Table, source: Replica, target_id: int) -> None:
    is_source = table.c.replica_id == source.id
    if "node_id" in table.c:  # Such a table's key begins with the node.
        is_source &= table.c.node_id == make_stable_id(source.node)
    if not table.c.replica_id.primary_key:
        connection.execute(sa.update(table).where(is_source).values(replica_id=target_id))
        return
    # Citus cannot update the column by which a table is distributed.
    if connection.scalar(sa.select(sa.exists().where(is_source))):
        _copy_rows(connection, table, is_source, target_id)
        connection.execute(sa.delete(table).where(is_source))


def _copy_rows(
    connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement[bool], replica_id: int
) -> None:
    """Copies rows to another replica, except for those whose key it already has."""
    new_id = sa.literal(replica_id, sa.BigInteger)
    rows = sa.select(*(new_id if column.name == "replica_id" else column for column in table.c)).where(
        condition
    )
    connection.execute(insert(table).from_select(table.c.keys(), rows).on_conflict_do_nothing())
