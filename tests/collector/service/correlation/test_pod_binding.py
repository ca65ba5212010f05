"""Spans that pass no agent, as from an OpenTelemetry Collector, find their GPUs through their pod."""

import copy

import pytest

from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import PLAUSIBLE_TIMES
from tailgauge.service.latency import fleet_summary
from tailgauge_agent.shared.otlp.messages import set_attribute
from tests.support.scenes import analyze_scene, assert_same_incidents, find_scene_incidents, simulate_scene


def simulate_neighbor_with_resource(resource):
    """Returns the spans and samples of a GPU neighbor's incident. The spans have only this resource."""
    spans, samples = simulate_scene(gpu_share_lost=0.35)
    spans.resource_spans[0].resource.ClearField("attributes")
    for key, value in ({"service.name": "chat"} | resource).items():
        set_attribute(spans.resource_spans[0].resource, key, value)
    return spans, samples


def move_to_pod(samples, node, pod):
    """Returns the samples as an agent would send them that sees the engine's pod, but none of its spans."""
    samples = copy.deepcopy(samples) | {"node": node}
    pod_labels = {"deployment": "unknown_service", "pod": pod, "pod_uid": f"uid-{pod}", "namespace": "prod"}
    for series in samples["series"]:
        labels = series["labels"]
        if "deployment" in labels:
            other_labels = {
                key: value for key, value in labels.items() if key not in ("deployment", "replica")
            }
            series["labels"] = pod_labels | other_labels
    return samples


def list_nodes_and_causes(incidents):
    return [(incident.node, incident.cause) for incident in incidents]


@pytest.mark.parametrize(
    "resource",
    [
        {"k8s.pod.name": "chat-1", "k8s.namespace.name": "prod"},
        {"k8s.pod.uid": "uid-chat-1"},
        {"k8s.pod.name": "chat-1", "host.name": "chat-1", "tailgauge.replica": "blue"},
    ],
)
def test_a_span_finds_its_node_and_gpu_among_several(service, database, resource):
    spans, samples = simulate_neighbor_with_resource(resource)
    node_samples = [move_to_pod(samples, "gpu-07", "chat-0"), move_to_pod(samples, "gpu-08", "chat-1")]
    service.ingest.accept_traces(spans)
    service.work()
    for sample_batch in node_samples:
        service.ingest.accept_samples(sample_batch)
    service.work()

    incidents = fleet_summary.load_summary(database, PLAUSIBLE_TIMES).incidents

    # The other pod has no spans, and is diagnosed from its metrics.
    assert sorted((incident.deployment, incident.node, incident.culprit.name) for incident in incidents) == [
        ("chat", "gpu-08", "embedder"),
        ("unknown_service", "gpu-07", "embedder"),
    ]
    unnumbered = {"id": None, "group": None, "also_hurt": []}
    from_files, stored = (
        [incident.model_copy(update=unnumbered) for incident in found if incident.deployment == "chat"]
        for found in (find_scene_incidents(spans, *node_samples), incidents)
    )
    assert_same_incidents(from_files, stored)


def test_a_pod_of_the_same_name_in_another_namespace_does_not_match():
    spans, samples = simulate_neighbor_with_resource(
        {"k8s.pod.name": "chat-1", "k8s.namespace.name": "staging"}
    )

    incidents = find_scene_incidents(spans, move_to_pod(samples, "gpu-08", "chat-1"))

    assert {incident.deployment: (incident.node, incident.cause) for incident in incidents} == {
        "chat": (None, "unexplained"),
        "unknown_service": ("gpu-08", "gpu_neighbor"),
    }


@pytest.mark.parametrize(
    "gpu_labels",
    [{"pods": "prod/chat-0 prod/chat-1"}, {"deployment": "chat"}],
    ids=["dcgm-exporter", "a log"],
)
def test_without_samples_of_processes_a_gpu_is_bound_by_its_labels(service, database, gpu_labels):
    spans, samples = simulate_neighbor_with_resource({"k8s.pod.name": "chat-1"})
    samples["series"] = [
        series | {"labels": gpu_labels} for series in samples["series"] if series["scope"] == "gpu"
    ]
    service.ingest.accept_samples(samples)
    service.ingest.accept_traces(spans)
    service.work()

    for summary in (analyze_scene(spans, samples), fleet_summary.load_summary(database, PLAUSIBLE_TIMES)):
        assert summary.deployments[0].coverage.gpu_counter_seconds >= 590
        assert list_nodes_and_causes(summary.incidents) == [("gpu-07", "unexplained")]


def test_dcgm_exporters_pod_in_another_namespace_does_not_match():
    assert not Replica("chat", pod="chat-1", namespace="prod").matches_pod_labels({"pods": "staging/chat-1"})


def test_an_engine_whose_name_the_agent_never_learned_is_not_taken_for_a_neighbor():
    spans, samples = simulate_scene(unseen_slowdown=1.4)
    engine_worker = next(series for series in samples["series"] if series["id"] == "4100:1")
    engine_worker["labels"] = {"deployment": "unknown_service", "gpu": engine_worker["labels"]["gpu"]}
    engine_worker["values"]["sm_active_ratio"][300:420] = [1.0] * 120

    assert [incident.cause for incident in find_scene_incidents(spans, samples)] == ["unexplained"]
