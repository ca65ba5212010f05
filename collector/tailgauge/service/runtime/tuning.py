"""Tunes Python's garbage collector, its thread switching and glibc's allocator for the collector's load."""

import gc
import sys
from contextlib import suppress

# Collect the youngest generation after this many allocations.
_GC_THRESHOLD_OBJECTS = 50_000
# Ingest waits for the interpreter lock after each reply from the database, so analysis must yield it soon.
_THREAD_SWITCH_SECONDS = 0.001

# glibc's parameter numbers for mallopt().
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# By default, each batch's arrays get fresh pages from the kernel, and faulting those in takes as long as
# reading the batch. So blocks up to this size come from the heap instead.
_MMAP_THRESHOLD_BYTES = 32 * 2**20
# The heap keeps up to this much free memory for the next batch, without returning it to the kernel.
_TRIM_THRESHOLD_BYTES = 64 * 2**20


def reduce_gc_frequency() -> None:
    """Collects garbage less often. By default that takes a fifth of start-up, and as long again at exit."""
    gc.set_threshold(_GC_THRESHOLD_OBJECTS)


def tune_process() -> None:
    """Applies all the settings. Call it once, in a process that ingests or analyzes."""
    import ctypes  # Every command imports this module, and few call this function.

    reduce_gc_frequency()
    with suppress(AttributeError):  # The C library may have no mallopt().
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # Otherwise each thread would keep that much free memory.
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)


def release_free_memory() -> None:
    """Returns the gaps in the heap to the kernel. Arrays that grow step by step leave many."""
    import ctypes

    with suppress(AttributeError):  # The C library may have no malloc_trim().
        ctypes.CDLL(None).malloc_trim(0)
