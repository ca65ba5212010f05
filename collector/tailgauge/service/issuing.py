"""Freezes a week's reports, revises them when late data calls for it, and announces each once."""

from collections.abc import Sequence
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from tailgauge.alerts.lifecycle import fixed_labels
from tailgauge.alerts.links import Links
from tailgauge.alerts.messages import new_message
from tailgauge.alerts.routing import routed
from tailgauge.analysis.sla.books import Remembered
from tailgauge.analysis.sla.report import Scope, build_report
from tailgauge.analysis.sla.revisions import late_data_note, verdict_note
from tailgauge.model.alert_state import labels_of
from tailgauge.model.alerts import AlertName, Announcement, Event, Severity
from tailgauge.model.calendars import week_of, week_range
from tailgauge.model.config import Config
from tailgauge.model.incidents import Finding
from tailgauge.model.names import stable_id
from tailgauge.model.retention import Data, expiry_note
from tailgauge.model.sla_report import Report
from tailgauge.model.times import DAY_US, Range, to_unix_us
from tailgauge.service.counting import catch_up
from tailgauge.service.redacting import redact_for_reader
from tailgauge.service.standings import with_budgets
from tailgauge.store import count_queue, outbox, reports
from tailgauge.store.database import Database, lock
from tailgauge.store.expired import expired_ranges
from tailgauge.store.incidents import load_all_findings
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.terms import load_history
from tailgauge_agent.errors import NotFoundError


def week_scope(week: str, zone: ZoneInfo, tenant: str | None) -> Scope:
    span = week_range(week, zone)
    return Scope(span, week_range(week_of(span.start_us - 1, zone), zone), zone, week, tenant)


def findings_for(connection: sa.Connection, scope: Scope) -> list[Finding]:
    return [
        one for _, one in load_all_findings(connection, Range(scope.previous.start_us, scope.span.end_us))
    ]


def check_not_expired(connection: sa.Connection, span: Range) -> None:
    if note := _expiry(connection, span):
        raise NotFoundError(f"{note} This report or its budgets would need them; issued reports are kept")


def _expiry(connection: sa.Connection, span: Range) -> str:
    return expiry_note(Data.ROLLUPS, expired_ranges(connection, Data.ROLLUPS, with_budgets(span)))


def fingerprint(connection: sa.Connection, span: Range) -> int | None:
    """Of all that a report of the range rests on. None while some of that is still being worked on."""
    if count_queue.is_behind(connection, span) or reports.awaits_analysis(connection, span):
        return None
    ledger = StoredLedger(connection)
    meters = ledger.meters(span).values()
    incidents = [
        (one.incident.id, one.incident.cause, one.incident.responsible, one.seen.cut_to(span))
        for _, one in load_all_findings(connection, span)
    ]
    heard_seconds = round(sum(meter.engine_seconds + meter.gpu_seconds for meter in meters))
    requests = sum(cell.requests for cell in ledger.cells(span, None))
    lost = sum(loss.requests for loss in ledger.losses(span))
    return stable_id(requests, heard_seconds, incidents, *([lost] if lost else []))


def issue(
    database: Database,
    week: str,
    tenants: Sequence[str | None],
    config: Config,
    links: Links,
    now_us: int,
    anew: bool = False,
) -> bool:
    """False if the week's data is not ready. `anew` takes today's terms, and always makes a revision."""
    with database.snapshot() as connection:
        span = week_range(week, load_history(connection).zone)
        if anew:
            check_not_expired(connection, span)
        elif _expiry(connection, span):
            return True  # What has expired is no late data, and revises nothing.
    catch_up(database, with_budgets(span).widened(2 * DAY_US), now_us)
    with database.snapshot() as connection:
        history, issued = load_history(connection), reports.load_issued(connection, week)
        ledger = Remembered(StoredLedger(connection))
        marks: dict[Range, int | None] = {}
        for tenant in tenants:
            last = issued.get(tenant)
            known = history.until(last.terms_id) if last and not anew else history
            scope = week_scope(week, known.zone, tenant)
            if scope.span not in marks:
                marks[scope.span] = fingerprint(connection, scope.span)
            if (mark := marks[scope.span]) is None:
                return False
            if last and last.fingerprint == mark and not anew:
                continue
            report = build_report(scope, known, ledger, findings_for(connection, scope), now_us)
            report.revision = last.entry.revision + 1 if last else 1
            if last:
                before = reports.load_report(connection, week, tenant, last.entry.revision)
                reissued = f"It was issued anew, under the terms on record now.{verdict_note(before, report)}"
                report.revision_note = reissued if anew else late_data_note(before, report)
            with database.transaction() as writer:
                lock(writer, "reports", week)
                if reports.load_issued(writer, week).get(tenant) != last:
                    continue  # Another collector was first.
                if last and not report.revision_note:
                    reports.confirm_report(writer, last.entry, mark)
                else:
                    reports.save_report(writer, report, known.changes[-1].id, mark)
                    _announce(writer, redact_for_reader(connection, report), config, links)
    return True


def _announce(connection: sa.Connection, report: Report, config: Config, links: Links) -> None:
    link = links.page("sla", week=report.week, tenant=report.tenant)
    announcement = Announcement.model_validate(dict(report) | {"link": link})
    labels = fixed_labels(AlertName.WEEKLY_REPORT, Severity.NOTICE, report.simulated)
    routes = routed([labels | labels_of(tenant=report.tenant)], config)
    for destination in config.destinations:
        if destination.name in routes and destination.kind.takes_groups:
            message = new_message(Event.REPORT, to_unix_us(report.made_at), report=announcement)
            outbox.enqueue(connection, destination.name, message)
