"""What token gaps cost: the vLLM plugin in the engine, and SGLang's step spans in the agent.

From the checkout: `.venv/bin/python benchmarks/token_gaps.py [SECONDS [SPANS_IN_AN_EXPORT]]`.
It exits with 1 if a target is missed.
"""

import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import grpc
import httpx
from agent_overhead import first_match, start, usage
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tailgauge_agent.otlp.messages import (
    Export,
    Span,
    set_attribute,
)
from tailgauge_agent.otlp.over_grpc import SERVICE
from tailgauge_agent.taps.sglang import SCOPE
from tailgauge_agent.taps.vllm_plugin import SWITCH_VARIABLE, TokenGapLogger

TARGET_STEP_PERCENT = 0.5
TARGET_SPANS_PER_SECOND = 20_000
STEP_SECONDS = 0.01
VLLM_BATCH = 256
STEPS_IN_A_REQUEST = 200


class Node(NamedTuple):
    pid: int
    address: str
    url: str
    collector: str

    def drain(self) -> None:
        with httpx.Client(trust_env=False) as client:
            deadline = time.monotonic() + 300
            while "tailgauge_agent_spool_bytes 0.0" not in client.get(f"{self.url}/metrics").text:
                assert time.monotonic() < deadline, "the spool does not empty"
                time.sleep(0.5)

    def check_gaps(self, deployment: str, expected: int) -> None:
        """Work that was skipped would look cheap, and work that was repeated would be wrong."""
        served = httpx.get(f"{self.collector}/api/v1/summary", trust_env=False, timeout=60).json()
        [gaps] = [one["token_gap_seconds"] for one in served["deployments"] if one["name"] == deployment]
        assert gaps["count"] == expected, f"{gaps['count']} of {expected} gaps arrived"


@contextmanager
def running_node() -> Iterator[Node]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        any_ports = ["--port=0", "--grpc-port=0"]
        up = [sys.executable, "-m", "tailgauge", "up", "--no-dashboard", f"--data-dir={folder}/data"]
        url = first_match(start(stack, [*up, *any_ports]), r"Collector +(\S+)")[1]
        run = [sys.executable, "-m", "tailgauge_agent", "run", f"--collector={url}"]
        agent = start(stack, [*run, f"--state-dir={folder}/agent", *any_ports])
        address, agent_url = first_match(agent, r"grpc://(\S+) or (\S+)/v1").groups()
        yield Node(agent.pid, address, agent_url, url)


def thread_seconds(threads: set[threading.Thread]) -> float:
    return sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident or 0)) for one in threads)


def time_plugin(node: Node, seconds: int) -> bool:
    before = set(threading.enumerate())
    provider = TracerProvider(resource=Resource({"service.name": "vllm"}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(node.address, insecure=True)))
    trace.set_tracer_provider(provider)
    os.environ[SWITCH_VARIABLE] = "1"
    tracing = SimpleNamespace(otlp_traces_endpoint=node.address)
    logger = TokenGapLogger(SimpleNamespace(observability_config=tracing, model_config=None))
    ours = set(threading.enumerate()) - before  # The plugin's thread, and the exporter's.
    steps, in_loop, began = round(seconds / STEP_SECONDS), 0.0, time.monotonic()
    for number in range(steps):
        time.sleep(max(began + number * STEP_SECONDS - time.monotonic(), 0))
        usual = random.gauss(STEP_SECONDS, 0.001)
        # Separate floats, as vLLM makes, and the slower case: some requests sat out a step.
        gaps = [usual * (1 if row % 64 else 2) for row in range(VLLM_BATCH)]
        stats = SimpleNamespace(
            inter_token_latencies_iter=gaps, time_to_first_tokens_iter=[], num_generation_tokens=len(gaps)
        )
        called = time.thread_time()
        logger.record(None, stats, mm_cache_stats=None, engine_idx=0)
        in_loop += time.thread_time() - called
    behind = thread_seconds(ours)
    logger.close()
    provider.shutdown()
    node.drain()
    node.check_gaps("vllm", steps * VLLM_BATCH)
    percent = 100 * (in_loop + behind) / steps / STEP_SECONDS
    print(
        f"vLLM plugin, batch {VLLM_BATCH}: {in_loop / steps * 1e6:.1f} us a step in the loop and"
        f" {behind / steps * 1e6:.1f} us in threads: {percent:.2f}% of 10 ms (target {TARGET_STEP_PERCENT}%)"
    )
    return percent < TARGET_STEP_PERCENT


