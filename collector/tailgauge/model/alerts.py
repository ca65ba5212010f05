"""Alerts, the messages that tell of them, and what became of those."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from tailgauge.model.names import MAX_NAME_CHARACTERS, clean_name, clean_text
from tailgauge.model.sla_report import IssuedReport
from tailgauge.model.times import HOUR_US
from tailgauge_agent.errors import TailgaugeError

# What routes and silences can match. An alert has those that apply to it.
LABELS = ("alertname", "severity", "deployment", "model", "tenant", "objective", "node", "simulated")

# A sender that no agent watches may have a clock that runs ahead, so alerts also look this far forward.
MAX_CLOCK_LEAD_US = HOUR_US
MAX_CLOCK_LAG_US = HOUR_US  # Or behind, and alerts then look further back by as much.

_LONGEST_SILENCE_DAYS = 366


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"
    NOTICE = "notice"

    @property
    def rank(self) -> int:
        return -list(Severity).index(self)


class AlertName(StrEnum):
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
    CONFIG_ERROR = "config_error"
    WEEKLY_REPORT = "weekly_report"  # Not an alert, but it is routed like one.
    TRIAL = "trial"


OBJECTIVE_ALERTS = (AlertName.FAST_BURN, AlertName.SLOW_BURN, AlertName.TAIL_RATIO)


class Story(BaseModel):
    title: str
    observed: str
    expected: str
    cause: str | None = None
    evidence: list[str] = []
    next_step: str
    link: str | None = None
    incidents: list[int] = []
    simulated: bool = False


class Alert(Story):
    id: str
    name: AlertName
    severity: Severity
    labels: dict[str, str]  # They stay as they were when it fired.
    started_at: datetime
    resolved_at: datetime | None = None
    resolution: str | None = None  # Why it ended, which is not always that all is well.
    silenced_by: str | None = None  # A silence, a maintenance window, or another alert for the same outage.


class Announcement(IssuedReport):
    revision_note: str | None
    link: str | None


class Event(StrEnum):
    FIRING = "alert.firing"
    UPDATED = "alert.updated"  # The cause or culprit that was told has changed.
    RESOLVED = "alert.resolved"
    REPORT = "report.issued"


class Message(BaseModel):
    """One delivery's content: a group of alerts, or a report."""

    id: str  # The same on every try.
    event: Event
    at: datetime
    alerts: list[Alert] = []
    report: Announcement | None = None

    @property
    def title(self) -> str:
        if report := self.report:
            whose = f" for {report.tenant}" if report.tenant else ""
            label = "[simulated] " * report.simulated
            return f"{label}Report of {report.week}{whose}, revision {report.revision}"
        return self.alerts[0].title + (f", and {len(self.alerts) - 1} more" if len(self.alerts) > 1 else "")


class Attempt(BaseModel):
    outcome: Literal["delivered", "retry", "failed"]
    detail: str  # It never holds a secret.
    retry_after_seconds: float | None = None


class Delivery(BaseModel):
    id: str
    destination: str
    event: Event
    title: str
    alerts: list[str]
    state: Literal["pending", "delivered", "failed"]
    attempts: int
    detail: str | None
    created_at: datetime
    last_attempt_at: datetime | None
    next_attempt_at: datetime | None


class Deliveries(BaseModel):
    deliveries: list[Delivery]


class NewSilence(BaseModel):
    match: dict[str, str] = Field(min_length=1)
    end: AwareDatetime
    comment: str = Field("", max_length=MAX_NAME_CHARACTERS)


class Silence(NewSilence):
    id: int
    start: datetime


class SilenceRequest(NewSilence):
    allow_unknown: bool = False  # It may name a deployment, node, model or tenant that is yet to be seen.


class SilencePreview(BaseModel):
    match: dict[str, str]
    alert_names: list[AlertName]  # The kinds of alert that it can hold back.
    # The alerts that are firing now.
    covered: list[Alert]
    partly_covered: list[Alert]  # They also hurt something that it does not match, so they are still sent.
    uncovered: list[Alert]
    warnings: list[str] = []  # What `allow_unknown` let pass.


def clean_silence(silence: NewSilence, now: datetime) -> NewSilence:
    """Returns the silence as it is stored, and raises `TailgaugeError` if its end is out of range."""
    if not now < silence.end <= now + timedelta(days=_LONGEST_SILENCE_DAYS):
        raise TailgaugeError(f"a silence must end in the future, within {_LONGEST_SILENCE_DAYS} days")
    match = {clean_name(label): clean_name(value) for label, value in silence.match.items()}
    return NewSilence(match=match, end=silence.end, comment=clean_text(silence.comment))


class Alerts(BaseModel):
    checked_at: datetime | None  # If this is old, an empty list means nothing.
    destinations: list[str]
    problems: list[str]  # Of tailgauge itself, or of its config.
    alerts: list[Alert]
    silences: list[Silence]


class Trial(BaseModel):
    destination: str | None = None  # None is all.
