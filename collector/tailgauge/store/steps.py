"""Windows added up by ten minutes, with their peaks, so that a long range reads few rows."""

from typing import Any

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import typed_frame
from tailgauge.model.summary import Coverage
from tailgauge.model.times import HOUR_US, MINUTE_US, Range
from tailgauge.model.windows import COVERAGE_COLUMNS, LEVEL_COLUMNS, WINDOW_SECONDS, WINDOW_US
from tailgauge.store import tables
from tailgauge.store.database import favour_large_reads, upsert_from
from tailgauge.store.fetching import fetch_sums
from tailgauge.store.tails import TAILS

STEP_US = 10 * MINUTE_US

_STEPS, _WINDOWS = tables.replica_steps, tables.replica_windows
_TPOT_COLUMNS = ("observed_tpot_seconds", "expected_tpot_seconds")
_LEVELS = {f"{prefix}{name}": "float64" for name in LEVEL_COLUMNS for prefix in ("", "peak_")}


def add_up_steps(connection: sa.Connection, replica_id: int, span: Range) -> None:
    keys = [_WINDOWS.c.replica_id, tables.binned(_WINDOWS.c.start_time, STEP_US)]
    source = sa.select(*keys, sa.func.sum(_WINDOWS.c.decoded_tokens), *_levels(_WINDOWS), *_covered()).where(
        _WINDOWS.c.replica_id == replica_id, tables.within(_WINDOWS.c.start_time, span.outer(STEP_US))
    )
    upsert_from(connection, _STEPS, _STEPS.c.keys(), source.group_by(*keys))


def load_levels(connection: sa.Connection, replica_ids: list[int], span: Range, step_us: int) -> pd.DataFrame:
    """By the start of each step: the mean over its windows and the replicas, and the highest window."""
    table, grain_us = (_WINDOWS, WINDOW_US) if step_us % STEP_US else (_STEPS, STEP_US)
    return _grouped(
        connection, table, tables.step_of(table.c.start_time, step_us), replica_ids, span.outer(grain_us)
    )


def load_levels_by_replica(
    connection: sa.Connection, replica_ids: list[int], span: Range, step_us: int
) -> pd.DataFrame:
    """The same over the whole range, by replica."""
    table, grain_us = (_WINDOWS, WINDOW_US) if step_us % STEP_US else (_STEPS, STEP_US)
    return _grouped(connection, table, table.c.replica_id, replica_ids, span.outer(grain_us))


def load_coverage(connection: sa.Connection, replica_ids: list[int], span: Range) -> dict[int, Coverage]:
    whole = span.outer(WINDOW_US)
    steps, hours = whole.inner(STEP_US), whole.inner(STEP_US).inner(HOUR_US)
    parts = [
        (TAILS, hours),
        *((_STEPS, end) for end in steps.around(hours)),
        *((_WINDOWS, end) for end in whole.around(steps)),
    ]
    selects = [
        sa.select(
            table.c.replica_id,
            *(_covered() if table is _WINDOWS else [sa.func.sum(table.c[name]) for name in COVERAGE_COLUMNS]),
        )
        .where(_of(table, replica_ids, part))
        .group_by(table.c.replica_id)
        for table, part in parts
        if part.length_us
    ]
    found: dict[int, list[list[int]]] = {}
    for key, *seconds in fetch_sums(connection, sa.union_all(*selects)) if selects else ():
        found.setdefault(key, []).append(seconds)
    return {
        key: Coverage(**dict(zip(COVERAGE_COLUMNS, map(sum, zip(*own, strict=True)), strict=True)))
        for key, own in found.items()
    }


def _grouped(
    connection: sa.Connection,
    table: sa.Table,
    key: sa.ColumnElement[int],
    replica_ids: list[int],
    span: Range,
) -> pd.DataFrame:
    favour_large_reads(connection)
    query = sa.select(key, *_levels(table)).where(_of(table, replica_ids, span)).group_by(key)
    return typed_frame(connection.execute(query).all(), {"key": "int64"} | _LEVELS).set_index("key")


def _of(table: sa.Table, replica_ids: list[int], span: Range) -> sa.ColumnElement[bool]:
    return tables.among(table.c.replica_id, replica_ids) & tables.within(table.c.start_time, span)


def _levels(table: sa.Table) -> list[sa.ColumnElement[Any]]:
    def mean(name: str) -> sa.ColumnElement[Any]:
        if name not in _TPOT_COLUMNS:
            return sa.func.avg(table.c[name])
        tokens = sa.func.sum(table.c.decoded_tokens).filter(table.c[name].is_not(None))
        return sa.func.sum(table.c[name] * table.c.decoded_tokens) / sa.func.nullif(tokens, 0)

    return [
        figure
        for name in LEVEL_COLUMNS
        for figure in (mean(name), sa.func.max(table.c.get(f"peak_{name}", table.c[name])))
    ]


def _covered() -> list[Any]:
    return [
        sa.func.count().filter(_WINDOWS.c.decoded_tokens > 0, _WINDOWS.c[column] >= least) * WINDOW_SECONDS
        for column, least in COVERAGE_COLUMNS.values()
    ]
