"""In a browser: the pages tell of the whole range, and a click opens what it names."""

import random
import re
import time
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tailgauge.client import Client
from tailgauge_agent.taps.calls import Call, export_of
from tests.support.compliance import write_config
from tests.support.pages import title, up
from tests.support.payloads import T0, at, batch, export, series, span
from tests.support.programs import eventually

pytestmark = pytest.mark.long

ON_TPOT = 'objective = [{ name = "tail-ratio", kind = "tail_ratio", metric = "tpot" }]'


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Ten even minutes in which every request was 1.49 times slower from 300 s to 420 s. It makes links."""
    origin, chance = int(time.time()) // 60 * 60 - 1200, random.Random(0)
    seconds = range(origin - T0, origin - T0 + 601)

    def tpot_at(second):
        return 0.02 * chance.uniform(0.99, 1.01) * (1.49 if 300 <= second < 420 else 1)

    def reasons(second):
        return 0x20 * ((second - seconds[0]) // 30 in (2, 7))

    folder = tmp_path_factory.mktemp("ranges")
    with up(folder, "--config", write_config(folder, ON_TPOT)) as program:
        client = Client(program.collector)
        client.send_samples(
            batch(series("gpu", "GPU-0", seconds, {"index": "0"}, clock_event_reasons=reasons))
        )
        spans = [span(origin + half / 2, tpot=tpot_at(half / 2), tokens=51) for half in range(1200)]
        client.send_spans(export(spans, {"host.name": "gpu-07"}))
        aborted = Call((origin + 500) * 10**9, 20, error="aborted")
        client.send_spans(export_of([aborted], {"service.name": "chat", "tailgauge.source": "tap"}, "tap"))
        assert client.wait_for_analysis(90)

        def link(page, first, last, **parameters):
            for name, second in (("from", first), ("to", last)):
                parameters[name] = at(origin - T0 + second)
            return f"{program.dashboard}/{page}?{urlencode(parameters)}"

        yield link


def test_an_even_slowdown_is_not_shown_as_a_plain_met(address, page):
    page.goto(address("deployment", 305, 415, name="chat"))
    expect(page.locator(".lead")).to_contain_text("This range holds an incident")
    expect(page.locator(".lead")).to_contain_text(re.compile(r"1\.4\d×"))
    expect(page.get_by_text("met, but with an incident")).to_be_visible()

    page.goto(address("", 305, 415))
    expect(page.get_by_role("table", name="deployments")).to_contain_text("met, but with an incident")

    page.goto(address("deployment", 100, 280, name="chat"))
    expect(page.locator(".lead")).to_contain_text("✓ met")


def test_the_gpus_page_lists_each_throttling_and_an_incident_that_has_ended(address, page):
    page.goto(address("gpus", 0, 600))
    expect(page.locator(".lead")).to_contain_text("1 node with an incident")

    def throttlings():
        page.goto(address("gpus", 0, 600, node="gpu-07"))
        title(page).to_contain_text("gpu-07")
        return page.get_by_role("listitem").filter(has_text="GPU 0: throttled by heat").count() == 2

    eventually(throttlings)  # Flags are counted in the background.


def test_an_aborted_request_leads_the_slowest_and_its_page_has_its_time_and_status(address, page):
    page.goto(address("request", 0, 600))
    expect(page.locator(".lead")).to_contain_text("20.0 s")
    page.get_by_role("table", name="slowest requests").get_by_role("link").first.click()

    expect(page.locator(".lead")).to_have_text("It was aborted by its client after 20.0 s.")
    expect(page.get_by_text("aborted by its client", exact=True).first).to_be_visible()
