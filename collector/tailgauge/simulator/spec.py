"""What a simulated node runs, and how well it is watched."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.hardware import Hardware, Model


@dataclass(frozen=True)
class Restart:
    """The engine's process is replaced, and its requests are lost. A model or config makes it a redeploy."""

    at_unix_seconds: int
    down_seconds: int = 10
    warm_up_seconds: int = 0
    cold_cpu_seconds: float = 0.01  # Per step at first, for compiling and launching kernels one by one.
    model: Model | None = None
    config: str | None = None

    def cold_cpu_seconds_at(self, unix_seconds: int) -> float:
        left_seconds = self.at_unix_seconds + self.down_seconds + self.warm_up_seconds - unix_seconds
        return self.cold_cpu_seconds * left_seconds / self.warm_up_seconds if left_seconds > 0 else 0.0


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

    pcie_neighbor: str = "checkpoint-loader"
    hardware: Hardware = field(default_factory=Hardware)
    config: str = "default"
    restarts: tuple[Restart, ...] = ()
    drift_ratio: float = 0.0  # The most by which healthy steps wander, over minutes.
    aborted_ratio: float = 0.0

    # Spans.
    trace_sampling_ratio: float = 1.0
    tenants: tuple[str, ...] = ()
    request_ids: bool = False
    cached_tokens_on_spans: bool = False
    rejection_http_status: int = 429

    # Samples.
    engine_series: bool = True
    exact_engine_rates: bool = True  # Token gaps and finished requests, besides the gauges.
    gpu_interval_seconds: int = 1
    dropped_sample_ratio: float = 0.0
    holes_per_hour: float = 0.0  # In each, the node sends no samples for 5 to 30 s.
    mps_server: bool = False  # It is charged with the GPU activity of all its clients.
    memory_probe: bool = False
    instance: str | None = None
    driver: str | None = None
    clock_offset_seconds: float | None = None

    def gpu_uuid(self, index: int) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self.node}/{index}' if index else self.node)}"
