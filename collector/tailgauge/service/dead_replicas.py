"""Loads what shows which replicas are failing now, for their health."""

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.dead_replicas import LATEST_REQUESTS, Failing, find_failing
from tailgauge.analysis.failure_incidents import ReplicaFinding
from tailgauge.analysis.health import FRESH_US
from tailgauge.model.alerts import MAX_CLOCK_LEAD_US
from tailgauge.model.causes import Cause
from tailgauge.model.requests import Replica
from tailgauge.model.times import HOUR_US, Range
from tailgauge.service.reanalysis import ABANDONED_US
from tailgauge.service.studies import Fleet
from tailgauge.store.failures import load_latest_requests
from tailgauge.store.incidents import load_all_findings


def load_failing(
    connection: sa.Connection, fleet: Fleet, deployment: str | None, windows: pd.DataFrame, now_us: int
) -> dict[Replica, Failing]:
    """Returns the failing replicas of a deployment, or of all. `windows` are the fleet's latest."""
    # Draining a dead replica ends its incident, which must not send the traffic straight back to it.
    lately = Range(now_us - ABANDONED_US, now_us + MAX_CLOCK_LEAD_US)
    by_deployment: dict[str, list[ReplicaFinding]] = {}
    for replica_id, finding in load_all_findings(connection, lately):
        incident = finding.incident
        if incident.cause is Cause.REQUEST_FAILURES and deployment in (None, incident.deployment):
            by_deployment.setdefault(incident.deployment, []).append((fleet.replicas[replica_id], finding))
    last_hour = Range(now_us - HOUR_US, lately.end_us)
    reporting_ids = set(windows["replica_id"][windows["start_unix_us"] > now_us - FRESH_US])
    failing: dict[Replica, Failing] = {}
    for name, incidents in by_deployment.items():
        latest = {
            replica: load_latest_requests(connection, replica.id, last_hour, LATEST_REQUESTS)
            for replica, lifetime in fleet.lifetimes.items()
            if replica.deployment == name and lifetime.overlaps(last_hour) and fleet.is_current(replica)
        }
        failing |= find_failing(
            incidents, latest, [replica for replica in latest if replica.id in reporting_ids]
        )
    return failing
