import gzip
import json
import math

import grpc
import pytest
from google.rpc import status_pb2
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tailgauge_agent.otlp.messages import ExportReply
from tailgauge_agent.otlp.over_grpc import SERVICE
from tests.support.exporters import sdk_spans
from tests.support.payloads import T0, batch, document, export, series, span

PROTOBUF = {"Content-Type": "application/x-protobuf"}
JSON = {"Content-Type": "application/json; charset=utf-8"}
EXPORTERS = {
    "grpc": lambda collector: GrpcExporter(collector.grpc, insecure=True),
    "grpc, gzip": lambda collector: GrpcExporter(
        collector.grpc, insecure=True, compression=grpc.Compression.Gzip
    ),
    "http": lambda collector: HttpExporter(f"{collector.url}/v1/traces"),
    "http, gzip": lambda collector: HttpExporter(f"{collector.url}/v1/traces", compression=Compression.Gzip),
    "http, deflate": lambda collector: HttpExporter(
        f"{collector.url}/v1/traces", compression=Compression.Deflate
    ),
}


def post_json(collector, spans, resource=None):
    return collector.http.post("/v1/traces", content=json.dumps(document(spans, resource)), headers=JSON)


def call_grpc(collector, body):
    with grpc.insecure_channel(collector.grpc) as channel:
        return ExportReply.FromString(channel.unary_unary(f"/{SERVICE}/Export")(body, timeout=60))


@pytest.mark.parametrize("transport", EXPORTERS)
def test_real_exporters_are_acknowledged_after_commit_and_a_replay_changes_nothing(collector, transport):
    exporter, spans = EXPORTERS[transport](collector), sdk_spans(4)

    assert exporter.export(spans) is SpanExportResult.SUCCESS
    first = collector.summary()
    assert exporter.export(spans) is SpanExportResult.SUCCESS

    assert first["deployments"][0]["requests"] == 4
    assert first["deployments"][0]["tpot_seconds"]["p50"] == pytest.approx(0.02)
    assert collector.summary() == first


def test_gzipped_json_is_answered_in_json_with_no_partial_success(collector):
    body = gzip.compress(json.dumps(document([span()])).encode())

    response = collector.http.post("/v1/traces", content=body, headers=JSON | {"Content-Encoding": "gzip"})

    assert (response.status_code, response.headers["content-type"], response.json()) == (
        200,
        "application/json",
        {},
    )
    assert collector.summary()["deployments"][0]["requests"] == 1


@pytest.mark.parametrize(("body", "headers"), [(b"", PROTOBUF), (b"{}", JSON)])
def test_an_empty_request_succeeds(collector, body, headers):
    assert collector.http.post("/v1/traces", content=body, headers=headers).status_code == 200


def test_a_bad_span_is_counted_and_named_and_its_batch_is_kept(collector):
    bad = span(fields={"traceId": "not hex"})
    spans = [span(), bad, span(fields={"name": "Load model", "attributes": []})]

    over_http = post_json(collector, spans).json()["partialSuccess"]
    over_grpc = call_grpc(collector, export(spans).SerializeToString()).partial_success

    assert (over_http["rejectedSpans"], over_grpc.rejected_spans) == ("1", 1)
    assert bad["spanId"] in over_http["errorMessage"] == over_grpc.error_message
    summary = collector.summary()
    assert summary["deployments"][0]["requests"] == 1
    assert summary["skipped"] == {
        "not an inference span": 1,
        "unreadable span, or no valid trace and span id": 1,
    }
    metrics = collector.http.get("/metrics").text
    for result, count in {"stored": 1, "duplicate": 1, "rejected": 2, "ignored": 2}.items():
        assert f'tailgauge_spans_total{{result="{result}"}} {count}.0' in metrics


def test_an_impossible_field_is_a_warning_and_is_stored_as_null(collector, sql):
    reply = post_json(collector, [span(extra={"gen_ai.latency.time_to_first_token": math.nan})]).json()

    assert "rejectedSpans" not in reply["partialSuccess"]
    assert "time_to_first_token" in reply["partialSuccess"]["errorMessage"]
    assert sql("SELECT ttft_seconds, output_tokens FROM requests") == [(None, 11)]


