"""Makes sense of the activity that a GPU's driver reports for each process.

NVIDIA's driver does not measure it. Five times a second, it credits all of the GPU's busy time to the process
that ran last. That is right on average while the GPU is busy, but each reading is a matter of chance. And
when the engine stops, its last work is credited to whoever uses the GPU next, however briefly.
"""

import numpy as np

from tailgauge.analysis.array_math import average_by_weight, average_known, find_quantile
from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

DRAW_SECONDS = 0.2

# A process that takes 2% of the time is seldom missed by every draw for more than this many windows.
_MAX_MISSED_WINDOWS = 9
# A change of the level must make the readings more likely by this much, as a logarithm.
_CHANGE_PENALTY = 4.5
_MAX_STEADY_WINDOWS = 120  # This bounds the search. A level is exact enough after so long.

# The GPU counts as fully busy in the seconds that come within this margin of this quantile, which is taken
# to be at least this high.
_FULLY_BUSY_QUANTILE = 0.75
_FULLY_BUSY_MARGIN = 0.03
_MIN_FULLY_BUSY_RATIO = 0.8
_MIN_FULLY_BUSY_SECONDS = 5
# A process's activity is the engine's if it had under this share of it in those seconds, and if
# the GPU was idle for this much more of the seconds in which it had any.
_MAX_MISATTRIBUTED_RATIO = 0.4
_MIN_IDLE_RATIO = 0.1
# Each stop of the engine gives away half a draw on average, so its stops cannot account for more than this.
_MAX_MISATTRIBUTED_ACTIVITY = 0.2
# Any job that runs now and then wins a few draws by chance, so activity in fewer seconds shows nothing.
_MIN_ACTIVE_SECONDS = 5
# A job with up to this much activity counts only if the GPU is busier in the seconds in which it shows.
_MAX_FAINT_ACTIVITY = 0.03
# That test is skipped on a GPU that is already this busy, since a job could hardly add to it.
_MAX_BUSY_RATIO_WITH_ROOM = 0.85


def remove_sampling_noise(activity: Floats) -> Floats:
    """Return the activity in each window, averaged over each stretch in which only chance changed it."""
    smoothed = activity.copy()
    active_windows = np.flatnonzero(activity > 0)
    for cluster in np.split(
        active_windows, np.flatnonzero(np.diff(active_windows) > _MAX_MISSED_WINDOWS) + 1
    ):
        if len(cluster) > 1:
            windows = np.arange(cluster[0], cluster[-1] + 1)
            windows = windows[~np.isnan(activity[windows])]
            smoothed[windows] = _fit_steps(activity[windows])
    return smoothed


def is_chance(use: Floats) -> bool:
    """Whether a job was active in too few of these seconds to show that it took any time."""
    return bool(np.count_nonzero(use) < _MIN_ACTIVE_SECONDS)


def is_misattributed(use: Floats, busy_ratio: Floats) -> bool:
    """Whether a job was credited with the engine's work, going by the seconds in which the engine had any.

    A job that takes time from the engine keeps the GPU busy. One that only runs after the engine has stopped
    shows in the seconds in which the GPU was partly idle, and makes it no busier.
    """
    is_active = use > 0
    if average_known(use) <= _MAX_FAINT_ACTIVITY and (
        average_known(busy_ratio[is_active])
        <= average_known(busy_ratio[~is_active])
        < _MAX_BUSY_RATIO_WITH_ROOM
    ):
        return True
    full_ratio = np.fmax(find_quantile(busy_ratio, _FULLY_BUSY_QUANTILE), _MIN_FULLY_BUSY_RATIO)
    is_fully_busy = busy_ratio >= full_ratio - _FULLY_BUSY_MARGIN
    was_partly_idle = average_by_weight(busy_ratio, use) <= full_ratio - _MIN_IDLE_RATIO
    if not was_partly_idle or average_known(use) > _MAX_MISATTRIBUTED_ACTIVITY:
        return False
    if is_fully_busy.sum() < _MIN_FULLY_BUSY_SECONDS:
        return True
    return average_known(use[is_fully_busy]) < _MAX_MISATTRIBUTED_RATIO * average_known(use)


def _fit_steps(activity: Floats) -> Floats:
    """Return the likeliest step function for these means of draws, by optimal partitioning."""
    # SciPy takes half a second to load, and most commands never fit anything.
    from scipy.special import entr

    draws_per_window = WINDOW_SECONDS / DRAW_SECONDS
    sums = np.append(0, np.cumsum(activity))
    costs = np.zeros(len(sums))
    best_starts = np.zeros(len(sums), int)
    for stop in range(1, len(sums)):
        starts = np.arange(max(stop - _MAX_STEADY_WINDOWS, 0), stop)
        means = ((sums[stop] - sums[starts]) / (stop - starts)).clip(0, 1)
        totals = costs[starts] + draws_per_window * (stop - starts) * (entr(means) + entr(1 - means))
        best_starts[stop] = starts[totals.argmin()]
        costs[stop] = totals.min() + _CHANGE_PENALTY

    steps = np.empty(len(activity))
    stop = len(activity)
    while stop:
        start = int(best_starts[stop])
        steps[start:stop] = activity[start:stop].mean()
        stop = start
    return steps
