"""vLLM's `llm_request` span, from the V0 and V1 engines."""

from tailgauge.model.requests import Measures
from tailgauge.readers.fields import MAX_SECONDS, Fields

_E2E = "gen_ai.latency.e2e"
_PREFILL = "gen_ai.latency.time_in_model_prefill"


def measure(fields: Fields, duration_seconds: float | None) -> Measures:
    e2e = fields.seconds(_E2E) if _E2E in fields else duration_seconds
    # No phase outlasts its request, but one that was never scheduled reports the host's uptime as
    # its prefill. The slack is for the two clocks that vLLM mixes.
    whole = max(e2e or 0, duration_seconds or 0)
    longest = whole * 1.05 + 0.05 if whole else MAX_SECONDS
    ttft = fields.seconds("gen_ai.latency.time_to_first_token", longest)
    queue = fields.seconds("gen_ai.latency.time_in_queue", longest)
    # V0 has no phases, and counts its queue time from arrival.
    prefill = fields.seconds(_PREFILL, longest) if _PREFILL in fields else _difference(ttft, queue)
    decode = fields.seconds("gen_ai.latency.time_in_model_decode", longest)
    if decode is None:
        decode = _difference(e2e, ttft)
    output_tokens = fields.count("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens")
    # V0 sends one span for n > 1, with the tokens of all its sequences added up.
    gaps = (output_tokens or 0) / (fields.count("gen_ai.usage.num_sequences") or 1) - 1
    return Measures(
        duration_seconds=duration_seconds,
        e2e_seconds=e2e,
        ttft_seconds=ttft,
        tpot_seconds=decode / gaps if decode and gaps > 0 else None,
        queue_seconds=queue,
        prefill_seconds=prefill,
        decode_seconds=decode,
        prompt_tokens=fields.count("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens"),
        output_tokens=output_tokens,
        cached_tokens=fields.count("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cached_tokens"),
    )


def _difference(whole: float | None, part: float | None) -> float | None:
    return None if whole is None or part is None or part > whole else whole - part
