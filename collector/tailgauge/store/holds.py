"""What retention must leave alone: for each owner and day, one range of whole minutes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.names import stable_id
from tailgauge.model.retention import Data, Hold, HoldReason
from tailgauge.model.times import DAY_US, Range, floor_to, join_ranges, to_datetime
from tailgauge.store import tables
from tailgauge.store.database import lock
from tailgauge.store.expired import ByOwner
from tailgauge.store.requests import load_replicas
from tailgauge_agent.errors import NotFoundError

EVERYONE = 0

HOLDS = tables.table(
    "holds",
    ["kind", "day", "owner_id", "reason"],
    kind=sa.Text,
    day=tables.Instant,
    owner_id=sa.BigInteger,
    reason=sa.Text,
    name=sa.Text,
    start_time=tables.Instant,
    end_time=tables.Instant,
)


class HeldDay(NamedTuple):
    kind: Data
    owner_id: int  # A replica's or a node's. With a name, it is the name's.
    reason: HoldReason
    name: str | None  # A deployment or a node.
    span: Range  # Within one day.


def lock_holds(connection: sa.Connection) -> None:
    """Between taking a hold and marking what has expired, one of the two comes first."""
    lock(connection, "holds")


def add_holds(connection: sa.Connection, days: Iterable[HeldDay]) -> None:
    rows = [
        (kind.value, floor_to(span.start_us, DAY_US), key, reason.value, name, *span)
        for kind, key, reason, name, span in days
    ]
    statement = insert(HOLDS)
    wider = {
        "start_time": sa.func.least(HOLDS.c.start_time, statement.excluded.start_time),
        "end_time": sa.func.greatest(HOLDS.c.end_time, statement.excluded.end_time),
    }
    if rows:
        lock_holds(connection)
        connection.execute(
            statement.on_conflict_do_update(index_elements=HOLDS.primary_key, set_=wider),
            [dict(zip(HOLDS.c.keys(), row, strict=True)) for row in rows],
        )


def load_late(
    connection: sa.Connection, kind: Data, span: Range, owner_ids: list[int]
) -> set[tuple[int, int]]:
    """The owners and days that are held because they arrived old."""
    query = sa.select(HOLDS.c.owner_id, HOLDS.c.day).where(
        _is_late(kind), tables.within(HOLDS.c.day, span), tables.among(HOLDS.c.owner_id, owner_ids)
    )
    return {(key, day_us) for key, day_us in connection.execute(query)}


def load_late_days(connection: sa.Connection, kind: Data) -> set[int]:
    return set(connection.scalars(sa.select(HOLDS.c.day).where(_is_late(kind)).distinct()))


def load_held(connection: sa.Connection, kind: Data, span: Range) -> ByOwner:
    """Of whole days. `EVERYONE` may be among the owners. Any hold keeps its owner's roll-ups of that day."""
    chosen = sa.true() if kind is Data.ROLLUPS else HOLDS.c.kind == kind.value
    days = _load(connection, chosen & tables.within(HOLDS.c.day, span))
    replicas = load_replicas(connection) if any(one.owner_id != EVERYONE for one in days) else {}
    by_name: dict[str | None, list[int]] = {}
    for key, replica in replicas.items():
        for name in {replica.deployment, replica.provisional_name} - {None}:
            by_name.setdefault(name, []).append(key)
    found: ByOwner = {}
    for day in days:
        owners = [day.owner_id]
        if day.kind is Data.REQUESTS and day.name:
            owners = by_name.get(day.name, [])
        elif sender := replicas.get(day.owner_id):
            # The collector puts these together from what it was sent.
            owners += [key for key in by_name[sender.deployment] if replicas[key].is_joined]
        for key in owners:
            found.setdefault(key, []).append(day.span.outer(DAY_US) if kind is Data.ROLLUPS else day.span)
    return found


def list_holds(connection: sa.Connection) -> list[Hold]:
    return [hold for hold, _ in _grouped(connection)]


def release_holds(connection: sa.Connection, ids: Sequence[str]) -> list[Hold]:
    lock_holds(connection)
    known = {hold.id: (hold, days) for hold, days in _grouped(connection)}
    if unknown := [one for one in ids if one not in known]:
        raise NotFoundError(f"there is no hold {unknown[0][:40]!r}; `tailgauge retention` lists them")
    chosen = [known[one] for one in dict.fromkeys(ids)]
    names = HOLDS.primary_key.columns.keys()
    keys = [
        (one.kind.value, floor_to(one.span.start_us, DAY_US), one.owner_id, one.reason.value)
        for _, days in chosen
        for one in days
    ]
    connection.execute(
        sa.delete(HOLDS).where(*(HOLDS.c[name] == sa.bindparam(name) for name in names)),
        [dict(zip(names, key, strict=True)) for key in keys],
    )
    return [hold for hold, _ in chosen]


def _is_late(kind: Data) -> sa.ColumnElement[bool]:
    return (HOLDS.c.kind == kind.value) & (HOLDS.c.reason == HoldReason.LATE.value)


def _grouped(connection: sa.Connection) -> list[tuple[Hold, list[HeldDay]]]:
    """As users see them: a deployment's or a node's days in a row are one hold."""
    names = {key: one.deployment for key, one in load_replicas(connection).items()}
    names |= {
        stable_id(node): node for node in connection.scalars(sa.select(tables.series.c.node).distinct())
    }
    by_name: dict[tuple[Data, str | None], list[HeldDay]] = {}
    for day in _load(connection, sa.true()):
        # Without a name, its batch was refused after it was held.
        name = None if day.owner_id == EVERYONE else day.name or names.get(day.owner_id, "(nothing stored)")
        by_name.setdefault((day.kind, name), []).append(day)
    found = []
    for (kind, name), days in by_name.items():
        for span in join_ranges((one.span for one in days), DAY_US if name else 2**62):
            own = [one for one in days if one.span.overlaps(span)]
            hold = Hold(
                id=f"{stable_id(kind, name, span.start_us) % 2**32:08x}",
                kind=kind,
                name=name,
                start=to_datetime(span.start_us),
                end=to_datetime(span.end_us),
                reasons=sorted({one.reason for one in own}),
            )
            found.append((hold, own))
    return sorted(found, key=lambda pair: (pair[0].start, pair[0].kind, pair[0].name or ""))


def _load(connection: sa.Connection, chosen: sa.ColumnElement[bool]) -> list[HeldDay]:
    return [
        HeldDay(
            Data(row.kind),
            row.owner_id,
            HoldReason(row.reason),
            row.name,
            Range(row.start_time, row.end_time),
        )
        for row in connection.execute(sa.select(HOLDS).where(chosen))
    ]
