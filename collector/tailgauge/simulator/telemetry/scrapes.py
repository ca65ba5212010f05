"""Turns a node's true readings into those that a Prometheus with the usual exporters would have.

Each target is scraped at a phase of its own. A gauge shows the instant of the scrape, and a counter covers
the time since the scrape before.
"""

import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tailgauge.simulator.spec import NodeSpec, ScrapeSpec
from tailgauge.simulator.telemetry.readings import TrueReading
from tailgauge.simulator.telemetry.sampling import add_noise, aggregate
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN, Reading

_NEIGHBOR_NAMESPACE = "batch"
_SOURCE_LABELS = {ORIGIN_LABEL: PROMETHEUS_ORIGIN, "simulated": "true"}

_DCGM_REFRESH_SECONDS = 30
# What dcgm-exporter gives by default: values of the instant of a refresh, and means since the last one.
_DCGM_GAUGES = (
    "sm_clock_mhz",
    "temperature_celsius",
    "power_watts",
    "gpu_memory_bytes",
    "gpu_busy_time_ratio",
)
_DCGM_MEANS = (
    "graphics_active_ratio",
    "hbm_bandwidth_ratio",
    "tensor_active_ratio",
    "pcie_rx_bytes_per_second",
    "pcie_tx_bytes_per_second",
    "pcie_replays",
    "xid_errors",
    "xid_code",
)
_AGENT_ONLY_HOST_METRICS = ("gpu_sampler_up", "probe_memory_bytes_per_second", "clock_offset_seconds")
_MIN_CADVISOR_SECONDS = 10  # It refreshes a container's counters no more often.
_MIN_REPORTED_CORES = 0.1  # The reader leaves out the samples of other containers that are under this.


class ScrapeSchedule:
    """Says when one target is scraped."""

    def __init__(self, interval_seconds: int, missed_ratio: float, seed: str) -> None:
        self._interval_seconds = interval_seconds
        self._missed_ratio = missed_ratio
        self._rng = random.Random(f"scrapes:{seed}")
        self._phase_seconds = self._rng.randrange(interval_seconds)

    def draw(self, unix_second: int) -> bool:
        """Returns whether a scrape succeeds at this time. Call it once for each second."""
        is_due = unix_second % self._interval_seconds == self._phase_seconds
        return is_due and self._rng.random() >= self._missed_ratio


class _Target:
    """Keeps each second's readings of one exporter until it is scraped or refreshed."""

    def __init__(self) -> None:
        self._seconds = 0
        self._readings_by_id: dict[str, list[TrueReading]] = {}

    def add_second(self, readings: Iterable[TrueReading]) -> None:
        self._seconds += 1
        for reading in readings:
            self._readings_by_id.setdefault(reading.id, []).append(reading)

    def take(self, gauges: Collection[str] = (), is_absence_idle: bool = False) -> list[TrueReading]:
        """Returns one reading of each series for the time since the last call."""
        combined = []
        for readings in self._readings_by_id.values():
            latest = readings[-1]
            values = {name: latest.values[name] for name in gauges if name in latest.values}
            for name in {name for reading in readings for name in reading.values}.difference(gauges):
                history = [reading.values[name] for reading in readings if name in reading.values]
                idle_seconds = self._seconds - len(history) if is_absence_idle else 0
                values[name] = aggregate(name, history + [0] * idle_seconds)
            combined.append(latest._replace(values=values, seconds=self._seconds))
        self._seconds = 0
        self._readings_by_id = {}
        return combined


