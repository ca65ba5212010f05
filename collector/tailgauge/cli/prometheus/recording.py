"""Reads a range of a Prometheus's history into memory, for `analyze`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tailgauge.cli.prometheus.progress import read_with_progress
from tailgauge.cli.prometheus.source import PrometheusRequest
from tailgauge.model.telemetry.samples import Series, SeriesKey, merge_series
from tailgauge.readers.payloads import ReaderWarning
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader
from tailgauge.service.runtime.tuning import release_free_memory

_MAX_UNMERGED_RATIO = 0.15


class History(NamedTuple):
    """All that a Prometheus has about the engines in a range."""

    series: list[Series]
    warnings: list[ReaderWarning]
    exporter_notes: list[str]  # Which exporters were found, and what the others would add.


def read_history(request: PrometheusRequest) -> History:
    """Reads the whole range. Raises a `TailgaugeError` if any of it is unavailable, or it has no engine."""
    parts_by_key: dict[SeriesKey, list[Series]] = {}
    with PrometheusClient(request.source) as client:
        reader = HistoryReader(client)
        for page in read_with_progress(reader, request.time_range, stands_alone=True):
            for part in page.series:
                _append(parts_by_key.setdefault(part.key, []), part)
            release_free_memory()
        reader.require_engines()
        warnings = [ReaderWarning(text, lacks_engines=reader.lacks_engines) for text in reader.describe()]
    # Each series' parts are let go as it is merged, so that no more than one series is in memory twice.
    all_series = [series for key in list(parts_by_key) for series in merge_series(parts_by_key.pop(key))]
    release_free_memory()
    return History(all_series, warnings, reader.describe_exporters())


def add_saved_series(from_server: list[Series], saved: Iterable[Series]) -> list[Series]:
    """Adds the series of saved replies, without the times for which the server has given the same series."""
    ranges_by_key = {series.key: series.time_range for series in from_server}
    parts = list(from_server)
    for series in saved:
        if covered := ranges_by_key.get(series.key):
            ends_us = series.samples.time_unix_ms * 1000
            starts_us = ends_us - series.samples.interval_ms * 1000
            is_new = (ends_us <= covered.start_us) | (starts_us >= covered.end_us)
            parts += [replace(series, samples=series.samples[is_new])] if is_new.any() else []
        else:
            parts.append(series)
    return merge_series(parts)


def _append(parts: list[Series], part: Series) -> None:
    """Adds a part of a series. Parts are merged as they come, so that later ones can reuse their memory."""
    parts.append(part)
    if sum(len(later.samples) for later in parts[1:]) > _MAX_UNMERGED_RATIO * len(parts[0].samples):
        parts[:] = merge_series(parts)
