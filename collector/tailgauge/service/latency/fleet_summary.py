"""Builds the latency summary of stored data, with the analysis that `tailgauge analyze` runs on files."""

from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from tailgauge.analysis.diagnosis.incidents.groups import group_incidents
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.model.diagnosis.baselines import Redeploy
from tailgauge.model.diagnosis.incidents import Finding, Incident
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentSummary, DiagnosisCoverage, FleetSummary
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import TimeRange
from tailgauge.service.diagnosis.rollouts import load_rollouts
from tailgauge.service.latency.deployment_traffic import (
    MAX_EXACT_REQUESTS,
    build_summary_detail,
    load_deployment_traffic,
    load_engine_traffic,
    load_replicas_by_deployment,
)
from tailgauge.service.latency.tail_split import add_tail_splits, is_long_range
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.baselines import load_redeploys
from tailgauge.store.diagnosis.incidents import load_all_findings
from tailgauge.store.diagnosis.tail_digests import TailDigests
from tailgauge.store.diagnosis.window_rollups import load_coverage
from tailgauge.store.telemetry.dimensions import find_cohort_ids
from tailgauge.store.telemetry.rollup_queries import (
    RequestFilter,
    load_activity_coarsely,
    load_serving_replica_ids,
)
from tailgauge.store.telemetry.skips import count_skips


class _DiagnosisResults(NamedTuple):
    """What the diagnosis has stored for a time range."""

    findings: list[tuple[int, Finding]]  # Each with its replica's id.
    coverage_by_deployment: dict[str, DiagnosisCoverage]
    tail_digests: TailDigests
    redeploys: list[Redeploy]
    rollouts: list[Rollout]


def load_summary(
    database: Database,
    time_range: TimeRange,
    deployment: str | None = None,
    max_exact_requests: int = MAX_EXACT_REQUESTS,
    *,
    tenant: str | None = None,
    model: str | None = None,
) -> FleetSummary:
    """Summarizes a time range for the whole fleet, or only for one deployment, tenant or model."""
    # The traffic and the diagnosis's results are loaded at the same time, so that Python can unpack one while
    # the database works on the other. Neither thread holds a connection while it waits for the other.
    with ThreadPoolExecutor(1) as executor, database.snapshot() as connection:
        activity = load_activity_coarsely(connection, time_range)
        replicas_by_deployment = {
            name: replicas
            for name, replicas in load_replicas_by_deployment(connection, activity).items()
            if deployment in (None, name)
        }
        cohort_ids = find_cohort_ids(connection, model, tenant)
        serving_ids = None  # The replicas that served the tenant or model, if one was given.
        if cohort_ids is not None:
            cohort_filter = RequestFilter(list(activity), cohort_ids)
            serving_ids = load_serving_replica_ids(connection, cohort_filter, time_range)
            replicas_by_deployment = {
                name: replicas
                for name, replicas in replicas_by_deployment.items()
                if any(replica.id in serving_ids for replica in replicas)
            }
        engines_by_name = {}
        if tenant is None:  # An engine's metrics know no tenants.
            engines_by_name = load_engine_traffic(
                connection, time_range, lambda replica: deployment in (None, replica.deployment), model
            )
        all_replicas = dict(replicas_by_deployment)
        for name, engines in engines_by_name.items():
            all_replicas[name] = list(dict.fromkeys([*all_replicas.get(name, []), *engines.replicas]))
            if serving_ids is not None:
                serving_ids |= {replica.id for replica in engines.replicas}
        diagnosis_future = executor.submit(_load_diagnosis_results, database, all_replicas, time_range)
        all_traffic = load_deployment_traffic(
            connection,
            replicas_by_deployment,
            activity,
            time_range,
            cohort_ids,
            max_exact_requests,
            detail=build_summary_detail(replicas_by_deployment),
            engines_by_name=engines_by_name,
        )
        skipped = count_skips(connection, time_range)
    diagnosis = diagnosis_future.result()

    summaries = [
        summarize_deployment(traffic, diagnosis.coverage_by_deployment[traffic.name])
        for traffic in all_traffic
    ]
    incidents = group_incidents([finding.incident for _, finding in diagnosis.findings])
    if serving_ids is None:
        # A tail can be split only for all requests, because the diagnosis's windows mix tenants and models.
        summaries = _add_all_tail_splits(database, summaries, all_traffic, time_range, diagnosis)
    else:
        incidents = _select_affecting_incidents(incidents, diagnosis.findings, serving_ids, tenant, model)
    return FleetSummary(
        deployments=summaries,
        incidents=[incident for incident in incidents if deployment in (None, incident.deployment)],
        rollouts=diagnosis.rollouts,
        redeploys=diagnosis.redeploys,
        skipped=skipped,
    )


def _load_diagnosis_results(
    database: Database, replicas_by_deployment: Mapping[str, Sequence[Replica]], time_range: TimeRange
) -> _DiagnosisResults:
    replica_ids = [replica.id for replicas in replicas_by_deployment.values() for replica in replicas]
    with database.snapshot() as connection:
        findings = load_all_findings(connection, time_range)
        coverage_by_replica = load_coverage(connection, replica_ids, time_range)
        coverage_by_deployment = {}
        ids_needing_digests = []
        for name, replicas in replicas_by_deployment.items():
            coverage = DiagnosisCoverage.sum_for_replicas(replicas, coverage_by_replica)
            coverage_by_deployment[name] = coverage
            if is_long_range(coverage, time_range):
                ids_needing_digests += [replica.id for replica in replicas]
        tail_digests = TailDigests(connection, ids_needing_digests, time_range)
        redeploys = load_redeploys(connection, replica_ids, time_range)
        rollouts = load_rollouts(connection, chain(*replicas_by_deployment.values()), time_range)
    return _DiagnosisResults(findings, coverage_by_deployment, tail_digests, redeploys, rollouts)


def _add_all_tail_splits(
    database: Database,
    summaries: Sequence[DeploymentSummary],
    all_traffic: Sequence[DeploymentTraffic],
    time_range: TimeRange,
    diagnosis: _DiagnosisResults,
) -> list[DeploymentSummary]:
    with database.snapshot() as connection:
        return [
            add_tail_splits(
                connection,
                summary,
                [replica.id for replica in traffic.replicas],
                time_range,
                diagnosis.findings,
                diagnosis.tail_digests,
            )
            for summary, traffic in zip(summaries, all_traffic, strict=True)
        ]


def _select_affecting_incidents(
    incidents: Sequence[Incident],
    findings: Sequence[tuple[int, Finding]],
    serving_replica_ids: Set[int],
    tenant: str | None,
    model: str | None,
) -> list[Incident]:
    """Selects the incidents that affected a tenant's or a model's requests.

    An incident lists its tenants, unless it is an outage in which no request ended. It never lists models.
    For what it does not list, it counts if its replica served the tenant or model.
    """
    ids_on_serving_replicas = {
        finding.incident.id for replica_id, finding in findings if replica_id in serving_replica_ids
    }

    def is_affecting(incident: Incident) -> bool:
        is_on_serving_replica = incident.id in ids_on_serving_replicas
        if tenant is not None and (incident.tenants or incident.requests):
            return tenant in incident.tenants and (model is None or is_on_serving_replica)
        return is_on_serving_replica

    return [incident for incident in incidents if is_affecting(incident)]
