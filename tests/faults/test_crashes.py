"""Processes that die, restart or freeze under load."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.audit import assert_whole, wait_for_analysis
from tests.faults.senders import NO_ANSWER
from tests.faults.traffic import last_week, lately, muddled
from tests.support.programs import eventually

pytestmark = pytest.mark.long


def in_parts(count):
    batches = muddled([last_week(), *lately()], random.Random(count))
    size = -(-len(batches) // count)
    return [batches[first : first + size] for first in range(0, len(batches), size)]


@pytest.mark.parametrize(
    "table", ["analysis_queue", "totals_6_hour", "tallies_hour", "tails_hour", "deliveries"]
)
def test_a_collector_is_killed_at_the_last_write_of_each_kind_of_work(rig, senders, table):
    [collector] = rig.start()
    with rig.holding(f"LOCK {table} IN SHARE MODE"):
        senders.offer([last_week(), *lately()])
        rig.wait_until_blocked(collector, table)
        collector.kill()
    rig.start()
    senders.wait()

    assert_whole(rig, senders.acknowledged)


def test_collectors_are_killed_one_after_another_at_an_acknowledgement(rig, senders):
    for part in in_parts(3):
        [collector] = rig.start()
        senders.offer(part)
        senders.wait(left=len(part) // 2)
        collector.kill()
    rig.start()
    senders.wait()

    assert senders.answers[NO_ANSWER]
    assert_whole(rig, senders.acknowledged)


def kill_one_backend(rig):
    """Postgres then ends all the others, and recovers by itself."""
    with rig.holding("SELECT 1") as connection:
        crashes = rig.postgres_log.count("reinitializing")
        os.kill(connection.info.backend_pid, signal.SIGKILL)
        eventually(lambda: rig.postgres_log.count("reinitializing") > crashes)


@pytest.mark.parametrize("fault", ["kill", "restart", "kill one backend"])
def test_postgres_goes_away_again_and_again(rig, senders, fault):
    collectors = rig.start(2)
    for part in in_parts(3):
        senders.offer(part[:-1])
        senders.wait(left=len(part) // 2)
        if fault == "kill one backend":
            kill_one_backend(rig)
            senders.send(part[-1:])
            continue
        rig.kill_postgres() if fault == "kill" else rig.postgres.stop()
        senders.offer(part[-1:])
        senders.wait_for_refusal()
        assert [one.get(path).status_code for one in collectors for path in ("/healthz", "/readyz")] == [
            200,
            503,
        ] * 2
        rig.postgres.start()
        senders.wait()

    assert all(one.runs for one in collectors)
    assert_whole(rig, senders.acknowledged)


def test_the_survivor_takes_over_the_leaders_share_its_alerts_and_its_schedule(rig, senders):
    rig.start(2)
    eventually(lambda: rig.sql("SELECT min(seen_at) >= max(joined_at) FROM collectors") == [(True,)])
    batches = lately()
    senders.send(batches[:100])
    eventually(lambda: all(one.metric('tailgauge_analyses_total{result="done"}') for one in rig.collectors))
    rig.leader().kill()
    assert rig.sql("SELECT count(*) FROM incidents WHERE strpos(cause, 'neighbor') > 0") == [(0,)]

    senders.send([*batches[100:], last_week()])

    assert_whole(rig, senders.acknowledged, hurry=False)


def test_a_collector_that_freezes_with_a_lock_does_not_hold_up_the_other_for_good(rig, senders):
    """To Postgres, a machine that lost its power looks the same."""
    [frozen] = rig.start()
    batches = [last_week(), *lately()]
    with rig.holding("LOCK totals_6_hour IN SHARE MODE"):
        senders.send(batches[:100])
        wait_for_analysis(rig)
        rig.wait_until_blocked(frozen, "totals_6_hour")
        frozen.freeze()
    rig.start()
    senders.send(batches[100:])
    assert_whole(rig, senders.acknowledged)

    frozen.freeze(False)
    eventually(lambda: rig.sql("SELECT count(*) FROM collectors") == [(2,)])
    assert_whole(rig, senders.acknowledged)


def test_a_message_that_was_on_its_way_is_sent_again_with_the_same_id(rig, senders):
    [collector] = rig.start()
    rig.hook.hanging = True
    senders.offer([last_week(), *lately()])
    first = rig.hook.wait_for(1)[0]
    collector.kill()
    rig.hook.hanging = False
    rig.start()
    senders.wait()

    assert_whole(rig, senders.acknowledged)
    again = [one for one in rig.hook.requests if one.headers["webhook-id"] == first.headers["webhook-id"]]
    assert len(again) > 1
    assert {one.body for one in again} == {first.body}


def test_two_collectors_that_issue_a_report_at_once_make_one(rig, senders):
    collectors = rig.start(2)
    with ThreadPoolExecutor(2) as threads:
        with rig.holding("LOCK reports IN SHARE MODE"):
            senders.send([last_week(), *lately()])
            wait_for_analysis(rig)

            def ask(collector):
                return eventually(lambda: collector.get("/api/v1/report").headers.get("tailgauge-revision"))

            revisions = threads.map(ask, collectors)
            waiting = """SELECT count(DISTINCT application_name) FROM pg_stat_activity
                WHERE wait_event = 'advisory' OR wait_event = 'relation' AND strpos(query, 'reports') > 0"""
            eventually(lambda: rig.sql(waiting) == [(2,)])
        assert list(revisions) == ["1", "1"]

    assert_whole(rig, senders.acknowledged)
