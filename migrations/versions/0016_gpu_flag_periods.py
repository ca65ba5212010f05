"""When within its hour a GPU's flag was raised. Earlier rows know only the first and the last time."""

from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.execute("ALTER TABLE gpu_flags_hour ADD COLUMN periods_unix_ms int8multirange")
