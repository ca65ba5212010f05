"""Five-second windows of one replica: its latency, what was expected, and the counters meanwhile."""

from tailgauge.model.times import SECOND_US

WINDOW_SECONDS = 5
WINDOW_US = WINDOW_SECONDS * SECOND_US

# A frame of windows has `start_unix_us` and these columns. NaN is unknown.
WINDOW_COLUMNS = (
    "decoded_tokens",
    "observed_tpot_seconds",
    "expected_tpot_seconds",
    "ttft_seconds",
    "batch_size",
    "hbm_bandwidth_ratio",
    "sm_active_ratio",
    "sm_occupancy_ratio",
    "pcie_rx_bytes_per_second",
    "pcie_tx_bytes_per_second",
    "foreign_sm_active_ratio",
    "runqueue_wait_ratio",
    "cpu_pressure_ratio",
    "gpu_busy_time_ratio",
    "memory_busy_time_ratio",
    "pcie_rx_spot_bytes_per_second",
    "pcie_tx_spot_bytes_per_second",
    "requests_waiting",
    "kv_cache_ratio",
    "headroom_ratio",
    # Of the request with the highest TPOT that ended in the window, which is how a tail is accounted for.
    "slowest_tpot_seconds",
    "slowest_expected_tpot_seconds",
)

# Those that charts show. They are also kept by ten minutes, each with its peak.
LEVEL_COLUMNS = (
    *("observed_tpot_seconds", "expected_tpot_seconds"),
    *("ttft_seconds", "batch_size", "requests_waiting", "kv_cache_ratio"),
    *("hbm_bandwidth_ratio", "sm_active_ratio", "sm_occupancy_ratio"),
    *("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second"),
    *("foreign_sm_active_ratio", "runqueue_wait_ratio", "gpu_busy_time_ratio", "memory_busy_time_ratio"),
    *("pcie_rx_spot_bytes_per_second", "pcie_tx_spot_bytes_per_second"),
)

SHARED_GPU_RATIO = 0.05

# Each figure of `Coverage` counts the windows with traffic in which a column is known, and at least so high.
COVERAGE_COLUMNS = {
    "decoding_seconds": ("observed_tpot_seconds", 0),
    "diagnosed_seconds": ("expected_tpot_seconds", 0),
    "gpu_counter_seconds": ("hbm_bandwidth_ratio", 0),
    "cpu_counter_seconds": ("runqueue_wait_ratio", 0),
    "shared_gpu_seconds": ("foreign_sm_active_ratio", SHARED_GPU_RATIO),
}
