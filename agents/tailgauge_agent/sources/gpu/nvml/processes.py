"""Reads which processes use a GPU or a MIG instance, with the memory and SM activity of each.

The driver does not measure a process's activity. Every 200 ms it credits the time in which the GPU was busy,
copies included, to the process that last ran a kernel. So one second's values are five draws, and only their
mean over many seconds is a share of the GPU.
"""

import time
from collections.abc import Collection, Iterable
from typing import Any

from tailgauge_agent.shared.protocol import METRICS
from tailgauge_agent.sources.gpu.nvml.calls import NOT_FOUND, NOT_SUPPORTED, NvmlCaller
from tailgauge_agent.sources.gpu.nvml.timing import nvml

# In these drivers a list entry has a different size than the header declares, so only the first is right.
_DRIVERS_WITH_GARBLED_LISTS = ("535.54.", "535.86.")
_MAX_MEMORY_BYTES = METRICS["gpu_memory_bytes"].maximum
_ACTIVITY_READING = "process activity"
# On a GPU that is this busy, some process must show activity. Some drivers report zero for all of them.
_MIN_BUSY_RATIO = 0.1
# The driver's figures for the processes can lag by a second, so one such read does not show that fault.
_MIN_STUCK_READS = 2
# The processes' activity can lag GPM's by one of the driver's draws, which is a fifth of a report.
_MAX_UNEXPLAINED_ACTIVITY_RATIO = 0.25


