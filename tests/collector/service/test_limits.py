"""Each refusal names its limit, and what is within the limits is kept."""

import gzip
import json
import socket
from contextlib import closing

import grpc
import pytest

from tailgauge.model.names import MAX_NAME_CHARACTERS
from tailgauge.model.retention import MOST_HELD_AT_ONCE
from tailgauge.readers import uploads
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.store import series_room
from tailgauge_agent.otlp import limits
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tests.collector.service.test_api_fuzz import BODIES
from tests.collector.service.test_ingest import call_grpc
from tests.collector.service.test_runs import benchmark
from tests.support.payloads import at, batch, document, export, read_spans, series, span
from tests.support.wire import field, of_spans

JSON = {"Content-Type": "application/json"}
UPLOAD = {"Content-Type": "application/octet-stream"}


def test_every_route_with_a_body_names_its_limits(collector):
    def refusal(path, content):
        response = collector.http.post(path, content=content, headers=JSON)
        return response.status_code, response.json().get("error") or response.json()["message"]

    for path in [*BODIES, "/v1/traces", "/v1/samples"]:
        assert refusal(path, b"[" * 300) == (400, "the JSON is nested too deeply; the limit is 256 levels")
        assert refusal(path, b"9" * 5000) == (400, "a number in the JSON is over the limit of 4,300 digits")
        assert refusal(path, b'{"\xff": "\x00"}')[0] == 400
    for path, content, limit in (
        ("/api/v1/silences", iter([b" " * 2**20] * 9), "8 MiB"),  # Its length is not declared.
        ("/api/v1/holds", json.dumps({"holds": [0] * 100_000}), "100,000 values"),
        ("/v1/traces", b"[" + b"0," * 3_000_000, "3,000,000 values"),
        ("/v1/samples", json.dumps(batch(*[0] * 20_001)), "20,000 series"),
        (
            "/v1/samples",
            json.dumps(batch(*[series("host", str(n), range(0, 1010, 10)) for n in range(1000)])),
            "100,000 stretches of 10 s in all its series",
        ),
    ):
        assert refusal(path, content) == (413, f"the body is over the limit of {limit}; send less at a time")
    assert refusal("/api/v1/reports?" + "x" * 2**14, b"") == (414, "the address is over the limit of 16 KiB")

    with pytest.raises(grpc.RpcError) as over_grpc:
        call_grpc(collector, of_spans(field(2, b"") * 100_001))
    assert over_grpc.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "100,000 spans" in over_grpc.value.details()

    for path in ("/v1/traces", "/v1/samples", "/api/internal/runs?name=a", "/api/internal/notes"):
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {UPLOAD['Content-Type']}\r\n"
        with socket.create_connection(("127.0.0.1", collector.http.base_url.port), 30) as connection:
            connection.sendall(f"{head}Content-Length: {2**26 + 1}\r\n\r\n".encode())  # No body follows.
            assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.long
def test_the_longest_list_of_holds_is_within_the_limits(collector):
    hold = {"kind": "requests", "start": at(0), "end": at(60)}
    holds = [hold | {"name": str(n).ljust(MAX_NAME_CHARACTERS, "é")} for n in range(MOST_HELD_AT_ONCE)]

    assert collector.http.post("/api/v1/holds", json={"holds": holds}).json() == {"taken": MOST_HELD_AT_ONCE}


def test_an_upload_names_its_limits(collector, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOADED_SPANS", 199)
    monkeypatch.setattr(uploads, "MAX_UNREADABLE_RECORDS", 5)

    for content, status, words in (
        (gzip.compress(gzip.compress(benchmark(1))), 400, "compressed twice"),
        (b"[" + b"," * 10_000_000, 413, "limit of 10,000,000 values"),
        (benchmark(1), 413, "limit of 199 spans"),
        (json.dumps(document([0] * 500_001)), 413, "limit of 500,000 spans"),
        (of_spans(field(2, b"") * 100_001), 413, "limit of 100,000 spans"),
        (b"ttft_ms,e2e_ms\n" + b"1,2\n" * 200, 413, "limit of 199 rows"),
        (b"{}\n" * 6, 413, "limit of 5 unreadable records (as a line 6: "),
    ):
        response = collector.http.post("/api/internal/runs?name=a", content=content, headers=UPLOAD)
        assert (response.status_code, words in response.json()["error"]) == (status, True), words


def test_batches_that_are_too_large_once_joined_leave_the_spool_singly(collector, tmp_path, monkeypatch, sql):
    monkeypatch.setattr(limits, "MAX_SPANS", 3)
    with closing(Spool(tmp_path / "spool", 10**6)) as spool:
        for count in (2, 4, 2, 2):
            spool.put(
                "traces", count, gzip.compress(export([span() for _ in range(count)]).SerializeToString())
            )

        sent = [Sender(spool, collector.http).send_one() for _ in range(5)]

        assert (sent[-1], spool.dropped) == (False, {("traces", "refused"): 4})
    assert sql("SELECT count(*) FROM requests") == [(6,)]


def test_past_a_limit_on_series_the_known_ones_go_on_even_after_a_restart(database, monkeypatch):
    for name, most in {"MOST_NODES": 2, "MOST_SERIES_OF_A_NODE": 2, "MOST_SERIES": 3}.items():
        monkeypatch.setattr(series_room, name, most)

    for second in (1, 2):
        ingest = Ingest(database, Metrics())
        for node, ids, stored, limit in (
            ("a", "123", 2, "2 series on one node"),
            ("b", "12", 1, "3 series"),
            ("c", "1", 0, "2 nodes"),
        ):
            reply = ingest.samples(
                batch(*(series("gpu", one, [second], power_watts=9) for one in ids), node=node)
            )
            assert (reply.stored, reply.rejected) == (stored, 1)
            assert f"past the limit of {limit}'" in reply.problems[0]


def test_series_without_recent_samples_and_a_flood_of_processes_leave_room_for_a_gpu(database, monkeypatch):
    monkeypatch.setattr(series_room, "MOST_NODES", 1)
    monkeypatch.setattr(series_room, "MOST_SERIES_OF_A_NODE", 10)
    Ingest(database, Metrics()).samples(batch(series("gpu", "1", [0], power_watts=9), node="retired"))
    later = [2 * 86400]
    processes = [series("process", str(pid), later, cpu_cores=1) for pid in range(20)]

    reply = Ingest(database, Metrics()).samples(batch(*processes, series("gpu", "z", later, power_watts=9)))

    assert (reply.stored, reply.rejected) == (10, 11)
    assert "gpu z" not in reply.problems[0]


def test_long_names_are_cut_and_stay_apart_and_a_list_of_gpus_is_cut():
    gpus = " ".join(f"GPU-{n}" for n in range(1025))
    sent = (export([span()], {"service.name": "x" * 9000 + end, "tailgauge.gpus": gpus}) for end in "ab")

    one, other = read_spans(*sent).requests().replicas.values()

    assert one.deployment != other.deployment
    assert (len(one.deployment), len(one.gpus)) == (MAX_NAME_CHARACTERS, 1024)
