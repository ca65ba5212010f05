"""Computes the slowdown, which is the observed time over the time expected for the load, and its uncertainty.

The statistics work on the logarithm of the slowdown, so that errors are relative and can be averaged.
Three things make a slowdown uncertain:

- The noise of each window. A window with little traffic is noisier, and gets less weight in a mean.
- The error of the baseline's curve, which averaging over more windows does not reduce.
- Load beyond any that the curve has seen, where it may predict too little. The "load allowance" is the part
  of the logarithm that could be due to that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import average_by_weight, divide_or_nan, sum_nearby
from tailgauge.analysis.diagnosis.baseline.curves import predict_beside_observed, predict_per_unit
from tailgauge.analysis.diagnosis.baseline.regression import MIN_TERM_VALUE
from tailgauge.analysis.diagnosis.replica.grid import WindowGrid
from tailgauge.analysis.diagnosis.replica.observations import BATCH_TERM, LatencyObservations
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.baselines import DECODE_CURVES, LoadCurve

# Neighboring windows share requests, so this many of them count as one independent sample.
WINDOWS_PER_INDEPENDENT_SAMPLE = 2

# A slowdown is beyond chance if it is more than this many standard errors above 1.
_SIGNIFICANT_DEVIATIONS = 3
# An interval of this many standard errors to each side contains the truth about 95% of the time.
_INTERVAL_DEVIATIONS = 2
# A mild slowdown shows only in the mean of several windows. These many windows to each side are pooled.
_POOL_RADII_WINDOWS = (2, 5)
# Where a sample covers several windows, these many samples to each side are pooled as well.
_POOL_RADII_SAMPLES = (1.5, 3)
# The first and last window of an incident are only partly slow. They are left out if it has this many.
_MIN_WINDOWS_TO_TRIM = 5
# A slow replica has fuller batches, for which its curve is less exact. So a reported slowdown gets an extra
# standard error: this base, plus this share of its logarithm.
_BASE_MODEL_ERROR = 0.008
_MODEL_ERROR_RATIO = 0.025

# A load that swings unseen within a sample makes its slowdown uncertain. For a swing of 100%, that is this
# many of the curve's deviations, which show how much swings matter to the replica. It is at least this base,
# plus this much of the share of the expected time that is due to the load.
_UNEVEN_DEVIATION_FACTOR = 1.2
_BASE_UNEVEN_NOISE = 0.06
_UNEVEN_NOISE_PER_LOAD_SHARE = 0.12
_LIGHT_LOAD_QUANTILE = 0.05
# With a swing of this much, a sample can be far slower than its mean load explains, but seldom two in a row.
_MIN_MISLEADING_UNEVENNESS = 0.3
# Noise grows with this power of how much less work a window has than usual. A scrape's mean gap has enough
# tokens even in light traffic, and its error comes from the load that is unseen.
_LIGHTNESS_EXPONENT = 0.5
_COARSE_LIGHTNESS_EXPONENT = 0.15

# A curve knows the loads between these quantiles of its rows.
_KNOWN_LOAD_QUANTILES = (0.02, 0.98)
# For each doubling of the load beyond that, about 8% of slowdown is allowed, up to a growth of e^4 (55
# times).
_ALLOWANCE_PER_DOUBLING = 0.08
_MAX_LOG_LOAD_GROWTH = 4
# A curve has in effect seen only one batch size if its largest is under this many times its smallest.
_MIN_BATCH_RANGE_FACTOR = 1.25
# A kind of load that the curve has never seen counts from this many requests or tokens on.
_MIN_UNSEEN_TERM = 1
# At over four times the known load, a slowdown further than this from 1 may well be the curve's error.
_MIN_GUESS_ALLOWANCE = 2 * _ALLOWANCE_PER_DOUBLING
_MIN_GUESS_FACTOR = 1.15


class SlowdownEstimate(NamedTuple):
    """The slowdown of a whole period. The value is NaN if no window of the period could be evaluated."""

    value: float
    standard_error: float  # Of the value's logarithm.
    load_allowance: float

    @property
    def interval(self) -> tuple[float, float]:
        """About a 95% interval. The load allowance extends it downward."""
        lowest = self.value * np.exp(-_INTERVAL_DEVIATIONS * self.standard_error - self.load_allowance)
        highest = self.value * np.exp(_INTERVAL_DEVIATIONS * self.standard_error)
        return lowest, highest

    @property
    def is_guess(self) -> bool:
        """Whether it says more about the curve than the replica, as the load is far beyond any known."""
        is_far_from_one = abs(np.log(self.value)) > np.log(_MIN_GUESS_FACTOR)
        return bool(is_far_from_one and self.load_allowance >= _MIN_GUESS_ALLOWANCE)

    def clearly_exceeds(self, threshold: float) -> bool:
        """Whether, less its load allowance, it is above the threshold and also beyond chance."""
        min_log_value = max(np.log(threshold), _SIGNIFICANT_DEVIATIONS * self.standard_error)
        return bool(np.log(self.value) - self.load_allowance > min_log_value)


class ReportedSlowdown(NamedTuple):
    """The slowdown that an incident states, with its 95% interval."""

    value: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class WindowSlowdowns:
    """The slowdown in each window, of either decode or prefill. It is NaN where it could not be evaluated."""

    log_slowdown: Floats
    noise: Floats  # The standard deviation that `log_slowdown` would have on a healthy replica.
    load_allowance: Floats
    curve_error: float  # The standard error that the curve adds to all windows alike.
    threshold: float  # A smaller slowdown than this is never flagged, however certain it is.
    windows_per_sample: int = 1  # How many windows in a row may share one measurement of latency.

    @classmethod
    def make_unknown(cls, grid: WindowGrid, threshold: float) -> "WindowSlowdowns":
        return cls(grid.make_unknown(), grid.make_unknown(), grid.make_unknown(), np.nan, threshold)

    @classmethod
    def from_observations(
        cls, observations: LatencyObservations, curve: LoadCurve, threshold: float
    ) -> "WindowSlowdowns":
        """Compare each window's observed time with the time that the curve predicts."""
        observed = observations.window_observed
        units = observations.window_units
        per_unit = predict_beside_observed(curve, observations.window_terms, divide_or_nan(observed, units))
        expected = np.nan_to_num(per_unit * units)
        can_evaluate = observations.is_final & (observed > 0)
        log_slowdown = np.log(np.where(can_evaluate, divide_or_nan(observed, expected), np.nan))

        # Windows that share one reading of the load also share its error, so they are worth fewer samples.
        redundancy = max(observations.windows_per_sample / WINDOWS_PER_INDEPENDENT_SAMPLE, 1)
        deviation = curve.deviation * np.sqrt(redundancy)
        # A window with less than the typical work has more noise. A busier one is given no less.
        times_lighter = np.maximum(divide_or_nan(np.full(len(expected), curve.typical_weight), expected), 1)
        exponent = _COARSE_LIGHTNESS_EXPONENT if observations.has_coarse_gaps else _LIGHTNESS_EXPONENT
        noise = deviation * times_lighter**exponent
        if np.any(observations.unevenness):
            uneven_noise = _estimate_swing_noise(curve, per_unit) * observations.unevenness
            noise = np.maximum(noise, uneven_noise * np.sqrt(redundancy))
            log_slowdown = _limit_lone_samples(log_slowdown, observations)
        return cls(
            log_slowdown=log_slowdown,
            noise=noise,
            load_allowance=_compute_load_allowance(observations, curve),
            curve_error=deviation * np.sqrt(WINDOWS_PER_INDEPENDENT_SAMPLE / curve.windows),
            threshold=threshold,
            windows_per_sample=round(observations.windows_per_sample) if observations.has_window_rows else 1,
        )

    @cached_property
    def is_evaluated(self) -> Mask:
        return ~np.isnan(self.log_slowdown)

    @cached_property
    def weight(self) -> Floats:
        """Each window's weight in a mean, which is the inverse of its variance."""
        return np.where(self.is_evaluated, self.noise**-2, 0.0)

    def fill_from(self, fallback: "WindowSlowdowns") -> "WindowSlowdowns":
        """Return these slowdowns, with the fallback's in the windows that these could not evaluate."""
        return replace(
            self,
            log_slowdown=np.where(self.is_evaluated, self.log_slowdown, fallback.log_slowdown),
            noise=np.where(self.is_evaluated, self.noise, fallback.noise),
            load_allowance=np.where(self.is_evaluated, self.load_allowance, fallback.load_allowance),
            curve_error=np.fmin(self.curve_error, fallback.curve_error),
            windows_per_sample=self._choose_main_source(fallback).windows_per_sample,
        )

    def blend_with(self, other: "WindowSlowdowns") -> "WindowSlowdowns":
        """Return the weighted mean of two measurements of the same work.

        They are not independent, so the result is taken to be only as precise as the better of the two.
        """

        def blend(values: Floats, other_values: Floats) -> Floats:
            total = np.nan_to_num(values) * self.weight + np.nan_to_num(other_values) * other.weight
            return divide_or_nan(total, self.weight + other.weight)

        best_weight = np.maximum(self.weight, other.weight)
        return replace(
            self,
            log_slowdown=blend(self.log_slowdown, other.log_slowdown),
            noise=divide_or_nan(np.ones(len(best_weight)), np.sqrt(best_weight)),
            load_allowance=blend(self.load_allowance, other.load_allowance),
            curve_error=np.fmin(self.curve_error, other.curve_error),
            windows_per_sample=self._choose_main_source(other).windows_per_sample,
        )

    def _choose_main_source(self, other: "WindowSlowdowns") -> "WindowSlowdowns":
        """Return the other slowdowns if they alone evaluate more windows than these do, and else these."""
        return other if np.sum(other.is_evaluated & ~self.is_evaluated) > self.is_evaluated.sum() else self

    def mark_slow(self, windows: Mask) -> Mask:
        """Mark which of the given windows are slow.

        A window is slow if its slowdown is above the threshold and beyond chance. It is also slow if that
        holds for the mean of the given windows around it, and it has over half of that mean's slowdown.
        """
        indexes = np.flatnonzero(windows & self.is_evaluated)
        log_slowdown = self.log_slowdown[indexes]
        weight = self.weight[indexes]
        log_threshold = np.log(self.threshold)
        is_slow = log_slowdown > np.maximum(log_threshold, _SIGNIFICANT_DEVIATIONS * self.noise[indexes])
        sample_radii = [round(radius * self.windows_per_sample) for radius in _POOL_RADII_SAMPLES]
        for radius in (*_POOL_RADII_WINDOWS, *(sample_radii if self.windows_per_sample > 1 else ())):
            pool_weight = sum_nearby(weight, radius)
            pool_mean = sum_nearby(log_slowdown * weight, radius) / pool_weight
            pool_noise = np.sqrt(WINDOWS_PER_INDEPENDENT_SAMPLE / pool_weight)
            is_pool_slow = pool_mean > np.maximum(log_threshold, _SIGNIFICANT_DEVIATIONS * pool_noise)
            is_slow |= is_pool_slow & (log_slowdown > pool_mean / 2)
        slow_windows = np.zeros(len(windows), bool)
        slow_windows[indexes[is_slow]] = True
        return slow_windows

    def estimate(self, windows: Mask, allow_for_load: bool = False) -> SlowdownEstimate:
        """Return the mean slowdown over the windows.

        Pass `allow_for_load` if traffic rose. If it did not, an unfamiliar load is no excuse for the slowdown
        but its effect, since slow requests pile up.
        """
        weight = self.weight * windows
        if not weight.any():
            return SlowdownEstimate(np.nan, np.nan, 0.0)
        noise = np.sqrt(WINDOWS_PER_INDEPENDENT_SAMPLE / weight.sum())
        load_allowance = average_by_weight(self.load_allowance, weight) if allow_for_load else 0.0
        return SlowdownEstimate(
            value=float(np.exp(average_by_weight(self.log_slowdown, weight))),
            standard_error=float(np.hypot(noise, self.curve_error)),
            load_allowance=float(np.nan_to_num(load_allowance)),
        )

    def report(self, windows: Mask) -> ReportedSlowdown:
        """Return the slowdown while the incident was in full effect, with a cautious interval."""
        indexes = np.flatnonzero(windows & self.is_evaluated)
        if not len(indexes):
            return ReportedSlowdown(np.nan, np.nan, np.nan)
        inner_windows = np.zeros(len(windows), bool)
        edge = self.windows_per_sample
        inner_windows[indexes[edge:-edge] if len(indexes) >= _MIN_WINDOWS_TO_TRIM * edge else indexes] = True
        estimate = self.estimate(inner_windows, allow_for_load=True)

        # The slowdown also varies during the incident, which makes its mean less certain.
        variation = np.std(self.log_slowdown[inner_windows])
        variation_error = variation * np.sqrt(max(WINDOWS_PER_INDEPENDENT_SAMPLE, edge) / inner_windows.sum())
        model_error = _BASE_MODEL_ERROR + _MODEL_ERROR_RATIO * abs(np.log(estimate.value))
        total_error = np.linalg.norm([estimate.standard_error, variation_error, model_error])
        factor = np.exp(_INTERVAL_DEVIATIONS * total_error + estimate.load_allowance)
        return ReportedSlowdown(estimate.value, estimate.value / factor, estimate.value * factor)


