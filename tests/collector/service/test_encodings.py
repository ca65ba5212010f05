"""Every dialect means the same in JSON and in protobuf, sent directly, through an agent, or in a file."""

import base64
import json
from contextlib import ExitStack

import httpx
import pytest
from google.protobuf import json_format

from tailgauge.readers.files import read_file
from tailgauge.readers.recordings import gathered
from tailgauge_agent.otlp.messages import Export, ExportReply
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tailgauge_agent.taps.gaps import GapHistogram
from tests.agent.test_run import agent, agent_url
from tests.support.payloads import T0, attributes, document, other_span, span
from tests.support.programs import eventually, free_port

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 11}
TIMED = {"gen_ai.latency.time_to_first_token": 0.25, "gen_ai.usage.completion_tokens": 11}
# By service: the vantage, source, outcome, model, TTFT, queue time, and whether it has gaps.
EXPECTED = {
    "vllm": ("engine", None, "finished", None, 0.25, 0, False),
    "tensorrt": ("engine", None, "aborted", None, 0.25, None, False),
    "sglang": ("engine", None, "finished", None, 0.25, 0.125, False),
    "triton": ("engine", "triton", "finished", "llm", None, 0.5, False),
    "dynamo": ("gateway", "dynamo", "ok", "m", 0.25, None, False),
    "tap": ("client", "tap", "finished", None, 0.25, None, True),
    "proxy": ("gateway", "genai", "ok", "m", 0.25, None, False),
    "envoy": ("gateway", "genai", "rate_limited", "m", None, None, False),
    "openllmetry": ("client", "genai", "ok", "m", 0.5, None, False),
    "openinference": ("client", "openinference", "ok", "m", None, None, False),
}
STORED = """SELECT deployment, replicas.vantage, source, outcome, cohorts.model, ttft_seconds, queue_seconds,
    token_gap_seconds IS NOT NULL
    FROM requests JOIN replicas USING (replica_id) JOIN cohorts USING (cohort_id)"""


def event(name, second):
    return {"name": name, "timeUnixNano": str(round((T0 + second) * 1000) * 10**6)}


def every_dialect():
    sglang = other_span(" Req abcdef12", TIMED | {"module": "sglang::request"})
    triton = other_span("InferRequest", {})
    queued = [event("QUEUE_START", 0), event("COMPUTE_START", 0.5)]
    cancelled, tap = other_span("llm_request", TIMED), other_span("tailgauge.request", TIMED)
    reasons = {"arrayValue": {"values": [{"stringValue": "cancelled"}]}}
    cancelled["attributes"].append({"key": "gen_ai.response.finish_reasons", "value": reasons})
    gaps = {"bytesValue": GapHistogram([0.02] * 10).encoded()}
    tap["attributes"].append({"key": "tailgauge.token_gap_histogram", "value": gaps})
    spans = {
        "vllm": [span(ttft=0.25)],
        "tensorrt": [cancelled],
        "sglang": [sglang, other_span("prefill_waiting", {}, 0, 0.125, within=sglang)],
        "triton": [triton, other_span("llm", {"triton.model_name": "llm"}, within=triton, events=queued)],
        "dynamo": [other_span("http-request", {"model": "m", "ttft_ms": "250", "output_tokens": "11"})],
        "tap": [tap],
        "proxy": [other_span("chat m", CHAT | {"gen_ai.response.time_to_first_chunk": 0.25}, kind=3)],
        "envoy": [other_span("chat m", CHAT | {"http.response.status_code": 429}, kind=2)],
        "openllmetry": [other_span("openai.chat", CHAT, events=[event("llm.content.completion.chunk", 0.5)])],
        "openinference": [other_span("LLM", {"openinference.span.kind": "LLM", "llm.model_name": "m"})],
    }
    resources = {
        name: document(own, {"service.name": name})["resourceSpans"][0] for name, own in spans.items()
    }
    resources["proxy"]["scopeSpans"][0]["scope"] = {"name": "litellm", "version": "1.2"}
    return {"resourceSpans": list(resources.values())}


