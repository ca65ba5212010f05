"""What retention must keep, and each hour's slowest windows."""

from datetime import timedelta

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_COVERAGE = [
    f"{name}_seconds" for name in ("decoding", "diagnosed", "gpu_counter", "cpu_counter", "shared_gpu")
]

_CHANGES = f"""
CREATE TABLE tails_hour (
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    {"".join(f"{name} smallint NOT NULL, " for name in _COVERAGE)}
    windows bytea NOT NULL,
    PRIMARY KEY (replica_id, start_time)
) PARTITION BY RANGE (start_time);

CREATE TABLE holds (
    kind text NOT NULL,
    day timestamptz NOT NULL,
    owner_id bigint NOT NULL,
    reason text NOT NULL,
    name text,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    PRIMARY KEY (kind, day, owner_id, reason)
);

CREATE TABLE expired (
    kind text NOT NULL,
    owner_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    is_dropped boolean NOT NULL,
    marked_at timestamptz NOT NULL,
    PRIMARY KEY (kind, owner_id, start_time, is_dropped)
);
"""
_RAW = {"requests": "requests", "gap_spans": "requests", "sample_chunks": "samples"}
_TPOTS = ("slowest", "slowest_expected", "observed", "expected")


def upgrade() -> None:
    op.execute(_CHANGES)
    _digest_windows()
    # Earlier releases deleted nothing, so what they stored stays until its owner says otherwise.
    for table, kind in _RAW.items():
        op.execute(f"""
            INSERT INTO holds
            SELECT '{kind}', day, 0, 'upgrade', NULL, day, day + interval '24 hours'
            FROM ({_days_of(table)}) AS days,
                LATERAL (SELECT first::timestamp AT TIME ZONE 'UTC') AS utc (day)
            ON CONFLICT DO NOTHING
        """)


def _days_of(table: str) -> str:
    return f"""
        SELECT to_date(right(relname, 8), 'YYYYMMDD') AS first FROM pg_class
        WHERE oid IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = '{table}'::regclass)
            AND relname ~ '_[0-9]{{8}}$'
    """


def _digest_windows() -> None:
    analysed = "SELECT DISTINCT (start_time AT TIME ZONE 'UTC')::date FROM replica_steps"
    days = op.get_bind().scalars(sa.text(analysed)).all()
    for first in {day.replace(day=1) for day in days}:
        end = (first + timedelta(days=31)).replace(day=1)
        op.get_bind().exec_driver_sql(
            f"CREATE TABLE tails_hour_{first:%Y%m%d} PARTITION OF tails_hour"
            f" FOR VALUES FROM ('{first} 00:00+00') TO ('{end} 00:00+00')"
        )
    tpots = " || ".join(f"float4send(coalesce({name}_tpot_seconds, 'NaN'))" for name in _TPOTS)
    for day in days:
        of_day = f"start_time >= '{day} 00:00+00' AND start_time < '{day + timedelta(1)} 00:00+00'"
        op.execute(f"""
            WITH ranked AS (
                SELECT replica_id, hour,
                    int2send(date_part('epoch', start_time - hour)::int2) || {tpots} AS figures,
                    row_number() OVER (
                        PARTITION BY replica_id, hour
                        ORDER BY slowest_tpot_seconds DESC NULLS LAST, start_time
                    ) AS place
                FROM replica_windows, date_bin('1 hour', start_time, 'epoch') AS hour
                WHERE {of_day} AND coalesce(slowest_tpot_seconds, observed_tpot_seconds) IS NOT NULL
            ), bands AS (
                SELECT replica_id, hour, min(place) AS first, int2send(count(*)::int2)
                    || (array_agg(figures ORDER BY place))[(count(*) + 1) / 2] AS entry
                FROM ranked GROUP BY replica_id, hour, floor(5 * ln(place))
            ), digests AS (
                SELECT replica_id, hour, string_agg(entry, '' ORDER BY first) AS windows
                FROM bands GROUP BY replica_id, hour
            ), covered AS (
                SELECT replica_id, date_bin('1 hour', start_time, 'epoch') AS hour,
                    {", ".join(f"sum({name}) AS {name}" for name in _COVERAGE)}
                FROM replica_steps WHERE {of_day} GROUP BY 1, 2
            )
            INSERT INTO tails_hour
            SELECT covered.*, coalesce(windows, '') FROM covered LEFT JOIN digests USING (replica_id, hour)
        """)
