"""Groups windows into runs. A run is a `slice` of consecutive windows."""

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask

# An incident needs this many flagged windows.
MIN_INCIDENT_WINDOWS = 3

# A run bridges a pause between flagged windows if the pause costs at most the maximum. A window without a
# verdict costs 1, and a clearly normal one more. So a pause can be six windows of the first kind, or two of
# the second.
_MAX_PAUSE_COST = 6
_NORMAL_WINDOW_COST = 3


def find_flagged_runs(
    is_flagged: Mask, is_undecided: Mask, allow_pulses: bool = False, windows_per_sample: int = 1
) -> list[slice]:
    """Return the runs that have three flagged windows with at most one normal window among them.

    A window is normal if it is neither flagged nor undecided. `allow_pulses` is for a fault that comes and
    goes: pauses may then be twice as long, and six flagged windows make a run however they are spaced.
    If several windows share a sample, a pause of one such sample is bridged too.
    """
    positions = np.flatnonzero(is_flagged)
    normal_windows_before = np.cumsum(~is_flagged & ~is_undecided)[positions]
    pause_lengths = np.diff(positions) - 1
    pause_costs = pause_lengths + (_NORMAL_WINDOW_COST - 1) * np.diff(normal_windows_before)
    max_pause_cost = 2 * _MAX_PAUSE_COST if allow_pulses else _MAX_PAUSE_COST
    max_pause_cost = max(max_pause_cost, _NORMAL_WINDOW_COST * (windows_per_sample + 1))
    cuts = np.flatnonzero(pause_costs > max_pause_cost) + 1

    runs = []
    groups = zip(np.split(positions, cuts), np.split(normal_windows_before, cuts), strict=True)
    for group_positions, normal_before in groups:
        # For each three flagged windows in succession, count the normal windows between the first and last.
        normal_between: Ints = (
            normal_before[MIN_INCIDENT_WINDOWS - 1 :] - normal_before[: 1 - MIN_INCIDENT_WINDOWS]
        )
        has_enough_pulses = allow_pulses and len(group_positions) >= 2 * MIN_INCIDENT_WINDOWS
        if np.any(normal_between <= 1) or has_enough_pulses:
            runs.append(slice(int(group_positions[0]), int(group_positions[-1]) + 1))
    return runs


def find_unbroken_runs(mask: Mask) -> list[slice]:
    """Return each run of consecutive marked elements."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(int(start), int(stop)) for start, stop in edges.reshape(-1, 2)]


def find_high_scoring_runs(scores: Floats, min_total: float) -> list[slice]:
    """Return the runs whose scores add up to at least `min_total`. This is a CUSUM test.

    A running total starts afresh whenever it falls to zero, or falls by `min_total` from its peak. If that
    peak was high enough, the windows up to the peak are a run.
    """
    runs = []
    start = 0
    stop_at_peak = 0
    total = 0.0
    peak = 0.0
    # The final score of minus infinity ends a run that is still going on.
    for position, score in enumerate([*scores.tolist(), -np.inf]):
        total += score
        if total > peak:
            peak = total
            stop_at_peak = position + 1
        elif total <= max(peak - min_total, 0):
            if peak >= min_total:
                runs.append(slice(start, stop_at_peak))
            start = position + 1
            total = 0.0
            peak = 0.0
    return runs


def do_runs_overlap(run: slice, other_run: slice) -> bool:
    return bool(run.start < other_run.stop and other_run.start < run.stop)


def mark_runs(runs: list[slice], size: int) -> Mask:
    """Return a mask of this size in which the runs are marked."""
    mask = np.zeros(size, bool)
    for run in runs:
        mask[run] = True
    return mask
