"""Writes the node, GPUs and replica on the spans that pass through."""

import logging

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, ResourceSpans, first_text, scalars, set_attribute, spans_of
from tailgauge_agent.sources.engines import Engines, UnboundError

log = logging.getLogger(__name__)

_PID_KEYS = ("vllm.process_id", "process.pid")
_MAX_WARNINGS = 100


class Stamper:
    def __init__(self, node: str, engines: Engines) -> None:
        self._node = node
        self._engines = engines
        self._warned: set[str] = set()

    def stamp(self, export: Export) -> None:
        for resource_spans in export.resource_spans:
            # In a container host.name is the pod's name, under which no samples are filed.
            set_attribute(resource_spans.resource, "host.name", self._node)
            if any(span.name == protocol.VLLM_REQUEST_SPAN for span in spans_of(resource_spans)):
                self._bind(resource_spans)

    def _bind(self, resource_spans: ResourceSpans) -> None:
        resource = resource_spans.resource
        declared = scalars(resource.attributes)
        deployment = first_text(declared, *protocol.DEPLOYMENT_KEYS) or protocol.DEFAULT_DEPLOYMENT
        if (node := first_text(declared, *protocol.NODE_KEYS)) != self._node:
            self._warn(
                f"spans of {deployment!r} name the node {node!r}; start the agent with --node {node!r}"
            )
        pid = first_text(declared, *_PID_KEYS) or ""
        try:
            replica, gpus = self._engines.bind(
                deployment,
                first_text(declared, protocol.REPLICA_KEY),
                int(pid) if pid.isdecimal() and len(pid) < 10 else None,
            )
        except UnboundError as error:
            self._warn(
                f"a span of {deployment!r} is forwarded without its engine's processes or GPUs: {error}"
            )
            return
        set_attribute(resource, protocol.REPLICA_KEY, replica)
        if gpus and not first_text(declared, protocol.GPUS_KEY):
            set_attribute(resource, protocol.GPUS_KEY, " ".join(gpus))

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)
