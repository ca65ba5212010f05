"""Assembles the SLA report of a time range, for the whole fleet or for one tenant."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from tailgauge.analysis.latency.summary import summarize_distribution
from tailgauge.analysis.sla.consumption import compute_consumption
from tailgauge.analysis.sla.credits import BillingPeriod, compute_credit, compute_tenant_credits
from tailgauge.analysis.sla.definitions import list_definitions
from tailgauge.analysis.sla.first_page import build_first_page
from tailgauge.analysis.sla.incidents import (
    list_reported_incidents,
    sum_incidents_by_cause,
    sum_incidents_by_party,
)
from tailgauge.analysis.slo.engines.bounds import summarize_buckets
from tailgauge.analysis.slo.evaluator import SloEvaluator
from tailgauge.analysis.slo.missing.caveats import (
    count_requests_without_tenant,
    list_fleet_caveats,
    list_tenant_caveats,
)
from tailgauge.analysis.slo.missing.unmonitored import MonitoringGap
from tailgauge.analysis.slo.reader import SliReader, count_failures, count_requests, merge_success_latencies
from tailgauge.analysis.slo.views import SliViewSelector, ViewSelection
from tailgauge.model.calendars import split_into_days, to_local_datetime
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.latency.summary import LatencyBounds
from tailgauge.model.sla import (
    Attainment,
    DayAttainment,
    DayTraffic,
    MaintenanceExclusion,
    ReportedDeployment,
    ReportedIncident,
    ReportedObjective,
    SlaReport,
    TrafficSummary,
    UnmonitoredPeriod,
)
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.history import ObjectiveVersion, PolicyHistory
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.sli import CohortTotals, DeploymentUsage, SliSource
from tailgauge.model.slo.status import ServiceCredit, SloSubject, SpanCoverage
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange, ceil_to, merge_ranges

_NO_TRAFFIC = TrafficSummary(
    requests=0,
    errors=None,
    prompt_tokens=0,
    output_tokens=0,
    ttft_seconds=None,
    tpot_seconds=None,
    token_gap_seconds=None,
    e2e_seconds=None,
)


@dataclass(frozen=True)
class ReportScope:
    """What a report covers."""

    time_range: TimeRange
    previous_range: TimeRange  # The range just before, which the report compares itself with.
    zone: ZoneInfo
    week: str | None = None  # Set if the range is an ISO week.
    tenant: str | None = None  # None means the whole fleet.


def build_report(
    scope: ReportScope, history: PolicyHistory, source: SliSource, findings: Sequence[Finding], now_us: int
) -> SlaReport:
    """Builds a report. It is a preview until the caller gives it a revision number.

    `findings` are the incidents of both of the scope's ranges.
    """
    return _ReportBuilder(scope, history, source, now_us).build(findings)


class _ObjectiveRow(NamedTuple):
    """A row of the report's objectives, with the version that it was evaluated by."""

    version: ObjectiveVersion
    status: ReportedObjective


class _Traffic(NamedTuple):
    """A deployment's requests: those of one view's spans, and those that only its engines' metrics report."""

    cohorts: list[CohortTotals]
    engines: list[EngineTotals]


