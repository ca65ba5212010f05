"""Turns the agent's JSON batches of GPU and host samples into series.

A malformed series or sample is skipped, and the rest of its batch is still read. Metrics, labels and scopes
that this release does not know are ignored, because they may come from a newer agent.
"""

import math
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.names import clean_name
from tailgauge.model.telemetry.samples import (
    MAX_INTERVAL_MS,
    MetricMatrix,
    Samples,
    Series,
    SeriesKey,
    merge_series,
)
from tailgauge.model.telemetry.skips import Skip
from tailgauge.model.times import PLAUSIBLE_TIMES, TimeRange
from tailgauge_agent.shared.errors import BadPayloadError
from tailgauge_agent.shared.otlp.limits import build_limit_error
from tailgauge_agent.shared.protocol import (
    BATCH_VERSION,
    BUCKET_METRICS,
    LABELS_BY_SCOPE,
    LATENCY_METRICS,
    LATENCY_SCOPE,
    LIST_LABELS,
    MAX_LIST_LABEL_CHARACTERS,
    METRICS,
    parse_edges,
)

# Reasons for a `Skip`. Users see them as keys of a summary's `skipped`.
BAD_SERIES = "sample in a malformed series"
UNKNOWN_SCOPE = "series of an unknown scope"
BAD_TIME = "sample with a missing or implausible time"

MAX_SERIES_IN_A_BATCH = 20_000  # For batches that are sent to the collector. Files have no limit.

# A value up to this multiple of its metric's maximum is clamped instead of dropped. Counters and clocks are
# read a moment apart, so a ratio that is really 1 can come out slightly above it.
_MAX_OVERSHOOT_RATIO = 1.01
_MAX_MAGNITUDE = 1e30  # A JSON integer can be too large for a float.


def validate_batch(batch: object) -> dict[str, Any]:
    """Returns the batch, or raises BadPayloadError for an error that makes all of it unusable."""
    if not isinstance(batch, dict):
        raise BadPayloadError("a batch of samples must be a JSON object")
    version = batch.get("version")
    if version != BATCH_VERSION or version is True:  # In Python, True equals 1.
        raise BadPayloadError(f"'version' is {version!r:.40}; this release reads version {BATCH_VERSION}")
    if not _parse_name(batch.get("node")):
        raise BadPayloadError("'node' must be the node's name")
    if not isinstance(batch.get("series"), list):
        raise BadPayloadError("'series' must be a list")
    return batch


def check_series_count(document: object) -> None:
    """Raises if this is not a batch, or has more series than the collector accepts at once."""
    if len(validate_batch(document)["series"]) > MAX_SERIES_IN_A_BATCH:
        raise build_limit_error("series", MAX_SERIES_IN_A_BATCH)


