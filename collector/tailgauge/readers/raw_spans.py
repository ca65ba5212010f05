"""Each span's own bytes in an export. Writing the parsed spans anew takes a third of the time of reading."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tailgauge_agent.otlp.messages import Export, ResourceSpans, ScopeSpans

_Field = descriptor_pb2.FieldDescriptorProto


def _outline_class() -> Any:
    """An export with nothing but the way to its spans, which stay unparsed."""
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto", syntax="proto3")
    for name, number, inner in (
        ("Scope", ScopeSpans.SPANS_FIELD_NUMBER, None),
        ("Resource", ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, "Scope"),
        ("Export", Export.RESOURCE_SPANS_FIELD_NUMBER, "Resource"),
    ):
        kind = _Field.TYPE_MESSAGE if inner else _Field.TYPE_BYTES
        file.message_type.add(name=name).field.add(
            name="parts", number=number, label=_Field.LABEL_REPEATED, type=kind, type_name=inner
        )
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Export"))


_Outline = _outline_class()


def raw_spans(body: bytes) -> list[bytes]:
    found: list[bytes] = []
    try:
        resources = _Outline.FromString(body).parts
    except DecodeError:
        return found
    for resource in resources:
        for scope in resource.parts:
            found += scope.parts[:]
    return found
