"""What joins read and write."""

from collections.abc import Collection, Iterable

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import JOINED_SOURCE, Replica
from tailgauge.model.times import Range
from tailgauge.store import tables
from tailgauge.store.by_id import Wanted
from tailgauge.store.requests import load_whole

_TABLE, _REPLICAS = tables.requests, tables.replicas


def load_first(
    connection: sa.Connection, replica_id: int, span: Range, limit: int | None, unjoined: bool = False
) -> pd.DataFrame:
    in_span = tables.within(_TABLE.c.end_time, span)
    rows = load_whole(connection, (_TABLE.c.replica_id == replica_id) & in_span, limit)
    if not unjoined:
        return rows
    wholes = connection.scalars(
        sa.select(_REPLICAS.c.replica_id).where(_REPLICAS.c.source.endswith(JOINED_SOURCE))
    )
    done = sa.select(_TABLE.c.span_key).where(tables.among(_TABLE.c.replica_id, list(wholes)), in_span)
    return rows[~rows["span_key"].isin(list(connection.scalars(done)))]


def load_mates(
    connection: sa.Connection, trace_ids: Iterable[bytes], request_ids: Collection[str], span: Range
) -> pd.DataFrame:
    """Those in the range with one of the ids."""
    return load_whole(connection, Wanted(connection, trace_ids, request_ids).within(span))


def save_placed(connection: sa.Connection, replica: Replica) -> None:
    changes = {name: getattr(replica, name) for name in ("deployment", "provisional_name", "role", "follows")}
    connection.execute(sa.update(_REPLICAS).where(_REPLICAS.c.replica_id == replica.id).values(changes))
