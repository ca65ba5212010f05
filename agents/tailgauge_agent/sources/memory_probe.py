"""Times a small copy in main memory, which a neighbor in another virtual machine slows down."""

import ctypes
import mmap
import os
import resource
import statistics
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.sources.procfs import read_text

METRIC = "probe_memory_bytes_per_second"

_MIB = 2**20
_PIECES = 8
_SLOT_BYTES = 4 * _MIB  # A piece, and the place that it is copied to.
# Off the page grid, or the copy's pages would equal the original's and a hypervisor could merge them.
_PIECE_BYTES = _SLOT_BYTES // 2 - 2048
_MIN_BUFFER_BYTES = 64 * _MIB
_MAX_BUFFER_BYTES = 256 * _MIB  # With the agent itself, well under the 512 MiB that it is deployed with.


class MemoryProbe:
    """Walks round a buffer of twice the largest cache, so each piece has left it before its next turn."""

    def __init__(
        self, sys_root: Path = Path("/sys"), cpu_clock_ns: Callable[[], int] = time.thread_time_ns
    ) -> None:
        self.problems: dict[str, str] = {}
        self._cpu_clock_ns = cpu_clock_ns
        self._cpus = _first_numa_node(sys_root)
        cache_bytes = _largest_cache_bytes(sys_root)
        wanted_bytes = max(2 * cache_bytes, _MIN_BUFFER_BYTES) if cache_bytes else _MAX_BUFFER_BYTES
        self.buffer_bytes = min(wanted_bytes, _MAX_BUFFER_BYTES) // _SLOT_BYTES * _SLOT_BYTES
        if wanted_bytes > _MAX_BUFFER_BYTES:
            self.problems["uncached probe"] = (
                f"a cache of {cache_bytes // _MIB} MiB can keep some of it, so an idle host may read high"
            )
        with _running_on(self._cpus):
            self._buffer = _resident_buffer(self.buffer_bytes)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self._slots = cycle(range(start, start + self.buffer_bytes, _SLOT_BYTES))

    def read(self) -> dict[str, float]:
        with _running_on(self._cpus):
            times_ns = [spent_ns for slot in islice(self._slots, _PIECES) if (spent_ns := self._copy(slot))]
        if len(times_ns) <= _PIECES // 2:
            self.problems[METRIC] = "its buffer was paged out, or this kernel's CPU clock is too coarse"
            return {}
        self.problems.pop(METRIC, None)
        # The median passes over a piece that an interrupt or the hypervisor cut into.
        return {METRIC: _PIECE_BYTES * 1e9 / statistics.median(times_ns)}

    def _copy(self, slot: int) -> int | None:
        """The thread's CPU time, which stands still while it waits for a CPU or for the GIL."""
        faults, began_ns = _page_faults(), self._cpu_clock_ns()
        ctypes.memmove(slot + _SLOT_BYTES - _PIECE_BYTES, slot, _PIECE_BYTES)  # Releases the GIL.
        spent_ns = self._cpu_clock_ns() - began_ns
        return spent_ns if _page_faults() == faults else None


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt


def _resident_buffer(size_bytes: int) -> mmap.mmap:
    try:
        buffer = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise TailgaugeError(
            f"the memory probe cannot have its {size_bytes // _MIB} MiB: {error.strerror}"
        ) from None
    # Huge pages come and go with fragmentation, and the reading would step with them.
    with suppress(OSError):
        buffer.madvise(mmap.MADV_NOHUGEPAGE)
    # Untouched pages are all one page of zeros, which stays in cache. So each gets a number of its own.
    words = memoryview(buffer).cast("Q")
    words[:: mmap.PAGESIZE // words.itemsize] = array("Q", range(1, size_bytes // mmap.PAGESIZE + 1))
    return buffer


def _largest_cache_bytes(sys_root: Path) -> int:
    files = sys_root.glob("devices/system/cpu/cpu0/cache/index*/size")
    sizes_kib = [read_text(str(file)).strip().removesuffix("K") for file in files]
    return 1024 * max((int(size) for size in sizes_kib if size.isdecimal()), default=0)


def _first_numa_node(sys_root: Path) -> set[int]:
    """Its CPUs, of those that we may use. Empty where there is no other node to stray to."""
    allowed = os.sched_getaffinity(0)
    for node in sorted(sys_root.glob("devices/system/node/node[0-9]*")):
        if cpus := {int(link.name.removeprefix("cpu")) for link in node.glob("cpu[0-9]*")} & allowed:
            return set() if cpus == allowed else cpus
    return set()


@contextmanager
def _running_on(cpus: set[int]) -> Iterator[None]:
    """Keep this thread beside the buffer: from another socket, memory is slower with no neighbor."""
    before = os.sched_getaffinity(0)
    if usable := cpus & before:
        os.sched_setaffinity(0, usable)
    try:
        yield
    finally:
        if usable:
            os.sched_setaffinity(0, before)
