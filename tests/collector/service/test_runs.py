import gzip
import json
import random

import pytest

from tailgauge.client import Client
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp import bodies
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, document, export, span


def benchmark(ttft, seed=0):
    """As `vllm bench serve --save-detailed` writes it."""
    chance = random.Random(seed)
    return json.dumps(
        {
            "date": "20260921-142000",
            "model_id": "llama",
            "ttfts": [ttft * chance.uniform(0.9, 1.1) for _ in range(200)],
            "itls": [[0.02] * 5] * 200,
            "input_lens": [100] * 200,
            "output_lens": [6] * 200,
            "errors": [""] * 200,
            "generated_texts": ["a private answer"] * 200,
        }
    ).encode()


@pytest.fixture
def client(pages):
    watch = pages(FIRST_TOKEN + "contractual = true", now=T0 + 600)
    return Client(str(watch.http.base_url))


def test_an_upload_is_judged_kept_once_without_its_texts_and_stays_out_of_the_fleet(client, sql):
    first = client.store_run("slow.json", benchmark(2.0))
    again = client.store_run("slow.json.gz", gzip.compress(benchmark(2.0)))

    assert again == first
    assert (first.requests, first.verdict, first.headline) == (200, "breached", "Objectives: 1 breached")
    assert client.run(first.id).figures.parts[0].side.token_gap_seconds.count == 1000
    assert "private" not in str(sql("SELECT * FROM runs"))
    assert client.catalog().deployments == []
    assert (client.delete_run(first.id), client.runs().runs) == (first, [])


def test_an_objective_of_another_deployment_does_not_judge_an_upload(pages):
    own = FIRST_TOKEN + "contractual = true"
    other = own.replace('name = "', 'deployment = "chat"\nname = "of chat, ')
    client = Client(str(pages(own + other, now=T0 + 600).http.base_url))

    assert client.store_run("slow.json", benchmark(2.0)).headline == "Objectives: 1 breached"


def test_runs_are_compared_with_each_other_and_with_a_deployment(client, service):
    slow, fast = (client.store_run("run.json", benchmark(ttft)).id for ttft in (2.0, 0.5))
    service.ingest.traces(export([span(T0 + n, ttft=1.0) for n in range(200)]))

    def change(b, period=""):
        [found] = client.comparison({"a": f"run:{slow}", "b": b, "b_period": period}).comparisons
        return found.differences[0].change, found.differences[0].finding

    assert change(f"run:{fast}:1") == (pytest.approx(0.25), "better")
    assert change("deployment:chat", "2026-09-21") == (pytest.approx(0.5, rel=0.02), "better")
    for operand, words in (
        ("run:99", "no run 99"),
        (f"run:{fast}:2", "no such part"),
        ("run:x", "neither a run"),
    ):
        with pytest.raises(BadPayloadError, match=words):
            change(operand)


def test_a_file_that_cannot_be_used_is_refused_with_the_reason(client, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 100_000)
    samples = {"version": 1, "node": "n", "interval_ms": 1000, "series": []}
    for content, words in (
        (b"", "my file is empty"),
        (b"hello", "expected OTLP traces"),
        (benchmark(1.0)[:900], "not valid JSON"),
        (json.dumps(samples).encode(), "holds no requests"),
        (gzip.compress(json.dumps(document([span()] * 500)).encode()), "a run may take 64 MiB, unpacked"),
    ):
        with pytest.raises(BadPayloadError, match=words):
            client.store_run("my file", content)

    assert client.runs().runs == []


def test_another_sites_form_cannot_upload(collector):
    response = collector.http.post(
        "/api/internal/runs?name=x", content=benchmark(1.0), headers={"Content-Type": "text/plain"}
    )

    assert response.status_code == 415
