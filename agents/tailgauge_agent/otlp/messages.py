"""The OTLP protobuf messages under short names, and access to their attributes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest as Export,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceResponse as ExportReply,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

__all__ = ["AnyValue", "Export", "ExportReply", "KeyValue", "Resource", "ResourceSpans", "ScopeSpans"]
__all__ += ["Span", "Status"]

Peer = tuple[str, int]  # The address and the port that a connection came from.
Scalar = str | int | float | bool
_SCALAR_FIELDS = frozenset({"string_value", "int_value", "double_value", "bool_value"})


class Delivery(NamedTuple):
    """One request to a receiver."""

    export: Export
    body: bytes  # As it was sent, but not compressed.
    is_json: bool
    peer: Peer | None


Accept = Callable[[Delivery], ExportReply]  # Returns once the spans are safe.
# Gets a call's `authorization` header and peer before its body is read. It raises to refuse the call, or
# returns what is to take the call's spans.
Screen = Callable[[str, Peer | None], Accept]


def scalar(value: AnyValue) -> Scalar | None:
    """The value if it is a string, number or boolean; otherwise None."""
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in _SCALAR_FIELDS else None


def scalars(attributes: Iterable[KeyValue]) -> dict[str, Scalar]:
    return {pair.key: value for pair in attributes if (value := scalar(pair.value)) is not None}


def first_text(attributes: Mapping[str, Scalar], *keys: str) -> str | None:
    """The first of the keys that is set and not blank, as text."""
    for key in keys:
        if text := str(attributes.get(key, "")).strip():
            return text
    return None


def set_attribute(holder: Resource | Span, key: str, value: str | int | float) -> None:
    for pair in [pair for pair in holder.attributes if pair.key == key] or [holder.attributes.add(key=key)]:
        if isinstance(value, str):
            pair.value.string_value = value
        elif isinstance(value, int):
            pair.value.int_value = value
        else:
            pair.value.double_value = value


def remove_attribute(holder: Resource | Span, key: str) -> None:
    for position in reversed(range(len(holder.attributes))):
        if holder.attributes[position].key == key:
            del holder.attributes[position]


def spans_of(resource_spans: ResourceSpans) -> Iterator[Span]:
    for scope_spans in resource_spans.scope_spans:
        yield from scope_spans.spans


def count_spans(export: Export) -> int:
    return sum(len(scope.spans) for resource in export.resource_spans for scope in resource.scope_spans)
