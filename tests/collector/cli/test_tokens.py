import json
import os
import re
import shlex
from pathlib import Path

import httpx
import pytest
import typer
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tailgauge.cli.settings import load_settings
from tailgauge.cli.tokens import record_supplied, supplied_tokens
from tailgauge.model.access import digest_of
from tailgauge.store.tokens import load_holders
from tailgauge_agent.credentials import Credentials, NoTokenError
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.tls import checked_tls
from tests.support.access import bearer, certificates, guarded, make_token
from tests.support.compliance import Watch
from tests.support.exporters import http_exporter, sdk_spans
from tests.support.needs import ROOT
from tests.support.programs import ANY_PORTS, eventually, one_line_error, run, running, serving_app

FIRST, SECOND = "a" * 32, "b" * 32


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def token(database, database_url, monkeypatch):
    monkeypatch.setenv("TAILGAUGE_DATABASE_URL", database_url)
    return lambda *arguments: invoke("token", *arguments).stdout


def in_force(database):
    with database.snapshot() as connection:
        return {digest: holder.label for digest, holder in load_holders(connection).items()}


def test_a_token_is_made_listed_and_revoked(token, database):
    secret = token("create", "[bold]acme", "--role=read", "--tenant=acme").strip()

    assert in_force(database) == {digest_of(secret): "read, tenant acme only"}
    assert re.search(r"\[bold\]acme +read, tenant acme only", token("list"))
    assert secret not in token("list") + token("list", "--json")
    for arguments, words in [
        (["create", "[bold]acme", "--role=admin"], "revoke it"),
        (["create", "x", "--role=read", "--tenant= "], "blank"),
        (["create", "x", "--role=admin", "--tenant=acme"], "--role read"),
        (["create", "supplied-admin", "--role=admin"], "cannot"),
        (["revoke", secret], "^no token in force has that name"),
    ]:
        with pytest.raises(TailgaugeError, match=words):
            token(*arguments)

    token("revoke", "[bold]acme")
    assert in_force(database) == {}
    token("create", "[bold]acme", "--role=admin")
    assert [bool(one["revoked_at"]) for one in json.loads(token("list", "--json"))["tokens"]] == [True, False]


def test_a_supplied_token_replaces_the_last_and_stays_revoked(token, database, monkeypatch, tmp_path):
    monkeypatch.setenv("TAILGAUGE_INGEST_TOKEN_FILE", str(tmp_path / "token"))

    def start_with(secret):
        (tmp_path / "token").write_text(f"{secret}\n")
        record_supplied(database, supplied_tokens())
        return in_force(database)

    for secret in (FIRST, FIRST, SECOND, FIRST):  # The last is a roll-back.
        assert start_with(secret) == {digest_of(secret): "ingest"}
    token("revoke", "supplied-ingest")
    assert start_with(FIRST) == {}
    for secret, words in [("short", "32 characters"), ("", "32"), (make_token(database, "admin"), "admin")]:
        with pytest.raises(TailgaugeError, match=words):
            start_with(secret)
    monkeypatch.setenv("TAILGAUGE_ADMIN_TOKEN", SECOND)
    with pytest.raises(TailgaugeError, match="must differ"):
        start_with(SECOND)


def test_each_command_that_reaches_a_collector_takes_a_token_and_a_ca(database, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    commands = list(typer.main.get_command(app).commands.values())
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        flags = [flag for parameter in command.params for flag in parameter.opts]
        assert flags.count("--url") == flags.count("--token-file") == flags.count("--ca-file"), command.name

    tls, ca_file = certificates(tmp_path)
    with guarded(Watch(database, tmp_path, ""), tls) as closed:
        (tmp_path / "token").write_text(closed.tokens["read"])
        asking = ["alerts", "log", "--json", "--url", closed.url, "--ca-file", ca_file]

        assert json.loads(invoke(*asking, "--token-file", tmp_path / "token").stdout) == {"deliveries": []}
        with pytest.raises(NoTokenError, match="--token-file or TAILGAUGE_TOKEN"):
            invoke(*asking)


def test_a_bad_secret_or_certificate_is_named_and_not_repeated(tmp_path, monkeypatch):
    tls, ca_file = certificates(tmp_path)
    monkeypatch.setenv("TAILGAUGE_TOKEN", "top secret\nmore")
    for attempt, words in [
        (Credentials.given, "TAILGAUGE_TOKEN must hold one token"),
        (lambda: Credentials.given(Path("top secret")), "cannot read the token file"),
        (Credentials(ca_file=tls.key).trust, "no PEM certificate"),
        (lambda: checked_tls(tls.certificate, None), "both"),
        (lambda: checked_tls(ca_file, tls.key), "not a PEM certificate and its key"),
        (lambda: checked_tls(tls.certificate, tmp_path / "absent"), "cannot read .*absent"),
    ]:
        with pytest.raises(TailgaugeError, match=words) as raised:
            attempt()
        assert "top secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('allowed_hosts = ["https://a.example"]', "host names with no port"),
        ('allowed_hosts = ["*"]', "host names with no port"),
        ('oidc_issuer = "https://a.example"', "has no oidc_people"),
        ('oidc_issuer = "http://a.example"', "an https URL"),
        ('oidc_people = { "*" = "read" }', "oidc_people cannot be used"),
        ('oidc_people = { "a@a.example" = "tenant:" }', "oidc_people cannot be used"),
    ],
)
def test_mistakes_in_the_access_settings_name_their_mend(tmp_path, line, words):
    (tmp_path / "config.toml").write_text(f"[server]\n{line}\n")

    with pytest.raises(TailgaugeError) as raised:
        load_settings(tmp_path / "config.toml", {}, tmp_path, demo=False)
    assert any(words in str(one) for one in raised.value.mistakes)


