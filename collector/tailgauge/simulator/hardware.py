"""How long one engine step takes.

A step needs memory traffic and arithmetic, blended as in a roofline, then its collectives and cache
loads, then CPU time. Each trouble slows only the part that uses the resource it takes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailgauge.simulator.conditions import Conditions

PCIE_BYTES_PER_SECOND = 50e9  # Payload of a Gen5 x16 link.
DISK_BYTES_PER_SECOND = 7e9
FABRIC_BYTES_PER_SECOND = 25e9
HBM_SATURATED_RATIO = 0.95

_NVLINK_BYTES_PER_SECOND = 350e9
_ALL_REDUCE_SECONDS = {"nvlink": 8e-6, "pcie": 20e-6, "fabric": 30e-6}
_HBM_ACHIEVED_RATIO = 0.8
_TENSOR_ACHIEVED_RATIO = 0.556
_CLOCK_BOUND_SHARE_OF_MEMORY_TIME = 0.3  # Slow SMs also issue their loads more slowly.
_CPU_SECONDS_PER_STEP = 1.6e-3
_CPU_SECONDS_PER_REQUEST_STEP = 25e-6
_MEMORY_BOUND_SHARE_OF_CPU_TIME = 0.7
_WAKE_UPS_PER_STEP = 3  # A thread that sleeps on the GPU pays for a crowded CPU again each time it wakes.


@dataclass(frozen=True)
class Model:
    name: str
    parameters: float
    kv_bytes_per_token: float
    max_batch: int = 64
    step_budget_tokens: int = 2048
    kv_capacity_tokens: int = 400_000
    layers: int = 32
    hidden_size: int = 4096


@dataclass(frozen=True)
class Gpu:
    name: str
    hbm_peak_bytes_per_second: float
    memory_bytes: float
    tensor_peak_flops: float = 989e12
    max_clock_mhz: int = 1980
    power_limit_watts: int = 700


H100 = Gpu("NVIDIA H100 80GB HBM3", 3.352e12, 80e9)
H200 = Gpu("NVIDIA H200", 4.814e12, 141e9)


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu = H100
    tensor_parallel: int = 1
    interconnect: Literal["nvlink", "pcie", "fabric"] = "nvlink"
    kv_offload: Literal["host", "disk", "fabric"] | None = None  # Where cached prefixes are loaded from.
    foreign_gpus: bool = False  # One on the replica's PCIe switch and one on another.
    cpus: int = 16

    @property
    def collectives_over(self) -> str | None:
        return self.interconnect if self.tensor_parallel > 1 else None

    @property
    def local_gpus(self) -> int:
        """Half of a replica that spans the fabric is on another node."""
        return self.tensor_parallel // 2 if self.collectives_over == "fabric" else self.tensor_parallel

    @property
    def uses_fabric(self) -> bool:
        return "fabric" in (self.collectives_over, self.kv_offload)

    @property
    def uses_pcie(self) -> bool:
        """Disks and network cards also reach the GPU through its switch."""
        return self.kv_offload is not None or self.collectives_over in ("pcie", "fabric")


class Work(NamedTuple):
    batch: float
    context_tokens: float
    prefill_tokens: float = 0
    attended_pairs: float = 0
    loaded_tokens: float = 0  # Cached, and so not computed.


# Per GPU: HBM bytes and flops. Then seconds: in kernels, in collectives, on the CPU, waiting for it, in all.
# A plain tuple, since one is made for every step.
StepCost = tuple[float, float, float, float, float, float, float]


def hbm_share_granted(streamer_hbm_demand: float) -> float:
    """A saturated memory controller serves each side in proportion to what it asks for."""
    return min(1.0, HBM_SATURATED_RATIO / (_HBM_ACHIEVED_RATIO + streamer_hbm_demand))


def collective_bytes_per_token(model: Model, hardware: Hardware) -> float:
    """What each GPU sends, and receives, in a ring: two all-reduces a layer of 16-bit activations."""
    ranks = hardware.tensor_parallel
    return 2 * model.layers * 2 * model.hidden_size * 2 * (ranks - 1) / ranks


class StepTimer:
    """Ranks wait for each other at every layer, so a step goes at the pace of the troubled GPU."""

    def __init__(
        self, model: Model, hardware: Hardware, conditions: Conditions, cold_cpu_seconds: float = 0.0
    ) -> None:
        gpu, ranks = hardware.gpu, hardware.tensor_parallel
        self._weight_bytes = 2 * model.parameters / ranks
        self._kv_bytes = model.kv_bytes_per_token / ranks
        self._pair_flops = 4 * model.layers * model.hidden_size / ranks
        self._hbm_bytes_per_second = (
            gpu.hbm_peak_bytes_per_second
            * _HBM_ACHIEVED_RATIO
            * hbm_share_granted(conditions.streamer_hbm_demand)
            * (1 - conditions.hbm_retry_share)
            / (1 + _CLOCK_BOUND_SHARE_OF_MEMORY_TIME * (1 / conditions.clock_ratio - 1))
        )
        self._flops = gpu.tensor_peak_flops * _TENSOR_ACHIEVED_RATIO * conditions.clock_ratio
        self._gpu_share = 1 - conditions.gpu_share_lost
        self._cold_cpu_seconds = cold_cpu_seconds
        self._cpu_factor = 1 + _MEMORY_BOUND_SHARE_OF_CPU_TIME * _odds(conditions.host_memory_share_lost)
        self._wait_factor = _WAKE_UPS_PER_STEP * (
            _odds(conditions.cpu_share_lost) + _odds(conditions.cpu_share_stolen)
        )
        self._unseen_slowdown = conditions.unseen_slowdown

        pcie_left, fabric_left = 1 - conditions.pcie_share_lost, 1 - conditions.fabric_share_lost
        pcie = PCIE_BYTES_PER_SECOND * pcie_left
        fabric = min(pcie, FABRIC_BYTES_PER_SECOND * fabric_left)
        link, link_left = {
            "nvlink": (_NVLINK_BYTES_PER_SECOND, 1.0),
            "pcie": (pcie, pcie_left),
            "fabric": (fabric, min(pcie_left, fabric_left)),
        }[hardware.interconnect]
        # Small messages queue behind the other traffic, so their latency grows as bandwidth shrinks.
        all_reduces = 2 * model.layers if ranks > 1 else 0
        self._link_seconds = all_reduces * _ALL_REDUCE_SECONDS[hardware.interconnect] / link_left
        self._link_seconds_per_token = collective_bytes_per_token(model, hardware) / link
        source = {
            "host": min(pcie, PCIE_BYTES_PER_SECOND * (1 - conditions.host_memory_share_lost)),
            "disk": min(pcie, DISK_BYTES_PER_SECOND * (1 - conditions.disk_share_lost)),
            "fabric": fabric,
        }
        self._load_seconds_per_token = (
            model.kv_bytes_per_token / source[hardware.kv_offload] if hardware.kv_offload else 0.0
        )

    def cost(
        self,
        batch: float,
        context_tokens: float,
        prefill_tokens: float,
        attended_pairs: float,
        loaded_tokens: float,
    ) -> StepCost:
        tokens = batch + prefill_tokens
        hbm_bytes = self._weight_bytes + self._kv_bytes * (context_tokens + prefill_tokens + loaded_tokens)
        flops = self._weight_bytes * tokens + self._pair_flops * attended_pairs
        gpu = ((hbm_bytes / self._hbm_bytes_per_second) ** 3 + (flops / self._flops) ** 3) ** (1 / 3)
        link = self._link_seconds + self._link_seconds_per_token * tokens
        cpu = (
            _CPU_SECONDS_PER_STEP + _CPU_SECONDS_PER_REQUEST_STEP * batch + self._cold_cpu_seconds
        ) * self._cpu_factor
        wait = cpu * self._wait_factor
        seconds = (gpu + link) / self._gpu_share + self._load_seconds_per_token * loaded_tokens + cpu + wait
        return hbm_bytes, flops, gpu, link, cpu, wait, seconds * self._unseen_slowdown

    def seconds(self, work: Work) -> float:
        return self.cost(*work)[-1]


def _odds(share: float) -> float:
    return share / (1 - share)
