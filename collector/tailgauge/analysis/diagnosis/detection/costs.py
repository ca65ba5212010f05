"""Estimates what suspects cost a replica, by comparing the windows with each of them to the windows without.

A real machine's speed drifts, so neighboring windows err in the same direction, and a long period is hardly
more certain than a short one. The fit here, generalized least squares, allows for that. It trusts a change
that comes just when a suspect does more than a level that merely differs from the baseline.

A "cost" is the logarithm of a slowdown, so the costs of several causes add up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import find_quantile, widen_mask
from tailgauge.analysis.diagnosis.baseline.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.diagnosis.baseline.learner import BaselineLearner
from tailgauge.analysis.diagnosis.baseline.regression import estimate_deviation_from_changes
from tailgauge.analysis.diagnosis.detection.slowdown import (
    WINDOWS_PER_INDEPENDENT_SAMPLE,
    ReportedSlowdown,
    WindowSlowdowns,
)
from tailgauge.model.arrays import Floats, Mask

# A period is compared with this many windows (two minutes) on each side.
CONTEXT_WINDOWS = 24
# Of a longer period, only this many windows at each end are fitted, which bounds the time that a fit takes.
_MAX_WINDOWS_PER_END = 90

# Drift keeps its direction for about this many windows (a minute).
_DRIFT_WINDOWS = 12
# Windows this far apart share no request, and their drift has hardly changed.
_SCATTER_LAG_WINDOWS = 2
# The median departure of normal values from their median is this many of their standard deviations.
_MEDIAN_DEPARTURE_DEVIATIONS = 0.674
# A short time shows less than all of the drift, so it may be this many times the spread of the windows.
_MAX_DRIFT_TO_SPREAD_FACTOR = 1.3
# Only windows with at most this many times the median noise are used to measure the drift.
_MAX_EXACT_NOISE_FACTOR = 1.5
# However steady a replica was, this much scatter and drift are allowed for.
_MIN_SCATTER = 0.003
_MIN_DRIFT = 0.003


class Suspect(NamedTuple):
    """A possible cause, with what is believed of its cost before the fit."""

    activity: Floats  # In each window. Its cost is taken to be proportional to this.
    expected_factor: float = 0  # The cost of one unit of activity.
    factor_deviation: float = 10  # The default is so wide that the data alone decide.


class CostFactor(NamedTuple):
    """The cost of one unit of a suspect's activity, as fitted."""

    value: float
    standard_error: float

    def is_beyond_chance(self, deviations: float) -> bool:
        return self.value > deviations * self.standard_error

    def to_slowdown(self) -> ReportedSlowdown:
        """Return the slowdown at one unit of activity, with about a 95% interval."""
        margin = 2 * self.standard_error
        return ReportedSlowdown(*np.exp([self.value, self.value - margin, self.value + margin]).tolist())


