"""Which collectors are alive, by the database's clock."""

from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.times import SECOND_US
from tailgauge.store import tables
from tailgauge.store.database import lock

GONE_AFTER_US = 12 * SECOND_US

_TABLE = tables.collectors


class Collector(NamedTuple):
    id: str
    analysed_until_us: int
    stored_us: int | None  # When it last took a batch.


def check_in(connection: sa.Connection, own: Collector, gone_after_us: int) -> list[Collector]:
    """All that are alive, the oldest first."""
    lock(connection, "collectors")
    news = {"seen_at": sa.func.now(), "analysed_until": own.analysed_until_us, "stored_at": own.stored_us}
    statement = insert(_TABLE).values(id=own.id, joined_at=sa.func.now(), **news)
    connection.execute(statement.on_conflict_do_update(index_elements=["id"], set_=news))
    gone = sa.func.now() - sa.literal(timedelta(microseconds=gone_after_us), sa.Interval)
    connection.execute(sa.delete(_TABLE).where(_TABLE.c.seen_at < gone))
    query = sa.select(_TABLE.c.id, _TABLE.c.analysed_until, _TABLE.c.stored_at).order_by(
        _TABLE.c.joined_at, _TABLE.c.id
    )
    return list(map(Collector._make, connection.execute(query)))


def check_out(connection: sa.Connection, collector_id: str) -> None:
    connection.execute(sa.delete(_TABLE).where(_TABLE.c.id == collector_id))


def is_any_running(connection: sa.Connection) -> bool:
    gone = sa.func.now() - sa.literal(timedelta(microseconds=GONE_AFTER_US), sa.Interval)
    return bool(connection.scalar(sa.select(sa.exists().where(_TABLE.c.seen_at >= gone))))
