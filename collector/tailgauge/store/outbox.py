"""Messages on their way out. Each is written with the change that it tells of, and stays as the log."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.alerts import Attempt, Delivery, Message
from tailgauge.model.times import to_datetime, to_unix_us
from tailgauge.store import tables

_TABLE = tables.deliveries
# Spelled as its index is.
_PENDING = _TABLE.c.state == sa.literal_column("'pending'")
_MOST_IN_A_GROUP = 10


class Claim(NamedTuple):
    id: int
    message: Message
    attempts: int
    created_us: int


class Backlog(NamedTuple):
    pending: int
    waiting_since_us: int | None
    last_failure: str | None  # If the latest try was the end of its message, and failed.


def enqueue(
    connection: sa.Connection,
    destination: str,
    message: Message,
    group_key: str | None = None,
    wait_us: int = 0,
) -> int:
    """It joins a message of its group that has not been tried, unless it would overtake news of its alert."""
    ids, now_us = [alert.id for alert in message.alerts], to_unix_us(message.at)
    own = _PENDING & (_TABLE.c.destination == destination)
    if group_key:
        last_news = sa.select(sa.func.max(_TABLE.c.id)).where(own, _TABLE.c.alert_ids.overlap(ids))
        query = sa.select(_TABLE.c.id, _TABLE.c.message, _TABLE.c.alert_ids).where(
            own,
            _TABLE.c.group_key == group_key,
            _TABLE.c.attempts == 0,
            sa.func.cardinality(_TABLE.c.alert_ids) < _MOST_IN_A_GROUP,
            _TABLE.c.id > (connection.scalar(last_news) or 0),
        )
        if row := connection.execute(query.limit(1).with_for_update()).first():
            joined = Message.model_validate_json(row.message)
            joined.alerts += message.alerts
            _change(connection, row.id, message=joined.model_dump_json(), alert_ids=[*row.alert_ids, *ids])
            return int(row.id)
    added = sa.insert(_TABLE).values(
        destination=destination,
        group_key=group_key,
        alert_ids=ids,
        message=message.model_dump_json(),
        state="pending",
        attempts=0,
        created_at=now_us,
        next_attempt_at=now_us + wait_us,
    )
    return int(connection.execute(added.returning(_TABLE.c.id)).scalar_one())


def claim(connection: sa.Connection, destination: str, now_us: int, lease_us: int) -> Claim | None:
    """If the claimant dies, the message is due again when the lease ends."""
    earlier = _TABLE.alias()
    overtakes = sa.exists().where(
        earlier.c.state == sa.literal_column("'pending'"),
        earlier.c.destination == destination,
        earlier.c.id < _TABLE.c.id,
        earlier.c.alert_ids.overlap(_TABLE.c.alert_ids),
    )
    query = sa.select(_TABLE).where(
        _PENDING, _TABLE.c.destination == destination, _TABLE.c.next_attempt_at <= now_us, ~overtakes
    )
    # New messages first: a destination that has just come back should not start on its backlog.
    first = query.order_by(_TABLE.c.attempts, _TABLE.c.id).limit(1)
    if not (row := connection.execute(first.with_for_update(skip_locked=True, of=_TABLE)).first()):
        return None
    _change(connection, row.id, attempts=row.attempts + 1, next_attempt_at=now_us + lease_us)
    return Claim(row.id, Message.model_validate_json(row.message), row.attempts + 1, row.created_at)


def record(
    connection: sa.Connection, row_id: int, attempt: Attempt, next_us: int | None, now_us: int
) -> None:
    state = "delivered" if attempt.outcome == "delivered" else "pending" if next_us else "failed"
    tried = {"last_attempt_at": now_us, "attempts": sa.func.greatest(_TABLE.c.attempts, 1)}
    _change(connection, row_id, state=state, detail=attempt.detail, next_attempt_at=next_us, **tried)


def hold_back(connection: sa.Connection, destination: str, until_us: int) -> None:
    sooner = _PENDING & (_TABLE.c.destination == destination) & (_TABLE.c.next_attempt_at < until_us)
    connection.execute(sa.update(_TABLE).where(sooner).values(next_attempt_at=until_us))


def abandon_others(connection: sa.Connection, destinations: Sequence[str], created_before_us: int) -> None:
    orphans = _PENDING & _TABLE.c.destination.not_in(destinations) & (_TABLE.c.created_at < created_before_us)
    detail = "the destination is no longer configured"
    connection.execute(
        sa.update(_TABLE).where(orphans).values(state="failed", detail=detail, next_attempt_at=None)
    )


def given_up(connection: sa.Connection, alert_ids: list[str], before_us: int) -> set[tuple[str, str]]:
    """The alerts and destinations whose latest message failed for good, before that time."""
    columns = (_TABLE.c.alert_ids, _TABLE.c.destination, _TABLE.c.state, _TABLE.c.last_attempt_at)
    rows = connection.execute(
        sa.select(*columns).where(_TABLE.c.alert_ids.overlap(alert_ids)).order_by(_TABLE.c.id)
    )
    latest = {(key, row.destination): row for row in rows for key in row.alert_ids}
    return {
        key for key, row in latest.items() if row.state == "failed" and (row.last_attempt_at or 0) < before_us
    }


def backlog(connection: sa.Connection, destination: str) -> Backlog:
    own = _TABLE.c.destination == destination
    # One that waits for its group is not late yet.
    since = sa.case((_TABLE.c.attempts == 0, _TABLE.c.next_attempt_at), else_=_TABLE.c.created_at)
    pending, since_us = connection.execute(
        sa.select(sa.func.count(), sa.func.min(since)).where(own, _PENDING)
    ).one()
    tried = sa.select(_TABLE.c.state, _TABLE.c.detail).where(own, _TABLE.c.last_attempt_at.is_not(None))
    last = connection.execute(
        tried.order_by(_TABLE.c.last_attempt_at.desc(), _TABLE.c.id.desc()).limit(1)
    ).first()
    return Backlog(pending, since_us, last.detail if last and last.state == "failed" else None)


def load_deliveries(connection: sa.Connection, limit: int, ids: list[int] | None = None) -> list[Delivery]:
    """The newest first."""
    query = sa.select(_TABLE).where(sa.true() if ids is None else tables.among(_TABLE.c.id, ids))
    return [_delivery(row) for row in connection.execute(query.order_by(_TABLE.c.id.desc()).limit(limit))]


def _delivery(row: sa.Row[Any]) -> Delivery:
    message = Message.model_validate_json(row.message)
    return Delivery(
        id=message.id,
        destination=row.destination,
        event=message.event,
        title=message.title,
        alerts=row.alert_ids,
        state=row.state,
        attempts=row.attempts,
        detail=row.detail,
        created_at=to_datetime(row.created_at),
        last_attempt_at=row.last_attempt_at and to_datetime(row.last_attempt_at),
        next_attempt_at=row.next_attempt_at and to_datetime(row.next_attempt_at),
    )


def _change(connection: sa.Connection, row_id: int, **values: object) -> None:
    connection.execute(sa.update(_TABLE).where(_TABLE.c.id == row_id).values(values))
