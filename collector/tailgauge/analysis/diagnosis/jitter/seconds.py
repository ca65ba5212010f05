"""Reads a node's counters second by second, and fits the time that the engine lost in each second.

A busy engine spends each second on decode steps and on prefills. Whatever those leave of it was lost. If that
loss rises in just the seconds of a suspect's bursts, the suspect caused it. Drift cannot imitate that.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan
from tailgauge.analysis.diagnosis.detection.costs import CostFactor
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series

# A metric that is sampled less often than this shows nothing about single seconds.
_MAX_INTERVAL_MS = 7500
# A second counts only if requests were decoding for this much of it.
_MIN_REQUESTS_DECODING = 0.7
_MIN_FITTED_SECONDS = 20
# Only departures from the mean of this many seconds to each side are compared.
_TREND_RADIUS_SECONDS = 5
# A gap is counted when it ends, so some of a burst's cost shows in the next second. These shares are tried.
_LATE_RATIOS = (0, 0.2, 0.4)
# A second with much prefill, or in which the batch changes, is far less exact than a calm one. So the seconds
# are sorted into classes at these quantiles of their unrest, and each class is weighted by its own noise.
_UNREST_QUANTILES = (1 / 3, 2 / 3)
_MIN_CLASS_SECONDS = 8
_MIN_DEVIATION = 0.01
_FIT_ROUNDS = 4
# A token gap that straddles two seconds ties them together.
_SECONDS_PER_INDEPENDENT_SAMPLE = 1.5


class SecondCounters:
    """Reads a node's series second by second. Its seconds begin when the agent's samples do."""

    def __init__(self, counters: NodeCounters) -> None:
        self._grid = counters.grid
        self.engines = counters.engines
        self._cached_means: dict[tuple[Series, str], Floats] = {}
        sampled = [*counters.replica_processes, *counters.hosts]
        offset_seconds = np.median(sampled[0].samples.time_unix_ms % 1000) / 1000 if sampled else 0
        self._edges: Floats = np.arange(self._grid.size * WINDOW_SECONDS + 1.0) + offset_seconds

    def read_max(self, group: Iterable[Series], metric: str) -> Floats:
        return reduce(np.fmax, self._read_each(group, metric), self._make_unknown())

    def read_sum(self, group: Iterable[Series], metric: str) -> Floats:
        """Return the total in each second, which is NaN only where no series has a value."""
        values = [self._make_unknown(), *self._read_each(group, metric)]
        return np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0))

    def _read_each(self, group: Iterable[Series], metric: str) -> list[Floats]:
        return [self._read(series, metric) for series in group]

    def _read(self, series: Series, metric: str) -> Floats:
        if (series, metric) not in self._cached_means:
            # Seconds that share one sample would pass for many readings that agree.
            is_coarse = series.samples.find_usual_interval_ms(metric) > _MAX_INTERVAL_MS
            self._cached_means[series, metric] = (
                self._make_unknown()
                if is_coarse
                else self._grid.average_between(series.samples, metric, self._edges)
            )
        return self._cached_means[series, metric]

    def _make_unknown(self) -> Floats:
        return np.full(len(self._edges) - 1, np.nan)


class EngineSeconds:
    """What the engine did in each second of a segment, by its metrics."""

    def __init__(self, counters: SecondCounters) -> None:
        def read(metric: str) -> Floats:
            return counters.read_sum(counters.engines, metric)

        running = read("requests_running")
        running_before = np.append(np.nan, running[:-1])
        batch_sizes = np.maximum((running + running_before) / 2, 1)
        gap_rate = read("token_gaps_per_second")
        self.has_gap_counts = not np.isnan(gap_rate).all()
        # Without a histogram of gaps, the gauge of running requests stands in for the time spent decoding.
        decoding = coalesce(
            read("requests_decoding"), np.where(running * running_before > 0, batch_sizes, np.nan)
        )
        gap_rate = coalesce(gap_rate, read("output_tokens_per_second"))
        gap_seconds = divide_or_nan(decoding, gap_rate)
        self._gap_seconds = np.where(decoding >= _MIN_REQUESTS_DECODING, gap_seconds, np.nan)
        # A stall leaves no gap in its second either, but it leaves the requests running.
        self.is_idle: Mask = (running == 0) | (running_before == 0)
        self._batch_changes = np.abs(running - running_before) / batch_sizes
        kv_cache_ratio = np.nan_to_num(read("kv_cache_ratio"))
        self.prefill_token_rate = np.nan_to_num(read("prefill_tokens_per_second"))
        prefill_tokens_per_step = divide_or_nan(self.prefill_token_rate * batch_sizes, gap_rate)
        self._step_terms = np.column_stack(
            [np.ones(len(running)), batch_sizes, np.log(batch_sizes), kv_cache_ratio, prefill_tokens_per_step]
        )

    def fit_cost(self, level: Floats, seconds: slice) -> CostFactor | None:
        """Return how much time the engine lost for each unit of the level, or None if too little is known."""
        previous_level = np.append(np.nan, level[:-1])
        is_known = np.zeros(len(level), bool)
        is_known[seconds] = ~np.isnan(self._gap_seconds + self._batch_changes + level + previous_level)[
            seconds
        ]
        if is_known.sum() < _MIN_FITTED_SECONDS:
            return None
        factors = [
            self._fit_level(((1 - late_ratio) * level + late_ratio * previous_level)[is_known], is_known)
            for late_ratio in _LATE_RATIOS
        ]
        return max(factors, key=lambda factor: factor.value / factor.standard_error)

    def _fit_level(self, level: Floats, is_known: Mask) -> CostFactor:
        """Fit the mean gap to the engine's work, and then the level to what that leaves over.

        A gap is one step, plus the share that the level takes. That share is of the gap's own length, for
        which each round uses the prediction of the round before.
        """
        # SciPy takes half a second to load, and most commands never fit anything.
        from scipy.optimize import nnls

        gap_seconds = self._gap_seconds[is_known]
        prefill_size = self.prefill_token_rate[is_known] / max(self.prefill_token_rate[is_known].max(), 1)
        work_terms = np.column_stack([self._step_terms[is_known], np.sign(prefill_size)])
        classes = _classify(prefill_size + self._batch_changes[is_known])
        times = np.flatnonzero(is_known)
        weights = np.ones(len(level))
        predicted = np.full(len(level), np.median(gap_seconds))
        for _ in range(_FIT_ROUNDS):
            terms = np.column_stack([work_terms, level * predicted])
            row_scales = np.sqrt(weights) / predicted
            coefficients, _ = nnls(terms * row_scales[:, None], gap_seconds * row_scales, maxiter=1000)
            lost_ratio = (gap_seconds - terms[:, :-1] @ coefficients[:-1]) / predicted
            predicted = np.maximum(terms @ coefficients, gap_seconds.min())

            loss_departures = _remove_trend(lost_ratio, weights, times)
            level_departures = _remove_trend(level, weights, times)
            influences = weights * level_departures / max(np.sum(weights * level_departures**2), 1e-12)
            factor = float(influences @ loss_departures)
            squared_errors = (loss_departures - factor * level_departures) ** 2
            class_variances = np.bincount(classes, squared_errors) / np.maximum(np.bincount(classes), 1)
            weights = 1 / np.maximum(class_variances[classes], _MIN_DEVIATION**2)
        # The seconds of a burst can be noisier than their class, and then count with their own errors.
        variance = max(influences**2 @ (1 / weights), influences**2 @ squared_errors)
        return CostFactor(factor, max(float(np.sqrt(_SECONDS_PER_INDEPENDENT_SAMPLE * variance)), 1e-9))


def _classify(unrest: Floats) -> Ints:
    """Return each second's class. A class with few seconds joins the least exact one."""
    classes = np.searchsorted(np.quantile(unrest, _UNREST_QUANTILES), unrest)
    return np.where(np.bincount(classes)[classes] >= _MIN_CLASS_SECONDS, classes, classes.max())


def _remove_trend(values: Floats, weights: Floats, times: Ints) -> Floats:
    """Subtract from each value the weighted mean of those near it. `times` are ascending seconds."""
    firsts, stops = np.searchsorted(times, [times - _TREND_RADIUS_SECONDS, times + _TREND_RADIUS_SECONDS + 1])
    sums = np.append(0, np.cumsum(values * weights))
    total_weights = np.append(0, np.cumsum(weights))
    return np.asarray(values - (sums[stops] - sums[firsts]) / (total_weights[stops] - total_weights[firsts]))
