"""Defines the charts over time: the metrics, labels and unit of each, and what it says when it is empty.

A chart that only one cause needs is declared with that cause, in `model.diagnosis.causes`.
"""

from tailgauge.analysis.pages.tracks import EXPECTED_LABEL, Panel

_NO_GPU_COUNTER = "no agent has sent this counter for these GPUs"
_NOT_ANALYZED = "no request in this range has been analysed"
_NO_ENGINE_METRICS = "no agent has read the engine's metrics"

# Latency and load. These metrics are columns of the analysis windows.

TPOT = Panel(
    title="Time per output token (TPOT)",
    unit="ms",
    scale=1000,
    line_labels={"observed_tpot_seconds": "observed", "expected_tpot_seconds": EXPECTED_LABEL},
    missing_reason=_NOT_ANALYZED,
)
TTFT = Panel(
    title="Time to first token (TTFT)",
    unit="ms",
    scale=1000,
    line_labels={"ttft_seconds": "median, or without spans the mean"},
    missing_reason=_NOT_ANALYZED,
)
OWN_LOAD = Panel(
    title="Own load",
    unit="requests",
    scale=1,
    line_labels={"batch_size": "decoding", "requests_waiting": "waiting"},
    missing_reason=_NOT_ANALYZED,
)
BATCH_SIZE = Panel(
    title="Load",
    unit="requests",
    scale=1,
    line_labels={"batch_size": "decoding at once, per replica"},
    missing_reason=_NOT_ANALYZED,
)
QUEUE = Panel(
    title="Queue",
    unit="requests",
    scale=1,
    line_labels={"requests_waiting": "waiting, per replica"},
    missing_reason=_NO_ENGINE_METRICS,
)
CONTENTION = Panel(
    title="Contention",
    unit="% of time",
    scale=100,
    line_labels={
        "runqueue_wait_ratio": "engine waiting for a CPU",
        "foreign_sm_active_ratio": "other processes on its GPU",
    },
    missing_reason="no agent has seen this replica's processes",
    full_scale=100,
)

# The engine's and the GPUs' counters. These metrics are in both the analysis windows and the raw samples.

KV_CACHE = Panel(
    title="KV cache",
    unit="% in use",
    scale=100,
    line_labels={"kv_cache_ratio": "in use"},
    missing_reason=_NO_ENGINE_METRICS,
    full_scale=100,
)
HBM_BANDWIDTH = Panel(
    title="HBM bandwidth",
    unit="% of peak",
    scale=100,
    line_labels={"hbm_bandwidth_ratio": "bandwidth"},
    missing_reason=_NO_GPU_COUNTER,
    full_scale=100,
)
_SM_OCCUPANCY = Panel(
    title="SM occupancy",
    unit="%",
    scale=100,
    line_labels={"sm_occupancy_ratio": "occupancy", "sm_active_ratio": "SMs active"},
    missing_reason=_NO_GPU_COUNTER,
    full_scale=100,
)
_PCIE_TRAFFIC = Panel(
    title="PCIe traffic",
    unit="MB/s",
    scale=1e-6,
    line_labels={"pcie_rx_bytes_per_second": "into the GPU", "pcie_tx_bytes_per_second": "out of the GPU"},
    missing_reason=_NO_GPU_COUNTER,
)
# These two are the coarser readings of nvidia-smi's logs, and of GPUs without GPM (performance monitoring).
_GPU_BUSY_TIME = Panel(
    title="Time with any activity (not bandwidth or occupancy)",
    unit="% of time",
    scale=100,
    line_labels={"gpu_busy_time_ratio": "a kernel running", "memory_busy_time_ratio": "memory in use"},
    full_scale=100,
)
_PCIE_SPOT_TRAFFIC = Panel(
    title="PCIe traffic, in glimpses of 20 ms",
    unit="MB/s",
    scale=1e-6,
    line_labels={
        "pcie_rx_spot_bytes_per_second": "into the GPU",
        "pcie_tx_spot_bytes_per_second": "out of the GPU",
    },
)
GPU_PANELS = (HBM_BANDWIDTH, _SM_OCCUPANCY, _PCIE_TRAFFIC, _GPU_BUSY_TIME, _PCIE_SPOT_TRAFFIC)

# The remaining charts can be drawn only from raw samples.

# These two show stalls second by second, from the engine's metrics.
MEAN_GAP = Panel(title="Mean token gap, by the engine's metrics", unit="ms", scale=1000, line_labels={})
LONG_GAPS = Panel(
    title="Time lost in long token gaps, by the engine's histogram",
    unit="ms a second",
    scale=1000,
    line_labels={"long_gap_excess_seconds_per_second": "summed over its requests"},
)
# It goes under those, because a prefill makes long gaps too.
PREFILL = Panel(
    title="Own prefill, which also makes long gaps",
    unit="tokens/s",
    scale=1,
    line_labels={"prefill_tokens_per_second": "computed"},
)
# This stands in for the heatmap of a jitter incident, if that cannot be drawn.
TOKEN_GAPS = Panel(
    title="Token gaps: every value",
    unit="ms",
    scale=1000,
    line_labels={},
    missing_reason="no single token gaps are stored for this replica and range; the vLLM plugin records them",
)
GPU_CLOCKS = Panel(
    title="GPU clocks",
    unit="MHz",
    scale=1,
    line_labels={"sm_clock_mhz": "SM clock"},
    missing_reason=_NO_GPU_COUNTER,
)
CPU_WAIT = Panel(
    title="The engine's wait for a CPU",
    unit="% of time",
    scale=100,
    line_labels={"runqueue_wait_ratio": "in the run queue", "cpu_throttled_ratio": "held by its quota"},
    full_scale=100,
)
SAME_SWITCH_PCIE = Panel(
    title="PCIe traffic of other GPUs on the same switch",
    unit="MB/s",
    scale=1e-6,
    line_labels=_PCIE_TRAFFIC.line_labels,
)
# These three have a line for each process, so they have no fixed labels.
PROCESSES_ON_GPU = Panel(
    title="Each process on the GPUs",
    unit="% SM active",
    scale=100,
    line_labels={},
    missing_reason="no agent has seen how active the GPUs' processes are",
    full_scale=100,
)
# A Prometheus shows only which pods hold a GPU.
PODS_ON_GPU = Panel(
    title="Other pods that held its GPU",
    unit="% of time",
    scale=100,
    line_labels={},
)
PROCESSES_ON_CPU = Panel(
    title="Each process on the CPUs",
    unit="cores",
    scale=1,
    line_labels={},
    missing_reason="no agent has seen the node's processes",
)
