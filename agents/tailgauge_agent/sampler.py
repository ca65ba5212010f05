"""Reads all the sources on a schedule. Each has a thread, so one that blocks stops only itself."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from tailgauge_agent.config import Config
from tailgauge_agent.protocol import Reading, keep_possible
from tailgauge_agent.serving import background
from tailgauge_agent.sources import dcgm
from tailgauge_agent.sources.cgroups import Cgroups
from tailgauge_agent.sources.discovery import Discovery
from tailgauge_agent.sources.engine_endpoints import Endpoints
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.fabric import Fabric
from tailgauge_agent.sources.gpus import Gpus
from tailgauge_agent.sources.host import Host
from tailgauge_agent.sources.instance import find_instance
from tailgauge_agent.sources.memory_probe import MemoryProbe
from tailgauge_agent.sources.processes import Processes
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.sources.prometheus import ScrapeError, Scraper

log = logging.getLogger(__name__)

HOST_INTERVAL_MS = 1000
_COSTLY_EVERY = 5  # Each fabric counter is a command to the card's firmware, and the probe is a load.
_NVML_START_SECONDS = 10
_MAX_WAITING_READINGS = 20_000
_LATEST_SECONDS = 15


class Sampler:
    def __init__(self, config: Config, procfs: Procfs) -> None:
        self._readings: deque[Reading] = deque(maxlen=_MAX_WAITING_READINGS)
        cgroups = Cgroups(procfs)
        self.discovery = Discovery(procfs, cgroups, config.engine)
        self.engines = Engines(procfs, self.discovery, config.node)
        self.gpus = Gpus(config.gpu_interval_ms, procfs.sees_host_pids(), self._readings.append)
        self.host, self.fabric = Host(procfs, instance=config.instance or find_instance()), Fabric()
        self.memory_probe = MemoryProbe() if config.probe_memory else None
        self.processes = Processes(procfs, cgroups, self.engines, HOST_INTERVAL_MS)
        self.endpoints = Endpoints(procfs, HOST_INTERVAL_MS, self._readings.append)
        self.dcgm = dcgm.Dcgm()
        self.read_clock_offset_seconds: Callable[[], float | None] = lambda: None
        self._dcgm_scraper = Scraper(config.dcgm_url, dcgm.NAMES) if config.dcgm_url else None
        self._recent: deque[tuple[float, list[Reading]]] = deque()
        self._host_reads = 0
        self._host_read_at = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Engines and their GPUs are known by the time this enters, so the first span can be bound."""
        steps = {"host": self._read_host, "engines": lambda: self.endpoints.read(self.processes.watched)}
        if self._dcgm_scraper:
            steps["dcgm"] = partial(self._read_dcgm, self._dcgm_scraper)
        with ExitStack() as stack:
            stack.enter_context(background("gpus", self.gpus.run))
            self.gpus.answered.wait(_NVML_START_SECONDS)
            self._read_host()
            for name, step in steps.items():
                stack.enter_context(repeating(name, step, HOST_INTERVAL_MS / 1000))
            yield

    def take_readings(self) -> list[Reading]:
        taken, now = [self._readings.popleft() for _ in range(len(self._readings))], time.monotonic()
        self._recent.append((now, taken))
        while now - self._recent[0][0] > _LATEST_SECONDS + (
            self.dcgm.refresh_ms / 1000 if self._dcgm_scraper else 0
        ):
            self._recent.popleft()
        return taken

    def latest(self) -> list[Reading]:
        """Of the readings taken lately: one per source, with the newest value of each metric."""
        merged: dict[tuple[str, str], Reading] = {}
        for _, readings in list(self._recent):
            for reading in readings:
                older = merged.get((reading.scope, reading.id), reading)
                merged[reading.scope, reading.id] = reading._replace(
                    values={**older.values, **reading.values}
                )
        return list(merged.values())

    def _read_host(self) -> None:
        now, time_unix_ms = time.monotonic(), time.time_ns() // 10**6
        values = self.host.read(now - self._host_read_at)
        self._host_read_at = now
        if self._host_reads < 2 or self._host_reads % _COSTLY_EVERY == 0:
            values |= self.fabric.read(now)
            if self.memory_probe:
                values |= self.memory_probe.read()
        self._host_reads += 1
        if self.gpus.ever_worked:
            values["gpu_sampler_up"] = int(bool(self.gpus.devices))
        if (offset_seconds := self.read_clock_offset_seconds()) is not None:
            values["clock_offset_seconds"] = offset_seconds
        if values := keep_possible(values, self.host.problems):
            self._readings.append(
                Reading("host", "host", self.host.labels, time_unix_ms, HOST_INTERVAL_MS, values)
            )
        self._readings.extend(self.processes.read(now, time_unix_ms, self.gpus.uses))

    def _read_dcgm(self, scraper: Scraper) -> None:
        try:
            if not (samples := scraper.scrape()):
                raise ScrapeError(f"{scraper.url} has no DCGM field that we know")
        except ScrapeError as error:
            if self.dcgm.problems.get("scrape") != str(error):
                log.warning("dcgm-exporter: %s", error)
            self.dcgm.problems["scrape"] = str(error)
            return
        self.dcgm.problems.pop("scrape", None)
        # NVML's readings are finer, so the exporter only fills in what those lack.
        from_nvml = {device["id"]: device for device in self.gpus.devices}
        sliced_by_nvml = {device["labels"].get("mig_parent") for device in from_nvml.values()} - {None}
        for reading in self.dcgm.read(samples, time.monotonic()):
            if reading.labels.get("mig_parent") in sliced_by_nvml:
                continue  # The same instance under another id.
            if device := from_nvml.get(reading.id):
                values = {
                    name: value
                    for name, value in reading.values.items()
                    if name not in self.gpus.metrics_of(reading.id)
                }
                reading = reading._replace(labels={**reading.labels, **device["labels"]}, values=values)
            self._readings.append(reading)


def repeating(name: str, step: Callable[[], None], interval_seconds: float) -> AbstractContextManager[None]:
    """Call `step` in a thread once an interval, without drifting or catching up after a delay."""
    return background(name, partial(_repeat, step, interval_seconds))


def _repeat(step: Callable[[], None], interval_seconds: float, stop: threading.Event) -> None:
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
