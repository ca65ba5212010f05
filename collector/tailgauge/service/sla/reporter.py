"""Provides SLA reports on request, and issues the weekly ones on schedule."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from tailgauge.alerts.links import DashboardLinks
from tailgauge.analysis.sla.report import ReportScope, build_report
from tailgauge.model.calendars import (
    find_period_ending_at,
    format_iso_week,
    normalize_iso_week,
    parse_month_range,
    parse_week_range,
    parse_zone,
)
from tailgauge.model.config import CollectorConfig
from tailgauge.model.names import OVERFLOW_NAME, clean_name
from tailgauge.model.sla import IssuedReport, ReportChoices, SlaReport
from tailgauge.model.slo.history import PolicyHistory
from tailgauge.model.slo.objectives import WILDCARD
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, TimeRange
from tailgauge.service.sla.issuance import (
    build_week_scope,
    check_not_expired,
    compute_fingerprint,
    issue_reports,
    load_scope_findings,
)
from tailgauge.service.sla.redaction import redact_for_reader
from tailgauge.service.slo.counter import catch_up
from tailgauge.service.slo.status import extend_to_budget_periods
from tailgauge.store.db.database import Database
from tailgauge.store.sla import previews, reports
from tailgauge.store.slo.activity import load_first_traffic_times
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge_agent.shared.errors import NotFoundError, TailgaugeError, UnavailableError

_WEEK_US = 7 * DAY_US
_MAX_RANGE_DAYS = 366
# Building a large report takes hundreds of megabytes, so only this many are built at once.
_MAX_CONCURRENT_REPORTS = 2
# The schedule checks this many past weeks for late data. An older report is revised when it is requested.
_RECHECKED_WEEKS = 8
# Late data must stop changing for this long before a revision, so that many batches make a single one.
_LATE_DATA_QUIET_US = 60 * SECOND_US
# After this many weeks without a request, the schedule issues no more reports.
_MAX_IDLE_WEEKS = 4
# These bound the lists that the dashboard offers.
_MAX_LISTED_WEEKS = 104
_MAX_LISTED_TENANTS = 2000


@dataclass(frozen=True)
class ReportRequest:
    """Which report is requested.

    At most one of `week`, `month` and `time_range` may be set. With none, it is the last week that is over.
    """

    week: str | None = None
    month: str | None = None
    time_range: TimeRange | None = None
    tenant: str | None = None  # None means the whole fleet.
    zone: str | None = None  # None means the policy's.
    revision: int | None = None  # None means the latest.
    keep_preview: bool = False  # If the result is a preview, it is saved and given a `preview_id`.
    preview_id: str | None = None  # Requests a saved preview. Only `tenant` is then used besides.


class _FingerprintSighting(NamedTuple):
    """The fingerprint that a week had when the schedule last looked, and since when it has had it."""

    fingerprint: int
    since_us: int


class SlaReporter:
    """Provides reports, and runs their schedule. `get_config` returns the config that is in force."""

    def __init__(
        self, database: Database, get_config: Callable[[], CollectorConfig], links: DashboardLinks
    ) -> None:
        self._database = database
        self._get_config = get_config
        self._links = links
        self._sightings_by_week: dict[str, _FingerprintSighting] = {}
        self._build_slots = threading.Semaphore(_MAX_CONCURRENT_REPORTS)

    def get_report(self, request: ReportRequest, now_us: int) -> SlaReport:
        """Returns the issued report if there is one, or else a preview. A tenant's is redacted.

        A week that is due, or that has late data, is issued or revised first.
        """
        if request.preview_id is not None:
            return self._load_preview(request.preview_id, request.tenant)
        with self._build_slots:
            report = self._load_or_build(request, now_us)
        with self._database.snapshot() as connection:
            report = redact_for_reader(connection, report)
        if request.keep_preview and report.revision is None:
            report.preview_id = uuid.uuid4().hex
            with self._database.transaction() as connection:
                previews.save_preview(connection, report, now_us)
        return report

    def reissue(self, week: str, tenant: str | None, now_us: int) -> IssuedReport:
        """Issues a new revision of a week's report under today's policy."""
        with self._build_slots:
            with self._database.snapshot() as connection:
                history = load_policy_history(connection)
                scope = _resolve_scope(ReportRequest(week, tenant=tenant), history, now_us)
                self._check_tenant_exists(connection, history, scope.tenant)
            week = normalize_iso_week(week)
            if scope.time_range.end_us > now_us:
                raise TailgaugeError(f"{week} is not over, so its report cannot be issued yet")
            if not self._issue(week, [scope.tenant], now_us, is_reissue=True):
                raise UnavailableError(f"is still analyzing the data of {week}; try again in a minute")
        with self._database.snapshot() as connection:
            return reports.load_latest_revisions(connection, week)[scope.tenant].entry

    def list_choices(self, now_us: int) -> ReportChoices:
        """Returns the weeks and the tenants that a report can be requested for."""
        with self._database.snapshot() as connection:
            zone = load_policy_history(connection).zone
            tenants = reports.load_tenants(connection, _MAX_LISTED_TENANTS)
            listed_range = TimeRange(now_us - _MAX_LISTED_WEEKS * _WEEK_US, now_us)
            first_request_us = _find_first_request_time(connection, listed_range)
            weeks = reports.load_issued_weeks(connection)
        weeks.add(format_iso_week(now_us, zone))
        if first_request_us is not None:
            weeks.update(format_iso_week(day_us, zone) for day_us in range(first_request_us, now_us, DAY_US))
        return ReportChoices(weeks=sorted(weeks, reverse=True), tenants=tenants)

    def run_schedule(self, now_us: int) -> None:
        """Issues the weeks that are due, and revises recent ones that have late data. Call it periodically.

        A week is issued only when two calls in a row find the same data for it.
        """
        with self._database.snapshot() as connection:
            history = load_policy_history(connection)
            unissued_weeks = self._list_unissued_weeks(connection, history, now_us)
        zone = history.zone
        recent_weeks = {format_iso_week(now_us - age * _WEEK_US, zone) for age in range(_RECHECKED_WEEKS + 1)}
        due_weeks = {week for week in recent_weeks if self._is_due(parse_week_range(week, zone), now_us)}

        for week in sorted({*unissued_weeks, *recent_weeks}):
            week_range = parse_week_range(week, zone)
            is_unissued = week in unissued_weeks
            with self._database.snapshot() as connection:
                revisions = reports.load_latest_revisions(connection, week)
                if not revisions and not is_unissued:
                    continue
                fingerprint = compute_fingerprint(connection, week_range)
                if fingerprint is None:
                    continue
                tenants = [
                    tenant for tenant, latest in revisions.items() if latest.fingerprint != fingerprint
                ]
                # An issued week can still lack a tenant's report. That tenant's data may have been late, or
                # somebody may have requested the fleet's report before the others were issued.
                if is_unissued or (week in due_weeks and (tenants or week == max(due_weeks))):
                    recipients = self._list_recipients(connection, week_range)
                    tenants += [tenant for tenant in recipients if tenant not in revisions]

            sighting = self._sightings_by_week.get(week)
            if sighting is None or sighting.fingerprint != fingerprint:
                self._sightings_by_week[week] = _FingerprintSighting(fingerprint, now_us)
            elif tenants and (is_unissued or now_us - sighting.since_us >= _LATE_DATA_QUIET_US):
                with self._build_slots:
                    self._issue(week, tenants, now_us)

    def _issue(self, week: str, tenants: Sequence[str | None], now_us: int, is_reissue: bool = False) -> bool:
        return issue_reports(
            self._database, week, tenants, self._get_config(), self._links, now_us, is_reissue
        )

    def _load_preview(self, preview_id: str, tenant: str | None) -> SlaReport:
        with self._database.snapshot() as connection:
            report = previews.load_preview(connection, clean_name(preview_id), tenant and clean_name(tenant))
        if report is None:
            raise NotFoundError("that preview has expired, or belongs to another tenant; make a new one")
        return report

    def _load_or_build(self, request: ReportRequest, now_us: int) -> SlaReport:
        with self._database.snapshot() as connection:
            history = load_policy_history(connection)
            scope = _resolve_scope(request, history, now_us)
            self._check_tenant_exists(connection, history, scope.tenant)
            latest = None
            if scope.week:
                latest = reports.load_latest_revisions(connection, scope.week).get(scope.tenant)
            # A week in another time zone than it was issued in, or would be, is only ever a preview.
            issued_zone = history.truncate_after(latest.policy_id).zone if latest else history.zone
            week = scope.week if request.zone is None or scope.zone == issued_zone else None
            if week in self._list_unissued_weeks(connection, history, now_us):
                tenants_to_issue = self._list_recipients(connection, scope.time_range)
            else:
                tenants_to_issue = [scope.tenant] if latest else []  # An issued one may have late data.
        if week and scope.tenant in tenants_to_issue and request.revision is None:
            self._issue(week, tenants_to_issue, now_us)
        return self._load_issued(week, scope.tenant, request.revision) or self._build_preview(scope, now_us)

    def _load_issued(self, week: str | None, tenant: str | None, revision: int | None) -> SlaReport | None:
        """Loads a revision, by default the latest. It returns None if the report was never issued."""
        with self._database.snapshot() as connection:
            latest = reports.load_latest_revisions(connection, week).get(tenant) if week else None
            if not week or not latest:
                if revision is not None:
                    raise NotFoundError(f"there is no revision {revision}; this report has not been issued")
                return None
            latest_number = latest.entry.revision
            if revision is not None and not 1 <= revision <= latest_number:
                raise NotFoundError(f"there is no revision {revision}; the latest is {latest_number}")
            return reports.load_report(connection, week, tenant, revision or latest_number)

    def _build_preview(self, scope: ReportScope, now_us: int) -> SlaReport:
        both_ranges = TimeRange(scope.previous_range.start_us, scope.time_range.end_us)
        catch_up(self._database, extend_to_budget_periods(both_ranges), now_us)
        with self._database.snapshot() as connection:
            check_not_expired(connection, scope.time_range)
            history = load_policy_history(connection)
            findings = load_scope_findings(connection, scope)
            return build_report(scope, history, DatabaseSliSource(connection), findings, now_us)

    def _is_due(self, week_range: TimeRange, now_us: int) -> bool:
        """Returns whether weekly reports are on, and the wait for the week's late data is over."""
        schedule = self._get_config().report_schedule
        return schedule.weekly and week_range.end_us + round(schedule.delay_seconds * SECOND_US) <= now_us

    def _list_unissued_weeks(
        self, connection: sa.Connection, history: PolicyHistory, now_us: int
    ) -> list[str]:
        """Returns the weeks that are due and not issued, from the week before the collector's first start."""
        zone = history.zone
        issued_weeks = reports.load_issued_weeks(connection)
        # The first policy is stored when the collector first starts.
        first_change = history.changes[0]
        first_start_us = min(first_change.since_us, now_us) if first_change.id else now_us
        week = _find_week_before(first_start_us, zone)
        unissued_weeks = []
        while self._is_due(week_range := parse_week_range(week, zone), now_us):
            if week not in issued_weeks:
                recent_range = TimeRange(week_range.start_us - _MAX_IDLE_WEEKS * _WEEK_US, week_range.end_us)
                first_request_us = _find_first_request_time(connection, recent_range)
                if first_request_us is not None and first_request_us < week_range.end_us:
                    unissued_weeks.append(week)
            week = format_iso_week(week_range.end_us, zone)
        return unissued_weeks

    def _list_recipients(self, connection: sa.Connection, week_range: TimeRange) -> list[str | None]:
        """Returns the tenants that get a report of the week, and then None for the fleet.

        The fleet comes last, because its report marks the week as issued.
        """
        tenants = set(self._get_config().report_schedule.tenants)
        if WILDCARD in tenants:
            cohorts = DatabaseSliSource(connection).load_cohort_totals(week_range, None)
            tenants.update(cohort.labels.tenant for cohort in cohorts if cohort.labels.tenant)
        return [*sorted(tenants - {WILDCARD}), None]

    def _check_tenant_exists(
        self, connection: sa.Connection, history: PolicyHistory, tenant: str | None
    ) -> None:
        """Rejects a tenant that neither the config nor any request names, so that a typo gets no report."""
        configured_tenants = {
            *self._get_config().report_schedule.tenants,
            *(version.objective.tenant for version in history.versions),
        }
        if (
            tenant is None
            or tenant in configured_tenants - {WILDCARD}
            or reports.is_known_tenant(connection, tenant)
        ):
            return
        message = f"no request or objective has the tenant {tenant!r}"
        if reports.is_known_tenant(connection, OVERFLOW_NAME):
            message += (
                f"; its requests may be among those of {OVERFLOW_NAME!r}, which came past the limit on"
                " tenants' names, so name it in an objective to keep its future ones apart"
            )
        raise NotFoundError(message)


