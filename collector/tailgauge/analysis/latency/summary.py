"""Computes a deployment's latency percentiles, and evaluates its tail ratio overall and in windows of time.

The tail ratio is P99 divided by P50. It is that of the token gaps where those were measured for most of
the traffic, and otherwise that of TPOT. Where there are no spans, it is bounded from the engines' histograms.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from tailgauge.analysis.latency.bounded_latency import BoundedLatency, select_bounded_latency
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic, build_latency_distribution
from tailgauge.analysis.latency.window_widths import MAX_WINDOWS, round_up_window_width_us
from tailgauge.model.diagnosis.windows import TailBasis
from tailgauge.model.latency.engine_rollups import EngineTraffic
from tailgauge.model.latency.summary import (
    MAX_UNTRACED_RATIO,
    CountedFrom,
    DeploymentSummary,
    DiagnosisCoverage,
    Jitter,
    JitterWindow,
    LatencyBounds,
    Percentiles,
    ViewSummary,
)
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.slo.status import Verdict
from tailgauge.model.telemetry.histograms import Distribution, compute_percentile_rows
from tailgauge.model.telemetry.replicas import Viewpoint
from tailgauge.model.telemetry.requests import TOKEN_GAP_COLUMN, Outcome
from tailgauge.model.telemetry.rollups import HISTOGRAM_COLUMNS
from tailgauge.model.times import to_datetime

# An average window gets more values than a verdict needs, so that most have enough although traffic varies.
_TARGET_VALUES_PER_WINDOW = 1.3 * MIN_VALUES_FOR_VERDICT
# A ratio is rounded to this, so that one which equals the limit does not exceed it by a rounding error.
_RATIO_DECIMALS = 9


def summarize_deployment(
    traffic: DeploymentTraffic, coverage: DiagnosisCoverage, max_windows: int = MAX_WINDOWS
) -> DeploymentSummary:
    """Summarizes a deployment's traffic. The `tail` fields stay empty; see `tail_split` for those."""
    untraced = [] if traffic.is_benchmark else traffic.engines.untraced
    has_primary_spans = traffic.has_users_spans or not untraced
    span_traffic = traffic if has_primary_spans else traffic.drop_spans()
    primary_viewpoint, primary_traffic = span_traffic.select_primary_view("ttft_seconds")
    primary_view = summarize_view(primary_viewpoint, primary_traffic)
    # The token gaps may come from another view, if the primary one does not record them.
    gap_viewpoint, gap_traffic = span_traffic.select_primary_view(TOKEN_GAP_COLUMN)
    if gap_viewpoint != primary_viewpoint:
        gap_view = summarize_view(gap_viewpoint, gap_traffic)
        primary_view.token_gap_seconds = gap_view.token_gap_seconds
        primary_view.tokens_per_chunk = gap_view.tokens_per_chunk

    bounded = {
        metric: latency for metric in LatencyMetric if (latency := select_bounded_latency(traffic, metric))
    }
    untraced_requests = sum(rollup.requests for rollup in untraced)
    jitter, windows = _evaluate_jitter(span_traffic, primary_view, bounded, untraced_requests, max_windows)
    counted_from: CountedFrom = "spans"
    if untraced and not primary_view.requests:
        counted_from = "metrics"
    elif untraced_requests:
        counted_from = "both"
    if counted_from != "metrics" and primary_view.errors is None:
        _add_unreported_failures(primary_view, traffic.engines)
    if counted_from != "spans":
        all_errors = [primary_view.errors, *(rollup.errors for rollup in untraced)]
        known_errors = [errors for errors in all_errors if errors is not None]
        primary_view.errors = sum(known_errors) if known_errors else None
        primary_view.requests += untraced_requests

    return DeploymentSummary(
        **dict(primary_view),
        name=traffic.name,
        simulated=any(replica.simulated for replica in traffic.all_replicas),
        first_request=to_datetime(traffic.end_time_range.start_us),
        last_request=to_datetime(traffic.end_time_range.end_us),
        exact=counted_from == "spans" and not any(rollup.requests for _, rollup in traffic.rollups),
        token_gaps_at=gap_viewpoint.vantage if primary_view.token_gap_seconds else None,
        jitter=jitter,
        windows=windows,
        coverage=coverage,
        set_aside=traffic.explain_excluded_views(["ttft_seconds", TOKEN_GAP_COLUMN]),
        views=[
            summarize_view(viewpoint, view_traffic)
            for viewpoint, view_traffic in traffic.views.items()
            if viewpoint != primary_viewpoint
        ],
        counted_from=counted_from,
        untraced_requests=untraced_requests,
        bounds=LatencyBounds(**{metric.column: latency.percentiles for metric, latency in bounded.items()}),
    )


