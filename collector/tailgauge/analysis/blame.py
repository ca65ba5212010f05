"""Decides which periods are incidents and what caused each. In doubt, nobody is accused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.baseline import Baseline
from tailgauge.analysis.grid import mean_known, quantile_known
from tailgauge.analysis.periods import Period
from tailgauge.analysis.runs import find_runs, marked
from tailgauge.analysis.suspect import Evidence, Suspect
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Mask
from tailgauge.model.incidents import Cause

_MIN_REQUESTS = 4
_EXPLAINED_OTHERWISE = 0.6
_ALIBI_WINDOWS = 6
_LOUDER = 1.25
_UNMISTAKABLE_DEVIATIONS = 5


@dataclass(frozen=True)
class Blame:
    period: Period
    cause: Cause
    start_window: float
    end_window: float
    evidence: Evidence | None = None


def assign_blame(traffic: Traffic, baseline: Baseline, suspects: Sequence[Suspect]) -> list[Blame]:
    judged, size = baseline.judged, traffic.grid.size
    flagged = judged & (
        baseline.slow | baseline.raised(traffic.window_tpot_seconds, traffic.window_ttft_seconds)
    )
    calm = ~marked(find_runs(flagged, ~judged), size) & (traffic.grid.edges[1:] <= traffic.horizon)

    def periods(windows: Mask, doubtful: Mask, pulses: bool = False) -> Iterator[Period]:
        found = (Period(run, traffic, baseline, calm) for run in find_runs(windows, doubtful, pulses))
        return (period for period in found if period.requests >= _MIN_REQUESTS)

    accusations = [
        blame
        for suspect in suspects
        for period in periods(baseline.slow & suspect.contended, ~judged | suspect.contended, pulses=True)
        if (blame := _accuse(period, suspect))
    ]

    def rank(blame: Blame) -> tuple[bool, int]:
        """Where two suspects fit, one that was seen goes before one that is inferred, then the longer."""
        assert blame.evidence
        return blame.evidence.inferred, blame.period.run.start - blame.period.run.stop

    blames: list[Blame] = []
    taken, accounted = np.zeros(size, bool), np.zeros(size, bool)  # The second includes the blur.
    for blame in sorted(accusations, key=rank):
        run, blur = blame.period.run, blame.period.blur_windows
        if not taken[run].any():
            blames.append(blame)
            taken[run] = True
            accounted[max(run.start - blur, 0) : run.stop + blur] = True

    for period in periods(flagged & ~accounted, ~judged & ~accounted):
        follows_neighbor = accounted[max(period.run.start - 2, 0) : period.run.start].any()
        if cause := _cause_without_neighbor(period, bool(follows_neighbor)):
            blames.append(Blame(period, cause, period.run.start, period.run.stop))
    return sorted(blames, key=lambda blame: blame.start_window)


def _accuse(period: Period, suspect: Suspect) -> Blame | None:
    run = period.run
    level = mean_known(suspect.level[run])
    lost_share = 1 - 1 / period.slowdown
    if level - suspect.usual < suspect.min_share_of_loss * lost_share or period.load_could_explain:
        return None
    if mean_known(suspect.other_losses[run]) >= _EXPLAINED_OTHERWISE * lost_share:
        return None
    if _has_alibi(period, suspect, level) or not (evidence := suspect.evidence(run)):
        return None
    # A window that was contended for part of its length shows that part of the full level.
    full = quantile_known(suspect.level[run][suspect.contended[run]])
    first, last = (min(float(suspect.level[window]) / full, 1.0) for window in (run.start, run.stop - 1))
    return Blame(period, suspect.cause, run.start + 1 - first, run.stop - 1 + last, evidence)


def _has_alibi(period: Period, suspect: Suspect, level: float) -> bool:
    """Whether the suspect was just as loud for a good while before or after, and did no harm then."""
    run, slowdown = period.run, period.baseline.slowdown
    stays = find_runs(suspect.contended, ~period.baseline.judged | np.isnan(suspect.level), pulses=True)
    stay = next((stay for stay in stays if stay.stop > run.start), run)
    harmless = (slowdown[stay] - 1 < (period.slowdown - 1) / 3) & (_LOUDER * suspect.level[stay] > level)
    return bool(harmless.sum() >= max(_ALIBI_WINDOWS, (run.stop - run.start) / 2))


def _cause_without_neighbor(period: Period, follows_neighbor: bool) -> Cause | None:
    if period.is_slow:
        return Cause.OWN_LOAD if period.load_explains_most else Cause.UNEXPLAINED
    far_above_usual = period.baseline.far_above_usual(period.tpot_seconds, period.ttft_seconds)
    # Random arrivals bunch up now and then. That is no incident unless latency or the surge stands out.
    if period.surge and (far_above_usual or period.surge.deviations >= _UNMISTAKABLE_DEVIATIONS):
        return Cause.OWN_LOAD
    # The backlog that a neighbor leaves behind is part of its incident.
    return Cause.UNEXPLAINED if far_above_usual and not follows_neighbor else None
