"""Marks the scrapes at which the full analysis might find an incident.

Every incident needs one of the symptoms below, and each threshold here is lower than the analysis's own.
The screen only decides where to look. It never makes an incident, nor rules a cause out.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import divide_or_nan, find_quantile
from tailgauge.analysis.diagnosis.baseline.regression import estimate_median_and_deviation
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.analysis.diagnosis.screening.scrapes import EngineScrapes, fit_linear, predict_linear
from tailgauge.analysis.diagnosis.segment_diagnosis import SegmentDiagnosis
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.times import TimeRange

# A symptom is averaged over each of these numbers of scrapes. No incident rests on a single one.
_SHORT_SCRAPES = 2
_LONG_SCRAPES = 8
_SCALES_SCRAPES = (_SHORT_SCRAPES, _LONG_SCRAPES)
_HOUR_SECONDS = 3600

# The logarithms of the smallest slowdowns that are looked at: of tokens, of tokens while the node shows
# contention, by stalls, and of prefills. A noisy one must also be this many deviations above its usual value.
_MIN_SLOWDOWN = 0.08
_MIN_CONTENDED_SLOWDOWN = 0.025
_MIN_STALL_SLOWDOWN = 0.025
_MIN_CONTENDED_STALL_SLOWDOWN = 0.008
_MIN_PREFILL_SLOWDOWN = 0.33
_MIN_DEVIATIONS = 2.5
_MIN_STALL_DEVIATIONS = 4
# The logarithms of the rises in TPOT and in TTFT that are looked at if demand rose, and in any case.
_NOTICEABLE_RISES = (0.11, 0.33)
_FAR_RISES = (0.22, 0.6)
# Demand has risen if it is this many deviations above that of the hour around it, or beyond the reference's.
_MIN_DEMAND_DEVIATIONS = 4
_MIN_DEMAND_BEYOND_REFERENCE = 1.25

# A node shows contention if one of these is higher than its usual value by this much, and by this share.
_PROCESS_WAITS = ("runqueue_wait_ratio", "cpu_throttled_ratio")
_HOST_WAITS = ("cpu_pressure_ratio", "cpu_steal_ratio")
_MIN_WAIT_RISE = 0.008
_MIN_WAIT_RISE_RATIO = 0.2
# Any value of these above zero may belong to an incident.
_ENGINE_EVENTS = ("requests_failed_per_second", "requests_refused_per_second")
_GPU_EVENTS = ("xid_errors", "ecc_uncorrected_errors")
# A queue is looked at if it is this many times its usual length, or this many requests.
_MIN_QUEUE_FACTOR = 2


class EngineScreen:
    """Compares one engine's or rank's scrapes with those of a reference, which the full analysis has seen.

    `reference_diagnosis` is the result of that analysis. So the latency that the screen expects is the
    baseline's, even if the reference has a fault in it.
    """

    def __init__(
        self,
        scrapes: EngineScrapes,
        series: ReplicaSeries,
        reference: EngineScrapes,
        reference_diagnosis: SegmentDiagnosis,
    ) -> None:
        self.scrapes = scrapes
        self._series = series
        self._reference = reference
        self._reference_series = reference_diagnosis.data.counters
        self._anomalies = reference_diagnosis.anomalies

        reference_windows = reference_diagnosis.windows
        starts_us = reference_windows["start_unix_us"].to_numpy()
        ratios = reference_windows["expected_tpot_seconds"] / reference_windows["observed_tpot_seconds"]
        windows = np.searchsorted(starts_us, reference.middles_ms * 1000, side="right")
        reference_expected = reference.gap_seconds * np.append(np.nan, ratios)[windows]
        coefficients = fit_linear(reference.load_terms, reference_expected)
        self.expected_gap_seconds = predict_linear(scrapes.load_terms, coefficients)
        self._reference_expected = predict_linear(reference.load_terms, coefficients)
        self._has_baseline = not np.isnan(coefficients).any()

    def find_suspicious_ranges(self) -> Iterator[TimeRange]:
        samples = self.scrapes.samples
        is_suspicious = self._may_be_fault
        if self._has_baseline:
            is_suspicious = is_suspicious | self._mark_high_latency()
        changes = np.flatnonzero(np.diff(is_suspicious, prepend=False, append=False))
        starts_ms = (samples.time_unix_ms - samples.interval_ms)[changes[::2]]
        for start_ms, end_ms in zip(starts_ms, samples.time_unix_ms[changes[1::2] - 1], strict=True):
            yield TimeRange(int(start_ms) * 1000, int(end_ms) * 1000)

    def measure_burst_delays(self) -> Floats:
        """Return the delay that the replica's own bursts caused in each second, as `bursts` defines it."""
        scrapes, anomalies = self.scrapes, self._anomalies
        waits = (scrapes.ttft_seconds - anomalies.baseline_ttft_seconds) * scrapes.prompt_rate
        token_delays = (scrapes.gap_seconds - anomalies.baseline_tpot_seconds) * scrapes.gap_rate
        is_burst = anomalies.mark_raised(scrapes.gap_seconds, scrapes.ttft_seconds) & ~self._may_be_fault
        return np.where(is_burst, np.fmax(waits, 0) + np.fmax(token_delays, 0), 0)

    @cached_property
    def _may_be_fault(self) -> Mask:
        """Marks the symptoms that the load does not explain."""
        is_marked = self._mark_outages()
        if self._has_baseline:
            is_marked |= self._mark_slow() | self._mark_stalls() | self._mark_slow_prefills()
        return is_marked

    def _mark_outages(self) -> Mask:
        scrapes = self.scrapes
        is_marked = scrapes.read("engine_up") == 0
        for metric in _ENGINE_EVENTS:
            is_marked |= scrapes.read(metric) > 0
        held_requests = np.fmax(scrapes.read("requests_running"), scrapes.read("requests_waiting"))
        is_marked |= (held_requests > 0) & ~scrapes.is_busy
        # A hung engine's gauges may read zero, so a steady stream of tokens must not simply end.
        was_steady = scrapes.average(scrapes.is_busy.astype(float), _LONG_SCRAPES) == 1
        is_marked |= np.roll(was_steady, _LONG_SCRAPES // 2 + 1) & ~scrapes.is_busy
        # The time between two samples that do not meet shows neither traffic nor its absence.
        starts_ms = scrapes.samples.time_unix_ms - scrapes.samples.interval_ms
        is_marked[1:] |= starts_ms[1:] > scrapes.samples.time_unix_ms[:-1]
        return np.asarray(is_marked)

    def _mark_slow(self) -> Mask:
        slowdowns, reference_slowdowns = (
            np.log(np.where(scrapes.gap_seconds > 0, scrapes.gap_seconds, np.nan) / expected_seconds)
            for scrapes, expected_seconds in [
                (self.scrapes, self.expected_gap_seconds),
                (self._reference, self._reference_expected),
            ]
        )
        return self._mark_excess(slowdowns, reference_slowdowns, _MIN_SLOWDOWN, _MIN_CONTENDED_SLOWDOWN)

    def _mark_stalls(self) -> Mask:
        """Mark where more time went into long gaps than the prefills explain."""

        def observe(scrapes: EngineScrapes) -> tuple[Floats, Floats]:
            excess_ratio = divide_or_nan(
                scrapes.read("long_gap_excess_seconds_per_second"), scrapes.batch_size
            )
            prefill_rate = np.nan_to_num(scrapes.read("prefill_tokens_per_second"))
            prompt_rate = np.nan_to_num(scrapes.prompt_rate)
            return 1 + excess_ratio, np.column_stack([np.ones(len(prefill_rate)), prefill_rate, prompt_rate])

        slowdowns = self._compare_with_fit(observe(self.scrapes), observe(self._reference))
        return self._mark_excess(
            *slowdowns, _MIN_STALL_SLOWDOWN, _MIN_CONTENDED_STALL_SLOWDOWN, _MIN_STALL_DEVIATIONS
        )

    def _mark_slow_prefills(self) -> Mask:
        def observe(scrapes: EngineScrapes) -> tuple[Floats, Floats]:
            length = divide_or_nan(
                np.nan_to_num(scrapes.read("prefill_tokens_per_second")), scrapes.prompt_rate
            )
            return scrapes.ttft_seconds, np.column_stack([np.ones(len(length)), length, scrapes.batch_size])

        slowdowns = self._compare_with_fit(observe(self.scrapes), observe(self._reference))
        return self._mark_excess(*slowdowns, _MIN_PREFILL_SLOWDOWN, _MIN_SLOWDOWN)

    @staticmethod
    def _compare_with_fit(*observed_and_terms: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        """Fit the reference, which comes second, and return the logarithms of both's ratios to that fit."""
        reference_observed, reference_terms = observed_and_terms[1]
        coefficients = fit_linear(reference_terms, reference_observed)
        slowdowns, reference_slowdowns = (
            np.log(np.where(observed > 0, observed, np.nan) / predict_linear(terms, coefficients))
            for observed, terms in observed_and_terms
        )
        return slowdowns, reference_slowdowns

    def _mark_excess(
        self,
        slowdowns: Floats,
        reference_slowdowns: Floats,
        min_slowdown: float,
        min_contended_slowdown: float,
        min_deviations: float = _MIN_DEVIATIONS,
    ) -> Mask:
        is_marked = np.zeros(len(slowdowns), bool)
        for count in _SCALES_SCRAPES:
            means = self.scrapes.average(slowdowns, count, self.scrapes.batch_size)
            _, deviation = _describe(
                self._reference.average(reference_slowdowns, count, self._reference.batch_size)
            )
            is_marked |= means > max(min_slowdown, min_deviations * deviation)
            is_marked |= (means > max(min_contended_slowdown, deviation)) & self._is_contended
        return is_marked

    @cached_property
    def _is_contended(self) -> Mask:
        is_contended = np.zeros(len(self.scrapes.samples), bool)
        for group, metrics in {"replica_processes": _PROCESS_WAITS, "hosts": _HOST_WAITS}.items():
            for metric in metrics:
                reference_levels = self._reference.read_highest(
                    getattr(self._reference_series, group), metric
                )
                quiet_level = np.nan_to_num(find_quantile(reference_levels, 0.1))
                levels = self.scrapes.read_highest(getattr(self._series, group), metric)
                is_contended |= levels > quiet_level * (1 + _MIN_WAIT_RISE_RATIO) + _MIN_WAIT_RISE
        return is_contended

    def _mark_high_latency(self) -> Mask:
        """Mark where latency was far above its usual level, or noticeably so while demand rose."""

        def measure(scrapes: EngineScrapes) -> list[Floats]:
            means = (
                scrapes.average(scrapes.gap_seconds, _SHORT_SCRAPES, scrapes.gap_rate),
                scrapes.average(scrapes.ttft_seconds, _SHORT_SCRAPES, scrapes.prompt_rate),
            )
            return [np.log(np.where(mean > 0, mean, np.nan)) for mean in means]

        usual_queue = np.fmax(find_quantile(self._reference.read("requests_waiting"), 0.9), 1)
        queue = self.scrapes.average(self.scrapes.read("requests_waiting"), _SHORT_SCRAPES)
        is_far_above = queue > _MIN_QUEUE_FACTOR * usual_queue
        is_noticeable = np.zeros(len(is_far_above), bool)
        for latencies, reference_latencies, noticeable_rise, far_rise in zip(
            measure(self.scrapes), measure(self._reference), _NOTICEABLE_RISES, _FAR_RISES, strict=True
        ):
            median, deviation = _describe(reference_latencies)
            is_noticeable |= latencies > median + noticeable_rise
            is_far_above |= latencies > median + max(far_rise, _MIN_DEVIATIONS * deviation)
        return np.asarray(is_far_above | (is_noticeable & self._mark_more_demand()))

    def _mark_more_demand(self) -> Mask:
        def measure(scrapes: EngineScrapes) -> list[Floats]:
            prefill_rate = scrapes.read("prefill_tokens_per_second")
            return [
                scrapes.prompt_rate,
                prefill_rate,
                divide_or_nan(prefill_rate, scrapes.prompt_rate),
                scrapes.token_rate,
                scrapes.read("preemptions_per_second"),
                1 - scrapes.read("prefix_cache_hit_ratio"),
            ]

        scrapes = self.scrapes
        hour_count = max(round(_HOUR_SECONDS / np.median(scrapes.seconds)), 2 * _LONG_SCRAPES)
        is_marked = np.zeros(len(scrapes.samples), bool)
        for demand, reference_demand in zip(measure(scrapes), measure(self._reference), strict=True):
            hour_means = scrapes.average(demand, hour_count)
            # Unlike the spread around the mean, the change from one scrape to the next leaves trends out.
            deviations = scrapes.average(np.abs(np.diff(demand, prepend=np.nan)), hour_count)
            for count in _SCALES_SCRAPES:
                means = scrapes.average(demand, count)
                highest = find_quantile(self._reference.average(reference_demand, count), 0.95)
                is_marked |= means > hour_means + _MIN_DEMAND_DEVIATIONS * deviations / np.sqrt(count)
                is_marked |= means > _MIN_DEMAND_BEYOND_REFERENCE * highest
        return is_marked


def find_gpu_events(series: ReplicaSeries) -> Iterator[TimeRange]:
    """Yield the samples in which one of the replica's GPUs had an error, or was lost."""
    for gpu in series.gpus:
        samples = gpu.samples
        has_event = samples.values.get("gpu_available", np.ones(len(samples))) < 1
        for metric in samples.values.keys() & _GPU_EVENTS:
            has_event |= samples.values[metric] > 0
        for end_ms in samples.time_unix_ms[has_event].tolist():
            yield TimeRange(end_ms * 1000, end_ms * 1000)


def _describe(values: Floats) -> tuple[float, float]:
    """Return the median and the deviation of the known values. Both are 0 if there are none."""
    known_values = values[~np.isnan(values)]
    return estimate_median_and_deviation(known_values) if len(known_values) else (0, 0)
