"""Each node's history of clock corrections."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE clock_corrections (
            node text NOT NULL,
            number integer NOT NULL,
            since timestamptz NOT NULL,
            offset_us bigint NOT NULL,
            PRIMARY KEY (node, number)
        );
        CREATE INDEX ON clock_corrections (node) WHERE offset_us <> 0
    """)
