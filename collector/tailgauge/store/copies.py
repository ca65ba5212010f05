"""Finds the stored copies of arriving spans, and keeps two collectors from storing one span at once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from tailgauge.model.copies import SpanCopy, copy_at, is_same_gap_span, is_same_span
from tailgauge.model.names import stable_id
from tailgauge.model.requests import Arrivals, GapSpan, Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, Range
from tailgauge.store import tables
from tailgauge.store.bulk import run_statements
from tailgauge.store.clock_offsets import load_offsets_us
from tailgauge.store.requests import REPLICA_COLUMNS

MAX_CLOCK_DIFFERENCE_US = 30 * MINUTE_US  # Between two copies. It reaches into two hours of the index.

# Postgres has room for a few thousand locks. A small batch locks each of its spans, and a larger one all the
# spans of its services.
_MAX_SPAN_LOCKS = 64
_SERVICE_LOCKS = 64
_SERVICE_LOCK_CLASS, _SPAN_LOCK_CLASS = 0x74670001, 0x74670002

# Spelled as the index `requests_by_trace` is. Making the keys in a subquery hides their number from the
# planner, which would otherwise read the whole of a day that has no statistics yet.
_BY_TRACE = """
    (floor(date_part('epoch', end_time - timestamptz 'epoch') / 3600)::int8 << 32) + uuid_hash(trace_id)
    = ANY(ARRAY(
        SELECT unnest(ARRAY[hour << 32, (hour + 1) << 32]) + uuid_hash(trace)
        FROM unnest('{{{traces}}}'::uuid[], '{hours}'::int8[]) AS wanted (trace, hour)
    ))
    AND end_time BETWEEN to_timestamp({first_second}) AND to_timestamp({last_second})"""
_COPIES = """SELECT span_key, replica_id,
    (extract(epoch FROM end_time - timestamptz 'epoch') * 1000000)::int8, coalesce(duration_seconds, 'NaN')
    FROM requests WHERE """


class StoredCopies(NamedTuple):
    requests: dict[int, SpanCopy]  # By the row of the arriving span.
    gap_spans: dict[GapSpan, GapSpan]  # By the arriving span.
    unstamped_ends_us: dict[int, int]  # By span key, of the copies that lack the arriving span's stamp.


def near_in_traces(trace_ids: Iterable[bytes], ends_us: np.ndarray[Any, Any]) -> str:
    """SQL for the requests of each trace that ended within about half an hour of its time."""
    return _BY_TRACE.format(
        traces=",".join(map(bytes.hex, trace_ids)),
        hours=tables.array_of(((ends_us - MAX_CLOCK_DIFFERENCE_US) // HOUR_US).tolist()),
        first_second=(int(ends_us.min()) - MAX_CLOCK_DIFFERENCE_US) // SECOND_US,
        last_second=(int(ends_us.max()) + MAX_CLOCK_DIFFERENCE_US) // SECOND_US + 1,
    )


def lock_and_find_copies(connection: sa.Connection, arrivals: Arrivals) -> StoredCopies:
    """Call it first in the transaction. Until that ends, nobody else can store any of these spans."""
    statements, keys = _lock_statements(arrivals), arrivals.columns["span_key"]
    if len(arrivals):
        query = _COPIES + near_in_traces(arrivals.columns["trace_id"], arrivals.columns["end_unix_us"])
        in_traces = run_statements(connection, [*statements, query])
    else:
        run_statements(connection, statements)
        in_traces = []
    wanted_keys = set(keys.tolist()) if in_traces else set()
    requests = _match(connection, arrivals, [row for row in in_traces if row[0] in wanted_keys])
    gap_spans, replicas = _find_gap_spans(connection, arrivals)
    unstamped_ends_us = {
        int(keys[row]): copy.end_unix_us
        for row, copy in requests.items()
        if copy_at(arrivals, row).replica.is_stamped and not copy.replica.is_stamped
    } | {
        span.span_key: copy.end_unix_us
        for span, copy in gap_spans.items()
        if replicas[span.replica_id].is_stamped and not replicas[copy.replica_id].is_stamped
    }
    return StoredCopies(requests, gap_spans, unstamped_ends_us)


def _lock_statements(arrivals: Arrivals) -> list[str]:
    """Everyone takes the locks in one order, against deadlocks."""

    def lock_each(function: str, lock_class: int, numbers: Iterable[int]) -> str:
        ordered = tables.array_of(sorted(set(numbers)))
        return f"SELECT count({function}({lock_class}, number)) FROM unnest('{ordered}'::int4[]) AS number"

    services = [stable_id(name) % _SERVICE_LOCKS for name in arrivals.services]
    if len(arrivals) + len(arrivals.gap_spans) > _MAX_SPAN_LOCKS:
        return [lock_each("pg_advisory_xact_lock", _SERVICE_LOCK_CLASS, services)]
    keys = [*arrivals.columns["span_key"].tolist(), *(span.span_key for span in arrivals.gap_spans)]
    return [
        lock_each("pg_advisory_xact_lock_shared", _SERVICE_LOCK_CLASS, services),
        lock_each("pg_advisory_xact_lock", _SPAN_LOCK_CLASS, (key % 2**31 for key in keys)),
    ]


def _match(connection: sa.Connection, arrivals: Arrivals, same_ids: Sequence[Any]) -> dict[int, SpanCopy]:
    if not same_ids:
        return {}
    replicas = load_replicas_by_id(connection, {row[1] for row in same_ids})
    offsets_us = load_offsets_us(connection)
    stored: dict[int, list[SpanCopy]] = {}
    for key, replica_id, end_us, seconds in same_ids:
        stored.setdefault(key, []).append(SpanCopy(replicas[replica_id], end_us, seconds))
    return {
        row: copy
        for row, key in enumerate(arrivals.columns["span_key"].tolist())
        for copy in stored.get(key, ())
        if is_same_span(copy_at(arrivals, row), copy, offsets_us)
    }


def load_replicas_by_id(connection: sa.Connection, replica_ids: set[int]) -> dict[int, Replica]:
    key = tables.replicas.c.replica_id
    rows = connection.execute(sa.select(key, *REPLICA_COLUMNS).where(tables.among(key, list(replica_ids))))
    return {replica_id: Replica(*columns) for replica_id, *columns in rows}


def _find_gap_spans(
    connection: sa.Connection, arrivals: Arrivals
) -> tuple[dict[GapSpan, GapSpan], dict[int, Replica]]:
    """The stored copy of each span that has one, and the replicas of both."""
    if not (spans := arrivals.gap_spans):
        return {}, {}
    table, ends_us = tables.gap_spans.c, [span.end_unix_us for span in spans]
    query = sa.select(tables.gap_spans).where(
        tables.among(table.span_key, [span.span_key for span in spans]),
        tables.within(table.end_time, Range(min(ends_us), max(ends_us) + 1).widened(MAX_CLOCK_DIFFERENCE_US)),
    )
    if not (same_ids := [GapSpan(*row) for row in connection.execute(query)]):
        return {}, {}
    replicas = arrivals.replicas | load_replicas_by_id(connection, {span.replica_id for span in same_ids})
    offsets_us = load_offsets_us(connection)
    stored: dict[int, list[GapSpan]] = {}
    for span in same_ids:
        stored.setdefault(span.span_key, []).append(span)
    copies = {
        span: copy
        for span in spans
        for copy in stored.get(span.span_key, ())
        if is_same_gap_span(span, copy, replicas, offsets_us)
    }
    return copies, replicas
