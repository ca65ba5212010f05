"""Spans that pass no agent, as from an OpenTelemetry Collector, find their GPUs through their pod."""

import copy

import pytest

from tailgauge.model.requests import Replica
from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge_agent.otlp.messages import set_attribute
from tests.support.scenes import assert_alike, incidents_of, scene, summary_of


def unstamped(resource):
    spans, samples = scene(gpu_share_lost=0.35)
    spans.resource_spans[0].resource.ClearField("attributes")
    for key, value in ({"service.name": "chat"} | resource).items():
        set_attribute(spans.resource_spans[0].resource, key, value)
    return spans, samples


def in_pod(samples, node, pod):
    samples = copy.deepcopy(samples) | {"node": node}
    for one in samples["series"]:
        if "deployment" in one["labels"]:  # The agent never saw a span, so it does not know the name.
            one["labels"] = {
                "deployment": "unknown_service",
                "pod": pod,
                "pod_uid": f"uid-{pod}",
                "namespace": "prod",
            } | {key: value for key, value in one["labels"].items() if key not in ("deployment", "replica")}
    return samples


@pytest.mark.parametrize(
    "resource",
    [
        {"k8s.pod.name": "chat-1", "k8s.namespace.name": "prod"},
        {"k8s.pod.uid": "uid-chat-1"},
        {"k8s.pod.name": "chat-1", "host.name": "chat-1", "tailgauge.replica": "blue"},
    ],
)
def test_a_span_finds_its_node_and_gpu_among_several(service, database, resource):
    spans, samples = unstamped(resource)
    nodes = [in_pod(samples, "gpu-07", "chat-0"), in_pod(samples, "gpu-08", "chat-1")]
    service.ingest.traces(spans)
    service.work()
    for one in nodes:
        service.ingest.samples(one)
    service.work()

    [incident] = queries.summary(database, PLAUSIBLE).incidents

    assert (incident.node, incident.cause, incident.culprit.name) == ("gpu-08", "gpu_neighbor", "embedder")
    assert_alike(incidents_of(spans, *nodes), [incident])


def test_a_pod_of_the_same_name_in_another_namespace_is_not_ours():
    spans, samples = unstamped({"k8s.pod.name": "chat-1", "k8s.namespace.name": "staging"})

    assert [(one.node, one.cause) for one in incidents_of(spans, in_pod(samples, "gpu-08", "chat-1"))] == [
        (None, "unexplained")
    ]


@pytest.mark.parametrize(
    "labels", [{"pods": "prod/chat-0 prod/chat-1"}, {"deployment": "chat"}], ids=["dcgm-exporter", "a log"]
)
def test_without_processes_a_gpus_own_labels_bind_it(service, database, labels):
    spans, samples = unstamped({"k8s.pod.name": "chat-1"})
    samples["series"] = [one | {"labels": labels} for one in samples["series"] if one["scope"] == "gpu"]
    service.ingest.samples(samples)
    service.ingest.traces(spans)
    service.work()

    for summary in (summary_of(spans, samples), queries.summary(database, PLAUSIBLE)):
        assert summary.deployments[0].coverage.gpu_counter_seconds >= 590
        assert [(one.node, one.cause) for one in summary.incidents] == [("gpu-07", "unexplained")]


def test_dcgm_exporters_pod_in_another_namespace_is_not_ours():
    assert not Replica("chat", pod="chat-1", namespace="prod").is_pod_of({"pods": "staging/chat-1"})


def test_an_engine_whose_name_the_agent_never_learned_is_not_its_own_neighbor():
    spans, samples = scene(unseen_slowdown=1.4)
    worker = next(one for one in samples["series"] if one["id"] == "4100:1")
    worker["labels"] = {"deployment": "unknown_service", "gpu": worker["labels"]["gpu"]}
    worker["values"]["sm_active_ratio"][300:420] = [1.0] * 120

    assert [incident.cause for incident in incidents_of(spans, samples)] == ["unexplained"]
