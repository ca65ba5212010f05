"""Views of a deployment from outside its engines, and token gaps that belong to no one request."""

from alembic import op

revision = "0004"
down_revision = "0003"

_CHANGES = """
ALTER TABLE replicas
    ADD vantage varchar NOT NULL DEFAULT 'engine',
    ADD source text,
    ADD model text,
    ADD provisional_name text,
    ADD role varchar,
    ADD follows boolean NOT NULL DEFAULT false;

ALTER TABLE rollups_pending ADD gap_tokens bigint NOT NULL DEFAULT 0;
ALTER TABLE rollups_minute ADD gap_tokens bigint NOT NULL DEFAULT 0;
ALTER TABLE rollups_hour ADD gap_tokens bigint NOT NULL DEFAULT 0;

CREATE TABLE gap_spans (
    replica_id bigint NOT NULL,
    end_time timestamptz NOT NULL,
    span_key bigint NOT NULL,
    cohort_id bigint NOT NULL,
    gap_tokens bigint NOT NULL,
    token_gap_seconds bytea NOT NULL,
    PRIMARY KEY (replica_id, end_time, span_key)
) PARTITION BY RANGE (end_time);
"""


def upgrade() -> None:
    op.execute(_CHANGES)
