"""Shows how a deployment's latency varies with prompt length, with concurrency, and over the week."""

import calendar
from collections.abc import Mapping, Sequence
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from tailgauge.analysis.latency.bounded_latency import BoundedLatency
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.summary import summarize_distribution, summarize_distributions
from tailgauge.model.arrays import Mask
from tailgauge.model.calendars import to_local_datetime
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.buckets import BoundedPercentiles, BucketHistogram
from tailgauge.model.pages.deployment import ConcurrencyLevel, PromptLengthBand, WeekHour
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.requests import PROMPT_BAND_EDGES_TOKENS
from tailgauge.model.times import HOUR_US
from tailgauge.model.units import format_count, format_seconds

# Batch sizes are rounded so that the concurrency chart has about this many bars at most.
_MAX_CONCURRENCY_LEVELS = 16
# A level of concurrency with fewer windows is charted, but is not quoted in the finding.
_MIN_WINDOWS_PER_LEVEL = 5
# With fewer well-filled hours than this, no weekly pattern is claimed.
_MIN_HOURS_FOR_PATTERN = 6
_UNKNOWN_LENGTH_LABEL = "unknown"


def build_prompt_bands(histograms: Mapping[int | None, bytes]) -> list[PromptLengthBand]:
    """Returns the TTFT for each range of prompt lengths that has requests, the shortest prompts first.

    `histograms` are by the range's lower edge in tokens, or by None for prompts of unknown length.
    """
    bands = []
    for lower_edge, label in _label_prompt_bands().items():
        percentiles = summarize_distribution(Distribution.from_histogram(histograms.get(lower_edge, b"")))
        if percentiles:
            bands.append(PromptLengthBand(label=label, ttft_seconds=percentiles))
    return bands


def _label_prompt_bands() -> dict[int | None, str]:
    """Returns labels such as "2k to 4k", by the range's lower edge."""
    labels: dict[int | None, str] = {
        low: f"{_format_tokens(low)} to {_format_tokens(high)}"
        for low, high in pairwise(PROMPT_BAND_EDGES_TOKENS)
    }
    last_edge = PROMPT_BAND_EDGES_TOKENS[-1]
    labels[last_edge] = f"{_format_tokens(last_edge)} or more"
    labels[None] = _UNKNOWN_LENGTH_LABEL
    return labels


