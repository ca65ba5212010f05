"""Parsers for the files under /proc. A file that cannot be read gives nothing, never a zero."""

import os
from dataclasses import dataclass
from pathlib import Path

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel gives its first namespace this fixed number.


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent_pid: int
    name: str
    start_ticks: int
    cpu_ticks: int

    @property
    def id(self) -> str:
        """Unique on a node, although pids are reused."""
        return f"{self.pid}:{self.start_ticks}"


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""


class Procfs:
    def __init__(self, root: Path = Path("/proc")) -> None:
        self.root = root

    def read(self, relative_path: str) -> str:
        return read_text(self.root / relative_path)

    def sees_host_pids(self) -> bool:
        try:
            return str((self.root / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
        except OSError:
            return False

    def processes(self) -> dict[int, Process]:
        found = {}
        for pid in self._numbered(""):
            # The name may hold spaces and brackets, so fields count from the last bracket.
            head, _, tail = self.read(f"{pid}/stat").rpartition(")")
            fields = tail.split()
            if len(fields) > 19 and fields[0] != "Z":
                cpu_ticks = int(fields[11]) + int(fields[12])
                found[pid] = Process(pid, int(fields[1]), head.partition("(")[2], int(fields[19]), cpu_ticks)
        return found

    def thread_times_ns(self, pid: int) -> dict[int, tuple[int, int]]:
        """Time on a CPU and time waiting for one, by thread. The process's file has only the first's."""
        times = {}
        for thread in self._numbered(f"{pid}/task"):
            if len(fields := self.read(f"{pid}/task/{thread}/schedstat").split()) >= 2:
                times[thread] = (int(fields[0]), int(fields[1]))
        return times

    def arguments(self, pid: int) -> list[str]:
        return self.read(f"{pid}/cmdline").split("\0")

    def environment(self, pid: int) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.read(f"{pid}/environ").split("\0"))
        return {name: value for name, _, value in pairs}

    def innermost_pid(self, pid: int) -> int:
        """The pid as the process itself sees it, inside its container."""
        for line in self.read(f"{pid}/status").splitlines():
            if line.startswith("NSpid:"):
                return int(line.split()[-1])
        return pid

    def _numbered(self, folder: str) -> list[int]:
        try:
            return [int(entry.name) for entry in os.scandir(self.root / folder) if entry.name.isdigit()]
        except OSError:
            return []
