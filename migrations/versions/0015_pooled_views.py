"""The view that a replica counts in, where senders at one vantage are added up."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.execute("ALTER TABLE replicas ADD COLUMN view text")
