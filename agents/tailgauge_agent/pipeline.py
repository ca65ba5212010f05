"""What `run` and `record` share: sample the node, receive and stamp spans, and hand both to a sink."""

import gzip
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from starlette.applications import Starlette
from starlette.routing import Route

from tailgauge_agent import serving
from tailgauge_agent.config import Config
from tailgauge_agent.credentials import environment_states_encryption
from tailgauge_agent.metrics import AgentMetrics, metrics_endpoint
from tailgauge_agent.origins import OwnOrigin
from tailgauge_agent.otlp.bodies import check_sendable
from tailgauge_agent.otlp.messages import Delivery, ExportReply, count_spans
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.otlp.over_http import traces_endpoint
from tailgauge_agent.protocol import build_batch
from tailgauge_agent.relay.forward import Forwarder
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.relay.spool import Kind
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.sampler import Sampler, repeating
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.taps.sglang import DecodeFolder

_BATCH_SECONDS = 5

Sink = Callable[[Kind, int, bytes], None]  # Takes so many spans or samples, serialized, or raises.


def packed(body: bytes) -> bytes:
    return gzip.compress(body, 1)


class Pipeline:
    def __init__(self, config: Config, sink: Sink) -> None:
        self.sampler = Sampler(config, Procfs())
        self._config, self._sink = config, sink
        self._stamper = Stamper(config.node, self.sampler.engines)
        encrypted_elsewhere = config.encrypted_elsewhere or environment_states_encryption()
        self._forwarder = Forwarder(config.forward_to, encrypted_elsewhere) if config.forward_to else None
        self._folder = DecodeFolder()
        self.metrics = AgentMetrics(self.sampler, self._stamper, self._forwarder)
        self.metrics.decode_steps = self._folder.steps

    @contextmanager
    def running(self, purpose: str) -> Iterator[None]:
        config = self._config
        with ExitStack() as stack:
            listener = stack.enter_context(serving.listen(config.host, config.port, "--port"))
            grpc_port = serving.release(serving.listen(config.host, config.grpc_port, "--grpc-port"))
            if self._forwarder:
                stack.enter_context(serving.background("forward", self._forwarder.run))
            stack.callback(self._flush_samples)
            stack.enter_context(self.sampler.running())
            stack.enter_context(repeating("batches", self._flush_samples, _BATCH_SECONDS))
            routes = [
                Route("/v1/traces", traces_endpoint(self._accept), methods=["POST"]),
                Route("/metrics", metrics_endpoint(self.metrics.registry)),
            ]
            mend = "start the agent with another --host"
            app = OwnOrigin(Starlette(routes=routes), [config.host], serving.is_exposed(listener), mend)
            stack.enter_context(serving.serve_http(app, listener))
            stack.enter_context(serve_grpc(config.host, grpc_port, self._accept))
            print(
                f"Agent on {config.node}, {purpose}\n"
                f"  {self._describe_gpus()}\n"
                f"  Point engines at grpc://{serving.authority(config.host, grpc_port)}"
                f" or http://{serving.authority(config.host, serving.port_of(listener))}/v1/traces",
                flush=True,
            )
            yield

    def _accept(self, delivery: Delivery) -> ExportReply:
        if count := count_spans(delivery.export):
            if self._forwarder:
                self._forwarder.offer(delivery)
            self._folder.fold(delivery.export)
            if kept := count_spans(delivery.export):
                self._stamper.stamp(delivery.export, delivery.peer)
                scrub(delivery.export)
                # Stamps may take it past a limit, and the engine must hear that while it still has the spans.
                check_sendable(body := delivery.export.SerializeToString())
                self._sink("traces", kept, body)
            self.metrics.spans.inc(count)
        return ExportReply()

    def _flush_samples(self) -> None:
        if readings := self.sampler.take_readings():
            batch = build_batch(self._config.node, self._config.gpu_interval_ms, readings)
            self._sink("samples", len(readings), json.dumps(batch, separators=(",", ":")).encode())

    def _describe_gpus(self) -> str:
        problems = "; ".join(self.sampler.gpus.problems)
        if count := len(self.sampler.gpus.devices):
            return f"Reading {count} GPU{'s' * (count > 1)} and the host. {problems}".strip()
        if self._config.dcgm_url:
            return f"Reading GPUs through dcgm-exporter only ({problems})."
        return f"No GPU to read ({problems}). Reporting the host only."
