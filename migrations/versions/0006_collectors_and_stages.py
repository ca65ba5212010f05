"""What collectors share: who is alive, and spans that wait for their request."""

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    pass
