"""The SLA report of a range, for the fleet or for one tenant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any
from zoneinfo import ZoneInfo

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.analysis.sla.books import Books, distribution_of
from tailgauge.analysis.sla.choosing import one_view
from tailgauge.analysis.sla.consumption import consumption
from tailgauge.analysis.sla.credits import credit_of
from tailgauge.analysis.sla.definitions import definitions
from tailgauge.analysis.sla.first_page import first_page
from tailgauge.analysis.sla.incident_list import listed, totals
from tailgauge.analysis.summary import percentiles_of
from tailgauge.model.calendars import days_in, local
from tailgauge.model.history import History, Version
from tailgauge.model.incidents import Finding
from tailgauge.model.ledger import Cell, Ledger, Meter
from tailgauge.model.objectives import EACH, Latency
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
)
from tailgauge.model.standings import Subject
from tailgauge.model.times import MINUTE_US, Range, ceil_to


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
    deployments = builder.deployments()
    used = {one.name for one in deployments}
    incidents, earlier = (
        listed(findings, part, scope.zone, builder.books.windows, scope.tenant, used)
        for part in (span, scope.previous)
    )
    compared = any(one.previous for one in deployments)
    by_cause, by_responsible = totals(incidents, earlier if compared else None)
    credits = [
        credit_of(version.objective, row, scope.span, scope.zone, is_over=span == scope.span)
        for version, row in judged
        if version.objective.credits
    ]
    page = first_page(
        objectives,
        deployments,
        incidents,
        credits,
        span == scope.span,
        terms.min_coverage_ratio,
        list(builder.nameless()),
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
        self.books = Books(ledger, history, Range(scope.previous.start_us, self.span.end_us), edges_us)
        self._assessor = Assessor(self.books, scope.tenant)

    def objectives(self) -> Iterator[tuple[Version, ReportedObjective]]:
        for version in sorted(self._history.during(self.span), key=lambda one: not one.objective.contractual):
            for subject in self._assessor.subjects(version, self.span, self._scope.previous):
                standing = self._assessor.standing(version, subject, self.span)
                standing.budget = self._assessor.budget(version, subject, self.span.end_us)
                lookback = self._assessor.budget_range(version, self.span.end_us)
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

    def deployments(self) -> list[ReportedDeployment]:
        whole, before = self._traffic(self.span), self._traffic(self._scope.previous)
        by_day = {day: self._traffic(part) for day, part in self._days.items()}
        meters = self.books.meters(self.span, with_maintenance=True)
        everyones = _by_deployment(self.books.cells(self.span, None, with_maintenance=True))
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
                coverage=self._assessor.told(self.books.coverage(self.span, name)),
                consumption=consumption(
                    meters.get(name, Meter()),
                    everyones.get(name, []),
                    costs,
                    self._scope.tenant,
                ),
            )
            for name in sorted(whole if self._scope.tenant else {*whole, *before, *meters})
        ]

    def nameless(self) -> Iterator[str]:
        """An objective for each tenant or model passes over the requests that name none."""
        objectives = [version.objective for version in self._history.during(self.span)]
        for what in ("tenant", "model"):
            cells = [
                cell for cell in self._own_cells(self.span, None) if getattr(cell.audience, what) is None
            ]
            requests = sum(cell.requests for cell in cells)
            if requests and any(getattr(one, what) == EACH for one in objectives):
                failed = sum(cell.requests for cell in cells if cell.outcome.failed)
                left_out = f"{requests:,}, of which {failed:,} failed"
                yield f"Objectives for each {what} leave out the requests that name none: {left_out}."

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
        cells = self.books.cells(span, metric, with_maintenance=True)
        own = [cell for cell in cells if self._scope.tenant in (None, cell.audience.tenant)]
        return one_view(own, metric)[1]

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


def _on(day: date, traffic: Traffic) -> DayTraffic:
    return DayTraffic(day=day, **dict(traffic))


def _by_deployment(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.audience.deployment, []).append(cell)
    return groups
