"""Keeps a deployment's incidents of failed requests up to date, across all the sources that see it."""

from collections.abc import Mapping

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.failure_incidents import drop_repeats, find_failure_incidents, source_of
from tailgauge.analysis.failure_runs import find_failure_runs, server_failures
from tailgauge.analysis.revise import Reach, revise
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Revision
from tailgauge.model.requests import Replica
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.service.hearing import load_clock_lags_us
from tailgauge.service.studies import Fleet, Loaded
from tailgauge.store import incidents
from tailgauge.store.database import Database, lock
from tailgauge.store.failures import count_outcomes
from tailgauge.store.requests import load_named_requests

_CONTEXT_US = 4 * MINUTE_US
# With fewer requests than this at hand, a run of failures may take the longer context to show.
_LIGHT_TRAFFIC_REQUESTS = 100
# With fewer than this, it takes the longer context to tell a run from the usual rate of errors.
_USUAL_RATE_REQUESTS = 3000
_LONG_CONTEXT_US = 30 * MINUTE_US


def revise_failure_incidents(
    database: Database,
    fleet: Fleet,
    loaded: Loaded,
    zone: Range,
    followed_us: int,
    silent_before_us: int,
    now_us: int,
) -> None:
    """Analyses the failures that the loaded replica's source saw around `zone`, where data has arrived.

    An incident is worked out afresh for `followed_us`, and closed if its data ends before `silent_before_us`.
    """
    replica, is_light = loaded.study.replica, len(loaded.requests) < _LIGHT_TRAFFIC_REQUESTS
    if not server_failures(loaded.requests).any():
        return
    members = {other.id: other for other in fleet.lifetimes if other.deployment == replica.deployment}
    views = {key: other for key, other in members.items() if source_of(other) == source_of(replica)}
    context_us = _LONG_CONTEXT_US if len(loaded.requests) < _USUAL_RATE_REQUESTS else _CONTEXT_US
    with database.snapshot() as connection:
        on_record = _load_stored(connection, views, zone.widened(context_us))
        if not (on_record or is_light or find_failure_runs(loaded.requests)):
            return
        starts_us = (finding.seen.start_us for _, finding in on_record)
        earliest_us = min([zone.start_us, *(at for at in starts_us if at > zone.start_us - followed_us)])
        judged = Range(earliest_us, zone.end_us)
        context = judged.widened(context_us)
        requests = {
            view: rows
            for view in views.values()
            if len(rows := load_named_requests(connection, view.id, context, with_ids=False))
        }
        silent_before_us -= load_clock_lags_us(connection, now_us).get(replica.deployment, 0)
    fresh = [
        (view, finding.closed() if _last_end_us(requests) < silent_before_us else finding)
        for view, finding in find_failure_incidents(requests, loaded.study.node)
    ]
    with database.transaction() as connection:
        lock(connection, "failures", replica.deployment)
        stored = _load_stored(connection, members, context)
        others = [(view, finding) for view, finding in stored if view.id not in views]
        kept = drop_repeats([*others, *fresh])
        repeats = [pair for pair in [*others, *fresh] if pair not in kept]
        own = {finding.incident.id or 0: finding for view, finding in stored if view.id in views}
        withdrawn = [finding.incident.id for _, finding in repeats if finding.incident.id]
        withdrawn += [
            key
            for key, old in own.items()
            if any(pair in repeats and pair[1].seen.overlaps(old.seen) for pair in fresh)
        ]
        incidents.apply_revisions(connection, replica.id, [Revision(key, None) for key in withdrawn], now_us)
        own = {key: old for key, old in own.items() if key not in withdrawn}
        findings = [finding for view, finding in kept if view.id in views]
        ids_by_label = {view.label: key for key, view in views.items()}
        for stored_id, finding in revise(own, findings, Reach(zone, [judged])):
            replica_id = ids_by_label[finding.incident.replica] if finding else replica.id
            revision = Revision(stored_id, finding and _recount(connection, replica_id, finding, context))
            incidents.apply_revisions(connection, replica_id, [revision], now_us)


def _load_stored(
    connection: sa.Connection, replicas: Mapping[int, Replica], time_range: Range
) -> list[tuple[Replica, Finding]]:
    return [
        (replicas[key], finding)
        for key, finding in incidents.load_all_findings(connection, time_range, list(replicas))
        if finding.incident.cause is Cause.REQUEST_FAILURES
    ]


def _last_end_us(requests: Mapping[Replica, pd.DataFrame]) -> int:
    return max(int(rows["end_unix_us"].max()) for rows in requests.values())


def _recount(connection: sa.Connection, replica_id: int, finding: Finding, context: Range) -> Finding:
    """Counts the failures of an incident that reaches beyond the requests that were read."""
    if finding.seen.cut_to(context) == finding.seen:
        return finding
    failed = [
        count for count in count_outcomes(connection, [replica_id], finding.seen) if count.is_server_failure
    ]
    changes = {
        "requests": sum(count.requests for count in failed),
        "tenants": sorted({count.tenant for count in failed if count.tenant}),
    }
    return finding._replace(incident=finding.incident.model_copy(update=changes))
