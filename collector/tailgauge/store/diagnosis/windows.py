"""Saves and loads the five-second windows that the analysis produces for each replica.

Every DataFrame that is loaded here has `replica_id` and `start_unix_us`, and some of the `WINDOW_COLUMNS`.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.diagnosis.windows import (
    SLOWEST_COLUMNS,
    WINDOW_COLUMNS,
    WINDOW_SECONDS,
    WINDOW_US,
    TailBasis,
    list_tail_columns,
)
from tailgauge.model.frames import build_typed_frame
from tailgauge.model.times import DAY_US, HOUR_US, SECOND_US, TimeRange, floor_to, to_datetime
from tailgauge.store.db import sql, tables
from tailgauge.store.db.bulk import fetch_aggregates, select_packed_columns, unpack_columns
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.tail_digests import TAIL_DIGESTS, update_tail_digests
from tailgauge.store.diagnosis.window_rollups import roll_up_windows
from tailgauge.store.retention.expiry import load_unanalyzable_ranges

_WINDOWS = tables.replica_windows
# The windows, and the two tables that summarize them.
_WINDOW_TABLES = (_WINDOWS, tables.replica_steps, TAIL_DIGESTS)
_TPOT_COLUMNS = [name for name in WINDOW_COLUMNS if "tpot" in name]
_SAMPLE_COLUMNS = [*_TPOT_COLUMNS, "batch_size", "decoded_tokens"]
# Values are rounded to this many decimals, because Postgres rejects a `real` that underflows.
_STORED_DECIMALS = 9

# Writes a replica's windows from an array for each column, which is far quicker than a statement for each
# row. What to do with a stored window has to be appended.
_INSERT_WINDOWS = f"""
    INSERT INTO replica_windows (replica_id, start_time, {", ".join(WINDOW_COLUMNS)})
    SELECT %s::int8, timestamptz 'epoch' + start_us * interval '1 us',
        {", ".join(f"nullif({name}, 'NaN')" for name in WINDOW_COLUMNS)}
    FROM unnest(%s::int8[]{", %s::float8[]" * len(WINDOW_COLUMNS)})
        AS arriving (start_us, {", ".join(WINDOW_COLUMNS)})
    ON CONFLICT (replica_id, start_time) DO """
_REPLACE_WINDOW = "UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in WINDOW_COLUMNS)


def prepare_window_partitions(database: Database, windows: pd.DataFrame) -> None:
    """Create the partitions that these windows need. Call it before the transaction that saves them."""
    for table in _WINDOW_TABLES:
        database.ensure_partitions(table, windows["start_unix_us"].tolist())


def save_windows(connection: sa.Connection, replica_id: int, windows: pd.DataFrame) -> None:
    """Insert or replace a replica's windows, and update the rollups and digests that contain them."""
    starts_us = windows["start_unix_us"].tolist()
    if not starts_us:
        return
    time_range = TimeRange(min(starts_us), max(starts_us) + 1)
    # A window that was analyzed before some of its raw data expired is better than any that can be computed
    # now. So in those ranges, windows are only added, and never replaced.
    expired_ranges = load_unanalyzable_ranges(connection, replica_id, time_range)
    is_expired = np.zeros(len(windows), bool)
    for expired in expired_ranges:
        is_expired |= windows["start_unix_us"].between(*expired, inclusive="left").to_numpy()
    for rows, action in ((windows[is_expired], "NOTHING"), (windows[~is_expired], _REPLACE_WINDOW)):
        if len(rows):
            values = rows[list(WINDOW_COLUMNS)].to_numpy(float).round(_STORED_DECIMALS)
            arrays = [
                sql.format_array(column) for column in (rows["start_unix_us"].tolist(), *values.T.tolist())
            ]
            connection.exec_driver_sql(_INSERT_WINDOWS + action, (replica_id, *arrays))
    roll_up_windows(connection, replica_id, time_range)
    update_tail_digests(connection, replica_id, time_range)


def delete_windows(connection: sa.Connection, replica_id: int) -> None:
    """Delete all of a replica's windows, with their rollups and digests."""
    for table in _WINDOW_TABLES:
        connection.execute(sa.delete(table).where(table.c.replica_id == replica_id))


def delete_windows_since(connection: sa.Connection, replica_id: int, since_us: int) -> None:
    """Delete a replica's windows from a time on, and take them out of its rollups and digests."""
    is_later = (_WINDOWS.c.replica_id == replica_id) & (_WINDOWS.c.start_time >= since_us)
    if not connection.execute(sa.delete(_WINDOWS).where(is_later)).rowcount:
        return
    hour = TimeRange(since_us, since_us + 1).align_outward(HOUR_US)
    for table in (tables.replica_steps, TAIL_DIGESTS):
        connection.execute(
            sa.delete(table).where(table.c.replica_id == replica_id, table.c.start_time >= hour.start_us)
        )
    roll_up_windows(connection, replica_id, hour)
    update_tail_digests(connection, replica_id, hour)


def load_windows(
    connection: sa.Connection, time_range: TimeRange, replica_ids: list[int] | None = None
) -> pd.DataFrame:
    """Return all columns of the windows of these replicas, or of all replicas, in order of time."""
    return _load_in_order(connection, WINDOW_COLUMNS, time_range, replica_ids)


