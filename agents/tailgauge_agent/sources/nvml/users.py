"""The processes on one GPU or MIG instance."""

import time
from typing import Any

import pynvml as nvml

from tailgauge_agent.protocol import METRICS
from tailgauge_agent.sources.nvml.calls import NOT_FOUND, NOT_SUPPORTED, Calls

_GARBLING_DRIVERS = ("535.54.", "535.86.")  # Their entries are of another size than the header says.
_MEMORY = "gpu_memory_bytes"


class Users:
    def __init__(self, handle: Any, call: Calls, driver: str, host_pids: bool, in_mig: bool) -> None:
        self._handle, self._call, self._host_pids = handle, call, host_pids
        self._garbled = driver.startswith(_GARBLING_DRIVERS)
        self._since_us = time.time_ns() // 1000
        self._under_mps = False
        self._always_hidden = None
        if not host_pids:
            self._always_hidden = "the agent cannot see the host's pids; run it with hostPID or --pid=host"
        elif self._garbled:
            self._always_hidden = f"driver {driver} garbles the list after its first entry"
        elif in_mig:
            self._always_hidden = "under MIG the driver does not say which process is active"
        if in_mig:
            call.turned_off.add("process activity")

    @property
    def why_hidden(self) -> str | None:
        mps = "MPS charges its server with its clients' work" if self._under_mps else None
        return self._always_hidden or mps or self._call.problems.get("processes")

    def read(self) -> dict[int, dict[str, float]]:
        call, handle = self._call, self._handle
        listed = call("processes", nvml.nvmlDeviceGetComputeRunningProcesses_v3, handle) or []
        clients = call("MPS clients", nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, handle) or []
        if self._garbled:
            listed, clients = listed[:1], clients[:1]
        self._under_mps = bool(clients)
        activity = call("process activity", self._activity)
        uses: dict[int, dict[str, float]] = {}
        for process in (*listed, *clients):
            memory_bytes = process.usedGpuMemory
            possible = memory_bytes is not None and memory_bytes <= METRICS[_MEMORY].maximum
            uses[process.pid] = {_MEMORY: memory_bytes} if possible else {}
        if activity is not None:
            # One that has come and gone is in no list. In a namespace, though, some drivers give the
            # host's pids here, and then a listed process may be any of them.
            pids = {*uses, *activity}
            if not self._host_pids and pids != uses.keys():
                pids = activity.keys() & uses.keys()
            for pid in pids - {client.pid for client in clients}:
                # NVML leaves idle processes out, so absence from a good answer does mean zero.
                percents = activity.get(pid, [0])
                if max(percents) <= 100:
                    uses.setdefault(pid, {})["sm_active_ratio"] = round(
                        sum(percents) / len(percents) / 100, 4
                    )
        uses.pop(0, None)
        return uses

    def _activity(self) -> dict[int, list[int]]:
        percents: dict[int, list[int]] = {}
        now_us = time.time_ns() // 1000
        try:
            for sample in self._samples():
                percents.setdefault(sample.pid, []).append(sample.smUtil)
        except nvml.NVMLError as error:
            if error.value not in (NOT_FOUND, nvml.NVML_SUCCESS):  # Both mean that nobody ran.
                raise
        self._since_us = now_us  # Zero would average the driver's whole buffer.
        return percents

    def _samples(self) -> Any:
        try:
            return nvml.nvmlDeviceGetProcessUtilization(self._handle, self._since_us)
        except nvml.NVMLError as error:
            newer = getattr(nvml, "nvmlDeviceGetProcessesUtilizationInfo", None)
            if error.value != NOT_SUPPORTED or newer is None:
                raise
            return newer(self._handle, self._since_us)  # Some Blackwell drivers answer only this.
