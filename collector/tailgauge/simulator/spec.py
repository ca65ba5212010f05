"""Describes a simulated node: the replica that it runs, and how complete its telemetry is."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.hardware import HardwareSpec, ModelSpec
from tailgauge.simulator.noise import MachineNoise


@dataclass(frozen=True)
class ScrapeSpec:
    """How a Prometheus scrapes a node that has no agent."""

    interval_seconds: int = 15
    missed_ratio: float = 0.0  # The share of the scrapes that fail. The next one then covers their time too.
    exporters: bool = True  # Whether there are dcgm-exporter, node_exporter and cAdvisor besides the engine.
    container_pressure: bool = (
        False  # Whether cAdvisor has a container's wait for a CPU, as in Kubernetes 1.34.
    )


@dataclass(frozen=True)
class EngineRestart:
    """Replaces the engine's process, which loses its running requests.

    Giving a new `model` or `config` makes it a redeploy.
    """

    at_unix_seconds: int
    down_seconds: int = 10
    warm_up_seconds: int = 0
    # Extra CPU time of each step at the start of the warm-up, for compiling and launching kernels singly.
    cold_cpu_seconds: float = 0.01
    model: ModelSpec | None = None
    config: str | None = None
    # What names the new `config`: the labels `version`, `image` or `settings`.
    config_labels: Mapping[str, str] | None = None
    pod: str | None = None  # The name of the pod that replaces the old one.

    def compute_cold_cpu_seconds(self, unix_seconds: int) -> float:
        """Returns a step's extra CPU time at this moment. It falls linearly to 0 over the warm-up."""
        left_seconds = self.at_unix_seconds + self.down_seconds + self.warm_up_seconds - unix_seconds
        if left_seconds <= 0:
            return 0.0
        return self.cold_cpu_seconds * left_seconds / self.warm_up_seconds


@dataclass(frozen=True)
class NodeSpec:
    """Everything that `SimulatedNode` needs to run one replica on one node."""

    node: str
    deployment: str
    model: ModelSpec
    workload: Workload
    conditions: Callable[[float], Conditions]  # Gives the conditions at a time in Unix seconds.

    # The neighbors' process names, and whether the agent can see other tenants' processes.
    gpu_neighbor: str = "embedder"
    cpu_neighbor: str = "log-compactor"
    processes_visible: bool = True
    pcie_neighbor: str = "checkpoint-loader"

    hardware: HardwareSpec = field(default_factory=HardwareSpec)
    # Set on the second node of a replica whose collectives cross the fabric. The rest is as for the head.
    head_node: str | None = None
    config: str = "default"  # Stands for the digest of the engine's flags.
    config_labels: Mapping[str, str] = field(default_factory=dict)
    pod: str | None = None  # Only a node without spans may have one. Its replica is named after it.
    restarts: tuple[EngineRestart, ...] = ()
    drift_ratio: float = 0.0  # The most by which the length of healthy steps wanders, over minutes.
    noise: MachineNoise | None = None  # Without it, steps vary much less than on a real machine.
    healthy_cpu_wait_ratio: float = 0.004  # The share of the time that the engine usually waits for a CPU.
    aborted_ratio: float = 0.0  # Requests that their client abandons. They leave no span.

    # Set for a node without an agent. It then has no spans, and its samples are those of a Prometheus.
    prometheus: ScrapeSpec | None = None

    # What the spans hold.
    traced: bool = True  # Whether there are any.
    trace_sampling_ratio: float = 1.0
    tenants: tuple[str, ...] = ()
    request_ids: bool = False
    cached_tokens_on_spans: bool = False
    rejection_http_status: int = 429
    # The plugin adds a span of gaps every 5 s. The tap's spans replace the engine's, and each has its gaps.
    token_gaps: Literal["plugin", "tap"] | None = None

    # What the samples hold.
    engine_series: bool = True  # Whether the agent scrapes the engine's metrics.
    exact_engine_rates: bool = True  # Whether those count token gaps and finished requests, besides gauges.
    engine_histograms: bool = False  # Whether they have its latencies, and how its requests ended.
    # Unlike the first release, the current agent sends long gaps, tokens per step, the processes with the
    # shortest bursts, and labels for the replica's topology.
    current_agent: bool = False
    # Without this, data-parallel ranks share one series, and their gap spans name no rank.
    tells_ranks_apart: bool = True
    gauges_zeroed_by_stall: tuple[str, ...] = ()  # The engine's metrics that wrongly read 0 while it hangs.
    gpu_interval_seconds: int = 1
    dropped_sample_ratio: float = 0.0
    holes_per_hour: float = 0.0  # During each hole, the node sends no samples for 5 to 30 s.
    mps_server: bool = False  # NVML then reports all clients' GPU activity as the MPS server's.
    memory_probe: bool = False
    instance: str | None = None
    driver: str | None = None
    clock_offset_seconds: float | None = None

    @property
    def replica(self) -> str:
        """The replica's name, which is that of its head node."""
        return self.head_node or self.node

    @property
    def has_spans(self) -> bool:
        """Whether the node sends spans."""
        return self.traced and not self.prometheus and not self.head_node

    @property
    def has_histograms(self) -> bool:
        """Whether the samples have the engine's latencies. They do wherever no spans could give those."""
        return self.exact_engine_rates and (
            self.engine_histograms or not self.traced or bool(self.prometheus)
        )

    @property
    def replica_gpus(self) -> range:
        """The replica's GPUs on this node, numbered as for `Conditions.affected_gpu`."""
        first_gpu = self.hardware.local_gpus if self.head_node else 0
        return range(first_gpu, first_gpu + self.hardware.local_gpus)

    @property
    def labels_ranks(self) -> bool:
        """Whether the engine's series and gap spans name a data-parallel rank."""
        return self.tells_ranks_apart and self.hardware.data_parallel > 1

    def make_gpu_uuid(self, index: int) -> str:
        """Returns a UUID for the node's GPU of this index, which is the same in every run."""
        name = f"{self.node}/{index}" if index else self.node
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, name)}"
