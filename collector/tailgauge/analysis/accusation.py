"""Whether a suspect that was there while the replica was slow can be blamed for it."""

import numpy as np

from tailgauge.analysis.causes.suspect import Evidence, Suspect
from tailgauge.analysis.grid import mean_known
from tailgauge.analysis.periods import Period
from tailgauge.analysis.runs import MIN_WINDOWS, find_runs
from tailgauge.model.arrays import Mask

_EXPLAINED_OTHERWISE = 0.6
_ALIBI_WINDOWS = 6
_LOUDER = 1.25
_AS_SLOW = 0.7


def accuse(period: Period, suspect: Suspect, whole: slice, free: Mask) -> Evidence | None:
    """`whole` is the slow run, of which the period may be one job's turn.

    `free` are the windows that no other cause could account for.
    """
    seen = period.windows & suspect.contended
    if seen.sum() < MIN_WINDOWS or not period.is_slow or period.case.unaligned[period.run].any():
        return None
    if period.basis == "ttft" and not suspect.can_hurt_prefill_alone:
        return None
    level, lost_share = mean_known(suspect.level[seen]), 1 - 1 / period.slowdown.value
    if level - suspect.usual < suspect.min_share_of_loss * lost_share:
        return None
    if mean_known(suspect.other_losses[seen]) >= _EXPLAINED_OTHERWISE * lost_share:
        return None
    if _did_no_harm_at_other_times(period, suspect, level, whole) or _as_slow_without_it(
        period, suspect, free
    ):
        return None
    return suspect.evidence(period)


def _did_no_harm_at_other_times(period: Period, suspect: Suspect, level: float, whole: slice) -> bool:
    """Whether it was just as loud for a good while before or after, and the replica was not slow then."""
    run, view = period.run, period.view
    stays = find_runs(suspect.contended, ~view.judged | np.isnan(suspect.level), pulses=True)
    stay = next((stay for stay in stays if stay.stop > run.start), run)
    elsewhere = np.zeros(len(view.judged), bool)
    elsewhere[stay] = True
    elsewhere[whole] = False
    elsewhere &= view.judged & (_LOUDER * suspect.level > level)
    if elsewhere.sum() < max(_ALIBI_WINDOWS, period.windows.sum() / 2):
        return False
    return view.over(elsewhere).value - 1 < (period.slowdown.value - 1) / 3


def _as_slow_without_it(period: Period, suspect: Suspect, free: Mask) -> bool:
    """Whether the same slowdown began well before it came, or went on well after it left."""
    run, view, blur = period.run, period.view, period.blur_windows
    absent = free & view.judged & suspect.could_see() & (suspect.level - suspect.usual < suspect.margin / 2)
    sides = (
        slice(max(run.start - blur - MIN_WINDOWS - 1, 0), max(run.start - blur, 0)),
        slice(run.stop + blur, run.stop + blur + MIN_WINDOWS + 1),
    )
    least = _AS_SLOW * np.log(period.slowdown.value)
    return any(
        np.sum(absent[side]) >= MIN_WINDOWS
        and np.all(view.excess[side][absent[side]] >= least / 2)
        and np.mean(view.excess[side][absent[side]]) >= least
        for side in sides
    )
