"""Speed and size of the whole path, on simulated traffic: `.venv/bin/python benchmarks/pipeline.py`."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tailgauge.cli.importing import regrouped
from tailgauge.client import Client
from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.service.collector import run_collector
from tailgauge.simulator.engine import Conditions
from tailgauge.simulator.fleet import CHAT, LLAMA_8B
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.otlp.messages import Export, count_spans, set_attribute, spans_of

NODES = 6
SECONDS = 3600
START = 1_790_000_000


@contextmanager
def timed(what: str, count: int, unit: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds = time.perf_counter() - began
    print(f"{what}: {count:,} {unit} in {seconds:.2f} s, {count / seconds:,.0f} a second")


def simulate() -> tuple[list[Export], list[dict[str, Any]]]:
    exports, batches = [], []
    for number in range(NODES):
        node = Node(NodeSpec(f"node-{number}", "chat", LLAMA_8B, CHAT, lambda _: Conditions()), START)
        for until in range(START + 60, START + SECONDS + 1, 60):
            export, batch = node.advance(until)
            for span in spans_of(export.resource_spans[0]):  # Real spans have one, and it takes room.
                set_attribute(span, "gen_ai.request.id", f"chatcmpl-{span.trace_id.hex()}")
            exports.append(export)
            batches.append(batch)
    return [part for part in regrouped(exports) if isinstance(part, Export)], batches


def measure_collector(folder: Path, exports: list[Export], batches: list[dict[str, Any]]) -> None:
    spans = sum(map(count_spans, exports))
    samples = sum(len(series["time_unix_ms"]) for batch in batches for series in batch["series"])
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(stack.enter_context(embedded_postgres(folder)).url)))
        migrate(database)
        listener = serving.listen("127.0.0.1", 0, "")
        client = Client(f"http://127.0.0.1:{serving.port_of(listener)}")
        stack.enter_context(run_collector(database, listener, "127.0.0.1", 0))
        with timed("samples, HTTP to commit", samples, "samples"):
            for batch in batches:
                client.send_samples(batch)
        with timed("spans, HTTP to commit", spans, "spans"):
            for export in exports:
                client.send_spans(export)
        client.wait_for_analysis(timeout_seconds=120)
        queries.summary(database, PLAUSIBLE)  # The first also compiles its statements.
        with timed("summary from roll-ups", spans, "requests"):
            queries.summary(database, PLAUSIBLE)
        with database.transaction() as connection:

            def size_bytes(function: str, relation: str) -> int:
                query = f"SELECT sum({function}(relid)) FROM pg_partition_tree('{relation}')"
                return int(connection.exec_driver_sql(query).scalar_one())

            look_up = sum(
                size_bytes("pg_relation_size", index) for index in ("requests_by_trace", "requests_by_id")
            )
            requests, chunks = (
                size_bytes("pg_total_relation_size", table) for table in ("requests", "sample_chunks")
            )
        print(
            f"a request with its key: {(requests - look_up) / spans:.0f} bytes;"
            f" look-up by id: {look_up / spans:.0f} more"
        )
        print(f"a sample with its key: {chunks / samples:.0f} bytes")


if __name__ == "__main__":
    data = simulate()
    with tempfile.TemporaryDirectory() as scratch:
        measure_collector(Path(scratch), *data)
