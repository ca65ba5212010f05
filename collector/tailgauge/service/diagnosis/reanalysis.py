"""Analyzes one replica again around new data, and updates its stored baselines, windows and incidents.

Four time ranges are involved, each of which contains the one before:

1. The changed range, in which data has arrived.
2. The revisable range, in which stored results may change.
3. The diagnosed range, which also reaches back to the start of recent incidents.
4. The loaded range, which adds context on both sides.
"""

import sqlalchemy as sa

from tailgauge.analysis.diagnosis.analyzer import ReplicaAnalyzer, is_settled
from tailgauge.analysis.diagnosis.incidents.final_incidents import select_final_incidents
from tailgauge.analysis.diagnosis.incidents.revisions import (
    MAX_INCIDENT_SILENCE_US,
    RevisionScope,
    extend_to_incident_starts,
    plan_revisions,
)
from tailgauge.model.diagnosis.baselines import Baseline
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, IncidentRevision
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange
from tailgauge.service.diagnosis.loader import ReplicaLoader
from tailgauge.service.diagnosis.request_failures import revise_failure_incidents
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.diagnosis import baselines, incidents
from tailgauge.store.diagnosis.windows import prepare_window_partitions, save_windows
from tailgauge.store.latency.engine_queries import load_engine_rollups
from tailgauge.store.telemetry.dimensions import load_replicas_by_id
from tailgauge.store.telemetry.replica_merges import hand_over_diagnosis
from tailgauge.store.telemetry.requests import count_affected_requests

# Results this close to new data may change.
_REVISABLE_MARGIN_US = 4 * MINUTE_US
# This much context is loaded on each side, or more if the baseline is to be learned.
_CONTEXT_US = 4 * MINUTE_US
_LEARNING_CONTEXT_US = 25 * MINUTE_US
# A cause shows against the usual readings before it, so with rare scrapes the context has at least this many.
_CONTEXT_SCRAPES = 16
# An incident's start can move by this much between analyses, and with it the start of the data.
_MAX_START_DRIFT_US = 15 * SECOND_US

# A settled baseline is extended after this much new data. Learning costs as much as five analyses, so that is
# done less often while the collector is behind.
_RELEARN_INTERVAL_US = 10 * MINUTE_US
_RELEARN_INTERVAL_WHEN_BEHIND_US = 60 * MINUTE_US
# A young baseline is relearned once its data has grown by one part in this many, and by at least the minimum.
_YOUNG_GROWTH_DIVISOR = 4
_MIN_YOUNG_RELEARN_INTERVAL_US = 15 * SECOND_US
# It is also relearned if data arrives for a time this long before the end of what it has learned.
_MIN_LATE_DATA_US = MINUTE_US


def reanalyze_replica(
    database: Database,
    loader: ReplicaLoader,
    replica: Replica,
    changed_range: TimeRange,
    now_us: int,
    is_behind: bool = False,
) -> None:
    """Do one analysis job. `is_behind` says that many other replicas are waiting."""
    handovers = loader.list_handovers(replica)
    for engine, view in handovers:
        with database.transaction() as connection:
            hand_over_diagnosis(connection, engine.id, view.id, loader.span_lifetimes[view].start_us)

    revisable_range = changed_range.widen(_REVISABLE_MARGIN_US).align_outward(MINUTE_US)
    with database.snapshot() as connection:
        # This is also true for a replica that has no baseline yet.
        may_learn = all(
            _is_due_to_learn(current.baseline, current.is_learning, changed_range, is_behind)
            for current in baselines.load_current_baselines(connection, [replica.id])
        )
        nearby_findings = _load_stored_findings(connection, revisable_range, replica)
        diagnosed_range = extend_to_incident_starts(revisable_range, nearby_findings.values())
        context_us = max(_CONTEXT_US, _CONTEXT_SCRAPES * loader.get_interval_us(replica))
        loaded_range = diagnosed_range.widen(max(context_us, _LEARNING_CONTEXT_US if may_learn else 0))
        stored_findings = list(_load_stored_findings(connection, loaded_range, replica).values())
        loaded = loader.load(connection, replica, loaded_range)
    revise_failure_incidents(database, loader, loaded, revisable_range, now_us)

    analyzer = loaded.analyzer
    if not analyzer.segments:
        return
    if any(
        _is_due_to_learn(baseline, baseline.is_learning, changed_range, is_behind)
        for baseline in analyzer.list_baselines_in_use()
    ):
        analyzer.learn(stored_findings, loaded.siblings)
    diagnosis = analyzer.diagnose(
        loaded.siblings, select_final_incidents(stored_findings, diagnosed_range.start_us)
    )

    findings = [finding for finding in diagnosis.findings if not _is_about_failures(finding)]
    data_end_us = max(data.segment.time_range.end_us for data in analyzer.segments)
    if data_end_us < now_us - MAX_INCIDENT_SILENCE_US - loader.get_delay_us(replica):
        findings = [finding.to_closed() for finding in findings]
    windows = diagnosis.windows[
        diagnosis.windows["start_unix_us"].between(*revisable_range, inclusive="left")
    ]
    drift_us = max(_MAX_START_DRIFT_US, loader.get_interval_us(replica))
    evaluated_ranges = [
        TimeRange(max(start_us - drift_us, diagnosed_range.start_us), end_us)
        for start_us, end_us in diagnosis.evaluated_ranges
    ]
    scope = RevisionScope(revisable_range, evaluated_ranges, had_samples=bool(loaded.series))

    prepare_window_partitions(database, windows)
    with database.transaction() as connection:
        take_lock(connection, "findings", replica.id)
        if _is_superseded(connection, analyzer):
            return
        changed_baselines = [
            baseline
            for baseline in analyzer.list_baselines_in_use()
            if baseline not in analyzer.stored_baselines
        ]
        baselines.save_baselines(connection, replica.id, changed_baselines)
        save_windows(connection, replica.id, windows)
        if successor_ids := [view.id for engine, view in handovers if engine == replica]:
            handed_over = incidents.load_all_findings(connection, loaded_range, successor_ids)
            findings = [
                finding.to_closed()
                for finding in findings
                if not any(other.time_range.overlaps(finding.time_range) for _, other in handed_over)
            ]
        # The stored incidents are read again under the lock, since another collector may have changed them.
        revisions = plan_revisions(_load_stored_findings(connection, loaded_range, replica), findings, scope)
        revisions = [
            _recount_requests(connection, replica, revision, diagnosed_range) for revision in revisions
        ]
        incidents.apply_revisions(connection, replica.id, revisions, now_us)


