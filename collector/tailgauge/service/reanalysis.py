"""Analyses one replica again around new data, and brings its baseline, windows and incidents up to date."""

from collections.abc import Iterable

import sqlalchemy as sa

from tailgauge.analysis.diagnosis import is_settled
from tailgauge.analysis.revise import Reach, revise
from tailgauge.model.baselines import Baseline
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Revision
from tailgauge.model.requests import Replica
from tailgauge.model.times import MINUTE_US, SECOND_US, Range
from tailgauge.service.failure_incidents import revise_failure_incidents
from tailgauge.service.studies import Fleet
from tailgauge.store import baselines, incidents
from tailgauge.store.database import Database, lock
from tailgauge.store.requests import count_affected
from tailgauge.store.windows import prepare_windows, save_windows

ABANDONED_US = 3 * MINUTE_US
FOLLOWED_US = 30 * MINUTE_US  # For so long an incident is worked out afresh from its beginning.

_REVISED_US = 4 * MINUTE_US  # Results this close to new data may change.
_SLACK_US = 15 * SECOND_US
_CONTEXT_US = 4 * MINUTE_US
_LEARNED_FROM_US = 25 * MINUTE_US
_RELEARN_US = 10 * MINUTE_US
_RELEARN_HURRIED_US = 60 * MINUTE_US  # Learning costs as much as five analyses.
_RELEARN_YOUNG_US = 15 * SECOND_US


def reanalyse(
    database: Database, fleet: Fleet, replica: Replica, changed: Range, now_us: int, hurried: bool = False
) -> None:
    zone = changed.widened(_REVISED_US).outer(MINUTE_US)
    with database.snapshot() as connection:
        latest = [
            (one, learning) for _, one, learning in baselines.latest_baselines(connection, [replica.id])
        ]
        due = all(_is_due(one, changed, learning, hurried) for one, learning in latest)
        starts_us = [old.seen.start_us for old in _load_on_record(connection, zone, replica).values()]
        earliest_us = min([zone.start_us, *(one for one in starts_us if one > zone.start_us - FOLLOWED_US)])
        context = Range(earliest_us, zone.end_us).widened(_LEARNED_FROM_US if due else _CONTEXT_US)
        on_record = list(_load_on_record(connection, context, replica).values())
        loaded = fleet.load(connection, replica, context)
    revise_failure_incidents(database, fleet, loaded, zone, FOLLOWED_US, now_us - ABANDONED_US, now_us)
    study, before = loaded.study, loaded.study.stored
    if not study.cases:
        return
    if any(_is_due(one, changed, one.learning, hurried) for one in study.baselines_in_use()):
        study.learn(on_record, loaded.peers)
    diagnosis = study.diagnose(loaded.peers)
    silent = max(case.stretch.span.end_us for case in study.cases) < now_us - ABANDONED_US
    findings = [
        finding.closed() if silent else finding
        for finding in diagnosis.findings
        if not _is_of_failures(finding)
    ]
    windows = diagnosis.windows[diagnosis.windows["start_unix_us"].between(*zone, inclusive="left")]
    # An incident's start can move a little between analyses, and with it the start of the data.
    judged = [Range(max(span.start_us - _SLACK_US, earliest_us), span.end_us) for span in diagnosis.judged]
    prepare_windows(database, windows)
    with database.transaction() as connection:
        lock(connection, "findings", replica.id)
        newest = [one.since_unix_us for _, one, _ in baselines.latest_baselines(connection, [replica.id])]
        if newest and newest[0] not in study.baselines:
            return  # It was reset meanwhile, or another collector has seen further.
        baselines.save_baselines(
            connection, replica.id, [one for one in study.baselines_in_use() if one not in before]
        )
        save_windows(connection, replica.id, windows)
        stored = _load_on_record(connection, context, replica)
        revisions = revise(stored, findings, Reach(zone, judged, had_samples=bool(loaded.series)))
        incidents.apply_revisions(
            connection,
            replica.id,
            _recounted(connection, replica, revisions, Range(earliest_us, zone.end_us)),
            now_us,
        )


def _is_of_failures(finding: Finding) -> bool:
    """Incidents of failed requests are revised for the whole deployment, and not for each replica."""
    return finding.incident.cause is Cause.REQUEST_FAILURES


def _load_on_record(connection: sa.Connection, time_range: Range, replica: Replica) -> dict[int, Finding]:
    stored = incidents.load_findings(connection, time_range, replica.id)
    return {key: finding for key, finding in stored.items() if not _is_of_failures(finding)}


def _is_due(baseline: Baseline, changed: Range, learning: bool, hurried: bool) -> bool:
    if baseline.pinned:
        return False
    ahead_us = changed.end_us - baseline.learned_until_unix_us
    if is_settled(baseline) and not learning:
        return ahead_us >= (_RELEARN_HURRIED_US if hurried else _RELEARN_US)
    pause_us = max(_RELEARN_YOUNG_US, baseline.clean_seconds * SECOND_US // 4)
    return ahead_us >= pause_us or changed.start_us < baseline.learned_until_unix_us - MINUTE_US


def _recounted(
    connection: sa.Connection, replica: Replica, revisions: Iterable[Revision], read: Range
) -> list[Revision]:
    """An incident that reaches beyond the data that was read has hurt more than the analysis saw."""
    recounted = []
    for stored_id, finding in revisions:
        if finding and (finding.seen.start_us < read.start_us or finding.seen.end_us > read.end_us):
            requests, tenants = count_affected(connection, replica.id, finding.seen)
            finding = finding._replace(
                incident=finding.incident.model_copy(update={"requests": requests, "tenants": tenants})
            )
        recounted.append(Revision(stored_id, finding))
    return recounted
