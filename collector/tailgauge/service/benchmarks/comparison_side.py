"""Loads a deployment's stored requests as one of the two sides that `tailgauge compare` compares."""

from collections.abc import Iterable

import sqlalchemy as sa

from tailgauge.analysis.benchmarks.sides import build_side_data, summarize_unmonitored_time
from tailgauge.analysis.slo.missing.unmonitored import MonitoringGapFinder
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.model.benchmarks.comparisons import SideData
from tailgauge.model.calendars import parse_time_range
from tailgauge.model.names import clean_name
from tailgauge.model.slo.history import PolicyHistory
from tailgauge.model.telemetry.replicas import BENCHMARK_SOURCES, Viewpoint
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge.service.latency.deployment_traffic import (
    load_deployment_traffic,
    load_engine_traffic,
    load_replicas_by_deployment,
)
from tailgauge.store.db.database import Database
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge_agent.shared.errors import NotFoundError

_MAX_SUGGESTED_DEPLOYMENTS = 10  # How many other deployments an error message lists.


def load_deployment_side(database: Database, deployment: str, period: str, now_us: int) -> SideData:
    """Loads a deployment's requests in a period such as "2026-W39" or "24h". "" means the last seven days."""
    with database.snapshot() as connection:
        history = load_policy_history(connection)
        time_range = parse_time_range(period or "7d", history.zone, now_us)
        activity = load_activity(connection, time_range)
        replicas_by_deployment = load_replicas_by_deployment(connection, activity)
        side_name = f"{deployment}, {period}" if period else deployment
        side_replicas = {side_name: replicas_by_deployment.get(deployment, [])}
        engines = load_engine_traffic(
            connection, time_range, lambda replica: replica.deployment == deployment
        )
        side_engines = {side_name: engines[deployment]} if engines else {}
        loaded_traffic = load_deployment_traffic(
            connection, side_replicas, activity, time_range, engines_by_name=side_engines
        )
        if not loaded_traffic or not loaded_traffic[0].has_requests:
            raise _build_no_requests_error(deployment, period, replicas_by_deployment)
        [traffic] = loaded_traffic

        viewpoint, _ = traffic.select_primary_view("ttft_seconds")
        updates = {}
        # A benchmark is meant to stop, so time without its requests is not a gap in monitoring.
        if viewpoint.source not in BENCHMARK_SOURCES:
            past_range = time_range.clip_to(TimeRange(PLAUSIBLE_TIMES.start_us, now_us)).align_inward(
                MINUTE_US
            )
            gaps, lifetime = _find_monitoring_gaps(connection, history, deployment, viewpoint, past_range)
            updates["unmonitored"] = summarize_unmonitored_time(gaps, lifetime)
    return build_side_data(traffic).model_copy(update=updates)


def _find_monitoring_gaps(
    connection: sa.Connection,
    history: PolicyHistory,
    deployment: str,
    viewpoint: Viewpoint,
    time_range: TimeRange,
) -> tuple[list[TimeRange], TimeRange]:
    """Returns when a deployment was not monitored, and the part of the range in which it existed.

    The requests alone cannot show this. The store also knows about idle time and maintenance.
    """
    finder = MonitoringGapFinder(SliReader(DatabaseSliSource(connection), history, time_range))
    first_seen_us = finder.lifetimes.get(deployment, time_range).start_us
    lifetime = time_range.clip_to(TimeRange(first_seen_us, time_range.end_us))
    return [gap.time_range for gap in finder.find_gaps(deployment, viewpoint, lifetime)], lifetime


def _build_no_requests_error(
    deployment: str, period: str, active_deployments: Iterable[str]
) -> NotFoundError:
    message = f"{clean_name(deployment)!r} has no requests in {period or 'the last 7 days'}"
    others = [name for name in active_deployments if name != deployment][:_MAX_SUGGESTED_DEPLOYMENTS]
    if others:
        message += f"; these have some: {', '.join(others)}"
    return NotFoundError(message)
