"""Flags the windows in which a replica's latency stood out: for its load, or regardless of its load."""

from collections.abc import Sequence

import numpy as np

from tailgauge.analysis.diagnosis.baseline.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX
from tailgauge.analysis.diagnosis.baseline.regression import estimate_median_and_deviation
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.detection.costs import CostEstimator
from tailgauge.analysis.diagnosis.detection.slowdown import WindowSlowdowns, compute_slowdowns
from tailgauge.analysis.diagnosis.detection.steps import StepSlowdowns
from tailgauge.analysis.diagnosis.jitter.stalls import WindowStalls
from tailgauge.analysis.diagnosis.replica.observations import LatencyObservations
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.baselines import LoadCurve

# The smallest slowdowns that flag a window.
_MIN_DECODE_SLOWDOWN = 1.12
_MIN_PREFILL_SLOWDOWN = 1.15

# A latency is "far above the baseline" if it is this many deviations above its median, and also this many
# times its median. TTFT must also have risen by enough for a user to notice.
_FAR_ABOVE_DEVIATIONS = 3
_FAR_ABOVE_TPOT_FACTOR = 1.3
_FAR_ABOVE_TTFT_FACTOR = 2.0
_FAR_ABOVE_TTFT_RISE_SECONDS = 0.1
# Users feel a TPOT of this many times the median, even on a replica whose latency always swings widely.
_RAISED_TPOT_FACTOR = 1.5

# Contention slows a prefill by at least this share of what it slows a decode (as logarithms).
_MIN_PREFILL_SHARE = 1 / 3

# A curve explains little if its deviation is over this share of the deviation of TPOT itself. TPOT's
# deviation is taken to be at least the minimum, since a steady TPOT leaves nothing to explain.
_POOR_FIT_RATIO = 0.7
_MIN_TPOT_DEVIATION = 0.04


