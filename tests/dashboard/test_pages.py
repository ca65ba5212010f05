"""The pages in Chromium, over `tailgauge up`."""

import csv
import io
import json
import re
import time
import zipfile
from datetime import UTC, datetime
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import httpx
import pytest
from playwright.sync_api import expect

from tailgauge.client import Client
from tests.support.compliance import told, webhook, write_config
from tests.support.pages import charts, downloaded, follow, title, up
from tests.support.payloads import CAPTURE_SAMPLES, CAPTURE_SPANS, document, span
from tests.support.programs import eventually, run
from tests.support.receivers import receiver
from tests.support.scenes import troubled_node

ODD = "=<img src=x onerror=alert(1)> **b** [l](x) :red[r] $x$ &a=#模型 view_12"
CULPRIT = "<b>_em_</b>"
CONFIG = """
server.trace_url = "https://traces.example/trace/{trace_id}"
objective = [{ name = "first-token", kind = "latency", metric = "ttft", limit = "1s", contractual = true }]
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A simulated GPU neighbor that is still there, and steady deployments that fell silent."""
    folder = tmp_path_factory.mktemp("fleet")
    with (
        receiver() as hook,
        up(folder, "--config", write_config(folder, CONFIG + webhook(hook.url))) as program,
    ):
        now, client = int(time.time()), Client(program.collector)
        odd = {"node": ODD, "gpu_neighbor": CULPRIT, "tenants": (ODD, "acme"), "request_ids": True}
        # The clock seeds the arrivals, and at an even load they are now and then more than usual by chance.
        trouble = {"gpu_share_lost": 0.35, "load_factor": 0.6}
        node = troubled_node(origin=now - 420, end=9999, name=ODD, spec=odd, **trouble)
        spans, samples = node.advance(now)
        client.send_samples(samples)
        client.send_spans(spans)
        for name, end in (("quiet", now - 900), ("retired", now - 2 * 86400)):
            steady = document([span(end - n / 10) for n in range(120)], {"service.name": name})
            httpx.post(f"{program.collector}/v1/traces", json=steady).raise_for_status()
        program.alert = eventually(lambda: told(hook, "neighbor"))[0][1]
        yield program


def assert_names_are_text(page):
    expect(page.locator(".tg img[src=x], .tg b, .tg a[href=x]")).to_have_count(0)


def test_from_an_alerts_link_to_the_incident_the_culprit_a_request_and_the_report(fleet, page):
    page.goto(fleet.alert["link"])

    title(page).to_have_text(f"GPU neighbor: {CULPRIT}")
    expect(page.locator(".lead")).to_contain_text(
        re.compile(r"Tokens came 1\.\d\d× slower.*<b>_em_</b> \(pid 7001\)")
    )
    expect(page.get_by_text("More traffic than usual")).to_be_visible()
    for heading in (
        "Time per output token",
        "Own load",
        "HBM",
        "SM occupancy",
        "PCIe",
        "clocks",
        "process on the GPUs",
    ):
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
    expect(charts(page).first).to_contain_text(f"GPU neighbor: {CULPRIT}")
    bands = charts(page).locator(".mark-rect.role-mark path[fill='#d55e00']")
    expect(bands).to_have_count(8)
    eventually(
        lambda: (
            len({round((band.bounding_box() or {"x": at})["x"]) for at, band in enumerate(bands.all())}) == 1
        )
    )
    name, content = downloaded(page, "Download the evidence")
    assert (name, "index.html" in zipfile.ZipFile(io.BytesIO(content)).namelist()) == (
        f"incident-{fleet.alert['incidents'][0]}.zip",
        True,
    )
    assert_names_are_text(page)

    page.evaluate("window.notReloaded = true")
    page.get_by_role("link", name=CULPRIT, exact=True).click()
    title(page).to_have_text(f"{ODD} simulated")
    expect(page.get_by_role("table", name="processes").get_by_role("row").nth(1)).to_contain_text(
        f"{CULPRIT} ◆ culpritpid 7001"
    )
    assert_names_are_text(page)

    page.go_back()
    worst = page.get_by_role("table", name="worst requests").get_by_role("link").first
    request_id = worst.get_attribute("title")
    worst.click()
    title(page).to_contain_text(request_id)
    expect(page.locator(".lead")).to_contain_text("beyond what its replica's load explains")
    expect(charts(page).first).to_contain_text("this")
    viewer = page.get_by_role("link", name="Open in your trace viewer")
    expect(viewer).to_have_attribute("href", re.compile("^https://traces.example/trace/[0-9a-f]{32}$"))
    assert_names_are_text(page)

    page.get_by_role("link", name="SLA", exact=True).click()
    expect(page.get_by_role("table", name="deliveries")).to_contain_text("delivered")
    name, content = downloaded(page, "JSON")
    assert name.startswith(f"sla-{json.loads(content)['week']}")
    assert page.evaluate("window.notReloaded")
    assert_names_are_text(page)


