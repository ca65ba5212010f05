"""Off loopback, nothing takes or sends a token in clear text unless encryption is stated."""

import json

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tailgauge_agent import serving
from tailgauge_agent.errors import TailgaugeError
from tests.support.access import bearer
from tests.support.programs import ANY_PORTS, eventually, running

TOKEN = "a" * 32
VARIABLE = "TAILGAUGE_ENCRYPTED_ELSEWHERE"


@pytest.fixture
def remote():
    """A stand-in collector on this machine, at an address that is not loopback's, and the tokens it got."""
    seen = []

    async def answer(scope, receive, send):
        seen.append(Request(scope).headers.get("authorization"))
        await JSONResponse({"deliveries": []})(scope, receive, send)

    listener = serving.listen("127.0.0.1", 0, "")
    url = f"http://0.0.0.0:{serving.port_of(listener)}"
    with serving.serve_http(answer, listener), pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "*")
        patch.setenv("no_proxy", "*")
        yield url, seen


def refusal(folder, *command, environment):
    """Return the one line with which a command refuses to start. One that starts fails the test."""
    with running(folder, *command, environment=environment) as program:
        eventually(lambda: program.process.poll() is not None or "Ctrl-C" in program.output)
        assert program.process.poll() == 2, program.output
    [line] = program.output.splitlines()
    assert TOKEN not in line
    return line


def test_a_command_sends_its_token_only_once_encryption_is_stated(remote):
    url, seen = remote

    def ask(*flags, url=url, **environment):
        arguments = ["alerts", "log", "--json", f"--url={url}", *flags]
        return json.loads(CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False).stdout)

    for environment in ({}, {VARIABLE: "false"}):
        with pytest.raises(TailgaugeError, match=r"clear text; use https://.*--encrypted-elsewhere"):
            ask(TAILGAUGE_TOKEN=TOKEN, **environment)
    with pytest.raises(TailgaugeError, match="clear text"):
        ask(url=url.replace("://", "://user:password@"))
    with pytest.raises(TailgaugeError, match=f"{VARIABLE} must be true or false"):
        ask(TAILGAUGE_TOKEN=TOKEN, **{VARIABLE: "maybe"})
    assert seen == []

    ask()
    ask("--encrypted-elsewhere", TAILGAUGE_TOKEN=TOKEN)
    ask(TAILGAUGE_TOKEN=TOKEN, **{VARIABLE: "true"})
    assert seen == [None, f"Bearer {TOKEN}", f"Bearer {TOKEN}"]


def test_certify_sends_its_api_key_only_once_encryption_is_stated(tmp_path, remote):
    url, seen = remote

    def certify(*flags):
        arguments = ["certify", url, f"--output={tmp_path}/certificate", *flags]
        CliRunner().invoke(app, arguments, env={"TAILGAUGE_API_KEY": TOKEN}, catch_exceptions=False)

    with pytest.raises(TailgaugeError, match="in clear text"):
        certify()
    assert seen == []

    with pytest.raises(TailgaugeError, match="--model"):  # The stand-in lists none.
        certify("--encrypted-elsewhere")
    assert set(seen) == {f"Bearer {TOKEN}"}


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "tailgauge-agent run --collector={url} --port=0 --grpc-port=0 --state-dir={folder}/state",
        "tailgauge-agent tap --otlp-endpoint={url} --upstream={url} --port=0",
        "tailgauge dashboard --url={url} --port=0",
    ],
)
def test_a_program_does_not_start_to_send_a_token_in_clear_text(tmp_path, remote, command):
    url, seen = remote
    command = command.format(url=url, folder=tmp_path).split()

    assert "in clear text" in refusal(tmp_path, *command, environment={"TAILGAUGE_TOKEN": TOKEN})
    assert seen == []


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "collector --host=0.0.0.0 --port=0 --grpc-port=0",
        "up --dashboard-host=0.0.0.0 --port=0 --grpc-port=0 --dashboard-port=0 --data-dir={folder}/data",
        "dashboard --host=0.0.0.0 --port=0 --url={url}",
    ],
)
def test_a_server_does_not_start_to_take_tokens_in_clear_text(tmp_path, database_url, collector, command):
    environment = {"TAILGAUGE_DATABASE_URL": database_url, "TAILGAUGE_ADMIN_TOKEN": TOKEN}
    command = command.format(url=collector.url, folder=tmp_path).split()

    line = refusal(tmp_path, "tailgauge", *command, environment=environment)

    assert "in clear text; give --tls-cert" in line
    assert "--encrypted-elsewhere" in line


@pytest.mark.long
def test_the_config_key_states_it_and_a_dashboard_does_not_pass_on_visitors_tokens_without(
    tmp_path, database_url, monkeypatch
):
    monkeypatch.setenv("no_proxy", "*")
    (config := tmp_path / "tailgauge.toml").write_text("[server]\nencrypted_elsewhere = true")
    flags = [*ANY_PORTS, "--host=0.0.0.0", f"--config={config}", f"--database-url={database_url}"]
    with running(
        tmp_path, "tailgauge", "collector", *flags, environment={"TAILGAUGE_READ_TOKEN": TOKEN}
    ) as program:
        assert httpx.get(f"{program.collector}/api/v1/whoami", headers=bearer(TOKEN)).json()["role"] == "read"

        dashboard = [
            "tailgauge",
            "dashboard",
            "--port=0",
            f"--url={program.collector.replace('127.0.0.1', '0.0.0.0')}",
        ]
        assert "in clear text" in refusal(tmp_path, *dashboard, environment={})
        with running(tmp_path, *dashboard, f"--config={config}") as pages:
            assert pages.dashboard
