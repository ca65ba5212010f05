"""Reads all of the node's sources on a schedule, and collects their readings.

The GPUs, the host, the engines and dcgm-exporter each have a thread, so one that blocks delays only itself.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from tailgauge_agent.config import AgentConfig
from tailgauge_agent.shared.daemon import run_in_background
from tailgauge_agent.shared.protocol import Reading, drop_out_of_range
from tailgauge_agent.sources.engine.binding import EngineBinder
from tailgauge_agent.sources.engine.discovery import EngineDiscovery
from tailgauge_agent.sources.engine.endpoints import EngineMetricsSampler
from tailgauge_agent.sources.gpu.dcgm import DCGM_METRIC_NAMES, DcgmReader
from tailgauge_agent.sources.gpu.nvml_supervisor import NvmlSupervisor
from tailgauge_agent.sources.host.cgroups import CgroupReader
from tailgauge_agent.sources.host.fabric import FabricReader
from tailgauge_agent.sources.host.instance_id import find_instance_id
from tailgauge_agent.sources.host.memory_probe import MemoryBandwidthProbe
from tailgauge_agent.sources.host.processes import ProcessSampler
from tailgauge_agent.sources.host.procfs import Procfs
from tailgauge_agent.sources.host.system import SystemReader
from tailgauge_agent.sources.prometheus import PrometheusScraper, ScrapeError

log = logging.getLogger(__name__)

_INTERVAL_MS = 1000  # For every source but NVML, whose interval is a setting.
# The fabric and the memory probe are read in only every fifth host sample. Each fabric counter is a command
# to the network card's firmware, and the probe is itself a load.
_HOST_READS_PER_COSTLY_READ = 5
_MAX_NVML_WAIT_SECONDS = 10  # How long start-up waits for the first GPU report.
_MAX_PENDING_READINGS = 20_000  # If nobody takes the readings, the oldest are dropped beyond this.
_LATEST_WINDOW_SECONDS = 15  # How long a reading counts as one of the latest.


class NodeSampler:
    """Owns the node's sources, which are public so that `doctor` and the metrics can show their state."""

    def __init__(self, config: AgentConfig, procfs: Procfs) -> None:
        self._pending: deque[Reading] = deque(maxlen=_MAX_PENDING_READINGS)
        self._recently_taken: deque[tuple[float, list[Reading]]] = deque()  # With when they were taken.
        self._host_read_count = 0
        self._host_read_at = 0.0

        cgroups = CgroupReader(procfs)
        self.discovery = EngineDiscovery(procfs, cgroups, config.engine)
        self.engines = EngineBinder(procfs, self.discovery, config.node)
        self.gpus = NvmlSupervisor(config.gpu_interval_ms, procfs.can_see_host_pids(), self._pending.append)
        self.host = SystemReader(procfs, instance=config.instance or find_instance_id())
        self.fabric = FabricReader()
        self.memory_probe = MemoryBandwidthProbe() if config.probe_memory else None
        self.processes = ProcessSampler(procfs, cgroups, self.engines, _INTERVAL_MS)
        self.engine_metrics = EngineMetricsSampler(procfs, self.engines, _INTERVAL_MS, self._pending.append)
        self.dcgm = DcgmReader()
        self._dcgm_scraper = (
            PrometheusScraper(config.dcgm_url, DCGM_METRIC_NAMES) if config.dcgm_url else None
        )
        # `tailgauge-agent run` replaces this. In the other commands, samples carry no clock offset.
        self.read_clock_offset_seconds: Callable[[], float | None] = lambda: None

    @contextmanager
    def run(self) -> Iterator[None]:
        """Sample in background threads for the duration of the block.

        The engines and their GPUs are known when the block starts, so that even the first span can be bound.
        """
        tasks = {"host": self._read_host, "engines": self._read_engines}
        if self._dcgm_scraper:
            tasks["dcgm"] = partial(self._read_dcgm, self._dcgm_scraper)
        with ExitStack() as stack:
            stack.enter_context(run_in_background("gpus", self.gpus.run))
            self.gpus.first_report_received.wait(_MAX_NVML_WAIT_SECONDS)
            self._read_host()
            stack.callback(self.engine_metrics.flush)  # This runs after the tasks have stopped.
            for name, task in tasks.items():
                stack.enter_context(run_periodically(name, task, _INTERVAL_MS / 1000))
            yield

    def take_readings(self) -> list[Reading]:
        """Remove and return the readings that were made since the previous call."""
        # Other threads keep appending, so copying and then clearing could lose a reading.
        readings = [self._pending.popleft() for _ in range(len(self._pending))]
        now = time.monotonic()
        self._recently_taken.append((now, readings))
        window_seconds: float = _LATEST_WINDOW_SECONDS
        if self._dcgm_scraper:
            window_seconds += self.dcgm.refresh_ms / 1000
        while now - self._recently_taken[0][0] > window_seconds:
            self._recently_taken.popleft()
        return readings

    def get_latest_readings(self) -> list[Reading]:
        """Merge the recently taken readings into one for each GPU, process, engine and host.

        Each has the newest value of every metric, as not every metric is in every reading.
        """
        merged: dict[tuple[str, str], Reading] = {}
        for _, readings in list(self._recently_taken):
            for reading in readings:
                key = (reading.scope, reading.id)
                older_values = merged[key].values if key in merged else {}
                merged[key] = reading._replace(values={**older_values, **reading.values})
        return list(merged.values())

    def _read_host(self) -> None:
        """Sample the machine as a whole, and then its processes."""
        gpu_uses = self.gpus.take_uses()
        now = time.monotonic()
        time_unix_ms = time.time_ns() // 10**6
        values = self.host.read(now - self._host_read_at)
        self._host_read_at = now
        # The first two reads include the costly sources too, because a rate needs two.
        if self._host_read_count < 2 or self._host_read_count % _HOST_READS_PER_COSTLY_READ == 0:
            values |= self.fabric.read(now)
            if self.memory_probe:
                values |= self.memory_probe.read()
        self._host_read_count += 1
        if self.gpus.has_ever_read_gpu or self.gpus.has_ever_hung:
            values["gpu_sampler_up"] = 1 if self.gpus.devices else 0
        offset_seconds = self.read_clock_offset_seconds()
        if offset_seconds is not None:
            values["clock_offset_seconds"] = offset_seconds

        values = drop_out_of_range(values, self.host.problems)
        if values:
            self._pending.append(
                Reading("host", "host", self.host.labels, time_unix_ms, _INTERVAL_MS, values)
            )
        agent_pids = [pid for pid in (os.getpid(), self.gpus.child_pid) if pid]
        self._pending.extend(self.processes.read(now, time_unix_ms, gpu_uses, agent_pids))

    def _read_engines(self) -> None:
        self.engine_metrics.sample(self.processes.running_engines)

    def _read_dcgm(self, scraper: PrometheusScraper) -> None:
        try:
            samples = scraper.scrape()
            if not samples:
                raise ScrapeError(f"{scraper.url} has none of the DCGM fields that the agent reads")
        except ScrapeError as error:
            if self.dcgm.problems.get("scrape") != str(error):
                log.warning("dcgm-exporter: %s", error)
            self.dcgm.problems["scrape"] = str(error)
            return
        self.dcgm.problems.pop("scrape", None)
        self._pending.extend(self._drop_what_nvml_gives(self.dcgm.read(samples, time.monotonic())))

    def _drop_what_nvml_gives(self, dcgm_readings: list[Reading]) -> Iterator[Reading]:
        """Yield dcgm-exporter's readings without the metrics that NVML also gives, since NVML's are finer."""
        nvml_labels_by_id = {device["id"]: device["labels"] for device in self.gpus.devices}
        nvml_mig_parents = {labels.get("mig_parent") for labels in nvml_labels_by_id.values()} - {None}
        for reading in dcgm_readings:
            if reading.labels.get("mig_parent") in nvml_mig_parents:
                continue  # NVML reports this MIG instance too, under another id.
            if reading.id not in nvml_labels_by_id:
                yield reading
                continue
            nvml_metrics = self.gpus.get_reported_metrics(reading.id)
            values = {name: value for name, value in reading.values.items() if name not in nvml_metrics}
            yield reading._replace(labels={**reading.labels, **nvml_labels_by_id[reading.id]}, values=values)


def run_periodically(
    name: str, task: Callable[[], None], interval_seconds: float
) -> AbstractContextManager[None]:
    """Call `task` once per interval in a background thread, for the duration of the block.

    The schedule does not drift, and calls that were missed are not made up. An exception is logged, and does
    not stop later calls.
    """
    return run_in_background(name, partial(_repeat_until_stopped, task, interval_seconds))


def _repeat_until_stopped(task: Callable[[], None], interval_seconds: float, stop: threading.Event) -> None:
    next_run_at = time.monotonic()
    last_failure = ""
    while True:
        next_run_at = max(next_run_at + interval_seconds, time.monotonic() + interval_seconds / 2)
        if stop.wait(next_run_at - time.monotonic()):
            return
        try:
            task()
        except Exception as error:
            if repr(error) != last_failure:
                log.exception("a periodic task failed and will be tried again")
            last_failure = repr(error)
