"""Removes from spans all that the collector does not read, before they reach the disk.

Any text may be a prompt or a key, so this is an allow-list. Names that users choose, such as a model's, are
kept without credentials. All other text is reduced to one of the words that the collector's readers know.
"""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tailgauge_agent import protocol
from tailgauge_agent.error_classes import classify_error
from tailgauge_agent.loss_reports import LOST_COUNT_KEY, LOST_SPAN
from tailgauge_agent.otlp.messages import AnyValue, Export, Resource, ResourceSpans, ScopeSpans, Span, Status
from tailgauge_agent.redaction import redact_secrets
from tailgauge_agent.taps import sglang

# Gives what is kept of an attribute's text. With None, the key stays and has no value.
Reducer = Callable[[str], str | float | bool | None]

_OTHER = "other"  # Takes the place of text whose presence is all that a reader sees.
_HTTP_STATUS = re.compile(r"\d{3}", re.ASCII)
_RATE_LIMIT_ERROR = re.compile("rate_?limit", re.IGNORECASE)
_ABORT_ERROR = re.compile(f"^{protocol.ABORTED}$|cancell?ed", re.IGNORECASE)
_FINISH_REASONS = frozenset({"error", "timeout", "abort", "cancelled", "length", "not_finished"})
_OPERATIONS = ("chat", "text_completion", "completion", "generate_content", "responses", "llm", "embedding")
_ROUTES = ("/completions", "/responses", "/embeddings", "/messages")


def _as_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _as_boolean(text: str) -> bool:
    return text.lower() in ("true", "1")


def _one_of(*words: str, any_case: bool = False) -> Reducer:
    return lambda text: text if (text.lower() if any_case else text) in words else _OTHER


def _http_status(text: str) -> str:
    return text if _HTTP_STATUS.fullmatch(text) else _OTHER


def _error_class(text: str) -> str:
    return classify_error(text) or (protocol.ABORTED if _ABORT_ERROR.search(text) else _http_status(text))


def _error_type(text: str) -> str:
    """As `_error_class`, but a refusal or an abort comes first, as it decides the request's outcome."""
    if _RATE_LIMIT_ERROR.search(text):
        return "rate_limit"
    return protocol.ABORTED if _ABORT_ERROR.search(text) else _error_class(text)


def _finish_reasons(text: str) -> str:
    return ",".join(sorted(_FINISH_REASONS.intersection(re.findall(r"\w+", text)))) or _OTHER


def _route(text: str) -> str | None:
    return next(filter(text.endswith, _ROUTES), None)


def _packed_gaps(text: str) -> str:
    with suppress(ValueError):
        base64.b64decode(text, validate=True)
        return text
    return "?"  # It is no base64 either, so the collector still counts the gaps as unreadable.


