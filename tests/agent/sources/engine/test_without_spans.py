"""What the agent sends of an engine that has no tracing: its histograms, its outcomes, and a name."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client import Counter as PrometheusCounter

from tailgauge_agent.config import EngineRule
from tailgauge_agent.relay.stamper import SpanStamper
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter, LatencyConverter
from tailgauge_agent.shared.engines.series import ENGINE_SERIES_NAMES, normalize_series_name, split_by_rank
from tailgauge_agent.shared.engines.spec import ABORTED, FAILED, REFUSED, SUCCEEDED
from tailgauge_agent.shared.otlp.messages import read_scalar_attributes
from tailgauge_agent.shared.protocol import MAX_BUCKETS, parse_edges
from tailgauge_agent.sources.engine import endpoints
from tailgauge_agent.sources.prometheus import MetricsPageParser, NoResponseError, PrometheusScraper
from tests.support.payloads import export, span

EDGES_SECONDS = (0.1, 0.5, 1)


class ScrapedEngine:
    """An engine's real prometheus_client metrics, which the agent scrapes on a clock that the test moves."""

    def __init__(self, proc, monkeypatch):
        self.is_responding = True
        self.readings = []
        self._now_seconds = 1_790_000_000
        self._proc = proc
        proc.scan()
        self._sampler = endpoints.EngineMetricsSampler(proc.procfs, proc.engines, 1000, self.readings.append)
        self.reset()
        clock = SimpleNamespace(
            monotonic=lambda: self._now_seconds, time_ns=lambda: self._now_seconds * 10**9
        )
        monkeypatch.setattr(endpoints, "time", clock)
        monkeypatch.setattr(PrometheusScraper, "get", lambda scraper, target: self._respond(target))

    def reset(self):
        registry = self._registry = CollectorRegistry()
        name = "vllm:time_to_first_token_seconds"
        self.ttft = Histogram(name, "", ["model_name"], buckets=EDGES_SECONDS, registry=registry).labels(
            "llama"
        )
        self.ended = PrometheusCounter("vllm:request_success", "", ["finished_reason"], registry=registry)
        self.ended.labels("error")

    def run(self, seconds, ttft_seconds=None, gpus=None):
        for _ in range(seconds):
            self._now_seconds += 1
            if ttft_seconds:
                self.ttft.observe(ttft_seconds)
            self._proc.scan(gpus)
            self._sampler.sample(self._proc.processes.running_engines)

    def stop(self):
        self._sampler.sample([])

    def list_readings(self, scope):
        return [reading for reading in self.readings if reading.scope == scope]

    def add_up_latencies(self):
        return sum((Counter(reading.values) for reading in self.list_readings("latency")), Counter())

    def _respond(self, target):
        if not self.is_responding:
            raise NoResponseError("timed out")
        return (200, generate_latest(self._registry)) if target == "/metrics" else (404, b"")


@pytest.fixture
def engine(proc, monkeypatch):
    proc.rules = [EngineRule(metrics_url="http://127.0.0.1:8000/metrics", port=8000)]
    return ScrapedEngine(proc, monkeypatch)


@pytest.mark.parametrize("container_ip", [None, "192.0.2.9"])
def test_an_engine_says_where_a_prometheus_may_scrape_it(proc, engine, container_ip):
    proc.add_vllm(100)
    proc.add_socket(100, "0.0.0.0", 8000, pod_ip=container_ip)
    proc.write("self/net/fib_trie", "|-- 198.51.100.5\n /32 host LOCAL\n")

    engine.run(2, ttft_seconds=0.1)

    labels = engine.list_readings("engine")[-1].labels
    expected = ("192.0.2.9 198.51.100.5", None) if container_ip else ("198.51.100.5", "8000")
    assert (labels["addresses"], labels.get("port")) == expected


