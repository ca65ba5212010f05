"""Alerts and reports from a real collector, through the commands."""

import json
import signal
import time

import httpx
import pytest
from standardwebhooks import Webhook

from tailgauge.client import Client
from tests.support.compliance import FIRST_TOKEN, SECRET, events, webhook, write_config
from tests.support.payloads import CAPTURE_SPANS, export, span
from tests.support.programs import ANY_PORTS, eventually, free_port, one_line_error, run, running
from tests.support.receivers import alertmanager, receiver
from tests.support.scenes import troubled_node

SLACK_PATH = "/services/T000/B000/s3cr3tw0rd"


def up(folder, database_url, environment=None):
    flags = ["--database-url", database_url, "--config", folder / "tailgauge.toml", "--no-dashboard"]
    return running(
        folder, "tailgauge", "up", "--data-dir", folder, *flags, *ANY_PORTS, environment=environment
    )


@pytest.mark.long
def test_a_neighbor_fires_one_signed_webhook_and_one_resolve_through_a_kill(
    tmp_path, database, database_url, sql
):
    with receiver() as hook, receiver() as notified, alertmanager(notified.url) as manager:
        write_config(
            tmp_path,
            f"""{webhook(hook.url)}
            [[destination]]
            name = "manager"
            kind = "alertmanager"
            url = "{manager.url}"
            [alerts]
            resolve_after = "1s"
            severity.tail_ratio = "off"
            """,
        )
        origin = int(time.time()) - 460
        node = troubled_node(origin=origin, name="<!channel> =1+1 模型", gpu_share_lost=0.35)

        def send(program, until):
            spans, samples = node.advance(origin + until)
            Client(program.collector).send_samples(samples)
            Client(program.collector).send_spans(spans)

        hook.status = 503
        with up(tmp_path, database_url) as program:
            send(program, 410)
            hook.wait_for(1)
            [active] = eventually(manager.active)
            eventually(lambda: sql("SELECT bool_and(detail IS NOT NULL) FROM deliveries") == [(True,)])
            program.stop(signal.SIGKILL)
        hook.status = 200
        with up(tmp_path, database_url) as program:
            eventually(lambda: events(hook))
            send(program, 460)
            eventually(lambda: len(events(hook)) > 1 and not manager.active())
            eventually(lambda: notified.requests and notified.requests[-1].json()["status"] == "resolved")
            log = Client(program.collector).deliveries(10).deliveries

    bodies = [Webhook(SECRET).verify(one.body, one.headers) for one in hook.requests if one.status == 200]
    assert [body["type"] for body in bodies] == ["alert.firing", "alert.resolved"]
    assert len(log) == 4
    [alert] = bodies[0]["data"]["alerts"]
    assert alert["labels"]["deployment"] == active["labels"]["deployment"] == "<!channel> =1+1 模型"
    assert active["labels"]["alert_id"] == alert["id"]
    assert "embedder" in alert["cause"]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A working webhook, a Slack that is down, and a burning objective."""
    folder = tmp_path_factory.mktemp("live")
    slack = '[[destination]]\nname = "team"\nkind = "slack"\nurl = { env = "SLACK" }'
    with receiver() as hook:
        config = write_config(folder, f"{FIRST_TOKEN}contractual = true\n{webhook(hook.url)}{slack}")
        environment = {"SLACK": f"http://127.0.0.1:{free_port()}{SLACK_PATH}"}
        flags = ["--data-dir", folder, "--config", config, "--no-dashboard", *ANY_PORTS]
        with running(folder, "tailgauge", "up", *flags, environment=environment) as program:
            now = time.time()
            Client(program.collector).send_spans(export([span(now - n / 10, ttft=3.0) for n in range(120)]))
            hook.wait_for(1)
            program.ask = lambda *arguments: run("tailgauge", *arguments, "--url", program.collector)
            yield program


@pytest.mark.long
def test_objectives_sets_the_exit_code(live):
    result = live.ask("objectives", "--check")

    assert result.returncode == 1
    assert "first-token for chat (contractual): breached" in result.stdout


@pytest.mark.long
def test_a_trial_names_the_destination_that_failed_and_no_secret_shows_anywhere(live):
    trial, log = live.ask("alerts", "test"), live.ask("alerts", "log", "--json")
    paths = [
        "api/v1/alerts",
        "api/v1/deliveries",
        "api/v1/objectives",
        "api/v1/report",
        "metrics",
        "openapi.json",
    ]
    pages = [httpx.get(f"{live.collector}/{path}", timeout=60).raise_for_status().text for path in paths]

    assert (trial.returncode, trial.stdout.splitlines()) == (
        1,
        ["hook: the trial alert and its resolve were delivered", "team: failed: connection refused"],
    )
    assert {one["state"] for one in json.loads(log.stdout)["deliveries"]} == {
        "delivered",
        "failed",
        "pending",
    }
    assert "a message to team did not arrive" in live.output
    for text in [*pages, log.stdout, live.output]:
        assert "s3cr3tw0rd" not in text and SECRET[6:] not in text


@pytest.mark.long
def test_a_silence_from_start_to_end(live):
    client = Client(live.collector)

    assert "'deploymnet' is not a label" in one_line_error(live.ask("alerts", "silence", "deploymnet=chat"))
    assert "matches 1 of 1 alert" in live.ask("alerts", "silence", "deployment=chat", "--for", "5m").stdout
    assert "Silence 1: deployment=chat" in live.ask("alerts", "list").stdout
    assert live.ask("alerts", "unsilence", 1).returncode == 0
    assert client.alerts().silences == []


@pytest.mark.long
def test_a_report_takes_its_format_from_the_files_name(live, tmp_path):
    edges = [time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + off)) for off in (-3600, 60)]

    result = live.ask(
        "report", "--from", edges[0], "--to", edges[1], "--output", tmp_path / "r.json", "--check"
    )

    assert (result.returncode, "a preview" in result.stdout) == (1, True)
    assert json.loads((tmp_path / "r.json").read_text())["objectives"][0]["total"] == 120
    assert "needs both" in one_line_error(live.ask("report", "--from", edges[0]))


def test_analyze_judges_files_by_the_same_config_without_its_secrets(tmp_path):
    config = write_config(
        tmp_path, FIRST_TOKEN.replace('"1s"', '"5m"') + "contractual = true\n" + webhook("https://a.example")
    )
    (tmp_path / "secret").unlink()

    result = run("tailgauge", "analyze", CAPTURE_SPANS, "--config", config, "--check")

    assert (result.returncode, "(contractual): met" in result.stdout) == (0, True)
