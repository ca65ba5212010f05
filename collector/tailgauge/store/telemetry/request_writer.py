"""Stores a batch of requests, each exactly once.

One transaction writes the requests, adds their roll-ups, and queues their time ranges for analysis. So a
batch is either counted everywhere or not at all, and its sender can safely send it again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa
from psycopg.errors import InternalError_, UniqueViolation
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.arrays import Mask
from tailgauge.model.frames import Columns, build_typed_frame
from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.duplicates import SpanCopy
from tailgauge.model.telemetry.histograms import to_histogram
from tailgauge.model.telemetry.requests import (
    KEY_COLUMNS,
    TOKEN_GAP_COLUMN,
    GapSpan,
    RequestBatch,
    RequestSet,
)
from tailgauge.model.telemetry.rollups import Rollup, roll_up_minutes
from tailgauge.model.times import DAY_US, TimeRange
from tailgauge.store.db import tables
from tailgauge.store.db.bulk import copy_columns
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis import analysis_queue
from tailgauge.store.telemetry import rollups
from tailgauge.store.telemetry.duplicates import StoredCopies, lock_and_find_copies
from tailgauge.store.telemetry.name_limits import save_names
from tailgauge.store.telemetry.request_ids import shorten_request_ids
from tailgauge.store.telemetry.request_withdrawal import (
    delete_gap_spans,
    delete_requests,
    prepare_withdrawal,
    subtract_from_sums,
)
from tailgauge_agent.shared.errors import UnavailableError

_COLUMN_NAMES = tables.requests.c.keys()
# A temporary table. Its name depends on the columns, because behind a connection pooler the table outlives
# the collector, and an upgrade may add columns.
_STAGING_TABLE = f"arriving_{abs(make_stable_id(*_COLUMN_NAMES))}"
_CREATE_STAGING_TABLE = (
    f"CREATE TEMPORARY TABLE IF NOT EXISTS {_STAGING_TABLE} (LIKE requests) ON COMMIT DELETE ROWS"
)
# Moves the staged rows to `requests`, skipping duplicates, and returns the `KEY_COLUMNS` of the new rows.
_INSERT_STAGED_ROWS = f"""
    INSERT INTO requests ({", ".join(_COLUMN_NAMES)})
    SELECT {", ".join(_COLUMN_NAMES)} FROM {_STAGING_TABLE} ORDER BY replica_id, end_time, span_key
    ON CONFLICT DO NOTHING
    RETURNING replica_id, (extract(epoch FROM end_time - timestamptz 'epoch') * 1000000)::int8, span_key
