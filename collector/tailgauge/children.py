"""Child processes that end with their owner, even if it is killed."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 20


def start_child(
    command: Sequence[str], stop_signal: signal.Signals, **options: Any
) -> subprocess.Popen[bytes]:
    """Call it from the main thread: Linux sends `stop_signal` when the thread that started the child ends."""
    owner = os.getpid()
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def tie_to_owner() -> None:
        if prctl:
            prctl(_PR_SET_PDEATHSIG, int(stop_signal))
        if os.getppid() != owner:
            os._exit(1)

    # In a session of its own it misses the terminal's Ctrl-C, so that the owner can stop things in order.
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=tie_to_owner, **options
    )


def stop_child(child: subprocess.Popen[bytes], stop_signal: signal.Signals) -> None:
    child.send_signal(stop_signal)
    try:
        child.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def last_words(log_text: str) -> str:
    """The line of a child's log that best says why it failed."""
    lines = [line.strip() for line in log_text.splitlines() if line.strip()]
    errors = [line for line in lines if any(word in line for word in ("FATAL", "PANIC", "error:", "Error"))]
    return (errors or lines or ["it printed nothing"])[-1]
