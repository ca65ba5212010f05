"""Samples: the readings of GPU, host, process and engine counters over time.

Unlike in Prometheus, a series holds all the metrics of one thing, such as one GPU, at shared timestamps.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.times import TimeRange

MAX_INTERVAL_MS = 3_600_000  # The longest time that one sample may cover.


class SeriesKey(NamedTuple):
    """Identifies the thing that a series measures. Its hash is stored, so the fields must not change."""

    node: str
    scope: str  # "gpu", "host", "process" or "engine".
    id: str  # Which one of that scope on the node, such as a GPU's UUID.
    gpu: str | None  # Set for a process, which has one series for each GPU that it uses.


class MetricMatrix(Mapping[str, NDArray[np.float32]]):
    """Maps metric names to their values, which are the rows of one two-dimensional array.

    Slicing or concatenating all the metrics then takes one NumPy call instead of one for each.
    """

    def __init__(self, names: tuple[str, ...], rows: NDArray[np.float32]) -> None:
        self.names = names
        self.rows = rows

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        row: NDArray[np.float32] = self.rows[_index_names(self.names)[name]]
        return row

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@lru_cache(maxsize=4096)
def _index_names(names: tuple[str, ...]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


@dataclass(frozen=True, eq=False)
class Samples:
    """The values of several metrics at a list of times. NaN means unknown.

    Each value covers the interval that ends at its time. Indexing with a mask or slice selects times.
    """

    time_unix_ms: Ints
    interval_ms: Ints
    values: Mapping[str, NDArray[np.float32]]  # By metric name.

    def __len__(self) -> int:
        return len(self.time_unix_ms)

    def __getitem__(self, selection: Mask | slice) -> "Samples":
        matrix = self.matrix
        values = MetricMatrix(matrix.names, matrix.rows[:, selection])
        return Samples(self.time_unix_ms[selection], self.interval_ms[selection], values)

    def find_usual_interval_ms(self, metric: str) -> float:
        """Returns the median time that a metric's values cover, or 0 if it has none.

        It can differ between the metrics of one GPU, if some come from NVML and others from dcgm-exporter.
        """
        intervals_ms = self.interval_ms[~np.isnan(self.values[metric])] if metric in self.values else ()
        return float(np.median(intervals_ms)) if len(intervals_ms) else 0

    @property
    def matrix(self) -> MetricMatrix:
        """The values as one array."""
        if isinstance(self.values, MetricMatrix):
            return self.values
        rows = np.array(list(self.values.values()), np.float32).reshape(len(self.values), len(self))
        return MetricMatrix(tuple(self.values), rows)


@dataclass(frozen=True, eq=False)
class Series:
    """The samples of one GPU, host, process or engine, with the labels that describe it."""

    key: SeriesKey
    labels: Mapping[str, str]
    samples: Samples

    @property
    def time_range(self) -> TimeRange:
        """The time from the start of the first sample's interval to the last sample. There must be one."""
        times_ms = self.samples.time_unix_ms
        start_ms = int(times_ms[0] - self.samples.interval_ms[0])
        return TimeRange(start_ms * 1000, int(times_ms[-1]) * 1000)

    def clip_to(self, time_range: TimeRange) -> "Series":
        """Returns the series with only the samples whose intervals overlap the range, which may be none."""
        ends_us = self.samples.time_unix_ms * 1000
        starts_us = ends_us - self.samples.interval_ms * 1000
        is_overlapping = (ends_us > time_range.start_us) & (starts_us < time_range.end_us)
        return self if is_overlapping.all() else replace(self, samples=self.samples[is_overlapping])


class SeriesInfo(NamedTuple):
    """What is known about a stored series without reading its samples."""

    key: SeriesKey
    labels: Mapping[str, str]
    last_unix_us: int  # The time of its latest sample.
    pauses: Sequence[TimeRange]  # The periods without samples between its first sample and its last.


class SeriesExtent(NamedTuple):
    """Where and when a series had samples."""

    node: str
    scope: str
    time_range: TimeRange


class SamplesReply(BaseModel):
    """The response to a batch of samples: how many were stored, and what was wrong with the others."""

    stored: int
    duplicates: int
    rejected: int
    problems: list[str]


def drop_failed_scrapes(series: Series) -> Series:
    """Returns the series without the samples that say only that its engine could not be scraped."""
    if "engine_up" not in series.samples.values:
        return series
    return replace(series, samples=series.samples[series.samples.values["engine_up"] != 0])


def concatenate_samples(parts: Sequence[Samples]) -> Samples:
    """Appends samples to each other in the given order. A metric is NaN in the parts that lack it."""
    if len(parts) == 1:
        return parts[0]
    times_ms = np.concatenate([part.time_unix_ms for part in parts])
    intervals_ms = np.concatenate([part.interval_ms for part in parts])
    return Samples(times_ms, intervals_ms, _concatenate_matrices([part.matrix for part in parts]))


def _concatenate_matrices(matrices: Sequence[MetricMatrix]) -> MetricMatrix:
    # A layout is a matrix's tuple of metric names. Usually all the matrices have the same one.
    layouts = dict.fromkeys(matrix.names for matrix in matrices)
    all_names = tuple(dict.fromkeys(name for layout in layouts for name in layout))
    if len(layouts) == 1:
        return MetricMatrix(all_names, np.concatenate([matrix.rows for matrix in matrices], axis=1))

    sample_count = sum(matrix.rows.shape[1] for matrix in matrices)
    rows = np.full((len(all_names), sample_count), np.nan, np.float32)
    target_rows = {layout: np.array([all_names.index(name) for name in layout], int) for layout in layouts}
    start = 0
    for matrix in matrices:
        end = start + matrix.rows.shape[1]
        rows[target_rows[matrix.names], start:end] = matrix.rows
        start = end
    return MetricMatrix(all_names, rows)


def merge_samples(parts: Sequence[Samples]) -> Samples:
    """Combines samples into one for each distinct time, in order.

    Where parts share a time, the first known value of each metric wins. So sending samples again changes
    nothing.
    """
    combined = concatenate_samples(parts)
    if (combined.time_unix_ms[1:] > combined.time_unix_ms[:-1]).all():
        return combined
    times_ms, first_at_each_time, time_indexes = np.unique(
        combined.time_unix_ms, return_index=True, return_inverse=True
    )
    merged_values = {}
    for name, values in combined.values.items():
        is_known = ~np.isnan(values)
        known_time_indexes, first_known = np.unique(time_indexes[is_known], return_index=True)
        merged_values[name] = np.full(len(times_ms), np.nan, np.float32)
        merged_values[name][known_time_indexes] = values[is_known][first_known]
    return Samples(times_ms, combined.interval_ms[first_at_each_time], merged_values)


def merge_series(parts: Iterable[Series]) -> list[Series]:
    """Combines the series that have the same key.

    The labels of the latest samples win, because an agent finds out which deployment a process belongs to
    only some time after the process has started.
    """
    parts_by_key: dict[SeriesKey, list[Series]] = {}
    for part in parts:
        parts_by_key.setdefault(part.key, []).append(part)
    merged = []
    for key, key_parts in parts_by_key.items():
        oldest_first = key_parts
        if len(key_parts) > 1:
            oldest_first = sorted(key_parts, key=lambda part: part.samples.time_unix_ms.max())
        labels = {name: value for part in oldest_first for name, value in part.labels.items()}
        merged.append(Series(key, labels, merge_samples([part.samples for part in key_parts])))
    return merged
