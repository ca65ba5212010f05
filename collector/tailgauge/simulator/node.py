"""A simulated node with one H100: turns an engine's work into the spans and samples that an agent sends."""

import random
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tailgauge.simulator.engine import (
    HBM_PEAK_BYTES_PER_SECOND,
    Conditions,
    Engine,
    Model,
    Request,
    Usage,
    Workload,
)
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Span, set_attribute
from tailgauge_agent.protocol import Reading

_INTERVAL_MS = 1000
_CPUS = 16
_TENSOR_PEAK_FLOPS = 989e12
_NEIGHBOR_HBM_RATIO = 0.7  # While it has the GPU.


@dataclass(frozen=True)
class NodeSpec:
    node: str
    deployment: str
    model: Model
    workload: Workload
    conditions: Callable[[float], Conditions]  # Of Unix seconds.
    gpu_neighbor: str = "embedder"
    cpu_neighbor: str = "log-compactor"
    processes_visible: bool = True


class Node:
    def __init__(self, spec: NodeSpec, start_unix_seconds: int, seed: int = 0) -> None:
        self._spec = spec
        self._second = start_unix_seconds
        key = f"{spec.node}:{start_unix_seconds}:{seed}"
        self._random = random.Random(f"counters:{key}")
        self._engine = Engine(spec.model, spec.workload, spec.conditions, start_unix_seconds, key)
        self._gpu = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, spec.node)}"
        self._own = {"deployment": spec.deployment, "replica": spec.node}

    def advance(self, until_unix_seconds: int) -> tuple[Export, dict[str, Any]]:
        """The spans and the batch of samples since the last call."""
        export = Export()
        resource_spans = export.resource_spans.add()
        declared = {
            "service.name": self._spec.deployment,
            "host.name": self._spec.node,
            protocol.GPUS_KEY: self._gpu,
            protocol.REPLICA_KEY: self._spec.node,
            protocol.MODEL_KEY: self._spec.model.name,
            protocol.SIMULATED_KEY: "true",
        }
        for key, value in declared.items():
            set_attribute(resource_spans.resource, key, value)
        spans = resource_spans.scope_spans.add().spans
        readings: list[Reading] = []
        while self._second < until_unix_seconds:
            conditions = self._spec.conditions(self._second)
            self._second += 1
            usage = self._engine.run_until(self._second)
            for request in usage.finished:
                self._fill_span(spans.add(), request)
            readings += self._readings(usage, conditions)
        return export, protocol.build_batch(self._spec.node, _INTERVAL_MS, readings)

    def _fill_span(self, span: Span, request: Request) -> None:
        span.trace_id, span.span_id = self._random.randbytes(16), self._random.randbytes(8)
        span.name, span.kind = protocol.VLLM_REQUEST_SPAN, Span.SPAN_KIND_SERVER
        span.start_time_unix_nano, span.end_time_unix_nano = (
            int(request.arrival * 1e9),
            int(request.end * 1e9),
        )
        latencies = {
            "e2e": request.end - request.arrival,
            "time_to_first_token": request.first_token - request.arrival,
            "time_in_queue": request.scheduled - request.arrival,
            "time_in_model_prefill": request.first_token - request.scheduled,
            "time_in_model_decode": request.end - request.first_token,
        }
        for name, seconds in latencies.items():
            span.attributes.add(key=f"gen_ai.latency.{name}").value.double_value = seconds
        span.attributes.add(key="gen_ai.usage.prompt_tokens").value.int_value = request.prompt_tokens
        span.attributes.add(key="gen_ai.usage.completion_tokens").value.int_value = request.output_tokens

    def _readings(self, usage: Usage, conditions: Conditions) -> Iterator[Reading]:
        spec, stolen = self._spec, conditions.gpu_share_lost
        # A neighbor gets its share of the time that both want, and most of the time we leave.
        neighbor_sm = min(1.5 * stolen, 1 - min(usage.gpu_seconds, 1))
        neighbor_cores = (_CPUS - 3) * (conditions.cpu_share_lost > 0)
        own_cores = 0.6 + usage.cpu_seconds
        gpu_labels = {
            "model": "NVIDIA H100 80GB HBM3",
            "processes_visible": str(spec.processes_visible).lower(),
        }
        yield self._reading(
            "gpu",
            self._gpu,
            gpu_labels,
            hbm_bandwidth_ratio=usage.hbm_bytes / HBM_PEAK_BYTES_PER_SECOND
            + _NEIGHBOR_HBM_RATIO * neighbor_sm,
            sm_active_ratio=0.92 * (usage.gpu_seconds + neighbor_sm),
            sm_occupancy_ratio=0.19 * usage.gpu_seconds + 0.45 * neighbor_sm,
            tensor_active_ratio=usage.flops / _TENSOR_PEAK_FLOPS + 0.3 * neighbor_sm,
            pcie_rx_bytes_per_second=2e7
            + 4e3 * (usage.output_tokens + usage.prefill_tokens)
            + 3e9 * neighbor_sm,
            pcie_tx_bytes_per_second=6e6 + 2e3 * usage.output_tokens + 6e8 * neighbor_sm,
        )
        yield self._reading(
            "host",
            "host",
            {"cpus": str(_CPUS)},
            cpu_busy_ratio=(own_cores + neighbor_cores + 0.4) / _CPUS,
            cpu_pressure_ratio=0.01 + conditions.cpu_share_lost,
            cpu_steal_ratio=0,
        )
        yield self._reading(
            "engine",
            spec.deployment,
            self._own,
            requests_running=self._engine.running,
            requests_waiting=len(self._engine.waiting),
            kv_cache_ratio=self._engine.context_tokens / spec.model.kv_capacity_tokens,
            output_tokens_per_second=usage.output_tokens,
            prefill_tokens_per_second=usage.prefill_tokens,
        )
        yield self._reading(
            "process",
            "4100:1",
            {"pid": "4100", "name": "VLLM::EngineCore", "gpu": self._gpu} | self._own,
            sm_active_ratio=usage.gpu_seconds,
            cpu_cores=own_cores,
            runqueue_wait_ratio=0.004 + usage.cpu_wait_seconds,
            cpu_throttled_ratio=0,
        )
        if stolen and spec.processes_visible:
            labels = {"pid": "7001", "name": spec.gpu_neighbor, "gpu": self._gpu}
            yield self._reading("process", "7001:1", labels, sm_active_ratio=neighbor_sm, cpu_cores=0.9)
        if neighbor_cores and spec.processes_visible:
            yield self._reading(
                "process", "8200:1", {"pid": "8200", "name": spec.cpu_neighbor}, cpu_cores=neighbor_cores
            )

    def _reading(self, scope: str, source_id: str, labels: dict[str, str], **values: float) -> Reading:
        noisy = {
            name: value
            if scope == "engine"
            else round(min(value * self._random.gauss(1, 0.02), protocol.METRICS[name].maximum), 4)
            for name, value in values.items()
        }
        return Reading(
            scope, source_id, labels | {"simulated": "true"}, self._second * 1000, _INTERVAL_MS, noisy
        )
