"""Draws a healthy replica for a scenario, with flaws in its telemetry and decoys that cannot slow it."""

import bisect
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tailgauge.simulator.arrivals import Workload, draw_bursty_workload
from tailgauge.simulator.conditions import HEALTHY
from tailgauge.simulator.demo_fleet import CHAT, CODE, LLAMA_8B, LLAMA_70B, QWEN_14B, TENANTS
from tailgauge.simulator.faults import BURST_EVERY_SECONDS_RANGE, BURST_SECONDS_RANGE, draw_log_uniform
from tailgauge.simulator.hardware import H100, H200, HardwareSpec
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.noise import MachineNoise
from tailgauge.simulator.sizing import SteadyStateEstimator, solve_by_bisection
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.traces import ArrivalTrace

_REQUESTS_PER_SECOND_RANGE = (0.7, 6.0)
_MODELS_BY_TENSOR_PARALLEL = {1: (LLAMA_8B, QWEN_14B), 2: (QWEN_14B,), 4: (LLAMA_70B,)}
_MEMORY_PROBE_CHANCE = 0.3
_TRACE_OFFSETS_TRIED = 30
# A replica with bursty traffic is sized for its busy periods, and has more load in them than a steady one.
_BUSY_LOAD_FACTOR = 1.5
_TOKEN_GAPS_CHANCE = 0.75
_CURRENT_AGENT_CHANCE = 0.75
_NOISE_CHANCE = 0.5
# The real captures ran on the CPUs of a shared virtual machine, which is the noisy end of what to expect.
_MIN_NOISE_FACTOR = 0.2

# The rates here are placeholders. `set_request_rate` chooses one to suit each replica.
WORKLOADS = {
    "chat": CHAT,
    "code": CODE,
    "documents": Workload(1, 3500, 150, length_sigma=0.4),
    "short-outputs": Workload(1, 500, 35, length_sigma=0.6),
    "long-outputs": Workload(1, 600, 700, length_sigma=0.6),
}

# Each draws the fields of `NodeSpec` that give the telemetry this flaw.
TELEMETRY_FLAWS: Mapping[str, Callable[[random.Random], dict[str, Any]]] = {
    "sampled-traces": lambda rng: {"trace_sampling_ratio": rng.choice((0.1, 0.25, 0.5))},
    "aborted-requests": lambda rng: {"aborted_ratio": rng.uniform(0.1, 0.3)},
    "missing-samples": lambda rng: {"dropped_sample_ratio": rng.uniform(0.03, 0.2), "holes_per_hour": 18},
    "30s-gpu-counters": lambda rng: {"gpu_interval_seconds": 30},
    "no-engine-series": lambda rng: {"engine_series": False},
    "gauges-only": lambda rng: {"exact_engine_rates": False},
    "hidden-processes": lambda rng: {"processes_visible": False},
}

# A decoy is activity that shows in the counters and slows nothing, so blaming it is a false accusation.
# Each draws the fields of `Conditions` that make it.
_DECOYS: Mapping[str, Callable[[random.Random], dict[str, Any]]] = {
    "idle-cotenant": lambda rng: {"idle_cotenant": True},
    "busy-near-gpu": lambda rng: {"near_gpu_busy_ratio": rng.uniform(0.6, 1)},
    "busy-far-gpu": lambda rng: {"far_gpu_busy_ratio": rng.uniform(0.6, 1)},
    "loud-far-pcie": lambda rng: {"far_pcie_ratio": rng.uniform(0.5, 0.95)},
    "loud-near-pcie": lambda rng: {"pcie_share_lost": rng.uniform(0.5, 0.95)},
    "power-cap-flag": lambda rng: {"clock_event": "power_cap"},
    "busy-other-cores": lambda rng: {"other_cores_busy": rng.uniform(4, 9)},
    "io-pressure": lambda rng: {"disk_share_lost": rng.uniform(0.4, 0.9)},
}

# For each decoy that works in micro-bursts: its field of `Conditions`, and the range of its intensity.
BURSTY_DECOYS = {
    "bursts-on-other-cores": ("other_core_bursts", (1.0, 4.0)),
    "bursts-on-far-gpu": ("far_gpu_bursts", (0.8, 1.0)),
}

# A process that uses the replica's own GPU, but for under 1% of the time. The driver can credit it with more.
LIGHT_GPU_USER = "light-gpu-user"
_LIGHT_USER_WAKES_PER_SECOND_RANGE = (1.0, 15.0)


def draw_replica(rng: random.Random, node: str, workload: Workload, **hardware_fields: Any) -> NodeSpec:
    """Draws the hardware, model and engine limits of a healthy replica.

    `hardware_fields` are the fields of `HardwareSpec` that the scenario needs, and are not drawn.
    """
    tensor_parallel = rng.choice((1, 1, 1, 1, 2, 4))
    gpu = rng.choice((H100, H100, H200))
    hardware = replace(HardwareSpec(gpu, tensor_parallel), **hardware_fields)
    model = rng.choice(_MODELS_BY_TENSOR_PARALLEL[hardware.tensor_parallel])
    model = replace(model, max_batch=rng.choice((64, 128)), step_budget_tokens=rng.choice((2048, 4096)))
    return NodeSpec(
        node,
        "chat",
        model,
        workload,
        conditions=lambda now: HEALTHY,
        hardware=hardware,
        drift_ratio=rng.uniform(0.01, 0.03),
        tenants=TENANTS,
        request_ids=True,
        memory_probe=rng.random() < _MEMORY_PROBE_CHANCE,
        instance=f"sim-{rng.getrandbits(32):08x}",
        driver=rng.choice(("570.172.08", "580.95.05")),
        clock_offset_seconds=round(rng.gauss(0, 0.003), 4),
    )


