"""The routes for objectives, alerts and reports."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from tailgauge.model.alerts import (
    LABELS,
    Alerts,
    Deliveries,
    Silence,
    SilencePreview,
    SilenceRequest,
    Trial,
    clean_silence,
)
from tailgauge.model.sla_report import (
    MEDIA_TYPES,
    Format,
    IssuedReport,
    IssuedReports,
    Reissue,
    ReportChoices,
    file_name,
)
from tailgauge.model.standings import Standings
from tailgauge.model.times import PLAUSIBLE, Range, parse_rfc3339, to_datetime, to_unix_us
from tailgauge.reports.sla.formats import render
from tailgauge.service.access.gate import Caller
from tailgauge.service.access.tenants import tenant_for
from tailgauge.service.compliance import Compliance
from tailgauge.service.parameters import Name
from tailgauge.service.reporting import Wanted
from tailgauge.service.silences import check_silence
from tailgauge.service.standings import standings
from tailgauge.store import alerts, outbox, reports
from tailgauge.store.database import Database
from tailgauge.store.tenant_reports import list_reports_of
from tailgauge_agent.errors import NotFoundError, TailgaugeError

Limit = Annotated[int, Query(ge=1, le=10_000)]


def sla_routes(database: Database, compliance: Compliance) -> APIRouter:
    """Those that change something take a JSON body or DELETE, which another site's form cannot send."""
    router, clock_us = APIRouter(), compliance.clock_us

    @router.get("/api/v1/objectives")
    def objectives(caller: Caller) -> Standings:
        return standings(database, clock_us(), tenant=caller.tenant)

    @router.get("/api/v1/alerts")
    def list_alerts() -> Alerts:
        return compliance.alerts()

    @router.post("/api/v1/alerts/test")
    def trial(wanted: Trial) -> Deliveries:
        return Deliveries(deliveries=compliance.couriers.trial(wanted.destination, compliance.links))

    @router.get("/api/v1/deliveries")
    def deliveries(limit: Limit = 100) -> Deliveries:
        with database.snapshot() as connection:
            return Deliveries(deliveries=outbox.load_deliveries(connection, limit))

    @router.post("/api/v1/silences")
    def silence(wanted: SilenceRequest) -> Silence:
        now_us = clock_us()
        cleaned = clean_silence(wanted, to_datetime(now_us))
        with database.snapshot() as connection:
            check_silence(connection, compliance.config.current, cleaned.match, wanted.allow_unknown, now_us)
        with database.transaction() as connection:
            return alerts.add_silence(connection, cleaned, now_us)

    @router.get("/api/v1/silences/preview")
    def preview_silence(
        alertname: Name | None = None,
        severity: Name | None = None,
        deployment: Name | None = None,
        model: Name | None = None,
        tenant: Name | None = None,
        objective: Name | None = None,
        node: Name | None = None,
        simulated: Name | None = None,
        allow_unknown: bool = False,
    ) -> SilencePreview:
        values = (alertname, severity, deployment, model, tenant, objective, node, simulated)
        match = {label: value for label, value in zip(LABELS, values, strict=True) if value is not None}
        with database.snapshot() as connection:
            return check_silence(connection, compliance.config.current, match, allow_unknown, clock_us())

    @router.delete("/api/v1/silences/{silence_id}")
    def unsilence(silence_id: int) -> Silence:
        now_us = clock_us()
        with database.transaction() as connection:
            for one in alerts.load_silences(connection, now_us):
                if one.id == silence_id:
                    alerts.end_silence(connection, silence_id, now_us)
                    return one.model_copy(update={"end": to_datetime(now_us)})
        raise NotFoundError(f"there is no silence {silence_id}, or it has ended")

    @router.get("/api/v1/report", response_class=Response)
    def report(
        caller: Caller,
        week: str | None = None,
        month: str | None = None,
        start: Annotated[str | None, Query(alias="from")] = None,
        end: Annotated[str | None, Query(alias="to")] = None,
        tenant: str | None = None,
        zone: str | None = None,
        revision: int | None = None,
        keep_preview: bool = False,
        preview_id: str | None = None,
        kind: Annotated[Format, Query(alias="format")] = "json",
    ) -> Response:
        tenant = tenant_for(caller, tenant)
        wanted = Wanted(week, month, _span(start, end), tenant, zone, revision, keep_preview, preview_id)
        made = compliance.reporter.report(wanted, clock_us())
        headers = {
            "Content-Disposition": f'attachment; filename="{file_name(made, kind)}"',
            "X-Content-Type-Options": "nosniff",
            "Tailgauge-Verdict": made.verdict.value,
            "Tailgauge-Revision": str(made.revision or "preview"),
        }
        return Response(render(made, kind), 200, headers, MEDIA_TYPES[kind])

    @router.get("/api/v1/reports")
    def issued(caller: Caller, limit: Limit = 500) -> IssuedReports:
        with database.snapshot() as connection:
            if caller.tenant:
                return IssuedReports(reports=list_reports_of(connection, caller.tenant, limit))
            return IssuedReports(reports=reports.list_reports(connection, limit))

    @router.post("/api/v1/reports")
    def reissue(wanted: Reissue) -> IssuedReport:
        return compliance.reporter.reissue(wanted.week, wanted.tenant, clock_us())

    @router.get("/api/internal/report-choices")
    def report_choices(caller: Caller) -> ReportChoices:
        choices = compliance.reporter.choices(clock_us())
        return ReportChoices(weeks=choices.weeks, tenants=[caller.tenant]) if caller.tenant else choices

    return router


def _span(start: str | None, end: str | None) -> Range | None:
    if start is None and end is None:
        return None
    if start is None or end is None:
        raise TailgaugeError("a range needs both 'from' and 'to'")
    span = Range(to_unix_us(parse_rfc3339(start, "from")), to_unix_us(parse_rfc3339(end, "to")))
    if span.start_us < PLAUSIBLE.start_us:
        raise TailgaugeError(f"'from' is before {to_datetime(PLAUSIBLE.start_us).year}, which no data can be")
    return span
