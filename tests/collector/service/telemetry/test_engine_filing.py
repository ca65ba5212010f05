"""Tests an engine that Prometheus, an agent and its own spans describe, each under names of its own."""

import pytest

from tailgauge.model.alerting.alerts import NewSilence
from tailgauge.model.telemetry.origins import merge_origins
from tailgauge.model.times import PLAUSIBLE_TIMES, SECOND_US, TimeRange, to_datetime
from tailgauge.readers.prometheus.batches import build_batches
from tailgauge.service.diagnosis.replica_status import load_health
from tailgauge.service.latency.fleet_summary import load_summary
from tailgauge.simulator.spec import ScrapeSpec
from tailgauge.store.alerting.alerts import add_silence
from tailgauge.store.telemetry.samples import load_samples
from tests.support.payloads import T0, batch, export, read_batches, series, span
from tests.support.scenes import get_incident_seconds, make_faulty_node
from tests.support.service.harness import FIRST_TOKEN_SLO, format_webhook_config, list_alert_events

POD = "chat-7d9f8b6c5-x2k4p"
OTHER_POD = "chat-7d9f8b6c5-m5n8t"
WHOLE_TIME = TimeRange(T0 * SECOND_US, (T0 + 3600) * SECOND_US)
REPLICA = "gpu-07/GPU-1a2b3c4d"


def make_engine_batch(node, engine_id, seconds, interval_seconds, labels, requests_per_second):
    """Returns the samples of an engine that finishes requests at a steady rate."""
    values = {"requests_finished_per_second": requests_per_second, "output_tokens_per_second": 100}
    engine = series("engine", engine_id, seconds, {"kind": "vllm", "model": "llama", **labels}, **values)
    return batch(engine, node=node) | {"interval_ms": 1000 * interval_seconds}


def scrape(node="gpu-07", pod=POD, first=0, last=600, **labels):
    """Returns what Prometheus has of an engine, by which it finishes 2 requests a second."""
    labels = {"origin": "prometheus", "deployment": "chat", "replica": pod, "pod": pod, **labels}
    return make_engine_batch(node, pod, range(first + 15, last + 1, 15), 15, labels, 2)


def watch(first=100, last=205, **labels):
    """Returns what the agent has of the same engine. It counts 3 requests a second, to tell them apart."""
    labels = {"deployment": "chat", "replica": REPLICA, "pod": POD, **labels}
    return make_engine_batch("gpu-07", f"{first}:1", range(first + 1, last + 1), 1, labels, 3)


def count_requests(all_series):
    return sum(
        float(engine.samples.values["requests_finished_per_second"] @ engine.samples.interval_ms) / 1000
        for engine in all_series
    )


def summarize(harness):
    harness.run("counting")
    deployments = load_summary(harness.database, WHOLE_TIME).deployments
    return {deployment.name: deployment.requests for deployment in deployments}


def list_replicas(sql):
    return sql("SELECT deployment, node FROM replicas ORDER BY 1, 2")


@pytest.mark.parametrize("order", [1, -1], ids=["Prometheus first", "the agent first"])
@pytest.mark.parametrize("node", ["gpu-07", "10.0.3.7"], ids=["one node", "Prometheus knows no node"])
def test_the_agent_counts_for_exactly_its_time_and_its_name_is_the_whole_deployments(start, sql, order, node):
    harness = start("", T0 + 900)
    batches = [scrape(node), scrape("gpu-08", OTHER_POD), watch(deployment="assistant")]
    expected_count = 3 * 105 + 2 * 495

    for samples in batches[::order]:
        harness.ingest.accept_samples(samples)
        harness.run("counting")
    replies = [harness.ingest.accept_samples(samples) for samples in batches]

    assert [reply.stored for reply in replies] == [0, 0, 0]
    assert list_replicas(sql) == [("assistant", "gpu-07"), ("assistant", "gpu-08")]
    assert summarize(harness) == {"assistant": pytest.approx(expected_count + 2 * 600, abs=2)}
    assert sql("SELECT DISTINCT deployment FROM meters_minute") == [("assistant",)]
    with harness.database.snapshot() as connection:
        stored = load_samples(connection, "gpu-07", WHOLE_TIME)
        # A range that begins within a scrape, and after the agent's last sample, still sees it cut short.
        [after] = load_samples(
            connection, "gpu-07", TimeRange((T0 + 210) * SECOND_US, (T0 + 220) * SECOND_US)
        )
    assert after.samples.interval_ms.tolist() == [5000]
    from_files = merge_origins([part for samples in batches for part in read_batches(samples).build_series()])
    assert {part.labels["deployment"] for part in from_files} == {"assistant"}
    assert count_requests(stored) == count_requests(from_files) - 2 * 600 == expected_count


