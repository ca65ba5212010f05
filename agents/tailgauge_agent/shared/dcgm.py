"""What dcgm-exporter's fields and labels mean.

The agent reads them from the exporter's page, and the collector from a Prometheus.
"""

from collections.abc import Mapping

DEFAULT_REFRESH_MS = 30_000

FIELD_PREFIX = "DCGM_FI_"
_MIB = 2**20
# This field may be a percentage under DCGM 4.6, and is a ratio from exporter 4.9 on.
AMBIGUOUS_UNIT_FIELD = "DEV_GPU_UTIL_RATIO"
# From a field's name to our metric and the factor that converts to its unit. DCGM 4.6 renamed many fields,
# so most metrics are listed twice.
GAUGE_FIELDS = {
    "PROF_DRAM_ACTIVE": ("hbm_bandwidth_ratio", 1),
    "PROF_DRAM_UTIL_RATIO": ("hbm_bandwidth_ratio", 1),
    "PROF_GR_ENGINE_ACTIVE": ("graphics_active_ratio", 1),
    "PROF_GR_ENGINE_UTIL_RATIO": ("graphics_active_ratio", 1),
    "PROF_SM_ACTIVE": ("sm_active_ratio", 1),
    "PROF_SM_UTIL_RATIO": ("sm_active_ratio", 1),
    "PROF_SM_OCCUPANCY": ("sm_occupancy_ratio", 1),
    "PROF_SM_OCCUPANCY_RATIO": ("sm_occupancy_ratio", 1),
    "PROF_PIPE_TENSOR_ACTIVE": ("tensor_active_ratio", 1),
    "PROF_TENSOR_UTIL_RATIO": ("tensor_active_ratio", 1),
    # These four are rates, even where the page declares them as counters.
    "PROF_PCIE_TX_BYTES": ("pcie_tx_bytes_per_second", 1),
    "PROF_PCIE_RX_BYTES": ("pcie_rx_bytes_per_second", 1),
    "PROF_NVLINK_TX_BYTES": ("nvlink_tx_bytes_per_second", 1),
    "PROF_NVLINK_RX_BYTES": ("nvlink_rx_bytes_per_second", 1),
    "DEV_GPU_UTIL": ("gpu_busy_time_ratio", 0.01),
    AMBIGUOUS_UNIT_FIELD: ("gpu_busy_time_ratio", 1),
    "DEV_MEM_COPY_UTIL": ("memory_busy_time_ratio", 0.01),
    "DEV_SM_CLOCK": ("sm_clock_mhz", 1),
    "DEV_SM_CLOCK_HERTZ": ("sm_clock_mhz", 1e-6),
    "DEV_POWER_USAGE": ("power_watts", 1),
    "DEV_BOARD_POWER_WATTS": ("power_watts", 1),
    "DEV_GPU_TEMP": ("temperature_celsius", 1),
    "DEV_GPU_TEMP_CELSIUS": ("temperature_celsius", 1),
    "DEV_FB_USED": ("gpu_memory_bytes", _MIB),
    "DEV_FB_USED_BYTES": ("gpu_memory_bytes", 1),
    "DEV_CLOCKS_EVENT_REASONS": ("clock_event_reasons", 1),
    "DEV_CLOCK_THROTTLE_REASONS": ("clock_event_reasons", 1),
    "DEV_XID_ERRORS": ("xid_code", 1),
    "DEV_XID_ERROR": ("xid_code", 1),
}
# Cumulative fields. They are reported as an increase or as a rate, whichever our metric is.
COUNTER_FIELDS = {
    "DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_joules", 1e-3),
    "DEV_GPU_ENERGY_JOULES_TOTAL": ("energy_joules", 1),
    "DEV_PCIE_REPLAY_COUNTER": ("pcie_replays", 1),
    "DEV_PCIE_REPLAY_TOTAL": ("pcie_replays", 1),
    "PROF_PCIE_TX_BYTES_TOTAL": ("pcie_tx_bytes_per_second", 1),
    "PROF_PCIE_RX_BYTES_TOTAL": ("pcie_rx_bytes_per_second", 1),
    "DEV_POWER_VIOLATION": ("power_capped_ratio", 1e-9),
    "DEV_THERMAL_VIOLATION": ("thermal_slowdown_ratio", 1e-9),
}

# DCGM means "no value" by each of these and the few values above it: for 32-bit, float and 64-bit fields.
_FIRST_SENTINELS = (2147483632, 140737488355328, 9223372036854775792)
_SENTINELS_PER_RANGE = 16
_FLOAT_PRECISION_RATIO = 1e-15  # The page's numbers are parsed as floats, which round the 64-bit sentinels.
SENTINEL_RANGES = tuple(
    (float(first), first + _SENTINELS_PER_RANGE + first * _FLOAT_PRECISION_RATIO)
    for first in _FIRST_SENTINELS
)  # Each includes its start, and not its end.

# A shared GPU's series are repeated for each of its pods. For most metrics each pod gets a copy of the whole
# GPU's value, but the exporter can split these two among the pods.
METRICS_SPLIT_AMONG_PODS = ("gpu_busy_time_ratio", "gpu_memory_bytes")
PROFILING_METRICS = (
    "hbm_bandwidth_ratio",
    "graphics_active_ratio",
    "sm_active_ratio",
    "sm_occupancy_ratio",
    "tensor_active_ratio",
)
MIN_BUSY_RATIO = 0.5  # On a GPU that is this busy, profiling metrics that are all zero must be stuck.
MAX_UNCHANGED_REFRESHES = 4  # After this many refreshes without a change, the page is reported as stale.


def read_gpu_id(labels: Mapping[str, str]) -> str | None:
    """Return the UUID of a series' GPU. A MIG instance has none there, so its id is "PARENT_UUID/NUMBER"."""
    uuid = labels.get("UUID") or labels.get("uuid")
    mig_instance = labels.get("GPU_I_ID")
    return f"{uuid}/{mig_instance}" if uuid and mig_instance else uuid


def build_gpu_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Build our labels for a GPU from those of one of its series."""
    gpu_labels = {
        "model": labels.get("modelName"),
        "index": labels.get("gpu"),
        "driver": labels.get("DCGM_FI_DRIVER_VERSION"),
        "mig_parent": labels.get("UUID") if labels.get("GPU_I_ID") else None,
        "processes_visible": "false",  # The exporter does not list processes.
    }
    return {name: value for name, value in gpu_labels.items() if value}
