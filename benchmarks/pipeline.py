"""Speed and size of the whole path, on simulated traffic: `.venv/bin/python benchmarks/pipeline.py`."""

import json
import subprocess
import sys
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


def measure_analyze(folder: Path, exports: list[Export], batches: list[dict[str, Any]]) -> None:
    bodies = (export.SerializeToString() for export in exports)
    (folder / "spans").write_bytes(b"".join(len(body).to_bytes(4) + body for body in bodies))
    (folder / "samples").write_text("\n".join(map(json.dumps, batches)))
    command = [sys.executable, "-m", "tailgauge", "analyze", str(folder / "spans"), str(folder / "samples")]
    with timed("analyze, start-up included", sum(map(count_spans, exports)), "requests"):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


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
        with timed("summary from roll-ups", spans, "requests"):
            queries.summary(database, PLAUSIBLE)
        with database.transaction() as connection:
            for table, count, unit in (("requests", spans, "request"), ("sample_chunks", samples, "sample")):
                query = f"SELECT sum(pg_total_relation_size(relid)) FROM pg_partition_tree('{table}')"
                size_bytes = connection.exec_driver_sql(query).scalar_one()
                print(f"{table}, with its key: {size_bytes / count:.0f} bytes a {unit}")


if __name__ == "__main__":
    data = simulate()
    with tempfile.TemporaryDirectory() as scratch:
        measure_analyze(Path(scratch), *data)
        measure_collector(Path(scratch), *data)
