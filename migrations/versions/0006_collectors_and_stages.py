"""What collectors share: who is alive, and spans that wait for their request."""

from alembic import op

revision = "0006"
down_revision = "0005"

_SCHEMA = """
CREATE TABLE collectors (
    id text PRIMARY KEY,
    joined_at timestamptz NOT NULL,
    seen_at timestamptz NOT NULL,
    analysed_until timestamptz NOT NULL,
    stored_at timestamptz
);

CREATE TABLE stages (
    trace_id uuid NOT NULL,
    digest bigint NOT NULL,
    arrived_at timestamptz NOT NULL,
    stage text NOT NULL,
    PRIMARY KEY (trace_id, digest)
);
CREATE INDEX stages_by_time ON stages (arrived_at);
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