class SampleBatchReader:
    """Accumulates batches. Call `read` for each, and then `build_series`."""

    def __init__(self, plausible_times: TimeRange = PLAUSIBLE_TIMES) -> None:
        """Samples with a time outside `plausible_times` are skipped."""
        self.skips: list[Skip] = []
        self.impossible_fields: Counter[str] = Counter()  # How many values of each metric became unknown.
        self._plausible_times = plausible_times
        self._series_parts: list[Series] = []

    def read(self, document: object) -> None:
        """Adds one batch. Raises BadPayloadError only if the whole batch is unusable."""
        batch = validate_batch(document)
        node = clean_name(str(batch["node"]))
        for position, entry in enumerate(batch["series"], 1):
            subject = f"series {position} of {node}"
            try:
                self._read_series(entry, node, batch.get("interval_ms"), subject)
            except BadPayloadError as error:
                times = entry.get("time_unix_ms") if isinstance(entry, dict) else None
                lost_samples = len(times) if isinstance(times, list) else 0
                self.skips += [Skip(BAD_SERIES, f"{subject}: {error}")] * max(lost_samples, 1)

    def build_series(self) -> list[Series]:
        """Returns one series for each GPU, process or other thing that was sampled, in the order of time."""
        return merge_series(self._series_parts)

    def _read_series(self, entry: object, node: str, batch_interval_ms: object, subject: str) -> None:
        """Adds one entry of a batch's `series`. Raises BadPayloadError if it is malformed."""
        if not isinstance(entry, dict):
            raise BadPayloadError("it must be an object")
        scope = _parse_name(entry.get("scope"))
        series_id = _parse_name(entry.get("id"))
        if not scope or not series_id:
            raise BadPayloadError("it needs a 'scope' and an 'id'")
        if scope not in LABELS_BY_SCOPE:
            self.skips.append(Skip(UNKNOWN_SCOPE, subject, is_rejected=False))
            return

        interval_ms = batch_interval_ms if entry.get("interval_ms") is None else entry["interval_ms"]
        if not isinstance(interval_ms, int | float) or not 1 <= interval_ms <= MAX_INTERVAL_MS:
            raise BadPayloadError(f"'interval_ms' must be from 1 to {MAX_INTERVAL_MS}")
        times = entry.get("time_unix_ms")
        columns = entry.get("values") or {}
        if not isinstance(times, list) or not isinstance(columns, dict):
            raise BadPayloadError("'time_unix_ms' must be a list and 'values' an object")

        intervals_ms = _parse_intervals(entry.get("covered_ms"), round(interval_ms), len(times))
        known_columns = {
            name: column
            for name, column in columns.items()
            if name in METRICS and scope in METRICS[name].scopes and column is not None
        }
        labels = _parse_labels(entry.get("labels"), scope)
        matrix = self._build_matrix(known_columns, len(times))
        if scope == LATENCY_SCOPE:
            _check_histogram(labels, matrix)
            _void_damaged_histograms(known_columns, matrix)
        times_ms = _to_floats(times)
        earliest_ms = self._plausible_times.start_us / 1000
        latest_ms = self._plausible_times.end_us / 1000
        is_plausible = (times_ms >= earliest_ms) & (times_ms < latest_ms)
        sample_count = int(np.count_nonzero(is_plausible))
        if sample_count < len(times):
            self.skips += [Skip(BAD_TIME, subject)] * (len(times) - sample_count)
            times_ms = times_ms[is_plausible]
            intervals_ms = intervals_ms[is_plausible]
            matrix = MetricMatrix(matrix.names, matrix.rows[:, is_plausible])
        if sample_count:
            samples = Samples(times_ms.astype(np.int64), intervals_ms, matrix)
            key = SeriesKey(node, scope, series_id, labels.get("gpu"))
            self._series_parts.append(Series(key, labels, samples))

    def _build_matrix(self, columns: dict[str, Any], sample_count: int) -> MetricMatrix:
        """Returns the values with a row for each metric, and NaN wherever one is null or impossible."""
        for name, column in columns.items():
            if not isinstance(column, list) or len(column) != sample_count:
                raise BadPayloadError(f"'{name}' must be a list as long as 'time_unix_ms' ({sample_count})")
        # All metrics are converted and checked in one NumPy call each, because ingest does this per series.
        names = tuple(columns)
        cells = list(chain.from_iterable(columns.values()))
        values = _to_floats(cells).reshape(len(names), sample_count)
        minimums, maximums = _get_metric_bounds(names)
        is_possible = (values >= minimums) & (values <= maximums * _MAX_OVERSHOOT_RATIO)

        # A null is an honest "unknown". Only the other unknown values are worth a warning.
        unknown_count = is_possible.size - np.count_nonzero(is_possible)
        if unknown_count and unknown_count > cells.count(None):
            for name, possible_count in zip(names, is_possible.sum(axis=1).tolist(), strict=True):
                impossible_count = sample_count - possible_count - columns[name].count(None)
                if impossible_count:
                    self.impossible_fields[name] += impossible_count
        clamped_values = np.where(is_possible, np.minimum(values, maximums), np.nan)
        return MetricMatrix(names, clamped_values.astype(np.float32))


