"""Sums over time of amounts that are spread evenly over intervals."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.samples import Samples
from tailgauge.model.times import SECOND_US, Range
from tailgauge.model.windows import WINDOW_SECONDS, WINDOW_US

_SHORTEST_SECONDS = 1e-3  # An instant would have an infinite rate.
_NEGLIGIBLE = 1e-4  # Rounding in the running sums leaves traces where there was nothing.


class Intervals:
    """They are put in order once, for any number of amounts."""

    def __init__(self, starts: Floats, ends: Floats) -> None:
        starts = np.minimum(starts, ends - _SHORTEST_SECONDS)
        times, self._lengths = np.concatenate([starts, ends]), ends - starts
        self._order = np.argsort(times)
        self._times = times[self._order]
        self._steps = np.diff(self._times)

    def accumulated(self, amounts: Floats, at: Floats) -> Floats:
        """How much of all the amounts lies before each time in `at`."""
        if not len(amounts):
            return np.zeros_like(at)
        rates = amounts / self._lengths
        rate_after = np.cumsum(np.concatenate([rates, -rates])[self._order])
        totals = np.concatenate([[0], np.cumsum(rate_after[:-1] * self._steps)])
        return np.asarray(np.interp(at, self._times, totals))


def accumulated(starts: Floats, ends: Floats, amounts: Floats, at: Floats) -> Floats:
    return Intervals(starts, ends).accumulated(amounts, at)


class Spread:
    """Each interval's shares of `size` windows: of its first, its last, and each one between."""

    def __init__(self, starts: Floats, ends: Floats, size: int) -> None:
        starts, ends = np.minimum(starts, ends - _SHORTEST_SECONDS) / WINDOW_SECONDS, ends / WINDOW_SECONDS
        each, starts, ends = 1 / (ends - starts), np.clip(starts, 0, size), np.clip(ends, 0, size)
        self._size, self._first, self._last = size, starts.astype(np.int64), ends.astype(np.int64)
        self._of_first = (np.minimum(self._first + 1, ends) - starts) * each
        self._of_last = (ends - self._last) * each * (self._last > self._first)
        self._long = np.flatnonzero(self._last > self._first + 1)
        self._of_each = each[self._long]

    def __call__(self, amounts: Floats) -> Floats:
        def added(windows: Ints, weights: Floats) -> Floats:
            return np.bincount(windows, weights, self._size + 1)[: self._size].astype(float)

        between = amounts[self._long] * self._of_each
        sums = np.cumsum(added(self._first[self._long] + 1, between) - added(self._last[self._long], between))
        sums += added(self._first, amounts * self._of_first) + added(self._last, amounts * self._of_last)
        return np.where(sums > _NEGLIGIBLE, sums, 0.0)


