"""Deletes old rows from the tables that grow over time but are not partitioned."""

import sqlalchemy as sa

from tailgauge.model.retention import DataKind
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, TimeRange, merge_ranges
from tailgauge.store.db import sql, tables
from tailgauge.store.db.partitions import load_partitions
from tailgauge.store.retention.holds import HOLDS
from tailgauge.store.telemetry.renames import prune_renames
from tailgauge.store.telemetry.series import HARDWARE_SCOPES
from tailgauge.store.telemetry.skips import LOST_REQUESTS


def prune_series(connection: sa.Connection, kind: DataKind, before_us: int) -> None:
    """Deletes the series that ended before a time, unless they are on hold or may still have stored data.

    With the kind `SAMPLES` it deletes processes and engines. GPUs and hosts go only with the kind `ROLLUPS`,
    because GPU flags and the GPUs page refer to them long after their samples are gone.
    """
    series = tables.series.c
    is_hardware = series.scope.in_(HARDWARE_SCOPES)
    if kind is DataKind.ROLLUPS:
        is_of_kind: sa.ColumnElement[bool] = is_hardware
        referring_tables = [tables.sample_chunks.name, tables.gpu_flags_hour.name]
    else:
        is_of_kind = ~is_hardware
        referring_tables = [tables.sample_chunks.name]

    is_on_hold = sa.exists().where(
        HOLDS.c.kind == DataKind.SAMPLES.value,
        HOLDS.c.start_time <= series.last_time,
        HOLDS.c.end_time > series.first_time,
    )
    partitions = load_partitions(connection, referring_tables)
    is_outside_each_stored_range = (
        (series.last_time < stored.start_us) | (series.first_time >= stored.end_us)
        for stored in merge_ranges((partition.time_range for partition in partitions), 0)
    )
    connection.execute(
        sa.delete(tables.series).where(
            is_of_kind, series.last_time < before_us, ~is_on_hold, *is_outside_each_stored_range
        )
    )
    prune_renames(connection)


def prune_logs(connection: sa.Connection, before_us: int) -> None:
    """Deletes the deliveries, alerts and silences that ended before a time.

    It also deletes the counts of skipped spans and lost requests from before then, except for days on hold.
    """
    deliveries = tables.deliveries
    is_finished = deliveries.c.state != "pending"
    connection.execute(sa.delete(deliveries).where(is_finished, deliveries.c.created_at < before_us))
    connection.execute(sa.delete(tables.alerts).where(tables.alerts.c.resolved_at < before_us))
    connection.execute(sa.delete(tables.silences).where(tables.silences.c.end_time < before_us))
    for table in (tables.skipped_spans, LOST_REQUESTS):
        is_day_on_hold = sa.func.date_trunc("day", table.c.end_time, "UTC").in_(sa.select(HOLDS.c.day))
        connection.execute(sa.delete(table).where(table.c.end_time < before_us, ~is_day_on_hold))


def prune_imported_runs(connection: sa.Connection, before_us: int) -> None:
    """Forgets the imported runs that began before a time, unless their first or second day is on hold."""
    runs = tables.imported_runs.c
    day_start_us = sa.extract("epoch", HOLDS.c.day) * SECOND_US
    is_near_start = sa.func.abs(day_start_us - runs.start_unix_ns // 1000) <= DAY_US
    is_on_hold = sa.exists().where(HOLDS.c.kind == runs.kind, is_near_start)
    connection.execute(
        sa.delete(tables.imported_runs).where(runs.start_unix_ns < before_us * 1000, ~is_on_hold)
    )


def compact_skips(connection: sa.Connection, time_range: TimeRange) -> None:
    """Merges the range's rows of skipped spans, which are per batch, into one per minute and reason."""
    table = tables.skipped_spans
    deleted = sa.delete(table).where(sql.is_within(table.c.end_time, time_range)).returning(table).cte()
    sums = sa.select(
        sa.func.min(deleted.c.digest),
        sa.func.max(deleted.c.end_time),
        deleted.c.reason,
        sa.func.sum(deleted.c.spans),
    ).group_by(deleted.c.reason, sql.floor_time(deleted.c.end_time, MINUTE_US))
    connection.execute(sa.insert(table).from_select(table.c.keys(), sums).add_cte(deleted))
