"""Keeps a deployment's incidents of failed requests up to date, so that each outage is stored once.

An engine, the tap, a gateway and a client can all see the same outage, and each is analyzed in its own job.
So a job for one source also checks its findings against the stored incidents of the other sources.
"""

from collections.abc import Mapping, Sequence

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.diagnosis.detection.failure_runs import find_failure_runs, mark_server_failures
from tailgauge.analysis.diagnosis.incidents.request_failures import (
    ReplicaFinding,
    deduplicate_outages,
    find_source_failures,
    identify_source,
)
from tailgauge.analysis.diagnosis.incidents.revisions import (
    MAX_INCIDENT_SILENCE_US,
    RevisionScope,
    extend_to_incident_starts,
    plan_revisions,
)
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, IncidentRevision
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, TimeRange
from tailgauge.service.alerting.last_seen import load_clock_lags_us
from tailgauge.service.diagnosis.loader import LoadedReplica, ReplicaLoader
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.diagnosis import incidents
from tailgauge.store.diagnosis.request_failures import count_outcomes
from tailgauge.store.latency.engine_queries import load_engine_rollups
from tailgauge.store.telemetry.dimensions import load_replicas_by_id
from tailgauge.store.telemetry.requests import load_named_requests

# This much context is loaded on each side of the range that is diagnosed.
_CONTEXT_US = 4 * MINUTE_US
# With fewer requests than this at hand, it takes a longer context to tell an outage from the background
# errors.
_MIN_REQUESTS_FOR_SHORT_CONTEXT = 3000
_LONG_CONTEXT_US = 30 * MINUTE_US
# With fewer requests than this at hand, an outage may not show at all without the longer context.
_LIGHT_TRAFFIC_REQUESTS = 100


def revise_failure_incidents(
    database: Database, loader: ReplicaLoader, loaded: LoadedReplica, revisable_range: TimeRange, now_us: int
) -> None:
    """Analyze the failures that the loaded replica's source saw around new data, and store the incidents."""
    replica = loaded.analyzer.replica
    has_counted_failures = replica in loader.engine_times and bool(loaded.analyzer.find_counted_failures())
    if not has_counted_failures and not mark_server_failures(loaded.requests).any():
        return
    deployment_replicas = {
        other.id: other for other in loader.lifetimes if other.deployment == replica.deployment
    }
    source_views = {
        view.id: view
        for view in deployment_replicas.values()
        if identify_source(view) == identify_source(replica)
    }
    context_us = _LONG_CONTEXT_US if len(loaded.requests) < _MIN_REQUESTS_FOR_SHORT_CONTEXT else _CONTEXT_US

    with database.snapshot() as connection:
        nearby_outages = _load_outages(connection, source_views, revisable_range.widen(context_us))
        is_traffic_light = len(loaded.requests) < _LIGHT_TRAFFIC_REQUESTS
        if not (
            nearby_outages or is_traffic_light or has_counted_failures or find_failure_runs(loaded.requests)
        ):
            return  # These are only stray errors, so there is no need to load more.
        diagnosed_range = extend_to_incident_starts(
            revisable_range, [outage.finding for outage in nearby_outages]
        )
        loaded_range = diagnosed_range.widen(context_us)
        requests_by_view = _load_requests_by_view(connection, source_views, loaded_range)
        # The counters are read again, as an incident may have begun before what was loaded.
        counted = loader.load(connection, replica, loaded_range).analyzer if has_counted_failures else None
        # A sender whose clock is behind must not look silent.
        sender_now_us = now_us - load_clock_lags_us(connection, now_us).get(replica.deployment, 0)

    new_outages = find_source_failures(requests_by_view, loaded.analyzer.node)
    if new_outages and _find_last_end_us(requests_by_view) < sender_now_us - MAX_INCIDENT_SILENCE_US:
        new_outages = [ReplicaFinding(view, finding.to_closed()) for view, finding in new_outages]
    if counted:
        silence_us = now_us - loader.lifetimes[replica].end_us - loader.get_delay_us(replica)
        new_outages += [
            ReplicaFinding(replica, finding.to_closed() if silence_us > MAX_INCIDENT_SILENCE_US else finding)
            for finding in counted.find_counted_failures()
        ]

    with database.transaction() as connection:
        take_lock(connection, "failures", replica.deployment)
        if not load_replicas_by_id(connection, {replica.id}):
            return  # It has been merged into another.
        stored_outages = _load_outages(connection, deployment_replicas, loaded_range)
        stored_by_id = {
            finding.incident.id or 0: finding for view, finding in stored_outages if view.id in source_views
        }
        other_sources_outages = [outage for outage in stored_outages if outage.replica.id not in source_views]
        new_findings, duplicate_ids = _resolve_duplicates(
            new_outages, other_sources_outages, stored_by_id, source_views
        )
        withdrawals = [IncidentRevision(incident_id, None) for incident_id in duplicate_ids]
        incidents.apply_revisions(connection, replica.id, withdrawals, now_us)

        for incident_id in duplicate_ids:
            stored_by_id.pop(incident_id, None)
        view_ids_by_label = {view.label: view.id for view in source_views.values()}
        scope = RevisionScope(revisable_range, [diagnosed_range])
        for stored_id, finding in plan_revisions(stored_by_id, new_findings, scope):
            view_id = view_ids_by_label[finding.incident.replica] if finding else replica.id
            recounted = (
                _recount_failures(connection, source_views[view_id], finding, loaded_range)
                if finding
                else None
            )
            incidents.apply_revisions(connection, view_id, [IncidentRevision(stored_id, recounted)], now_us)


