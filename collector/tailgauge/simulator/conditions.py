"""Describes what is happening to a simulated replica from outside, and how that changes over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from tailgauge.simulator.micro_bursts import MicroBursts

ClockEvent = Literal["thermal", "power_cap", "power_brake"]

# The fields of `Conditions` that act only on `affected_gpu`.
_GPU_FAULT_FIELDS = (
    "affected_gpu",
    "gpu_share_lost",
    "gpu_bursts",
    "streamer_hbm_demand",
    "clock_ratio",
    "clock_event",
    "xid_code",
    "ecc_uncorrected",
    "hbm_retry_share",
    "gpu_lost",
)


@dataclass(frozen=True)
class Conditions:
    """The faults and decoys that act on a replica during one second. The defaults are a healthy node.

    A factor multiplies the usual value. Shares and ratios run from 0 to below 1, unless noted.
    """

    load_factor: float = 1.0  # Multiplies the request rate.
    gpu_share_lost: float = 0.0  # GPU time that goes to another process, by time-slicing.
    cpu_share_lost: float = 0.0  # CPU time that goes to another process on the engine's cores.
    unseen_slowdown: float = 1.0  # Lengthens every step. No counter shows why.
    gpu_bursts: MicroBursts | None = None  # Of another process on the GPU.
    cpu_bursts: MicroBursts | None = None  # Of another process, which takes the engine's core meanwhile.

    # The replica's traffic and software.
    prompt_factor: float = 1.0
    output_factor: float = 1.0
    cache_miss_ratio: float = 0.0  # Of the requests that would have hit the prefix cache. It may be 1.
    rejected_ratio: float = 0.0  # Requests that get `NodeSpec.rejection_http_status`. It may be 1.
    spike_requests: int = 0  # Further requests, which all arrive within a part of the second.
    acceptance_factor: float = 1.0  # Multiplies the chance that a speculative draft token is accepted.
    stalled: bool = False
    cpu_frozen_share: float = 0.0  # Of each scheduling period, once the cgroup has spent its CPU quota.

    # The replica's GPUs.
    # The one GPU that GPU faults act on, counted over all of the replica's nodes. A CPU neighbor is on the
    # same node. None means every GPU and node.
    affected_gpu: int | None = None
    # HBM bandwidth that a neighbor's concurrent kernels ask for, as a share of the peak. It may exceed 1.
    streamer_hbm_demand: float = 0.0
    clock_ratio: float = 1.0  # The SM clock, as a share of its maximum.
    clock_event: ClockEvent | None = None
    xid_code: int = 0
    ecc_uncorrected: bool = False
    hbm_retry_share: float = 0.0  # Memory traffic that is repeated after errors.
    gpu_lost: bool = False
    nvlink_share_lost: float = 0.0  # The links themselves are slower.
    nvlink_share_taken: float = 0.0  # Other traffic takes this share of them.
    nvml_blind: bool = False  # No call to NVML returns, for any GPU of the node.

    # Resources that the node shares. The last three slow only a replica that uses them.
    cpu_share_stolen: float = 0.0  # CPU time that the hypervisor takes.
    host_memory_share_lost: float = 0.0  # Memory bandwidth that another virtual machine takes.
    # Cores that a hog uses on a host with idle ones, and how much it slows the engine's work on the CPU, by
    # sharing its caches and the other thread of its core.
    hog_cores: float = 0.0
    cpu_time_factor: float = 1.0
    pcie_share_lost: float = 0.0  # PCIe bandwidth that another tenant's GPU on the same switch takes.
    disk_share_lost: float = 0.0
    fabric_share_lost: float = 0.0

    # Decoys: they show in the counters, and slow no replica.
    idle_cotenant: bool = False  # A process holds memory on the replica's GPU, and does nothing.
    light_user_wakes_per_second: float = 0.0  # A process runs one tiny kernel there this often.
    near_gpu_busy_ratio: float = 0.0  # Another tenant's GPU, on the replica's PCIe switch.
    far_gpu_busy_ratio: float = 0.0  # Another tenant's GPU, on another switch.
    far_pcie_ratio: float = 0.0
    other_cores_busy: float = 0.0  # A number of cores that the engine does not use.
    other_core_bursts: MicroBursts | None = None
    far_gpu_bursts: MicroBursts | None = None

    def affects_gpu(self, gpu: int) -> bool:
        return self.affected_gpu in (None, gpu)

    def without_gpu_faults(self) -> "Conditions":
        """Returns the conditions of an engine that does not use the affected GPU."""
        return replace(self, **{name: getattr(HEALTHY, name) for name in _GPU_FAULT_FIELDS})


HEALTHY = Conditions()


class ConditionChange(NamedTuple):
    """Sets some fields of `Conditions` for a while. Times count from the scenario's start."""

    start_seconds: int
    end_seconds: int
    fields: Mapping[str, Any]


class ConditionTimeline:
    """Gives the conditions at any moment. If two changes set the same field, the later in the list wins."""

    def __init__(self, start_unix_seconds: int, changes: Sequence[ConditionChange]) -> None:
        self._start_unix_seconds = start_unix_seconds
        self._changes = changes

    def __call__(self, unix_seconds: float) -> Conditions:
        elapsed_seconds = unix_seconds - self._start_unix_seconds
        fields: dict[str, Any] = {}
        for change in self._changes:
            if change.start_seconds <= elapsed_seconds < change.end_seconds:
                fields |= change.fields
        return Conditions(**fields) if fields else HEALTHY
