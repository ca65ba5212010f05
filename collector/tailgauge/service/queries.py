"""Answers for the HTTP API, from the store through the same analysis that files get."""

import math
from itertools import groupby

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.groups import grouped
from tailgauge.analysis.served import Served
from tailgauge.analysis.sides import evidence_of
from tailgauge.analysis.summary import summarize
from tailgauge.analysis.tails import with_tails
from tailgauge.model.calendars import range_named
from tailgauge.model.comparisons import Evidence
from tailgauge.model.incidents import Finding
from tailgauge.model.names import clean_name
from tailgauge.model.requests import Outcome, Replica
from tailgauge.model.rollups import Rollup
from tailgauge.model.summary import (
    Catalog,
    DeploymentSummary,
    KnownDeployment,
    ReplicaTimeline,
    Summary,
    Timeline,
)
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE, SECOND_US, Range, ceil_to, to_datetime
from tailgauge.model.windows import WINDOW_SECONDS, WINDOW_US
from tailgauge.service.ingest import now_us
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.database import Database
from tailgauge.store.incidents import load_all_findings, load_finding
from tailgauge.store.requests import load_gap_spans, load_replicas, load_requests
from tailgauge.store.rollups import Activity, load_activity, load_rollups
from tailgauge.store.skips import count_skips
from tailgauge.store.terms import load_history
from tailgauge.store.windows import load_coverage, load_slowest, load_steps
from tailgauge_agent.errors import NotFoundError

MAX_EXACT_REQUESTS = 50_000
_LONGEST_BY_MINUTE_US = 12 * HOUR_US
_MAX_TIMELINE_STEPS = 800
_MAX_TAIL_WINDOWS = 10_000


def summary(
    database: Database, span: Range, only: str | None = None, max_exact_requests: int = MAX_EXACT_REQUESTS
) -> Summary:
    with database.snapshot() as connection:
        activity = load_activity(connection, span)
        groups = {
            name: group
            for name, group in _by_deployment(connection, activity).items()
            if only in (None, name)
        }
        activity = {replica.id: activity[replica.id] for group in groups.values() for replica in group}
        exact, grain_us = _grain(list(activity.values()), span, max_exact_requests)
        requests, rollups = _traffic(connection, list(activity), span, None if exact else grain_us)
        rollups_of: dict[int, list[tuple[Outcome, Rollup]]] = {}
        for outcome, rollup in rollups:
            rollups_of.setdefault(rollup.replica_id, []).append((outcome, rollup))
        on_record = load_all_findings(connection, span)
        findings: dict[int, list[Finding]] = {}
        for replica_id, finding in on_record:
            findings.setdefault(replica_id, []).append(finding)
        limit = load_history(connection).terms_at(span.end_us - 1).p99_over_p50_limit
        deployments = []
        for name, replicas in groups.items():
            ids = [replica.id for replica in replicas]
            own_requests = requests[requests["replica_id"].isin(ids)]
            own_rollups = [pair for key in ids for pair in rollups_of.get(key, [])]
            if len(own_requests) or own_rollups:
                served = Served(name, replicas, own_requests, own_rollups, grain_us, limit)
                deployment = summarize(served, load_coverage(connection, ids, span))
                slowest = _slowest(connection, deployment, ids, span)
                deployments.append(
                    with_tails(deployment, slowest, {key: findings.get(key, []) for key in ids})
                )
        incidents = grouped([finding.incident for _, finding in on_record])
        return Summary(
            deployments=deployments,
            incidents=[incident for incident in incidents if only in (None, incident.deployment)],
            redeploys=load_redeploys(connection, list(activity), span),
            skipped=count_skips(connection, span),
        )


def _grain(activity: list[Activity], span: Range, max_exact_requests: int) -> tuple[bool, int]:
    """Whether to read single requests, and the step of the roll-ups."""
    whole = _total(activity)
    length_us = min(whole.last_end_unix_us, span.end_us) - max(whole.first_end_unix_us, span.start_us)
    exact = whole.requests <= max_exact_requests
    return exact, MINUTE_US if exact or length_us <= _LONGEST_BY_MINUTE_US else HOUR_US


def side(database: Database, deployment: str, period: str, now_us: int) -> Evidence:
    with database.snapshot() as connection:
        span = range_named(period or "7d", load_history(connection).zone, now_us)
        activity = load_activity(connection, span)
        groups = _by_deployment(connection, activity)
        replicas = groups.get(deployment, [])
        exact, grain_us = _grain([activity[one.id] for one in replicas], span, MAX_EXACT_REQUESTS)
        rows, rollups = _traffic(connection, [one.id for one in replicas], span, None if exact else grain_us)
    if not (len(rows) or rollups):
        others = ", ".join([name for name in groups if name != deployment][:10])
        known = f"; these have some: {others}" if others else ""
        raise NotFoundError(
            f"{clean_name(deployment)!r} has no requests in {period or 'the last 7 days'}{known}"
        )
    name = f"{deployment}, {period}" if period else deployment
    return evidence_of(Served(name, replicas, rows, rollups, grain_us))


