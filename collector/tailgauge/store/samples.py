"""Series and their samples."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Samples, Series, SeriesKey, concatenated, merge_samples
from tailgauge.model.times import HOUR_US, Range, to_datetime
from tailgauge.store import analysis_queue, count_queue, tables
from tailgauge.store.chunks import CHUNK_MS, decode_chunk, encode_chunk
from tailgauge.store.database import Database, lock
from tailgauge.store.series import format_sampled_periods

_CHUNK_US = CHUNK_MS * 1000
_CHUNKS_AT = """SELECT (extract(epoch FROM start_time) * 1000000)::int8, series_id, samples FROM sample_chunks
    WHERE node_id = %s AND start_time = ANY(%s) AND start_time BETWEEN %s AND %s"""
_SAVE_CHUNKS = """INSERT INTO sample_chunks (node_id, start_time, series_id, samples)
    SELECT %s::int8, to_timestamp(start_us / 1000000), series_id, samples
    FROM unnest(%s::int8[], %s::int8[], %b::bytea[]) AS given (start_us, series_id, samples)
    ON CONFLICT (node_id, start_time, series_id) DO UPDATE SET samples = excluded.samples"""
# As in `merge_series`, the labels of the latest samples win.
_SAVE_SERIES = """INSERT INTO series AS old
        (series_id, node, scope, source_id, gpu, labels, first_time, last_time, sampled_unix_ms)
    SELECT (one->>0)::int8, one->>1, one->>2, one->>3, one->>4, one->5,
        timestamptz 'epoch' + (one->>6)::int8 * interval '1 ms',
        timestamptz 'epoch' + (one->>7)::int8 * interval '1 ms', (one->>8)::int8multirange
    FROM jsonb_array_elements(%s::jsonb) AS one
    ON CONFLICT (series_id) DO UPDATE SET
        labels = CASE WHEN excluded.last_time >= old.last_time
            THEN old.labels || excluded.labels ELSE excluded.labels || old.labels END,
        first_time = least(old.first_time, excluded.first_time),
        last_time = greatest(old.last_time, excluded.last_time),
        sampled_unix_ms = coalesce(old.sampled_unix_ms, '{}') + excluded.sampled_unix_ms"""

_series_id = lru_cache(maxsize=2**16)(stable_id)


def save_samples(database: Database, node_series: Sequence[Series]) -> int:
    """Merge one node's samples into their chunks, commit, and say how many were new."""
    if not node_series:
        return 0
    node = node_series[0].key.node
    arriving = {
        (start_us, _series_id(*one.key)): part
        for one in node_series
        for start_us, part in _by_chunk(one.samples)
    }
    starts_us = sorted({start_us for start_us, _ in arriving})
    database.prepare(tables.sample_chunks, starts_us)
    node_id, starts = stable_id(node), list(map(to_datetime, starts_us))
    with database.transaction() as connection:
        lock(connection, "samples", node)
        _save_series(connection, node_series)
        found = connection.exec_driver_sql(_CHUNKS_AT, (node_id, starts, starts[0], starts[-1]))
        stored = {(start_us, key): chunk for start_us, key, chunk in found}
        rows, new_samples = [], 0
        for (start_us, series_id), part in arriving.items():
            old_chunk = stored.get((start_us, series_id))
            old = [decode_chunk(start_us // 1000, old_chunk)] if old_chunk else []
            merged = merge_samples([*old, part]) if old else part
            if (chunk := encode_chunk(start_us // 1000, merged)) != old_chunk:
                rows.append((start_us, series_id, chunk))
                # A sample that only adds a metric to a known time is no duplicate either.
                new_samples += len(merged) - sum(map(len, old)) or len(part)
        if rows:
            *keys, chunks = zip(*rows, strict=True)
            connection.exec_driver_sql(_SAVE_CHUNKS, (node_id, *map(tables.array_of, keys), list(chunks)))
            analysis_queue.enqueue(
                connection, "node", [(node, Range(start, start + _CHUNK_US)) for start in starts_us]
            )
            metered = (one for one in node_series if one.key.scope in ("engine", "gpu", "process"))
            count_queue.enqueue(
                connection, "node", [(node, part) for one in metered for part in _covered(one)]
            )
    return new_samples


def load_samples(connection: sa.Connection, node: str, span: Range) -> list[Series]:
    return load_samples_of(connection, [node], span)


def load_samples_of(connection: sa.Connection, nodes: Sequence[str], span: Range) -> list[Series]:
    parts: dict[int, list[Samples]] = {}
    for start_us, series_id, chunk in sorted(_chunks(connection, nodes, span.outer(_CHUNK_US))):
        parts.setdefault(series_id, []).append(decode_chunk(start_us // 1000, chunk))
    columns = tables.series.c["series_id", "node", "scope", "source_id", "gpu", "labels"]
    rows = connection.execute(sa.select(*columns).where(tables.among(tables.series.c.series_id, list(parts))))
    return [
        Series(
            SeriesKey(row.node, row.scope, row.source_id, row.gpu),
            row.labels,
            concatenated(parts[row.series_id]),
        )
        for row in rows
    ]


def sightings(connection: sa.Connection, replica: Replica, span: Range) -> list[tuple[str, dict[str, str]]]:
    """Node and labels of the series in the range that may be this replica's."""
    table = tables.series
    wanted = {"deployment": replica.deployment, "pod": replica.pod, "pod_uid": replica.pod_uid}
    # Spelled as their indexes are.
    tests = [sa.literal_column(f"labels ->> '{label}'") == value for label, value in wanted.items() if value]
    if replica.pod:
        tests.append(
            sa.and_(
                sa.text("labels ? 'pods'"),
                table.c.labels["pods"].astext.contains(replica.pod, autoescape=True),
            )
        )
    query = sa.select(table.c.node, table.c.labels).where(
        sa.or_(*tests), table.c.first_time < span.end_us, table.c.last_time >= span.start_us
    )
    return [(row.node, row.labels) for row in connection.execute(query)]


def _chunks(connection: sa.Connection, nodes: Sequence[str], span: Range) -> Iterator[tuple[int, int, bytes]]:
    table = tables.sample_chunks
    query = sa.select(tables.unix_us(table.c.start_time), table.c.series_id, table.c.samples).where(
        tables.among(table.c.node_id, list(map(stable_id, nodes))), tables.within(table.c.start_time, span)
    )
    return ((start_us, key, chunk) for start_us, key, chunk in connection.execute(query).all())


def _covered(series: Series) -> list[Range]:
    """Sample by sample if they lie far apart, so that one wild time does not queue years."""
    ends_us = series.samples.time_unix_ms * 1000
    if ends_us[-1] - ends_us[0] <= HOUR_US:
        return [series.lifetime]
    return list(map(Range, (ends_us - series.samples.interval_ms * 1000).tolist(), ends_us.tolist()))


def _by_chunk(samples: Samples) -> Iterator[tuple[int, Samples]]:
    """They are in order."""
    chunks = samples.time_unix_ms // CHUNK_MS
    if chunks[0] == chunks[-1]:
        yield int(chunks[0]) * _CHUNK_US, samples
        return
    for first, stop in pairwise([0, *(np.flatnonzero(chunks[1:] != chunks[:-1]) + 1).tolist(), len(samples)]):
        yield int(chunks[first]) * _CHUNK_US, samples[first:stop]


def _save_series(connection: sa.Connection, node_series: Sequence[Series]) -> None:
    rows = [
        (
            _series_id(*one.key),
            *one.key,
            one.labels,
            int(times_ms[0]),
            int(times_ms[-1]),
            format_sampled_periods(one),
        )
        for one in node_series
        for times_ms in [one.samples.time_unix_ms]
    ]
    connection.exec_driver_sql(_SAVE_SERIES, (json.dumps(rows),))
