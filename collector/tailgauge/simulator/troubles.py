"""The ways in which each cause can strike, and what each needs of the replica and of its telemetry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Trouble:
    name: str
    # The field of `Conditions` that sets its strength, with the mildest and the harshest value.
    dial: tuple[str, float, float] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Other fields of `Conditions`.
    # What it lengthens: every step, mainly prefills, the work asked for, or it stops the answers.
    effect: Literal["steps", "prefills", "load", "outage"] = "steps"
    hardware: Mapping[str, Any] = field(default_factory=dict)  # Fields of `Hardware`.
    options: Mapping[str, Any] = field(default_factory=dict)  # Fields of `NodeSpec`.
    culprit_field: str | None = None  # The field of `NodeSpec` that names the process.
    siblings: int = 0
    on_gpu: bool = False  # It can strike one GPU of several.
    never_with: tuple[str, ...] = ()  # Mess that would remove its evidence.


_STREAMER = ("streamer_hbm_demand", 0.2, 2.5)
_PCIE = ("pcie_share_lost", 0.3, 0.95)
_FABRIC = ("fabric_share_lost", 0.2, 0.92)
_HOST_MEMORY = ("host_memory_share_lost", 0.2, 0.9)
_RETRIES = ("hbm_retry_share", 0.05, 0.75)
_UNSEEN = ("unseen_slowdown", 1.0, 3.0)
_NO_ENGINE = "no-engine-series"

TROUBLES: Mapping[str, tuple[Trouble, ...]] = {
    "gpu_neighbor": (
        *[Trouble("time-sliced", ("gpu_share_lost", 0.05, 0.75), culprit_field="gpu_neighbor", on_gpu=True)]
        * 3,
        Trouble("hbm-streamer", _STREAMER, culprit_field="gpu_neighbor", on_gpu=True),
        Trouble("mps", _STREAMER, options={"mps_server": True}, culprit_field="gpu_neighbor", on_gpu=True),
    ),
    "pcie_neighbor": (
        Trouble(
            "kv-offload",
            _PCIE,
            effect="prefills",
            hardware={"kv_offload": "host", "foreign_gpus": True},
            culprit_field="pcie_neighbor",
        ),
        Trouble(
            "pcie-collectives",
            _PCIE,
            hardware={"tensor_parallel": 2, "interconnect": "pcie", "foreign_gpus": True},
            culprit_field="pcie_neighbor",
        ),
    ),
    "cpu_neighbor": (
        *[Trouble("cpu-hog", ("cpu_share_lost", 0.05, 0.85), culprit_field="cpu_neighbor")] * 2,
        Trouble("steal", ("cpu_share_stolen", 0.05, 0.85)),
    ),
    "hidden_contention": (
        Trouble("probe", _HOST_MEMORY, options={"memory_probe": True}),
        Trouble("siblings", _HOST_MEMORY, options={"memory_probe": False}, siblings=2),
    ),
    "fabric_congestion": (
        Trouble("fabric-collectives", _FABRIC, hardware={"tensor_parallel": 4, "interconnect": "fabric"}),
        Trouble("fabric-kv", _FABRIC, effect="prefills", hardware={"kv_offload": "fabric"}),
    ),
    "storage_contention": (
        Trouble(
            "disk-offload", ("disk_share_lost", 0.2, 0.9), effect="prefills", hardware={"kv_offload": "disk"}
        ),
    ),
    "gpu_throttling": (
        Trouble("thermal", ("clock_ratio", 0.9, 0.3), {"clock_event": "thermal"}, on_gpu=True),
        Trouble("power-cap", ("clock_ratio", 0.9, 0.45), {"clock_event": "power_cap"}, on_gpu=True),
        Trouble("power-brake", ("clock_ratio", 0.5, 0.2), {"clock_event": "power_brake"}, on_gpu=True),
    ),
    "gpu_fault": (
        Trouble("xid", _RETRIES, {"xid_code": 92}, on_gpu=True),
        Trouble("ecc", _RETRIES, {"ecc_uncorrected": True}, on_gpu=True),
        Trouble("lost-gpu", fixed={"gpu_lost": True}, effect="outage", on_gpu=True),
    ),
    "own_load": (Trouble("burst", ("load_factor", 1.8, 8), effect="load"),),
    "long_prefill": (Trouble("long-prompts", ("prompt_factor", 2, 12), effect="load"),),
    "kv_cache_pressure": (
        Trouble("long-outputs", ("output_factor", 1.5, 12), effect="load", never_with=(_NO_ENGINE,)),
    ),
    "cache_misses": (
        Trouble("evicted-prefixes", ("cache_miss_ratio", 0.5, 1), effect="load", never_with=(_NO_ENGINE,)),
    ),
    "cpu_quota": (Trouble("quota"),),
    "cold_start": (Trouble("restart"),),
    "engine_stall": (
        Trouble("hang", fixed={"stalled": True}, effect="outage", never_with=(_NO_ENGINE, "missing-samples")),
    ),
    "request_failures": (Trouble("503", effect="outage", options={"rejection_http_status": 503}),),
    "rate_limited": (Trouble("429", effect="outage"),),
    "unexplained": (Trouble("unseen", _UNSEEN, options={"memory_probe": False}),),
}
