"""Finds whose rows a partition has, and drops it or replaces it with the part that is to stay."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

from tailgauge.model.retention import Data
from tailgauge.model.times import Range, to_datetime, without
from tailgauge.store import tables
from tailgauge.store.citus import size_of
from tailgauge.store.database import lock
from tailgauge.store.partitions import Partition, load_partitions
from tailgauge.store.tails import TAILS

_TABLES = {
    Data.REQUESTS: [tables.requests, tables.gap_spans],
    Data.SAMPLES: [tables.sample_chunks],
    Data.ROLLUPS: [
        *(*tables.ROLLUPS.values(), *tables.TOTALS.values()),
        *(tables.tallies_minute, tables.tallies_hour, tables.meters_minute, tables.meters_hour),
        *(tables.replica_windows, tables.replica_steps, TAILS, tables.gpu_flags_hour),
    ],
}
# Ingest queues behind a drop that waits for a reader, so the drop soon gives way, and tries again.
_WAIT_MS = 200
_PAUSES_SECONDS = (0, 0.5, 1, 2)


def load_periods(connection: sa.Connection, kind: Data) -> dict[Range, list[Partition]]:
    """What expires together, oldest first: a day of raw rows, or a month of every kind of roll-up."""
    found: dict[Range, list[Partition]] = {}
    names = [table.name for table in _TABLES[kind]]
    for partition in sorted(load_partitions(connection, names), key=lambda one: names.index(one.parent)):
        found.setdefault(partition.month if kind is Data.ROLLUPS else partition.span, []).append(partition)
    return dict(sorted(found.items()))


def load_sizes(connection: sa.Connection) -> dict[Data | None, int]:
    """In bytes, with indexes. None is the tables that are not partitioned."""
    kinds = {table.name: kind for kind, own in _TABLES.items() for table in own}
    query = sa.text(f"""
        SELECT name, sum({size_of(connection, "coalesce(inhrelid, to_regclass(name))")})::int8
        FROM unnest(CAST(:names AS text[])) AS name LEFT JOIN pg_inherits ON inhparent = to_regclass(name)
        GROUP BY name
    """)
    sizes = dict.fromkeys([*Data, None], 0)
    for name, size in connection.execute(query, {"names": list(tables.metadata.tables)}):
        sizes[kinds.get(name)] += size or 0
    return sizes


def load_owners(connection: sa.Connection, partitions: Sequence[Partition]) -> set[int]:
    return {key for partition in partitions for key in _owners(connection, partition)}


def has_rows(connection: sa.Connection, partitions: Sequence[Partition], owner_id: int, span: Range) -> bool:
    queries = (_rows(one, owner_id, span).limit(1) for one in partitions if one.span.overlaps(span))
    return any(connection.execute(query).first() for query in queries)


def drop_rows(connection: sa.Connection, partition: Partition, doomed: Mapping[int, Sequence[Range]]) -> bool:
    """Those of these owners and ranges. False if the table is too busy."""
    lock(connection, "dropping")
    if not partition.exists(connection):
        return True
    name, kept_name = partition.name, f"{partition.name}_kept"
    if not _when_free(connection, [f"LOCK TABLE {name} IN SHARE MODE"]):
        return False
    kept = {key: without(partition.span, doomed.get(key, [])) for key in _owners(connection, partition)}
    if kept and all(own == [partition.span] for own in kept.values()):
        return True
    # The parent first, as every query takes them.
    steps = [f"LOCK TABLE ONLY {partition.parent}", f"DROP TABLE {name}"]
    with connection.begin_nested() as attempt:
        if any(kept.values()):
            start, end = (to_datetime(at_us) for at_us in partition.span)
            time_column = _columns(partition)[1].name
            # With the check, attaching it need not read it again while the parent is locked.
            check = f"CONSTRAINT in_bounds CHECK ({time_column} >= '{start}' AND {time_column} < '{end}')"
            connection.exec_driver_sql(
                f"CREATE TABLE {kept_name} (LIKE {partition.parent} INCLUDING ALL, {check})"
            )
            names = tables.metadata.tables[partition.parent].c.keys()
            target = sa.table(kept_name, *map(sa.column, names))
            for key, own in kept.items():
                for span in own:
                    connection.execute(sa.insert(target).from_select(names, _rows(partition, key, span)))
            steps += [f"ALTER TABLE {kept_name} RENAME TO {name}", partition.attachment]
        if not (is_done := _when_free(connection, steps)):
            attempt.rollback()
    return is_done


def _when_free(connection: sa.Connection, statements: Sequence[str]) -> bool:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {_WAIT_MS}")
    for pause_seconds in _PAUSES_SECONDS:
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


def _owners(connection: sa.Connection, partition: Partition) -> Iterator[int]:
    """One step in the primary key for each, where DISTINCT would read every row."""
    owner, at = _columns(partition)
    query = sa.select(owner).where(tables.within(at, partition.span)).order_by(owner).limit(1)
    key = connection.scalar(query)
    while key is not None:
        yield key
        key = connection.scalar(query.where(owner > key))


def _rows(partition: Partition, owner_id: int, span: Range) -> Any:
    owner, at = _columns(partition)
    return sa.select(owner.table).where(owner == owner_id, tables.within(at, span.cut_to(partition.span)))


def _columns(partition: Partition) -> tuple[sa.Column[int], sa.Column[int]]:
    """Its table's owner and time."""
    owner, at, *_ = tables.metadata.tables[partition.parent].primary_key
    return owner, at
