"""A replica's load according to its engine's metrics, second by second.

Unlike spans, these metrics include requests that were not sampled, were aborted, or are still running.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tailgauge.analysis.array_math import (
    MIN_INTERVAL_SECONDS,
    coalesce,
    divide_or_nan,
    integrate_steps,
    sum_nearby,
)
from tailgauge.analysis.diagnosis.replica.grid import WindowGrid
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series
from tailgauge_agent.shared.protocol import RANK_MEAN_METRICS

# A mean over some time is unknown unless samples cover at least this share of that time.
_MIN_KNOWN_RATIO = 0.6
# Reused tokens are estimated as hits / (1 - hits) of the computed ones. This cap keeps that finite.
_MAX_CACHE_HIT_RATIO = 0.97
_DEFAULT_INTERVAL_MS = 1000
# Scrapes are never quite on time. Up to this share of a window more does not count as another window.
_INTERVAL_TOLERANCE_WINDOWS = 0.1
# The KV cache that one request holds is averaged over this many samples to each side.
_CONTEXT_RADIUS_SAMPLES = 1
# A sample's unevenness is blended with that of this many samples to each side, since two readings of a gauge
# are a rough measure of it. It is capped, because a gauge that reads zero sets no limit.
_UNEVENNESS_RADIUS_SAMPLES = 3
_MAX_UNEVENNESS = 1.5


class EngineLoad:
    """The metrics of a replica's engines or ranks, added up, with one value for each second of the grid.

    NaN means unknown, so every array is all NaN if no agent reads the engine's metrics.
    """

    def __init__(self, engines: Sequence[Series], grid: WindowGrid) -> None:
        self._engines = engines
        self._grid = grid
        self._second_edges = np.arange(grid.size * WINDOW_SECONDS + 1.0)

        self.requests_running = self._read_gauge("requests_running")
        self.requests_waiting = self._read_gauge("requests_waiting")
        self.kv_cache_ratio = self._read_gauge("kv_cache_ratio")
        self.output_token_rate = self._read_rate("output_tokens_per_second")
        self.prefill_token_rate = self._read_rate("prefill_tokens_per_second")  # Computed, not reused.
        # Not every engine reports these two. Together they give the exact mean token gap.
        self.requests_decoding = self._read_rate("requests_decoding")
        self.token_gap_rate = self._read_rate("token_gaps_per_second")
        self.step_rate = self._read_rate("steps_per_second")  # Only vLLM counts its steps.

        # Prompt tokens reused from the prefix cache. They take time too, if the cache is offloaded.
        hit_ratio = np.nan_to_num(self._read_rate("prefix_cache_hit_ratio"))
        hit_ratio = hit_ratio.clip(max=_MAX_CACHE_HIT_RATIO)
        self.reused_token_rate: Floats = np.nan_to_num(self.prefill_token_rate) * hit_ratio / (1 - hit_ratio)

        intervals_ms = [float(np.median(engine.samples.interval_ms)) for engine in engines]
        longest_interval_ms = max(intervals_ms, default=_DEFAULT_INTERVAL_MS)
        # This is 1 unless the metrics are scraped less often than every five seconds.
        self.windows_per_sample = max(
            math.ceil(longest_interval_ms / 1000 / WINDOW_SECONDS - _INTERVAL_TOLERANCE_WINDOWS), 1
        )

        self.batch_size: Floats = np.maximum(self.requests_running, 1)
        # The share of the KV cache that the batch holds, which stands for the context that a step reads.
        self.context_ratio = self.kv_cache_ratio
        # A gauge that is read so seldom says little about the time between its readings. A counter does.
        self.is_coarse = self.windows_per_sample > 1 and not np.isnan(self.requests_decoding).all()
        if self.is_coarse:
            # The mean over time includes the pauses between bursts. The mean over the steps does not.
            gaps_per_step = divide_or_nan(self.token_gap_rate, self.step_rate)
            self.batch_size = np.maximum(self.requests_decoding, np.fmax(gaps_per_step, 1))
            radius = _CONTEXT_RADIUS_SAMPLES * self.windows_per_sample * WINDOW_SECONDS
            ratio_per_request = divide_or_nan(
                sum_nearby(self.kv_cache_ratio, radius), sum_nearby(self.requests_running, radius)
            )
            self.context_ratio = coalesce(ratio_per_request * self.batch_size, self.kv_cache_ratio)

    @cached_property
    def known_until_seconds(self) -> float:
        """The time of the last sample, in grid seconds."""
        ends_us = np.array([engine.time_range.end_us for engine in self._engines], np.int64)
        return float(self._grid.to_seconds(ends_us).max(initial=0))

    @cached_property
    def unevenness(self) -> Floats:
        """In each window, by what share the batch swung within the coarse samples there, beyond chance.

        The gauge of running requests shows that, by how far it lies from their mean at each end of a sample.
        Random arrivals give a batch a variance as large as its mean. Requests in bursts give it more.
        """
        if not self.is_coarse:
            return np.zeros(self._grid.size)
        squares = self._grid.make_unknown()
        lowest_batches = self._grid.make_unknown()
        for engine in self._engines:
            if {"requests_running", "requests_decoding"} <= set(engine.samples.values):
                at_start, at_end = self._read_at_both_ends(engine, "requests_running")
                mean = engine.samples.values["requests_decoding"]
                values = {
                    "square": ((at_start - mean) ** 2 + (at_end - mean) ** 2) / 2,
                    "lowest": np.minimum((at_start + at_end) / 2, mean),
                }
                samples = replace(engine.samples, values=values)
                squares = np.nansum([squares, self._grid.average_by_window(samples, "square")], axis=0)
                lowest_batches = np.nansum(
                    [lowest_batches, self._grid.average_by_window(samples, "lowest")], axis=0
                )
        means = self.average_by_window(self.requests_decoding)
        # A batch that was gone at both scrapes may have lasted for any part of the time between them.
        ratios = (squares - means) / ((means + 1) * (lowest_batches + 1))
        excess = np.where(means > 0, ratios.clip(max=_MAX_UNEVENNESS**2), np.nan)
        radius = _UNEVENNESS_RADIUS_SAMPLES * self.windows_per_sample
        nearby = divide_or_nan(sum_nearby(excess, radius), sum_nearby((means > 0).astype(float), radius))
        return np.asarray(np.sqrt(np.fmax((excess + nearby) / 2, 0)))

    def count_samples(self, windows: Mask) -> float:
        """Return about how many samples cover the windows. One that spans a missed scrape counts once."""
        return float(np.nansum(self.samples_per_window[windows]))

    @cached_property
    def samples_per_window(self) -> Floats:
        """In each window, how many samples it has. That is a fraction if they are coarse."""
        counts = self._grid.make_unknown()
        for engine in self._engines:
            samples = engine.samples
            has_counts = ~np.isnan(samples.values.get("output_tokens_per_second", np.nan))
            rates = np.where(has_counts, WINDOW_SECONDS * 1000 / np.maximum(samples.interval_ms, 1), np.nan)
            counts = np.fmax(
                counts, self._grid.average_by_window(replace(samples, values={"count": rates}), "count")
            )
        return counts

    def read_lower_end(self, metric: str) -> Floats:
        """Return, for each second, the lower of a gauge's readings before and after it."""
        gauges = []
        for engine in self._engines:
            values = {metric: np.minimum(*self._read_at_both_ends(engine, metric))}
            gauges.append(
                self._grid.average_between(replace(engine.samples, values=values), metric, self._second_edges)
            )
        return self._combine_engines(metric, gauges)

    def average_by_window(self, second_values: Floats) -> Floats:
        """Return the mean in each window, or NaN where too little of the window is known."""
        windows = second_values.reshape(-1, WINDOW_SECONDS)
        known_seconds = np.sum(~np.isnan(windows), axis=1).astype(float)
        is_mostly_known = known_seconds >= _MIN_KNOWN_RATIO * WINDOW_SECONDS
        return divide_or_nan(np.nansum(windows, axis=1), np.where(is_mostly_known, known_seconds, 0))

    def average_during(self, second_values: Floats, starts: Floats, ends: Floats) -> Floats:
        """Return the mean over each interval, or NaN where too little of the interval is known."""
        starts = np.minimum(starts, ends - MIN_INTERVAL_SECONDS)
        is_known = ~np.isnan(second_values)
        known_seconds = integrate_steps(is_known.astype(float), self._second_edges, starts, ends)
        sums = integrate_steps(np.nan_to_num(second_values), self._second_edges, starts, ends)
        is_mostly_known = known_seconds >= _MIN_KNOWN_RATIO * (ends - starts)
        return divide_or_nan(sums, np.where(is_mostly_known, known_seconds, 0))

    def estimate_cache_hit_ratios(self, times: Floats) -> Floats:
        """Return the prefix cache's hit ratio at each time.

        With no sample near it, take the median of all.
        """
        hit_ratios = np.full(len(times), np.nan)
        for engine in self._engines:
            samples = engine.samples
            values = samples.values.get("prefix_cache_hit_ratio", np.array([np.nan]))
            is_known = ~np.isnan(values)
            if not is_known.any():
                continue
            sample_ends = self._grid.to_seconds(samples.time_unix_ms[is_known] * 1000)
            next_samples = np.minimum(np.searchsorted(sample_ends, times), len(sample_ends) - 1)
            lengths = samples.interval_ms[is_known][next_samples] / 1000
            is_near = np.abs(sample_ends[next_samples] - lengths / 2 - times) <= lengths
            estimates = np.where(is_near, values[is_known][next_samples], np.median(values[is_known]))
            hit_ratios = coalesce(hit_ratios, estimates)
        return hit_ratios

    @staticmethod
    def _read_at_both_ends(engine: Series, metric: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return a gauge at the start and at the end of each sample. A failed scrape has neither."""
        at_ends = engine.samples.values.get(metric, np.full(len(engine.samples), np.nan, np.float32))
        known = np.flatnonzero(~np.isnan(at_ends))
        at_starts = at_ends.copy()
        at_starts[known[1:]] = at_ends[known[:-1]]
        return at_starts, at_ends

    def _read_rate(self, metric: str) -> Floats:
        """Read a metric whose samples are means over their intervals."""
        rates = [
            self._grid.average_between(engine.samples, metric, self._second_edges) for engine in self._engines
        ]
        return self._combine_engines(metric, rates)

    def _read_gauge(self, metric: str) -> Floats:
        """Read a metric that is sampled at instants.

        A line between readings is nearer the truth than steps.
        """
        gauges = []
        for engine in self._engines:
            samples = engine.samples
            gauge = self._grid.average_between(samples, metric, self._second_edges)
            is_covered = ~np.isnan(gauge)
            if is_covered.any():
                values = samples.values[metric]
                is_known = ~np.isnan(values)
                times = self._grid.to_seconds(samples.time_unix_ms[is_known] * 1000)
                middles_of_seconds = self._second_edges[1:] - 0.5
                gauge = np.where(is_covered, np.interp(middles_of_seconds, times, values[is_known]), np.nan)
            gauges.append(gauge)
        return self._combine_engines(metric, gauges)

    def _combine_engines(self, metric: str, engine_values: Sequence[Floats]) -> Floats:
        """Return the mean of a ratio, or the sum of any other metric, given each series' values.

        A sum is unknown where all series are, or where a data-parallel rank's sample is missing.
        """
        if not engine_values:
            return np.full(len(self._second_edges) - 1, np.nan)
        is_known = ~np.isnan(engine_values)
        sums = np.nansum(engine_values, axis=0)
        if metric in RANK_MEAN_METRICS:
            return divide_or_nan(sums, is_known.sum(axis=0))
        is_rank = np.array(["rank" in engine.labels for engine in self._engines])
        is_rank_known = is_known[is_rank]
        was_known_before = np.maximum.accumulate(is_rank_known, axis=1)
        is_known_later = np.maximum.accumulate(is_rank_known[:, ::-1], axis=1)[:, ::-1]
        lacks_rank = (was_known_before & is_known_later & ~is_rank_known).any(axis=0)
        return np.where(is_known.any(axis=0) & ~lacks_rank, sums, np.nan)
