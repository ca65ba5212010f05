"""What the charts over time show, and why each may be empty."""

from tailgauge.analysis.tracks import EXPECTED, Panel
from tailgauge.model.causes import Cause

_NO_GPU = "no agent has sent this counter for these GPUs"
_NOT_ANALYSED = "no request in this range has been analysed"
_NO_ENGINE = "no agent has read the engine's metrics"

LATENCY = Panel(
    "Time per output token (TPOT)",
    "ms",
    1000,
    {"observed_tpot_seconds": "observed", "expected_tpot_seconds": EXPECTED},
    _NOT_ANALYSED,
)
TTFT = Panel("Time to first token (TTFT)", "ms", 1000, {"ttft_seconds": "median"}, _NOT_ANALYSED)
LOAD = Panel(
    "Own load", "requests", 1, {"batch_size": "decoding", "requests_waiting": "waiting"}, _NOT_ANALYSED
)
BATCH = Panel("Load", "requests", 1, {"batch_size": "decoding at once, per replica"}, _NOT_ANALYSED)
QUEUE = Panel("Queue", "requests", 1, {"requests_waiting": "waiting, per replica"}, _NO_ENGINE)
KV_CACHE = Panel("KV cache", "% in use", 100, {"kv_cache_ratio": "in use"}, _NO_ENGINE, 100)
CONTENTION = Panel(
    "Contention",
    "% of time",
    100,
    {
        "runqueue_wait_ratio": "engine waiting for a CPU",
        "foreign_sm_active_ratio": "other processes on its GPU",
    },
    "no agent has seen this replica's processes",
    100,
)

_PCIE_LINES = {"pcie_rx_bytes_per_second": "into the GPU", "pcie_tx_bytes_per_second": "out of the GPU"}
OF_GPUS = (
    Panel("HBM bandwidth", "% of peak", 100, {"hbm_bandwidth_ratio": "bandwidth"}, _NO_GPU, 100),
    Panel(
        "SM occupancy",
        "%",
        100,
        {"sm_occupancy_ratio": "occupancy", "sm_active_ratio": "SMs active"},
        _NO_GPU,
        100,
    ),
    Panel("PCIe traffic", "MB/s", 1e-6, _PCIE_LINES, _NO_GPU),
    # From GPUs without GPM, and nvidia-smi's logs.
    Panel(
        "Time with any activity (not bandwidth or occupancy)",
        "% of time",
        100,
        {"gpu_busy_time_ratio": "a kernel running", "memory_busy_time_ratio": "memory in use"},
        "",
        100,
    ),
    Panel(
        "PCIe traffic, in glimpses of 20 ms",
        "MB/s",
        1e-6,
        {name.replace("_bytes", "_spot_bytes"): label for name, label in _PCIE_LINES.items()},
        "",
    ),
)

# The rest come from samples alone.
CLOCKS = Panel("GPU clocks", "MHz", 1, {"sm_clock_mhz": "SM clock"}, _NO_GPU)
ON_GPU = Panel(
    "Each process on the GPUs",
    "% SM active",
    100,
    {},
    "no agent has seen how active the GPUs' processes are",
    100,
)
ON_CPU = Panel("Each process on the CPUs", "cores", 1, {}, "no agent has seen the node's processes")
CPU_WAIT = Panel(
    "The engine's wait for a CPU",
    "% of time",
    100,
    {"runqueue_wait_ratio": "in the run queue", "cpu_throttled_ratio": "held by its quota"},
    "",
    100,
)
NEAR_PCIE = Panel("PCIe traffic of other GPUs on the same switch", "MB/s", 1e-6, _PCIE_LINES, "")

# Shown only for the causes that they bear on.
OF_CAUSES: dict[Cause, tuple[tuple[str, Panel], ...]] = {
    Cause.CPU_NEIGHBOR: (
        ("host", Panel("CPU steal", "% of time", 100, {"cpu_steal_ratio": "steal"}, "", 100)),
    ),
    Cause.HIDDEN_CONTENTION: (
        ("host", Panel("Host memory probe", "GB/s", 1e-9, {"probe_memory_bytes_per_second": "copied"}, "")),
    ),
    Cause.FABRIC_CONGESTION: (
        ("host", Panel("Fabric congestion", "a second", 1, {"fabric_congestion_per_second": "signals"}, "")),
    ),
    Cause.STORAGE_CONTENTION: (
        ("host", Panel("I/O pressure", "% of time", 100, {"io_pressure_ratio": "stalled"}, "", 100)),
    ),
    Cause.GPU_THROTTLING: (
        ("gpu", Panel("GPU temperature", "°C", 1, {"temperature_celsius": "temperature"}, "")),
        ("gpu", Panel("GPU power", "W", 1, {"power_watts": "power"}, "")),
    ),
    Cause.KV_CACHE_PRESSURE: (
        ("engine", KV_CACHE),
        ("engine", Panel("Preemptions", "a second", 1, {"preemptions_per_second": "preemptions"}, "")),
    ),
    Cause.CACHE_MISSES: (
        ("engine", Panel("Prefix cache hits", "%", 100, {"prefix_cache_hit_ratio": "hits"}, "", 100)),
    ),
    Cause.LONG_PREFILL: (
        ("engine", Panel("Prefill", "tokens/s", 1, {"prefill_tokens_per_second": "computed"}, "")),
    ),
    Cause.ENGINE_STALL: (
        ("engine", Panel("Output", "tokens/s", 1, {"output_tokens_per_second": "tokens"}, "")),
        ("engine", Panel("Requests in the engine", "requests", 1, {"requests_running": "running"}, "")),
    ),
}
