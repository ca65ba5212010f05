import itertools
import threading
from contextlib import closing

import psycopg
import pytest

from tailgauge.model.times import PLAUSIBLE
from tailgauge.service import queries
from tailgauge.service.crew import Crew
from tailgauge.store import backups
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge_agent.errors import TailgaugeError
from tests.conftest import url_of
from tests.support.citus import CITUS_URL
from tests.support.payloads import T0, batch, export, series, span
from tests.support.programs import one_line_error, run


@pytest.fixture
def empty_url(postgres, admin):
    admin.execute("CREATE DATABASE restored")
    yield url_of(postgres, "restored")
    admin.execute("DROP DATABASE restored WITH (FORCE)")


def test_a_backup_under_ingest_restores_to_one_moment(
    service, postgres, database_url, empty_url, tmp_path, monkeypatch
):
    commands, start_child, stop = [], backups.start_child, threading.Event()
    monkeypatch.setattr(
        backups,
        "start_child",
        lambda *given, **more: commands.append(given[0]) or start_child(*given, **more),
    )

    def send():
        for number in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count()):
            service.ingest.traces(export([span(T0 + number) for _ in range(10)]))

    service.ingest.traces(export([span() for _ in range(10)]))
    service.work()
    (sender := threading.Thread(target=send)).start()
    try:
        backups.back_up(database_url, path := tmp_path / "a b.dump")
    finally:
        stop.set()
        sender.join()
    (cut := tmp_path / "cut.dump").write_bytes(path.read_bytes()[:-200])
    with pytest.raises(TailgaugeError, match="pg_restore failed"):
        backups.restore(empty_url, cut)
    backups.restore(empty_url, path)

    with closing(Database(empty_url)) as restored:
        [raw], [summed] = (
            queries.summary(restored, PLAUSIBLE, None, most).deployments for most in (10**6, 0)
        )
    assert raw.requests == summed.requests >= 10
    assert (raw.exact, summed.exact, path.stat().st_mode & 0o777) == (True, False, 0o600)
    assert psycopg.conninfo.conninfo_to_dict(database_url)["password"] not in str(commands)
    with pytest.raises(TailgaugeError, match="never overwrites"):
        backups.restore(empty_url, path)
    with pytest.raises(TailgaugeError, match="exists already"):
        backups.back_up(empty_url, cut)


def test_nothing_is_made_of_the_wrong_database_or_file(empty_url, tmp_path):
    (tmp_path / "notes").write_text("hello")

    with pytest.raises(TailgaugeError, match="holds nothing of tailgauge"):
        backups.back_up(empty_url, tmp_path / "new")
    with pytest.raises(TailgaugeError, match="is not a file that"):
        backups.restore(empty_url, tmp_path / "notes")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.skipif(not CITUS_URL, reason="TAILGAUGE_TEST_CITUS_URL names no coordinator")
def test_distributed_tables_are_not_backed_up_while_a_collector_runs(database, database_url, tmp_path):
    crew = Crew(database)
    crew.check_in(0, None)

    with pytest.raises(TailgaugeError, match="stop the collectors first"):
        backups.back_up(database_url, tmp_path / "dump")

    assert list(tmp_path.iterdir()) == []
    crew.leave()
    backups.back_up(database_url, tmp_path / "dump")


@pytest.mark.long
def test_the_commands_go_from_an_external_database_to_an_embedded_one_and_back(
    service, postgres, database, database_url, empty_url, tmp_path
):
    service.ingest.traces(export([span(T0 + n) for n in range(200)]))
    service.ingest.samples(batch(series("gpu", "g", range(60), power_watts=9)))
    service.work()
    folder = ("--data-dir", tmp_path / "data")

    assert "no data folder" in one_line_error(run("tailgauge", "backup", tmp_path / "two", *folder))
    for step in (
        ("backup", tmp_path / "one", "--database-url", database_url),
        ("restore", tmp_path / "one", *folder),
    ):
        assert (result := run("tailgauge", *step)).returncode == 0, result.stderr
    assert "never overwrites" in one_line_error(run("tailgauge", "restore", tmp_path / "one", *folder))
    with embedded_postgres(tmp_path / "data"):
        assert run("tailgauge", "backup", tmp_path / "two", *folder).returncode == 0
    assert run("tailgauge", "restore", tmp_path / "two", "--database-url", empty_url).returncode == 0

    with closing(Database(empty_url)) as restored:
        assert queries.summary(restored, PLAUSIBLE) == queries.summary(database, PLAUSIBLE)
