"""Runs the NVML child and replaces it when it hangs, crashes or outlives its driver."""

import json
import logging
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tailgauge_agent.protocol import Reading

log = logging.getLogger(__name__)

_SILENT_SECONDS = 45  # The child's own watchdog speaks up long before this.
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0
_LEAVE_OUT_SECONDS = 600  # Also how often a GPU that could not be opened is tried again.
_FRESH_SECONDS = 3


class GpuUse(NamedTuple):
    """One process on one GPU."""

    gpu: str
    pid: int
    values: dict[str, float]


class Gpus:
    def __init__(self, interval_ms: int, host_pids: bool, emit: Callable[[Reading], None]) -> None:
        self.answered = threading.Event()  # Set by the first report, good or bad.
        self.restarts = 0
        self.ever_worked = False
        self._interval_ms, self._host_pids, self._emit = interval_ms, host_pids, emit
        self._report: dict[str, Any] = {"devices": [], "problems": ["NVML has not answered yet"]}
        self._reported_at = 0.0
        self._metrics: dict[str, set[str]] = {}
        self._left_out_until: dict[int, float] = {}

    @property
    def problems(self) -> list[str]:
        return list(self._report["problems"])

    @property
    def devices(self) -> list[dict[str, Any]]:
        """Each has `id`, `labels`, `problems` and `rows`. None is listed once the child has gone quiet."""
        fresh = time.monotonic() - self._reported_at < _FRESH_SECONDS + self._interval_ms / 1000
        return list(self._report["devices"]) if fresh else []

    @property
    def uses(self) -> list[GpuUse]:
        return [
            GpuUse(device["id"], pid, values) for device in self.devices for pid, values in device["uses"]
        ]

    def metrics_of(self, gpu: str) -> set[str]:
        """Those that NVML has given for this GPU."""
        return self._metrics.get(gpu, set())

    def wait_for_verdict(self) -> None:
        """Until there is a report from now on, or the reason why there is none."""
        asked_at, known = time.monotonic(), self.answered.is_set() and not self._report["devices"]
        while not known and self._reported_at < asked_at and time.monotonic() - asked_at < _SILENT_SECONDS:
            time.sleep(0.05)

    def run(self, stop: threading.Event) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while not stop.is_set():
            started_at = time.monotonic()
            try:
                child = self._start()
            except OSError as error:
                self._fail(f"the GPU sampler cannot be started: {error}")
            else:
                try:
                    self._follow(child, stop)
                finally:
                    _end(child)
                # A process stuck in the driver ignores SIGKILL, and another would only get stuck beside it.
                while child.poll() is None and not stop.wait(1):
                    pass
            if time.monotonic() - started_at > _LAST_RETRY_SECONDS:
                retry_seconds = _FIRST_RETRY_SECONDS
            if not stop.wait(retry_seconds):
                self.restarts += self.ever_worked
            retry_seconds = min(2 * retry_seconds, _LAST_RETRY_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        left_out = [index for index, until in self._left_out_until.items() if until > time.monotonic()]
        arguments = map(str, [self._interval_ms, int(self._host_pids), *left_out])
        command = [sys.executable, "-P", "-m", "tailgauge_agent.sources.nvml", *arguments]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def _follow(self, child: subprocess.Popen[bytes], stop: threading.Event) -> None:
        started_at = time.monotonic()
        for message in _messages(child, stop):
            if "devices" in message:
                self._take(message)
                if message["problems"] and time.monotonic() - started_at > _LEAVE_OUT_SECONDS:
                    return None
            elif "ended" in message:
                return self._fail(message["ended"])
            else:
                if (index := message["hung_on"]) is not None:
                    self._left_out_until[index] = time.monotonic() + _LEAVE_OUT_SECONDS
                return self._fail("the driver hung" + ("" if index is None else f" on GPU {index}"))
        if not stop.is_set():
            self._fail("the GPU sampler crashed")
        return None

    def _take(self, report: dict[str, Any]) -> None:
        for device in report["devices"]:
            for time_unix_ms, interval_ms, values in device["rows"]:
                self._emit(Reading("gpu", device["id"], device["labels"], time_unix_ms, interval_ms, values))
                self._metrics.setdefault(device["id"], set()).update(values)
        if self.answered.is_set() and report["problems"] != self._report["problems"]:
            log.warning("GPUs: %s", "; ".join(report["problems"]) or "all are being read")
        self._report, self._reported_at = report, time.monotonic()
        self.ever_worked |= bool(report["devices"])
        self.answered.set()

    def _fail(self, problem: str) -> None:
        self._take({"devices": [], "problems": [problem]})


def _messages(child: subprocess.Popen[bytes], stop: threading.Event) -> Iterator[dict[str, Any]]:
    assert child.stdout
    pending, heard_at = b"", time.monotonic()
    while not stop.is_set():
        if not select.select([child.stdout], [], [], 1.5)[0]:
            if time.monotonic() - heard_at > _SILENT_SECONDS:
                yield {"hung_on": None}
            continue
        if not (piece := os.read(child.stdout.fileno(), 1 << 16)):
            return
        heard_at = time.monotonic()
        *lines, pending = (pending + piece).split(b"\n")
        # A driver's library may print lines of its own.
        yield from (json.loads(line) for line in lines if line.startswith(b'{"'))


def _end(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin and child.stdout
    child.stdin.close()
    child.stdout.close()
    for _ in range(2):
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)
        child.kill()
