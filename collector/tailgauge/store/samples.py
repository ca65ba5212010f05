"""Series and their samples."""

from collections.abc import Iterator, Sequence

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Samples, Series, SeriesKey, concatenated, merge_samples
from tailgauge.model.times import HOUR_US, Range
from tailgauge.store import analysis_queue, count_queue, tables
from tailgauge.store.chunks import CHUNK_MS, decode_chunk, encode_chunk
from tailgauge.store.database import Database, lock, upsert

_CHUNK_US = CHUNK_MS * 1000


def save_samples(database: Database, node_series: Sequence[Series]) -> int:
    """Merge one node's samples into their chunks, commit, and say how many were new."""
    if not node_series:
        return 0
    node, table = node_series[0].key.node, tables.sample_chunks
    node_id = stable_id(node)
    arriving = {
        (start_us, stable_id(*one.key)): part
        for one in node_series
        for start_us, part in _by_chunk(one.samples)
    }
    starts_us = sorted({start_us for start_us, _ in arriving})
    database.prepare(table, starts_us)
    with database.transaction() as connection:
        lock(connection, "samples", node)
        _save_series(connection, node_series)
        stored = {
            (start_us, key): chunk
            for start_us, key, chunk in _chunks(connection, [node], Range(starts_us[0], starts_us[-1] + 1))
        }
        rows, new_samples = [], 0
        for (start_us, series_id), part in arriving.items():
            old_chunk = stored.get((start_us, series_id))
            old = [decode_chunk(start_us // 1000, old_chunk)] if old_chunk else []
            merged = merge_samples([*old, part]) if old else part
            if (chunk := encode_chunk(start_us // 1000, merged)) != old_chunk:
                rows.append(
                    {"node_id": node_id, "start_time": start_us, "series_id": series_id, "samples": chunk}
                )
                # A sample that only adds a metric to a known time is no duplicate either.
                new_samples += len(merged) - sum(map(len, old)) or len(part)
        upsert(connection, table, rows)
        if rows:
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
    rows = connection.execute(
        sa.select(tables.series).where(tables.among(tables.series.c.series_id, list(parts)))
    )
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
    chunks, firsts = np.unique(samples.time_unix_ms // CHUNK_MS, return_index=True)
    for chunk, first, stop in zip(chunks, firsts, [*firsts[1:], len(samples)], strict=True):
        yield int(chunk) * _CHUNK_US, samples[first:stop]


def _save_series(connection: sa.Connection, node_series: Sequence[Series]) -> None:
    statement = insert(tables.series)
    old, new = tables.series.c, statement.excluded
    changes = {
        # As in `merge_series`, the labels of the latest samples win.
        "labels": sa.case(
            (new.last_time >= old.last_time, old.labels.concat(new.labels)),
            else_=new.labels.concat(old.labels),
        ),
        "first_time": sa.func.least(old.first_time, new.first_time),
        "last_time": sa.func.greatest(old.last_time, new.last_time),
    }
    rows = [
        {
            "series_id": stable_id(*one.key),
            "node": one.key.node,
            "scope": one.key.scope,
            "source_id": one.key.id,
            "gpu": one.key.gpu,
            "labels": one.labels,
            "first_time": int(one.samples.time_unix_ms[0]) * 1000,
            "last_time": int(one.samples.time_unix_ms[-1]) * 1000,
        }
        for one in node_series
    ]
    connection.execute(statement.on_conflict_do_update(index_elements=[old.series_id], set_=changes), rows)
