"""Two collectors under load, with replays and disorder. The leader is killed, and then Postgres."""

import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.faults.audit import assert_whole, problems, settle
from tests.faults.rig import Rig
from tests.faults.senders import NO_ANSWER, REFUSED, sending
from tests.faults.traffic import last_week, lately, muddled


@pytest.fixture(scope="module")
def aftermath(tmp_path_factory):
    with ExitStack() as stack:
        rig = Rig(tmp_path_factory.mktemp("faults"), stack)
        for _ in range(2):
            rig.launch()
        batches = muddled([last_week(), *lately(batch_seconds=24)], random.Random(0))
        senders = stack.enter_context(sending([one.ready() for one in rig.collectors]))
        leader = rig.leader()

        senders.send(batches[:12])
        with rig.holding(rig.LAST_WRITE):
            senders.offer(batches[12:70])
            rig.wait_until_blocked(leader, "INSERT INTO analysis_queue")
            leader.kill()
        # Its last word is made older, to spare CI the wait. A long test sits it out.
        oldest = "joined_at = (SELECT min(joined_at) FROM collectors)"
        rig.sql(f"UPDATE collectors SET seen_at = 'epoch' WHERE {oldest}")
        senders.wait(left=10)
        rig.kill_postgres()
        senders.offer(batches[70:])
        senders.wait_for_refusal()
        rig.postgres.start()
        senders.wait()
        settle(rig)
        yield SimpleNamespace(rig=rig, senders=senders)


def test_nothing_acknowledged_is_lost_or_doubled(aftermath):
    assert_whole(aftermath.rig, aftermath.senders.acknowledged)
    assert aftermath.senders.answers[NO_ANSWER] and aftermath.senders.answers[REFUSED]
    assert aftermath.rig.sql("SELECT count(*) FROM collectors") == [(1,)]
    assert "automatic recovery in progress" in aftermath.rig.postgres_log


def one_row(table):
    return f"(tableoid, ctid) = (SELECT tableoid, ctid FROM {table} LIMIT 1)"


def copy_of_a_row(table, change, chosen="true"):
    return f"""CREATE TEMPORARY TABLE copied AS SELECT * FROM {table} WHERE {chosen} LIMIT 1;
        UPDATE copied SET {change}; INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT * FROM copied;
        DROP TABLE copied"""


# Within a group, no damage sets off the check that another is meant for.
DAMAGE = {
    "lost": {
        "spans": f"DELETE FROM requests WHERE {one_row('requests')}",
        "samples": f"DELETE FROM sample_chunks WHERE {one_row('sample_chunks')}",
        "incidents": f"DELETE FROM incidents WHERE {one_row('incidents')}",
        "outbox": "DELETE FROM deliveries WHERE message LIKE '%report.issued%'",
    },
    "doubled": {
        "spans": copy_of_a_row("requests", "span_key = 1"),
        "incidents": copy_of_a_row("incidents", "id = -1"),
        "revisions": copy_of_a_row("reports", "revision = 2"),
        "alerts": copy_of_a_row("alerts", "id = 'twin', key = 'twin'", "name = 'neighbor'"),
    },
    "miscounted": {
        "rollups_minute": "UPDATE rollups_minute SET requests = requests + 1",
        "rollups_hour": "UPDATE rollups_hour SET ttft_seconds = ttft_seconds || substr(ttft_seconds, 1, 6)",
        "totals_minute": "UPDATE totals_minute SET last_end_time = first_end_time",
        "totals_5_minute": f"DELETE FROM totals_5_minute WHERE {one_row('totals_5_minute')}",
        "totals_hour": copy_of_a_row("totals_hour", "cohort_id = 1"),
        "totals_6_hour": "UPDATE totals_6_hour SET output_tokens = output_tokens - 1",
        "tallies_minute": "UPDATE tallies_minute SET good = good + 1, slow = slow - 1 WHERE slow > 0",
        "tallies_hour": copy_of_a_row("tallies_hour", "rule_id = 1"),
        "meters_minute": "UPDATE meters_minute SET checked_spans = checked_spans * 2",
        "meters_hour": "UPDATE meters_hour SET checked_spans = checked_spans + 1",
        "replica_steps": f"DELETE FROM replica_steps WHERE {one_row('replica_steps')}",
        "tails_hour": "UPDATE tails_hour SET decoding_seconds = decoding_seconds + 5",
        "digests": "UPDATE tails_hour SET windows = substr(windows, 21)",
        "report": """UPDATE reports SET document = replace(document, '"good":', '"good":-')""",
        "outbox": copy_of_a_row("deliveries", "id = -1", "message LIKE '%alert.firing%'"),
    },
    "stale": {
        "replica_windows": "UPDATE replica_windows SET slowest_tpot_seconds = slowest_tpot_seconds * 0.99"
    },
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_audit_finds_damage(aftermath, kind):
    with aftermath.rig.holding("; ".join(DAMAGE[kind].values())) as connection:
        found = problems(connection, aftermath.senders.acknowledged, aftermath.rig.hook.requests)

    assert DAMAGE[kind].keys() - found.keys() == set()


def test_the_audit_finds_a_webhook_that_was_lost_or_sent_under_a_second_id(aftermath):
    first, *others = list(aftermath.rig.hook.requests)
    twin = SimpleNamespace(headers={"webhook-id": "another"}, json=first.json)
    without = [one for one in others if one.headers["webhook-id"] != first.headers["webhook-id"]]

    with aftermath.rig.connect() as connection:
        for received in (without, [first, twin, *others]):
            assert "webhooks" in problems(connection, aftermath.senders.acknowledged, received)