class GpuProcessReader:
    """Reads the processes on one device, and knows when its list may be incomplete."""

    def __init__(
        self, handle: Any, call: NvmlCaller, driver: str, can_see_host_pids: bool, is_under_mig: bool
    ) -> None:
        self._handle = handle
        self._call = call
        self._can_see_host_pids = can_see_host_pids
        self._has_garbled_lists = driver.startswith(_DRIVERS_WITH_GARBLED_LISTS)
        self._activity_since_us = time.time_ns() // 1000  # With 0, the driver would average its whole buffer.
        self._is_under_mps = False
        self._stuck_read_count = 0  # The reads of a busy GPU since any process last showed activity.
        self._permanent_hidden_reason = None
        if not can_see_host_pids:
            self._permanent_hidden_reason = (
                "the agent cannot see the host's pids; run it with hostPID or --pid=host"
            )
        elif self._has_garbled_lists:
            self._permanent_hidden_reason = f"driver {driver} garbles the list after its first entry"
        elif is_under_mig:
            self._permanent_hidden_reason = "under MIG the driver does not say which process is active"
        if is_under_mig:
            call.disabled_readings.add(_ACTIVITY_READING)

    @property
    def hidden_reason(self) -> str | None:
        """Why a neighbor on this device could go unseen, or None if every process and its activity shows."""
        if self._permanent_hidden_reason:
            return self._permanent_hidden_reason
        if self._is_under_mps:
            return "under MPS the driver attributes all the clients' work to the MPS server"
        if self._stuck_read_count >= _MIN_STUCK_READS:
            return "the GPU was busy, but the driver showed no process as active"
        if _ACTIVITY_READING in self._call.disabled_readings:
            return f"the driver does not say which one is active: {self._call.problems[_ACTIVITY_READING]}"
        return self._call.problems.get("processes")

    def read(self, busy_ratio: float, kernel_ratio: float | None) -> dict[int, dict[str, float]]:
        """Return each process's `gpu_memory_bytes` and `sm_active_ratio` by pid, where they are known.

        `busy_ratio` is how busy the whole device was since the previous call, or 0 if that is unknown.
        `kernel_ratio` is the share of that time in which any kernel ran, if that is known.
        """
        call = self._call
        processes = call("processes", nvml.nvmlDeviceGetComputeRunningProcesses_v3, self._handle) or []
        mps_clients = call("MPS clients", nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, self._handle) or []
        if self._has_garbled_lists:
            processes = processes[:1]
            mps_clients = mps_clients[:1]
        self._is_under_mps = bool(mps_clients)
        sm_percents_by_pid = call(_ACTIVITY_READING, self._read_sm_percents)

        values_by_pid: dict[int, dict[str, float]] = {}
        for process in (*processes, *mps_clients):
            memory_bytes = process.usedGpuMemory
            is_known = memory_bytes is not None and memory_bytes <= _MAX_MEMORY_BYTES
            values_by_pid[process.pid] = {"gpu_memory_bytes": memory_bytes} if is_known else {}
        if sm_percents_by_pid is not None and not self._is_activity_stuck(sm_percents_by_pid, busy_ratio):
            mps_client_pids = {client.pid for client in mps_clients}
            # NVML omits the samples in which a process was idle. If the driver gives several for each, a
            # mean over only a process's own samples would stretch a short burst over the whole interval.
            sample_count = max(map(len, sm_percents_by_pid.values()), default=1)
            for pid in (
                self._find_pids_with_known_activity(values_by_pid, sm_percents_by_pid) - mps_client_pids
            ):
                # NVML omits idle processes, so after a successful call a missing pid really does mean zero.
                percents = sm_percents_by_pid.get(pid, [0])
                if max(percents) <= 100:
                    mean_percent = sum(percents) / sample_count
                    values_by_pid.setdefault(pid, {})["sm_active_ratio"] = round(mean_percent / 100, 4)
        values_by_pid.pop(0, None)  # NVML sometimes reports pid 0, which is not a process.
        if kernel_ratio is not None:
            limit_activity(values_by_pid.values(), kernel_ratio)
        return values_by_pid

    def _is_activity_stuck(self, sm_percents_by_pid: dict[int, list[int]], busy_ratio: float) -> bool:
        """Whether the zeros of this read may be false. After they have been, only activity restores trust."""
        if any(pid and 0 < max(percents) <= 100 for pid, percents in sm_percents_by_pid.items()):
            self._stuck_read_count = 0
            return False
        is_busy = busy_ratio >= _MIN_BUSY_RATIO
        if is_busy:
            self._stuck_read_count += 1
        return is_busy or self._stuck_read_count >= _MIN_STUCK_READS

    def _find_pids_with_known_activity(
        self, listed_pids: Collection[int], active_pids: Collection[int]
    ) -> set[int]:
        """Return the pids whose activity can be trusted, whether that is some or none.

        An active pid that is not listed is normally a process that has already exited. But inside a pid
        namespace, some drivers report activity under the host's pids. A listed process could then be any of
        those, so it must not be reported as idle.
        """
        listed = set(listed_pids)
        active = set(active_pids)
        if self._can_see_host_pids or active <= listed:
            return listed | active
        return listed & active

    def _read_sm_percents(self) -> dict[int, list[int]]:
        """Return each active process's samples of SM utilization since the previous successful call."""
        percents_by_pid: dict[int, list[int]] = {}
        now_us = time.time_ns() // 1000
        try:
            for sample in self._read_utilization_samples():
                percents_by_pid.setdefault(sample.pid, []).append(sample.smUtil)
        except nvml.NVMLError as error:
            if error.value not in (NOT_FOUND, nvml.NVML_SUCCESS):  # pynvml raises either if no process ran.
                raise
        self._activity_since_us = now_us
        return percents_by_pid

    def _read_utilization_samples(self) -> Any:
        try:
            return nvml.nvmlDeviceGetProcessUtilization(self._handle, self._activity_since_us)
        except nvml.NVMLError as error:
            # Some Blackwell drivers support only the newer function, which old releases of pynvml lack.
            newer_function = getattr(nvml, "nvmlDeviceGetProcessesUtilizationInfo", None)
            if error.value != NOT_SUPPORTED or newer_function is None:
                raise
            return newer_function(self._handle, self._activity_since_us)


def limit_activity(processes: Iterable[dict[str, float]], kernel_ratio: float) -> None:
    """Scale the processes' activity down to the time in which kernels ran, if it is clearly more.

    The rest was copies, which the driver credits to an idle process if another one made them.
    """
    active = [values for values in processes if "sm_active_ratio" in values]
    total_ratio = sum(values["sm_active_ratio"] for values in active)
    if total_ratio > kernel_ratio + _MAX_UNEXPLAINED_ACTIVITY_RATIO:
        for values in active:
            values["sm_active_ratio"] = round(values["sm_active_ratio"] * kernel_ratio / total_ratio, 4)
