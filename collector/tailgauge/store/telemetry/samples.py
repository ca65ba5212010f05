"""Loads stored samples, and finds the series that belong to a replica. `sample_writer` stores them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import sqlalchemy as sa

from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.origins import prefer_agent
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import (
    Samples,
    Series,
    SeriesExtent,
    SeriesKey,
    concatenate_samples,
)
from tailgauge.model.times import TimeRange, floor_to
from tailgauge.store.db import sql, tables
from tailgauge.store.telemetry.sample_chunks import (
    CHUNK_US,
    SCRAPED_CHUNK_US,
    SCRAPED_OFFSET_US,
    decode_stored_chunk,
)
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

# Two labels of a series, written exactly as in the indexes on `series`.
_DEPLOYMENT_LABEL = sa.literal_column("labels ->> 'deployment'", sa.Text)
_REPLICA_LABEL = sa.literal_column("labels ->> 'replica'", sa.Text)

_CHUNKS = tables.sample_chunks.c
_ChunkRow = tuple[int, int, bytes]  # The time under which a chunk is stored, its series' id, and the chunk.


def load_samples(connection: sa.Connection, node: str, time_range: TimeRange) -> list[Series]:
    """Loads all of a node's series. The range is rounded outward to ten seconds.

    Samples from Prometheus are left out where an agent's cover the same time. See `prefer_agent`.
    """
    return load_samples_for_nodes(connection, [node], time_range)


def load_samples_for_nodes(
    connection: sa.Connection, nodes: Sequence[str], time_range: TimeRange
) -> list[Series]:
    """Like `load_samples`, for several nodes at once."""
    node_ids = list(map(make_stable_id, nodes))
    time_range = time_range.align_outward(CHUNK_US)
    # The chunk from Prometheus that holds the range's first samples may be stored before the range.
    first_scraped_us = floor_to(time_range.start_us, SCRAPED_CHUNK_US) + SCRAPED_OFFSET_US
    is_wanted = sql.is_within(_CHUNKS.start_time, time_range) | (_CHUNKS.start_time == first_scraped_us)
    searched_range = TimeRange(min(first_scraped_us, time_range.start_us), time_range.end_us)
    chunks = _load_chunks(connection, node_ids, is_wanted & sql.is_within(_CHUNKS.start_time, searched_range))
    series = _build_series(connection, chunks)
    if not any(map(is_from_prometheus, series)):
        return series

    # A scrape may cover time outside the range, and the agent's samples of that time shorten it too.
    series = _select_samples(series, time_range)
    scraped_start_us = min((part.time_range.start_us for part in series), default=time_range.start_us)
    margins = TimeRange(min(scraped_start_us, time_range.start_us), time_range.end_us + CHUNK_US)
    is_in_margins = sa.or_(
        *(
            sql.is_within(_CHUNKS.start_time, margin)
            for margin in margins.align_outward(CHUNK_US).split_around(time_range)
        )
    )
    margin_chunks = _load_chunks(connection, node_ids, is_in_margins)
    if watched_margins := [row for row in margin_chunks if not row[0] % CHUNK_US]:
        series = _build_series(connection, sorted(chunks + watched_margins))
    return _select_samples(prefer_agent(series), time_range)


def _load_chunks(
    connection: sa.Connection, node_ids: list[int], condition: sa.ColumnElement[bool]
) -> list[_ChunkRow]:
    """Loads the nodes' chunks that meet a condition, in order of time."""
    query = sa.select(sql.to_unix_us(_CHUNKS.start_time), _CHUNKS.series_id, _CHUNKS.samples)
    rows = connection.execute(query.where(sql.is_among(_CHUNKS.node_id, node_ids), condition))
    return sorted((start_us, series_id, chunk) for start_us, series_id, chunk in rows)


