"""Tests the joins of engines to the exporters of their pods, nodes and GPUs."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.telemetry.samples import merge_series
from tailgauge.readers.prometheus.exporters import EngineTarget, ExporterJoiner
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge_agent.sources.gpu.dcgm import DCGM_METRIC_NAMES, DcgmReader
from tailgauge_agent.sources.prometheus import MetricsPageParser, ScrapedSample
from tests.support import cluster as simulated
from tests.support.cluster import Cluster, Event
from tests.support.prerequisites import find_outside_data
from tests.support.prometheus import load_reply, running_prometheus

START_MS = simulated.START_SECONDS * 1000
END_MS = START_MS + 600_000
TIMES_MS = np.arange(START_MS + 15_000, END_MS + 1, 15_000)
STEPS = np.arange(len(TIMES_MS))
FLEET = Cluster(
    replicas=2,
    seconds=1800,
    cpus=4,
    events=(
        Event("cpu_neighbor", 0, 300, 600),
        Event("cpu_quota", 0, 900, 1080),
        Event("gpu_neighbor", 1, 300, 600),
        Event("rollout", 1, 1200),
    ),
)


def raw(name, values=1, when=slice(None), **labels):
    return RawSeries(
        name, labels, TIMES_MS[when], np.broadcast_to(values, TIMES_MS.shape).astype(float)[when]
    )


def counter(name, per_second, when=slice(None), **labels):
    return raw(name, 1000 + 15 * per_second * STEPS, when, **labels)


def engine(start_ms=START_MS, end_ms=END_MS, **labels):
    return EngineTarget(labels, "vllm", "llama", start_ms, end_ms)


def pod_engine(pod="chat-0", instance="10.1.0.5:8000", **labels):
    return engine(namespace="llm", pod=pod, instance=instance, **labels)


def pod_info(pod="chat-0", when=slice(None), **labels):
    defaults = {"namespace": "llm", "node": "n1", "uid": "u1", "host_ip": "10.0.0.1", "pod_ip": "10.1.0.5"}
    return raw("kube_pod_info", 1, when, pod=pod, **defaults | labels)


def container(pod, name, cores, **labels):
    defaults = {"namespace": "llm", "node": "n1", "instance": "10.0.0.1:10250", "image": f"{name}:1"}
    defaults["id"] = f"/kubepods/{pod}/{name}"
    return counter("container_cpu_usage_seconds_total", cores, pod=pod, container=name, **defaults | labels)


def gpu(index=0, memory_mib=60_000, when=slice(None), **labels):
    labels = {"gpu": str(index), "UUID": f"GPU-{index}"} | labels
    return [
        raw("DCGM_FI_DEV_FB_USED", memory_mib, when, **labels),
        raw("DCGM_FI_DEV_POWER_USAGE", 300 + STEPS, when, **labels),
    ]


def node_exporter(nodename, pressure=0.1, **labels):
    return [
        raw("node_uname_info", nodename=nodename, **labels),
        counter("node_pressure_cpu_waiting_seconds_total", pressure, **labels),
    ]


def join(targets, series, start_ms=START_MS, end_ms=END_MS):
    joiner = ExporterJoiner()
    return joiner.join(targets, series, start_ms, end_ms), " ".join(joiner.describe())


def select(page, scope, **labels):
    return [
        series
        for series in page.series
        if series.key.scope == scope
        and all(series.labels.get(name) == value for name, value in labels.items())
    ]


def mean(series, metric, start_seconds=0, end_seconds=math.inf):
    seconds = (series.samples.time_unix_ms - START_MS) / 1000
    return np.nanmean(series.samples.values[metric][(seconds > start_seconds) & (seconds <= end_seconds)])


def list_targets(all_series, start_ms=0, end_ms=2**62):
    running = (
        series.clip_to(start_ms, end_ms) for series in all_series if series.name.endswith("requests_running")
    )
    return [
        EngineTarget(
            series.labels, "vllm", "llama", int(series.time_unix_ms[0]), int(series.time_unix_ms[-1])
        )
        for series in running
        if len(series.values)
    ]


@pytest.fixture(scope="module")
def fleet():
    return FLEET.build_series()


@pytest.fixture(scope="module")
def joined_fleet(fleet):
    return join(list_targets(fleet), fleet, FLEET.start_ms, FLEET.end_ms)


def test_each_engine_gets_its_node_workload_and_image(joined_fleet):
    page, account = joined_fleet
    assert [
        (each.node, each.image, each.workload, each.labels["deployment"]) for [each] in page.placements
    ] == [
        ("gpu-00", simulated.OLD_IMAGE, "Deployment llm/chat", "llm/chat"),
        ("gpu-01", simulated.OLD_IMAGE, "Deployment llm/chat", "llm/chat"),
        ("gpu-01", simulated.NEW_IMAGE, "Deployment llm/chat", "llm/chat"),
    ]
    assert all(
        series.labels["origin"] == "prometheus" and series.labels["simulated"] for series in page.series
    )
    assert "kube-state-metrics" in account
    assert "Not found" not in account


def test_a_neighbor_counts_once_and_only_while_it_is_busy(joined_fleet):
    page, _ = joined_fleet
    [neighbor] = [
        each for each in select(page, "process", deployment=None) if "cpu_cores" in each.samples.values
    ]
    assert (neighbor.key.node, neighbor.labels["name"]) == ("gpu-00", "reindex")
    assert neighbor.labels["pod"] == simulated.CPU_NEIGHBOR_POD
    assert mean(neighbor, "cpu_cores") == pytest.approx(3, rel=0.03)


def test_throttling_by_its_own_quota_is_kept_apart_from_the_wait_for_a_neighbor(joined_fleet):
    page, _ = joined_fleet
    [own] = [each for each in select(page, "process", name="vllm", gpu=None) if each.key.node == "gpu-00"]
    assert mean(own, "runqueue_wait_ratio", 330, 600) == pytest.approx(1 / 3, abs=0.01)
    assert mean(own, "cpu_throttled_ratio", 330, 600) == 0
    # Five periods in six were throttled, but the container waited for only a third of the time.
    assert mean(own, "cpu_throttled_ratio", 930, 1080) == pytest.approx(1 / 3, abs=0.01)


def test_the_pressure_of_the_node_is_not_the_wait_of_the_engine():
    series = replace(FLEET, replicas=1, container_pressure=False).build_series()
    page, _ = join(list_targets(series), series, FLEET.start_ms, FLEET.end_ms)
    [host] = select(page, "host", cpus="4", processes_visible="true")
    assert mean(host, "cpu_pressure_ratio", 330, 600) == pytest.approx(0.5, abs=0.02)
    assert not any("runqueue_wait_ratio" in series.samples.values for series in page.series)


def test_a_shared_gpu_shows_who_held_it_but_gives_no_pod_the_copied_values(joined_fleet):
    page, _ = joined_fleet
    [shared] = [each for each in select(page, "gpu") if each.key.node == "gpu-01"]
    assert mean(shared, "gpu_memory_bytes", 360, 600) == 74_000 * 2**20
    assert mean(shared, "gpu_busy_time_ratio", 360, 600) == pytest.approx(0.93, abs=0.01)
    assert set(shared.samples.interval_ms) == {30_000}
    [other] = select(page, "process", pod=simulated.GPU_NEIGHBOR_POD)
    assert other.key.gpu == shared.key.id
    assert not other.samples.values
    assert other.time_range.length_us == pytest.approx(300e6, abs=30e6)


def test_a_real_prometheus_gives_in_any_pages_what_the_raw_series_give(fleet, joined_fleet, tmp_path):
    whole = {series.key._replace(node=f"eu/{series.key.node}"): series for series in joined_fleet[0].series}
    # Another cluster has the same names and addresses, and a busier node.
    elsewhere = replace(FLEET, replicas=1, cluster="us", events=(Event("harmless_job", 0, 0, 1800),))
    here = [replace(series, labels={**series.labels, "cluster": "eu"}) for series in fleet]
    parts = []
    joiner = ExporterJoiner()
    with (
        running_prometheus(tmp_path, [*here, *elsewhere.build_series()]) as url,
        PrometheusClient(PrometheusSource(url)) as client,
    ):
        for start_ms in range(FLEET.start_ms, FLEET.end_ms, 450_000):
            end_ms = start_ms + 450_000
            targets = list_targets(here, start_ms, end_ms)
            parts += joiner.join(
                targets, joiner.fetch(targets, client, start_ms, end_ms), start_ms, end_ms
            ).series
    paged = {series.key: series for series in merge_series(parts)}
    assert paged.keys() == whole.keys()
    assert sum(len(part.samples) for part in parts) == sum(len(series.samples) for series in paged.values())
    for key, series in paged.items():
        assert series.samples.time_unix_ms.tolist() == whole[key].samples.time_unix_ms.tolist()
        for metric, values in whole[key].samples.values.items():
            if metric == "cpu_busy_ratio":  # The server gives it for each minute.
                assert mean(series, metric, 420, 540) == pytest.approx(
                    mean(whole[key], metric, 420, 540), abs=0.01
                )
            elif metric != "cpu_steal_ratio":
                np.testing.assert_allclose(series.samples.values[metric], values, rtol=1e-5)
        if key.scope == "host":
            assert series.labels["cpus"] == "4"
            assert mean(series, "disk_io_seconds") == pytest.approx(0.0002, rel=0.01)
            assert mean(series, "disk_write_bytes_per_second") == pytest.approx(1e6)


def test_a_real_node_exporter_is_joined_by_the_label_node():
    series = load_reply()
    page, account = join(list_targets(series), series, 0, 2**62)
    [host] = page.series
    assert (host.key.node, host.labels["cpus"], host.labels["processes_visible"]) == (
        "cpu-node",
        "2",
        "false",
    )
    assert np.nanmax(host.samples.values["cpu_busy_ratio"]) > 0.9
    assert page.placements[0][0].labels == {"deployment": "llama", "replica": "cpu-node:27000"}
    assert "kube-state-metrics" not in account


@pytest.mark.parametrize(
    "labels",
    [
        {"instance": "10.0.0.1:9100"},
        {"instance": "n1"},
        {"instance": "n1:9100"},
        {"instance": "10.9.9.9:9100", "kubernetes_node": "n1"},
    ],
)
def test_node_exporter_is_found_by_its_address_or_by_a_label(labels):
    others = node_exporter("n2", 0.9, instance="10.0.0.10:9100")
    page, _ = join([pod_engine()], [pod_info(), *node_exporter("any", **labels), *others])
    [host] = page.series
    assert mean(host, "cpu_pressure_ratio") == pytest.approx(0.1)


def test_a_host_name_joins_only_if_one_machine_has_it():
    info = pod_info(node="n1.ec2.internal")
    assert join([pod_engine()], [info, *node_exporter("n1", instance="a:9100")])[0].series
    clones = [*node_exporter("n1", instance="a:9100"), *node_exporter("n1", instance="b:9100")]
    page, account = join([pod_engine()], [info, *clones])
    assert not page.series
    assert "Left out: node_exporter for chat-0, as several clusters or machines fit" in account


def test_two_scrapers_of_one_exporter_count_once():
    first, second = (node_exporter("n1", instance="n1:9100", prometheus_replica=name) for name in "ab")
    later = [replace(series, time_unix_ms=series.time_unix_ms + 4000) for series in second]
    page, _ = join([pod_engine()], [pod_info(), *first, *later])
    [host] = page.series
    assert set(host.samples.interval_ms) == {15_000}


def test_a_counter_that_resets_or_pauses_for_long_gives_no_value():
    totals = np.where(STEPS < 5, 1000 + STEPS, STEPS)
    is_scraped = (STEPS < 10) | (STEPS > 35)
    pressure = raw("node_pressure_cpu_waiting_seconds_total", totals, is_scraped, instance="n1:9100")
    [host] = join([pod_engine()], [pod_info(), pressure])[0].series
    assert len(host.samples) == 12
    assert np.isnan(host.samples.values["cpu_pressure_ratio"]).tolist() == [step == 4 for step in range(12)]


def test_an_engine_without_a_cluster_label_is_joined_to_no_cluster_if_two_fit():
    series = [pod_info(cluster="eu"), pod_info(cluster="us", node="n2", uid="u2")]
    page, account = join([pod_engine()], series)
    assert "pod_uid" not in page.placements[0][0].labels
    assert "Left out: kube-state-metrics" in account


def test_two_clusters_with_the_same_names_stay_apart():
    series = [
        member
        for name, pressure in (("eu", 0.1), ("us", 0.5))
        for member in (
            pod_info(cluster=name),
            *node_exporter("n1", pressure, instance="n1:9100", cluster=name),
        )
    ]
    page, _ = join([pod_engine(cluster="us"), pod_engine(cluster="eu")], series)
    assert [(each.node, each.labels["deployment"]) for [each] in page.placements] == [
        ("us/n1", "us/llm/chat"),
        ("eu/n1", "eu/llm/chat"),
    ]
    pressures = {host.key.node: round(float(mean(host, "cpu_pressure_ratio")), 3) for host in page.series}
    assert pressures == {"eu/n1": 0.1, "us/n1": 0.5}
    alone, _ = join([pod_engine(cluster="us")], series)
    assert alone.placements == page.placements[:1]


def test_each_prometheus_has_its_own_localhost():
    series = [
        *node_exporter("alpha", 0.1, instance="127.0.0.1:9100", region="eu"),
        *node_exporter("beta", 0.5, instance="localhost:9100", region="us"),
    ]
    page, _ = join([engine(instance="localhost:8000", region=name) for name in ("eu", "us", "ap")], series)
    assert [each.node for [each] in page.placements] == ["alpha", "beta", "ap/localhost"]
    assert [host.key.node for host in page.series] == ["alpha", "beta"]
    assert not join([engine(instance="localhost:8000")], series)[0].series


def test_a_pod_is_found_by_its_address_unless_two_pods_claim_it():
    page, _ = join([engine(instance="10.1.0.5:8000")], [pod_info()])
    assert page.placements[0][0].labels["replica"] == "chat-0"
    page, _ = join([engine(instance="10.1.0.5:8000")], [pod_info(), pod_info("finished-job", uid="u2")])
    assert page.placements[0][0].labels["replica"] == "10.1.0.5:8000"


def test_a_stateful_pod_that_moves_takes_each_node_and_gpu_for_its_own_time():
    early, late = slice(0, 15), slice(25, None)
    holder = {"exported_namespace": "llm", "exported_pod": "chat-0"}
    series = [
        pod_info(when=early),
        pod_info(when=late, node="n2", uid="u2", pod_ip="10.1.0.6"),
        *gpu(0, when=early, **holder),
        *gpu(1, when=late, **holder),
    ]
    page, _ = join([pod_engine(instance="chat-0")], series)
    assert [(each.node, each.start_ms) for each in page.placements[0]] == [("n1", 0), ("n2", TIMES_MS[25])]
    assert [(each.key.node, each.key.id) for each in select(page, "gpu")] == [
        ("n1", "GPU-0"),
        ("n2", "GPU-1"),
    ]


def test_an_image_that_changes_in_place_and_restarts_are_reported():
    labels = {"namespace": "llm", "pod": "chat-0", "uid": "u1", "container": "server"}
    series = [
        pod_info(created_by_kind="StatefulSet", created_by_name="chat"),
        raw("kube_pod_container_info", 1, slice(0, 20), image="docker.io/acme/serve:1", **labels),
        raw(
            "kube_pod_container_info",
            1,
            slice(20, None),
            image="sha256:1f",
            image_spec="acme/serve:2",
            **labels,
        ),
        raw("kube_pod_container_status_restarts_total", 3 + (STEPS >= 20) + (STEPS >= 30), **labels),
    ]
    page, account = join([pod_engine()], series)
    assert [each.image for each in page.placements[0]] == ["acme/serve:1", "acme/serve:2"]
    assert page.placements[0][0].restarts_ms == (TIMES_MS[20], TIMES_MS[30])
    assert "Kubernetes restarted chat-0 of StatefulSet llm/chat (2 times)." in account


def test_an_engine_keeps_its_identity_while_kube_state_metrics_is_down():
    joiner = ExporterJoiner()
    before = joiner.join([pod_engine()], [pod_info()], START_MS, END_MS)
    assert joiner.join([pod_engine()], [], END_MS, END_MS + 60_000).placements == before.placements


def test_the_workers_of_a_leader_worker_set_belong_to_their_leader():
    series = [
        pod_info(created_by_kind="StatefulSet", created_by_name="chat"),
        pod_info(
            "chat-0-1",
            node="n2",
            uid="u2",
            pod_ip="10.1.0.6",
            created_by_kind="StatefulSet",
            created_by_name="chat-0",
        ),
        container("chat-0-1", "worker", 4, node="n2", instance="10.0.0.2:10250"),
    ]
    page, _ = join([pod_engine()], series)
    [[placement]] = page.placements
    assert (placement.workload, placement.labels["nodes"]) == ("LeaderWorkerSet llm/chat", "2")
    [worker] = select(page, "process", replica="chat-0", remote_worker="true")
    assert worker.key.node == "n2"


def test_without_kube_state_metrics_cadvisor_gives_the_node_and_the_image():
    page, _ = join([pod_engine()], [container("chat-0", "vllm", 2, node="", instance="n7")])
    assert (page.placements[0][0].node, page.placements[0][0].image) == ("n7", "vllm:1")


@pytest.mark.parametrize(("hostname", "node"), [("n3", "n3"), ("nvidia-dcgm-exporter-x2k4p", "chat-0")])
def test_the_host_name_of_dcgm_exporter_is_the_node_unless_it_is_its_pod(hostname, node):
    page, _ = join([pod_engine()], gpu(Hostname=hostname, namespace="llm", pod="chat-0"))
    assert [each.key.node for each in select(page, "gpu")] == [node]


def test_a_proxy_that_owns_the_scraped_port_is_not_taken_for_the_engine():
    series = [container("chat-0", "gateway", 0.5), container("chat-0", "vllm", 2)]
    page, _ = join([pod_engine(container="gateway")], series)
    assert [each.labels["name"] for each in select(page, "process", replica="chat-0")] == ["vllm"]


def test_no_container_of_its_pod_is_a_neighbor_if_it_is_unknown_which_is_the_engine():
    page, _ = join(
        [pod_engine(container="front")], [container("chat-0", "front", 1), container("chat-0", "back", 2)]
    )
    assert len(select(page, "process", replica="chat-0")) == len(page.series) == 2


def test_containers_on_other_nodes_and_repeats_of_the_kubelet_are_no_neighbors():
    series = [
        container("chat-0", "vllm", 2),
        container("chat-0", "vllm", 2, id="", image="", metrics_path="/metrics/resource"),
        container("chat-0", "POD", 1),
        container("far", "trainer", 8, node="n2", instance="10.0.0.2:10250"),
    ]
    [own] = join([pod_engine()], series)[0].series
    assert mean(own, "cpu_cores") == pytest.approx(2)


def test_repeats_of_a_reading_of_cadvisor_are_not_pauses():
    usage = replace(container("chat-0", "vllm", 2), values=60.0 * (STEPS // 2))
    [own] = join([pod_engine()], [usage])[0].series
    assert set(own.samples.values["cpu_cores"]) == {2}


def test_throttling_is_zero_only_where_a_quota_would_have_been_seen():
    usage = container("chat-0", "vllm", 2)
    [own] = join([pod_engine()], [usage])[0].series
    assert own.labels["cpu_quota_visible"] == "false"
    assert "cpu_throttled_ratio" not in own.samples.values

    of_other_pod = counter("container_cpu_cfs_throttled_periods_total", 5, pod="dns", container="dns")
    [own] = join([pod_engine()], [usage, of_other_pod])[0].series
    assert mean(own, "cpu_throttled_ratio") == 0

    whole_pod = {"namespace": "llm", "pod": "chat-0", "instance": "10.0.0.1:10250"}
    quota = [
        counter(f"container_cpu_cfs_{name}_total", rate, **whole_pod)
        for name, rate in (("periods", 10), ("throttled_periods", 2))
    ]
    [own] = join([pod_engine()], [usage, *quota])[0].series
    assert mean(own, "cpu_throttled_ratio") == pytest.approx(0.2)


def test_in_docker_others_are_neighbors_only_once_the_engine_is_known():
    def docker(name, image, cpu):
        labels = {"instance": "box:8080", "id": f"/docker/{name}", "image": image, "cpu": cpu}
        return replace(counter("container_cpu_usage_seconds_total", 1), labels=labels | {"name": name})

    trainer = [docker("trainer", "pytorch", "cpu00"), docker("trainer", "pytorch", "cpu01")]
    page, _ = join([engine(instance="box:8000")], [docker("llm", "vllm/vllm-openai", "total"), *trainer])
    uses = [
        (each.labels["name"], each.labels.get("replica"), mean(each, "cpu_cores")) for each in page.series
    ]
    assert uses == [("llm", "box:8000", 1), ("trainer", None, 2)]
    page, account = join([engine(instance="box:8000")], [docker("llm", "acme/serve", "total"), *trainer])
    assert not page.series
    assert "which of the machine's containers is the engine's" in account


def test_outside_kubernetes_a_gpu_is_the_engines_if_no_other_is_in_use_or_a_label_says_so():
    def find_gpus(second_memory_mib, **labels):
        series = [*gpu(0, instance="box:9400"), *gpu(1, second_memory_mib, instance="box:9400")]
        page, account = join([engine(instance="box:8000", **labels)], series)
        return [each.key.gpu for each in select(page, "process", replica="box:8000")], account

    assert find_gpus(400)[0] == ["GPU-0"]
    assert find_gpus(60_000, tailgauge_gpus="1")[0] == ["GPU-1"]
    found, account = find_gpus(60_000)
    assert not found
    assert 'tailgauge_gpus="0,1"' in account


def test_the_engines_of_one_ray_pod_stay_apart_and_claim_none_of_its_several_gpus():
    targets = [pod_engine(ReplicaId=name, application=f"app-{name}") for name in ("a1", "b2")]
    holder = {"namespace": "llm", "pod": "chat-0"}
    page, _ = join(targets, [pod_info(), *gpu(0, **holder), *gpu(1, **holder)])
    names = [(each.labels["deployment"], each.labels["replica"]) for [each] in page.placements]
    assert names == [("app-a1", "chat-0/a1"), ("app-b2", "chat-0/b2")]
    assert not page.series


def test_two_jobs_scrape_one_engine_but_two_ports_are_two_engines():
    ports = (8000, 8000, 15020, 8001)
    page, _ = join(
        [pod_engine(instance=f"10.1.0.5:{port}", job=str(job)) for job, port in enumerate(ports)], []
    )
    assert [each.id for [each] in page.placements] == ["llm/chat-0"] * 3 + ["llm/chat-0:8001"]


def test_dcgm_fields_convert_as_they_do_in_the_agent():
    fields = {
        "DEV_GPU_UTIL_RATIO": 60 + STEPS,
        "DEV_SM_CLOCK": np.where(STEPS == 3, 2147483634, 1980),
        "DEV_XID_ERRORS": np.select([STEPS < 5, STEPS < 9], [31, 79], 48),
        "DEV_PCIE_REPLAY_COUNTER": np.where(STEPS < 12, STEPS**2, 0),
        "DEV_THERMAL_VIOLATION": 3e9 * STEPS,
        "PROF_DRAM_ACTIVE": np.where(STEPS < 20, 0.4, 0),
    }
    labels = {"UUID": "GPU-0", "namespace": "llm", "pod": "chat-0"}
    series = [raw(f"DCGM_FI_{name}", values, **labels) for name, values in fields.items()]
    [converted] = select(join([pod_engine()], series)[0], "gpu")
    agent = DcgmReader()
    for step in STEPS:
        page = [
            ScrapedSample(name=each.name, labels=labels, value=each.values[step], key=each.name.encode())
            for each in series
        ]
        [reading] = agent.read(page, 15.0 * step + 15)
        known = {name: values[step] for name, values in converted.samples.values.items() if values[step] >= 0}
        assert known == pytest.approx(reading.values)


def test_a_real_page_of_dcgm_exporter_gives_the_engine_one_gpu_of_eight():
    content = find_outside_data("gpu/dcgm-exporter/h100x8_excerpt.prom").read_bytes()
    series = [
        raw(each.name, each.value, **each.labels)
        for each in MetricsPageParser(DCGM_METRIC_NAMES).parse(content)
    ]
    page, _ = join([engine(namespace="dynamo-workload", pod="vllm-agg-0-vllmdecodeworker-s65j5")], series)
    [own] = select(page, "gpu", index="0", model="NVIDIA H100 80GB HBM3")
    assert len(select(page, "gpu")) == 1
    assert (own.key.node, mean(own, "power_watts")) == ("gpu-node-1", pytest.approx(113.611))


@pytest.mark.parametrize("prefix", ["", "amd_"])
def test_amd_gpus_give_the_same_metrics(prefix):
    labels = {
        "gpu_id": "2",
        "card_model": "102-G30211",
        "hostname": "n1",
        "namespace": "llm",
        "pod": "chat-0",
    }
    series = [
        raw(f"{prefix}gpu_gfx_activity", 80, **labels),
        raw(f"{prefix}gpu_package_power", 600, **labels),
        raw(f"{prefix}gpu_edge_temperature", 0, **labels),
        raw(f"{prefix}gpu_clock", 1700, clock_type="system", **labels),
        raw(f"{prefix}gpu_clock", 2600, clock_type="memory", **labels),
        counter(f"{prefix}gpu_violation_current_accumulated_counter", 1000, **labels),
        counter(f"{prefix}gpu_violation_ppt_residency_accumulated", 250, **labels),
    ]
    [converted] = select(join([pod_engine()], series)[0], "gpu")
    assert {metric: mean(converted, metric) for metric in converted.samples.values} == pytest.approx(
        {"gpu_busy_time_ratio": 0.8, "power_watts": 600, "sm_clock_mhz": 1700, "power_capped_ratio": 0.25}
    )


def test_a_real_prometheus_finds_exporters_under_other_scrape_configs(tmp_path):
    amd = {"gpu_id": "0", "card_model": "MI300X", "hostname": "n1", "namespace": "llm", "pod": "chat-0"}
    unhonored = {"pod": "kube-state-metrics-0", "namespace": "monitoring", "exported_pod": "chat-0"}
    docker = {"instance": "[fd00::1]:8080", "cpu": "total"}
    series = [
        replace(pod_info(), labels={"exported_namespace": "llm", "node": "n1", "uid": "u1"} | unhonored),
        raw("amd_gpu_used_vram", 90_000 + STEPS, **amd),
        raw("amd_gpu_clock", 1700, clock_type="GPU_CLOCK_TYPE_SYSTEM", **amd),
        *node_exporter("box", instance="[fd00::1]:9100"),
        *gpu(instance="[fd00::1]:9400"),
        *(
            replace(
                counter("container_cpu_usage_seconds_total", 2),
                labels=docker | {"name": name, "image": name, "id": name},
            )
            for name in ("vllm", "trainer")
        ),
    ]
    targets = [pod_engine(), engine(instance="[fd00::1]:8000")]
    with running_prometheus(tmp_path, series) as url, PrometheusClient(PrometheusSource(url)) as client:
        fetched = ExporterJoiner().fetch(targets, client, START_MS, END_MS)

    def outline(all_series):
        page, _ = join(targets, all_series)
        return page.placements, {
            each.key: (len(each.samples), set(each.samples.values)) for each in page.series
        }

    assert outline(fetched) == outline(series)
    assert len(outline(fetched)[1]) == 7
