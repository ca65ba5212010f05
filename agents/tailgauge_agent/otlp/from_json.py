"""OTLP JSON to protobuf messages.

protobuf's own JSON parser reads hex ids as base64, and gives up a whole batch for one bad value.
Here a broken id or time is left empty and a broken number becomes NaN, so that the span reader
judges each span alone, whichever encoding it came in. Every field is carried over, for forwarded copies.
"""

import base64
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.limits import too_many
from tailgauge_agent.otlp.messages import AnyValue, Export, KeyValue, ResourceSpans, ScopeSpans, Span, Status

_MAX_VALUE_DEPTH = 30  # A level of a map takes three of the 100 that protobuf parses.
_KINDS = dict(Span.SpanKind.items())
_STATUS_CODES = dict(Status.StatusCode.items())
_SPAN_COUNTS = {
    "flags": "flags",
    "droppedAttributesCount": "dropped_attributes_count",
    "droppedEventsCount": "dropped_events_count",
    "droppedLinksCount": "dropped_links_count",
}


def export_from_json(document: object, most_spans: float = math.inf) -> Export:
    if max(_sizes(document)) > most_spans:
        raise too_many("spans, scopes or resources", int(most_spans))
    export = Export()
    for resource_json in _children(document, "resourceSpans"):
        resource_spans = export.resource_spans.add()
        scopes = _children(resource_json, "scopeSpans")
        _copy_resource(resource_json, resource_spans)
        for scope_json in scopes:
            scope_spans = resource_spans.scope_spans.add()
            for span_json in _children(scope_json, "spans"):
                span = scope_spans.spans.add()
                if isinstance(span_json, dict):
                    _copy_span(span_json, span)
            _copy_scope(scope_json, scope_spans)
    return export


def _sizes(document: object) -> tuple[int, int, int]:
    resources = _children(document, "resourceSpans")
    scopes = [scope for one in resources for scope in _children(one, "scopeSpans")]
    return len(resources), len(scopes), sum(len(_children(one, "spans")) for one in scopes)


def _children(parent: object, key: str) -> list[Any]:
    if not isinstance(parent, dict):
        raise BadPayloadError(f"not OTLP JSON: expected an object that holds '{key}'")
    children = parent.get(key)
    if children is not None and not isinstance(children, list):
        raise BadPayloadError(f"not OTLP JSON: '{key}' must be a list")
    return children or []


def _objects(parent: object, key: str) -> Iterator[dict[str, Any]]:
    children = parent.get(key) if isinstance(parent, dict) else None
    return (child for child in (children if isinstance(children, list) else ()) if isinstance(child, dict))


def _copy_resource(source: dict[str, Any], resource_spans: ResourceSpans) -> None:
    resource_spans.schema_url = _text(source.get("schemaUrl"))
    if isinstance(resource := source.get("resource"), dict):
        resource_spans.resource.dropped_attributes_count = _count(resource.get("droppedAttributesCount"))
        _copy_pairs(resource, resource_spans.resource.attributes)


def _copy_scope(source: dict[str, Any], scope_spans: ScopeSpans) -> None:
    scope_spans.schema_url = _text(source.get("schemaUrl"))
    if isinstance(scope := source.get("scope"), dict):
        scope_spans.scope.name = _text(scope.get("name"))
        scope_spans.scope.version = _text(scope.get("version"))
        scope_spans.scope.dropped_attributes_count = _count(scope.get("droppedAttributesCount"))
        _copy_pairs(scope, scope_spans.scope.attributes)


