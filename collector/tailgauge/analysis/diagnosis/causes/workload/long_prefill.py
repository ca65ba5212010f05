"""Detects `long_prefill`: prompts are longer, and computing them holds up the rest of the batch."""

from collections.abc import Callable
from functools import cache

import numpy as np

from tailgauge.analysis.array_math import divide_or_nan, find_quantile
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.causes.traffic import (
    MARKED_GROWTH_FACTOR,
    TrafficDetector,
    compute_growth,
    compute_growth_over_bursts,
    find_changed_runs,
)
from tailgauge.analysis.diagnosis.causes.workload.cache_misses import has_more_cache_misses
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.causes import Cause

# The prompts' length is known only if at least this many requests arrived in the period.
_MIN_ARRIVALS = 3
# The usual length is the median of the means of groups of this many prompts. A few minutes of long prompts do
# not move that, and unlike the median prompt it allows for a long tail of lengths.
_PROMPTS_PER_GROUP = 20
# The mean length of production prompts drifts by about this share, however many there are.
_LENGTH_DRIFT_RATIO = 0.1
# Prompts were longer if their mean is this many standard errors above the usual one.
_MIN_GROWTH_DEVIATIONS = 4
# This share of normal values lies within one standard deviation of their mean.
_ONE_DEVIATION_QUANTILE = 0.68


class LongPrefillDetector(TrafficDetector):
    """Finds periods in which the length of prompts grew markedly, and by more than the number of requests."""

    cause = Cause.LONG_PREFILL

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        super().__init__(signals, detectors)
        traffic = self.data.traffic
        window_traffic = self.data.window_traffic
        self._arrivals = np.nan_to_num(window_traffic.arrivals)
        self._prompt_tokens = np.nan_to_num(window_traffic.prompt_tokens)

        def select_typical_lengths() -> Floats:
            grid = self.data.grid
            typical_windows = signals.learner.select_typical(np.arange(grid.size * 1.0), self._arrivals > 0)
            is_typical = np.isin(grid.to_window_index(traffic.arrival), typical_windows)
            return traffic.prompt_tokens[is_typical & (traffic.prompt_tokens > 0)]

        @cache
        def measure_lengths() -> tuple[float, float]:
            if not window_traffic.is_mostly_counted:
                lengths = select_typical_lengths()
                return _summarize_groups(lengths, np.mean), _summarize_groups(lengths, np.std)
            counts, tokens = (
                signals.learner.select_typical(totals, self._arrivals > 0)
                for totals in (self._arrivals, self._prompt_tokens)
            )
            return _summarize_totals(counts, tokens, window_traffic.windows_per_sample)

        level_name = f"{TRAFFIC_LEVEL_PREFIX}{window_traffic.name_level('prompt_length')}"
        self._usual_length = signals.learner.get_level(level_name, lambda: measure_lengths()[0])
        self._length_deviation = signals.learner.get_level(
            f"{level_name}_spread", lambda: measure_lengths()[1]
        )

    def find_changes(self, demand: ReplicaDemand) -> list[slice]:
        growth = divide_or_nan(self._prompt_tokens, self._arrivals) / self._usual_length
        errors = self._estimate_growth_error(np.maximum(self._arrivals, 1))
        return find_changed_runs((growth - MARKED_GROWTH_FACTOR) / errors)

    def is_usual(self, period: CandidatePeriod) -> bool:
        return False

    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        demand = period.demand
        arrivals = self._arrivals[period.windows].sum()
        is_growth_known = demand.request_rate.average(period.windows) > 0 and self._usual_length > 0
        if arrivals >= _MIN_ARRIVALS and is_growth_known:
            length_growth = self._prompt_tokens[period.windows].sum() / arrivals / self._usual_length
            if length_growth - 1 < _MIN_GROWTH_DEVIATIONS * self._estimate_growth_error(arrivals):
                return None
            volume_growth = compute_growth_over_bursts(demand.request_rate, period)
        elif has_more_cache_misses(period) or not period.has_more_demand:
            return None  # By the engine's metrics alone, cache misses look just like longer prompts.
        else:
            # Few spans have arrived, so prompt tokens computed per token produced stand in for the length.
            volume_growth = compute_growth(demand.output_token_rate, period)
            length_growth = compute_growth(demand.prefill_token_rate, period) / max(volume_growth, 1e-9)
        if not length_growth >= np.fmax(MARKED_GROWTH_FACTOR, volume_growth):
            return None
        return self.make_evidence(
            period,
            f"prompts were {length_growth:.1f} times as long as usual, and computing them held up the batch",
            "Send long prompts to replicas of their own, or lower the engine's budget of tokens per step.",
            [demand.prompt_token_rate, demand.prefill_token_rate],
        )

    def _estimate_growth_error(self, prompt_counts: Floats) -> Floats:
        """Return by what share of the usual length the mean of so many prompts varies by chance."""
        chance_ratio = self._length_deviation / self._usual_length / np.sqrt(prompt_counts)
        return np.asarray(np.hypot(chance_ratio, _LENGTH_DRIFT_RATIO))


def _summarize_totals(counts: Floats, tokens: Floats, repeats: int) -> tuple[float, float]:
    """Return the usual length of a prompt and its deviation, given only each window's prompts and tokens.

    `repeats` windows share a sample. The deviation of one prompt follows from that of the samples' means.
    """
    if counts.sum() < _PROMPTS_PER_GROUP:
        return np.nan, np.nan
    groups = (np.cumsum(counts) // _PROMPTS_PER_GROUP).astype(int)
    group_tokens, group_counts = (np.bincount(groups, totals).astype(float) for totals in (tokens, counts))
    usual_length = find_quantile(divide_or_nan(group_tokens, group_counts))
    if not usual_length > 0:  # Mostly, the engine did not count the prompts.
        return np.nan, np.nan
    departures = np.abs(tokens / counts - usual_length) * np.sqrt(counts * repeats)
    return usual_length, find_quantile(departures, _ONE_DEVIATION_QUANTILE)


def _summarize_groups(lengths: Floats, summarize: Callable[..., Floats]) -> float:
    """Return the median of a statistic over groups of consecutive prompts, or NaN without a whole group."""
    groups = lengths[: len(lengths) // _PROMPTS_PER_GROUP * _PROMPTS_PER_GROUP].reshape(
        -1, _PROMPTS_PER_GROUP
    )
    return find_quantile(summarize(groups, axis=1))
