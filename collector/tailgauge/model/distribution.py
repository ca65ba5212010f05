"""Latency distributions: exact values, or the protocol's log histogram."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge_agent.protocol import HISTOGRAM_ERROR, HISTOGRAM_GROWTH, HISTOGRAM_ZERO_BUCKET

_ENTRY = np.dtype([("bucket", "<i2"), ("count", "<u4")])  # protocol.HISTOGRAM_ENTRY
_MAX_ENTRY_COUNT = 2**32 - 1
_LAST_BUCKET = math.ceil(math.log(24 * 3600, HISTOGRAM_GROWTH))

Values = bytes | Floats  # A histogram, or exact.


@dataclass(frozen=True)
class Distribution:
    """Values in any order, each with the number of times it occurred."""

    values: Floats
    counts: Ints

    @classmethod
    def exact(cls, values: Floats) -> "Distribution":
        known = values[~np.isnan(values)]
        return cls(known, np.ones(len(known), np.int64))

    @classmethod
    def from_histogram(cls, histogram: bytes) -> "Distribution":
        buckets, counts = _totals(histogram)
        return cls(_values_of(buckets), counts)

    @classmethod
    def from_histograms(cls, histograms: Sequence[bytes]) -> list["Distribution"]:
        """One for each, all in one pass."""
        entries = np.frombuffer(b"".join(histograms), _ENTRY)
        buckets = entries["bucket"].astype(np.int64)
        lowest, highest = (int(buckets.min()), int(buckets.max())) if len(buckets) else (0, 0)
        width = highest - lowest + 1
        offsets = np.arange(len(histograms) + 1) * width
        sizes = [len(one) // _ENTRY.itemsize for one in histograms]
        totals = np.bincount(buckets + (offsets[:-1] - lowest).repeat(sizes), weights=entries["count"])
        used = np.flatnonzero(totals > 0)
        values, counts = (
            _values_of(np.arange(lowest, highest + 1))[used % width],
            totals[used].astype(np.int64),
        )
        edges = np.searchsorted(used, offsets).tolist()
        return [cls(values[start:end], counts[start:end]) for start, end in pairwise(edges)]

    @classmethod
    def of(cls, parts: Iterable[Values | None]) -> "Distribution":
        known = [part for part in parts if isinstance(part, bytes | np.ndarray)]
        exact = np.concatenate([np.empty(0), *(part for part in known if not isinstance(part, bytes))])
        histogram = b"".join(part for part in known if isinstance(part, bytes))
        return cls.merged([cls.exact(exact), cls.from_histogram(histogram)])

    @classmethod
    def merged(cls, parts: Sequence["Distribution"]) -> "Distribution":
        values = np.concatenate([np.empty(0), *(part.values for part in parts)])
        return cls(values, np.concatenate([np.empty(0, np.int64), *(part.counts for part in parts)]))

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def count_up_to(self, limit: float) -> int:
        return int(self.counts[self.values <= limit].sum())

    def percentiles(self, percents: Sequence[float]) -> list[float]:
        """Linear interpolation between ranks, as NumPy does it. There must be a value."""
        found: list[float] = percentiles_of_each([self], percents)[0].tolist()
        return found


def percentiles_of_each(distributions: Sequence[Distribution], percents: Sequence[float]) -> Floats:
    """A row for each, all in one pass. Each must have a value."""
    if not distributions:
        return np.empty((0, len(percents)))
    whole, edges = (
        Distribution.merged(distributions),
        np.cumsum([0, *(len(one.values) for one in distributions)]),
    )
    values, counts = whole.values, whole.counts
    # Those from histograms are in order already.
    falls = np.flatnonzero(values[1:] < values[:-1]) + 1
    owners = np.searchsorted(edges, falls, "right") - 1
    for owner in np.unique(owners[falls != edges[owners]]).tolist():
        own = slice(edges[owner], edges[owner + 1])
        order = np.argsort(values[own])
        values[own], counts[own] = values[own][order], counts[own][order]
    ends = np.cumsum(counts)
    before = np.append(0, ends)[edges][:, np.newaxis]
    ranks = np.asarray(percents) / 100 * (np.diff(before, axis=0) - 1)
    below, above = (
        values[np.searchsorted(ends, before[:-1] + rank.astype(np.int64), "right")]
        for rank in (np.floor(ranks), np.ceil(ranks))
    )
    found: Floats = below + (above - below) * (ranks % 1)
    return found


def histogram_of(seconds: Floats) -> bytes:
    return histograms_of(seconds, np.zeros(len(seconds), np.int64), 1)[0]


def histograms_of(seconds: Floats, group_of: Ints, groups: int) -> list[bytes]:
    """One for each group, all in one pass."""
    known = ~np.isnan(seconds)
    buckets = np.ceil(np.log(np.maximum(seconds[known], 1e-12)) / np.log(HISTOGRAM_GROWTH))
    places = np.maximum(buckets.astype(np.int64) - HISTOGRAM_ZERO_BUCKET, 0)
    keys, counts = np.unique(group_of[known] << 16 | places, return_counts=True)
    whole = _encode((keys & 0xFFFF) + HISTOGRAM_ZERO_BUCKET, counts)
    edges = np.searchsorted(keys >> 16, np.arange(groups + 1)) * _ENTRY.itemsize
    return [whole[start:end] for start, end in pairwise(edges.tolist())]


def is_histogram(given: bytes) -> bool:
    if not given or len(given) % _ENTRY.itemsize:
        return False
    entries = np.frombuffer(given, _ENTRY)
    in_range = entries["bucket"].min() >= HISTOGRAM_ZERO_BUCKET and entries["bucket"].max() <= _LAST_BUCKET
    return bool(in_range and entries["count"].all())


def count_of(values: Values) -> int:
    return int(np.frombuffer(values, _ENTRY)["count"].sum()) if isinstance(values, bytes) else len(values)


def highest_bucket(histogram: bytes) -> int:
    return int(np.frombuffer(histogram, _ENTRY)["bucket"].max())


def as_histogram(values: Values) -> bytes:
    return values if isinstance(values, bytes) else histogram_of(values)


def merge_histograms(histograms: Sequence[bytes]) -> bytes:
    filled = [one for one in histograms if one]
    return _encode(*_totals(b"".join(filled))) if len(filled) > 1 else b"".join(filled)


def _values_of(buckets: Ints) -> Floats:
    values = HISTOGRAM_GROWTH ** buckets.astype(float) * (1 - HISTOGRAM_ERROR)
    return np.where(buckets == HISTOGRAM_ZERO_BUCKET, 0.0, values)


def _totals(histogram: bytes) -> tuple[Ints, Ints]:
    entries = np.frombuffer(histogram, _ENTRY)
    buckets = entries["bucket"].astype(np.int64)
    lowest = int(buckets.min()) if len(buckets) else 0
    buckets -= lowest
    totals = np.bincount(buckets, weights=entries["count"].astype(float))
    used = np.flatnonzero(totals)
    return used + lowest, totals[used].astype(np.int64)


def _encode(buckets: Ints, counts: Ints) -> bytes:
    entries = np.empty(len(buckets), _ENTRY)
    entries["bucket"], entries["count"] = buckets, np.minimum(counts, _MAX_ENTRY_COUNT)
    rest = counts > _MAX_ENTRY_COUNT
    return entries.tobytes() + (
        _encode(buckets[rest], counts[rest] - _MAX_ENTRY_COUNT) if rest.any() else b""
    )
