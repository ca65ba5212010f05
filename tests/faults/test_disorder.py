"""Batches that come twice, late or in any order, to two collectors."""

import random

import pytest

from tailgauge_agent.otlp.messages import Export
from tests.faults.audit import assert_whole, wait_for_analysis
from tests.faults.senders import TAKEN, over_grpc, over_http
from tests.faults.traffic import last_week, lately, of_spans
from tests.support.payloads import export, other_span
from tests.support.programs import eventually

pytestmark = pytest.mark.long

ORDERS = {
    "backwards": lambda batches: batches[::-1],
    "shuffled": lambda batches: random.Random(0).sample(batches, len(batches)),
    "samples late": lambda batches: sorted(batches, key=lambda one: not one.spans),
    "spans late": lambda batches: sorted(batches, key=lambda one: not one.samples),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_order_changes_nothing(rig, senders, order):
    rig.start(2)
    batches = ORDERS[order]([last_week(), *lately()])
    for quarter in range(4):
        senders.send(batches[quarter * len(batches) // 4 : (quarter + 1) * len(batches) // 4])
        wait_for_analysis(rig)  # So that conclusions are drawn from a part, and have to be revised.

    assert_whole(rig, senders.acknowledged)


def test_replays_change_nothing_and_late_data_makes_one_revision(rig, senders):
    rig.start(2)
    batches = [last_week(), *lately()]
    senders.send(one for batch in batches for one in [batch] * 2)  # Both at the same moment.
    assert_whole(rig, senders.acknowledged)
    incidents = rig.sql("SELECT id, start_time, seen_until FROM incidents ORDER BY id")

    rebatched = of_spans(Export.FromString(b"".join(one.body for one in batches if one.spans)))
    senders.send([rebatched, *batches])
    assert_whole(rig, senders.acknowledged)

    senders.send([last_week(seed=1)] * 3)
    assert_whole(rig, senders.acknowledged, revisions=2)
    assert rig.sql("SELECT id, start_time, seen_until FROM incidents ORDER BY id") == incidents


def test_wrappers_and_their_calls_race_to_different_collectors(rig, senders):
    first, second = rig.start(2)
    chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
    batches = []
    for number in range(40):
        outers = [other_span("chat m", chat) for _ in range(20)]
        inners = [other_span("chat m", chat, within=one) for one in outers]
        batches += [of_spans(export(spans)) for spans in (outers, inners)][:: number % 2 or -1]
    senders.send(batches)
    counts = "SELECT count(*), count(DISTINCT trace_id) FROM requests"
    assert rig.sql(counts) == [(800, 800)]

    assert {over_http(first, one) for one in batches} | {over_grpc(second, one) for one in batches} == {TAKEN}
    eventually(lambda: rig.sql("SELECT count(*) FROM rollups_pending") == [(0,)])
    assert (rig.sql(counts), rig.sql("SELECT sum(requests) FROM totals_hour")) == ([(800, 800)], [(800,)])
