"""What can make a replica slow, or make its requests fail."""

from enum import StrEnum


class Kind(StrEnum):
    NEIGHBOR = "neighbor"
    SUSPECTED = "suspected"
    INFRASTRUCTURE = "infrastructure"
    OWN = "own"
    PROVIDER = "provider"
    UNKNOWN = "unknown"

    @property
    def is_outside(self) -> bool:
        return self not in (Kind.OWN, Kind.UNKNOWN)


class Responsible(StrEnum):
    US = "us"
    PROVIDER = "provider"
    UNKNOWN = "unknown"


class Cause(StrEnum):
    GPU_NEIGHBOR = "gpu_neighbor"
    PCIE_NEIGHBOR = "pcie_neighbor"
    CPU_NEIGHBOR = "cpu_neighbor"
    HIDDEN_CONTENTION = "hidden_contention"
    FABRIC_CONGESTION = "fabric_congestion"
    STORAGE_CONTENTION = "storage_contention"
    GPU_THROTTLING = "gpu_throttling"
    GPU_FAULT = "gpu_fault"
    OWN_LOAD = "own_load"
    LONG_PREFILL = "long_prefill"
    KV_CACHE_PRESSURE = "kv_cache_pressure"
    CACHE_MISSES = "cache_misses"
    CPU_QUOTA = "cpu_quota"
    COLD_START = "cold_start"
    ENGINE_STALL = "engine_stall"
    REQUEST_FAILURES = "request_failures"
    RATE_LIMITED = "rate_limited"
    UNEXPLAINED = "unexplained"

    @property
    def label(self) -> str:
        return _TABLE[self][0]

    @property
    def kind(self) -> Kind:
        return _TABLE[self][1]

    @property
    def is_outage(self) -> bool:
        """Whether it can keep requests from being served at all."""
        return self in (Cause.ENGINE_STALL, Cause.GPU_FAULT, Cause.REQUEST_FAILURES)

    @property
    def follows_traffic(self) -> bool:
        """The replica is sound, and whichever one got the same requests would be as slow."""
        return self in (Cause.OWN_LOAD, Cause.LONG_PREFILL, Cause.KV_CACHE_PRESSURE, Cause.CACHE_MISSES)


_TABLE = {
    Cause.GPU_NEIGHBOR: ("GPU neighbor", Kind.NEIGHBOR),
    Cause.PCIE_NEIGHBOR: ("PCIe neighbor", Kind.NEIGHBOR),
    Cause.CPU_NEIGHBOR: ("CPU neighbor", Kind.NEIGHBOR),
    Cause.HIDDEN_CONTENTION: ("Suspected contention", Kind.SUSPECTED),
    Cause.FABRIC_CONGESTION: ("Fabric congestion", Kind.INFRASTRUCTURE),
    Cause.STORAGE_CONTENTION: ("Storage contention", Kind.INFRASTRUCTURE),
    Cause.GPU_THROTTLING: ("GPU throttling", Kind.INFRASTRUCTURE),
    Cause.GPU_FAULT: ("GPU fault", Kind.INFRASTRUCTURE),
    Cause.OWN_LOAD: ("Own load", Kind.OWN),
    Cause.LONG_PREFILL: ("Long prompts", Kind.OWN),
    Cause.KV_CACHE_PRESSURE: ("KV cache pressure", Kind.OWN),
    Cause.CACHE_MISSES: ("Prefix cache misses", Kind.OWN),
    Cause.CPU_QUOTA: ("CPU quota", Kind.OWN),
    Cause.COLD_START: ("Cold start", Kind.OWN),
    Cause.ENGINE_STALL: ("Engine stall", Kind.OWN),
    Cause.REQUEST_FAILURES: ("Failing requests", Kind.UNKNOWN),
    Cause.RATE_LIMITED: ("Rate limited", Kind.PROVIDER),
    Cause.UNEXPLAINED: ("Unexplained", Kind.UNKNOWN),
}
