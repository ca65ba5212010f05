"""Adds what engines' metrics report to a measurement that was made from spans."""

from collections.abc import Sequence
from dataclasses import replace

from tailgauge.analysis.slo.engines.bounds import BucketLatencies, count_good, read_latencies
from tailgauge.analysis.slo.measurement import SliMeasurement
from tailgauge.analysis.slo.reader import count_requests
from tailgauge.analysis.slo.views import (
    ViewSelection,
)
from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.sli import CohortTotals, SliCounts
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.replicas import Vantage


def has_token_gaps(selection: ViewSelection[CohortTotals]) -> bool:
    """Returns whether the spans have token gaps, or else most requests come from engines that count them."""
    if any(len(cohort.values) for cohort in selection.entries):
        return True
    with_gaps = [engine for engine in selection.engines if engine.rollup.token_gap_seconds]
    all_requests = count_requests(selection.entries) + sum(engine.requests for engine in selection.engines)
    return bool(with_gaps) and 2 * sum(engine.requests for engine in with_gaps) >= all_requests


def _note_engines(measurement: SliMeasurement, engines: Sequence[EngineTotals]) -> SliMeasurement:
    """Returns the measurement with the engines as a further source. Its counts are as yet unchanged."""
    requests_by_deployment = measurement.requests_by_deployment.copy()
    for engine in engines:
        requests_by_deployment[engine.replica.deployment] += engine.requests
    return replace(
        measurement,
        engines=engines,
        simulated=measurement.simulated or any(engine.replica.simulated for engine in engines),
        requests_by_deployment=requests_by_deployment,
    )


def add_engine_counts(
    objective: Objective, measurement: SliMeasurement, engines: Sequence[EngineTotals]
) -> SliMeasurement:
    """Adds the engines' requests to a measurement from the counts of spans."""
    if not engines:
        return measurement
    good, slow, errors, unmeasured = measurement.counts
    undecided = measurement.undecided
    for engine in engines:
        (fewest, most), successes = count_good(engine, objective.limits_seconds)
        vantage = measurement.views[engine.replica.deployment].vantage
        if objective.kind is ObjectiveKind.AVAILABILITY and vantage is not Vantage.ENGINE:
            fewest = 0  # An engine misses failures, so it cannot vouch for the time that this view lacks.
        good += fewest
        undecided += most - fewest
        slow += successes - most
        errors += engine.failures
    return replace(
        _note_engines(measurement, engines),
        counts=SliCounts(good, slow, errors, unmeasured),
        total=good + slow + errors + undecided,
        undecided=undecided,
    )


def combine_latencies(
    metric: LatencyMetric, selection: ViewSelection[CohortTotals], span_latencies: Distribution
) -> BucketLatencies:
    """Returns the latencies from spans together with those from engines' histograms."""
    parts = [BucketLatencies.from_distribution(span_latencies)]
    engines = selection.engines
    if metric is LatencyMetric.TOKEN_GAP:
        successes = [cohort for cohort in selection.entries if not cohort.outcome.is_failure]
        if not span_latencies.count:  # A few minutes of metrics must not stand for a week of such spans.
            gaps = sum(cohort.output_tokens - cohort.requests for cohort in successes)
            parts.append(BucketLatencies.from_unknown(max(gaps, 0)))
        # An engine's plugin may send the gaps of requests that leave no span. Its histogram is empty then.
        with_gap_spans = {cohort.labels.deployment for cohort in successes if not cohort.requests}
        engines = [
            engine
            for engine in engines
            if engine.rollup.token_gap_seconds or engine.replica.deployment not in with_gap_spans
        ]
    return BucketLatencies.add_up([*parts, read_latencies(engines, metric)])


def add_engine_latencies(
    objective: Objective,
    metric: LatencyMetric,
    measurement: SliMeasurement,
    selection: ViewSelection[CohortTotals],
    span_latencies: Distribution,
) -> SliMeasurement:
    """Repeats what `apply_threshold` did for the spans, with the engines' histograms added."""
    if not selection.engines:
        return measurement
    measurement = _note_engines(measurement, selection.engines)
    errors = measurement.counts.errors + sum(engine.failures for engine in selection.engines)
    latencies = combine_latencies(metric, selection, span_latencies)
    count = latencies.value_count
    if not count:
        return replace(measurement, counts=measurement.counts._replace(errors=errors), total=errors)

    tail_ratio = None
    limit_seconds = objective.limits_seconds.get(metric, 0)
    threshold = Bounds(lower=limit_seconds, upper=limit_seconds)
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        base = latencies.bound_percentile(objective.base_ratio)
        tail = latencies.bound_percentile(objective.target_ratio)
        tail_ratio = Bounds(
            lower=max(tail.lower / base.upper, 1) if base.upper else 1,
            upper=tail.upper / base.lower if tail.upper and base.lower else None,
        )
        factor = objective.ratio_limit
        threshold = Bounds(lower=base.lower * factor, upper=base.upper and base.upper * factor)
    fewest = latencies.count_up_to(threshold.lower).lower
    most = count if threshold.upper is None else latencies.count_up_to(threshold.upper).upper

    is_in_gaps = metric is LatencyMetric.TOKEN_GAP
    successes = measurement.requests_by_deployment.total() - errors
    unmeasured = 0 if is_in_gaps and not span_latencies.count else measurement.counts.unmeasured
    return replace(
        measurement,
        counts=SliCounts(fewest, count - most, errors, max(unmeasured, 0)),
        total=count + (round(errors * count / max(successes, 1)) if is_in_gaps else errors),
        undecided=most - fewest,
        counted="token gaps" if is_in_gaps else "requests",
        tail_ratio=tail_ratio.lower if tail_ratio and tail_ratio.is_exact else None,
        tail_ratio_bounds=tail_ratio if tail_ratio and not tail_ratio.is_exact else None,
        threshold_seconds=threshold.upper,
        has_spans_without_gaps=is_in_gaps and bool(selection.entries) and not span_latencies.count,
        gap_coverage_ratio=1 - unmeasured / max(successes, unmeasured, 1) if is_in_gaps else 1,
    )
