"""What reaches the agent's disk, and who can read it there."""

import gzip
import os
import sqlite3
import stat
from contextlib import closing

import httpx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.readers import fields as field_reader
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.messages import Export, set_attribute
from tailgauge_agent.otlp.over_http import PROTOBUF
from tailgauge_agent.relay import scrub as scrubber
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.sources.engine_identity import identity_labels
from tests.support.payloads import CAPTURE_SPANS, T0, export, json_lines, other_span, read_spans, span
from tests.support.programs import ANY_PORTS, free_port, running

SECRET = "hunter2secret"
UNKNOWN_FIELD = b"\xfa\x3e%c%b" % (len(SECRET), SECRET.encode())  # Number 1007, with a length.
SPAN_NAMES = [
    *("llm_request", "tailgauge.request", "tailgauge.token_gaps", "InferRequest", "engine.generate"),
    *("http-request", "litellm_request", "raw_gen_ai_request", "chat gpt", "openai.chat", "POST /v1/chat"),
    *(" Req 1a2b", "prefill Req 1a2b", "decode Req 1a2b", "prefill x", "prefill_waiting"),
    "Scheduler [TP 0] (host:a | pid:7)",
]
VALUES = [
    *(0, 7, 429, 503, -1, 0.25, True, False, "", " ", "7", "0.5", "429", "499", "502", "nan", "True", "no"),
    *("chat", "LLM", "aembedding", "tool", "prefill", "error", "cancelled", '["length", "abort"]', "timeout"),
    *("not_finished", "RateLimitError", "CancelledError", "httpx.ReadTimeout", "cut_off", "aborted"),
    *("sglang::request", "/v1/chat/completions", "AQABAAAA", "client", "https://a:b@host/model?key=c"),
]


def plant_secret(message, depth=0):
    """Puts the secret in every field that can hold text, and in an unknown one, by the descriptors."""
    message.MergeFromString(UNKNOWN_FIELD)
    for field in message.DESCRIPTOR.fields:
        if field.type == FieldDescriptor.TYPE_MESSAGE and depth < 9:
            value = getattr(message, field.name)
            if not field.is_repeated:
                plant_secret(value, depth + 1)
            elif field.message_type.name != "KeyValue" or depth > 4:
                plant_secret(value.add(), depth + 1)
            else:  # Its value holds one kind at a time.
                for kind in ("array_value", "kvlist_value"):
                    plant_secret(getattr(value.add(key=SECRET).value, kind), depth + 2)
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


def test_no_field_of_otlp_takes_a_secret_to_the_spool_and_no_other_user_can_read_it(tmp_path):
    state = tmp_path / "state"
    state.mkdir(mode=0o755)
    planted = plant_secret(Export())
    ordinary = span(
        extra={"error.type": f"failed with {SECRET}"}, fields={"name": f"POST /v1/chat?key={SECRET}"}
    )
    planted.MergeFrom(export([ordinary]))
    flags = [f"--collector=http://127.0.0.1:{free_port()}", "--state-dir", state, *ANY_PORTS]
    with running(tmp_path, "tailgauge-agent", "run", *flags) as program:
        url = program.find(r"(http://\S+/v1/traces)\n")
        httpx.post(
            url, content=planted.SerializeToString(), headers={"Content-Type": PROTOBUF}
        ).raise_for_status()
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in state.iterdir()}
    with closing(sqlite3.connect(state / "spool.sqlite")) as spool:
        [(body,)] = spool.execute("SELECT body FROM entries WHERE kind = 'traces'")

    assert planted.SerializeToString().count(SECRET.encode()) > 100
    assert SECRET.encode() not in gzip.decompress(body)
    assert modes == dict.fromkeys(("lock", "spool.sqlite", "spool.sqlite-wal", "spool.sqlite-shm"), 0o600)


def test_no_attribute_that_is_kept_takes_a_secret_along():
    sent = export([other_span(f"{name}?key={SECRET}", {}) for name in SPAN_NAMES])
    group = sent.resource_spans[0]
    group.scope_spans[0].scope.name = f"litellm {SECRET}"
    event = group.scope_spans[0].spans[0].events.add(name=SECRET)
    for holder, reducers in (
        (group.resource, scrubber.RESOURCE_ATTRIBUTES),
        (group.scope_spans[0].spans[0], scrubber.SPAN_ATTRIBUTES),
        (event, scrubber.EVENT_ATTRIBUTES),
    ):
        for key, reduce in reducers.items():
            holder.attributes.add(key=key).value.string_value = f"https://ann:{SECRET}@host/m?key={SECRET}"
            holder.attributes.add(key=key).value.array_value.values.add(string_value=SECRET)
            holder.attributes.add(key=key).value.kvlist_value.values.add(key=SECRET)
            if reduce is not scrubber.redact_secrets:  # Names are the user's own words.
                holder.attributes.add(key=key).value.string_value = SECRET

    scrubber.scrub(sent)

    assert SECRET.encode() not in sent.SerializeToString()