class WindowAnomalies:
    """Compares each window of a segment with the baseline, and flags it in up to three ways.

    - `is_slow`: decode steps took longer than the load explains, on all ranks or on one (see `steps.py`).
    - `is_far_above`: TPOT or TTFT was far above its baseline median, even if the load explains that.
    - `is_raised`: like `is_far_above`, with a lower bar for TPOT.

    `stalls` measures jitter, which hardly moves any of those.

    `is_disturbed` marks the windows with contention or an outage, from which no baseline may be learned.
    `is_faintly_disturbed` marks those with so little contention that they are kept only out of its noise.
    """

    def __init__(self, signals: SegmentSignals, is_disturbed: Mask, is_faintly_disturbed: Mask) -> None:
        self._learner = signals.learner
        data = signals.data

        def pair_with_curves(
            observation_sets: Sequence[LatencyObservations],
        ) -> list[tuple[LatencyObservations, LoadCurve | None]]:
            return [
                (observations, self._learner.get_curve(observations, is_disturbed))
                for observations in observation_sets
            ]

        prefills = pair_with_curves(data.observations.prefill)
        prefill_totals = pair_with_curves(data.observations.prefill_totals)
        self.steps = StepSlowdowns(
            signals, is_disturbed, is_disturbed & is_faintly_disturbed, _MIN_DECODE_SLOWDOWN
        )
        self.is_learning = not self.steps.span_curves and not self.steps.has_engine_curve

        self.decode = self.steps.slowest
        prefill_by_request = compute_slowdowns(prefills, _MIN_PREFILL_SLOWDOWN)
        self.prefill = prefill_by_request.blend_with(compute_slowdowns(prefill_totals, _MIN_PREFILL_SLOWDOWN))
        is_evaluated = self.decode.is_evaluated
        self.is_slow = self.decode.mark_slow(is_evaluated)
        self.is_clean: Mask = is_evaluated & ~self.is_slow & ~is_disturbed
        self.stalls = WindowStalls(signals, self.steps.overall, is_disturbed)
        is_quiet = self.is_clean & ~is_faintly_disturbed

        def make_estimator(name: str, slowdowns: WindowSlowdowns) -> CostEstimator:
            traffic = data.window_traffic
            return CostEstimator(traffic.name_level(name), slowdowns, self._learner, is_quiet)

        self.decode_costs = make_estimator("decode", self.decode)
        self.prefill_costs = make_estimator("prefill", self.prefill)
        self.stall_costs = make_estimator("stalls", self.stalls.slowdowns)

        ttft_seconds = data.window_traffic.ttft_seconds
        self.baseline_tpot_seconds, tpot_outlier_seconds = self._get_latency_levels("tpot", data.tpot_seconds)
        self.baseline_ttft_seconds, ttft_outlier_seconds = self._get_latency_levels(
            data.window_traffic.name_level("ttft"), ttft_seconds
        )
        # NumPy's maximum is NaN if any level is unknown, and then nothing is flagged.
        self._far_tpot_seconds = np.maximum(
            tpot_outlier_seconds, _FAR_ABOVE_TPOT_FACTOR * self.baseline_tpot_seconds
        )
        self._far_ttft_seconds = np.max(
            [
                ttft_outlier_seconds,
                _FAR_ABOVE_TTFT_FACTOR * self.baseline_ttft_seconds,
                self.baseline_ttft_seconds + _FAR_ABOVE_TTFT_RISE_SECONDS,
            ]
        )
        is_tpot_far_above = data.tpot_seconds > self._far_tpot_seconds
        self.is_far_above: Mask = is_evaluated & (is_tpot_far_above | (ttft_seconds > self._far_ttft_seconds))
        self.is_raised: Mask = is_evaluated & self.mark_raised(data.tpot_seconds, ttft_seconds)

        # Sampled traces hide most of the load. Without the engine's metrics, the only sign of that is that
        # the load in the spans explains little of how TPOT varies.
        tpot_deviation = np.log(tpot_outlier_seconds / self.baseline_tpot_seconds) / _FAR_ABOVE_DEVIATIONS
        curve_deviation = min((curve.deviation for curve in self.steps.span_curves), default=np.nan)
        is_fit_poor = curve_deviation > _POOR_FIT_RATIO * max(tpot_deviation, _MIN_TPOT_DEVIATION)
        self.is_whole_load_known = self.steps.has_engine_curve or not is_fit_poor

    def mark_raised(self, tpot_seconds: Floats, ttft_seconds: Floats) -> Mask:
        """Apply the test of `is_raised` to any latencies."""
        max_tpot_seconds = np.minimum(
            self._far_tpot_seconds, _RAISED_TPOT_FACTOR * self.baseline_tpot_seconds
        )
        return np.asarray((tpot_seconds > max_tpot_seconds) | (ttft_seconds > self._far_ttft_seconds))

    def is_far_above_baseline(self, tpot_seconds: float, ttft_seconds: float) -> bool:
        """Apply the test of `is_far_above` to the latencies of a whole period."""
        return bool(tpot_seconds > self._far_tpot_seconds or ttft_seconds > self._far_ttft_seconds)

    def may_be_speculation_misses(self, windows: Mask) -> bool:
        """Whether a replica that is known to speculate may only have accepted fewer drafts, unseen.

        That leaves its prefills as fast as ever, which contention does not.
        """
        acceptance = self.steps.acceptance
        if not acceptance.is_speculating or not acceptance.may_have_fallen_unseen(windows):
            return False
        min_prefill_slowdown = self.decode.estimate(windows).value ** _MIN_PREFILL_SHARE
        return not self.prefill.estimate(windows).clearly_exceeds(min_prefill_slowdown)

    def _get_latency_levels(self, name: str, window_seconds: Floats) -> tuple[float, float]:
        """Return the baseline's median of a latency, and the value above which the latency is an outlier."""
        clean_seconds = self._learner.select_typical(window_seconds, self.is_clean & (window_seconds > 0))
        log_median = np.nan
        log_deviation = np.nan
        if len(clean_seconds) >= MIN_CLEAN_WINDOWS:
            log_median, log_deviation = estimate_median_and_deviation(np.log(clean_seconds))
        log_limit = log_median + _FAR_ABOVE_DEVIATIONS * log_deviation
        return (
            self._learner.get_level(f"{TRAFFIC_LEVEL_PREFIX}{name}", lambda: np.exp(log_median)),
            self._learner.get_level(f"{TRAFFIC_LEVEL_PREFIX}{name}_limit", lambda: np.exp(log_limit)),
        )