class _ReportBuilder:
    """Computes the parts of one report, which share one reader and its caches."""

    def __init__(self, scope: ReportScope, history: PolicyHistory, source: SliSource, now_us: int) -> None:
        self._scope = scope
        self._history = history
        self._now_us = now_us
        # A report of a range that is still running covers it up to now.
        until_now = TimeRange(scope.time_range.start_us, ceil_to(now_us, MINUTE_US))
        self._elapsed_range = scope.time_range.clip_to(until_now)
        self._is_over = self._elapsed_range == scope.time_range
        self._days = split_into_days(self._elapsed_range, scope.zone)
        self._versions = history.get_versions_during(self._elapsed_range)
        self._reader = self._make_reader(source)
        finished_range = self._elapsed_range if self._is_over else None
        self._evaluator = SloEvaluator(self._reader, scope.tenant, finished_range)
        self._view_selector = SliViewSelector(self._reader)

    def build(self, findings: Sequence[Finding]) -> SlaReport:
        """Computes each part of the report, and then the first page that sums them up."""
        scope = self._scope
        policy = self._history.latest_policy
        rows = self._evaluate_objectives()
        objectives = [row.status for row in rows]
        gaps = self._find_gaps(rows)
        unmonitored = _list_unmonitored_periods(gaps, scope.zone)
        deployments = self._list_deployments(gaps)
        deployment_names = {deployment.name for deployment in deployments}
        credits = self._compute_credits(rows)

        incidents = self._list_incidents(findings, self._elapsed_range, deployment_names)
        # Without traffic in the range before, "0 incidents then" would mislead.
        previous_incidents = None
        if any(deployment.previous for deployment in deployments):
            previous_incidents = self._list_incidents(findings, scope.previous_range, deployment_names)

        first_page = build_first_page(
            objectives,
            deployments,
            incidents,
            credits,
            unmonitored,
            self._list_uncounted_caveats(deployment_names),
            min_coverage_ratio=policy.min_coverage_ratio,
            is_over=self._is_over,
            for_fleet=scope.tenant is None,
        )
        shown_traffic = [traffic for entry in deployments for traffic in (entry.traffic, entry.previous)]
        has_metrics = any(traffic and traffic.untraced_requests for traffic in shown_traffic)
        has_costs = any(deployment.consumption.cost is not None for deployment in deployments)
        return SlaReport(
            issuer=policy.issuer,
            tenant=scope.tenant,
            week=scope.week,
            zone=scope.zone.key,
            start=to_local_datetime(scope.time_range.start_us, scope.zone),
            end=to_local_datetime(scope.time_range.end_us, scope.zone),
            previous_start=to_local_datetime(scope.previous_range.start_us, scope.zone),
            made_at=to_local_datetime(self._now_us, scope.zone).replace(microsecond=0),
            revision=None,
            revision_note=None,
            simulated=any(entry.simulated for part in (deployments, incidents, objectives) for entry in part),
            verdict=first_page.verdict,
            headline=first_page.headline,
            reasons=first_page.reasons,
            caveats=first_page.caveats,
            objectives=objectives,
            deployments=deployments,
            incidents=incidents,
            incidents_by_cause=sum_incidents_by_cause(incidents, previous_incidents),
            incidents_by_responsible=sum_incidents_by_party(incidents, previous_incidents),
            exclusions=self._list_exclusions(deployment_names),
            unmonitored=unmonitored,
            credits=credits,
            currency=policy.costs.currency if has_costs else None,
            definitions=list_definitions(
                policy, for_tenant=scope.tenant is not None, has_metrics=has_metrics
            ),
        )

    def _make_reader(self, source: SliSource) -> SliReader:
        """Makes a reader that covers the range before and every error budget, and is cut at each day."""
        end_us = self._elapsed_range.end_us
        previous_range = self._scope.previous_range
        budget_ranges = [self._history.get_budget_range(version, end_us) for version in self._versions]
        start_us = min(time_range.start_us for time_range in (previous_range, *budget_ranges))
        versions = self._history.versions
        ranges_to_read = [*self._days.values(), previous_range, *(version.in_force for version in versions)]
        edges_us = [edge_us for time_range in ranges_to_read for edge_us in time_range]
        return SliReader(source, self._history, TimeRange(start_us, end_us), edges_us)

    def _evaluate_objectives(self) -> list[_ObjectiveRow]:
        """Evaluates every objective for each of its subjects, the contractual ones first."""
        versions = sorted(self._versions, key=lambda version: not version.objective.contractual)
        return [
            _ObjectiveRow(version, self._evaluate_objective(version, subject))
            for version in versions
            for subject in self._evaluator.list_subjects(
                version, self._elapsed_range, self._scope.previous_range
            )
        ]

    def _evaluate_objective(self, version: ObjectiveVersion, subject: SloSubject) -> ReportedObjective:
        end_us = self._elapsed_range.end_us
        previous_range = self._scope.previous_range
        status = self._evaluator.evaluate(version, subject, self._elapsed_range)
        status.budget = self._evaluator.compute_budget(version, subject, end_us)
        # The row also shows its budget and the range before, so simulated requests there mark it too.
        budget_range = self._history.get_budget_range(version, end_us)
        status.simulated |= self._evaluator.is_simulated(version, subject, budget_range, previous_range)
        status.start = status.start.astimezone(self._scope.zone)
        status.end = status.end.astimezone(self._scope.zone)
        days = [
            DayAttainment(day=day, **dict(self._evaluate_attainment(version, subject, day_range)))
            for day, day_range in self._days.items()
            if day_range.overlaps(version.in_force)
        ]
        previous = self._evaluate_attainment(version, subject, previous_range)
        return ReportedObjective(**dict(status), days=days, previous=previous if previous.total else None)

    def _evaluate_attainment(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> Attainment:
        status = self._evaluator.evaluate(version, subject, time_range)
        return Attainment.model_validate(status, from_attributes=True)

    def _find_gaps(self, rows: Sequence[_ObjectiveRow]) -> dict[str, list[MonitoringGap]]:
        """Returns each deployment's gaps: those of its chosen view, and of any that an objective uses."""
        # The fleet's report also lists the deployments that had requests only in the range before.
        views = {} if self._scope.tenant else self._select_cohorts(self._scope.previous_range, None).views
        views |= self._select_cohorts(self._elapsed_range, None).views
        gap_finder = self._evaluator.missing_data_estimator.gap_finder
        is_finished = self._evaluator.is_finished(self._elapsed_range)
        gaps = {
            deployment: set(gap_finder.find_gaps(deployment, view, self._elapsed_range, is_finished))
            for deployment, view in views.items()
        }
        for version, status in rows:
            time_range = self._elapsed_range.clip_to(version.in_force)
            missing_data = self._evaluator.estimate_missing_data(version, status.subject, time_range)
            for deployment, objective_gaps in missing_data.gaps.items():
                gaps.setdefault(deployment, set()).update(objective_gaps)
        return {deployment: sorted(deployment_gaps) for deployment, deployment_gaps in gaps.items()}

    def _list_deployments(self, gaps: Mapping[str, Sequence[MonitoringGap]]) -> list[ReportedDeployment]:
        """Describes the deployments that the tenant used, or for the fleet all with spans or samples."""
        tenant = self._scope.tenant
        elapsed_range = self._elapsed_range
        traffic = self._summarize_traffic(elapsed_range)
        previous_traffic = self._summarize_traffic(self._scope.previous_range)
        traffic_by_day = {day: self._summarize_traffic(day_range) for day, day_range in self._days.items()}
        selection = self._select_cohorts(elapsed_range, None)
        simulated = _find_simulated(selection) | _find_simulated(
            self._select_cohorts(self._scope.previous_range, None)
        )
        usage = self._reader.read_usage(elapsed_range, with_maintenance=True)

        # A tenant's share of the energy needs the tokens of all tenants.
        unfiltered_cohorts = self._reader.read_cohort_totals(elapsed_range, None, with_maintenance=True)
        fleet_selection = self._view_selector.select(unfiltered_cohorts, None, elapsed_range, SloSubject())
        fleet_selection = fleet_selection.add_engines(self._reader.read_untraced_totals(elapsed_range, True))
        fleet_cohorts = _group_by_deployment(fleet_selection.entries)
        untraced_tokens: Counter[str] = Counter()
        for engine in fleet_selection.engines:
            untraced_tokens[engine.replica.deployment] += engine.rollup.output_tokens
        requests_without_tenant = count_requests_without_tenant(unfiltered_cohorts)
        rates = self._history.latest_policy.costs

        deployments = []
        for name in sorted(traffic if tenant else {*traffic, *previous_traffic, *usage}):
            total_traffic = traffic.get(name, _NO_TRAFFIC)
            days = [
                DayTraffic(day=day, **dict(day_traffic.get(name, _NO_TRAFFIC)))
                for day, day_traffic in traffic_by_day.items()
            ]
            deployment_usage = usage.get(name, DeploymentUsage())
            deployments.append(
                ReportedDeployment(
                    name=name,
                    simulated=name in simulated,
                    measured_at=selection.views[name].vantage if name in selection.views else None,
                    traffic=total_traffic,
                    previous=previous_traffic.get(name),
                    days=days,
                    coverage=self._compute_coverage(name, total_traffic, gaps.get(name, [])),
                    requests_without_tenant=None if tenant else requests_without_tenant.get(name, 0),
                    consumption=compute_consumption(
                        deployment_usage, fleet_cohorts.get(name, []), untraced_tokens[name], rates, tenant
                    ),
                )
            )
        return deployments

    def _compute_coverage(
        self, deployment: str, traffic: TrafficSummary, gaps: Sequence[MonitoringGap]
    ) -> SpanCoverage:
        tenant = self._scope.tenant
        lost_requests = sum(
            loss.requests
            for loss in self._reader.read_losses(self._elapsed_range)
            if loss.deployment in (None, deployment) and (tenant is None or loss.tenant in (None, tenant))
        )
        coverage = self._reader.compute_coverage(
            self._elapsed_range, deployment, None, traffic.untraced_requests > 0
        )
        coverage = coverage.with_lost(traffic.requests, lost_requests)
        unmonitored = merge_ranges((gap.time_range for gap in gaps), 0)
        coverage = self._evaluator.add_monitored_time(
            coverage, [deployment], unmonitored, self._elapsed_range
        )
        return self._evaluator.redact_coverage(coverage)

    def _compute_credits(self, rows: Sequence[_ObjectiveRow]) -> list[ServiceCredit]:
        period = BillingPeriod(self._scope.time_range, self._scope.zone, self._is_over)
        credits = [
            compute_credit(self._evaluator, version, status, period)
            for version, status in rows
            if version.objective.credits
        ]
        if self._scope.tenant is None:
            for version in self._versions:
                credits += compute_tenant_credits(self._evaluator, version, self._elapsed_range, period)
        return credits

    def _list_incidents(
        self, findings: Sequence[Finding], time_range: TimeRange, deployments: set[str]
    ) -> list[ReportedIncident]:
        windows = self._reader.maintenance_windows
        return list_reported_incidents(
            findings, time_range, self._scope.zone, windows, self._scope.tenant, deployments
        )

    def _list_uncounted_caveats(self, deployments: set[str]) -> list[str]:
        tenant = self._scope.tenant
        if tenant is None:
            return list_fleet_caveats(
                self._reader, self._evaluator.missing_data_estimator, self._elapsed_range
            )
        used_deployments = {*deployments, *self._select_cohorts(self._scope.previous_range, None).views}
        return list_tenant_caveats(self._reader, self._elapsed_range, tenant, used_deployments)

    def _list_exclusions(self, deployments: set[str]) -> list[MaintenanceExclusion]:
        """Lists the maintenance in the range. A tenant is shown only that of the deployments it used."""
        exclusions = []
        for window in self._reader.maintenance_windows:
            part = window.time_range.clip_to(self._elapsed_range)
            is_hidden = self._scope.tenant and window.deployment not in (None, *deployments)
            if not part.length_us or is_hidden:
                continue
            selection = self._select_cohorts(part, None)
            requests = count_requests(
                cohort for cohort in selection.entries if window.applies_to(cohort.labels.deployment)
            )
            requests += sum(
                engine.requests
                for engine in selection.engines
                if window.applies_to(engine.replica.deployment)
            )
            exclusions.append(
                MaintenanceExclusion(
                    reason=window.reason,
                    deployment=window.deployment,
                    start=to_local_datetime(part.start_us, self._scope.zone),
                    end=to_local_datetime(part.end_us, self._scope.zone),
                    requests=requests,
                    declared_afterwards=window.declared_afterwards,
                )
            )
        return exclusions

    def _summarize_traffic(self, time_range: TimeRange) -> dict[str, TrafficSummary]:
        """Returns the totals and percentiles of each deployment that has requests in the range."""
        percentiles: dict[str, dict[str, Any]] = {}
        bounds: dict[str, dict[str, Any]] = {}
        for metric in LatencyMetric:  # Each metric comes from the view nearest to the user that has it.
            for deployment, (cohorts, engines) in self._group_traffic(time_range, metric).items():
                latencies = merge_success_latencies(cohorts)
                percentiles.setdefault(deployment, {})[metric.column] = summarize_distribution(latencies)
                # The token gaps of a few minutes without spans must not pass for those of the whole range.
                is_mostly_traced = count_requests(cohorts) > sum(engine.requests for engine in engines)
                if latencies.count or not is_mostly_traced:
                    bounds.setdefault(deployment, {})[metric.column] = summarize_buckets(
                        metric, engines, latencies
                    )

        summaries = {}
        for deployment, traffic in self._group_traffic(time_range, None).items():
            totals: list[CohortTotals | EngineRollup] = [
                *traffic.cohorts,
                *(engine.rollup for engine in traffic.engines),
            ]
            untraced_requests = sum(engine.requests for engine in traffic.engines)
            summaries[deployment] = TrafficSummary(
                requests=count_requests(traffic.cohorts) + untraced_requests,
                errors=_count_errors(traffic),
                prompt_tokens=sum(part.prompt_tokens for part in totals),
                output_tokens=sum(part.output_tokens for part in totals),
                untraced_requests=untraced_requests,
                bounds=LatencyBounds(**bounds.get(deployment, {})),
                **percentiles[deployment],
            )
        return summaries

    def _select_cohorts(
        self, time_range: TimeRange, metric: LatencyMetric | None
    ) -> ViewSelection[CohortTotals]:
        """Returns the report's requests, including those in maintenance, in one view of each deployment."""
        tenant = self._scope.tenant
        all_cohorts = self._reader.read_cohort_totals(time_range, metric, with_maintenance=True)
        cohorts = [cohort for cohort in all_cohorts if tenant in (None, cohort.labels.tenant)]
        selection = self._view_selector.select(cohorts, metric, time_range, SloSubject(tenant=tenant))
        return (
            selection
            if tenant
            else selection.add_engines(self._reader.read_untraced_totals(time_range, True))
        )

    def _group_traffic(self, time_range: TimeRange, metric: LatencyMetric | None) -> dict[str, _Traffic]:
        selection = self._select_cohorts(time_range, metric)
        groups = {deployment: _Traffic([], []) for deployment in selection.views}
        for cohort in selection.entries:
            groups[cohort.labels.deployment].cohorts.append(cohort)
        for engine in selection.engines:
            groups[engine.replica.deployment].engines.append(engine)
        return groups


def _find_simulated(selection: ViewSelection[CohortTotals]) -> set[str]:
    """Returns the deployments that have simulated requests."""
    from_spans = {cohort.labels.deployment for cohort in selection.entries if cohort.labels.simulated}
    return from_spans | {
        engine.replica.deployment for engine in selection.engines if engine.replica.simulated
    }


def _count_errors(traffic: _Traffic) -> int | None:
    """Counts the failed requests, or returns None if finding none would be a false claim."""
    cohorts, engines = traffic
    errors = count_failures(cohorts) + sum(engine.failures for engine in engines)
    # An engine's span says only that a request finished.
    spans_show_failures = not cohorts or any(cohort.outcome is not Outcome.FINISHED for cohort in cohorts)
    metrics_show_failures = not any(engine.rollup.unchecked_requests for engine in engines)
    return errors if errors or (spans_show_failures and metrics_show_failures) else None


def _list_unmonitored_periods(
    gaps_by_deployment: Mapping[str, Sequence[MonitoringGap]], zone: ZoneInfo
) -> list[UnmonitoredPeriod]:
    """Merges each deployment's overlapping gaps into the periods that the report lists."""
    periods = []
    for deployment, gaps in sorted(gaps_by_deployment.items()):
        ranges_before_monitoring = {gap.time_range for gap in gaps if gap.is_before_monitoring}
        periods += [
            UnmonitoredPeriod(
                deployment=deployment,
                start=to_local_datetime(time_range.start_us, zone),
                end=to_local_datetime(time_range.end_us, zone),
                seconds=time_range.length_us / SECOND_US,
                before_monitoring=time_range in ranges_before_monitoring,
            )
            for time_range in merge_ranges((gap.time_range for gap in gaps), 0)
        ]
    return periods


def _group_by_deployment(cohorts: Sequence[CohortTotals]) -> dict[str, list[CohortTotals]]:
    groups: dict[str, list[CohortTotals]] = {}
    for cohort in cohorts:
        groups.setdefault(cohort.labels.deployment, []).append(cohort)
    return groups
