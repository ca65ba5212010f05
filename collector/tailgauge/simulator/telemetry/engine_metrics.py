"""Gives the readings that the agent or a Prometheus would make of a simulated engine's metrics."""

import math
import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus

from tailgauge.simulator.engine import SimulatedEngine, StepTotals
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.telemetry.readings import TrueReading
from tailgauge_agent.shared import protocol
from tailgauge_agent.shared.engines.spec import ABORTED, FAILED, REFUSED, SUCCEEDED
from tailgauge_agent.shared.token_gaps.long_gaps import estimate_long_gaps

# The upper edges of vLLM's buckets.
_GAP_EDGES_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
EDGES_SECONDS_BY_LATENCY = {
    "ttft": (
        *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
        *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
    ),
    "token_gap": _GAP_EDGES_SECONDS,
    "tpot": _GAP_EDGES_SECONDS,
    "e2e": (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
}
_EDGES_TEXT_BY_LATENCY = {
    latency: protocol.format_edges(edges) for latency, edges in EDGES_SECONDS_BY_LATENCY.items()
}
_DECIMALS = 6


def read_gauges(spec: NodeSpec, engines: Sequence[SimulatedEngine], is_stalled: bool) -> dict[str, float]:
    """Returns the state at this instant of one data-parallel rank, or of several together."""
    values: dict[str, float] = {
        "requests_running": sum(engine.running for engine in engines),
        "requests_waiting": sum(engine.waiting for engine in engines),
        "kv_cache_ratio": statistics.fmean([engine.kv_cache_ratio for engine in engines]),
    }
    return values | dict.fromkeys(spec.gauges_zeroed_by_stall if is_stalled else (), 0)


def read_counters(spec: NodeSpec, totals: StepTotals, seconds: int, has_drafts: bool) -> dict[str, float]:
    """Returns the metrics that come from counters, given the `totals` of so many seconds."""
    increases: dict[str, float] = {
        "preemptions_per_second": totals.preemptions,
        "output_tokens_per_second": totals.output_tokens,
        "prefill_tokens_per_second": totals.prefill_tokens,
    }
    ratios = {}
    if totals.looked_up_tokens:
        ratios["prefix_cache_hit_ratio"] = totals.cached_tokens / totals.looked_up_tokens
    if spec.exact_engine_rates:
        increases["requests_decoding"] = totals.token_gap_seconds
        increases["token_gaps_per_second"] = totals.token_gaps
        increases["requests_finished_per_second"] = sum(not request.aborted for request in totals.finished)
    if spec.exact_engine_rates and (spec.current_agent or spec.has_histograms):
        increases |= _count_long_gaps(totals)
        if has_drafts and totals.token_gaps:
            ratios["tokens_per_step"] = totals.gap_tokens / totals.token_gaps
    if spec.has_histograms:
        increases |= _count_requests(spec, totals) | {"steps_per_second": totals.steps}
    if seconds == 1:
        return increases | ratios
    return {name: increase / seconds for name, increase in increases.items()} | ratios


def read_histograms(engine: TrueReading, totals: StepTotals, seconds: int) -> Iterator[TrueReading]:
    """Yields a reading of each latency, for the engine series of which `engine` is a reading."""
    # vLLM counts nothing at the end of a request whose client has left.
    finished = [request for request in totals.finished if not request.aborted]
    counted_seconds_by_latency: dict[str, Iterable[tuple[float, int]]] = {
        "ttft": [(request.first_token_at - request.arrived_at, 1) for request in totals.got_first_token],
        "token_gap": [(gap_seconds, gap_count) for _, gap_seconds, gap_count, _ in totals.step_gaps],
        "tpot": [
            ((request.ended_at - request.first_token_at) / max(request.output_tokens - 1, 1), 1)
            for request in finished
        ],
        "e2e": [(request.ended_at - request.arrived_at, 1) for request in finished],
    }
    engine_labels = {name: text for name, text in engine.labels.items() if name != "settings"}
    for latency, counted_seconds in counted_seconds_by_latency.items():
        counts = _count_in_buckets(EDGES_SECONDS_BY_LATENCY[latency], counted_seconds)
        values: dict[str, float] = {protocol.BUCKET_METRICS[bucket]: counts[bucket] for bucket in counts}
        values["sum_seconds"] = round(sum(length * count for length, count in counted_seconds), _DECIMALS)
        edges_text = _EDGES_TEXT_BY_LATENCY[latency]
        labels = {"metric": latency, "edges_seconds": edges_text} | engine_labels
        series_id = protocol.build_latency_id(engine.id, latency, edges_text)
        yield TrueReading(protocol.LATENCY_SCOPE, series_id, labels, values, seconds)


def _count_requests(spec: NodeSpec, totals: StepTotals) -> dict[str, float]:
    """Returns the increases of the counters of requests, each at the moment when vLLM counts it."""
    started = totals.got_first_token
    finished = [request for request in totals.finished if not request.aborted]
    increases: dict[str, float] = {
        "ttft_seconds_per_second": sum(request.first_token_at - request.arrived_at for request in started),
        "first_tokens_per_second": len(started),
        "prompt_tokens_per_second": sum(request.prompt_tokens for request in started),
        "queue_seconds_per_second": sum(request.scheduled_at - request.arrived_at for request in finished),
        "queue_times_per_second": len(finished),
        "prefill_seconds_per_second": sum(
            request.first_token_at - request.scheduled_at for request in finished
        ),
        "prefill_times_per_second": len(finished),
        SUCCEEDED: len(finished),
        FAILED: 0,
        REFUSED: 0,
        ABORTED: 0,
    }
    is_rate_limit = spec.rejection_http_status == HTTPStatus.TOO_MANY_REQUESTS
    increases[REFUSED if is_rate_limit else FAILED] = totals.rejections
    return {name: round(increase, _DECIMALS) for name, increase in increases.items()}


def _count_in_buckets(
    edges_seconds: Sequence[float], counted_seconds: Iterable[tuple[float, int]]
) -> Counter[int]:
    counts: Counter[int] = Counter()
    for length_seconds, count in counted_seconds:
        counts[bisect_left(edges_seconds, length_seconds)] += count
    return counts


def _count_long_gaps(totals: StepTotals) -> dict[str, float]:
    bucket_counts = [0] * (len(_GAP_EDGES_SECONDS) + 1)
    for _, gap_seconds, gap_count, _ in totals.step_gaps:
        bucket_counts[bisect_left(_GAP_EDGES_SECONDS, gap_seconds)] += gap_count
    estimate = estimate_long_gaps((*_GAP_EDGES_SECONDS, math.inf), bucket_counts)
    if estimate is None:
        return {}
    return {
        "long_gaps_per_second": estimate.gap_count,
        "long_gap_excess_seconds_per_second": estimate.excess_seconds,
    }
