"""Fits a linear model to observations of which many may have been slowed by an incident.

The fit is non-negative least squares, because no load makes a replica faster. It minimizes relative errors,
because latencies span orders of magnitude. And it ignores points that lie well above it, because an incident
only ever adds time.

An "error" here is log(observed / predicted), so 0.1 means about 10% slower than predicted.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Floats, Mask

# Callers thin their observations to this many, which bounds the time that a fit takes.
MAX_FIT_POINTS = 4000

# For a normal distribution, this converts the median absolute deviation to the standard deviation.
_MAD_TO_STANDARD_DEVIATION = 1.4826
# Of two normal values, the median absolute difference is this many of their standard deviations.
_MEDIAN_DIFFERENCE_DEVIATIONS = 0.954
_MIN_DEVIATION = 0.01

# A fit alternates between fitting the inliers and choosing them again.
_MIN_ROUNDS = 3
_MAX_ROUNDS = 8
_MAX_SOLVER_ITERATIONS = 1000
# An inlier lies at most this many deviations above or below the median error.
_MAX_DEVIATIONS_ABOVE = 3
_MAX_DEVIATIONS_BELOW = 8
# A term is left out unless this many inliers have it. Otherwise it would be fitted to their noise.
_MIN_POINTS_PER_TERM = 4
# Terms count requests and tokens, so a smaller value is a rounding error. A coefficient fitted to such values
# would be huge.
MIN_TERM_VALUE = 1e-4
# No prediction is taken to be under the median observation divided by this, or its weight would be huge.
_PREDICTION_FLOOR_DIVISOR = 10

# If the first fit is uneven over time, the fit is restarted from each of this many parts of the data.
_RESTART_COUNT = 5
_MIN_POINTS_PER_RESTART = 20
# A fit is even if the median errors of this many consecutive pieces lie within this range of each other.
_EVENNESS_PIECES = 25
_MAX_EVEN_ERROR_RANGE = 0.05
# A restarted fit wins if its median absolute error is under this share of the first fit's.
_MAX_RESTART_ERROR_RATIO = 0.75

# A lasting run of points is tried as the true baseline if its median error is at least this far below zero.
_MIN_FASTER_ERROR = 0.06
# It is accepted if, at loads between these quantiles of the run's loads, the other points were this much
# slower, and if its fit is at most this many times noisier.
_COMPARABLE_LOAD_QUANTILES = (0.02, 0.98)
_MIN_SLOWER_ERROR = 0.11
_MAX_DEVIATION_GROWTH = 1.2
# At least one in this many of the points that it leaves out must be at such a load.
_MAX_OUTLIERS_PER_COMPARABLE = 3

# A slow run is looked for if the points are this many times as many as it has. Of more, it cannot bend a fit.
_SLOW_RUN_COUNT_RANGE = (4, 40)
_SLOW_RUN_STARTS_PER_LENGTH = 6
# All but this share of its errors must lie above the others' median by this many deviations, and this much.
_SLOW_RUN_QUANTILE = 0.25
_MIN_SLOW_RUN_DEVIATIONS = 1.5
_MIN_SLOW_RUN_ERROR = 0.15


class RegressionFit(NamedTuple):
    """The result of a fit. `errors` and `is_inlier` have one value for each point."""

    coefficients: Floats
    errors: Floats
    is_inlier: Mask
    deviation: float  # The standard deviation of the inliers' errors.

    @property
    def median_absolute_error(self) -> float:
        return float(np.median(np.abs(self.errors)))


def estimate_deviation_from_changes(changes: Floats) -> float:
    """Return the standard deviation of some values, given the differences between pairs of them."""
    return float(np.median(np.abs(changes))) / _MEDIAN_DIFFERENCE_DEVIATIONS


def estimate_median_and_deviation(values: Floats) -> tuple[float, float]:
    """Return the median, and a standard deviation that is estimated from the values below the median only.

    Incidents add high values, so they cannot widen the lower half.
    """
    median = float(np.median(values))
    median_shortfall = float(np.median(median - values[values <= median]))
    return median, max(_MAD_TO_STANDARD_DEVIATION * median_shortfall, _MIN_DEVIATION)


def fit_robustly(terms: Floats, observed: Floats, lasting_points: int) -> RegressionFit:
    """Fit `observed` as a weighted sum of `terms`, leaving out the times when the replica was slow.

    The rows must be in time order, and `observed` must be above zero. `lasting_points` is how many points in
    a row must be faster than the rest before that is taken as more than chance.
    """
    point_count = len(observed)
    fit = _fit_from(terms, observed, np.ones(point_count, bool))
    # A slow period also swells the batch. So a fit that starts from all points can mistake the large batch
    # for the cause of the slowness. A fit that starts from a quiet part then ends up closer to most points.
    if point_count >= _RESTART_COUNT * _MIN_POINTS_PER_RESTART and not _is_even_over_time(fit):
        parts = np.arange(point_count) * _RESTART_COUNT // point_count
        restarted_fits = [_fit_from(terms, observed, parts == part) for part in range(_RESTART_COUNT)]
        best_fit = min(restarted_fits, key=lambda restarted: restarted.median_absolute_error)
        if best_fit.median_absolute_error < _MAX_RESTART_ERROR_RATIO * fit.median_absolute_error:
            fit = best_fit
    return _fit_faster_run(fit, terms, observed, lasting_points) or fit


def find_fastest_run(errors: Floats, point_count: int) -> tuple[Mask, float]:
    """Find the `point_count` consecutive points with the lowest median error. Return them and that error."""
    length = min(point_count, len(errors))
    medians = pd.Series(errors).rolling(length).median().to_numpy()[length - 1 :]
    offsets = np.arange(len(errors)) - int(medians.argmin())
    return (offsets >= 0) & (offsets < point_count), float(medians.min())


def find_slow_run(terms: Floats, observed: Floats, point_count: int) -> Mask:
    """Mark the `point_count` consecutive points that lie highest above a fit of the others, if clearly above.

    Among few and noisy points, a slow run bends the fit toward itself, and so is not found to be outliers.
    """
    from scipy.optimize import nnls

    positions = np.arange(len(observed))
    slowest_run = np.zeros(len(observed), bool)
    if not _SLOW_RUN_COUNT_RANGE[0] <= len(observed) / point_count <= _SLOW_RUN_COUNT_RANGE[1]:
        return slowest_run
    weighted_terms = terms / np.maximum(terms.mean(axis=0), 1e-12) / observed[:, None]
    highest_score = 1.0
    for start in range(0, len(observed) - point_count + 1, -(-point_count // _SLOW_RUN_STARTS_PER_LENGTH)):
        is_in_run = (positions >= start) & (positions < start + point_count)
        others = weighted_terms[~is_in_run]
        solution, _ = nnls(others, np.ones(len(others)), maxiter=_MAX_SOLVER_ITERATIONS)
        errors = -np.log(np.maximum(weighted_terms @ solution, 1 / _PREDICTION_FLOOR_DIVISOR))
        median_error, deviation = estimate_median_and_deviation(errors[~is_in_run])
        rise = np.quantile(errors[is_in_run], _SLOW_RUN_QUANTILE) - median_error
        score = rise / max(_MIN_SLOW_RUN_DEVIATIONS * deviation, _MIN_SLOW_RUN_ERROR)
        if score > highest_score:
            slowest_run, highest_score = is_in_run, score
    return slowest_run


def _is_even_over_time(fit: RegressionFit) -> bool:
    medians = [np.median(piece) for piece in np.array_split(fit.errors, _EVENNESS_PIECES)]
    return bool(np.ptp(medians) < _MAX_EVEN_ERROR_RANGE)


def _fit_faster_run(
    fit: RegressionFit, terms: Floats, observed: Floats, lasting_points: int
) -> RegressionFit | None:
    """Return a fit of a lasting run in which the replica was clearly faster than `fit`, if there is one.

    Nothing makes a replica faster than it is when undisturbed. So such a run is the true baseline, even if
    the replica was slow for most of the data.
    """
    if len(observed) < 2 * lasting_points:
        return None
    is_in_run, run_error = find_fastest_run(fit.errors, lasting_points)
    if run_error > -_MIN_FASTER_ERROR:
        return None
    faster_fit = _fit_from(terms, observed, is_in_run)
    # Only at a load that the run also had can we tell that the rest was slower, and not just busier.
    # The predicted time serves as the measure of load.
    predicted = observed / np.exp(faster_fit.errors)
    lowest_load, highest_load = np.quantile(predicted[faster_fit.is_inlier], _COMPARABLE_LOAD_QUANTILES)
    is_outlier = ~faster_fit.is_inlier
    is_comparable = is_outlier & (predicted >= lowest_load) & (predicted <= highest_load)
    is_convincing = (
        is_comparable.sum() >= max(lasting_points, is_outlier.sum() / _MAX_OUTLIERS_PER_COMPARABLE)
        and faster_fit.deviation <= _MAX_DEVIATION_GROWTH * fit.deviation
        and np.median(faster_fit.errors[is_comparable]) > _MIN_SLOWER_ERROR
    )
    return faster_fit if is_convincing else None


def _fit_from(terms: Floats, observed: Floats, is_inlier: Mask) -> RegressionFit:
    """Fit the inliers, choose them again among all points, and repeat until they stay the same."""
    # SciPy takes half a second to load, and most commands never fit anything.
    from scipy.optimize import nnls

    # The terms differ by many orders of magnitude, so the solver gets each divided by its mean.
    term_scales = np.maximum(terms.mean(axis=0), 1e-12)
    min_prediction = float(np.median(observed)) / _PREDICTION_FLOOR_DIVISOR
    predicted = np.maximum(observed, min_prediction)
    for round_number in range(1, _MAX_ROUNDS + 1):
        # These weights make the errors relative. They come from the last prediction, because weights from
        # the observations would favor low points and pull the fit down.
        weights = 1 / predicted[is_inlier]
        is_term_used = np.sum(terms[is_inlier] > MIN_TERM_VALUE, axis=0) >= _MIN_POINTS_PER_TERM
        weighted_terms = terms[is_inlier] * is_term_used / term_scales * weights[:, None]
        solution, _ = nnls(weighted_terms, observed[is_inlier] * weights, maxiter=_MAX_SOLVER_ITERATIONS)
        coefficients = solution / term_scales
        predicted = np.maximum(terms @ coefficients, min_prediction)
        errors = np.log(observed / predicted)

        median_error, deviation = estimate_median_and_deviation(errors[is_inlier])
        was_inlier = is_inlier
        max_error = median_error + _MAX_DEVIATIONS_ABOVE * deviation
        min_error = median_error - _MAX_DEVIATIONS_BELOW * deviation
        is_inlier = (errors <= max_error) & (errors >= min_error)
        if round_number >= _MIN_ROUNDS and np.array_equal(was_inlier, is_inlier):
            break
    return RegressionFit(coefficients, errors, is_inlier, deviation)
