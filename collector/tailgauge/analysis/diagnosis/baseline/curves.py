"""Learns a `LoadCurve`, the model of latency against load, and makes predictions with it.

A curve keeps a few observations, called rows, from every load that it has seen. When it is learned again,
those old rows take precedence over new ones at the same load. So the curve grows to cover new loads, but a
gradual slowdown cannot drag it along.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.analysis.diagnosis.baseline.regression import (
    MAX_FIT_POINTS,
    RegressionFit,
    estimate_median_and_deviation,
    find_fastest_run,
    find_slow_run,
    fit_robustly,
)
from tailgauge.analysis.diagnosis.replica.observations import LatencyObservations
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.diagnosis.baselines import (
    FIRST_TERM_COLUMN,
    OBSERVED_COLUMN,
    PREFILL_CURVES,
    TIME_COLUMN,
    LoadCurve,
)
from tailgauge.model.times import SECOND_US

# A level or a spread is measured on at least this many undisturbed windows.
MIN_CLEAN_WINDOWS = 6
# A curve is fitted to at least this many undisturbed requests or, if its rows are windows, a minute of them.
_MIN_REQUEST_ROWS = 30
_MIN_WINDOW_ROWS = 12
# A short history of scrapes is searched for a slow run of this many, which is left out.
_SLOW_RUN_SAMPLES = 6

# This keeps a prediction above zero, so that one can divide by it and take its logarithm.
_MIN_PREDICTION = 1e-9

# A prediction beyond the known loads is refuted if it is this many times what was observed.
_REFUTED_PREDICTION_FACTOR = 1.25

# A faster speed must last this long to replace the baseline. To convert that to a number of rows, each pause
# between rows counts as at most the maximum, and their mean as at least the minimum.
_LASTING_SECONDS = 60
_MAX_ROW_SPACING_SECONDS = 10
_MIN_ROW_SPACING_SECONDS = 0.1
# The old rows are dropped if the replica was faster than they predict by this much (as a logarithm, so about
# 10%), and also by this many of the curve's deviations.
_MIN_SPEEDUP = 0.1
_MIN_SPEEDUP_DEVIATIONS = 2

# Rows are sorted into bins of similar load, each about 10% of predicted time wide. A bin keeps this many.
_LOAD_BIN_WIDTH = 0.1
_MAX_ROWS_PER_BIN = 24

# A window's noise is measured only if rows that lie within this many deviations of the fit make up this
# share of its work.
_MAX_FITTING_DEVIATIONS = 3
_MIN_FITTING_RATIO = 1 / 3
# In a normal distribution, the 90th percentile lies this many standard deviations above the median.
_P90_DEVIATIONS = 1.28
# A deviation from few windows is uncertain, so it is widened by sqrt(1 + this / windows).
_SMALL_SAMPLE_WINDOWS = 12
# No window's latency is taken to be predictable to better than 2%.
_MIN_WINDOW_DEVIATION = 0.02


class _WindowNoise(NamedTuple):
    """How whole windows scatter around a fit. Errors are log(observed / expected)."""

    median_error: float
    deviation: float
    typical_weight: float
    window_count: int


def predict_per_unit(curve: LoadCurve, terms: Floats) -> Floats:
    """Return the expected time for one unit of work, such as a token, at each row's load."""
    return np.asarray(_apply_coefficients(terms, curve.coefficients) * curve.scale)


def predict_beside_observed(curve: LoadCurve, terms: Floats, observed_per_unit: Floats) -> Floats:
    """Like `predict_per_unit`, but drop an extrapolation that the observation refutes.

    A term that hardly varied in the baseline can have any coefficient, and so predict any time at a new load.
    Nothing makes a replica faster than it is undisturbed. So where it was much faster than that, the
    observed time is the expected one, though never less than at the edge of the known loads.
    """
    predicted = predict_per_unit(curve, terms)
    is_refuted = predicted > _REFUTED_PREDICTION_FACTOR * observed_per_unit
    if not is_refuted.any():
        return predicted
    at_known_loads = predict_per_unit(curve, np.minimum(terms, curve.terms.max(axis=0)))
    return np.where(is_refuted, np.maximum(observed_per_unit, at_known_loads), predicted)