def test_the_fleet_names_the_culprit_is_never_green_over_missing_data_and_downloads_as_text(fleet, page):
    page.goto(fleet.dashboard)

    rows = page.get_by_role("table", name="deployments").get_by_role("row")
    expect(rows).to_contain_text(
        ["Deployment", f"{ODD} simulated", "too little data", "no data in this range"]
    )
    expect(page.locator(".card").first).to_contain_text(f"GPU neighbor{ODD}, by {CULPRIT}")
    expect(page.get_by_text("✓")).to_have_count(0)
    _, content = downloaded(page, "Download deployments as CSV")
    lines = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert [(one["deployment"], one["simulated"], one["p50_seconds"] == "") for one in lines] == [
        (f"'{ODD}", "true", False),
        ("quiet", "false", False),
        ("retired", "false", True),
    ]

    page.get_by_role("link", name="7d").click()
    expect(page).to_have_url(re.compile("last=7d"))
    expect(rows.filter(has_text="retired")).to_contain_text("120 requests")
    assert_names_are_text(page)


@pytest.mark.long
def test_a_deployments_range_zone_and_filters_live_in_the_address(fleet, page):
    page.goto(f"{fleet.dashboard}/deployment?{urlencode({'name': ODD})}")
    expect(charts(page)).to_have_count(9)
    expect(charts(page).first).to_contain_text("UTC")  # Though the browser is elsewhere.

    page.get_by_label("Tenant").select_option(ODD)
    expect(page.get_by_text("are of whole replicas")).to_be_visible()
    page.locator(".bar summary").click()
    page.get_by_label("Time zone").select_option("Asia/Kolkata")
    expect(charts(page).first).to_contain_text("IST")
    plot = eventually(charts(page).first.locator(".role-frame > g > .background").first.bounding_box)
    page.mouse.move(plot["x"] + plot["width"] * 0.25, plot["y"] + 60)
    page.mouse.down()
    page.mouse.move(plot["x"] + plot["width"] * 0.75, plot["y"] + 60)
    page.mouse.up()
    expect(page.get_by_role("link", name="Go to now")).to_be_visible()

    page.reload()
    asked = page.evaluate("Object.fromEntries(new URLSearchParams(location.search))")
    start, end = (datetime.fromisoformat(asked[key]) for key in ("from", "to"))
    assert 200 < (end - start).total_seconds() < 400 and end < datetime.now(UTC)
    expect(page.get_by_text(f"{start.astimezone(ZoneInfo('Asia/Kolkata')):%H:%M:%S} IST to")).to_be_visible()
    expect(page.get_by_label("Tenant")).to_have_value(ODD)
    assert_names_are_text(page)

    follow(page, "gpus?from=2026-10-25T02:10&to=2026-10-25T01:50:07Z&zone=Europe/Berlin")
    title(page).to_have_text("GPUs")
    page.locator(".bar summary").click()
    page.get_by_label("Time zone").select_option("UTC")
    expect(page.get_by_text(re.compile("00:10:00 UTC to .*01:50:07 UTC"))).to_be_visible()


@pytest.mark.long
def test_on_a_phone_a_note_survives_a_refresh_and_the_alert_is_silenced(fleet, page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(fleet.alert["link"])
    note = f"Told the owner.\n{ODD}"

    page.get_by_label("Note").fill(note)
    colleagues = {"incident": fleet.alert["incidents"][0], "text": "Looking too."}
    httpx.post(f"{fleet.collector}/api/internal/notes", json=colleagues).raise_for_status()
    expect(page.locator(".note p")).to_have_text("Looking too.")
    page.get_by_role("button", name="Save the note").click()
    expect(page.locator(".note p")).to_have_text(["Looking too.", note])
    page.get_by_role("button", name="Add the silence").click()

    def silenced_by():
        alerts = httpx.get(f"{fleet.collector}/api/v1/alerts").json()["alerts"]
        return next(one["silenced_by"] for one in alerts if one["id"] == fleet.alert["id"])

    assert eventually(silenced_by) == "silence 1"
    right_edges = "all => all.map(one => one.getBoundingClientRect().right)"
    assert max(page.locator(".tg *, svg.marks").evaluate_all(right_edges)) <= 375
    page.get_by_role("button", name="End it").click()
    expect(page.get_by_text("Silence 1 has ended")).to_be_visible()
    assert_names_are_text(page)


@pytest.mark.long
def test_uploads_are_kept_compared_and_deleted(fleet, page):
    def results(name, ttft_ms):
        rows = "".join(f"{1790000000 + n},{ttft_ms + n % 7},{ttft_ms + 400},21\n" for n in range(300))
        return {
            "name": name,
            "mimeType": "text/csv",
            "buffer": f"start_time,ttft_ms,e2e_ms,output_tokens\n{rows}".encode(),
        }

    page.goto(f"{fleet.dashboard}/runs")
    junk = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"hello"}
    page.locator("input[type=file]").set_input_files(
        [results("fast.csv", 100), results(f"{CULPRIT[:7]}.csv", 2000), junk]
    )

    expect(page.get_by_text("notes.txt was not stored. Nothing to read")).to_be_visible()
    expect(page.get_by_role("table", name="runs").get_by_role("row")).to_contain_text(
        ["Run", "breached", "1 met"]
    )
    page.get_by_label("A", exact=True).select_option("run:1")
    page.get_by_label("B", exact=True).select_option("run:2")
    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("B is worse in TTFT")).to_be_visible()
    assert_names_are_text(page)
    page.get_by_role("table", name="runs").get_by_role("link", name="fast.csv").click()
    page.get_by_role("button", name="Delete this run").click()
    page.get_by_role("button", name="Delete it for good").click()
    expect(page.get_by_text("fast.csv was deleted")).to_be_visible()


