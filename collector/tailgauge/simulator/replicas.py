"""Seeded draws of a healthy replica, of the flaws in its telemetry, and of decoys that cannot hurt it."""

import bisect
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import CALM
from tailgauge.simulator.fleet import CHAT, CODE, LLAMA_8B, LLAMA_70B, QWEN_14B, TENANTS
from tailgauge.simulator.hardware import H100, H200, Hardware
from tailgauge.simulator.sizing import Sizing, solve
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.traces import ArrivalTrace

_REQUESTS_PER_SECOND = (0.7, 6.0)

# The rates here are placeholders: each is drawn to suit its replica.
WORKLOADS = {
    "chat": CHAT,
    "code": CODE,
    "documents": Workload(1, 3500, 150, length_sigma=0.4),
    "short-outputs": Workload(1, 500, 35, length_sigma=0.6),
    "long-outputs": Workload(1, 600, 700, length_sigma=0.6),
}

# Fields of `NodeSpec`.
MESS: Mapping[str, Callable[[random.Random], dict[str, Any]]] = {
    "sampled-traces": lambda draw: {"trace_sampling_ratio": draw.choice((0.1, 0.25, 0.5))},
    "aborted-requests": lambda draw: {"aborted_ratio": draw.uniform(0.1, 0.3)},
    "missing-samples": lambda draw: {"dropped_sample_ratio": draw.uniform(0.03, 0.2), "holes_per_hour": 18},
    "30s-gpu-counters": lambda draw: {"gpu_interval_seconds": 30},
    "no-engine-series": lambda draw: {"engine_series": False},
    "gauges-only": lambda draw: {"exact_engine_rates": False},
    "hidden-processes": lambda draw: {"processes_visible": False},
}

# Fields of `Conditions`.
_DECOYS: Mapping[str, Callable[[random.Random], dict[str, Any]]] = {
    "idle-cotenant": lambda draw: {"idle_cotenant": True},
    "busy-near-gpu": lambda draw: {"near_gpu_busy_ratio": draw.uniform(0.6, 1)},
    "busy-far-gpu": lambda draw: {"far_gpu_busy_ratio": draw.uniform(0.6, 1)},
    "loud-far-pcie": lambda draw: {"far_pcie_ratio": draw.uniform(0.5, 0.95)},
    "loud-near-pcie": lambda draw: {"pcie_share_lost": draw.uniform(0.5, 0.95)},
    "power-cap-flag": lambda draw: {"clock_event": "power_cap"},
    "busy-other-cores": lambda draw: {"other_cores_busy": draw.uniform(4, 9)},
    "io-pressure": lambda draw: {"disk_share_lost": draw.uniform(0.4, 0.9)},
}


def draw_replica(draw: random.Random, node: str, workload: Workload, **needs: Any) -> NodeSpec:
    """`needs` are fields of `Hardware`."""
    ranks = draw.choice((1, 1, 1, 1, 2, 4))
    hardware = replace(Hardware(draw.choice((H100, H100, H200)), ranks), **needs)
    models = {1: (LLAMA_8B, QWEN_14B), 2: (QWEN_14B,), 4: (LLAMA_70B,)}[hardware.tensor_parallel]
    model = replace(
        draw.choice(models), max_batch=draw.choice((64, 128)), step_budget_tokens=draw.choice((2048, 4096))
    )
    return NodeSpec(
        node,
        "chat",
        model,
        workload,
        lambda now: CALM,
        hardware=hardware,
        drift_ratio=draw.uniform(0.01, 0.03),
        tenants=TENANTS,
        request_ids=True,
        memory_probe=draw.random() < 0.3,
        instance=f"sim-{draw.getrandbits(32):08x}",
        driver=draw.choice(("570.172.08", "580.95.05")),
        clock_offset_seconds=round(draw.gauss(0, 0.003), 4),
    )


def loaded(spec: NodeSpec, prefill_share: float, batch: float) -> NodeSpec:
    """At the request rate that first reaches this share of time in prefill, or this batch."""

    def at(rate: float) -> Workload:
        return replace(spec.workload, requests_per_second=rate)

    def fullness(rate: float) -> float:
        calm = Sizing(spec.model, spec.hardware, at(rate)).calm
        return max(calm.prefill_share / prefill_share, calm.decode.batch / batch)

    return replace(spec, workload=at(solve(fullness, 1, *_REQUESTS_PER_SECOND)))


def with_traffic(
    draw: random.Random, spec: NodeSpec, trace: ArrivalTrace, onset_seconds: int, end_seconds: int
) -> NodeSpec:
    """Real traces have idle minutes, and a trouble in one of those would hurt nobody."""
    rate = spec.workload.requests_per_second
    scale = rate / trace.requests_per_second

    def lowest_rate(offset_seconds: float) -> float:
        edges = (0, onset_seconds, (onset_seconds + end_seconds) / 2, end_seconds)
        counts = []
        for seconds in edges:
            laps, rest = divmod(offset_seconds + seconds * scale, trace.seconds)
            counts.append(laps * len(trace.arrival_seconds) + bisect.bisect(trace.arrival_seconds, rest))
        return min((counts[part + 1] - counts[part]) / (edges[part + 1] - edges[part]) for part in range(3))

    offsets = [draw.uniform(0, trace.seconds) for _ in range(30)]
    offset = max(offsets, key=lambda offset: min(lowest_rate(offset), rate / 2))
    return replace(spec, workload=replace(spec.workload, trace_offset_seconds=offset))


def harmless_decoys(hardware: Hardware) -> list[str]:
    harmful = {"loud-near-pcie": hardware.uses_pcie, "io-pressure": hardware.kv_offload == "disk"}
    return [name for name in _DECOYS if not harmful.get(name)]


def draw_decoy(draw: random.Random, name: str) -> dict[str, Any]:
    return _DECOYS[name](draw)
