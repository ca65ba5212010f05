"""What joins read and write."""

from collections.abc import Collection, Iterable
from functools import cached_property

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import JOINED_SOURCE, Replica
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE, SECOND_US, Range
from tailgauge.store import tables
from tailgauge.store.by_id import Wanted
from tailgauge.store.requests import load_whole
from tailgauge.store.rollups import load_activity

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
    names = ("deployment", "provisional_name", "role", "follows", "view")
    changes = {name: getattr(replica, name) for name in names}
    connection.execute(sa.update(_REPLICAS).where(_REPLICAS.c.replica_id == replica.id).values(changes))


class StoredRequests:
    """The stored requests as `analysis.pooling` reads them."""

    def __init__(self, connection: sa.Connection, sample_size: int) -> None:
        self._connection, self._sample_size = connection, sample_size

    @cached_property
    def lifetimes(self) -> dict[int, Range]:
        return {
            key: Range(activity.first_end_unix_us, activity.last_end_unix_us + 1)
            for key, activity in load_activity(self._connection, PLAUSIBLE).items()
        }

    def latest(self, replica_ids: list[int], time_range: Range) -> pd.DataFrame:
        # Looking back in steps spares sorting a day of a busy deployment's requests.
        for length_us in (10 * SECOND_US, 2 * MINUTE_US, 30 * MINUTE_US, DAY_US):
            recent = Range(time_range.end_us - length_us, time_range.end_us).cut_to(time_range)
            ends = sa.select(_TABLE.c.end_time).where(_of_replicas(replica_ids, recent))
            oldest = ends.order_by(_TABLE.c.end_time.desc()).offset(self._sample_size - 1).limit(1)
            if start_us := self._connection.scalar(oldest):
                recent = Range(start_us, recent.end_us)
            if start_us or recent == time_range:
                break
        return load_whole(self._connection, _of_replicas(replica_ids, recent), self._sample_size)

    def count(self, replica_ids: list[int], time_range: Range) -> int:
        query = sa.select(sa.func.count()).where(_of_replicas(replica_ids, time_range))
        return self._connection.scalar(query) or 0


def _of_replicas(replica_ids: list[int], time_range: Range) -> sa.ColumnElement[bool]:
    return tables.among(_TABLE.c.replica_id, replica_ids) & tables.within(_TABLE.c.end_time, time_range)
