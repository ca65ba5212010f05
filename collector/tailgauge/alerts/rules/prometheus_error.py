"""The alert rule for a Prometheus that the collector follows and cannot read."""

from tailgauge.alerts.links import DashboardLinks
from tailgauge.model.alerting.alerts import AlertContent, AlertName
from tailgauge.model.alerting.state import AlertCondition, build_alert_key
from tailgauge.model.config import AlertPolicy
from tailgauge.model.prometheus_status import SourceStatus
from tailgauge.model.times import SECOND_US, to_unix_us


def evaluate_source(
    status: SourceStatus, policy: AlertPolicy, links: DashboardLinks, now_us: int
) -> AlertCondition:
    """Returns the condition for one source. It may fail for as long as an agent may be silent."""
    began_us = to_unix_us(status.failing_since) if status.failing_since else now_us
    is_failing = now_us - began_us > policy.agent_silent_after_seconds * SECOND_US
    error = status.error or "no error"
    read_until = f"{status.read_until:%Y-%m-%d %H:%M:%S} UTC" if status.read_until else None
    content = AlertContent(
        title=f"tailgauge gets no engine metrics from the Prometheus {status.name!r}",
        observed=error[0].upper() + error[1:],
        expected=f"Current samples from {status.url}",
        evidence=[f"Read up to {read_until}" if read_until else "Nothing has been read from it yet"],
        next_step="Check that it is up, and check its [[prometheus]] in the config file. Until it works"
        " again, its engines raise no incidents. What it has recorded meanwhile will then be read.",
        link=links.build_page_url("setup"),
    )
    return AlertCondition(
        key=build_alert_key(AlertName.PROMETHEUS_ERROR, status.name),
        name=AlertName.PROMETHEUS_ERROR,
        scopes=[{}],
        content=content,
        began_us=began_us,
        resolution=None if is_failing else "It is being read again.",
    )
