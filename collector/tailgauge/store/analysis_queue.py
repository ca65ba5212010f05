"""Where new data has landed. Written with the data itself, so neither a restart nor lateness loses work."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from tailgauge.model.times import MINUTE_US, Range, join_ranges
from tailgauge.store import tables

TAKE_ROWS = 20_000


class Change(NamedTuple):
    id: int
    replica_id: int | None  # Requests arrived for this replica,
    node: str | None  # or samples for this node.
    span: Range


class Job(NamedTuple):
    id: int
    replica_id: int
    span: Range


def enqueue(
    connection: sa.Connection, column: Literal["replica_id", "node"], spans: Iterable[tuple[int | str, Range]]
) -> None:
    by_owner: dict[int | str, list[Range]] = {}
    for owner, span in spans:
        by_owner.setdefault(owner, []).append(span)
    rows = [
        {column: owner, "start_time": span.start_us, "end_time": span.end_us}
        for owner, own_spans in by_owner.items()
        for span in join_ranges(own_spans, MINUTE_US)
    ]
    if rows:
        connection.execute(sa.insert(tables.analysis_queue), rows)


def waiting(connection: sa.Connection) -> list[Change]:
    table = tables.analysis_queue
    rows = connection.execute(sa.select(table).order_by(table.c.id).limit(TAKE_ROWS))
    return [Change(row.id, row.replica_id, row.node, Range(row.start_time, row.end_time)) for row in rows]


def replace(
    connection: sa.Connection, changes: Sequence[Change], work: Sequence[tuple[int, Range]]
) -> list[Job]:
    """Swap the changes for the jobs that they add up to, so that each job can be ticked off alone."""
    if changes:
        finish(connection, [change.id for change in changes])
    if not work:
        return []
    table = tables.analysis_queue
    rows = [{"replica_id": key, "start_time": span.start_us, "end_time": span.end_us} for key, span in work]
    added = connection.execute(sa.insert(table).returning(table), rows)
    return [Job(row.id, row.replica_id, Range(row.start_time, row.end_time)) for row in added]


def finish(connection: sa.Connection, ids: list[int]) -> None:
    connection.execute(sa.delete(tables.analysis_queue).where(tables.among(tables.analysis_queue.c.id, ids)))
