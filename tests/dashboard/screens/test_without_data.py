"""Tests the pages in a browser with an empty database, without a collector, and without a database."""

import re
import time
from contextlib import ExitStack

import httpx2
import pytest
from playwright.sync_api import expect

from tailgauge.cli.serve.supervised import build_dashboard_process
from tailgauge_agent.shared import daemon
from tests.support.browser import expect_title, follow_link, running_tailgauge_up
from tests.support.payloads import document, span
from tests.support.programs import free_port

DATA_PAGES = ("", "deployment", "incident", "request", "gpus", "sla", "runs", "setup")
MESSAGES_WITHOUT_DATA = {
    "deployment": "No requests have arrived yet.",
    "incident": "No request ended in this range, so nothing can be judged.",
    "request": "time ended in this range",
    "gpus": "No agent has reported",
    "sla": "No request was seen.",
    "runs": "0 runs stored",
    "setup": "No requests have arrived yet, so nothing can be judged.",
}


@pytest.mark.long
def test_pages_follow_an_empty_database_the_first_span_and_a_collector_restart(tmp_path, page, service):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    dashboard = build_dashboard_process(daemon.listen("127.0.0.1", 0, ""), url, tmp_path)
    with ExitStack() as stack, ExitStack() as collector_stack:
        collector_stack.enter_context(daemon.serve_http(service.app, daemon.listen("127.0.0.1", port, "")))
        stack.callback(dashboard.stop)
        dashboard.start()
        dashboard.wait_until_ready()
        page.goto(dashboard.address)

        expect_title(page).to_have_text("Set-up")
        expect(page.get_by_text(f"tailgauge-agent run --collector {url}")).to_be_visible()
        page.get_by_label("Engine").select_option("SGLang")
        expect(page.get_by_text("sglang.launch_server")).to_be_visible()
        for path, message in MESSAGES_WITHOUT_DATA.items():
            follow_link(page, path)
            expect(page.get_by_text(message)).to_be_visible()
            expect(page.get_by_text("✓")).to_have_count(0)
        spans_row = page.get_by_role("row", name="Spans arriving")
        expect(spans_row).to_contain_text(re.compile("not set up.*Start the engine"))

        spans = document([span(time.time())], {"service.name": "my llama"})
        httpx2.post(f"{url}/v1/traces", json=spans).raise_for_status()
        follow_link(page, "setup")
        expect(spans_row).to_contain_text(re.compile("done.*1 request of 1 deployment"))
        expect(page.get_by_text("OTEL_SERVICE_NAME='my llama'")).to_be_visible()

        collector_stack.close()
        follow_link(page, "runbook?name=TailgaugeDown")
        expect_title(page).to_have_text("Runbook: TailgaugeDown")
        for path in DATA_PAGES:
            follow_link(page, path)
            expect(page.locator(".bar [aria-current=page]")).to_have_attribute("href", f"./{path}")
            expect(page.get_by_text(f"Cannot reach the collector at {url}")).to_be_visible()
            expect(page.locator(".tg table")).to_have_count(0)

        with daemon.serve_http(service.app, daemon.listen("127.0.0.1", port, "")):
            expect(spans_row).to_contain_text("done")
            dashboard.stop()
            page.wait_for_timeout(1100)  # The page checks its age once a second.
            page.clock.set_system_time(time.time() + 60)
            expect(page.get_by_text("What you see may no longer be true")).to_be_visible()
    assert "Traceback" not in (tmp_path / "dashboard.log").read_text()


@pytest.mark.long
def test_without_its_database_the_page_says_so(tmp_path, page, database_url, database_name, admin):
    with running_tailgauge_up(tmp_path, "--database-url", database_url) as program:
        url = program.dashboard
        admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [database_name]
        )

        page.goto(url)

        expect(page.get_by_text("Nothing can be judged right now")).to_be_visible()
        expect(page.get_by_text("cannot use the database")).to_be_visible()