def _format_tokens(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens >= 1024 else str(tokens)


def describe_prompt_bands(bands: Sequence[PromptLengthBand]) -> str:
    """Compares the TTFT of the shortest prompts with that of the longest."""
    if not bands:
        return "No request has a TTFT."
    known_bands = [band for band in bands if band.label != _UNKNOWN_LENGTH_LABEL]
    if not known_bands:
        return "No request gives its prompt's length."
    if len(known_bands) == 1:
        return "All prompts fall in one band of length."
    shortest = known_bands[0]
    longest = known_bands[-1]
    return (
        f"The median TTFT is {format_seconds(shortest.ttft_seconds.p50)} for {shortest.label} prompt tokens,"
        f" and {format_seconds(longest.ttft_seconds.p50)} for {longest.label}."
    )


def analyze_concurrency(
    windows: pd.DataFrame, findings_by_replica: Mapping[int, Sequence[Finding]], is_sample: bool
) -> tuple[list[ConcurrencyLevel], str]:
    """Groups the analysis windows by their batch size. Returns each group's TPOT, and a sentence on them.

    `is_sample` says that `windows` holds only some of the range's windows.
    """
    is_disturbed = _mark_disturbed_windows(windows, findings_by_replica)
    is_decoding = (windows["decoded_tokens"] > 0) & (windows["batch_size"] > 0)
    usable_windows = windows[is_decoding & ~is_disturbed].dropna(subset="observed_tpot_seconds")
    if usable_windows.empty:
        return [], "No undisturbed request in this range has been analysed."
    levels = _group_by_concurrency(usable_windows)

    source = "From a sample of" if is_sample else "From"
    exclusion = ", without those in incidents that load does not explain" if is_disturbed.any() else ""
    basis = f"{source} {format_count(len(usable_windows), 'window')} of 5 s{exclusion}."
    common_levels = [level for level in levels if level.window_count >= _MIN_WINDOWS_PER_LEVEL]
    if len(common_levels) < 2:
        return levels, f"The load has hardly varied. {basis}"
    lowest = common_levels[0]
    highest = common_levels[-1]
    finding = (
        f"The median TPOT is {format_seconds(lowest.p50_seconds)}"
        f" with {format_count(lowest.concurrent_requests, 'request')} at once,"
        f" and {format_seconds(highest.p50_seconds)} with {highest.concurrent_requests:,}. {basis}"
    )
    return levels, finding


def _mark_disturbed_windows(
    windows: pd.DataFrame, findings_by_replica: Mapping[int, Sequence[Finding]]
) -> Mask:
    """Marks the windows that overlap an incident which the load does not explain.

    A neighbor slows requests down, so more of them pile up in the batch. Its windows would therefore make
    the load look like the cause.
    """
    starts_us = windows["start_unix_us"].to_numpy()
    replica_ids = windows["replica_id"].to_numpy()
    is_disturbed = np.zeros(len(windows), bool)
    for replica_id, findings in findings_by_replica.items():
        for finding in findings:
            if not all(cause.traits.follows_traffic for cause in finding.incident.cause_set):
                period = finding.time_range
                overlaps = (starts_us > period.start_us - WINDOW_US) & (starts_us < period.end_us)
                is_disturbed |= (replica_ids == replica_id) & overlaps
    return is_disturbed


def _group_by_concurrency(windows: pd.DataFrame) -> list[ConcurrencyLevel]:
    batch_sizes = windows["batch_size"].to_numpy()
    observed_seconds = windows["observed_tpot_seconds"].to_numpy()
    expected_seconds = windows["expected_tpot_seconds"].to_numpy()
    level_width = int(np.ceil(batch_sizes.max() / _MAX_CONCURRENCY_LEVELS))
    rounded_sizes = np.maximum(np.round(batch_sizes / level_width) * level_width, 1).astype(int)
    levels = []
    for size in np.unique(rounded_sizes).tolist():
        is_at_level = rounded_sizes == size
        tpots_seconds = observed_seconds[is_at_level]
        predictions_seconds = expected_seconds[is_at_level & (expected_seconds > 0)]
        level = ConcurrencyLevel(
            concurrent_requests=size,
            window_count=len(tpots_seconds),
            p50_seconds=np.median(tpots_seconds),
            slowest_seconds=tpots_seconds.max(),
            expected_seconds=np.median(predictions_seconds) if len(predictions_seconds) else None,
        )
        levels.append(level)
    return levels


def build_week_hours(traffic: DeploymentTraffic, metric: LatencyMetric, zone: ZoneInfo) -> list[WeekHour]:
    """Returns the latency's percentiles for each weekday and hour that has traffic, in the zone's time."""
    distributions_by_hour: dict[tuple[int, int], list[Distribution]] = {}
    for start_us, distribution in traffic.split_by_window(metric.column, HOUR_US).items():
        start = to_local_datetime(start_us, zone)
        distributions_by_hour.setdefault((start.weekday(), start.hour), []).append(distribution)
    hours = sorted(distributions_by_hour)
    merged_distributions = [Distribution.concatenate(distributions_by_hour[hour]) for hour in hours]
    return [
        WeekHour(
            weekday=weekday,
            hour=hour,
            seconds=percentiles,
            has_enough_data=percentiles.count >= MIN_VALUES_FOR_VERDICT,
        )
        for (weekday, hour), percentiles in zip(
            hours, summarize_distributions(merged_distributions), strict=True
        )
        if percentiles
    ]


def build_bounded_week_hours(latency: BoundedLatency, zone: ZoneInfo) -> list[WeekHour]:
    """Like `build_week_hours`, for a latency from engines' histograms."""
    histograms_by_hour: dict[tuple[int, int], list[BucketHistogram]] = {}
    for start_us, histogram in latency.split_by_window(HOUR_US, with_traced_windows=True).items():
        start = to_local_datetime(start_us, zone)
        histograms_by_hour.setdefault((start.weekday(), start.hour), []).append(histogram)
    return [
        WeekHour(
            weekday=weekday,
            hour=hour,
            seconds=percentiles,
            has_enough_data=percentiles.count >= MIN_VALUES_FOR_VERDICT,
        )
        for (weekday, hour), histograms in sorted(histograms_by_hour.items())
        if (percentiles := BucketHistogram.add_up(histograms).summarize())
    ]


def describe_week(hours: Sequence[WeekHour], metric: LatencyMetric) -> str:
    """Names the slowest hour of the week, and compares it with the median hour."""
    usable_hours = [hour for hour in hours if hour.has_enough_data]
    if len(usable_hours) < _MIN_HOURS_FOR_PATTERN:
        return "Too few hours have enough requests to show a pattern."
    worst = max(usable_hours, key=lambda hour: hour.charted_seconds)
    median_seconds = float(np.median([hour.charted_seconds for hour in usable_hours]))
    figure = "The mean" if isinstance(worst.seconds, BoundedPercentiles) else "P99 of"
    day = calendar.day_name[worst.weekday]
    return (
        f"{figure} {metric.label} is highest on {day} from {worst.hour:02}:00, at"
        f" {format_seconds(worst.charted_seconds)}."
        f" In the median hour it is {format_seconds(median_seconds)}."
    )
