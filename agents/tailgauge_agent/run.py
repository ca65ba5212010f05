"""`tailgauge-agent run`: wires the sources, receivers, spool and sender together."""

import gzip
import json
import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.routing import Route

from tailgauge_agent import serving
from tailgauge_agent.metrics import AgentMetrics, metrics_endpoint
from tailgauge_agent.otlp.messages import Export, ExportReply, count_spans
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.otlp.over_http import traces_endpoint
from tailgauge_agent.protocol import build_batch
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.sampler import GPU_INTERVAL_MS, Sampler, repeat
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.urls import collector_session, shown_url

_BATCH_SECONDS = 2
_SEND_TIMEOUT_SECONDS = 30
_NVML_START_SECONDS = 10


def run_agent(collector_url: str, node: str, state_dir: Path, host: str, port: int, grpc_port: int) -> None:
    with serving.until_stopped("tailgauge-agent"), ExitStack() as stack:
        session = stack.enter_context(collector_session(collector_url, _SEND_TIMEOUT_SECONDS))
        listener = stack.enter_context(serving.listen(host, port, "--port"))
        grpc_port = serving.release(serving.listen(host, grpc_port, "--grpc-port"))
        stack.enter_context(serving.own_folder(state_dir, "--state-dir"))
        spool = stack.enter_context(closing(Spool(state_dir / "spool.sqlite")))

        procfs = Procfs()
        engines = Engines(procfs, node)
        sampler, stamper, sender = Sampler(procfs, engines), Stamper(node, engines), Sender(spool, session)
        metrics = AgentMetrics(sampler, spool, sender)

        def spool_samples() -> None:
            if readings := sampler.take_readings():
                batch = build_batch(node, GPU_INTERVAL_MS, readings)
                spool.put("samples", gzip.compress(json.dumps(batch).encode()))

        def accept(export: Export) -> ExportReply:
            if count := count_spans(export):
                stamper.stamp(export)
                scrub(export)
                spool.put("traces", gzip.compress(export.SerializeToString(), 1))
                metrics.spans.inc(count)
            return ExportReply()

        stack.enter_context(serving.background("sender", sender.run))
        stack.enter_context(serving.background("batches", partial(repeat, spool_samples, _BATCH_SECONDS)))
        stack.enter_context(serving.background("gpus", sampler.run_gpus))
        # Engines and their GPUs must be known before the first span is stamped.
        sampler.gpus_tried.wait(_NVML_START_SECONDS)
        sampler.read_host()
        stack.enter_context(serving.background("host", sampler.run_host))

        routes = [
            Route("/v1/traces", traces_endpoint(accept), methods=["POST"]),
            Route("/metrics", metrics_endpoint(metrics.registry)),
        ]
        stack.enter_context(serving.serve_http(Starlette(routes=routes), listener))
        stack.enter_context(serve_grpc(host, grpc_port, accept))
        print(
            f"Agent on {node}, sending to {shown_url(session)}\n"
            f"  {_describe_gpus(sampler)}\n"
            f"  Point engines at grpc://{serving.authority(host, grpc_port)}"
            f" or http://{serving.authority(host, serving.port_of(listener))}/v1/traces",
            flush=True,
        )
        while True:
            signal.pause()


def _describe_gpus(sampler: Sampler) -> str:
    problems = "; ".join(sampler.gpus.problems)
    if count := len(sampler.gpus.devices):
        return f"Reading {count} GPU{'s' * (count > 1)} and the host. {problems}".strip()
    return f"No GPU to read ({problems or 'NVML has not answered yet'}). Reporting the host only."
