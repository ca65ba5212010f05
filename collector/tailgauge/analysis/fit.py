"""Non-negative least squares on relative error, blind to the points that came out too high."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Floats, Mask

MAX_POINTS = 4000

_ROUNDS = 8
_STARTS = 5
_MIN_POINTS_TO_START = 20
_MIN_POINTS_OF_A_TERM = 4
_MIN_DEVIATION = 0.01
_MAD_TO_SIGMA = 1.4826
_CLEARLY_BETTER = 0.75
_EVEN = 0.05
_FASTER = 0.06
_SLOWER = 0.11


class Fit(NamedTuple):
    coefficients: Floats
    errors: Floats  # Logarithms of observed over fitted.
    kept: Mask
    deviation: float

    @property
    def median_error(self) -> float:
        return float(np.median(np.abs(self.errors)))


def center_and_deviation(values: Floats) -> tuple[float, float]:
    """The median, and a standard deviation measured below it, where no incident can widen it."""
    center = float(np.median(values))
    return center, max(_MAD_TO_SIGMA * float(np.median(center - values[values <= center])), _MIN_DEVIATION)


def robust_fit(terms: Floats, observed: Floats, lasting_points: int) -> Fit:
    """Rows must be in time order, and `observed` above zero. `lasting_points` in a row are no accident."""
    fit = _refine(terms, observed, np.ones(len(observed), bool))
    # A slow period swells the batch, so a fit that starts from everything can take the one for the
    # cause of the other. A start from some quiet part then ends up closer to most points.
    parts = np.arange(len(observed)) * _STARTS // len(observed)
    if len(observed) >= _STARTS * _MIN_POINTS_TO_START and not _fits_throughout(fit):
        best = min(
            (_refine(terms, observed, parts == part) for part in range(_STARTS)), key=lambda f: f.median_error
        )
        if best.median_error < _CLEARLY_BETTER * fit.median_error:
            fit = best
    return _of_a_faster_stretch(fit, terms, observed, lasting_points) or fit


def _fits_throughout(fit: Fit) -> bool:
    medians = [np.median(piece) for piece in np.array_split(fit.errors, _STARTS * _STARTS)]
    return bool(np.ptp(medians) < _EVEN)


def fastest_stretch(errors: Floats, points: int) -> tuple[Mask, float]:
    """The points in a row with the lowest median error, and that error."""
    length = min(points, len(errors))
    medians = pd.Series(errors).rolling(length).median().to_numpy()[length - 1 :]
    offsets = np.arange(len(errors)) - int(medians.argmin())
    return (offsets >= 0) & (offsets < points), float(medians.min())


def _of_a_faster_stretch(fit: Fit, terms: Floats, observed: Floats, points: int) -> Fit | None:
    """Nothing makes a replica faster than it is. So a faster stretch is the normal, however short."""
    if len(observed) < 2 * points:
        return None
    stretch, error = fastest_stretch(fit.errors, points)
    if error > -_FASTER:
        return None
    faster = _refine(terms, observed, stretch)
    predicted = observed / np.exp(faster.errors)
    low, high = np.quantile(predicted[faster.kept], [0.02, 0.98])
    # Only at a load that the stretch had is it known that the rest was slower, and not just busier.
    comparable = ~faster.kept & (predicted >= low) & (predicted <= high)
    enough = comparable.sum() >= max(points, np.sum(~faster.kept) / 3)
    if enough and faster.deviation <= 1.2 * fit.deviation and np.median(faster.errors[comparable]) > _SLOWER:
        return faster
    return None


def _refine(terms: Floats, observed: Floats, kept: Mask) -> Fit:
    # SciPy takes half a second to load, and most commands never fit anything.
    from scipy.optimize import nnls

    scales = np.maximum(terms.mean(axis=0), 1e-12)
    # Errors are relative to the last prediction: relative to the observation they pull the fit low.
    floor = float(np.median(observed)) / 10
    predicted = np.maximum(observed, floor)
    for number in range(_ROUNDS):
        weights = 1 / predicted[kept]
        # A term that hardly a row has would be fitted to those rows' noise.
        seen = np.count_nonzero(terms[kept], axis=0) >= _MIN_POINTS_OF_A_TERM
        solution, _ = nnls(
            terms[kept] * seen / scales * weights[:, None], observed[kept] * weights, maxiter=1000
        )
        predicted = np.maximum(terms @ (solution / scales), floor)
        errors = np.log(observed / predicted)
        center, deviation = center_and_deviation(errors[kept])
        before, kept = kept, (errors <= center + 3 * deviation) & (errors >= center - 8 * deviation)
        if number > 1 and np.array_equal(before, kept):
            break
    return Fit(solution / scales, errors, kept, deviation)
