"""The data of the fleet page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.alerting.alerts import Alert
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentSummary, KnownDeployment
from tailgauge.model.slo.status import SloStatus

# The most incidents that a page gets in full. Any more are only counted.
MAX_INCIDENTS_LISTED = 200


class FleetRow(BaseModel):
    """One deployment's row in the fleet's table."""

    deployment: KnownDeployment
    summary: DeploymentSummary | None  # None if no request ended in the range.
    is_silent: bool  # It had traffic, but no request ended in the last minutes of the range.
    failing_ratio: float | None  # The share of its latest requests that failed, if that share is high.
    open_incidents: list[Incident]
    ended_incident_counts: dict[Cause, int]
    # Of the objectives that cover it, the one with the least budget left. Contractual ones take precedence.
    tightest_slo: SloStatus | None
    tail_ratio_slo: SloStatus | None  # The tail-ratio objective over its whole period, as on the SLA page.
    last_sample: datetime | None  # The last sample from whichever of its nodes has been quiet longest.
    silent_node: str | None  # That node, if its samples have stopped.


class FleetPage(BaseModel):
    """What is wrong in the fleet, and a row for each deployment."""

    headline: str
    details: str  # Sentences that follow the headline.
    open_incidents: list[Incident]  # The most severe first.
    open_elsewhere_count: int  # Incidents that are open now, but outside the range or the search.
    other_alerts: list[Alert]  # Firing alerts that repeat nothing else on the page.
    rows: list[FleetRow]  # The worst first.
    ended_incidents: list[Incident]  # The latest first. A long list is cut off.
    ended_count: int
    regressions: list[Rollout]  # Rollouts that made a deployment slower, the latest first.
    budgets_as_of: datetime | None  # None while the error budgets are still being computed.
