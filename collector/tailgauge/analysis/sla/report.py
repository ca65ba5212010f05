"""The SLA report of a range, for the fleet or for one tenant."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any
from zoneinfo import ZoneInfo

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books, distribution_of
from tailgauge.analysis.sla.caveats import count_requests_without_tenant, fleet_caveats, tenant_caveats
from tailgauge.analysis.sla.choosing import Chosen, ViewChooser
from tailgauge.analysis.sla.consumption import consumption
from tailgauge.analysis.sla.credits import credit_of, credits_of_tenants
from tailgauge.analysis.sla.definitions import definitions
from tailgauge.analysis.sla.first_page import first_page
from tailgauge.analysis.sla.incident_list import listed, totals
from tailgauge.analysis.sla.unmonitored import Gap
from tailgauge.analysis.summary import percentiles_of
from tailgauge.model.calendars import days_in, local
from tailgauge.model.history import History, Version
from tailgauge.model.incidents import Finding
from tailgauge.model.ledger import Cell, Ledger, Meter
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import Outcome
from tailgauge.model.sla_report import (
    Attainment,
    DayAttainment,
    DayTraffic,
    Exclusion,
    Report,
    ReportedDeployment,
    ReportedObjective,
    Traffic,
    UnmonitoredPeriod,
)
from tailgauge.model.standings import Credit, SpanCoverage, Subject
from tailgauge.model.times import MINUTE_US, SECOND_US, Range, ceil_to, join_ranges


@dataclass(frozen=True)
class Scope:
    """What a report is of."""

    span: Range
    previous: Range
    zone: ZoneInfo
    week: str | None = None
    tenant: str | None = None


def build_report(
    scope: Scope, history: History, ledger: Ledger, findings: Sequence[Finding], now_us: int
) -> Report:
    """`findings` are those of both ranges. The result is a preview until it is given a revision."""
    builder = _Builder(scope, history, ledger, now_us)
    terms, span = history.latest, builder.span
    judged = list(builder.objectives())
    objectives = [row for _, row in judged]
    gaps = builder.gaps(judged)
    deployments = builder.deployments(gaps)
    used = {one.name for one in deployments}
    incidents, earlier = (
        listed(findings, part, scope.zone, builder.books.windows, scope.tenant, used)
        for part in (span, scope.previous)
    )
    compared = any(one.previous for one in deployments)
    by_cause, by_responsible = totals(incidents, earlier if compared else None)
    credits = builder.credits(judged)
    unmonitored = list(_list_periods(gaps, scope.zone))
    page = first_page(
        objectives,
        deployments,
        incidents,
        credits,
        unmonitored,
        span == scope.span,
        terms.min_coverage_ratio,
        builder.caveats(used),
        for_fleet=scope.tenant is None,
    )
    priced = any(one.consumption.cost is not None for one in deployments)
    return Report(
        issuer=terms.issuer,
        tenant=scope.tenant,
        week=scope.week,
        zone=scope.zone.key,
        start=local(scope.span.start_us, scope.zone),
        end=local(scope.span.end_us, scope.zone),
        previous_start=local(scope.previous.start_us, scope.zone),
        made_at=local(now_us, scope.zone).replace(microsecond=0),
        revision=None,
        revision_note=None,
        simulated=any(one.simulated for rows in (deployments, incidents, objectives) for one in rows),
        **page._asdict(),
        objectives=objectives,
        deployments=deployments,
        incidents=incidents,
        incidents_by_cause=by_cause,
        incidents_by_responsible=by_responsible,
        exclusions=list(builder.exclusions(used)),
        unmonitored=unmonitored,
        credits=credits,
        currency=terms.costs.currency if priced else None,
        definitions=definitions(terms, for_tenant=scope.tenant is not None),
    )


class _Builder:
    def __init__(self, scope: Scope, history: History, ledger: Ledger, now_us: int) -> None:
        self._scope, self._history = scope, history
        self.span = scope.span.cut_to(Range(scope.span.start_us, ceil_to(now_us, MINUTE_US)))
        self._days = days_in(self.span, scope.zone)
        edges_us = [edge for part in (*self._days.values(), scope.previous) for edge in part]
        edges_us += [edge for version in history.versions for edge in version.in_force]
        budgets = [history.budget_range(version, self.span.end_us) for version in history.during(self.span)]
        reach = Range(min(part.start_us for part in (scope.previous, *budgets)), self.span.end_us)
        self.books = Books(ledger, history, reach, edges_us)
        is_over = self.span == scope.span
        self._assessor = Assessor(self.books, scope.tenant, settled=self.span if is_over else None)
        self._chooser = ViewChooser(self.books)

    def objectives(self) -> Iterator[tuple[Version, ReportedObjective]]:
        for version in sorted(self._history.during(self.span), key=lambda one: not one.objective.contractual):
            for subject in self._assessor.subjects(version, self.span, self._scope.previous):
                standing = self._assessor.standing(version, subject, self.span)
                standing.budget = self._assessor.budget(version, subject, self.span.end_us)
                lookback = self._history.budget_range(version, self.span.end_us)
                standing.simulated |= self._assessor.is_simulated(
                    version, subject, lookback, self._scope.previous
                )
                standing.start, standing.end = (
                    moment.astimezone(self._scope.zone) for moment in (standing.start, standing.end)
                )
                days = [
                    DayAttainment(day=day, **dict(self._attainment(version, subject, part)))
                    for day, part in self._days.items()
                    if part.overlaps(version.in_force)
                ]
                previous = self._attainment(version, subject, self._scope.previous)
                row = ReportedObjective(
                    **dict(standing), days=days, previous=previous if previous.total else None
                )
                yield version, row

    def deployments(self, gaps: Mapping[str, Sequence[Gap]]) -> list[ReportedDeployment]:
        whole, before = self._traffic(self.span), self._traffic(self._scope.previous)
        by_day = {day: self._traffic(part) for day, part in self._days.items()}
        meters = self.books.meters(self.span, with_maintenance=True)
        all_cells = self.books.cells(self.span, None, with_maintenance=True)
        everyones = _by_deployment(self._chooser.choose(all_cells, None, self.span, Subject()).entries)
        anonymous = count_requests_without_tenant(all_cells)
        own = _by_deployment(self._own_cells(self.span, None))
        earlier = _by_deployment(self._own_cells(self._scope.previous, None))
        costs = self._history.latest.costs
        return [
            ReportedDeployment(
                name=name,
                simulated=any(
                    cell.audience.simulated for cell in (*own.get(name, []), *earlier.get(name, []))
                ),
                measured_at=own[name][0].audience.vantage if name in own else None,
                traffic=whole.get(name, _NO_TRAFFIC),
                previous=before.get(name),
                days=[_on(day, traffic.get(name, _NO_TRAFFIC)) for day, traffic in by_day.items()],
                coverage=self._coverage(name, whole.get(name, _NO_TRAFFIC).requests, gaps.get(name, [])),
                requests_without_tenant=None if self._scope.tenant else anonymous.get(name, 0),
                consumption=consumption(
                    meters.get(name, Meter()),
                    everyones.get(name, []),
                    costs,
                    self._scope.tenant,
                ),
            )
            for name in sorted(whole if self._scope.tenant else {*whole, *before, *meters})
        ]

    def caveats(self, deployments: set[str]) -> list[str]:
        if self._scope.tenant is None:
            return list(fleet_caveats(self.books, self._assessor.missing_finder, self.span))
        earlier = _by_deployment(self._own_cells(self._scope.previous, None))
        return list(tenant_caveats(self.books, self.span, self._scope.tenant, {*deployments, *earlier}))

    def credits(self, judged: Sequence[tuple[Version, ReportedObjective]]) -> list[Credit]:
        span, zone = self._scope.span, self._scope.zone
        is_over = self.span == span
        credits = [
            credit_of(self._assessor, version, row, span, zone, is_over)
            for version, row in judged
            if version.objective.credits
        ]
        if self._scope.tenant is None:
            for version in self._history.during(self.span):
                credits += credits_of_tenants(self._assessor, version, self.span, span, zone, is_over)
        return credits

    def gaps(self, judged: Sequence[tuple[Version, ReportedObjective]]) -> dict[str, list[Gap]]:
        """By deployment, the gaps in its leading view, and in any other view that an objective rests on."""
        finder, is_settled = self._assessor.missing_finder.gap_finder, self._assessor.is_settled(self.span)
        parts = [self.span] if self._scope.tenant else [self._scope.previous, self.span]
        views = {name: view for part in parts for name, view in self._choose_own(part, None).views.items()}
        gaps = {name: set(finder.gaps(name, view, self.span, is_settled)) for name, view in views.items()}
        for version, row in judged:
            missing = self._assessor.missing(version, row.subject, self.span.cut_to(version.in_force))
            for name, found in missing.gaps.items():
                gaps.setdefault(name, set()).update(found)
        return {name: sorted(found) for name, found in gaps.items()}

    def _coverage(self, name: str, requests: int, gaps: Sequence[Gap]) -> SpanCoverage:
        lost = sum(
            loss.requests
            for loss in self.books.losses(self.span)
            if loss.deployment in (None, name)
            and (self._scope.tenant is None or loss.tenant in (None, self._scope.tenant))
        )
        coverage = self.books.coverage(self.span, name).with_lost(requests, lost)
        periods = join_ranges((gap.time_range for gap in gaps), 0)
        return self._assessor.told(self._assessor.with_unmonitored(coverage, [name], periods, self.span))

    def exclusions(self, deployments: set[str]) -> Iterator[Exclusion]:
        for window in self.books.windows:
            part = window.span.cut_to(self.span)
            if part.length_us and (window.deployment in {None, *deployments} or not self._scope.tenant):
                cells = self._own_cells(part, None)
                yield Exclusion(
                    reason=window.reason,
                    deployment=window.deployment,
                    start=local(part.start_us, self._scope.zone),
                    end=local(part.end_us, self._scope.zone),
                    requests=sum(one.requests for one in cells if window.applies_to(one.audience.deployment)),
                    declared_afterwards=window.declared_afterwards,
                )

    def _attainment(self, version: Version, subject: Subject, span: Range) -> Attainment:
        return Attainment.model_validate(
            self._assessor.standing(version, subject, span), from_attributes=True
        )

    def _own_cells(self, span: Range, metric: Latency | None) -> list[Cell]:
        return self._choose_own(span, metric).entries

    def _choose_own(self, span: Range, metric: Latency | None) -> Chosen[Cell]:
        cells = self.books.cells(span, metric, with_maintenance=True)
        own = [cell for cell in cells if self._scope.tenant in (None, cell.audience.tenant)]
        return self._chooser.choose(own, metric, span, Subject(tenant=self._scope.tenant))

    def _traffic(self, span: Range) -> dict[str, Traffic]:
        latencies: dict[str, dict[str, Any]] = {}
        for metric in Latency:  # Each from the nearest view that has it.
            for name, cells in _by_deployment(self._own_cells(span, metric)).items():
                latencies.setdefault(name, {})[metric.column] = percentiles_of(distribution_of(cells))
        return {
            name: Traffic(
                requests=sum(cell.requests for cell in cells),
                errors=None
                if all(cell.outcome is Outcome.FINISHED for cell in cells)
                else sum(cell.requests for cell in cells if cell.outcome.failed),
                prompt_tokens=sum(cell.prompt_tokens for cell in cells),
                output_tokens=sum(cell.output_tokens for cell in cells),
                **latencies[name],
            )
            for name, cells in _by_deployment(self._own_cells(span, None)).items()
        }


_NO_TRAFFIC = Traffic.model_validate(
    {"requests": 0, "errors": None, "prompt_tokens": 0, "output_tokens": 0}
    | {metric.column: None for metric in Latency}
)


def _list_periods(gaps: Mapping[str, Sequence[Gap]], zone: ZoneInfo) -> Iterator[UnmonitoredPeriod]:
    for name, own in sorted(gaps.items()):
        before_monitoring = {gap.time_range for gap in own if gap.is_before_monitoring}
        for period in join_ranges((gap.time_range for gap in own), 0):
            yield UnmonitoredPeriod(
                deployment=name,
                start=local(period.start_us, zone),
                end=local(period.end_us, zone),
                seconds=period.length_us / SECOND_US,
                before_monitoring=period in before_monitoring,
            )


def _on(day: date, traffic: Traffic) -> DayTraffic:
    return DayTraffic(day=day, **dict(traffic))


def _by_deployment(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.audience.deployment, []).append(cell)
    return groups
