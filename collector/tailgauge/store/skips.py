"""Counts of the spans that were not kept."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.retention import Data
from tailgauge.model.skips import Skip
from tailgauge.model.times import DAY_US, MINUTE_US, Range
from tailgauge.store import tables
from tailgauge.store.database import Database, insert_new
from tailgauge.store.expired import expired_ranges


def save_skips(database: Database, skips: Sequence[Skip], batch_digest: str, now_us: int) -> None:
    """A row per batch, reason and minute. The digest keeps a replayed batch from counting twice."""
    groups: dict[tuple[str, int | None], list[int]] = {}
    for skip in skips:
        minute = None if skip.end_unix_us is None else skip.end_unix_us // MINUTE_US
        groups.setdefault((skip.reason, minute), []).append(skip.end_unix_us or now_us)
    rows: list[dict[str, Any]] = [
        {
            "digest": stable_id(batch_digest, *key),
            "end_time": max(ends_us),
            "reason": key[0],
            "spans": len(ends_us),
        }
        for key, ends_us in groups.items()
    ]
    with database.transaction() as connection:
        ends_us = [skip.end_unix_us for skip in skips if skip.end_unix_us]
        if min(ends_us, default=now_us) < now_us - DAY_US:
            # The digests of a day go with its requests.
            span = Range(min(ends_us), max(ends_us) + 1).outer(DAY_US)
            days = [one.outer(DAY_US) for one in expired_ranges(connection, Data.REQUESTS, span)]
            rows = [
                row for row in rows if not any(one.start_us <= row["end_time"] < one.end_us for one in days)
            ]
        insert_new(connection, tables.skipped_spans, rows)


def count_skips(connection: sa.Connection, span: Range) -> dict[str, int]:
    table = tables.skipped_spans
    query = sa.select(table.c.reason, sa.func.sum(table.c.spans)).where(tables.within(table.c.end_time, span))
    return {reason: int(count) for reason, count in connection.execute(query.group_by(table.c.reason))}
