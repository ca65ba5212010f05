"""Roll-ups by cohort, and their totals.

Ingest only appends to `rollups_pending`, so writers never wait for each other. The worker folds
those rows into all the tables, and every query adds what is still pending.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.requests import SUCCESSES, Outcome, Vantage, typed_columns
from tailgauge.model.rollups import Rollup, merge_rollups, subtract_rollups
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE, Range
from tailgauge.store import count_queue, tables
from tailgauge.store.bulk import copy_columns
from tailgauge.store.cohorts import load_cohorts, save_cohorts
from tailgauge.store.database import Database, lock
from tailgauge.store.pieces import pieced_together

_FOLD_ROWS = 20_000
_COPIED = {name: "object" if name.endswith("_seconds") else "int64" for name in tables.ROLLUP_COLUMNS}

_Combine = Callable[[Sequence[Rollup], Sequence[Rollup], int], list[Rollup]]  # Stored, fresh, and their step.


class Activity(NamedTuple):
    requests: int
    first_end_unix_us: int
    last_end_unix_us: int


def add_pending(connection: sa.Connection, minutes: Sequence[Rollup]) -> None:
    _copy(connection, tables.rollups_pending, minutes)


def fold_pending(database: Database) -> bool:
    """Fold a portion of the pending rows. True if more may be waiting."""
    pending = tables.rollups_pending
    with database.transaction() as connection:
        chosen = connection.execute(sa.select(pending.c.id, pending.c.start_time).limit(_FOLD_ROWS)).all()
    if not chosen:
        return False
    for table in (*tables.ROLLUPS.values(), *tables.TOTALS.values()):
        database.prepare(table, [row.start_time for row in chosen])
    with database.transaction() as connection:
        _fold(connection, tables.among(pending.c.id, [row.id for row in chosen]))
    return len(chosen) == _FOLD_ROWS


def subtract(connection: sa.Connection, minutes: Sequence[Rollup]) -> None:
    """Takes the roll-ups of deleted requests out of every table. The tables' partitions must exist."""
    pending = tables.rollups_pending.c
    starts_us = list({minute.start_unix_us for minute in minutes})
    of_replicas = tables.among(pending.replica_id, [minute.replica_id for minute in minutes])
    _fold(connection, of_replicas & pending.start_time.in_(starts_us))
    _apply(connection, minutes, lambda stored, parts, _: subtract_rollups(stored, parts))


