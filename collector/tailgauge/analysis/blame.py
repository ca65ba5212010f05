"""Decides which periods are incidents and what caused each. In doubt, nobody is accused."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.accusation import accuse
from tailgauge.analysis.case import Case
from tailgauge.analysis.causes.lineup import Lineup
from tailgauge.analysis.causes.own import cold_start, is_missing_the_cache, is_preempting, own_cause
from tailgauge.analysis.causes.siblings import Siblings
from tailgauge.analysis.causes.suspect import Evidence, Suspect
from tailgauge.analysis.demand import Demand
from tailgauge.analysis.grid import quantile_known
from tailgauge.analysis.normal import Normal
from tailgauge.analysis.periods import Period
from tailgauge.analysis.runs import MIN_WINDOWS, find_runs, unbroken
from tailgauge.model.arrays import Mask
from tailgauge.model.causes import Cause

_UNEXPLAINED_PREFILL = 1.5
_GROWTH_WINDOWS = 72

UNEXPLAINED = Evidence(Cause.UNEXPLAINED, "", "Read the engine's log for this time.")


@dataclass(frozen=True)
class Blame:
    period: Period
    evidence: Evidence
    start_window: float
    end_window: float
    outage: bool = False  # Its clause is the whole sentence.
    suspect: Suspect | None = None


class Hearing:
    """Hears the causes from the best evidence to the weakest. Each gets only windows that are left."""

    def __init__(
        self, case: Case, normal: Normal, demand: Demand, lineup: Lineup, siblings: Siblings
    ) -> None:
        self._case, self._normal, self._demand = case, normal, demand
        self._lineup, self._siblings = lineup, siblings
        self._blames: list[Blame] = []
        self._free = np.ones(case.grid.size, bool)
        self._unjudged = ~normal.decode.judged

    def blames(self) -> list[Blame]:
        normal, lineup = self._normal, self._lineup
        for start, end, evidence in lineup.outages:
            if self._free[run := slice(int(start), math.ceil(end))].mean() > 0.5:
                self._add(Blame(self._period(run), evidence, start, end, outage=True))
        if not normal.learning:
            self._explain(
                normal.slow & ~self._case.unaligned,
                lambda period: lineup.faults.near(period.run) if period.is_slow else None,
            )
            for suspect in lineup.measured:
                self._try(suspect)
            self._explain(normal.slow | normal.raised, cold_start)
            for suspect in lineup.circumstantial:
                self._try(suspect)
            self._explain(normal.slow, self._beyond_its_load)
            self._explain_strain()
            self._explain(normal.prefill.slow_among(self._free), self._only_first_tokens)
            self._explain(normal.raised, self._above_usual)
            self._explain(normal.far_above, self._above_usual)  # A long mild stretch can hide a sharp one.
        # Refusals are a matter of their own, whatever else went on.
        for start, end, evidence in lineup.refusals:
            self._blames.append(
                Blame(self._period(slice(int(start), int(end))), evidence, start, end, outage=True)
            )
        return sorted(self._blames, key=lambda blame: blame.start_window)

    def _period(self, run: slice, only: Mask | None = None) -> Period:
        return Period(run, self._case, self._normal, self._demand, only)

    def _periods(self, flagged: Mask, doubtful: Mask, only: Mask | None = None) -> Iterator[Period]:
        # A pause in light traffic does not part an incident, unless the suspect was away for it.
        skipped = self._case.paused & ~flagged & (True if only is None else only)
        for part in unbroken(self._free):
            places = np.flatnonzero(~skipped[part]) + part.start
            for run in find_runs(flagged[places], doubtful[places], pulses=only is not None):
                period = self._period(slice(int(places[run.start]), int(places[run.stop - 1]) + 1), only)
                if period.has_substance:
                    yield period

    def _add(self, blame: Blame) -> None:
        run = blame.period.run
        blur = 0 if blame.evidence.cause.follows_traffic else blame.period.blur_windows
        self._blames.append(blame)
        self._free[max(run.start - blur, 0) : run.stop + blur] = False

    def _explain(self, flagged: Mask, reason: Callable[[Period], Evidence | None]) -> None:
        for period in self._periods(flagged, self._unjudged):
            if evidence := reason(period):
                self._add(Blame(period, evidence, period.run.start, period.run.stop))

    def _try(self, suspect: Suspect) -> None:
        if suspect.harmless_because or not suspect.contended.any():
            return
        normal, present = self._normal, suspect.presumed & self._free
        others = np.any([other.contended for other in self._lineup.measured if other is not suspect], axis=0)
        slow = normal.decode.slow_among(present)
        if suspect.can_hurt_prefill_alone:
            slow |= normal.prefill.slow_among(present)
        for whole in self._periods(slow, self._unjudged | present, only=present):
            for period in (self._period(turn, present) for turn in suspect.turns(whole)):
                if not (evidence := accuse(period, suspect, whole.run, self._free & ~others)):
                    continue
                # A window that was contended for part of its length shows that part of the full level.
                run, level = period.run, suspect.level - suspect.usual
                full = quantile_known(level[period.windows & suspect.contended])
                first, last = np.nan_to_num(level[[run.start, run.stop - 1]] / full, nan=1).clip(0, 1)
                self._add(
                    Blame(period, evidence, run.start + 1 - first, run.stop - 1 + last, suspect=suspect)
                )

    def _beyond_its_load(self, period: Period) -> Evidence | None:
        if period.basis != "tpot" or not period.is_slow or period.load_explains_most:
            return None
        if is_preempting(period) or (
            is_missing_the_cache(period) and period.prefill.value > period.decode.value
        ):
            return None
        # Siblings point outside the machine only once the machine itself has been looked at.
        counters, windows = self._case.counters, period.windows
        sampled = counters.reported([*counters.hosts, *counters.gpus]) & ~self._case.unaligned
        looked = sampled[windows].mean() >= 0.5
        # A suspect that has only just come cannot be accused yet, but it is not ruled out either.
        quiet = not any(suspect.was_there(windows) for suspect in self._lineup.measured)
        # A cache that stopped hitting, unseen, hurts first tokens far more than the rest.
        maybe_misses = period.prefill.value > period.decode.value**2 and np.isnan(
            self._demand.misses.mean(windows)
        )
        return (
            self._siblings.evidence(period) if looked and quiet and not maybe_misses else None
        ) or UNEXPLAINED

    def _explain_strain(self) -> None:
        demand, normal = self._demand, self._normal
        strains = (*demand.arriving, *demand.served, demand.misses, demand.preemptions)
        strained: Mask = np.any([strain.unmistakable for strain in strains], axis=0)
        felt = normal.raised | normal.slow
        for run in find_runs((strained | felt) & self._free, self._unjudged & self._free):
            if len(inside := np.flatnonzero(strained[run] & self._free[run])) < MIN_WINDOWS:
                continue
            # It begins with the strain, and lasts until the backlog is gone.
            for part in unbroken(self._free[run.start + inside[0] : run.stop]):
                offset = run.start + int(inside[0])
                period = self._period(slice(offset + part.start, offset + part.stop))
                if strained[period.run].sum() < MIN_WINDOWS or self._is_aftermath(period):
                    continue
                if period.is_felt and (evidence := own_cause(period)) and not _is_growth(period, evidence):
                    self._add(Blame(period, evidence, period.run.start, period.run.stop))

    def _only_first_tokens(self, period: Period) -> Evidence | None:
        clear = period.prefill.exceeds(_UNEXPLAINED_PREFILL) and period.is_far_above_usual
        return (own_cause(period) or UNEXPLAINED) if clear and not self._is_aftermath(period) else None

    def _above_usual(self, period: Period) -> Evidence | None:
        # Random arrivals bunch up now and then. That is no incident unless latency stands out.
        if not period.is_far_above_usual or self._is_aftermath(period):
            return None
        return own_cause(period) or UNEXPLAINED

    def _is_aftermath(self, period: Period) -> bool:
        """The backlog that an incident leaves behind is part of it."""
        follows = not self._free[max(period.run.start - 2, 0) : period.run.start].all()
        return follows and not any(one.unmistakable[period.run].any() for one in self._demand.arriving)


def _is_growth(period: Period, evidence: Evidence) -> bool:
    """Traffic that stays up and costs little is the time of day, and no incident."""
    lasting = period.run.stop - period.run.start > _GROWTH_WINDOWS
    return evidence.cause is Cause.OWN_LOAD and lasting and not period.is_far_above_usual
