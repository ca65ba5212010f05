"""GPU counters from dcgm-exporter, which repeats each value until its next refresh."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence

from tailgauge_agent.protocol import AMOUNTS, Reading, keep_possible
from tailgauge_agent.sources.prometheus import Sample
from tailgauge_agent.sources.totals import Totals

DEFAULT_REFRESH_MS = 30_000

_PREFIX = "DCGM_FI_"
_MIB = 2**20
_EITHER_UNIT = "DEV_GPU_UTIL_RATIO"  # Percent under DCGM 4.6, and a ratio from exporter 4.9.
_GAUGES = {
    "PROF_DRAM_ACTIVE": ("hbm_bandwidth_ratio", 1),
    "PROF_DRAM_UTIL_RATIO": ("hbm_bandwidth_ratio", 1),
    "PROF_SM_ACTIVE": ("sm_active_ratio", 1),
    "PROF_SM_UTIL_RATIO": ("sm_active_ratio", 1),
    "PROF_SM_OCCUPANCY": ("sm_occupancy_ratio", 1),
    "PROF_SM_OCCUPANCY_RATIO": ("sm_occupancy_ratio", 1),
    "PROF_PIPE_TENSOR_ACTIVE": ("tensor_active_ratio", 1),
    "PROF_TENSOR_UTIL_RATIO": ("tensor_active_ratio", 1),
    # These four are rates, even where the page calls them counters.
    "PROF_PCIE_TX_BYTES": ("pcie_tx_bytes_per_second", 1),
    "PROF_PCIE_RX_BYTES": ("pcie_rx_bytes_per_second", 1),
    "PROF_NVLINK_TX_BYTES": ("nvlink_tx_bytes_per_second", 1),
    "PROF_NVLINK_RX_BYTES": ("nvlink_rx_bytes_per_second", 1),
    "DEV_GPU_UTIL": ("gpu_busy_time_ratio", 0.01),
    _EITHER_UNIT: ("gpu_busy_time_ratio", 1),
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
_TOTALS = {
    "DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_joules", 1e-3),
    "DEV_GPU_ENERGY_JOULES_TOTAL": ("energy_joules", 1),
    "DEV_PCIE_REPLAY_COUNTER": ("pcie_replays", 1),
    "DEV_PCIE_REPLAY_TOTAL": ("pcie_replays", 1),
    "PROF_PCIE_TX_BYTES_TOTAL": ("pcie_tx_bytes_per_second", 1),
    "PROF_PCIE_RX_BYTES_TOTAL": ("pcie_rx_bytes_per_second", 1),
    "DEV_POWER_VIOLATION": ("power_capped_ratio", 1e-9),
    "DEV_THERMAL_VIOLATION": ("thermal_slowdown_ratio", 1e-9),
}
NAMES = [_PREFIX + field for field in (*_GAUGES, *_TOTALS)]

_SENTINELS = (2147483632, 140737488355328, 9223372036854775792)  # Each, and a few above it, means "no value".
_SPLIT_PER_POD = ("gpu_busy_time_ratio", "gpu_memory_bytes")
_PROFILING = ("hbm_bandwidth_ratio", "sm_active_ratio", "sm_occupancy_ratio", "tensor_active_ratio")
_STALE_REFRESHES = 4


class Dcgm:
    def __init__(self) -> None:
        self.refresh_ms = DEFAULT_REFRESH_MS  # Until two changes have been seen.
        self.problems: dict[str, str] = {}
        self._page: list[tuple[bytes, str]] | None = None
        self._changed_at: float | None = None
        self._seen_at = 0.0
        self._gaps_ms: deque[int] = deque(maxlen=5)
        self._totals: Totals[tuple[str, str]] = Totals()
        self._xids: dict[str, float] = {}
        self._util_in_percent: bool | None = None

    def read(self, samples: Sequence[Sample], now: float) -> list[Reading]:
        """One reading per GPU if the page has changed, covering the exporter's refresh."""
        page = [(sample.key, repr(sample.value)) for sample in samples]
        if page == self._page:
            if (now - self._seen_at) * 1000 > _STALE_REFRESHES * max(self.refresh_ms, DEFAULT_REFRESH_MS):
                self.problems["refresh"] = "its values have stopped changing, so none is sent"
            return []
        elapsed_seconds = now - self._seen_at
        if self._changed_at is not None:
            self._gaps_ms.append(max(round(now - self._changed_at), 1) * 1000)
            self.refresh_ms = sorted(self._gaps_ms)[(len(self._gaps_ms) - 1) // 2]
        self._changed_at = None if self._page is None else now  # The first page is of unknown age.
        self._page, self._seen_at, self.problems = page, now, {}

        by_gpu: dict[str, list[Sample]] = {}
        for sample in samples:
            if uuid := sample.labels.get("UUID") or sample.labels.get("uuid"):
                instance = sample.labels.get("GPU_I_ID")
                by_gpu.setdefault(f"{uuid}/{instance}" if instance else uuid, []).append(sample)
        totals = {
            (gpu, name): value
            for gpu, own in by_gpu.items()
            for name, value in self._values(own, _TOTALS).items()
        }
        increases = self._totals.increases(totals)
        readings = []
        for gpu, own in by_gpu.items():
            values = {
                name: amount if name in AMOUNTS else amount / elapsed_seconds
                for (owner, name), amount in increases.items()
                if owner == gpu
            }
            values = keep_possible(self._checked(gpu, values | self._values(own, _GAUGES)), self.problems)
            readings.append(
                Reading("gpu", gpu, _labels(own), time.time_ns() // 10**6, self.refresh_ms, values)
            )
        return readings

    def _values(self, samples: Sequence[Sample], fields: Mapping[str, tuple[str, float]]) -> dict[str, float]:
        per_pod: dict[str, set[float]] = {}
        whole: dict[str, float] = {}
        for sample in samples:
            if (field := sample.name.removeprefix(_PREFIX)) in fields:
                name, factor = fields[field]
                value = self._in_known_unit(sample.value) if field == _EITHER_UNIT else sample.value
                if _is_no_value(sample.value):
                    self.problems[name] = "the exporter has no value for it"
                elif value is not None and _pod(sample):
                    per_pod.setdefault(name, set()).add(value * factor)
                elif value is not None:
                    whole[name] = value * factor
        # A shared GPU's value is copied to each of its pods. Only two fields can be split among them instead.
        return {
            name: sum(values) if name in _SPLIT_PER_POD else max(values) for name, values in per_pod.items()
        } | whole

    def _in_known_unit(self, value: float) -> float | None:
        if 1 < value <= 100 or 0 < value < 1:
            self._util_in_percent = value > 1
        if value == 1 and self._util_in_percent is None:
            return None
        return value / 100 if self._util_in_percent else value

    def _checked(self, gpu: str, values: dict[str, float]) -> dict[str, float]:
        # The field keeps the last XID for ever, so only a change is an event.
        last = self._xids.setdefault(gpu, values.get("xid_code", 0))
        if (code := values.pop("xid_code", last)) != last:
            self._xids[gpu] = code
            values |= {"xid_code": code, "xid_errors": 1} if code else {}
        profiled = [name for name in _PROFILING if name in values]
        if values.get("gpu_busy_time_ratio", 0) >= 0.5 and not any(values[name] for name in profiled):
            for name in profiled:
                del values[name]
                self.problems[name] = "it is stuck at zero on a busy GPU; restart dcgm-exporter"
        return values


def _is_no_value(value: float) -> bool:
    return not math.isfinite(value) or any(
        0 <= value - first < 16 + first * 1e-15 or value == float(first) for first in _SENTINELS
    )


def _pod(sample: Sample) -> str | None:
    # Behind Prometheus, `pod` is the exporter's own.
    prefix = "exported_" if "exported_pod" in sample.labels else ""
    pod, namespace = (sample.labels.get(prefix + name) for name in ("pod", "namespace"))
    return f"{namespace}/{pod}" if pod and namespace else pod


def _labels(samples: Sequence[Sample]) -> dict[str, str]:
    given = samples[0].labels
    labels = {
        "model": given.get("modelName"),
        "index": given.get("gpu"),
        "driver": given.get("DCGM_FI_DRIVER_VERSION"),
        "mig_parent": given.get("UUID") if given.get("GPU_I_ID") else None,
        "pods": " ".join(sorted(set(filter(None, map(_pod, samples))))),
        "processes_visible": "false",
    }
    return {name: value for name, value in labels.items() if value}
