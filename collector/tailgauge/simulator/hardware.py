"""Models how long one engine step takes on given hardware.

A step first runs its kernels, whose time blends memory traffic and arithmetic as a roofline model does. It
then runs its collectives, loads cached prefixes, and spends some time on the CPU. A fault lengthens only
the part that uses the resource which the fault takes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailgauge.simulator.conditions import Conditions

PCIE_BYTES_PER_SECOND = 50e9  # The payload of a Gen5 x16 link.
DISK_BYTES_PER_SECOND = 7e9
FABRIC_BYTES_PER_SECOND = 25e9
NVLINK_BYTES_PER_SECOND = 350e9
HBM_SATURATED_RATIO = 0.95  # The share of peak bandwidth that all kernels together can reach.
# Of the time that an engine loses to a time-sliced neighbor, this share goes to switching between the two.
SWITCHING_SHARE_OF_LOST_TIME = 0.15

_ALL_REDUCE_LATENCY_SECONDS = {"nvlink": 8e-6, "pcie": 20e-6, "fabric": 30e-6}
_ALL_REDUCES_PER_LAYER = 2
_BYTES_PER_VALUE = 2  # Weights and activations are 16-bit.
# The shares of the GPU's peaks that the engine's kernels reach.
_HBM_ACHIEVED_RATIO = 0.8
_TENSOR_ACHIEVED_RATIO = 0.556
_CLOCK_BOUND_SHARE_OF_MEMORY_TIME = 0.3  # Slow SMs also issue their loads more slowly.
_DRAFT_WEIGHTS_RATIO = 0.03  # The size of a draft model, which is read once for each draft token.
_CPU_SECONDS_PER_REQUEST_STEP = 25e-6
_MEMORY_BOUND_SHARE_OF_CPU_TIME = 0.7
_WAKE_UPS_PER_STEP = 3  # A thread that sleeps on the GPU waits for a busy CPU again each time it wakes.


@dataclass(frozen=True)
class ModelSpec:
    """The size of a language model, and the limits of the engine that serves it."""

    name: str
    parameters: float
    kv_bytes_per_token: float
    max_batch: int = 64
    step_budget_tokens: int = 2048  # The most tokens, of prefill and decode together, in one step.
    kv_capacity_tokens: int = 400_000
    layers: int = 32
    hidden_size: int = 4096
    cpu_seconds_per_step: float = 1.6e-3  # With CUDA graphs. An engine without them takes several times that.
    # With speculative decoding, each step checks this many draft tokens of each request. One is accepted with
    # this chance, if all before it were.
    draft_tokens: int = 0
    acceptance_ratio: float = 0.8

    def compute_tokens_per_step(self, conditions: Conditions) -> float:
        """Returns the mean number of tokens that a step gives one request."""
        acceptance_ratio = self.acceptance_ratio * conditions.acceptance_factor
        return sum(acceptance_ratio**position for position in range(self.draft_tokens + 1))


@dataclass(frozen=True)
class GpuSpec:
    """A GPU model's data sheet."""

    name: str
    hbm_peak_bytes_per_second: float
    memory_bytes: float
    tensor_peak_flops: float = 989e12
    max_clock_mhz: int = 1980
    power_limit_watts: int = 700


H100 = GpuSpec("NVIDIA H100 80GB HBM3", 3.352e12, 80e9)
H200 = GpuSpec("NVIDIA H200", 4.814e12, 141e9)