class PrometheusSampler:
    """Stands for a Prometheus that scrapes one node's engine, dcgm-exporter, node_exporter and cAdvisor."""

    def __init__(self, spec: NodeSpec, scrapes: ScrapeSpec, seed: str) -> None:
        self._spec = spec
        self._scrapes = scrapes
        self._rng = random.Random(f"sampling:{seed}")
        interval_seconds, missed_ratio = scrapes.interval_seconds, scrapes.missed_ratio
        cadvisor_seconds = max(interval_seconds, _MIN_CADVISOR_SECONDS)
        self._host_schedule = ScrapeSchedule(interval_seconds, missed_ratio, f"host:{seed}")
        self._pod_schedule = ScrapeSchedule(cadvisor_seconds, missed_ratio, f"pods:{seed}")
        self._gpu_schedule = ScrapeSchedule(interval_seconds, missed_ratio, f"gpus:{seed}")
        self._gpu_refreshes = ScrapeSchedule(_DCGM_REFRESH_SECONDS, 0, f"refreshes:{seed}")
        self._host = _Target()
        self._pods = _Target()
        self._gpus = _Target()
        self._unscraped_gpu_readings: list[TrueReading] = []
        self._own_gpus = set(map(spec.make_gpu_uuid, range(spec.hardware.local_gpus)))

    def read(self, unix_second: int, true_readings: Sequence[TrueReading]) -> Iterator[Reading]:
        """Yields the samples that end at `unix_second`. An engine's readings come only when it is scraped."""
        readings = [reading for reading in true_readings if reading.scope in ("engine", "latency")]
        if self._scrapes.exporters:
            readings += self._read_host(unix_second, true_readings)
            readings += self._read_gpus(unix_second, true_readings)
            readings += self._read_pods(unix_second, true_readings)
        for scope, series_id, labels, values, seconds in readings:
            yield Reading(
                scope, series_id, labels | _SOURCE_LABELS, unix_second * 1000, seconds * 1000, values
            )

    def _read_host(self, unix_second: int, true_readings: Sequence[TrueReading]) -> list[TrueReading]:
        [host] = (reading for reading in true_readings if reading.scope == "host")
        values = _select(host.values, host.values.keys() - _AGENT_ONLY_HOST_METRICS)
        labels = {name: host.labels[name] for name in ("cpus", "processes_visible")}
        self._host.add_second([host._replace(labels=labels, values=add_noise(values, self._rng))])
        return self._host.take() if self._host_schedule.draw(unix_second) else []

    def _read_gpus(self, unix_second: int, true_readings: Sequence[TrueReading]) -> list[TrueReading]:
        """Returns dcgm-exporter's latest refresh, at the first scrape that sees it."""
        self._gpus.add_second(
            self._limit_to_dcgm(reading) for reading in true_readings if reading.id in self._own_gpus
        )
        if self._gpu_refreshes.draw(unix_second):
            self._unscraped_gpu_readings = self._gpus.take(_DCGM_GAUGES)
        if not self._gpu_schedule.draw(unix_second):
            return []
        readings, self._unscraped_gpu_readings = self._unscraped_gpu_readings, []
        return readings

    def _limit_to_dcgm(self, gpu: TrueReading) -> TrueReading:
        values = _select(gpu.values, (*_DCGM_GAUGES, *_DCGM_MEANS))
        if "graphics_active_ratio" in values:
            values["gpu_busy_time_ratio"] = values["graphics_active_ratio"]
        labels = {name: gpu.labels[name] for name in ("model", "index")} | {"processes_visible": "false"}
        labels["deployment"] = self._spec.deployment  # This stands for the pod that dcgm-exporter names.
        return gpu._replace(labels=labels, values=add_noise(values, self._rng))

    def _read_pods(self, unix_second: int, true_readings: Sequence[TrueReading]) -> list[TrueReading]:
        """Returns cAdvisor's containers. Each process is in a pod of its own, but the engine's share one."""
        if not self._spec.processes_visible:
            return []
        processes = {reading.id: reading for reading in true_readings if reading.scope == "process"}.values()
        containers = [_to_neighbor(process) for process in processes if "deployment" not in process.labels]
        if engine_processes := [process for process in processes if "deployment" in process.labels]:
            containers.append(self._to_engine_container(engine_processes))
        self._pods.add_second(containers)
        if not self._pod_schedule.draw(unix_second):
            return []
        return [
            container
            for container in self._pods.take(is_absence_idle=True)
            if "deployment" in container.labels or container.values["cpu_cores"] >= _MIN_REPORTED_CORES
        ]

    def _to_engine_container(self, processes: Sequence[TrueReading]) -> TrueReading:
        first = processes[0]
        values = {
            "cpu_cores": sum(process.values["cpu_cores"] for process in processes),
            # It counts the periods that were throttled at all, and not the time.
            "cpu_throttled_ratio": float(any(process.values["cpu_throttled_ratio"] for process in processes)),
        }
        if self._scrapes.container_pressure:
            values["runqueue_wait_ratio"] = max(
                process.values["runqueue_wait_ratio"] for process in processes
            )
        kept_labels = ("deployment", "replica", "remote_worker", "pod", "namespace")
        labels = {name: first.labels[name] for name in kept_labels if name in first.labels} | {"name": "vllm"}
        return TrueReading(
            "process", f"container-{first.labels['pid']}", labels, add_noise(values, self._rng)
        )


def _to_neighbor(process: TrueReading) -> TrueReading:
    name = process.labels["name"]
    labels = {"name": name, "pod": f"{name}-0", "namespace": _NEIGHBOR_NAMESPACE}
    values = _select(process.values, ["cpu_cores"])
    return TrueReading("process", f"container-{process.labels['pid']}", labels, values)


def _select(values: Mapping[str, float], names: Collection[str]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name in names}
