"""Groups flagged windows into periods."""

import numpy as np

from tailgauge.model.arrays import Floats, Mask

MIN_WINDOWS = 3
_BRIDGE = 6  # A pause inside a period may last this many doubtful windows, or a third as many normal ones.
_NORMAL_COST = 3


def find_runs(flagged: Mask, doubtful: Mask, pulses: bool = False) -> list[slice]:
    """Periods with three flagged windows nearly in a row. A `doubtful` window speaks for neither side.

    With `pulses`, twice as many windows count too when they come apart, and pauses may be twice as long.
    """
    positions = np.flatnonzero(flagged)
    normal_before = np.cumsum(~flagged & ~doubtful)[positions]
    pause_costs = np.diff(positions) - 1 + (_NORMAL_COST - 1) * np.diff(normal_before)
    cuts = np.flatnonzero(pause_costs > _BRIDGE * (1 + pulses)) + 1
    runs = []
    for members, normals in zip(np.split(positions, cuts), np.split(normal_before, cuts), strict=True):
        in_a_row = np.any(normals[MIN_WINDOWS - 1 :] - normals[: 1 - MIN_WINDOWS] <= 1)
        if in_a_row or (pulses and len(members) >= 2 * MIN_WINDOWS):
            runs.append(slice(int(members[0]), int(members[-1]) + 1))
    return runs


def marked(runs: list[slice], size: int) -> Mask:
    mask = np.zeros(size, bool)
    for run in runs:
        mask[run] = True
    return mask


def unbroken(mask: Mask) -> list[slice]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]


def high_scoring(scores: Floats, least: float) -> list[slice]:
    """Stretches whose scores add up to `least`. One ends at its peak, once the sum has fallen by as much."""
    stretches = []
    start = stop = 0
    total = peak = 0.0
    for position, score in enumerate([*scores.tolist(), -np.inf]):
        total += score
        if total > peak:
            peak, stop = total, position + 1
        elif total <= max(peak - least, 0):
            if peak >= least:
                stretches.append(slice(start, stop))
            start, total, peak = position + 1, 0.0, 0.0
    return stretches
