"""Reads requests, and the replicas that they refer to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import (
    GAPS,
    MEASURE_COLUMNS,
    Columns,
    GapSpan,
    Replica,
    frame_of,
    typed_frame,
)
from tailgauge.model.times import Range
from tailgauge.store import tables
from tailgauge.store.bulk import packed, unpacked
from tailgauge.store.by_id import REQUEST_ID, Wanted, stored_days
from tailgauge.store.cohorts import load_cohorts
from tailgauge.store.rollup_reads import Whose

_READ_COLUMNS = {
    "replica_id": "int64",
    "end_unix_us": "int64",
    "span_key": "int64",
    "outcome": "object",
} | MEASURE_COLUMNS
_TABLE = tables.requests
_NAMES: dict[str, sa.ColumnElement[Any]] = {
    name: tables.cohorts.c[name] for name in ("model", "tenant", "failure")
}
_IDS: dict[str, sa.ColumnElement[Any]] = {
    "trace_id": sa.func.uuid_send(_TABLE.c.trace_id, type_=sa.LargeBinary),
    "request_id": REQUEST_ID,
}
_GAPS: dict[str, sa.ColumnElement[Any]] = {GAPS: _TABLE.c[GAPS]}
_PACKED_COLUMNS = {
    "replica_id": _TABLE.c.replica_id,
    "end_unix_us": _TABLE.c.end_time,
    **{name: _TABLE.c[name] for name in ("span_key", "cohort_id", *MEASURE_COLUMNS)},
}
_PACKED = packed(list(_PACKED_COLUMNS.values()))
REPLICA_COLUMNS = [tables.replicas.c[field.name] for field in fields(Replica)]


def load_gap_spans(connection: sa.Connection, whose: Whose, span: Range) -> list[GapSpan]:
    table = tables.gap_spans
    chosen = whose.rows_of(table) & tables.within(table.c.end_time, span)
    return [GapSpan(*row) for row in connection.execute(sa.select(table).where(chosen))]


def load_requests(connection: sa.Connection, whose: Whose, span: Range) -> pd.DataFrame:
    """What a summary needs of the requests that ended in the range."""
    chosen = whose.rows_of(_TABLE) & tables.within(_TABLE.c.end_time, span)
    *packs, with_gaps = connection.execute(
        _PACKED.add_columns(sa.func.count(_TABLE.c[GAPS])).where(chosen)
    ).one()
    if with_gaps:
        return _frame(connection.execute(_select(_GAPS).where(chosen)), _GAPS)
    columns = _with_cohorts(connection, packs, ["outcome"])
    return frame_of(columns | {GAPS: np.full(len(columns["span_key"]), None)})


def load_named_requests(
    connection: sa.Connection, replica_id: int, span: Range, with_ids: bool
) -> pd.DataFrame:
    chosen = (_TABLE.c.replica_id == replica_id) & tables.within(_TABLE.c.end_time, span)
    if with_ids:
        return _frame(connection.execute(_select(_NAMES | _IDS).where(chosen)), _NAMES | _IDS)
    return frame_of(
        _with_cohorts(connection, connection.execute(_PACKED.where(chosen)).one(), ["outcome", *_NAMES])
    )


def _with_cohorts(connection: sa.Connection, packs: Sequence[Any], names: Iterable[str]) -> Columns:
    columns = unpacked(_PACKED_COLUMNS, packs)
    codes, cohort_ids = pd.factorize(columns.pop("cohort_id"))
    cohorts = load_cohorts(connection, cohort_ids.tolist()) if len(codes) else {}
    return columns | {
        name: np.array([getattr(cohorts[key], name) for key in cohort_ids], object)[codes] for name in names
    }


def find_requests(
    connection: sa.Connection, trace_id: bytes | None, request_ids: list[str], limit: int
) -> pd.DataFrame:
    """The latest that have the trace id or one of the request ids."""
    more, rows = _NAMES | _IDS, list[Any]()
    wanted = Wanted(connection, [trace_id] if trace_id else [], request_ids)
    for days in stored_days(connection):
        latest = _select(more).where(wanted.within(days)).order_by(_TABLE.c.end_time.desc())
        rows += connection.execute(latest.limit(limit - len(rows)))
        if len(rows) == limit:
            break
    return _frame(rows, more)


def load_highest(
    connection: sa.Connection, parts: Sequence[sa.ColumnElement[bool]], latency: str, limit: int
) -> pd.DataFrame:
    """Loads the slowest requests in any of the parts, with their ids and names."""
    more, column = _NAMES | _IDS, _TABLE.c[latency]
    chosen = sa.or_(sa.false(), *parts) & column.is_not(None)
    return _frame(connection.execute(_select(more).where(chosen).order_by(column.desc()).limit(limit)), more)


def load_pace(connection: sa.Connection, replica_ids: list[int], span: Range) -> list[Any]:
    """Each replica's id, its requests in the range, and their mean TPOT and TTFT."""
    means = (sa.func.avg(_TABLE.c[name]) for name in ("tpot_seconds", "ttft_seconds"))
    query = sa.select(_TABLE.c.replica_id, sa.func.count(), *means).group_by(_TABLE.c.replica_id)
    chosen = tables.among(_TABLE.c.replica_id, replica_ids) & tables.within(_TABLE.c.end_time, span)
    return list(connection.execute(query.where(chosen)))


def count_affected(connection: sa.Connection, replica_id: int, span: Range) -> tuple[int, list[str]]:
    """How many requests ended in the range, and whose they were."""
    tenant = tables.cohorts.c.tenant
    query = (
        sa.select(tenant, sa.func.count())
        .join_from(_TABLE, tables.cohorts, tables.cohorts.c.cohort_id == _TABLE.c.cohort_id)
        .where(_TABLE.c.replica_id == replica_id, tables.within(_TABLE.c.end_time, span))
    )
    counts = connection.execute(query.group_by(tenant)).all()
    return sum(count for _, count in counts), sorted(name for name, _ in counts if name is not None)


def load_whole(
    connection: sa.Connection, chosen: sa.ColumnElement[bool], limit: int | None = None
) -> pd.DataFrame:
    """With `FULL_COLUMNS`, the earliest first."""
    more = _IDS | _GAPS | {"cohort_id": _TABLE.c.cohort_id}
    query = _select(more).where(chosen).order_by(_TABLE.c.end_time).limit(limit)
    return _frame(connection.execute(query), more).astype({"cohort_id": "int64"})


def _select(more: Mapping[str, sa.ColumnElement[Any]]) -> Any:
    measures = [_TABLE.c[name] for name in MEASURE_COLUMNS]
    return sa.select(
        _TABLE.c.replica_id,
        tables.unix_us(_TABLE.c.end_time),
        _TABLE.c.span_key,
        tables.cohorts.c.outcome,
        *measures,
        *more.values(),
    ).join_from(_TABLE, tables.cohorts, tables.cohorts.c.cohort_id == _TABLE.c.cohort_id)


def _frame(rows: Iterable[Any], more: Iterable[str]) -> pd.DataFrame:
    return typed_frame(list(rows), _READ_COLUMNS | dict.fromkeys(more, "object"))


def load_replicas(connection: sa.Connection) -> dict[int, Replica]:
    rows = connection.execute(sa.select(tables.replicas.c.replica_id, *REPLICA_COLUMNS))
    return {replica_id: Replica(*columns) for replica_id, *columns in rows}
