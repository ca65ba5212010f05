"""Samples one GPU, and its MIG instances if it is partitioned."""

import time
from typing import Any, NamedTuple

from tailgauge_agent.shared.protocol import drop_out_of_range
from tailgauge_agent.shared.xids import list_hardware_xids
from tailgauge_agent.sources.gpu.nvml.calls import NOT_FOUND, NvmlCaller, select_nvml_function
from tailgauge_agent.sources.gpu.nvml.gpm import GpmReader
from tailgauge_agent.sources.gpu.nvml.health import GpuHealthReader
from tailgauge_agent.sources.gpu.nvml.processes import GpuProcessReader
from tailgauge_agent.sources.gpu.nvml.timing import nvml

# The name under which `doctor` lists a failure of GPM as a whole.
_GPM_READING = "HBM bandwidth, SM occupancy and PCIe rates (GPM)"
_BUSY_METRICS = ("sm_active_ratio", "gpu_busy_time_ratio")  # From GPM, and from its substitute.

# Values of NVML's enums.
_SM_CLOCK = 1
_MEMORY_CLOCK = 2
_DIE_TEMPERATURE_SENSOR = 0
_SPOT_PCIE_DIRECTIONS = {"pcie_tx_spot_bytes_per_second": 0, "pcie_rx_spot_bytes_per_second": 1}

_BRANCH_WITH_RESCALED_PCIE = 565
_HBM_TRANSFERS_PER_CLOCK = 2  # HBM is double data rate.
# A sample within this share of its interval is reported as on time, which keeps batches and chunks small.
_MAX_JITTER_RATIO = 0.05


class GpuSampleRow(NamedTuple):
    """One sample of a device. It is sent to the parent as a JSON list."""

    time_unix_ms: int
    covered_ms: int  # The sampling interval, unless the values are means over a longer or shorter time.
    values: dict[str, float]


class MigDeviceId(NamedTuple):
    """Identifies one MIG device. Repartitioning reuses slots and instance ids, but never UUIDs."""

    slot: int
    instance_id: int
    uuid: str


class NvmlDevice:
    """A device that has a series: either a MIG instance, or the common part of a `PhysicalGpu`."""

    def __init__(
        self, handle: Any, interval_ms: int, driver: str, can_see_host_pids: bool, is_under_mig: bool
    ) -> None:
        self.handle = handle
        self.call = NvmlCaller()
        self.uuid: str = nvml.nvmlDeviceGetUUID(handle)
        self.labels = {"driver": driver} if driver else {}
        if model := self.call("model", nvml.nvmlDeviceGetName, handle):
            self.labels["model"] = model
        self.processes = GpuProcessReader(handle, self.call, driver, can_see_host_pids, is_under_mig)
        self.gpm = GpmReader(handle, self.call.problems, interval_ms)
        self.rows: list[GpuSampleRow] = []  # The samples since the last report.
        self._interval_ms = interval_ms

    def add_row(self, other_values: dict[str, float]) -> GpuSampleRow:
        """Read GPM, and record a sample of its values together with `other_values`."""
        gpm_values = self.call(_GPM_READING, self.gpm.read) or {}
        covered_ms = self._interval_ms
        time_unix_ms = time.time_ns() // 10**6
        if gpm_values:
            time_unix_ms = self.gpm.sampled_unix_ms
            elapsed_ms = round(self.gpm.elapsed_seconds * 1000)
            if abs(elapsed_ms - covered_ms) >= covered_ms * _MAX_JITTER_RATIO:
                covered_ms = elapsed_ms
        values = drop_out_of_range(gpm_values | other_values, self.call.problems)
        row = GpuSampleRow(time_unix_ms, covered_ms, values)
        self.rows.append(row)
        return row

    def compute_busy_ratio(self) -> float:
        """Return the device's mean activity in `rows`, or 0 if it is unknown."""
        ratios = [row.values[name] for row in self.rows for name in _BUSY_METRICS if name in row.values]
        return sum(ratios) / max(len(ratios), 1)

    def compute_kernel_ratio(self) -> float | None:
        """Return the share of the time of `rows` in which a kernel ran, or None if a row lacks it."""
        if not self.rows or any("graphics_active_ratio" not in row.values for row in self.rows):
            return None
        kernel_ms = sum(row.values["graphics_active_ratio"] * row.covered_ms for row in self.rows)
        return kernel_ms / sum(row.covered_ms for row in self.rows)


