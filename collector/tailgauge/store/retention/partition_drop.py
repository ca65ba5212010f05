"""Removes expired rows from the partitioned tables, and reports what those tables hold.

Rows are never deleted one by one. A partition is dropped whole, and if some of its rows must stay, they are
first copied to a new table that takes its place.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

from tailgauge.model.retention import DataKind
from tailgauge.model.times import TimeRange, subtract_ranges, to_datetime
from tailgauge.store.admin.citus import build_size_sql
from tailgauge.store.db import sql, tables
from tailgauge.store.db.database import take_lock
from tailgauge.store.db.partitions import Partition, load_partitions
from tailgauge.store.diagnosis.tail_digests import TAIL_DIGESTS
from tailgauge.store.retention.expiry import RangesByOwner

# Every partitioned table, under the retention limit that applies to it. They are dropped in this order.
_TABLES_BY_KIND = {
    DataKind.REQUESTS: [tables.requests, tables.gap_spans],
    DataKind.SAMPLES: [tables.sample_chunks],
    DataKind.ROLLUPS: [
        *tables.ROLLUPS_BY_STEP.values(),
        *tables.TOTALS_BY_STEP.values(),
        tables.tallies_minute,
        tables.tallies_hour,
        tables.meters_minute,
        tables.meters_hour,
        tables.engine_rollups_minute,
        tables.engine_rollups_hour,
        tables.replica_windows,
        tables.replica_steps,
        TAIL_DIGESTS,
        tables.gpu_flags_hour,
    ],
}
# While a drop waits for a reader's lock, ingest queues behind the drop. So the drop gives up quickly, and
# makes one attempt after each of these pauses.
_MAX_LOCK_WAIT_MS = 200
_ATTEMPT_PAUSES_SECONDS = (0, 0.5, 1, 2)

# Adds up the size of each table's partitions, or takes the table's own size if it has none.
_SELECT_SIZES = """
    SELECT name, sum({size})::int8
    FROM unnest(CAST(:names AS text[])) AS name
    LEFT JOIN pg_inherits ON inhparent = to_regclass(name)
    GROUP BY name