RESOURCE_ATTRIBUTES: Mapping[str, Reducer] = {
    **dict.fromkeys(
        (
            *protocol.DEPLOYMENT_KEYS,
            *protocol.NODE_KEYS,
            *(protocol.GPUS_KEY, protocol.REPLICA_KEY, protocol.INSTANCE_KEY, protocol.SOURCE_KEY),
            *(protocol.POD_KEY, protocol.POD_UID_KEY, protocol.NAMESPACE_KEY),
            *(protocol.MODEL_KEY, protocol.TENANT_KEY),
        ),
        redact_secrets,
    ),
    protocol.SIMULATED_KEY: _one_of("true", any_case=True),
    protocol.VANTAGE_KEY: _one_of("engine", "gateway", "client", any_case=True),
}
SPAN_ATTRIBUTES: Mapping[str, Reducer] = {
    **dict.fromkeys(
        (
            *("gen_ai.request.model", "gen_ai.response.model", "llm.model_name", "triton.model_name"),
            *("gen_ai.request.id", "gen_ai.response.id", "triton.request_id", "rid", "bootstrap_room"),
            *("model", "request_id", "x_request_id", protocol.TENANT_KEY),
        ),
        redact_secrets,
    ),
    **dict.fromkeys(
        (
            *("gen_ai.latency.e2e", "gen_ai.latency.time_to_first_token", "gen_ai.latency.time_in_queue"),
            *("gen_ai.latency.time_in_model_prefill", "gen_ai.latency.time_in_model_decode"),
            *("gen_ai.response.time_to_first_chunk", protocol.TPOT_KEY, protocol.GAP_TOKENS_KEY),
            *("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens", "gen_ai.usage.num_sequences"),
            *("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens"),
            *("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cached_tokens"),
            *("llm.token_count.prompt", "llm.token_count.completion"),
            *("llm.token_count.prompt_details.cache_read", LOST_COUNT_KEY),
            *("ttft_ms", "avg_itl_ms", "input_tokens", "output_tokens"),
            *("decode_ct", "tp_rank", "pp_rank", "dp_rank"),
        ),
        _as_number,
    ),
    **dict.fromkeys(
        (
            "gen_ai.request.stream",
            "gen_ai.is_streaming",
            "llm.is_streaming",
            "litellm.cache_hit",
            "cancelled",
        ),
        _as_boolean,
    ),
    **dict.fromkeys(
        ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind"),
        _one_of(
            *_OPERATIONS,
            *(f"a{name}" for name in _OPERATIONS),  # LiteLLM's asynchronous calls.
            *("embeddings", "anthropic_messages"),
            any_case=True,
        ),
    ),
    **dict.fromkeys(("http.response.status_code", "http.status_code"), _http_status),
    **dict.fromkeys(("gen_ai.response.finish_reasons", "finish_reason"), _finish_reasons),
    **dict.fromkeys((protocol.GAP_HISTOGRAM_KEY, protocol.GAP_LIST_KEY), _packed_gaps),
    "error.type": _error_type,
    "error_kind": _error_class,
    "http.route": _route,
    "module": _one_of("sglang::request"),
    "disagg_role": _one_of("prefill"),
}
EVENT_ATTRIBUTES: Mapping[str, Reducer] = {"exception.type": _error_class}

_SPAN_NAMES = frozenset(
    {
        *(protocol.VLLM_REQUEST_SPAN, protocol.CALL_SPAN, protocol.GAPS_SPAN, LOST_SPAN),
        *("prefill_waiting", "decode_waiting", "decode_loop"),  # SGLang.
        *("InferRequest", "engine.generate", "http-request", "generate"),  # Triton and Dynamo.
        *("Received Proxy Server Request", "litellm_request", "raw_gen_ai_request"),  # LiteLLM.
    }
)
_SPAN_NAME_PREFIXES = ("openai.", "chat ", "prefill ")
_SGLANG_ROOT_NAME = re.compile(r"((?:prefill|decode|null)? ?Req )\S{1,8}")
_SCOPE_NAMES = ("", "sglang", sglang.SCOPE)
_GATEWAY_WORDS = ("litellm", "gateway")
_NUMBER_KINDS = frozenset({"int_value", "double_value", "bool_value"})


def _unread_fields(message: type[Message], *read: str) -> list[str]:
    """Lists the other fields that can hold text, so that one from a later OTLP version is cleared too."""
    text_types = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE)
    fields = message.DESCRIPTOR.fields
    return [field.name for field in fields if field.type in text_types and field.name not in read]


_UNREAD_FIELDS: Mapping[type[Message], list[str]] = {
    ResourceSpans: _unread_fields(ResourceSpans, "resource", "scope_spans"),
    Resource: _unread_fields(Resource, "attributes"),
    ScopeSpans: _unread_fields(ScopeSpans, "spans"),
    Span: _unread_fields(
        Span, "trace_id", "span_id", "parent_span_id", "name", "attributes", "events", "status"
    ),
    Status: _unread_fields(Status),
}


