"""All processes and their CPU use, without reading every one of them each second."""

from collections.abc import Container

from tailgauge_agent.sources.procfs import TICKS_PER_SECOND, Process, Procfs

_IDLE_EVERY = 5  # An idle process is looked at in every fifth scan,
_KERNEL_EVERY = 30  # and an idle kernel thread, of which a large node has thousands, more rarely still.
_ACTIVE_CORES = 0.03
_YOUNG_SECONDS = 10  # Until then it may yet exec another program.


class ProcessTable:
    def __init__(self, procfs: Procfs) -> None:
        self.processes: dict[int, Process] = {}
        self.cores: dict[int, float] = {}  # Of those read in the last scan, since each was read before.
        self.version = 0  # Rises when a process comes, goes, or changes its name or parent.
        self._procfs = procfs
        self._read_at: dict[int, float] = {}
        self._clocks_ns: dict[int, int | None] = {}
        self._watch_until: dict[int, float] = {}
        self._scans = 0
        self._scanned_at: float | None = None

    def scan(self, now: float, always: Container[int], idle_too: bool = False) -> None:
        """`now` is on the monotonic clock. With `idle_too`, only kernel threads may be passed over."""
        old, new, self.cores = self.processes, {}, {}
        self._scans += 1
        for pid in self._procfs.numbered():
            before = old.get(pid)
            if before and pid not in always and pid not in self._watch_until:
                every = _KERNEL_EVERY if before.in_kernel else _IDLE_EVERY
                is_due = (idle_too and not before.in_kernel) or (pid + self._scans) % every == 0
                if not is_due or self._has_not_run(pid, now):
                    new[pid] = before
                    continue
            if process := self._procfs.process(pid):
                new[pid] = process
                self._account(
                    process, before if before and before.start_ticks == process.start_ticks else None, now
                )
        for pid in old.keys() - new.keys():
            del self._read_at[pid]
            self._clocks_ns.pop(pid, None)
            self.version += not old[pid].in_kernel
        self._watch_until = {
            pid: until for pid, until in self._watch_until.items() if until > now and pid in new
        }
        self.processes, self._scanned_at = new, now

    def _has_not_run(self, pid: int, now: float) -> bool:
        before_ns, self._clocks_ns[pid] = self._clocks_ns.get(pid), self._procfs.cpu_clock_ns(pid)
        if asleep := before_ns is not None and before_ns == self._clocks_ns[pid]:
            self._read_at[pid] = now
        return asleep

    def _account(self, process: Process, before: Process | None, now: float) -> None:
        pid = process.pid
        # A process that the last scan did not see has spent all its time since.
        since = self._read_at[pid] if before else self._scanned_at
        self._read_at[pid] = now
        if since is not None and now > since:
            ticks = process.cpu_ticks - (before.cpu_ticks if before else 0)
            self.cores[pid] = round(max(ticks, 0) / TICKS_PER_SECOND / (now - since), 3)
            if self.cores[pid] >= _ACTIVE_CORES or not (before or process.in_kernel):
                self._watch_until[pid] = now + _YOUNG_SECONDS
        if not process.in_kernel and (before is None or before[:3] != process[:3]):
            self.version += 1
