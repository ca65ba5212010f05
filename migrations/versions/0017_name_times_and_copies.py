"""When each replica and cohort was used, so that names expire, and an index that finds a copy of a span."""

from alembic import op

revision = "0017"
down_revision = "0016"

_NAME_TIMES = """
ALTER TABLE {table} ADD first_time timestamptz, ADD last_time timestamptz;

UPDATE {table} SET first_time = used.first_time, last_time = used.last_time + interval '1 second'
FROM (
    SELECT {key}, min(first_end_time) AS first_time, max(last_end_time) AS last_time
    FROM (
        SELECT {key}, first_end_time, last_end_time FROM rollups_hour
        UNION ALL SELECT {key}, first_end_time, last_end_time FROM rollups_pending
    ) AS rollups
    GROUP BY {key}
) AS used
WHERE {table}.{key} = used.{key};

CREATE INDEX {table}_by_last_time ON {table} (last_time);
"""
_INDEXES = """
CREATE INDEX cohorts_by_tenant ON cohorts (tenant);
CREATE INDEX cohorts_by_model ON cohorts (model);
CREATE INDEX gap_spans_by_key ON gap_spans (span_key);
"""


def upgrade() -> None:
    op.execute(_INDEXES)
    op.execute(_NAME_TIMES.format(table="replicas", key="replica_id"))
    op.execute(_NAME_TIMES.format(table="cohorts", key="cohort_id"))