def test_a_name_that_the_agent_only_derived_gives_way_to_the_one_in_use(start, sql):
    harness = start("", T0 + 900)

    harness.ingest.accept_samples(scrape(deployment="assistant"))
    harness.ingest.accept_samples(watch())

    assert list_replicas(sql) == [("assistant", "gpu-07")]


@pytest.mark.parametrize(
    ("service_name", "expected"), [("unknown_service", "chat"), ("assistant", "assistant")]
)
def test_tracing_that_starts_and_stops_leaves_one_deployment_and_one_replica(
    start, sql, service_name, expected
):
    harness = start("", T0 + 900)
    resource = {"host.name": "gpu-07", "tailgauge.replica": REPLICA, "tailgauge.gpus": "GPU-1a2b3c4d-0"}

    harness.ingest.accept_samples(watch(0, 120))
    harness.ingest.accept_samples(watch(120, 240, deployment=service_name, pod=OTHER_POD))
    spans = [span(T0 + 120.2 + index / 3) for index in range(360)]
    harness.ingest.accept_traces(export(spans, resource | {"service.name": service_name}))
    harness.ingest.accept_samples(watch(240, 360, pod="chat-7d9f8b6c5-q4w2z"))

    assert list_replicas(sql) == [(expected, "gpu-07")]
    assert summarize(harness) == {expected: pytest.approx(3 * 360, abs=3)}


def test_spans_that_bypass_any_agent_join_the_followed_deployment_by_their_pod(start, sql):
    harness = start("", T0 + 900)
    harness.ingest.accept_samples(scrape())
    harness.ingest.accept_samples(scrape("gpu-08", OTHER_POD))

    harness.ingest.accept_traces(export([span(T0 + 300)], {"service.name": "assistant", "k8s.pod.name": POD}))

    assert sql("SELECT deployment, pod FROM replicas ORDER BY 2") == [
        ("assistant", OTHER_POD),
        ("assistant", POD),
    ]


@pytest.mark.parametrize(
    ("resource", "expected"),
    [
        ({"service.name": "assistant", "tailgauge.replica": "blue"}, "assistant"),
        ({"service.name": "unknown_service"}, "llama"),
    ],
)
def test_without_pods_spans_join_the_only_engine_on_their_node(start, sql, resource, expected):
    harness = start("", T0 + 900)
    samples = scrape(deployment="llama", replica="gpu-07:8000")
    del samples["series"][0]["labels"]["pod"]
    harness.ingest.accept_samples(samples)

    harness.ingest.accept_traces(export([span(T0 + 300)], {"host.name": "gpu-07", **resource}))
    harness.ingest.accept_samples(samples)

    assert list_replicas(sql) == [(expected, "gpu-07")]


@pytest.mark.parametrize("is_silenced", [False, True])
def test_objectives_routes_and_silences_follow_a_deployment_to_its_new_name(start, hook, is_silenced):
    route = '[[route]]\nto = ["hook"]\nmatch = { deployment = "chat" }\n'
    objective = FIRST_TOKEN_SLO + 'deployment = "chat"\n'
    harness = start(objective + format_webhook_config(hook.url) + route, T0 + 400)
    harness.ingest.accept_samples(scrape(last=300))
    if is_silenced:
        silence = NewSilence(match={"deployment": "chat"}, end=to_datetime((T0 + 900) * SECOND_US))
        with harness.database.transaction() as connection:
            add_silence(connection, silence, harness.now_us())

    slow_spans = [span(T0 + 300 + index / 3, ttft=2) for index in range(300)]
    harness.ingest.accept_traces(export(slow_spans, {"service.name": "assistant", "k8s.pod.name": POD}))
    harness.run("counting", "check of objectives")

    [alert] = [alert for alert in harness.firing() if alert.name == "fast_burn"]
    assert alert.labels["deployment"] == "assistant"
    assert list_alert_events(hook, "fast_burn") == ([] if is_silenced else ["firing"])