@lru_cache(maxsize=1024)
def _get_metric_bounds(names: tuple[str, ...]) -> tuple[Floats, Floats]:
    """Returns the minimums and maximums of these metrics, as columns that broadcast over a matrix's rows."""
    minimums = np.array([METRICS[name].minimum for name in names], float)
    maximums = np.array([METRICS[name].maximum for name in names], float)
    return minimums[:, None], maximums[:, None]


def _parse_intervals(covered_ms: object, interval_ms: int, sample_count: int) -> Ints:
    """Returns the time that each sample covers, which is the series' interval unless it has `covered_ms`."""
    if covered_ms is None:
        return np.full(sample_count, interval_ms)
    if isinstance(covered_ms, list) and len(covered_ms) == sample_count:
        intervals_ms = _to_floats(covered_ms)
        if np.all((intervals_ms >= 1) & (intervals_ms <= MAX_INTERVAL_MS)):
            return intervals_ms.round().astype(np.int64)
    raise BadPayloadError(f"'covered_ms' must have a number from 1 to {MAX_INTERVAL_MS} for each time")


def _to_floats(cells: list[Any]) -> Floats:
    """Converts JSON values to floats. Whatever is not a number becomes NaN."""
    if {*map(type, cells)} <= {int, float, NoneType}:  # The usual case, which NumPy converts by itself.
        with suppress(OverflowError):
            return np.array(cells, float)
    numbers = [
        cell if type(cell) in (int, float) and abs(cell) < _MAX_MAGNITUDE else math.nan for cell in cells
    ]
    return np.array(numbers, float)


def _parse_labels(raw_labels: object, scope: str) -> dict[str, str]:
    """Returns those labels of a series that its scope has."""
    if not isinstance(raw_labels, dict):
        return {}
    labels = {}
    for name in LABELS_BY_SCOPE[scope]:
        parse = _parse_list if name in LIST_LABELS else _parse_name
        if name in raw_labels and (text := parse(raw_labels[name])):
            labels[name] = text
    return labels


def _parse_list(value: object) -> str | None:
    """Returns a label that holds a list, or None if it cannot be stored as it is."""
    is_storable = isinstance(value, str) and len(value) <= MAX_LIST_LABEL_CHARACTERS and value.isprintable()
    return str(value) if is_storable else None


def _check_histogram(labels: dict[str, str], matrix: MetricMatrix) -> None:
    """Raises BadPayloadError unless the labels say what each bucket of a `latency` series holds."""
    if labels.get("metric") not in LATENCY_METRICS:
        raise BadPayloadError(f"its label 'metric' must be one of {', '.join(LATENCY_METRICS)}")
    try:
        edge_count = len(parse_edges(labels.get("edges_seconds", "")))
    except ValueError:
        raise BadPayloadError(
            f"its label 'edges_seconds' must be 1 to {len(BUCKET_METRICS) - 1} ascending numbers"
        ) from None
    if surplus := set(matrix.names).intersection(BUCKET_METRICS[edge_count + 1 :]):
        raise BadPayloadError(f"it has '{min(surplus)}', but its edges make only {edge_count + 1} buckets")


def _void_damaged_histograms(columns: dict[str, Any], matrix: MetricMatrix) -> None:
    """Makes a sample wholly unknown if one of its counts was impossible, which would else read as zero."""
    is_given = np.array([[cell is not None for cell in column] for column in columns.values()], bool)
    is_damaged = is_given.reshape(matrix.rows.shape) & np.isnan(matrix.rows)
    matrix.rows[:, is_damaged.any(axis=0)] = np.nan


def _parse_name(value: object) -> str | None:
    """Returns a JSON string, integer or boolean as text that is safe to store, and None for anything else."""
    if isinstance(value, bool):
        return str(value).lower()
    return clean_name(str(value)) if isinstance(value, str | int) else None
