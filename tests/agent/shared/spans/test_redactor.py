"""What reaches the agent's disk, and who can read it there.

The redactor must let no secret through, and must remove nothing that the collector reads.
"""

import gzip
import os
import sqlite3
import stat
from contextlib import closing

import httpx2
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st

from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.shared.engines.identity import build_identity_labels
from tailgauge_agent.shared.loss_reports import LOST_SPAN
from tailgauge_agent.shared.otlp.http_receiver import PROTOBUF_CONTENT_TYPE
from tailgauge_agent.shared.otlp.json_decoder import decode_json_export
from tailgauge_agent.shared.otlp.messages import Export, set_attribute
from tailgauge_agent.shared.spans.allow_list import AllowList, keep_name, keep_number
from tailgauge_agent.shared.spans.attributes import AttributeReader
from tailgauge_agent.shared.spans.redactor import RESOURCE_ATTRIBUTES, SPAN_ALLOW_LIST, redact_export
from tests.support.payloads import CAPTURE_SPANS, T0, export, json_lines, other_span, read_spans, span
from tests.support.programs import ANY_PORTS, free_port, running

SECRET = "hunter2secret"
UNKNOWN_FIELD = b"\xfa\x3e%c%b" % (len(SECRET), SECRET.encode())  # Field number 1007, which OTLP lacks.
# The names that are kept whole come from the allow-list, so the tests below cover a new engine as well.
SPAN_NAMES = [
    *(name for name in SPAN_ALLOW_LIST.span_names if name != LOST_SPAN),
    *("chat gpt", "openai.chat", "POST /v1/chat", "Scheduler [TP 0] (host:a | pid:7)"),
    *(" Req 1a2b", "prefill Req 1a2b", "decode Req 1a2b", "prefill x"),
]
# Values that mean something to some reader, and some that mean nothing.
VALUES = [
    *(0, 7, 429, 503, -1, 0.25, True, False, "", " ", "7", "0.5", "429", "499", "502", "nan", "True", "no"),
    *("chat", "LLM", "aembedding", "tool", "prefill", "error", "cancelled", '["length", "abort"]', "timeout"),
    *("not_finished", "RateLimitError", "CancelledError", "httpx.ReadTimeout", "cut_off", "aborted"),
    *("sglang::request", "/v1/chat/completions", "AQABAAAA", "client", "https://a:b@host/model?key=c"),
    *("ConnectionError", "200", "ThrottlingException", "Error code: 429 - x", "/v1/responses?a", "resp_1"),
    *("responses", '{"model": "https://a:b@host/m"}', "canceled", "ResourceExhausted"),
]


def plant_secret(message, depth=0):
    """Puts the secret in an unknown field, and in every field that protobuf says can hold text."""
    message.MergeFromString(UNKNOWN_FIELD)
    for field in message.DESCRIPTOR.fields:
        if field.type == FieldDescriptor.TYPE_MESSAGE and depth < 9:
            value = getattr(message, field.name)
            if not field.is_repeated:
                plant_secret(value, depth + 1)
            elif field.message_type.name != "KeyValue" or depth > 4:
                plant_secret(value.add(), depth + 1)
            else:  # An attribute's value has one type at a time, so each type gets its own attribute.
                for value_type in ("array_value", "kvlist_value"):
                    plant_secret(getattr(value.add(key=SECRET).value, value_type), depth + 2)
                value.add(key=SECRET).value.string_value = SECRET
                value.add(key=SECRET).value.bytes_value = SECRET.encode()
                value.add(key=f"gen_ai.usage.{SECRET}").value.int_value = 1
        elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            text = SECRET if field.type == FieldDescriptor.TYPE_STRING else SECRET.encode()
            if field.is_repeated:
                getattr(message, field.name).append(text)
            else:
                setattr(message, field.name, text)
    return message


