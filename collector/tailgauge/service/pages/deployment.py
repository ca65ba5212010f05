"""Loads the upper half of the deployment page: latency and load over time, and the incidents."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.analysis.pages import failures, latencies, panels, patterns
from tailgauge.analysis.pages.fleet import is_silent, sort_by_severity
from tailgauge.analysis.pages.tail_verdicts import align_with_objective, apply_objective_rules
from tailgauge.analysis.pages.tracks import TimeSteps, drop_blank_tracks
from tailgauge.model.diagnosis.incidents import Finding, IncidentMarker
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.pages.deployment import (
    ConcurrencyLevel,
    DeploymentLatencies,
    DeploymentPage,
    PageFilters,
)
from tailgauge.model.pages.fleet import MAX_INCIDENTS_LISTED
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, TimeRange, to_datetime
from tailgauge.service.diagnosis.rollouts import load_rollouts
from tailgauge.service.latency.deployment_traffic import (
    TAIL_RATIO_LATENCIES,
    build_summary_detail,
    load_deployment_traffic,
    load_engine_traffic,
)
from tailgauge.service.latency.tail_split import add_tail_splits, group_findings_by_replica
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis import window_rollups
from tailgauge.store.diagnosis.incidents import load_all_findings
from tailgauge.store.diagnosis.notes import load_notes
from tailgauge.store.diagnosis.windows import load_window_sample
from tailgauge.store.latency.engine_queries import load_engine_activity
from tailgauge.store.prometheus.sources import load_max_delay_us
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry.dimensions import find_cohort_ids, load_cohorts, load_replicas
from tailgauge.store.telemetry.rollup_queries import (
    RequestFilter,
    RollupDetail,
    load_activity_coarsely,
    load_used_cohort_ids,
)
from tailgauge_agent.shared.errors import NotFoundError

# If a range holds more analysis windows than this, its tracks are read from their roll-ups.
_MAX_WINDOWS_AGGREGATED = 100_000
# If a range holds more analysis windows than this, the concurrency chart reads only a sample of them.
_MAX_WINDOWS_SAMPLED = 6000
_PANELS = (panels.TPOT, panels.BATCH_SIZE, panels.QUEUE, panels.KV_CACHE)


class DeploymentSelection(NamedTuple):
    """The part of a deployment that a page's range and filters select."""

    active_replicas: list[Replica]  # All that served in the range, whatever the filters.
    matching_replicas: list[Replica]  # All that match the replica filter, whenever they served.
    request_filter: RequestFilter
    traffic: DeploymentTraffic | None  # None if no matching request ended in the range.


def choose_window_steps(time_range: TimeRange, replica_count: int) -> TimeSteps:
    """Returns the steps for tracks of analysis windows. Many windows get steps that roll-ups can fill."""
    window_count = replica_count * time_range.length_us // WINDOW_US
    resolution_us = window_rollups.WINDOW_ROLLUP_US if window_count > _MAX_WINDOWS_AGGREGATED else WINDOW_US
    return TimeSteps.covering(time_range, resolution_us)


def load_selection(
    connection: sa.Connection,
    name: str,
    time_range: TimeRange,
    filters: PageFilters,
    max_windows: int,
    pool_replicas: bool,
) -> DeploymentSelection:
    """Loads the replicas and the traffic that the range and the filters select from a deployment.

    With `pool_replicas`, the roll-ups of all the replicas in a view are added up, so fewer rows are read.
    """
    replicas = [replica for replica in load_replicas(connection).values() if replica.deployment == name]
    if not replicas:
        raise NotFoundError(f"no deployment is called “{name}”")
    activity = load_activity_coarsely(connection, time_range)
    active_ids = {*activity, *load_engine_activity(connection, time_range)}
    active_replicas = [replica for replica in replicas if replica.id in active_ids]
    active_replicas.sort(key=lambda replica: replica.label)
    matching_replicas = [replica for replica in replicas if filters.replica in (None, replica.label)]
    cohort_ids = find_cohort_ids(connection, filters.model, filters.tenant)

    replicas_by_deployment = {
        name: [
            replica for replica in active_replicas if replica in matching_replicas and replica.id in activity
        ]
    }
    engines_by_name = {}
    if filters.tenant is None:  # An engine's metrics know no tenants.
        is_matching = set(matching_replicas).__contains__
        engines_by_name = load_engine_traffic(
            connection, time_range, is_matching, filters.model, max_windows, pool_replicas
        )
    detail = build_summary_detail(replicas_by_deployment) if pool_replicas else RollupDetail()
    charted_metric = filters.metric or LatencyMetric.TPOT
    detail = detail._replace(stepped_latencies={*TAIL_RATIO_LATENCIES, charted_metric.column})
    all_traffic = load_deployment_traffic(
        connection,
        replicas_by_deployment,
        activity,
        time_range,
        cohort_ids,
        max_windows=max_windows,
        detail=detail,
        engines_by_name=engines_by_name,
    )
    return DeploymentSelection(
        active_replicas=active_replicas,
        matching_replicas=matching_replicas,
        request_filter=RequestFilter([replica.id for replica in matching_replicas], cohort_ids),
        traffic=all_traffic[0] if all_traffic else None,
    )


