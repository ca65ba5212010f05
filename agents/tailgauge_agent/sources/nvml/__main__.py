"""Samples the GPUs and prints a JSON report each second, until its parent goes or it must be replaced.

Arguments: the interval in milliseconds, 1 or 0 for whether host pids are visible, and GPUs to leave out.
"""

import json
import os
import select
import signal
import sys
import threading
import time
from typing import Any

from tailgauge_agent.sources.nvml.calls import RestartError
from tailgauge_agent.sources.nvml.node import Node

_HUNG_SECONDS = 5
_START_SECONDS = 30  # Without persistence mode, starting NVML wakes every GPU.


class Watchdog(threading.Thread):
    """Says which GPU a call hangs on. It can, because ctypes lets other threads run meanwhile."""

    def __init__(self, node: Node) -> None:
        super().__init__(daemon=True)
        self.due = time.monotonic() + _START_SECONDS
        self._node = node

    def run(self) -> None:
        # Two looks in a row, so that a machine that was only suspended is not taken for hung.
        late = False
        while not (late and time.monotonic() > self.due):
            late = time.monotonic() > self.due
            time.sleep(0.5 if late else 2)
        try:
            _print({"hung_on": self._node.busy_with})
        finally:
            os._exit(1)  # Even with no parent left to kill us.


def _print(message: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(message, separators=(",", ":")) + "\n")
    sys.stdout.flush()


def main(interval_ms: int, host_pids: int, *left_out: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    node, interval_seconds = Node(interval_ms, bool(host_pids), left_out), interval_ms / 1000
    watchdog = Watchdog(node)
    watchdog.start()
    try:
        node.open()
        due, ticks = time.monotonic(), 0
        while True:
            watchdog.due = time.monotonic() + interval_seconds + _HUNG_SECONDS
            node.sample()
            if ticks % max(1000 // interval_ms, 1) == 0:
                report = node.report()
                watchdog.due = float("inf")  # A parent that is slow to read is no fault of the driver's.
                _print(report)
            ticks += 1
            due = max(due + interval_seconds, time.monotonic() + interval_seconds / 2)
            # The parent holds our input open, so it ends when the parent does, even by kill -9.
            if select.select([sys.stdin], [], [], max(due - time.monotonic(), 0))[0]:
                return
    except RestartError as error:
        _print({"ended": str(error)})
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        watchdog.due = time.monotonic() + _HUNG_SECONDS
        node.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
