"""Computes a deployment's latency over time, as percentile bands and a heatmap, and replica by replica."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tailgauge.analysis.latency.bounded_latency import BoundedLatency, select_bounded_latency
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic, build_latency_distribution
from tailgauge.analysis.latency.summary import (
    choose_evaluation_width_us,
    evaluate_bounded_windows,
    evaluate_jitter_windows,
    evaluate_tail_ratio,
    summarize_distribution,
    summarize_distributions,
)
from tailgauge.analysis.latency.window_widths import round_up_window_width_us
from tailgauge.analysis.pages.tracks import TimeSteps
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.buckets import BoundedPercentiles, Bounds
from tailgauge.model.latency.captions import format_bounds
from tailgauge.model.latency.summary import Latency
from tailgauge.model.pages.deployment import Heatmap, PercentileBand, ReplicaRow
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.times import TimeRange, to_datetime
from tailgauge.model.units import format_seconds

# How many windows of time a full-width chart and a sparkline are divided into, at most.
MAX_CHART_WINDOWS = 96
MAX_SPARKLINE_WINDOWS = 30

_HEATMAP_ROWS = 20
# A log scale has no zero, so the heatmap's lowest row also holds every value below this.
_MIN_HEATMAP_SECONDS = 1e-4
# The heatmap's top is at least this many times its bottom, so that equal values still give it a height.
_MIN_HEATMAP_SPREAD_RATIO = 1.5
# A bucket that has no lower or no upper limit is drawn as if its edges had this ratio.
_OPEN_BUCKET_HEIGHT_RATIO = 2
# A replica stands out if its P99 is more than this many times that of the others.
_OUTLIER_REPLICA_RATIO = 1.15


def build_bands(
    traffic: DeploymentTraffic, metric: LatencyMetric, value_count: int, with_verdicts: bool
) -> list[PercentileBand]:
    """Returns the latency's percentiles in each window of time that has a value.

    `value_count` is the number of values in the whole range, which decides how wide a window must be. A
    window to which an engine's histogram adds values has bounds on its percentiles.
    """
    bounded = select_bounded_latency(traffic, metric)
    step_us = bounded.step_us if bounded else None
    width_us = choose_evaluation_width_us(traffic, value_count, MAX_CHART_WINDOWS, step_us)
    spans = bounded.spans if bounded else traffic.narrow_to_primary_view(metric.column)
    bands = (
        {band.start: band for band in _build_span_bands(spans, metric, width_us, with_verdicts)}
        if spans
        else {}
    )
    for start_us, histogram in (bounded.split_by_window(width_us) if bounded else {}).items():
        if percentiles := histogram.summarize():
            bands[to_datetime(start_us)] = PercentileBand(
                start=to_datetime(start_us),
                end=to_datetime(start_us + width_us),
                seconds=percentiles,
                longest_seconds=None,
                limit_seconds=None,
                verdict=percentiles.evaluate_tail_ratio(traffic.tail_ratio_limit) if with_verdicts else None,
            )
    return [bands[start] for start in sorted(bands)]


def _build_span_bands(
    traffic: DeploymentTraffic, metric: LatencyMetric, width_us: int, with_verdicts: bool
) -> list[PercentileBand]:
    distributions = traffic.split_by_window(metric.column, width_us)
    all_percentiles = summarize_distributions(distributions.values())
    bands = []
    for (start_us, distribution), percentiles in zip(distributions.items(), all_percentiles, strict=True):
        if not percentiles:
            continue
        _, verdict = evaluate_tail_ratio(percentiles, traffic.tail_ratio_limit)
        band = PercentileBand(
            start=to_datetime(start_us),
            end=to_datetime(start_us + width_us),
            seconds=percentiles,
            longest_seconds=distribution.values.max(),
            limit_seconds=percentiles.p50 * traffic.tail_ratio_limit if with_verdicts else None,
            verdict=verdict if with_verdicts else None,
        )
        bands.append(band)
    return bands


def build_heatmap(traffic: DeploymentTraffic, metric: LatencyMetric, time_range: TimeRange) -> Heatmap | None:
    """Counts the latency's values by time and size. Every value is in a cell, however rare it is."""
    bounded = select_bounded_latency(traffic, metric)
    if bounded and not bounded.is_mostly_traced:
        step_us = round_up_window_width_us(time_range.length_us / MAX_CHART_WINDOWS, bounded.step_us)
        return _tabulate_buckets(bounded, step_us)
    traffic = traffic.narrow_to_primary_view(metric.column)
    if traffic.rollups:
        step_us = round_up_window_width_us(time_range.length_us / MAX_CHART_WINDOWS, traffic.rollup_step_us)
    else:  # Single requests can be divided more finely than roll-ups.
        step_us = TimeSteps.covering(time_range, WINDOW_US, MAX_CHART_WINDOWS).step_us
    return tabulate_heatmap(traffic.split_by_window(metric.column, step_us), step_us)


