"""Requests, roll-ups, samples, windows and incidents."""

from alembic import op

revision = "0001"
down_revision = None

# Wide columns come first in the large tables, so that rows need no padding.
_ROLLUP = """
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    cohort_id bigint NOT NULL,
    requests bigint NOT NULL,
    first_end_time timestamptz NOT NULL,
    last_end_time timestamptz NOT NULL,
    prompt_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    ttft_seconds bytea NOT NULL,
    tpot_seconds bytea NOT NULL,
    e2e_seconds bytea NOT NULL,
    token_gap_seconds bytea NOT NULL"""

_SCHEMA = f"""
CREATE TABLE replicas (
    replica_id bigint PRIMARY KEY,
    deployment text NOT NULL,
    node text,
    gpus text[] NOT NULL,
    name text,
    instance text,
    simulated boolean NOT NULL,
    pod text,
    pod_uid text,
    namespace text
);

CREATE TABLE cohorts (
    cohort_id bigint PRIMARY KEY,
    model text,
    tenant text,
    prompt_band_tokens integer,
    outcome text NOT NULL,
    vantage text NOT NULL
);

CREATE TABLE requests (
    replica_id bigint NOT NULL,
    end_time timestamptz NOT NULL,
    span_key bigint NOT NULL,
    trace_id uuid NOT NULL,
    cohort_id bigint NOT NULL,
    e2e_seconds double precision,
    ttft_seconds double precision,
    tpot_seconds double precision,
    duration_seconds real,
    queue_seconds real,
    prefill_seconds real,
    decode_seconds real,
    prompt_tokens integer,
    output_tokens integer,
    cached_tokens integer,
    request_id text,
    token_gap_seconds bytea,
    PRIMARY KEY (replica_id, end_time, span_key)
) PARTITION BY RANGE (end_time);

CREATE TABLE rollups_pending ({_ROLLUP},
    id bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (replica_id, id)
);

CREATE TABLE rollups_minute ({_ROLLUP},
    PRIMARY KEY (replica_id, start_time, cohort_id)
) PARTITION BY RANGE (start_time);

CREATE TABLE rollups_hour ({_ROLLUP},
    PRIMARY KEY (replica_id, start_time, cohort_id)
) PARTITION BY RANGE (start_time);

CREATE TABLE skipped_spans (
    digest bigint PRIMARY KEY,
    end_time timestamptz NOT NULL,
    reason text NOT NULL,
    spans integer NOT NULL
);
CREATE INDEX skipped_spans_by_time ON skipped_spans (end_time);

CREATE TABLE series (
    series_id bigint PRIMARY KEY,
    node text NOT NULL,
    scope text NOT NULL,
    source_id text NOT NULL,
    gpu text,
    labels jsonb NOT NULL,
    first_time timestamptz NOT NULL,
    last_time timestamptz NOT NULL
);
CREATE INDEX series_by_node ON series (node);
CREATE INDEX series_by_deployment ON series ((labels ->> 'deployment'));
CREATE INDEX series_by_pod ON series ((labels ->> 'pod'));
CREATE INDEX series_by_pod_uid ON series ((labels ->> 'pod_uid'));
CREATE INDEX series_with_pods ON series (series_id) WHERE labels ? 'pods';

CREATE TABLE sample_chunks (
    node_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    series_id bigint NOT NULL,
    samples bytea NOT NULL,
    PRIMARY KEY (node_id, start_time, series_id)
) PARTITION BY RANGE (start_time);

CREATE TABLE analysis_queue (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    replica_id bigint,
    node text,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    CHECK ((replica_id IS NULL) <> (node IS NULL))
);

CREATE TABLE replica_windows (
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    decoded_tokens real,
    observed_tpot_seconds real,
    expected_tpot_seconds real,
    ttft_seconds real,
    batch_size real,
    hbm_bandwidth_ratio real,
    sm_active_ratio real,
    sm_occupancy_ratio real,
    pcie_rx_bytes_per_second real,
    pcie_tx_bytes_per_second real,
    foreign_sm_active_ratio real,
    runqueue_wait_ratio real,
    cpu_pressure_ratio real,
    gpu_busy_time_ratio real,
    memory_busy_time_ratio real,
    pcie_rx_spot_bytes_per_second real,
    pcie_tx_spot_bytes_per_second real,
    PRIMARY KEY (replica_id, start_time)
) PARTITION BY RANGE (start_time);

CREATE TABLE incidents (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    replica_id bigint NOT NULL,
    node text,
    start_time timestamptz NOT NULL,
    seen_until timestamptz NOT NULL,
    is_open boolean NOT NULL,
    cause text NOT NULL,
    slowdown double precision,
    culprit jsonb,
    summary text NOT NULL,
    updated_at timestamptz NOT NULL
);
CREATE INDEX incidents_by_replica ON incidents (replica_id, seen_until);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
