"""Tests the set-up page's checklist: its steps, requests without a tenant, and lost requests."""

import pytest

from tailgauge_agent.shared.loss_reports import build_loss_report, count_requests
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import T0, batch, export, series, span
from tests.support.programs import free_port
from tests.support.service.harness import FIRST_TOKEN_SLO
from tests.support.service.page_data import make_steady_spans

SLO_FOR_ACME = FIRST_TOKEN_SLO + 'tenant = "acme"\n'
TAP_RESOURCE = {"tailgauge_vantage": "gateway", "tailgauge_source": "tap", "tailgauge_deployment": "chat"}


def get_checks(harness):
    return {check["title"]: check for step in harness.page("setup")["steps"] for check in step["checks"]}


def get_check(harness, title):
    return get_checks(harness)[title]


def make_tap_spans(count, tenant):
    attributes = {"tailgauge.tenant": tenant}
    return [span(T0 + second, attributes, {"name": "tailgauge.request"}) for second in range(count)]


@pytest.mark.parametrize(
    ("config", "count_with_tenant", "progress", "phrase"),
    [
        (SLO_FOR_ACME, 0, "missing", "40 of 40 in chat"),
        (SLO_FOR_ACME, 30, "partly", "10 of 40 in chat"),
        (FIRST_TOKEN_SLO, 30, "partly", "10 of 40 in chat"),
        (FIRST_TOKEN_SLO, 0, "done", "40 of 40 in chat. No objective needs one"),
        (SLO_FOR_ACME, 40, "done", "Every request"),
    ],
    ids=["mistyped", "one tap of two", "no contract yet", "no tenants", "all named"],
)
def test_requests_without_a_tenant_are_shown(pages, config, count_with_tenant, progress, phrase):
    harness = pages(config, now=T0 + 60)
    harness.send([span(T0 + second) for second in range(40)])  # An engine's spans never have a tenant.
    harness.send(
        make_tap_spans(count_with_tenant, "acme") + make_tap_spans(40 - count_with_tenant, None),
        **TAP_RESOURCE,
    )

    tenants = get_check(harness, "Tenants")

    assert tenants["progress"] == progress
    assert phrase in tenants["finding"]


def test_lost_requests_are_shown(pages):
    harness = pages(now=T0 + 60)
    harness.send([span(T0 + 1)])
    harness.ingest.accept_traces(build_loss_report(count_requests(export(make_tap_spans(7, None)))))

    arriving = get_check(harness, "Spans arriving")

    assert arriving["progress"] == "partly"
    assert "not kept: 7 " in arriving["finding"]


def test_the_checklist_follows_what_arrives(pages):
    harness = pages(now=T0 + 60)

    def get_progress():
        return {title: check["progress"] for title, check in get_checks(harness).items()}

    assert set(get_progress().values()) == {"unused", "waiting"}

    harness.send(make_steady_spans(1, 60), host_name="gpu-07")
    harness.analyze()
    progress = get_progress()
    assert progress["Spans arriving"] == "done"
    assert progress["Agents reporting"] == progress["Token gaps"] == "unused"
    assert progress["Bound to GPUs"] == progress["GPU counters"] == "waiting"

    for metric, counter_progress in (("gpu_busy_time_ratio", "partly"), ("hbm_bandwidth_ratio", "done")):
        gpu = series("gpu", "GPU-1", range(1, 61), {"deployment": "chat"}, **{metric: 0.5})
        harness.ingest.accept_samples(batch(gpu))
        harness.analyze()
        progress = get_progress()
        assert progress["Agents reporting"] == progress["Bound to GPUs"] == "done"
        assert progress["GPU counters"] == counter_progress

    harness.now += 300
    assert get_progress()["Agents reporting"] == "missing"


def test_metrics_from_a_prometheus_are_no_agent_and_no_spans_and_yet_no_fault(pages):
    harness = pages(now=T0 + 600)
    samples = CountedEngine(labels={"origin": "prometheus"}).make_samples()
    host = series("host", "host", range(1, 600), {"origin": "prometheus"}, cpu_busy_ratio=0.1)
    harness.ingest.accept_samples(samples)
    harness.ingest.accept_samples(batch(host))
    harness.run("counting")
    harness.analyze()

    checks = get_checks(harness)

    assert checks["Engine metrics"]["progress"] == "done"
    assert checks["Agents reporting"]["progress"] == checks["Spans arriving"]["progress"] == "unused"
    assert "Engines run without one on gpu-07" in checks["Agents reporting"]["finding"]
    assert {check["progress"] for check in checks.values()}.isdisjoint({"missing", "partly"})


@pytest.mark.parametrize(
    ("traced_seconds", "progress"), [((300, 600), "done"), ((0, 300), "partly")], ids=["began", "stopped"]
)
def test_spans_are_checked_as_they_arrive_now(pages, traced_seconds, progress):
    harness = pages(now=T0 + 600)
    engine = CountedEngine()
    harness.ingest.accept_samples(engine.make_samples())
    harness.ingest.accept_traces(engine.make_spans(*traced_seconds))
    harness.run("counting")

    assert get_check(harness, "Spans arriving")["progress"] == progress


def test_a_prometheus_that_cannot_be_read_is_the_first_thing_to_fix(pages):
    harness = pages(f'[[prometheus]]\nurl = "http://127.0.0.1:{free_port()}"\n', now=T0 + 600)
    assert get_check(harness, "Source of metrics")["progress"] == "waiting"

    [server] = harness.background_jobs.config.current.prometheus_servers
    harness.background_jobs.follower.read_once(server)

    assert harness.page("setup")["headline"] == "1 check needs attention. Start with: Source of metrics."
    assert "cannot reach Prometheus" in get_check(harness, "Source of metrics")["finding"]
