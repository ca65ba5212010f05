"""Converts dcgm-exporter's metrics page into GPU readings.

The exporter refreshes its values on a schedule, every 30 s by default, and repeats them in between without a
timestamp. So a reading is made only when the page changes, and the time between changes is its interval.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence

from tailgauge_agent.shared.counters import CounterTracker
from tailgauge_agent.shared.engines.series import ScrapedSample
from tailgauge_agent.shared.protocol import INCREMENT_METRICS, Reading, drop_out_of_range

_DEFAULT_REFRESH_MS = 30_000

_PREFIX = "DCGM_FI_"
_MIB = 2**20
# This field may be a percentage under DCGM 4.6, and is a ratio from exporter 4.9 on.
_AMBIGUOUS_UNIT_FIELD = "DEV_GPU_UTIL_RATIO"
# From a field's name to our metric and the factor that converts to its unit. DCGM 4.6 renamed many fields,
# so most metrics are listed twice.
_GAUGE_FIELDS = {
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
    _AMBIGUOUS_UNIT_FIELD: ("gpu_busy_time_ratio", 1),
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
_COUNTER_FIELDS = {
    "DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_joules", 1e-3),
    "DEV_GPU_ENERGY_JOULES_TOTAL": ("energy_joules", 1),
    "DEV_PCIE_REPLAY_COUNTER": ("pcie_replays", 1),
    "DEV_PCIE_REPLAY_TOTAL": ("pcie_replays", 1),
    "PROF_PCIE_TX_BYTES_TOTAL": ("pcie_tx_bytes_per_second", 1),
    "PROF_PCIE_RX_BYTES_TOTAL": ("pcie_rx_bytes_per_second", 1),
    "DEV_POWER_VIOLATION": ("power_capped_ratio", 1e-9),
    "DEV_THERMAL_VIOLATION": ("thermal_slowdown_ratio", 1e-9),
}
DCGM_METRIC_NAMES = [_PREFIX + field for field in (*_GAUGE_FIELDS, *_COUNTER_FIELDS)]

# DCGM means "no value" by each of these and the few values above it: for 32-bit, float and 64-bit fields.
_FIRST_SENTINELS = (2147483632, 140737488355328, 9223372036854775792)
_SENTINELS_PER_RANGE = 16
_FLOAT_PRECISION_RATIO = 1e-15  # The page's numbers are parsed as floats, which round the 64-bit sentinels.

# A shared GPU's series are repeated for each of its pods. For most metrics each pod gets a copy of the whole
# GPU's value, but the exporter can split these two among the pods.
_METRICS_SPLIT_AMONG_PODS = ("gpu_busy_time_ratio", "gpu_memory_bytes")
_PROFILING_METRICS = (
    "hbm_bandwidth_ratio",
    "graphics_active_ratio",
    "sm_active_ratio",
    "sm_occupancy_ratio",
    "tensor_active_ratio",
)
_MIN_BUSY_RATIO = 0.5  # On a GPU that is this busy, profiling metrics that are all zero must be stuck.
_MAX_UNCHANGED_REFRESHES = 4  # After this many refreshes without a change, the page is reported as stale.
_REMEMBERED_REFRESHES = 5  # The refresh interval is the median of this many.


class DcgmReader:
    """Turns successive scrapes of one dcgm-exporter into readings."""

    def __init__(self) -> None:
        self.refresh_ms = _DEFAULT_REFRESH_MS  # It is measured once the page has changed twice.
        self.problems: dict[str, str] = {}
        self._last_page: list[tuple[bytes, str]] | None = None
        self._page_seen_at = 0.0  # When the last page was first scraped.
        self._distinct_page_count = 0
        self._recent_refreshes_ms: deque[int] = deque(maxlen=_REMEMBERED_REFRESHES)
        self._counters: CounterTracker[tuple[str, str]] = CounterTracker()
        self._last_xid_by_gpu: dict[str, float] = {}
        self._is_utilization_in_percent: bool | None = None

    def read(self, samples: Sequence[ScrapedSample], now: float) -> list[Reading]:
        """Return a reading for each GPU and MIG instance, or nothing if the page has not changed.

        `now` is on the monotonic clock.
        """
        page = [(sample.key, repr(sample.value)) for sample in samples]  # As text, so that NaN equals NaN.
        elapsed_seconds = now - self._page_seen_at
        if page == self._last_page:
            if elapsed_seconds * 1000 > _MAX_UNCHANGED_REFRESHES * max(self.refresh_ms, _DEFAULT_REFRESH_MS):
                self.problems["refresh"] = "its values have stopped changing, so none is sent"
            return []
        # The first page was of unknown age when we saw it, so timing starts with the second.
        if self._distinct_page_count >= 2:
            self._recent_refreshes_ms.append(max(round(elapsed_seconds), 1) * 1000)
            self.refresh_ms = statistics.median_low(self._recent_refreshes_ms)
        self._distinct_page_count += 1
        self._last_page = page
        self._page_seen_at = now
        self.problems = {}
        return self._build_readings(_group_by_gpu(samples), elapsed_seconds)

    def _build_readings(
        self, samples_by_gpu: Mapping[str, Sequence[ScrapedSample]], elapsed_seconds: float
    ) -> list[Reading]:
        """Make each GPU's reading from a new page, which came `elapsed_seconds` after the previous one."""
        totals = {
            (gpu, name): total
            for gpu, samples in samples_by_gpu.items()
            for name, total in self._convert_fields(samples, _COUNTER_FIELDS).items()
        }
        increases = self._counters.compute_increases(totals)
        readings = []
        for gpu, samples in samples_by_gpu.items():
            values = {
                name: increase if name in INCREMENT_METRICS else increase / elapsed_seconds
                for (counter_gpu, name), increase in increases.items()
                if counter_gpu == gpu
            }
            values |= self._convert_fields(samples, _GAUGE_FIELDS)
            self._keep_only_new_xid(gpu, values)
            self._drop_stuck_profiling_metrics(values)
            if "graphics_active_ratio" in values:
                # Both are the share of time with any work running. A MIG instance has only this one.
                values.setdefault("gpu_busy_time_ratio", values["graphics_active_ratio"])
            values = drop_out_of_range(values, self.problems)
            time_unix_ms = time.time_ns() // 10**6
            readings.append(
                Reading("gpu", gpu, _build_labels(samples), time_unix_ms, self.refresh_ms, values)
            )
        return readings

    def _convert_fields(
        self, samples: Sequence[ScrapedSample], fields: Mapping[str, tuple[str, float]]
    ) -> dict[str, float]:
        """Convert those of one GPU's samples that are in `fields` to our metrics, with one value for each."""
        gpu_values: dict[str, float] = {}
        distinct_pod_values: dict[str, set[float]] = {}  # A set, so that copies of one value count once.
        for sample in samples:
            field = sample.name.removeprefix(_PREFIX)
            if field not in fields:
                continue
            name, factor = fields[field]
            value = (
                self._convert_utilization(sample.value) if field == _AMBIGUOUS_UNIT_FIELD else sample.value
            )
            if _is_sentinel(sample.value):
                self.problems[name] = "the exporter has no value for it"
            elif value is None:
                continue
            elif _read_pod(sample):
                distinct_pod_values.setdefault(name, set()).add(value * factor)
            else:
                gpu_values[name] = value * factor
        combined_pod_values = {
            name: sum(values) if name in _METRICS_SPLIT_AMONG_PODS else max(values)
            for name, values in distinct_pod_values.items()
        }
        return combined_pod_values | gpu_values

    def _convert_utilization(self, value: float) -> float | None:
        """Convert a value of `_AMBIGUOUS_UNIT_FIELD` to a ratio, learning its unit from the values seen.

        Return None for a value of 1 while the unit is unknown, as that could mean 1% or 100%.
        """
        if 1 < value <= 100:
            self._is_utilization_in_percent = True
        elif 0 < value < 1:
            self._is_utilization_in_percent = False
        if value == 1 and self._is_utilization_in_percent is None:
            return None
        return value / 100 if self._is_utilization_in_percent else value

    def _keep_only_new_xid(self, gpu: str, values: dict[str, float]) -> None:
        """Report an XID error only when its code changes, as the exporter shows the last code forever."""
        code = values.pop("xid_code", None)
        last_code = self._last_xid_by_gpu.setdefault(gpu, code or 0)
        if code is None or code == last_code:
            return
        self._last_xid_by_gpu[gpu] = code
        if code:
            values["xid_code"] = code
            values["xid_errors"] = 1

    def _drop_stuck_profiling_metrics(self, values: dict[str, float]) -> None:
        """Remove the profiling metrics if they are all zero on a busy GPU, which is a known fault of DCGM."""
        names = [name for name in _PROFILING_METRICS if name in values]
        is_busy = values.get("gpu_busy_time_ratio", 0) >= _MIN_BUSY_RATIO
        if is_busy and not any(values[name] for name in names):
            for name in names:
                del values[name]
                self.problems[name] = "it is stuck at zero on a busy GPU; restart dcgm-exporter"


