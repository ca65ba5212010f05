"""Readings of the processes that matter: engines, users of a GPU, and the heaviest users of the CPUs."""

import heapq
from collections.abc import Iterator, Sequence

from tailgauge_agent.protocol import Reading
from tailgauge_agent.sources.cgroups import Cgroups
from tailgauge_agent.sources.engines import Engine, Engines
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.procfs import TICKS_PER_SECOND, Process, Procfs

_HEAVY_CORES = 0.1
_HEAVY_PROCESSES = 10


class Processes:
    def __init__(self, procfs: Procfs, engines: Engines, interval_ms: int) -> None:
        self.watched: list[Engine] = []
        self._procfs = procfs
        self._engines = engines
        self._interval_ms = interval_ms
        self._cgroups = Cgroups(procfs)
        self._cpu_ticks: dict[str, int] = {}
        self._thread_times_ns: dict[str, dict[int, tuple[int, int]]] = {}
        self._throttled_seconds: dict[str, float] = {}

    def read(self, time_unix_ms: int, elapsed_seconds: float, gpu_uses: Sequence[GpuUse]) -> list[Reading]:
        processes = self._procfs.processes()
        self.watched = self._engines.refresh(processes, gpu_uses)
        owners = {pid: engine for engine in self.watched for pid in engine.pids}
        cores = self._cores(processes, elapsed_seconds)
        delays = self._delays([processes[pid] for pid in owners], elapsed_seconds)
        others = [pid for pid in cores if pid not in owners and cores[pid] >= _HEAVY_CORES]
        heavy = heapq.nlargest(_HEAVY_PROCESSES, others, key=cores.__getitem__)

        def readings(pid: int) -> Iterator[Reading]:
            # NVML can list a pid that /proc hides, or one that has just ended.
            process = processes.get(pid)
            labels = {"pid": str(pid)} | ({"name": process.name} if process else {})
            labels |= owners[pid].labels if pid in owners else {}
            values = ({"cpu_cores": cores[pid]} if pid in cores else {}) | delays.get(pid, {})
            per_gpu = [({"gpu": use.gpu}, use.values) for use in gpu_uses if use.pid == pid]
            for gpu_label, gpu_values in per_gpu or [({}, {})]:
                process_id = process.id if process else f"{pid}:0"
                yield Reading(
                    "process",
                    process_id,
                    labels | gpu_label,
                    time_unix_ms,
                    self._interval_ms,
                    values | gpu_values,
                )

        wanted = {*owners, *heavy, *(use.pid for use in gpu_uses)}
        return [reading for pid in sorted(wanted) for reading in readings(pid)]

    def _cores(self, processes: dict[int, Process], elapsed_seconds: float) -> dict[int, float]:
        before, self._cpu_ticks = self._cpu_ticks, {p.id: p.cpu_ticks for p in processes.values()}
        if not before:
            return {}
        # A process that the last scan did not see has spent all its time since.
        return {
            pid: round(
                (process.cpu_ticks - before.get(process.id, 0)) / TICKS_PER_SECOND / elapsed_seconds, 3
            )
            for pid, process in processes.items()
        }

    def _delays(self, processes: list[Process], elapsed_seconds: float) -> dict[int, dict[str, float]]:
        times_before, self._thread_times_ns = self._thread_times_ns, {}
        throttled_before, self._throttled_seconds = self._throttled_seconds, {}
        delays = {}
        for process in processes:
            lost_seconds = {}
            times = self._thread_times_ns[process.id] = self._procfs.thread_times_ns(process.pid)
            spent_ns = [
                (times[thread][0] - run_ns, times[thread][1] - wait_ns)
                for thread, (run_ns, wait_ns) in times_before.get(process.id, {}).items()
                if thread in times
            ]
            if spent_ns:
                # Only the busiest thread: a sum would count pollers that queue behind it.
                lost_seconds["runqueue_wait_ratio"] = max(spent_ns)[1] / 1e9
            if (throttled_seconds := self._cgroups.throttled_seconds(process.pid)) is not None:
                self._throttled_seconds[process.id] = throttled_seconds
                if process.id in throttled_before:
                    lost_seconds["cpu_throttled_ratio"] = throttled_seconds - throttled_before[process.id]
            # The kernel books a wait when it ends, so one interval can get more than its length.
            delays[process.pid] = {
                name: round(min(seconds / elapsed_seconds, 1.0), 4)
                for name, seconds in lost_seconds.items()
                if seconds >= 0
            }
        return delays
