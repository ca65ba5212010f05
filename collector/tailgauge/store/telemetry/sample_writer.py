"""Stores samples. Each series has a row in `series`, and its samples are in `sample_chunks`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.origins import replace_samples
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.samples import (
    Samples,
    Series,
    SeriesKey,
    concatenate_samples,
    merge_samples,
)
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange, floor_to, merge_ranges, to_datetime
from tailgauge.store.db import sql, tables
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.diagnosis import analysis_queue
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.sample_chunks import (
    CHUNK_MS,
    CHUNK_US,
    SCRAPED_CHUNK_MS,
    SCRAPED_CHUNK_US,
    SCRAPED_OFFSET_US,
    decode_chunk,
    decode_stored_chunk,
    encode_chunk,
)
from tailgauge.store.telemetry.series import format_sampled_periods
from tailgauge_agent.shared.protocol import LATENCY_SCOPE

# A deployment's usage and the roll-ups of its engines are computed from these series.
_USAGE_SCOPES = ("engine", LATENCY_SCOPE, "gpu", "process")

# Selects a node's chunks with any of some start times. BETWEEN lets Postgres skip the other partitions.
_SELECT_CHUNKS = """
    SELECT (extract(epoch FROM start_time) * 1000000)::int8, series_id, samples FROM sample_chunks
    WHERE node_id = %s AND start_time = ANY(%s) AND start_time BETWEEN %s AND %s"""
# Writes a node's chunks from three parallel arrays, replacing those that are stored.
_UPSERT_CHUNKS = """
    INSERT INTO sample_chunks (node_id, start_time, series_id, samples)
    SELECT %s::int8, to_timestamp(start_us / 1000000), series_id, samples
    FROM unnest(%s::int8[], %s::int8[], %b::bytea[]) AS arriving (start_us, series_id, samples)
    ON CONFLICT (node_id, start_time, series_id) DO UPDATE SET samples = excluded.samples"""
# A stored series gets its times extended and its labels merged. As in `merge_series`, the latest labels win,
# except that an agent's win over those from Prometheus.
_MERGE_SERIES = """
    ON CONFLICT (series_id) DO UPDATE SET
        labels = CASE
            WHEN old.labels ? 'origin' AND NOT excluded.labels ? 'origin'
                THEN (old.labels - 'origin') || excluded.labels
            WHEN excluded.labels ? 'origin' AND NOT old.labels ? 'origin'
                THEN (excluded.labels - 'origin') || old.labels
            WHEN excluded.last_time >= old.last_time THEN old.labels || excluded.labels
            ELSE excluded.labels || old.labels END,
        first_time = least(old.first_time, excluded.first_time),
        last_time = greatest(old.last_time, excluded.last_time),
        sampled_unix_ms = coalesce(old.sampled_unix_ms, '{}') + excluded.sampled_unix_ms"""
# Copies a series to a new id and node.
_COPY_SERIES = f"""
    INSERT INTO series AS old
        (series_id, node, scope, source_id, gpu, labels, first_time, last_time, sampled_unix_ms)
    SELECT %s::int8, %s::text, scope, source_id, gpu, labels, first_time, last_time, sampled_unix_ms
    FROM series WHERE series_id = %s {_MERGE_SERIES}"""
# Writes series from a JSON array of rows, whose items are in the order of the listed columns.
_UPSERT_SERIES = f"""
    INSERT INTO series AS old
        (series_id, node, scope, source_id, gpu, labels, first_time, last_time, sampled_unix_ms)
    SELECT (items->>0)::int8, items->>1, items->>2, items->>3, items->>4, items->5,
        timestamptz 'epoch' + (items->>6)::int8 * interval '1 ms',
        timestamptz 'epoch' + (items->>7)::int8 * interval '1 ms',
        (items->>8)::int8multirange
    FROM jsonb_array_elements(%s::jsonb) AS items {_MERGE_SERIES}"""

_CHUNKS = tables.sample_chunks.c
_ChunkKey = tuple[int, int]  # The time under which the chunk is stored in microseconds, and its series' id.

# An agent sends the same series in every batch, so their ids are cached.
_get_series_id = lru_cache(maxsize=2**16)(make_stable_id)


def save_samples(database: Database, node_series: Sequence[Series]) -> int:
    """Merges one node's samples into the stored ones and commits. Returns how many samples were new.

    It also queues their time for analysis and for computing usage. Sending samples again changes nothing.
    """
    if not node_series:
        return 0
    node = node_series[0].key.node
    watched = [series for series in node_series if not is_from_prometheus(series)]
    scraped = [series for series in node_series if is_from_prometheus(series)]
    times_us = np.concatenate([series.samples.time_unix_ms for series in node_series]) * 1000
    hours_us = (np.unique(times_us // HOUR_US) * HOUR_US).tolist()
    # A stored sample that is shortened ends where the first arriving one begins.
    database.ensure_partitions(
        tables.sample_chunks, hours_us + [series.time_range.start_us for series in scraped]
    )

    new_sample_count = 0
    with database.transaction() as connection:
        # Chunks are read, merged and written back, so only one transaction at a time may do so for a node.
        take_lock(connection, "samples", node)
        for origin_series, save in ((watched, _save_watched_samples), (scraped, _save_scraped_samples)):
            if origin_series:
                upsert_series(connection, origin_series)
                new_sample_count += save(connection, node, origin_series)
    return new_sample_count


def _save_watched_samples(connection: sa.Connection, node: str, node_series: Sequence[Series]) -> int:
    """Stores an agent's samples. Where a value is already stored, it stays."""
    node_id = make_stable_id(node)
    arriving_chunks = {
        (start_us, _get_series_id(*series.key)): chunk_samples
        for series in node_series
        for start_us, chunk_samples in _split_into_chunks(series.samples, CHUNK_MS)
    }
    starts_us = sorted({start_us for start_us, _ in arriving_chunks})
    stored_chunks = _load_chunks_starting_at(connection, node_id, starts_us)
    changed_chunks, new_sample_count = _merge_chunks(stored_chunks, arriving_chunks)
    if changed_chunks:
        _upsert_chunks(connection, node_id, changed_chunks)
        chunk_ranges = [TimeRange(start_us, start_us + CHUNK_US) for start_us in starts_us]
        _queue_follow_up_work(connection, node, node_series, chunk_ranges)
    return new_sample_count