def predict_seconds(curve: LoadCurve, observations: LatencyObservations) -> Floats:
    """Return the expected time for all the work of each observation."""
    observed_per_unit = divide_or_nan(observations.observed, observations.units)
    return predict_beside_observed(curve, observations.terms, observed_per_unit) * observations.units


def learn_curve(
    observations: LatencyObservations, is_disturbed: Mask, old_curve: LoadCurve | None
) -> LoadCurve | None:
    """Fit a curve to the observations outside the disturbed windows, and to the rows of the old curve.

    Return None if too little undisturbed data is left. No curve is better than a bad one, because a neighbor
    that is learned into the baseline is never found.
    """
    grid = observations.grid
    # A long request carries a neighbor's slowdown into quiet windows, so it is left out entirely.
    touches_disturbance = grid.overlaps_windows(observations.starts, observations.ends, is_disturbed)
    is_clean = observations.is_usable & ~touches_disturbance
    # Windows that share a sample repeat each other, so it takes that many times more of them.
    repeats = observations.windows_per_sample if observations.has_window_rows else 1
    min_rows = round(_MIN_WINDOW_ROWS * repeats) if observations.has_window_rows else _MIN_REQUEST_ROWS
    if is_clean.sum() < min_rows:
        return None

    data_start_seconds = grid.start_us / SECOND_US
    per_unit = divide_or_nan(observations.observed, observations.units)
    if observations.has_coarse_gaps and not old_curve:
        run_rows = round(_SLOW_RUN_SAMPLES * repeats)
        is_clean[is_clean] = ~find_slow_run(observations.terms[is_clean], per_unit[is_clean], run_rows)
    rows = np.column_stack([data_start_seconds + observations.ends, per_unit, observations.terms])[is_clean]
    thinning_step = -(-len(rows) // MAX_FIT_POINTS)
    rows = rows[::thinning_step]
    lasting_rows = max(min_rows, _count_rows_per_lasting_time(rows))

    old_row_count = 0
    old_scale = None
    if old_curve:
        old_rows = _select_old_rows(old_curve, rows, data_start_seconds, lasting_rows)
        if len(old_rows):
            old_row_count = len(old_rows)
            old_scale = old_curve.scale
            rows = _limit_rows_per_bin(
                np.vstack([old_rows, rows]), old_row_count, np.array(old_curve.coefficients)
            )
            # The old rows have settled what the baseline is, so the fit need not look for a faster run.
            lasting_rows = len(rows)
    fit = fit_robustly(rows[:, FIRST_TERM_COLUMN:], rows[:, OBSERVED_COLUMN], lasting_rows)

    noise = _measure_window_noise(observations, is_clean, fit, repeats)
    if noise is None:
        return None
    old_inlier_count = int(fit.is_inlier[:old_row_count].sum())
    rows_to_store = _limit_rows_per_bin(rows[fit.is_inlier], old_inlier_count, fit.coefficients)
    return LoadCurve(
        coefficients=fit.coefficients.tolist(),
        scale=float(np.exp(noise.median_error)) if old_scale is None else old_scale,
        deviation=noise.deviation,
        typical_weight=noise.typical_weight,
        windows=noise.window_count,
        packed_rows=LoadCurve.pack_rows(rows_to_store),
    )


def _apply_coefficients(terms: Floats, coefficients: Floats | list[float]) -> Floats:
    return np.asarray(np.maximum(terms @ coefficients, _MIN_PREDICTION))


def _count_rows_per_lasting_time(rows: Floats) -> int:
    """Return about how many rows there are in `_LASTING_SECONDS` of traffic."""
    spacings = np.diff(rows[:, TIME_COLUMN]).clip(max=_MAX_ROW_SPACING_SECONDS)
    return round(_LASTING_SECONDS / max(float(spacings.mean()), _MIN_ROW_SPACING_SECONDS))


def _select_old_rows(
    old_curve: LoadCurve, new_rows: Floats, data_start_seconds: float, lasting_rows: int
) -> Floats:
    """Return the old curve's rows that date from before the new data.

    Return none if the replica has since been clearly faster at a load that the curve knows. It must then have
    been disturbed while those rows were learned.
    """
    old_rows = old_curve.rows
    # The predicted time serves as the measure of load.
    old_loads = old_rows[:, FIRST_TERM_COLUMN:] @ old_curve.coefficients
    new_loads = new_rows[:, FIRST_TERM_COLUMN:] @ old_curve.coefficients
    errors = np.log(new_rows[:, OBSERVED_COLUMN] / np.maximum(new_loads, _MIN_PREDICTION))
    errors_at_known_loads = errors[(new_loads >= old_loads.min()) & (new_loads <= old_loads.max())]
    if len(errors_at_known_loads) >= lasting_rows:
        _, fastest_error = find_fastest_run(errors_at_known_loads, lasting_rows)
        if fastest_error < -max(_MIN_SPEEDUP, _MIN_SPEEDUP_DEVIATIONS * old_curve.deviation):
            return old_rows[:0]
    return np.asarray(old_rows[old_rows[:, TIME_COLUMN] < data_start_seconds])


def _measure_window_noise(
    observations: LatencyObservations, is_clean: Mask, fit: RegressionFit, repeats: float
) -> _WindowNoise | None:
    """Measure how undisturbed windows scatter around the fit, or return None if there are too few of them.

    The fit is of single rows, but slowdowns are detected in windows, so it is the windows' noise that counts.
    """
    expected = _apply_coefficients(observations.terms, fit.coefficients) * observations.units
    window_expected = observations.sum_by_window(expected, is_clean)
    window_observed = observations.sum_by_window(observations.observed, is_clean)
    window_errors = np.log(divide_or_nan(window_observed, window_expected).clip(min=_MIN_PREDICTION))

    # The fit may have found that much of this time was slow. Leave out the windows where it was.
    max_fitting = expected * np.exp(_MAX_FITTING_DEVIATIONS * fit.deviation)
    window_fitting = observations.sum_by_window(expected, is_clean & (observations.observed <= max_fitting))
    is_measured = (
        observations.is_final
        & (window_expected > 0)
        & (window_fitting >= _MIN_FITTING_RATIO * window_expected)
    )
    errors = window_errors[is_measured]
    if len(errors) < MIN_CLEAN_WINDOWS:
        return None

    median_error, deviation = estimate_median_and_deviation(errors)
    if observations.name.startswith(PREFILL_CURVES):
        # Even a healthy replica's first tokens are more often late than early. So estimate the deviation
        # from the upper side too, but let that at most double it.
        upper_deviation = (np.quantile(errors, 0.9) - median_error) / _P90_DEVIATIONS
        deviation = float(np.clip(upper_deviation, deviation, 2 * deviation))
    deviation *= np.sqrt(1 + _SMALL_SAMPLE_WINDOWS * repeats / len(errors))
    return _WindowNoise(
        median_error=median_error,
        deviation=max(deviation, _MIN_WINDOW_DEVIATION),
        typical_weight=float(np.median(window_expected[is_measured])),
        window_count=len(errors),
    )


def _limit_rows_per_bin(rows: Floats, old_row_count: int, coefficients: Floats) -> Floats:
    """Keep the first `old_row_count` rows, and fill up each bin of load with an even choice of the others."""
    bins = _assign_load_bins(rows[:, FIRST_TERM_COLUMN:] * coefficients)
    chosen_indexes = [np.arange(old_row_count)]
    for bin_members in pd.Series(bins).groupby(bins).indices.values():
        indexes = np.asarray(bin_members)
        new_indexes = indexes[indexes >= old_row_count]
        free_slots = max(_MAX_ROWS_PER_BIN - (len(indexes) - len(new_indexes)), 0)
        evenly_spaced = np.linspace(0, len(new_indexes) - 1, min(free_slots, len(new_indexes))).astype(int)
        chosen_indexes.append(new_indexes[evenly_spaced])
    return np.asarray(rows[np.sort(np.concatenate(chosen_indexes))])


def _assign_load_bins(term_seconds: Floats) -> Ints:
    """Give each row a bin, from the time that each of its terms contributes.

    Rows share a bin if they should take about as long, and mostly because of the same term.
    """
    predicted = np.maximum(term_seconds.sum(axis=1), _MIN_PREDICTION)
    size_classes = np.round(np.log(predicted) / _LOAD_BIN_WIDTH).astype(np.int64)
    largest_terms = term_seconds[:, 1:].argmax(axis=1)  # The first term is the constant.
    return np.asarray(size_classes * term_seconds.shape[1] + largest_terms)
