"""Issued reports. A revision's document is never changed."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.model.sla_report import IssuedReport, Report
from tailgauge.model.times import Range
from tailgauge.store import tables

_TABLE = tables.reports
_FLEET = ""  # No tenant has this name.


class Issued(NamedTuple):
    entry: IssuedReport
    terms_id: int  # The latest terms that it knew.
    fingerprint: int  # Of the week's data, when it was last held against it.


def load_issued(connection: sa.Connection, week: str) -> dict[str | None, Issued]:
    """By tenant, the latest revision."""
    query = sa.select(_TABLE.c.entry, _TABLE.c.terms_id, _TABLE.c.fingerprint).where(_TABLE.c.week == week)
    rows = connection.execute(query.order_by(_TABLE.c.revision))
    found = (Issued(IssuedReport.model_validate_json(entry), *rest) for entry, *rest in rows)
    return {one.entry.tenant: one for one in found}


def issued_weeks(connection: sa.Connection) -> set[str]:
    """Those with the fleet's report."""
    return set(connection.scalars(sa.select(_TABLE.c.week).where(_TABLE.c.tenant == _FLEET)))


def list_reports(connection: sa.Connection, limit: int) -> list[IssuedReport]:
    query = sa.select(_TABLE.c.entry).order_by(
        _TABLE.c.week.desc(), _TABLE.c.tenant, _TABLE.c.revision.desc()
    )
    return [IssuedReport.model_validate_json(entry) for entry in connection.scalars(query.limit(limit))]


def load_report(connection: sa.Connection, week: str, tenant: str | None, revision: int) -> Report:
    query = sa.select(_TABLE.c.document).where(_is(week, tenant, revision))
    return Report.model_validate_json(connection.execute(query).scalar_one())


def save_report(connection: sa.Connection, report: Report, terms_id: int, fingerprint: int) -> IssuedReport:
    entry = IssuedReport.model_validate(report, from_attributes=True)
    connection.execute(
        sa.insert(_TABLE).values(
            week=entry.week,
            tenant=entry.tenant or _FLEET,
            revision=entry.revision,
            terms_id=terms_id,
            fingerprint=fingerprint,
            entry=entry.model_dump_json(),
            document=report.model_dump_json(),
        )
    )
    return entry


def confirm_report(connection: sa.Connection, entry: IssuedReport, fingerprint: int) -> None:
    """The week's data has changed, and none of it was this report's."""
    chosen = _is(entry.week, entry.tenant, entry.revision)
    connection.execute(sa.update(_TABLE).where(chosen).values(fingerprint=fingerprint))


def load_tenants(connection: sa.Connection, limit: int) -> list[str]:
    tenant = tables.cohorts.c.tenant
    query = sa.select(tenant).where(tenant.is_not(None)).distinct().order_by(tenant)
    return list(connection.scalars(query.limit(limit)))


def load_tenants_called(connection: sa.Connection, names: Collection[str]) -> set[str]:
    """Returns those of the names, which are in lower case, that a tenant has in any case."""
    tenant = sa.func.lower(tables.cohorts.c.tenant)
    return set(connection.scalars(sa.select(tenant).where(tenant.in_(names)).distinct()))


def knows_tenant(connection: sa.Connection, tenant: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(tables.cohorts.c.tenant == tenant))))


def awaits_analysis(connection: sa.Connection, span: Range) -> bool:
    queue = tables.analysis_queue
    waiting = sa.exists().where(queue.c.start_time < span.end_us, queue.c.end_time > span.start_us)
    return bool(connection.scalar(sa.select(waiting)))


def _is(week: str, tenant: str | None, revision: int) -> sa.ColumnElement[bool]:
    return (_TABLE.c.week == week) & (_TABLE.c.tenant == (tenant or _FLEET)) & (_TABLE.c.revision == revision)