"""

# Something else that the caller needs written in the same transaction as the requests.
ExtraWrite = Callable[[sa.Connection], None] | None
# Is called after the commit with the spans that were stored for the first time, under their stored names.
NewSpansListener = Callable[[RequestBatch], None] | None


class SaveResult(NamedTuple):
    """What storing a batch did."""

    new_requests: int  # Duplicates and revisions of stored requests are not counted.
    warnings: list[str]  # Messages for the sender.


class _Written(NamedTuple):
    result: SaveResult
    new_spans: RequestBatch | None = None


def save_requests(
    database: Database,
    requests: RequestBatch | RequestSet,
    extra_write: ExtraWrite = None,
    on_new_spans: NewSpansListener = None,
) -> SaveResult:
    """Commits the requests and gap spans that are not stored yet, together with the extra write."""
    batch = requests.to_batch() if isinstance(requests, RequestSet) else requests
    if not _has_spans(batch) and not extra_write:
        return SaveResult(0, [])
    ends_us = batch.columns["end_unix_us"]
    database.ensure_partitions(tables.requests, (np.unique(ends_us // DAY_US) * DAY_US).tolist())
    database.ensure_partitions(tables.gap_spans, [span.end_unix_us for span in batch.gap_spans])
    if batch.revised_span_keys:
        prepare_withdrawal(database, ends_us.tolist())

    (result, new_spans), unstamped_ends_us = _commit_with_fallback(database, batch, extra_write)
    if on_new_spans and new_spans is not None:
        on_new_spans(new_spans)
    _replace_unstamped_copies(database, batch, unstamped_ends_us)
    return result


def to_stored_columns(batch: RequestBatch) -> Columns:
    """Converts a batch's requests to the columns of the table `requests`.

    The rows are sorted by primary key, so that concurrent writers cannot deadlock.
    """
    order = np.lexsort([batch.columns[name] for name in reversed(KEY_COLUMNS)])
    columns = {
        name: batch.columns["end_unix_us" if name == "end_time" else name][order] for name in _COLUMN_NAMES
    }
    request_ids = shorten_request_ids(columns["request_id"].tolist())
    columns["request_id"] = np.fromiter(request_ids, object, len(request_ids))
    gap_cells = columns[TOKEN_GAP_COLUMN]
    for row in np.flatnonzero(pd.notna(gap_cells)):
        gap_cells[row] = to_histogram(gap_cells[row])
    return columns


def _replace_unstamped_copies(
    database: Database, batch: RequestBatch, unstamped_ends_us: dict[int, int]
) -> None:
    """Stores spans again as revisions, where the stored copy did not pass an agent and the batch's did.

    The copy that passed an agent arrives later, but only it names the GPUs and the agent's deployment.
    """
    span_keys = unstamped_ends_us.keys() - batch.revised_span_keys
    if not span_keys:
        return
    prepare_withdrawal(database, list(unstamped_ends_us.values()))
    stamped_copies = batch.select_spans(
        np.isin(batch.columns["span_key"], list(span_keys)),
        [span for span in batch.gap_spans if span.span_key in unstamped_ends_us],
    )
    _commit_with_fallback(database, replace(stamped_copies, revised_span_keys=frozenset(span_keys)), None)


def _commit_with_fallback(
    database: Database, batch: RequestBatch, extra_write: ExtraWrite
) -> tuple[_Written, dict[int, int]]:
    """Commits a batch with a direct COPY, or through the staging table if that meets a duplicate key.

    That happens only for the rare duplicate that the lookup by ids did not recognize.
    """
    try:
        return _commit(database, batch, extra_write, use_staging=False)
    except UnavailableError as error:
        # Citus reports a worker's error during COPY as an internal error, without its original code.
        if not isinstance(error.__cause__, UniqueViolation | InternalError_):
            raise
    return _commit(database, batch, extra_write, use_staging=True)


def _commit(
    database: Database, batch: RequestBatch, extra_write: ExtraWrite, use_staging: bool
) -> tuple[_Written, dict[int, int]]:
    """Runs the transaction. It returns what was written, and `StoredCopies.unstamped_ends_us`."""
    written = _Written(SaveResult(0, []))
    unstamped_ends_us: dict[int, int] = {}
    with database.transaction() as connection:
        if _has_spans(batch):
            stored_copies = lock_and_find_copies(connection, batch)
            written = _write_spans(connection, batch, stored_copies, use_staging)
            unstamped_ends_us = stored_copies.unstamped_ends_us
        if extra_write:
            extra_write(connection)
    return written, unstamped_ends_us


def _write_spans(
    connection: sa.Connection, batch: RequestBatch, stored_copies: StoredCopies, use_staging: bool
) -> _Written:
    """Writes the new and the revised spans of a batch, and updates everything that is derived from them."""
    outdated_requests, outdated_gap_spans = _find_outdated_copies(batch, stored_copies)
    if stored_copies.requests or stored_copies.gap_spans:
        batch = _drop_already_stored(batch, stored_copies)
        if not _has_spans(batch):
            return _Written(SaveResult(0, []))
    batch, warnings = save_names(connection, batch)

    withdrawn_minutes = _delete_outdated_copies(connection, outdated_requests, outdated_gap_spans)
    inserted = _insert_requests(connection, batch, use_staging) if len(batch) else batch
    minutes = roll_up_minutes(inserted.columns) if len(inserted) else []
    changed_ranges = [
        (minute.replica_id, TimeRange(minute.first_end_unix_us, minute.last_end_unix_us + 1))
        for minute in minutes
    ]
    if withdrawn_minutes:
        minutes = _subtract_replaced_minutes(connection, withdrawn_minutes, inserted)
    gap_spans = _insert_gap_spans(connection, batch.gap_spans)
    rollups.add_pending(connection, [*minutes, *map(Rollup.from_gap_span, gap_spans)])
    analysis_queue.enqueue_changes(connection, "replica_id", changed_ranges)

    new_spans = replace(inserted, gap_spans=gap_spans)
    if outdated_requests or outdated_gap_spans:
        replaced_keys = {key for key, _ in outdated_requests} | {span.span_key for span in outdated_gap_spans}
        new_spans = new_spans.select_spans(
            ~np.isin(inserted.columns["span_key"], list(replaced_keys)),
            [span for span in gap_spans if span.span_key not in replaced_keys],
        )
    return _Written(SaveResult(len(inserted) - len(outdated_requests), warnings), new_spans)


def _has_spans(batch: RequestBatch) -> bool:
    return bool(len(batch) or batch.gap_spans)


def _find_outdated_copies(
    batch: RequestBatch, stored_copies: StoredCopies
) -> tuple[list[tuple[int, SpanCopy]], list[GapSpan]]:
    """Returns the stored requests, with their span keys, and the stored gap spans that a batch revises."""
    span_keys = batch.columns["span_key"]
    revised_keys = batch.revised_span_keys
    requests = [
        (span_keys[row], copy)
        for row, copy in stored_copies.requests.items()
        if span_keys[row] in revised_keys
    ]
    gap_spans = [copy for span, copy in stored_copies.gap_spans.items() if span.span_key in revised_keys]
    return requests, gap_spans


def _drop_already_stored(batch: RequestBatch, stored_copies: StoredCopies) -> RequestBatch:
    """Returns the batch without the spans that are stored already, unless they are revisions."""
    span_keys = batch.columns["span_key"]
    revised_keys = batch.revised_span_keys
    should_write = np.ones(len(batch), bool)
    should_write[[row for row in stored_copies.requests if span_keys[row] not in revised_keys]] = False
    gap_spans = [
        span
        for span in batch.gap_spans
        if span not in stored_copies.gap_spans or span.span_key in revised_keys
    ]
    return batch.select_spans(should_write, gap_spans)


def _delete_outdated_copies(
    connection: sa.Connection, requests: list[tuple[int, SpanCopy]], gap_spans: list[GapSpan]
) -> list[Rollup]:
    """Deletes what `_find_outdated_copies` found, and returns its one-minute roll-ups."""
    minutes = []
    if requests:
        keys = [(copy.replica.id, copy.end_unix_us, span_key) for span_key, copy in requests]
        minutes = delete_requests(connection, build_typed_frame(keys, KEY_COLUMNS))
    return minutes + delete_gap_spans(connection, gap_spans)


def _subtract_replaced_minutes(
    connection: sa.Connection, withdrawn_minutes: list[Rollup], inserted: RequestBatch
) -> list[Rollup]:
    """Takes replaced requests out of the stored sums, and returns the roll-ups that remain to be added.

    Most revisions only add a queue time, which no roll-up holds. Then the old and the new roll-up are equal,
    and neither has to be applied.
    """

    def roll_up(is_selected: Mask) -> list[Rollup]:
        return roll_up_minutes(inserted.select_rows(is_selected).columns) if is_selected.any() else []

    is_revision = np.isin(inserted.columns["span_key"], list(inserted.revised_span_keys))
    revised_minutes = roll_up(is_revision)
    subtract_from_sums(connection, [minute for minute in withdrawn_minutes if minute not in revised_minutes])
    return roll_up(~is_revision) + [minute for minute in revised_minutes if minute not in withdrawn_minutes]


def _insert_requests(connection: sa.Connection, batch: RequestBatch, use_staging: bool) -> RequestBatch:
    """Inserts a batch's requests, and returns those that were new.

    COPY fails on a duplicate key. With `use_staging`, the rows pass through a temporary table, from which
    an INSERT can skip the duplicates.
    """
    if not use_staging:
        copy_columns(connection, tables.requests, to_stored_columns(batch))
        return batch
    connection.exec_driver_sql(_CREATE_STAGING_TABLE)
    copy_columns(connection, tables.requests, to_stored_columns(batch), into=_STAGING_TABLE)
    inserted_keys = set(map(tuple, connection.exec_driver_sql(_INSERT_STAGED_ROWS)))
    batch_keys = zip(*(batch.columns[name].tolist() for name in KEY_COLUMNS), strict=True)
    return batch.select_rows(np.array([key in inserted_keys for key in batch_keys]))


def _insert_gap_spans(connection: sa.Connection, spans: Sequence[GapSpan]) -> list[GapSpan]:
    """Inserts gap spans, and returns those that were new."""
    if not spans:
        return []
    table = tables.gap_spans
    rows = [dict(zip(table.c.keys(), span, strict=True)) for span in sorted(spans)]
    statement = insert(table).on_conflict_do_nothing().returning(*table.c)
    return [GapSpan(*row) for row in connection.execute(statement, rows)]
