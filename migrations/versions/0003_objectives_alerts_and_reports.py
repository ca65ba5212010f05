"""Terms, exact counts for objectives, engines' and GPUs' meters, alerts with their outbox, and reports."""

from alembic import op

revision = "0003"
down_revision = "0002"

_TALLIES = """(
    replica_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    rule_id bigint NOT NULL,
    audience_id bigint NOT NULL,
    good integer NOT NULL,
    slow integer NOT NULL,
    errors integer NOT NULL,
    unmeasured integer NOT NULL,
    PRIMARY KEY (replica_id, start_time, rule_id, audience_id)
) PARTITION BY RANGE (start_time)"""

_METERS = """(
    node_id bigint NOT NULL,
    start_time timestamptz NOT NULL,
    engine_seconds double precision NOT NULL,
    checked_seconds double precision NOT NULL,
    finished_requests double precision NOT NULL,
    checked_spans double precision NOT NULL,
    gpu_seconds double precision NOT NULL,
    gpu_output_tokens double precision NOT NULL,
    energy_joules double precision NOT NULL,
    energy_output_tokens double precision NOT NULL,
    metered_span_tokens double precision NOT NULL,
    deployment text NOT NULL,
    PRIMARY KEY (node_id, start_time, deployment)
) PARTITION BY RANGE (start_time)"""

_CHANGES = f"""
CREATE TABLE terms (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    since timestamptz NOT NULL,
    document text NOT NULL
);

CREATE TABLE audiences (
    audience_id bigint PRIMARY KEY,
    model text,
    tenant text,
    vantage text NOT NULL
);

CREATE TABLE tallies_minute {_TALLIES};
CREATE TABLE tallies_hour {_TALLIES};
CREATE TABLE meters_minute {_METERS};
CREATE TABLE meters_hour {_METERS};

-- Rows arrive in the order of time, so these find a range at almost no cost to writers.
CREATE INDEX tallies_minute_by_time ON tallies_minute USING brin (start_time) WITH (autosummarize = on);
CREATE INDEX rollups_minute_by_time ON rollups_minute USING brin (start_time) WITH (autosummarize = on);
CREATE INDEX tallies_hour_by_time ON tallies_hour (start_time);
CREATE INDEX rollups_hour_by_time ON rollups_hour (start_time);

CREATE TABLE count_queue (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    replica_id bigint,
    node text,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    CHECK ((replica_id IS NULL) <> (node IS NULL))
);
CREATE INDEX count_queue_by_time ON count_queue (start_time);

-- The samples that are already stored get their meters too.
INSERT INTO count_queue (node, start_time, end_time)
SELECT DISTINCT node, hour, hour + interval '1 hour'
FROM series JOIN (
    SELECT DISTINCT series_id, date_trunc('hour', start_time, 'UTC') AS hour FROM sample_chunks
) AS sampled USING (series_id);

CREATE TABLE alerts (
    id text PRIMARY KEY,
    key text NOT NULL,
    name text NOT NULL,
    started_at timestamptz NOT NULL,
    resolved_at timestamptz,
    state text NOT NULL
);
CREATE UNIQUE INDEX alerts_firing ON alerts (key) WHERE resolved_at IS NULL;
CREATE INDEX alerts_by_end ON alerts (resolved_at);

CREATE TABLE silences (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    start_time timestamptz NOT NULL,
    end_time timestamptz NOT NULL,
    match jsonb NOT NULL,
    comment text NOT NULL
);

CREATE TABLE watched (
    kind text NOT NULL,
    name text NOT NULL,
    last_time timestamptz NOT NULL,
    simulated boolean NOT NULL,
    PRIMARY KEY (kind, name)
);

CREATE TABLE deliveries (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    destination text NOT NULL,
    group_key text,
    alert_ids text[] NOT NULL,
    message text NOT NULL,
    state text NOT NULL,
    attempts integer NOT NULL,
    detail text,
    created_at timestamptz NOT NULL,
    last_attempt_at timestamptz,
    next_attempt_at timestamptz
);
CREATE INDEX deliveries_by_destination ON deliveries (destination, last_attempt_at);
CREATE INDEX deliveries_pending ON deliveries (destination, id) WHERE state = 'pending';

CREATE TABLE reports (
    week text NOT NULL,
    tenant text NOT NULL,
    revision integer NOT NULL,
    terms_id bigint NOT NULL,
    fingerprint bigint NOT NULL,
    entry text NOT NULL,
    document text NOT NULL,
    PRIMARY KEY (week, tenant, revision)
);
"""


def upgrade() -> None:
    op.execute(_CHANGES)
