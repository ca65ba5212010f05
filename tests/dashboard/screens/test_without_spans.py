"""Tests the pages in a browser for a deployment that has only its engine's metrics."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tailgauge.cli.serve.supervised import build_dashboard_process
from tailgauge.model.times import PLAUSIBLE_TIMES
from tailgauge.service.slo.counter import catch_up
from tailgauge_agent.shared import daemon
from tests.support.browser import follow_link, locate_charts
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import at
from tests.support.programs import serving_app

RANGE = f"from={at(0)}&to={at(600)}"


@pytest.mark.long
def test_pages_show_bounds_beside_the_mean_and_say_what_needs_spans(tmp_path, page, service, database):
    service.ingest.accept_samples(CountedEngine().make_samples())
    catch_up(database, PLAUSIBLE_TIMES, PLAUSIBLE_TIMES.end_us)
    with ExitStack() as stack:
        url = stack.enter_context(serving_app(service.app))
        dashboard = build_dashboard_process(daemon.listen("127.0.0.1", 0, ""), url, tmp_path)
        stack.callback(dashboard.stop)
        dashboard.start()
        dashboard.wait_until_ready()

        page.goto(f"{dashboard.address}/?{RANGE}")
        row = page.get_by_role("row", name="chat")
        for text in ("1,200 requests, from metrics", "undecided", "10 to 25 ms", "mean 20.0 ms"):
            expect(row).to_contain_text(text)

        follow_link(page, f"deployment?name=chat&{RANGE}")
        page.get_by_text("The bucket edges that would settle it").click()
        expect(page.get_by_text("--custom-histogram-buckets")).to_be_visible()
        expect(locate_charts(page).first).to_be_visible()
        expect(page.get_by_role("row", name="TTFT 1,200")).to_contain_text("100 to 250 ms")
        expect(page.get_by_text("This needs spans")).to_be_visible()

        follow_link(page, f"request?id=r1&{RANGE}")
        expect(page.get_by_text("Finding a request needs spans")).to_be_visible()
        expect(page.get_by_text("Listing a request needs its span")).to_be_visible()
