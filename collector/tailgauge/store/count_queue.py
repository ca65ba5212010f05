"""Where tallies and meters are out of date. Each row lies within one hour."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import sqlalchemy as sa

from tailgauge.model.times import HOUR_US, MINUTE_US, Range, floor_to, join_ranges
from tailgauge.store import tables
from tailgauge.store.analysis_queue import add_to_queue

Column = Literal["replica_id", "node"]

_TABLE = tables.count_queue
TAKE_ROWS = 5000


class Job(NamedTuple):
    ids: list[int]
    owner: int | str  # A replica's id, or a node.
    span: Range  # Whole minutes.


def enqueue(connection: sa.Connection, column: Column, spans: Iterable[tuple[int | str, Range]]) -> None:
    by_owner: dict[int | str, list[Range]] = {}
    for owner, span in spans:
        by_owner.setdefault(owner, []).append(span.outer(MINUTE_US))
    rows = [
        (owner, span.cut_to(Range(hour_us, hour_us + HOUR_US)))
        for owner, own_spans in by_owner.items()
        for span in join_ranges(own_spans, 0)
        for hour_us in range(*span.outer(HOUR_US), HOUR_US)
    ]
    add_to_queue(connection, _TABLE, column, rows)


def jobs(connection: sa.Connection, column: Column, span: Range) -> list[Job]:
    """Some of those that begin in the range's hours, the newest first."""
    query = sa.select(_TABLE.c.id, _TABLE.c[column], _TABLE.c.start_time, _TABLE.c.end_time).where(
        _TABLE.c[column].is_not(None), _overlaps(span)
    )
    found: dict[tuple[int | str, int], Job] = {}
    for row_id, owner, *ends in connection.execute(
        query.order_by(_TABLE.c.start_time.desc()).limit(TAKE_ROWS)
    ):
        key, part = (owner, floor_to(ends[0], HOUR_US)), Range(*ends)
        job = found.get(key, Job([], owner, part))
        job.ids.append(row_id)
        found[key] = job._replace(span=join_ranges([job.span, part], HOUR_US)[0])
    return list(found.values())


def take(connection: sa.Connection, job: Job) -> bool:
    """False if somebody else has done it."""
    return bool(connection.execute(sa.delete(_TABLE).where(tables.among(_TABLE.c.id, job.ids))).rowcount)


def is_behind(connection: sa.Connection, span: Range) -> bool:
    """Whether some of the range's data is stored and not yet counted."""
    unfolded = sa.exists().where(tables.within(tables.rollups_pending.c.start_time, span))
    return bool(connection.scalar(sa.select(sa.exists().where(_overlaps(span)) | unfolded)))


def _overlaps(span: Range) -> sa.ColumnElement[bool]:
    begins = tables.within(_TABLE.c.start_time, Range(span.start_us - HOUR_US, span.end_us))
    return begins & (_TABLE.c.end_time > span.start_us)
