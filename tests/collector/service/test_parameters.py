"""A route answers the question that was asked, or says which part of it is unknown."""

import re

import pytest

from tests.support.payloads import T0, at, batch, document, export, series, span
from tests.support.scenes import scene


def requests_of(tenant, model, count, ttft):
    labels = {"tailgauge.tenant": tenant, "gen_ai.request.model": model}
    return [span(T0 + second, labels, ttft=ttft) for second in range(count)]


def test_the_summary_of_a_tenant_or_a_model_has_only_its_requests(collector, service):
    chat = requests_of("acme", "small", 30, 0.1) + requests_of("globex", "small", 20, 2.0)
    service.ingest.traces(export(chat + requests_of("globex", "large", 10, 3.0)))
    service.ingest.traces(export(requests_of("globex", "large", 5, 4.0), {"service.name": "code"}))

    def figures(**filters):
        deployments = collector.summary(**filters)["deployments"]
        return {one["name"]: (one["requests"], one["ttft_seconds"]["p50"]) for one in deployments}

    assert figures(tenant="acme") == {"chat": (30, 0.1)}
    assert figures(model="large") == {"chat": (10, 3.0), "code": (5, 4.0)}
    assert figures(tenant="globex", model="small") == {"chat": (20, 2.0)}
    assert figures(tenant="globex", deployment="code") == {"code": (5, 4.0)}
    assert figures(tenant="nobody") == figures(tenant="acme", model="large") == {}


def test_the_summary_of_a_tenant_has_only_the_incidents_that_touched_it(collector, service):
    spans, samples = scene(gpu_share_lost=0.35, spec={"tenants": ("acme",)})
    service.ingest.samples(samples)
    service.ingest.traces(spans)
    service.ingest.traces(export(requests_of("globex", "large", 5, 4.0), {"service.name": "code"}))
    service.work()

    def causes(**filters):
        return [incident["cause"] for incident in collector.summary(**filters)["incidents"]]

    assert causes(tenant="acme") == causes() == ["gpu_neighbor"]
    assert causes(tenant="globex") == causes(model="large") == causes(tenant="acme", model="large") == []


def test_every_route_refuses_an_unknown_parameter_by_name(collector):
    paths = collector.http.get("/openapi.json").json()["paths"] | {"/metrics": {"get": {}}}
    del paths["/v1/samples"]

    for path, operations in paths.items():
        for method, operation in operations.items():
            response = collector.http.request(method, re.sub(r"{\w+}", "1", path), params={"tennant": "x"})

            assert response.status_code == 400, (method, path)
            known = [one["name"] for one in operation.get("parameters", []) if one["in"] == "query"]
            assert set(re.findall(r"\w+", response.json()["error"])) >= {"tennant", *known}, (method, path)


def test_a_repeated_parameter_is_refused(collector):
    response = collector.http.get("/api/v1/summary?deployment=a&deployment=b")

    assert response.status_code == 400
    assert "'deployment' is given more than once" in response.json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("reports", {"week": "2026-W38", "tennant": "acme"}, "'tennant'; the known ones are tenant, week"),
        ("alerts/test", {"destinaton": "hook"}, "'destinaton'; the known ones are destination"),
        (
            "holds",
            {"holds": [{"kind": "requests", "name": "chat", "start": at(0), "end": at(9), "until": at(99)}]},
            "'until'; the known ones are end, kind, name, start",
        ),
    ],
)
def test_an_unknown_key_of_a_body_is_refused_by_name(collector, path, body, words):
    response = collector.http.post(f"/api/v1/{path}", json=body)

    assert (response.status_code, response.json()["error"]) == (400, f"unknown key {words}")


def test_senders_may_say_more_than_the_collector_knows(collector):
    samples = batch(series("host", "host", [1], cpu_busy_ratio=0.5)) | {"novelty": 1}

    assert collector.http.post("/v1/samples?novelty=1", json=samples).json()["stored"] == 1
    assert collector.http.post("/v1/traces?novelty=1", json=document([span()])).status_code == 200
