"""Requests by id, replicas' health and baselines, over HTTP and from the command line."""

import json

import pytest

from tailgauge.model.times import SECOND_US
from tailgauge.service import lookups
from tests.support.payloads import T0, export, span
from tests.support.programs import run
from tests.support.scenes import troubled_node


@pytest.fixture
def health(database):
    def at(second):
        replicas = lookups.health(database, "chat", None, (T0 + second) * SECOND_US).replicas
        return {one.node: one for one in replicas}

    return at


def test_a_request_is_explained_by_either_id(collector, live, sql):
    live(troubled_node(spec={"request_ids": True}, gpu_share_lost=0.35), 600)
    during = f"end_time > to_timestamp({T0 + 360}) ORDER BY end_time LIMIT 1"
    [(trace_id, request_id)] = sql(
        f"SELECT trace_id, replace(request_id, chr(1), 'chatcmpl-') FROM requests WHERE {during}"
    )

    by_trace = collector.http.get("/api/v1/requests", params={"id": trace_id.hex}).json()
    printed = run("tailgauge", "explain", request_id, "--url", collector.url)

    [found] = by_trace["requests"]
    assert (found["request_id"], [one["cause"] for one in found["incidents"]]) == (
        request_id,
        ["gpu_neighbor"],
    )
    assert found["split"]["unexplained_seconds"] / found["e2e_seconds"] == pytest.approx(0.3, abs=0.08)
    assert all(
        text in printed.stdout
        for text in ("(simulated)", "Waiting on the batch", "hbm_bandwidth_ratio", "embedder")
    )


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/api/v1/requests?id=nothing%00'", 404, "no stored request"),
        ("/api/v1/requests", 400, "'id'"),
        ("/api/v1/incidents/7", 404, "no incident 7"),
        (f"/api/v1/incidents/{10**30}/evidence", 404, "no incident"),
        ("/api/v1/incidents/seven", 400, "incident_id"),
        ("/api/v1/replicas/health?deployment=chatt", 404, "no deployment 'chatt'"),
        ("/api/v1/baselines?deployment=chatt", 404, "no deployment 'chatt'"),
        ("/api/v1/baselines?deployment=chat&replica=x", 404, "these are: chat"),
    ],
)
def test_a_mistake_is_named(collector, service, path, status, words):
    service.ingest.traces(export([span()]))

    reply = collector.http.get(path)

    assert (reply.status_code, words in reply.json()["error"]) == (status, True)


def test_a_baseline_is_pinned_from_the_command_line_once_there_is_one(collector, live):
    node = troubled_node()
    live(node, 10)
    early = run("tailgauge", "baseline", "pin", "chat", "--url", collector.url)
    assert (early.returncode, "still learning" in early.stderr) == (2, True)
    live(node, 200)

    pinned = run("tailgauge", "baseline", "pin", "chat", "--url", collector.url, "--json")

    assert [one["state"] for one in json.loads(pinned.stdout)["baselines"]] == ["pinned"]
    misspelt = collector.http.post(
        "/api/v1/baselines", json={"action": "reset", "deployment": "chat", "replika": "x"}
    )
    assert (misspelt.status_code, "replika" in misspelt.json()["error"]) == (400, True)


def test_health_follows_a_neighbor_and_is_never_green_without_data(live, health):
    nodes = [troubled_node(gpu_share_lost=0.35), troubled_node(seed=1, spec={"node": "gpu-08"})]
    states = {}
    for second in (15, 290, 340, 480):
        live(nodes, second)
        states[second] = health(second)

    assert [(one["gpu-07"].state, one["gpu-07"].drain) for one in states.values()] == [
        ("learning", False),
        ("healthy", False),
        ("degraded", True),
        ("healthy", False),
    ]
    assert {one.state for one in health(515).values()} == {"unknown"}
    slow, sound = states[340].values()
    assert (slow.slowdown, sound.slowdown) == pytest.approx((1.45, 1), abs=0.08)
    assert (slow.cause, sound.drain, 0.5 < sound.headroom_ratio < 1) == ("gpu_neighbor", False, True)
    assert {(one.state, one.slowdown, one.headroom_ratio) for one in health(600).values()} == {
        ("unknown", None, None)
    }


@pytest.mark.parametrize(
    ("trouble", "drained"), [({"load_factor": 7}, [False, False]), ({"gpu_share_lost": 0.3}, [False, True])]
)
def test_own_load_is_never_drained_nor_more_than_half_of_a_deployment(live, health, trouble, drained):
    worse = {name: 1.5 * value for name, value in trouble.items()}
    nodes = [troubled_node(**trouble), troubled_node(seed=1, spec={"node": "gpu-08"}, **worse)]
    live(nodes, 290)
    live(nodes, 360)

    states = health(360).values()

    assert [(one.state, one.drain) for one in states] == [("degraded", drain) for drain in drained]
    assert all((one.headroom_ratio == 0) == ("load_factor" in trouble) for one in states)


def test_the_health_route_lists_nothing_where_nothing_runs(collector):
    assert collector.http.get("/api/v1/replicas/health").json() == {"replicas": []}
