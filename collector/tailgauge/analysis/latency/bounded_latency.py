"""Combines a deployment's spans with its engines' histograms, for the requests that no span reports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic, build_latency_distribution
from tailgauge.model.correlation.views import MIN_GAP_COVERAGE_RATIO
from tailgauge.model.latency.bucket_edges import describe_edges_setting, suggest_edges_for_ratio
from tailgauge.model.latency.buckets import BoundedPercentiles, BucketHistogram
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.latency.summary import MAX_UNTRACED_RATIO, Jitter
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.slo.status import Verdict
from tailgauge.model.times import floor_to


@dataclass(frozen=True)
class BoundedLatency:
    """One latency of a deployment, of which some or all is known only from its engines' histograms."""

    metric: LatencyMetric
    rollups: Sequence[EngineRollup]
    step_us: int  # A window's width must be a multiple of this.
    spans: DeploymentTraffic | None = None  # The view that has the rest of the values.
    # How many requests each span stands for, so that sampled spans carry their full weight.
    span_weight: int = 1

    @cached_property
    def histogram(self) -> BucketHistogram:
        parts = [rollup.get_histogram(self.metric) for rollup in self.rollups]
        if self.spans:
            distribution = build_latency_distribution(self.metric.column, *self.spans.successes)
            parts.append(BucketHistogram.from_distribution(distribution).scale(self.span_weight))
        return BucketHistogram.add_up(parts)

    @cached_property
    def percentiles(self) -> BoundedPercentiles:
        percentiles = self.histogram.summarize()
        assert percentiles  # `select_bounded_latency` gives only roll-ups that have values.
        return percentiles

    @property
    def is_mostly_traced(self) -> bool:
        untraced_count = sum(rollup.get_histogram(self.metric).value_count for rollup in self.rollups)
        return untraced_count <= MAX_UNTRACED_RATIO * self.percentiles.count

    def split_by_window(self, width_us: int, with_traced_windows: bool = False) -> dict[int, BucketHistogram]:
        """Returns the histogram of each window to which the engines add values, by its start, in order.

        `with_traced_windows` adds the windows that have only spans.
        """
        parts_by_start: dict[int, list[BucketHistogram]] = {}
        for rollup in self.rollups:
            start_us = floor_to(rollup.start_unix_us, width_us)
            parts_by_start.setdefault(start_us, []).append(rollup.get_histogram(self.metric))
        if self.spans:
            for start_us, distribution in self.spans.split_by_window(self.metric.column, width_us).items():
                if start_us in parts_by_start or (with_traced_windows and distribution.count):
                    histogram = BucketHistogram.from_distribution(distribution)
                    parts_by_start.setdefault(start_us, []).append(histogram.scale(self.span_weight))
        return {start_us: BucketHistogram.add_up(parts) for start_us, parts in sorted(parts_by_start.items())}

    def evaluate_tail_ratio(self, limit: float) -> Jitter:
        """Evaluates the tail ratio of the whole range. The latency must be TPOT or the token gaps."""
        jitter = Jitter(
            basis="tpot" if self.metric is LatencyMetric.TPOT else "token_gap",
            p99_over_p50=None,
            p99_over_p50_bounds=self.percentiles.tail_ratio,
            limit=limit,
            verdict=self.percentiles.evaluate_tail_ratio(limit),
        )
        # vLLM counts the TPOT of a reply of one token as zero, and no edges give a ratio of zeros.
        has_enough_values = self.percentiles.count >= MIN_VALUES_FOR_VERDICT and self.percentiles.mean > 0
        if jitter.verdict is Verdict.TOO_LITTLE_DATA and has_enough_values and self.histogram.edges_seconds:
            jitter.suggested_edges_seconds = suggest_edges_for_ratio(self.histogram, limit)
            kinds = {rollup.kind for rollup in self.rollups}
            jitter.next_step = describe_edges_setting(kinds, self.metric, jitter.suggested_edges_seconds)
        return jitter


def select_bounded_latency(traffic: DeploymentTraffic, metric: LatencyMetric) -> BoundedLatency | None:
    """Returns a latency with what the engines' histograms add to it, or None if they add nothing."""
    if not traffic.engines.rollups or traffic.is_benchmark:
        return None
    step_us = traffic.engines.step_us
    untraced = [rollup for rollup in traffic.engines.untraced if rollup.get_histogram(metric)]
    if not traffic.has_users_spans:
        return BoundedLatency(metric, untraced, step_us) if untraced else None

    if metric is LatencyMetric.TOKEN_GAP and not traffic.has_representative_gaps:
        # The engines measure the gaps of traced requests too. That helps only if all of the engines are read.
        rollups = [rollup for rollup in traffic.engines.rollups if rollup.token_gap_seconds]
        has_edges = any(rollup.token_gap_seconds.edges_seconds for rollup in rollups)
        traced_tokens = sum(rollup.output_tokens for rollup in rollups if rollup.is_traced)
        is_whole = traced_tokens >= MIN_GAP_COVERAGE_RATIO * traffic.span_output_tokens
        return BoundedLatency(metric, rollups, step_us) if is_whole and (has_edges or untraced) else None
    if not untraced:
        return None
    _, spans = traffic.select_primary_view(metric.column)
    traced_requests = sum(rollup.finished_requests for rollup in traffic.engines.rollups if rollup.is_traced)
    span_count = spans.compute_view_counts(metric.column).requests
    has_gap_spans = metric is LatencyMetric.TOKEN_GAP and any(not part.requests for _, part in spans.rollups)
    # Gap spans have the gaps of all requests, however few of those are traced.
    weight = 1 if has_gap_spans or not span_count else max(round(traced_requests / span_count), 1)
    return BoundedLatency(metric, untraced, math.lcm(step_us, traffic.rollup_step_us), spans, weight)
