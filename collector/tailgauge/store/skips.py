"""Counts of the spans that were not kept, and of the requests that are missing for it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.retention import Data
from tailgauge.model.skips import Loss, Skip
from tailgauge.model.times import DAY_US, MINUTE_US, Range
from tailgauge.store import tables
from tailgauge.store.database import Database, insert_new
from tailgauge.store.expired import expired_ranges

LOST_REQUESTS = tables.table(
    "lost_requests",
    ["digest"],
    digest=sa.BigInteger,
    end_time=tables.Instant,
    **dict.fromkeys(["deployment", "tenant", "vantage"], sa.Text),
    requests=sa.BigInteger,
)


def save_skips(database: Database, skips: Sequence[Skip], batch_digest: str, now_us: int) -> None:
    """Stores a row for each batch, reason and minute. The digest keeps a replay from counting twice."""
    with database.transaction() as connection:
        ends_us = [skip.end_unix_us for skip in skips if skip.end_unix_us]
        if min(ends_us, default=now_us) < now_us - DAY_US:
            # The digests of a day go with its requests.
            span = Range(min(ends_us), max(ends_us) + 1).outer(DAY_US)
            days = [one.outer(DAY_US) for one in expired_ranges(connection, Data.REQUESTS, span)]
            skips = [
                skip
                for skip in skips
                if not any(day.start_us <= (skip.end_unix_us or now_us) < day.end_us for day in days)
            ]
        skip_rows: list[dict[str, Any]] = []
        loss_rows: list[dict[str, Any]] = []
        for digest, group in _group_by_digest(skips, batch_digest).items():
            end_us = max(skip.end_unix_us or now_us for skip in group)
            spans = sum(skip.spans for skip in group)
            skip_rows.append(
                {"digest": digest, "end_time": end_us, "reason": group[0].reason, "spans": spans}
            )
            # A span from a clock that runs far ahead is of a request that has already ended.
            loss_rows += _build_loss_rows(group, digest, min(end_us, now_us))
        insert_new(connection, tables.skipped_spans, skip_rows)
        insert_new(connection, LOST_REQUESTS, loss_rows)


def count_skips(connection: sa.Connection, span: Range) -> dict[str, int]:
    table = tables.skipped_spans
    query = sa.select(table.c.reason, sa.func.sum(table.c.spans)).where(tables.within(table.c.end_time, span))
    return {reason: int(count) for reason, count in connection.execute(query.group_by(table.c.reason))}


def load_losses(connection: sa.Connection, time_range: Range) -> list[Loss]:
    """Adds up the requests that were lost in the range, by whose they were."""
    columns = LOST_REQUESTS.c
    names = (columns.deployment, columns.tenant, columns.vantage)
    query = sa.select(*names, tables.total(columns.requests)).group_by(*names)
    return [
        Loss(*row) for row in connection.execute(query.where(tables.within(columns.end_time, time_range)))
    ]


def _group_by_digest(skips: Sequence[Skip], batch_digest: str) -> dict[int, list[Skip]]:
    groups: dict[tuple[object, ...], list[Skip]] = defaultdict(list)
    for skip in skips:
        if skip.loss and skip.loss.report_id is not None:  # It may be sent again in another batch.
            groups[skip.loss.report_id,] = [skip]
        else:
            minute = None if skip.end_unix_us is None else skip.end_unix_us // MINUTE_US
            groups[batch_digest, skip.reason, minute].append(skip)
    return {stable_id(*key): group for key, group in groups.items()}


def _build_loss_rows(skips: Sequence[Skip], digest: int, end_us: int) -> list[dict[str, Any]]:
    requests: dict[tuple[str | None, ...], int] = defaultdict(int)
    for loss in filter(None, (skip.loss for skip in skips)):
        requests[loss.deployment, loss.tenant, loss.vantage] += loss.requests
    return [
        {"digest": stable_id(digest, *names), "end_time": end_us, "requests": count}
        | dict(zip(("deployment", "tenant", "vantage"), names, strict=True))
        for names, count in requests.items()
    ]