def _find_first_request_time(connection: sa.Connection, time_range: TimeRange) -> int | None:
    """Returns when the first request in or near the range ended, or None if there is none."""
    return min(load_first_traffic_times(connection, time_range).values(), default=None)


def _find_week_before(unix_us: int, zone: ZoneInfo) -> str:
    """Returns the last ISO week that was over at this moment."""
    current_week_range = parse_week_range(format_iso_week(unix_us, zone), zone)
    return format_iso_week(current_week_range.start_us - 1, zone)


def _resolve_scope(request: ReportRequest, history: PolicyHistory, now_us: int) -> ReportScope:
    """Validates a request, and works out its time range and the range that it is compared with."""
    zone = history.zone if request.zone is None else parse_zone(request.zone)
    tenant = None if request.tenant is None else clean_name(request.tenant)
    if sum(period is not None for period in (request.week, request.month, request.time_range)) > 1:
        raise TailgaugeError("give a week, a month, or 'from' and 'to', and only one of those")

    if request.time_range:
        if not 0 < request.time_range.length_us <= _MAX_RANGE_DAYS * DAY_US:
            raise TailgaugeError(f"'to' must be after 'from', by no more than {_MAX_RANGE_DAYS} days")
        time_range = request.time_range.align_outward(MINUTE_US)
        previous_range = TimeRange(time_range.start_us - time_range.length_us, time_range.start_us)
        scope = ReportScope(time_range, previous_range, zone, tenant=tenant)
    elif request.month is not None:
        time_range = parse_month_range(request.month, zone)
        previous_range = find_period_ending_at("month", time_range.start_us, zone)
        scope = ReportScope(time_range, previous_range, zone, tenant=tenant)
    elif request.week is not None:
        scope = build_week_scope(normalize_iso_week(request.week), zone, tenant)
    else:
        scope = build_week_scope(_find_week_before(now_us, zone), zone, tenant)

    if scope.time_range.start_us >= now_us:
        raise TailgaugeError("that range has not begun yet")
    return scope
