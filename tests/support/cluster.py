"""Simulates a Kubernetes cluster of vLLM replicas, as kube-prometheus-stack and the GPU Operator record it.

`Cluster(...).build_series()` gives raw series for `running_prometheus`. Each replica has a node of its own.
The engine is a formula that shares nothing with `tailgauge.simulator`, and is quick enough for a week.
"""

import hashlib
import uuid
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailgauge.readers.prometheus.raw_series import RawSeries

START_SECONDS = 1_790_002_800  # On the hour.
NAMESPACE = "llm"
MODEL = "meta-llama/Llama-3.1-8B-Instruct"
OLD_IMAGE = "vllm/vllm-openai:v0.11.0"
NEW_IMAGE = "vllm/vllm-openai:v0.12.0"
CPU_NEIGHBOR_POD = "reindex-29833380-x7k2p"
GPU_NEIGHBOR_POD = "embedder-6b7c9d8f5-q4w2z"
HARMLESS_POD = "backup-29833380-m5n8t"

_GAP_EDGES = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TTFT_EDGES = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
)
_REQUEST_EDGES = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_PROMPT_TOKENS = 600
_OUTPUT_TOKENS = 200
_REQUESTS_PER_SECOND = 3
_STEP_SECONDS = 0.013
_STEP_SECONDS_PER_REQUEST = 0.00015
_PREFILL_SECONDS = 0.025
_ROLLOUT_DOWN_SECONDS = 120  # A new pod takes this long to load the model.
_CPU_MODES = ("idle", "iowait", "irq", "nice", "softirq", "steal", "system", "user")
_POD_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


class Event(NamedTuple):
    """Something that happens on one replica's node, with times in seconds from the cluster's start.

    The kinds are cpu_neighbor, gpu_neighbor, gpu_throttling, cpu_quota, burst and harmless_job, and rollout,
    which replaces the pod with one of `NEW_IMAGE` and has no end.
    """

    kind: str
    replica: int
    start_seconds: int
    end_seconds: int = 0
    factor: float = 1.5  # By how much it slows each step or, for a burst, multiplies the traffic.


# One of each kind within two hours, on four replicas.
EVENTS = (
    Event("cpu_neighbor", 0, 1800, 2280),
    Event("gpu_neighbor", 1, 2700, 3300),
    Event("gpu_throttling", 2, 3720, 4200),
    Event("harmless_job", 3, 1500, 2100),
    Event("burst", 3, 2520, 2880, factor=3),
    Event("cpu_quota", 3, 3480, 3840),
    *(Event("rollout", replica, 4800 + 180 * replica, factor=1.15) for replica in range(4)),
)


@dataclass(frozen=True)
class Cluster:
    replicas: int = 4
    seconds: int = 7200
    start_seconds: int = START_SECONDS
    events: tuple[Event, ...] = EVENTS
    scrape_seconds: int = 15  # Of the engines and dcgm-exporter. The others have the charts' own intervals.
    cpus: int = 8
    container_pressure: bool = True  # As from Kubernetes 1.34 on.
    replicas_per_deployment: int = 10
    cluster: str | None = None  # The external label that Mimir or Thanos would show.
    seed: int = 0

    @property
    def start_ms(self):
        return self.start_seconds * 1000

    @property
    def end_ms(self):
        return (self.start_seconds + self.seconds) * 1000

    def build_series(self):
        return [series for replica in range(self.replicas) for series in self.build_node_series(replica)]

    def build_node_series(self, replica):
        """Returns all series of one replica and its node, so that a large fleet can be written in parts."""
        return _Node(self, replica).series


class _Pod(NamedTuple):
    namespace: str
    name: str
    container: str
    image: str
    owner: tuple[str, str]
    ip: str
    start_seconds: int
    end_seconds: int


def name_node(replica):
    return f"gpu-{replica:02d}"


def _make_letters(text, count):
    return "".join(_POD_NAME_LETTERS[byte % 27] for byte in hashlib.sha256(text.encode()).digest()[:count])


