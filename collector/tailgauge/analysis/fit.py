"""Non-negative least squares on relative error, blind to the points that came out too high."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from tailgauge.model.arrays import Floats, Mask

_MAX_POINTS = 4000
_ROUNDS = 8
_STARTS = 5
_MIN_POINTS_TO_START = 20
_MIN_DEVIATION = 0.01
_MAD_TO_SIGMA = 1.4826
_CLEARLY_BETTER = 0.75


class Fit(NamedTuple):
    coefficients: Floats
    median_error: float

    def predict(self, terms: Floats) -> Floats:
        return terms @ self.coefficients


def center_and_deviation(values: Floats) -> tuple[float, float]:
    """The median, and a standard deviation measured below it, where no incident can widen it."""
    center = float(np.median(values))
    return center, max(_MAD_TO_SIGMA * float(np.median(center - values[values <= center])), _MIN_DEVIATION)


def robust_fit(terms: Floats, observed: Floats) -> Fit:
    """Rows must be in time order, and `observed` above zero."""
    stride = -(-len(observed) // _MAX_POINTS)
    terms, observed = terms[::stride], observed[::stride]
    fit = _refine(terms, observed, np.ones(len(observed), bool))
    # A slow period swells the batch, so a fit that starts from everything can take the one for the
    # cause of the other. A start from some quiet part then ends up closer to most points.
    parts = np.arange(len(observed)) * _STARTS // len(observed)
    if len(observed) >= _STARTS * _MIN_POINTS_TO_START:
        best = min(
            (_refine(terms, observed, parts == part) for part in range(_STARTS)), key=lambda f: f.median_error
        )
        if best.median_error < _CLEARLY_BETTER * fit.median_error:
            return best
    return fit


def _refine(terms: Floats, observed: Floats, kept: Mask) -> Fit:
    scales = np.maximum(terms.mean(axis=0), 1e-12)
    # Errors are relative to the last prediction: relative to the observation they pull the fit low.
    floor = float(np.median(observed)) / 10
    predicted = np.maximum(observed, floor)
    for _ in range(_ROUNDS):
        weights = 1 / predicted[kept]
        solution, _ = nnls(terms[kept] / scales * weights[:, None], observed[kept] * weights, maxiter=1000)
        predicted = np.maximum(terms @ (solution / scales), floor)
        errors = np.log(observed / predicted)
        center, deviation = center_and_deviation(errors[kept])
        kept = (errors <= center + 3 * deviation) & (errors >= center - 8 * deviation)
    return Fit(solution / scales, float(np.median(np.abs(errors))))