"""
_PARTITION_OR_TABLE = "coalesce(inhrelid, to_regclass(name))"


def load_periods(connection: sa.Connection, kind: DataKind) -> dict[TimeRange, list[Partition]]:
    """Groups a kind's partitions into periods that expire together, oldest first.

    A period is a day for requests and samples, and a month for roll-ups.
    """
    table_names = [table.name for table in _TABLES_BY_KIND[kind]]
    partitions = load_partitions(connection, table_names)
    partitions_by_period: dict[TimeRange, list[Partition]] = {}
    for partition in sorted(partitions, key=lambda partition: table_names.index(partition.parent)):
        period = partition.month_range if kind is DataKind.ROLLUPS else partition.time_range
        partitions_by_period.setdefault(period, []).append(partition)
    return dict(sorted(partitions_by_period.items()))


def load_sizes(connection: sa.Connection) -> dict[DataKind | None, int]:
    """Returns the bytes that each kind of data takes, with indexes. The key None is all the other tables."""
    kinds_by_table = {table.name: kind for kind, members in _TABLES_BY_KIND.items() for table in members}
    query = sa.text(_SELECT_SIZES.format(size=build_size_sql(connection, _PARTITION_OR_TABLE)))
    bytes_by_kind = dict.fromkeys([*DataKind, None], 0)
    for table_name, size_bytes in connection.execute(query, {"names": list(tables.metadata.tables)}):
        bytes_by_kind[kinds_by_table.get(table_name)] += size_bytes or 0
    return bytes_by_kind


def load_owners(connection: sa.Connection, partitions: Sequence[Partition]) -> set[int]:
    """Returns the ids of the replicas and nodes that have rows in any of the partitions."""
    return {owner_id for partition in partitions for owner_id in _iter_owners(connection, partition)}


def has_rows(
    connection: sa.Connection, partitions: Sequence[Partition], owner_id: int, time_range: TimeRange
) -> bool:
    """Whether any of the partitions has a row of this owner in the range."""
    return any(
        connection.execute(_select_rows(partition, owner_id, time_range).limit(1)).first()
        for partition in partitions
        if partition.time_range.overlaps(time_range)
    )


def drop_rows(
    connection: sa.Connection, partition: Partition, ranges_to_drop: Mapping[int, Sequence[TimeRange]]
) -> bool:
    """Removes each owner's rows in the given ranges from a partition, and drops it if none remain.

    It returns False, having changed nothing, if other transactions kept the table locked.
    """
    take_lock(connection, "dropping")
    if not partition.exists(connection):
        return True  # Another collector has dropped it.
    # This keeps writers out, so that no row can arrive after the rows to keep have been chosen.
    if not _try_without_blocking(connection, [f"LOCK TABLE {partition.name} IN SHARE MODE"]):
        return False
    ranges_to_keep = {
        owner_id: subtract_ranges(partition.time_range, ranges_to_drop.get(owner_id, []))
        for owner_id in _iter_owners(connection, partition)
    }
    if ranges_to_keep and all(ranges == [partition.time_range] for ranges in ranges_to_keep.values()):
        return True  # It has rows, and they all stay.

    # The parent is locked before the partition, in the same order as by every query.
    statements = [f"LOCK TABLE ONLY {partition.parent}", f"DROP TABLE {partition.name}"]
    with connection.begin_nested() as savepoint:
        if any(ranges_to_keep.values()):
            replacement = _copy_rows_to_new_table(connection, partition, ranges_to_keep)
            statements += [
                f"ALTER TABLE {replacement} RENAME TO {partition.name}",
                partition.attach_statement,
            ]
        is_dropped = _try_without_blocking(connection, statements)
        if not is_dropped:
            savepoint.rollback()
    return is_dropped


def _copy_rows_to_new_table(connection: sa.Connection, partition: Partition, ranges: RangesByOwner) -> str:
    """Copies each owner's rows in these ranges to a replacement for the partition. Returns its name."""
    table_name = f"{partition.name}_kept"
    _, time_column = _get_key_columns(partition)
    start, end = map(to_datetime, partition.time_range)
    # With this constraint, Postgres need not scan the table when attaching it, while the parent is locked.
    bounds = f"CONSTRAINT in_bounds CHECK ({time_column.name} >= '{start}' AND {time_column.name} < '{end}')"
    connection.exec_driver_sql(f"CREATE TABLE {table_name} (LIKE {partition.parent} INCLUDING ALL, {bounds})")

    column_names = tables.metadata.tables[partition.parent].c.keys()
    target = sa.table(table_name, *map(sa.column, column_names))
    for owner_id, owner_ranges in ranges.items():
        for time_range in owner_ranges:
            rows = _select_rows(partition, owner_id, time_range)
            connection.execute(sa.insert(target).from_select(column_names, rows))
    return table_name


def _try_without_blocking(connection: sa.Connection, statements: Sequence[str]) -> bool:
    """Runs all of the statements or none, never waiting long for a lock. Returns whether they ran."""
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {_MAX_LOCK_WAIT_MS}")
    for pause_seconds in _ATTEMPT_PAUSES_SECONDS:
        time.sleep(pause_seconds)
        try:
            with connection.begin_nested():
                for statement in statements:
                    connection.exec_driver_sql(statement)
        except sa.exc.OperationalError as error:
            if not isinstance(error.orig, psycopg.errors.LockNotAvailable):
                raise
        else:
            return True
    return False


def _iter_owners(connection: sa.Connection, partition: Partition) -> Iterator[int]:
    """Yields the id of each owner that has rows in a partition.

    It jumps from one id to the next in the primary key's index, because DISTINCT would read every row.
    """
    owner_column, time_column = _get_key_columns(partition)
    in_partition = sql.is_within(time_column, partition.time_range)
    select_lowest = sa.select(owner_column).where(in_partition).order_by(owner_column).limit(1)
    owner_id = connection.scalar(select_lowest)
    while owner_id is not None:
        yield owner_id
        owner_id = connection.scalar(select_lowest.where(owner_column > owner_id))


def _select_rows(partition: Partition, owner_id: int, time_range: TimeRange) -> Any:
    owner_column, time_column = _get_key_columns(partition)
    in_range = sql.is_within(time_column, time_range.clip_to(partition.time_range))
    return sa.select(owner_column.table).where(owner_column == owner_id, in_range)


def _get_key_columns(partition: Partition) -> tuple[sa.Column[int], sa.Column[int]]:
    """Returns the owner's column and the time column, with which every partitioned table's key begins."""
    owner_column, time_column, *_ = tables.metadata.tables[partition.parent].primary_key
    return owner_column, time_column
