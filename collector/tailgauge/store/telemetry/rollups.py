"""Maintains the roll-up tables, and reads each replica's overall activity from them.

Ingest only appends one-minute roll-ups to `rollups_pending`, so that writers never wait for each other.
A background job later folds those rows into the tables of every step: it deletes them, and adds them to the
stored sums. Every query also reads the rows that are still pending.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.frames import build_typed_columns
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES
from tailgauge.model.telemetry.rollups import HISTOGRAM_COLUMNS, Rollup, merge_rollups, subtract_rollups
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.db.bulk import copy_columns
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.dimensions import load_cohorts, save_cohorts

_FOLD_ROWS = 20_000  # The most pending rows that one transaction folds.
_COLUMN_TYPES = {name: "object" if name in HISTOGRAM_COLUMNS else "int64" for name in tables.ROLLUP_COLUMNS}

# Computes a table's new rows from its stored rows, the changes to them, and the table's step.
_Combine = Callable[[Sequence[Rollup], Sequence[Rollup], int], list[Rollup]]


class ReplicaActivity(NamedTuple):
    """How many requests a replica had, and when the first and the last of them ended."""

    requests: int
    first_end_unix_us: int
    last_end_unix_us: int


def add_pending(connection: sa.Connection, minutes: Sequence[Rollup]) -> None:
    """Appends one-minute roll-ups, which `fold_pending` will add to the other tables."""
    _insert_rollups(connection, tables.rollups_pending, minutes)


def ensure_rollup_partitions(database: Database, times_us: Sequence[int]) -> None:
    """Creates the partitions of every roll-up table for these times. Call it outside a transaction."""
    for table in (*tables.ROLLUPS_BY_STEP.values(), *tables.TOTALS_BY_STEP.values()):
        database.ensure_partitions(table, times_us)


def fold_pending(database: Database) -> bool:
    """Folds a limited number of pending rows into the roll-up tables. Returns whether more may be waiting."""
    pending = tables.rollups_pending
    with database.transaction() as connection:
        rows = connection.execute(sa.select(pending.c.id, pending.c.start_time).limit(_FOLD_ROWS)).all()
    if not rows:
        return False
    ensure_rollup_partitions(database, [row.start_time for row in rows])
    with database.transaction() as connection:
        _fold_where(connection, sql.is_among(pending.c.id, [row.id for row in rows]))
    return len(rows) == _FOLD_ROWS


def subtract_minutes(connection: sa.Connection, minutes: Sequence[Rollup]) -> None:
    """Takes the one-minute roll-ups of deleted requests out of every table. The partitions must exist."""
    # The requests may still be in pending rows, which have to reach the tables before they can be taken out.
    pending = tables.rollups_pending
    has_replica = sql.is_among(pending.c.replica_id, [minute.replica_id for minute in minutes])
    has_minute = pending.c.start_time.in_(list({minute.start_unix_us for minute in minutes}))
    _fold_where(connection, has_replica & has_minute)
    _apply_to_all_tables(connection, minutes, _subtract_changes)


def _fold_where(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> None:
    """Folds the pending rows that meet a condition, and queues their minutes for counting SLIs.

    Its lock keeps every other transaction from changing the roll-up tables until this one ends.
    """
    take_lock(connection, "fold")
    minutes = _delete_rollups(connection, tables.rollups_pending, condition)
    _apply_to_all_tables(connection, minutes, _add_changes)
    changed_ranges = [
        (minute.replica_id, TimeRange(minute.start_unix_us, minute.start_unix_us + MINUTE_US))
        for minute in minutes
    ]
    count_queue.enqueue(connection, "replica_id", changed_ranges)


def _add_changes(stored: Sequence[Rollup], changes: Sequence[Rollup], step_us: int) -> list[Rollup]:
    return merge_rollups([*stored, *changes], step_us)


def _subtract_changes(stored: Sequence[Rollup], changes: Sequence[Rollup], step_us: int) -> list[Rollup]:
    return subtract_rollups(stored, changes)


def _apply_to_all_tables(connection: sa.Connection, minutes: Sequence[Rollup], combine: _Combine) -> None:
    """Applies one-minute roll-ups to the tables by cohort, and then to the tables of totals."""
    _apply_to_each_step(connection, tables.ROLLUPS_BY_STEP, minutes, combine)

    cohorts = load_cohorts(connection, list({minute.cohort_id for minute in minutes}))
    save_cohorts(connection, {cohort.totals_cohort for cohort in cohorts.values()})
    totals = [minute._replace(cohort_id=cohorts[minute.cohort_id].totals_cohort.id) for minute in minutes]
    _apply_to_each_step(connection, tables.TOTALS_BY_STEP, totals, combine)


def _apply_to_each_step(
    connection: sa.Connection,
    tables_by_step: Mapping[int, sa.Table],
    changes: Sequence[Rollup],
    combine: _Combine,
) -> None:
    """Applies roll-ups to tables of ever longer steps. Each step's changes are merged from the last one's."""
    if not changes:
        return
    for step_us, table in tables_by_step.items():
        changes = merge_rollups(changes, step_us)
        # Deleting the old rows and copying the new ones in is several times as fast as updating them.
        stored = _delete_rollups(connection, table, _build_key_condition(table, changes))
        _insert_rollups(connection, table, combine(stored, changes, step_us))


def _build_key_condition(table: sa.Table, rollups: Sequence[Rollup]) -> sa.ColumnElement[bool]:
    """Returns a condition for the table's rows that have the same keys as these roll-ups."""
    keys = sql.unnest_rows(["replica_id", "start_us", "cohort_id"], [rollup.key for rollup in rollups])
    start_time = sa.func.to_timestamp(keys.c.start_us // SECOND_US)
    has_key = sa.tuple_(*table.primary_key).in_(sa.select(keys.c.replica_id, start_time, keys.c.cohort_id))
    # The range adds nothing to the keys, but lets Postgres skip the other partitions.
    starts_us = [rollup.start_unix_us for rollup in rollups]
    return sql.is_within(table.c.start_time, TimeRange(min(starts_us), max(starts_us) + 1)) & has_key


def _delete_rollups(
    connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement[bool]
) -> list[Rollup]:
    """Deletes the rows that meet a condition, and returns them."""
    returned: list[sa.ColumnElement[Any]] = [
        sql.to_unix_us(table.c[name]) if column_type is tables.Instant else table.c[name]
        for name, column_type in tables.ROLLUP_COLUMNS.items()
    ]
    return list(map(Rollup._make, connection.execute(sa.delete(table).where(condition).returning(*returned))))


def _insert_rollups(connection: sa.Connection, table: sa.Table, rollups: Sequence[Rollup]) -> None:
    if rollups:
        copy_columns(connection, table, build_typed_columns(rollups, _COLUMN_TYPES))


def load_activity(connection: sa.Connection, time_range: TimeRange) -> dict[int, ReplicaActivity]:
    """Loads each replica's activity in the whole hours that the range touches, by the replica's id."""
    # For all of time, no step is cut by the range's ends, so the table with the fewest rows will do.
    step_us = max(tables.TOTALS_BY_STEP) if time_range == PLAUSIBLE_TIMES else HOUR_US
    rows = _select_totals(step_us, time_range.align_outward(HOUR_US))
    query = sa.select(
        rows.c.replica_id,
        sa.func.sum(rows.c.requests),
        sa.func.min(rows.c.first_end_time),
        sa.func.max(rows.c.last_end_time),
    ).group_by(rows.c.replica_id)
    return {
        replica_id: ReplicaActivity(int(requests), first_end_us, last_end_us)
        for replica_id, requests, first_end_us, last_end_us in connection.execute(query)
    }


def load_active_hours(connection: sa.Connection, replica_id: int) -> list[TimeRange]:
    """Returns, for each hour in which a replica had requests, the range from the first one to the last.

    An hour that still has pending rows can have several ranges.
    """
    rows = _select_totals(HOUR_US, PLAUSIBLE_TIMES)
    query = (
        sa.select(sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time))
        .where(rows.c.replica_id == replica_id)
        .group_by(rows.c.start_time)
    )
    return [
        TimeRange(first_end_us, last_end_us + 1) for first_end_us, last_end_us in connection.execute(query)
    ]


