"""How long a large week's report takes: `.venv/bin/python benchmarks/report_speed.py [REQUESTS [FOLDER]]`.

The requests are random numbers, stored and counted by the collector's own code. That takes far longer than
the report, so a FOLDER keeps the database for the next run.
"""

import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pandas as pd
import sqlalchemy as sa

from tailgauge.model import requests as model
from tailgauge.model.calendars import week_range
from tailgauge.model.sla_report import MEDIA_TYPES
from tailgauge.model.times import DAY_US, HOUR_US, PLAUSIBLE
from tailgauge.service.app import build_app
from tailgauge.service.compliance import Compliance
from tailgauge.service.counting import count
from tailgauge.service.ingest import Ingest
from tailgauge.service.live_config import LiveConfig
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.store import tables
from tailgauge.store.arrivals import save_requests
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.requests import load_replicas
from tailgauge.store.schema import migrate
from tailgauge_agent import serving

WEEK = "2026-W43"
SPAN = week_range(WEEK, ZoneInfo("Europe/Berlin"))
REPLICAS = [model.Replica(f"model-{number:02}", f"node-{number}", simulated=True) for number in range(20)]
TENANTS, BANDS = ("acme", "globex", "initech", "umbrella"), model.PROMPT_BAND_EDGES_TOKENS[:4]
COHORTS = [
    model.Cohort(None, tenant, band, model.Outcome.FINISHED, model.Vantage.ENGINE)
    for tenant in TENANTS
    for band in BANDS
]
CONFIG = """
sla.zone = "Europe/Berlin"
reports.weekly = false
objective = [
  { name = "chat", preset = "chat", contractual = true },
  { name = "availability", kind = "availability" },
  { name = "goodput", kind = "goodput", ttft = "2s", tpot = "50ms", tenant = "*" },
]
"""


def hour_of_requests(start_us: int, size: int, rng: np.random.Generator) -> model.Requests:
    cohorts, ttft, tpot = (
        rng.integers(0, len(COHORTS), size),
        rng.lognormal(-1.2, 0.6, size),
        rng.lognormal(-3.8, 0.2, size),
    )
    tokens = rng.integers(2, 500, size)
    known = {
        "replica_id": rng.choice([one.id for one in REPLICAS], size),
        "end_unix_us": start_us + rng.integers(0, HOUR_US, size),
        "span_key": rng.integers(1, 2**62, size),
        "trace_id": np.frombuffer(rng.bytes(16 * size), "V16").tolist(),
        "cohort_id": np.array([one.id for one in COHORTS])[cohorts],
        "request_id": None,
        "outcome": model.Outcome.FINISHED,
        "ttft_seconds": ttft,
        "tpot_seconds": tpot,
        "e2e_seconds": ttft + tpot * (tokens - 1),
        "prompt_tokens": np.tile(BANDS, len(TENANTS))[cohorts] + rng.integers(1, 512, size),
        "output_tokens": tokens,
    }
    frame = pd.DataFrame(known).reindex(columns=list(model.FULL_COLUMNS)).astype(model.FULL_COLUMNS)
    return model.Requests(frame, {one.id: one for one in REPLICAS}, {one.id: one for one in COHORTS})


def fill(database: Database, requests: int) -> None:
    """The week before gets as many an hour, as the report compares the two."""
    rng, size = np.random.default_rng(1), -(-requests * HOUR_US // SPAN.length_us)
    starts_us = range(SPAN.start_us - 7 * DAY_US, SPAN.end_us, HOUR_US)
    for number, start_us in enumerate(starts_us, 1):
        save_requests(database, hour_of_requests(start_us, size, rng))
        count(database, PLAUSIBLE, SPAN.end_us, seconds=3600)
        print(f"\rstored {number} of {len(starts_us)} hours", end="", file=sys.stderr)
    with database.transaction() as connection:
        connection.execute(sa.delete(tables.analysis_queue))  # Random numbers hold nothing to diagnose.
        connection.exec_driver_sql("ANALYZE")
    print(file=sys.stderr)


def measure(folder: Path, requests: int) -> None:
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(stack.enter_context(embedded_postgres(folder)).url)))
        migrate(database)
        (folder / "tailgauge.toml").write_text(CONFIG)
        config, metrics = LiveConfig(folder / "tailgauge.toml"), Metrics()
        config.record(database, SPAN.start_us)
        with database.snapshot() as connection:
            is_empty = not load_replicas(connection)
        if is_empty:
            fill(database, requests)
        parts = database, Ingest(database, metrics), Worker(database, metrics, lambda: SPAN.end_us), metrics
        compliance, listener = Compliance(*parts, config), serving.listen("127.0.0.1", 0, "")
        url = f"http://127.0.0.1:{serving.port_of(listener)}/api/v1"
        stack.enter_context(serving.serve_http(build_app(*parts, compliance), listener))

        def get(what: str, path: str) -> httpx.Response:
            reply = httpx.get(f"{url}/{path}", timeout=600, trust_env=False).raise_for_status()
            print(f"{what}: {reply.elapsed.total_seconds():.1f} s, {len(reply.content) / 1e6:.1f} MB")
            return reply

        for kind in MEDIA_TYPES:
            reply = get(kind, f"report?week={WEEK}&format={kind}")
        sizes = [one["traffic"]["requests"] for one in reply.json()["deployments"]]
        print(f"of {sum(sizes):,} requests in {len(sizes)} deployments")
        get("one tenant's pdf", f"report?week={WEEK}&format=pdf&tenant={TENANTS[0]}")
        get("all objectives", "objectives")
        [check] = [chore for chore in compliance.chores if chore.name == "the check of objectives"]
        began = time.perf_counter()
        check.once()
        print(f"a check of all burn rates: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(sys.argv[2] if len(sys.argv) > 2 else scratch)
        kept.mkdir(exist_ok=True)
        measure(kept, int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
