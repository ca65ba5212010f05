"""The retention that was last configured."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("CREATE TABLE retention (kind text PRIMARY KEY, days integer)")
