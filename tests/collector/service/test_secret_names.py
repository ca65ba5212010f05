"""No password or query string in a name reaches any table."""

import json

from tailgauge.cli.importing import send_payloads
from tailgauge.client import Client
from tailgauge.readers.files import read_file
from tests.support.payloads import T0, at, batch, document, other_span, series, span

URL, REDACTED = "https://ann:hunter2@llm.example/m?key=hunter2", "https://llm.example/m"
RESOURCE_KEYS = ("service.name", "host.name", "tailgauge.replica", "tailgauge.model", "tailgauge.source")
SPAN_KEYS = ("gen_ai.request.model", "tailgauge.tenant", "gen_ai.request.id", "gen_ai.response.id")


def tables_with(sql, text):
    names = sql(
        """SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace
        AND relkind IN ('r', 'p') AND NOT relispartition"""
    )
    return {name for (name,) in names if sql(f"SELECT 1 FROM {name} AS row WHERE row::text LIKE '%{text}%'")}


def test_names_in_spans_and_samples_are_stored_without_their_secrets(collector, sql):
    named = dict.fromkeys(SPAN_KEYS, URL)
    triton = other_span("InferRequest", {})
    spans = [
        *(span(T0 + n, named) for n in range(40)),  # Enough to be read in bulk.
        other_span("chat m", named | {"gen_ai.operation.name": "chat", "error.type": URL}),
        other_span("tailgauge.request", named),
        other_span("llm", {"triton.model_name": URL, "triton.request_id": URL}, within=triton),
        span(fields={"endTimeUnixNano": "1"}, extra=named),
        triton,
    ]
    samples = batch(
        series("engine", URL, [0], {"deployment": URL, "model": URL}, requests_running=1), node=URL
    )

    collector.http.post(
        "/v1/traces", json=document(spans, dict.fromkeys(RESOURCE_KEYS, URL))
    ).raise_for_status()
    collector.http.post("/v1/samples", json=samples).raise_for_status()
    collector.work()

    assert tables_with(sql, "hunter2") == set()
    assert tables_with(sql, REDACTED) >= {"replicas", "cohorts", "requests", "series", "stages"}
    assert [row["name"] for row in collector.summary(deployment=URL)["deployments"]] == [REDACTED]


def test_names_in_imported_and_uploaded_files_are_stored_without_their_secrets(collector, sql, tmp_path):
    rows = [f"{at(n)},200,400,11,{URL},{URL},{URL},{URL}" for n in range(5)]
    table = tmp_path / "requests.csv"
    table.write_text(
        "\n".join(["start_time,ttft_ms,e2e_ms,output_tokens,model,tenant,request_id,deployment", *rows])
    )
    spans = json.dumps(document([span()], {"service.name": URL}))

    send_payloads(Client(collector.url), read_file(table))
    for content in (table.read_text(), spans):
        headers = {"Content-Type": "application/octet-stream"}
        collector.http.post("/api/internal/runs?name=a", content=content, headers=headers).raise_for_status()

    assert tables_with(sql, "hunter2") == set()
    assert tables_with(sql, REDACTED) >= {"replicas", "cohorts", "requests", "runs"}