def test_an_engine_in_a_container_says_which_port_docker_publishes_for_it(proc, monkeypatch):
    engine = ScrapedEngine(proc, monkeypatch)
    proc.add_vllm(100)
    proc.add_socket(100, "0.0.0.0", 8000, pod_ip="192.0.2.9")
    for pid, address, host_port in ((50, "192.0.2.8", 8001), (51, "192.0.2.9", 8002)):
        flags = f"-proto tcp -host-port {host_port} -container-ip {address} -container-port 8000"
        proc.add_process(pid, "docker-proxy", arguments=["/usr/bin/docker-proxy", *flags.split()])

    engine.run(2, ttft_seconds=0.1)

    assert engine.list_readings("engine")[-1].labels["published_port"] == "8002"


def test_each_latency_is_sent_once_in_its_bucket(proc, engine):
    proc.add_vllm(100)
    engine.run(1, ttft_seconds=9)  # What the first scrape shows may have happened at any time before.

    engine.run(6, ttft_seconds=0.1)
    engine.run(10)
    engine.run(2, ttft_seconds=3)
    engine.stop()

    readings = engine.list_readings("latency")
    assert engine.add_up_latencies() == pytest.approx({"bucket_0": 6, "bucket_3": 2, "sum_seconds": 6.6})
    assert [reading.covered_ms for reading in readings] == [4000, 5000, 5000, 4000]
    assert readings[2].values == {"sum_seconds": 0}
    assert {"metric": "ttft", "edges_seconds": "0.1 0.5 1"}.items() <= readings[0].labels.items()


def test_what_happens_during_missed_scrapes_is_counted_afterwards(proc, engine):
    proc.add_vllm(100)
    engine.run(3)
    engine.is_responding = False
    engine.ended.labels("error").inc(7)
    engine.run(20, ttft_seconds=0.3)
    engine.is_responding = True

    engine.run(10)

    failures = sum(
        reading.values.get(FAILED, 0) * reading.interval_ms / 1000
        for reading in engine.list_readings("engine")
    )
    assert failures == pytest.approx(7, abs=1e-4)
    assert engine.add_up_latencies()["bucket_1"] == 20
    for earlier, later in pairwise(engine.list_readings("latency")):
        assert later.time_unix_ms - later.covered_ms == earlier.time_unix_ms


def test_a_reset_of_the_counters_invents_no_latency(proc, engine):
    proc.add_vllm(100)
    engine.run(10, ttft_seconds=0.3)
    engine.reset()

    engine.run(15, ttft_seconds=0.05)

    totals = engine.add_up_latencies()
    assert (totals["bucket_0"], totals["bucket_1"]) == (10, 9)


def stamp_span(proc):
    spans = export([span()], {"service.name": "unknown_service"})
    SpanStamper("gpu-07", proc.engines).stamp(spans)
    return read_scalar_attributes(spans.resource_spans[0].resource.attributes)


@pytest.mark.parametrize(
    ("launch", "pod", "deployment"),
    [
        ({}, None, "llama"),
        ({}, "chat-7d9f8b6c5-x2k4p", "prod/chat"),
        ({"service": "support"}, "chat-0", "support"),
        ({"flags": ["--otlp-traces-endpoint", "grpc://127.0.0.1:14317"]}, None, "unknown_service"),
        ({"environment": {"TAILGAUGE_TOKEN_GAPS": "1"}}, None, "unknown_service"),
        ({"flags": ["--nnodes", "2", "--master-addr", "192.0.2.1"]}, None, "unknown_service"),
    ],
    ids=["model", "workload", "named", "traced", "plugin", "two nodes"],
)
def test_only_an_engine_without_a_name_or_spans_gets_a_derived_name(proc, engine, launch, pod, deployment):
    proc.add_vllm(100, **launch)
    if pod:
        proc.put_in_pod(100, pod)

    engine.run(6)

    assert {reading.labels["deployment"] for reading in engine.readings} == {deployment}


def test_spans_that_come_later_keep_their_name_and_have_the_same_replica(proc, engine):
    proc.add_vllm(100, flags=["--config", "vllm.yaml"])
    engine.run(1)
    engine.run(1, gpus={"GPU-a": 101})
    replica = engine.readings[-1].labels["replica"]

    resource = stamp_span(proc)
    engine.run(1)

    labels = engine.readings[-1].labels
    assert resource["tailgauge.replica"] == labels["replica"] == replica == "gpu-07/GPU-a"
    assert (labels["deployment"], resource.get("tailgauge.deployment")) == ("unknown_service", None)


