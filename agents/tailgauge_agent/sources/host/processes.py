"""Samples the processes that matter: the engines, everything on a GPU, and other users of the CPUs.

These readings are what lets an incident name its culprit. Each scan also updates the list of running engines.
"""

import threading
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from tailgauge_agent.shared.protocol import Reading
from tailgauge_agent.sources.engine.binding import EngineBinder
from tailgauge_agent.sources.engine.discovery import RunningEngine
from tailgauge_agent.sources.gpu.nvml_supervisor import GpuUse
from tailgauge_agent.sources.host.cgroups import CgroupReader
from tailgauge_agent.sources.host.cpu_quota import CgroupFolders, ThrottlingReader, find_cpu_cgroups
from tailgauge_agent.sources.host.cpu_users import CpuUserSelector
from tailgauge_agent.sources.host.process_table import ProcessTable
from tailgauge_agent.sources.host.procfs import ProcessStat, Procfs
from tailgauge_agent.sources.host.run_queue import RunQueueReader

# How long a scan waits for the search for engines. The first search reads every command line.
_MAX_DISCOVERY_WAIT_SECONDS = 1
_MAX_FIRST_DISCOVERY_WAIT_SECONDS = 10
_MAX_SCAN_WAIT_SECONDS = 4  # A sender is waiting meanwhile, and its exporter has 10 s for all its attempts.
_READS_PER_CGROUP_REFRESH = 60  # A process can be moved to another cgroup, though it rarely is.


@dataclass
class _TrackedProcess:
    """What is remembered about a reported process from one read to the next."""

    container_labels: dict[str, str]
    run_queue: RunQueueReader
    cpu_cgroups: CgroupFolders | None = None  # They are looked for only if it is an engine's process.