def test_engines_of_one_model_on_one_node_are_not_taken_for_each_other():
    scraped = [scrape(pod=f"localhost:{port}") for port in (8000, 8001)]
    batches = [*scraped, watch()]
    for samples in batches:
        del samples["series"][0]["labels"]["pod"]

    merged = merge_origins([part for samples in batches for part in read_batches(samples).build_series()])

    assert sorted(part.labels["replica"] for part in merged) == [REPLICA, "localhost:8000", "localhost:8001"]


def scrape_address(host, port=8000):
    """Returns what Prometheus has of an engine outside Kubernetes, where no exporter names the machine."""
    samples = scrape(host, f"{host}:{port}", deployment="llama")
    del samples["series"][0]["labels"]["pod"]
    samples["series"][0]["id"] += "~a27aa789"  # The reader adds a digest of the engine's settings.
    return samples


def watch_machine(node="gpu-07", port=8000, address="10.0.3.7"):
    labels = {"deployment": "llama", "replica": f"{node}/{port}", "port": str(port)}
    labels["addresses"] = f"{address} 172.17.0.1"
    return make_engine_batch(node, f"{port}:1", range(101, 206), 1, labels, 3)


def merge_files(batches):
    return merge_origins([part for samples in batches for part in read_batches(samples).build_series()])


@pytest.mark.parametrize("host", ["10.0.3.7", "localhost"])
def test_containers_of_one_model_are_told_apart_by_their_published_ports(host):
    watched = [watch_machine(port=port) for port in (8001, 8002)]
    for samples in watched:
        labels = samples["series"][0]["labels"]
        labels["published_port"] = labels.pop("port")

    merged = merge_files([scrape_address(host, 8001), scrape_address(host, 8002), *watched])

    assert {part.labels["replica"] for part in merged} == {"gpu-07/8001", "gpu-07/8002"}


@pytest.mark.parametrize("order", [1, -1], ids=["Prometheus first", "the agent first"])
def test_on_plain_machines_each_engine_counts_once(start, sql, order):
    harness = start("", T0 + 900)
    batches = [
        *(scrape_address("127.0.0.1"), watch_machine()),
        *(scrape_address("10.0.3.8"), watch_machine("gpu-08", address="10.0.3.8")),
        *(scrape_address("10.0.3.8", 8001), watch_machine("gpu-08", 8001, "10.0.3.8")),
    ]
    batches[2]["series"] += batches.pop(4)["series"]
    batches[3]["series"] += batches.pop(4)["series"]

    for samples in 2 * batches[::order]:
        harness.ingest.accept_samples(samples)
        harness.run("counting")

    assert list_replicas(sql) == [("llama", "gpu-07"), ("llama", "gpu-08"), ("llama", "gpu-08")]
    assert summarize(harness) == {"llama": pytest.approx(3 * (3 * 105 + 2 * 495), abs=3)}


@pytest.mark.parametrize(
    ("host", "node", "is_same"),
    [
        ("localhost", "gpu-07", True),
        ("host.docker.internal", "gpu-07", True),
        ("vllm", "gpu-07", True),
        ("eu/10.0.3.7", "gpu-07", True),
        ("GPU-07.example.com", "gpu-07", True),
        ("gpu-07", "gpu-07.example.com", True),
        ("gpu-07.eu.example.com", "gpu-07.us.example.com", False),
        ("gpu-08", "gpu-07", False),
        ("10.0.3.8", "gpu-07", False),
        ("10.0.3.8", "10.0.3.7", False),
    ],
)
def test_a_scraped_address_is_matched_with_the_machine_that_has_it(host, node, is_same):
    merged = merge_files([scrape_address(host), watch_machine(node)])

    assert {part.key.node for part in merged} == ({node} if is_same else {host, node})


