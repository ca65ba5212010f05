"""Says why engines' histograms leave a verdict open, and which bucket edges would settle it."""

from collections.abc import Iterator, Sequence

from tailgauge.analysis.slo.engines.bounds import count_untimed, read_latencies
from tailgauge.model.latency.bucket_edges import (
    describe_edges_setting,
    suggest_edges_for_limit,
    suggest_edges_for_ratio,
)
from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.latency.captions import format_bounds
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.units import format_number

# vLLM has one setting for the edges of these two.
_BETWEEN_TOKENS = (LatencyMetric.TPOT, LatencyMetric.TOKEN_GAP)


def explain_undecided(
    objective: Objective, metrics: Sequence[LatencyMetric], engines: Sequence[EngineTotals]
) -> Iterator[str]:
    """Says why the engines' histograms of these metrics leave values undecided, and what would settle it."""
    for metric in metrics:
        histogram = _add_up_buckets(engines, metric)
        if metric not in _BETWEEN_TOKENS and any(engine.replica.role for engine in engines):
            yield f"Prefill and decode engines each time part of a request, so {metric.label} needs spans."
        elif any(_lacks_buckets(engine, metric) for engine in engines):
            share = "some of the" if histogram else "these"
            yield f"The engine's metrics have no histogram of {metric.label} for {share} requests."
        if not _suggest_edges(objective, metric, histogram):
            continue
        if objective.kind is ObjectiveKind.TAIL_RATIO:
            [base] = histogram.bound_percentiles([100 * objective.base_ratio])
            yield (
                "The engine's buckets are too wide to tell. It takes edges a few percent apart around"
                f" P{format_number(100 * objective.base_ratio)}, which was {format_bounds(base)}."
            )
        else:
            limit = f"{objective.limits_seconds[metric]:.9g} s"
            yield f"The engine's histogram of {metric.label} has no bucket edge at {limit}."
    if len(metrics) > 1:
        yield "Only spans can tell whether the requests that missed one limit are those that missed another."
    if any(read_latencies(engines, metric).failed for metric in metrics):
        yield "Only spans can tell whether the requests that failed were among the slow ones."


def describe_settling_edges(
    objective: Objective,
    metrics: Sequence[LatencyMetric],
    engines: Sequence[EngineTotals],
    all_objectives: Sequence[Objective],
) -> str | None:
    """Says, in a line for each metric, how to give the engines the edges that the objective needs.

    An engine's flag replaces all of a histogram's edges, so it keeps the limits of the other objectives too.
    """
    kinds = {engine.rollup.kind for engine in engines}
    lines = [
        describe_edges_setting(kinds, metric, sorted({*edges, *_list_limits(all_objectives, metric)}))
        for metric in metrics
        if (edges := _suggest_edges(objective, metric, _add_up_buckets(engines, metric)))
    ]
    return "\n".join(lines) or None


def _list_limits(objectives: Sequence[Objective], metric: LatencyMetric) -> list[float]:
    """Returns the objectives' limits on the latencies whose edges are set together with those of `metric`."""
    metrics = _BETWEEN_TOKENS if metric in _BETWEEN_TOKENS else (metric,)
    return [
        seconds
        for objective in objectives
        for limited, seconds in objective.limits_seconds.items()
        if limited in metrics
    ]


def _add_up_buckets(engines: Sequence[EngineTotals], metric: LatencyMetric) -> BucketHistogram:
    """Adds up the engines' histograms, without those that have only a count and a sum."""
    histograms = (engine.rollup.get_histogram(metric) for engine in engines)
    return BucketHistogram.add_up(histogram for histogram in histograms if histogram.edges_seconds)


def _suggest_edges(objective: Objective, metric: LatencyMetric, histogram: BucketHistogram) -> list[float]:
    """Returns all the edges to configure, or none if other edges would not help."""
    if not histogram:
        return []
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        return suggest_edges_for_ratio(histogram, objective.ratio_limit, 100 * objective.base_ratio)
    limit_seconds = objective.limits_seconds[metric]
    fewest, most = histogram.count_up_to(limit_seconds)
    return suggest_edges_for_limit(histogram, limit_seconds) if fewest < most else []


def _lacks_buckets(engine: EngineTotals, metric: LatencyMetric) -> bool:
    histogram = engine.rollup.get_histogram(metric)
    return bool(count_untimed(engine, metric) or (histogram and not histogram.edges_seconds))
