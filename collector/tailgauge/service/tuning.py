"""Settings of the process that suit a collector."""

import gc
import sys
from contextlib import suppress

# glibc's numbers for `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def collect_seldom() -> None:
    """At Python's default, collecting takes a fifth of the start, and as much again at the exit."""
    gc.set_threshold(50_000)


def tune_process() -> None:
    import ctypes  # Every command loads this module, and few get here.

    collect_seldom()
    # By default each batch's arrays are fresh pages, and faulting them in takes as long as reading the batch.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_ARENA_MAX, 1)  # Or each thread would keep its own spare memory.
    # Ingest waits for the interpreter after each reply of the database, so analysis must give way soon.
    sys.setswitchinterval(0.001)
