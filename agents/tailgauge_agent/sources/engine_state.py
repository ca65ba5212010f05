"""Batch, queue, KV cache and token rates, from the series that each engine exports."""

import math
from collections.abc import Sequence

from tailgauge_agent.protocol import METRICS
from tailgauge_agent.sources.prometheus import Sample
from tailgauge_agent.sources.totals import Totals

# Of several spellings the first that is there counts, as some releases export the old one as well.
_GAUGES = {
    "requests_running": (
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
        "trtllm_num_requests_running",
        "llamacpp:requests_processing",
    ),
    "requests_waiting": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "trtllm_num_requests_waiting",
        "llamacpp:requests_deferred",
        "nv_inference_pending_request_count",
    ),
    # vLLM's is a fraction, despite its name.
    "kv_cache_ratio": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "trtllm_kv_cache_utilization",
        "llamacpp:kv_cache_usage_ratio",
    ),
    "prefix_cache_hit_ratio": (
        "vllm:gpu_prefix_cache_hit_rate",
        "sglang:cache_hit_rate",
        "trtllm_kv_cache_hit_rate",
    ),
}
# Histograms of each gap. Those of a request's mean gap, such as TensorRT-LLM's, do not add up to time.
_TOKEN_GAPS = (
    "vllm:inter_token_latency_seconds",
    "vllm:time_per_output_token_seconds",
    "sglang:inter_token_latency_seconds",  # It shares a gap among its tokens, which keeps the sum.
)
_COUNTERS = {
    "preemptions_per_second": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "output_tokens_per_second": (
        "vllm:generation_tokens_total",
        "sglang:generation_tokens_total",
        "llamacpp:tokens_predicted_total",
    ),
    "requests_finished_per_second": (
        "vllm:request_success_total",
        "sglang:num_requests_total",
        "trtllm_request_success_total",
    ),
    # Seconds of gaps per second are the mean number of requests between two tokens.
    "requests_decoding": tuple(f"{histogram}_sum" for histogram in _TOKEN_GAPS),
    "token_gaps_per_second": tuple(f"{histogram}_count" for histogram in _TOKEN_GAPS),
    "prompt": ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total", "llamacpp:prompt_tokens_total"),
    "cached": (
        "vllm:prefix_cache_hits_total",
        "vllm:gpu_prefix_cache_hits_total",
        "sglang:cached_tokens_total",
    ),
    "looked_up": (
        "vllm:prefix_cache_queries_total",
        "vllm:gpu_prefix_cache_queries_total",
        "sglang:prompt_tokens_total",
    ),
    "reused_blocks": ("trtllm_kv_cache_reused_blocks_total",),
    "missed_blocks": ("trtllm_kv_cache_missed_blocks_total",),
}
NAMES = {name for spellings in (*_GAUGES.values(), *_COUNTERS.values()) for name in spellings}

_REPEATING_RANKS = ("tp_rank", "pp_rank")  # Each of these ranks reports the same requests.


class EngineState:
    def __init__(self) -> None:
        self._totals: Totals[bytes] = Totals()
        self._read_at = 0.0
        self._cached_ahead = 0.0

    def read(self, samples: Sequence[Sample], now: float) -> dict[str, float]:
        """Data-parallel ranks and models are added up. Rates are since the last call."""
        elapsed_seconds, self._read_at = now - self._read_at, now
        by_name: dict[str, list[Sample]] = {}
        for sample in samples:
            if math.isfinite(sample.value) and all(
                sample.labels.get(rank, "0") == "0" for rank in _REPEATING_RANKS
            ):
                by_name.setdefault(sample.name, []).append(sample)

        def series(spellings: Sequence[str]) -> list[Sample]:
            return next((by_name[name] for name in spellings if name in by_name), [])

        values = {}
        for name, spellings in _GAUGES.items():
            if found := [sample.value for sample in series(spellings)]:
                values[name] = sum(found) / (len(found) if name.endswith("_ratio") else 1)
        counters = {name: series(spellings) for name, spellings in _COUNTERS.items()}
        risen = self._totals.increases(
            {sample.key: sample.value for found in counters.values() for sample in found}
        )
        # If one series was reset or is new, the sum would be too low.
        done = {
            name: sum(risen[sample.key] for sample in found)
            for name, found in counters.items()
            if found and all(sample.key in risen for sample in found)
        }
        values |= {name: amount / elapsed_seconds for name, amount in done.items() if name in METRICS}
        if counters["cached"] or counters["reused_blocks"]:
            values.pop("prefix_cache_hit_ratio", None)  # The gauge is an average since the start.
        hits = done.get("cached", done.get("reused_blocks"))
        lookups = done.get("looked_up", (hits or 0) + done["missed_blocks"] if "missed_blocks" in done else 0)
        if hits is not None and lookups:
            values["prefix_cache_hit_ratio"] = min(hits / lookups, 1)
        hits_uncounted = "cached" not in done and (
            bool(counters["cached"]) or values.get("prefix_cache_hit_ratio", 0) > 0
        )
        if "prompt" in done and not hits_uncounted:
            # Hits are counted when a request is scheduled and its prompt later, so a surplus is carried over.
            computed = done["prompt"] - done.get("cached", 0) - self._cached_ahead
            self._cached_ahead = max(-computed, 0)
            values["prefill_tokens_per_second"] = max(computed, 0) / elapsed_seconds
        else:
            self._cached_ahead = 0
        return values