def load_mean_output_tokens(connection: sa.Connection, time_range: TimeRange) -> dict[int, float]:
    """Returns the mean output length of each replica's successful requests, by the replica's id.

    It covers the whole hours that the range touches. A replica that had only failures gets 0.
    """
    rows = _select_totals(HOUR_US, time_range.align_outward(HOUR_US))
    is_success = tables.cohorts.c.outcome.in_(SUCCESS_OUTCOMES)
    query = (
        sa.select(
            rows.c.replica_id,
            sa.func.sum(rows.c.output_tokens).filter(is_success),
            sa.func.sum(rows.c.requests).filter(is_success),
        )
        .join(tables.cohorts, tables.cohorts.c.cohort_id == rows.c.cohort_id)
        .group_by(rows.c.replica_id)
        .having(sa.func.sum(rows.c.requests) > 0)
    )
    return {
        replica_id: float(output_tokens / successes) if successes else 0
        for replica_id, output_tokens, successes in connection.execute(query)
    }


def has_succeeded(connection: sa.Connection, replica_id: int) -> bool:
    """Whether any stored request of the replica was a success."""
    rows = _select_totals(HOUR_US, PLAUSIBLE_TIMES)
    has_success = sa.exists().where(
        rows.c.replica_id == replica_id,
        rows.c.cohort_id == tables.cohorts.c.cohort_id,
        tables.cohorts.c.outcome.in_(SUCCESS_OUTCOMES),
    )
    return bool(connection.scalar(sa.select(has_success)))


def load_minute_counts(
    connection: sa.Connection, replica_ids: list[int], time_range: TimeRange
) -> list[tuple[int, int, int, int]]:
    """Returns a row for each replica and minute: its id, the minute's start, its requests and output tokens.

    It counts only what an engine's counters would have counted too. Outside an engine, that is the successes.
    """
    rows = _select_totals(MINUTE_US, time_range)
    cohorts = tables.cohorts.c
    reached_engine = (cohorts.vantage == Vantage.ENGINE) | cohorts.outcome.in_(SUCCESS_OUTCOMES)
    query = (
        sa.select(
            rows.c.replica_id,
            rows.c.start_time,
            sa.func.sum(rows.c.requests),
            sa.func.sum(rows.c.output_tokens),
        )
        .join(tables.cohorts, tables.cohorts.c.cohort_id == rows.c.cohort_id)
        .where(sql.is_among(rows.c.replica_id, replica_ids), reached_engine)
        .group_by(rows.c.replica_id, rows.c.start_time)
    )
    return [
        (replica_id, start_us, int(requests), int(output_tokens))
        for replica_id, start_us, requests, output_tokens in connection.execute(query)
    ]


def _select_totals(step_us: int, time_range: TimeRange) -> sa.Subquery:
    """Selects the totals of one step that start in the range, together with the pending rows."""
    pieces = [(tables.TOTALS_BY_STEP[step_us], time_range), (tables.rollups_pending, time_range)]
    return sql.union_time_ranges(pieces, tables.ROLLUP_COLUMNS)