def parse(page):
    return split_by_rank(MetricsPageParser(ENGINE_SERIES_NAMES).parse(page.replace("; ", "\n").encode()))[
        None
    ]


def format_response(status, count, endpoint="/v1/chat/completions", method="POST"):
    labels = f'endpoint="{endpoint}",method="{method}",status_code="{status}"'
    return f"sglang:http_responses_total{{{labels}}} {count}"


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        (
            'vllm:request_success_total{finished_reason="stop"} 1',
            'vllm:request_success_total{finished_reason="stop"} 4',
            {SUCCEEDED: 3},
        ),
        (
            'vllm:request_success_total{finished_reason="error"} 0; vllm:admission_rejections_total 1',
            'vllm:request_success_total{finished_reason="error"} 2; vllm:admission_rejections_total 6',
            {FAILED: 2, REFUSED: 5},
        ),
        (
            format_response(200, 1),
            "; ".join(
                [
                    *(format_response(status, 3) for status in (200, 400, 500)),
                    format_response(503, 9, "/health_generate", "GET"),
                    format_response(200, 9, "/flush_cache"),
                    "sglang:num_aborted_requests_total 1",
                ]
            ),
            {SUCCEEDED: 2, FAILED: 3, REFUSED: 0, ABORTED: 1},
        ),
        (
            'trtllm_request_success_total{finished_reason="stop"} 1',
            'trtllm_request_success_total{finished_reason="stop"} 2;'
            ' trtllm_request_success_total{finished_reason="cancelled"} 4',
            {SUCCEEDED: 1, ABORTED: 4},
        ),
    ],
    ids=["vllm 0.11", "vllm", "sglang", "tensorrt"],
)
def test_an_outcome_is_known_only_if_the_engine_counts_it(before, after, counts):
    converter = EngineMetricsConverter()
    converter.convert(parse(before), 1)

    metrics = converter.convert(parse(after), 2)

    assert {
        name: metrics[name] for name in (SUCCEEDED, FAILED, REFUSED, ABORTED) if name in metrics
    } == counts


def test_sglangs_histogram_is_the_sum_of_parts_that_appear_when_first_used():
    registry = CollectorRegistry()
    name = "sglang:e2e_request_latency_seconds"
    e2e = Histogram(name, "", ["is_streaming"], buckets=EDGES_SECONDS, registry=registry)
    converter = LatencyConverter()
    converter.convert([])
    e2e.labels("true").observe(0.25)
    [first] = converter.convert(parse(generate_latest(registry).decode()))
    e2e.labels("true").observe(0.25)
    e2e.labels("false").observe(0.75)

    [second] = converter.convert(parse(generate_latest(registry).decode()))

    assert first.values == {"bucket_1": 1, "sum_seconds": 0.25}
    assert second.values == {"bucket_1": 1, "bucket_2": 1, "sum_seconds": 1}


def test_too_many_buckets_are_joined():
    registry = CollectorRegistry()
    e2e = Histogram("trtllm_e2e_request_latency_seconds", "", buckets=range(1, 201), registry=registry)
    converter = LatencyConverter()
    converter.convert([])
    e2e.observe(2.5)

    [counts] = converter.convert(parse(generate_latest(registry).decode()))

    edges_seconds = parse_edges(counts.labels["edges_seconds"])
    assert len(edges_seconds) < MAX_BUCKETS
    assert (edges_seconds[:2], edges_seconds[-1], counts.values["bucket_1"]) == ((2, 4), 200, 1)


@pytest.mark.parametrize("name", ["vllm:x_total", "ray_vllm_x_total", "ray_vllm:x_total", "vllm_x_total"])
def test_a_renamed_series_gets_its_engines_name_back(name):
    assert normalize_series_name(name) == "vllm:x_total"
