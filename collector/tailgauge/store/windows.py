"""The analysis's five-second windows, kept for charts and for coverage."""

from typing import Any

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import typed_frame
from tailgauge.model.summary import Coverage
from tailgauge.model.times import SECOND_US, Range
from tailgauge.model.windows import COVERAGE_COLUMNS, WINDOW_COLUMNS, WINDOW_SECONDS, WINDOW_US
from tailgauge.store import tables
from tailgauge.store.database import upsert

_TPOT_COLUMNS = ("observed_tpot_seconds", "expected_tpot_seconds")


def save_windows(connection: sa.Connection, replica_id: int, windows: pd.DataFrame) -> None:
    columns = {"start_time": windows["start_unix_us"].tolist()}
    # Postgres refuses a `real` that underflows.
    columns |= {name: windows[name].round(9).tolist() for name in WINDOW_COLUMNS}
    rows = [
        {"replica_id": replica_id}
        | {name: None if value != value else value for name, value in zip(columns, row, strict=True)}
        for row in zip(*columns.values(), strict=True)
    ]
    upsert(connection, tables.replica_windows, rows)


def forget_windows(connection: sa.Connection, replica_id: int) -> None:
    connection.execute(
        sa.delete(tables.replica_windows).where(tables.replica_windows.c.replica_id == replica_id)
    )


def load_steps(connection: sa.Connection, replica_ids: list[int], span: Range, step_us: int) -> pd.DataFrame:
    """The windows, averaged over each step."""
    table = tables.replica_windows
    step = sa.func.floor(sa.extract("epoch", table.c.start_time) / (step_us // SECOND_US)).label("step")

    def mean(name: str) -> sa.ColumnElement[Any]:
        if name not in _TPOT_COLUMNS:
            return sa.func.avg(table.c[name])
        tokens = sa.func.sum(table.c.decoded_tokens).filter(table.c[name].is_not(None))
        return sa.func.sum(table.c[name] * table.c.decoded_tokens) / sa.func.nullif(tokens, 0)

    query = sa.select(step, *map(mean, WINDOW_COLUMNS)).where(
        tables.among(table.c.replica_id, replica_ids),
        tables.within(table.c.start_time, span.outer(WINDOW_US)),
    )
    rows = connection.execute(query.group_by(step).order_by(step))
    columns = {"start_unix_us": "int64"} | dict.fromkeys(WINDOW_COLUMNS, "float64")
    return typed_frame([(int(number) * step_us, *values) for number, *values in rows], columns)


def load_windows(connection: sa.Connection, span: Range) -> pd.DataFrame:
    """Every replica's, in order."""
    table = tables.replica_windows
    query = sa.select(table).where(tables.within(table.c.start_time, span)).order_by(table.c.start_time)
    columns = {"replica_id": "int64", "start_unix_us": "int64"} | dict.fromkeys(WINDOW_COLUMNS, "float64")
    return typed_frame(connection.execute(query).all(), columns)


def load_slowest(
    connection: sa.Connection, replica_ids: list[int], span: Range, least_seconds: float, every: int
) -> pd.DataFrame:
    """The windows whose slowest request took so long for a token, and one in `every` of the others."""
    table = tables.replica_windows
    names = [*_TPOT_COLUMNS, "slowest_tpot_seconds", "slowest_expected_tpot_seconds"]
    start_seconds = sa.cast(sa.func.date_part("epoch", table.c.start_time), sa.BigInteger)
    query = sa.select(
        table.c.replica_id, start_seconds * SECOND_US, *(table.c[name] for name in names)
    ).where(
        tables.among(table.c.replica_id, replica_ids),
        tables.within(table.c.start_time, span.outer(WINDOW_US)),
        (table.c.slowest_tpot_seconds >= least_seconds) | (start_seconds % (every * WINDOW_SECONDS) == 0),
    )
    columns = {"replica_id": "int64", "start_unix_us": "int64"} | dict.fromkeys(names, "float64")
    return typed_frame(connection.execute(query).all(), columns)


def load_coverage(connection: sa.Connection, replica_ids: list[int], span: Range) -> Coverage:
    table = tables.replica_windows
    seconds = [
        (sa.func.count().filter(table.c[column] >= least) * WINDOW_SECONDS).label(key)
        for key, (column, least) in COVERAGE_COLUMNS.items()
    ]
    query = sa.select(*seconds).where(
        tables.among(table.c.replica_id, replica_ids),
        tables.within(table.c.start_time, span.outer(WINDOW_US)),
        table.c.decoded_tokens > 0,
    )
    return Coverage.model_validate(connection.execute(query).mappings().one())
