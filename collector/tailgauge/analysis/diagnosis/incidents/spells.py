"""Finds harm that is too small or too brief to flag any window, by starting from the suspect.

A "spell" is a time in which a detector saw some contention, however faint. Its windows are pooled and
compared with those around it, which shows a cost of a few percent. That is a steady neighbor that takes
little, or one whose short bursts stall the engine.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import average_by_weight, average_known, average_nearby
from tailgauge.analysis.diagnosis.causes.confirmation import is_refuted_by_timing
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.culprits import split_at_handovers
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.costs import CostEstimator, CostFactor, Suspect
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import (
    MIN_INCIDENT_WINDOWS,
    do_runs_overlap,
    find_flagged_runs,
    find_unbroken_runs,
    mark_runs,
)
from tailgauge.analysis.diagnosis.incidents.claims import Attribution, WindowClaims
from tailgauge.analysis.diagnosis.incidents.stalls import MIN_STALL_SHARE
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.incidents import MIN_MAJOR_SLOWDOWN, Stalls

_MIN_SPELL_WINDOWS = 5
# Noise just before or after a spell must not lengthen it. So a window belongs to it only if its level rose
# by this share of what is typical of the spell.
_MIN_RELATIVE_EXCESS = 0.25
# A spell is cut where its level changes by this factor, if that makes this share of all its variance.
_MIN_CHANGE_FACTOR = 1.8
_MIN_CHANGE_VARIANCE_RATIO = 0.6

# The smallest costs that are an incident. Stalls that take 1% of the time can double the P99 of the gaps.
_MIN_STALL_COST = 0.01
_MIN_MEAN_BURST_COST = 0.02  # If only the mean shows what the bursts cost.
_MIN_STEADY_COST = 0.05
# A cost must be this many standard errors above zero. Single seconds are many and far from normal, so a fit
# of those must do better.
_MIN_DEVIATIONS = 3
_MIN_DEVIATIONS_BY_SECOND = 3.5
# It must also be at least this share of the time that the contention took, or the contention was harmless
# and something else happened to coincide with it.
_MIN_COST_FACTOR = 0.33
_MIN_DRAWN_COST_FACTOR = 0.12  # A burst that is much shorter than a draw is credited with the whole draw.
# Stalls are faint if they make this share of the expected cost, by this many standard errors.
_MIN_FAINT_STALL_FACTOR = 0.2
_MIN_FAINT_DEVIATIONS = 2
# A steady user of a resource fills whatever pauses the engine makes by itself. So unless the level comes in
# bursts, it must rise by this share of its baseline.
_MIN_STEADY_RISE_RATIO = 0.75


class _Harm(NamedTuple):
    """What a spell cost, and the stalls in which it did so, if it was not steady."""

    cost: CostFactor
    stalls: Stalls | None


class SpellAttributor:
    """Claims the spells of contention that certainly cost the replica something."""

    def __init__(self, claims: WindowClaims, anomalies: WindowAnomalies) -> None:
        self._claims = claims
        self._anomalies = anomalies

    def claim_spells(self, detector: ContentionDetector) -> None:
        """Claim the detector's harmful spells.

        Noise makes parts of a mild spell slow enough to have been claimed already. The whole replaces those.
        """
        if detector.faint_margin is None or detector.harmless_reason:
            return
        claims = self._claims
        earlier = [claimed for claimed in claims.attributions if claimed.contention_detector is detector]
        is_available = claims.mark_unclaimed(ignoring=earlier)
        for faint_detector, run in _find_spells(detector, is_available):
            parts = [
                claimed
                for claimed in earlier
                if claimed in claims.attributions and do_runs_overlap(claimed.period.run, run)
            ]
            if not parts:
                self._claim_if_harmful(faint_detector, run, is_available, parts)
            elif not self._is_continuation(faint_detector, run, parts) or not self._claim_if_harmful(
                faint_detector, run, is_available, parts
            ):
                # The earlier claims stand, but a weaker job may have come before or after them.
                is_left = claims.is_unclaimed & mark_runs([run], len(is_available))
                for other_detector, other_run in _find_spells(detector, is_left):
                    self._claim_if_harmful(other_detector, other_run, claims.is_unclaimed, [])

    def claim_standing_bursts(self, detector: ContentionDetector) -> None:
        """Claim bursts that have gone on for so long that the baseline includes them.

        Only single seconds show those, by comparison with the seconds between the bursts.
        """
        if detector.faint_margin is None or detector.harmless_reason or detector.baseline < _MIN_STALL_COST:
            return
        if not detector.bursts or not detector.baseline - detector.bursts.quiet_level >= _MIN_STALL_COST:
            return
        claims = self._claims
        sensitive_detector = detector.make_sensitive(baseline=detector.bursts.quiet_level)
        # By chance, some times had enough more of the bursts to be spells. The whole replaces those.
        spells = [
            claimed
            for claimed in claims.attributions
            if claimed.slowdown and isinstance(claimed.contention_detector, type(detector))
        ]
        of_traffic = [
            claimed for claimed in claims.attributions if claimed.evidence.cause.traits.follows_traffic
        ]
        is_in_spell = mark_runs([spell.period.run for spell in spells], len(claims.is_unclaimed))
        for run in list(_find_runs(sensitive_detector, claims.mark_unclaimed(ignoring=spells + of_traffic))):
            # The bursts must show outside the spells too, or one spell would be stretched over all of the
            # data.
            rests = find_unbroken_runs(mark_runs([run], len(is_in_spell)) & ~is_in_spell)
            longest_rest = max(rests, key=lambda rest: rest.stop - rest.start, default=None)
            if not longest_rest or not fit_burst_cost(sensitive_detector, longest_rest):
                continue
            rest_evidence = sensitive_detector.explain(claims.make_period(longest_rest))
            parts = [spell for spell in spells if do_runs_overlap(spell.period.run, run)]
            if rest_evidence and any(part.evidence.culprit != rest_evidence.culprit for part in parts):
                run = longest_rest
                parts = []
            period = claims.make_period(run)
            if rest_evidence and _can_be_judged(period):
                self._claim(
                    period, sensitive_detector, _measure_harm_by_second(period, sensitive_detector), parts
                )

    def _is_continuation(self, detector: ContentionDetector, run: slice, parts: list[Attribution]) -> bool:
        """Whether the spell contains its claimed parts, and goes on outside them at about the same level."""
        overhangs = [
            max(run.start - part.period.run.start, part.period.run.stop - run.stop) for part in parts
        ]
        if max(overhangs) >= MIN_INCIDENT_WINDOWS:
            return False
        is_unclaimed = self._claims.is_unclaimed[run]
        if is_unclaimed.sum() < _MIN_SPELL_WINDOWS / 2 or is_unclaimed.all():
            return False
        excess = detector.excess_level[run]
        return bool(2 * excess[is_unclaimed].mean() >= excess[~is_unclaimed].mean())

    def _claim_if_harmful(
        self, detector: ContentionDetector, run: slice, is_available: Mask, replaced: list[Attribution]
    ) -> bool:
        """Claim one spell in place of the `replaced` attributions, and return whether that was done."""
        period = self._claims.make_period(run)
        if not _can_be_judged(period):
            return False
        is_comparable = is_available & (period.windows | ~detector.is_contended)
        return self._claim(period, detector, self._measure_harm(period, detector, is_comparable), replaced)

    def _claim(
        self,
        period: CandidatePeriod,
        detector: ContentionDetector,
        harm: _Harm | None,
        replaced: list[Attribution],
    ) -> bool:
        evidence = detector.explain(period) if harm else None
        if not harm or not evidence or any(part.evidence.culprit != evidence.culprit for part in replaced):
            return False
        self._claims.withdraw(replaced)
        # A small cost must not hide an overload, or a worse slowdown, that comes during its spell.
        decode = self._anomalies.decode
        remainder = replace(decode, log_slowdown=decode.log_slowdown - harm.cost.value)
        is_worse = remainder.mark_slow(period.windows)
        if harm.cost.value < np.log(MIN_MAJOR_SLOWDOWN):
            is_worse |= self._anomalies.is_raised
        slowdown = harm.cost.to_slowdown()
        run = period.run
        attribution = Attribution(
            period,
            evidence,
            run.start,
            run.stop,
            contention_detector=detector,
            stalls=detector.group_stalls(harm.stalls, run),
            slowdown=slowdown,
        )
        self._claims.claim(attribution, leaving=is_worse)
        return True

    def _measure_harm(
        self, period: CandidatePeriod, detector: ContentionDetector, is_comparable: Mask
    ) -> _Harm | None:
        """Return the harm by the most exact test that confirms any, or None if none does."""
        anomalies = self._anomalies
        busy_windows = period.windows & period.data.is_busy
        expected_cost = average_known(detector.expected_cost[busy_windows])
        if not expected_cost >= _MIN_STALL_COST:
            return None

        def fit(
            estimator: CostEstimator,
            min_cost: float,
            blur_windows: int = 0,
            min_factor: float = _MIN_COST_FACTOR,
            min_deviations: float = _MIN_DEVIATIONS,
        ) -> CostFactor | None:
            slowdowns = estimator.slowdowns
            if np.sum(slowdowns.is_evaluated & period.windows) < _MIN_SPELL_WINDOWS:
                return None
            suspect = Suspect(average_nearby(period.windows.astype(float), blur_windows // 2))
            [cost] = estimator.fit([suspect], period.run, is_comparable)
            allowance = slowdowns.estimate(period.windows, period.has_more_demand).load_allowance
            certain_cost = cost._replace(value=cost.value - allowance)
            is_in_proportion = (
                max(min_cost, min_factor * expected_cost) <= certain_cost.value
                and detector.min_share_of_loss * cost.value <= expected_cost
            )
            if not is_in_proportion or not certain_cost.is_beyond_chance(min_deviations):
                return None
            return (
                cost if _changes_at_both_ends(estimator, suspect, period.run, is_comparable, cost) else None
            )

        # A GPU neighbor also takes more of the GPU while the engine lacks a CPU, and so on.
        if average_known(detector.other_losses[busy_windows]) >= expected_cost:
            return _measure_harm_by_second(period, detector)
        comes_in_bursts = detector.count_bursts(period.run) > 0
        min_steady_cost = max(detector.min_steady_cost, _MIN_STEADY_RISE_RATIO * detector.baseline)
        if not comes_in_bursts and expected_cost < min_steady_cost:
            return None
        quiet_windows = is_comparable & ~period.windows
        if is_refuted_by_timing(period, detector, quiet_windows):
            return _measure_harm_by_second(period, detector)
        stall_cost = fit(anomalies.stall_costs, _MIN_STALL_COST)
        if stall_cost and stall_cost.value >= MIN_STALL_SHARE * expected_cost:
            stalls = anomalies.stalls.measure(period.windows, quiet_windows)
            return _Harm(stall_cost, stalls or detector.estimate_stalls(period, stall_cost.value))
        if harm := _measure_harm_by_second(period, detector):
            return harm
        if anomalies.may_be_speculation_misses(period.windows):
            return None
        if detector.draw_seconds:
            # Draws miss short bursts, and only a part of the steps that those slow become long gaps. So
            # faint stalls show the bursts, and the mean has to confirm their cost.
            faint_cost = fit(anomalies.stall_costs, 0, 0, _MIN_FAINT_STALL_FACTOR, _MIN_FAINT_DEVIATIONS)
            cost = faint_cost and (
                fit(anomalies.decode_costs, _MIN_STALL_COST, period.blur_windows) or stall_cost
            )
            if cost and (stalls := anomalies.stalls.measure(period.windows, quiet_windows)):
                return _Harm(cost, stalls)
        min_cost = _MIN_MEAN_BURST_COST if comes_in_bursts else _MIN_STEADY_COST
        mean_cost = fit(anomalies.decode_costs, min_cost, period.blur_windows)
        return _Harm(mean_cost, detector.estimate_stalls(period, mean_cost.value)) if mean_cost else None


def fit_burst_cost(detector: ContentionDetector, run: slice) -> CostFactor | None:
    """Return how much of its time each of the detector's bursts cost, if that is certain and substantial."""
    if not detector.bursts or not detector.bursts.is_uneven(run):
        return None
    factor = detector.bursts.fit_cost(run)
    if not factor or not factor.is_beyond_chance(_MIN_DEVIATIONS_BY_SECOND):
        return None
    if not detector.bursts.is_drawn:
        return factor if factor.value >= _MIN_COST_FACTOR else None
    # Chance in the level lowers the fitted cost, so the fit shows only that the bursts cost what they took.
    if factor.value < _MIN_DRAWN_COST_FACTOR:
        return None
    return CostFactor(max(factor.value, detector.cost_factor), detector.cost_factor_deviation)


