"""The issued reports that one tenant may see."""

import sqlalchemy as sa

from tailgauge.model.sla_report import IssuedReport
from tailgauge.store import tables


def list_reports_of(connection: sa.Connection, tenant: str, limit: int) -> list[IssuedReport]:
    columns = tables.reports.c
    query = sa.select(columns.entry).where(columns.tenant == tenant).limit(limit)
    entries = connection.scalars(query.order_by(columns.week.desc(), columns.revision.desc()))
    return [IssuedReport.model_validate_json(entry) for entry in entries]
