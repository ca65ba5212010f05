"""The pages in Chromium, over `tailgauge up`."""

import json
import re
import shutil
import time
from urllib.parse import urlencode, urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tailgauge.client import Client
from tests.support.needs import need
from tests.support.payloads import CAPTURE_SAMPLES, CAPTURE_SPANS, document, span
from tests.support.programs import ANY_PORTS, eventually, run, running
from tests.support.scenes import troubled_node

ODD_NAME = "<img src=x onerror=alert(1)> **b** [l](x) :red[r] $x$ &a=#模型"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = need(
        next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None),
        "Chromium",
    )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking", "--disable-component-update"]
        )


@pytest.fixture
def page(browser):
    with browser.new_context(timezone_id="Asia/Tokyo", viewport={"width": 1300, "height": 2400}) as context:
        opened, hosts = context.new_page(), set()
        opened.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield opened
        expect(opened.get_by_test_id("stException")).to_have_count(0)
        assert hosts <= {"127.0.0.1", None}  # No usage statistics, and nothing from other sites.


def up(folder, *more):
    return running(folder, "tailgauge", "up", "--data-dir", folder, *ANY_PORTS, "--dashboard-port=0", *more)


def wait_for_incidents(program, count):
    eventually(lambda: len(httpx.get(f"{program.collector}/api/v1/summary").json()["incidents"]) >= count)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A simulated GPU neighbor that has just left, and a deployment that met the rule and fell silent."""
    with up(tmp_path_factory.mktemp("fleet")) as program:
        now, client = int(time.time()), Client(program.collector)
        spans, samples = troubled_node(origin=now - 600, name=ODD_NAME, gpu_share_lost=0.35).advance(now)
        client.send_samples(json.loads(json.dumps(samples).replace("embedder", "<b>embedder</b>")))
        client.send_spans(spans)
        for name, end in (("quiet", now - 900), ("retired", now - 86400)):
            steady = document([span(end - n / 10) for n in range(120)], {"service.name": name})
            httpx.post(f"{program.collector}/v1/traces", json=steady).raise_for_status()
        wait_for_incidents(program, 1)
        yield program


@pytest.mark.long
def test_from_an_empty_page_to_the_imported_captures_culprit(tmp_path, page):
    with up(tmp_path) as program:
        page.goto(program.dashboard)
        expect(page.get_by_text("No requests have arrived yet")).to_be_visible()

        assert (
            run("tailgauge", "import", CAPTURE_SPANS, CAPTURE_SAMPLES, "--url", program.collector).returncode
            == 0
        )
        wait_for_incidents(program, 3)
        page.reload()

        row = page.get_by_role("row", name="unknown_service")
        expect(row.get_by_role("cell")).to_contain_text(
            ["breached", "144 ms", "640 ms", "4.44", "487", "CPU neighbor"]
        )
        card = page.locator(".incident", has_text="CPU neighbor: python")
        expect(card).to_contain_text(re.compile(r"04:39:2\d UTC, for 4\d s.*python \(pid 202\)"))
        expect(card.get_by_text("Time that the engine waited for a CPU")).to_be_hidden()
        card.locator("summary").click()
        expect(card.get_by_text("Time that the engine waited for a CPU")).to_be_visible()
        card.get_by_role("link").click()

        chart = page.get_by_test_id("stVegaLiteChart").first
        for text in (
            "observed",
            "expected",
            "CPU neighbor: python",
            "04:40",
        ):  # UTC, though the browser is not.
            expect(chart).to_contain_text(text)
        expect(page.get_by_text("Not measured: no agent has sent this counter")).to_have_count(3)


def test_gpu_counters_share_the_latency_charts_time_axis_and_its_marks(fleet, page):
    page.goto(f"{fleet.dashboard}/deployment?{urlencode({'name': ODD_NAME})}")

    for title in ("HBM bandwidth", "SM occupancy", "PCIe traffic"):
        expect(page.get_by_role("heading", name=title)).to_be_visible()
    bands = page.get_by_test_id("stVegaLiteChart").locator(".mark-rect.role-mark path")
    expect(bands).to_have_count(8)
    eventually(
        lambda: len({round(box["x"]) if (box := band.bounding_box()) else None for band in bands.all()}) == 1
    )
    expect(
        page.get_by_test_id("stVegaLiteChart").nth(1).locator("[aria-label*='verdict: breached']").first
    ).to_be_attached()


def test_names_stay_text_and_simulated_data_says_so(fleet, page):
    page.goto(fleet.dashboard)
    expect(page.get_by_role("row", name="onerror")).to_contain_text(f"{ODD_NAME} simulated")

    page.get_by_role("link", name=ODD_NAME, exact=True).click()

    expect(page.get_by_role("heading", level=1)).to_have_text(f"{ODD_NAME} simulated")
    expect(page.get_by_test_id("stVegaLiteChart").first).to_contain_text("GPU neighbor: <b>embedder</b>")
    expect(page.locator(".tg img, .tg b")).to_have_count(0)


def test_missing_data_is_never_green(fleet, page):
    page.goto(fleet.dashboard)

    expect(page.get_by_role("row", name="quiet")).to_contain_text(
        re.compile("met until it fell silent.*unknown")
    )
    expect(page.get_by_role("row", name="retired")).to_contain_text("no data in this range")
    expect(page.get_by_text("✓")).to_have_count(0)


@pytest.mark.long
def test_the_range_picker_goes_into_the_url(fleet, page):
    page.goto(fleet.dashboard)

    page.get_by_text("7d", exact=True).click()

    expect(page).to_have_url(re.compile("last=7d"))
    expect(page.get_by_role("row", name="retired")).to_contain_text("120")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("deployment?name=nope", "No deployment is called “nope”"),
        ("deployment?name=retired&last=1h", "No request ended in this range"),
        ("sla?week=2026-W99", "There is no such report: 2026 has weeks 1 to 53"),
        ("?from=yesterday", "The time range in this link was ignored"),
        ("deployment?name=quiet&from=0001-01-01T00:00:00Z&to=9999-12-31T23:59:59Z", "Percentiles are exact"),
    ],
)
@pytest.mark.long
def test_an_odd_link_gets_words(fleet, page, path, words):
    page.goto(f"{fleet.dashboard}/{path}")

    expect(page.get_by_text(words)).to_be_visible()


def test_the_sla_page_tells_of_the_neighbor_and_downloads_a_report(fleet, page):
    page.goto(f"{fleet.dashboard}/sla")

    expect(page.get_by_text("No destination is configured, so nobody is told")).to_be_visible()
    expect(page.get_by_role("row", name="onerror").first).to_contain_text(f"{ODD_NAME} simulated")
    expect(page.get_by_role("row", name="tail-ratio").filter(has_text="quiet")).to_contain_text(
        "too little data"
    )
    with page.expect_download(timeout=60_000) as download:
        page.get_by_role("button", name="JSON").click()

    assert download.value.suggested_filename.startswith(
        f"sla-{json.loads(download.value.path().read_text())['week']}"
    )
    expect(page.locator(".tg img, .tg b")).to_have_count(0)


@pytest.mark.long
def test_without_its_database_the_page_says_so(tmp_path, page, database_url, database_name, admin):
    with up(tmp_path, "--database-url", database_url) as program:
        url = program.dashboard
        admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [database_name]
        )

        page.goto(url)

        expect(
            page.get_by_text(re.compile("Nothing can be judged right now.*cannot use the database"))
        ).to_be_visible()