def _is_about_failures(finding: Finding) -> bool:
    """Whether this is an incident of failed requests. Those are revised for a whole deployment at once."""
    return finding.incident.cause is Cause.REQUEST_FAILURES


def _load_stored_findings(
    connection: sa.Connection, time_range: TimeRange, replica: Replica
) -> dict[int, Finding]:
    """Return the replica's incidents by id, leaving out those of failed requests."""
    findings = incidents.load_findings(connection, time_range, replica.id)
    return {
        incident_id: finding for incident_id, finding in findings.items() if not _is_about_failures(finding)
    }


def _is_due_to_learn(
    baseline: Baseline, is_learning: bool, changed_range: TimeRange, is_behind: bool
) -> bool:
    """Whether enough data has arrived since the baseline was last learned to learn it again."""
    if baseline.pinned:
        return False
    new_data_us = changed_range.end_us - baseline.learned_until_unix_us
    if is_settled(baseline) and not is_learning:
        return new_data_us >= (_RELEARN_INTERVAL_WHEN_BEHIND_US if is_behind else _RELEARN_INTERVAL_US)
    interval_us = max(
        _MIN_YOUNG_RELEARN_INTERVAL_US, baseline.clean_seconds * SECOND_US // _YOUNG_GROWTH_DIVISOR
    )
    is_late_data = changed_range.start_us < baseline.learned_until_unix_us - _MIN_LATE_DATA_US
    return new_data_us >= interval_us or is_late_data


def _is_superseded(connection: sa.Connection, analyzer: ReplicaAnalyzer) -> bool:
    """Whether the replica has been merged into another, or now has a baseline that the analysis did not know.

    The latter means that a user reset it meanwhile, or that another collector has analyzed later data.
    """
    if not load_replicas_by_id(connection, {analyzer.replica.id}):
        return True
    current = next(baselines.load_current_baselines(connection, [analyzer.replica.id]), None)
    return current is not None and current.baseline.since_unix_us not in analyzer.baselines


def _recount_requests(
    connection: sa.Connection, replica: Replica, revision: IncidentRevision, diagnosed_range: TimeRange
) -> IncidentRevision:
    """Count an incident's requests in the database, if it reaches beyond what the analysis has seen."""
    finding = revision.finding
    if finding is None or finding.time_range.clip_to(diagnosed_range) == finding.time_range:
        return revision
    request_count, tenants = count_affected_requests(connection, replica.id, finding.time_range)
    rollups = load_engine_rollups(connection, [replica], finding.time_range.align_inward(MINUTE_US))
    request_count += sum(rollup.requests for rollup in rollups if not rollup.is_traced)
    # An engine's own counts are rolled up a little later than they are analyzed.
    if not request_count or request_count < (finding.incident.requests or 0):
        return revision
    incident = finding.incident.model_copy(update={"requests": request_count, "tenants": tenants})
    return revision._replace(finding=finding._replace(incident=incident))
