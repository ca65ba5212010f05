"""A simulated Kubernetes cluster's week, as kube-prometheus-stack and the GPU Operator would have scraped it.

Five deployments have ten replicas each, one to a node. Their load follows the time of day. Two of them are
rolled out in the middle of the week, and one of those gets slower. Only the series that tailgauge reads are
made.
"""

import uuid
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge.simulator.telemetry.engine_metrics import EDGES_SECONDS_BY_LATENCY
from tailgauge_agent.shared.protocol import BUCKET_METRICS

from .scenes import (
    FAULT_START_SECONDS,
    FAULTS,
    LOAD_FACTORS,
    SCENE_SECONDS,
    SCRAPE_SECONDS,
    SCRAPES_PER_SCENE,
    Fault,
    Scenes,
    simulate_scenes,
)

START_UNIX_SECONDS = 1_789_948_800  # A midnight.
DEPLOYMENTS = ("chat", "code", "search", "support", "titles")
SLOWDOWNS_BY_ROLLOUT = {"chat": 1.0, "code": 1.25}  # By deployment.
IMAGES = ("vllm/vllm-openai:v0.35.0", "vllm/vllm-openai:v0.36.0")
# A Prometheus takes no sample that is an hour older than its newest, so all series are sent in such parts.
SCENES_PER_PART = 5

_SCENES_PER_DAY = 86_400 // SCENE_SECONDS
_CPUS = 16
_HISTOGRAMS = {
    "ttft": "vllm:time_to_first_token_seconds",
    "token_gap": "vllm:inter_token_latency_seconds",
    "tpot": "vllm:request_time_per_output_token_seconds",
    "e2e": "vllm:e2e_request_latency_seconds",
}
# These map a series' name to the metric that it is made from.
_ENGINE_GAUGES = {
    "vllm:num_requests_running": "requests_running",
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:kv_cache_usage_perc": "kv_cache_ratio",
}
_ENGINE_COUNTS = {
    "vllm:generation_tokens_total": "output_tokens_per_second",
    "vllm:prompt_tokens_total": "prompt_tokens_per_second",
    "vllm:prefix_cache_queries_total": "prompt_tokens_per_second",
    "vllm:prefix_cache_hits_total": None,
    "vllm:num_preemptions_total": "preemptions_per_second",
    "vllm:request_queue_time_seconds_count": "queue_times_per_second",
    "vllm:iteration_tokens_total_count": "steps_per_second",
    "vllm:request_prefill_time_seconds_count": "prefill_times_per_second",
}
_ENGINE_SUMS = {
    "vllm:request_queue_time_seconds_sum": "queue_seconds_per_second",
    "vllm:request_prefill_time_seconds_sum": "prefill_seconds_per_second",
}
_FINISH_REASONS = {"stop": "requests_succeeded_per_second", "length": None, "abort": None, "error": None}
# Each also has the factor from the metric's unit to the field's.
_DCGM_FIELDS = {
    "DEV_SM_CLOCK": ("sm_clock_mhz", 1),
    "DEV_GPU_TEMP": ("temperature_celsius", 1),
    "DEV_POWER_USAGE": ("power_watts", 1),
    "DEV_GPU_UTIL": ("gpu_busy_time_ratio", 100),
    "PROF_GR_ENGINE_ACTIVE": ("graphics_active_ratio", 1),
    "PROF_DRAM_ACTIVE": ("hbm_bandwidth_ratio", 1),
    "PROF_PIPE_TENSOR_ACTIVE": ("tensor_active_ratio", 1),
    "PROF_PCIE_RX_BYTES": ("pcie_rx_bytes_per_second", 1),
    "PROF_PCIE_TX_BYTES": ("pcie_tx_bytes_per_second", 1),
}
_DCGM_CONSTANTS = {"DEV_FB_USED": 72_000, "DEV_XID_ERRORS": 0, "DEV_PCIE_REPLAY_COUNTER": 0}


class PlantedFault(NamedTuple):
    """Where and when a fault began."""

    fault: Fault
    node: str
    start_unix_seconds: int


