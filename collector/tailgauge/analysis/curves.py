"""Learns how a pace follows the load. A curve keeps rows from every load that it has seen."""

import numpy as np
import pandas as pd

from tailgauge.analysis.fit import MAX_POINTS, center_and_deviation, fastest_stretch, robust_fit
from tailgauge.analysis.grid import ratio
from tailgauge.analysis.paces import Pace
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.baselines import PREFILL_CURVES, Curve
from tailgauge.model.times import SECOND_US

MIN_CLEAN_REQUESTS = 30
MIN_CLEAN_WINDOWS = 6

_MIN_WINDOW_ROWS = 12
_LASTING_SECONDS = 60
_ROWS_PER_CELL = 24
_CELL_WIDTH = 0.1
_FITTING_SHARE = 1 / 3
_SPED_UP = 0.1
_LEAST_DEVIATION = 0.02


def predict(curve: Curve, terms: Floats) -> Floats:
    return np.asarray(np.maximum(terms @ curve.coefficients, 1e-9) * curve.scale)


def expected_seconds(curve: Curve, pace: Pace) -> Floats:
    return predict(curve, pace.terms) * pace.units


def learn_curve(pace: Pace, disturbed: Mask, known: Curve | None) -> Curve | None:
    """None while too little clean data is left: a neighbor that is learned as normal is never found."""
    # A long request carries a neighbor's slowdown into quiet windows, so it is left out whole.
    clean = pace.usable & ~pace.grid.touches(pace.starts, pace.ends, disturbed)
    least = _MIN_WINDOW_ROWS if pace.by_windows else MIN_CLEAN_REQUESTS
    if clean.sum() < least:
        return None
    origin = pace.grid.start_us / SECOND_US
    rows = np.column_stack([origin + pace.ends, ratio(pace.seconds, pace.units), pace.terms])[clean]
    rows = rows[:: -(-len(rows) // MAX_POINTS)]
    lasting = max(least, round(_LASTING_SECONDS / max(float(np.diff(rows[:, 0]).clip(max=10).mean()), 0.1)))
    anchors = _anchors(known, rows, origin, lasting) if known else rows[:0]
    if len(anchors) and known:
        rows = _with_room(np.vstack([anchors, rows]), len(anchors), np.array(known.coefficients))
    fit = robust_fit(rows[:, 2:], rows[:, 1], len(rows) if len(anchors) else lasting)

    expected = np.maximum(pace.terms @ fit.coefficients, 1e-9) * pace.units
    weights = pace.by_window(expected, clean)
    errors = np.log(ratio(pace.by_window(pace.seconds, clean), weights).clip(min=1e-9))
    # The fit may have found that most of this time was slow.
    fitting = clean & (pace.seconds <= expected * np.exp(3 * fit.deviation))
    windows = pace.settled & (weights > 0) & (pace.by_window(expected, fitting) >= _FITTING_SHARE * weights)
    if len(usual := errors[windows]) < MIN_CLEAN_WINDOWS:
        return None
    center, deviation = center_and_deviation(usual)
    # A healthy replica's first tokens are more often late than early.
    if pace.name.startswith(PREFILL_CURVES):
        deviation = float(np.clip((np.quantile(usual, 0.9) - center) / 1.28, deviation, 2 * deviation))
    deviation *= np.sqrt(1 + 12 / len(usual))  # Few windows say little of how far the next will stray.
    kept = rows[fit.kept]
    kept = _with_room(kept, int(fit.kept[: len(anchors)].sum()), fit.coefficients)
    return Curve(
        coefficients=fit.coefficients.tolist(),
        scale=known.scale if known and len(anchors) else float(np.exp(center)),
        deviation=max(deviation, _LEAST_DEVIATION),
        typical_weight=float(np.median(weights[windows])),
        windows=len(usual),
        packed_rows=Curve.pack(kept),
    )


def _anchors(known: Curve, rows: Floats, origin: float, lasting: int) -> Floats:
    """Rows from before this data. They outrank it, so that a slow creep does not become the normal."""
    errors = np.log(rows[:, 1] / np.maximum(rows[:, 2:] @ known.coefficients, 1e-9))
    old = known.rows
    predicted, old_predicted = (part[:, 2:] @ known.coefficients for part in (rows, old))
    familiar = errors[(predicted >= old_predicted.min()) & (predicted <= old_predicted.max())]
    clearly = max(_SPED_UP, 2 * known.deviation)
    if len(familiar) >= lasting and fastest_stretch(familiar, lasting)[1] < -clearly:
        return old[:0]  # It was slow while they were learned.
    return np.asarray(old[old[:, 0] < origin])


def _with_room(rows: Floats, anchors: int, coefficients: Floats) -> Floats:
    """The first `anchors` rows, and of the rest an even choice that fills each cell of load."""
    cells = _cells(rows[:, 2:] * coefficients)
    chosen = [np.arange(anchors)]
    for members in pd.Series(cells).groupby(cells).indices.values():
        new = np.asarray(members)[np.asarray(members) >= anchors]
        room = min(_ROWS_PER_CELL - (len(members) - len(new)), len(new))
        chosen.append(new[np.linspace(0, len(new) - 1, max(room, 0)).astype(int)])
    return np.asarray(rows[np.sort(np.concatenate(chosen))])


def _cells(contributions: Floats) -> Ints:
    """Rows are alike if they should take about as long, mostly for the same reason."""
    size = np.round(np.log(np.maximum(contributions.sum(axis=1), 1e-9)) / _CELL_WIDTH).astype(np.int64)
    return np.asarray(size * contributions.shape[1] + contributions[:, 1:].argmax(axis=1))
