"""Alerts, silences, the messages that are sent about alerts, and the log of their delivery.

These models are the JSON of the API and of webhooks, and alerts and messages are stored as JSON too, so
their fields cannot be renamed.
"""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from tailgauge.model.diagnosis.incidents import CauseShare, Stalls, Symptom
from tailgauge.model.names import MAX_NAME_CHARACTERS, clean_name, clean_text
from tailgauge.model.sla import IssuedReport
from tailgauge.model.times import HOUR_US
from tailgauge_agent.shared.errors import TailgaugeError

# The labels that routes and silences can match. An alert has only those that apply to it.
ALERT_LABELS = ("alertname", "severity", "deployment", "model", "tenant", "objective", "node", "simulated")
# The labels that every alert has.
COMMON_LABELS = ("alertname", "severity", "simulated")

# Nothing corrects the clock of a sender that has no agent. Alerts look this far into the future for data
# from a clock that is ahead, and up to this much further into the past for one that is behind.
MAX_CLOCK_LEAD_US = HOUR_US
MAX_CLOCK_LAG_US = HOUR_US

# A title starts with this if what it reports is based on simulated data.
SIMULATED_PREFIX = "[simulated] "

_MAX_SILENCE_DAYS = 366

# "retry" means that a later attempt may succeed, and "failed" that none will.
DeliveryOutcome = Literal["delivered", "retry", "failed"]


class Severity(StrEnum):
    """How urgent an alert is. The members are in order, from the most urgent down."""

    CRITICAL = "critical"
    WARNING = "warning"
    NOTICE = "notice"

    @property
    def rank(self) -> int:
        """A number for comparing severities, which is higher for a more urgent one."""
        return -list(Severity).index(self)

    @property
    def when_minor(self) -> "Severity":
        """What an alert of this severity gets while the harm is too small to wake somebody."""
        return Severity.WARNING if self is Severity.CRITICAL else self


class AlertName(StrEnum):
    """The values of the `alertname` label. Each needs a section in docs/runbooks/alerts.md."""

    FAST_BURN = "fast_burn"
    SLOW_BURN = "slow_burn"
    TAIL_RATIO = "tail_ratio"
    NEIGHBOR = "neighbor"
    SUSPECTED_CONTENTION = "suspected_contention"
    HARDWARE = "hardware"
    ENGINE_STALL = "engine_stall"
    REQUEST_FAILURES = "request_failures"
    OTHER_INCIDENT = "other_incident"
    SILENT_AGENT = "silent_agent"
    SILENT_DEPLOYMENT = "silent_deployment"
    PROMETHEUS_ERROR = "prometheus_error"
    CONFIG_ERROR = "config_error"
    WEEKLY_REPORT = "weekly_report"  # A report's announcement is not an alert, but it is routed like one.
    TRIAL = "trial"  # What `tailgauge alerts test` sends.


# The alerts that come from evaluating an objective.
OBJECTIVE_ALERTS = (AlertName.FAST_BURN, AlertName.SLOW_BURN, AlertName.TAIL_RATIO)
# The alerts whose severity is lower while the harm is minor.
GRADED_ALERTS = (
    AlertName.NEIGHBOR,
    AlertName.SUSPECTED_CONTENTION,
    AlertName.HARDWARE,
    AlertName.OTHER_INCIDENT,
)


class AlertContent(BaseModel):
    """What an alert says to its reader. Unlike the labels, this is updated while the alert fires."""

    title: str
    observed: str
    expected: str
    cause: str | None = None  # A sentence, or None if no cause is established.
    evidence: list[str] = []
    next_step: str
    link: str | None = None  # The dashboard page that shows the problem.
    incidents: list[int] = []  # The ids of related incidents, the most relevant first.
    simulated: bool = False
    # Only the alert for an incident has these three. They are those of its first incident.
    symptom: Symptom | None = None
    stalls: Stalls | None = None
    causes: list[CauseShare] = []


class Alert(AlertContent):
    """One alert, from when it fires until it resolves."""

    id: str
    name: AlertName
    severity: Severity
    labels: dict[str, str]  # They stay as they were when the alert fired.
    started_at: datetime
    resolved_at: datetime | None = None
    resolution: str | None = None  # Why it ended, which is not always a recovery.
    silenced_by: str | None = None  # A silence, a maintenance window, or another alert for the same outage.
    # The heading of its section in docs/runbooks: the cause if it is about an incident, or else its name.
    runbook: str = Field(default_factory=lambda fields: str(fields.get("name")))
    # Filled in when the alert is sent or listed, so that it follows the dashboard's current address.
    runbook_url: str | None = None