class CostEstimator:
    """Fits suspects to one kind of slowdown.

    It learns how that slowdown scatters and drifts in the quiet windows, and stores both under `name`.
    """

    def __init__(
        self, name: str, slowdowns: WindowSlowdowns, learner: BaselineLearner, is_quiet: Mask
    ) -> None:
        self.slowdowns = slowdowns
        scatter_lag = _SCATTER_LAG_WINDOWS * slowdowns.windows_per_sample
        drift_lag = max(_DRIFT_WINDOWS, 2 * scatter_lag)

        def measure_deviation(values: Floats, lag_windows: int) -> float:
            quiet_values = np.where(is_quiet, values, np.nan)
            differences = np.full(len(values), np.nan)
            differences[lag_windows:] = np.abs(quiet_values[lag_windows:] - quiet_values[:-lag_windows])
            typical_differences = learner.select_typical(differences, is_quiet)
            if len(typical_differences) < MIN_CLEAN_WINDOWS:
                return np.nan
            return estimate_deviation_from_changes(typical_differences)

        def measure_drift() -> float:
            # Scatter would drown the drift in the noisier windows.
            is_exact = slowdowns.noise <= _MAX_EXACT_NOISE_FACTOR * find_quantile(slowdowns.noise[is_quiet])
            exact_values = np.where(is_exact, slowdowns.log_slowdown, np.nan)
            near = measure_deviation(exact_values, scatter_lag)
            far = measure_deviation(exact_values, drift_lag)
            # The share of the drift's variance that shows between the two lags.
            visible_ratio = np.exp(-scatter_lag / drift_lag) - np.exp(-1)
            drift = np.sqrt(np.maximum(far**2 - near**2, 0) / visible_ratio)
            # Few windows may lie just that far apart. All of them together bound the drift.
            values = learner.select_typical(exact_values, is_quiet)
            if len(values) < MIN_CLEAN_WINDOWS:
                return np.nan
            spread = find_quantile(np.abs(values - find_quantile(values))) / _MEDIAN_DEPARTURE_DEVIATIONS
            return float(np.fmin(drift, _MAX_DRIFT_TO_SPREAD_FACTOR * spread))

        # Scatter is stored as a share of each window's noise, which knows the window's traffic and source.
        scatter_ratio = learner.get_level(
            f"{name}_scatter",
            lambda: measure_deviation(slowdowns.log_slowdown / slowdowns.noise, scatter_lag),
        )
        drift = learner.get_level(f"{name}_drift", measure_drift)
        # The noise already allows for windows that share a sample, so the ratio has lost that factor.
        scatter_ratio *= np.sqrt(max(slowdowns.windows_per_sample / WINDOWS_PER_INDEPENDENT_SAMPLE, 1))
        # Until they are learned, each may be all of the noise.
        self._scatter = np.fmax(np.nan_to_num(scatter_ratio, nan=1) * slowdowns.noise, _MIN_SCATTER)
        self._drift = float(np.fmax(find_quantile(slowdowns.noise) if np.isnan(drift) else drift, _MIN_DRIFT))

    def fit(
        self, suspects: Sequence[Suspect], run: slice, is_comparable: Mask, cost_error_ratio: float = 0
    ) -> list[CostFactor]:
        """Fit the suspects together to the comparable windows in and around the run.

        With `cost_error_ratio`, that share of the run's cost may come and go for reasons that no suspect
        shows.
        """
        is_near = np.zeros(len(is_comparable), bool)
        is_near[max(run.start - CONTEXT_WINDOWS, 0) : run.stop + CONTEXT_WINDOWS] = True
        is_near[run.start + _MAX_WINDOWS_PER_END : max(run.stop - _MAX_WINDOWS_PER_END, 0)] = False
        windows = np.flatnonzero(is_near & is_comparable & self.slowdowns.is_evaluated)

        lags = np.abs(windows[:, None] - windows)
        cost_errors = np.zeros(len(windows))
        if cost_error_ratio:
            is_disturbed = widen_mask(np.any([suspect.activity > 0 for suspect in suspects], axis=0), 1)
            cost_errors += (
                cost_error_ratio
                * np.nan_to_num(find_quantile(self.slowdowns.log_slowdown[run]))
                * is_disturbed[windows]
            )
        drifts = self._drift**2 + np.outer(cost_errors, cost_errors)
        covariance = drifts * np.exp(-lags / _DRIFT_WINDOWS) + self.slowdowns.curve_error**2
        covariance += np.diag(WINDOWS_PER_INDEPENDENT_SAMPLE * (self._scatter[windows] ** 2 + cost_errors**2))
        activities = np.column_stack([suspect.activity[windows] for suspect in suspects])
        weighted_activities = np.linalg.solve(covariance, activities)

        prior_precisions = np.array([suspect.factor_deviation**-2.0 for suspect in suspects])
        prior_factors = np.array([suspect.expected_factor for suspect in suspects])
        errors = np.linalg.inv(activities.T @ weighted_activities + np.diag(prior_precisions))
        observed = weighted_activities.T @ self.slowdowns.log_slowdown[windows]
        factors = errors @ (observed + prior_precisions * prior_factors)
        return [
            CostFactor(float(factor), float(np.sqrt(variance)))
            for factor, variance in zip(factors, np.diag(errors), strict=True)
        ]
