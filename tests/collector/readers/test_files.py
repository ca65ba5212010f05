import gzip
import json

import pytest

from tailgauge.model.skips import Skip
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Batch
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.messages import Export
from tests.support.needs import outside_data
from tests.support.payloads import CAPTURE_SPANS, batch, document, json_lines, read_spans, span

DOCUMENTS = [document([span(), span()]), document([span()])]
LINES = "".join(json.dumps(one) + "\n" for one in DOCUMENTS)
BODIES = [export_from_json(one).SerializeToString() for one in DOCUMENTS]
PREFIXED = b"".join(len(body).to_bytes(4) + body for body in BODIES)
FORMS = {
    "lines": LINES.encode(),
    "windows": ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "powershell": LINES.encode("utf-16"),
    "indented": "\n".join(json.dumps(one, indent=2) for one in DOCUMENTS).encode(),
    "array": json.dumps(DOCUMENTS).encode(),
    "array of lines": ("[" + ",\n".join(map(json.dumps, DOCUMENTS)) + "]").encode(),
    "protobuf": b"".join(BODIES),
    "length-prefixed": PREFIXED,
}


def contents(tmp_path, data):
    (tmp_path / "data.csv").write_bytes(data)  # The name must not matter.
    payloads = list(read_file(tmp_path / "data.csv"))
    reader = read_spans(*(payload for payload in payloads if isinstance(payload, Export)))
    return reader.request_spans, [payload for payload in payloads if isinstance(payload, Skip)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_told_from_its_content(tmp_path, form, pack):
    assert contents(tmp_path, pack(FORMS[form])) == (3, [])


@pytest.mark.parametrize(
    ("data", "requests", "where"),
    [
        (LINES[:-40].encode(), 2, "line 2"),
        (LINES[40:].encode(), 1, "line 1"),
        (('{"resourceSpans": [\n' + LINES).encode(), 3, "line 1"),
        (PREFIXED[:-9], 2, "record 2"),
    ],
)
def test_damage_costs_only_its_line(tmp_path, data, requests, where):
    count, [skip] = contents(tmp_path, data)

    assert count == requests
    assert where in skip.subject


def test_a_cut_gzip_stream_keeps_what_came_before_and_says_so(tmp_path):
    count, skips = contents(tmp_path, CAPTURE_SPANS.read_bytes()[:40_000])

    assert 200 < count < 300
    assert "cut short" in skips[-1].subject


def test_spans_samples_and_other_signals_may_share_a_file(tmp_path):
    path = tmp_path / "mixed"
    path.write_text("\n".join(map(json.dumps, [{"resourceMetrics": []}, batch(), DOCUMENTS[0]])))

    assert [type(payload) for payload in read_file(path)] == [Skip, Batch, Export]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"name,price\n1,2\n", "line 1: not valid JSON"),
        (b'{"benchmarks": []}', "expected OTLP traces"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "expected OTLP traces"),
        (b"\x28\xb5\x2f\xfd....", "zstd"),
        (b"\x1f\x8bnot gzip at all", "gzip stream is damaged"),
        (json.dumps(batch() | {"version": 7}).encode(), "reads version 1"),
        (b'\n{\n  "resourceSpans": [\n\n    oops\n  ]\n}', "from line 5 on: not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_file_with_nothing_to_read_is_an_error_that_says_why(tmp_path, data, words):
    with pytest.raises(TailgaugeError, match=words):
        contents(tmp_path, data)


def test_a_real_protobuf_body_gives_what_its_json_line_does():
    [payload] = read_file(outside_data("vllm-cpu/raw/export-042.pb"))

    from_json = read_spans(export_from_json(json_lines(CAPTURE_SPANS)[41])).requests().frame
    assert len(from_json) > 10
    assert read_spans(payload).requests().frame.equals(from_json)
