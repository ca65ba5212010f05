"""Citus passes a query on one shard straight through, so only a fleet shows what it cannot plan."""

from contextlib import closing

import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service.counting import count
from tailgauge.store.citus import distribute
from tailgauge.store.database import Database
from tailgauge.store.schema import migrate
from tests.support.citus import CITUS_URL, citus_schema
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, at
from tests.support.scenes import troubled_node

pytestmark = pytest.mark.skipif(not CITUS_URL, reason="TAILGAUGE_TEST_CITUS_URL names no coordinator")

DAY = 86400
OBJECTIVES = f'{FIRST_TOKEN}contractual = true\n[[objective]]\nname = "all"\npreset = "chat"\ntenant = "*"\n'
RANGES = [(30, 590), (-7000, 7000), (-6 * DAY, DAY)]


@pytest.fixture
def database():
    with citus_schema() as url, closing(Database(url)) as opened:
        migrate(opened)
        yield opened


def questions(watch):
    [incident, *_] = watch.http.get("/api/v1/summary").json()["incidents"]
    [worst, *_] = watch.page("incident", id=incident["id"])["worst"]
    for first, last in RANGES:
        span = {"from": at(first), "to": at(last)}
        yield from ((f"v1/{route}", span) for route in ("summary", "report"))
        yield from ((f"internal/pages/{page}", span) for page in ("fleet", "gpus", "slowest"))
        for page in ("deployment", "breakdowns", "slowest"):
            yield f"internal/pages/{page}", span | {"name": "chat"}
            yield f"internal/pages/{page}", span | {"name": "chat", "tenant": "acme"}
    yield from ((f"v1/{route}", {}) for route in ("objectives", "baselines"))
    yield from ((f"internal/{one}", {}) for one in ("catalog", "report-choices", "pages/sla", "pages/setup"))
    yield "internal/side", {"deployment": "chat"}
    yield "internal/pages/incident", {"id": incident["id"]}
    yield from ((route, {"id": worst["trace_id"]}) for route in ("v1/requests", "internal/pages/request"))


def answers(watch):
    replies = {}
    for route, parameters in questions(watch):
        reply = watch.http.get(f"/api/{route}", params=parameters)
        assert reply.is_success, (route, reply.text)
        replies |= dict(leaves(reply.json(), (route, *parameters.values())))
    del replies["internal/catalog", "now"]
    return replies


def leaves(value, path):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(part, (*path, key))


def alike(this, that):
    """Sums of floats depend on their order, and charts round them to four digits."""
    return this == (pytest.approx(that, rel=0.002) if isinstance(that, float) else that)


def test_a_fleet_gets_the_same_answers_once_it_is_distributed_and_is_watched_as_before(pages, database):
    watch = pages(OBJECTIVES)
    nodes = [
        troubled_node(
            number,
            *((300, 420) if number else (700, 820)),
            name="chat" if number < 4 else "code",
            spec={"node": f"gpu-{number}", "tenants": ("acme", "globex")},
            **({"gpu_share_lost": 0.4} if number < 2 else {}),
        )
        for number in range(6)
    ]
    watch.play(nodes, 600)
    count(database, PLAUSIBLE, watch.now_us(), 60)
    watch.run("budgets")
    before = answers(watch)

    list(distribute(database, shards=4))

    watch.run("budgets")
    after = answers(watch)
    assert after.keys() == before.keys()
    assert [(key, before[key], one) for key, one in after.items() if not alike(before[key], one)] == []
    watch.play(nodes, 900)
    watch.run("counting", "check of objectives", "traffic", "budgets")
    found = watch.http.get("/api/v1/summary").json()["incidents"]
    assert sorted((one["node"], one["cause"]) for one in found) == [
        ("gpu-0", "gpu_neighbor"),
        ("gpu-1", "gpu_neighbor"),
    ]
    watch.now = T0 + 8 * DAY
    watch.run("counting", "report schedule", "report schedule")  # It waits for the week to hold still.
    assert watch.http.get("/api/v1/reports").json()["reports"]