def _build_series(connection: sa.Connection, chunks: Sequence[_ChunkRow]) -> list[Series]:
    """Decodes chunks into series. One that has samples of both origins is returned once for each."""
    watched_parts: dict[int, list[Samples]] = {}
    scraped_parts: dict[int, list[Samples]] = {}
    for stored_at_us, series_id, chunk in chunks:
        parts = scraped_parts if stored_at_us % CHUNK_US else watched_parts
        parts.setdefault(series_id, []).append(decode_stored_chunk(stored_at_us, chunk))

    series_columns = tables.series.c["series_id", "node", "scope", "source_id", "gpu", "labels"]
    is_loaded = sql.is_among(tables.series.c.series_id, list(watched_parts | scraped_parts))
    return [
        Series(
            SeriesKey(row.node, row.scope, row.source_id, row.gpu),
            row.labels | origin_labels,
            concatenate_samples(parts[row.series_id]),
        )
        for row in connection.execute(sa.select(*series_columns).where(is_loaded))
        for parts, origin_labels in ((watched_parts, {}), (scraped_parts, {ORIGIN_LABEL: PROMETHEUS_ORIGIN}))
        if row.series_id in parts
    ]


def _select_samples(series: Sequence[Series], time_range: TimeRange) -> list[Series]:
    """Returns the series that have samples which end in the range, with only those samples."""
    selected = []
    for part in series:
        first, stop = np.searchsorted(part.samples.time_unix_ms * 1000, time_range).tolist()
        if first < stop:
            selected.append(replace(part, samples=part.samples[first:stop]))
    return selected


def load_replica_series_labels(
    connection: sa.Connection, replica: Replica, time_range: TimeRange
) -> list[tuple[str, dict[str, str]]]:
    """Returns the node and the labels of each series in the range that names the replica's deployment or pod.

    This is how the node is found for a replica whose spans do not name one.
    """
    series = tables.series.c
    replica_labels = {"deployment": replica.deployment, "pod": replica.pod, "pod_uid": replica.pod_uid}
    # These expressions must be written exactly as in the indexes on `series`.
    label_matches = [
        sa.literal_column(f"labels ->> '{label}'") == value
        for label, value in replica_labels.items()
        if value
    ]
    if replica.pod:
        lists_pod = series.labels["pods"].astext.contains(replica.pod, autoescape=True)
        label_matches.append(sa.and_(sa.text("labels ? 'pods'"), lists_pod))
    query = sa.select(series.node, series.labels).where(
        sa.or_(*label_matches), series.first_time < time_range.end_us, series.last_time >= time_range.start_us
    )
    return [(row.node, row.labels) for row in connection.execute(query)]


def load_series_extents(connection: sa.Connection, deployment: str, replica_name: str) -> list[SeriesExtent]:
    """Returns the extent of each series, on any node and at any time, that is labeled as this replica's."""
    series = tables.series.c
    query = sa.select(
        series.node, series.scope, sql.to_unix_us(series.first_time), sql.to_unix_us(series.last_time)
    ).where(sa.tuple_(_DEPLOYMENT_LABEL, _REPLICA_LABEL) == (deployment, replica_name))
    return [
        SeriesExtent(node, scope, TimeRange(first_us, last_us))
        for node, scope, first_us, last_us in connection.execute(query)
    ]


def load_nodes_without_engine(
    connection: sa.Connection, nodes: Collection[str], since_us: int
) -> dict[tuple[str, str | None], set[str]]:
    """Returns, by deployment and replica name, which of the nodes have its processes and not its engine.

    Those nodes may run the workers of a replica whose head is elsewhere.
    """
    series = tables.series.c
    query = (
        sa.select(_DEPLOYMENT_LABEL, _REPLICA_LABEL, series.node)
        .where(series.node.in_(nodes), series.last_time >= since_us, _REPLICA_LABEL.is_not(None))
        .group_by(_DEPLOYMENT_LABEL, _REPLICA_LABEL, series.node)
        .having(sa.func.bool_and(series.scope == "process"))
    )
    nodes_by_name: dict[tuple[str, str | None], set[str]] = {}
    for deployment, replica_name, node in connection.execute(query):
        nodes_by_name.setdefault((deployment, replica_name), set()).add(node)
    return nodes_by_name
