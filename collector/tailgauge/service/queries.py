"""Answers for the HTTP API, from the store through the same analysis that files get."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.analysis.groups import grouped
from tailgauge.analysis.sides import evidence_of, sum_up_gaps
from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.unmonitored import GapFinder
from tailgauge.analysis.summary import summarize
from tailgauge.model.baselines import Redeploy
from tailgauge.model.calendars import range_named
from tailgauge.model.comparisons import Evidence
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.names import clean_name
from tailgauge.model.requests import BENCHMARK_SOURCES, Replica
from tailgauge.model.summary import (
    Catalog,
    Coverage,
    KnownDeployment,
    Summary,
)
from tailgauge.model.times import MINUTE_US, PLAUSIBLE, Range, to_datetime
from tailgauge.service.ingest import now_us
from tailgauge.service.tails import add_tails, is_long
from tailgauge.service.traffic import MAX_EXACT_REQUESTS, by_deployment, for_summaries, load_served, total_of
from tailgauge.store.baselines import load_redeploys
from tailgauge.store.cohorts import cohorts_of
from tailgauge.store.database import Database
from tailgauge.store.incidents import load_all_findings, load_finding
from tailgauge.store.ledger import StoredLedger
from tailgauge.store.rollup_reads import Whose, load_replicas_serving, load_totals
from tailgauge.store.rollups import load_activity
from tailgauge.store.skips import count_skips
from tailgauge.store.steps import load_coverage
from tailgauge.store.tails import Digests
from tailgauge.store.terms import load_history
from tailgauge_agent.errors import NotFoundError


class _Analysed(NamedTuple):
    on_record: list[tuple[int, Finding]]
    coverage: dict[str, Coverage]  # By deployment.
    digests: Digests
    redeploys: list[Redeploy]


def summary(
    database: Database,
    span: Range,
    only: str | None = None,
    max_exact_requests: int = MAX_EXACT_REQUESTS,
    *,
    tenant: str | None = None,
    model: str | None = None,
) -> Summary:
    """Summarizes a range: of the whole fleet, or of `only` one deployment, one tenant or one model."""
    # Each of the two is unpacked while the database works on the other. Neither waits with a connection.
    with ThreadPoolExecutor(1) as beside, database.snapshot() as connection:
        activity = load_totals(connection, span)
        groups = {
            name: group for name, group in by_deployment(connection, activity).items() if only in (None, name)
        }
        cohort_ids = cohorts_of(connection, model, tenant)
        if cohort_ids is not None:
            serving = load_replicas_serving(connection, Whose(list(activity), cohort_ids), span)
            groups = {
                name: group
                for name, group in groups.items()
                if any(replica.id in serving for replica in group)
            }
        analysing = beside.submit(_load_analysed, database, groups, span)
        traffic = load_served(
            connection, groups, activity, span, cohort_ids, max_exact_requests, detail=for_summaries(groups)
        )
        skipped = count_skips(connection, span)
    on_record, coverage, digests, redeploys = analysing.result()
    deployments = [summarize(served, coverage[served.name]) for served in traffic]
    if cohort_ids is None:  # The windows that explain a tail are of all tenants and models.
        with database.snapshot() as connection:
            deployments = [
                add_tails(
                    connection, deployment, [one.id for one in served.replicas], span, on_record, digests
                )
                for deployment, served in zip(deployments, traffic, strict=True)
            ]
    incidents = grouped([finding.incident for _, finding in on_record])
    if cohort_ids is not None:
        serving_ids = {finding.incident.id for replica_id, finding in on_record if replica_id in serving}
        incidents = [
            incident
            for incident in incidents
            if _affects(incident, incident.id in serving_ids, tenant, model)
        ]
    return Summary(
        deployments=deployments,
        incidents=[incident for incident in incidents if only in (None, incident.deployment)],
        redeploys=redeploys,
        skipped=skipped,
    )


def _affects(incident: Incident, replica_serves_them: bool, tenant: str | None, model: str | None) -> bool:
    """Whether an incident touched a tenant's or a model's requests.

    An incident names no models, and an outage in which no request ended names no tenants.
    It then counts if its replica serves them.
    """
    if tenant is not None and (incident.tenants or incident.requests):
        return tenant in incident.tenants and (model is None or replica_serves_them)
    return replica_serves_them


def _load_analysed(database: Database, groups: Mapping[str, Sequence[Replica]], span: Range) -> _Analysed:
    everyone = [replica.id for group in groups.values() for replica in group]
    with database.snapshot() as connection:
        on_record, covered = load_all_findings(connection, span), load_coverage(connection, everyone, span)
        coverage = {name: Coverage.of(group, covered) for name, group in groups.items()}
        digested = [one.id for name in groups if is_long(coverage[name], span) for one in groups[name]]
        digests = Digests(connection, digested, span)
        return _Analysed(on_record, coverage, digests, load_redeploys(connection, everyone, span))


def side(database: Database, deployment: str, period: str, now_us: int) -> Evidence:
    with database.snapshot() as connection:
        history = load_history(connection)
        span = range_named(period or "7d", history.zone, now_us)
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
        view, _ = found[0].led_by("ttft_seconds")
        unmonitored = {}
        if view.source not in BENCHMARK_SOURCES:
            # The store knows more than the requests do: the period's ends, idle time and maintenance.
            past = span.cut_to(Range(PLAUSIBLE.start_us, now_us)).inner(MINUTE_US)
            finder = GapFinder(Books(StoredLedger(connection), history, past))
            began_us = finder.lifetimes.get(deployment, past).start_us
            lived = past.cut_to(Range(began_us, past.end_us))
            gaps = [gap.time_range for gap in finder.gaps(deployment, view, lived)]
            unmonitored = {"unmonitored": sum_up_gaps(gaps, lived)}
    return evidence_of(found[0]).model_copy(update=unmonitored)


def incident_by_id(connection: sa.Connection, incident_id: int) -> tuple[int, Finding]:
    """With its replica's id."""
    if not (found := load_finding(connection, incident_id)):
        raise NotFoundError(f"there is no incident {incident_id}; later data may have withdrawn or merged it")
    replica_id, finding = found
    together = grouped(
        [other.incident for _, other in load_all_findings(connection, finding.seen.widened(1))]
    )
    return replica_id, finding._replace(incident=next(one for one in together if one.id == incident_id))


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