def _changes_at_both_ends(
    estimator: CostEstimator, suspect: Suspect, run: slice, is_comparable: Mask, cost: CostFactor
) -> bool:
    """Whether nothing shows that the cost began before the spell, or went on after it."""
    positions = np.arange(len(is_comparable))
    for is_outside in (positions < run.start, positions >= run.stop):
        # With its own level for the other side, the fit compares the spell with this side alone.
        other_side = Suspect(1.0 * ~(is_outside | mark_runs([run], len(positions))))
        baseline_error = Suspect(np.ones(len(positions)))
        change, _, _ = estimator.fit([suspect, other_side, baseline_error], run, is_comparable)
        shortfall = change._replace(value=cost.value - change.value)
        if change.value < _MIN_COST_FACTOR * cost.value and shortfall.is_beyond_chance(_MIN_DEVIATIONS):
            return False
    return True


def _can_be_judged(period: CandidatePeriod) -> bool:
    return period.has_enough_traffic and not period.data.is_unaligned[period.run].any()


def _measure_harm_by_second(period: CandidatePeriod, detector: ContentionDetector) -> _Harm | None:
    """Return the harm if tokens were late in just the seconds of the detector's bursts."""
    expected_cost = average_known(detector.expected_cost[period.windows & period.data.is_busy])
    factor = fit_burst_cost(detector, period.run)
    if not factor or factor.value * expected_cost < _MIN_STALL_COST:
        return None
    cost = CostFactor(factor.value * expected_cost, factor.standard_error * expected_cost)
    stalls = detector.estimate_stalls(period, cost.value)
    if not stalls:
        # The bursts are too frequent to count, so only token gaps can show them to be stalls.
        stalls = period.measure_stalls(MIN_STALL_SHARE * cost.value, detector.is_quiet)
    return _Harm(cost, stalls)


