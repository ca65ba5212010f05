"""GPU counters and GPU processes, through NVML."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml as nvml

from tailgauge_agent.protocol import METRICS, Reading

T = TypeVar("T")

_PERCENT = 0.01
_MIB = 2**20
# GPM metric id: our name and scale. The ids are ours to keep, as old bindings lack the constants.
_GPM_METRICS = {
    2: ("sm_active_ratio", _PERCENT),
    3: ("sm_occupancy_ratio", _PERCENT),
    5: ("tensor_active_ratio", _PERCENT),
    10: ("hbm_bandwidth_ratio", _PERCENT),
    20: ("pcie_tx_bytes_per_second", _MIB),
    21: ("pcie_rx_bytes_per_second", _MIB),
    60: ("nvlink_rx_bytes_per_second", _MIB),
    61: ("nvlink_tx_bytes_per_second", _MIB),
}
_GPM_MIN_SECONDS = 0.11  # The driver refreshes every 100 ms; a shorter pair of samples means nothing.
_GPM_MAX_SECONDS = 5.0  # After a longer pause the mean would be filed under the wrong time.
_UNTOUCHED = 999  # So that a slot the driver did not fill cannot read as success.


@dataclass(frozen=True)
class GpuUse:
    """One process on one GPU."""

    gpu: str
    pid: int
    values: dict[str, float]


class Gpu:
    """One device. `problems` says why each missing reading is missing."""

    def __init__(self, index: int, interval_ms: int, host_pids: bool) -> None:
        self.index = index
        self.problems: dict[str, str] = {}
        self._interval_ms = interval_ms
        self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = nvml.nvmlDeviceGetUUID(self._handle)
        self.model: str | None = self._try("model", lambda: nvml.nvmlDeviceGetName(self._handle))
        self._hidden_by = self._what_hides_processes(host_pids)
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        self._activity_since_us = time.time_ns() // 1000

    @property
    def why_processes_hidden(self) -> str | None:
        return self._hidden_by or self.problems.get("processes")

    def read(self) -> Reading:
        values = self._try("gpm", self._read_gpm) or {}
        for name, call in (
            ("sm_clock_mhz", self._sm_clock_mhz),
            ("clock_event_reasons", self._clock_reasons),
        ):
            if (value := self._try(name, call)) is not None:
                self._keep_if_possible(values, name, value)
        labels = {"processes_visible": "false" if self.why_processes_hidden else "true"}
        if self.model:
            labels["model"] = self.model
        return Reading("gpu", self.uuid, labels, time.time_ns() // 10**6, self._interval_ms, values)

    def read_processes(self) -> list[GpuUse]:
        listed = self._try("processes", lambda: nvml.nvmlDeviceGetComputeRunningProcesses_v3(self._handle))
        activity = self._try("process activity", self._read_activity)
        uses = []
        for process in listed or ():
            values: dict[str, float] = {}
            if process.usedGpuMemory is not None:
                self._keep_if_possible(values, "gpu_memory_bytes", process.usedGpuMemory)
            if activity is not None:
                # NVML leaves idle processes out, so absence from a good answer does mean zero.
                ratio = activity.get(process.pid, 0.0)
                if ratio <= 1:
                    values["sm_active_ratio"] = round(ratio, 4)
            uses.append(GpuUse(self.uuid, process.pid, values))
        return uses

    def close(self) -> None:
        while self._samples:
            self._try("gpm", lambda: nvml.nvmlGpmSampleFree(self._samples.pop()))

    def _read_gpm(self) -> dict[str, float]:
        while len(self._samples) < 2:
            self._samples.append(nvml.nvmlGpmSampleAlloc())
        now = time.monotonic()
        elapsed_seconds = math.inf if self._sampled_at is None else now - self._sampled_at
        if elapsed_seconds < _GPM_MIN_SECONDS:
            return {}
        self._sampled_at = None  # After an error, start again from a fresh pair.
        older, newer = self._samples
        nvml.nvmlGpmSampleGet(self._handle, newer)
        values = self._gpm_between(older, newer) if elapsed_seconds <= _GPM_MAX_SECONDS else {}
        self._samples.reverse()
        self._sampled_at = now
        return values

    def _gpm_between(self, older: Any, newer: Any) -> dict[str, float]:
        request = nvml.c_nvmlGpmMetricsGet_t(
            version=nvml.NVML_GPM_METRICS_GET_VERSION,
            numMetrics=len(_GPM_METRICS),
            sample1=older,
            sample2=newer,
        )
        slots = request.metrics[: len(_GPM_METRICS)]
        for slot, metric_id in zip(slots, _GPM_METRICS, strict=True):
            slot.metricId, slot.nvmlReturn = metric_id, _UNTOUCHED
        nvml.nvmlGpmMetricsGet(request)
        values: dict[str, float] = {}
        for slot, (name, scale) in zip(slots, _GPM_METRICS.values(), strict=True):
            if slot.nvmlReturn == nvml.NVML_SUCCESS:
                self._keep_if_possible(values, name, slot.value * scale)
            else:
                self.problems[name] = str(nvml.NVMLError(slot.nvmlReturn))
        return values

    def _sm_clock_mhz(self) -> int:
        return int(nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM))

    def _clock_reasons(self) -> int:
        try:
            return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle))
        except nvml.NVMLError_FunctionNotFound:  # Drivers before R535.
            return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle))

    def _read_activity(self) -> dict[int, float]:
        since_us, self._activity_since_us = self._activity_since_us, time.time_ns() // 1000
        try:
            samples = nvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_SUCCESS):  # Both mean "nobody ran".
                return {}
            raise
        percents: dict[int, list[int]] = {}
        for sample in samples:
            percents.setdefault(sample.pid, []).append(sample.smUtil)
        # One impossible sample spoils its process's figure.
        return {
            pid: sum(seen) / len(seen) * _PERCENT if max(seen) <= 100 else math.inf
            for pid, seen in percents.items()
        }

    def _what_hides_processes(self, host_pids: bool) -> str | None:
        if not host_pids:
            return "the agent is in a pid namespace of its own; run it with hostPID or --pid=host"
        try:
            in_mig_mode = nvml.nvmlDeviceGetMigMode(self._handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
        except nvml.NVMLError:
            return None
        return "the GPU is in MIG mode" if in_mig_mode else None

    def _keep_if_possible(self, values: dict[str, float], name: str, value: float) -> None:
        if 0 <= value <= METRICS[name].maximum:
            values[name] = round(value, 4)
            self.problems.pop(name, None)
        else:
            self.problems[name] = f"the driver reported the impossible value {value:g}"

    def _try(self, what: str, call: Callable[[], T]) -> T | None:
        try:
            result = call()
        except nvml.NVMLError as error:
            self.problems[what] = str(error)
            return None
        self.problems.pop(what, None)
        return result


class Gpus:
    """This node's GPUs. Call it from one thread only: parallel GPM calls have crashed drivers."""

    def __init__(self, interval_ms: int, host_pids: bool) -> None:
        self.devices: list[Gpu] = []
        self.problems: list[str] = []
        self._interval_ms = interval_ms
        self._host_pids = host_pids
        self._initialised = False

    def open(self) -> None:
        self.close()
        self.problems = []
        try:
            nvml.nvmlInit()
            self._initialised = True
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            self.problems.append(f"NVML did not start: {error}")
            return
        if not count:
            self.problems.append("NVML lists no GPU")
        for index in range(count):
            try:
                self.devices.append(Gpu(index, self._interval_ms, self._host_pids))
            except nvml.NVMLError as error:
                self.problems.append(f"GPU {index} cannot be opened: {error}")

    def close(self) -> None:
        for device in self.devices:
            device.close()
        self.devices = []
        if self._initialised:
            self._initialised = False
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()