def _resolve_duplicates(
    new_outages: Sequence[ReplicaFinding],
    other_sources_outages: Sequence[ReplicaFinding],
    stored_by_id: Mapping[int, Finding],
    source_views: Mapping[int, Replica],
) -> tuple[list[Finding], list[int]]:
    """Return the new findings that are worth storing, and the ids of stored incidents that are duplicates.

    `stored_by_id` has the stored incidents of the source that `new_outages` come from.
    """
    unique_outages = deduplicate_outages([*other_sources_outages, *new_outages])
    new_findings = [finding for view, finding in unique_outages if view.id in source_views]
    # Another source's incident goes if this source saw the outage better.
    duplicate_ids = [
        outage.finding.incident.id or 0 for outage in other_sources_outages if outage not in unique_outages
    ]
    # This source's incident goes if another source saw the outage better.
    duplicate_ranges = [outage.finding.time_range for outage in new_outages if outage not in unique_outages]
    duplicate_ids += [
        incident_id
        for incident_id, stored in stored_by_id.items()
        if any(time_range.overlaps(stored.time_range) for time_range in duplicate_ranges)
    ]
    return new_findings, duplicate_ids


def _load_outages(
    connection: sa.Connection, replicas_by_id: Mapping[int, Replica], time_range: TimeRange
) -> list[ReplicaFinding]:
    """Return these replicas' stored incidents of failed requests."""
    return [
        ReplicaFinding(replicas_by_id[replica_id], finding)
        for replica_id, finding in incidents.load_all_findings(connection, time_range, list(replicas_by_id))
        if finding.incident.cause is Cause.REQUEST_FAILURES
    ]


def _load_requests_by_view(
    connection: sa.Connection, views_by_id: Mapping[int, Replica], time_range: TimeRange
) -> dict[Replica, pd.DataFrame]:
    """Return the requests of each view that has any."""
    requests_by_view = {}
    for view in views_by_id.values():
        requests = load_named_requests(connection, view.id, time_range, with_ids=False)
        if len(requests):
            requests_by_view[view] = requests
    return requests_by_view


def _find_last_end_us(requests_by_view: Mapping[Replica, pd.DataFrame]) -> int:
    return max(int(requests["end_unix_us"].max()) for requests in requests_by_view.values())


def _recount_failures(
    connection: sa.Connection, view: Replica, finding: Finding, loaded_range: TimeRange
) -> Finding:
    """Count an incident's failures in the database, if it reaches beyond the requests that were loaded."""
    if finding.time_range.clip_to(loaded_range) == finding.time_range:
        return finding
    outcome_counts = count_outcomes(connection, [view.id], finding.time_range)
    failure_counts = [count for count in outcome_counts if count.is_server_failure]
    rollups = load_engine_rollups(connection, [view], finding.time_range.align_outward(MINUTE_US))
    failure_count = sum(count.requests for count in failure_counts)
    failure_count += sum(rollup.errors or 0 for rollup in rollups if not rollup.is_traced)
    changes = {
        # An engine's own counts are rolled up a little later than they are analyzed.
        "requests": max(failure_count, finding.incident.requests or 0),
        "tenants": sorted({count.tenant for count in failure_counts if count.tenant}),
    }
    return finding._replace(incident=finding.incident.model_copy(update=changes))
