"""Parsers for the files under /proc. A file that cannot be read gives nothing, never a zero."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel gives its first namespace this fixed number.
_KERNEL_THREAD_FLAG = 0x200000
_PIECE_BYTES = 65536


class Process(NamedTuple):
    pid: int
    parent_pid: int
    name: str
    start_ticks: int
    cpu_ticks: int
    in_kernel: bool

    @property
    def id(self) -> str:
        """Unique on a node, although pids are reused."""
        return f"{self.pid}:{self.start_ticks}"


def read_text(path: str, whole: bool = False) -> str:
    """Most of these files come in one read. Tables that the kernel serves in pages need `whole`."""
    try:
        # Plain descriptors cost a third of what file objects do, and this is the agent's inner loop.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, _PIECE_BYTES)
            while whole and (more := os.read(descriptor, _PIECE_BYTES)):
                data += more
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return data.decode(errors="replace")


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)  # noqa: PTH208 (as above)
    except OSError:
        return []


class Procfs:
    def __init__(self, root: Path = Path("/proc")) -> None:
        self.root = str(root)

    def read(self, relative_path: str, whole: bool = False) -> str:
        return read_text(f"{self.root}/{relative_path}", whole)

    def link(self, relative_path: str) -> str | None:
        try:
            return os.readlink(f"{self.root}/{relative_path}")  # noqa: PTH115 (the target is no path)
        except OSError:
            return None

    def sees_host_pids(self) -> bool:
        # A mount with hidepid hides other users' processes too, init among them.
        return self.link("self/ns/pid") == _HOST_PID_NAMESPACE and bool(self.read("1/stat"))

    def numbered(self, folder: str = "") -> list[int]:
        return [int(name) for name in list_folder(f"{self.root}/{folder}") if name.isdigit()]

    def process(self, pid: int) -> Process | None:
        # The name may hold spaces and brackets, so fields count from the last bracket.
        head, _, tail = self.read(f"{pid}/stat").rpartition(")")
        fields = tail.split(None, 20)
        if len(fields) < 20 or fields[0] == "Z":
            return None
        cpu_ticks, in_kernel = int(fields[11]) + int(fields[12]), bool(int(fields[6]) & _KERNEL_THREAD_FLAG)
        return Process(pid, int(fields[1]), head.partition("(")[2], int(fields[19]), cpu_ticks, in_kernel)

    def cpu_clock_ns(self, pid: int) -> int | None:
        """The process's CPU time in one system call, which is far cheaper than its stat file."""
        try:
            # Linux's id for another process's CPU clock, as clock_getcpuclockid(3) makes it.
            return time.clock_gettime_ns(~pid << 3 | 2) if self.root == "/proc" else None
        except OSError:
            return None

    def thread_times_ns(self, pid: int, threads: Iterable[int]) -> dict[int, tuple[int, int]]:
        """Time on a CPU and time waiting for one, by thread. The process's file has only the first's."""
        times = {}
        for thread in threads:
            if len(fields := self.read(f"{pid}/task/{thread}/schedstat").split()) >= 2:
                times[thread] = (int(fields[0]), int(fields[1]))
        return times

    def arguments(self, pid: int) -> list[str]:
        return self.read(f"{pid}/cmdline").split("\0")

    def environment(self, pid: int) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.read(f"{pid}/environ", whole=True).split("\0"))
        return {name: value for name, equals, value in pairs if equals}

    def innermost_pid(self, pid: int) -> int:
        """The pid as the process itself sees it, inside its container."""
        for line in self.read(f"{pid}/status").splitlines():
            if line.startswith("NSpid:"):
                return int(line.split()[-1])
        return pid