def _tabulate_buckets(latency: BoundedLatency, step_us: int) -> Heatmap | None:
    """Builds a heatmap whose rows are the engines' buckets, joined where their edges differ."""
    inner_edges = latency.histogram.shared_edges_seconds
    if not inner_edges:
        return None
    histograms = latency.split_by_window(step_us, with_traced_windows=True)
    totals = [
        [0, *(part.count_up_to(edge).lower for edge in inner_edges), part.value_count]
        for part in histograms.values()
    ]
    counts = np.diff(totals)
    used_rows = np.flatnonzero(counts.any(axis=0))
    rows = slice(used_rows[0], used_rows[-1] + 1)
    labels = [
        format_bounds(Bounds(lower=lower, upper=upper))
        for lower, upper in zip([0, *inner_edges], [*inner_edges, None], strict=True)
    ]
    drawn_edges = [
        inner_edges[0] / _OPEN_BUCKET_HEIGHT_RATIO,
        *inner_edges,
        inner_edges[-1] * _OPEN_BUCKET_HEIGHT_RATIO,
    ]
    cells = [
        (start_us // 1000, row, count)
        for start_us, column in zip(histograms, counts[:, rows].tolist(), strict=True)
        for row, count in enumerate(column)
        if count
    ]
    edges_seconds = drawn_edges[rows.start : rows.stop + 1]
    return Heatmap(
        step_ms=step_us // 1000, edges_seconds=edges_seconds, cells=cells, bucket_labels=labels[rows]
    )


def tabulate_heatmap(distributions: Mapping[int, Distribution], step_us: int) -> Heatmap | None:
    """Sorts each column's values into rows on a log scale. `distributions` is by each column's start."""
    columns = {start_us: values for start_us, values in distributions.items() if values.count}
    if not columns:
        return None
    shortest_seconds = min(distribution.values.min() for distribution in columns.values())
    longest_seconds = max(distribution.values.max() for distribution in columns.values())
    bottom_seconds = max(shortest_seconds, _MIN_HEATMAP_SECONDS)
    top_seconds = max(_MIN_HEATMAP_SPREAD_RATIO * bottom_seconds, longest_seconds)
    edges_seconds = np.geomspace(bottom_seconds, top_seconds, _HEATMAP_ROWS + 1)
    cells = []
    for start_us, distribution in columns.items():
        # Without the outer edges, the first and the last row also take the values beyond them.
        rows = np.searchsorted(edges_seconds[1:-1], distribution.values, "right")
        counts = np.bincount(rows, distribution.counts)
        cells += [(start_us // 1000, row, int(counts[row])) for row in np.flatnonzero(counts).tolist()]
    return Heatmap(step_ms=step_us // 1000, edges_seconds=edges_seconds.tolist(), cells=cells)


def build_replica_rows(
    traffic: DeploymentTraffic,
    metric: LatencyMetric,
    window_means: pd.DataFrame,
    incident_counts: Mapping[int, int],
) -> list[ReplicaRow]:
    """Returns a row for each replica that had traffic, the highest P99 first.

    `window_means` and `incident_counts` are by replica id. A replica gets a new id when its GPUs change,
    so ids with the same label share a row.
    """
    ids_by_label: dict[str, list[int]] = {}
    for replica in traffic.all_replicas:
        ids_by_label.setdefault(replica.label, []).append(replica.id)
    nodes_by_label = {replica.label: replica.node for replica in traffic.all_replicas}
    length_us = traffic.end_time_range.length_us
    min_width_us = length_us / MAX_SPARKLINE_WINDOWS
    rows = []
    for label, replica_ids in ids_by_label.items():
        replica_traffic = _narrow_to_replicas(traffic, replica_ids)
        untraced = replica_traffic.engines.untraced
        if not replica_traffic.has_spans and not untraced:
            continue
        rolled_up_count = sum(rollup.requests for _, rollup in replica_traffic.rollups)
        rolled_up_count += sum(rollup.requests for rollup in untraced)
        if bounded := select_bounded_latency(replica_traffic, metric):
            width_us = round_up_window_width_us(min_width_us, bounded.step_us)
            windows = evaluate_bounded_windows(bounded, width_us, traffic.tail_ratio_limit)
        else:
            width_us = round_up_window_width_us(min_width_us, traffic.rollup_step_us)
            windows = list(evaluate_jitter_windows(metric.column, replica_traffic, width_us))
        means = window_means.reindex(replica_ids).mean().dropna().to_dict()
        expected_seconds = means.get("expected_tpot_seconds")
        row = ReplicaRow(
            replica=label,
            node=nodes_by_label[label],
            requests=len(replica_traffic.requests) + rolled_up_count,
            seconds=_summarize_latency(replica_traffic, metric),
            ttft_seconds=_summarize_latency(replica_traffic, LatencyMetric.TTFT),
            windows=windows,
            slowdown=means["observed_tpot_seconds"] / expected_seconds if expected_seconds else None,
            batch_size=means.get("batch_size"),
            incidents=sum(incident_counts.get(replica_id, 0) for replica_id in replica_ids),
        )
        rows.append(row)
    return sorted(rows, key=lambda row: _rank_latency(row.seconds), reverse=True)


def _rank_latency(latency: Latency | None) -> tuple[float, float]:
    """Ranks by P99, and by the mean among those whose P99 is in the same bucket."""
    mean_seconds = latency.mean if isinstance(latency, BoundedPercentiles) else 0
    return latency.min_p99 if latency else 0, mean_seconds


def _narrow_to_replicas(traffic: DeploymentTraffic, replica_ids: list[int]) -> DeploymentTraffic:
    return replace(
        traffic,
        requests=traffic.requests[traffic.requests["replica_id"].isin(replica_ids)],
        rollups=[
            (outcome, rollup) for outcome, rollup in traffic.rollups if rollup.replica_id in replica_ids
        ],
        engines=traffic.engines._replace(
            rollups=[rollup for rollup in traffic.engines.rollups if rollup.replica_id in replica_ids]
        ),
    )


def _summarize_latency(traffic: DeploymentTraffic, metric: LatencyMetric) -> Latency | None:
    if bounded := select_bounded_latency(traffic, metric):
        return bounded.percentiles
    return summarize_distribution(build_latency_distribution(metric.column, *traffic.successes))


def describe_replicas(sorted_rows: Sequence[ReplicaRow], metric: LatencyMetric) -> str:
    """Says whether the replica with the highest P99 stands out from the others."""
    if len(sorted_rows) < 2:
        return ""
    latencies = {
        row.replica: row.seconds
        for row in sorted_rows
        if row.seconds and row.seconds.count >= MIN_VALUES_FOR_VERDICT
    }
    if len(latencies) < 2:
        return "Too few of them have enough requests to be compared."
    means = {
        name: latency.mean for name, latency in latencies.items() if isinstance(latency, BoundedPercentiles)
    }
    # Buckets are too wide to compare percentiles by, but their means are exact.
    figure = f"mean {metric.label}" if len(means) > 1 else f"P99 of {metric.label}"
    p99s = {name: latency.min_p99 for name, latency in latencies.items() if name not in means}
    seconds_by_replica = means if len(means) > 1 else p99s
    if len(seconds_by_replica) < 2:
        return "One has spans and the other has only a histogram, so they are not compared."
    worst_replica = max(seconds_by_replica, key=seconds_by_replica.__getitem__)
    worst_seconds, *other_seconds = sorted(seconds_by_replica.values(), reverse=True)
    scope = ""
    if len(seconds_by_replica) < len(latencies):
        scope = f" Only those {'without' if len(means) > 1 else 'with'} spans are compared."
    median_seconds = float(np.median(other_seconds))
    if worst_seconds <= _OUTLIER_REPLICA_RATIO * median_seconds:
        return f"No replica's {figure} stands out.{scope}"
    reference = "the other" if len(other_seconds) == 1 else "the median of the others"
    return (
        f"{worst_replica} has the highest {figure}: {format_seconds(worst_seconds)},"
        f" against {format_seconds(median_seconds)} for {reference}.{scope}"
    )
