"""Lists the simulated faults that can bring about each cause, and sets how strong a fault is."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.sizing import SteadyStateEstimator, solve_by_bisection
from tailgauge.simulator.spec import EngineRestart, NodeSpec

# What a fault does: it lengthens every step, lengthens mainly prefills, adds work, or stops the responses.
FaultEffect = Literal["steps", "prefills", "load", "outage"]

# A fault on the path of cached prefixes is made this much stronger. Prompts that miss the cache load
# nothing, and take the longest, so they dilute its slowdown.
_PREFILL_STRENGTH_FACTOR = 1.15
_MAX_CPU_FROZEN_SHARE = 0.85

BURST_SECONDS_RANGE = (0.04, 0.5)
BURST_EVERY_SECONDS_RANGE = (1.0, 10.0)
# Micro-bursts that take less of the engine's time than this harm nobody. With more, they are a steady load.
_MIN_BURST_COST_RATIO = 0.02
_MAX_BURST_TIME_RATIO = 0.15
# Time slices are about 2 ms long, so a burst does not stop the engine. With the switching, it takes a little
# over half of the GPU's time. A job with three contexts takes more.
_GPU_BURST_SHARES = (0.55, 0.55, 0.77)


class StrengthRange(NamedTuple):
    """The field of `Conditions` that sets how strong a fault is, and the values that it may take."""

    field: str
    mildest: float
    harshest: float


@dataclass(frozen=True)
class SimulatedFault:
    """One mechanism of a cause, and what it needs of the replica and of its telemetry."""

    name: str
    strength: StrengthRange | None = None
    fixed_conditions: Mapping[str, Any] = field(default_factory=dict)  # Other fields of `Conditions`.
    effect: FaultEffect = "steps"
    hardware: Mapping[str, Any] = field(default_factory=dict)  # Fields of `HardwareSpec`.
    model: Mapping[str, Any] = field(default_factory=dict)  # Fields of `ModelSpec`.
    node_options: Mapping[str, Any] = field(default_factory=dict)  # Fields of `NodeSpec`.
    burst_field: str | None = None  # The field of `Conditions` that gets its micro-bursts, if it has any.
    batch_range: tuple[float, float] = (6, 14)  # The healthy batch size, if the effect is "load".
    culprit_field: str | None = None  # The field of `NodeSpec` that names the process to blame.
    sibling_count: int = 0  # Healthy replicas on other nodes, where only a comparison can show the fault.
    on_gpu: bool = False  # Whether it can affect one GPU out of several.
    incompatible_flaws: tuple[str, ...] = ()  # Flaws of telemetry that would remove all evidence of it.


_STREAMER = StrengthRange("streamer_hbm_demand", 0.2, 2.5)
_PCIE = StrengthRange("pcie_share_lost", 0.3, 0.95)
_FABRIC = StrengthRange("fabric_share_lost", 0.2, 0.92)
_HOST_MEMORY = StrengthRange("host_memory_share_lost", 0.2, 0.9)
_HBM_RETRIES = StrengthRange("hbm_retry_share", 0.05, 0.75)
NO_ENGINE_SERIES = "no-engine-series"

TIME_SLICED = SimulatedFault(
    "time-sliced", StrengthRange("gpu_share_lost", 0.05, 0.75), culprit_field="gpu_neighbor", on_gpu=True
)
CPU_HOG = SimulatedFault("cpu-hog", StrengthRange("cpu_share_lost", 0.05, 0.85), culprit_field="cpu_neighbor")
THERMAL = SimulatedFault(
    "thermal", StrengthRange("clock_ratio", 0.9, 0.3), {"clock_event": "thermal"}, on_gpu=True
)
FABRIC_COLLECTIVES = SimulatedFault(
    "fabric-collectives", _FABRIC, hardware={"tensor_parallel": 4, "interconnect": "fabric"}
)
HANG = SimulatedFault(
    "hang",
    fixed_conditions={"stalled": True},
    effect="outage",
    incompatible_flaws=(NO_ENGINE_SERIES, "missing-samples"),
)

# A scenario draws one of its cause's faults. One that is listed several times is drawn more often.
FAULTS: Mapping[str, tuple[SimulatedFault, ...]] = {
    "gpu_neighbor": (
        TIME_SLICED,
        TIME_SLICED,
        TIME_SLICED,
        SimulatedFault("hbm-streamer", _STREAMER, culprit_field="gpu_neighbor", on_gpu=True),
        SimulatedFault(
            "mps", _STREAMER, node_options={"mps_server": True}, culprit_field="gpu_neighbor", on_gpu=True
        ),
    ),
    "pcie_neighbor": (
        SimulatedFault(
            "kv-offload",
            _PCIE,
            effect="prefills",
            hardware={"kv_offload": "host", "foreign_gpus": True},
            culprit_field="pcie_neighbor",
        ),
        SimulatedFault(
            "pcie-collectives",
            _PCIE,
            hardware={"tensor_parallel": 2, "interconnect": "pcie", "foreign_gpus": True},
            culprit_field="pcie_neighbor",
        ),
    ),
    "cpu_neighbor": (
        CPU_HOG,
        CPU_HOG,
        SimulatedFault("steal", StrengthRange("cpu_share_stolen", 0.05, 0.85)),
    ),
    "hidden_contention": (
        SimulatedFault("probe", _HOST_MEMORY, node_options={"memory_probe": True}),
        SimulatedFault("siblings", _HOST_MEMORY, node_options={"memory_probe": False}, sibling_count=2),
    ),
    "fabric_congestion": (
        FABRIC_COLLECTIVES,
        SimulatedFault("fabric-kv", _FABRIC, effect="prefills", hardware={"kv_offload": "fabric"}),
    ),
    "storage_contention": (
        SimulatedFault(
            "disk-offload",
            StrengthRange("disk_share_lost", 0.2, 0.9),
            effect="prefills",
            hardware={"kv_offload": "disk"},
        ),
    ),
    "gpu_throttling": (
        THERMAL,
        SimulatedFault(
            "power-cap", StrengthRange("clock_ratio", 0.9, 0.45), {"clock_event": "power_cap"}, on_gpu=True
        ),
        SimulatedFault(
            "power-brake", StrengthRange("clock_ratio", 0.5, 0.2), {"clock_event": "power_brake"}, on_gpu=True
        ),
    ),
    "gpu_fault": (
        SimulatedFault("xid", _HBM_RETRIES, {"xid_code": 92}, on_gpu=True),
        SimulatedFault("ecc", _HBM_RETRIES, {"ecc_uncorrected": True}, on_gpu=True),
        SimulatedFault("lost-gpu", fixed_conditions={"gpu_lost": True}, effect="outage", on_gpu=True),
    ),
    "own_load": (SimulatedFault("burst", StrengthRange("load_factor", 1.8, 8), effect="load"),),
    "long_prefill": (SimulatedFault("long-prompts", StrengthRange("prompt_factor", 2, 12), effect="load"),),
    "kv_cache_pressure": (
        SimulatedFault(
            "long-outputs",
            StrengthRange("output_factor", 1.5, 12),
            effect="load",
            incompatible_flaws=(NO_ENGINE_SERIES,),
        ),
    ),
    "cache_misses": (
        SimulatedFault(
            "evicted-prefixes",
            StrengthRange("cache_miss_ratio", 0.5, 1),
            effect="load",
            incompatible_flaws=(NO_ENGINE_SERIES,),
        ),
    ),
    "cpu_quota": (SimulatedFault("quota"),),
    "cold_start": (SimulatedFault("restart"),),
    "engine_stall": (HANG,),
    "request_failures": (
        SimulatedFault("503", effect="outage", node_options={"rejection_http_status": 503}),
    ),
    "rate_limited": (SimulatedFault("429", effect="outage"),),
    "unexplained": (
        SimulatedFault(
            "unseen", StrengthRange("unseen_slowdown", 1.0, 3.0), node_options={"memory_probe": False}
        ),
    ),
}


def apply_fault(
    rng: random.Random,
    spec: NodeSpec,
    cause: str,
    fault: SimulatedFault,
    slowdown: float,
    unix_seconds: range,
) -> tuple[NodeSpec, dict[str, Any]]:
    """Sets up a fault so that it slows the replica by about `slowdown` during `unix_seconds`.

    Returns the spec, with any restart or cache size that the fault needs, and the fields of `Conditions`
    that hold while the fault lasts.
    """
    estimator = SteadyStateEstimator(spec.model, spec.hardware, spec.workload)
    healthy = estimator.healthy
    fields = dict(fault.fixed_conditions)
    if cause == "cold_start":
        down_seconds = rng.randint(5, 15)
        # The extra time starts well above its mean: it fades to 0, and the fast late steps are the most.
        cold_cpu_seconds = 2.5 * (slowdown - 1) * healthy.tpot_seconds
        warm_up_seconds = len(unix_seconds) - down_seconds
        restart = EngineRestart(unix_seconds.start, down_seconds, warm_up_seconds, cold_cpu_seconds)
        return replace(spec, restarts=(restart,)), fields
    if cause == "cpu_quota":
        # The last term makes up for the step that is under way when the quota runs out, which loses less.
        frozen_share = 1 - 1 / slowdown + 5 * healthy.tpot_seconds
        return spec, {"cpu_frozen_share": min(_MAX_CPU_FROZEN_SHARE, frozen_share)}
    if cause in ("rate_limited", "request_failures"):
        return spec, {"rejected_ratio": rng.uniform(0.25, 0.9)}
    if fields.get("gpu_lost"):
        return replace(spec, restarts=(EngineRestart(unix_seconds.stop, down_seconds=0),)), fields
    if fault.burst_field:
        share = rng.choice(_GPU_BURST_SHARES) if fault.burst_field == "gpu_bursts" else 1.0
        return spec, {fault.burst_field: _draw_harmful_bursts(rng, share)}
    if fault.strength is None:
        return spec, fields

    def solve_strength(
        strength: StrengthRange, estimate_effect: Callable[[Conditions], float], wanted_effect: float
    ) -> dict[str, Any]:
        def estimate_effect_at(value: float) -> float:
            trial_fields: dict[str, Any] = fields | {strength.field: value}
            return estimate_effect(Conditions(**trial_fields))

        value = solve_by_bisection(estimate_effect_at, wanted_effect, strength.mildest, strength.harshest)
        return fields | {strength.field: value}

    if cause == "kv_cache_pressure":
        # The cache is sized to hold the usual peaks, and outputs grow until they fill it on average.
        capacity_tokens = round(healthy.decode.context_tokens * (1 + 5 / math.sqrt(healthy.decode.batch)))
        spec = replace(spec, model=replace(spec.model, kv_capacity_tokens=capacity_tokens))
        return spec, solve_strength(
            fault.strength,
            lambda conditions: estimator.estimate(conditions).decode.context_tokens,
            capacity_tokens * rng.uniform(1.0, 1.3),
        )
    if fault.effect == "prefills":
        wanted_slowdown = slowdown * _PREFILL_STRENGTH_FACTOR
        return spec, solve_strength(fault.strength, estimator.estimate_prefill_slowdown, wanted_slowdown)
    if fault.effect == "load":
        return spec, solve_strength(fault.strength, estimator.estimate_load_slowdown, slowdown)
    return spec, solve_strength(fault.strength, estimator.estimate_step_slowdown, slowdown)


def _draw_harmful_bursts(rng: random.Random, share: float) -> MicroBursts:
    """Draws micro-bursts that take this share of a resource. Short ones come often, and long ones rarely."""
    seconds = draw_log_uniform(rng, *BURST_SECONDS_RANGE)
    min_every_seconds = max(BURST_EVERY_SECONDS_RANGE[0], seconds / _MAX_BURST_TIME_RATIO)
    max_every_seconds = min(BURST_EVERY_SECONDS_RANGE[1], seconds * share / _MIN_BURST_COST_RATIO)
    every_seconds = draw_log_uniform(rng, min_every_seconds, max_every_seconds)
    return MicroBursts(seconds, every_seconds, share, seed=rng.getrandbits(32))


def draw_log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
