"""Writes requests, each once, together with their roll-ups and the work that they bring."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa
from psycopg.errors import InternalError_, UniqueViolation
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.distribution import as_histogram
from tailgauge.model.names import stable_id
from tailgauge.model.requests import GAPS, KEY_COLUMNS, Arrivals, Columns, GapSpan, Requests, typed_frame
from tailgauge.model.rollups import Rollup, roll_up_minutes
from tailgauge.model.times import DAY_US, Range
from tailgauge.store import analysis_queue, rollups, tables
from tailgauge.store.bulk import copy_columns
from tailgauge.store.by_id import shortened
from tailgauge.store.copies import StoredCopies, lock_and_find_copies
from tailgauge.store.database import Database
from tailgauge.store.names import save_names
from tailgauge.store.withdrawing import (
    delete_gap_spans,
    delete_requests,
    prepare_withdrawal,
    subtract_from_sums,
)
from tailgauge_agent.errors import UnavailableError

_TABLE = tables.requests
_NAMES = _TABLE.c.keys()
# Behind a connection pooler a temporary table outlives the collector, and an upgrade may add columns.
_ARRIVING = f"arriving_{abs(stable_id(*_NAMES))}"
_STAGED = f"""INSERT INTO requests ({", ".join(_NAMES)})
    SELECT {", ".join(_NAMES)} FROM {_ARRIVING} ORDER BY replica_id, end_time, span_key
    ON CONFLICT DO NOTHING
    RETURNING replica_id, (extract(epoch FROM end_time - timestamptz 'epoch') * 1000000)::int8, span_key"""


class Saved(NamedTuple):
    new_requests: int
    warnings: list[str]  # For the sender.


class _Written(NamedTuple):
    saved: Saved
    unstamped_ends_us: dict[int, int]  # As in `StoredCopies`.


Also = Callable[[sa.Connection], None] | None


def save_requests(database: Database, requests: Arrivals | Requests, also: Also = None) -> Saved:
    """Commits those that are not there yet, together with what `also` writes."""
    arrivals = requests.in_columns() if isinstance(requests, Requests) else requests
    if not len(arrivals) and not arrivals.gap_spans and not also:
        return Saved(0, [])
    database.prepare(_TABLE, (np.unique(arrivals.columns["end_unix_us"] // DAY_US) * DAY_US).tolist())
    database.prepare(tables.gap_spans, [one.end_unix_us for one in arrivals.gap_spans])
    if arrivals.revised:
        prepare_withdrawal(database, arrivals.columns["end_unix_us"].tolist())
    saved, unstamped_ends_us = _save_once(database, arrivals, also)
    if keys := list(unstamped_ends_us.keys() - arrivals.revised):
        # The copy that passed an agent comes later, but only it has the GPUs and the agent's deployment.
        prepare_withdrawal(database, list(unstamped_ends_us.values()))
        stamped = arrivals.keep(
            np.isin(arrivals.columns["span_key"], keys),
            [span for span in arrivals.gap_spans if span.span_key in unstamped_ends_us],
        )
        _save_once(database, replace(stamped, revised=frozenset(keys)), None)
    return saved


def _save_once(database: Database, arrivals: Arrivals, also: Also) -> _Written:
    try:
        return _save(database, arrivals, also, staged=False)
    except UnavailableError as error:
        # Citus passes a worker's error in COPY on without its code.
        if not isinstance(error.__cause__, UniqueViolation | InternalError_):
            raise
    return _save(database, arrivals, also, staged=True)


def _save(database: Database, arrivals: Arrivals, also: Also, staged: bool) -> _Written:
    written = _Written(Saved(0, []), {})
    with database.transaction() as connection:
        if len(arrivals) or arrivals.gap_spans:
            stored = lock_and_find_copies(connection, arrivals)
            written = _Written(_save_spans(connection, arrivals, stored, staged), stored.unstamped_ends_us)
        if also:
            also(connection)
    return written


def _save_spans(connection: sa.Connection, arrivals: Arrivals, stored: StoredCopies, staged: bool) -> Saved:
    keys = arrivals.columns["span_key"]
    outdated = {row: copy for row, copy in stored.requests.items() if keys[row] in arrivals.revised}
    outdated_gaps = {
        span: copy for span, copy in stored.gap_spans.items() if span.span_key in arrivals.revised
    }
    if stored.requests or stored.gap_spans:
        is_wanted = ~np.isin(np.arange(len(arrivals)), list(stored.requests.keys() - outdated.keys()))
        unwanted_gaps = stored.gap_spans.keys() - outdated_gaps.keys()
        arrivals = arrivals.keep(
            is_wanted, [span for span in arrivals.gap_spans if span not in unwanted_gaps]
        )
        if not len(arrivals) and not arrivals.gap_spans:
            return Saved(0, [])
    arrivals, warnings = save_names(connection, arrivals)
    outdated_keys = [(copy.replica.id, copy.end_unix_us, keys[row]) for row, copy in outdated.items()]
    withdrawn = delete_requests(connection, typed_frame(outdated_keys, KEY_COLUMNS)) if outdated else []
    withdrawn += delete_gap_spans(connection, list(outdated_gaps.values()))
    new = _insert(connection, arrivals, staged) if len(arrivals) else arrivals
    minutes = roll_up_minutes(new.columns) if len(new) else []
    changed = [(one.replica_id, Range(one.first_end_unix_us, one.last_end_unix_us + 1)) for one in minutes]
    if withdrawn:
        minutes = _replace_in_sums(connection, withdrawn, new)
    gaps = map(Rollup.of_gaps, _insert_gaps(connection, arrivals.gap_spans))
    rollups.add_pending(connection, [*minutes, *gaps])
    analysis_queue.enqueue(connection, "replica_id", changed)
    return Saved(len(new) - len(outdated), warnings)


def _replace_in_sums(connection: sa.Connection, withdrawn: list[Rollup], new: Arrivals) -> list[Rollup]:
    """Returns the roll-ups that are left to add. Most revisions bring only a queue time, which is in none."""
    is_revised = np.isin(new.columns["span_key"], list(new.revised))
    revised, others = (
        roll_up_minutes(new.rows(chosen).columns) if chosen.any() else []
        for chosen in (is_revised, ~is_revised)
    )
    subtract_from_sums(connection, [minute for minute in withdrawn if minute not in revised])
    return others + [minute for minute in revised if minute not in withdrawn]


def _insert(connection: sa.Connection, arrivals: Arrivals, staged: bool) -> Arrivals:
    """COPY cannot skip duplicates. A batch with one that was not found by its ids passes through a table."""
    if not staged:
        copy_columns(connection, _TABLE, columns_to_store(arrivals))
        return arrivals
    connection.exec_driver_sql(
        f"CREATE TEMPORARY TABLE IF NOT EXISTS {_ARRIVING} (LIKE requests) ON COMMIT DELETE ROWS"
    )
    copy_columns(connection, _TABLE, columns_to_store(arrivals), into=_ARRIVING)
    added = set(map(tuple, connection.exec_driver_sql(_STAGED)))
    keys = zip(*(arrivals.columns[name].tolist() for name in KEY_COLUMNS), strict=True)
    return arrivals.rows(np.array([key in added for key in keys]))


def columns_to_store(arrivals: Arrivals) -> Columns:
    """In one order for all writers, against deadlocks."""
    order = np.lexsort([arrivals.columns[name] for name in reversed(KEY_COLUMNS)])
    columns = {
        name: arrivals.columns["end_unix_us" if name == "end_time" else name][order] for name in _NAMES
    }
    columns["request_id"] = np.fromiter(shortened(columns["request_id"].tolist()), object, len(order))
    for row in np.flatnonzero(pd.notna(columns[GAPS])):
        columns[GAPS][row] = as_histogram(columns[GAPS][row])
    return columns


def _insert_gaps(connection: sa.Connection, spans: Sequence[GapSpan]) -> list[GapSpan]:
    if not spans:
        return []
    table = tables.gap_spans
    rows = [dict(zip(table.c.keys(), span, strict=True)) for span in sorted(spans)]
    statement = insert(table).on_conflict_do_nothing().returning(*table.c)
    return [GapSpan(*row) for row in connection.execute(statement, rows)]
