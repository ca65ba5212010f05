"""Coarser sums for long ranges, GPUs' flags and faults, notes on incidents, and stored runs."""

import hashlib
import json
from datetime import timedelta

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# Each with its step, its source and the length of its partitions.
_TOTALS = {
    "totals_minute": ("1 minute", "rollups_minute", "day"),
    "totals_5_minute": ("5 minutes", "rollups_minute", "day"),
    "totals_hour": ("1 hour", "rollups_hour", "month"),
    "totals_6_hour": ("6 hours", "rollups_hour", "month"),
}
_TPOTS = ["observed_tpot_seconds", "expected_tpot_seconds"]
_LEVELS = [
    *_TPOTS,
    *("ttft_seconds", "batch_size", "requests_waiting", "kv_cache_ratio"),
    *("hbm_bandwidth_ratio", "sm_active_ratio", "sm_occupancy_ratio"),
    *("pcie_rx_bytes_per_second", "pcie_tx_bytes_per_second"),
    *("foreign_sm_active_ratio", "runqueue_wait_ratio", "gpu_busy_time_ratio", "memory_busy_time_ratio"),
    *("pcie_rx_spot_bytes_per_second", "pcie_tx_spot_bytes_per_second"),
]
_COVERAGE = {
    "decoding_seconds": "observed_tpot_seconds >= 0",
    "diagnosed_seconds": "expected_tpot_seconds >= 0",
    "gpu_counter_seconds": "hbm_bandwidth_ratio >= 0",
    "cpu_counter_seconds": "runqueue_wait_ratio >= 0",
    "shared_gpu_seconds": "foreign_sm_active_ratio >= 0.05",
}

_CHANGES = f"""
CREATE TABLE replica_steps (
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    decoded_tokens real,
    {"".join(f"{name} real, peak_{name} real, " for name in _LEVELS)}
    {"".join(f"{name} smallint NOT NULL, " for name in _COVERAGE)}
    PRIMARY KEY (replica_id, start_time)
) PARTITION BY RANGE (start_time);

CREATE TABLE gpu_flags_hour (
    node_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    series_id bigint NOT NULL,
    first_time timestamptz NOT NULL,
    last_time timestamptz NOT NULL,
    xid_code integer NOT NULL,
    kind text NOT NULL,
    PRIMARY KEY (node_id, start_time, series_id, xid_code, kind)
) PARTITION BY RANGE (start_time);

CREATE TABLE notes (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    written_at timestamptz NOT NULL,
    text text NOT NULL
);
CREATE INDEX notes_by_replica ON notes (replica_id, start_time);

CREATE TABLE runs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest text NOT NULL UNIQUE,
    entry text NOT NULL,
    document text NOT NULL
);
"""


def upgrade() -> None:
    op.execute(_CHANGES)
    _pool_cohorts()
    for table, (step, source, length) in _TOTALS.items():
        op.execute(f"""
            CREATE TABLE {table} (LIKE rollups_hour, PRIMARY KEY (replica_id, start_time, cohort_id))
            PARTITION BY RANGE (start_time)
        """)
        _make_partitions(table, source, length)
        histograms = ("ttft_seconds", "tpot_seconds", "e2e_seconds", "token_gap_seconds")
        op.execute(f"""
            INSERT INTO {table}
            SELECT replica_id, date_bin('{step}', start_time, 'epoch'), pooled_id,
                sum(requests), min(first_end_time), max(last_end_time),
                sum(prompt_tokens), sum(output_tokens),
                {"".join(f"string_agg({name}, ''), " for name in histograms)} sum(gap_tokens)
            FROM {source} JOIN pooled USING (cohort_id) GROUP BY 1, 2, 3
        """)
    _sum_windows()


def _pool_cohorts() -> None:
    connection = op.get_bind()
    op.execute("CREATE TEMPORARY TABLE pooled (cohort_id bigint, pooled_id bigint) ON COMMIT DROP")
    kinds = "SELECT DISTINCT prompt_band_tokens * 0, outcome, vantage FROM cohorts"
    for band, outcome, vantage in connection.execute(sa.text(kinds)).all():
        digest = hashlib.blake2b(json.dumps([None, None, band, outcome, vantage]).encode(), digest_size=8)
        given = {"id": int.from_bytes(digest.digest(), signed=True), "band": band}
        for statement in (
            "INSERT INTO cohorts VALUES (:id, NULL, NULL, :band, :outcome, :vantage) ON CONFLICT DO NOTHING",
            "INSERT INTO pooled SELECT cohort_id, :id FROM cohorts WHERE outcome = :outcome"
            " AND vantage = :vantage AND prompt_band_tokens * 0 IS NOT DISTINCT FROM :band",
        ):
            connection.execute(sa.text(statement), given | {"outcome": outcome, "vantage": vantage})


def _sum_windows() -> None:
    def mean(name: str) -> str:
        tokens = f"nullif(sum(decoded_tokens) FILTER (WHERE {name} IS NOT NULL), 0)"
        return f"sum({name} * decoded_tokens) / {tokens}" if name in _TPOTS else f"avg({name})"

    _make_partitions("replica_steps", "replica_windows", "day")
    covered = (f"5 * count(*) FILTER (WHERE decoded_tokens > 0 AND {test})" for test in _COVERAGE.values())
    op.execute(f"""
        INSERT INTO replica_steps
        SELECT replica_id, date_bin('10 minutes', start_time, 'epoch'), sum(decoded_tokens),
            {"".join(f"{mean(name)}, max({name}), " for name in _LEVELS)} {", ".join(covered)}
        FROM replica_windows GROUP BY 1, 2
    """)


def _make_partitions(table: str, source: str, length: str) -> None:
    firsts = f"SELECT DISTINCT date_trunc('{length}', start_time AT TIME ZONE 'UTC')::date FROM {source}"
    for first in op.get_bind().scalars(sa.text(firsts)).all():
        end = first + timedelta(days=1) if length == "day" else (first + timedelta(days=31)).replace(day=1)
        op.get_bind().exec_driver_sql(
            f"CREATE TABLE {table}_{first:%Y%m%d} PARTITION OF {table}"
            f" FOR VALUES FROM ('{first} 00:00+00') TO ('{end} 00:00+00')"
        )