def draw_gaps_and_noise(rng: random.Random, spec: NodeSpec, max_noise_factor: float = 1.0) -> NodeSpec:
    """Returns the spec with token gaps more often than not, and half of the time on a noisy machine.

    A noise factor of 1 gives the noise of the real captures.
    """
    noise = MachineNoise().scale(draw_log_uniform(rng, _MIN_NOISE_FACTOR, max_noise_factor))
    return replace(
        spec,
        token_gaps="plugin" if rng.random() < _TOKEN_GAPS_CHANCE else None,
        current_agent=rng.random() < _CURRENT_AGENT_CHANCE,
        noise=noise if rng.random() < _NOISE_CHANCE else None,
    )


def set_request_rate(spec: NodeSpec, prefill_share: float, batch: float) -> NodeSpec:
    """Returns the spec at the lowest rate that reaches this share of time in prefill, or this batch size."""

    def estimate_utilization(requests_per_second: float) -> float:
        workload = replace(spec.workload, requests_per_second=requests_per_second)
        steady_state = SteadyStateEstimator(spec.model, spec.hardware, workload).healthy
        return max(steady_state.prefill_share / prefill_share, steady_state.decode.batch / batch)

    rate_range = (rate * spec.hardware.data_parallel for rate in _REQUESTS_PER_SECOND_RANGE)
    rate = solve_by_bisection(estimate_utilization, 1, *rate_range)
    return replace(spec, workload=replace(spec.workload, requests_per_second=rate))


def make_arrivals_bursty(rng: random.Random, spec: NodeSpec) -> NodeSpec:
    """Returns the spec with its requests in busy periods, and pauses between them."""
    busy_requests_per_second = _BUSY_LOAD_FACTOR * spec.workload.requests_per_second
    return replace(spec, workload=draw_bursty_workload(rng, spec.workload, busy_requests_per_second))


def start_trace_where_busy(
    rng: random.Random, spec: NodeSpec, trace: ArrivalTrace, onset_seconds: int, end_seconds: int
) -> NodeSpec:
    """Returns the spec with a trace offset that gives traffic before the fault and in both of its halves.

    Real traces have idle minutes, and a fault during one of those would slow no request.
    """
    mean_rate = spec.workload.requests_per_second
    replay_speed = mean_rate / trace.requests_per_second
    edges_seconds = (0, onset_seconds, (onset_seconds + end_seconds) / 2, end_seconds)

    def count_arrivals_before(trace_seconds: float) -> float:
        loops, rest_seconds = divmod(trace_seconds, trace.seconds)
        return loops * len(trace.arrival_seconds) + bisect.bisect(trace.arrival_seconds, rest_seconds)

    def score_offset(offset_seconds: float) -> float:
        """Returns the rate of the quietest part. Half the mean is enough, so peaks are not favored."""
        rates = [mean_rate / 2]
        for start, end in pairwise(edges_seconds):
            before_start = count_arrivals_before(offset_seconds + start * replay_speed)
            before_end = count_arrivals_before(offset_seconds + end * replay_speed)
            rates.append((before_end - before_start) / (end - start))
        return min(rates)

    offsets = [rng.uniform(0, trace.seconds) for _ in range(_TRACE_OFFSETS_TRIED)]
    best_offset = max(offsets, key=score_offset)
    return replace(spec, workload=replace(spec.workload, trace_offset_seconds=best_offset))


def list_harmless_decoys(hardware: HardwareSpec) -> list[str]:
    """Returns the names of the steady decoys, without those that take a resource which this replica uses."""
    is_harmful = {"loud-near-pcie": hardware.uses_pcie, "io-pressure": hardware.kv_offload == "disk"}
    return [name for name in _DECOYS if not is_harmful.get(name)]


def draw_decoy(rng: random.Random, name: str) -> dict[str, Any]:
    """Returns the fields of `Conditions` that make this decoy."""
    if name == LIGHT_GPU_USER:
        return {"light_user_wakes_per_second": draw_log_uniform(rng, *_LIGHT_USER_WAKES_PER_SECOND_RANGE)}
    if name not in BURSTY_DECOYS:
        return _DECOYS[name](rng)
    field, intensity_range = BURSTY_DECOYS[name]
    bursts = MicroBursts(
        draw_log_uniform(rng, *BURST_SECONDS_RANGE),
        draw_log_uniform(rng, *BURST_EVERY_SECONDS_RANGE),
        rng.uniform(*intensity_range),
        seed=rng.getrandbits(32),
    )
    return {field: bursts}
