"""Loads the set-up page's checklist."""

from collections.abc import Iterable

from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.analysis.pages.fleet import SILENT_AFTER
from tailgauge.analysis.pages.setup import (
    CHECKED_PERIOD_US,
    DeploymentSetupData,
    FleetSetupData,
    build_setup_page,
)
from tailgauge.model.config import CollectorConfig
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.pages.setup import SetupPage
from tailgauge.model.telemetry.samples import SeriesInfo
from tailgauge.model.times import MINUTE_US, TimeRange, to_datetime
from tailgauge.readers.otlp.losses import LOST_IN_TRANSIT
from tailgauge.service.latency.deployment_traffic import (
    load_deployment_traffic,
    load_engine_traffic,
    load_replicas_by_deployment,
)
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.store.db.database import Database
from tailgauge.store.diagnosis.window_rollups import load_coverage, load_levels_by_replica
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.series import load_hardware_series
from tailgauge.store.telemetry.skips import count_skips
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN


def load_setup_page(database: Database, config: CollectorConfig, now_us: int) -> SetupPage:
    """Loads what has arrived in the last minutes, and checks the set-up against it."""
    time_range = TimeRange(now_us - CHECKED_PERIOD_US, now_us + 1).align_outward(MINUTE_US)
    with database.snapshot() as connection:
        activity = load_activity(connection, time_range)
        # The checklist needs only totals, so roll-ups in a single window will do.
        all_traffic = load_deployment_traffic(
            connection,
            load_replicas_by_deployment(connection, activity),
            activity,
            time_range,
            max_exact_requests=0,
            max_windows=1,
            engines_by_name=load_engine_traffic(connection, time_range, max_windows=1),
        )
        replica_ids = [replica.id for traffic in all_traffic for replica in traffic.all_replicas]
        coverage_by_replica = load_coverage(connection, replica_ids, time_range)
        window_means = load_levels_by_replica(connection, replica_ids, time_range, WINDOW_US)
        hardware_series = load_hardware_series(connection, time_range)
        prometheus_sources = load_source_statuses(connection, config, now_us)
        skipped_spans = count_skips(connection, time_range)
        cohorts = DatabaseSliSource(connection).load_cohort_totals(time_range, None)

    deployments = []
    for traffic in all_traffic:
        replicas = traffic.all_replicas
        diagnosed_replicas = [
            replica
            for replica in replicas
            if choose_diagnosis_depth(replica, replicas) is DiagnosisDepth.FULL
            and (replica.id not in activity or activity[replica.id].last_end_unix_us >= time_range.start_us)
        ]
        coverage = DiagnosisCoverage.sum_for_replicas(replicas, coverage_by_replica)
        summary = summarize_deployment(traffic, coverage, 1)
        deployments.append(DeploymentSetupData(summary, diagnosed_replicas, window_means, traffic.engines))
    fleet = FleetSetupData(
        deployments,
        prometheus_sources,
        _find_agents(hardware_series, now_us),
        skipped_spans,
        has_lost_spans=LOST_IN_TRANSIT in skipped_spans,
        cohorts=cohorts,
    )
    return build_setup_page(fleet, config)


def _find_agents(hardware_series: Iterable[SeriesInfo], now_us: int) -> dict[str, bool]:
    """Returns each node on which an agent took these series, and whether it still does."""
    is_reporting_by_node: dict[str, bool] = {}
    for series in hardware_series:
        if series.labels.get(ORIGIN_LABEL) != PROMETHEUS_ORIGIN:
            is_recent = to_datetime(now_us) - to_datetime(series.last_unix_us) <= SILENT_AFTER
            is_reporting_by_node[series.key.node] = is_recent or is_reporting_by_node.get(
                series.key.node, False
            )
    return is_reporting_by_node
