"""Loads the fleet page."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from itertools import chain

from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.analysis.pages.failures import measure_failing_ratio
from tailgauge.analysis.pages.fleet import FleetData, build_fleet_page
from tailgauge.analysis.pages.latencies import MAX_SPARKLINE_WINDOWS
from tailgauge.analysis.pages.tail_verdicts import align_with_objective
from tailgauge.model.latency.engine_rollups import NO_ENGINES, EngineTraffic
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.pages.fleet import MAX_INCIDENTS_LISTED, FleetPage
from tailgauge.model.slo.status import SloStatuses
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import DAY_US, MINUTE_US, TimeRange, to_datetime
from tailgauge.service.diagnosis.rollouts import load_rollouts
from tailgauge.service.latency.deployment_traffic import (
    load_deployment_traffic,
    load_engine_traffic,
    load_replicas_by_deployment,
)
from tailgauge.service.telemetry.deployment_catalog import load_known_deployments
from tailgauge.store.alerting.alerts import load_alerts
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.incidents import (
    count_ended_incidents,
    load_latest_incidents,
    load_open_incidents,
)
from tailgauge.store.diagnosis.window_rollups import load_coverage
from tailgauge.store.prometheus.sources import load_max_delay_us
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.rollups import ReplicaActivity, load_activity
from tailgauge.store.telemetry.series import load_last_sample_times

# With more requests than this in the range, the percentiles come from roll-ups and not from single requests.
_MAX_EXACT_REQUESTS = 20_000
# A replica whose last request is this much older than its deployment's is taken to have left its node.
_REPLICA_GONE_AFTER_US = 5 * MINUTE_US


def load_fleet_page(
    database: Database, time_range: TimeRange, search: str, slo_statuses: SloStatuses | None, now_us: int
) -> FleetPage:
    """Loads the page for the deployments whose names contain `search`, in any case."""
    end_us = min(time_range.end_us, now_us)
    with database.snapshot() as connection:
        deployments = [
            deployment
            for deployment in load_known_deployments(connection)
            if search.casefold() in deployment.name.casefold()
        ]
        names = {deployment.name for deployment in deployments}
        activity = load_activity(connection, time_range)
        active_replicas = {
            name: replicas
            for name, replicas in load_replicas_by_deployment(connection, activity).items()
            if name in names
        }
        engines_by_name = load_engine_traffic(
            connection,
            time_range,
            lambda replica: replica.deployment in names,
            max_windows=MAX_SPARKLINE_WINDOWS,
            pool_replicas=False,
        )
        all_traffic = load_deployment_traffic(
            connection,
            active_replicas,
            activity,
            time_range,
            max_exact_requests=_MAX_EXACT_REQUESTS,
            max_windows=MAX_SPARKLINE_WINDOWS,
            engines_by_name=engines_by_name,
        )
        all_active = [*active_replicas.values(), *(engines.replicas for engines in engines_by_name.values())]
        active_ids = list({replica.id for replicas in all_active for replica in replicas})
        coverage_by_replica = load_coverage(connection, active_ids, time_range)
        rollouts = load_rollouts(connection, chain(*all_active), time_range)
        # A stalled replica ends no request but can have an incident, so this includes inactive replicas.
        all_ids = [
            replica.id for replica in load_replicas(connection).values() if replica.deployment in names
        ]
        incidents = load_latest_incidents(connection, time_range, all_ids, MAX_INCIDENTS_LISTED)
        ended_incident_counts = count_ended_incidents(connection, time_range)
        total_open_count = sum(map(len, load_open_incidents(connection).values()))
        last_sample_us_by_node = load_last_sample_times(connection, time_range.start_us - DAY_US)
        firing_alerts = [stored_alert.alert for stored_alert in load_alerts(connection)]
        policy = load_policy_history(connection).get_policy_at(end_us)
        prometheus_delay = timedelta(microseconds=load_max_delay_us(connection))

    summaries = {}
    for traffic in all_traffic:
        coverage = DiagnosisCoverage.sum_for_replicas(traffic.all_replicas, coverage_by_replica)
        summary = summarize_deployment(traffic, coverage, MAX_SPARKLINE_WINDOWS)
        summaries[traffic.name] = align_with_objective(summary, policy)
    fleet = FleetData(
        end=to_datetime(end_us),
        deployments=deployments,
        summaries=summaries,
        failing_ratios={traffic.name: measure_failing_ratio(traffic) for traffic in all_traffic},
        last_samples={
            name: _find_last_samples(
                active_replicas.get(name, []),
                engines_by_name.get(name, NO_ENGINES),
                activity,
                last_sample_us_by_node,
                end_us,
            )
            for name in {*active_replicas, *engines_by_name}
        },
        incidents=incidents,
        ended_incident_counts=ended_incident_counts,
        total_open_count=total_open_count,
        rollouts=rollouts,
        slo_statuses=slo_statuses,
        prometheus_delay=prometheus_delay,
        firing_alerts=sorted(firing_alerts, key=lambda alert: -alert.severity.rank),
    )
    return build_fleet_page(fleet)


def _find_last_samples(
    replicas: Sequence[Replica],
    engines: EngineTraffic,
    activity: Mapping[int, ReplicaActivity],
    last_sample_us_by_node: Mapping[str, int],
    end_us: int,
) -> dict[str, datetime]:
    """Returns when each node that still serves a deployment sent its last sample, up to `end_us`."""
    last_requests_us = {replica.id: activity[replica.id].last_end_unix_us for replica in replicas}
    for rollup in engines.untraced:
        last_requests_us[rollup.replica_id] = max(
            last_requests_us.get(rollup.replica_id, 0), rollup.last_end_unix_us
        )
    cutoff_us = min(max(last_requests_us.values(), default=0), end_us) - _REPLICA_GONE_AFTER_US
    return {
        replica.node: to_datetime(min(last_sample_us_by_node[replica.node], end_us))
        for replica in (*replicas, *engines.replicas)
        if replica.node
        and replica.node in last_sample_us_by_node
        and last_requests_us.get(replica.id, 0) > max(cutoff_us, 0)
    }
