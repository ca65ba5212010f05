"""What engines counted, and their histograms, by minute and by hour. Samples stored earlier have no rows."""

from alembic import op

revision = "0020"
down_revision = "0019"

_LATENCIES = ("ttft", "tpot", "token_gap", "e2e")
_COLUMNS = f"""
    node_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    replica_id bigint NOT NULL,
    is_traced boolean NOT NULL,
    kind text,
    model text NOT NULL,
    first_end_time timestamptz NOT NULL,
    last_end_time timestamptz NOT NULL,
    sampled_seconds double precision NOT NULL,
    last_traffic_time timestamptz,
    finished_requests bigint NOT NULL,
    unchecked_requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    failed_requests bigint,
    refused_requests bigint,
    aborted_requests bigint,
    pod_uid text,
    {"".join(f"{name}_buckets bytea NOT NULL, " for name in _LATENCIES)}
    {"".join(f"{name}_sum_seconds double precision NOT NULL, " for name in _LATENCIES)}
"""
_KEY = "PRIMARY KEY (node_id, start_time, replica_id, is_traced, model)"


def upgrade() -> None:
    op.execute(f"""
        CREATE TABLE engine_rollups_minute (
            {_COLUMNS}
            earlier_requests double precision NOT NULL,
            untraced_ratio double precision NOT NULL,
            untraced_gap_ratio double precision NOT NULL,
            {_KEY}
        ) PARTITION BY RANGE (start_time);
        CREATE TABLE engine_rollups_hour ({_COLUMNS} {_KEY}) PARTITION BY RANGE (start_time);
    """)
