"""A server that stops behind the real tap: its page, its incident and its silence, in Chromium."""

import time

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.compliance import told, webhook, write_config
from tests.support.pages import title, up
from tests.support.programs import eventually, free_port, one_line_error, run, running
from tests.support.receivers import receiver
from tests.support.scripted_server import ScriptedServer

CONFIG = """
objective = [
    { name = "up", kind = "availability" },
    { name = "first-token", kind = "latency", metric = "ttft", limit = "1s" },
]
alerts.severity.tail_ratio = "off"  # A busy machine gives real token gaps a real tail.
"""
REQUEST = {"model": "scripted", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    folder, upstream_port, tap_port = tmp_path_factory.mktemp("outage"), free_port(), free_port()
    with (
        receiver() as hook,
        up(folder, "--config", write_config(folder, CONFIG + webhook(hook.url))) as program,
        running(
            folder,
            "tailgauge-agent",
            "tap",
            f"--upstream=http://127.0.0.1:{upstream_port}",
            f"--port={tap_port}",
            f"--otlp-endpoint={program.collector}",
            "--deployment=chat",
        ) as tap,
    ):
        tap.find(f"({tap_port})")

        def ask():
            return httpx.post(f"http://127.0.0.1:{tap_port}/v1/chat/completions", json=REQUEST).status_code

        def is_paged():
            assert ask() == 502
            time.sleep(0.3)
            return told(hook) and any(alert["name"] == "fast_burn" for alert in firing())

        def firing():
            return httpx.get(f"{program.collector}/api/v1/alerts").json()["alerts"]

        with ScriptedServer(port=upstream_port):
            assert {ask() for _ in range(20)} == {200}
        eventually(is_paged, 180)
        program.hook = hook
        yield program


@pytest.mark.long
def test_a_stopped_server_pages_once_and_its_link_shows_the_failures(outage, page):
    [(_, alert)] = told(outage.hook)
    [replica] = httpx.get(f"{outage.collector}/api/v1/replicas/health").json()["replicas"]
    assert (alert["name"], alert["labels"]["deployment"], replica["drain"]) == (
        "request_failures",
        "chat",
        True,
    )

    page.goto(alert["link"])

    title(page).to_have_text("Failing requests")
    expect(page.locator(".lead")).to_contain_text("with HTTP 502 (upstream_unreachable)")
    expect(page.get_by_role("heading", name="Failed requests")).to_be_visible()
    expect(page.get_by_role("listitem").filter(has_text="up for chat burns its budget")).to_be_visible()
    expect(page.get_by_text("It matches 1 of")).to_be_visible()


@pytest.mark.long
def test_a_silence_is_previewed_before_it_is_saved(outage, page):
    def silence(*arguments):
        return run("tailgauge", "alerts", "silence", *arguments, "--url", outage.collector)

    assert "did you mean 'chat'?" in one_line_error(silence("deployment=caht"))
    _, uncovered = silence("objective=up", "--dry-run").stdout.split("Not covered:")
    assert "Requests to chat" in uncovered
    page.goto(f"{outage.dashboard}/sla")
    page.get_by_text("Add a silence").click()

    page.get_by_label("Node").fill("gpu-07")
    page.get_by_label("Node").press("Enter")
    expect(page.get_by_text("there is no node 'gpu-07'")).to_be_visible()
    assert httpx.get(f"{outage.collector}/api/v1/alerts").json()["silences"] == []

    page.get_by_text("Allow a name that is yet to be seen").click()
    expect(page.get_by_text("It matches 0 of")).to_be_visible()
    page.get_by_role("button", name="Add the silence").click()
    expect(page.get_by_text("Silence 1: node = gpu-07")).to_be_visible()
