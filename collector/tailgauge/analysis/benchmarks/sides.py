"""Reduces a deployment's traffic to one side of a comparison: its summary, its blocks and its silent periods.

The traffic may be single requests, roll-ups (histograms of many requests), or both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.benchmarks.engine_sides import build_engine_side
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.analysis.slo.missing.pauses import MinuteActivity, find_long_pauses
from tailgauge.model.arrays import Ints
from tailgauge.model.benchmarks.comparisons import (
    BLOCKS_PER_SIDE,
    BootstrapBlock,
    SideData,
    SideSummary,
    SideUnmonitoredTime,
)
from tailgauge.model.latency.engine_rollups import NO_ENGINES
from tailgauge.model.latency.summary import DeploymentSummary, DiagnosisCoverage
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.histograms import build_histogram, merge_histograms, to_histogram
from tailgauge.model.telemetry.requests import TOKEN_GAP_COLUMN, Outcome, select_successes
from tailgauge.model.telemetry.rollups import Rollup
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange, to_datetime, to_unix_us
from tailgauge.model.units import format_count
from tailgauge_agent.shared.protocol import UNTIMED_SOURCE


class _TrafficSlice(NamedTuple):
    """The traffic that ended between two block boundaries."""

    rows: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]]


def build_side_data(traffic: DeploymentTraffic) -> SideData:
    """Returns everything that `compare_sides` needs of one deployment.

    A side is made either from spans or from engines' metrics, whichever has more of the requests.
    """
    untraced = [] if traffic.is_benchmark else traffic.engines.untraced
    untraced_count = sum(rollup.requests for rollup in untraced)
    _, view = traffic.select_primary_view("ttft_seconds")
    traced_count = (
        view.compute_view_counts("ttft_seconds").requests if untraced and traffic.has_users_spans else 0
    )
    if untraced_count > traced_count:
        side_data = build_engine_side(traffic)
        left_out = f"{format_count(traced_count, 'request')} with spans" if traced_count else None
    else:
        side_data = _build_span_side(replace(traffic, engines=NO_ENGINES))
        left_out = f"{format_count(untraced_count, 'request')} without spans" if untraced_count else None
    if left_out:
        side_data.warnings.append(f"it leaves out {left_out}")
    return side_data


def _build_span_side(traffic: DeploymentTraffic) -> SideData:
    summary = summarize_deployment(traffic, DiagnosisCoverage())
    # Several sources may have seen the same requests. Token gaps may come from another one than the rest.
    _, main_view = traffic.select_primary_view("ttft_seconds")
    _, token_gap_view = traffic.select_primary_view(TOKEN_GAP_COLUMN)
    success_rows, success_rollups = main_view.successes

    has_real_times = all(replica.source != UNTIMED_SOURCE for replica in traffic.replicas)
    duration_seconds = _measure_duration_seconds(summary, success_rows) if has_real_times else 0
    unmonitored = None
    if duration_seconds:
        unmonitored = summarize_unmonitored_time(_find_silent_periods(main_view), main_view.end_time_range)
    return SideData(
        side=_summarize_side(summary, success_rows, success_rollups, duration_seconds),
        blocks=_build_blocks(main_view, token_gap_view, _find_boundaries_us(success_rows, success_rollups)),
        unmonitored=unmonitored,
    )


def summarize_unmonitored_time(
    gaps: Sequence[TimeRange], time_range: TimeRange
) -> SideUnmonitoredTime | None:
    """Adds up the unmonitored periods of a side that covers `time_range`. Returns None if there are none."""
    if not gaps:
        return None
    total_us = sum(gap.length_us for gap in gaps)
    longest_gap = max(gaps, key=lambda gap: gap.length_us)
    return SideUnmonitoredTime(
        seconds=total_us / SECOND_US,
        ratio=total_us / time_range.length_us,
        longest_start=to_datetime(longest_gap.start_us),
        longest_end=to_datetime(longest_gap.end_us),
    )


def _measure_duration_seconds(summary: DeploymentSummary, success_rows: pd.DataFrame) -> float:
    """Returns the time from the start of the first request to the end of the last."""
    # The summary knows only when requests ended, which would make a short run's rates too high.
    start_us: float = to_unix_us(summary.first_request)
    if len(success_rows):
        starts_us = success_rows["end_unix_us"] - success_rows["e2e_seconds"].fillna(0) * SECOND_US
        start_us = min(start_us, starts_us.min())
    return (to_unix_us(summary.last_request) - start_us) / SECOND_US


def _summarize_side(
    summary: DeploymentSummary,
    success_rows: pd.DataFrame,
    success_rollups: Sequence[Rollup],
    duration_seconds: float,
) -> SideSummary:
    """Adds rates and mean lengths to a deployment's summary. A duration of 0 leaves the rates unknown."""
    success_count = summary.requests - (summary.errors or 0)
    prompt_tokens = success_rows["prompt_tokens"].sum() + sum(
        rollup.prompt_tokens for rollup in success_rollups
    )
    output_tokens = success_rows["output_tokens"].sum() + sum(
        rollup.output_tokens for rollup in success_rollups
    )
    shared_fields = {name: value for name, value in summary if name in SideSummary.model_fields}
    tokens_per_second = output_tokens / duration_seconds if duration_seconds and output_tokens else None
    return SideSummary(
        **shared_fields,
        requests_per_second=summary.requests / duration_seconds if duration_seconds else None,
        output_tokens_per_second=tokens_per_second,
        mean_prompt_tokens=prompt_tokens / success_count if prompt_tokens else None,
        mean_output_tokens=output_tokens / success_count if output_tokens else None,
    )


