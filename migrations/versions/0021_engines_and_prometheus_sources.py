"""The replica of each engine's series, other names for the same things, and the Prometheus servers followed.

A series of an earlier release is filed when its next sample arrives.
"""

from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE engine_series (
            series_id bigint PRIMARY KEY REFERENCES series ON DELETE CASCADE,
            replica_id bigint NOT NULL,
            engine_id bigint NOT NULL,
            interval_ms integer NOT NULL
        );
        CREATE INDEX engine_series_by_replica ON engine_series (replica_id);
        CREATE INDEX series_by_gpu ON series (source_id) WHERE scope = 'gpu';

        CREATE TABLE renames (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            selector jsonb NOT NULL,
            changes jsonb NOT NULL
        );
        CREATE INDEX renames_by_name ON renames ((coalesce(selector ->> 'node', selector ->> 'deployment')));

        CREATE TABLE prometheus_sources (
            name text PRIMARY KEY,
            digest bigint NOT NULL,
            delay_ms integer NOT NULL,
            read_from timestamptz NOT NULL,
            read_until timestamptz NOT NULL,
            next_read_at timestamptz NOT NULL,
            last_sample_at timestamptz,
            engines integer NOT NULL,
            error text,
            failing_since timestamptz
        );
    """)