@dataclass(frozen=True)
class HardwareSpec:
    """The GPUs of a replica, and how they are connected."""

    gpu: GpuSpec = H100
    tensor_parallel: int = 1
    interconnect: Literal["nvlink", "pcie", "fabric"] = "nvlink"
    kv_offload: Literal["host", "disk", "fabric"] | None = None  # Where cached prefixes are loaded from.
    # Adds two GPUs of another tenant: one on the replica's PCIe switch, and one on another switch.
    foreign_gpus: bool = False
    cpus: int = 16
    data_parallel: int = 1  # Engines behind one server. Each has its own GPUs, and steps by itself.
    # On InfiniBand, congestion shows only as transmit waits. RoCE also marks packets, and drops some.
    fabric_kind: Literal["roce", "infiniband"] = "roce"

    @property
    def collectives_over(self) -> str | None:
        """The link that carries the all-reduces, or None on a single GPU."""
        return self.interconnect if self.tensor_parallel > 1 else None

    @property
    def local_gpus(self) -> int:
        """How many of the replica's GPUs are on this node. Over a fabric, half are on another."""
        gpus = self.tensor_parallel * self.data_parallel
        return gpus // 2 if self.collectives_over == "fabric" else gpus

    @property
    def uses_fabric(self) -> bool:
        return "fabric" in (self.collectives_over, self.kv_offload)

    @property
    def uses_pcie(self) -> bool:
        """Whether steps move data over PCIe. Disks and network cards also reach the GPU that way."""
        return self.kv_offload is not None or self.collectives_over in ("pcie", "fabric")

    def find_data_parallel_rank(self, gpu: int) -> int:
        """Returns the rank whose engine uses this GPU of the replica."""
        return gpu // self.tensor_parallel


class StepWork(NamedTuple):
    """What one step has to compute."""

    batch: float  # Requests that each decode one token.
    context_tokens: float  # In the KV cache of those requests.
    prefill_tokens: float = 0
    attended_pairs: float = 0  # Pairs of a prefilled token and an earlier token that it attends to.
    loaded_tokens: float = 0  # Prompt tokens that come from the prefix cache, and are not computed.


# The HBM bytes and the flops of each GPU, and then the seconds in kernels, in collectives, on the CPU,
# waiting for the CPU, and in total. It is a plain tuple for speed, since every step makes one.
StepCost = tuple[float, float, float, float, float, float, float]


def compute_granted_hbm_share(streamer_hbm_demand: float) -> float:
    """Returns the share of the HBM bandwidth it asks for that each side gets, beside a streaming neighbor.

    A saturated memory controller serves each side in proportion to its demand.
    """
    return min(1.0, HBM_SATURATED_RATIO / (_HBM_ACHIEVED_RATIO + streamer_hbm_demand))


def count_collective_bytes_per_token(model: ModelSpec, hardware: HardwareSpec) -> float:
    """Returns the bytes that each GPU sends, and also receives, in the ring all-reduces of one token."""
    ranks = hardware.tensor_parallel
    activation_bytes = _ALL_REDUCES_PER_LAYER * model.layers * _BYTES_PER_VALUE * model.hidden_size
    return activation_bytes * 2 * (ranks - 1) / ranks


