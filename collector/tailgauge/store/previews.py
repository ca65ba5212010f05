"""Previews of reports, kept for a day so that every format can be drawn from the same figures."""

import sqlalchemy as sa

from tailgauge.model.sla_report import Report
from tailgauge.model.times import DAY_US
from tailgauge.store import tables
from tailgauge.store.database import lock

KEPT_US = DAY_US
MAX_PREVIEWS_PER_TENANT = 30

_FLEET = ""  # No tenant has this name.
_PREVIEWS = tables.table(
    "report_previews", ["id"], id=sa.Text, tenant=sa.Text, made_at=tables.Instant, document=sa.Text
)


def save_preview(connection: sa.Connection, report: Report, now_us: int) -> None:
    """Stores the report under its `preview_id`, and deletes the previews that are too old or too many."""
    columns, tenant = _PREVIEWS.c, report.tenant or _FLEET
    lock(connection, "previews")
    surplus = sa.select(columns.id).where(columns.tenant == tenant).order_by(columns.made_at.desc())
    is_surplus = columns.id.in_(surplus.offset(MAX_PREVIEWS_PER_TENANT - 1))
    connection.execute(sa.delete(_PREVIEWS).where(is_surplus | (columns.made_at < now_us - KEPT_US)))
    connection.execute(
        sa.insert(_PREVIEWS).values(
            id=report.preview_id, tenant=tenant, made_at=now_us, document=report.model_dump_json()
        )
    )


def load_preview(connection: sa.Connection, preview_id: str, tenant: str | None) -> Report | None:
    """Returns None unless the preview is still kept and was made for this tenant."""
    columns = _PREVIEWS.c
    is_wanted = (columns.id == preview_id) & (columns.tenant == (tenant or _FLEET))
    document = connection.scalar(sa.select(columns.document).where(is_wanted))
    return Report.model_validate_json(document) if document else None
