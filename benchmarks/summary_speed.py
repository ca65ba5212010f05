"""A week's summary of 20 deployments as it grows: `.venv/bin/python benchmarks/summary_speed.py`.

The requests are made up, and written straight to the tables with their roll-ups, windows and incidents.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from made_up_week import DEPLOYMENTS, REPLICAS, WEEK_US, MadeUpWeek

from tailgauge.model.requests import LATENCIES
from tailgauge.model.summary import Summary
from tailgauge.model.times import DAY_US, HOUR_US, Range, floor_to, rfc3339, to_datetime
from tailgauge.service.app import build_app
from tailgauge.service.ingest import Ingest, now_us
from tailgauge.service.metrics import Metrics
from tailgauge.service.tuning import tune_process
from tailgauge.service.worker import Worker
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.schema import migrate
from tailgauge_agent import serving

SIZES = (1_000_000, 3_000_000, 10_000_000)
TARGET_SECONDS = 0.2
TARGET_ERROR_RATIO = 0.01

_CALLS = 15
_OFF_THE_HOUR_US = 2 * HOUR_US + 2_237_400_000


def main(sizes: Sequence[int] = SIZES) -> bool:
    """Whether the targets held at every size."""
    start_us = floor_to(now_us() - WEEK_US - DAY_US, DAY_US) + _OFF_THE_HOUR_US
    span, held = Range(start_us, start_us + WEEK_US), True
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(embedded_postgres(folder)).url
        database = stack.enter_context(closing(Database(url)))
        migrate(database)
        week = MadeUpWeek(database, span, max(sizes))
        print(f"A week's summary of {DEPLOYMENTS} deployments on {REPLICAS} replicas, over HTTP:")
        for size in sorted(sizes):
            week.grow_to(size)
            seconds, idle_bytes, peak_bytes, summary = measure(url, span)
            error_ratio = largest_error(summary, week.stored())
            held &= statistics.median(seconds) < TARGET_SECONDS and error_ratio < TARGET_ERROR_RATIO
            print(
                f"  {sum(one.requests for one in summary.deployments):>10,} requests,"
                f" {len(summary.incidents)} incidents: median {statistics.median(seconds) * 1000:.0f} ms"
                f" (first {seconds[0] * 1000:.0f}, best {min(seconds) * 1000:.0f}),"
                f" peak {peak_bytes / 1e6:.0f} MB ({(peak_bytes - idle_bytes) / 1e6:.0f} above idle),"
                f" at most {error_ratio:.2%} from exact",
                flush=True,
            )
    return held


def measure(database_url: str, span: Range) -> tuple[list[float], int, int, Summary]:
    """Each call's seconds, the collector's memory before them and at its peak, and the answer."""
    seconds = []
    with _api(database_url) as (url, pid), httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        http.get("/readyz").raise_for_status()
        idle_bytes = _memory_bytes(pid, "VmRSS")
        for call in range(_CALLS):
            # No two ranges are alike, though all hold the same requests.
            ends = {"from": span.start_us - call, "to": span.end_us + call}
            began = time.perf_counter()
            reply = http.get(
                "/api/v1/summary", params={key: rfc3339(to_datetime(at_us)) for key, at_us in ends.items()}
            )
            seconds.append(time.perf_counter() - began)
        summary = Summary.model_validate_json(reply.raise_for_status().content)
        return seconds, idle_bytes, _memory_bytes(pid, "VmHWM"), summary


def largest_error(summary: Summary, requests: dict[str, pd.DataFrame]) -> float:
    """Of any percentile, over the week or in a window. Counts must be exact."""
    errors = []
    assert [one.name for one in summary.deployments] == sorted(requests)
    for deployment in summary.deployments:
        rows = requests[deployment.name]
        assert (deployment.requests, deployment.errors) == (len(rows), rows["failed"].sum())
        assert deployment.jitter.tail, "the tail was not explained"
        rows = rows[~rows["failed"]]
        for name in LATENCIES:
            told = getattr(deployment, name)
            exact = np.percentile(rows[name], [50, 90, 95, 99])
            errors += list(np.array([told.p50, told.p90, told.p95, told.p99]) / exact - 1)
        for window in deployment.windows:
            inside = rows["end_unix_us"].between(
                window.start.timestamp() * 1e6, window.end.timestamp() * 1e6, inclusive="left"
            )
            assert window.count == inside.sum()
            exact = np.percentile(rows["tpot_seconds"][inside], [50, 99])
            errors += list(np.array([window.p50, window.p99]) / exact - 1)
    return float(np.abs(errors).max())


@contextmanager
def _api(database_url: str) -> Iterator[tuple[str, int]]:
    """In a process of its own, so that its memory is only the collector's."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(database_url, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv(), process.pid or 0
    finally:
        process.kill()
        process.join()


def _serve(database_url: str, parent: Connection) -> None:
    database, metrics = Database(database_url), Metrics()
    app = build_app(database, Ingest(database, metrics), Worker(database, metrics), metrics)
    listener = serving.listen("127.0.0.1", 0, "")
    url = f"http://127.0.0.1:{serving.port_of(listener)}"
    with serving.serve_http(app, listener):
        tune_process()  # Both as in `tailgauge up`.
        gc.freeze()
        parent.send(url)
        threading.Event().wait(600)


def _memory_bytes(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="*", default=SIZES)
    sys.exit(0 if main(parser.parse_args().requests) else 1)
