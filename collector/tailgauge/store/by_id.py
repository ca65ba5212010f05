"""How ids are stored and found. Their indexes hold the hour and a hash of the id."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.times import DAY_US, HOUR_US, Range, join_ranges
from tailgauge.store import tables
from tailgauge.store.partitions import load_partitions

_TABLE = tables.requests
# Spelled as the indexes are.
_HOUR = "(floor(date_part('epoch', requests.end_time - timestamptz 'epoch') / 3600)::int8 << 32)"
_TRACE_KEY: Any = sa.literal_column(f"({_HOUR} + uuid_hash(requests.trace_id))")
_REQUEST_KEY: Any = sa.literal_column(f"({_HOUR} + hashtext(requests.request_id))")
_HASHES = """SELECT ARRAY(SELECT uuid_hash(one) FROM unnest(%s::uuid[]) AS one),
    ARRAY(SELECT hashtext(one) FROM unnest(%s::text[]) AS one)"""
_A_QUERY_US = 5 * DAY_US  # Each day's index is asked for the hours of them all.
# Nearly every request id begins so, and none holds a control character.
_PREFIX, _MARK = "chatcmpl-", "\x01"
REQUEST_ID = sa.func.replace(_TABLE.c.request_id, _MARK, _PREFIX, type_=sa.Text)


def shortened(request_ids: Iterable[str | None]) -> list[str | None]:
    return [one and one.replace(_PREFIX, _MARK, 1) for one in request_ids]


class Wanted:
    """The requests with any of some ids."""

    def __init__(
        self, connection: sa.Connection, trace_ids: Iterable[bytes], request_ids: Collection[str]
    ) -> None:
        self._traces = [UUID(bytes=one) for one in trace_ids]
        self._spellings = list({*request_ids, *shortened(request_ids)})  # Older rows are not shortened.
        self._hashes = connection.exec_driver_sql(_HASHES, (self._traces, self._spellings)).one()

    def within(self, span: Range) -> sa.ColumnElement[bool]:
        hours = [at_us // HOUR_US << 32 for at_us in range(*span.outer(HOUR_US), HOUR_US)]
        trace_keys, request_keys = ([hour + one for hour in hours for one in own] for own in self._hashes)
        traces = _TABLE.c.trace_id == sa.any_(sa.literal(self._traces, ARRAY(sa.Uuid)))
        named = _TABLE.c.request_id == sa.any_(sa.literal(self._spellings, ARRAY(sa.Text)))
        either = (tables.among(_TRACE_KEY, trace_keys) & traces) | (
            tables.among(_REQUEST_KEY, request_keys) & named
        )
        return either & tables.within(_TABLE.c.end_time, span)


def stored_days(connection: sa.Connection) -> Iterator[Range]:
    """A few at a time, the latest first."""
    days = (one.span for one in load_partitions(connection, [_TABLE.name]))
    for run in reversed(join_ranges(days, 0)):
        for end_us in range(run.end_us, run.start_us, -_A_QUERY_US):
            yield Range(end_us - _A_QUERY_US, end_us).cut_to(run)