@pytest.mark.long
@pytest.mark.parametrize(
    "flag", ["--host=0.0.0.0", "--allow-host=a.example", "--auth", "--dashboard-host=0.0.0.0"]
)
def test_it_does_not_start_without_a_token_and_its_advice_works(tmp_path, flag):
    up = ["up", *ANY_PORTS, "--dashboard-port=0", f"--data-dir={tmp_path / 'my data'}", flag]
    up.append("--encrypted-elsewhere")

    advice = re.search("`(tailgauge token create .*)`", one_line_error(run("tailgauge", *up)))[1]
    secret = run(*shlex.split(advice)).stdout.strip()

    with running(tmp_path, "tailgauge", *up) as program:
        summary = f"{program.collector}/api/v1/summary"
        assert [httpx.get(summary, headers=bearer(one)).status_code for one in (None, secret)] == [401, 200]
        assert httpx.get(program.dashboard).status_code == 401
        for url in (summary, program.dashboard):
            foreign = httpx.get(url, headers={"Host": "a.example"}).status_code
            is_exposed = flag.startswith("--host" if url == summary else "--dashboard-host")
            assert foreign == (401 if is_exposed or "allow" in flag else 403)
            assert httpx.get(url, headers={"Origin": "https://b.example"}).status_code == 403


@pytest.mark.long
def test_the_demo_and_its_agent_work_on_any_address_with_a_certificate_for_another_name(tmp_path):
    tls, _ = certificates(tmp_path, "tailgauge.example")
    flags = [*ANY_PORTS, "--dashboard-port=0", f"--data-dir={tmp_path}/data", "--host=0.0.0.0", "--agent"]
    flags += [f"--tls-cert={tls.certificate}", f"--tls-key={tls.key}"]
    with running(
        tmp_path, "tailgauge", "demo", *flags, environment={"TAILGAUGE_READ_TOKEN": FIRST}
    ) as program:
        url = program.find(r"Collector +(https://\S+)")
        with httpx.Client(base_url=url, verify=False, headers=bearer(FIRST), timeout=60) as http:
            assert len(http.get("/api/v1/summary").json()["deployments"]) > 3
            assert http_exporter(program).export(sdk_spans(1, {"service.name": "real"})).name == "SUCCESS"
            eventually(lambda: http.get("/api/v1/summary?deployment=real").json()["deployments"])
            assert "Sign in" in http.get(program.find(r"Dashboard +(https://\S+)")).text
        lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in program.descendants()]
    assert not re.search(f"tg_|{FIRST}|Traceback", " ".join([*lines, program.output]))


@pytest.mark.long
def test_the_agents_commands_and_import_use_an_ingest_token(database, database_url, tmp_path, sql):
    tls, ca_file = certificates(tmp_path)
    (file := tmp_path / "token").write_text("tg_wrong")
    secret, given = make_token(database, "ingest"), [f"--token-file={file}", f"--ca-file={ca_file}"]
    flags = [*ANY_PORTS, "--auth", f"--tls-cert={tls.certificate}", f"--tls-key={tls.key}"]
    environment = {"TAILGAUGE_DATABASE_URL": database_url}
    with running(tmp_path, "tailgauge", "collector", *flags, environment=environment) as collector:
        url = collector.find(r"Collector +(https://\S+)")
        reach = [f"--collector={url}", *given]
        assert "access: the collector at" in run("tailgauge-agent", "doctor", *reach).stdout
        with running(
            tmp_path, "tailgauge-agent", "run", *reach, *ANY_PORTS, f"--state-dir={tmp_path}/a"
        ) as agent:
            assert http_exporter(agent).export(sdk_spans(3)).name == "SUCCESS"
            agent.find("(unknown or revoked.*keeping the data)")
            for header in ({"Host": "evil.example"}, {"Origin": "https://evil.example"}):
                assert (
                    httpx.post(agent.find(r"(http://\S+/v1/traces)"), json={}, headers=header).status_code
                    == 403
                )
            file.write_text(secret)
            eventually(lambda: sql("SELECT count(*) FROM requests") == [(3,)])
        assert "access:" not in run("tailgauge-agent", "doctor", *reach).stdout

        async def refusing(scope, receive, send):
            await send({"type": "http.response.start", "status": 429})
            await send({"type": "http.response.body"})

        with serving_app(refusing) as upstream:
            tap = ["tap", "--port=0", f"--upstream={upstream}", f"--otlp-endpoint={url}", given[0]]
            with running(tmp_path, "tailgauge-agent", *tap, f"--collector-ca-file={ca_file}") as program:
                httpx.post(
                    program.find(r"Tap +(\S+)") + "/v1/completions", json={"model": "m", "prompt": "x"}
                )
                eventually(lambda: sql("SELECT count(*) FROM requests") == [(4,)])

        imported = run(
            "tailgauge", "import", *(ROOT / "examples/vllm-cpu").glob("*.gz"), f"--url={url}", *given
        )
        assert (imported.returncode, "Imported into" in imported.stdout) == (0, True), imported.stderr
    assert secret not in collector.output + agent.output + program.output


@pytest.mark.parametrize("name", ["typo", "."])
def test_a_mistyped_data_folder_is_not_taken_for_one_without_tokens(tmp_path, name):
    result = run("tailgauge", "token", "list", "--data-dir", tmp_path / name)

    assert "no data folder" in one_line_error(result)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_token_for_a_new_data_folder_says_so(tmp_path):
    create = ("tailgauge", "token", "create", "--role=read", "--data-dir", tmp_path / "new")
    first, second = run(*create, "one"), run(*create, "two")

    assert f"new data folder, {tmp_path / 'new'}" in first.stderr
    assert (second.returncode, "new data folder" in second.stderr) == (0, False)
    assert len(first.stdout.split()) == 1
