"""Compares two sides: which latencies and failure rates differ, and how far the result can be trusted.

A latency's confidence interval comes from a block bootstrap. Each side's blocks of consecutive requests are
drawn with replacement many times, and the interval holds the middle 95% of the resulting ratios of B to A.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.analysis.benchmarks.caveats import list_caveats, list_doubts
from tailgauge.analysis.benchmarks.engine_sides import sum_blocks
from tailgauge.analysis.benchmarks.failure_rates import compute_difference_interval, compute_failed_ratio
from tailgauge.model.arrays import Floats
from tailgauge.model.benchmarks.comparisons import (
    BootstrapBlock,
    DifferenceFinding,
    MetricDifference,
    SideComparison,
    SideData,
    SideSummary,
)
from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge_agent.shared.protocol import HISTOGRAM_GROWTH

_PERCENTILES = (50, 90, 95, 99)
_BOUNDED_PERCENTILES = (50, 99)
# A percentile from buckets has no interval, so it differs only if the bounds are this far apart.
_MIN_CLEAR_RATIO = 1.2
_ERRORS_METRIC = "errors"
_BOOTSTRAP_DRAWS = 1000
_MIN_BLOCKS = 8  # A latency with values in fewer blocks gets no interval.
_MIN_LATENCY_SECONDS = 1e-9  # Stands in for a latency of 0, so that a ratio can be formed.


def compare_sides(a: SideData, b: SideData) -> SideComparison:
    """Compares B with A. The bootstrap has a fixed seed, so the same sides always give the same result."""
    rng = np.random.default_rng(0)
    a_draws = _draw_blocks(len(a.blocks), rng)
    b_draws = _draw_blocks(len(b.blocks), rng)
    latency_differences: list[MetricDifference] = []
    has_only_spans = a.side.counted_from == b.side.counted_from == "spans"
    compare_latency = _compare_latency if has_only_spans else _compare_bounded_latency
    for metric in LatencyMetric:
        latency_differences += compare_latency(metric, a, b, a_draws, b_draws)
    error_difference = _compare_failures(a, b)

    differences = [*latency_differences, error_difference]
    doubts = list_doubts(a, b, latency_differences, error_difference)
    return SideComparison(
        a=a.side,
        b=b.side,
        differences=differences,
        summary=" ".join([_summarize_findings(differences, has_doubts=bool(doubts)), *doubts]),
        caveats=list_caveats(a, b, error_difference),
        doubts=doubts,
    )


def _draw_blocks(block_count: int, rng: np.random.Generator) -> Floats:
    """Returns how often each block was picked, with a row for each bootstrap draw."""
    if not block_count:
        return np.zeros((_BOOTSTRAP_DRAWS, 0))
    return rng.multinomial(block_count, np.ones(block_count) / block_count, _BOOTSTRAP_DRAWS).astype(float)


def _compare_latency(
    metric: LatencyMetric, a: SideData, b: SideData, a_draws: Floats, b_draws: Floats
) -> Iterator[MetricDifference]:
    """Yields a difference for each percentile of one latency."""
    a_percentiles = getattr(a.side, metric.column)
    b_percentiles = getattr(b.side, metric.column)
    a_resampled = _resample_percentiles(a.blocks, metric, a_draws)
    b_resampled = _resample_percentiles(b.blocks, metric, b_draws)
    for index, percentile in enumerate(_PERCENTILES):
        a_seconds = getattr(a_percentiles, f"p{percentile}") if a_percentiles else None
        b_seconds = getattr(b_percentiles, f"p{percentile}") if b_percentiles else None
        ratio = b_seconds / a_seconds if a_seconds and b_seconds else None
        interval = None
        if ratio and a_resampled is not None and b_resampled is not None:
            # A percentile means nothing without a value beyond it, so P99 needs 100 values.
            smaller_count = min(a_percentiles.count, b_percentiles.count)
            if smaller_count * (100 - percentile) >= 100:
                interval = _compute_ratio_interval(ratio, a_resampled[index], b_resampled[index])
        yield MetricDifference(
            metric=metric,
            percentile=percentile,
            a=a_seconds,
            b=b_seconds,
            change=ratio,
            interval=interval,
            finding=_choose_finding(interval, no_change=1),
        )


def _compare_bounded_latency(
    metric: LatencyMetric, a: SideData, b: SideData, a_draws: Floats, b_draws: Floats
) -> Iterator[MetricDifference]:
    """Yields a difference for the mean of a latency, and one for each of P50 and P99 with its bounds."""
    a_mean, a_resampled = _resample_mean(a.blocks, metric, a_draws)
    b_mean, b_resampled = _resample_mean(b.blocks, metric, b_draws)
    ratio = b_mean / a_mean if a_mean and b_mean else None
    interval = None
    if ratio and a_resampled is not None and b_resampled is not None:
        interval = _compute_ratio_interval(ratio, a_resampled, b_resampled)
    finding = _choose_finding(interval, no_change=1)
    yield MetricDifference(
        metric=metric, percentile=None, a=a_mean, b=b_mean, change=ratio, interval=interval, finding=finding
    )

    for percentile in _BOUNDED_PERCENTILES:
        a_seconds, a_bounds = _get_percentile(a.side, metric, percentile)
        b_seconds, b_bounds = _get_percentile(b.side, metric, percentile)
        a_lower, a_upper = (a_bounds.lower, a_bounds.upper) if a_bounds else (a_seconds, a_seconds)
        b_lower, b_upper = (b_bounds.lower, b_bounds.upper) if b_bounds else (b_seconds, b_seconds)
        finding = DifferenceFinding.TOO_LITTLE_DATA
        if interval and a_lower is not None and b_lower is not None:
            finding = DifferenceFinding.UNCLEAR
            # Two values in neighboring buckets can be as good as equal, so there must be room between them.
            if a_upper and b_lower > _MIN_CLEAR_RATIO * a_upper:
                finding = DifferenceFinding.WORSE
            elif b_upper and a_lower > _MIN_CLEAR_RATIO * b_upper:
                finding = DifferenceFinding.BETTER
        yield MetricDifference(
            metric=metric,
            percentile=percentile,
            a=a_seconds,
            b=b_seconds,
            change=None,
            interval=None,
            finding=finding,
            a_bounds=a_bounds,
            b_bounds=b_bounds,
        )


def _get_percentile(
    side: SideSummary, metric: LatencyMetric, percentile: int
) -> tuple[float | None, Bounds | None]:
    """Returns a side's percentile from spans, and its bounds from metrics. It has one of them at most."""
    name = f"p{percentile}"
    return getattr(side.get_latency(metric), name, None), getattr(
        getattr(side.bounds, metric.column), name, None
    )