ODD_LINKS = {
    "deployment?name=nope": "No deployment is called “nope”",
    "deployment?name=retired&last=1h": "No request ended in this range",
    "deployment?name=quiet&tenant=nobody&replica=%00": "No request that fits the filters",
    "deployment?name=quiet&metric=speed": "'metric': Input should be",
    "deployment?name=quiet&from=0001-01-01T00:00:00Z&to=9999-12-31T23:59:59Z": "Percentiles are exact",
    "incident?id=999": "There is no incident 999",
    "incident?id=1e9&name=quiet": "An incident's id is a number",
    f"incident?id={'9' * 30}&from=2020-01-01T00:00": "There is no incident 9999",
    "request?id=%3Cb%3Enone": "No stored request has the trace id or request id '<b>none'",
    "request?metric=token_gap": "Requests are listed by ttft",
    "gpus?node=nowhere": "Nothing is known of a node “nowhere”",
    "gpus?at=noon": "'at' must be a time",
    "sla?week=2026-W99": "There is no such report: 2026 has weeks 1 to 53",
    "sla?objective=none": "No objective “none”",
    "runs?run=-1&a=x&b=run:0": "'x' is neither a run nor a deployment",
    "setup?engine=%ff&zone=../../etc": "The zone in this link was ignored",
    "?from=yesterday": "The time range in this link was ignored",
    "?last=1y&search=nothing": "No deployment's name has that",
    "?from=2026-01-02T00:00:00Z&to=2026-01-01T00:00:00Z": "'from' must be earlier than 'to'",
}


@pytest.mark.long
def test_unknown_ids_and_malformed_links_get_words(fleet, page):
    page.goto(f"{fleet.dashboard}/gpus")
    expect(page.get_by_text("1 GPU on 1 node: 1 node with an incident")).to_be_visible()

    for address, words in ODD_LINKS.items():
        follow(page, address)
        expect(page.get_by_text(words)).to_be_visible()
        assert_names_are_text(page)


@pytest.mark.long
def test_the_imported_captures_culprit_is_one_click_from_the_fleet(tmp_path, page):
    with up(tmp_path) as program:
        assert (
            run("tailgauge", "import", CAPTURE_SPANS, CAPTURE_SAMPLES, "--url", program.collector).returncode
            == 0
        )
        eventually(lambda: len(httpx.get(f"{program.collector}/api/v1/summary").json()["incidents"]) >= 3)
        page.goto(program.dashboard)

        row = page.get_by_role("table", name="deployments").get_by_role("row", name="unknown_service")
        expect(row.get_by_role("cell")).to_contain_text(
            ["487", "breached", "144 ms", "640 ms", "4.44", "CPU neighbor"]
        )
        page.get_by_role("row", name="python (pid 202)").get_by_role("link").click()

        title(page).to_have_text("CPU neighbor: python")
        expect(page.get_by_role("row", name="Time that the engine waited for a CPU")).to_contain_text("46%")
        expect(charts(page).first).to_contain_text("04:40")
        expect(page.get_by_text("Not measured: no agent has sent this counter")).to_have_count(4)


@pytest.mark.long
def test_the_whole_report_is_read_in_place_and_downloads_as_a_pdf(fleet, page):
    page.goto(f"{fleet.dashboard}/sla?{urlencode({'week': f'{datetime.now(UTC):%G-W%V}', 'tenant': ODD})}")

    page.get_by_role("link", name="Read the whole report here").click()

    expect(page.frame_locator("iframe").locator("body")).to_contain_text(ODD)
    assert downloaded(page, "PDF")[1].startswith(b"%PDF")
