from contextlib import closing

import psycopg
import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.store import backups, dropping, tables
from tailgauge.store.citus import distribute
from tailgauge.store.database import Database
from tailgauge.store.rollups import fold_pending
from tailgauge.store.schema import migrate
from tailgauge_agent.errors import TailgaugeError
from tests.conftest import url_of
from tests.support.citus import CITUS_URL, citus_schema
from tests.support.payloads import T0, batch, export, series, span
from tests.support.programs import run

needs_citus = pytest.mark.skipif(not CITUS_URL, reason="TAILGAUGE_TEST_CITUS_URL names no coordinator")
DAY = 86400


def traffic(day):
    return [
        export([span(T0 + day * DAY + n) for n in range(50)], {"service.name": f"model-{number}"})
        for number in range(12)
    ]


def contents(database):
    with database.snapshot() as connection:
        return {
            name: sorted(map(repr, connection.execute(table.select())))
            for name, table in tables.metadata.tables.items()
        }


@pytest.fixture
def filled():
    """On the coordinator alone, with some roll-ups folded and some pending."""
    with citus_schema() as url, closing(Database(url)) as database:
        migrate(database)
        ingest, sent = Ingest(database, Metrics()), traffic(0) + traffic(1)
        for one in sent:
            fold_pending(database)
            ingest.traces(one)
        ingest.samples(batch(series("gpu", "g", range(60), power_watts=9)))
        yield url, database, ingest, sent


@needs_citus
def test_the_command_moves_every_row_and_ingest_goes_on_as_before(filled):
    url, database, ingest, sent = filled
    before, summary = contents(database), queries.summary(database, PLAUSIBLE)
    next(moving := distribute(database))
    moving.close()  # As if it had been interrupted.

    first, again = (run("tailgauge", "distribute", "--database-url", url) for _ in range(2))

    assert (first.returncode, again.returncode) == (0, 0), first.stderr
    assert "Moved requests." in first.stdout and "Moved" not in again.stdout
    assert contents(database) == before
    assert queries.summary(database, PLAUSIBLE) == summary
    for one in sent + traffic(2):
        ingest.traces(one)
    assert sum(one.requests for one in queries.summary(database, PLAUSIBLE, None, 0).deployments) == 1800
    with psycopg.connect(url) as connection:
        by_worker = connection.execute(
            """SELECT sum(result::int) FROM run_command_on_placements('requests', 'SELECT count(*) FROM %s')
            GROUP BY nodename, nodeport"""
        ).fetchall()
    assert len(by_worker) == 2 and min(by_worker) > (0,) and sum(count for (count,) in by_worker) == 1800


@needs_citus
def test_sizes_are_those_on_the_workers(filled):
    _, database, _, _ = filled
    with database.snapshot() as connection:
        before = dropping.load_sizes(connection)
    list(distribute(database, shards=2))

    with database.snapshot() as connection:
        after = dropping.load_sizes(connection)

    assert all(after[kind] >= size > 0 for kind, size in before.items() if kind)


@needs_citus
def test_a_backup_restores_to_a_postgres_without_citus(filled, postgres, database_name, tmp_path):
    url, database, _, _ = filled
    list(distribute(database, shards=2))
    plain_url = f"{url_of(postgres, database_name)}&{url.rpartition('?')[2]}"

    backups.back_up(url, tmp_path / "dump")
    backups.restore(plain_url, tmp_path / "dump")

    with closing(Database(plain_url)) as restored:
        assert contents(restored) == contents(database)


def test_a_database_without_citus_is_told_what_it_lacks(database, postgres):
    with pytest.raises(TailgaugeError, match="has no Citus; install it"):
        list(distribute(database))


@needs_citus
def test_the_workers_wait_for_their_disks_whatever_the_role_prefers():
    with citus_schema() as url, psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE TABLE durable (id int CHECK (current_setting('synchronous_commit') = 'on'))")
        admin.execute("SELECT create_distributed_table('durable', 'id', shard_count => 2)")
        admin.execute("ALTER ROLE CURRENT_USER SET synchronous_commit = off")  # Citus sets it on every node.
        try:
            with closing(Database(url)) as database, database.transaction() as connection:
                assert connection.exec_driver_sql("INSERT INTO durable VALUES (1), (2), (3)").rowcount == 3
        finally:
            admin.execute("ALTER ROLE CURRENT_USER RESET synchronous_commit")
