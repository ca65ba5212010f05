"""Takes free text out of spans before they reach the spool: it could be a prompt or a command line."""

import math
import re

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Resource, Span, spans_of

_TEXT_KEYS = frozenset(
    {
        *protocol.DEPLOYMENT_KEYS,
        *protocol.NODE_KEYS,
        protocol.GPUS_KEY,
        protocol.INSTANCE_KEY,
        protocol.MODEL_KEY,
        protocol.NAMESPACE_KEY,
        protocol.POD_KEY,
        protocol.POD_UID_KEY,
        protocol.REPLICA_KEY,
        protocol.SIMULATED_KEY,
        protocol.TENANT_KEY,
        protocol.VANTAGE_KEY,
        protocol.SOURCE_KEY,
        protocol.GAP_HISTOGRAM_KEY,
        protocol.GAP_LIST_KEY,
        *("gen_ai.operation.name", "gen_ai.response.id", "llm.model_name", "llm.request.type"),
        *("openinference.span.kind", "triton.model_name", "triton.request_id"),
        *("module", "rid", "bootstrap_room", "http.route", "model", "request_id", "x_request_id"),
        "error.type",
        "gen_ai.request.id",
        "gen_ai.request.model",
        "gen_ai.response.model",
    }
)
_NUMBER = re.compile(r"[-+.\deE ]{1,32}")
_NUMBER_FIELDS = frozenset({"int_value", "double_value", "bool_value"})
_NUMBER_PREFIXES = ("gen_ai.latency.", "gen_ai.usage.")  # Some senders write these as strings.
# These are kept where they hold a number or a few short words.
_SHORT_KEYS = frozenset(
    {
        *("gen_ai.response.finish_reasons", "finish_reason", "disagg_role", "error_kind", "cancelled"),
        *("ttft_ms", "avg_itl_ms", "input_tokens", "output_tokens", "gen_ai.response.time_to_first_chunk"),
        *(
            "llm.token_count.prompt",
            "llm.token_count.completion",
            "llm.token_count.prompt_details.cache_read",
        ),
        *("http.response.status_code", "http.status_code", "litellm.cache_hit"),
        *("gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming"),
    }
)
_SHORT = re.compile(r'\[?("?[-+.\w]{1,32}"?(, ?|\]?$)){1,16}', re.ASCII)
_EVENTS = frozenset({*protocol.FIRST_TOKEN_EVENTS, protocol.QUEUE_EVENT, protocol.COMPUTE_EVENT})


def scrub(export: Export) -> None:
    for resource_spans in export.resource_spans:
        _keep_allowed(resource_spans.resource)
        for scope_spans in resource_spans.scope_spans:
            scope_spans.scope.ClearField("attributes")
        for span in spans_of(resource_spans):
            _keep_allowed(span)
            span.ClearField("links")
            if span.events:
                _keep_event_times(span)
            span.status.ClearField("message")


def _keep_event_times(span: Span) -> None:
    firsts = {event.name: event.time_unix_nano for event in reversed(span.events) if event.name in _EVENTS}
    span.ClearField("events")
    for name, time_unix_nano in firsts.items():
        span.events.add(name=name, time_unix_nano=time_unix_nano)


def _keep_allowed(holder: Resource | Span) -> None:
    attributes = holder.attributes
    # Nearly all are numbers, which cannot hold text and need no closer look.
    others = [
        at for at, pair in enumerate(attributes) if pair.value.WhichOneof("value") not in _NUMBER_FIELDS
    ]
    for position in reversed(others):
        pair = attributes[position]
        if pair.key.startswith(_NUMBER_PREFIXES):
            if not _NUMBER.fullmatch(pair.value.string_value):
                pair.value.double_value = math.nan  # Still impossible to the collector, and no longer text.
        elif pair.key in _SHORT_KEYS:
            texts = [one.string_value for one in pair.value.array_value.values] or [pair.value.string_value]
            if _SHORT.fullmatch(text := ",".join(texts[:16])):
                pair.value.string_value = text
            else:
                del attributes[position]
        elif pair.value.HasField("bytes_value") and pair.key == protocol.GAP_HISTOGRAM_KEY:
            continue
        elif not (pair.value.HasField("string_value") and pair.key in _TEXT_KEYS):
            del attributes[position]