def _add_unreported_failures(spans: ViewSummary, engines: EngineTraffic) -> None:
    """Adds the failures that engines counted while their spans, which cannot report any, were arriving.

    It does so only if both count the same requests, so that a sample of spans does not inflate the share.
    """
    checked = [rollup for rollup in engines.rollups if rollup.is_traced and rollup.errors is not None]
    errors = sum(rollup.errors or 0 for rollup in checked)
    others = sum(rollup.requests - (rollup.aborted_requests or 0) for rollup in checked) - errors
    if checked and math.isclose(others, spans.requests, rel_tol=MAX_UNTRACED_RATIO):
        spans.errors = errors
        spans.requests += errors


def _evaluate_jitter(
    traffic: DeploymentTraffic,
    spans: ViewSummary,
    bounded: Mapping[LatencyMetric, BoundedLatency],
    untraced_requests: int,
    max_windows: int,
) -> tuple[Jitter, list[JitterWindow]]:
    """Evaluates the tail ratio overall and in windows. `spans` has the percentiles of the traced requests."""
    limit = traffic.tail_ratio_limit
    is_mostly_traced = untraced_requests <= MAX_UNTRACED_RATIO * (spans.requests + untraced_requests)
    metric = _choose_basis(traffic, spans, bounded, is_mostly_traced)
    if latency := bounded.get(metric):
        jitter = latency.evaluate_tail_ratio(limit)
        width_us = choose_evaluation_width_us(
            traffic, latency.percentiles.count, max_windows, latency.step_us
        )
        windows = evaluate_bounded_windows(latency, width_us, limit)
    else:
        percentiles: Percentiles | None = getattr(spans, metric.column)
        tail_ratio, verdict = evaluate_tail_ratio(percentiles, limit)
        if verdict is Verdict.MET and metric is LatencyMetric.TPOT and not is_mostly_traced:
            verdict = Verdict.TOO_LITTLE_DATA
        basis: TailBasis = "tpot" if metric is LatencyMetric.TPOT else "token_gap"
        jitter = Jitter(basis=basis, p99_over_p50=tail_ratio, limit=limit, verdict=verdict)
        _, view = traffic.select_primary_view("ttft_seconds" if basis == "tpot" else TOKEN_GAP_COLUMN)
        width_us = choose_evaluation_width_us(traffic, percentiles.count if percentiles else 0, max_windows)
        windows = list(evaluate_jitter_windows(metric.column, view, width_us))
    breached_windows = [window for window in windows if window.verdict is Verdict.BREACHED]
    jitter.breached_windows = len(breached_windows)
    exact_ratios = [window.p99_over_p50 for window in breached_windows if window.p99_over_p50]
    jitter.worst_p99_over_p50 = max(exact_ratios, default=None)
    return jitter, windows


def _choose_basis(
    traffic: DeploymentTraffic,
    spans: ViewSummary,
    bounded: Mapping[LatencyMetric, BoundedLatency],
    is_mostly_traced: bool,
) -> LatencyMetric:
    """Returns the token gaps, unless only TPOT is known well enough."""
    if spans.token_gap_seconds and traffic.has_representative_gaps:
        return LatencyMetric.TOKEN_GAP
    engine_gaps = bounded.get(LatencyMetric.TOKEN_GAP)
    if not engine_gaps or (spans.tpot_seconds and is_mostly_traced):
        return LatencyMetric.TPOT
    has_only_mean_gap = not engine_gaps.histogram.edges_seconds
    if has_only_mean_gap and (spans.tpot_seconds or LatencyMetric.TPOT in bounded):
        return LatencyMetric.TPOT
    return LatencyMetric.TOKEN_GAP


def summarize_view(viewpoint: Viewpoint, traffic: DeploymentTraffic) -> ViewSummary:
    """Counts one view's requests and errors, and computes the percentiles of its successful requests."""
    requests_by_outcome = Counter(traffic.requests["outcome"].to_numpy())
    for outcome, rollup in traffic.rollups:
        requests_by_outcome[outcome] += rollup.requests
    can_report_failures = bool(requests_by_outcome.keys() - {Outcome.FINISHED})
    failure_count = sum(requests_by_outcome[outcome] for outcome in Outcome if outcome.is_failure)

    distributions = [build_latency_distribution(latency, *traffic.successes) for latency in HISTOGRAM_COLUMNS]
    percentiles_by_latency = dict(zip(HISTOGRAM_COLUMNS, summarize_distributions(distributions), strict=True))
    gap_percentiles = percentiles_by_latency[TOKEN_GAP_COLUMN]
    return ViewSummary(
        vantage=viewpoint.vantage,
        source=viewpoint.source or None,
        requests=requests_by_outcome.total(),
        errors=failure_count if can_report_failures else None,
        tokens_per_chunk=traffic.gap_tokens / gap_percentiles.count if gap_percentiles else None,
        **percentiles_by_latency,
    )


