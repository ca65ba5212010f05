"""Histograms with an engine's coarse buckets, and the bounds that they put on percentiles and counts.

Nothing is known about where in its bucket a value lies, so nothing here interpolates. Each bucket carries its
own two edges, which lets histograms with different edges be added without losing anything. An exact value is
a bucket without width, and a value of which only the mean is known is in a bucket without limits.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT
from tailgauge.model.slo.status import Verdict
from tailgauge.model.telemetry.histograms import Distribution

# This layout is stored. A bucket holds the values above `lower`, up to and including `upper`, in seconds.
_ENTRY = np.dtype([("lower", "<f8"), ("upper", "<f8"), ("count", "<i8")])
# Limits and ratios are rounded to this, so that one at an edge does not miss it by a rounding error.
_DECIMALS = 9


class Bounds(BaseModel):
    """The least and the most that a figure can be."""

    lower: float
    upper: float | None  # None if there is no limit.

    @property
    def is_exact(self) -> bool:
        return self.lower == self.upper


class CountBounds(NamedTuple):
    """The fewest and the most values that can be within a limit."""

    lower: int
    upper: int


class BoundedPercentiles(BaseModel):
    """A latency in seconds, as far as buckets tell it: an exact count and mean, and bounds on percentiles."""

    count: int
    mean: float
    p50: Bounds
    p90: Bounds
    p95: Bounds
    p99: Bounds

    @property
    def min_p99(self) -> float:
        return self.p99.lower

    @property
    def max_p99(self) -> float:
        return math.inf if self.p99.upper is None else self.p99.upper

    @property
    def has_bounds(self) -> bool:
        """Whether anything is known of it apart from its count and its mean."""
        return bool(self.p99.lower or self.p50.upper is not None)

    @property
    def tail_ratio(self) -> Bounds:
        """The bounds on P99 divided by P50."""
        lower = self.p99.lower / self.p50.upper if self.p50.upper else 1
        upper = self.p99.upper / self.p50.lower if self.p99.upper and self.p50.lower else None
        return Bounds(lower=max(round(lower, _DECIMALS), 1), upper=upper and round(upper, _DECIMALS))

    def evaluate_tail_ratio(self, limit: float) -> Verdict:
        """Returns the verdict on which both bounds agree, or else `TOO_LITTLE_DATA`."""
        ratio = self.tail_ratio
        if self.count < MIN_VALUES_FOR_VERDICT:
            return Verdict.TOO_LITTLE_DATA
        if ratio.lower > limit:
            return Verdict.BREACHED
        return Verdict.MET if ratio.upper and ratio.upper <= limit else Verdict.TOO_LITTLE_DATA


class BucketHistogram(NamedTuple):
    """Buckets that are not empty, and the sum of their values.

    A bucket may occur more than once, so concatenating the entries of two histograms adds them.
    """

    entries: bytes = b""
    sum_seconds: float = 0

    def __bool__(self) -> bool:
        return bool(self.entries)

    @classmethod
    def from_buckets(
        cls, lowers: ArrayLike, uppers: ArrayLike, counts: ArrayLike, sum_seconds: float
    ) -> "BucketHistogram":
        """Builds a histogram from the two edges and the count of each bucket."""
        entries = np.empty(np.shape(counts), _ENTRY)
        entries["lower"], entries["upper"], entries["count"] = lowers, uppers, counts
        entries = entries[entries["count"] > 0]
        return cls(entries.tobytes(), float(sum_seconds) if len(entries) else 0)

    @classmethod
    def from_edges(cls, edges: Sequence[float], counts: ArrayLike, sum_seconds: float) -> "BucketHistogram":
        """Builds a histogram from finite upper edges. `counts` has one more entry, for the values above."""
        return cls.from_buckets([0, *edges], [*edges, math.inf], counts, sum_seconds)

    @classmethod
    def from_distribution(cls, distribution: Distribution) -> "BucketHistogram":
        """Builds a histogram of the latencies that spans gave, each of which is a bucket without width."""
        values, counts = distribution.values, distribution.counts
        return cls.from_buckets(values, values, counts, float(values @ counts))

    @classmethod
    def add_up(cls, histograms: Iterable["BucketHistogram"]) -> "BucketHistogram":
        """Adds histograms, whatever their edges, and combines the entries of each bucket."""
        parts = list(histograms)
        entries = np.frombuffer(b"".join(part.entries for part in parts), _ENTRY)
        if not len(entries):
            return cls()
        entries = entries[np.lexsort((entries["upper"], entries["lower"]))]
        lowers, uppers = entries["lower"], entries["upper"]
        starts = np.flatnonzero(np.append(True, (lowers[1:] != lowers[:-1]) | (uppers[1:] != uppers[:-1])))
        counts = np.add.reduceat(entries["count"], starts)
        total_seconds = math.fsum(part.sum_seconds for part in parts)
        return cls.from_buckets(lowers[starts], uppers[starts], counts, total_seconds)

    @property
    def value_count(self) -> int:
        return int(np.frombuffer(self.entries, _ENTRY)["count"].sum())

    @property
    def mean_seconds(self) -> float | None:
        return self.sum_seconds / self.value_count if self else None

    @property
    def edges_seconds(self) -> list[float]:
        """The finite edges above zero of the buckets that have a width, in ascending order."""
        entries = np.frombuffer(self.entries, _ENTRY)
        entries = entries[entries["lower"] < entries["upper"]]
        return [
            edge for edge in np.union1d(entries["lower"], entries["upper"]).tolist() if 0 < edge < math.inf
        ]

    @property
    def shared_edges_seconds(self) -> list[float]:
        """Those of the edges that lie within no bucket, so that the count up to each is exact."""
        return [edge for edge in self.edges_seconds if len(set(self.count_up_to(edge))) == 1]

    def count_up_to(self, limit_seconds: float) -> CountBounds:
        """Bounds the number of values at or below a limit. The two agree if no bucket spans the limit."""
        entries = np.frombuffer(self.entries, _ENTRY)
        limit_seconds = round(limit_seconds, _DECIMALS)
        is_surely_within = entries["upper"].round(_DECIMALS) <= limit_seconds
        may_be_within = is_surely_within | (entries["lower"].round(_DECIMALS) < limit_seconds)
        counts = entries["count"]
        return CountBounds(int(counts[is_surely_within].sum()), int(counts[may_be_within].sum()))

    def bound_percentiles(self, percents: Sequence[float]) -> list[Bounds]:
        """Bounds percentiles, however they are interpolated between ranks. It must not be empty."""
        entries = np.frombuffer(self.entries, _ENTRY)
        ranks = (np.asarray(percents) / 100 * (self.value_count - 1)).round(_DECIMALS)

        def find_edges(side: str, whole_ranks: ArrayLike) -> list[float]:
            ordered = entries[np.argsort(entries[side])]
            indexes = np.searchsorted(np.cumsum(ordered["count"]), whole_ranks, "right")
            edges: list[float] = ordered[side][indexes].tolist()
            return edges

        pairs = zip(find_edges("lower", np.floor(ranks)), find_edges("upper", np.ceil(ranks)), strict=True)
        return [Bounds(lower=lower, upper=upper if upper < math.inf else None) for lower, upper in pairs]

    def summarize(self) -> BoundedPercentiles | None:
        """Returns the count, the mean and the usual percentiles, or None if it is empty."""
        if not self:
            return None
        count = self.value_count
        p50, p90, p95, p99 = self.bound_percentiles([50, 90, 95, 99])
        return BoundedPercentiles(
            count=count, mean=self.sum_seconds / count, p50=p50, p90=p90, p95=p95, p99=p99
        )

    def scale(self, factor: float) -> "BucketHistogram":
        """Returns a histogram of the same shape, with `factor` times as many values in whole numbers."""
        if factor == 1 or not self:
            return self
        entries = np.frombuffer(self.entries, _ENTRY)
        # Rounding the running total keeps the error of the whole count under one.
        counts = np.diff(np.rint(np.cumsum(entries["count"]) * factor), prepend=0)
        sum_seconds = self.sum_seconds * counts.sum() / self.value_count
        return self.from_buckets(entries["lower"], entries["upper"], counts, sum_seconds)

    def split(self, ratio: float) -> tuple["BucketHistogram", "BucketHistogram"]:
        """Returns a share of the values and the rest of them, which add up to this histogram."""
        entries = np.frombuffer(self.entries, _ENTRY)
        share = self.scale(ratio)
        rest = entries["count"] - np.diff(np.rint(np.cumsum(entries["count"]) * ratio), prepend=0)
        rest_seconds = self.sum_seconds - share.sum_seconds
        return share, self.from_buckets(entries["lower"], entries["upper"], rest, rest_seconds)