def _copy_span(source: dict[str, Any], span: Span) -> None:
    span.trace_id = _id(source.get("traceId"), 16)
    span.span_id = _id(source.get("spanId"), 8)
    span.parent_span_id = _id(source.get("parentSpanId"), 8)
    span.name = _text(source.get("name"))
    span.kind = _enum(source.get("kind"), _KINDS)
    span.start_time_unix_nano = _integer(source.get("startTimeUnixNano"), 0, 2**64) or 0
    span.end_time_unix_nano = _integer(source.get("endTimeUnixNano"), 0, 2**64) or 0
    if isinstance(status := source.get("status"), dict):
        span.status.code = _enum(status.get("code"), _STATUS_CODES)
        span.status.message = _text(status.get("message"))
    _copy_pairs(source, span.attributes)
    if "traceState" in source:
        span.trace_state = _text(source["traceState"])
    for key, field in _SPAN_COUNTS.items():
        if key in source:
            setattr(span, field, _count(source[key]))
    for event_json in _objects(source, "events"):
        event = span.events.add(
            name=_text(event_json.get("name")),
            time_unix_nano=_integer(event_json.get("timeUnixNano"), 0, 2**64) or 0,
            dropped_attributes_count=_count(event_json.get("droppedAttributesCount")),
        )
        _copy_pairs(event_json, event.attributes)
    for link_json in _objects(source, "links"):
        link = span.links.add(
            trace_id=_id(link_json.get("traceId"), 16),
            span_id=_id(link_json.get("spanId"), 8),
            trace_state=_text(link_json.get("traceState")),
            flags=_count(link_json.get("flags")),
            dropped_attributes_count=_count(link_json.get("droppedAttributesCount")),
        )
        _copy_pairs(link_json, link.attributes)


def _copy_pairs(
    source: object,
    pairs: "RepeatedCompositeFieldContainer[KeyValue]",
    key: str = "attributes",
    depth: int = 0,
) -> None:
    for pair in _objects(source, key):
        added = pairs.add(key=_text(pair.get("key")))
        if isinstance(value := pair.get("value"), dict):
            _copy_value(value, added.value, depth)


def _copy_value(source: dict[str, Any], value: AnyValue, depth: int) -> None:
    if "doubleValue" in source:
        value.double_value = _double(source["doubleValue"])
    elif "intValue" in source:
        number = _integer(source["intValue"], -(2**63), 2**63)
        if number is None:
            value.double_value = math.nan
        else:
            value.int_value = number
    elif "stringValue" in source:
        value.string_value = _text(source["stringValue"])
    elif "boolValue" in source:
        value.bool_value = source["boolValue"] is True
    elif "bytesValue" in source:
        with suppress(ValueError):
            # Either alphabet is valid, with or without its padding.
            value.bytes_value = base64.urlsafe_b64decode(_text(source["bytesValue"]) + "==")
    elif "arrayValue" in source and depth < _MAX_VALUE_DEPTH:
        value.array_value.SetInParent()
        for item in _objects(source["arrayValue"], "values"):
            _copy_value(item, value.array_value.values.add(), depth + 1)
    elif "kvlistValue" in source and depth < _MAX_VALUE_DEPTH:
        value.kvlist_value.SetInParent()
        _copy_pairs(source["kvlistValue"], value.kvlist_value.values, "values", depth + 1)


def _id(value: object, size_bytes: int) -> bytes:
    if not isinstance(value, str):
        return b""
    try:
        # Senders that use a stock protobuf printer write base64, which its padding gives away.
        raw = base64.b64decode(value, validate=True) if value.endswith("=") else bytes.fromhex(value)
    except ValueError:
        return b""
    return raw if len(raw) == size_bytes else b""


def _integer(value: object, low: int, high: int) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        return None
    try:
        number = int(value)
    except ValueError:
        return None
    return number if low <= number < high else None


def _count(value: object) -> int:
    return _integer(value, 0, 2**32) or 0


def _double(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _enum(value: object, by_name: dict[str, Any]) -> Any:
    return by_name.get(value, 0) if isinstance(value, str) else _integer(value, 0, len(by_name)) or 0


def _text(value: object) -> str:
    if not isinstance(value, str):
        return ""
    # JSON can spell half a surrogate pair, which protobuf refuses.
    return value if value.isascii() else value.encode(errors="replace").decode()
