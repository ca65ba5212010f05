"""Observed over expected for the replica's own load, by window, with how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.curves import predict
from tailgauge.analysis.grid import Grid, nearby_sum, ratio, weighted_mean
from tailgauge.analysis.paces import BATCH_TERM, Pace
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.baselines import DECODE_CURVES, Curve

MIN_SLOWDOWN = 1.12

_DEVIATIONS = 3
_WINDOWS_PER_DRAW = 2  # Neighboring windows share requests, so they are not independent.
_POOLS = (2, 5)  # Windows to each side.
_DOUBT_PER_DOUBLING = 0.08
_NARROW = 1.25
_LEAST_MISFIT = 0.008
_MISFIT_SHARE = 0.025


class Estimate(NamedTuple):
    value: float
    error: float  # The standard error of its logarithm.
    doubt: float  # What the logarithm may owe to load beyond any that the curve has seen.

    def interval(self) -> tuple[float, float]:
        return self.value * np.exp(-2 * self.error - self.doubt), self.value * np.exp(2 * self.error)

    def exceeds(self, floor: float) -> bool:
        return bool(np.log(self.value) - self.doubt > max(np.log(floor), _DEVIATIONS * self.error))


@dataclass(frozen=True)
class Slowdown:
    """Arrays are by window, and logarithms."""

    excess: Floats
    noise: Floats
    doubt: Floats
    fit_error: float
    floor: float = MIN_SLOWDOWN

    @classmethod
    def unknown(cls, grid: Grid) -> "Slowdown":
        return cls(grid.unknown(), grid.unknown(), grid.unknown(), np.nan)

    @classmethod
    def of(cls, pace: Pace, curve: Curve, floor: float) -> "Slowdown":
        observed, units = pace.window_totals
        expected = np.nan_to_num(predict(curve, pace.window_terms) * units)
        excess = np.log(np.where(pace.settled & (observed > 0), ratio(observed, expected), np.nan))
        lightness = np.maximum(ratio(np.full(len(expected), curve.typical_weight), expected), 1)
        deviation = curve.deviation * np.sqrt(max(pace.coarseness / _WINDOWS_PER_DRAW, 1))
        fit_error = deviation * np.sqrt(_WINDOWS_PER_DRAW / curve.windows)
        return cls(excess, deviation * np.sqrt(lightness), _doubt(pace, curve), fit_error, floor)

    @cached_property
    def judged(self) -> Mask:
        return ~np.isnan(self.excess)

    @cached_property
    def weight(self) -> Floats:
        return np.where(self.judged, self.noise**-2, 0.0)

    def otherwise(self, other: "Slowdown") -> "Slowdown":
        """The other view where this one has nothing."""
        pairs = ((self.excess, other.excess), (self.noise, other.noise), (self.doubt, other.doubt))
        excess, noise, doubt = (np.where(self.judged, ours, theirs) for ours, theirs in pairs)
        return Slowdown(excess, noise, doubt, np.fmin(self.fit_error, other.fit_error), self.floor)

    def blended(self, other: "Slowdown") -> "Slowdown":
        """Two views of the same tokens, each counting by its precision."""

        def mixed(ours: Floats, theirs: Floats) -> Floats:
            total = np.nan_to_num(ours) * self.weight + np.nan_to_num(theirs) * other.weight
            return ratio(total, self.weight + other.weight)

        noise = ratio(np.ones(len(self.excess)), np.sqrt(np.maximum(self.weight, other.weight)))
        fit_error = np.fmin(self.fit_error, other.fit_error)
        return Slowdown(
            mixed(self.excess, other.excess), noise, mixed(self.doubt, other.doubt), fit_error, self.floor
        )

    def slow_among(self, windows: Mask) -> Mask:
        """A window is slow if it clearly is, or if it leans that way in a stretch that clearly is."""
        chosen = np.flatnonzero(windows & self.judged)
        excess, noise, weight = self.excess[chosen], self.noise[chosen], self.weight[chosen]
        least = np.log(self.floor)
        slow = excess > np.maximum(least, _DEVIATIONS * noise)
        for reach in _POOLS:
            weights = nearby_sum(weight, reach)
            pooled = nearby_sum(excess * weight, reach) / weights
            clear = pooled > np.maximum(least, _DEVIATIONS * np.sqrt(_WINDOWS_PER_DRAW / weights))
            slow |= clear & (excess > pooled / 2)
        mask = np.zeros(len(windows), bool)
        mask[chosen[slow]] = True
        return mask

    def reported(self, windows: Mask) -> tuple[float, float, float]:
        """The slowdown while it lasted, and an interval of about 95% for it."""
        chosen = np.flatnonzero(windows & self.judged)
        inner = np.zeros(len(windows), bool)
        inner[chosen[1:-1] if len(chosen) > 4 else chosen] = True  # The first and last are partly normal.
        estimate = self.over(inner, busier=True)
        if not len(chosen):
            return np.nan, np.nan, np.nan
        swings = np.std(self.excess[inner]) * np.sqrt(_WINDOWS_PER_DRAW / inner.sum())
        # A slow replica has fuller batches, for which the curve is less exact.
        misfit = _LEAST_MISFIT + _MISFIT_SHARE * abs(np.log(estimate.value))
        reach = np.exp(2 * np.linalg.norm([estimate.error, swings, misfit]) + estimate.doubt)
        return estimate.value, estimate.value / reach, estimate.value * reach

    def over(self, windows: Mask, busier: bool = False) -> Estimate:
        """Unfamiliar load is doubted only if `busier`: otherwise it is the slowdown's effect."""
        weight = self.weight * windows
        if not weight.any():
            return Estimate(np.nan, np.nan, 0.0)
        error = np.hypot(np.sqrt(_WINDOWS_PER_DRAW / weight.sum()), self.fit_error)
        doubt = weighted_mean(self.doubt, weight) if busier else 0.0
        return Estimate(
            float(np.exp(weighted_mean(self.excess, weight))), float(error), float(np.nan_to_num(doubt))
        )


def best_of(views: Sequence[tuple[Pace, Curve | None]], floor: float) -> Slowdown:
    """In each window, the first view that has something to say."""
    chosen = None
    for pace, curve in views:
        view = Slowdown.of(pace, curve, floor) if curve else Slowdown.unknown(pace.grid)
        chosen = chosen.otherwise(view) if chosen else view
    assert chosen
    return Slowdown(chosen.excess, chosen.noise, chosen.doubt, chosen.fit_error, floor)


def _doubt(pace: Pace, curve: Curve) -> Floats:
    smallest, largest = np.quantile(curve.terms, [0.02, 0.98], axis=0)
    seen = largest > 1e-9
    growth = np.log(np.fmax(pace.window_terms[:, seen] / largest[seen], 1))
    doubt = _DOUBT_PER_DOUBLING * growth.max(axis=1).clip(max=4) / np.log(2)
    if pace.name in DECODE_CURVES and largest[BATCH_TERM] < _NARROW * smallest[BATCH_TERM]:
        # It has seen one batch size only. At worst, a step grows in proportion to its batch.
        return np.asarray(np.maximum(doubt, growth[:, BATCH_TERM]))
    return np.asarray(doubt)