def _save_scraped_samples(connection: sa.Connection, node: str, node_series: Sequence[Series]) -> int:
    """Stores samples from Prometheus, in place of any earlier reading of the same time."""
    node_id = make_stable_id(node)
    sampled_ranges = [time_range for series in node_series for time_range in _get_sampled_ranges(series)]
    # A stored sample that overlaps the last arriving one may end in the next chunk.
    starts_us = {
        start_us + SCRAPED_OFFSET_US
        for first_us, last_us in merge_ranges(sampled_ranges, 0)
        for start_us in range(
            floor_to(first_us, SCRAPED_CHUNK_US), last_us + SCRAPED_CHUNK_US, SCRAPED_CHUNK_US
        )
    }
    stored_by_series: dict[int, dict[int, bytes]] = {}
    for (start_us, series_id), chunk in _load_chunks_starting_at(
        connection, node_id, sorted(starts_us)
    ).items():
        stored_by_series.setdefault(series_id, {})[start_us] = chunk

    changed_chunks: dict[_ChunkKey, bytes] = {}
    changed_series = []
    for series in node_series:
        series_id = _get_series_id(*series.key)
        stored_chunks = stored_by_series.get(series_id, {})
        merged = changed = series.samples
        if stored_chunks:
            stored = concatenate_samples([decode_stored_chunk(*row) for row in sorted(stored_chunks.items())])
            merged = replace_samples(stored, series.samples, series.key.scope)
            changed = _select_changes(stored, merged)
        if not len(changed):
            continue
        changed_series.append(replace(series, samples=changed))
        for start_us, chunk_samples in _split_into_chunks(merged, SCRAPED_CHUNK_MS):
            chunk = encode_chunk(start_us // 1000, chunk_samples)
            if chunk != stored_chunks.pop(start_us + SCRAPED_OFFSET_US, None):
                changed_chunks[start_us + SCRAPED_OFFSET_US, series_id] = chunk
        for emptied_us in stored_chunks:
            is_emptied = (_CHUNKS.start_time == emptied_us) & (_CHUNKS.series_id == series_id)
            connection.execute(sa.delete(tables.sample_chunks).where(_CHUNKS.node_id == node_id, is_emptied))
    if changed_chunks:
        _upsert_chunks(connection, node_id, changed_chunks)
        changed_ranges = [
            time_range for series in changed_series for time_range in _get_sampled_ranges(series)
        ]
        _queue_follow_up_work(connection, node, changed_series, changed_ranges)
    return sum(len(series.samples) for series in changed_series)


def _select_changes(stored: Samples, merged: Samples) -> Samples:
    """Returns the merged samples that are not stored, or are stored with other values."""
    positions = np.minimum(np.searchsorted(stored.time_unix_ms, merged.time_unix_ms), len(stored) - 1)
    rows = concatenate_samples([stored, merged]).matrix.rows
    old, new = rows[:, positions], rows[:, len(stored) :]
    is_same = (
        (stored.time_unix_ms[positions] == merged.time_unix_ms)
        & (stored.interval_ms[positions] == merged.interval_ms)
        & ((old == new) | (np.isnan(old) & np.isnan(new))).all(axis=0)
    )
    return merged[~is_same]


def _split_into_chunks(samples: Samples, chunk_ms: int) -> Iterator[tuple[int, Samples]]:
    """Yields each chunk's start in microseconds, and its samples. The samples must be in order."""
    chunk_numbers = samples.time_unix_ms // chunk_ms
    if chunk_numbers[0] == chunk_numbers[-1]:
        yield int(chunk_numbers[0]) * chunk_ms * 1000, samples
        return
    boundaries = (np.flatnonzero(chunk_numbers[1:] != chunk_numbers[:-1]) + 1).tolist()
    for first, stop in pairwise([0, *boundaries, len(samples)]):
        yield int(chunk_numbers[first]) * chunk_ms * 1000, samples[first:stop]


def move_samples(connection: sa.Connection, old_key: SeriesKey, new_key: SeriesKey) -> None:
    """Copies a series to another node, and moves its samples there. The caller deletes the old series.

    What was computed for the old node over their time is deleted, to be computed again for the new one.
    """
    for node in sorted((old_key.node, new_key.node)):
        take_lock(connection, "samples", node)
    take_lock(connection, "count", old_key.node)
    old_id, new_id = _get_series_id(*old_key), _get_series_id(*new_key)
    old_node_id = make_stable_id(old_key.node)
    connection.exec_driver_sql(_COPY_SERIES, (new_id, new_key.node, old_id))
    is_old = (_CHUNKS.node_id == old_node_id) & (_CHUNKS.series_id == old_id)
    time_query = sa.select(sa.func.min(_CHUNKS.start_time), sa.func.max(_CHUNKS.start_time)).where(is_old)
    first_us, last_us = connection.execute(time_query).one()
    if first_us is None:
        return
    new_node, new_series = (
        sa.literal(number, sa.BigInteger) for number in (make_stable_id(new_key.node), new_id)
    )
    moved = sa.select(new_node, _CHUNKS.start_time, new_series, _CHUNKS.samples).where(is_old)
    connection.execute(
        insert(tables.sample_chunks).from_select(_CHUNKS.keys(), moved).on_conflict_do_nothing()
    )
    connection.execute(sa.delete(tables.sample_chunks).where(is_old))

    hours = TimeRange(first_us, last_us + 1).align_outward(HOUR_US)
    for table in tables.metadata.tables.values():
        if "node_id" in table.c and table is not tables.sample_chunks:
            is_outdated = (table.c.node_id == old_node_id) & sql.is_within(table.c.start_time, hours)
            connection.execute(sa.delete(table).where(is_outdated))
    count_queue.enqueue(connection, "node", [(old_key.node, hours), (new_key.node, hours)])


def upsert_series(connection: sa.Connection, node_series: Sequence[Series]) -> None:
    """Stores the labels and the times of series, without their samples."""
    rows = [
        (
            _get_series_id(*series.key),
            *series.key,
            series.labels,
            int(series.samples.time_unix_ms[0]),
            int(series.samples.time_unix_ms[-1]),
            format_sampled_periods(series),
        )
        for series in node_series
    ]
    connection.exec_driver_sql(_UPSERT_SERIES, (json.dumps(rows),))


def _load_chunks_starting_at(
    connection: sa.Connection, node_id: int, sorted_starts_us: list[int]
) -> dict[_ChunkKey, bytes]:
    starts = list(map(to_datetime, sorted_starts_us))
    rows = connection.exec_driver_sql(_SELECT_CHUNKS, (node_id, starts, starts[0], starts[-1]))
    return {(start_us, series_id): chunk for start_us, series_id, chunk in rows}


def _merge_chunks(
    stored_chunks: Mapping[_ChunkKey, bytes], arriving_chunks: Mapping[_ChunkKey, Samples]
) -> tuple[dict[_ChunkKey, bytes], int]:
    """Returns the encoded chunks that arriving samples create or change, and the number of new samples."""
    changed_chunks = {}
    new_sample_count = 0
    for key, arriving in arriving_chunks.items():
        start_ms = key[0] // 1000
        stored_chunk = stored_chunks.get(key)
        if stored_chunk is None:
            changed_chunks[key] = encode_chunk(start_ms, arriving)
            new_sample_count += len(arriving)
            continue
        stored = decode_chunk(start_ms, stored_chunk)
        merged = merge_samples([stored, arriving])
        merged_chunk = encode_chunk(start_ms, merged)
        if merged_chunk != stored_chunk:
            changed_chunks[key] = merged_chunk
            new_times = len(merged) - len(stored)
            # Samples that only add metrics to known times are not duplicates either.
            new_sample_count += new_times or len(arriving)
    return changed_chunks, new_sample_count


def _upsert_chunks(connection: sa.Connection, node_id: int, chunks: Mapping[_ChunkKey, bytes]) -> None:
    starts_us, series_ids = zip(*chunks, strict=True)
    arrays = (sql.format_array(starts_us), sql.format_array(series_ids), list(chunks.values()))
    connection.exec_driver_sql(_UPSERT_CHUNKS, (node_id, *arrays))


def _queue_follow_up_work(
    connection: sa.Connection, node: str, node_series: Sequence[Series], changed_ranges: list[TimeRange]
) -> None:
    analysis_queue.enqueue_changes(connection, "node", [(node, time_range) for time_range in changed_ranges])
    usage_ranges = [
        (node, time_range)
        for series in node_series
        if series.key.scope in _USAGE_SCOPES
        for time_range in _get_sampled_ranges(series)
    ]
    count_queue.enqueue(connection, "node", usage_ranges)


def _get_sampled_ranges(series: Series) -> list[TimeRange]:
    """Returns ranges that cover a series' samples.

    Samples that are far apart get separate ranges, so that one wrong time does not queue years.
    """
    ends_us = series.samples.time_unix_ms * 1000
    if ends_us[-1] - ends_us[0] <= HOUR_US:
        return [series.time_range]
    starts_us = ends_us - series.samples.interval_ms * 1000
    after_pauses = (np.flatnonzero(starts_us[1:] > ends_us[:-1] + MINUTE_US) + 1).tolist()
    return [
        TimeRange(int(starts_us[first:stop].min()), int(ends_us[stop - 1]))
        for first, stop in pairwise([0, *after_pauses, len(ends_us)])
    ]
