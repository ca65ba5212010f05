"""Says which bucket edges would settle a verdict that a histogram leaves open, and how to set them."""

import json
import math
from collections.abc import Collection, Iterable

from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.slo.objectives import LatencyMetric

# Edges this far apart put a ratio of two percentiles within a tenth of the truth.
_FINE_EDGE_RATIO = 1.04
# Each edge is another series in Prometheus, so a very wide bucket gets coarser edges and not more of them.
_MAX_FINE_EDGES = 40
# The first bucket begins at zero, and the last has no end. Values are sought within this factor of the mean.
_OPEN_BUCKET_FACTOR = 2
# A flag replaces all of a histogram's edges. These keep it able to show latencies far above today's.
_HIGH_EDGES_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

_VLLM_FAMILIES = {
    LatencyMetric.TTFT: "time_to_first_token",
    LatencyMetric.TOKEN_GAP: "inter_token_latency",
    LatencyMetric.TPOT: "inter_token_latency",
    LatencyMetric.E2E: "request_latency",
}
_SGLANG_FLAGS = {
    LatencyMetric.TTFT: "--bucket-time-to-first-token",
    LatencyMetric.TOKEN_GAP: "--bucket-inter-token-latency",
    LatencyMetric.TPOT: "--bucket-inter-token-latency",
    LatencyMetric.E2E: "--bucket-e2e-request-latency",
}
_TENSORRT_LLM_OPTIONS = {
    LatencyMetric.TTFT: "time_to_first_token_buckets",
    LatencyMetric.TPOT: "time_per_output_token_buckets",
    LatencyMetric.E2E: "e2e_request_latency_buckets",
}


def suggest_edges_for_limit(histogram: BucketHistogram, limit_seconds: float) -> list[float]:
    """Returns all the edges to configure so that the count within a limit is exact."""
    return _add_to_existing_edges(histogram, [limit_seconds])


def suggest_edges_for_ratio(
    histogram: BucketHistogram, limit: float, base_percent: float = 50
) -> list[float]:
    """Returns all the edges to configure to judge a limit on a multiple of a percentile, such as 1.15 x P50.

    The new ones lie close together, from the least that the percentile can be to the most that the multiple
    can. The histogram must not be empty.
    """
    [base] = histogram.bound_percentiles([base_percent])
    mean_seconds = histogram.mean_seconds or 0
    highest = base.upper or max(base.lower, mean_seconds) * _OPEN_BUCKET_FACTOR
    lowest = base.lower or min(highest, mean_seconds) / _OPEN_BUCKET_FACTOR
    if not lowest:
        return _add_to_existing_edges(histogram, [])
    total_ratio = highest * limit * _FINE_EDGE_RATIO / lowest
    steps = min(max(math.ceil(math.log(total_ratio, _FINE_EDGE_RATIO)), 1), _MAX_FINE_EDGES)
    fine_edges = [float(f"{lowest * total_ratio ** (step / steps):.3g}") for step in range(steps + 1)]
    return _add_to_existing_edges(histogram, fine_edges)


def _add_to_existing_edges(histogram: BucketHistogram, new_edges: Iterable[float]) -> list[float]:
    edges = {*histogram.edges_seconds, *new_edges}
    highest = max(edges, default=0)
    return sorted(edges.union(edge for edge in _HIGH_EDGES_SECONDS if edge > highest))


def format_edges_setting(
    kind: str | None, metric: LatencyMetric, edges_seconds: Iterable[float]
) -> str | None:
    """Returns what to give an engine of this kind so that it uses the edges, or None if that is not known."""
    edges = [float(f"{edge:.9g}") for edge in edges_seconds]
    compact_list = json.dumps(edges, separators=(",", ":"))
    if kind == "vllm":
        return f"--custom-histogram-buckets '{{\"{_VLLM_FAMILIES[metric]}\":{compact_list}}}'"
    if kind == "sglang":
        return " ".join([_SGLANG_FLAGS[metric], *map(str, edges)])
    if kind == "tensorrt-llm" and metric in _TENSORRT_LLM_OPTIONS:
        return f"prometheus_metrics_config: {{{_TENSORRT_LLM_OPTIONS[metric]}: {compact_list}}}"
    return None


def describe_edges_setting(
    kinds: Collection[str | None], metric: LatencyMetric, edges_seconds: Collection[float]
) -> str:
    """Returns a sentence that tells a user how to give these edges to engines of these kinds."""
    instructions = {
        "vllm": "start a current vLLM with",
        "sglang": "start SGLang with",
        "tensorrt-llm": "add this to TensorRT-LLM's --extra_llm_api_options file:",
    }
    phrases = [
        f"{instruction} {setting}"
        for kind, instruction in instructions.items()
        if kind in kinds and (setting := format_edges_setting(kind, metric, edges_seconds))
    ]
    if not phrases:
        edges = ", ".join(f"{edge:g}" for edge in edges_seconds)
        phrases = [f"give the engine's histogram of {metric.label} these edges, in seconds: {edges}"]
    return f"To settle it, {', and '.join(phrases)}"