@pytest.mark.parametrize(
    "name",
    ["'; DROP TABLE requests; --", "100%s {x} :y", "模型", "a\x00b", "\ud800", "x" * 9000],
    ids=range(6),
)
def test_any_name_can_be_stored(collector, name):
    extra = {"gen_ai.request.id": name, "tailgauge.tenant": name, "gen_ai.latency.time_in_queue": 1e-300}
    assert (
        post_json(collector, [span(extra=extra)], {"service.name": name, "tailgauge.gpus": name}).json() == {}
    )
    samples = batch(
        series("process", name, [1], {"name": name, "deployment": name}, cpu_cores=1e-40), node=name
    )
    assert collector.http.post("/v1/samples", content=json.dumps(samples)).json()["stored"] == 1
    collector.work()

    [deployment] = collector.summary()["deployments"]
    assert deployment["name"] == name or not name.isprintable() or len(name) > 256


def test_prompts_and_outputs_are_stored_nowhere(collector, sql):
    post_json(
        collector,
        [span(extra={"gen_ai.prompt": "tell-tale", "output.value": "tell-tale"})],
        {"note": "tell-tale"},
    )
    collector.work()

    dumped = [
        sql(f"SELECT t::text FROM {name} t")
        for (name,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    ]
    assert "chat" in str(dumped)
    assert "tell-tale" not in str(dumped)


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"\xff\xff\xff", PROTOBUF, 400, "not an OTLP"),
        (b"plain", PROTOBUF | {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (b"", PROTOBUF | {"Content-Encoding": "br"}, 415, "use gzip"),
        (b"", {"Content-Type": "text/plain"}, 415, "Content-Type must be"),
        (gzip.compress(bytes(65 * 2**20), 1), PROTOBUF | {"Content-Encoding": "gzip"}, 413, "64 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_body_gets_an_rpc_status_that_names_the_cause(collector, body, headers, status, words):
    response = collector.http.post("/v1/traces", content=body, headers=headers)

    assert response.status_code == status
    assert words in status_pb2.Status.FromString(response.content).message


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"resourceSpans": 3}'])
def test_bad_json_is_refused_in_json(collector, body):
    response = collector.http.post("/v1/traces", content=body, headers=JSON)

    assert (response.status_code, response.json()["code"]) == (400, 3)


def test_bad_bytes_over_grpc_are_an_invalid_argument(collector):
    with pytest.raises(grpc.RpcError) as refusal:
        call_grpc(collector, b"\xff\xff\xff")

    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_grpc_takes_more_than_its_default_4_mib(collector):
    call_grpc(collector, export([span(extra={"padding": "x" * 5 * 2**20})]).SerializeToString())

    assert collector.summary()["deployments"][0]["requests"] == 1


def test_samples_may_be_gzipped_and_a_bad_batch_is_named(collector):
    good = json.dumps(batch(series("host", "host", [1, 2], cpu_busy_ratio=0.5))).encode()

    stored = collector.http.post(
        "/v1/samples", content=gzip.compress(good), headers={"Content-Encoding": "gzip"}
    )
    refused = collector.http.post("/v1/samples", json=batch() | {"version": 2})

    assert stored.json() == {"stored": 2, "duplicates": 0, "rejected": 0, "problems": []}
    assert refused.status_code == 400
    assert "version" in refused.json()["error"]


def test_without_its_database_it_says_503_and_then_recovers(collector, admin, database_name):
    spans, samples = [span(T0)], batch(series("host", "host", [1], cpu_busy_ratio=0.5))
    admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
    admin.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [database_name]
    )

    refusals = [post_json(collector, spans), collector.http.post("/v1/samples", json=samples)]
    refusals += map(collector.http.get, ["/readyz", "/api/v1/summary"])
    with pytest.raises(grpc.RpcError) as refusal:
        call_grpc(collector, export(spans).SerializeToString())

    assert [(one.status_code, one.headers["retry-after"]) for one in refusals] == [(503, "1")] * 4
    assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
    assert collector.http.get("/healthz").status_code == 200
    admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS true")
    assert post_json(collector, spans).status_code == collector.http.get("/readyz").status_code == 200
    assert collector.summary()["deployments"][0]["requests"] == 1


def test_a_failure_halfway_stores_nothing_so_that_the_retry_counts(collector, sql):
    spans = [span()]
    sql("ALTER TABLE rollups_pending ADD CONSTRAINT broken CHECK (false)")
    assert post_json(collector, spans).status_code == 503
    sql("ALTER TABLE rollups_pending DROP CONSTRAINT broken")

    assert post_json(collector, spans).status_code == 200
    assert sql("SELECT sum(requests) FROM rollups_pending") == [(1,)]


def test_a_locked_table_gets_503_instead_of_a_hang(collector, sql):
    assert post_json(collector, [span()]).status_code == 200
    sql("BEGIN; LOCK TABLE requests IN SHARE MODE")

    response = post_json(collector, [span()])

    assert response.status_code == 503
    assert "lock timeout" in response.json()["message"]
