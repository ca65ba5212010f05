"""Access tokens."""

from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE tokens (
            digest bytea PRIMARY KEY,
            name text NOT NULL,
            role text NOT NULL,
            tenant text CHECK (tenant IS NULL OR (tenant <> '' AND role = 'read')),
            created_at timestamptz NOT NULL,
            revoked_at timestamptz
        )
    """)
    op.execute("CREATE UNIQUE INDEX tokens_in_force ON tokens (name) WHERE revoked_at IS NULL")
