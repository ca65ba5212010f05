"""The dashboard's sessions, and tokens that a restore has suspended."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.execute("CREATE TABLE sessions (digest bytea PRIMARY KEY, expires_at timestamptz NOT NULL)")
    op.execute("ALTER TABLE tokens ADD COLUMN suspended boolean NOT NULL DEFAULT false")
