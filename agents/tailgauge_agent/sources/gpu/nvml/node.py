"""Opens all of a node's GPUs, samples them in turn, and builds the reports for the parent process."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

from tailgauge_agent.sources.gpu.nvml.calls import (
    TIMEOUT,
    GpuDownError,
    RestartNeededError,
    describe_nvml_error,
)
from tailgauge_agent.sources.gpu.nvml.device import GpuSampleRow, NvmlDevice, PhysicalGpu, read_mig_layout
from tailgauge_agent.sources.gpu.nvml.selection import GpuSelection
from tailgauge_agent.sources.gpu.nvml.timing import nvml
from tailgauge_agent.sources.gpu.nvml.watchdog import HANG_SECONDS, MAX_STARTUP_SECONDS, DriverWatchdog

_XID_EVENT_TYPE = 0x8  # nvmlEventTypeXidCriticalError. An XID is the driver's code for a GPU error.
_MAX_EVENTS_PER_TICK = 100
# NVML_TOPOLOGY_MULTIPLE. Up to this level, two GPUs are connected through PCIe switches alone.
_MAX_SHARED_SWITCH_LEVEL = 20
_SLOW_INTERVAL_MS = 5000  # How often the slow readings are taken, and the set of devices is checked.
# The slow readings are also taken on this early tick, so that their counters soon show a first increase.
_EXTRA_SLOW_TICK = 2
# Each spot PCIe call blocks for 20 ms. So only one GPU makes them in a tick, and none more often than this.
_MIN_TICKS_PER_SPOT_PCIE = 4


class NodeGpus:
    """The GPUs of this node. It tells `watchdog` about its calls, so that a hang has its GPU.

    Use it from one thread only, because parallel GPM calls have crashed drivers.
    """

    def __init__(self, interval_ms: int, can_see_host_pids: bool, watchdog: DriverWatchdog) -> None:
        self._gpus: list[PhysicalGpu] = []  # In the order in which they are read.
        self._open_problems: list[str] = []
        self._interval_ms = interval_ms
        self._can_see_host_pids = can_see_host_pids
        self._watchdog = watchdog
        self._ticks_per_slow_tick = max(_SLOW_INTERVAL_MS // interval_ms, 1)
        self._tick = 0
        self._event_set: Any = None
        self._gpu_count = 0

    def open(self, selection: GpuSelection) -> None:
        """Start NVML, and open the selected GPUs that can be. Raises `RestartNeededError` if it has none."""
        self._watchdog.expect_answer(within_seconds=MAX_STARTUP_SECONDS)
        try:
            nvml.nvmlInit()
            self._gpu_count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            raise RestartNeededError(f"NVML did not start: {describe_nvml_error(error)}") from None
        if not self._gpu_count:
            raise RestartNeededError("NVML lists no GPU")
        driver = ""
        with suppress(nvml.NVMLError):
            driver = nvml.nvmlSystemGetDriverVersion()
        self._open_problems += [
            f"GPU {index} is left out until it answers again, as the driver keeps hanging on it"
            for index in selection.left_out
        ]
        for index in selection.list_indexes(self._gpu_count):
            # A suspect was open a moment ago, and nothing is sampled while it is waited for.
            is_suspect = index in selection.suspects
            self._watchdog.expect_answer(index, HANG_SECONDS if is_suspect else MAX_STARTUP_SECONDS)
            self._open_gpu(index, driver)
        self._watchdog.expect_answer(within_seconds=MAX_STARTUP_SECONDS)
        self._label_pcie_switches()
        self._register_for_xids()

    def sample(self) -> None:
        """Take one sample of every GPU. Raises `RestartNeededError` if the driver or the devices changed."""
        is_slow_tick = self._tick % self._ticks_per_slow_tick == 0
        if is_slow_tick and self._tick > 0:
            self._check_devices_unchanged()
        self._collect_xids()
        include_slow = is_slow_tick or self._tick == _EXTRA_SLOW_TICK
        spot_pcie_position = self._tick % max(len(self._gpus), _MIN_TICKS_PER_SPOT_PCIE)
        for position, gpu in enumerate(self._visit_gpus()):
            try:
                gpu.sample(include_slow, include_spot_pcie=position == spot_pcie_position)
                gpu.down_reason = None
            except GpuDownError as error:
                gpu.down_reason = str(error)
                values = {"gpu_available": 0} | gpu.take_xid_values()
                gpu.rows.append(GpuSampleRow(time.time_ns() // 10**6, self._interval_ms, values))
        self._tick += 1

    def build_report(self) -> dict[str, Any]:
        """Return the samples since the previous report, and the processes on each device now, as JSON data.

        `devices` has an entry from `_build_device_report` for each GPU and MIG instance. `problems` has a
        sentence for each GPU that cannot be read.
        """
        devices_by_index = {}
        for gpu in self._visit_gpus():
            # Under MIG, a process is listed on its instance and not on the whole GPU.
            devices_by_index[gpu.index] = [
                _build_device_report(device, gpu.down_reason, device is not gpu or not gpu.mig_instances)
                for device in (gpu, *gpu.mig_instances)
            ]
        devices = [device for index in sorted(devices_by_index) for device in devices_by_index[index]]
        down_problems = [
            f"GPU {gpu.index} is down: {gpu.down_reason}" for gpu in self._gpus if gpu.down_reason
        ]
        return {"devices": devices, "problems": self._open_problems + down_problems}

    def close(self) -> None:
        """Free everything and shut NVML down, because an open handle can block a GPU reset."""
        self._watchdog.expect_answer()
        with suppress(nvml.NVMLError):
            for gpu in self._gpus:
                for device in (gpu, *gpu.mig_instances):
                    device.gpm.close()
            if self._event_set:
                nvml.nvmlEventSetFree(self._event_set)
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()

    def _visit_gpus(self) -> Iterator[PhysicalGpu]:
        """Yield each GPU, with the watchdog set to it. Afterwards the watchdog is paused."""
        for gpu in self._gpus:
            self._watchdog.expect_answer(gpu.index)
            yield gpu
        self._watchdog.pause()

    def _open_gpu(self, index: int, driver: str) -> None:
        try:
            self._gpus.append(PhysicalGpu(index, self._interval_ms, driver, self._can_see_host_pids))
        except (nvml.NVMLError, GpuDownError) as error:
            self._open_problems.append(f"GPU {index} cannot be opened: {describe_nvml_error(error)}")

    def _check_devices_unchanged(self) -> None:
        self._watchdog.expect_answer()
        with suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetCount() != self._gpu_count:
                raise RestartNeededError("the number of GPUs changed")
        for gpu in self._visit_gpus():
            if not gpu.down_reason and read_mig_layout(gpu.handle) != gpu.mig_layout:
                raise RestartNeededError(f"the MIG instances of GPU {gpu.index} changed")

    def _label_pcie_switches(self) -> None:
        """Give the GPUs behind one PCIe switch the same `pcie_switch` label: the lowest index among them."""
        switch_by_index = {gpu.index: gpu.index for gpu in self._gpus}
        try:
            for first, second in combinations(sorted(self._gpus, key=lambda gpu: gpu.index), 2):
                level = nvml.nvmlDeviceGetTopologyCommonAncestor(first.handle, second.handle)
                if level <= _MAX_SHARED_SWITCH_LEVEL:
                    switch_by_index[second.index] = min(
                        switch_by_index[second.index], switch_by_index[first.index]
                    )
        except nvml.NVMLError as error:
            for gpu in self._gpus:
                gpu.call.problems["pcie_switch"] = describe_nvml_error(error)
            return
        for gpu in self._gpus:
            for device in (gpu, *gpu.mig_instances):
                device.labels["pcie_switch"] = str(switch_by_index[gpu.index])

    def _register_for_xids(self) -> None:
        for gpu in self._visit_gpus():
            try:
                self._event_set = self._event_set or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(gpu.handle, _XID_EVENT_TYPE, self._event_set)
                gpu.pending_xids = []
            except nvml.NVMLError as error:
                gpu.call.problems["xid_errors"] = describe_nvml_error(error)

    def _collect_xids(self) -> None:
        """Move the driver's waiting XID events to their GPUs, without blocking."""
        registered_gpus = [gpu for gpu in self._gpus if gpu.pending_xids is not None]
        if not registered_gpus:
            return
        self._watchdog.expect_answer()
        for _ in range(_MAX_EVENTS_PER_TICK):
            try:
                event = nvml.nvmlEventSetWait_v2(self._event_set, 0)
            except nvml.NVMLError as error:
                for gpu in registered_gpus:
                    if error.value == TIMEOUT:  # This only means that no event is left.
                        gpu.call.problems.pop("xid_errors", None)
                    else:
                        gpu.call.problems["xid_errors"] = describe_nvml_error(error)
                return
            for gpu in registered_gpus:
                # Compare the handles' bytes. Two handle objects for one GPU are never equal, and a GPU that
                # has fallen off the bus cannot be asked for its UUID.
                if gpu.pending_xids is not None and bytes(gpu.handle) == bytes(event.device):
                    gpu.pending_xids.append(event.eventData)


def _build_device_report(device: NvmlDevice, down_reason: str | None, list_processes: bool) -> dict[str, Any]:
    """Take a device's samples, and describe it as `NvmlSupervisor.devices` documents."""
    values_by_pid = {}
    if list_processes and not down_reason:
        with suppress(GpuDownError):
            values_by_pid = device.processes.read(device.compute_busy_ratio(), device.compute_kernel_ratio())
    hidden_reason = down_reason or device.processes.hidden_reason
    problems = dict(device.call.problems)
    if hidden_reason:
        problems["processes"] = f"not visible: {hidden_reason}"
    rows = device.rows
    device.rows = []
    return {
        "id": device.uuid,
        "labels": device.labels | {"processes_visible": "false" if hidden_reason else "true"},
        "rows": rows,
        "uses": list(values_by_pid.items()),  # Pairs, because JSON would turn the pids of a dict into text.
        "problems": problems,
    }
