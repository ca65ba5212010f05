"""Counter readings over time, from one source on one node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.times import Range

MAX_INTERVAL_MS = 3_600_000


class SeriesKey(NamedTuple):
    node: str
    scope: str
    id: str
    gpu: str | None  # Set for a process, which has one series per GPU.


@dataclass(frozen=True, eq=False)
class Samples:
    """Each value covers the `interval_ms` that end at its time. NaN is unknown."""

    time_unix_ms: Ints
    interval_ms: Ints
    values: Mapping[str, NDArray[np.float32]]

    def __len__(self) -> int:
        return len(self.time_unix_ms)

    def __getitem__(self, rows: Mask | slice) -> "Samples":
        values = {name: column[rows] for name, column in self.values.items()}
        return Samples(self.time_unix_ms[rows], self.interval_ms[rows], values)


@dataclass(frozen=True, eq=False)
class Series:
    key: SeriesKey
    labels: Mapping[str, str]
    samples: Samples

    def within(self, span: Range) -> "Series":
        """With the samples, perhaps none, that cover some of the range."""
        ends_us = self.samples.time_unix_ms * 1000
        inside = (ends_us > span.start_us) & (ends_us - self.samples.interval_ms * 1000 < span.end_us)
        return self if inside.all() else replace(self, samples=self.samples[inside])

    @property
    def lifetime(self) -> Range:
        times_ms = self.samples.time_unix_ms
        return Range(int(times_ms[0] - self.samples.interval_ms[0]) * 1000, int(times_ms[-1]) * 1000)


class KnownSeries(NamedTuple):
    key: SeriesKey
    labels: Mapping[str, str]
    last_unix_us: int


def concatenated(parts: Sequence[Samples]) -> Samples:
    values = {
        name: np.concatenate(
            [
                part.values[name] if name in part.values else np.full(len(part), np.nan, np.float32)
                for part in parts
            ]
        )
        for name in dict.fromkeys(name for part in parts for name in part.values)
    }
    times_ms = np.concatenate([part.time_unix_ms for part in parts])
    return Samples(times_ms, np.concatenate([part.interval_ms for part in parts]), values)


def merge_samples(parts: Sequence[Samples]) -> Samples:
    """One row per time, in order. The first known value wins, so a replay changes nothing."""
    whole = concatenated(parts)
    times, first, rows = np.unique(whole.time_unix_ms, return_index=True, return_inverse=True)
    values = {}
    for name, column in whole.values.items():
        known = ~np.isnan(column)
        known_rows, first_known = np.unique(rows[known], return_index=True)
        values[name] = np.full(len(times), np.nan, np.float32)
        values[name][known_rows] = column[known][first_known]
    return Samples(times, whole.interval_ms[first], values)


def merge_series(parts: Iterable[Series]) -> list[Series]:
    """One series per key. Later labels win, because an agent learns whose a process is after it starts."""
    by_key: dict[SeriesKey, list[Series]] = {}
    for part in parts:
        by_key.setdefault(part.key, []).append(part)
    merged = []
    for same in by_key.values():
        in_order = sorted(same, key=lambda part: part.samples.time_unix_ms.max())
        labels = {name: value for part in in_order for name, value in part.labels.items()}
        merged.append(replace(same[0], labels=labels, samples=merge_samples([part.samples for part in same])))
    return merged
