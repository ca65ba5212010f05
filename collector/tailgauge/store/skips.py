"""Counts of the spans that were not kept."""

from collections.abc import Sequence

import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.skips import Skip
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.store import tables
from tailgauge.store.database import Database, insert_new


def save_skips(database: Database, skips: Sequence[Skip], batch_digest: str, now_us: int) -> None:
    """A row per batch, reason and minute. The digest keeps a replayed batch from counting twice."""
    groups: dict[tuple[str, int | None], list[int]] = {}
    for skip in skips:
        minute = None if skip.end_unix_us is None else skip.end_unix_us // MINUTE_US
        groups.setdefault((skip.reason, minute), []).append(skip.end_unix_us or now_us)
    rows = [
        {
            "digest": stable_id(batch_digest, *key),
            "end_time": max(ends_us),
            "reason": key[0],
            "spans": len(ends_us),
        }
        for key, ends_us in groups.items()
    ]
    with database.transaction() as connection:
        insert_new(connection, tables.skipped_spans, rows)


def count_skips(connection: sa.Connection, span: Range) -> dict[str, int]:
    table = tables.skipped_spans
    query = sa.select(table.c.reason, sa.func.sum(table.c.spans)).where(tables.within(table.c.end_time, span))
    return {reason: int(count) for reason, count in connection.execute(query.group_by(table.c.reason))}