def scrub(export: Export) -> None:
    """Changes `export` in place. The collector reads the same requests from it as before."""
    export.DiscardUnknownFields()
    for resource_spans in export.resource_spans:
        _clear_unread_fields(resource_spans)
        _clear_unread_fields(resource_spans.resource)
        _scrub_attributes(resource_spans.resource, RESOURCE_ATTRIBUTES)
        for scope_spans in resource_spans.scope_spans:
            scope_name = _reduce_scope_name(scope_spans.scope.name)
            _clear_unread_fields(scope_spans)
            scope_spans.scope.name = scope_name
            for span in scope_spans.spans:
                _scrub_span(span)


def _scrub_span(span: Span) -> None:
    _clear_unread_fields(span)
    if span.HasField("status"):
        _clear_unread_fields(span.status)
    if span.name not in _SPAN_NAMES:
        span.name = _reduce_span_name(span.name)
    # An id of the wrong length is no id, and could be any text.
    if len(span.trace_id) != 16:
        span.ClearField("trace_id")
    if len(span.span_id) != 8:
        span.ClearField("span_id")
    if len(span.parent_span_id) != 8:
        span.ClearField("parent_span_id")
    _scrub_attributes(span, SPAN_ATTRIBUTES)
    if span.events:
        _scrub_events(span)


def _clear_unread_fields(message: Message) -> None:
    for name in _UNREAD_FIELDS[type(message)]:
        message.ClearField(name)


def _reduce_scope_name(name: str) -> str:
    if name in _SCOPE_NAMES:
        return name
    return "gateway" if any(word in name.lower() for word in _GATEWAY_WORDS) else _OTHER


def _reduce_span_name(name: str) -> str:
    if root := _SGLANG_ROOT_NAME.fullmatch(name):
        return f"{root[1]}-"
    if sglang.THREAD_MARK in name:
        return f"{'Scheduler' if 'Scheduler' in name else _OTHER} {sglang.THREAD_MARK}"
    return next(filter(name.startswith, _SPAN_NAME_PREFIXES), "") + _OTHER


def _scrub_events(span: Span) -> None:
    """Keeps the earliest token's time, the times of Triton's stages and the class of the first exception."""
    times_ns: dict[str, int] = {}
    exceptions: list[Span.Event] = []
    for event in span.events:
        if event.name in protocol.FIRST_TOKEN_EVENTS:
            times_ns[event.name] = min(event.time_unix_nano, times_ns.get(event.name, event.time_unix_nano))
        elif event.name in (protocol.QUEUE_EVENT, protocol.COMPUTE_EVENT):
            times_ns[event.name] = event.time_unix_nano
        if not exceptions and any(pair.key in EVENT_ATTRIBUTES for pair in event.attributes):
            exceptions.append(Span.Event(name="exception", attributes=event.attributes))
            _scrub_attributes(exceptions[0], EVENT_ATTRIBUTES)
    span.ClearField("events")
    span.events.extend(Span.Event(name=name, time_unix_nano=at_ns) for name, at_ns in times_ns.items())
    span.events.extend(exceptions)


def _scrub_attributes(holder: Resource | Span | Span.Event, reducers: Mapping[str, Reducer]) -> None:
    attributes = holder.attributes
    unread_positions = []
    for position, pair in enumerate(attributes):
        if (reduce := reducers.get(pair.key)) is None:
            unread_positions.append(position)
        elif pair.value.WhichOneof("value") not in _NUMBER_KINDS:
            _reduce_value(pair.value, reduce)
    for position in reversed(unread_positions):
        del attributes[position]


def _reduce_value(value: AnyValue, reduce: Reducer) -> None:
    text = value.string_value
    if reduce is _packed_gaps:
        text = text or base64.b64encode(value.bytes_value).decode()
    elif reduce is _finish_reasons:
        text = " ".join([text, *(item.string_value for item in value.array_value.values)]).strip()
    else:
        text = text.strip()
    kept = reduce(text) if text else None
    if isinstance(kept, str):
        value.string_value = kept
    elif isinstance(kept, bool):
        value.bool_value = kept
    elif kept is None:
        value.Clear()
    else:
        value.double_value = kept
