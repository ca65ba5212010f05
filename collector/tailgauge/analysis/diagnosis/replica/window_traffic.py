"""What arrived at a replica in each window, and how long it waited: by its spans or its engine's counters.

The two sources differ. Spans may be sampled, and give a median TTFT where counters give a mean. So a segment
has one main source, whose baseline levels apply. If that is the spans, the counters fill in where no spans
came, scaled to match them.
"""

from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan, find_quantile
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs, mark_runs
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.engine_load import EngineLoad
from tailgauge.analysis.diagnosis.replica.request_traffic import RequestTraffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

# Spans have stopped if the engine worked in this many windows (two minutes) in which no span's request ran.
# For less, they may be sampled, or their requests may still be running.
_MIN_SPANLESS_WINDOWS = 24


class WindowTraffic:
    """A replica's requests, added up by window. NaN means unknown.

    `is_spanless` marks the windows in which only the engine's metrics show the traffic, and `is_counted`
    those whose values here come from its counters.
    """

    def __init__(self, traffic: RequestTraffic, engine: EngineLoad, counters: NodeCounters) -> None:
        self._traffic = traffic
        self._engine = engine
        self._counters = counters
        is_working = engine.average_by_window(engine.output_token_rate) > 0
        self.is_spanless = _mark_spanless(traffic, is_working) & bool(counters.engines)
        self.is_mostly_counted = bool(
            self.is_spanless.all() or 2 * np.sum(is_working & self.is_spanless) > is_working.sum()
        )
        self.is_counted: Mask = self.is_spanless | self.is_mostly_counted
        # How many windows in a row share one measurement of latency.
        self.windows_per_sample = engine.windows_per_sample if self.is_spanless.any() else 1

    def name_level(self, name: str) -> str:
        """Return the name under which a baseline keeps a level of the main source."""
        return f"counted_{name}" if self.is_mostly_counted else name

    @cached_property
    def arrivals(self) -> Floats:
        """The requests that arrived, other than those that were rate limited."""
        from_spans = self._traffic.sum_by_arrival(~self._traffic.is_rate_limited)
        return self._choose(from_spans, self._counted_arrivals)

    @cached_property
    def prompt_tokens(self) -> Floats:
        """The prompt tokens of those requests."""
        # An engine counts a prompt when it has computed it. Those that queue are taken to be as long.
        lengths = divide_or_nan(self.counted_prompt_tokens, self.counted_first_tokens)
        counted = coalesce(lengths * self._counted_arrivals, self.counted_prompt_tokens)
        return self._choose(self._traffic.sum_by_arrival(self._traffic.prompt_tokens), counted)

    @cached_property
    def output_tokens(self) -> Floats:
        """The output tokens that those requests went on to get, which only their spans show."""
        return np.where(self.is_counted, np.nan, self._traffic.sum_by_arrival(self._traffic.output_tokens))

    @cached_property
    def ttft_seconds(self) -> Floats:
        """The TTFT of the requests whose first token came in each window: the median, or else the mean."""
        from_spans = self._traffic.window_ttft_seconds
        if not self.is_counted.any():
            return from_spans
        means = divide_or_nan(self.counted_ttft_seconds, self._read_total("first_tokens_per_second"))
        if self.is_mostly_counted:
            return means
        return np.where(self.is_counted, means * find_quantile(divide_or_nan(from_spans, means)), from_spans)

    @cached_property
    def counted_first_tokens(self) -> Floats:
        """The requests that got their first token, by the engine."""
        # Without a count of those, each one either finished or joined the batch.
        joined = self._measure_change(self._engine.requests_running)
        started = np.maximum(self._read_total("requests_finished_per_second") + joined, 0)
        return coalesce(self._read_total("first_tokens_per_second"), started)

    @cached_property
    def counted_ttft_seconds(self) -> Floats:
        """The sum of those requests' TTFTs."""
        return self._read_total("ttft_seconds_per_second")

    @cached_property
    def counted_prompt_tokens(self) -> Floats:
        """The sum of their prompt tokens, including those that were cached."""
        engine = self._engine
        handled_rate = engine.average_by_window(engine.prefill_token_rate + engine.reused_token_rate)
        return coalesce(self._read_total("prompt_tokens_per_second"), handled_rate * WINDOW_SECONDS)

    @cached_property
    def counted_waiting(self) -> Floats:
        """The mean number of requests that waited to start, by the engine."""
        gauge = self._engine.average_by_window(self._engine.requests_waiting)
        if self.windows_per_sample == 1:
            return gauge
        # A queue can come and go between two scrapes. By Little's law, the sum of the waits shows its length.
        return np.fmax(gauge, self._read_total("queue_seconds_per_second") / WINDOW_SECONDS)

    def count_affected(self, run: slice) -> int | None:
        """Return how many requests were in progress during a run of windows, or None if that is unknown."""
        traced_count = int(self._traffic.mark_overlapping(run).sum())
        if not self.is_spanless[run].any():
            return traced_count
        arrivals = self._counted_arrivals[run]
        if np.isnan(arrivals).all():
            return traced_count or None
        second = run.start * WINDOW_SECONDS
        held_count = np.nansum([self._engine.requests_running[second], self._engine.requests_waiting[second]])
        return round(float(held_count + np.nansum(arrivals)))

    @cached_property
    def _counted_arrivals(self) -> Floats:
        """Each request that arrived either got its first token, or lengthened the queue."""
        queued = np.nan_to_num(self._measure_change(self._engine.requests_waiting))
        return np.asarray(np.maximum(self.counted_first_tokens + queued, 0))

    def _choose(self, from_spans: Floats, counted: Floats) -> Floats:
        if self.is_mostly_counted:
            return counted
        if not self.is_counted.any():
            return from_spans
        has_both = ~self.is_counted & ~np.isnan(counted)
        counted_total = counted[has_both].sum()
        traced_ratio = from_spans[has_both].sum() / counted_total if counted_total else np.nan
        return np.where(self.is_counted, counted * traced_ratio, from_spans)

    def _read_total(self, rate_metric: str) -> Floats:
        return self._counters.read_sum(self._counters.engines, rate_metric) * WINDOW_SECONDS

    @staticmethod
    def _measure_change(gauge: Floats) -> Floats:
        """Return by how much a gauge rose in each window, given its value in each second."""
        return np.asarray(np.diff(gauge[WINDOW_SECONDS - 1 :: WINDOW_SECONDS], prepend=gauge[:1]))


def _mark_spanless(traffic: RequestTraffic, is_working: Mask) -> Mask:
    if not len(traffic.end):
        return np.ones(len(is_working), bool)
    has_request = traffic.grid.spread_amounts(traffic.arrival, traffic.end, np.ones(len(traffic.end))) > 0
    runs = [run for run in find_unbroken_runs(~has_request) if is_working[run].sum() >= _MIN_SPANLESS_WINDOWS]
    return mark_runs(runs, len(is_working))