def _resample_mean(
    blocks: Sequence[BootstrapBlock], metric: LatencyMetric, draws: Floats
) -> tuple[float | None, Floats | None]:
    """Returns a latency's mean, and its value in every draw unless there are too few blocks."""
    counts, sums_seconds = sum_blocks(blocks, metric)
    if not counts.any():
        return None, None
    has_enough_blocks = np.count_nonzero(counts) >= _MIN_BLOCKS
    resampled = divide_or_nan(draws @ sums_seconds, draws @ counts) if has_enough_blocks else None
    return float(sums_seconds.sum() / counts.sum()), resampled


def _resample_percentiles(
    blocks: Sequence[BootstrapBlock], metric: LatencyMetric, draws: Floats
) -> Floats | None:
    """Returns a row for each percentile, with its value in every draw. Returns None with too few blocks.

    A draw that picked no block with values gives NaN.
    """
    distributions = [Distribution.from_histogram(block.histograms[metric]) for block in blocks]
    if sum(distribution.count > 0 for distribution in distributions) < _MIN_BLOCKS:
        return None
    bucket_values = np.unique(np.concatenate([distribution.values for distribution in distributions]))
    counts_by_block = np.zeros((len(distributions), len(bucket_values)))
    for block_counts, distribution in zip(counts_by_block, distributions, strict=True):
        block_counts[np.searchsorted(bucket_values, distribution.values)] = distribution.counts

    # One matrix product gives the merged histogram of every draw.
    cumulative_counts = np.cumsum(draws @ counts_by_block, axis=1)
    total_counts = cumulative_counts[:, -1:]
    percentile_values = []
    for percentile in _PERCENTILES:
        first_bucket_reaching = (cumulative_counts >= total_counts * percentile / 100).argmax(axis=1)
        percentile_values.append(bucket_values[first_bucket_reaching])
    return np.where(total_counts[:, 0] > 0, percentile_values, np.nan)


def _compute_ratio_interval(ratio: float, a_resampled: Floats, b_resampled: Floats) -> tuple[float, float]:
    """Returns the 95% interval of a ratio of percentiles. It always contains the observed `ratio`."""
    ratios = np.maximum(b_resampled, _MIN_LATENCY_SECONDS) / np.maximum(a_resampled, _MIN_LATENCY_SECONDS)
    low, high = np.nanquantile(ratios, [0.025, 0.975])
    # Each side's histogram can be off by half a bucket, so the interval is widened by a whole one.
    return min(float(low), ratio) / HISTOGRAM_GROWTH, max(float(high), ratio) * HISTOGRAM_GROWTH


def _compare_failures(a: SideData, b: SideData) -> MetricDifference:
    a_ratio = compute_failed_ratio(a.side)
    b_ratio = compute_failed_ratio(b.side)
    change = None
    interval = None
    if a_ratio is not None and b_ratio is not None:
        change = b_ratio - a_ratio
        interval = compute_difference_interval(a, b)
    return MetricDifference(
        metric=_ERRORS_METRIC,
        percentile=None,
        a=a_ratio,
        b=b_ratio,
        change=change,
        interval=interval,
        finding=_choose_finding(interval, no_change=0),
    )


def _choose_finding(interval: tuple[float, float] | None, no_change: float) -> DifferenceFinding:
    """Calls B better or worse only if the whole interval lies on one side of `no_change`."""
    if interval is None:
        return DifferenceFinding.TOO_LITTLE_DATA
    low, high = interval
    if low > no_change:
        return DifferenceFinding.WORSE
    if high < no_change:
        return DifferenceFinding.BETTER
    return DifferenceFinding.UNCLEAR


def _summarize_findings(differences: Sequence[MetricDifference], has_doubts: bool) -> str:
    """Returns one sentence that names the metrics in which B is worse, and those in which it is better."""
    clauses = []
    for finding in (DifferenceFinding.WORSE, DifferenceFinding.BETTER):
        metrics = dict.fromkeys(
            difference.metric for difference in differences if difference.finding is finding
        )
        labels = [metric if metric == _ERRORS_METRIC else LatencyMetric(metric).label for metric in metrics]
        if labels:
            clauses.append(f"{finding} in {', '.join(labels)}")
    if clauses:
        return f"B is {'; and '.join(clauses)}."
    return "There is too little data to compare." if has_doubts else "No difference is clear."