def _find_spells(
    detector: ContentionDetector, is_available: Mask
) -> Iterator[tuple[ContentionDetector, slice]]:
    """Yield each job's spells among the available windows, with the detector set to see just that much."""
    faint_detector = detector.make_sensitive()
    runs = _find_runs(faint_detector, is_available)
    for rough_run in chain.from_iterable(_split_at_changes(run, faint_detector) for run in runs):
        excess = faint_detector.excess_level[rough_run]
        spell_detector = detector.make_sensitive(_MIN_RELATIVE_EXCESS * average_by_weight(excess, excess))
        for untrimmed_run in _find_runs(spell_detector, mark_runs([rough_run], len(is_available))):
            run = _trim(untrimmed_run, spell_detector)
            contended_windows = spell_detector.is_contended & mark_runs([run], len(is_available))
            candidates = spell_detector.rank_culprits(contended_windows)
            for turn in split_at_handovers(run, contended_windows, candidates):
                if turn.stop - turn.start >= _MIN_SPELL_WINDOWS:
                    yield spell_detector, turn


def _split_at_changes(run: slice, detector: ContentionDetector) -> list[slice]:
    """Cut a run wherever its level clearly rose or fell for good, since each part has its own cost."""
    windows = np.flatnonzero(detector.is_contended[run]) + run.start
    costs = detector.expected_cost[windows]
    counts_before = np.arange(_MIN_SPELL_WINDOWS, len(costs) - _MIN_SPELL_WINDOWS + 1)
    if not len(counts_before):
        return [run]
    sums_before = np.cumsum(costs)[counts_before - 1]
    counts_after = len(costs) - counts_before
    differences = sums_before / counts_before - (costs.sum() - sums_before) / counts_after
    explained_squares = differences**2 * counts_before * counts_after / len(costs)
    cut = int(counts_before[explained_squares.argmax()])
    lower, higher = sorted([costs[:cut].mean(), costs[cut:].mean()])
    is_clear = explained_squares.max() >= _MIN_CHANGE_VARIANCE_RATIO * len(costs) * costs.var()
    if not is_clear or higher < _MIN_CHANGE_FACTOR * lower:
        return [run]
    before = slice(run.start, int(windows[cut]))
    return _split_at_changes(before, detector) + _split_at_changes(slice(before.stop, run.stop), detector)