class StepCostModel:
    """Computes the cost of steps for one model, hardware and set of conditions.

    Tensor-parallel ranks wait for each other at every layer, so a step is as slow as its slowest GPU.
    """

    def __init__(
        self, model: ModelSpec, hardware: HardwareSpec, conditions: Conditions, cold_cpu_seconds: float = 0.0
    ) -> None:
        gpu = hardware.gpu
        ranks = hardware.tensor_parallel
        self._weight_bytes = _BYTES_PER_VALUE * model.parameters / ranks
        self._read_weight_bytes = self._weight_bytes * (1 + _DRAFT_WEIGHTS_RATIO * model.draft_tokens)
        self._tokens_per_request = 1 + model.draft_tokens
        self._kv_bytes_per_token = model.kv_bytes_per_token / ranks
        self._flops_per_attended_pair = 4 * model.layers * model.hidden_size / ranks
        self._hbm_bytes_per_second = (
            gpu.hbm_peak_bytes_per_second
            * _HBM_ACHIEVED_RATIO
            * compute_granted_hbm_share(conditions.streamer_hbm_demand)
            * (1 - conditions.hbm_retry_share)
            / (1 + _CLOCK_BOUND_SHARE_OF_MEMORY_TIME * (1 / conditions.clock_ratio - 1))
        )
        self._flops_per_second = gpu.tensor_peak_flops * _TENSOR_ACHIEVED_RATIO * conditions.clock_ratio
        self._gpu_share = 1 - conditions.gpu_share_lost
        self._unseen_slowdown = conditions.unseen_slowdown

        self._cpu_seconds_per_step = model.cpu_seconds_per_step
        self._cold_cpu_seconds = cold_cpu_seconds
        memory_delay = _compute_added_time_ratio(conditions.host_memory_share_lost)
        self._cpu_time_factor = conditions.cpu_time_factor * (
            1 + _MEMORY_BOUND_SHARE_OF_CPU_TIME * memory_delay
        )
        self._wait_per_cpu_second = _WAKE_UPS_PER_STEP * (
            _compute_added_time_ratio(conditions.cpu_share_lost)
            + _compute_added_time_ratio(conditions.cpu_share_stolen)
        )

        nvlink_share = (1 - conditions.nvlink_share_lost) * (1 - conditions.nvlink_share_taken)
        pcie_share = 1 - conditions.pcie_share_lost
        fabric_share = 1 - conditions.fabric_share_lost
        pcie_bytes_per_second = PCIE_BYTES_PER_SECOND * pcie_share
        fabric_bytes_per_second = min(pcie_bytes_per_second, FABRIC_BYTES_PER_SECOND * fabric_share)
        link_bytes_per_second, link_share = {
            "nvlink": (NVLINK_BYTES_PER_SECOND * nvlink_share, nvlink_share),
            "pcie": (pcie_bytes_per_second, pcie_share),
            "fabric": (fabric_bytes_per_second, min(pcie_share, fabric_share)),
        }[hardware.interconnect]
        all_reduces = _ALL_REDUCES_PER_LAYER * model.layers if ranks > 1 else 0
        # Small messages queue behind the other traffic, so their latency grows as bandwidth shrinks.
        self._link_seconds = all_reduces * _ALL_REDUCE_LATENCY_SECONDS[hardware.interconnect] / link_share
        collective_bytes = count_collective_bytes_per_token(model, hardware)
        self._link_seconds_per_token = collective_bytes / link_bytes_per_second

        self._load_seconds_per_token = 0.0
        if hardware.kv_offload:
            source_bytes_per_second = {
                "host": PCIE_BYTES_PER_SECOND * (1 - conditions.host_memory_share_lost),
                "disk": DISK_BYTES_PER_SECOND * (1 - conditions.disk_share_lost),
                "fabric": fabric_bytes_per_second,
            }[hardware.kv_offload]
            load_bytes_per_second = min(pcie_bytes_per_second, source_bytes_per_second)
            self._load_seconds_per_token = model.kv_bytes_per_token / load_bytes_per_second

    def costs_the_same_as(self, other: "StepCostModel") -> bool:
        return vars(self) == vars(other)

    def compute_cost(
        self,
        batch: float,
        context_tokens: float,
        prefill_tokens: float,
        attended_pairs: float,
        loaded_tokens: float,
    ) -> StepCost:
        """Returns what a step costs. The arguments are the fields of `StepWork`."""
        tokens = batch * self._tokens_per_request + prefill_tokens
        kv_tokens = context_tokens + prefill_tokens + loaded_tokens
        hbm_bytes = self._read_weight_bytes + self._kv_bytes_per_token * kv_tokens
        # Each 2-byte weight takes 2 flops a token, so the weights' bytes are also their flops.
        flops = self._weight_bytes * tokens + self._flops_per_attended_pair * attended_pairs
        memory_seconds = hbm_bytes / self._hbm_bytes_per_second
        arithmetic_seconds = flops / self._flops_per_second
        # The 3-norm is a smooth maximum, as memory traffic and arithmetic mostly overlap.
        kernel_seconds = (memory_seconds**3 + arithmetic_seconds**3) ** (1 / 3)
        link_seconds = self._link_seconds + self._link_seconds_per_token * tokens
        cpu_seconds = (
            self._cpu_seconds_per_step + _CPU_SECONDS_PER_REQUEST_STEP * batch + self._cold_cpu_seconds
        ) * self._cpu_time_factor
        wait_seconds = cpu_seconds * self._wait_per_cpu_second
        total_seconds = (
            (kernel_seconds + link_seconds) / self._gpu_share
            + self._load_seconds_per_token * loaded_tokens
            + cpu_seconds
            + wait_seconds
        ) * self._unseen_slowdown
        return hbm_bytes, flops, kernel_seconds, link_seconds, cpu_seconds, wait_seconds, total_seconds

    def compute_seconds(self, work: StepWork) -> float:
        """Returns how long a step takes in total."""
        return self.compute_cost(*work)[-1]


def _compute_added_time_ratio(share_lost: float) -> float:
    """Returns the time that losing this share of a resource adds, relative to the time without the loss."""
    return share_lost / (1 - share_lost)