def _fold(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> None:
    lock(connection, "fold")
    pending = tables.rollups_pending
    taken = [
        Rollup(*row)
        for row in connection.execute(sa.delete(pending).where(chosen).returning(*_plain(pending)))
    ]
    _apply(connection, taken, lambda stored, fresh, step_us: merge_rollups([*stored, *fresh], step_us))
    touched = [(one.replica_id, Range(one.start_unix_us, one.start_unix_us + MINUTE_US)) for one in taken]
    count_queue.enqueue(connection, "replica_id", touched)


def _apply(connection: sa.Connection, minutes: Sequence[Rollup], combine: _Combine) -> None:
    _climb(connection, tables.ROLLUPS, minutes, combine)
    cohorts = load_cohorts(connection, list({one.cohort_id for one in minutes}))
    save_cohorts(connection, {one.pooled for one in cohorts.values()})
    pooled = [one._replace(cohort_id=cohorts[one.cohort_id].pooled.id) for one in minutes]
    _climb(connection, tables.TOTALS, pooled, combine)


def _climb(
    connection: sa.Connection, ladder: Mapping[int, sa.Table], rollups: Sequence[Rollup], combine: _Combine
) -> None:
    for step_us, table in ladder.items():
        if rollups := merge_rollups(rollups, step_us):
            _rewrite(connection, table, step_us, rollups, combine)


def _rewrite(
    connection: sa.Connection, table: sa.Table, step_us: int, fresh: Sequence[Rollup], combine: _Combine
) -> None:
    """Taking the old rows out and copying the sums in is several times as fast as updating them."""
    starts_us = [rollup.start_unix_us for rollup in fresh]
    keys = tables.unnested(["replica_id", "start_us", "cohort_id"], [rollup[:3] for rollup in fresh])
    wanted = sa.select(keys.c.replica_id, sa.func.to_timestamp(keys.c.start_us // 10**6), keys.c.cohort_id)
    chosen = [
        tables.within(table.c.start_time, Range(min(starts_us), max(starts_us) + 1)),
        sa.tuple_(*table.primary_key).in_(wanted),
    ]
    stored = map(Rollup._make, connection.execute(sa.delete(table).where(*chosen).returning(*_plain(table))))
    _copy(connection, table, combine(list(stored), fresh, step_us))


def _copy(connection: sa.Connection, table: sa.Table, rollups: Sequence[Rollup]) -> None:
    if rollups:
        copy_columns(connection, table, typed_columns(rollups, _COPIED))


def _plain(table: sa.Table) -> list[sa.ColumnElement[Any]]:
    return [tables.unix_us(one) if isinstance(one.type, tables.Instant) else one for one in _columns(table)]


def load_activity(connection: sa.Connection, span: Range) -> dict[int, Activity]:
    """By replica, over the whole hours that the range touches."""
    step_us = max(tables.TOTALS) if span == PLAUSIBLE else HOUR_US
    rows = _with_pending(step_us, span.outer(HOUR_US))
    totals = (
        sa.func.sum(rows.c.requests),
        sa.func.min(rows.c.first_end_time),
        sa.func.max(rows.c.last_end_time),
    )
    query = sa.select(rows.c.replica_id, *totals).group_by(rows.c.replica_id)
    return {key: Activity(int(count), first, last) for key, count, first, last in connection.execute(query)}


def load_hours(connection: sa.Connection, replica_id: int) -> list[Range]:
    """In each hour with requests, from the first to the last."""
    rows = _with_pending(HOUR_US, PLAUSIBLE)
    query = sa.select(sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time))
    found = connection.execute(query.where(rows.c.replica_id == replica_id).group_by(rows.c.start_time))
    return [Range(first_us, last_us + 1) for first_us, last_us in found]


def load_reply_lengths(connection: sa.Connection, span: Range) -> dict[int, float]:
    """By replica, the mean tokens of a successful reply, over the whole hours that the range touches."""
    rows = _with_pending(HOUR_US, span.outer(HOUR_US))
    requests = sa.func.sum(rows.c.requests)
    served = tables.cohorts.c.outcome.in_(SUCCESSES)
    sums = (sa.func.sum(column).filter(served) for column in (rows.c.output_tokens, rows.c.requests))
    query = sa.select(rows.c.replica_id, *sums).join(
        tables.cohorts, tables.cohorts.c.cohort_id == rows.c.cohort_id
    )
    found = connection.execute(query.group_by(rows.c.replica_id).having(requests > 0))
    return {key: float(tokens / count) if count else 0 for key, tokens, count in found}


def has_succeeded(connection: sa.Connection, replica_id: int) -> bool:
    rows, cohorts = _with_pending(HOUR_US, PLAUSIBLE), tables.cohorts.c
    own = (rows.c.replica_id == replica_id) & (rows.c.cohort_id == cohorts.cohort_id)
    return bool(connection.scalar(sa.select(sa.exists().where(own, cohorts.outcome.in_(SUCCESSES)))))


def load_served(
    connection: sa.Connection, replica_ids: list[int], span: Range
) -> list[tuple[int, int, int, int]]:
    """Replica, minute, and the requests and output tokens that an engine would have counted."""
    rows = _with_pending(MINUTE_US, span)
    keys = (rows.c.replica_id, rows.c.start_time)
    query = (
        sa.select(*keys, sa.func.sum(rows.c.requests), sa.func.sum(rows.c.output_tokens))
        .join(tables.cohorts, tables.cohorts.c.cohort_id == rows.c.cohort_id)
        .where(
            tables.among(rows.c.replica_id, replica_ids),
            (tables.cohorts.c.vantage == Vantage.ENGINE) | (tables.cohorts.c.outcome == Outcome.OK),
        )
    )
    found = connection.execute(query.group_by(*keys))
    return [(key, start_us, int(requests), int(tokens)) for key, start_us, requests, tokens in found]


def _with_pending(step_us: int, span: Range) -> sa.Subquery:
    return pieced_together(
        [(tables.TOTALS[step_us], span), (tables.rollups_pending, span)], tables.ROLLUP_COLUMNS
    )


def _columns(source: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    return [source.c[name] for name in tables.ROLLUP_COLUMNS]
