"""Requests, with the replicas and cohorts that they refer to."""

import uuid
from dataclasses import asdict, fields
from typing import Any

import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from tailgauge.model.requests import KEY_COLUMNS, MEASURE_COLUMNS, Replica, Requests, typed_frame
from tailgauge.model.rollups import roll_up_minutes
from tailgauge.model.times import Range
from tailgauge.store import analysis_queue, rollups, tables
from tailgauge.store.database import Database, insert_new

_READ_COLUMNS = {
    "replica_id": "int64",
    "end_unix_us": "int64",
    "span_id": "int64",
    "outcome": "object",
} | MEASURE_COLUMNS
REPLICA_COLUMNS = [tables.replicas.c[field.name] for field in fields(Replica)]


def save_requests(database: Database, requests: Requests) -> int:
    """Commit the requests that are not there yet, with their roll-ups, and say how many those were."""
    if requests.frame.empty:
        return 0
    frame = requests.frame.sort_values(list(KEY_COLUMNS))  # One order for all writers, against deadlocks.
    database.prepare(tables.requests, frame["end_unix_us"].tolist())
    with database.transaction() as connection:
        insert_new(
            connection,
            tables.replicas,
            [{"replica_id": key, **asdict(one)} for key, one in requests.replicas.items()],
        )
        insert_new(
            connection,
            tables.cohorts,
            [{"cohort_id": key, **asdict(one)} for key, one in requests.cohorts.items()],
        )
        new = _insert(connection, frame)
        if not new.empty:
            minutes = roll_up_minutes(new)
            rollups.add_pending(connection, minutes)
            spans = [
                (one.replica_id, Range(one.first_end_unix_us, one.last_end_unix_us + 1)) for one in minutes
            ]
            analysis_queue.enqueue(connection, "replica_id", spans)
    return len(new)


def _insert(connection: sa.Connection, frame: pd.DataFrame) -> pd.DataFrame:
    table = tables.requests
    values: dict[str, list[Any]] = {
        name: frame[name].tolist() for name in ("replica_id", "span_id", "cohort_id", "request_id")
    }
    values["end_time"] = frame["end_unix_us"].tolist()
    values["trace_id"] = [uuid.UUID(bytes=trace_id) for trace_id in frame["trace_id"]]
    for name in MEASURE_COLUMNS:
        convert = table.c[name].type.python_type
        values[name] = [None if value != value else convert(value) for value in frame[name].tolist()]
    arrays = [
        sa.cast(sa.literal(column, ARRAY(table.c[name].type)), ARRAY(table.c[name].type))
        for name, column in values.items()
    ]
    rows = sa.func.unnest(*arrays).table_valued(*values).render_derived()
    key = [table.c.replica_id, table.c.end_time, table.c.span_id, table.c.trace_id]
    statement = (
        insert(table).from_select(list(values), sa.select(rows)).on_conflict_do_nothing().returning(*key)
    )
    inserted = {tuple(row) for row in connection.execute(statement)}
    return frame[[row in inserted for row in zip(*(values[column.name] for column in key), strict=True)]]


def load_requests(connection: sa.Connection, replica_ids: list[int], span: Range) -> pd.DataFrame:
    """What analysis needs of the requests that ended in the range."""
    table = tables.requests
    # Making a datetime per row would cost more than the rest of the query.
    end_unix_us = sa.cast(sa.extract("epoch", table.c.end_time) * 1_000_000, sa.BigInteger)
    measures = [table.c[name] for name in MEASURE_COLUMNS]
    query = (
        sa.select(table.c.replica_id, end_unix_us, table.c.span_id, tables.cohorts.c.outcome, *measures)
        .join(tables.cohorts, tables.cohorts.c.cohort_id == table.c.cohort_id)
        .where(tables.among(table.c.replica_id, replica_ids), tables.within(table.c.end_time, span))
    )
    return typed_frame(connection.execute(query).all(), _READ_COLUMNS)


def load_replicas(connection: sa.Connection) -> dict[int, Replica]:
    rows = connection.execute(sa.select(tables.replicas.c.replica_id, *REPLICA_COLUMNS))
    return {replica_id: Replica(*columns) for replica_id, *columns in rows}