@pytest.mark.parametrize(
    "others",
    [
        [watch_machine(port=8001)],
        [watch_machine(), scrape_address("10.0.3.7")],
        [watch_machine(), watch_machine("gpu-08", address="10.0.3.8")],
    ],
    ids=["another port", "scraped at its own address", "two would fit"],
)
def test_a_target_on_loopback_is_not_matched_in_doubt(others):
    assert "127.0.0.1" in {part.key.node for part in merge_files([scrape_address("127.0.0.1"), *others])}


def test_a_target_on_loopback_does_not_take_the_agent_of_one_that_is_read_with_it(start, sql):
    harness = start("", T0 + 900)
    harness.ingest.accept_samples(watch_machine())
    page = read_batches(scrape_address("127.0.0.1"), scrape_address("10.0.3.7")).build_series()

    for samples in build_batches(page):
        harness.ingest.accept_samples(samples)

    assert list_replicas(sql) == [("llama", "127.0.0.1"), ("llama", "gpu-07")]


def test_two_servers_that_scrape_at_other_moments_count_each_moment_once(start):
    harness = start("", T0 + 900)

    for first, last in ((0, 300), (187, 457), (330, 600)):
        harness.ingest.accept_samples(scrape(first=first, last=last))

    with harness.database.snapshot() as connection:
        assert count_requests(load_samples(connection, "gpu-07", WHOLE_TIME)) == 2 * 600


def test_a_database_from_before_engines_were_filed_gets_no_second_replica_or_incident(start, sql, on_record):
    harness = start("", T0)
    node = make_faulty_node(gpu_share_lost=0.35)
    harness.play([node], 380)
    sql("DELETE FROM engine_series")

    start("").play([node], 500)

    assert sql("SELECT count(*) FROM replicas") == sql("SELECT count(*) FROM engine_series") == [(1,)]
    assert [incident.id for incident in on_record()] == [1]


@pytest.mark.long
def test_an_agent_that_is_installed_during_an_incident_continues_it(start, hook, sql):
    harness = start(format_webhook_config(hook.url))
    fault = {"start": 900, "end": 1320, "cpu_share_lost": 0.5}
    scraped = make_faulty_node(spec={"pod": POD, "prometheus": ScrapeSpec(container_pressure=True)}, **fault)
    watched = make_faulty_node(spec={"pod": POD, "traced": False, "config": "the agent's digest"}, **fault)
    incident_ids = set()

    for second in (880, 1000, 1100, 1160, 1260, 1400, 1460):
        harness.now = T0 + second
        _, from_prometheus = scraped.advance(harness.now)
        _, from_agent = watched.advance(harness.now)
        for entry in from_prometheus["series"]:
            entry["id"] = entry["id"] if entry["scope"] in ("gpu", "host") else f"scraped-{entry['id']}"
        for entry in from_agent["series"]:
            if "replica" in entry["labels"]:
                entry["labels"]["replica"] = REPLICA
            elif entry["scope"] == "process":
                entry["labels"] |= {"pod": f"{entry['labels']['name']}-0", "namespace": "batch"}
        harness.ingest.accept_samples(from_prometheus, is_followed=True)
        if second > 1100:
            harness.ingest.accept_samples(from_agent)
        harness.analyze()
        harness.run("silence", "incidents")
        incident_ids.update(sql("SELECT id FROM incidents"))

    summary = load_summary(harness.database, PLAUSIBLE_TIMES)
    [incident] = summary.incidents
    assert (incident.cause, incident.culprit.name, len(incident_ids)) == ("cpu_neighbor", "log-compactor", 1)
    assert get_incident_seconds(incident) == pytest.approx((900, 1320), abs=20)
    assert list_alert_events(hook) == ["firing", "resolved"]
    assert summary.rollouts == []
    assert [
        health.state for health in load_health(harness.database, None, None, harness.now_us()).replicas
    ] == ["healthy"]
