"""Sums over time of amounts that are spread evenly over intervals, in O(n log n)."""

from dataclasses import dataclass

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.samples import Samples
from tailgauge.model.times import SECOND_US, Range
from tailgauge.model.windows import WINDOW_SECONDS, WINDOW_US

_SHORTEST_SECONDS = 1e-3  # An instant would have an infinite rate.
_NEGLIGIBLE = 1e-4  # Rounding in the running sums leaves traces where there was nothing.


def accumulated(starts: Floats, ends: Floats, amounts: Floats, at: Floats) -> Floats:
    """How much of all the amounts lies before each time in `at`."""
    if not len(starts):
        return np.zeros_like(at)
    starts = np.minimum(starts, ends - _SHORTEST_SECONDS)
    rates = amounts / (ends - starts)
    times = np.concatenate([starts, ends])
    order = np.argsort(times)
    times, rate_after = times[order], np.cumsum(np.concatenate([rates, -rates])[order])
    totals = np.concatenate([[0], np.cumsum(rate_after[:-1] * np.diff(times))])
    return np.asarray(np.interp(at, times, totals))


def ratio(numerators: Floats, denominators: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    quotients = np.full(len(numerators), np.nan)
    np.divide(numerators, denominators, out=quotients, where=denominators > 0)
    return quotients


def mean_known(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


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
        return np.clip(seconds // WINDOW_SECONDS, 0, self.size - 1).astype(np.int64)

    def unknown(self) -> Floats:
        return np.full(self.size, np.nan)

    def spread(self, starts: Floats, ends: Floats, amounts: Floats) -> Floats:
        sums = np.diff(accumulated(starts, ends, amounts, self.edges))
        return np.where(sums > _NEGLIGIBLE, sums, 0.0)

    def touches(self, starts: Floats, ends: Floats, windows: Mask) -> Mask:
        """Which intervals overlap one of the marked windows."""
        marked_before = np.concatenate([[0], np.cumsum(windows)])
        return np.asarray(marked_before[self.index(ends) + 1] > marked_before[self.index(starts)])

    def mean(self, samples: Samples, metric: str) -> Floats:
        """A metric's mean in each window, weighted by how much of the window each sample covers."""
        if metric not in samples.values:
            return self.unknown()
        known = ~np.isnan(samples.values[metric])
        ends, lengths = self._intervals(samples)
        ends, lengths = ends[known], lengths[known]
        totals = self.spread(ends - lengths, ends, lengths * samples.values[metric][known])
        return ratio(totals, self.spread(ends - lengths, ends, lengths))

    def covered(self, samples: Samples) -> Mask:
        """Windows that a sample covers some of, whatever its values."""
        ends, lengths = self._intervals(samples)
        return self.spread(ends - lengths, ends, lengths) > 0

    def _intervals(self, samples: Samples) -> tuple[Floats, Floats]:
        """Each sample's end and length, in seconds."""
        return self.seconds(samples.time_unix_ms * 1000), samples.interval_ms / 1000
