"""Tests which samples count where Prometheus and an agent have read the same node."""

import numpy as np
import pytest

from tailgauge.model.telemetry.origins import merge_origins
from tests.support.payloads import batch, read_batches, series

ENGINE = {"deployment": "chat", "replica": "0", "kind": "vllm"}


def merge(scraped, *watched):
    """Merges a series that Prometheus has for three minutes with some that an agent has from 60 s to 90 s."""
    scope, source_id, labels, values = scraped
    minutes = series(scope, source_id, (60, 120, 180), labels | {"origin": "prometheus"}, **values)
    seconds = [
        series(scope, name, range(61, 91), labels, **values) for scope, name, labels, values in watched
    ]
    batches = (batch(minutes) | {"interval_ms": 60_000}, batch(*seconds))
    return merge_origins([part for samples in batches for part in read_batches(samples).build_series()])


def count_seconds(merged, metric):
    """Returns for how many seconds the metric is known."""
    return merged.samples.interval_ms[~np.isnan(merged.samples.values[metric])].sum() / 1000


def test_a_histogram_that_is_partly_covered_keeps_whole_counts():
    labels = ENGINE | {"metric": "ttft", "edges_seconds": "0.1 1"}

    [merged] = merge(
        ("latency", "scraped", labels, {"sum_seconds": 8, "bucket_0": 1, "bucket_1": 1, "bucket_2": 4}),
        ("latency", "watched", labels, {"sum_seconds": 0}),
    )

    [halved] = np.flatnonzero(merged.samples.interval_ms == 30_000)
    counts = [merged.samples.values[f"bucket_{index}"][halved] for index in range(3)]
    assert (counts, merged.samples.values["sum_seconds"][halved]) == ([0, 1, 2], 4)
    assert count_seconds(merged, "sum_seconds") == 180


def test_a_gpu_keeps_the_counters_that_only_prometheus_has():
    [merged] = merge(
        ("gpu", "GPU-1", {}, {"power_watts": 100, "hbm_bandwidth_ratio": 0.5}),
        ("gpu", "GPU-1", {}, {"power_watts": 300}),
    )

    assert count_seconds(merged, "power_watts") == 180
    assert (merged.samples.values["power_watts"] == 300).sum() == 30
    assert np.count_nonzero(merged.samples.values["hbm_bandwidth_ratio"] == 0.5) == 3


@pytest.mark.parametrize(("processes_visible", "expected_seconds"), [("true", 150), ("false", 180)])
def test_a_pod_is_left_out_only_while_an_agent_sees_the_processes(processes_visible, expected_seconds):
    _, pod = merge(
        ("process", "job", {"pod": "job-0"}, {"cpu_cores": 4}),
        ("host", "host", {"processes_visible": processes_visible}, {"cpu_busy_ratio": 0.5}),
    )

    assert count_seconds(pod, "cpu_cores") == expected_seconds


def test_a_node_of_a_named_cluster_is_the_agents_node_that_runs_the_same_pod():
    def read_node(node, seconds, labels):
        engine = ENGINE | {"pod": "chat-0", "namespace": "llm"} | labels
        entries = (
            series("engine", node, seconds, engine, requests_running=1),
            series("host", "host", seconds, labels, cpu_busy_ratio=0.5),
        )
        return read_batches(batch(*entries, node=node)).build_series()

    scraped = read_node("eu/n1", range(1, 60), {"origin": "prometheus"})

    assert {part.key.node for part in merge_origins(scraped + read_node("n1", range(60, 90), {}))} == {"n1"}
