"""Reports on request, and on schedule."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from tailgauge.alerts.links import Links
from tailgauge.analysis.sla.report import Scope, build_report
from tailgauge.model.calendars import month_range, period_ending, week_named, week_of, week_range, zone_named
from tailgauge.model.config import Config
from tailgauge.model.history import History
from tailgauge.model.names import OVERFLOW_NAME, clean_name
from tailgauge.model.objectives import EACH
from tailgauge.model.sla_report import IssuedReport, Report, ReportChoices
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, Range
from tailgauge.service.counting import catch_up
from tailgauge.service.issuing import check_not_expired, findings_for, fingerprint, issue, week_scope
from tailgauge.service.redacting import redact_for_reader
from tailgauge.service.standings import with_budgets
from tailgauge.store import previews, reports
from tailgauge.store.database import Database
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.rollups import load_activity
from tailgauge.store.terms import load_history
from tailgauge_agent.errors import NotFoundError, TailgaugeError, UnavailableError

_LONGEST_DAYS = 366
_WEEK_US = 7 * DAY_US
_WEEKS_WATCHED = 8  # For late data. An older report is revised when it is asked for.
_SETTLED_US = 60 * SECOND_US  # So that late data that comes in many batches makes one revision.
_MOST_WEEKS = 104
_MOST_TENANTS = 2000
_IDLE_WEEKS = 4  # After so many without a request, the schedule rests.


@dataclass(frozen=True)
class Wanted:
    """At most one of `week`, `month` and `span`. With none, the last week that is over."""

    week: str | None = None
    month: str | None = None
    span: Range | None = None
    tenant: str | None = None
    zone: str | None = None
    revision: int | None = None
    keep_preview: bool = False
    preview_id: str | None = None  # Asks for a preview that was kept, in place of a range.


class Reporter:
    def __init__(self, database: Database, config: Callable[[], Config], links: Links) -> None:
        self._database, self._config, self._links = database, config, links
        self._seen: dict[str, tuple[int, int]] = {}  # By week: its fingerprint, and since when.
        self._busy = threading.Semaphore(2)  # A large report takes hundreds of megabytes.

    def report(self, wanted: Wanted, now_us: int) -> Report:
        if wanted.preview_id is not None:
            return self._load_preview(wanted.preview_id, wanted.tenant)
        report = self._load_or_make(wanted, now_us)
        with self._database.snapshot() as connection:
            report = redact_for_reader(connection, report)
        if wanted.keep_preview and report.revision is None:
            report.preview_id = uuid.uuid4().hex
            with self._database.transaction() as connection:
                previews.save_preview(connection, report, now_us)
        return report

    def _load_preview(self, preview_id: str, tenant: str | None) -> Report:
        with self._database.snapshot() as connection:
            report = previews.load_preview(connection, clean_name(preview_id), tenant and clean_name(tenant))
        if report is None:
            raise NotFoundError("that preview is not kept any more, or is another tenant's; make a new one")
        return report

    def _load_or_make(self, wanted: Wanted, now_us: int) -> Report:
        with self._busy:
            with self._database.snapshot() as connection:
                history = load_history(connection)
                scope = _scope(wanted, history, now_us)
                self._check_tenant(connection, history, scope.tenant)
                last = reports.load_issued(connection, scope.week).get(scope.tenant) if scope.week else None
                zone = history.until(last.terms_id).zone if last else history.zone
                week = scope.week if wanted.zone is None or scope.zone == zone else None
                is_due = week in self._unissued(connection, history, now_us)
                tenants = self._recipients(connection, scope.span) if is_due else [scope.tenant] * bool(last)
            if week and scope.tenant in tenants and wanted.revision is None:
                issue(self._database, week, tenants, self._config(), self._links, now_us)
            return self._issued(week, scope.tenant, wanted.revision) or self._preview(scope, now_us)

    def reissue(self, week: str, tenant: str | None, now_us: int) -> IssuedReport:
        with self._busy:
            with self._database.snapshot() as connection:
                history = load_history(connection)
                scope = _scope(Wanted(week, tenant=tenant), history, now_us)
                self._check_tenant(connection, history, scope.tenant)
            week = week_named(week)
            if scope.span.end_us > now_us:
                raise TailgaugeError(f"{week} is not over, so its report cannot be issued yet")
            if not issue(
                self._database, week, [scope.tenant], self._config(), self._links, now_us, anew=True
            ):
                raise UnavailableError(f"is still analysing the data of {week}; try again in a minute")
        with self._database.snapshot() as connection:
            return reports.load_issued(connection, week)[scope.tenant].entry

    def choices(self, now_us: int) -> ReportChoices:
        reach = Range(now_us - _MOST_WEEKS * _WEEK_US, now_us)
        with self._database.snapshot() as connection:
            zone, tenants = load_history(connection).zone, reports.load_tenants(connection, _MOST_TENANTS)
            firsts_us = [one.first_end_unix_us for one in load_activity(connection, reach).values()]
            weeks = reports.issued_weeks(connection) | {week_of(now_us, zone)}
        weeks |= {week_of(at_us, zone) for at_us in range(min([now_us, *firsts_us]), now_us, DAY_US)}
        return ReportChoices(weeks=sorted(weeks, reverse=True), tenants=tenants)

    def keep_schedule(self, now_us: int) -> None:
        with self._database.snapshot() as connection:
            history = load_history(connection)
            unissued = self._unissued(connection, history, now_us)
        recent = {week_of(now_us - ago * _WEEK_US, history.zone) for ago in range(_WEEKS_WATCHED + 1)}
        schedule = self._config().schedule
        latest_us = now_us - round(schedule.delay_seconds * SECOND_US)
        due = {
            week for week in recent if schedule.weekly and week_range(week, history.zone).end_us <= latest_us
        }
        for week in sorted({*unissued, *recent}):
            span = week_range(week, history.zone)
            with self._database.snapshot() as connection:
                issued = reports.load_issued(connection, week)
                if not (issued or week in unissued) or (mark := fingerprint(connection, span)) is None:
                    continue
                tenants = [tenant for tenant, one in issued.items() if one.fingerprint != mark]
                # A tenant's data can be late, and the fleet's report can be asked for before the others.
                if week in unissued or (week in due and (tenants or week == max(due))):
                    tenants += [one for one in self._recipients(connection, span) if one not in issued]
            before, since_us = self._seen.get(week, (None, now_us))
            self._seen[week] = mark, since_us if before == mark else now_us
            if tenants and before == mark and (week in unissued or now_us - since_us >= _SETTLED_US):
                with self._busy:
                    issue(self._database, week, tenants, self._config(), self._links, now_us)

    def _unissued(self, connection: sa.Connection, history: History, now_us: int) -> list[str]:
        """The weeks that are due, from the last one that had ended when the collector first ran."""
        schedule, zone, done = self._config().schedule, history.zone, reports.issued_weeks(connection)
        first = history.changes[0]
        this_week = week_range(week_of(min(first.since_us, now_us) if first.id else now_us, zone), zone)
        span, weeks = week_range(week_of(this_week.start_us - 1, zone), zone), []
        while schedule.weekly and span.end_us + schedule.delay_seconds * SECOND_US <= now_us:
            lately = Range(span.start_us - _IDLE_WEEKS * _WEEK_US, span.end_us)
            if (week := week_of(span.start_us, zone)) not in done:
                firsts_us = (one.first_end_unix_us for one in load_activity(connection, lately).values())
                weeks += [week] if any(first_us < span.end_us for first_us in firsts_us) else []
            span = week_range(week_of(span.end_us, zone), zone)
        return weeks

    def _recipients(self, connection: sa.Connection, span: Range) -> list[str | None]:
        """The fleet comes last, as its report marks the week as done."""
        names = set(self._config().schedule.tenants)
        if EACH in names:
            names |= {cell.audience.tenant or EACH for cell in StoredLedger(connection).cells(span, None)}
        return [*sorted(names - {EACH}), None]

    def _check_tenant(self, connection: sa.Connection, history: History, tenant: str | None) -> None:
        """A misspelt name must not make a report."""
        named = {*self._config().schedule.tenants, *(one.objective.tenant for one in history.versions)}
        if (
            tenant is not None
            and tenant not in named - {EACH}
            and not reports.knows_tenant(connection, tenant)
        ):
            problem = f"no request or objective has the tenant {tenant!r}"
            if reports.knows_tenant(connection, OVERFLOW_NAME):
                problem += (
                    f"; its requests may be among those of {OVERFLOW_NAME!r}, which came past the limit on"
                    " tenants' names, so name it in an objective to keep its future ones apart"
                )
            raise NotFoundError(problem)

    def _issued(self, week: str | None, tenant: str | None, revision: int | None) -> Report | None:
        with self._database.snapshot() as connection:
            last = reports.load_issued(connection, week).get(tenant) if week else None
            latest = last.entry.revision if last else 0
            if revision is not None and not 1 <= revision <= latest:
                known = f"the latest is {latest}" if latest else "this report has not been issued"
                raise NotFoundError(f"there is no revision {revision}; {known}")
            return (
                reports.load_report(connection, week, tenant, revision or latest) if week and last else None
            )

    def _preview(self, scope: Scope, now_us: int) -> Report:
        catch_up(self._database, with_budgets(Range(scope.previous.start_us, scope.span.end_us)), now_us)
        with self._database.snapshot() as connection:
            check_not_expired(connection, scope.span)
            history, findings = load_history(connection), findings_for(connection, scope)
            return build_report(scope, history, StoredLedger(connection), findings, now_us)


def _scope(wanted: Wanted, history: History, now_us: int) -> Scope:
    zone = history.zone if wanted.zone is None else zone_named(wanted.zone)
    tenant = None if wanted.tenant is None else clean_name(wanted.tenant)
    if sum(given is not None for given in (wanted.week, wanted.month, wanted.span)) > 1:
        raise TailgaugeError("give a week, a month, or 'from' and 'to', and only one of those")
    if wanted.span:
        span = wanted.span.outer(MINUTE_US)
        if not 0 < wanted.span.length_us <= _LONGEST_DAYS * DAY_US:
            raise TailgaugeError(f"'to' must be after 'from', by no more than {_LONGEST_DAYS} days")
        scope = Scope(span, Range(span.start_us - span.length_us, span.start_us), zone, None, tenant)
    elif wanted.month is not None:
        span = month_range(wanted.month, zone)
        scope = Scope(span, period_ending("month", span.start_us, zone), zone, None, tenant)
    else:
        last_week = week_of(week_range(week_of(now_us, zone), zone).start_us - 1, zone)
        scope = week_scope(last_week if wanted.week is None else week_named(wanted.week), zone, tenant)
    if scope.span.start_us >= now_us:
        raise TailgaugeError("that range has not begun yet")
    return scope