def _group_by_gpu(samples: Sequence[ScrapedSample]) -> dict[str, list[ScrapedSample]]:
    """Group samples by GPU UUID. A MIG instance has none on the page, so its id is "PARENT_UUID/NUMBER"."""
    samples_by_gpu: dict[str, list[ScrapedSample]] = {}
    for sample in samples:
        uuid = sample.labels.get("UUID") or sample.labels.get("uuid")
        if not uuid:
            continue
        mig_instance = sample.labels.get("GPU_I_ID")
        gpu = f"{uuid}/{mig_instance}" if mig_instance else uuid
        samples_by_gpu.setdefault(gpu, []).append(sample)
    return samples_by_gpu


def _is_sentinel(value: float) -> bool:
    """Return whether the value is one of DCGM's markers for "no value", or is not finite."""
    if not math.isfinite(value):
        return True
    return any(
        0 <= value - first < _SENTINELS_PER_RANGE + first * _FLOAT_PRECISION_RATIO or value == float(first)
        for first in _FIRST_SENTINELS
    )


def _read_pod(sample: ScrapedSample) -> str | None:
    """Return the pod that a sample belongs to as "namespace/pod", or just "pod", if it has one."""
    # If the page has passed through Prometheus, `pod` is the exporter's pod and ours is `exported_pod`.
    prefix = "exported_" if "exported_pod" in sample.labels else ""
    pod = sample.labels.get(f"{prefix}pod")
    namespace = sample.labels.get(f"{prefix}namespace")
    return f"{namespace}/{pod}" if pod and namespace else pod


def _build_labels(samples: Sequence[ScrapedSample]) -> dict[str, str]:
    """Build our labels for one GPU from its samples."""
    dcgm_labels = samples[0].labels
    pods = {pod for sample in samples if (pod := _read_pod(sample))}
    labels = {
        "model": dcgm_labels.get("modelName"),
        "index": dcgm_labels.get("gpu"),
        "driver": dcgm_labels.get("DCGM_FI_DRIVER_VERSION"),
        "mig_parent": dcgm_labels.get("UUID") if dcgm_labels.get("GPU_I_ID") else None,
        "pods": " ".join(sorted(pods)),
        "processes_visible": "false",  # The exporter does not list processes.
    }
    return {name: value for name, value in labels.items() if value}
