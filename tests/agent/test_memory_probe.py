import ctypes
import mmap
import os
import time
from itertools import accumulate, cycle

import pytest

from tailgauge_agent.config import Config
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.sampler import Sampler
from tailgauge_agent.sources.memory_probe import METRIC, MemoryProbe

MIB = 2**20


def caches(proc, *sizes):
    for index, size in enumerate(sizes):
        proc.write(f"devices/system/cpu/cpu0/cache/index{index}/size", f"{size}\n")
    return proc.root


def clock(*pieces_ns):
    """By which the pieces take these times in turn."""
    return accumulate(step for piece_ns in cycle(pieces_ns) for step in (0, piece_ns)).__next__


@pytest.mark.parametrize(
    ("sizes", "buffer_mib", "warned"),
    [
        (["48K", "8192K"], 64, False),
        (["48K", "2048K", "107520K"], 208, False),
        (["327680K"], 256, True),
        (["unknown"], 256, False),
    ],
)
def test_the_buffer_outgrows_the_cache_up_to_a_limit(proc, sizes, buffer_mib, warned):
    probe = MemoryProbe(caches(proc, *sizes))

    assert (probe.buffer_bytes, bool(probe.problems)) == (buffer_mib * MIB, warned)


def test_a_few_interrupted_pieces_do_not_move_the_reading(proc):
    probe = MemoryProbe(caches(proc, "1024K"), clock(200_000, 9_000_000, 200_000, 200_000))

    assert probe.read()[METRIC] == pytest.approx(2 * MIB / 200e-6, rel=0.01)


def test_it_is_timed_by_a_clock_that_stops_while_it_waits(proc):
    assert MemoryProbe(caches(proc, "1024K"))._cpu_clock_ns is time.thread_time_ns


def test_no_memory_is_used_again_until_all_of_it_has_been(proc, monkeypatch):
    probe, copies = MemoryProbe(caches(proc, "32768K")), []
    monkeypatch.setattr(ctypes, "memmove", lambda *copy: copies.append(copy))
    for _ in range(4):
        probe.read()

    start = ctypes.addressof(ctypes.c_char.from_buffer(probe._buffer))
    edges = [at + offset for to, source, size in copies[:16] for at in (source, to) for offset in (0, size)]
    assert edges == sorted(edges)
    assert (edges[0], edges[-1]) == (start, start + probe.buffer_bytes)
    assert copies[16:] == copies[:16]


def test_no_two_pages_are_alike_for_a_hypervisor_to_merge(proc):
    probe = MemoryProbe(caches(proc, "1024K"))
    probe.read()

    starts = range(0, probe.buffer_bytes, mmap.PAGESIZE)
    assert len({hash(probe._buffer[at : at + mmap.PAGESIZE]) for at in starts}) == len(starts)


def test_a_buffer_that_was_paged_out_gives_a_reason_and_then_recovers(proc):
    probe = MemoryProbe(caches(proc, "1024K"), clock(200_000))
    probe._buffer.madvise(mmap.MADV_DONTNEED)

    assert probe.read() == probe.read() == {}
    assert "paged out" in probe.problems[METRIC]
    assert METRIC in probe.read()
    assert probe.problems == {}


def test_a_clock_that_does_not_move_is_no_reading(proc):
    assert MemoryProbe(caches(proc, "1024K"), clock(0)).read() == {}


def test_it_copies_on_one_numa_node_and_then_lets_the_thread_go(proc, monkeypatch):
    allowed, seen = os.sched_getaffinity(0), set()
    proc.write("devices/system/node/node0/cpu99999/online", "1")  # Not ours to use.
    proc.write(f"devices/system/node/node1/cpu{max(allowed)}/online", "1")
    proc.write("devices/system/node/node1/cpulist", "")
    monkeypatch.setattr(ctypes, "memmove", lambda *_: seen.update(os.sched_getaffinity(0)))

    MemoryProbe(caches(proc, "1024K")).read()

    assert (seen, os.sched_getaffinity(0)) == ({max(allowed)}, allowed)


def test_no_memory_for_the_buffer_is_a_clear_error(proc, monkeypatch):
    def refuse(*_):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)

    with pytest.raises(TailgaugeError, match="memory probe cannot have its 64 MiB: Cannot allocate"):
        MemoryProbe(caches(proc, "1024K"))


@pytest.mark.parametrize(("settings", "rows"), [({}, []), ({"probe_memory": True}, [0, 1, 5, 10])])
def test_when_asked_for_it_is_in_every_fifth_row_of_the_host(proc, settings, rows):
    sampler = Sampler(Config(**settings), proc.procfs)
    sampler.read_clock_offset_seconds = lambda: 0  # So that every row has a value.
    for _ in range(11):
        sampler._read_host()

    host = [reading for reading in sampler.take_readings() if reading.scope == "host"]
    assert [row for row, reading in enumerate(host) if METRIC in reading.values] == rows
