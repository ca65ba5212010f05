"""Each node's history of clock corrections."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from tailgauge.model.clock_offsets import ClockCorrection
from tailgauge.model.times import Range
from tailgauge.store import tables

_TABLE = tables.table(
    "clock_corrections",
    ["node", "number"],
    node=sa.Text,
    number=sa.Integer,
    since=tables.Instant,
    offset_us=sa.BigInteger,
)
_HISTORIES = sa.select(_TABLE.c.node, _TABLE.c.since, _TABLE.c.offset_us).order_by(_TABLE.c.number)


def load_corrections(connection: sa.Connection, node: str) -> list[ClockCorrection]:
    rows = connection.execute(_HISTORIES.where(_TABLE.c.node == node))
    return [ClockCorrection(row.since, row.offset_us) for row in rows]


def load_skewed_histories(connection: sa.Connection) -> dict[str, list[ClockCorrection]]:
    """By node, the histories of those whose clocks have ever been off."""
    skewed = sa.select(_TABLE.c.node).where(_TABLE.c.offset_us != 0).correlate(None)
    histories: dict[str, list[ClockCorrection]] = {}
    for row in connection.execute(_HISTORIES.where(_TABLE.c.node.in_(skewed))):
        histories.setdefault(row.node, []).append(ClockCorrection(row.since, row.offset_us))
    return histories


def load_offsets_us(connection: sa.Connection) -> set[int]:
    """Every offset that any node's times have been corrected by."""
    return set(connection.scalars(sa.select(_TABLE.c.offset_us).distinct().where(_TABLE.c.offset_us != 0)))


def add_corrections(
    connection: sa.Connection, node: str, corrections: Sequence[ClockCorrection], first_number: int
) -> None:
    rows = [
        {"node": node, "number": number, "since": correction.since_us, "offset_us": correction.offset_us}
        for number, correction in enumerate(corrections, first_number)
    ]
    if rows:
        connection.execute(sa.insert(_TABLE), rows)


def find_last_stored_us(connection: sa.Connection, node: str, time_range: Range) -> int | None:
    """The time of the node's newest stored sample or request in the range."""
    series, replicas, requests = tables.series, tables.replicas, tables.requests
    replica_ids = list(connection.scalars(sa.select(replicas.c.replica_id).where(replicas.c.node == node)))
    queries = [
        sa.select(sa.func.max(series.c.last_time)).where(
            series.c.node == node, tables.within(series.c.last_time, time_range)
        ),
        sa.select(sa.func.max(requests.c.end_time)).where(
            tables.among(requests.c.replica_id, replica_ids), tables.within(requests.c.end_time, time_range)
        ),
    ]
    return max(filter(None, map(connection.scalar, queries)), default=None)


def find_stored_ends_us(
    connection: sa.Connection, replica_id: int, span_keys: list[int], time_ranges: Iterable[Range]
) -> dict[int, int]:
    """By span key, when those of the replica's spans end that are stored in one of the ranges."""
    ends_us: dict[int, int] = {}
    for time_range in time_ranges:
        for table in (tables.requests, tables.gap_spans):
            query = sa.select(table.c.span_key, table.c.end_time).where(
                table.c.replica_id == replica_id,
                tables.within(table.c.end_time, time_range),
                tables.among(table.c.span_key, span_keys),
            )
            ends_us |= {row.span_key: row.end_time for row in connection.execute(query)}
    return ends_us
