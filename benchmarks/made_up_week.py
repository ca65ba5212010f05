"""Fills a database with a week of made-up requests, far faster than ingest and the analysis would."""

import sys
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd
import sqlalchemy as sa

from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Culprit, Finding, Incident, Measurement, Revision
from tailgauge.model.requests import (
    GAPS,
    LATENCIES,
    Cohort,
    Columns,
    Outcome,
    Replica,
    Vantage,
    typed_columns,
)
from tailgauge.model.rollups import merge_rollups, roll_up_minutes
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_US
from tailgauge.store import tables
from tailgauge.store.bulk import copy_columns
from tailgauge.store.cohorts import save_cohorts
from tailgauge.store.database import Database, insert_new
from tailgauge.store.incidents import apply_revisions
from tailgauge.store.steps import add_up_steps
from tailgauge.store.tails import TAILS, digest_hours

WEEK_US = 7 * DAY_US
DEPLOYMENTS = 20
REPLICAS = 40

_SIZES = [8, 4, 4, 3, 3, 2, 2, 2, *[1] * 12]
_INCIDENTS_PER_REPLICA = 7
_CAUSES = (Cause.GPU_NEIGHBOR, Cause.OWN_LOAD, Cause.CPU_NEIGHBOR, Cause.UNEXPLAINED)
_OK, _FAILED = (Cohort("llama", None, 0, outcome, Vantage.ENGINE) for outcome in (Outcome.OK, Outcome.ERROR))
_ROLLUP_TABLES = (*tables.ROLLUPS.values(), *tables.TOTALS.values())


class MadeUpWeek:
    """Latencies are log-normal, follow the time of day, and rise in incidents. One request in 500 fails."""

    def __init__(self, database: Database, span: Range, most_requests: int) -> None:
        self._database, self._span, self._most = database, span, most_requests // REPLICAS
        self._stored = 0  # Of each replica.
        names = [f"model-{number:02}" for number, size in enumerate(_SIZES) for _ in range(size)]
        self._replicas = [
            Replica(name, f"node-{number:02}", (), None, None, simulated=True)
            for number, name in enumerate(names)
        ]
        for table in (tables.requests, tables.replica_windows, tables.replica_steps, TAILS, *_ROLLUP_TABLES):
            database.prepare(table, range(*span.outer(HOUR_US), HOUR_US))
        with database.transaction() as connection:
            insert_new(
                connection, tables.replicas, [{"replica_id": one.id, **asdict(one)} for one in self._replicas]
            )
            save_cohorts(connection, [_OK, _FAILED, _OK.pooled, _FAILED.pooled])
        # The analysis keeps as many windows for few requests as for many.
        for replica, rows, incidents in self._made_up("windows"):
            with database.transaction() as connection:
                copy_columns(connection, tables.replica_windows, _windows(rows))
                add_up_steps(connection, replica.id, span)
                digest_hours(connection, replica.id, span)
                apply_revisions(
                    connection, replica.id, [Revision(None, one) for one in incidents], span.end_us
                )

    def grow_to(self, requests: int) -> None:
        before, self._stored = self._stored, requests // REPLICAS
        with self._database.transaction() as connection:
            connection.exec_driver_sql(f"TRUNCATE {', '.join(table.name for table in _ROLLUP_TABLES)}")
        for _, rows, _ in self._made_up(f"{requests:,} requests"):
            with self._database.transaction() as connection:
                copy_columns(connection, tables.requests, _requests(rows[before : self._stored]))
                _roll_up(connection, rows[: self._stored])
        with self._database.transaction() as connection:
            connection.exec_driver_sql("ANALYZE; CHECKPOINT")
            assert (
                connection.scalar(sa.select(sa.func.count()).select_from(tables.requests))
                == self._stored * REPLICAS
            )

    def stored(self) -> dict[str, pd.DataFrame]:
        """By deployment."""
        parts: dict[str, list[pd.DataFrame]] = {}
        for replica, rows, _ in self._made_up("exact figures"):
            own = rows[["end_unix_us", "failed", *LATENCIES]][: self._stored].copy()
            parts.setdefault(replica.deployment, []).append(own)
        return {name: pd.concat(own, ignore_index=True) for name, own in parts.items()}

    def _made_up(self, purpose: str) -> Iterator[tuple[Replica, pd.DataFrame, list[Finding]]]:
        """The same each time, and in no order of time, so that any first part fills the week."""
        for number, replica in enumerate(self._replicas):
            if sys.stderr.isatty():
                print(f"{purpose}: {number} of {REPLICAS} replicas\033[K", end="\r", file=sys.stderr)
            chance, size = np.random.default_rng(number), self._most
            ends_us = chance.integers(*self._span, size)
            load = 1 + 0.25 * np.sin(ends_us / DAY_US * 2 * np.pi)
            expected = chance.uniform(0.015, 0.03) * load * chance.lognormal(0, 0.15, size)
            tpot, incidents = expected * chance.lognormal(0, 0.03, size), list[Finding]()
            for start_us in chance.integers(*self._span.widened(-HOUR_US), _INCIDENTS_PER_REPLICA).tolist():
                seen = Range(start_us, start_us + int(chance.integers(2, 20)) * MINUTE_US)
                tpot[(ends_us >= seen.start_us) & (ends_us < seen.end_us)] *= 1.6
                incidents.append(_finding(replica, seen, _CAUSES[len(incidents) % len(_CAUSES)]))
            ttft, tokens = (
                chance.lognormal(-1.5, 0.7, size) * load,
                np.ceil(chance.lognormal(5, 0.8, size)) + 1,
            )
            failed = chance.random(size) < 0.002
            columns = {
                "replica_id": replica.id,
                "end_unix_us": ends_us,
                "span_key": np.arange(size),
                "cohort_id": np.where(failed, _FAILED.id, _OK.id),
                "failed": failed,
                "ttft_seconds": ttft,
                "tpot_seconds": tpot,
                "e2e_seconds": ttft + tpot * (tokens - 1),
                "expected_seconds": expected,
                "prompt_tokens": 100,
                "output_tokens": tokens,
                GAPS: None,
            }
            yield replica, pd.DataFrame(columns), incidents


