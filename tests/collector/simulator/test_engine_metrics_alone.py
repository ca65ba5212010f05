"""The simulator's metrics, as the agent or a Prometheus has them, agree with its spans."""

from dataclasses import replace

import numpy as np
import pytest

from tailgauge.readers.sample_batches import SampleBatchReader
from tailgauge.simulator.conditions import HEALTHY, Conditions
from tailgauge.simulator.demo_fleet import CHAT, LLAMA_8B
from tailgauge.simulator.node import SimulatedNode
from tailgauge.simulator.spec import EngineRestart, NodeSpec, ScrapeSpec
from tailgauge_agent.shared.otlp.messages import read_scalar_attributes
from tailgauge_agent.shared.protocol import BUCKET_METRICS, parse_edges

START = 1_790_000_000
SPEC = NodeSpec("gpu-1", "chat", LLAMA_8B, CHAT, lambda now: HEALTHY)


def simulate(seconds, **spec_fields):
    """Returns the attributes of the node's spans, and its series as the collector reads them."""
    export, batch = SimulatedNode(replace(SPEC, **spec_fields), START).advance(START + seconds)
    reader = SampleBatchReader()
    reader.read(batch)
    assert not reader.skips
    assert not reader.impossible_fields
    spans = [
        read_scalar_attributes(span.attributes)
        for resource in export.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    return spans, reader.build_series()


def select(all_series, scope, **labels):
    return [
        series
        for series in all_series
        if series.key.scope == scope and labels.items() <= series.labels.items()
    ]


def integrate(series, rate):
    return series.samples.values[rate] @ series.samples.interval_ms / 1000


def test_the_histograms_count_what_the_spans_show():
    spans, all_series = simulate(60, engine_histograms=True)

    [e2e] = select(all_series, "latency", metric="e2e")
    [engine] = select(all_series, "engine")
    seconds = [span["gen_ai.latency.e2e"] for span in spans]
    expected, _ = np.histogram(seconds, [0, *parse_edges(e2e.labels["edges_seconds"]), np.inf])
    counts = [np.nansum(e2e.samples.values.get(name, 0)) for name in BUCKET_METRICS[: len(expected)]]
    assert counts == expected.tolist()
    assert e2e.samples.values["sum_seconds"].sum() == pytest.approx(sum(seconds))
    assert integrate(engine, "requests_succeeded_per_second") == len(spans) > 100
    queue_seconds = sum(span["gen_ai.latency.time_in_queue"] for span in spans)
    assert integrate(engine, "queue_seconds_per_second") == pytest.approx(queue_seconds, abs=1e-3)


@pytest.mark.parametrize("scrapes", [ScrapeSpec(15), ScrapeSpec(15, missed_ratio=0.4), ScrapeSpec(60)])
def test_a_prometheus_has_the_instant_of_a_gauge_and_all_of_a_counter(scrapes):
    _, fine_series = simulate(130, traced=False)
    spans, coarse_series = simulate(130, prometheus=scrapes)

    [fine], [coarse] = select(fine_series, "engine"), select(coarse_series, "engine", origin="prometheus")
    fine = fine.clip_to(coarse.time_range)
    at_scrapes = fine.samples[np.isin(fine.samples.time_unix_ms, coarse.samples.time_unix_ms)]
    assert not spans
    assert coarse.samples.interval_ms.min() >= scrapes.interval_seconds * 1000
    assert (coarse.samples.interval_ms.max() > scrapes.interval_seconds * 1000) == bool(scrapes.missed_ratio)
    assert (
        coarse.samples.values["requests_running"].tolist() == at_scrapes.values["requests_running"].tolist()
    )
    assert integrate(coarse, "requests_decoding") == pytest.approx(integrate(fine, "requests_decoding"))


def test_the_exporters_know_pods_but_no_wait_for_a_cpu_and_no_gpus_users():
    fault = Conditions(cpu_share_lost=0.4, gpu_share_lost=0.3)

    _, all_series = simulate(100, prometheus=ScrapeSpec(15), conditions=lambda now: fault)

    processes = select(all_series, "process")
    [gpu] = select(all_series, "gpu", deployment="chat")
    assert {process.labels["name"] for process in processes} == {"vllm", "log-compactor", "embedder"}
    assert {name for process in processes for name in process.samples.values} == {
        "cpu_cores",
        "cpu_throttled_ratio",
    }
    assert set(np.diff(gpu.samples.time_unix_ms)) == {30_000}
    assert "clock_event_reasons" not in gpu.samples.values
    assert len({series.samples.time_unix_ms[0] % 15_000 for series in all_series}) > 2


def test_no_scrape_covers_a_restart():
    restart = EngineRestart(START + 50, down_seconds=20, config="new", pod="chat-1")

    _, all_series = simulate(130, prometheus=ScrapeSpec(15), pod="chat-0", restarts=(restart,))

    before, after = select(all_series, "engine")
    assert (before.labels["pod"], after.labels["pod"], after.labels["config"]) == ("chat-0", "chat-1", "new")
    assert before.time_range.end_us <= (START + 50) * 10**6
    assert after.time_range.start_us >= (START + 70) * 10**6