def incident_by_id(connection: sa.Connection, incident_id: int) -> tuple[int, Finding]:
    """With its replica's id."""
    if not (found := load_finding(connection, incident_id)):
        raise NotFoundError(f"there is no incident {incident_id}; later data may have withdrawn or merged it")
    replica_id, finding = found
    together = grouped(
        [other.incident for _, other in load_all_findings(connection, finding.seen.widened(1))]
    )
    return replica_id, finding._replace(incident=next(one for one in together if one.id == incident_id))


def _slowest(
    connection: sa.Connection, deployment: DeploymentSummary, replica_ids: list[int], span: Range
) -> pd.DataFrame:
    """A long range has too many windows to read, so only its tail and a sample of the rest are."""
    every = max(deployment.coverage.decoding_seconds // WINDOW_SECONDS // _MAX_TAIL_WINDOWS, 1)
    least_seconds = deployment.tpot_seconds.p99 if deployment.tpot_seconds else math.inf
    return load_slowest(connection, replica_ids, span, least_seconds, every)


def _traffic(
    connection: sa.Connection, replica_ids: list[int], span: Range, grain_us: int | None
) -> tuple[pd.DataFrame, list[tuple[Outcome, Rollup]]]:
    """Hours in the middle, minutes around them and single requests at the ends, so that counts are exact."""
    minutes = span.inner(MINUTE_US) if grain_us else Range(span.end_us, span.end_us)
    hours = minutes.inner(HOUR_US) if grain_us == HOUR_US else Range(minutes.end_us, minutes.end_us)
    requests = pd.concat([load_requests(connection, replica_ids, end) for end in _around(minutes, span)])
    rollups = [
        pair
        for end in _around(hours, minutes)
        for pair in load_rollups(connection, replica_ids, MINUTE_US, end)
    ]
    for end in _around(minutes, span):
        rollups += [
            (Outcome.FINISHED, Rollup.of_gaps(one)) for one in load_gap_spans(connection, replica_ids, end)
        ]
    return requests, rollups + load_rollups(connection, replica_ids, HOUR_US, hours)


def _around(inner: Range, outer: Range) -> tuple[Range, Range]:
    return Range(outer.start_us, inner.start_us), Range(inner.end_us, outer.end_us)


def catalog(database: Database, analysed_until_us: int) -> Catalog:
    with database.snapshot() as connection:
        activity = load_activity(connection, PLAUSIBLE)
        groups = _by_deployment(connection, activity)
    deployments = []
    for name, replicas in groups.items():
        _, first_us, last_us = _total([activity[replica.id] for replica in replicas])
        simulated = any(replica.simulated for replica in replicas)
        deployments.append(
            KnownDeployment(
                name=name,
                simulated=simulated,
                first_request=to_datetime(first_us),
                last_request=to_datetime(last_us),
            )
        )
    return Catalog(
        now=to_datetime(now_us()), analysed_until=to_datetime(analysed_until_us), deployments=deployments
    )


def timeline(database: Database, deployment: str, span: Range) -> Timeline:
    step_us = ceil_to(max((span.end_us - span.start_us) // _MAX_TIMELINE_STEPS, 1), WINDOW_US)
    with database.snapshot() as connection:
        replicas = _by_deployment(connection, load_activity(connection, span)).get(deployment, [])
        # A replica whose set of GPUs changed is still one line on a chart.
        by_label = groupby(replicas, lambda replica: replica.label)
        frames = [
            (label, load_steps(connection, [one.id for one in same], span, step_us))
            for label, same in by_label
        ]
    timelines = [ReplicaTimeline.of(label, steps) for label, steps in frames if len(steps)]
    return Timeline(step_seconds=step_us // SECOND_US, replicas=timelines)


def _by_deployment(connection: sa.Connection, activity: dict[int, Activity]) -> dict[str, list[Replica]]:
    active = (replica for key, replica in load_replicas(connection).items() if key in activity)
    groups: dict[str, list[Replica]] = {}
    for replica in sorted(active, key=lambda replica: (replica.deployment, replica.label)):
        groups.setdefault(replica.deployment, []).append(replica)
    return groups


def _total(parts: list[Activity]) -> Activity:
    first_us = min((part.first_end_unix_us for part in parts), default=0)
    last_us = max((part.last_end_unix_us for part in parts), default=0)
    return Activity(sum(part.requests for part in parts), first_us, last_us)
