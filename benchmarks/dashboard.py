"""How long each page takes to draw for a large fleet: `.venv/bin/python benchmarks/dashboard.py [FOLDER]`.

`tailgauge up` and Chromium run on this machine. A page is drawn when its script has ended and every chart is
painted. Filling the database takes a quarter of an hour and 10 GB, so a FOLDER keeps it for the next run.
"""

import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from large_fleet import LARGEST, bring_up_to
from playwright.sync_api import Page, sync_playwright

from tailgauge.model.times import rfc3339
from tailgauge.service.ingest import now_us
from tailgauge.service.live_config import LiveConfig
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.schema import migrate

ROUNDS = 5
CONFIG = """
objective = [
  { name = "chat", preset = "chat", contractual = true },
  { name = "goodput", kind = "goodput", ttft = "2s", tpot = "50ms", tenant = "*" },
]
"""
DRAWN = """before => {
  const title = document.querySelector('.tg h1'), all = query => [...document.querySelectorAll(query)];
  return title && title.textContent !== before && !all('[data-stale=true]').length
    && all('[data-test-script-state=notRunning]').length && !all('[data-testid=stSkeleton]').length
    && all('[data-testid=stVegaLiteChart]').every(chart => chart.querySelector('.role-mark > *'));
}"""
FOLLOW = """address => {
  const link = Object.assign(document.createElement('a'), {href: './' + address});
  document.querySelector('.tg nav').append(link);
  link.click();
  link.remove();
}"""


def fill(folder: Path) -> None:
    (folder / "tailgauge.toml").write_text(CONFIG)
    with embedded_postgres(folder) as postgres, closing(Database(postgres.url)) as database:
        migrate(database)
        LiveConfig(folder / "tailgauge.toml").record(database, now_us())
        bring_up_to(database, now_us())


@contextmanager
def up(folder: Path) -> Iterator[tuple[str, str]]:
    command = [
        sys.executable,
        "-m",
        "tailgauge",
        "up",
        f"--data-dir={folder}",
        f"--config={folder}/tailgauge.toml",
    ]
    command += ["--port=0", "--grpc-port=0", "--dashboard-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            dashboard, collector = re.findall(
                r"http://\S+", "".join(process.stdout.readline() for _ in range(3))
            )
            yield dashboard, collector
        finally:
            process.send_signal(signal.SIGINT)


def addresses(api: httpx.Client) -> dict[str, str]:
    while not api.get("/api/v1/reports").json()["reports"]:  # Last week's is issued after the start.
        time.sleep(1)
    now = datetime.now(UTC)
    lately = {"from": rfc3339(now - timedelta(hours=2)), "to": rfc3339(now - timedelta(minutes=10))}
    incident = api.get("/api/v1/summary", params=lately | {"deployment": LARGEST}).json()["incidents"][-1]
    worst = api.get("/api/internal/pages/incident", params={"id": incident["id"]}).json()["worst"][0]
    week = api.get(
        "/api/internal/pages/fleet", params={"from": rfc3339(now - timedelta(days=7)), "to": rfc3339(now)}
    ).json()
    requests = sum(row["summary"]["requests"] for row in week["rows"])
    print(
        f"A week: {len(week['rows'])} deployments, {requests:,} requests, {week['past_count']:,} incidents."
    )
    print(api.get("/api/internal/pages/gpus").json()["headline"])
    ranged = {
        "Fleet": "?",
        "Deployment": f"deployment?name={LARGEST}&",
        "Slowest requests": "request?",
        "GPUs": "gpus?",
    }
    return {
        **{
            f"{title}, {last}": f"{start}last={last}"
            for title, start in ranged.items()
            for last in ("1h", "24h", "7d")
        },
        "Deployment, one tenant, 7d": f"deployment?name={LARGEST}&tenant=acme&last=7d",
        "Incident": f"incident?id={incident['id']}",
        "Request": f"request?id={worst['trace_id']}",
        "One node": f"gpus?node={incident['node']}",
        "SLA": "sla",
        "Compare two deployments, 7d": f"runs?a=deployment:{LARGEST}&b=deployment:model-01",
        "Set-up": "setup",
    }


def seconds_to_draw(page: Page, dashboard: str, address: str, by_click: bool) -> float:
    before = ""
    if by_click:
        elsewhere, before = (
            ("setup", "Set-up") if address.startswith("runs") else ("runs", "Compare and certify")
        )
        page.evaluate(FOLLOW, elsewhere)
        page.get_by_role("heading", name=before, level=1).wait_for()
        page.wait_for_function(DRAWN, arg="")
    else:
        page.goto("about:blank")
    began = time.perf_counter()
    if by_click:
        page.evaluate(FOLLOW, address)
    else:
        page.goto(f"{dashboard}/{address}", wait_until="commit")
    page.wait_for_function(DRAWN, arg=before)
    seconds = time.perf_counter() - began
    assert not page.get_by_text(re.compile("(No data|Nothing) to show|could not be (drawn|made)")).count(), (
        address
    )
    return seconds


def measure(folder: Path) -> None:
    fill(folder)
    with up(folder) as (dashboard, collector), sync_playwright() as playwright:
        pages = addresses(httpx.Client(base_url=collector, timeout=300, trust_env=False))
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        first = seconds_to_draw(page, dashboard, pages["Incident"], by_click=False)
        print(f"The first visit, to an incident, with nothing cached or loaded: {first:.2f} s")
        print(f"{'Seconds: median, slowest of ' + str(ROUNDS):30}{'by a click':>14}{'in a new tab':>16}")
        for title, address in pages.items():
            cells = []
            for by_click in (True, False):
                times = [seconds_to_draw(page, dashboard, address, by_click) for _ in range(ROUNDS)]
                cells.append(f"{statistics.median(times):.2f}, {max(times):.2f}")
            print(f"{title:30}{cells[0]:>14}{cells[1]:>16}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        kept.mkdir(exist_ok=True)
        measure(kept)
