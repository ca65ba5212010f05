"""Counter readings over time, from one source on one node."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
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


class Table(Mapping[str, NDArray[np.float32]]):
    """Metrics as the rows of one array, which is cut and joined in one step."""

    def __init__(self, names: tuple[str, ...], rows: NDArray[np.float32]) -> None:
        self.names, self.rows = names, rows

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        row: NDArray[np.float32] = self.rows[_places(self.names)[name]]
        return row

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@lru_cache(maxsize=4096)
def _places(names: tuple[str, ...]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


@dataclass(frozen=True, eq=False)
class Samples:
    """Each value covers the `interval_ms` that end at its time. NaN is unknown."""

    time_unix_ms: Ints
    interval_ms: Ints
    values: Mapping[str, NDArray[np.float32]]

    def __len__(self) -> int:
        return len(self.time_unix_ms)

    def __getitem__(self, rows: Mask | slice) -> "Samples":
        table = self.table
        return Samples(
            self.time_unix_ms[rows], self.interval_ms[rows], Table(table.names, table.rows[:, rows])
        )

    @property
    def table(self) -> Table:
        if isinstance(self.values, Table):
            return self.values
        rows = np.array(list(self.values.values()), np.float32).reshape(len(self.values), len(self))
        return Table(tuple(self.values), rows)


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
    pauses: Sequence[Range]  # Between its first sample and its last.


def concatenated(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    tables = [part.table for part in parts]
    kinds = dict.fromkeys(table.names for table in tables)
    names = tuple(dict.fromkeys(name for kind in kinds for name in kind))
    times_ms = np.concatenate([part.time_unix_ms for part in parts])
    if len(kinds) == 1:
        rows = np.concatenate([table.rows for table in tables], axis=1)
    else:
        rows, start = np.full((len(names), len(times_ms)), np.nan, np.float32), 0
        places = {kind: np.array([names.index(name) for name in kind], int) for kind in kinds}
        for table in tables:
            rows[places[table.names], start : (start := start + table.rows.shape[1])] = table.rows
    return Samples(times_ms, np.concatenate([part.interval_ms for part in parts]), Table(names, rows))


def merge_samples(parts: Sequence[Samples]) -> Samples:
    """One row per time, in order. The first known value wins, so a replay changes nothing."""
    whole = concatenated(parts)
    if (whole.time_unix_ms[1:] > whole.time_unix_ms[:-1]).all():
        return whole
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
        in_order = sorted(same, key=lambda part: part.samples.time_unix_ms.max()) if same[1:] else same
        labels = {name: value for part in in_order for name, value in part.labels.items()}
        merged.append(replace(same[0], labels=labels, samples=merge_samples([part.samples for part in same])))
    return merged
