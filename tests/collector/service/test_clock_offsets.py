"""Nodes and gateways whose clocks are not the collector's."""

import copy

import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tests.support.compliance import FIRST_TOKEN, events, webhook
from tests.support.payloads import T0, batch, export, series, span
from tests.support.scenes import scene, seconds_of, troubled_node
from tests.support.skew import as_gateway, skewed_samples, skewed_spans

ON_NODE = {"host.name": "gpu-07"}


def report_offset(watch, offset, node="gpu-07", labels=None):
    """Five seconds of the agent's samples, up to now, by the node's own clock."""
    seconds = [watch.now - T0 + offset - before for before in range(4, -1, -1)]
    host = series("host", "host", seconds, cpu_busy_ratio=0.1, clock_offset_seconds=offset)
    engine = series("engine", "1:1", seconds, labels or {"deployment": "chat"}, requests_running=1)
    return watch.ingest.samples(sent := batch(host, engine, node=node)), sent


def stored_ends(sql):
    rows = sql("SELECT extract(epoch FROM end_time)::float8 FROM requests ORDER BY 1")
    return [round(end - T0) for (end,) in rows]


def incidents(watch):
    return queries.summary(watch.database, PLAUSIBLE).incidents


@pytest.mark.parametrize("offset", [600, -600, 7200])
@pytest.mark.parametrize("resource", [ON_NODE, {}], ids=["through its agent", "naming no node"])
def test_a_breach_on_a_node_with_a_wrong_clock_pages_at_once(start, hook, sql, offset, resource):
    watch = start(FIRST_TOKEN + webhook(hook.url))
    report_offset(watch, offset)
    watch.now += 60

    watch.ingest.traces(export([span(T0 + offset + second, ttft=3.0) for second in range(60)], resource))
    watch.run("counting", "check of objectives")

    assert events(hook, "fast_burn") == ["firing"]
    assert stored_ends(sql) == list(range(60))


def test_a_gateway_is_corrected_by_the_clock_of_the_machine_that_it_runs_on(start, sql):
    watch = start("")
    report_offset(watch, 600)
    watch.now += 30

    watch.ingest.traces(as_gateway(export([span(T0 + 610)]), host="gpu-07"))
    watch.ingest.traces(as_gateway(export([span(T0 + 20)]), host="gateway-1"))

    assert stored_ends(sql) == [10, 20]


def test_an_offset_under_a_second_moves_nothing(start, sql):
    watch = start("")
    report_offset(watch, 0.9)

    watch.ingest.traces(export([span(T0)], ON_NODE))

    assert stored_ends(sql) == [0]


@pytest.mark.parametrize("offsets", [(600, 0), (0, 600), (0, -600), (600, 600.4, 599.7), (-90, 30, 0)])
def test_a_replay_changes_nothing_after_the_clock_was_set(start, sql, offsets):
    watch, sent = start(""), []
    for offset in offsets:
        _, samples = report_offset(watch, offset)
        watch.now += 20
        sent.append((samples, export([span(watch.now + offset - 10)], ON_NODE)))
        watch.ingest.traces(copy.deepcopy(sent[-1][1]))

    watch = start("", watch.now + 900)
    for samples, spans in sent:
        assert watch.ingest.samples(samples).stored == 0
        watch.ingest.traces(spans)

    assert stored_ends(sql) == [10, 30, 50][: len(offsets)]


def test_spans_that_came_before_the_first_offset_stay_in_line_with_their_samples(start):
    watch = start("", T0 + 600)
    spans, samples = scene(gpu_share_lost=0.35)

    for _ in range(2):
        watch.ingest.traces(skewed_spans(spans, 600))
        watch.ingest.samples(skewed_samples(samples, 600))
    watch.analyse()

    [incident] = incidents(watch)
    [deployment] = queries.summary(watch.database, PLAUSIBLE).deployments
    assert incident.cause == "gpu_neighbor"
    assert deployment.requests == len(spans.resource_spans[0].scope_spans[0].spans)


@pytest.mark.parametrize(
    ("node_offset", "gateway_offset"), [(600, None), (90, 0), (0, 90), (0, -90)], ids=str
)
@pytest.mark.long
def test_a_neighbor_is_named_at_its_true_time_as_the_data_arrives(start, hook, node_offset, gateway_offset):
    watch, node = start(webhook(hook.url)), troubled_node(gpu_share_lost=0.35)

    for second in (280, 340, 400, 470, 560):
        watch.now = T0 + second
        spans, samples = node.advance(watch.now)
        watch.ingest.samples(skewed_samples(samples, node_offset))
        if gateway_offset is None:
            watch.ingest.traces(skewed_spans(spans, node_offset))
        else:
            watch.ingest.traces(as_gateway(skewed_spans(spans, gateway_offset)))
        watch.analyse()
        watch.run("incidents")

    [incident] = incidents(watch)
    assert (incident.cause, incident.culprit.name) == ("gpu_neighbor", "embedder")
    assert seconds_of(incident) == pytest.approx((300, 420), abs=6)
    assert events(hook, "neighbor")[0] == "firing"