def _finding(replica: Replica, seen: Range, cause: Cause) -> Finding:
    incident = Incident(
        deployment=replica.deployment,
        replica=replica.label,
        node=replica.node,
        start=to_datetime(seen.start_us),
        end=to_datetime(seen.end_us),
        cause=cause,
        slowdown=1.6,
        culprit=Culprit(pid="7001", name="embedder") if cause.endswith("neighbor") else None,
        evidence=[Measurement(what="SM activity", value=0.9, normal=0.6, unit="ratio")] * 4,
        ruled_out=["thermal throttling", "a full KV cache", "long prompts"],
        summary=f"Tokens came 1.6 times slower than the load on {replica.label} explains.",
        simulated=True,
    )
    return Finding(incident, seen)


def _requests(rows: pd.DataFrame) -> Columns:
    rows = rows.sort_values("end_unix_us")
    names = ("replica_id", "span_key", "cohort_id", *LATENCIES, "prompt_tokens", "output_tokens")
    trace_ids = np.frombuffer(rows[["replica_id", "end_unix_us"]].to_numpy(">i8").tobytes(), "V16")
    return {name: rows[name].to_numpy() for name in names} | {
        "end_time": rows["end_unix_us"].to_numpy(),
        "trace_id": trace_ids,
    }


def _windows(rows: pd.DataFrame) -> Columns:
    by_window = rows.sort_values("tpot_seconds").groupby(rows["end_unix_us"] // WINDOW_US * WINDOW_US)
    figures = by_window.agg(
        decoded_tokens=("output_tokens", "sum"),
        batch_size=("output_tokens", "size"),
        ttft_seconds=("ttft_seconds", "mean"),
        observed_tpot_seconds=("tpot_seconds", "mean"),
        expected_tpot_seconds=("expected_seconds", "mean"),
        slowest_tpot_seconds=("tpot_seconds", "last"),
        slowest_expected_tpot_seconds=("expected_seconds", "last"),
    )
    keys = {
        "replica_id": np.full(len(figures), rows["replica_id"][0]),
        "start_time": figures.index.to_numpy(),
    }
    return keys | {str(name): figures[name].to_numpy() for name in figures}


def _roll_up(connection: sa.Connection, rows: pd.DataFrame) -> None:
    kinds = {name: "object" if name.endswith("_seconds") else "int64" for name in tables.ROLLUP_COLUMNS}
    rollups = roll_up_minutes(rows)
    for step_us, totals in tables.TOTALS.items():
        columns = typed_columns(rollups := merge_rollups(rollups, step_us), kinds)
        if step_us in tables.ROLLUPS:
            copy_columns(connection, tables.ROLLUPS[step_us], columns)
        pooled = np.where(columns["cohort_id"] == _OK.id, _OK.pooled.id, _FAILED.pooled.id)
        copy_columns(connection, totals, columns | {"cohort_id": pooled})
