"""Stored baselines, incidents' details and evidence, and look-up of requests by id."""

from alembic import op

revision = "0002"
down_revision = "0001"

_CHANGES = """
CREATE TABLE baselines (
    replica_id bigint NOT NULL,
    since timestamptz NOT NULL,
    chosen_at timestamptz NOT NULL,
    pinned boolean NOT NULL,
    learning boolean NOT NULL,
    facts jsonb NOT NULL,
    curves jsonb NOT NULL,
    redeploy jsonb,
    PRIMARY KEY (replica_id, since)
);

ALTER TABLE incidents
    ADD COLUMN details jsonb NOT NULL DEFAULT '{}',
    ADD COLUMN evidence_due boolean NOT NULL DEFAULT true;
CREATE INDEX incidents_with_evidence_due ON incidents (updated_at) WHERE evidence_due;

CREATE TABLE evidence (
    incident_id bigint PRIMARY KEY REFERENCES incidents ON DELETE CASCADE,
    bundle bytea NOT NULL
);

ALTER TABLE replica_windows
    ADD COLUMN requests_waiting real,
    ADD COLUMN kv_cache_ratio real,
    ADD COLUMN headroom_ratio real,
    ADD COLUMN slowest_tpot_seconds real,
    ADD COLUMN slowest_expected_tpot_seconds real;

CREATE INDEX requests_by_trace ON requests (trace_id);
-- A hash takes a third of the room that the ids would.
CREATE INDEX requests_by_id ON requests (hashtext(request_id)) WHERE request_id IS NOT NULL;
"""


def upgrade() -> None:
    op.execute(_CHANGES)