def _find_runs(detector: ContentionDetector, is_available: Mask) -> Iterator[slice]:
    """Yield the runs of contention. An idle engine waits for nothing, so a pause in traffic ends no run."""
    # Contention costs nothing once the traffic has stopped for longer than a pause.
    is_contended = detector.is_contended & (detector.data.is_busy | detector.data.is_paused)
    is_skipped = detector.data.is_paused & ~is_contended
    for available_run in find_unbroken_runs(is_available):
        windows = np.flatnonzero(~is_skipped[available_run]) + available_run.start
        for run in find_flagged_runs(
            is_contended[windows], np.isnan(detector.level[windows]), allow_pulses=True
        ):
            if run.stop - run.start >= _MIN_SPELL_WINDOWS:
                yield slice(int(windows[run.start]), int(windows[run.stop - 1]) + 1)


def _trim(run: slice, detector: ContentionDetector) -> slice:
    """Cut off each end of a run as far as its level averaged under half of the run's."""
    is_telling = (detector.is_contended | detector.is_quiet)[run] & ~np.isnan(detector.level[run])
    excess = detector.excess_level[run]
    totals = np.append(0, np.cumsum(is_telling * (excess - excess[is_telling].mean() / 2)))
    stop = int(totals.argmax())
    return slice(run.start + int(totals[:stop].argmin()), run.start + stop)
