"""Summarizes a run of flagged windows, so that cause detectors can decide whether it is theirs."""

import math
from functools import cached_property
from typing import Literal

import numpy as np

from tailgauge.analysis.array_math import average_by_weight, average_known, find_quantile
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.backlog import count_waiting_requests
from tailgauge.analysis.diagnosis.detection.costs import Suspect
from tailgauge.analysis.diagnosis.detection.demand import ReplicaDemand
from tailgauge.analysis.diagnosis.detection.runs import MIN_INCIDENT_WINDOWS, mark_runs
from tailgauge.analysis.diagnosis.detection.slowdown import SlowdownEstimate, WindowSlowdowns
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.incidents import Stalls
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

# A request or two can be slow by chance. So a period needs this many spans or, by the engine's metrics,
# this mean batch size.
_MIN_REQUESTS = 4
_MIN_BATCH_SIZE = 2
# If the engine's metrics are all that shows it, a period must last for about two of their samples.
_MIN_SAMPLES = 1.75
# This is lower than the threshold for one window, because a period includes its partly slow edges.
_MIN_PERIOD_SLOWDOWN = 1.1
# A rise in TPOT is mostly due to the load if the load explains at least this share of it.
_MOSTLY_EXPLAINED_RATIO = 0.75
# Users notice a TPOT or a TTFT of this many times its baseline. TTFT must also rise by this much.
_NOTICEABLE_TPOT_FACTOR = 1.15
_NOTICEABLE_TTFT_FACTOR = 1.5
_NOTICEABLE_TTFT_RISE_SECONDS = 0.025
# These quantiles stand for "the longest decode" and "the first arrival", without being moved by a stray one.
_LONG_DECODE_QUANTILE = 0.9
_FIRST_ARRIVAL_QUANTILE = 0.05
# Stalls count if their cost is this many standard errors above zero.
_MIN_STALL_DEVIATIONS = 3


