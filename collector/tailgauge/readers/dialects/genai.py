"""Clients and gateways: the GenAI conventions old and new, OpenInference, OpenLLMetry and LiteLLM."""

from tailgauge.model.requests import Measures, Outcome, Vantage
from tailgauge.readers.dialects import reading
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.fields import Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Span

_OPERATION_KEYS = ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind")
# LiteLLM's names for its asynchronous calls begin with an "a".
_INFERENCE = frozenset(
    prefix + name
    for name in ("chat", "text_completion", "completion", "generate_content", "responses", "llm", "embedding")
    for prefix in ("", "a")
) | {"embeddings", "anthropic_messages"}
_MODEL_KEYS = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_INPUT_KEYS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT_KEYS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CACHED_KEYS = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cached_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_TTFT_KEYS = ("gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token")
_STREAM_KEYS = ("gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming")
_LITELLM_NAMES = ("Received Proxy Server Request", "litellm_request")
_ROUTES = ("/completions", "/responses", "/embeddings", "/messages")
_GATEWAY_WORDS = ("litellm", "gateway")


def read(span: Span, fields: Fields, sender: str) -> Reading | None:
    """`sender` is its scope's and service's names."""
    outcome, model = reading.outcome_of(span, fields, Outcome.OK), fields.text(*_MODEL_KEYS)
    if operation := fields.text(*_OPERATION_KEYS):
        is_request = operation.lower() in _INFERENCE
    else:
        # Caches, databases and guards carry a model's name too.
        has_figures = any(key in fields for key in (*_INPUT_KEYS, *_OUTPUT_KEYS, *_TTFT_KEYS))
        is_call = span.name in _LITELLM_NAMES or span.name.startswith(("openai.", "chat "))
        # LiteLLM's own refusals name no model.
        is_inference = model or (fields.text("http.route") or "").endswith(_ROUTES)
        is_request = has_figures or bool(is_inference and is_call and outcome.failed)
    if not is_request or span.name == "raw_gen_ai_request":
        return None
    e2e = reading.duration_of(span, fields)
    ttft, tokens = _ttft_seconds(span, fields, reading.longest_phase(e2e)), fields.count(*_OUTPUT_KEYS)
    decode = reading.difference(e2e, ttft)
    measures = Measures(
        duration_seconds=e2e,
        e2e_seconds=e2e,
        ttft_seconds=ttft,
        tpot_seconds=reading.tpot_of(decode, tokens),
        decode_seconds=decode,
        prompt_tokens=fields.count(*_INPUT_KEYS),
        output_tokens=tokens,
        cached_tokens=fields.count(*_CACHED_KEYS),
    )
    at_gateway = span.kind == Span.SPAN_KIND_SERVER or span.name in _LITELLM_NAMES
    at_gateway = at_gateway or any(word in sender.lower() for word in _GATEWAY_WORDS)
    return Reading(
        measures,
        outcome,
        model,
        fields.text("gen_ai.response.id"),
        Vantage.GATEWAY if at_gateway else Vantage.CLIENT,
        "openinference" if "openinference.span.kind" in fields else "genai",
    )


def _ttft_seconds(span: Span, fields: Fields, longest: float) -> float | None:
    if fields.is_true(*_STREAM_KEYS) is False:
        return None
    if key := next((key for key in _TTFT_KEYS if key in fields), None):
        return fields.seconds(key, longest)
    # The SDK drops the oldest events, so after a loss the first is not the first.
    times_ns = [one.time_unix_nano for one in span.events if one.name in protocol.FIRST_TOKEN_EVENTS]
    if not times_ns or span.dropped_events_count:
        return None
    seconds = (min(times_ns) - span.start_time_unix_nano) / 1e9
    return seconds if 0 <= seconds <= longest else None
