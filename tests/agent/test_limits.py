"""The limits on a body, at their edges."""

import gzip
import json
from unittest.mock import Mock

import pytest
from hypothesis import given

from tailgauge_agent import pipeline
from tailgauge_agent.config import Config
from tailgauge_agent.errors import BadPayloadError, TooLargeError
from tailgauge_agent.otlp import bodies, limits
from tailgauge_agent.otlp.bodies import decompress, parse_json
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.limits import MAX_SPANS
from tailgauge_agent.otlp.messages import Delivery, Export, count_spans
from tailgauge_agent.relay import sender
from tests.support.payloads import CAPTURE_SPANS, document, export, json_lines, span
from tests.support.strategies import ANY_JSON
from tests.support.wire import field, of_spans


def values_in(value):
    """An empty list or object counts as holding one."""
    inner = [*value.values()] if isinstance(value, dict) else value
    return max(len(inner), 1) + sum(map(values_in, inner)) if isinstance(inner, list) else 0


@given(ANY_JSON)
def test_values_are_counted_whatever_the_strings_hold(value):
    whole = [value, '\\",[{', "\\", {'"]': ","}]
    body = json.dumps(whole).encode()

    assert len(parse_json(body, values_in(whole))) == 4
    with pytest.raises(TooLargeError, match=f"limit of {values_in(whole) - 1} values"):
        parse_json(body, values_in(whole) - 1)


def test_json_may_be_256_levels_deep():
    assert parse_json(b'[{"a":' * 128 + b'"[[["' + b"}]" * 128)
    with pytest.raises(BadPayloadError, match="the limit is 256 levels"):
        parse_json(b"[" * 257 + b"]" * 257)


def test_a_huge_integer_names_the_limit_on_digits():
    with pytest.raises(BadPayloadError, match="limit of 4,300 digits"):
        parse_json(b"9" * 4301)


def test_protobuf_that_is_too_deep_costs_its_span_or_names_the_limit():
    value = b""
    for _ in range(60):
        value = field(5, field(1, value))
    pair = field(2, value)

    assert count_spans(export_from_protobuf(of_spans(field(2, field(9, pair)) + field(2, b"")))) == 2
    with pytest.raises(BadPayloadError, match="the limit is 100 levels"):
        export_from_protobuf(field(1, field(1, field(1, pair))))


def test_spans_are_limited_in_both_encodings_but_not_in_a_users_file():
    full, over = (of_spans(field(2, b"") * count) for count in (MAX_SPANS, MAX_SPANS + 1))

    assert count_spans(export_from_protobuf(full)) == MAX_SPANS
    assert count_spans(export_from_protobuf(over, limited=False)) == MAX_SPANS + 1
    with pytest.raises(TooLargeError, match="100,000 spans"):
        export_from_protobuf(over)
    with pytest.raises(TooLargeError, match="100,000 spans"):
        export_from_json(document([0] * (MAX_SPANS + 1)), MAX_SPANS)


@pytest.mark.parametrize("tag", [b"\x4a", b"\xca\x00"], ids=["plain", "padded"])
def test_tiny_attributes_are_counted_before_they_are_parsed(monkeypatch, tag):
    monkeypatch.setattr(limits, "MAX_VALUES", 1000)

    with pytest.raises(TooLargeError, match="1,000 values"):
        export_from_protobuf(of_spans(field(2, (tag + b"\x00") * 1_100_000)))


def test_every_field_that_holds_a_message_is_noticed():
    layouts, tags = [limits._layout_of_export()], set()
    for layout in layouts:
        tags |= layout.keys()
        layouts += [one for one in layout.values() if not any(one is known for known in layouts)]

    assert {0x0A, 0x4A} < tags <= limits._MESSAGE_TAGS


def test_a_large_real_batch_is_not_counted_value_by_value():
    real = export_from_json(json_lines(CAPTURE_SPANS)[1])

    assert not limits.may_swell(real.SerializeToString() * (10_000 // count_spans(real)))


def test_the_agent_cannot_join_more_streams_than_a_collector_takes():
    one = gzip.compress(b"a")
    most_joined = sender._TOGETHER_BYTES // len(one)

    assert decompress(one * most_joined + bytes(9), "gzip") == b"a" * most_joined
    with pytest.raises(TooLargeError, match="20,000 compressed streams"):
        decompress(one * 20_001, "gzip")


def test_the_agent_refuses_a_batch_that_its_stamps_take_past_the_collectors_limit(monkeypatch):
    sink, body = Mock(), export([span()]).SerializeToString()
    agent = pipeline.Pipeline(Config(node="gpu-07"), sink)
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", len(body))

    with pytest.raises(TooLargeError):
        agent._accept(Delivery(Export.FromString(body), body, False, None))

    sink.assert_not_called()
