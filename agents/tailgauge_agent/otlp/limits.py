"""How much a body may hold. A tiny value takes a hundred bytes once parsed, so values are counted first."""

import re
from array import array
from functools import cache
from itertools import accumulate
from typing import Any

from tailgauge_agent.errors import BadPayloadError, TooLargeError
from tailgauge_agent.otlp.messages import Export, count_spans

MAX_VALUES = 3_000_000
MAX_SPANS = 100_000
MAX_JSON_DEPTH = 256
MAX_PROTOBUF_DEPTH = 100  # The parser's own.

_HARMLESS_MESSAGES = 2**20  # As many as 2 MiB can hold.
# The first bytes of the tags of OTLP's fields that hold messages. A tag may be padded to several bytes.
_MESSAGE_TAGS = {
    number << 3 | 2 | padded for number in (1, 2, 3, 4, 5, 6, 9, 11, 13, 15) for padded in (0, 128)
}
_NO_MESSAGE_TAGS = bytes(byte for byte in range(256) if byte not in _MESSAGE_TAGS)
_NO_MARKS = bytes(byte for byte in range(256) if byte not in b'[]{}",')
_ONE_KIND = bytes.maketrans(b"{}", b"[]")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")  # 1 and -1.
_STRING = re.compile(rb'"[^"]*"?')
_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\0-\x7f]")
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.

_Layout = dict[int, Any]  # From the tag of each field that holds a message to that message's layout.


def too_many(what: str, most: int) -> TooLargeError:
    return TooLargeError(f"the body is over the limit of {most:,} {what}; send less at a time")


def check_json(body: bytes, most_values: int) -> None:
    """It looks only at the punctuation outside strings. Whatever else is wrong is for the parser to say."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(_ONE_KIND, _NO_MARKS).replace(b'""', b"")
    if marks.count(b'"') > 4 * most_values:  # A value and its key have four.
        raise too_many("values", most_values)
    marks = _STRING.sub(b"", marks)
    if marks.count(b",") + marks.count(b"[") > most_values:
        raise too_many("values", most_values)
    steps = array("b", marks.translate(_STEPS, b",")[: 2 * most_values])
    if max(accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise BadPayloadError(f"the JSON is nested too deeply; the limit is {MAX_JSON_DEPTH} levels")


def may_swell(body: bytes) -> bool:
    """False for ordinary protobuf batches, which need not be counted."""
    return (
        len(body) > 2 * _HARMLESS_MESSAGES
        and len(body.translate(None, _NO_MESSAGE_TAGS)) > _HARMLESS_MESSAGES
    )


def check_protobuf(body: bytes) -> None:
    """Walks the fields without keeping any. A broken message ends early, and the one around it goes on."""
    layout, end, at, values, holders = _layout_of_export(), len(body), 0, 0, 0
    around: list[tuple[_Layout, int]] = []
    while at < end or around:
        if at >= end:
            at = end
            layout, end = around.pop()
            continue
        if (values := values + 1) > MAX_VALUES:
            raise too_many("values", MAX_VALUES)
        start = at
        tag, at = (body[at], at + 1) if body[at] < 128 else _varint(body, at, end)
        if tag & 7 == 2:
            size, at = (body[at], at + 1) if at < end and body[at] < 128 else _varint(body, at, end)
        if at - start > 2:  # Rare in OTLP and slow to read, so it counts for more.
            values += at - start - 2
        if tag & 7 == 2:
            if tag in layout and at + size <= end and len(around) <= 2 * MAX_PROTOBUF_DEPTH:
                # A resource, its holder, a scope, its holder and a span: at most five for each span.
                if len(around) < 3 and (holders := holders + 1) > 5 * MAX_SPANS:
                    raise too_many("spans", MAX_SPANS)
                around.append((layout, end))
                layout, end = layout[tag], at + size
            else:
                at += size
        elif tag & 7 == 0:
            at = number.end() if (number := _VARINT.match(body, at, end)) else end
        else:
            at += _FIXED_BYTES.get(tag & 7, 0)


def check_spans(export: Export) -> Export:
    groups = export.resource_spans
    if len(groups) > MAX_SPANS or sum(len(one.scope_spans) for one in groups) > MAX_SPANS:
        raise too_many("resources or scopes", MAX_SPANS)
    if count_spans(export) > MAX_SPANS:
        raise too_many("spans", MAX_SPANS)
    return export


def _varint(body: bytes, at: int, end: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(body[at : min(at + 10, end)]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, at + place + 1
    return 0, end


@cache
def _layout_of_export() -> _Layout:
    layouts: dict[str, _Layout] = {}

    def layout_of(message: Any) -> _Layout:
        if message.full_name not in layouts:
            own = layouts[message.full_name] = {}
            own.update(
                (one.number << 3 | 2, layout_of(one.message_type))
                for one in message.fields
                if one.message_type
            )
        return layouts[message.full_name]

    return layout_of(Export.DESCRIPTOR)
