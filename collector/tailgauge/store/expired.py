"""Whose rows retention has taken, and of which times. Without this, what is gone would read as idle.

A range is marked some minutes before its rows are dropped, so no reader finds them gone and unmarked.
"""

from collections.abc import Collection, Iterable, Mapping

import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.retention import Data
from tailgauge.model.times import HOUR_US, PLAUSIBLE, Range, join_ranges
from tailgauge.store import tables
from tailgauge.store.database import upsert

ByOwner = dict[int, list[Range]]  # By the id of a replica or node.

_TABLE = tables.table(
    "expired",
    ["kind", "owner_id", "start_time", "is_dropped"],
    kind=sa.Text,
    owner_id=sa.BigInteger,
    start_time=tables.Instant,
    end_time=tables.Instant,
    is_dropped=sa.Boolean,
    marked_at=tables.Instant,
)
_MARKED = ~_TABLE.c.is_dropped


def load_expired(
    connection: sa.Connection, kind: Data, span: Range, owner_ids: Collection[int] | None = None
) -> ByOwner:
    """Whole minutes that overlap the range, in order. None is every owner."""
    return _load(connection, _of(kind, span, owner_ids))


def expired_ranges(
    connection: sa.Connection, kind: Data, span: Range, owner_ids: Collection[int] | None = None
) -> list[Range]:
    """In which any of the owners has lost rows."""
    query = sa.select(_TABLE.c.start_time, _TABLE.c.end_time).where(_of(kind, span, owner_ids)).distinct()
    return join_ranges(map(Range._make, connection.execute(query)), 0)


def samples_expired(connection: sa.Connection, node: str | None, span: Range) -> bool:
    return node is not None and bool(expired_ranges(connection, Data.SAMPLES, span, [stable_id(node)]))


def beyond_analysis(connection: sa.Connection, replica_id: int, span: Range) -> list[Range]:
    """Where analysing the replica again would see less than the first time."""
    # Nearly always nobody has lost anything so recent.
    if not connection.scalar(sa.select(sa.exists().where(_overlaps(span)))):
        return []
    replicas, meters = tables.replicas.c, tables.meters_hour.c
    node, deployment = connection.execute(
        sa.select(replicas.node, replicas.deployment).where(replicas.replica_id == replica_id)
    ).one()
    # Meters remember where a deployment ran, if its spans do not say.
    metered = sa.select(meters.node_id).where(
        meters.deployment == deployment, tables.within(meters.start_time, span.outer(HOUR_US))
    )
    node_ids = [stable_id(node)] if node else connection.scalars(metered.distinct()).all()
    return [
        *expired_ranges(connection, Data.REQUESTS, span, [replica_id]),
        *expired_ranges(connection, Data.SAMPLES, span, node_ids),
    ]


def mark(connection: sa.Connection, kind: Data, ranges: Mapping[int, Iterable[Range]], now_us: int) -> None:
    _save(connection, kind, ranges, now_us, is_dropped=False)


def load_marked(
    connection: sa.Connection, kind: Data, span: Range, until_us: int = PLAUSIBLE.end_us
) -> ByOwner:
    """What was marked by then, and is not dropped yet."""
    return _load(connection, _of(kind, span, None) & _MARKED & (_TABLE.c.marked_at <= until_us))


def load_dropped(connection: sa.Connection, kind: Data, span: Range) -> ByOwner:
    found = _load(connection, _of(kind, span, None) & _TABLE.c.is_dropped)
    return {key: [one.cut_to(span) for one in own] for key, own in found.items()}


def unmark(connection: sa.Connection, kind: Data, span: Range) -> None:
    connection.execute(sa.delete(_TABLE).where(_of(kind, span, None), _MARKED))


def settle(connection: sa.Connection, kind: Data, span: Range, marked: ByOwner, now_us: int) -> None:
    """Makes these marks final, and ends the others. Joined, an owner's ranges stay one row for ever."""
    earlier = _of(kind, span.widened(1), marked) & _TABLE.c.is_dropped
    dropped = _load(connection, earlier)
    connection.execute(sa.delete(_TABLE).where(earlier))
    unmark(connection, kind, span)
    joined = {key: join_ranges([*own, *dropped.get(key, [])], 0) for key, own in marked.items()}
    _save(connection, kind, joined, now_us, is_dropped=True)


def _save(
    connection: sa.Connection,
    kind: Data,
    ranges: Mapping[int, Iterable[Range]],
    now_us: int,
    is_dropped: bool,
) -> None:
    rows = [(kind, key, *one, is_dropped, now_us) for key, own in ranges.items() for one in own]
    upsert(connection, _TABLE, [dict(zip(_TABLE.c.keys(), row, strict=True)) for row in rows])


def _load(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> ByOwner:
    found: ByOwner = {}
    query = sa.select(_TABLE.c.owner_id, _TABLE.c.start_time, _TABLE.c.end_time).where(chosen)
    for key, *ends in connection.execute(query.order_by(_TABLE.c.start_time)):
        found.setdefault(key, []).append(Range(*ends))
    return found


def _of(kind: Data, span: Range, owner_ids: Collection[int] | None) -> sa.ColumnElement[bool]:
    chosen = (_TABLE.c.kind == kind.value) & _overlaps(span)
    return chosen if owner_ids is None else chosen & tables.among(_TABLE.c.owner_id, list(owner_ids))


def _overlaps(span: Range) -> sa.ColumnElement[bool]:
    return (_TABLE.c.start_time < span.end_us) & (_TABLE.c.end_time > span.start_us)
