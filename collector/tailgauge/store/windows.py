"""The analysis's five-second windows, as they are stored."""

from collections.abc import Sequence
from itertools import compress, groupby

import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.requests import typed_frame
from tailgauge.model.times import DAY_US, SECOND_US, Range, floor_to, to_datetime
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_SECONDS, WINDOW_US
from tailgauge.store import tables
from tailgauge.store.bulk import packed, unpacked
from tailgauge.store.database import Database, insert_new, upsert
from tailgauge.store.expired import beyond_analysis
from tailgauge.store.fetching import fetch_sums
from tailgauge.store.steps import add_up_steps
from tailgauge.store.tails import TAILS, digest_hours

_TABLE = tables.replica_windows
_OF_TAILS = [name for name in WINDOW_COLUMNS if "tpot" in name]
_SAMPLED = [*_OF_TAILS, "batch_size", "decoded_tokens"]


def prepare_windows(database: Database, windows: pd.DataFrame) -> None:
    for table in (_TABLE, tables.replica_steps, TAILS):
        database.prepare(table, windows["start_unix_us"].tolist())


def save_windows(connection: sa.Connection, replica_id: int, windows: pd.DataFrame) -> None:
    columns = {"start_time": windows["start_unix_us"].tolist()}
    # Postgres refuses a `real` that underflows.
    columns |= {name: windows[name].round(9).tolist() for name in WINDOW_COLUMNS}
    rows = [
        {"replica_id": replica_id}
        | {name: None if value != value else value for name, value in zip(columns, row, strict=True)}
        for row in zip(*columns.values(), strict=True)
    ]
    if starts_us := columns["start_time"]:
        span = Range(min(starts_us), max(starts_us) + 1)
        # What was seen before raw rows expired is worth more than what can be seen now.
        gone = beyond_analysis(connection, replica_id, span)
        is_gone = [any(one.start_us <= at_us < one.end_us for one in gone) for at_us in starts_us]
        insert_new(connection, _TABLE, list(compress(rows, is_gone)))
        upsert(connection, _TABLE, [row for row, skipped in zip(rows, is_gone, strict=True) if not skipped])
        add_up_steps(connection, replica_id, span)
        digest_hours(connection, replica_id, span)


def forget_windows(connection: sa.Connection, replica_id: int) -> None:
    for table in (_TABLE, tables.replica_steps, TAILS):
        connection.execute(sa.delete(table).where(table.c.replica_id == replica_id))


def load_windows(
    connection: sa.Connection, span: Range, replica_ids: list[int] | None = None
) -> pd.DataFrame:
    """In order. None is every replica."""
    return _load(connection, WINDOW_COLUMNS, span, replica_ids, sa.true())


def load_slowest(
    connection: sa.Connection, replica_ids: list[int], span: Range, least_seconds: float, every: int
) -> pd.DataFrame:
    """The windows whose slowest request took so long for a token, and one in `every` of the others."""
    start_seconds = sa.cast(sa.func.date_part("epoch", _TABLE.c.start_time), sa.BigInteger)
    chosen = (_TABLE.c.slowest_tpot_seconds >= least_seconds) | (
        start_seconds % (every * WINDOW_SECONDS) == 0
    )
    in_range = tables.within(_TABLE.c.start_time, span.outer(WINDOW_US))
    return _load_packed(
        connection, _OF_TAILS, [tables.among(_TABLE.c.replica_id, replica_ids) & in_range & chosen]
    )


def load_tpots(connection: sa.Connection, ranges: Sequence[tuple[int, Range]]) -> pd.DataFrame:
    """Loads the TPOTs of the windows in these ranges, each of one replica."""
    # As text, since building hundreds of conditions from objects takes longer than the query.
    tests_by_day: dict[int, list[str]] = {}
    for replica_id, time_range in ranges:
        start, end = (f"to_timestamp({at_us // SECOND_US:d})" for at_us in time_range)
        for day_us in range(*time_range.outer(DAY_US), DAY_US):
            test = f"replica_id = {replica_id:d} AND start_time >= {start} AND start_time < {end}"
            tests_by_day.setdefault(day_us, []).append(test)
    # A day at a time, or each partition would be searched for all the ranges.
    days = [
        sa.and_(
            tables.within(_TABLE.c.start_time, Range(day_us, day_us + DAY_US)),
            sa.text(f"({' OR '.join(tests)})"),
        )
        for day_us, tests in tests_by_day.items()
    ]
    return _load_packed(connection, _OF_TAILS, days)


def load_sample(connection: sa.Connection, replica_ids: list[int], span: Range, every: int) -> pd.DataFrame:
    """One window in `every`, fetched by key, so that the cost does not grow with the range."""
    span = span.outer(WINDOW_US)
    if every == 1:
        return _load(connection, _SAMPLED, span, replica_ids, sa.true())
    # A day at a time, or each partition would be searched for all the times.
    days = groupby(range(*span, every * WINDOW_US), lambda at_us: floor_to(at_us, DAY_US))
    parts = []
    for day_us, own in days:
        times = sa.literal(list(map(to_datetime, own)), ARRAY(sa.DateTime(timezone=True)))
        chosen = tables.among(_TABLE.c.replica_id, replica_ids) & (_TABLE.c.start_time == sa.any_(times))
        parts.append(chosen & tables.within(_TABLE.c.start_time, Range(day_us, day_us + DAY_US)))
    return _load_packed(connection, _SAMPLED, parts)


def _load_packed(
    connection: sa.Connection, names: Sequence[str], parts: Sequence[sa.ColumnElement[bool]]
) -> pd.DataFrame:
    """Loads the windows that meet any of the conditions, in no order. Each column comes as bytes."""
    columns = {name: _TABLE.c[name] for name in ("replica_id", "start_time", *names)}
    query = packed(list(columns.values()))
    rows = fetch_sums(connection, sa.union_all(*map(query.where, parts))) if parts else []
    packs = [b"".join(row[place] or b"" for row in rows) for place in range(len(columns))]
    return pd.DataFrame(unpacked(columns, packs)).rename(columns={"start_time": "start_unix_us"})


def _load(
    connection: sa.Connection,
    names: Sequence[str],
    span: Range,
    replica_ids: list[int] | None,
    chosen: sa.ColumnElement[bool],
) -> pd.DataFrame:
    columns = [_TABLE.c.replica_id, tables.unix_us(_TABLE.c.start_time), *(_TABLE.c[name] for name in names)]
    query = sa.select(*columns).where(chosen, tables.within(_TABLE.c.start_time, span))
    if replica_ids is not None:
        query = query.where(tables.among(_TABLE.c.replica_id, replica_ids))
    kinds = {"replica_id": "int64", "start_unix_us": "int64"} | dict.fromkeys(names, "float64")
    return typed_frame(connection.execute(query.order_by(_TABLE.c.start_time)).all(), kinds)