def load_slowest_windows(
    connection: sa.Connection,
    replica_ids: list[int],
    time_range: TimeRange,
    basis: TailBasis,
    slow_seconds: float,
    slow_stride: int,
    other_stride: int,
) -> pd.DataFrame:
    """Return the tail columns of a sample of the windows, with a `weight` for how many each stands for.

    It has one in `slow_stride` of those whose slowest value is at least `slow_seconds`, and one in
    `other_stride` of the others.
    """
    slowest_name = SLOWEST_COLUMNS[basis].observed
    start_seconds = sa.cast(sa.func.date_part("epoch", _WINDOWS.c.start_time), sa.BigInteger)
    stride = sa.case((_WINDOWS.c[slowest_name] >= slow_seconds, slow_stride), else_=other_stride)
    # Each replica is sampled at other times, so that a short incident of many replicas is not missed.
    is_sampled = (start_seconds // WINDOW_SECONDS + _WINDOWS.c.replica_id % stride) % stride == 0
    is_in_range = sql.is_within(_WINDOWS.c.start_time, time_range.align_outward(WINDOW_US))
    condition = sql.is_among(_WINDOWS.c.replica_id, replica_ids) & is_in_range & is_sampled
    windows = _load_packed(connection, list_tail_columns(basis), [condition])
    return windows.assign(weight=np.where(windows[slowest_name] >= slow_seconds, slow_stride, other_stride))


def load_window_tpots(connection: sa.Connection, ranges: Sequence[tuple[int, TimeRange]]) -> pd.DataFrame:
    """Return the TPOTs of the windows in these ranges, each of which is given with its replica's id."""
    # The conditions are text, because building hundreds of them from objects takes longer than the query.
    conditions_by_day: dict[int, list[str]] = {}
    for replica_id, time_range in ranges:
        condition = (
            f"replica_id = {replica_id:d}"
            f" AND start_time >= to_timestamp({time_range.start_us // SECOND_US:d})"
            f" AND start_time < to_timestamp({time_range.end_us // SECOND_US:d})"
        )
        for day_us in range(*time_range.align_outward(DAY_US), DAY_US):
            conditions_by_day.setdefault(day_us, []).append(condition)
    day_conditions = [
        sa.and_(_is_on_day(day_us), sa.text(f"({' OR '.join(conditions)})"))
        for day_us, conditions in conditions_by_day.items()
    ]
    return _load_packed(connection, _TPOT_COLUMNS, day_conditions)


def load_window_sample(
    connection: sa.Connection, replica_ids: list[int], time_range: TimeRange, every: int
) -> pd.DataFrame:
    """Return the TPOTs and load of one window in `every`.

    They are fetched by their keys, so the cost depends on the size of the sample, and not of the range.
    """
    time_range = time_range.align_outward(WINDOW_US)
    if every == 1:
        return _load_in_order(connection, _SAMPLE_COLUMNS, time_range, replica_ids)
    starts_us = range(time_range.start_us, time_range.end_us, every * WINDOW_US)
    day_conditions = []
    for day_us, day_starts_us in groupby(starts_us, lambda start_us: floor_to(start_us, DAY_US)):
        starts = sa.literal(
            [to_datetime(start_us) for start_us in day_starts_us], ARRAY(sa.DateTime(timezone=True))
        )
        is_sampled = _WINDOWS.c.start_time == sa.any_(starts)
        day_conditions.append(
            sql.is_among(_WINDOWS.c.replica_id, replica_ids) & is_sampled & _is_on_day(day_us)
        )
    return _load_packed(connection, _SAMPLE_COLUMNS, day_conditions)


def _is_on_day(day_us: int) -> sa.ColumnElement[bool]:
    """Limit a query to one day. Without this, each partition would be searched for the times of all days."""
    return sql.is_within(_WINDOWS.c.start_time, TimeRange(day_us, day_us + DAY_US))


def _load_packed(
    connection: sa.Connection, column_names: Sequence[str], conditions: Sequence[sa.ColumnElement[bool]]
) -> pd.DataFrame:
    """Return the windows that meet any of the conditions, in no order.

    Each condition is one query, which sends each column as a single value of packed bytes rather than as
    rows.
    """
    columns = {name: _WINDOWS.c[name] for name in ("replica_id", "start_time", *column_names)}
    query = select_packed_columns(list(columns.values()))
    queries = [query.where(condition) for condition in conditions]
    rows = fetch_aggregates(connection, sa.union_all(*queries)) if queries else []
    packed_columns = [b"".join(row[position] or b"" for row in rows) for position in range(len(columns))]
    return pd.DataFrame(unpack_columns(columns, packed_columns)).rename(
        columns={"start_time": "start_unix_us"}
    )


def _load_in_order(
    connection: sa.Connection,
    column_names: Sequence[str],
    time_range: TimeRange,
    replica_ids: list[int] | None,
) -> pd.DataFrame:
    value_columns = [_WINDOWS.c[name] for name in column_names]
    query = sa.select(_WINDOWS.c.replica_id, sql.to_unix_us(_WINDOWS.c.start_time), *value_columns)
    query = query.where(sql.is_within(_WINDOWS.c.start_time, time_range))
    if replica_ids is not None:
        query = query.where(sql.is_among(_WINDOWS.c.replica_id, replica_ids))
    column_types = {"replica_id": "int64", "start_unix_us": "int64"} | dict.fromkeys(column_names, "float64")
    return build_typed_frame(connection.execute(query.order_by(_WINDOWS.c.start_time)).all(), column_types)
