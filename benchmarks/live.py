"""How soon incidents open in the collector, on a simulated clock: `.venv/bin/python benchmarks/live.py`."""

import argparse
import math
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import psycopg

from tailgauge.model.causes import Cause, Kind
from tailgauge.model.incidents import Incident
from tailgauge.model.times import PLAUSIBLE, SECOND_US
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.simulator.scenarios import Scenario, incident_scenario
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.schema import migrate
from tailgauge_agent.otlp.messages import Export, spans_of

TARGET_SECONDS = 30
# While it matters, a step is as long as the exporter's batches. The agent's are shorter.
FINE_STEP_SECONDS, COARSE_STEP_SECONDS = 5, 20


@dataclass
class Timeline:
    scenario_seed: int
    cause: Cause
    tags: tuple[str, ...]
    slowdown: float
    has_engine_series: bool
    first_affected_seconds: float = math.inf  # When the first span that met the trouble arrived.
    opened_seconds: float = math.inf  # All three count from the onset.
    named_seconds: float = math.inf
    ever: dict[int | None, Incident] = field(default_factory=dict)
    ever_accused_wrongly: bool = False
    at_the_end: list[Incident] = field(default_factory=list)

    @property
    def delay_seconds(self) -> float:
        return self.opened_seconds - (0 if self.has_engine_series else self.first_affected_seconds)


def steps(scenario: Scenario) -> Iterator[int]:
    second = 0
    while second < scenario.seconds:
        fine = -COARSE_STEP_SECONDS <= second - scenario.onset_seconds < 2 * TARGET_SECONDS
        second = min(second + (FINE_STEP_SECONDS if fine else COARSE_STEP_SECONDS), scenario.seconds)
        yield second


def play(server_url: str, seed: int) -> Timeline:
    scenario = incident_scenario(seed)
    run, spec, start = scenario.run(), scenario.specs[0], scenario.start_unix_seconds
    onset, slowdown = start + scenario.onset_seconds, float(np.fmax(run.tpot_slowdown, run.ttft_slowdown))
    seen = Timeline(seed, Cause(str(scenario.cause)), scenario.tags, slowdown, spec.engine_series)
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE run_{seed}")
    with closing(Database(server_url.replace("/postgres?", f"/run_{seed}?"))) as database:
        migrate(database)
        metrics, nodes, now = Metrics(), scenario.nodes(), start
        ingest, worker = Ingest(database, metrics), Worker(database, metrics, lambda: now * SECOND_US)
        for second in steps(scenario):
            now = start + second
            for node in nodes:
                export, batch = node.advance(now)
                ingest.samples(batch)
                ingest.traces(export)
                if node is nodes[0] and _ends_after(export, onset):
                    seen.first_affected_seconds = min(seen.first_affected_seconds, now - onset)
            worker.work(threading.Event())
            with database.snapshot() as connection:
                seen.at_the_end = [
                    finding.incident for _, finding in load_all_findings(connection, PLAUSIBLE)
                ]
            for incident in seen.at_the_end:
                seen.ever[incident.id] = incident
                ours = (
                    incident.node == spec.node
                    and (not incident.end or incident.end.timestamp() > onset)
                    and now > onset
                )
                right = ours and incident.cause is seen.cause
                seen.opened_seconds = min(seen.opened_seconds, now - onset if ours else math.inf)
                seen.named_seconds = min(seen.named_seconds, now - onset if right else math.inf)
                seen.ever_accused_wrongly |= incident.cause.kind is Kind.NEIGHBOR and not right
        assert not metrics.registry.get_sample_value("tailgauge_analyses_total", {"result": "failed"})
    return seen


def _ends_after(export: Export, unix_seconds: int) -> bool:
    return any(
        span.end_time_unix_nano > unix_seconds * 1e9
        for part in export.resource_spans
        for span in spans_of(part)
    )


def print_report(every: Sequence[Timeline]) -> None:
    strong = [one for one in every if one.slowdown >= 1.2]
    print(f"Simulated: {len(every)} incidents, of which {len(strong)} slowed by 1.2x or more")
    groups = {
        "From the onset, with engine series": [one for one in strong if one.has_engine_series],
        "  of those, neighbors": [
            one for one in strong if one.has_engine_series and one.cause.kind is Kind.NEIGHBOR
        ],
        "From the first affected span, without": [one for one in strong if not one.has_engine_series],
    }
    for name, group in groups.items():
        delays = sorted(one.delay_seconds for one in group) or [math.nan]
        timely = sum(delay <= TARGET_SECONDS for delay in delays)
        p50, p90 = delays[len(delays) // 2], delays[len(delays) * 9 // 10]
        print(f"{name}: {timely} of {len(group)} within {TARGET_SECONDS} s; P50 {p50:.0f} s, P90 {p90:.0f} s")
    records = Counter(sum(incident.cause is one.cause for incident in one.at_the_end) for one in strong)
    print(
        f"Incidents of the right cause on record at the end, and how often: {dict(sorted(records.items()))}"
    )
    print(
        f"Opened and later withdrawn or merged: {sum(len(one.ever) - len(one.at_the_end) for one in every)}"
    )
    print(f"Runs with a wrong accusation at any moment: {sum(one.ever_accused_wrongly for one in every)}\n")
    for one in every:
        lost = [
            str(it.cause) for key, it in one.ever.items() if key not in {kept.id for kept in one.at_the_end}
        ]
        kept = [str(it.cause) for it in one.at_the_end]
        if (
            lost
            or one.ever_accused_wrongly
            or (one in strong and (one.delay_seconds > TARGET_SECONDS or kept.count(one.cause) != 1))
        ):
            print(
                f"seed {one.scenario_seed}: {one.cause} at {one.slowdown:.2f}x, {one.delay_seconds:.0f} s;",
                end=" ",
            )
            print(f"kept {kept}, lost {lost}{', accused' * one.ever_accused_wrongly} ({' '.join(one.tags)})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=100_000)
    options = parser.parse_args()
    with Pool() as pool, tempfile.TemporaryDirectory() as folder, embedded_postgres(Path(folder)) as server:
        seeds = range(options.first_seed, options.first_seed + options.incidents)
        print_report(pool.map(partial(play, server.url), seeds, chunksize=1))
