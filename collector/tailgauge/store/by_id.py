"""How ids are stored and found. Their indexes hold the hour and a hash of the id."""

from collections.abc import Iterable, Iterator
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from tailgauge.model.times import HOUR_US, Range
from tailgauge.store import tables
from tailgauge.store.partitions import load_partitions

_TABLE = tables.requests
# Spelled as the indexes are.
_HOUR = "(floor(date_part('epoch', requests.end_time - timestamptz 'epoch') / 3600)::int8 << 32)"
_TRACE_KEY: Any = sa.literal_column(f"({_HOUR} + uuid_hash(requests.trace_id))")
_REQUEST_KEY: Any = sa.literal_column(f"({_HOUR} + hashtext(requests.request_id))")
_DAYS_A_QUERY = 5  # Each day's index is asked for the hours of them all.
# Nearly every request id begins so, and none holds a control character.
_PREFIX, _MARK = "chatcmpl-", "\x01"
REQUEST_ID = sa.func.replace(_TABLE.c.request_id, _MARK, _PREFIX, type_=sa.Text)


def shortened(request_ids: Iterable[str | None]) -> list[str | None]:
    return [one and one.replace(_PREFIX, _MARK, 1) for one in request_ids]


def conditions_for(
    connection: sa.Connection, trace_id: bytes | None, request_ids: list[str]
) -> Iterator[sa.ColumnElement[bool]]:
    """One for every few days that have requests, the latest first."""
    trace = UUID(bytes=trace_id) if trace_id else None
    spellings = list({*request_ids, *shortened(request_ids)})  # Older rows are not shortened.
    trace_hash, hashes = connection.exec_driver_sql(
        "SELECT uuid_hash(%s::uuid), ARRAY(SELECT hashtext(one) FROM unnest(%s::text[]) AS one)",
        (trace, spellings),
    ).one()
    days = sorted((one.span for one in load_partitions(connection, [_TABLE.name])), reverse=True)
    for first in range(0, len(days), _DAYS_A_QUERY):
        own = days[first : first + _DAYS_A_QUERY]
        hours = [at_us // HOUR_US << 32 for day in own for at_us in range(*day, HOUR_US)]
        keys = [hour + one for hour in hours for one in hashes]
        chosen = tables.among(_REQUEST_KEY, keys) & _TABLE.c.request_id.in_(spellings)
        if trace:
            keys = [hour + trace_hash for hour in hours]
            chosen |= tables.among(_TRACE_KEY, keys) & (_TABLE.c.trace_id == trace)
        yield chosen & tables.within(_TABLE.c.end_time, Range(own[-1].start_us, own[0].end_us))
