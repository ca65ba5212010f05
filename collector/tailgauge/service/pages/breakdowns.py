"""Loads the lower half of the deployment page: latency by replica, by prompt length and by hour of the week.

It is a separate request, so that the browser can draw the upper half in the meantime.
"""

from dataclasses import replace
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from tailgauge.analysis.latency.bounded_latency import select_bounded_latency
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.pages import latencies, patterns
from tailgauge.model.latency.engine_rollups import EngineTraffic
from tailgauge.model.pages.deployment import DeploymentBreakdowns, PageFilters
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, TimeRange
from tailgauge.service.latency.deployment_traffic import build_summary_detail, load_whole_requests
from tailgauge.service.pages.deployment import DeploymentSelection, choose_window_steps, load_selection
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis import window_rollups
from tailgauge.store.diagnosis.incidents import count_incidents_by_replica
from tailgauge.store.telemetry.rollup_queries import RequestFilter, load_rollups, load_ttft_by_band
from tailgauge_agent.shared.errors import NotFoundError

# The chart by hour and weekday covers this long, whatever the page's range.
_WEEK_CHART_PERIOD_US = 28 * DAY_US
_NO_PROMPTS_MESSAGE = "This needs spans, since an engine's metrics do not say which prompt had which TTFT."


def load_breakdowns(
    database: Database, name: str, time_range: TimeRange, filters: PageFilters, zone: ZoneInfo, now_us: int
) -> DeploymentBreakdowns:
    """Loads the breakdowns of the deployment `name`. Raises `NotFoundError` if it has no matching request."""
    metric = filters.metric or LatencyMetric.TPOT
    with database.snapshot() as connection:
        selection = load_selection(
            connection, name, time_range, filters, latencies.MAX_SPARKLINE_WINDOWS, pool_replicas=False
        )
        traffic = selection.traffic
        if not traffic:
            raise NotFoundError("no request ended in this range")
        replica_ids = [replica.id for replica in traffic.all_replicas]
        step_us = choose_window_steps(time_range, len(replica_ids)).step_us
        window_means = window_rollups.load_levels_by_replica(connection, replica_ids, time_range, step_us)
        incident_counts = count_incidents_by_replica(connection, time_range, replica_ids)

        # A replica with a role does only the prefill or only the decode, so it lacks a request's whole TTFT.
        ttft_view = traffic.narrow_to_primary_view(LatencyMetric.TTFT.column)
        ttft_replica_ids = [replica.id for replica in ttft_view.replicas if not replica.role]
        ttft_filter = selection.request_filter._replace(replica_ids=ttft_replica_ids)
        ttft_histograms = load_ttft_by_band(connection, ttft_filter, time_range.align_outward(MINUTE_US))

        end_us = min(time_range.end_us, now_us)
        bounded = select_bounded_latency(traffic, metric)
        recent_weeks = _load_recent_weeks(connection, selection, traffic, metric, end_us)
        if bounded and not bounded.is_mostly_traced:
            recent_weeks = _add_recent_engines(connection, selection, recent_weeks, filters.model, end_us)

    diagnosed_traffic = traffic.narrow_to_diagnosed_replicas()
    replica_rows = latencies.build_replica_rows(diagnosed_traffic, metric, window_means, incident_counts)
    prompt_bands = patterns.build_prompt_bands(ttft_histograms)
    if bounded_weeks := select_bounded_latency(recent_weeks, metric):
        week_hours = patterns.build_bounded_week_hours(bounded_weeks, zone)
    else:
        week_hours = patterns.build_week_hours(recent_weeks, metric, zone)
    return DeploymentBreakdowns(
        replicas=replica_rows,
        replicas_finding=latencies.describe_replicas(replica_rows, metric),
        by_prompt=prompt_bands,
        by_prompt_finding=patterns.describe_prompt_bands(prompt_bands)
        if traffic.has_spans
        else _NO_PROMPTS_MESSAGE,
        week=week_hours,
        week_finding=patterns.describe_week(week_hours, metric),
    )


def _load_recent_weeks(
    connection: sa.Connection,
    selection: DeploymentSelection,
    traffic: DeploymentTraffic,
    metric: LatencyMetric,
    end_us: int,
) -> DeploymentTraffic:
    """Loads hourly roll-ups for the four weeks before `end_us`, from the view that leads in `traffic`."""
    viewpoint, _ = traffic.select_primary_view(metric.column)
    replicas = [replica for replica in selection.matching_replicas if replica.viewpoint == viewpoint]
    time_range = _get_recent_weeks(end_us)
    representative_ids = build_summary_detail({traffic.name: replicas}).representative_ids
    request_filter = RequestFilter([replica.id for replica in replicas], selection.request_filter.cohort_ids)
    rollups = load_rollups(
        connection, request_filter, time_range, HOUR_US, [metric.column], representative_ids
    )
    no_requests = traffic.requests[:0]
    weeks = DeploymentTraffic(traffic.name, replicas, no_requests, rollups, HOUR_US)
    return weeks.narrow_to_primary_view(metric.column)


def _add_recent_engines(
    connection: sa.Connection,
    selection: DeploymentSelection,
    weeks: DeploymentTraffic,
    model: str | None,
    end_us: int,
) -> DeploymentTraffic:
    rollups = load_whole_requests(
        connection, selection.matching_replicas, _get_recent_weeks(end_us), HOUR_US, pool_replicas=True
    )
    of_model = [rollup for rollup in rollups if model in (None, rollup.model)]
    return replace(weeks, engines=EngineTraffic(selection.matching_replicas, of_model, HOUR_US))


def _get_recent_weeks(end_us: int) -> TimeRange:
    return TimeRange(end_us - _WEEK_CHART_PERIOD_US, end_us).align_outward(HOUR_US)
