"""OTLP protobuf to messages, saving the sound spans of a batch that does not parse whole."""

from contextlib import suppress

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.limits import MAX_PROTOBUF_DEPTH, check_protobuf, check_spans, may_swell
from tailgauge_agent.otlp.messages import Export, ResourceSpans, ScopeSpans, Span, count_spans


def export_from_protobuf(body: bytes, limited: bool = True) -> Export:
    """A user's own file need not be `limited`."""
    if is_counted := limited and may_swell(body):
        check_protobuf(body)
    try:
        export = Export.FromString(body)
    except DecodeError as error:
        if limited and not is_counted:
            check_protobuf(body)
        export = _salvaged(body, str(error))
    return check_spans(export) if limited else export


def _salvaged(body: bytes, complaint: str) -> Export:
    with suppress(DecodeError):
        if count_spans(export := _span_by_span(body)):
            return export
    if "depth" in complaint.lower():
        raise BadPayloadError(f"the message is nested too deeply; the limit is {MAX_PROTOBUF_DEPTH} levels")
    raise BadPayloadError("not an OTLP ExportTraceServiceRequest in protobuf")


def _span_by_span(body: bytes) -> Export:
    export = Export()
    for resource_bytes in _fields(body, Export.RESOURCE_SPANS_FIELD_NUMBER):
        resource_spans = export.resource_spans.add()
        for resource in _fields(resource_bytes, ResourceSpans.RESOURCE_FIELD_NUMBER):
            resource_spans.resource.MergeFromString(resource)
        for scope_bytes in _fields(resource_bytes, ResourceSpans.SCOPE_SPANS_FIELD_NUMBER):
            spans = map(_span_or_blank, _fields(scope_bytes, ScopeSpans.SPANS_FIELD_NUMBER))
            scope_spans = resource_spans.scope_spans.add(spans=list(spans))
            for scope in _fields(scope_bytes, ScopeSpans.SCOPE_FIELD_NUMBER):
                with suppress(DecodeError):
                    scope_spans.scope.MergeFromString(scope)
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