def what_is_read(exports):
    reader = read_spans(*exports)
    requests = reader.requests()
    rows = requests.frame.map(repr).to_dict("records")
    return (
        rows,
        requests.replicas,
        requests.cohorts,
        requests.gap_spans,
        reader.skips,
        reader.impossible_fields,
    )


def assert_read_alike(exports):
    copies = [Export.FromString(one.SerializeToString()) for one in exports]
    for copy in copies:
        scrubber.scrub(copy)
    assert what_is_read(copies) == what_is_read(exports)


def attribute_sets(reducers, max_size):
    return st.dictionaries(st.sampled_from(sorted(reducers)), st.sampled_from(VALUES), max_size=max_size)


@given(
    st.lists(attribute_sets(scrubber.SPAN_ATTRIBUTES, 30), min_size=1, max_size=3),
    attribute_sets(scrubber.RESOURCE_ATTRIBUTES, 6),
    st.sampled_from(["", "sglang", "LiteLLM", "my.gateway", "openinference"]),
    st.sampled_from([value for value in VALUES if isinstance(value, str)]),
)
def test_any_span_of_any_dialect_is_read_alike_before_and_after(attribute_lists, resource, scope, exception):
    sent = export([other_span(name, pairs) for name in SPAN_NAMES for pairs in attribute_lists], resource)
    scope_spans = sent.resource_spans[0].scope_spans[0]
    scope_spans.scope.name = scope
    for position, one in enumerate(scope_spans.spans):
        one.status.code = position % 3
        for name in ("gen_ai.content.completion.chunk", "QUEUE_START", "COMPUTE_START"):
            for offset_ms in (300, 100, 200):
                one.events.add(name=name, time_unix_nano=T0 * 10**9 + offset_ms * 10**6)
        set_attribute(one.events.add(name="exception"), "exception.type", exception)

    assert_read_alike([sent])


def test_real_vllm_spans_are_read_alike_before_and_after():
    assert_read_alike([export_from_json(document) for document in json_lines(CAPTURE_SPANS)[:20]])


def test_the_readers_ask_for_no_attribute_that_is_removed(monkeypatch):
    asked = set()

    class Spy(dict):
        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def get(self, key):
            asked.add(key)
            return super().get(key)

    def spying(fields, attributes, initialize=field_reader.Fields.__init__):
        initialize(fields, attributes)
        fields._values = Spy(fields._values)

    monkeypatch.setattr(field_reader.Fields, "__init__", spying)
    shapes = [{}, {"model": "m", "error.type": "x"}, {"output_tokens": 2, "llm.token_count.completion": 2}]
    read_spans(
        export([other_span(name, pairs) for name in SPAN_NAMES for pairs in shapes], {"service.name": "spy"})
    )

    assert len(asked) > 50
    assert asked <= {*scrubber.SPAN_ATTRIBUTES, *scrubber.RESOURCE_ATTRIBUTES, *scrubber.EVENT_ATTRIBUTES}


def test_an_earlier_spool_opens_whole_and_becomes_private(tmp_path):
    path = tmp_path / "spool.sqlite"
    (tmp_path / "spool.damaged").write_text("set aside earlier")
    with closing(sqlite3.connect(path)) as earlier:  # Still open, so that its log is there as after a kill.
        earlier.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, items INTEGER, body BLOB);
            INSERT INTO entries VALUES (1, 'traces', 3, x'0102');
        """)
        for file in tmp_path.iterdir():
            file.chmod(0o644)

        with closing(Spool(path, 1000)) as spool:
            assert spool.oldest() == (1, "traces", 3, b"\x01\x02")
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
        httpx.post(
            program.find(r"(http://\S+/v1/traces)\n"), content=body, headers={"Content-Type": PROTOBUF}
        )

    assert {stat.S_IMODE(file.stat().st_mode) for file in output.iterdir()} == {0o600}


@pytest.mark.parametrize(
    "model", [f"https://ann:{SECRET}?x@host", f"s3://bucket/llama#{SECRET}", f"ann:{SECRET}@host:8000"]
)
def test_an_engines_model_label_holds_no_password(model):
    assert SECRET not in identity_labels("vllm", [model], [], "")["model"]
