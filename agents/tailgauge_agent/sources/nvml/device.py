"""One GPU, or one MIG instance of it."""

import time
from typing import Any

import pynvml as nvml

from tailgauge_agent.protocol import keep_possible
from tailgauge_agent.sources.nvml.calls import NOT_FOUND, Calls, newest_of
from tailgauge_agent.sources.nvml.gpm import Gpm
from tailgauge_agent.sources.nvml.health import Health
from tailgauge_agent.sources.nvml.users import Users

GPM = "HBM bandwidth, SM occupancy and PCIe rates (GPM)"

_SM_CLOCK, _MEMORY_CLOCK, _DIE_SENSOR = 1, 2, 0
_SPOT_PCIE = {"pcie_tx_spot_bytes_per_second": 0, "pcie_rx_spot_bytes_per_second": 1}
_RESCALED_PCIE_BRANCH = 565

Row = tuple[int, int, dict[str, float]]  # Time and interval in milliseconds, and values.


class Device:
    """What a GPU and a MIG instance have in common."""

    def __init__(self, handle: Any, interval_ms: int, driver: str, host_pids: bool, in_mig: bool) -> None:
        self.handle = handle
        self.call = Calls()
        self.uuid: str = nvml.nvmlDeviceGetUUID(handle)
        self.labels = {"driver": driver} if driver else {}
        if model := self.call("model", nvml.nvmlDeviceGetName, handle):
            self.labels["model"] = model
        self.users = Users(handle, self.call, driver, host_pids, in_mig)
        self.gpm = Gpm(handle, self.call.problems, interval_ms)
        self.rows: list[Row] = []
        self._interval_ms = interval_ms

    def sample(self, more: dict[str, float]) -> None:
        values = self.call(GPM, self.gpm.read) or {}
        covered_ms = round(self.gpm.elapsed_seconds * 1000) if values else self._interval_ms
        # A late sample says how long it covers. Ordinary jitter would only split the series.
        on_time = abs(covered_ms - self._interval_ms) < self._interval_ms / 4
        values = keep_possible(values | more, self.call.problems)
        self.rows.append((time.time_ns() // 10**6, self._interval_ms if on_time else covered_ms, values))


class Gpu(Device):
    def __init__(self, index: int, interval_ms: int, driver: str, host_pids: bool) -> None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.layout = mig_layout(handle)
        super().__init__(handle, interval_ms, driver, host_pids, self.layout is not None)
        self.index = index
        self.labels["index"] = str(index)
        self.down: str | None = None
        self.xids: list[int] | None = None  # None where events cannot be had.
        branch = int(major) if (major := driver.partition(".")[0]).isdecimal() else 0
        self._health = Health(handle, self.call, branch)
        self._hbm_peak = self._describe_links()
        self._clock_reasons = newest_of(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )
        self._temperature = newest_of("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
        self._distrusts_spot_pcie = branch == _RESCALED_PCIE_BRANCH
        self.instances = [
            self._instance(slot, instance_id, driver, host_pids) for slot, instance_id, _ in self.layout or ()
        ]

    def sample_all(self, slow: bool, spot_pcie: bool) -> None:
        call, handle = self.call, self.handle
        milliwatts = call("power_watts", nvml.nvmlDeviceGetPowerUsage, handle)
        readings = {
            "sm_clock_mhz": call("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, handle, _SM_CLOCK),
            "clock_event_reasons": call("clock_event_reasons", self._clock_reasons, handle),
            "temperature_celsius": call("temperature_celsius", self._temperature, handle, _DIE_SENSOR),
            "power_watts": None if milliwatts is None else milliwatts / 1000,
        }
        values = {name: value for name, value in readings.items() if value is not None}
        if GPM in call.problems or self.gpm.gave_nothing:
            values |= self._lower_grade(spot_pcie)
        if slow:
            values |= self._health.read() | {"gpu_available": 1}
        if self.xids or (slow and self.xids is not None):
            values |= self.take_xids()
        self.sample(values)
        values = self.rows[-1][2]
        if self._hbm_peak and "hbm_bandwidth_ratio" in values:
            values["hbm_bytes_per_second"] = round(values["hbm_bandwidth_ratio"] * self._hbm_peak)
        for instance in self.instances:
            instance.sample({})

    def take_xids(self) -> dict[str, float]:
        if self.xids is None or (not self.xids and "xid_errors" in self.call.problems):
            return {}
        seen, self.xids = self.xids, []
        # The first is the cause; those after it are mostly its consequences.
        return {"xid_errors": len(seen), "xid_code": seen[0]} if seen else {"xid_errors": 0}

    def _lower_grade(self, spot_pcie: bool) -> dict[str, float]:
        if GPM in self.call.turned_off or self.gpm.gave_nothing:
            self._health.count_nvlink()
        values = {}
        if busy := self.call("gpu_busy_time_ratio", nvml.nvmlDeviceGetUtilizationRates, self.handle):
            values = {"gpu_busy_time_ratio": busy.gpu / 100, "memory_busy_time_ratio": busy.memory / 100}
        for name, direction in _SPOT_PCIE.items():
            if self._distrusts_spot_pcie:
                self.call.turn_off(name, "driver 565 may scale it by a thousand")
            # Each call blocks for 20 ms, so the GPUs take turns.
            elif (
                spot_pcie
                and (kilobytes := self.call(name, nvml.nvmlDeviceGetPcieThroughput, self.handle, direction))
                is not None
            ):
                values[name] = kilobytes * 1000
        return values

    def _describe_links(self) -> int | None:
        """Labels the PCIe link and the HBM peak. That is computed, as one name covers several memories."""
        call, handle = self.call, self.handle
        generation = call("pcie_max_link", nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
        width = call("pcie_max_link", nvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
        if generation and width:
            self.labels["pcie_max_link"] = f"gen{generation} x{width}"
        bits = call("hbm_bytes_per_second", nvml.nvmlDeviceGetMemoryBusWidth, handle)
        megahertz = call("hbm_bytes_per_second", nvml.nvmlDeviceGetMaxClockInfo, handle, _MEMORY_CLOCK)
        if not (bits and megahertz):
            call.problems.setdefault("hbm_bytes_per_second", "the driver gives no bus width or memory clock")
            return None
        peak: int = bits // 8 * megahertz * 10**6 * 2
        self.labels["hbm_peak_bytes_per_second"] = str(peak)
        return peak

    def _instance(self, slot: int, instance_id: int, driver: str, host_pids: bool) -> Device:
        handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot)
        instance = Device(handle, self._interval_ms, driver, host_pids, in_mig=True)
        instance.labels["mig_parent"] = self.uuid
        instance.gpm = Gpm(self.handle, instance.call.problems, self._interval_ms, instance_id)
        return instance


def mig_layout(handle: Any) -> list[tuple[int, int, str]] | None:
    """Each MIG device's slot, GPU instance and UUID, which alone is never reused. None outside MIG mode."""
    try:
        if not nvml.nvmlDeviceGetMigMode(handle)[0]:
            return None
    except nvml.NVMLError:
        return None
    layout = []
    try:
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except nvml.NVMLError as error:
                if error.value != NOT_FOUND:  # Slots have holes.
                    raise
            else:
                layout.append((slot, nvml.nvmlDeviceGetGpuInstanceId(device), nvml.nvmlDeviceGetUUID(device)))
    except nvml.NVMLError:
        return []  # Without privilege the GPU itself can still be read.
    return layout
