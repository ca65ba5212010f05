"""When a GPU's flag was raised, and when it was sampled. Earlier rows know only the first and last time."""

from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.execute("ALTER TABLE gpu_flags_hour ADD COLUMN periods_unix_ms int8multirange")
    op.execute("ALTER TABLE series ADD COLUMN sampled_unix_ms int8multirange")
    op.execute("""
        UPDATE series SET sampled_unix_ms = int8multirange(int8range(
            (extract(epoch FROM first_time) * 1000)::int8, (extract(epoch FROM last_time) * 1000)::int8, '[]'
        )) WHERE scope IN ('gpu', 'host')
    """)