class ReportAnnouncement(IssuedReport):
    """The news that a weekly SLA report was issued or revised."""

    revision_note: str | None
    link: str | None


class MessageEvent(StrEnum):
    """What a message announces. A webhook carries it as `type`."""

    FIRING = "alert.firing"
    UPDATED = "alert.updated"  # A correction: the cause or culprit that was sent earlier has changed.
    RESOLVED = "alert.resolved"
    REPORT = "report.issued"


class OutboxMessage(BaseModel):
    """One message to one destination. It holds either a group of alerts or a report's announcement."""

    id: str  # The same on every attempt, so that a receiver can drop duplicates.
    event: MessageEvent
    at: datetime  # When the event happened.
    alerts: list[Alert] = []
    report: ReportAnnouncement | None = None

    @property
    def title(self) -> str:
        """One line that identifies the message in the delivery log."""
        report = self.report
        if report:
            prefix = SIMULATED_PREFIX if report.simulated else ""
            for_tenant = f" for {report.tenant}" if report.tenant else ""
            return f"{prefix}Report of {report.week}{for_tenant}, revision {report.revision}"
        first, *others = self.alerts
        return f"{first.title}, and {len(others)} more" if others else first.title


class DeliveryAttempt(BaseModel):
    """The result of trying once to send a message."""

    outcome: DeliveryOutcome
    detail: str  # Such as "HTTP 404: channel_not_found". It never holds a URL or a secret.
    retry_after_seconds: float | None = None  # How long the destination asked us to wait.


class DeliveryRecord(BaseModel):
    """One entry of the delivery log: a message, and how far its delivery has got."""

    id: str
    destination: str
    event: MessageEvent
    title: str
    alerts: list[str]  # The ids of the alerts in the message.
    state: Literal["pending", "delivered", "failed"]
    attempts: int
    detail: str | None  # From the latest attempt.
    created_at: datetime
    last_attempt_at: datetime | None
    next_attempt_at: datetime | None


class DeliveryLog(BaseModel):
    """Entries of the delivery log, the newest first."""

    deliveries: list[DeliveryRecord]


class NewSilence(BaseModel):
    """A silence before it is stored. It suppresses alerts that have all the labels in `match`."""

    match: dict[str, str] = Field(min_length=1)
    end: AwareDatetime
    comment: str = Field("", max_length=MAX_NAME_CHARACTERS)


class Silence(NewSilence):
    """A stored silence."""

    id: int
    start: datetime

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match.items() <= labels.items()


class SilenceRequest(NewSilence):
    """The body of a request to create a silence."""

    allow_unknown: bool = False  # Accept a deployment, node, model or tenant that has not been seen yet.


class SilencePreview(BaseModel):
    """What a silence would do. The three lists of alerts divide those that are firing now."""

    match: dict[str, str]
    alert_names: list[AlertName]  # The kinds of alert that it can suppress.
    covered: list[Alert]
    partly_covered: list[Alert]  # These also affect something that it does not match, so they are still sent.
    uncovered: list[Alert]
    warnings: list[str] = []  # Why the silence would have been rejected without `allow_unknown`.


def clean_silence(silence: NewSilence, now: datetime) -> NewSilence:
    """Returns the silence with its text made safe to store. Raises if its end is past or too far off."""
    if not now < silence.end <= now + timedelta(days=_MAX_SILENCE_DAYS):
        raise TailgaugeError(f"a silence must end in the future, within {_MAX_SILENCE_DAYS} days")
    match = {clean_name(label): clean_name(value) for label, value in silence.match.items()}
    return NewSilence(match=match, end=silence.end, comment=clean_text(silence.comment))


class AlertsOverview(BaseModel):
    """The state of alerting as a whole, as `tailgauge alerts list` shows it."""

    checked_at: datetime | None  # When every check had last run. If it is old, `alerts` is out of date.
    destinations: list[str]
    problems: list[str]  # Sentences on what is wrong with tailgauge itself or with its config.
    alerts: list[Alert]  # The firing ones, the most severe first, and then recently resolved ones.
    silences: list[Silence]


class AlertTestRequest(BaseModel):
    """The body of a request to send a test alert."""

    destination: str | None = None  # None sends it to every destination.