def compute_slowdowns(
    choices: Sequence[tuple[LatencyObservations, LoadCurve | None]], threshold: float
) -> WindowSlowdowns:
    """Return each window's slowdown, from the first of the choices that can evaluate that window."""
    slowdowns = [
        WindowSlowdowns.from_observations(observations, curve, threshold)
        if curve
        else WindowSlowdowns.make_unknown(observations.grid, threshold)
        for observations, curve in choices
    ]
    return reduce(WindowSlowdowns.fill_from, slowdowns)


def _estimate_swing_noise(curve: LoadCurve, expected_per_unit: Floats) -> Floats:
    """Return the noise that each window would have if its load swung by 100% within its sample."""
    at_light_load = np.quantile(predict_per_unit(curve, curve.terms), _LIGHT_LOAD_QUANTILE)
    load_share = np.fmax(1 - at_light_load / expected_per_unit, 0)
    min_noise = _BASE_UNEVEN_NOISE + _UNEVEN_NOISE_PER_LOAD_SHARE * load_share
    return np.asarray(np.maximum(_UNEVEN_DEVIATION_FACTOR * curve.deviation, min_noise))


def _limit_lone_samples(log_slowdown: Floats, observations: LatencyObservations) -> Floats:
    """Take a sample with an uneven load to be no slower than the slower of the two beside it."""
    is_known = ~np.isnan(log_slowdown)
    # A sample after a missed scrape covers more windows, so positions are counted in samples.
    shares = np.nan_to_num(np.broadcast_to(observations.samples_per_window, len(is_known))[is_known])
    positions = np.cumsum(shares) - shares / 2
    padded = np.pad(log_slowdown[is_known], 1)
    before, after = (
        padded[np.searchsorted(np.cumsum(np.r_[0, shares]), positions + step)] for step in (-1, 1)
    )
    limits = np.full(len(log_slowdown), np.nan)
    limits[is_known] = np.maximum(before, after).clip(min=0)
    may_mislead = observations.unevenness > _MIN_MISLEADING_UNEVENNESS
    return np.where(may_mislead, np.minimum(log_slowdown, limits), log_slowdown)