class _Node:
    """Builds one node's series. Its arrays have a value for each second."""

    def __init__(self, cluster, replica):
        self.series = []
        self._cluster = cluster
        self._replica = replica
        self._name = name_node(replica)
        self._ip = f"10.0.{replica // 200}.{10 + replica % 200}"
        self._random = np.random.default_rng([cluster.seed, replica])
        self._events = [event for event in cluster.events if event.replica == replica]
        self._seconds = np.arange(cluster.seconds)
        self._kube_state_times = self._draw_times(30)
        self._dcgm_times = self._draw_times(cluster.scrape_seconds)
        engine_pods = self._list_engine_pods()
        self._simulate_engine(engine_pods)

        engine_cores = np.where(self._is_serving, 1.6 + 0.02 * self._batch, 0.4) * self._draw_noise(0.03)
        engine_cores /= self._get_factor("cpu_neighbor") * self._get_factor("cpu_quota")
        throttled_ratio = 1 - 1 / self._get_factor("cpu_quota")
        wait_ratio = (
            0.004 * self._draw_noise(0.3) + throttled_ratio + 1 - 1 / self._get_factor("cpu_neighbor")
        )
        for pod in engine_pods:
            self._add_engine(pod)
            self._add_pod(pod, engine_cores, wait_ratio, throttled_ratio)
        other_cores = sum(self._add_other_pod(*other) for other in self._list_other_pods())
        self._add_host(engine_cores + other_cores + 0.1, wait_ratio - throttled_ratio)
        self._add_gpu(engine_pods)

    def _draw_noise(self, deviation):
        return np.exp(self._random.normal(0, deviation, len(self._seconds)))

    def _draw_times(self, interval_seconds):
        """Returns a target's scrape times, which begin at an offset of its own."""
        return np.arange(
            self._random.uniform(0, interval_seconds), self._cluster.seconds, interval_seconds
        ).round(3)

    def _get_factor(self, kind):
        factor = np.ones(len(self._seconds))
        for event in self._events:
            if event.kind == kind:
                factor[event.start_seconds : event.end_seconds or None] = event.factor
        return factor

    def _add(self, name, labels, times, values):
        if len(times):
            cluster = {"cluster": self._cluster.cluster} if self._cluster.cluster else {}
            times_ms = self._cluster.start_ms + np.round(times * 1000).astype(np.int64)
            values = np.broadcast_to(np.asarray(values, float), times.shape).copy()
            self.series.append(RawSeries(name, labels | cluster, times_ms, values))

    def _total(self, rates, times, since_seconds=0):
        """Returns a counter's values at these times, given how much it rises in each second."""
        edges = np.arange(len(rates) + 1)
        totals = np.append(0, np.cumsum(rates))
        return np.interp(times, edges, totals) - totals[since_seconds]

    def _list_engine_pods(self):
        index = self._replica // self._cluster.replicas_per_deployment
        deployment = f"chat-{index + 1}" if index else "chat"
        starts = [0, *(event.start_seconds for event in self._events if event.kind == "rollout")]
        pods = []
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], self._cluster.seconds], strict=True)):
            image = NEW_IMAGE if number else OLD_IMAGE
            replica_set = f"{deployment}-{_make_letters(deployment + image, 9)}"
            name = f"{replica_set}-{_make_letters(f'{self._name} {number}', 5)}"
            ip = f"10.244.{self._replica}.{20 + number}"
            pods.append(_Pod(NAMESPACE, name, "vllm", image, ("ReplicaSet", replica_set), ip, start, end))
        return pods

    def _list_other_pods(self):
        """Returns each pod that is not the engine's, with the cores that it uses."""
        ip = f"10.244.{self._replica}.9"
        agent = f"cilium-{_make_letters(self._name, 5)}"
        pods = [
            (
                _Pod(
                    "kube-system",
                    agent,
                    "cilium-agent",
                    "cilium:v1.18",
                    ("DaemonSet", "cilium"),
                    self._ip,
                    0,
                    self._cluster.seconds,
                ),
                0.03,
            )
        ]
        others = {
            "cpu_neighbor": ("search", CPU_NEIGHBOR_POD, "Job", 0.75 * self._cluster.cpus),
            "gpu_neighbor": ("search", GPU_NEIGHBOR_POD, "ReplicaSet", 0.08),
            "harmless_job": ("storage", HARMLESS_POD, "Job", 0.25 * self._cluster.cpus),
        }
        for event in self._events:
            if event.kind in others:
                namespace, name, owner_kind, cores = others[event.kind]
                container = name.partition("-")[0]
                owner = (owner_kind, name.rpartition("-")[0])
                pod = _Pod(
                    namespace,
                    name,
                    container,
                    f"{container}:1",
                    owner,
                    ip,
                    event.start_seconds,
                    event.end_seconds,
                )
                pods.append((pod, cores))
        return pods

    def _simulate_engine(self, pods):
        self._is_serving = np.ones(len(self._seconds), bool)
        for pod in pods[1:]:
            self._is_serving[pod.start_seconds : pod.start_seconds + _ROLLOUT_DOWN_SECONDS] = False
        unix_seconds = self._cluster.start_seconds + self._seconds
        waves = 1 + 0.3 * np.sin(unix_seconds * 2 * np.pi / 86_400) + 0.2 * np.sin(unix_seconds / 170)
        self._arrivals = self._random.poisson(_REQUESTS_PER_SECOND * waves * self._get_factor("burst"))
        self._arrivals *= self._is_serving
        # The requests of the last four seconds are decoding.
        self._request_rate = np.convolve(self._arrivals, np.full(4, 0.25))[: len(self._seconds)]
        self._slowdown = self._draw_noise(0.02)
        for kind in ("cpu_neighbor", "gpu_neighbor", "gpu_throttling", "cpu_quota", "rollout"):
            self._slowdown *= self._get_factor(kind)
        # A slower step keeps each request in the batch for longer, which makes the steps slower again.
        work_ratio = self._request_rate * (_OUTPUT_TOKENS * _STEP_SECONDS_PER_REQUEST + _PREFILL_SECONDS)
        self._gap_seconds = self._slowdown * _STEP_SECONDS / np.maximum(1 - self._slowdown * work_ratio, 0.15)
        self._batch = self._request_rate * _OUTPUT_TOKENS * self._gap_seconds

    def _add_engine(self, pod):
        times = self._draw_times(self._cluster.scrape_seconds)
        ready_seconds = pod.start_seconds and pod.start_seconds + _ROLLOUT_DOWN_SECONDS
        times = times[(times >= ready_seconds) & (times < pod.end_seconds)]
        if not len(times):
            return
        deployment = pod.owner[1].rpartition("-")[0]
        target = {"job": deployment, "service": deployment, "endpoint": "http", "instance": f"{pod.ip}:8000"}
        target |= {
            "namespace": pod.namespace,
            "pod": pod.name,
            "container": pod.container,
            "simulated": "true",
        }
        labels = target | {"engine": "0", "model_name": MODEL}
        self._add("up", target, times, 1)
        self._add(
            "vllm:cache_config_info",
            target | {"engine": "0", "block_size": "16", "cache_dtype": "auto"},
            times,
            1,
        )
        batch = self._batch[times.astype(int)].round()
        self._add("vllm:num_requests_running", labels, times, batch)
        self._add("vllm:num_requests_waiting", labels, times, 0)
        self._add("vllm:kv_cache_usage_perc", labels, times, (batch / 600).round(4))

        def count(rates):
            return self._total(rates, times, ready_seconds).round()

        finished = np.append(np.zeros(4), self._arrivals)[: len(self._seconds)]
        gaps = self._request_rate * _OUTPUT_TOKENS
        self._add("vllm:generation_tokens_total", labels, times, count(gaps + self._arrivals))
        self._add("vllm:prompt_tokens_total", labels, times, count(self._arrivals * _PROMPT_TOKENS))
        self._add("vllm:prefix_cache_queries_total", labels, times, count(self._arrivals * _PROMPT_TOKENS))
        self._add("vllm:prefix_cache_hits_total", labels, times, count(self._arrivals * _PROMPT_TOKENS // 5))
        self._add("vllm:num_preemptions_total", labels, times, 0)
        for reason, rates in (("stop", finished), ("abort", 0 * finished), ("error", 0 * finished)):
            self._add("vllm:request_success_total", labels | {"finished_reason": reason}, times, count(rates))

        prefill_seconds = self._slowdown * _PREFILL_SECONDS + self._gap_seconds
        queue_seconds = self._gap_seconds / 2
        ttft_seconds = queue_seconds + prefill_seconds
        histograms = {
            "inter_token_latency": (gaps, self._gap_seconds, _GAP_EDGES, 0.12),
            "time_to_first_token": (self._arrivals, ttft_seconds, _TTFT_EDGES, 0.2),
            "request_time_per_output_token": (finished, self._gap_seconds, _GAP_EDGES, 0.04),
            "e2e_request_latency": (
                finished,
                ttft_seconds + _OUTPUT_TOKENS * self._gap_seconds,
                _REQUEST_EDGES,
                0.2,
            ),
            "request_queue_time": (finished, queue_seconds, (), 0),
            "request_prefill_time": (finished, prefill_seconds, (), 0),
        }
        for name, (rates, seconds, edges, spread) in histograms.items():
            sums = self._total(rates * seconds, times, ready_seconds)
            self._add(f"vllm:{name}_seconds_sum", labels, times, sums.round(6))
            self._add(f"vllm:{name}_seconds_count", labels, times, count(rates))
            if edges:
                self._add_buckets(
                    f"vllm:{name}_seconds_bucket", labels, times, count(rates), sums, edges, spread
                )

    def _add_buckets(self, name, labels, times, counts, sums, edges, spread):
        """Draws each interval's durations from a log-logistic distribution with that interval's mean."""
        new_counts = np.diff(counts, prepend=0).astype(np.int64)
        means = np.maximum(np.diff(sums, prepend=0), 1e-9) / np.maximum(new_counts, 1)
        medians = means * np.sinc(spread)
        below_edges = (1 + np.tanh(np.log(np.array(edges) / medians[:, None]) / spread / 2)) / 2
        bucket_counts = self._random.multinomial(new_counts, np.diff(below_edges, prepend=0, append=1))
        totals = bucket_counts.cumsum(axis=0).cumsum(axis=1)
        for edge, column in zip([*(repr(float(edge)) for edge in edges), "+Inf"], totals.T, strict=True):
            self._add(name, labels | {"le": edge}, times, column)

    def _add_other_pod(self, pod, cores):
        is_running = (self._seconds >= pod.start_seconds) & (self._seconds < pod.end_seconds)
        used_cores = cores * self._draw_noise(0.1) * is_running
        self._add_pod(pod, used_cores, 0.01 * is_running, None)
        return used_cores

    def _add_pod(self, pod, cores, wait_ratio, throttled_ratio):
        """Adds a pod's series from kube-state-metrics and cAdvisor. With no throttling, it has no limit."""
        uid = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._cluster.cluster} {self._name} {pod}"))
        times = self._kube_state_times
        times = times[(times >= pod.start_seconds) & (times < pod.end_seconds)]
        target = {"job": "kube-state-metrics", "instance": "10.244.200.5:8080", "endpoint": "http"}
        target |= {
            "service": "kps-kube-state-metrics",
            "container": "kube-state-metrics",
            "namespace": pod.namespace,
        }
        labels = target | {"pod": pod.name, "uid": uid}
        owner_kind, owner_name = pod.owner
        info = {
            "node": self._name,
            "host_ip": self._ip,
            "pod_ip": pod.ip,
            "host_network": str(pod.ip == self._ip).lower(),
        }
        self._add(
            "kube_pod_info",
            labels | info | {"created_by_kind": owner_kind, "created_by_name": owner_name},
            times,
            1,
        )
        labels |= {"container": pod.container}
        images = {"image": f"docker.io/{pod.image}", "image_spec": pod.image}
        self._add("kube_pod_container_info", labels | images, times, 1)
        self._add("kube_pod_container_status_restarts_total", labels, times, 0)
        if pod.namespace == NAMESPACE and self._is_first_with(pod.image):
            owner = {
                "replicaset": owner_name,
                "owner_kind": "Deployment",
                "owner_name": owner_name.rpartition("-")[0],
            }
            self._add("kube_replicaset_owner", target | owner, self._kube_state_times, 1)

        kubelet = {
            "job": "kubelet",
            "instance": f"{self._ip}:10250",
            "node": self._name,
            "endpoint": "https-metrics",
        }
        kubelet |= {"service": "kps-kubelet", "metrics_path": "/metrics/cadvisor"}
        cgroup = (
            f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid.replace('-', '_')}.slice"
        )
        whole_pod = kubelet | {"namespace": pod.namespace, "pod": pod.name, "id": cgroup}

        def label_container(image):
            container_id = hashlib.sha256(f"{uid} {image}".encode()).hexdigest()
            return whole_pod | {
                "id": f"{cgroup}/cri-containerd-{container_id}.scope",
                "name": container_id,
                "image": image,
            }

        container = label_container(f"docker.io/{pod.image}") | {"container": pod.container}
        pause = label_container("registry.k8s.io/pause:3.10")
        for labels, share in ((container, 1), (whole_pod, 1), (pause, 0)):
            # cAdvisor reads each cgroup at uneven times of its own, and puts those on its samples.
            times = pod.start_seconds + self._random.uniform(
                10, 20, self._cluster.seconds // 10
            ).cumsum().round(3)
            times = times[times < pod.end_seconds]
            counters = {"container_cpu_usage_seconds_total": cores * share}
            if self._cluster.container_pressure and share:
                counters["container_pressure_cpu_waiting_seconds_total"] = wait_ratio
            if throttled_ratio is not None and share:
                counters["container_cpu_cfs_periods_total"] = np.full(len(cores), 10)
                counters["container_cpu_cfs_throttled_periods_total"] = np.minimum(25 * throttled_ratio, 10)
            for name, rates in counters.items():
                totals = self._total(rates, times, pod.start_seconds).round(0 if "periods" in name else 6)
                self._add(name, labels | ({"cpu": "total"} if "usage" in name else {}), times, totals)

    def _is_first_with(self, image):
        """Whether no earlier replica of its deployment has had this image, and so listed its ReplicaSet."""
        earlier = range(self._replica - self._replica % self._cluster.replicas_per_deployment, self._replica)
        rolled_out = {event.replica for event in self._cluster.events if event.kind == "rollout"}
        return not earlier if image == OLD_IMAGE else rolled_out.isdisjoint(earlier)

    def _add_host(self, cores, wait_ratio):
        times = self._draw_times(30)
        labels = {"job": "node-exporter", "instance": f"{self._ip}:9100", "endpoint": "http-metrics"}
        labels |= {
            "namespace": "monitoring",
            "service": "kps-prometheus-node-exporter",
            "container": "node-exporter",
        }
        labels["pod"] = f"kps-prometheus-node-exporter-{_make_letters(self._ip, 5)}"
        self._add("node_uname_info", labels | {"nodename": self._name, "sysname": "Linux"}, times, 1)
        busy_ratio = np.minimum(cores / self._cluster.cpus, 0.999)
        ratios = {
            "idle": 0.999 - busy_ratio,
            "iowait": 0.001,
            "system": 0.1 * busy_ratio,
            "user": 0.9 * busy_ratio,
        }
        for mode in _CPU_MODES:
            totals = 50_000 + self._total(np.broadcast_to(ratios.get(mode, 0), cores.shape), times).round(2)
            for cpu in range(self._cluster.cpus):
                self._add("node_cpu_seconds_total", labels | {"cpu": str(cpu), "mode": mode}, times, totals)
        rates = {
            "pressure_cpu_waiting_seconds": np.minimum(1.5 * wait_ratio, 1),
            "pressure_io_waiting_seconds": 0.001 * self._draw_noise(0.3),
            "pressure_memory_waiting_seconds": 0 * cores,
        }
        for name, rate in rates.items():
            self._add(f"node_{name}_total", labels, times, self._total(rate, times).round(6))
        disk_rates = {"read_bytes": 1e5, "written_bytes": 1e6, "reads_completed": 10, "writes_completed": 40}
        for name, rate in (disk_rates | {"read_time_seconds": 0.002, "write_time_seconds": 0.008}).items():
            self._add(
                f"node_disk_{name}_total", labels | {"device": "nvme0n1"}, times, (rate * times).round(4)
            )

    def _add_gpu(self, engine_pods):
        clock_ratio = 1 / self._get_factor("gpu_throttling")
        neighbor_ratio = 1 - 1 / self._get_factor("gpu_neighbor")
        cpu_factor = self._get_factor("cpu_neighbor") * self._get_factor("cpu_quota")
        steps = (self._batch > 0) / self._gap_seconds
        own_ratio = (self._batch > 0) * 0.9 * (1 - neighbor_ratio) / cpu_factor
        busy_ratio = np.minimum(own_ratio + neighbor_ratio, 1)
        fields = {
            "DEV_SM_CLOCK": (1980 * clock_ratio, 0),
            "DEV_GPU_TEMP": (np.where(clock_ratio < 1, 88, 45 + 20 * busy_ratio), 0),
            "DEV_POWER_USAGE": ((90 + 380 * busy_ratio * clock_ratio) * self._draw_noise(0.03), 3),
            "DEV_GPU_UTIL": (100 * busy_ratio, 0),
            "DEV_FB_USED": (66_000 * self._is_serving + 8_000 * (neighbor_ratio > 0), 0),
            "DEV_XID_ERRORS": (0 * busy_ratio, 0),
            "DEV_PCIE_REPLAY_COUNTER": (0 * busy_ratio, 0),
            "PROF_GR_ENGINE_ACTIVE": (busy_ratio, 6),
            "PROF_DRAM_ACTIVE": (steps * (0.008 + 0.00004 * self._batch) + 0.7 * neighbor_ratio, 6),
            "PROF_PIPE_TENSOR_ACTIVE": (0.03 * self._request_rate, 6),
            "PROF_PCIE_TX_BYTES": (1e5 * steps * self._draw_noise(0.1), 0),
            "PROF_PCIE_RX_BYTES": (4e5 * steps * self._draw_noise(0.1), 0),
        }
        labels = {"job": "nvidia-dcgm-exporter", "service": "nvidia-dcgm-exporter", "endpoint": "gpu-metrics"}
        labels |= {
            "instance": f"10.244.{self._replica}.3:9400",
            "namespace": "gpu-operator",
            "container": "nvidia-dcgm-exporter",
        }
        labels |= {"pod": f"nvidia-dcgm-exporter-{_make_letters(self._name, 5)}", "Hostname": self._name}
        labels |= {"gpu": "0", "device": "nvidia0", "modelName": "NVIDIA H100 80GB HBM3"}
        labels["UUID"] = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self._cluster.cluster} {self._name}')}"
        labels["DCGM_FI_DRIVER_VERSION"] = "580.105.08"
        # The exporter refreshes its values every 30 s, and gives each pod of a shared GPU a copy of them.
        offset_seconds = self._random.uniform(0, 30)
        refreshes = (self._dcgm_times - offset_seconds) // 30 * 30 + offset_seconds
        times = self._dcgm_times[refreshes >= 30]
        refreshes = refreshes[refreshes >= 30]
        holders = [*engine_pods, *(pod for pod, _ in self._list_other_pods() if pod.name == GPU_NEIGHBOR_POD)]
        for name, (values, decimals) in fields.items():
            if name.startswith("PROF_"):
                readings = (self._total(values, refreshes) - self._total(values, refreshes - 30)) / 30
            else:
                readings = values[refreshes.astype(int)]
            for pod in holders:
                is_held = (refreshes >= pod.start_seconds) & (refreshes < pod.end_seconds)
                held_by = {
                    "exported_namespace": pod.namespace,
                    "exported_pod": pod.name,
                    "exported_container": pod.container,
                }
                self._add(
                    f"DCGM_FI_{name}", labels | held_by, times[is_held], readings[is_held].round(decimals)
                )