def test_no_field_of_otlp_takes_a_secret_to_the_spool_and_the_spool_is_private(tmp_path):
    state_dir = tmp_path / "state"
    state_dir.mkdir(mode=0o755)
    planted = plant_secret(Export())
    ordinary = span(
        extra={"error.type": f"failed with {SECRET}"}, fields={"name": f"POST /v1/chat?key={SECRET}"}
    )
    planted.MergeFrom(export([ordinary]))
    flags = [f"--collector=http://127.0.0.1:{free_port()}", "--state-dir", state_dir, *ANY_PORTS]
    with running(tmp_path, "tailgauge-agent", "run", *flags) as program:
        url = program.find(r"(http://\S+/v1/traces)\n")
        httpx2.post(
            url, content=planted.SerializeToString(), headers={"Content-Type": PROTOBUF_CONTENT_TYPE}
        ).raise_for_status()
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in state_dir.iterdir()}
    with closing(sqlite3.connect(state_dir / "spool.sqlite")) as spool:
        [(body,)] = spool.execute("SELECT body FROM entries WHERE kind = 'traces'")

    assert planted.SerializeToString().count(SECRET.encode()) > 100
    assert SECRET.encode() not in gzip.decompress(body)
    assert modes == dict.fromkeys(("lock", "spool.sqlite", "spool.sqlite-wal", "spool.sqlite-shm"), 0o600)


def test_no_allowed_attribute_takes_a_secret_along():
    spans = export([other_span(f"{name}?key={SECRET}", {}) for name in SPAN_NAMES])
    resource_spans = spans.resource_spans[0]
    resource_spans.scope_spans[0].scope.name = f"litellm {SECRET}"
    first_span = resource_spans.scope_spans[0].spans[0]
    for message, reducers in (
        (resource_spans.resource, RESOURCE_ATTRIBUTES),
        (first_span, SPAN_ALLOW_LIST.attributes),
        (first_span.events.add(name=SECRET), SPAN_ALLOW_LIST.event_attributes),
    ):
        for key, reducer in reducers.items():
            message.attributes.add(key=key).value.string_value = f"https://ann:{SECRET}@host/m?key={SECRET}"
            message.attributes.add(key=key).value.array_value.values.add(string_value=SECRET)
            message.attributes.add(key=key).value.kvlist_value.values.add(key=SECRET)
            if reducer is not keep_name:  # A name is the user's choice, and is kept.
                message.attributes.add(key=key).value.string_value = SECRET

    redact_export(spans)

    assert SECRET.encode() not in spans.SerializeToString()


def test_two_readers_cannot_give_one_attribute_different_reducers():
    with pytest.raises(ValueError, match="different reducers for 'model'"):
        AllowList(attributes={"model": keep_name}) | AllowList(attributes={"model": keep_number})


def read_everything(exports):
    """Returns all that the collector makes of the exports, in a form that can be compared."""
    reader = read_spans(*exports)
    requests = reader.to_requests()
    # Redaction can let a span take the fast path, which changes only its place among the rows.
    rows = requests.frame.sort_values("span_key").map(repr).to_dict("records")
    return (
        rows,
        requests.replicas,
        requests.cohorts,
        requests.gap_spans,
        reader.skips,
        reader.impossible_fields,
    )


def assert_same_after_redaction(exports):
    copies = [Export.FromString(original.SerializeToString()) for original in exports]
    for copy in copies:
        redact_export(copy)
    assert read_everything(copies) == read_everything(exports)


def draw_attributes(reducers, max_size):
    return st.dictionaries(st.sampled_from(sorted(reducers)), st.sampled_from(VALUES), max_size=max_size)


