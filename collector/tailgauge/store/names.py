"""The replicas and cohorts that requests refer to: how many may be in use, and when they expire."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from tailgauge.model.names import OVERFLOW_NAME, stable_id
from tailgauge.model.overflow import WHOLE_ROW, overflow_cohort, overflow_replica
from tailgauge.model.requests import Arrivals
from tailgauge.model.times import DAY_US, HOUR_US, SECOND_US, Range, join_ranges
from tailgauge.store import tables
from tailgauge.store.bulk import run_statements
from tailgauge.store.database import lock
from tailgauge.store.partitions import load_partitions
from tailgauge.store.terms import load_history

# The limits count what had requests within `IN_USE_US`, so that a runaway label holds no room for long.
MOST_REPLICAS = 1_000_000
MOST_COHORTS = 2_000_000
# Far lower, so that one runaway label leaves room for the new pods and outcomes of all the known names.
MOST_NAMES = {"deployment": 10_000, "node": 100_000, "source": 10_000, "model": 10_000, "tenant": 100_000}
IN_USE_US = DAY_US

_TIME_STEP_US = 6 * HOUR_US  # A row's times are rounded outwards to this, so that it is seldom rewritten.
_MAX_PRUNED_ROWS = 100_000  # Of each table in one round, as ingest waits meanwhile.
_LOCK_NAME = "names"
_UP_TO_DATE = """ARRAY(SELECT {key} FROM {table} WHERE {key} = ANY('{ids}'::int8[])
    AND first_time <= to_timestamp({first_second}) AND last_time >= to_timestamp({last_second}))"""


def save_names(connection: sa.Connection, arrivals: Arrivals) -> tuple[Arrivals, list[str]]:
    """Stores the replicas and cohorts, and returns the requests as they are filed, with any warnings.

    A new name for which there is no room is replaced by `OVERFLOW_NAME`. Stored names always pass.
    """
    used = arrivals.time_range.outer(_TIME_STEP_US)
    replicas, cohorts = _find_outdated(connection, arrivals, used)
    since_us = arrivals.time_range.end_us - IN_USE_US
    replica_labels = _find_overflow(connection, tables.replicas, replicas, MOST_REPLICAS, since_us)
    cohort_labels = _find_overflow(connection, tables.cohorts, cohorts, MOST_COHORTS, since_us)
    moved_replicas = {key: overflow_replica(replicas[key], labels) for key, labels in replica_labels.items()}
    moved_cohorts = {key: overflow_cohort(cohorts[key], labels) for key, labels in cohort_labels.items()}
    for table, rows in (
        (tables.replicas, replicas | moved_replicas),
        (tables.cohorts, cohorts | moved_cohorts),
    ):
        _save(connection, table, {row.id: row for row in rows.values()}, used)
    if not (moved_replicas or moved_cohorts):
        return arrivals, []
    warnings = [
        *_describe(replica_labels, MOST_REPLICAS, "replicas"),
        *_describe(cohort_labels, MOST_COHORTS, "combinations of model, tenant, prompt length and outcome"),
    ]
    return arrivals.refile(moved_replicas, moved_cohorts), list(dict.fromkeys(warnings))


def _find_outdated(
    connection: sa.Connection, arrivals: Arrivals, used: Range
) -> tuple[dict[int, Any], dict[int, Any]]:
    """The replicas and the cohorts that are not stored, or not yet for these times."""
    seconds = {"first_second": used.start_us // SECOND_US, "last_second": used.end_us // SECOND_US}
    arrays = (
        _UP_TO_DATE.format(table=table, key=key, ids=tables.array_of(ids), **seconds)
        for table, key, ids in (
            ("replicas", "replica_id", arrivals.replicas),
            ("cohorts", "cohort_id", arrivals.cohorts),
        )
    )
    # The lock keeps retention from deleting a name that this transaction is about to use.
    shared_lock = f"SELECT pg_advisory_xact_lock_shared('{stable_id('tailgauge', _LOCK_NAME)}'::int8)"
    [(replica_ids, cohort_ids)] = run_statements(connection, [shared_lock, f"SELECT {', '.join(arrays)}"])
    return (
        {key: arrivals.replicas[key] for key in arrivals.replicas.keys() - replica_ids},
        {key: arrivals.cohorts[key] for key in arrivals.cohorts.keys() - cohort_ids},
    )


def _save(connection: sa.Connection, table: sa.Table, rows: Mapping[int, Any], used: Range) -> None:
    if not rows:
        return
    [key] = table.primary_key
    statement = insert(table)
    widened = {
        "first_time": sa.func.least(table.c.first_time, statement.excluded.first_time),
        "last_time": sa.func.greatest(table.c.last_time, statement.excluded.last_time),
    }
    times = {"first_time": used.start_us, "last_time": used.end_us}
    values = [{key.name: row_id, **asdict(rows[row_id]), **times} for row_id in sorted(rows)]
    connection.execute(statement.on_conflict_do_update(index_elements=[key], set_=widened), values)


def _find_overflow(
    connection: sa.Connection, table: sa.Table, rows: Mapping[int, Any], max_rows: int, since_us: int
) -> dict[int, set[str]]:
    """For each row that has no room, the labels that are past their limit."""
    if not rows:
        return {}
    [key] = table.primary_key
    stored = set(connection.scalars(sa.select(key).where(tables.among(key, list(rows)))))
    if not (new := {row_id: row for row_id, row in rows.items() if row_id not in stored}):
        return {}
    in_use = table.c.last_time > since_us
    total = len(new) + (connection.scalar(sa.select(sa.func.count()).where(in_use)) or 0)
    overflow: dict[int, set[str]] = {}
    for label, max_names in MOST_NAMES.items():
        if label in table.c and total > max_names:
            names = {row_id: name for row_id, row in new.items() if (name := getattr(row, label))}
            unfit = _without_room(connection, table.c[label], in_use, set(names.values()), max_names)
            for row_id in (row_id for row_id, name in names.items() if name in unfit):
                overflow.setdefault(row_id, set()).add(label)
    if total - len(overflow) > max_rows:
        for row_id in new:
            overflow.setdefault(row_id, set()).add(WHOLE_ROW)
    return overflow


def _without_room(
    connection: sa.Connection,
    column: sa.Column[str],
    in_use: sa.ColumnElement[bool],
    names: set[str],
    max_names: int,
) -> set[str]:
    known = sa.select(column).distinct().where(column == sa.any_(sa.literal(list(names), ARRAY(sa.Text))))
    if not (new := names and names - set(connection.scalars(known))):
        return set()
    count = sa.select(sa.func.count(column.distinct())).where(in_use, column != OVERFLOW_NAME)
    if (room := max(max_names - (connection.scalar(count) or 0), 0)) >= len(new):
        return set()
    # A name that an objective spells out is no runaway label, and its verdict depends on it.
    objectives = load_history(connection).latest.objectives
    new -= {getattr(objective, column.name, None) for objective in objectives}
    return set(sorted(new)[room:])


def _describe(overflow: Mapping[int, set[str]], max_rows: int, rows_noun: str) -> list[str]:
    limits = (
        f"{max_rows:,} {rows_noun}" if label == WHOLE_ROW else f"{MOST_NAMES[label]:,} {label}s"
        for label in sorted(set().union(*overflow.values()))
    )
    return [f"spans past the limit of {limit} were kept under the name {OVERFLOW_NAME}" for limit in limits]


def prune_names(connection: sa.Connection, data_tables: Sequence[sa.Table], before_us: int) -> None:
    """Deletes the names last used before that time, unless one of the tables still has rows of their days."""
    replicas, cohorts, audiences = tables.replicas, tables.cohorts, tables.audiences

    def find_expired() -> list[tuple[sa.Table, sa.ColumnElement[bool]]]:
        partitions = load_partitions(connection, [table.name for table in data_tables])
        stored = join_ranges((partition.span for partition in partitions), 0)
        is_needed = {
            replicas: sa.or_(
                *(
                    sa.exists().where(table.c.replica_id == replicas.c.replica_id)
                    for table in (tables.incidents, tables.notes, tables.analysis_queue, tables.count_queue)
                )
            ),
            cohorts: cohorts.c.model.is_(None) & cohorts.c.tenant.is_(None),  # Totals are kept by these.
        }
        return [
            (
                table,
                sa.and_(
                    table.c.last_time <= before_us,
                    *(
                        (table.c.last_time <= days.start_us) | (table.c.first_time >= days.end_us)
                        for days in stored
                    ),
                    ~needed,
                ),
            )
            for table, needed in is_needed.items()
        ]

    # Ingest waits while the lock is held, so it is taken only when there is work.
    if not any(
        connection.scalar(sa.select(sa.exists().where(is_expired))) for _, is_expired in find_expired()
    ):
        return
    lock(connection, _LOCK_NAME)
    for table, is_expired in find_expired():
        [key] = table.primary_key
        ids = list(connection.scalars(sa.select(key).where(is_expired).limit(_MAX_PRUNED_ROWS)))
        connection.execute(sa.delete(table).where(tables.among(key, ids)))
        if table is replicas:
            connection.execute(
                sa.delete(tables.baselines).where(tables.among(tables.baselines.c.replica_id, ids))
            )
    for label in ("model", "tenant"):
        is_in_use = sa.exists().where(cohorts.c[label] == audiences.c[label])
        connection.execute(sa.delete(audiences).where(audiences.c[label].is_not(None), ~is_in_use))
