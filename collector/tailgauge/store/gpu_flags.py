"""GPUs' flags and faults by the hour, so that a long range need not read its samples."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.gpu_flags import Flag
from tailgauge.model.names import stable_id
from tailgauge.model.samples import SeriesKey
from tailgauge.model.times import HOUR_US, Range, floor_to, to_datetime, to_unix_us
from tailgauge.store import tables

_TABLE = tables.gpu_flags_hour


def save_flags(connection: sa.Connection, span: Range, flags: Sequence[Flag]) -> None:
    """The range lies within one hour. Saving them again changes nothing."""
    rows = [
        {
            "node_id": stable_id(flag.node),
            "start_time": floor_to(span.start_us, HOUR_US),
            "series_id": stable_id(*SeriesKey(flag.node, "gpu", flag.gpu, None)),
            "first_time": to_unix_us(flag.first),
            "last_time": to_unix_us(flag.last),
            "xid_code": flag.xid_code,
            "kind": flag.kind,
        }
        for flag in flags
    ]
    if rows:
        statement = insert(_TABLE)
        wider = {
            "first_time": sa.func.least(_TABLE.c.first_time, statement.excluded.first_time),
            "last_time": sa.func.greatest(_TABLE.c.last_time, statement.excluded.last_time),
        }
        connection.execute(
            statement.on_conflict_do_update(index_elements=_TABLE.primary_key, set_=wider), rows
        )


def load_flags(connection: sa.Connection, span: Range) -> list[Flag]:
    keys = [_TABLE.c.series_id, _TABLE.c.kind, _TABLE.c.xid_code]
    ends = [sa.func.min(_TABLE.c.first_time).label("first"), sa.func.max(_TABLE.c.last_time).label("last")]
    chosen = [
        tables.within(_TABLE.c.start_time, span.widened(HOUR_US)),
        _TABLE.c.first_time <= span.end_us,
        _TABLE.c.last_time >= span.start_us,
    ]
    rows = sa.select(*keys, *ends).where(*chosen).group_by(*keys).subquery()
    query = sa.select(tables.series.c.node, tables.series.c.source_id, rows).join_from(
        rows, tables.series, tables.series.c.series_id == rows.c.series_id
    )
    return [
        Flag(node=node, gpu=gpu, kind=kind, xid_code=code, first=to_datetime(first), last=to_datetime(last))
        for node, gpu, _, kind, code, first, last in connection.execute(query)
    ]
