"""The fleet page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.alerts import Alert
from tailgauge.model.baselines import Redeploy
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident
from tailgauge.model.standings import Standing
from tailgauge.model.summary import DeploymentSummary, KnownDeployment

MOST_INCIDENTS_LISTED = 200


class FleetRow(BaseModel):
    known: KnownDeployment
    summary: DeploymentSummary | None  # None if no request ended in the range.
    silent: bool  # None ended in the range's last minutes.
    failing_ratio: float | None  # Of its latest requests, if many failed.
    open_incidents: list[Incident]
    past_incidents: dict[Cause, int]
    tightest: Standing | None  # Of the objectives that cover it.
    tail_standing: Standing | None  # The tail-ratio objective over its own period, as on the SLA page.
    last_sample: datetime | None  # Of the node that has been quiet longest.
    quiet_node: str | None  # That node, if it is overdue.


class FleetPage(BaseModel):
    headline: str
    details: str
    open_incidents: list[Incident]  # The gravest first.
    open_elsewhere: int  # Open now, and left out by the range or the search.
    other_alerts: list[Alert]  # Those that fire, and tell of none of these.
    rows: list[FleetRow]  # The worst first.
    past_incidents: list[Incident]  # The latest.
    past_count: int
    regressions: list[Redeploy]
    budgets_as_of: datetime | None
