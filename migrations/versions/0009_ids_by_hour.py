"""The indexes by id begin with the hour, so that ingest writes to an hour's pages and not a whole day's."""

from alembic import op

revision = "0009"
down_revision = "0008"

_HOUR = "(floor(date_part('epoch', end_time - timestamptz 'epoch') / 3600)::int8 << 32)"


def upgrade() -> None:
    op.execute("DROP INDEX requests_by_trace")
    op.execute("DROP INDEX requests_by_id")
    op.execute(f"CREATE INDEX requests_by_trace ON requests (({_HOUR} + uuid_hash(trace_id)))")
    # Not partial, as the planner ignores a partial index's statistics, and would read the whole table.
    op.execute(f"CREATE INDEX requests_by_id ON requests (({_HOUR} + hashtext(request_id)))")
    op.execute("ANALYZE requests")
