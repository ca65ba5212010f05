"""Reads the sources on a schedule. GPUs and host have a thread each, so a hung driver stops only its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from tailgauge_agent.protocol import Reading
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import Gpus, GpuUse
from tailgauge_agent.sources.host import Host
from tailgauge_agent.sources.processes import Processes
from tailgauge_agent.sources.procfs import Procfs

log = logging.getLogger(__name__)

GPU_INTERVAL_MS = 250
HOST_INTERVAL_MS = 1000
_NVML_RETRY_SECONDS = 30
_GPU_USES_FRESH_SECONDS = 3


class Sampler:
    def __init__(self, procfs: Procfs, engines: Engines) -> None:
        self.gpus = Gpus(GPU_INTERVAL_MS, procfs.sees_host_pids())
        self.processes = Processes(procfs, engines, HOST_INTERVAL_MS)
        self.gpus_tried = threading.Event()
        self._host = Host(procfs)
        self._readings: deque[Reading] = deque()
        self._gpu_uses: tuple[float, list[GpuUse]] = (-float("inf"), [])
        self._opened_at = -float("inf")
        self._host_read_at = time.monotonic()

    def take_readings(self) -> list[Reading]:
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def read_gpus(self) -> None:
        now = time.monotonic()
        if not self.gpus.devices and now - self._opened_at > _NVML_RETRY_SECONDS:
            self._opened_at = now  # The driver may load after the agent starts.
            self.gpus.open()
        # A little early, so that the host's next reading finds a new list.
        if now - self._gpu_uses[0] >= (HOST_INTERVAL_MS - GPU_INTERVAL_MS / 2) / 1000:
            self._gpu_uses = (now, [use for gpu in self.gpus.devices for use in gpu.read_processes()])
        self._readings.extend([gpu.read() for gpu in self.gpus.devices])
        self.gpus_tried.set()

    def read_host(self) -> None:
        now = time.monotonic()
        elapsed_seconds, self._host_read_at = max(now - self._host_read_at, 1e-3), now
        time_unix_ms = time.time_ns() // 10**6
        listed_at, uses = self._gpu_uses
        fresh_uses = uses if now - listed_at < _GPU_USES_FRESH_SECONDS else []
        if values := self._host.read(elapsed_seconds):
            self._readings.append(
                Reading("host", "host", self._host.labels, time_unix_ms, HOST_INTERVAL_MS, values)
            )
        self._readings.extend(self.processes.read(time_unix_ms, elapsed_seconds, fresh_uses))

    def run_gpus(self, stop: threading.Event) -> None:
        try:
            self.read_gpus()
            repeat(self.read_gpus, GPU_INTERVAL_MS / 1000, stop)
        finally:
            self.gpus.close()  # An open handle can block a GPU reset.

    def run_host(self, stop: threading.Event) -> None:
        repeat(self.read_host, HOST_INTERVAL_MS / 1000, stop)


def repeat(step: Callable[[], None], interval_seconds: float, stop: threading.Event) -> None:
    """Call `step` once an interval, without drifting and without catching up after a delay."""
    due = time.monotonic()
    last_failure = ""
    while True:
        due = max(due + interval_seconds, time.monotonic() + interval_seconds / 2)
        if stop.wait(due - time.monotonic()):
            return
        try:
            step()
        except Exception as error:
            if repr(error) != last_failure:
                log.exception("a step failed and will be tried again")
            last_failure = repr(error)
