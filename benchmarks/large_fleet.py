"""A database with a week of 50 deployments on 400 GPUs.

One simulated hour goes through the collector's own ingest, analysis and counting, and is then copied in time.
"""

import sys
import threading
import time
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from tailgauge.model.rollups import Rollup, merge_rollups
from tailgauge.model.times import DAY_US, HOUR_US, PLAUSIBLE, SECOND_US, floor_to
from tailgauge.service.counting import count
from tailgauge.service.ingest import Ingest
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.fleet import CHAT, LLAMA_70B, TENANTS
from tailgauge.simulator.hardware import Hardware
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge.store import tables
from tailgauge.store.database import Database, upsert
from tailgauge.store.tails import TAILS

LARGEST = "model-00"
# Pages read samples by their key and for an hour at most, and a week of them would take 15 GB.
SAMPLED_HOURS = 3

_REPLICAS = [16, *[2] * 35, *[1] * 14]
_TROUBLES = (
    Conditions(gpu_share_lost=0.35),
    Conditions(cpu_share_lost=0.7),
    Conditions(load_factor=20),
    Conditions(troubled_gpu=1, clock_ratio=0.5, clock_event="thermal"),
)
_SIX_HOURS = tables.TOTALS[6 * HOUR_US]
_COPIED = [
    *(tables.requests, tables.replica_windows, tables.replica_steps, tables.gpu_flags_hour, tables.incidents),
    TAILS,
    *(tables.tallies_minute, tables.tallies_hour, tables.meters_minute, tables.meters_hour),
    *(one for one in (*tables.ROLLUPS.values(), *tables.TOTALS.values()) if one is not _SIX_HOURS),
]


def bring_up_to(database: Database, now_us: int) -> None:
    """To the end of the next hour, so that the last hour stays full while it is measured."""
    with database.snapshot() as connection:
        hours = tables.rollups_hour.c.start_time
        first_us, last_us = connection.execute(sa.select(sa.func.min(hours), sa.func.max(hours))).one()
    if first_us is None:
        first_us = last_us = floor_to(now_us - 7 * DAY_US, 6 * HOUR_US)
        _simulate(database, first_us)
    end_us = floor_to(now_us, HOUR_US) + 2 * HOUR_US
    for start_us in range(last_us + HOUR_US, end_us, HOUR_US):
        sampled = [tables.sample_chunks] * (start_us >= end_us - (SAMPLED_HOURS + 2) * HOUR_US)
        for table in (*_COPIED, *sampled):
            _copy(database, table, first_us, start_us)
        print(f"\r{(end_us - start_us) // HOUR_US - 1} hours to go ", end="", file=sys.stderr)
    _add_up_six_hours(database, first_us, end_us)
    with database.transaction() as connection:
        connection.execute(sa.update(tables.series).values(last_time=end_us))
        connection.exec_driver_sql("ANALYZE")
    print(file=sys.stderr)


def _specs(start_seconds: int) -> list[NodeSpec]:
    names = [f"model-{number:02}" for number, size in enumerate(_REPLICAS) for _ in range(size)]
    specs = []
    for number, name in enumerate(names):
        trouble = _TROUBLES[number // 12 % len(_TROUBLES)] if number % 12 == 0 else CALM

        def conditions(now: float, trouble: Conditions = trouble) -> Conditions:
            return trouble if 1800 <= now - start_seconds < 2040 else CALM

        workload = replace(CHAT, requests_per_second=0.5 if name == LARGEST else 0.11)
        spec = NodeSpec(
            f"node-{number:02}", name, LLAMA_70B, workload, conditions, tenants=TENANTS, request_ids=True
        )
        specs.append(replace(spec, hardware=Hardware(tensor_parallel=4)))
    return specs


def _simulate(database: Database, start_us: int) -> None:
    metrics, start_seconds = Metrics(), start_us // SECOND_US
    ingest, worker = Ingest(database, metrics), Worker(database, metrics, lambda: start_us + 2 * HOUR_US)
    for spec in _specs(start_seconds):
        export, batch = Node(spec, start_seconds).advance(start_seconds + 3599)
        ingest.samples(batch)
        ingest.traces(export)
        print(f"\rsimulated {spec.node}", end="", file=sys.stderr)
    while not worker.work(threading.Event()):
        pass
    while not count(database, PLAUSIBLE, time.time_ns() // 1000, seconds=3600):
        pass
    with database.transaction() as connection:
        connection.execute(sa.update(tables.incidents).values(evidence_due=False))


def _copy(database: Database, table: sa.Table, from_us: int, to_us: int) -> None:
    shift = f"interval '{(to_us - from_us) // SECOND_US} seconds'"
    cells = {
        column.name: f"{column.name} + {shift}" if isinstance(column.type, tables.Instant) else column.name
        for column in table.c
        if column.name != "id"
    }
    if table is tables.requests:
        cells |= {
            "trace_id": f"md5(trace_id::text || {to_us})::uuid",
            "request_id": f"md5(request_id || {to_us})",
        }
    if table is not tables.incidents:
        database.prepare(table, [to_us])
    time_column = table.c["end_time" if table is tables.requests else "start_time"]
    source: Any = sa.select(*map(sa.literal_column, cells.values())).where(
        time_column >= from_us, time_column < from_us + HOUR_US
    )
    with database.transaction() as connection:
        connection.execute(sa.insert(table).from_select(list(cells), source))


def _add_up_six_hours(database: Database, first_us: int, end_us: int) -> None:
    hourly = tables.TOTALS[HOUR_US]
    database.prepare(_SIX_HOURS, range(first_us, end_us, HOUR_US))
    with database.transaction() as connection:
        rows = connection.execute(sa.select(*(hourly.c[name] for name in tables.ROLLUP_COLUMNS)))
        merged = merge_rollups(map(Rollup._make, rows), 6 * HOUR_US)
        upsert(connection, _SIX_HOURS, [dict(zip(tables.ROLLUP_COLUMNS, one, strict=True)) for one in merged])
