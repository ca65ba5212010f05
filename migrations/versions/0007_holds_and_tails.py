"""What retention must keep, and each hour's slowest windows."""

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    pass
