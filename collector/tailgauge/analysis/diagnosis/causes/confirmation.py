"""Checks that contention really caused a slowdown, and did not merely coincide with it.

Naming the wrong neighbor costs a user more than an unexplained incident does, so any of these checks
can veto a cause.
"""

import numpy as np

from tailgauge.analysis.array_math import average_known
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import MIN_INCIDENT_WINDOWS, find_flagged_runs, mark_runs
from tailgauge.model.arrays import Mask

# The cause is rejected if other causes are known to account for this share of the time lost.
_MAX_OTHER_LOSS_RATIO = 0.6

# It is rejected as harmless if it was about as strong (at most this many times weaker) at other times, for
# at least this many windows, and the replica then lost under one part in this many of what it lost now.
_SIMILAR_LEVEL_FACTOR = 1.25
_MIN_HARMLESS_WINDOWS = 6
_HARMLESS_LOSS_DIVISOR = 3

# It is rejected if, while it was absent, the replica had this share of the slowdown (as a logarithm).
_SIMILAR_SLOWDOWN_RATIO = 0.7
# That is checked in this many windows on each side of the period.
_SIDE_WINDOWS = MIN_INCIDENT_WINDOWS + 1

# Bursts are harmless if the engine lost under this share of their time, and clearly under the expected share.
_MAX_HARMLESS_COST_FACTOR = 0.25
_MIN_EXPECTED_COST_FACTOR = 0.7
# If stalls make up this share of the cost, the contention must take this share of a stall's time at once.
_MOSTLY_STALLS_RATIO = 0.6
_MIN_BURST_TO_STALL_RATIO = 0.75


def confirm_cause(
    period: CandidatePeriod, detector: ContentionDetector, slow_run: slice, is_otherwise_unexplained: Mask
) -> CauseEvidence | None:
    """Return the detector's evidence for the period, or None if the contention may be a coincidence.

    `slow_run` is the whole slow time, of which the period may be just one job's turn.
    `is_otherwise_unexplained` marks the windows that no other cause could account for.
    """
    contended_windows = period.windows & detector.is_contended
    if contended_windows.sum() < MIN_INCIDENT_WINDOWS or not period.is_slow:
        return None
    if period.data.is_unaligned[period.run].any():
        return None
    if period.basis == "ttft" and not detector.can_hurt_prefill_alone:
        return None
    if period.anomalies.may_be_speculation_misses(period.windows):
        return None

    level = average_known(detector.level[contended_windows])
    lost_time_ratio = 1 - 1 / period.slowdown.value  # At a slowdown of 2, half of the time is lost.
    is_too_weak = level - detector.baseline < detector.min_share_of_loss * lost_time_ratio
    other_loss_ratio = average_known(detector.other_losses[contended_windows])
    if is_too_weak or other_loss_ratio >= _MAX_OTHER_LOSS_RATIO * lost_time_ratio:
        return None
    if _was_harmless_at_other_times(period, detector, level, slow_run):
        return None
    if _was_as_slow_without_it(period, detector, is_otherwise_unexplained):
        return None
    if is_refuted_by_timing(period, detector, is_otherwise_unexplained & ~detector.is_contended):
        return None
    return detector.explain(period)


def is_refuted_by_timing(period: CandidatePeriod, detector: ContentionDetector, quiet_windows: Mask) -> bool:
    """Whether single seconds or token gaps show that the time was lost to something other than this.

    An engine can pause by itself, as for garbage collection, in the same minutes in which a neighbor is
    active.
    """
    bursts = detector.bursts
    if not bursts or period.basis != "tpot" or bursts.is_sustained(period.run):
        return False
    stalls = period.measure_stalls(_MOSTLY_STALLS_RATIO * np.log(period.decode_slowdown.value), quiet_windows)
    if stalls and bursts.measure_peak_seconds(period.run) < _MIN_BURST_TO_STALL_RATIO * min(
        stalls.mean_seconds, 1
    ):
        return True

    # A steady neighbor's level also varies, with the engine's work, and its single seconds then show nothing.
    has_timing = detector.count_bursts(period.run) or (stalls and bursts.is_uneven(period.run))
    reliability = bursts.measure_reliability(period.run)
    factor = bursts.fit_cost(period.run) if has_timing and reliability else None
    if not factor:
        return False
    return factor.value < min(
        reliability * _MAX_HARMLESS_COST_FACTOR,
        reliability * _MIN_EXPECTED_COST_FACTOR - 2 * factor.standard_error,
    )


def _was_harmless_at_other_times(
    period: CandidatePeriod, detector: ContentionDetector, level: float, slow_run: slice
) -> bool:
    """Whether the same spell of contention was as strong well before or after, with the replica not slow."""
    slowdowns = period.window_slowdowns
    is_undecided = ~slowdowns.is_evaluated | np.isnan(detector.level)
    spells = find_flagged_runs(detector.is_contended, is_undecided, allow_pulses=True)
    spell = next((spell for spell in spells if spell.stop > period.run.start), period.run)
    other_times = mark_runs([spell], len(is_undecided))
    other_times[slow_run] = False
    other_times &= slowdowns.is_evaluated & (_SIMILAR_LEVEL_FACTOR * detector.level > level)
    if other_times.sum() < max(_MIN_HARMLESS_WINDOWS, period.windows.sum() / 2):
        return False
    return slowdowns.estimate(other_times).value - 1 < (period.slowdown.value - 1) / _HARMLESS_LOSS_DIVISOR


def _was_as_slow_without_it(
    period: CandidatePeriod, detector: ContentionDetector, is_otherwise_unexplained: Mask
) -> bool:
    """Whether the slowdown began well before the contention did, or went on well after it ended."""
    slowdowns = period.window_slowdowns
    is_absent = detector.mark_observable() & (detector.level - detector.baseline < detector.margin / 2)
    is_telling = is_absent & is_otherwise_unexplained & slowdowns.is_evaluated
    # Skip the windows into which long requests smear the period's slowdown.
    before_stop = period.run.start - period.blur_windows
    after_start = period.run.stop + period.blur_windows
    before = slice(max(before_stop - _SIDE_WINDOWS, 0), max(before_stop, 0))
    after = slice(after_start, after_start + _SIDE_WINDOWS)
    similar_log_slowdown = _SIMILAR_SLOWDOWN_RATIO * np.log(period.slowdown.value)
    for side in (before, after):
        log_slowdowns = slowdowns.log_slowdown[side][is_telling[side]]
        if (
            len(log_slowdowns) >= MIN_INCIDENT_WINDOWS
            and np.all(log_slowdowns >= similar_log_slowdown / 2)
            and np.mean(log_slowdowns) >= similar_log_slowdown
        ):
            return True
    return False
