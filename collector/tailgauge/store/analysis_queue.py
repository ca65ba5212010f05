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


class Share(NamedTuple):
    """Of the replicas, for one of several collectors."""

    place: int
    of: int

    def has(self, replica_id: int) -> bool:
        return abs(replica_id) % self.of == self.place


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
    rows = [(owner, span) for owner, own in by_owner.items() for span in join_ranges(own, MINUTE_US)]
    add_to_queue(connection, tables.analysis_queue, column, rows)


def add_to_queue(
    connection: sa.Connection, queue: sa.Table, column: str, rows: Sequence[tuple[int | str, Range]]
) -> None:
    if rows:
        owners, spans = zip(*rows, strict=True)
        kind = "text" if column == "node" else "int8"
        connection.exec_driver_sql(
            f"""INSERT INTO {queue.name} ({column}, start_time, end_time)
            SELECT owner, timestamptz 'epoch' + start_us * interval '1 us',
                timestamptz 'epoch' + end_us * interval '1 us'
            FROM unnest(%b::{kind}[], %s::int8[], %s::int8[]) AS given (owner, start_us, end_us)""",
            (list(owners), *map(tables.array_of, zip(*spans, strict=True))),
        )


def waiting(connection: sa.Connection, share: Share, until_us: int) -> list[Change]:
    """Those of the share's replicas, and of all nodes."""
    table = tables.analysis_queue
    own = table.c.replica_id.is_(None) | (sa.func.abs(table.c.replica_id % share.of) == share.place)
    ends = map(tables.unix_us, (table.c.start_time, table.c.end_time))
    query = sa.select(table.c.id, table.c.replica_id, table.c.node, *ends).where(
        own, table.c.start_time < until_us
    )
    rows = connection.execute(query.order_by(table.c.id).limit(TAKE_ROWS))
    return [Change(row_id, key, node, Range(*span)) for row_id, key, node, *span in rows]


def take(connection: sa.Connection, changes: Sequence[Change]) -> list[Change]:
    """Those that no other collector has taken. Add their jobs in the same transaction."""
    table = tables.analysis_queue
    statement = sa.delete(table).where(tables.among(table.c.id, [change.id for change in changes]))
    taken = set(connection.scalars(statement.returning(table.c.id)))
    return [change for change in changes if change.id in taken]


def add_jobs(connection: sa.Connection, work: Sequence[tuple[int, Range]]) -> list[Job]:
    """What the changes add up to. Each can be ticked off alone."""
    if not work:
        return []
    table = tables.analysis_queue
    rows = [{"replica_id": key, "start_time": span.start_us, "end_time": span.end_us} for key, span in work]
    added = connection.execute(sa.insert(table).returning(table), rows)
    return [Job(row.id, row.replica_id, Range(row.start_time, row.end_time)) for row in added]


def finish(connection: sa.Connection, job: Job) -> None:
    """If another collector took it meanwhile, our results may have replaced newer ones. It is done again."""
    table = tables.analysis_queue
    if not connection.execute(sa.delete(table).where(table.c.id == job.id)).rowcount:
        enqueue(connection, "replica_id", [(job.replica_id, job.span)])
