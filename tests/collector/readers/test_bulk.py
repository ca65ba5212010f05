"""The fast way of reading vLLM's spans gives what the plain one does."""

import random
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.readers import spans
from tailgauge.readers.dialects import vllm, vllm_bulk
from tailgauge.readers.files import read_file
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import AnyValue, Export, Span, count_spans, spans_of
from tests.support.payloads import CAPTURE_SPANS, T0, export, span
from tests.support.wire import field

EDGES = [0, 1, 2, -1, 127, 128, 511, 512, 10**8, 10**8 + 1, 2**28, 2**63 - 1, 429, 499, 500, 86400, 86401]
WORDS = ["", " ", "7", "1e3", "nan", " a b ", "é\x00", "\xa0x", "abort", "not_finished", "x" * 127, "x" * 300]
VALUES = st.one_of(
    st.builds(AnyValue, double_value=st.floats() | st.floats(0, 3) | st.sampled_from([*EDGES, 1e-13, -0.0])),
    st.builds(AnyValue, int_value=st.sampled_from(EDGES) | st.integers(0, 3000)),
    st.builds(AnyValue, string_value=st.sampled_from(WORDS)),
    st.builds(AnyValue, bool_value=st.booleans()),
    st.just(AnyValue()),
    st.just(AnyValue(array_value={"values": [{"string_value": "error"}]})),
)
TIMES_NS = st.sampled_from([0, 2**63, 2**64 - 1, T0 * 10**9, (T0 - 86401) * 10**9, (T0 + 9) * 10**9])
_LOOKALIKE = [{"key": "gen_ai.latency.e2e", "value": {"double_value": 9}}]  # Not the span's own.
OTHER_FIELDS = [
    Span(events=[{"attributes": _LOOKALIKE}], flags=257).SerializeToString(),
    Span(links=[{"attributes": _LOOKALIKE}], dropped_attributes_count=300).SerializeToString(),
    b"\xa2\x06\x01x",  # Field 100, of a later OTLP.
    field(
        9, field(1, b"gen_ai.latency.e2e") + field(2, b"\x18\x07") + b"\x78\x01"
    ),  # And one in an attribute.
]
CHANGES = st.one_of(
    st.tuples(st.just("add"), st.sampled_from([*vllm_bulk.KEYS, "other"]), VALUES),
    st.tuples(st.just("add"), st.sampled_from(vllm_bulk.KEYS), VALUES),
    st.tuples(st.just("drop"), st.integers(0, 7), st.none()),
    st.tuples(st.just("set"), st.sampled_from(["start_time_unix_nano", "end_time_unix_nano"]), TIMES_NS),
    st.tuples(st.just("set"), st.just("name"), st.sampled_from(["", "chat", "tailgauge.request"])),
    st.sampled_from([("set", "trace_id", bytes(16)), ("set", "span_id", bytes(8))]),
    st.sampled_from(
        [("set", "trace_id", b"x" * 15), ("set", "span_id", b"x" * 9), ("set", "trace_state", "J" * 200)]
    ),
    st.tuples(st.just("merge"), st.sampled_from(OTHER_FIELDS), st.none()),
    st.tuples(st.just("repeat"), st.none(), st.none()),
    st.tuples(st.just("status"), st.integers(0, 3), st.none()),
)


def read(sent, least_bulk_spans):
    with patch.object(spans, "LEAST_BULK_SPANS", least_bulk_spans):
        reader = spans.SpanReader()
        body = sent if isinstance(sent, bytes) else sent.SerializeToString()
        reader.read(export_from_protobuf(body), body)
    requests = reader.requests()
    frame = requests.frame.sort_values(["span_key", "end_unix_us", "replica_id"], ignore_index=True)
    return frame, (requests.replicas, requests.cohorts, reader.skips, reader.impossible_fields)


def assert_alike(sent):
    (fast, fast_rest), (plain, plain_rest) = read(sent, 1), read(sent, 10**9)
    pd.testing.assert_frame_equal(fast, plain, check_exact=True)
    assert fast_rest == plain_rest


