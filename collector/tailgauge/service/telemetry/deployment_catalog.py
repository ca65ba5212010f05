"""Lists the deployments that have stored requests or metrics, so that a user can choose among them."""

import sqlalchemy as sa

from tailgauge.model.latency.summary import DeploymentCatalog, KnownDeployment
from tailgauge.model.times import PLAUSIBLE_TIMES, to_datetime
from tailgauge.service.clock import get_now_us
from tailgauge.service.latency.deployment_traffic import load_replicas_by_deployment
from tailgauge.store.db.database import Database
from tailgauge.store.latency.engine_queries import load_untraced_periods
from tailgauge.store.telemetry.rollups import load_activity


def load_catalog(database: Database, analyzed_until_us: int) -> DeploymentCatalog:
    """Lists the known deployments, with the collector's time and how far its analysis has come."""
    with database.snapshot() as connection:
        deployments = load_known_deployments(connection)
    return DeploymentCatalog(
        now=to_datetime(get_now_us()), analysed_until=to_datetime(analyzed_until_us), deployments=deployments
    )


def load_known_deployments(connection: sa.Connection) -> list[KnownDeployment]:
    """Lists every deployment that has roll-ups, by name, with the times of its first and last request."""
    activity_by_replica = load_activity(connection, PLAUSIBLE_TIMES)
    untraced_periods = load_untraced_periods(connection)
    deployments = []
    for name, replicas in load_replicas_by_deployment(
        connection, {*activity_by_replica, *untraced_periods}
    ).items():
        spans = [activity_by_replica[replica.id] for replica in replicas if replica.id in activity_by_replica]
        periods = [untraced_periods[replica.id] for replica in replicas if replica.id in untraced_periods]
        ends_us = [
            end_us for activity in spans for end_us in (activity.first_end_unix_us, activity.last_end_unix_us)
        ]
        ends_us += [end_us for first_us, last_us in periods if last_us for end_us in (first_us, last_us)]
        ends_us = ends_us or [min(first_us for first_us, _ in periods)]  # Its engines have always been idle.
        deployments.append(
            KnownDeployment(
                name=name,
                simulated=any(replica.simulated for replica in replicas),
                first_request=to_datetime(min(ends_us)),
                last_request=to_datetime(max(ends_us)),
                has_spans=bool(spans),
            )
        )
    return deployments
