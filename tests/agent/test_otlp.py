import base64
import copy
import gzip
import zlib

import pytest
from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st

from tailgauge_agent.errors import BadPayloadError, TooLargeError
from tailgauge_agent.otlp.bodies import MAX_BODY_BYTES, decompress
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.messages import Export, spans_of
from tests.support.payloads import CAPTURE_SPANS, document, export, json_lines, read_spans, span
from tests.support.strategies import ANY_JSON


def test_json_decodes_as_protobufs_own_parser_does_once_ids_are_converted():
    for line in json_lines(CAPTURE_SPANS)[:10]:
        converted = copy.deepcopy(line)
        scope = converted["resourceSpans"][0]["scopeSpans"][0]
        for one in scope["spans"]:
            for key in ("traceId", "spanId", "parentSpanId"):
                one[key] = base64.b64encode(bytes.fromhex(one[key])).decode()

        assert export_from_json(line) == json_format.ParseDict(converted, Export())


def test_what_a_stock_protobuf_printer_writes_is_read_too():
    spans = export([span()])

    assert export_from_json(json_format.MessageToDict(spans)) == spans


def test_ids_in_upper_case_and_times_as_numbers_lose_nothing():
    fields = {"traceId": "5B8EFFF798038103D269B633813FC60C", "endTimeUnixNano": 1790000000123456789}

    [decoded] = spans_of(export([span(fields=fields)]).resource_spans[0])

    assert decoded.trace_id.hex() == "5b8efff798038103d269b633813fc60c"
    assert decoded.end_time_unix_nano == 1790000000123456789


def test_text_that_is_not_utf8_costs_only_its_span():
    body = (
        export([span(), span(extra={"note": "XXXX"}), span()])
        .SerializeToString()
        .replace(b"XXXX", b"\xff" * 4)
    )

    reader = read_spans(export_from_protobuf(body))

    assert reader.request_spans == 2
    assert [skip.subject for skip in reader.skips] == ["span number 2 of the batch"]


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_the_size_limit_holds_after_decompression(encoding, pack):
    assert decompress(pack(b"spans"), encoding) == b"spans"
    with pytest.raises(TooLargeError, match="64 MiB"):
        decompress(pack(bytes(MAX_BODY_BYTES + 1), 1), encoding)
    with pytest.raises(BadPayloadError):
        decompress(pack(b"spans" * 100)[:-6], encoding)


@given(st.sampled_from([*span(), "status", "events"]), ANY_JSON)
def test_no_value_in_one_span_costs_its_neighbor(key, value):
    reader = read_spans(export_from_json(document([span(fields={key: value}), span()])))

    assert reader.request_spans >= 1
    assert reader.request_spans + len(reader.skips) == 2