def two_senders(count):
    sent = export(
        [span(T0 + n, prompt=60 * n * n, extra={vllm.REQUEST_ID_KEY: f"r{n}"}) for n in range(count)]
    )
    sent.MergeFrom(
        export([span(T0 + n) for n in range(count)], {"tailgauge.tenant": "acme", "host.name": "b"})
    )
    return sent


def test_texts_that_differ_only_in_zeros_at_their_ends_are_told_apart():
    texts = ["a", "a\0", "a\0\0", "\0", "", "a" * 125]
    pairs = [{vllm.REQUEST_ID_KEY: one, "tailgauge.tenant": other} for one in texts for other in texts]

    assert_alike(export([span(T0 + n, extra=extra) for n, extra in enumerate(pairs)]))


def test_a_real_capture_is_read_alike_and_hardly_a_span_of_it_one_by_one():
    sent = Export()
    for part in read_file(CAPTURE_SPANS):
        sent.MergeFrom(part)

    assert_alike(sent)
    with patch.object(vllm, "read", wraps=vllm.read) as plain:
        assert len(read(sent, spans.LEAST_BULK_SPANS)[0]) == count_spans(sent) > 400
    assert plain.call_count == 1


@pytest.mark.filterwarnings("error")
@given(st.lists(st.lists(CHANGES, max_size=3), min_size=16, max_size=16))
def test_odd_spans_are_read_alike(changes):
    sent = two_senders(8)
    for one, own in zip(
        [one for part in sent.resource_spans for one in spans_of(part)], changes, strict=True
    ):
        for action, what, value in own:
            if action == "add":
                one.attributes.add(key=what, value=value)
            elif action == "drop":
                del one.attributes[what : what + 1]
            elif action == "set":
                setattr(one, what, value)
            elif action == "merge":
                one.MergeFromString(what)
            elif action == "status":
                one.status.code = what
        if ("repeat", None, None) in own:  # Exactly: of two that differ under one id, either may be kept.
            sent.resource_spans[0].scope_spans.add(spans=[one])

    assert_alike(sent)


TTFT, SEVEN = field(1, vllm.TTFT_KEY.encode()), field(2, AnyValue(double_value=0.07).SerializeToString())
SPELLINGS = {
    "the value first": field(9, SEVEN + TTFT),
    "a second key": field(9, field(1, b"other") + SEVEN + TTFT),
    "a second key behind a long value": field(
        9, field(1, b"x") + field(2, field(1, b"y" * 200)) + SEVEN + TTFT
    ),
    "a second value": field(9, TTFT + SEVEN + field(2, b"")),
    "a padded length": field(9, b"\x0a" + bytes([TTFT[1] | 128, 0]) + TTFT[2:] + SEVEN),
    "a padded tag": b"\xca\x00" + field(9, TTFT + SEVEN)[1:],
    "no value": field(9, TTFT),
    "an empty attribute": field(9, b""),
    "two statuses": field(15, b"\x18\x02") + field(15, b""),
    "two ids": field(2, b"12345678"),
    "text that is not UTF-8": field(5, b"\xff"),
    "cut short": b"\x4a\xff\x7f",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_protobuf_allows_and_no_encoder_writes_is_read_alike(spelling):
    own = [one.SerializeToString() for one in spans_of(two_senders(3).resource_spans[0])]
    for place in (0, 2):
        written = (one + SPELLINGS[spelling] * (at == place) for at, one in enumerate(own))

        assert_alike(field(1, field(2, b"".join(field(2, one) for one in written))))


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.long)])
def test_damaged_bytes_are_read_alike_or_refused(rounds):
    body, chance, usable = two_senders(3).SerializeToString(), random.Random(rounds), 0
    for _ in range(rounds):
        damaged = bytearray(body)
        for place in chance.sample(range(len(body)), chance.randint(1, 3)):
            damaged[place] = chance.choice([0, 0x0A, 0x12, 0x18, 0x21, 0x4A, 0xFF, chance.randrange(256)])
        try:
            export_from_protobuf(sent := bytes(damaged))
        except BadPayloadError:
            continue
        assert_alike(sent)
        usable += 1

    assert usable > rounds / 2
