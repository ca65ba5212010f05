"""All of a node's GPUs. Use it from one thread only: parallel GPM calls have crashed drivers."""

import time
from collections.abc import Collection
from contextlib import suppress
from itertools import combinations
from typing import Any

import pynvml as nvml

from tailgauge_agent.sources.nvml.calls import TIMEOUT, GpuDownError, RestartError, reason
from tailgauge_agent.sources.nvml.device import Device, Gpu, mig_layout

_XID_EVENTS = 0x8
_MAX_EVENTS_AT_ONCE = 100
_SHARED_SWITCH_LEVEL = 20
_SLOW_SECONDS = 5


class Node:
    def __init__(self, interval_ms: int, host_pids: bool, left_out: Collection[int]) -> None:
        self.gpus: list[Gpu] = []
        self.problems: list[str] = []
        self.busy_with: int | None = None  # For the watchdog.
        self._interval_ms, self._host_pids, self._left_out = interval_ms, host_pids, left_out
        self._slow_ticks = max(_SLOW_SECONDS * 1000 // interval_ms, 1)
        self._ticks = 0
        self._events: Any = None
        self._count = 0

    def open(self) -> None:
        try:
            nvml.nvmlInit()
            self._count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            raise RestartError(f"NVML did not start: {reason(error)}") from None
        driver = ""
        with suppress(nvml.NVMLError):
            driver = nvml.nvmlSystemGetDriverVersion()
        for index in range(self._count):
            self.busy_with = index
            try:
                if index in self._left_out:
                    self.problems.append(f"GPU {index} is left out for now, as the driver hung on it")
                else:
                    self.gpus.append(Gpu(index, self._interval_ms, driver, self._host_pids))
            except (nvml.NVMLError, GpuDownError) as error:
                self.problems.append(f"GPU {index} cannot be opened: {reason(error)}")
        self.busy_with = None
        if not self._count:
            raise RestartError("NVML lists no GPU")
        self._label_switches()
        self._register_events()

    def sample(self) -> None:
        # Twice at the start, so that totals have their first increase soon.
        slow = self._ticks % self._slow_ticks == 0 or self._ticks == 2
        if self._ticks % self._slow_ticks == 0 and self._ticks:
            self._check_layout()
        self._collect_events()
        for turn, gpu in enumerate(self.gpus):
            self.busy_with = gpu.index
            try:
                gpu.sample_all(slow, spot_pcie=self._ticks % max(len(self.gpus), 4) == turn)
                gpu.down = None
            except GpuDownError as error:
                gpu.down = str(error)
                gpu.rows.append(
                    (time.time_ns() // 10**6, self._interval_ms, {"gpu_available": 0} | gpu.take_xids())
                )
        self.busy_with = None
        self._ticks += 1

    def report(self) -> dict[str, Any]:
        """What was sampled since the last report, and who is on each GPU now."""
        devices = []
        for gpu in self.gpus:
            self.busy_with = gpu.index
            devices += [
                _describe(device, gpu.down, parent=bool(gpu.instances) and device is gpu)
                for device in (gpu, *gpu.instances)
            ]
        self.busy_with = None
        down = [f"GPU {gpu.index} is down: {gpu.down}" for gpu in self.gpus if gpu.down]
        return {"devices": devices, "problems": self.problems + down}

    def close(self) -> None:
        """An open handle can block a GPU reset."""
        with suppress(nvml.NVMLError):
            for gpu in self.gpus:
                for device in (gpu, *gpu.instances):
                    device.gpm.close()
            if self._events:
                nvml.nvmlEventSetFree(self._events)
        with suppress(nvml.NVMLError):
            nvml.nvmlShutdown()

    def _check_layout(self) -> None:
        with suppress(nvml.NVMLError):
            if nvml.nvmlDeviceGetCount() != self._count:
                raise RestartError("the number of GPUs changed")
        for gpu in self.gpus:
            self.busy_with = gpu.index
            if not gpu.down and mig_layout(gpu.handle) != gpu.layout:
                raise RestartError(f"the MIG instances of GPU {gpu.index} changed")
        self.busy_with = None

    def _label_switches(self) -> None:
        """GPUs behind one switch get the lowest index among them."""
        switches = {gpu.index: gpu.index for gpu in self.gpus}
        try:
            for first, second in combinations(self.gpus, 2):
                if (
                    nvml.nvmlDeviceGetTopologyCommonAncestor(first.handle, second.handle)
                    <= _SHARED_SWITCH_LEVEL
                ):
                    switches[second.index] = min(switches[second.index], switches[first.index])
        except nvml.NVMLError as error:
            for gpu in self.gpus:
                gpu.call.problems["pcie_switch"] = reason(error)
            return
        for gpu in self.gpus:
            for device in (gpu, *gpu.instances):
                device.labels["pcie_switch"] = str(switches[gpu.index])

    def _register_events(self) -> None:
        for gpu in self.gpus:
            try:
                self._events = self._events or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(gpu.handle, _XID_EVENTS, self._events)
                gpu.xids = []
            except nvml.NVMLError as error:
                gpu.call.problems["xid_errors"] = reason(error)

    def _collect_events(self) -> None:
        # Handles of one GPU compare unequal, and a GPU that fell off the bus cannot be asked its UUID.
        listening = [gpu for gpu in self.gpus if gpu.xids is not None]
        for _ in range(_MAX_EVENTS_AT_ONCE if listening else 0):
            try:
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
            except nvml.NVMLError as error:
                for gpu in listening:
                    if error.value == TIMEOUT:
                        gpu.call.problems.pop("xid_errors", None)
                    else:
                        gpu.call.problems["xid_errors"] = reason(error)
                return
            for gpu in listening:
                if gpu.xids is not None and bytes(gpu.handle) == bytes(event.device):
                    gpu.xids.append(event.eventData)


def _describe(device: Device, down: str | None, parent: bool) -> dict[str, Any]:
    uses = {}
    # Under MIG a process is listed on its instance.
    if not down and not parent:
        with suppress(GpuDownError):
            uses = device.users.read()
    hidden = down or device.users.why_hidden
    rows, device.rows = device.rows, []
    return {
        "id": device.uuid,
        "labels": device.labels | {"processes_visible": "false" if hidden else "true"},
        "rows": rows,
        "uses": list(uses.items()),
        "problems": device.call.problems | ({"processes": f"not visible: {hidden}"} if hidden else {}),
    }
