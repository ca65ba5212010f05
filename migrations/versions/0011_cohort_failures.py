"""The HTTP status and the class of error of the requests in a cohort that failed."""

from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.execute("ALTER TABLE cohorts ADD COLUMN failure text")
