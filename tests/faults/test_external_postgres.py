"""Real collectors on a Postgres that is run as others run theirs."""

import random

import pytest

from tests.faults.audit import assert_whole
from tests.faults.senders import REFUSED
from tests.faults.traffic import last_week, lately, muddled
from tests.support.pgbouncer import pgbouncer

pytestmark = pytest.mark.long


def test_crashes_lose_nothing_where_the_server_would_not_wait_for_its_disk(rig, senders):
    rig.sql("ALTER SYSTEM SET synchronous_commit = off")
    rig.sql("ALTER SYSTEM SET wal_writer_delay = '10s'")  # So that each crash would lose something.
    rig.sql("SELECT pg_reload_conf()")
    rig.start()
    batches = [last_week(), *lately()]

    for first in range(0, len(batches), 70):
        senders.send(batches[first : first + 70])
        rig.kill_postgres()
        rig.postgres.start()

    assert_whole(rig, senders.acknowledged)


def test_two_collectors_store_analyse_alert_and_report_through_pgbouncer(rig, senders, tmp_path):
    with pgbouncer(tmp_path, rig.postgres.url) as url:
        for collector in [rig.launch(url) for _ in range(2)]:
            collector.ready()

        senders.send(muddled([last_week(), *lately()], random.Random(0)))

        assert_whole(rig, senders.acknowledged)
        assert not senders.answers[REFUSED]
        assert not any("cannot use the database" in collector.program.output for collector in rig.collectors)
