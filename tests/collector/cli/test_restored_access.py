"""A restore brings back no token that was revoked after the backup."""

import gzip
import json
import time
from contextlib import closing

import alembic.command
import httpx
import pytest
from alembic.config import Config
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tailgauge.store import backups
from tailgauge.store.database import Database
from tailgauge_agent.credentials import Credentials, NoTokenError
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.urls import collector_session
from tests.conftest import url_of
from tests.support.access import bearer
from tests.support.needs import ROOT
from tests.support.payloads import export, span
from tests.support.programs import free_port, running

SUPPLIED, REPLACEMENT = "a" * 32, "b" * 32


@pytest.fixture
def new_url(postgres, admin):
    """An empty database, as on a new machine."""
    admin.execute("CREATE DATABASE new_machine")
    yield url_of(postgres, "new_machine")
    admin.execute("DROP DATABASE new_machine WITH (FORCE)")


def command(url, *arguments, environment=None):
    arguments = [*map(str, arguments), f"--database-url={url}"]
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False).stdout


def create_token(url, file, role="read"):
    file.write_text(command(url, "token", "create", file.stem, f"--role={role}"))
    return file


def names_in_force(url):
    listed = json.loads(command(url, "token", "list", "--json"))["tokens"]
    return [token["name"] for token in listed if not token["revoked_at"]]


def test_only_a_token_that_the_operator_resumes_is_in_force(
    postgres, database, database_url, new_url, tmp_path
):
    early, late, kept = (create_token(database_url, tmp_path / name) for name in ("early", "late", "kept"))
    command(database_url, "token", "revoke", "early")
    command(database_url, "backup", tmp_path / "backup")
    command(database_url, "token", "revoke", "late")
    newer = create_token(database_url, tmp_path / "late.new")

    said = command(new_url, "restore", tmp_path / "backup")

    assert names_in_force(new_url) == []
    assert "suspended: kept, late." in said
    assert "(suspended)" in command(new_url, "token", "list")
    command(new_url, "token", "resume", kept)
    command(new_url, "token", "revoke", "late")
    for file, words in [(early, "was revoked"), (late, "was revoked"), (newer, "newer than the backup")]:
        with pytest.raises(TailgaugeError, match=words):
            command(new_url, "token", "resume", file)
    assert names_in_force(new_url) == ["kept"]

    command(new_url, "token", "suspend")
    create_token(new_url, tmp_path / "kept.new")
    with pytest.raises(TailgaugeError, match="has replaced this one"):
        command(new_url, "token", "resume", kept)


def test_an_interrupted_restore_of_an_older_schema_leaves_no_token_in_force(
    postgres, database_url, new_url, tmp_path, sql, monkeypatch
):
    with closing(Database(database_url)) as old, old.transaction() as connection:
        config = Config()
        config.set_main_option("script_location", str(ROOT / "migrations"))
        config.attributes["connection"] = connection
        alembic.command.upgrade(config, "0010")
    sql("INSERT INTO tokens VALUES ('digest', 'old', 'admin', NULL, now(), NULL)")
    command(database_url, "backup", tmp_path / "backup")

    def interrupt(database):
        raise TailgaugeError("interrupted")

    monkeypatch.setattr(backups, "migrate", interrupt)
    with pytest.raises(TailgaugeError, match="interrupted"):
        command(new_url, "restore", tmp_path / "backup")

    assert names_in_force(new_url) == []
    assert "old" in command(new_url, "token", "list")


@pytest.mark.long
def test_supplied_tokens_and_sessions_stay_ended_and_an_agent_resumes_with_its_spool(
    postgres, database, database_url, new_url, tmp_path
):
    nodes, port = create_token(database_url, tmp_path / "nodes", "ingest"), free_port()
    url = f"http://127.0.0.1:{port}"

    def collector(database_url, **supplied):
        flags = ["--auth", f"--port={port}", "--grpc-port=0", f"--database-url={database_url}"]
        environment = {f"TAILGAUGE_{role.upper()}_TOKEN": token for role, token in supplied.items()}
        return running(tmp_path, "tailgauge", "collector", *flags, environment=environment)

    def status(token, **headers):
        return httpx.get(f"{url}/api/v1/whoami", headers=bearer(token) | headers).status_code

    with collector(database_url, admin=SUPPLIED) as program:
        session = httpx.post(
            f"{program.collector}/api/internal/sessions",
            json={"lifetime_seconds": 600},
            headers=bearer(SUPPLIED),
        ).json()
        command(database_url, "backup", tmp_path / "backup")
        command(database_url, "token", "revoke", "supplied-admin")
    # The backup does not know this one, which may have been supplied and revoked since.
    command(new_url, "restore", tmp_path / "backup", environment={"TAILGAUGE_READ_TOKEN": REPLACEMENT})

    with collector(new_url, admin=SUPPLIED, read=REPLACEMENT) as program:
        assert program.collector == url
        assert [status(SUPPLIED), status(REPLACEMENT)] == [401, 401]
        assert "tailgauge token resume" in program.output
        admin = create_token(new_url, tmp_path / "admin", "admin").read_text().strip()
        assert [status(admin), status(admin, **{"Tailgauge-Session": session["id"]})] == [200, 401]

        with (
            closing(Spool(tmp_path / "spool", 10**6)) as spool,
            collector_session(url, 60, Credentials.given(nodes)) as http,
        ):
            spool.put("traces", 1, gzip.compress(export([span(time.time())]).SerializeToString()))
            sender = Sender(spool, http)
            with pytest.raises(NoTokenError):
                sender.send_one()
            command(new_url, "token", "resume", nodes)
            assert sender.send_one()
        summary = httpx.get(f"{url}/api/v1/summary", headers=bearer(admin)).json()
        assert [deployment["requests"] for deployment in summary["deployments"]] == [1]
