"""What it takes to tell missing data from good data, and previews of reports."""

from alembic import op

revision = "0014"
down_revision = "0013"

_SCHEMA = """
CREATE TABLE lost_requests (
    digest bigint PRIMARY KEY,
    end_time timestamptz NOT NULL,
    deployment text,
    tenant text,
    vantage text,
    requests bigint NOT NULL
);
CREATE INDEX lost_requests_by_time ON lost_requests (end_time);

-- Whose the spans were that were rejected so far is not on record.
INSERT INTO lost_requests (digest, end_time, requests)
SELECT digest, end_time, spans FROM skipped_spans
WHERE starts_with(reason, 'span with a new name') OR reason IN (
    'unreadable span, or no valid trace and span id', 'span with a missing or implausible end time'
);

CREATE TABLE report_previews (
    id text PRIMARY KEY,
    tenant text NOT NULL,
    made_at timestamptz NOT NULL,
    document text NOT NULL
);

ALTER TABLE meters_minute ADD COLUMN unvouched_seconds double precision NOT NULL DEFAULT 0;
ALTER TABLE meters_hour ADD COLUMN unvouched_seconds double precision NOT NULL DEFAULT 0;
"""


def upgrade() -> None:
    op.execute(_SCHEMA)