@given(
    st.lists(draw_attributes(SPAN_ALLOW_LIST.attributes, 30), min_size=1, max_size=3),
    draw_attributes(RESOURCE_ATTRIBUTES, 6),
    st.sampled_from(["", "sglang", "LiteLLM", "my.gateway", "openinference", *SPAN_ALLOW_LIST.scope_names]),
    st.sampled_from([value for value in VALUES if isinstance(value, str)]),
)
def test_any_senders_span_is_read_the_same_after_redaction(attribute_sets, resource, scope, exception_type):
    spans = export(
        [other_span(name, attributes) for name in SPAN_NAMES for attributes in attribute_sets], resource
    )
    scope_spans = spans.resource_spans[0].scope_spans[0]
    scope_spans.scope.name = scope
    event_keys = sorted(SPAN_ALLOW_LIST.event_attributes)
    for position, message in enumerate(scope_spans.spans):
        message.status.code = position % 3
        message.status.message = exception_type * (position % 2)
        message.kind = position % 4
        for name in ("gen_ai.content.completion.chunk", "QUEUE_START", "COMPUTE_START"):
            for offset_ms in (300, 100, 200):
                message.events.add(name=name, time_unix_nano=T0 * 10**9 + offset_ms * 10**6)
        set_attribute(
            message.events.add(name="exception"), event_keys[position // 3 % len(event_keys)], exception_type
        )

    assert_same_after_redaction([spans])


def test_real_vllm_spans_are_read_the_same_after_redaction():
    assert_same_after_redaction([decode_json_export(document) for document in json_lines(CAPTURE_SPANS)[:20]])


def test_the_readers_look_up_no_attribute_that_is_removed(monkeypatch):
    looked_up_keys = set()

    class RecordingDict(dict):
        def __contains__(self, key):
            looked_up_keys.add(key)
            return super().__contains__(key)

        def get(self, key):
            looked_up_keys.add(key)
            return super().get(key)

    original_init = AttributeReader.__init__

    def init_with_recording(reader, attributes):
        original_init(reader, attributes)
        reader._values = RecordingDict(reader._values)

    monkeypatch.setattr(AttributeReader, "__init__", init_with_recording)
    # These lead the readers down their branches for no request, a failure and a success.
    attribute_sets = [
        {},
        {"model": "m", "error.type": "x"},
        {"output_tokens": 2, "llm.token_count.completion": 2},
    ]
    spans = [other_span(name, attributes) for name in SPAN_NAMES for attributes in attribute_sets]
    read_spans(export(spans, {"service.name": "not yet cached"}))

    assert len(looked_up_keys) > 50
    allowed_keys = {*SPAN_ALLOW_LIST.attributes, *SPAN_ALLOW_LIST.event_attributes, *RESOURCE_ATTRIBUTES}
    assert looked_up_keys <= allowed_keys


def test_a_spool_from_an_earlier_version_keeps_its_entries_and_becomes_private(tmp_path):
    path = tmp_path / "spool.sqlite"
    (tmp_path / "spool.damaged").write_text("saved by an earlier run")
    with closing(sqlite3.connect(path)) as earlier:  # While it is open, its WAL exists, as after a kill.
        earlier.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, items INTEGER, body BLOB);
            INSERT INTO entries VALUES (1, 'traces', 3, x'0102');
        """)
        for file in tmp_path.iterdir():
            file.chmod(0o644)

        with closing(Spool(path, 1000)) as spool:
            assert spool.peek_oldest() == (1, "traces", 3, b"\x01\x02")
            assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600] * 4


@pytest.fixture
def open_umask():
    previous = os.umask(0)
    yield
    os.umask(previous)


def test_a_recording_is_private(tmp_path, open_umask):
    output = tmp_path / "recording"
    with running(tmp_path, "tailgauge-agent", "record", "--output", output, *ANY_PORTS) as program:
        body = export([span()]).SerializeToString()
        httpx2.post(
            program.find(r"(http://\S+/v1/traces)\n"),
            content=body,
            headers={"Content-Type": PROTOBUF_CONTENT_TYPE},
        )

    assert {stat.S_IMODE(file.stat().st_mode) for file in output.iterdir()} == {0o600}


@pytest.mark.parametrize(
    "model", [f"https://ann:{SECRET}?x@host", f"s3://bucket/llama#{SECRET}", f"ann:{SECRET}@host:8000"]
)
def test_an_engines_model_label_holds_no_password(model):
    assert SECRET not in build_identity_labels("vllm", [model], [], "")["model"]
