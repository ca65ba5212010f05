"""Measures how much work a replica was asked to do, and finds where that clearly rose above its baseline."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan, sum_nearby, widen_mask
from tailgauge.analysis.diagnosis.baseline.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, WindowSignal
from tailgauge.analysis.diagnosis.detection.runs import (
    MIN_INCIDENT_WINDOWS,
    find_high_scoring_runs,
    mark_runs,
)
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.units import Unit

# The smallest rises that count. A rate must rise by this share of its baseline.
_MIN_RATE_RISE_RATIO = 0.25
_MIN_CACHE_MISS_RISE_RATIO = 0.12
MIN_PREEMPTION_RISE_PER_SECOND = 0.02

# A surge is a run of windows whose scores add up to the minimum total. A window's score is its rise in
# deviations, less a slack that makes ordinary windows score below zero.
_MIN_SURGE_TOTAL_SCORE = 7
_MIN_SLACK_DEVIATIONS = 0.75
# Scores are clipped, so that one odd window neither makes a surge nor ends one.
_MIN_WINDOW_SCORE = -3
_MAX_WINDOW_SCORE = 5
_UNKNOWN_WINDOW_PENALTY = 0.25

# Within a period that is already suspicious, a rise of this many standard errors is enough.
_MIN_RISE_DEVIATIONS = 3

# The baseline is the median of moving means with this radius.
_SMOOTHING_RADIUS_WINDOWS = 3
# The deviation is estimated from the changes between windows this far apart. They are capped at this
# quantile, and their mean is multiplied by this factor.
_CHANGE_LAG_WINDOWS = 3
_MAX_CHANGE_QUANTILE = 0.9
_MEAN_CHANGE_TO_DEVIATION = 0.95


@dataclass(frozen=True)
class DemandSignal(WindowSignal):
    """A measure of demand, such as the request rate, with what it takes to tell a rise from chance."""

    deviation: float  # How much one window varies by chance.
    min_rise: float  # A smaller rise does not count, however certain it is.
    baseline_error: float  # How much too low the baseline may be.

    @cached_property
    def is_surging(self) -> Mask:
        """Where the signal is so far above its baseline that no sign in the latency is needed to see it."""
        slack = max(_MIN_SLACK_DEVIATIONS, self.min_rise / self.deviation)
        rises = (self.values - self.baseline - self.baseline_error) / self.deviation
        rises = np.nan_to_num(rises, nan=slack - _UNKNOWN_WINDOW_PENALTY)
        surges = []
        for rough_run in _find_surges(rises, slack):
            # Chance adds some windows at each end. To trim them, search again with half the rise as slack.
            rough_rises = rises[rough_run]
            half_rise = np.mean(rough_rises.clip(max=2 * _MAX_WINDOW_SCORE)) / 2
            parts = _find_surges(rough_rises, max(slack, half_rise)) or [slice(0, len(rough_rises))]
            surges += [slice(rough_run.start + part.start, rough_run.start + part.stop) for part in parts]
        return mark_runs([run for run in surges if run.stop - run.start >= MIN_INCIDENT_WINDOWS], len(rises))

    def has_risen(self, run: slice) -> bool:
        """Whether the mean over the run, or over any first part of it, is clearly above the baseline.

        The parts matter because high latency outlasts the burst that caused it, until the backlog is gone.
        """
        values = self.values[run][~np.isnan(self.values[run])]
        lengths = np.arange(1, len(values) + 1)
        mean_rises = np.cumsum(values) / lengths - self.baseline - self.baseline_error
        is_beyond_chance = mean_rises * np.sqrt(lengths) >= _MIN_RISE_DEVIATIONS * self.deviation
        is_clear = is_beyond_chance & (mean_rises >= self.min_rise) & (lengths >= MIN_INCIDENT_WINDOWS)
        return bool(is_clear.any())


def _find_surges(rises: Floats, slack: float) -> list[slice]:
    scores = np.clip(rises - slack, _MIN_WINDOW_SCORE, _MAX_WINDOW_SCORE)
    return find_high_scoring_runs(scores, _MIN_SURGE_TOTAL_SCORE)


class ReplicaDemand:
    """The signals that describe the traffic of one segment."""

    def __init__(self, signals: SegmentSignals) -> None:
        self._signals = signals
        data = signals.data
        traffic = data.window_traffic
        engine = data.engine

        # What arrived. Unlike the batch size, these do not grow when something else slows the replica.
        self.request_rate = self._make_arrival_signal("requests", "Requests arriving", traffic.arrivals)
        self.prompt_token_rate = self._make_arrival_signal(
            "prompt_tokens", "Prompt tokens arriving", traffic.prompt_tokens
        )
        requested_token_rate = self._make_arrival_signal(
            "output_tokens", "Output tokens asked for", traffic.output_tokens
        )
        self.arrival_rates = (self.request_rate, self.prompt_token_rate, requested_token_rate)

        # What the engine did. These include requests without spans, but also rise while a backlog is cleared.
        self.prefill_token_rate = self._make_demand_signal(
            "prefilled",
            "Prompt tokens computed",
            "per_second",
            engine.average_by_window(engine.prefill_token_rate),
        )
        self.output_token_rate = self._make_demand_signal(
            "produced", "Tokens produced", "per_second", engine.average_by_window(engine.output_token_rate)
        )
        self.work_rates = (self.prefill_token_rate, self.output_token_rate)

        self.cache_miss_ratio = self._make_demand_signal(
            "cache_misses",
            "Prompt tokens that missed the prefix cache",
            "ratio",
            self._compute_cache_miss_ratio(),
            _MIN_CACHE_MISS_RISE_RATIO,
        )
        self.preemption_rate = self._make_demand_signal(
            "preemptions",
            "Preemptions",
            "per_second",
            data.counters.read_sum(data.counters.engines, "preemptions_per_second"),
            MIN_PREEMPTION_RISE_PER_SECOND,
        )

        # These follow from the demand, but any slowdown raises them too.
        self.batch_size = signals.make_signal(
            f"{TRAFFIC_LEVEL_PREFIX}batch", "Requests decoding at once", "count", data.batch_size
        )
        self.requests_waiting = signals.make_signal(
            f"{TRAFFIC_LEVEL_PREFIX}waiting",
            "Requests waiting",
            "count",
            traffic.counted_waiting,
        )
        self.kv_cache_ratio = signals.make_signal(
            f"{TRAFFIC_LEVEL_PREFIX}kv_cache",
            "KV cache in use",
            "ratio",
            engine.average_by_window(engine.kv_cache_ratio),
        )

    def _compute_cache_miss_ratio(self) -> Floats:
        """Return the share of prompt tokens that missed the cache, by the engine or else by the spans."""
        traffic = self._signals.data.traffic
        counters = self._signals.data.counters
        from_engine = 1 - counters.read_mean(counters.engines, "prefix_cache_hit_ratio")
        from_spans = divide_or_nan(
            traffic.sum_by_arrival(traffic.prefill_tokens),
            traffic.sum_by_arrival(traffic.prompt_tokens * ~np.isnan(traffic.cached_tokens)),
        )
        return np.minimum(coalesce(from_engine, from_spans), 1)

    def _make_arrival_signal(self, name: str, label: str, window_amounts: Floats) -> DemandSignal:
        """Make a signal of the rate at which some amount arrived with the requests."""
        data = self._signals.data
        are_spans_final = data.observations.are_spans_final
        traffic = data.window_traffic
        rates = np.where(are_spans_final | traffic.is_counted, window_amounts / WINDOW_SECONDS, np.nan)
        are_traces_sampled = are_spans_final.any() and not data.observations.are_spans_complete.any()
        if are_traces_sampled and not traffic.is_mostly_counted:
            label += " in traces"
        return self._make_demand_signal(traffic.name_level(name), label, "per_second", rates)

    def _make_demand_signal(
        self, name: str, label: str, unit: Unit, values: Floats, min_rise: float = 0
    ) -> DemandSignal:
        """Pair values with their baseline, their deviation and the baseline's error, which are all stored."""
        data = self._signals.data
        learner = self._signals.learner
        # Windows with contention count too, because leaving them out could leave out the busier ones.
        typical_values = learner.select_typical(values, data.grid.edges[1:] <= data.known_until_seconds)
        level_name = f"{TRAFFIC_LEVEL_PREFIX}{name}"
        repeats = data.window_traffic.windows_per_sample
        is_volume = not min_rise  # The other signals measure something that is usually rare or absent.
        baseline = learner.get_level(level_name, lambda: _estimate_baseline(typical_values, is_volume))
        deviation = learner.get_level(
            f"{level_name}_spread", lambda: _estimate_deviation(typical_values, repeats)
        )
        baseline_error = learner.get_level(
            f"{level_name}_doubt", lambda: _estimate_baseline_error(typical_values, deviation)
        )
        min_relative_rise = 0 if unit == "ratio" else _MIN_RATE_RISE_RATIO * baseline
        min_rise = max(min_rise, min_relative_rise, 1e-9)
        # A signal that never varied, such as zero preemptions, still needs a deviation to divide by.
        return DemandSignal(
            label, unit, values, baseline, max(deviation, min_rise / 2), min_rise, baseline_error
        )


