"""GPUs' flags and faults by the hour, so that a long range need not read its samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from tailgauge.model.gpu_flags import Extent, Flag, FlagKind
from tailgauge.model.names import stable_id
from tailgauge.model.samples import Series, SeriesKey, concatenated
from tailgauge.model.times import HOUR_US, Range, floor_to, to_datetime, to_unix_us
from tailgauge.store import tables
from tailgauge.store.chunks import CHUNK_MS, decode_chunk

_TABLE = tables.gpu_flags_hour
_PERIODS = _TABLE.c.periods_unix_ms
_KEYS = (_TABLE.c.series_id, _TABLE.c.kind, _TABLE.c.xid_code)
_IS_ROUTINE = _TABLE.c.kind.in_([kind.value for kind in FlagKind if kind.is_routine])


def save_flags(connection: sa.Connection, span: Range, flags: Sequence[Flag]) -> None:
    """Adds flags to their hour's rows. The range lies within one hour. Saving them again changes nothing."""
    periods_by_key: dict[tuple[str, str, FlagKind, int], list[tuple[int, int]]] = {}
    for flag in flags:
        periods = periods_by_key.setdefault((flag.node, flag.gpu, flag.kind, flag.xid_code), [])
        periods.append((to_unix_us(flag.first), to_unix_us(flag.last)))
    rows = [
        {
            "node_id": stable_id(node),
            "start_time": floor_to(span.start_us, HOUR_US),
            "series_id": stable_id(*SeriesKey(node, "gpu", gpu, None)),
            "first_time": min(first_us for first_us, _ in periods),
            "last_time": max(last_us for _, last_us in periods),
            "xid_code": xid_code,
            "kind": kind,
            "periods_unix_ms": [_milliseconds(*period) for period in periods],
        }
        for (node, gpu, kind, xid_code), periods in periods_by_key.items()
    ]
    if rows:
        statement = postgresql.insert(_TABLE)
        wider = {
            "first_time": sa.func.least(_TABLE.c.first_time, statement.excluded.first_time),
            "last_time": sa.func.greatest(_TABLE.c.last_time, statement.excluded.last_time),
            "periods_unix_ms": _PERIODS + statement.excluded.periods_unix_ms,  # Unknown stays unknown.
        }
        connection.execute(
            statement.on_conflict_do_update(index_elements=_TABLE.primary_key, set_=wider), rows
        )


def load_flags(connection: sa.Connection, time_range: Range, node: str | None) -> list[Flag]:
    """Loads the flags that reach into the range: of one node, or of all.

    Most GPUs of a fleet have a routine flag in most hours, so those come as one for each GPU and kind.
    """
    chosen = [
        tables.within(_TABLE.c.start_time, time_range.widened(HOUR_US)),
        _TABLE.c.first_time <= time_range.end_us,
        _TABLE.c.last_time >= time_range.start_us,
        _PERIODS.is_(None) | _PERIODS.op("&&")(sa.cast(_milliseconds(*time_range), postgresql.INT8RANGE)),
    ]
    is_certain = (
        _PERIODS.is_not(None)
        | (_TABLE.c.first_time >= time_range.start_us)
        | (_TABLE.c.last_time <= time_range.end_us)
    )
    hourly = sa.select(
        *_KEYS, _TABLE.c.first_time, _TABLE.c.last_time, is_certain.label("is_certain"), _PERIODS
    )
    if node is not None:
        return list(_flags(connection, hourly.where(*chosen, _TABLE.c.node_id == stable_id(node))))
    summed = sa.select(
        *_KEYS,
        sa.func.min(_TABLE.c.first_time).label("first_time"),
        sa.func.max(_TABLE.c.last_time).label("last_time"),
        sa.func.bool_or(is_certain).label("is_certain"),
    )
    return [
        *_flags(connection, hourly.where(*chosen, ~_IS_ROUTINE)),
        *_flags(connection, summed.where(*chosen, _IS_ROUTINE).group_by(*_KEYS)),
    ]


def load_samples_behind(connection: sa.Connection, flag: Flag) -> list[Series]:
    """Loads the samples of a flag's GPU over its period, and the few before. Empty if they have expired."""
    key, chunks = SeriesKey(flag.node, "gpu", flag.gpu, None), tables.sample_chunks.c
    period = Range(to_unix_us(flag.first), to_unix_us(flag.last)).widened(6 * CHUNK_MS * 1000)
    query = sa.select(chunks.start_time, chunks.samples).where(
        chunks.node_id == stable_id(flag.node),
        chunks.series_id == stable_id(*key),
        tables.within(chunks.start_time, period),
    )
    rows = connection.execute(query.order_by(chunks.start_time))
    parts = [decode_chunk(start_us // 1000, chunk) for start_us, chunk in rows]
    return [Series(key, {}, concatenated(parts))] if parts else []


def _flags(connection: sa.Connection, query: Any) -> Iterator[Flag]:
    rows, series = query.subquery(), tables.series
    named = sa.select(series.c.node, series.c.source_id, rows).join_from(
        rows, series, series.c.series_id == rows.c.series_id
    )
    for row in connection.execute(named):
        if periods := row._mapping.get(_PERIODS.name):
            ends_us = [(period.lower * 1000, (period.upper - 1) * 1000) for period in periods]
            extent = Extent.THROUGHOUT
        else:
            ends_us = [(row.first_time, row.last_time)]
            extent = Extent.AT_TIMES if row.is_certain else Extent.POSSIBLY
        for first_us, last_us in ends_us:
            yield Flag(
                node=row.node,
                gpu=row.source_id,
                kind=row.kind,
                xid_code=row.xid_code,
                first=to_datetime(first_us),
                last=to_datetime(last_us),
                extent=extent,
            )


def _milliseconds(first_us: int, last_us: int) -> postgresql.Range[int]:
    return postgresql.Range(first_us // 1000, last_us // 1000 + 1)
