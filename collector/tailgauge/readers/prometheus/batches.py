"""Writes series as batches of samples, in the JSON form that an agent sends."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tailgauge.model.telemetry.renames import is_local_host
from tailgauge.model.telemetry.samples import Samples, Series
from tailgauge_agent.shared.protocol import BATCH_VERSION

_MAX_BATCH_VALUES = 100_000  # About 2 MB of JSON, which is well within what a collector accepts.
_VALUES_PER_SERIES = 50  # What a series' id and labels count as.


def build_batches(all_series: Iterable[Series]) -> Iterator[dict[str, Any]]:
    """Yields batches of a bounded size, each of one node, that together hold all of the samples."""
    series_by_node: dict[str, list[Series]] = {}
    # A target on loopback is matched with whichever agent's engine the other targets leave, so it is last.
    for series in sorted(all_series, key=lambda series: is_local_host(series.key.node)):
        series_by_node.setdefault(series.key.node, []).append(series)
    for node, node_series in series_by_node.items():
        entries: list[dict[str, Any]] = []
        value_count = 0
        for series in node_series:
            values_per_sample = len(series.samples.values) + 2
            max_samples = _MAX_BATCH_VALUES // values_per_sample
            for first in range(0, len(series.samples), max_samples):
                samples = series.samples[first : first + max_samples]
                if entries and value_count + len(samples) * values_per_sample > _MAX_BATCH_VALUES:
                    yield _build_batch(node, entries)
                    entries, value_count = [], 0
                entries.append(_build_entry(series, samples))
                value_count += len(samples) * values_per_sample + _VALUES_PER_SERIES
        if entries:
            yield _build_batch(node, entries)


def _build_batch(node: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "version": BATCH_VERSION,
        "node": node,
        "interval_ms": entries[0]["interval_ms"],
        "series": entries,
    }


def _build_entry(series: Series, samples: Samples) -> dict[str, Any]:
    matrix = samples.matrix
    cells = matrix.rows.astype(object)
    cells[np.isnan(matrix.rows)] = None
    return {
        "scope": series.key.scope,
        "id": series.key.id,
        "labels": dict(series.labels),
        "interval_ms": int(np.median(samples.interval_ms)),
        "time_unix_ms": samples.time_unix_ms.tolist(),
        "covered_ms": samples.interval_ms.tolist(),
        "values": dict(zip(matrix.names, cells.tolist(), strict=True)),
    }
