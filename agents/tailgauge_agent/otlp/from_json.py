"""OTLP JSON to protobuf messages.

protobuf's own JSON parser reads hex ids as base64, and gives up a whole batch for one bad value.
Here a broken id or time is left empty and a broken number becomes NaN, so that the span reader
judges each span alone, whichever encoding it came in. Links and nested maps are not carried over.
"""

import base64
import math
from collections.abc import Iterator
from typing import Any

from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.limits import too_many
from tailgauge_agent.otlp.messages import AnyValue, Export, Resource, Span, Status

_KINDS = dict(Span.SpanKind.items())
_STATUS_CODES = dict(Status.StatusCode.items())


def export_from_json(document: object, most_spans: float = math.inf) -> Export:
    if max(_sizes(document)) > most_spans:
        raise too_many("spans, scopes or resources", int(most_spans))
    export = Export()
    for resource_json in _children(document, "resourceSpans"):
        resource_spans = export.resource_spans.add()
        scopes = _children(resource_json, "scopeSpans")
        _copy_attributes(resource_json.get("resource"), resource_spans.resource)
        for scope_json in scopes:
            scope_spans = resource_spans.scope_spans.add()
            for span_json in _children(scope_json, "spans"):
                span = scope_spans.spans.add()
                if isinstance(span_json, dict):
                    _copy_span(span_json, span)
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
    _copy_attributes(source, span)
    if "droppedEventsCount" in source:
        span.dropped_events_count = _integer(source["droppedEventsCount"], 0, 2**32) or 0
    for event in _objects(source, "events"):
        time_unix_nano = _integer(event.get("timeUnixNano"), 0, 2**64) or 0
        span.events.add(name=_text(event.get("name")), time_unix_nano=time_unix_nano)


def _copy_attributes(source: object, holder: Resource | Span) -> None:
    add = holder.attributes.add
    for pair in _objects(source, "attributes"):
        if isinstance(value := pair.get("value"), dict):
            _copy_value(value, add(key=_text(pair.get("key"))).value)


def _copy_value(source: dict[str, Any], value: AnyValue, nested: bool = False) -> None:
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
    elif not nested:
        for item in _objects(source.get("arrayValue"), "values"):
            _copy_value(item, value.array_value.values.add(), nested=True)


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
