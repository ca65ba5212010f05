"""Stores the replicas and cohorts of arriving data, within cardinality limits, and deletes unused ones.

A sender that puts a unique value in a label, such as a request id in the tenant, would otherwise fill
these tables. A request beyond a limit is still stored, under `OVERFLOW_NAME`. See docs/reference/limits.md.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.telemetry.overflow import TABLE_FULL, to_overflow_cohort, to_overflow_replica
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.requests import Cohort, RequestBatch
from tailgauge.model.times import DAY_US, HOUR_US, SECOND_US, TimeRange, merge_ranges
from tailgauge.store.db import sql, tables
from tailgauge.store.db.bulk import run_statements
from tailgauge.store.db.database import get_lock_id, take_lock
from tailgauge.store.db.partitions import load_partitions
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry.engine_replicas import ENGINE_SERIES

# The limits count only what had requests within this time. So once a faulty label is fixed, its values soon
# stop counting.
IN_USE_US = DAY_US
MAX_REPLICAS = 1_000_000
MAX_COHORTS = 2_000_000
# These are far lower than the limits on rows. One faulty label therefore cannot fill a table, and the known
# names can still get new pods and outcomes.
MAX_NAMES_BY_LABEL = {
    "deployment": 10_000,
    "node": 100_000,
    "source": 10_000,
    "model": 10_000,
    "tenant": 100_000,
}

# A row's first and last times are rounded outward to this step, so that ingest seldom has to update it.
_USED_TIME_STEP_US = 6 * HOUR_US
# The most rows that one round deletes from each table. Ingest has to wait while it does.
_MAX_PRUNED_ROWS = 100_000
# Ingest holds this lock in shared mode, so that retention cannot delete a name that is about to be used.
_LOCK_NAME = "names"
_TAKE_SHARED_LOCK = f"SELECT pg_advisory_xact_lock_shared('{get_lock_id(_LOCK_NAME)}'::int8)"
# Gives those of some ids whose rows are stored, and whose times already cover a range.
_CURRENT_IDS_ARRAY = """ARRAY(SELECT {id_column} FROM {table} WHERE {id_column} = ANY('{ids}'::int8[])
    AND first_time <= to_timestamp({first_second}) AND last_time >= to_timestamp({last_second}))"""

_Rows = Mapping[int, Replica | Cohort]  # By id.


class _StaleRows(NamedTuple):
    """The replicas and cohorts of a batch that are not stored yet, or whose times have to be extended."""

    replicas: dict[int, Replica]
    cohorts: dict[int, Cohort]


def save_names(connection: sa.Connection, batch: RequestBatch) -> tuple[RequestBatch, list[str]]:
    """Stores a batch's replicas and cohorts. Returns the batch as it must be stored, and any warnings.

    The spans of a new replica or cohort that exceeds a limit are moved to an overflow replica or cohort.
    One that is already stored is always accepted.
    """
    batch_range = batch.time_range
    used_range = batch_range.align_outward(_USED_TIME_STEP_US)
    stale = _lock_and_find_stale_rows(connection, batch, used_range)

    in_use_since_us = batch_range.end_us - IN_USE_US
    labels_by_replica = _find_exceeded_labels(
        connection, tables.replicas, stale.replicas, MAX_REPLICAS, in_use_since_us
    )
    labels_by_cohort = _find_exceeded_labels(
        connection, tables.cohorts, stale.cohorts, MAX_COHORTS, in_use_since_us
    )
    overflow_replicas = {
        replica_id: to_overflow_replica(stale.replicas[replica_id], labels)
        for replica_id, labels in labels_by_replica.items()
    }
    overflow_cohorts = {
        cohort_id: to_overflow_cohort(stale.cohorts[cohort_id], labels)
        for cohort_id, labels in labels_by_cohort.items()
    }
    _upsert_rows(connection, tables.replicas, stale.replicas | overflow_replicas, used_range)
    _upsert_rows(connection, tables.cohorts, stale.cohorts | overflow_cohorts, used_range)
    if not overflow_replicas and not overflow_cohorts:
        return batch, []

    warnings = _describe_limits(labels_by_replica, f"{MAX_REPLICAS:,} replicas")
    warnings += _describe_limits(
        labels_by_cohort, f"{MAX_COHORTS:,} combinations of model, tenant, prompt length and outcome"
    )
    return batch.reassign(overflow_replicas, overflow_cohorts), list(dict.fromkeys(warnings))


def save_replicas(
    connection: sa.Connection, replicas: Iterable[Replica], time_range: TimeRange
) -> list[Replica]:
    """Stores replicas whose engines had samples in a range. Returns each, or the overflow replica for it."""
    connection.exec_driver_sql(_TAKE_SHARED_LOCK)
    rows = {replica.id: replica for replica in replicas}
    in_use_since_us = time_range.end_us - IN_USE_US
    exceeded_labels = _find_exceeded_labels(connection, tables.replicas, rows, MAX_REPLICAS, in_use_since_us)
    for replica_id, labels in exceeded_labels.items():
        rows[replica_id] = to_overflow_replica(rows[replica_id], labels)
    _upsert_rows(connection, tables.replicas, rows, time_range.align_outward(_USED_TIME_STEP_US))
    return list(rows.values())


def _lock_and_find_stale_rows(
    connection: sa.Connection, batch: RequestBatch, used_range: TimeRange
) -> _StaleRows:
    """Takes the shared lock and finds the rows to write, in one round trip. Usually there are none."""
    seconds = {
        "first_second": used_range.start_us // SECOND_US,
        "last_second": used_range.end_us // SECOND_US,
    }
    replicas_array = _CURRENT_IDS_ARRAY.format(
        table="replicas", id_column="replica_id", ids=sql.format_array(batch.replicas), **seconds
    )
    cohorts_array = _CURRENT_IDS_ARRAY.format(
        table="cohorts", id_column="cohort_id", ids=sql.format_array(batch.cohorts), **seconds
    )
    [(current_replica_ids, current_cohort_ids)] = run_statements(
        connection, [_TAKE_SHARED_LOCK, f"SELECT {replicas_array}, {cohorts_array}"]
    )
    return _StaleRows(
        {
            replica_id: batch.replicas[replica_id]
            for replica_id in batch.replicas.keys() - current_replica_ids
        },
        {cohort_id: batch.cohorts[cohort_id] for cohort_id in batch.cohorts.keys() - current_cohort_ids},
    )


def _upsert_rows(connection: sa.Connection, table: sa.Table, rows: _Rows, used_range: TimeRange) -> None:
    """Inserts replicas or cohorts, or extends the times of those that are stored to cover the range."""
    if not rows:
        return
    [id_column] = table.primary_key
    # An overflow row is listed under the id of each row that it replaces, so it is keyed by its own here.
    distinct_rows = {row.id: row for row in rows.values()}
    times = {"first_time": used_range.start_us, "last_time": used_range.end_us}
    values = [
        {id_column.name: row_id, **asdict(distinct_rows[row_id]), **times} for row_id in sorted(distinct_rows)
    ]
    statement = insert(table)
    extended_times = {
        "first_time": sa.func.least(table.c.first_time, statement.excluded.first_time),
        "last_time": sa.func.greatest(table.c.last_time, statement.excluded.last_time),
    }
    connection.execute(
        statement.on_conflict_do_update(index_elements=[id_column], set_=extended_times), values
    )


def _find_exceeded_labels(
    connection: sa.Connection, table: sa.Table, rows: _Rows, max_rows: int, in_use_since_us: int
) -> dict[int, set[str]]:
    """Returns, by the id of each new row that does not fit, the labels whose limits it exceeds.

    If the table itself is full, every new row gets the label `TABLE_FULL`.
    """
    if not rows:
        return {}
    [id_column] = table.primary_key
    stored_ids = set(connection.scalars(sa.select(id_column).where(sql.is_among(id_column, list(rows)))))
    new_rows = {row_id: row for row_id, row in rows.items() if row_id not in stored_ids}
    if not new_rows:
        return {}

    is_in_use = table.c.last_time > in_use_since_us
    row_count = len(new_rows) + (connection.scalar(sa.select(sa.func.count()).where(is_in_use)) or 0)
    exceeded_labels: dict[int, set[str]] = {}
    for label, max_names in MAX_NAMES_BY_LABEL.items():
        # A table with few rows cannot have too many distinct names, so they need not be counted.
        if label not in table.c or row_count <= max_names:
            continue
        names_by_row = {row_id: name for row_id, row in new_rows.items() if (name := getattr(row, label))}
        excess_names = _find_excess_names(
            connection, table.c[label], is_in_use, set(names_by_row.values()), max_names
        )
        for row_id, name in names_by_row.items():
            if name in excess_names:
                exceeded_labels.setdefault(row_id, set()).add(label)
    if row_count - len(exceeded_labels) > max_rows:
        for row_id in new_rows:
            exceeded_labels.setdefault(row_id, set()).add(TABLE_FULL)
    return exceeded_labels


def _find_excess_names(
    connection: sa.Connection,
    column: sa.Column[str],
    is_in_use: sa.ColumnElement[bool],
    names: set[str],
    max_names: int,
) -> set[str]:
    """Returns those of the names that would take a column beyond its limit on distinct values."""
    if not names:
        return set()
    has_name = column == sa.any_(sa.literal(list(names), ARRAY(sa.Text)))
    new_names = names - set(connection.scalars(sa.select(column).distinct().where(has_name)))
    if not new_names:
        return set()

    count_names = sa.select(sa.func.count(column.distinct())).where(is_in_use, column != OVERFLOW_NAME)
    free_slots = max(max_names - (connection.scalar(count_names) or 0), 0)
    if len(new_names) <= free_slots:
        return set()
    # A name that an objective mentions is no accident, and that objective's verdict depends on it.
    objectives = load_policy_history(connection).latest_policy.objectives
    new_names -= {getattr(objective, column.name, None) for objective in objectives}
    return set(sorted(new_names)[free_slots:])


def _describe_limits(exceeded_labels: Mapping[int, set[str]], row_limit: str) -> list[str]:
    """Returns a warning for each limit that was exceeded. `row_limit` describes the limit on the table."""
    warnings = []
    for label in sorted(set().union(*exceeded_labels.values())):
        limit = row_limit if label == TABLE_FULL else f"{MAX_NAMES_BY_LABEL[label]:,} {label}s"
        warnings.append(f"spans past the limit of {limit} were kept under the name {OVERFLOW_NAME}")
    return warnings


def prune_names(connection: sa.Connection, data_tables: Sequence[sa.Table], before_us: int) -> None:
    """Deletes the replicas and cohorts that were last used before a time, and what depends on them.

    One is kept for as long as any of the `data_tables` has a partition from the time when it was used.
    """
    # Ingest waits while the lock is held, so it is taken only when there is something to delete.
    conditions = _build_prune_conditions(connection, data_tables, before_us).values()
    if not any(connection.scalar(sa.select(sa.exists().where(condition))) for condition in conditions):
        return
    take_lock(connection, _LOCK_NAME)

    # The conditions are built again, because ingest may have created partitions in the meantime.
    for table, condition in _build_prune_conditions(connection, data_tables, before_us).items():
        [id_column] = table.primary_key
        ids = list(connection.scalars(sa.select(id_column).where(condition).limit(_MAX_PRUNED_ROWS)))
        connection.execute(sa.delete(table).where(sql.is_among(id_column, ids)))
        if table is tables.replicas:
            baselines = tables.baselines
            connection.execute(sa.delete(baselines).where(sql.is_among(baselines.c.replica_id, ids)))

    # The labels of SLI counts go once no cohort has their model or their tenant.
    for label in ("model", "tenant"):
        sli_label = tables.audiences.c[label]
        has_cohort = sa.exists().where(tables.cohorts.c[label] == sli_label)
        connection.execute(sa.delete(tables.audiences).where(sli_label.is_not(None), ~has_cohort))


def _build_prune_conditions(
    connection: sa.Connection, data_tables: Sequence[sa.Table], before_us: int
) -> dict[sa.Table, sa.ColumnElement[bool]]:
    """Returns, for the replicas and for the cohorts, the condition under which a row can be deleted."""
    partitions = load_partitions(connection, [table.name for table in data_tables])
    stored_ranges = merge_ranges((partition.time_range for partition in partitions), 0)

    def is_unused(table: sa.Table) -> sa.ColumnElement[bool]:
        is_outside_each_range = (
            (table.c.last_time <= stored.start_us) | (table.c.first_time >= stored.end_us)
            for stored in stored_ranges
        )
        return sa.and_(table.c.last_time <= before_us, *is_outside_each_range)

    referring_tables = (
        tables.incidents,
        tables.notes,
        tables.analysis_queue,
        tables.count_queue,
        ENGINE_SERIES,
    )
    is_replica_referenced = sa.or_(
        *(sa.exists().where(table.c.replica_id == tables.replicas.c.replica_id) for table in referring_tables)
    )
    may_be_totals_cohort = tables.cohorts.c.model.is_(None) & tables.cohorts.c.tenant.is_(None)
    return {
        tables.replicas: is_unused(tables.replicas) & ~is_replica_referenced,
        tables.cohorts: is_unused(tables.cohorts) & ~may_be_totals_cohort,
    }
