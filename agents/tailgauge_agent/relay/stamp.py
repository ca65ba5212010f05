"""Writes the node, GPUs and replica on the spans that pass through."""

import logging
from collections.abc import Mapping

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import (
    Export,
    Peer,
    ResourceSpans,
    Scalar,
    first_text,
    remove_attribute,
    scalars,
    set_attribute,
    spans_of,
)
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.engine_kinds import SGLANG, TENSORRT, TRITON, VLLM, Kind
from tailgauge_agent.sources.engines import Binding, Clues, Engines, UnboundError
from tailgauge_agent.taps.sglang import THREAD_MARK

log = logging.getLogger(__name__)

_PID_KEYS = ("vllm.process_id", "process.pid")
_POD_KEYS = {protocol.POD_KEY: "pod", protocol.POD_UID_KEY: "pod_uid", protocol.NAMESPACE_KEY: "namespace"}
_MAX_WARNINGS = 100


class Stamper:
    def __init__(self, node: str, engines: Engines) -> None:
        self.unbound_spans = 0
        self._node = node
        self._engines = engines
        self._warned: set[str] = set()

    def stamp(self, export: Export, peer: Peer | None = None) -> None:
        for resource_spans in export.resource_spans:
            # In a container host.name is the pod's name, under which no samples are filed.
            set_attribute(resource_spans.resource, "host.name", self._node)
            self._bind(resource_spans, peer)

    def stamp_from_engine(self, export: Export, engine: Engine) -> None:
        """Stamps spans that are known to come from this engine. What was found replaces their claims."""
        for resource_spans in export.resource_spans:
            resource = resource_spans.resource
            declared = scalars(resource.attributes)
            binding = self._engines.bind_to(engine, _clues(resource_spans, declared, None))
            self._drop_false_gaps(resource_spans, binding)
            actual = {
                protocol.DEPLOYMENT_KEY: binding.deployment,
                protocol.REPLICA_KEY: binding.replica,
                protocol.GPUS_KEY: " ".join(binding.gpus),
                protocol.VANTAGE_KEY: "engine",  # Or a span in a client's dialect would be a client's.
                **dict.fromkeys(protocol.NODE_KEYS, self._node),
            }
            # A pod is part of a replica's identity, so none is added to spans that name none.
            for key, label in _POD_KEYS.items():
                if key in declared and label in engine.place:
                    actual[key] = engine.place[label]
            for key, value in actual.items():
                remove_attribute(resource, key)
                if value:
                    set_attribute(resource, key, value)
            for key in (protocol.REPLICA_KEY, *_POD_KEYS, "k8s.node.name"):
                if (claim := first_text(declared, key)) and claim != actual.get(key, claim):
                    self._warn(
                        f"the {key} on the spans of pid {engine.root.pid} is replaced by {actual[key]!r}"
                    )

    def _bind(self, resource_spans: ResourceSpans, peer: Peer | None) -> None:
        resource = resource_spans.resource
        declared = scalars(resource.attributes)
        clues = _clues(resource_spans, declared, peer)
        try:
            if (node := first_text(declared, *protocol.NODE_KEYS)) != self._node:
                raise UnboundError(
                    f"it names the node {node!r}; if that is this one, give the agent that --node"
                )
            binding = self._engines.bind(clues)
        except UnboundError as error:
            if clues.kinds:  # Other programs' spans have no engine to find.
                self.unbound_spans += sum(1 for _ in spans_of(resource_spans))
                self._warn(f"a span of {clues.service!r} goes on without its engine or GPUs: {error}")
            return
        self._drop_false_gaps(resource_spans, binding)
        found = {protocol.REPLICA_KEY: binding.replica, protocol.GPUS_KEY: " ".join(binding.gpus)}
        if binding.deployment != clues.service:
            found[protocol.DEPLOYMENT_KEY] = binding.deployment
        for key, value in found.items():
            if value and not first_text(declared, key):
                set_attribute(resource, key, value)

    def _drop_false_gaps(self, resource_spans: ResourceSpans, binding: Binding) -> None:
        """Under mixed chunks, the time between two steps spans several tokens, and would read as a stall."""
        if not binding.has_mixed_chunks:
            return
        for scope_spans in resource_spans.scope_spans:
            for position in reversed(range(len(scope_spans.spans))):
                if scope_spans.spans[position].name == protocol.GAPS_SPAN:
                    del scope_spans.spans[position]
                    self._warn(
                        f"{binding.deployment!r} runs with --enable-mixed-chunk, so its steps give no token"
                        " gaps; put the tap before it to measure them"
                    )

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)


def _clues(resource_spans: ResourceSpans, declared: Mapping[str, Scalar], peer: Peer | None) -> Clues:
    kinds, thread_pid = _shape(resource_spans)
    pid = first_text(declared, *_PID_KEYS) or thread_pid or ""
    return Clues(
        service=first_text(declared, *protocol.DEPLOYMENT_KEYS) or protocol.DEFAULT_DEPLOYMENT,
        kinds=kinds,
        replica=first_text(declared, protocol.REPLICA_KEY),
        gpus=(first_text(declared, protocol.GPUS_KEY) or "").split(),
        pid=int(pid) if pid.isdecimal() and len(pid) < 10 else None,
        pod=first_text(declared, protocol.POD_KEY),
        pod_uid=first_text(declared, protocol.POD_UID_KEY),
        peer=peer,
    )


def _shape(resource_spans: ResourceSpans) -> tuple[tuple[Kind, ...], str | None]:
    """The engines that make such spans, and the pid on SGLang's thread span."""
    kinds: tuple[Kind, ...] = ()
    for scope_spans in resource_spans.scope_spans:
        if scope_spans.scope.name.startswith("sglang"):
            kinds = (SGLANG,)
        for span in scope_spans.spans:
            name = span.name
            if name == protocol.VLLM_REQUEST_SPAN or (name == protocol.GAPS_SPAN and not kinds):
                return (VLLM, TENSORRT), None
            if name == "InferRequest":
                return (TRITON,), None
            # Its "pid" is a thread's id, which only for a main thread is the process's.
            if THREAD_MARK in name and ("Scheduler" in name or "Tokenizer" in name):
                return (SGLANG,), first_text(scalars(span.attributes), "pid")
            if THREAD_MARK in name or name.startswith((" Req ", "prefill Req ", "decode Req ")):
                kinds = (SGLANG,)
    return kinds, None
