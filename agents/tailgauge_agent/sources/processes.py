"""Readings of the processes that matter: engines, users of a GPU, and the heaviest users of the CPUs."""

import heapq
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from tailgauge_agent.protocol import Reading
from tailgauge_agent.sources.cgroups import Cgroups, throttled_seconds
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.process_table import ProcessTable
from tailgauge_agent.sources.procfs import Process, Procfs
from tailgauge_agent.sources.run_queue import RunQueue
from tailgauge_agent.sources.tap_discovery import TapDiscovery
from tailgauge_agent.sources.totals import Totals

_HEAVY_CORES = 0.1
_HEAVY_PROCESSES = 10
_MAX_SCAN_WAIT_SECONDS = 4  # An exporter has 10 s for all its tries.
_RELABEL_EVERY = 60  # A process can be moved to another cgroup.


@dataclass
class _Known:
    labels: dict[str, str]
    quota_files: tuple[str, ...]
    run_queue: RunQueue


class Processes:
    def __init__(self, procfs: Procfs, cgroups: Cgroups, engines: Engines, interval_ms: int) -> None:
        self.watched: list[Engine] = []
        self._procfs, self._cgroups, self._engines, self._interval_ms = procfs, cgroups, engines, interval_ms
        self.taps = TapDiscovery(procfs, cgroups)
        self._table = ProcessTable(procfs)
        self._awaited_scan: threading.Event | None = None
        self._scan_lock = threading.Lock()
        self._known: dict[str, _Known] = {}
        self._throttled: Totals[tuple[str, ...]] = Totals()
        self._read_at = 0.0
        self._reads = 0

    def wait_for_scan(self) -> bool:
        """Has the next scan read idle processes too, and returns whether that was done in time."""
        with self._scan_lock:
            self._awaited_scan = scan = self._awaited_scan or threading.Event()
        return scan.wait(_MAX_SCAN_WAIT_SECONDS)

    def read(self, now: float, time_unix_ms: int, gpu_uses: Sequence[GpuUse]) -> list[Reading]:
        elapsed_seconds, self._read_at = now - self._read_at, now
        uses_of: dict[int, list[GpuUse]] = {}
        for use in gpu_uses:
            uses_of.setdefault(use.pid, []).append(use)
        table = self._table
        with self._scan_lock:
            awaited_scan, self._awaited_scan = self._awaited_scan, None
        always = {*uses_of, *(pid for engine in self.watched for pid in engine.pids)}
        table.scan(now, always, idle_too=awaited_scan is not None)
        self.watched = self._engines.refresh(table, gpu_uses)
        if awaited_scan or self.taps.running:  # The search for taps begins when an unknown sender calls.
            self.taps.refresh(table)
        if awaited_scan:
            awaited_scan.set()
        owners = {pid: engine for engine in self.watched for pid in engine.pids}
        others = [pid for pid, cores in table.cores.items() if cores >= _HEAVY_CORES and pid not in owners]
        wanted = sorted(
            {*owners, *uses_of, *heapq.nlargest(_HEAVY_PROCESSES, others, key=table.cores.__getitem__)}
        )
        self._reads += 1
        self._known = {
            process.id: self._know(process) for pid in wanted if (process := table.processes.get(pid))
        }
        quotas = {self._known[table.processes[pid].id].quota_files for pid in owners}
        throttled = self._throttled.increases(
            {files: seconds for files in quotas if (seconds := throttled_seconds(files)) is not None}
        )

        readings = []
        for pid in wanted:
            # NVML can list a pid that /proc hides, or one that has just ended.
            process_id, labels = f"{pid}:0", {"pid": str(pid)}
            values = {"cpu_cores": table.cores[pid]} if pid in table.cores else {}
            if process := table.processes.get(pid):
                known = self._known[process_id := process.id]
                labels |= {"name": process.name} | known.labels
                if pid in owners:
                    labels |= owners[pid].labels
                    lost = {
                        "runqueue_wait_ratio": known.run_queue.waited_seconds(),
                        "cpu_throttled_ratio": throttled.get(known.quota_files),
                    }
                    # The kernel books a wait when it ends, so one interval can get more than its length.
                    values |= {
                        name: round(min(seconds / elapsed_seconds, 1.0), 4)
                        for name, seconds in lost.items()
                        if seconds is not None and seconds >= 0
                    }
            per_gpu = [(labels | {"gpu": use.gpu}, values | use.values) for use in uses_of.get(pid, ())]
            for own_labels, own_values in per_gpu or [(labels, values)]:
                readings.append(
                    Reading("process", process_id, own_labels, time_unix_ms, self._interval_ms, own_values)
                )
        return readings

    def _know(self, process: Process) -> _Known:
        known, pid = self._known.get(process.id), process.pid
        if known and (self._reads + pid) % _RELABEL_EVERY:
            return known
        run_queue = known.run_queue if known else RunQueue(self._procfs, pid)
        return _Known(self._cgroups.labels(pid), self._cgroups.quota_files(pid), run_queue)