def load_deployment_page(
    database: Database, name: str, time_range: TimeRange, filters: PageFilters, now_us: int
) -> DeploymentPage:
    """Loads the page for the deployment `name`. Even without requests it has its tracks and incidents."""
    with database.snapshot() as connection:
        selection = load_selection(
            connection, name, time_range, filters, latencies.MAX_CHART_WINDOWS, pool_replicas=True
        )
        replica_ids = selection.request_filter.replica_ids
        findings = load_all_findings(connection, time_range, replica_ids)
        incidents = sort_by_severity([finding.incident for _, finding in findings])

        replica_count = sum(replica in selection.matching_replicas for replica in selection.active_replicas)
        steps = choose_window_steps(time_range, replica_count)
        window_means = window_rollups.load_levels(connection, replica_ids, time_range, steps.step_us)
        read_metric = steps.read_windows(window_means)
        return DeploymentPage(
            latencies=_load_latencies(connection, selection, time_range, filters, findings, now_us),
            tracks=drop_blank_tracks(steps.build_track(panel, read_metric) for panel in _PANELS),
            incidents=incidents[:MAX_INCIDENTS_LISTED],
            incident_markers=[IncidentMarker.from_incident(incident) for incident in incidents],
            rollouts=load_rollouts(connection, selection.matching_replicas, time_range),
            notes=load_notes(connection, selection.matching_replicas, time_range),
            filter_choices=_load_filter_choices(connection, selection.active_replicas, time_range),
        )


def _load_filter_choices(
    connection: sa.Connection, replicas: Sequence[Replica], time_range: TimeRange
) -> dict[str, list[str]]:
    """Returns the replicas, tenants and models that had traffic in the range."""
    cohort_ids = load_used_cohort_ids(connection, [replica.id for replica in replicas], time_range)
    cohorts = load_cohorts(connection, cohort_ids).values()
    return {
        "replica": list(dict.fromkeys(replica.label for replica in replicas)),
        "tenant": sorted({cohort.tenant for cohort in cohorts if cohort.tenant is not None}),
        "model": sorted({cohort.model for cohort in cohorts if cohort.model is not None}),
    }


def _load_latencies(
    connection: sa.Connection,
    selection: DeploymentSelection,
    time_range: TimeRange,
    filters: PageFilters,
    findings: Sequence[tuple[int, Finding]],
    now_us: int,
) -> DeploymentLatencies | None:
    """Builds the summary and the charts of the selected requests. Each finding has its replica's id."""
    traffic = selection.traffic
    if not traffic:
        return None
    replica_ids = [replica.id for replica in traffic.all_replicas]
    coverage_by_replica = window_rollups.load_coverage(connection, replica_ids, time_range)
    coverage = DiagnosisCoverage.sum_for_replicas(traffic.all_replicas, coverage_by_replica)
    summary = summarize_deployment(traffic, coverage, latencies.MAX_CHART_WINDOWS)
    # The tail is split by analysis windows, which cover all tenants and models together.
    if selection.request_filter.cohort_ids is None:
        summary = add_tail_splits(connection, summary, replica_ids, time_range, findings)

    policy = load_policy_history(connection).get_policy_at(time_range.end_us)
    aligned_summary = align_with_objective(summary, policy)
    verdict_metric = LatencyMetric(aligned_summary.deciding_jitter.basis)
    metric = filters.metric or verdict_metric
    bands = []
    if percentiles := summary.get_latency(metric):
        bands = latencies.build_bands(traffic, metric, percentiles.count, metric is verdict_metric)
    tails_by_window = {(window.start, window.end): window.tail for window in summary.windows}
    for band in bands:
        if band.verdict:
            band.verdict = apply_objective_rules(band.verdict, verdict_metric, policy)
            band.tail = None if band.longest_seconds is None else tails_by_window.get((band.start, band.end))

    by_concurrency, concurrency_finding = _load_concurrency(connection, traffic, time_range, findings)
    prometheus_delay = timedelta(microseconds=load_max_delay_us(connection))
    return DeploymentLatencies(
        summary=aligned_summary,
        is_silent=is_silent(summary, to_datetime(min(time_range.end_us, now_us)), prometheus_delay),
        metric=metric,
        bands=bands,
        heatmap=latencies.build_heatmap(traffic, metric, time_range) if bands else None,
        failures=failures.build_failure_track(traffic, time_range) if summary.errors else None,
        failing_ratio=failures.measure_failing_ratio(traffic) if summary.errors else None,
        by_concurrency=by_concurrency,
        by_concurrency_finding=concurrency_finding,
    )


def _load_concurrency(
    connection: sa.Connection,
    traffic: DeploymentTraffic,
    time_range: TimeRange,
    findings: Sequence[tuple[int, Finding]],
) -> tuple[list[ConcurrencyLevel], str]:
    replica_ids = [replica.id for replica in traffic.all_replicas]
    active_range = traffic.end_time_range.widen(MINUTE_US).clip_to(time_range)
    window_count = len(replica_ids) * active_range.length_us / WINDOW_US
    stride = max(math.ceil(window_count / _MAX_WINDOWS_SAMPLED), 1)
    windows = load_window_sample(connection, replica_ids, active_range, stride)
    findings_by_replica = group_findings_by_replica(findings, replica_ids)
    return patterns.analyze_concurrency(windows, findings_by_replica, is_sample=stride > 1)