class PhysicalGpu(NvmlDevice):
    """A whole GPU. Beyond what a MIG instance has, it has clocks, power, temperature, links and errors."""

    def __init__(self, index: int, interval_ms: int, driver: str, can_see_host_pids: bool) -> None:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        self.mig_layout = read_mig_layout(handle)
        super().__init__(handle, interval_ms, driver, can_see_host_pids, self.mig_layout is not None)
        self.index = index
        self.labels["index"] = str(index)
        self.down_reason: str | None = None  # Set while the GPU is lost or needs a reset.
        # The XID error codes since the last sample. None if the driver does not send us its events.
        self.pending_xids: list[int] | None = None

        major_version = driver.partition(".")[0]
        driver_branch = int(major_version) if major_version.isdecimal() else 0
        self._health = GpuHealthReader(handle, self.call, driver_branch)
        self._has_rescaled_pcie = driver_branch == _BRANCH_WITH_RESCALED_PCIE
        self._label_pcie_link()
        self._hbm_peak_bytes_per_second = self._compute_hbm_peak()
        if self._hbm_peak_bytes_per_second is not None:
            self.labels["hbm_peak_bytes_per_second"] = str(self._hbm_peak_bytes_per_second)
        self._read_clock_reasons = select_nvml_function(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )
        self._read_temperature = select_nvml_function("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
        self.mig_instances = [
            self._open_mig_instance(mig_device, driver, can_see_host_pids)
            for mig_device in self.mig_layout or ()
        ]

    def sample(self, include_slow: bool, include_spot_pcie: bool) -> None:
        """Record one sample of this GPU and one of each of its MIG instances.

        `include_slow` adds the readings of `GpuHealthReader`. `include_spot_pcie` allows the blocking PCIe
        calls, which are only needed without GPM.
        """
        values = self._read_fast_values()
        if _GPM_READING in self.call.problems or self.gpm.all_metrics_failed:
            values |= self._read_gpm_substitutes(include_spot_pcie)
        if include_slow:
            values |= self._health.read()
            values["gpu_available"] = 1
        if include_slow or self.pending_xids:
            values |= self.take_xid_values()
        row = self.add_row(values)
        if self._hbm_peak_bytes_per_second and "hbm_bandwidth_ratio" in row.values:
            hbm_bytes_per_second = row.values["hbm_bandwidth_ratio"] * self._hbm_peak_bytes_per_second
            row.values["hbm_bytes_per_second"] = round(hbm_bytes_per_second)
        for instance in self.mig_instances:
            instance.add_row({})

    def take_xid_values(self) -> dict[str, float]:
        """Return the metrics for the XID errors since the previous call, or nothing if that is unknown."""
        xids = self.pending_xids
        if xids:
            self.pending_xids = []
            # The first error is the cause, and the later ones are mostly its consequences. But a
            # program's error must not hide one of the hardware.
            return {"xid_errors": len(xids), "xid_code": (list_hardware_xids(xids) or xids)[0]}
        if xids is None or "xid_errors" in self.call.problems:
            return {}
        return {"xid_errors": 0}

    def _read_fast_values(self) -> dict[str, float]:
        call = self.call
        milliwatts = call("power_watts", nvml.nvmlDeviceGetPowerUsage, self.handle)
        values = {
            "sm_clock_mhz": call("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, self.handle, _SM_CLOCK),
            "clock_event_reasons": call("clock_event_reasons", self._read_clock_reasons, self.handle),
            "temperature_celsius": call(
                "temperature_celsius", self._read_temperature, self.handle, _DIE_TEMPERATURE_SENSOR
            ),
            "power_watts": None if milliwatts is None else milliwatts / 1000,
        }
        return {name: value for name, value in values.items() if value is not None}

    def _read_gpm_substitutes(self, include_spot_pcie: bool) -> dict[str, float]:
        """Read the coarser metrics that stand in for GPM's, on an older GPU or while GPM is failing."""
        if _GPM_READING in self.call.disabled_readings or self.gpm.all_metrics_failed:
            self._health.enable_nvlink_counters()
        values = {}
        if utilization := self.call("gpu_busy_time_ratio", nvml.nvmlDeviceGetUtilizationRates, self.handle):
            values["gpu_busy_time_ratio"] = utilization.gpu / 100
            values["memory_busy_time_ratio"] = utilization.memory / 100
        for name, direction in _SPOT_PCIE_DIRECTIONS.items():
            if self._has_rescaled_pcie:
                self.call.disable(name, f"driver {_BRANCH_WITH_RESCALED_PCIE} may scale it by a thousand")
            elif include_spot_pcie:
                kilobytes_per_second = self.call(
                    name, nvml.nvmlDeviceGetPcieThroughput, self.handle, direction
                )
                if kilobytes_per_second is not None:
                    values[name] = kilobytes_per_second * 1000
        return values

    def _label_pcie_link(self) -> None:
        generation = self.call("pcie_max_link", nvml.nvmlDeviceGetMaxPcieLinkGeneration, self.handle)
        width = self.call("pcie_max_link", nvml.nvmlDeviceGetMaxPcieLinkWidth, self.handle)
        if generation and width:
            self.labels["pcie_max_link"] = f"gen{generation} x{width}"

    def _compute_hbm_peak(self) -> int | None:
        """Compute the peak memory bandwidth in bytes per second. GPUs of the same name can differ in it."""
        reading = "hbm_bytes_per_second"
        bus_bits = self.call(reading, nvml.nvmlDeviceGetMemoryBusWidth, self.handle)
        clock_mhz = self.call(reading, nvml.nvmlDeviceGetMaxClockInfo, self.handle, _MEMORY_CLOCK)
        if not (bus_bits and clock_mhz):
            self.call.problems.setdefault(reading, "the driver gives no bus width or memory clock")
            return None
        return int(bus_bits // 8 * clock_mhz * 10**6 * _HBM_TRANSFERS_PER_CLOCK)

    def _open_mig_instance(self, mig_device: MigDeviceId, driver: str, can_see_host_pids: bool) -> NvmlDevice:
        handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, mig_device.slot)
        instance = NvmlDevice(handle, self._interval_ms, driver, can_see_host_pids, is_under_mig=True)
        instance.labels["mig_parent"] = self.uuid
        # GPM samples a MIG instance through its parent's handle.
        instance.gpm = GpmReader(
            self.handle, instance.call.problems, self._interval_ms, mig_device.instance_id
        )
        return instance


def read_mig_layout(handle: Any) -> list[MigDeviceId] | None:
    """Return a GPU's MIG devices, or None if it is not in MIG mode."""
    try:
        current_mode, _pending_mode = nvml.nvmlDeviceGetMigMode(handle)
    except nvml.NVMLError:
        return None
    if not current_mode:
        return None
    try:
        slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
        return [mig_device for slot in slots if (mig_device := _read_mig_device(handle, slot))]
    except nvml.NVMLError:
        return []  # Listing them needs privileges, but the GPU itself can still be read.


def _read_mig_device(handle: Any, slot: int) -> MigDeviceId | None:
    """Return the MIG device in a slot, or None if the slot is empty."""
    try:
        mig_handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
    except nvml.NVMLError as error:
        if error.value == NOT_FOUND:
            return None
        raise
    return MigDeviceId(slot, nvml.nvmlDeviceGetGpuInstanceId(mig_handle), nvml.nvmlDeviceGetUUID(mig_handle))
