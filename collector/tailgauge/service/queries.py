"""Answers for the HTTP API, from the store through the same analysis that files get."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import NamedTuple

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.groups import grouped
from tailgauge.analysis.sides import evidence_of
from tailgauge.analysis.summary import summarize
from tailgauge.analysis.tails import has_tail, with_tails
from tailgauge.model.baselines import Redeploy
from tailgauge.model.calendars import range_named
from tailgauge.model.comparisons import Evidence
from tailgauge.model.incidents import Finding
from tailgauge.model.names import clean_name
from tailgauge.model.requests import Replica
from tailgauge.model.summary import (
    Catalog,
    Coverage,
    DeploymentSummary,
    KnownDeployment,
    Summary,
)
from tailgauge.model.times import HOUR_US, PLAUSIBLE, Range, to_datetime
from tailgauge.model.windows import WINDOW_SECONDS
from tailgauge.service.ingest import now_us
from tailgauge.service.traffic import MAX_EXACT_REQUESTS, by_deployment, for_summaries, load_served, total_of
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.database import Database
from tailgauge.store.incidents import load_all_findings, load_finding
from tailgauge.store.rollup_reads import load_totals
from tailgauge.store.rollups import load_activity
from tailgauge.store.skips import count_skips
from tailgauge.store.steps import load_coverage
from tailgauge.store.tails import Digests
from tailgauge.store.terms import load_history
from tailgauge.store.windows import load_slowest
from tailgauge_agent.errors import NotFoundError

_MAX_TAIL_WINDOWS = 10_000
_DIGESTED_FROM_US = 6 * HOUR_US


class _Analysed(NamedTuple):
    on_record: list[tuple[int, Finding]]
    coverage: dict[str, Coverage]  # By deployment.
    digests: Digests
    redeploys: list[Redeploy]


def summary(
    database: Database, span: Range, only: str | None = None, max_exact_requests: int = MAX_EXACT_REQUESTS
) -> Summary:
    # Each of the two is unpacked while the database works on the other. Neither waits with a connection.
    with ThreadPoolExecutor(1) as beside, database.snapshot() as connection:
        activity = load_totals(connection, span)
        groups = {
            name: group for name, group in by_deployment(connection, activity).items() if only in (None, name)
        }
        analysing = beside.submit(_load_analysed, database, groups, span)
        traffic = load_served(
            connection, groups, activity, span, None, max_exact_requests, detail=for_summaries(groups)
        )
        skipped = count_skips(connection, span)
    on_record, coverage, digests, redeploys = analysing.result()
    deployments = []
    for served in traffic:
        deployment, ids = summarize(served, coverage[served.name]), [one.id for one in served.replicas]
        if has_tail(deployment):
            slowest = (
                digests.windows_of(ids)
                if is_digested(deployment, span)
                else _slowest(database, deployment, ids, span)
            )
            deployment = with_tails(deployment, slowest, by_replica(on_record, ids))
        deployments.append(deployment)
    incidents = grouped([finding.incident for _, finding in on_record])
    return Summary(
        deployments=deployments,
        incidents=[incident for incident in incidents if only in (None, incident.deployment)],
        redeploys=redeploys,
        skipped=skipped,
    )


def _load_analysed(database: Database, groups: Mapping[str, Sequence[Replica]], span: Range) -> _Analysed:
    everyone = [replica.id for group in groups.values() for replica in group]
    with database.snapshot() as connection:
        on_record, covered = load_all_findings(connection, span), load_coverage(connection, everyone, span)
        coverage = {name: Coverage.of(group, covered) for name, group in groups.items()}
        digested = [one.id for name in groups if _is_long(coverage[name], span) for one in groups[name]]
        digests = Digests(connection, digested, span)
        return _Analysed(on_record, coverage, digests, load_redeploys(connection, everyone, span))


def by_replica(
    on_record: Sequence[tuple[int, Finding]], replica_ids: Sequence[int]
) -> dict[int, list[Finding]]:
    return {key: [finding for own, finding in on_record if own == key] for key in replica_ids}


def side(database: Database, deployment: str, period: str, now_us: int) -> Evidence:
    with database.snapshot() as connection:
        span = range_named(period or "7d", load_history(connection).zone, now_us)
        activity = load_activity(connection, span)
        groups = by_deployment(connection, activity)
        name = f"{deployment}, {period}" if period else deployment
        found = load_served(connection, {name: groups.get(deployment, [])}, activity, span)
    if not found:
        others = ", ".join([name for name in groups if name != deployment][:10])
        known = f"; these have some: {others}" if others else ""
        raise NotFoundError(
            f"{clean_name(deployment)!r} has no requests in {period or 'the last 7 days'}{known}"
        )
    return evidence_of(found[0])


def incident_by_id(connection: sa.Connection, incident_id: int) -> tuple[int, Finding]:
    """With its replica's id."""
    if not (found := load_finding(connection, incident_id)):
        raise NotFoundError(f"there is no incident {incident_id}; later data may have withdrawn or merged it")
    replica_id, finding = found
    together = grouped(
        [other.incident for _, other in load_all_findings(connection, finding.seen.widened(1))]
    )
    return replica_id, finding._replace(incident=next(one for one in together if one.id == incident_id))


def is_digested(deployment: DeploymentSummary, span: Range) -> bool:
    """Whether its tail is explained from each hour's digest, which says little of a part of the hour."""
    is_coarse = all(one.end - one.start >= timedelta(hours=1) for one in deployment.windows[:1])
    return is_coarse and _is_long(deployment.coverage, span)


def _is_long(coverage: Coverage, span: Range) -> bool:
    return (
        span.length_us >= _DIGESTED_FROM_US and coverage.decoding_seconds > _MAX_TAIL_WINDOWS * WINDOW_SECONDS
    )


def _slowest(
    database: Database, deployment: DeploymentSummary, replica_ids: list[int], span: Range
) -> pd.DataFrame:
    """A long range has too many windows to read, so only its tail and a sample of the rest are."""
    every = max(deployment.coverage.decoding_seconds // WINDOW_SECONDS // _MAX_TAIL_WINDOWS, 1)
    least_seconds = deployment.tpot_seconds.p99 if deployment.tpot_seconds else math.inf
    with database.snapshot() as connection:
        return load_slowest(connection, replica_ids, span, least_seconds, every)


def catalog(database: Database, analysed_until_us: int) -> Catalog:
    with database.snapshot() as connection:
        deployments = known_deployments(connection)
    return Catalog(
        now=to_datetime(now_us()), analysed_until=to_datetime(analysed_until_us), deployments=deployments
    )


def known_deployments(connection: sa.Connection) -> list[KnownDeployment]:
    activity, found = load_activity(connection, PLAUSIBLE), []
    for name, replicas in by_deployment(connection, activity).items():
        _, first_us, last_us = total_of(activity[replica.id] for replica in replicas)
        found.append(
            KnownDeployment(
                name=name,
                simulated=any(replica.simulated for replica in replicas),
                first_request=to_datetime(first_us),
                last_request=to_datetime(last_us),
            )
        )
    return found