def as_protobuf(sent):
    """By protobuf's own parser, which knows nothing of ours and wants its ids in base64."""

    def with_base64_ids(pairs):
        ids = pairs.keys() & {"traceId", "spanId", "parentSpanId"}
        return pairs | {key: base64.b64encode(bytes.fromhex(pairs[key])).decode() for key in ids}

    return json_format.ParseDict(json.loads(json.dumps(sent), object_hook=with_base64_ids), Export())


def encode(sent, content_type):
    return json.dumps(sent).encode() if content_type == JSON else as_protobuf(sent).SerializeToString()


def post(url, sent, content_type):
    headers = {"Content-Type": content_type}
    httpx.post(
        f"{url}/v1/traces", content=encode(sent, content_type), headers=headers, timeout=60
    ).raise_for_status()


@pytest.mark.parametrize("content_type", [JSON, PROTOBUF])
@pytest.mark.parametrize("route", ["direct", pytest.param("agent", marks=pytest.mark.long)])
def test_every_dialect_is_stored_alike(collector, sql, tmp_path, nvml, content_type, route):
    with ExitStack() as stack:
        url = collector.url
        if route == "agent":
            url = agent_url(stack.enter_context(agent(tmp_path, collector.url, nvml)))
        post(url, every_dialect(), content_type)
        rows = eventually(lambda: sql(STORED))

    assert {name: tuple(figures) for name, *figures in rows} == EXPECTED


@pytest.mark.parametrize("content_type", [JSON, PROTOBUF])
def test_every_dialect_is_read_alike_from_a_file(tmp_path, content_type):
    (path := tmp_path / "spans").write_bytes(encode(every_dialect(), content_type))

    replicas = gathered(read_file(path)).requests.replicas.values()

    assert {replica.deployment: (replica.vantage, replica.source) for replica in replicas} == {
        name: figures[:2] for name, figures in EXPECTED.items()
    }


def test_a_gateway_stays_one_when_another_span_of_its_batch_is_broken(collector, sql):
    body = encode(every_dialect(), PROTOBUF).replace(b"openai.chat", b"openai.cha\xff")

    collector.http.post("/v1/traces", content=body, headers={"Content-Type": PROTOBUF}).raise_for_status()

    assert {name: tuple(figures) for name, *figures in sql(STORED)}["proxy"] == EXPECTED["proxy"]


@pytest.mark.long
def test_json_that_is_forwarded_over_grpc_loses_no_field(collector, tmp_path, nvml):
    nested = {
        "kvlistValue": {"values": [{"key": "a", "value": {"arrayValue": {"values": [{"arrayValue": {}}]}}}]}
    }
    extras = {
        "attributes": [*attributes({"text": "kept"}), {"key": "nested", "value": nested}, {"key": "unset"}]
    }
    extras |= {"droppedAttributesCount": 1}
    link = {"traceId": "ab" * 16, "spanId": "cd" * 8, "traceState": "a=1", "flags": 1} | extras
    fields = {"traceState": "b=2", "flags": 257, "droppedEventsCount": 2, "droppedLinksCount": 3} | extras
    fields |= {
        "links": [link],
        "events": [event("retry", 0) | extras],
        "status": {"code": 2, "message": "no"},
    }
    scope_spans = {"scope": {"name": "app", "version": "1"} | extras, "schemaUrl": "https://example.com/1"}
    scope_spans["spans"] = [span(fields=fields)]
    sent = {
        "resourceSpans": [
            {"resource": extras, "schemaUrl": "https://example.com/2", "scopeSpans": [scope_spans]}
        ]
    }
    received, port = [], free_port()

    with (
        serve_grpc("127.0.0.1", port, lambda delivery: received.append(delivery.export) or ExportReply()),
        agent(tmp_path, collector.url, nvml, f"--forward-to=grpc://127.0.0.1:{port}") as program,
    ):
        post(agent_url(program), sent, JSON)
        eventually(lambda: received)

    assert received == [as_protobuf(sent)]