def ratio(numerators: Floats, denominators: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    quotients = np.full(len(numerators), np.nan)
    np.divide(numerators, denominators, out=quotients, where=denominators > 0)
    return quotients


def mean_known(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def weighted_mean(values: Floats, weights: Floats) -> float:
    known = ~np.isnan(values) & (weights > 0)
    return float(np.average(values[known], weights=weights[known])) if known.any() else np.nan


def first_known(*choices: Floats) -> Floats:
    return reduce(lambda chosen, other: np.where(np.isnan(chosen), other, chosen), choices)


def nearby_sum(values: Floats, reach: int) -> Floats:
    """Each value added to those up to `reach` places away. Unknown ones add nothing."""
    totals, places = np.append(0, np.cumsum(np.nan_to_num(values))), np.arange(len(values))
    return np.asarray(
        totals[np.minimum(places + reach + 1, len(values))] - totals[np.maximum(places - reach, 0)]
    )


def widened(mask: Mask, reach: int) -> Mask:
    return nearby_sum(mask.astype(float), reach) > 0


def quantile_known(values: Floats, share: float = 0.5) -> float:
    known = values[~np.isnan(values)]
    return float(np.quantile(known, share)) if len(known) else np.nan


@dataclass(frozen=True)
class Grid:
    """Consecutive windows. Times on it are seconds since its start, which keeps floats precise."""

    start_us: int
    size: int

    @classmethod
    def covering(cls, span: Range) -> "Grid":
        start_us, end_us = span.outer(WINDOW_US)
        return cls(start_us, (end_us - start_us) // WINDOW_US)

    @property
    def edges(self) -> Floats:
        return np.arange(self.size + 1.0) * WINDOW_SECONDS

    def seconds(self, unix_us: Ints) -> Floats:
        return (unix_us - self.start_us) / SECOND_US

    def unix_us(self, windows: float) -> int:
        """The time so many windows in, to the second."""
        return self.start_us + round(windows * WINDOW_SECONDS) * SECOND_US

    def index(self, seconds: Floats) -> Ints:
        return np.clip(seconds / WINDOW_SECONDS, 0, self.size - 1).astype(np.int64)

    def unknown(self) -> Floats:
        return np.full(self.size, np.nan)

    def spread(self, starts: Floats, ends: Floats, amounts: Floats) -> Floats:
        return Spread(starts, ends, self.size)(amounts)

    def touches(self, starts: Floats, ends: Floats, windows: Mask) -> Mask:
        """Which intervals overlap one of the marked windows."""
        marked_before = np.concatenate([[0], np.cumsum(windows)])
        return np.asarray(marked_before[self.index(ends) + 1] > marked_before[self.index(starts)])

    def mean(self, samples: Samples, metric: str) -> Floats:
        """A metric's mean in each window, weighted by how much of the window each sample covers."""
        return self.mean_between(samples, metric, self.edges)

    def mean_between(self, samples: Samples, metric: str, edges: Floats) -> Floats:
        values = samples.values.get(metric, np.full(len(samples), np.nan))
        known = ~np.isnan(values)
        starts, ends = (times[known] for times in self._intervals(samples))
        if not len(ends):
            return np.full(len(edges) - 1, np.nan)
        times, lengths = np.column_stack([starts, ends]).ravel(), ends - starts

        def between_edges(amounts: Floats) -> Floats:
            totals = np.repeat(np.append(0, np.cumsum(amounts)), 2)[1:-1]
            return np.asarray(np.diff(np.interp(edges, times, totals)))

        covered = between_edges(lengths)
        return ratio(between_edges(lengths * values[known]), np.where(covered > _NEGLIGIBLE, covered, 0))

    def averaged_like(self, samples: Samples, metric: str, by_window: Floats) -> Floats:
        """What `by_window` would read, had it been sampled as coarsely as the metric was."""
        if np.median(samples.interval_ms) <= WINDOW_SECONDS * 1000 or metric not in samples.values:
            return by_window
        starts, ends = self._intervals(samples)

        def over_samples(values: Floats) -> Floats:
            totals = np.append(0, np.cumsum(values))
            return np.asarray(np.interp(ends, self.edges, totals) - np.interp(starts, self.edges, totals))

        means = ratio(over_samples(np.nan_to_num(by_window)), over_samples(1.0 * ~np.isnan(by_window)))
        coarse = (means + 0 * samples.values[metric]).astype(np.float32)
        return self.mean(Samples(samples.time_unix_ms, samples.interval_ms, {metric: coarse}), metric)

    def total(self, samples: Samples, metric: str) -> Floats:
        """By window, the sum of a metric that counts events."""
        values = np.nan_to_num(samples.values.get(metric, np.zeros(len(samples))))
        windows = self.index(self.seconds(samples.time_unix_ms * 1000 - 1))
        return np.asarray(np.bincount(windows, values, self.size), np.float64)

    def covered(self, samples: Samples) -> Mask:
        """Windows that a sample covers some of, whatever its values."""
        starts, ends = self._intervals(samples)
        return np.asarray(self.spread(starts, ends, ends - starts) > 0)

    def inside(self, spans: Iterable[Range]) -> Mask:
        """Windows that overlap one of the ranges."""
        starts_us = self.start_us + np.arange(self.size) * WINDOW_US
        inside = np.zeros(self.size, bool)
        for span in spans:
            inside |= (starts_us < span.end_us) & (starts_us + WINDOW_US > span.start_us)
        return inside

    def range_of(self, run: slice) -> Range:
        return Range(self.unix_us(run.start), self.unix_us(run.stop))

    def _intervals(self, samples: Samples) -> tuple[Floats, Floats]:
        """Each sample's start and end. Jitter must not make one overlap the one before."""
        ends = self.seconds(samples.time_unix_ms * 1000)
        return np.maximum(ends - samples.interval_ms / 1000, np.append(-np.inf, ends)[:-1]), ends