def _estimate_baseline(values: Floats, skips_idle_time: bool) -> float:
    """Return the median of moving means. Unlike the overall mean, a burst does not move it.

    Bursty traffic is idle most of the time, so with `skips_idle_time` this is its rate while there is any.
    """
    if len(values) < MIN_CLEAN_WINDOWS:
        return np.nan
    counts = sum_nearby(np.ones(len(values)), _SMOOTHING_RADIUS_WINDOWS)
    means = sum_nearby(values, _SMOOTHING_RADIUS_WINDOWS) / counts
    is_counted = (
        widen_mask(values > 0, _SMOOTHING_RADIUS_WINDOWS) if skips_idle_time else np.ones(len(values), bool)
    )
    return float(np.median(means[is_counted])) if is_counted.any() else 0.0


def _estimate_deviation(values: Floats, repeats: int) -> float:
    """Estimate the standard deviation from the changes between windows, which a burst hardly moves.

    If `repeats` windows share each sample, it is widened, so that their mean is no surer than that sample.
    """
    if len(values) < MIN_CLEAN_WINDOWS * repeats:
        return np.nan
    lag = max(_CHANGE_LAG_WINDOWS, 2 * repeats)
    changes = np.abs(values[lag:] - values[:-lag])
    capped_changes = np.minimum(changes, np.quantile(changes, _MAX_CHANGE_QUANTILE))
    return _MEAN_CHANGE_TO_DEVIATION * float(capped_changes.mean()) * math.sqrt(repeats)


def _estimate_baseline_error(values: Floats, deviation: float) -> float:
    """Return two standard errors of the baseline. One from the first minute or two may well be off."""
    if len(values) < MIN_CLEAN_WINDOWS:
        return np.nan
    return float(2 * deviation / np.sqrt(len(values)))