def _find_silent_periods(traffic: DeploymentTraffic) -> list[TimeRange]:
    """Finds the unusual pauses between the first request and the last, by the rule that objectives use."""
    first_minute = traffic.end_time_range.start_us // MINUTE_US
    last_minute = traffic.end_time_range.end_us // MINUTE_US
    minute_indexes = traffic.requests["end_unix_us"].to_numpy(np.int64) // MINUTE_US - first_minute
    requests_by_minute = np.bincount(minute_indexes, minlength=last_minute - first_minute + 1).astype(float)
    for _, rollup in traffic.rollups:
        # A roll-up's requests are spread evenly over the minutes that it covers.
        start_index = rollup.first_end_unix_us // MINUTE_US - first_minute
        end_index = rollup.last_end_unix_us // MINUTE_US - first_minute + 1
        requests_by_minute[start_index:end_index] += max(rollup.requests, 1) / (end_index - start_index)

    activity = MinuteActivity(requests_by_minute, requests_by_minute > 0, np.zeros(len(requests_by_minute)))
    return [
        TimeRange((first_minute + pause.start) * MINUTE_US, (first_minute + pause.end) * MINUTE_US)
        for pause in find_long_pauses(activity)
    ]


def _build_blocks(
    main_view: DeploymentTraffic, token_gap_view: DeploymentTraffic, success_boundaries_us: Ints
) -> list[BootstrapBlock]:
    """Cuts the traffic into blocks, and leaves out the empty ones.

    Counts and latencies are cut at different times. That way an outage spreads over several blocks of counts,
    and does not leave blocks without latencies.
    """
    all_rollups = [rollup for _, rollup in main_view.rollups]
    count_slices = _slice_traffic(main_view, _find_boundaries_us(main_view.requests, all_rollups))
    latency_slices = _slice_traffic(main_view, success_boundaries_us)
    token_gap_slices = _slice_traffic(token_gap_view, success_boundaries_us)
    blocks = map(_build_block, count_slices, latency_slices, token_gap_slices)
    return [block for block in blocks if block.requests or any(block.histograms.values())]


def _find_boundaries_us(rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Ints:
    """Returns the times that cut these requests into blocks of equal counts. Some may be the same."""
    end_times_us = [*rows["end_unix_us"].tolist(), *(rollup.last_end_unix_us for rollup in rollups)]
    request_counts = [1] * len(rows) + [rollup.requests for rollup in rollups]
    # An engine's token gaps come in roll-ups that count no requests, and those may be all that there is.
    weights = request_counts if any(request_counts) else None
    quantiles = np.arange(1, BLOCKS_PER_SIDE) / BLOCKS_PER_SIDE
    boundaries_us: Ints = np.quantile(
        np.array(end_times_us or [0]), quantiles, method="inverted_cdf", weights=weights
    )
    return boundaries_us


def _slice_traffic(traffic: DeploymentTraffic, boundaries_us: Ints) -> list[_TrafficSlice]:
    row_slices = np.searchsorted(boundaries_us, traffic.requests["end_unix_us"].to_numpy())
    rollup_slices = np.searchsorted(boundaries_us, [rollup.last_end_unix_us for _, rollup in traffic.rollups])
    slices = []
    for slice_index in range(len(boundaries_us) + 1):
        rollup_indexes = np.flatnonzero(rollup_slices == slice_index).tolist()
        rollups = [traffic.rollups[index] for index in rollup_indexes]
        slices.append(_TrafficSlice(traffic.requests[row_slices == slice_index], rollups))
    return slices


def _build_block(
    count_slice: _TrafficSlice, latency_slice: _TrafficSlice, token_gap_slice: _TrafficSlice
) -> BootstrapBlock:
    histograms = {
        metric: _merge_latencies(
            token_gap_slice if metric is LatencyMetric.TOKEN_GAP else latency_slice, metric
        )
        for metric in LatencyMetric
    }
    rows, rollups = count_slice
    failed_rows = len(rows) - len(select_successes(rows))
    return BootstrapBlock(
        requests=len(rows) + sum(rollup.requests for _, rollup in rollups),
        errors=failed_rows + sum(rollup.requests for outcome, rollup in rollups if outcome.is_failure),
        histograms=histograms,
    )


def _merge_latencies(traffic_slice: _TrafficSlice, metric: LatencyMetric) -> bytes:
    """Returns one histogram of a latency, over the successful requests in a slice."""
    column = select_successes(traffic_slice.rows)[metric.column]
    if metric is LatencyMetric.TOKEN_GAP:  # Each cell of this column holds all of a request's gaps.
        histograms = [to_histogram(gaps) for gaps in column.dropna()]
    else:
        histograms = [build_histogram(column.to_numpy())]
    for outcome, rollup in traffic_slice.rollups:
        if not outcome.is_failure:
            histograms.append(getattr(rollup, metric.column))
    return merge_histograms(histograms)