def _compute_load_allowance(observations: LatencyObservations, curve: LoadCurve) -> Floats:
    """Return each window's load allowance, from the term that is furthest beyond what the curve has seen."""
    smallest_terms, largest_terms = np.quantile(curve.terms, _KNOWN_LOAD_QUANTILES, axis=0)
    is_term_seen = largest_terms > MIN_TERM_VALUE
    log_growth = np.log(np.fmax(observations.window_terms[:, is_term_seen] / largest_terms[is_term_seen], 1))
    is_never_seen = curve.terms.max(axis=0) <= MIN_TERM_VALUE
    has_unseen_term = np.any(observations.window_terms[:, is_never_seen] > _MIN_UNSEEN_TERM, axis=1)
    largest_growth = np.where(has_unseen_term, np.inf, log_growth.max(axis=1)).clip(max=_MAX_LOG_LOAD_GROWTH)
    allowance = _ALLOWANCE_PER_DOUBLING * largest_growth / np.log(2)
    has_one_batch_size = largest_terms[BATCH_TERM] < _MIN_BATCH_RANGE_FACTOR * smallest_terms[BATCH_TERM]
    if observations.name in DECODE_CURVES and has_one_batch_size:
        # The curve cannot know what a larger batch costs. At worst, a step grows in proportion to its batch.
        return np.asarray(np.maximum(allowance, log_growth[:, BATCH_TERM]))
    return np.asarray(allowance)
