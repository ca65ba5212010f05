"""OTLP protobuf to messages, saving the sound spans of a batch that does not parse whole."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.messages import Export, ResourceSpans, ScopeSpans, Span, count_spans


def export_from_protobuf(body: bytes) -> Export:
    try:
        return Export.FromString(body)
    except DecodeError:
        pass
    try:
        export = _span_by_span(body)
        if count_spans(export):
            return export
    except DecodeError:
        pass
    raise BadPayloadError("not an OTLP ExportTraceServiceRequest in protobuf")


def _span_by_span(body: bytes) -> Export:
    export = Export()
    for resource_bytes in _fields(body, Export.RESOURCE_SPANS_FIELD_NUMBER):
        resource_spans = export.resource_spans.add()
        for resource in _fields(resource_bytes, ResourceSpans.RESOURCE_FIELD_NUMBER):
            resource_spans.resource.MergeFromString(resource)
        for scope_bytes in _fields(resource_bytes, ResourceSpans.SCOPE_SPANS_FIELD_NUMBER):
            spans = map(_span_or_blank, _fields(scope_bytes, ScopeSpans.SPANS_FIELD_NUMBER))
            resource_spans.scope_spans.add().spans.extend(spans)
    return export


def _fields(message: bytes, number: int) -> list[bytes]:
    """One repeated field's entries, unparsed: to a message without fields, all are unknown."""
    unknown = UnknownFieldSet(Empty.FromString(message))
    fields = (unknown[position] for position in range(len(unknown)))
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]


def _span_or_blank(encoded: bytes) -> Span:
    try:
        return Span.FromString(encoded)
    except DecodeError:
        # Usually text that is not UTF-8. The reader counts and rejects a span without ids.
        return Span()