def rank_exports(service: str, rank: int, batch: int, steps: int, start_ns: int, size: int) -> list[bytes]:
    spans, step_ns = [], round(STEP_SECONDS * 1e9)
    for number in range(steps):
        generation, decode_ct = divmod(number, STEPS_IN_A_REQUEST)
        at_ns = start_ns + number * step_ns + rank * 50_000
        for row in range(batch):
            request = 1 + generation * batch + row
            span = Span(
                name="decode_loop",
                trace_id=request.to_bytes(16),
                span_id=random.randbytes(8),
                parent_span_id=(request * 64 + rank).to_bytes(8),
                start_time_unix_nano=at_ns + row * 9000,
                end_time_unix_nano=at_ns + step_ns + row * 9000 - random.randrange(500_000),
            )
            set_attribute(span, "decode_ct", decode_ct)
            event = span.events.add(name="schedule", time_unix_nano=at_ns)
            event.attributes.add(key="bid").value.string_value = f"{number:08x}"
            event.attributes.add(key="batch_size").value.int_value = batch
            event.attributes.add(key="forward_mode").value.string_value = "decode"
            spans.append(span)
            if decode_ct == 0:
                for name in (f"Scheduler [TP {rank}] (host:1a2b3c4d | pid:1)", "prefill_waiting"):
                    spans.append(Span(name=name, trace_id=span.trace_id, span_id=random.randbytes(8)))
    bodies = []
    for at in range(0, len(spans), size):
        resource_spans = (export := Export()).resource_spans.add()
        set_attribute(resource_spans.resource, "service.name", service)
        scope_spans = resource_spans.scope_spans.add(spans=spans[at : at + size])
        scope_spans.scope.name = SCOPE
        bodies.append(export.SerializeToString())
    return bodies


def send(address: str, bodies: list[bytes], seconds: float) -> None:
    """As an exporter does: one batch at a time, over a connection of its own."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{SERVICE}/Export")
        began = time.monotonic()
        for number, body in enumerate(bodies):
            time.sleep(max(began + seconds * number / len(bodies) - time.monotonic(), 0))
            export(body, timeout=30)


def time_folding(node: Node, seconds: int, ranks: int, size: int) -> bool:
    batch, steps = round(TARGET_SPANS_PER_SECOND * STEP_SECONDS / ranks), round(seconds / STEP_SECONDS)
    start_ns = time.time_ns() - (seconds + 1) * 10**9
    exports = [rank_exports(f"sglang-{ranks}", rank, batch, steps, start_ns, size) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as senders:
        (cpu_before, _), began = usage(node.pid), time.monotonic()
        list(senders.map(lambda bodies: send(node.address, bodies, seconds), exports))
        received = time.monotonic() - began
        node.drain()
        (cpu_after, resident_bytes), delivered = usage(node.pid), time.monotonic() - began
    node.check_gaps(f"sglang-{ranks}", batch * steps)
    spans = batch * steps * ranks
    print(
        f"SGLang, ranks {ranks}, batch {batch}: {spans / received:,.0f} step spans/s acknowledged"
        f" (offered {TARGET_SPANS_PER_SECOND:,}), all passed on {delivered - received:.1f} s later,"
        f" {(cpu_after - cpu_before) / spans * 1e6:.0f} us of the agent's CPU a span,"
        f" {resident_bytes / 1e6:.0f} MB"
    )
    return received < seconds * 1.02 and delivered < received + 2


def main(seconds: int = 20, spans_in_an_export: int = 64) -> bool:
    with running_node() as node:
        results = [time_plugin(node, seconds)]
        results += [time_folding(node, seconds, ranks, spans_in_an_export) for ranks in (8, 1)]
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
