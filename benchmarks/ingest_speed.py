"""Spans a second from a sender to their commit, beside bare COPY. `scale.py` runs it."""

import base64
import itertools
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc
import numpy as np
import psycopg
from google.protobuf import json_format
from loading import Collector, Template, collector

from tailgauge.readers.spans import SpanReader
from tailgauge.simulator.conditions import CALM
from tailgauge.simulator.fleet import CHAT, LLAMA_8B, TENANTS
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge.store import tables
from tailgauge.store.arrivals import columns_to_store
from tailgauge.store.bulk import encoded
from tailgauge_agent.otlp.messages import Export, set_attribute
from tailgauge_agent.otlp.over_grpc import SERVICE
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF

REPLICAS = 100
SENDERS = 4
_MOST_CATCHING_UP_SECONDS = 600
_SPREAD_NS = 4 * 10**9  # A batch's spans ended over so long.


def templates(size: int) -> list[Template]:
    spec = NodeSpec("node", "chat", LLAMA_8B, replace(CHAT, requests_per_second=6), lambda _: CALM)
    start = int(time.time())
    export, _ = Node(replace(spec, tenants=TENANTS, request_ids=True), start).advance(start + size // 5 + 20)
    [part] = export.resource_spans
    del part.scope_spans[0].spans[size:]
    part.scope_spans[0].scope.name = "vllm.llm_engine"
    made = []
    for number in range(REPLICAS):
        for key in ("host.name", "tailgauge.replica", "tailgauge.gpus"):
            set_attribute(part.resource, key, f"node-{number:02}")
        set_attribute(part.resource, "service.name", f"model-{number % 20}")
        made.append(Template(export))
    return made


def just_ended(template: Template) -> bytes:
    return template.fresh(time.time_ns() - np.linspace(_SPREAD_NS, 0, template.count).astype(np.int64))


def sustain(target: Collector, title: str, seconds: float, send: Callable[[int], int]) -> float:
    """`send` is given a batch's number, and says how many spans were acknowledged."""
    numbers, began, done = itertools.count(), time.monotonic(), list[tuple[float, int]]()
    rows_before, cpu_before = target.metric('tailgauge_spans_total{result="stored"}'), target.cpu_seconds

    def keep_sending(_: int) -> None:
        while time.monotonic() < began + seconds:
            spans = send(next(numbers))
            done.append((time.monotonic() - began, spans))

    began = time.monotonic()
    with ThreadPoolExecutor(SENDERS) as threads:
        list(threads.map(keep_sending, range(SENDERS)))
    times, counts = np.array(done).T
    assert target.metric('tailgauge_spans_total{result="stored"}') - rows_before == counts.sum()
    worst = np.bincount((times // 10).astype(int), counts)[: int(seconds // 10)].min() / 10
    rate, cpu_us = counts.sum() / times.max(), (target.cpu_seconds - cpu_before) / counts.sum() * 1e6
    print(
        f"{title}: {rate:,.0f} spans/s for {times.max():.0f} s, and {worst:,.0f} in the slowest 10 s;"
        f" {cpu_us:.0f} µs of the collector's CPU each",
        flush=True,
    )
    return float(rate)


def over_http(target: Collector, batches: list[Template]) -> Callable[[int], int]:
    def send(number: int) -> int:
        target.post("/v1/traces", just_ended(batch := batches[number % REPLICAS]), PROTOBUF)
        return batch.count

    return send


def over_grpc(channel: grpc.Channel, batches: list[Template]) -> Callable[[int], int]:
    export: Any = channel.unary_unary(f"/{SERVICE}/Export")

    def send(number: int) -> int:
        export(just_ended(batch := batches[number % REPLICAS]), timeout=60)
        return batch.count

    return send


def as_json(target: Collector, batch: Template) -> Callable[[int], int]:
    document = json_format.MessageToDict(Export.FromString(just_ended(batch)), use_integers_for_enums=True)
    for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        span["traceId"] = "########" + base64.b64decode(span["traceId"]).hex()[8:]
        span["spanId"] = base64.b64decode(span["spanId"]).hex()
    body = json.dumps(document, separators=(",", ":")).encode()

    def send(number: int) -> int:
        target.post("/v1/traces", body.replace(b"########", b"%08x" % (number * 2654435761 % 2**32)), JSON)
        return batch.count

    return send


def bare_copy(target: Collector, batches: list[Template], count: int) -> float:
    """The same rows, encoded beforehand, into a table with the same indexes, with nothing else to do."""
    contents = []
    for number in range(count // batches[0].count):
        reader = SpanReader()
        reader.read(Export.FromString(just_ended(batches[number % REPLICAS])))
        contents.append(encoded(tables.requests, columns_to_store(reader.arrivals())))
    target.sql("CREATE TABLE bare (LIKE requests INCLUDING ALL)")

    def copy_share(first: int) -> None:
        with psycopg.connect(target.database_url, autocommit=True) as connection:
            for names, content in contents[first::SENDERS]:
                with connection.cursor().copy(f"COPY bare ({names}) FROM STDIN (FORMAT binary)") as copy:
                    copy.write(content)

    began = time.monotonic()
    with ThreadPoolExecutor(SENDERS) as threads:
        list(threads.map(copy_share, range(SENDERS)))
    rate = count / (time.monotonic() - began)
    target.sql("DROP TABLE bare")
    return rate


def seconds_to_catch_up(target: Collector) -> float:
    began = time.monotonic()
    queues = " OR ".join(f"EXISTS (TABLE {one})" for one in ("rollups_pending", "analysis_queue"))
    while target.sql(f"SELECT {queues} OR EXISTS (SELECT FROM count_queue WHERE node IS NULL)")[0][0]:
        assert time.monotonic() < began + _MOST_CATCHING_UP_SECONDS, "the background work does not catch up"
        time.sleep(1)
    return time.monotonic() - began


def main(seconds: float = 60) -> None:
    large = templates(2000)
    with collector() as target:
        bare = bare_copy(target, large, 1_000_000)
        rate = sustain(target, "HTTP, batches of 2,000", seconds, over_http(target, large))
        analyses = target.metric('tailgauge_analyses_total{result="done"}')
        print(f"  Bare binary COPY: {bare:,.0f} rows/s, of which that is {rate / bare:.0%}.")
        print(f"  Meanwhile {analyses:.0f} analyses ran. Peak memory: {target.peak_megabytes:.0f} MB.")
        print(
            f"  Counting and analysis had caught up {seconds_to_catch_up(target):.0f} s after the last batch."
        )
    with collector() as target:
        sustain(target, "HTTP, batches of 512", seconds / 2, over_http(target, templates(512)))
    with collector() as target, grpc.insecure_channel(f"127.0.0.1:{target.grpc_port}") as channel:
        sustain(target, "gRPC, batches of 2,000", seconds / 2, over_grpc(channel, large))
    with collector() as target:
        sustain(target, "JSON, batches of 2,000", seconds / 2, as_json(target, large[0]))
