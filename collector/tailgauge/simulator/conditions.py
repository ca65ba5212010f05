"""What the world does to a replica. The engine reads this once a second."""

from dataclasses import dataclass
from typing import Literal

ClockEvent = Literal["thermal", "power_cap", "power_brake"]


@dataclass(frozen=True)
class Conditions:
    """Shares and ratios run from 0 to below 1, unless they say otherwise."""

    load_factor: float = 1.0
    gpu_share_lost: float = 0.0  # To time-slicing with another process.
    cpu_share_lost: float = 0.0  # To another process on the engine's cores.
    unseen_slowdown: float = 1.0  # Leaves no trace in any counter but our own falling throughput.

    # The replica's own traffic and software.
    prompt_factor: float = 1.0
    output_factor: float = 1.0
    cache_miss_ratio: float = 0.0  # Of the requests that would have found their prefix; may be 1.
    rejected_ratio: float = 0.0  # Answered with the spec's `rejection_http_status`; may be 1.
    stalled: bool = False
    cpu_frozen_share: float = 0.0  # Of each scheduling period, after the cgroup has spent its quota.

    # The replica's GPUs.
    troubled_gpu: int | None = None  # The one rank that GPU trouble strikes; None is all of them.
    streamer_hbm_demand: float = 0.0  # Of peak bandwidth, by kernels beside ours. Several may ask for over 1.
    clock_ratio: float = 1.0
    clock_event: ClockEvent | None = None
    xid_code: int = 0
    ecc_uncorrected: bool = False
    hbm_retry_share: float = 0.0  # Of memory traffic, repeated after errors.
    gpu_lost: bool = False

    # Shared paths, which matter only to a replica that uses them.
    cpu_share_stolen: float = 0.0  # By the hypervisor.
    host_memory_share_lost: float = 0.0  # To another virtual machine.
    pcie_share_lost: float = 0.0  # To the foreign GPU on the same switch.
    disk_share_lost: float = 0.0
    fabric_share_lost: float = 0.0

    # Loud, and harmless to any replica.
    idle_cotenant: bool = False
    near_gpu_busy_ratio: float = 0.0
    far_gpu_busy_ratio: float = 0.0
    far_pcie_ratio: float = 0.0
    other_cores_busy: float = 0.0

    def strikes(self, rank: int) -> bool:
        return self.troubled_gpu in (None, rank)


CALM = Conditions()