def summarize_distribution(distribution: Distribution) -> Percentiles | None:
    """Computes P50, P90, P95 and P99. An empty distribution gives None."""
    return summarize_distributions([distribution])[0]


def summarize_distributions(distributions: Collection[Distribution]) -> list[Percentiles | None]:
    """Like `summarize_distribution`, for many distributions in one pass."""
    non_empty = [distribution for distribution in distributions if len(distribution.values)]
    percentile_rows = iter(compute_percentile_rows(non_empty, [50, 90, 95, 99]).tolist())
    summaries: list[Percentiles | None] = []
    for distribution in distributions:
        if len(distribution.values):
            p50, p90, p95, p99 = next(percentile_rows)
            summaries.append(Percentiles(count=distribution.count, p50=p50, p90=p90, p95=p95, p99=p99))
        else:
            summaries.append(None)
    return summaries


def evaluate_tail_ratio(percentiles: Percentiles | None, limit: float) -> tuple[float | None, Verdict]:
    """Returns P99 divided by P50, and whether that is within the limit.

    With too few values for a verdict, it still returns the ratio.
    """
    if not percentiles or not percentiles.p50:
        return None, Verdict.TOO_LITTLE_DATA
    ratio = percentiles.p99 / percentiles.p50
    if percentiles.count < MIN_VALUES_FOR_VERDICT:
        return ratio, Verdict.TOO_LITTLE_DATA
    is_within_limit = round(ratio, _RATIO_DECIMALS) <= limit
    return ratio, Verdict.MET if is_within_limit else Verdict.BREACHED


def evaluate_jitter_windows(
    latency: str, traffic: DeploymentTraffic, width_us: int
) -> Iterator[JitterWindow]:
    """Evaluates the tail ratio of a latency in each window that has successful requests."""
    distributions_by_start = traffic.split_by_window(latency, width_us)
    window_percentiles = summarize_distributions(distributions_by_start.values())
    for start_us, percentiles in zip(distributions_by_start, window_percentiles, strict=True):
        tail_ratio, verdict = evaluate_tail_ratio(percentiles, traffic.tail_ratio_limit)
        yield JitterWindow(
            start=to_datetime(start_us),
            end=to_datetime(start_us + width_us),
            count=percentiles.count if percentiles else 0,
            p50=percentiles.p50 if percentiles else None,
            p99=percentiles.p99 if percentiles else None,
            p99_over_p50=tail_ratio,
            verdict=verdict,
        )


def evaluate_bounded_windows(latency: BoundedLatency, width_us: int, limit: float) -> list[JitterWindow]:
    """Evaluates the tail ratio in each window that has values. One with only spans has their figures."""
    exact_windows = (
        evaluate_jitter_windows(latency.metric.column, latency.spans, width_us) if latency.spans else []
    )
    windows_by_start = {window.start: window for window in exact_windows}
    for start_us, histogram in latency.split_by_window(width_us).items():
        if percentiles := histogram.summarize():
            windows_by_start[to_datetime(start_us)] = JitterWindow(
                start=to_datetime(start_us),
                end=to_datetime(start_us + width_us),
                count=percentiles.count,
                p50=None,
                p99=None,
                p99_over_p50=None,
                verdict=percentiles.evaluate_tail_ratio(limit),
                bounds=percentiles,
            )
    return [windows_by_start[start] for start in sorted(windows_by_start)]


def choose_evaluation_width_us(
    traffic: DeploymentTraffic, value_count: int, max_windows: int, step_us: int | None = None
) -> int:
    """Chooses the narrowest window that usually has enough values for a verdict, within `max_windows`.

    It is a multiple of `step_us`, which is by default the step of the traffic's roll-ups.
    """
    share_for_verdict = min(_TARGET_VALUES_PER_WINDOW / max(value_count, 1), 1)
    share_of_range = max(1 / max_windows, share_for_verdict)
    return round_up_window_width_us(
        traffic.end_time_range.length_us * share_of_range, step_us or traffic.rollup_step_us
    )
