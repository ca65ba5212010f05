"""Someone else's Postgres: unusual settings, and PgBouncer in front of it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.store.database import Database
from tailgauge.store.schema import migrate
from tests.support.compliance import FIRST_TOKEN, Watch
from tests.support.payloads import T0, export, span
from tests.support.pgbouncer import pgbouncer
from tests.support.programs import one_line_error, run
from tests.support.scenes import troubled_node

UNUSUAL_SETTINGS = {
    "DateStyle": "German",
    "IntervalStyle": "iso_8601",
    "TimeZone": "Asia/Kathmandu",
    "extra_float_digits": "-12",
    "bytea_output": "escape",
    "client_encoding": "LATIN1",
    "default_transaction_isolation": "serializable",
    "synchronous_commit": "off",
}


def answers_from(url, folder):
    """The summary and the objectives after a neighbor has slowed a replica."""
    with closing(Database(url)) as database:
        migrate(database)
        watch = Watch(database, folder, FIRST_TOKEN)
        watch.play([troubled_node(name="chat-東京", gpu_share_lost=0.4)], 480)
        watch.run("counting")
        return queries.summary(database, PLAUSIBLE), watch.standings("first-token")


def test_the_servers_settings_change_no_answer(admin, database_name, database_url, tmp_path):
    usual = answers_from(database_url, tmp_path)
    admin.execute(f"DROP DATABASE {database_name} WITH (FORCE)")
    admin.execute(f"CREATE DATABASE {database_name}")
    for name, value in UNUSUAL_SETTINGS.items():
        admin.execute(f"ALTER DATABASE {database_name} SET {name} = '{value}'")

    assert answers_from(database_url, tmp_path) == usual
    assert [incident.cause for incident in usual[0].incidents] == ["gpu_neighbor"]


def test_a_commit_waits_for_the_disk_whatever_the_server_prefers(admin, database_name, database):
    admin.execute(f"ALTER DATABASE {database_name} SET synchronous_commit = off")

    with database.transaction() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"


def test_a_database_that_takes_no_writes_is_not_ready(admin, database_name, collector):
    admin.execute(f"ALTER DATABASE {database_name} SET default_transaction_read_only = on")

    reply = collector.http.get("/readyz")

    assert reply.status_code == 503 and "read-only" in reply.json()["error"]


def test_every_batch_and_its_replay_is_taken_through_pgbouncer(admin, database_url, tmp_path):
    batches = [export(span(T0 + number + part / 10) for part in range(10)) for number in range(60)]
    with pgbouncer(tmp_path, database_url, pool_size=2) as url, closing(Database(url)) as database:
        migrate(database)
        # What pg_dump leaves behind in a session that the pooler then lends to others.
        with psycopg.connect(url, autocommit=True) as other_client:
            other_client.execute("SET search_path = ''")
        with ThreadPoolExecutor(4) as senders:
            list(senders.map(Ingest(database, Metrics()).traces, batches * 2))

        assert queries.summary(database, PLAUSIBLE).deployments[0].requests == 600


@pytest.mark.long
def test_a_backup_is_refused_only_where_the_pooler_would_spoil_it(admin, database, tmp_path):
    with pgbouncer(tmp_path, database.url) as url:
        refused = run("tailgauge", "backup", tmp_path / "backup.dump", f"--database-url={url}")
    with pgbouncer(tmp_path, database.url, pool_mode="session") as url:
        made = run("tailgauge", "backup", tmp_path / "backup.dump", f"--database-url={url}")

    assert "pooler in transaction mode" in one_line_error(refused)
    assert made.returncode == 0, made.stderr
