"""Retention for the tables that grow and have no partitions."""

import sqlalchemy as sa

from tailgauge.model.retention import Data
from tailgauge.model.times import MINUTE_US, Range, join_ranges
from tailgauge.store import tables
from tailgauge.store.holds import HOLDS
from tailgauge.store.partitions import load_partitions
from tailgauge.store.skips import LOST_REQUESTS

_LASTING_SCOPES = ("gpu", "host")  # Flags and the GPU page name them long after their samples.


def prune_series(connection: sa.Connection, kind: Data, before_us: int) -> None:
    """Processes and engines go with the last of their samples, and hardware with the roll-ups."""
    series = tables.series.c
    is_lasting = series.scope.in_(_LASTING_SCOPES)
    held = sa.exists().where(
        HOLDS.c.kind == Data.SAMPLES.value,
        HOLDS.c.start_time <= series.last_time,
        HOLDS.c.end_time > series.first_time,
    )
    names = [tables.sample_chunks.name, *[tables.gpu_flags_hour.name] * (kind is Data.ROLLUPS)]
    stored = join_ranges((one.span for one in load_partitions(connection, names)), 0)
    connection.execute(
        sa.delete(tables.series).where(
            is_lasting if kind is Data.ROLLUPS else ~is_lasting,
            series.last_time < before_us,
            ~held,
            *((series.last_time < one.start_us) | (series.first_time >= one.end_us) for one in stored),
        )
    )


def prune_logs(connection: sa.Connection, before_us: int) -> None:
    """What is over: deliveries, alerts and silences, and the skipped spans of days that nothing holds."""
    skips, deliveries = tables.skipped_spans, tables.deliveries

    def is_unheld_and_old(table: sa.Table) -> sa.ColumnElement[bool]:
        is_held = sa.func.date_trunc("day", table.c.end_time, "UTC").in_(sa.select(HOLDS.c.day))
        return (table.c.end_time < before_us) & ~is_held

    for table, is_over in (
        (deliveries, (deliveries.c.state != "pending") & (deliveries.c.created_at < before_us)),
        (tables.alerts, tables.alerts.c.resolved_at < before_us),
        (tables.silences, tables.silences.c.end_time < before_us),
        (skips, is_unheld_and_old(skips)),
        (LOST_REQUESTS, is_unheld_and_old(LOST_REQUESTS)),
    ):
        connection.execute(sa.delete(table).where(is_over))


def compact_skips(connection: sa.Connection, span: Range) -> None:
    """A row for each minute and reason, in place of one for each batch too."""
    table = tables.skipped_spans
    old = sa.delete(table).where(tables.within(table.c.end_time, span)).returning(table).cte()
    sums = sa.select(
        sa.func.min(old.c.digest), sa.func.max(old.c.end_time), old.c.reason, sa.func.sum(old.c.spans)
    )
    by_minute = sums.group_by(old.c.reason, tables.binned(old.c.end_time, MINUTE_US))
    connection.execute(sa.insert(table).from_select(table.c.keys(), by_minute).add_cte(old))