class ProcessSampler:
    """Scans the node's processes on each `read`, and makes readings of those that matter."""

    def __init__(
        self, procfs: Procfs, cgroups: CgroupReader, engines: EngineBinder, interval_ms: int
    ) -> None:
        self.taps = engines.taps
        self._procfs = procfs
        self._cgroups = cgroups
        self._engines = engines
        self._interval_ms = interval_ms
        self._table = ProcessTable(procfs)
        self._cpu_users = CpuUserSelector()
        self._discovery_thread: threading.Thread | None = None
        self._discovered_version = -1
        self._requested_scan: threading.Event | None = None  # Set when the scan that was requested is done.
        self._requested_scan_lock = threading.Lock()
        self._tracked_by_id: dict[str, _TrackedProcess] = {}
        self._seen_gpu_pids: set[int] = set()  # Those of NVML's latest report that /proc has shown.
        self._throttling = ThrottlingReader()
        self._read_at = 0.0
        self._read_count = 0

    @property
    def running_engines(self) -> list[RunningEngine]:
        return self._engines.list_running()

    def wait_for_scan(self) -> bool:
        """Wait for the next search for engines and taps, and return whether it finished in time."""
        with self._requested_scan_lock:
            scan_done = self._requested_scan or threading.Event()
            self._requested_scan = scan_done
        return scan_done.wait(_MAX_SCAN_WAIT_SECONDS)

    def read(
        self, now: float, time_unix_ms: int, gpu_uses: Sequence[GpuUse], agent_pids: Container[int] = ()
    ) -> list[Reading]:
        """Scan the processes and return their readings. A process gets one reading for each GPU that it uses.

        `now` is on the monotonic clock, and `time_unix_ms` is the time to put on the readings.
        """
        elapsed_seconds = now - self._read_at
        self._read_at = now
        self._read_count += 1
        gpu_uses_by_pid: dict[int, list[GpuUse]] = {}
        for use in gpu_uses:
            gpu_uses_by_pid.setdefault(use.pid, []).append(use)

        self._table.scan(now)
        self._discover_without_blocking()
        self._engines.add_gpus(gpu_uses)
        processes = self._table.processes
        engines_by_pid = {
            pid: engine for engine in self.running_engines for pid in engine.pids if pid in processes
        }
        # NVML's report is up to a second old. An engine that has exited since must not become a stranger.
        self._seen_gpu_pids = gpu_uses_by_pid.keys() & (self._seen_gpu_pids | processes.keys())
        exited_pids = self._seen_gpu_pids - processes.keys()
        reported_pids = self._select_pids({*engines_by_pid, *gpu_uses_by_pid} - exited_pids, agent_pids)
        self._tracked_by_id = {
            processes[pid].id: self._track(processes[pid], is_engine=pid in engines_by_pid)
            for pid in reported_pids
            if pid in processes
        }
        wait_seconds, throttled_seconds = self._read_cpu_delays(
            {pid: self._tracked_by_id[processes[pid].id] for pid in engines_by_pid}
        )

        readings = []
        for pid in reported_pids:
            # NVML can list a pid that /proc hides, or one that came and went between two scans.
            process_id = f"{pid}:0"
            labels = {"pid": str(pid)}
            cores = self._table.get_cpu_cores(pid)
            values = {} if cores is None else {"cpu_cores": cores}
            if pid in processes:
                process_id = processes[pid].id
                tracked = self._tracked_by_id[process_id]
                labels["name"] = processes[pid].name
                labels |= tracked.container_labels
                if pid in engines_by_pid:
                    labels |= engines_by_pid[pid].get_process_labels(pid)
                    if tracked.cpu_cgroups is not None and tracked.cpu_cgroups not in throttled_seconds:
                        labels["cpu_quota_visible"] = "false"
                    values |= _convert_to_ratios(
                        elapsed_seconds,
                        runqueue_wait_ratio=wait_seconds[pid],
                        cpu_throttled_ratio=throttled_seconds.get(tracked.cpu_cgroups or ()),
                    )
            reading = Reading("process", process_id, labels, time_unix_ms, self._interval_ms, values)
            readings += _split_by_gpu(reading, gpu_uses_by_pid.get(pid, ()))
        return readings

    def _discover_without_blocking(self) -> None:
        """Update the engines and the taps in another thread, and wait for that only briefly.

        Reading a command line blocks for as long as its process is stuck in the GPU's driver with its memory
        locked. The samples must go on then, with the engines that are already known.
        """
        previous_thread = self._discovery_thread
        if previous_thread and previous_thread.is_alive():
            return
        with self._requested_scan_lock:
            requested_scan = self._requested_scan
            self._requested_scan = None
        if self._table.version == self._discovered_version and not requested_scan:
            return
        self._discovered_version = self._table.version
        self._discovery_thread = threading.Thread(
            target=self._discover, args=(requested_scan,), name="discovery", daemon=True
        )
        self._discovery_thread.start()
        self._discovery_thread.join(
            _MAX_DISCOVERY_WAIT_SECONDS if previous_thread else _MAX_FIRST_DISCOVERY_WAIT_SECONDS
        )

    def _discover(self, requested_scan: threading.Event | None) -> None:
        self._engines.refresh(self._table.processes)
        if requested_scan:
            requested_scan.set()

    def _select_pids(self, required_pids: set[int], agent_pids: Container[int]) -> list[int]:
        """Return the required pids, and those of the other processes whose use of the CPUs matters."""
        self._cpu_users.forget_all_but(self._table.processes.keys() - required_pids)
        cores_by_pid = {
            pid: cores for pid, cores in self._table.cpu_cores.items() if pid not in required_pids
        }
        return sorted(required_pids | self._cpu_users.select(cores_by_pid, agent_pids))

    def _track(self, process: ProcessStat, is_engine: bool) -> _TrackedProcess:
        """Return what is remembered about a process, after reading its cgroup if that is new or due."""
        pid = process.pid
        tracked = self._tracked_by_id.get(process.id)
        is_refresh_due = (self._read_count + pid) % _READS_PER_CGROUP_REFRESH == 0
        if tracked is None:
            tracked = _TrackedProcess(self._cgroups.read_labels(pid), RunQueueReader(self._procfs, pid))
        elif is_refresh_due:
            tracked.container_labels = self._cgroups.read_labels(pid)
        if is_engine and (tracked.cpu_cgroups is None or is_refresh_due):
            tracked.cpu_cgroups = find_cpu_cgroups(self._procfs, pid, tracked.cpu_cgroups or ())
        return tracked

    def _read_cpu_delays(
        self, tracked_by_pid: Mapping[int, _TrackedProcess]
    ) -> tuple[dict[int, float | None], dict[CgroupFolders, float | None]]:
        """Return how long each process waited for a CPU, and each of their cgroups was throttled."""
        wait_seconds = {pid: tracked.run_queue.read_wait_seconds() for pid, tracked in tracked_by_pid.items()}
        longest_waits: dict[CgroupFolders, float] = {}
        for pid, tracked in tracked_by_pid.items():
            if cgroups := tracked.cpu_cgroups:
                longest_waits[cgroups] = max(longest_waits.get(cgroups, 0), wait_seconds[pid] or 0)
        return wait_seconds, self._throttling.read_seconds(longest_waits)


def _convert_to_ratios(elapsed_seconds: float, **seconds_by_metric: float | None) -> dict[str, float]:
    """Return those of the times that are known, as shares of the interval."""
    # The kernel counts a wait when it ends, so an interval can get more waiting than its length.
    return {
        name: round(min(seconds / elapsed_seconds, 1.0), 4)
        for name, seconds in seconds_by_metric.items()
        if seconds is not None and seconds >= 0
    }


def _split_by_gpu(reading: Reading, gpu_uses: Sequence[GpuUse]) -> list[Reading]:
    """Return a copy of a process's reading for each GPU that it uses, or just the reading if none."""
    if not gpu_uses:
        return [reading]
    return [
        reading._replace(labels={**reading.labels, "gpu": use.gpu}, values={**reading.values, **use.values})
        for use in gpu_uses
    ]