class CandidatePeriod:
    """A run of windows that may become an incident, with its latency and demand against the baseline.

    `run` is its whole extent. `windows` marks the windows that its figures come from. That is all of the run,
    unless `only_windows` narrows it, as for a neighbor that works in pulses.
    """

    def __init__(
        self,
        run: slice,
        data: SegmentData,
        anomalies: WindowAnomalies,
        demand: ReplicaDemand,
        only_windows: Mask | None = None,
    ) -> None:
        self.run = run
        self.data = data
        self.anomalies = anomalies
        self.demand = demand
        self.windows = mark_runs([run], data.grid.size)
        if only_windows is not None:
            self.windows &= only_windows

        traffic = data.traffic
        self.affected_requests = traffic.mark_overlapping(run)
        self.tpot_seconds = average_by_weight(data.tpot_seconds, data.decoded_tokens * self.windows)
        first_token_windows = data.grid.to_window_index(traffic.first_token[self.affected_requests])
        has_first_token_here = self.windows[first_token_windows]
        self.ttft_seconds = find_quantile(traffic.ttft_seconds[self.affected_requests][has_first_token_here])
        counted = data.window_traffic
        # Whether its traffic is known mostly from the engine's counters, so that its TTFT is a mean.
        self.is_counted = 2 * int(counted.is_counted[run].sum()) > run.stop - run.start
        if self.is_counted:
            weights = np.nan_to_num(counted.counted_first_tokens) * self.windows
            self.ttft_seconds = average_by_weight(counted.ttft_seconds, weights)

    @property
    def has_enough_traffic(self) -> bool:
        """Whether the period rests on enough requests to be an incident."""
        if self.affected_requests.sum() >= _MIN_REQUESTS:
            return True
        # The engine's metrics may show requests that have no span.
        has_engine_metrics = self.data.observations.engine.is_usable[self.run].any()
        if not has_engine_metrics:
            return False
        if self.data.engine.windows_per_sample != 1:
            # One sample flags several windows, and one odd sample proves as little as one odd window.
            sample_count = self.data.engine.count_samples(self.windows & self.data.is_busy)
            if not self.is_counted or sample_count < _MIN_SAMPLES:
                return False
        # Lower acceptance of drafts slows no step, and is measured on every token of even a small batch.
        has_fewer_drafts = self.is_counted and self.anomalies.steps.acceptance.has_fallen[self.windows].all()
        is_batch_large = self.demand.batch_size.average(self.windows) >= _MIN_BATCH_SIZE
        return bool(is_batch_large or self.is_slow or has_fewer_drafts)

    @cached_property
    def decode_slowdown(self) -> SlowdownEstimate:
        return self._estimate_slowdown(self.anomalies.decode)

    @cached_property
    def prefill_slowdown(self) -> SlowdownEstimate:
        return self._estimate_slowdown(self.anomalies.prefill)

    @cached_property
    def basis(self) -> Literal["tpot", "ttft"]:
        """The latency that the period is about. That is TPOT, unless only the first tokens were slow."""
        if self.decode_slowdown.clearly_exceeds(_MIN_PERIOD_SLOWDOWN):
            return "tpot"
        return "ttft" if self.prefill_slowdown.clearly_exceeds(self.anomalies.prefill.threshold) else "tpot"

    @property
    def slowdown(self) -> SlowdownEstimate:
        """The period's slowdown in the latency that is its `basis`."""
        return self.decode_slowdown if self.basis == "tpot" else self.prefill_slowdown

    @property
    def window_slowdowns(self) -> WindowSlowdowns:
        """The slowdown of every window of the segment, in the latency that is the period's `basis`."""
        return self.anomalies.decode if self.basis == "tpot" else self.anomalies.prefill

    @property
    def is_slow(self) -> bool:
        """Whether it is clearly slower than its load explains, even after allowing for unfamiliar load."""
        return self.slowdown.clearly_exceeds(_MIN_PERIOD_SLOWDOWN)

    @property
    def is_noticeable(self) -> bool:
        """Whether latency rose enough for users to notice, whatever the reason."""
        baseline_ttft = self.anomalies.baseline_ttft_seconds
        noticeable_ttft = max(
            _NOTICEABLE_TTFT_FACTOR * baseline_ttft, baseline_ttft + _NOTICEABLE_TTFT_RISE_SECONDS
        )
        noticeable_tpot = _NOTICEABLE_TPOT_FACTOR * self.anomalies.baseline_tpot_seconds
        return self.tpot_seconds >= noticeable_tpot or self.ttft_seconds >= noticeable_ttft

    @property
    def is_far_above_baseline(self) -> bool:
        return self.anomalies.is_far_above_baseline(self.tpot_seconds, self.ttft_seconds)

    @cached_property
    def blur_windows(self) -> int:
        """By how many windows a slowdown seems to start early and end late.

        A span gives only a request's mean speed. So a request that was slow for part of its decode looks a
        little slow for all of it. Likewise, a sample gives only the mean of its interval.
        """
        if self.data.window_traffic.is_spanless[self.run].any():
            return self.data.engine.windows_per_sample
        decode_seconds = self.data.traffic.decode_seconds[self.affected_requests]
        long_decode_seconds = find_quantile(decode_seconds, _LONG_DECODE_QUANTILE)
        return math.ceil(float(np.nan_to_num(long_decode_seconds)) / WINDOW_SECONDS)

    @cached_property
    def run_since_arrivals(self) -> slice:
        """The run, extended back to when its first requests arrived.

        A burst comes before the latency rises.
        """
        arrivals = self.data.traffic.arrival[self.affected_requests]
        if not len(arrivals):
            return self.run
        [first_window] = self.data.grid.to_window_index(np.quantile(arrivals, [_FIRST_ARRIVAL_QUANTILE]))
        return slice(min(int(first_window), self.run.start), self.run.stop)

    @cached_property
    def arrival_windows(self) -> Mask:
        """The windows in which the period's load arrived. They begin before it if a burst came first."""
        since_arrivals = mark_runs([self.run_since_arrivals], len(self.windows))
        request_rate = self.demand.request_rate
        is_busier = request_rate.average(since_arrivals) > np.nan_to_num(request_rate.average(self.windows))
        return since_arrivals if is_busier else self.windows

    @cached_property
    def waiting_requests(self) -> float:
        """The mean number of requests that waited to start."""
        return average_known(count_waiting_requests(self.data)[self.windows])

    @cached_property
    def has_more_arrivals(self) -> bool:
        """Whether clearly more requests or tokens arrived than the baseline."""
        return any(rate.has_risen(self.run_since_arrivals) for rate in self.demand.arrival_rates)

    @cached_property
    def has_more_demand(self) -> bool:
        """Whether more arrived, the engine did more work, or more prompt tokens missed the cache."""
        other_signals = (*self.demand.work_rates, self.demand.cache_miss_ratio)
        return self.has_more_arrivals or any(signal.has_risen(self.run) for signal in other_signals)

    @property
    def is_mostly_explained_by_load(self) -> bool:
        """Whether demand rose, and the load accounts for most of the rise in TPOT."""
        baseline_seconds = self.anomalies.baseline_tpot_seconds
        expected_rise = self.tpot_seconds / self.decode_slowdown.value - baseline_seconds
        observed_rise = self.tpot_seconds - baseline_seconds
        return self.has_more_demand and expected_rise >= _MOSTLY_EXPLAINED_RATIO * observed_rise

    def measure_stalls(self, min_cost: float, quiet_windows: Mask) -> Stalls | None:
        """Return the stalls that token gaps show in the run, if they clearly cost this much.

        They are compared with the `quiet_windows` around it.
        """
        stalls = self.anomalies.stalls
        windows = mark_runs([self.run], len(quiet_windows))
        if np.sum(windows & stalls.slowdowns.is_evaluated) < MIN_INCIDENT_WINDOWS:
            return None
        quiet_windows = quiet_windows & ~windows
        suspect = Suspect(windows.astype(float))
        [cost] = self.anomalies.stall_costs.fit([suspect], self.run, windows | quiet_windows)
        if not cost.value >= min_cost or not cost.is_beyond_chance(_MIN_STALL_DEVIATIONS):
            return None
        return stalls.measure(windows, quiet_windows)

    def _estimate_slowdown(self, slowdowns: WindowSlowdowns) -> SlowdownEstimate:
        estimate = slowdowns.estimate(self.windows, allow_for_load=self.has_more_demand)
        if self.anomalies.is_whole_load_known or not self.has_more_arrivals:
            return estimate
        # More arrived, and the spans show only part of it. At worst, latency grows in proportion to arrivals.
        known_rates = [rate for rate in self.demand.arrival_rates if rate.baseline > 0]
        arrival_growth = max((rate.average(self.windows) / rate.baseline for rate in known_rates), default=1)
        load_allowance = np.fmax(estimate.load_allowance, np.log(max(arrival_growth, 1)))
        return estimate._replace(load_allowance=float(load_allowance))
