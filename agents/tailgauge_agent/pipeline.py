"""What `run` and `record` share: sample the node, receive and stamp spans, and hand both to a sink."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.routing import Route

from tailgauge_agent import serving
from tailgauge_agent.config import Config
from tailgauge_agent.credentials import HOW_TO_STATE_ENCRYPTION, Credentials, environment_states_encryption
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.metrics import AgentMetrics, metrics_endpoint
from tailgauge_agent.origins import OwnOrigin
from tailgauge_agent.otlp.bodies import check_sendable
from tailgauge_agent.otlp.messages import Accept, Delivery, Export, ExportReply, Peer, Screen, count_spans
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.otlp.over_http import traces_endpoint
from tailgauge_agent.protocol import build_batch
from tailgauge_agent.relay.access import SenderGate
from tailgauge_agent.relay.forward import Forwarder
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.relay.spool import Kind
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.relay.turned_away import TurnedAway
from tailgauge_agent.sampler import Sampler, repeating
from tailgauge_agent.sources.connections import ConnectionOwners, LocalSender
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.taps.sglang import DecodeFolder

_BATCH_SECONDS = 5

Sink = Callable[[Kind, int, bytes], None]  # Takes so many spans or samples, serialized, or raises.


class Pipeline:
    def __init__(self, config: Config, sink: Sink, turned_away: TurnedAway | None = None) -> None:
        procfs = Procfs()
        self.sampler = Sampler(config, procfs)
        self._config, self._sink, self._turned_away = config, sink, turned_away
        self._stamper = Stamper(config.node, self.sampler.engines)
        self._encrypted_elsewhere = config.encrypted_elsewhere or environment_states_encryption()
        self._forwarder = (
            Forwarder(config.forward_to, self._encrypted_elsewhere) if config.forward_to else None
        )
        self._folder = DecodeFolder()
        engines, processes = self.sampler.engines, self.sampler.processes
        # Taps come first, as a script that starts a tap and then becomes the engine is the tap's parent.
        owners = ConnectionOwners(procfs, lambda: [*processes.taps.running, *engines.running()])
        token = _sender_token(config)
        self._gate = SenderGate(owners, engines, processes.wait_for_scan, token, config.sender_namespace)
        self.metrics = AgentMetrics(self.sampler, self._stamper, self._forwarder)
        self.metrics.decode_steps = self._folder.steps
        self.metrics.refused_calls = self._gate.refused_calls

    @contextmanager
    def running(self, purpose: str) -> Iterator[None]:
        config = self._config
        with ExitStack() as stack:
            listener = stack.enter_context(serving.listen(config.host, config.port, "--port"))
            grpc_port = serving.release(serving.listen(config.host, config.grpc_port, "--grpc-port"))
            # A pod with the host's network reaches loopback too, so off loopback no peer is trusted.
            is_exposed = serving.is_exposed(listener)
            if is_exposed and config.sender_token_file and not self._encrypted_elsewhere:
                raise TailgaugeError(
                    "the agent has no TLS, so the token of --sender-token-file would travel in clear text;"
                    f" send to the collector instead, or, {HOW_TO_STATE_ENCRYPTION}"
                )
            http_screen = self._screen_for(serving.port_of(listener)) if is_exposed else None
            grpc_screen = self._screen_for(grpc_port) if is_exposed else None
            if self._forwarder:
                stack.enter_context(serving.background("forward", self._forwarder.run))
            stack.callback(self._flush_samples)
            stack.enter_context(self.sampler.running())
            self._flush_samples()  # The collector needs this node's clock offset before its first span.
            stack.enter_context(repeating("batches", self._flush_samples, _BATCH_SECONDS))
            routes = [
                Route("/v1/traces", traces_endpoint(self._accept, screen=http_screen), methods=["POST"]),
                Route("/metrics", metrics_endpoint(self.metrics.registry)),
            ]
            mend = "start the agent with another --host"
            app = OwnOrigin(Starlette(routes=routes), [config.host], is_exposed, mend)
            stack.enter_context(serving.serve_http(app, listener))
            stack.enter_context(serve_grpc(config.host, grpc_port, self._accept, screen=grpc_screen))
            print(
                f"Agent on {config.node}, {purpose}\n"
                f"  {self._describe_gpus()}\n"
                f"  Point engines at grpc://{serving.authority(config.host, grpc_port)}"
                f" or http://{serving.authority(config.host, serving.port_of(listener))}/v1/traces",
                flush=True,
            )
            yield

    def _screen_for(self, port: int) -> Screen:
        def screen(authorization: str, peer: Peer | None) -> Accept:
            return partial(self._accept, sender=self._gate.identify(authorization, peer, port))

        return screen

    def _accept(self, delivery: Delivery, sender: LocalSender | None = None) -> ExportReply:
        """Without a `sender`, the spans may say anything of where they come from."""
        if count := count_spans(delivery.export):
            if sender:
                self._gate.check_claims(delivery.export, sender)
            if self._forwarder:
                self._forwarder.offer(delivery)
            self._folder.fold(delivery.export)
            if count_spans(delivery.export):
                if isinstance(sender, Engine):
                    self._stamper.stamp_from_engine(delivery.export, sender)
                else:
                    self._stamper.stamp(delivery.export, delivery.peer)
                self._store(delivery.export)
            self.metrics.spans.inc(count)
        return ExportReply()

    def _store(self, export: Export) -> None:
        scrub(export)
        try:
            # Stamps may take it past a limit, and the engine must hear that while it still has the spans.
            check_sendable(body := export.SerializeToString())
            self._sink("traces", count_spans(export), body)
        except TailgaugeError:
            if self._turned_away:
                self._turned_away.note_refused(export)
            raise
        if self._turned_away:
            self._turned_away.note_taken(export)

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


def _sender_token(config: Config) -> Credentials | None:
    try:
        return Credentials.given(config.sender_token_file) if config.sender_token_file else None
    except TailgaugeError as error:
        raise TailgaugeError(f"--sender-token-file: {error}") from None
