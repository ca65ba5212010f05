"""Requests, with the replicas and cohorts that they refer to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.distribution import as_histogram
from tailgauge.model.requests import (
    GAPS,
    KEY_COLUMNS,
    MEASURE_COLUMNS,
    SUCCESSES,
    GapSpan,
    Replica,
    Requests,
    typed_frame,
)
from tailgauge.model.rollups import Rollup, roll_up_minutes
from tailgauge.model.times import Range
from tailgauge.store import analysis_queue, rollups, tables
from tailgauge.store.cohorts import save_cohorts
from tailgauge.store.database import Database, copy_in, insert_new
from tailgauge.store.rollup_reads import Whose

_READ_COLUMNS = {
    "replica_id": "int64",
    "end_unix_us": "int64",
    "span_key": "int64",
    "outcome": "object",
} | MEASURE_COLUMNS
_TABLE = tables.requests
_NAMES: dict[str, sa.ColumnElement[Any]] = {name: tables.cohorts.c[name] for name in ("model", "tenant")}
_IDS: dict[str, sa.ColumnElement[Any]] = {
    "trace_id": sa.func.uuid_send(_TABLE.c.trace_id, type_=sa.LargeBinary),
    "request_id": _TABLE.c.request_id,
}
_GAPS: dict[str, sa.ColumnElement[Any]] = {GAPS: _TABLE.c[GAPS]}
_WRITTEN = {
    "replica_id": "int8",
    "span_key": "int8",
    "cohort_id": "int8",
    "request_id": "text",
    GAPS: "bytea",
}
_WRITTEN |= dict.fromkeys(MEASURE_COLUMNS, "float8")
REPLICA_COLUMNS = [tables.replicas.c[field.name] for field in fields(Replica)]


def save_requests(database: Database, requests: Requests) -> int:
    """Commit the requests that are not there yet, with their roll-ups, and say how many those were."""
    if requests.frame.empty and not requests.gap_spans:
        return 0
    frame = requests.frame.assign(**{GAPS: requests.frame[GAPS].map(as_histogram, na_action="ignore")})
    database.prepare(tables.requests, frame["end_unix_us"].tolist())
    database.prepare(tables.gap_spans, [one.end_unix_us for one in requests.gap_spans])
    with database.transaction() as connection:
        insert_new(
            connection,
            tables.replicas,
            [{"replica_id": key, **asdict(one)} for key, one in requests.replicas.items()],
        )
        save_cohorts(connection, requests.cohorts.values())
        new = _insert(connection, frame) if len(frame) else frame
        rollups.add_pending(
            connection, list(map(Rollup.of_gaps, _insert_gaps(connection, requests.gap_spans)))
        )
        if not new.empty:
            minutes = roll_up_minutes(new)
            rollups.add_pending(connection, minutes)
            spans = [
                (one.replica_id, Range(one.first_end_unix_us, one.last_end_unix_us + 1)) for one in minutes
            ]
            analysis_queue.enqueue(connection, "replica_id", spans)
    return len(new)


def _insert(connection: sa.Connection, frame: pd.DataFrame) -> pd.DataFrame:
    """COPY is the fast way in but cannot skip duplicates, so the rows pass through a temporary table."""
    columns = ", ".join(_WRITTEN)
    staged = ", ".join(f"{name} {kind}" for name, kind in _WRITTEN.items())
    connection.exec_driver_sql(
        "CREATE TEMPORARY TABLE IF NOT EXISTS arriving"
        f" (end_unix_us int8, trace_id bytea, {staged}) ON COMMIT DELETE ROWS"
    )
    types = {"end_unix_us": "int8", "trace_id": "bytea"} | _WRITTEN
    cells = frame[list(types)]
    rows = np.where(cells.notna(), cells.astype(object), np.array(None)).tolist()
    copy_in(connection, "arriving", types, rows)
    inserted = connection.exec_driver_sql(f"""
        INSERT INTO requests (end_time, trace_id, {columns})
        SELECT timestamptz 'epoch' + end_unix_us * interval '1 microsecond',
            encode(trace_id, 'hex')::uuid, {columns}
        FROM arriving
        ORDER BY replica_id, end_unix_us, span_key  -- One order for all writers, against deadlocks.
        ON CONFLICT DO NOTHING
        RETURNING replica_id, (extract(epoch FROM end_time) * 1000000)::int8, span_key
    """).all()
    if len(inserted) == len(frame):
        return frame
    return frame.merge(typed_frame(inserted, KEY_COLUMNS), on=list(KEY_COLUMNS))


def _insert_gaps(connection: sa.Connection, spans: Sequence[GapSpan]) -> list[GapSpan]:
    if not spans:
        return []
    table = tables.gap_spans
    rows = [dict(zip(table.c.keys(), span, strict=True)) for span in sorted(spans)]
    statement = insert(table).on_conflict_do_nothing().returning(*table.c)
    return [GapSpan(*row) for row in connection.execute(statement, rows)]


def load_gap_spans(connection: sa.Connection, whose: Whose, span: Range) -> list[GapSpan]:
    table = tables.gap_spans
    chosen = whose.rows_of(table) & tables.within(table.c.end_time, span)
    return [GapSpan(*row) for row in connection.execute(sa.select(table).where(chosen))]


def load_requests(connection: sa.Connection, whose: Whose, span: Range) -> pd.DataFrame:
    """What a summary needs of the requests that ended in the range."""
    chosen = whose.rows_of(_TABLE) & tables.within(_TABLE.c.end_time, span)
    return _frame(connection, _select(_GAPS).where(chosen), _GAPS)


def load_named_requests(
    connection: sa.Connection, replica_id: int, span: Range, with_ids: bool
) -> pd.DataFrame:
    more = _NAMES | (_IDS if with_ids else {})
    chosen = (_TABLE.c.replica_id == replica_id) & tables.within(_TABLE.c.end_time, span)
    return _frame(connection, _select(more).where(chosen), more)


def find_requests(
    connection: sa.Connection, trace_id: bytes | None, request_ids: list[str], limit: int
) -> pd.DataFrame:
    """The latest that have the trace id or one of the request ids."""
    hashes = [sa.func.hashtext(request_id) for request_id in request_ids]
    chosen = sa.func.hashtext(_TABLE.c.request_id).in_(hashes) & _TABLE.c.request_id.in_(request_ids)
    if trace_id:
        chosen |= _TABLE.c.trace_id == UUID(bytes=trace_id)
    more = _NAMES | _IDS
    return _frame(
        connection, _select(more).where(chosen).order_by(_TABLE.c.end_time.desc()).limit(limit), more
    )


def load_highest(
    connection: sa.Connection, parts: Sequence[sa.ColumnElement[bool]], latency: str, limit: int
) -> pd.DataFrame:
    """The slowest successes in any of the parts, with their ids and names."""
    more, column = _NAMES | _IDS, _TABLE.c[latency]
    chosen = sa.or_(sa.false(), *parts) & column.is_not(None) & tables.cohorts.c.outcome.in_(SUCCESSES)
    return _frame(connection, _select(more).where(chosen).order_by(column.desc()).limit(limit), more)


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
    return _frame(connection, query, more).astype({"cohort_id": "int64"})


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


def _frame(connection: sa.Connection, query: Any, more: Iterable[str]) -> pd.DataFrame:
    return typed_frame(connection.execute(query).all(), _READ_COLUMNS | dict.fromkeys(more, "object"))


def load_replicas(connection: sa.Connection) -> dict[int, Replica]:
    rows = connection.execute(sa.select(tables.replicas.c.replica_id, *REPLICA_COLUMNS))
    return {replica_id: Replica(*columns) for replica_id, *columns in rows}
