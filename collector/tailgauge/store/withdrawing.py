"""Takes stored requests back, with their part of every sum, when later spans show them to be different."""

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.requests import KEY_COLUMNS, GapSpan
from tailgauge.model.rollups import Rollup, roll_up_minutes
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.store import count_queue, rollups, tables, tallies
from tailgauge.store.database import Database, lock
from tailgauge.store.requests import load_whole

_TABLE = tables.requests


def prepare_withdrawal(database: Database, ends_us: list[int]) -> None:
    """Call it outside the transaction."""
    for table in (*tables.ROLLUPS.values(), *tables.TOTALS.values()):
        database.prepare(table, ends_us)


def delete_requests(connection: sa.Connection, keys: pd.DataFrame) -> list[Rollup]:
    """Deletes the rows with these `KEY_COLUMNS`, and returns their roll-ups for `subtract_from_sums`."""
    replica_ids, ends_us, span_keys = (keys[name].tolist() for name in KEY_COLUMNS)
    chosen = (
        tables.among(_TABLE.c.replica_id, replica_ids)
        & tables.within(_TABLE.c.end_time, Range(min(ends_us), max(ends_us) + 1))
        & tables.among(_TABLE.c.span_key, span_keys)
    )
    rows = load_whole(connection, chosen)
    # Another collector may have deleted some since they were read.
    deleted_keys = list(connection.scalars(sa.delete(_TABLE).where(chosen).returning(_TABLE.c.span_key)))
    rows = rows[rows["span_key"].isin(deleted_keys)]
    return roll_up_minutes(rows) if len(rows) else []


def delete_gap_spans(connection: sa.Connection, spans: list[GapSpan]) -> list[Rollup]:
    """As `delete_requests`, for stored spans of token gaps."""
    if not spans:
        return []
    table = tables.gap_spans
    chosen = sa.tuple_(table.c.replica_id, table.c.end_time, table.c.span_key).in_(
        [span[:3] for span in spans]
    )
    deleted = connection.execute(sa.delete(table).where(chosen).returning(*table.c))
    return [Rollup.of_gaps(GapSpan(*row)) for row in deleted]


def subtract_from_sums(connection: sa.Connection, minutes: list[Rollup]) -> None:
    if not minutes:
        return
    rollups.subtract(connection, minutes)
    changed = sorted(
        {
            (minute.replica_id, Range(minute.start_unix_us, minute.start_unix_us + MINUTE_US))
            for minute in minutes
        }
    )
    for replica_id, time_range in changed:
        lock(connection, "count", replica_id)
        tallies.clear_tallies(connection, replica_id, time_range)
    count_queue.enqueue(connection, "replica_id", changed)