class Node:
    """One node and its replica, whose series are made part by part."""

    def __init__(self, number: int, scene_count: int) -> None:
        self.name = f"gpu-{number:02}"
        self.deployment = DEPLOYMENTS[number % len(DEPLOYMENTS)]
        self._number = number
        self._rng = np.random.default_rng(number)
        self._rollout_scene = scene_count
        if self.deployment in SLOWDOWNS_BY_ROLLOUT:
            self._rollout_scene = (
                scene_count // 2 // SCENES_PER_PART + number // len(DEPLOYMENTS)
            ) * SCENES_PER_PART
        # Each node has one fault, which is not in the first or the last hour, nor within one of its rollout.
        self._fault = FAULTS[(number + number // len(DEPLOYMENTS)) % len(FAULTS)]
        scenes = [scene for scene in range(6, scene_count - 6) if abs(scene - self._rollout_scene) > 6]
        self._fault_scene = int(self._rng.choice(scenes))
        self._totals: dict[tuple[object, ...], float] = {}  # The last value of each counter.

    @property
    def planted_fault(self) -> PlantedFault:
        start_seconds = START_UNIX_SECONDS + self._fault_scene * SCENE_SECONDS + FAULT_START_SECONDS
        return PlantedFault(self._fault, self.name, start_seconds)

    def make_part(self, scene_numbers: range, scenes_by_slowdown: dict[float, Scenes]) -> list[RawSeries]:
        """Returns all series of these scenes, which must follow those of the last call."""
        version = int(scene_numbers.start >= self._rollout_scene)
        scenes = scenes_by_slowdown[SLOWDOWNS_BY_ROLLOUT[self.deployment] if version else 1]
        starts = [self._choose_start(scenes, scene) for scene in scene_numbers]
        return _Part(
            self.name,
            self.deployment,
            self._number,
            version,
            scenes,
            starts,
            scene_numbers.start,
            self._totals,
        ).list_series()

    def _choose_start(self, scenes: Scenes, scene: int) -> int:
        if scene == self._fault_scene:
            return scenes.get_fault_start(self._fault)
        day_ratio = (1 - np.cos(2 * np.pi * scene / _SCENES_PER_DAY)) / 2
        return scenes.choose_healthy_start(round(day_ratio * (len(LOAD_FACTORS) - 1)), self._rng)


def simulate_all_scenes() -> dict[float, Scenes]:
    return {slowdown: simulate_scenes(slowdown) for slowdown in {1.0, *SLOWDOWNS_BY_ROLLOUT.values()}}


class _Part:
    """Turns some scenes of one node into the series of its exporters."""

    def __init__(
        self,
        node: str,
        deployment: str,
        number: int,
        version: int,
        scenes: Scenes,
        starts: list[int],
        first_scene: int,
        totals: dict[tuple[object, ...], float],
    ) -> None:
        self._node = node
        self._scenes = scenes
        self._totals = totals
        self._image = IMAGES[version]
        self._deployment = deployment
        self._replica_set = f"{deployment}-{('7d9f8b6c5', '5c8b7f9d4')[version]}"
        self._pod = f"{self._replica_set}-x{'bcdfghjklm'[number // 10 % 10]}k{'npqrstvwxz'[number % 10]}p"
        self._pod_ip = f"10.1.{number}.{10 + version}"
        self._node_ip = f"10.0.0.{10 + number}"
        self._scrapes = (np.array(starts)[:, np.newaxis] + np.arange(SCRAPES_PER_SCENE)).ravel()
        start_seconds = START_UNIX_SECONDS + first_scene * SCENE_SECONDS
        self._times_ms = (start_seconds + np.arange(len(self._scrapes)) * SCRAPE_SECONDS) * 1000

    def list_series(self) -> list[RawSeries]:
        exporters = (
            self._make_vllm,
            self._make_dcgm,
            self._make_node_exporter,
            self._make_cadvisor,
            self._make_kube_state,
        )
        return [series for make_series in exporters for series in make_series()]

    def _read(self, source: str, metric: str | None) -> Floats:
        column = self._scenes.values[source].get(metric or "")
        return np.zeros(len(self._scrapes)) if column is None else np.nan_to_num(column[self._scrapes])

    def _make_gauge(
        self, source: str, name: str, labels: dict[str, str], values: Floats | float
    ) -> RawSeries:
        times_ms = self._times_ms + self._scenes.phases_ms[source]
        return RawSeries(
            name, labels | {"simulated": "true"}, times_ms, np.full(len(times_ms), values, float)
        )

    def _make_counter(self, source: str, name: str, labels: dict[str, str], increases: Floats) -> RawSeries:
        key = (name, *labels.values())
        values = self._totals.get(key, 0) + np.cumsum(increases)
        self._totals[key] = values[-1]
        return self._make_gauge(source, name, labels, values)

    def _make_vllm(self) -> Iterator[RawSeries]:
        target = {
            "job": "vllm",
            "instance": f"{self._pod_ip}:8000",
            "namespace": "default",
            "pod": self._pod,
            "container": "vllm",
        }
        labels = target | {"engine": "0", "model_name": "Llama-3.1-8B"}
        yield self._make_gauge("engine", "up", target, 1)
        yield self._make_gauge(
            "engine", "vllm:cache_config_info", target | {"engine": "0", "block_size": "16"}, 1
        )
        for name, gauge in _ENGINE_GAUGES.items():
            yield self._make_gauge("engine", name, labels, self._read("engine", gauge))
        for name, rate in _ENGINE_SUMS.items():
            yield self._make_counter("engine", name, labels, self._read("engine", rate) * SCRAPE_SECONDS)
        counts = [(name, labels, rate) for name, rate in _ENGINE_COUNTS.items()]
        counts += [
            ("vllm:request_success_total", labels | {"finished_reason": reason}, rate)
            for reason, rate in _FINISH_REASONS.items()
        ]
        for name, count_labels, count_rate in counts:
            yield self._make_counter(
                "engine", name, count_labels, np.round(self._read("engine", count_rate) * SCRAPE_SECONDS)
            )
        for latency, name in _HISTOGRAMS.items():
            edges = [*(str(float(edge)) for edge in EDGES_SECONDS_BY_LATENCY[latency]), "+Inf"]
            buckets = np.cumsum(
                [self._read(latency, bucket) for bucket in BUCKET_METRICS[: len(edges)]], axis=0
            )
            for edge, increases in zip(edges, buckets, strict=True):
                yield self._make_counter("engine", f"{name}_bucket", labels | {"le": edge}, increases)
            yield self._make_counter("engine", f"{name}_count", labels, buckets[-1])
            yield self._make_counter("engine", f"{name}_sum", labels, self._read(latency, "sum_seconds"))

    def _make_dcgm(self) -> Iterator[RawSeries]:
        labels = {
            "job": "nvidia-dcgm-exporter",
            "instance": f"{self._node_ip}:9400",
            "namespace": "gpu-operator",
            "pod": f"nvidia-dcgm-exporter-{self._node}",
            "Hostname": self._node,
            "gpu": "0",
            "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, self._node)}",
            "modelName": "NVIDIA H100 80GB HBM3",
            "exported_namespace": "default",
            "exported_pod": self._pod,
            "exported_container": "vllm",
        }
        for field, (metric, factor) in _DCGM_FIELDS.items():
            # It refreshes at every second scrape, and repeats its values at the one between.
            column = self._scenes.values["gpu"][metric]
            values = np.where(
                np.isnan(column[self._scrapes]), column[self._scrapes - 1], column[self._scrapes]
            )
            yield self._make_gauge("gpu", f"DCGM_FI_{field}", labels, values * factor)
        for field, value in _DCGM_CONSTANTS.items():
            yield self._make_gauge("gpu", f"DCGM_FI_{field}", labels, value)

    def _make_node_exporter(self) -> Iterator[RawSeries]:
        target = {"job": "node-exporter", "instance": f"{self._node_ip}:9100"}
        yield self._make_gauge("host", "node_uname_info", target | {"nodename": self._node}, 1)
        for resource in ("cpu", "io", "memory"):
            seconds = self._read("host", f"{resource}_pressure_ratio") * SCRAPE_SECONDS
            yield self._make_counter(
                "host", f"node_pressure_{resource}_waiting_seconds_total", target, seconds
            )
        steal_ratio = self._read("host", "cpu_steal_ratio")
        idle_ratio = np.maximum(1 - self._read("host", "cpu_busy_ratio") - steal_ratio, 0)
        for mode, ratio in {"idle": idle_ratio, "iowait": 0 * idle_ratio, "steal": steal_ratio}.items():
            for cpu in range(_CPUS):
                labels = target | {"cpu": str(cpu), "mode": mode}
                yield self._make_counter("host", "node_cpu_seconds_total", labels, ratio * SCRAPE_SECONDS)

    def _make_cadvisor(self) -> Iterator[RawSeries]:
        target = {"job": "kubelet", "instance": f"{self._node_ip}:10250", "node": self._node}
        engine = target | {
            "namespace": "default",
            "pod": self._pod,
            "container": "vllm",
            "image": self._image,
        }
        neighbor = target | {
            "namespace": "batch",
            "pod": f"log-compactor-{self._node}",
            "container": "log-compactor",
            "image": "logs:1",
        }
        for source, labels in {"container": engine, "neighbor": neighbor}.items():
            seconds = self._read(source, "cpu_cores") * SCRAPE_SECONDS
            yield self._make_counter(source, "container_cpu_usage_seconds_total", labels, seconds)
        periods = np.full(len(self._scrapes), 10.0 * SCRAPE_SECONDS)
        yield self._make_counter("container", "container_cpu_cfs_periods_total", engine, periods)
        yield self._make_counter(
            "container", "container_cpu_cfs_throttled_periods_total", engine, 0 * periods
        )

    def _make_kube_state(self) -> Iterator[RawSeries]:
        target = {"job": "kube-state-metrics", "instance": "10.2.0.1:8080", "namespace": "default"}
        pod = target | {"pod": self._pod, "uid": str(uuid.uuid5(uuid.NAMESPACE_OID, self._pod))}
        placement = {"node": self._node, "host_ip": self._node_ip, "pod_ip": self._pod_ip}
        owner = {"created_by_kind": "ReplicaSet", "created_by_name": self._replica_set}
        yield self._make_gauge("host", "kube_pod_info", pod | placement | owner, 1)
        yield self._make_gauge(
            "host", "kube_pod_container_info", pod | {"container": "vllm", "image": self._image}, 1
        )
        yield self._make_gauge(
            "host", "kube_pod_container_status_restarts_total", pod | {"container": "vllm"}, 0
        )
