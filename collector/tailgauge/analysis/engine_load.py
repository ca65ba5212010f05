"""What the engine itself counted, second by second. It includes requests that have no span, or none yet."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tailgauge.analysis.grid import Grid, first_known, ratio
from tailgauge.model.arrays import Floats
from tailgauge.model.samples import Series
from tailgauge.model.windows import WINDOW_SECONDS

_MOSTLY_KNOWN = 0.6


class EngineLoad:
    """Arrays are by second of the grid unless they say by window. NaN is unknown."""

    def __init__(self, engines: Sequence[Series], grid: Grid) -> None:
        self._engines, self._grid = engines, grid
        self._edges = np.arange(grid.size * WINDOW_SECONDS + 1.0)
        self.running, self.waiting = self._gauge("requests_running"), self._gauge("requests_waiting")
        self.kv_cache = self._gauge("kv_cache_ratio") / max(self._engines_at_once, 1)
        self.tokens, self.prefill = (
            self._rate("output_tokens_per_second"),
            self._rate("prefill_tokens_per_second"),
        )
        self.decoding, self.gaps = self._rate("requests_decoding"), self._rate("token_gaps_per_second")
        # Reusing a prefix takes time too, where the cache is offloaded.
        hits = np.nan_to_num(self._rate("prefix_cache_hit_ratio") / max(self._engines_at_once, 1)).clip(
            max=0.97
        )
        self.reused: Floats = np.nan_to_num(self.prefill) * hits / (1 - hits)
        self.batch: Floats = np.maximum(self.running, 1)
        lengths_ms = [float(np.median(series.samples.interval_ms)) for series in engines]
        self.interval_windows = int(np.ceil(max(lengths_ms, default=1000) / 1000 / WINDOW_SECONDS))

    @cached_property
    def horizon(self) -> float:
        ends_us = np.array([series.lifetime.end_us for series in self._engines], np.int64)
        return float(self._grid.seconds(ends_us).max(initial=0))

    def by_window(self, by_second: Floats) -> Floats:
        """The mean, where most of the window is known."""
        rows = by_second.reshape(-1, WINDOW_SECONDS)
        known = np.sum(~np.isnan(rows), axis=1).astype(float)
        return ratio(np.nansum(rows, axis=1), np.where(known >= _MOSTLY_KNOWN * WINDOW_SECONDS, known, 0))

    def during(self, by_second: Floats, starts: Floats, ends: Floats) -> Floats:
        """The mean over each interval, where most of it is known."""
        starts = np.minimum(starts, ends - 1e-3)

        def integral(values: Floats) -> Floats:
            totals = np.append(0, np.cumsum(values))
            return np.asarray(np.interp(ends, self._edges, totals) - np.interp(starts, self._edges, totals))

        known = integral((~np.isnan(by_second)).astype(float))
        mostly = known >= _MOSTLY_KNOWN * (ends - starts)
        return ratio(integral(np.nan_to_num(by_second)), np.where(mostly, known, 0))

    def cache_hit_ratio_at(self, times: Floats) -> Floats:
        """From the sample that covers each time, or else from those around it."""
        found = np.full(len(times), np.nan)
        for series in self._engines:
            values = series.samples.values.get("prefix_cache_hit_ratio", np.array([np.nan]))
            if (known := ~np.isnan(values)).any():
                ends = self._grid.seconds(series.samples.time_unix_ms[known] * 1000)
                nearest = np.minimum(np.searchsorted(ends, times), len(ends) - 1)
                length = series.samples.interval_ms[known][nearest] / 1000
                covers = np.abs(ends[nearest] - length / 2 - times) <= length
                found = first_known(found, np.where(covers, values[known][nearest], np.median(values[known])))
        return found

    @cached_property
    def _engines_at_once(self) -> int:
        return int(sum((self._grid.covered(series.samples) for series in self._engines), np.zeros(1)).max())

    def _rate(self, metric: str) -> Floats:
        return self._added(
            [self._grid.mean_between(one.samples, metric, self._edges) for one in self._engines]
        )

    def _gauge(self, metric: str) -> Floats:
        """A gauge is read at an instant, so a line between readings is nearer the truth than steps are."""
        lines = []
        for series in self._engines:
            covered = ~np.isnan(self._grid.mean_between(series.samples, metric, self._edges))
            if covered.any():
                values = series.samples.values[metric]
                known = ~np.isnan(values)
                times = self._grid.seconds(series.samples.time_unix_ms[known] * 1000)
                lines.append(
                    np.where(covered, np.interp(self._edges[1:] - 0.5, times, values[known]), np.nan)
                )
        return self._added(lines)

    def _added(self, parts: Sequence[Floats]) -> Floats:
        if not parts:
            return np.full(len(self._edges) - 1, np.nan)
        return np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))
