"""The data of a service level agreement (SLA) report. Start with `SlaReport`.

Every file format is rendered from `SlaReport` alone. An issued report is stored as its JSON and must still
load years later, so field names must not change, and a new field needs a default.
"""

import re
from datetime import date, datetime
from typing import Literal, Self

from pydantic import BaseModel, model_validator

from tailgauge.model.diagnosis.causes import Cause, ResponsibleParty
from tailgauge.model.diagnosis.incidents import Stalls, Symptom
from tailgauge.model.latency.summary import Latency, LatencyBounds, Percentiles
from tailgauge.model.names import make_stable_id
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import ObservedBounds, ServiceCredit, SloStatus, SpanCoverage, Verdict
from tailgauge.model.telemetry.replicas import Vantage

# The reasons that are about credits start with this. A page that lists the credits itself leaves them out.
CREDIT_REASON_PREFIX = "A service credit of"

ReportFormat = Literal["pdf", "html", "xlsx", "csv", "json"]
REPORT_MEDIA_TYPES: dict[ReportFormat, str] = {
    "pdf": "application/pdf",
    "html": "text/html; charset=utf-8",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv; charset=utf-8",
    "json": "application/json",
}

_MAX_FILE_NAME_TENANT_CHARACTERS = 40


class Attainment(BaseModel):
    """The main figures of an `SloStatus`, for one day or for the range before the report's."""

    verdict: Verdict
    total: int
    good: int
    attainment_ratio: float | None
    observed: float | None
    undecided: int = 0
    attainment_bounds: tuple[float, float] | None = None
    observed_bounds: ObservedBounds | None = None

    @property
    def bad(self) -> int:
        """Those that are surely bad."""
        return self.total - self.good - self.undecided


class DayAttainment(Attainment):
    """An objective's attainment on one day."""

    day: date


class ReportedObjective(SloStatus):
    """An objective's status over the report's range, with its days and the range before for comparison."""

    days: list[DayAttainment]  # Only the days on which this version was in force.
    previous: Attainment | None  # None if this version evaluated no requests in the range before.


class TrafficSummary(BaseModel):
    """The totals of a deployment's requests, including those during maintenance.

    The latencies are those of the successful requests. Percentiles are always those of spans.
    """

    requests: int
    errors: int | None  # None if the source of the spans cannot show failures.
    prompt_tokens: int
    output_tokens: int
    ttft_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    token_gap_seconds: Percentiles | None
    e2e_seconds: Percentiles | None
    untraced_requests: int = 0  # Those of the requests that only the engines' metrics counted.
    bounds: LatencyBounds = LatencyBounds()

    def get_latency(self, metric: LatencyMetric) -> Latency | None:
        """Returns a latency of all the requests, which is bounded if not all of it comes from spans."""
        latency: Latency | None = getattr(self.bounds, metric.column) or getattr(self, metric.column)
        return latency


class DayTraffic(TrafficSummary):
    """A deployment's traffic on one day."""

    day: date


class Consumption(BaseModel):
    """The energy and cost of a deployment's GPUs. None means that it is unknown or has no price.

    It covers the minutes in which an agent read the GPUs, including idle ones. Tokens are output tokens.
    """

    metered_ratio: float | None  # The share of all output tokens that fell in those minutes.
    energy_kwh: float | None
    gpu_hours: float | None
    cost: float | None
    kwh_per_million_tokens: float | None
    cost_per_million_tokens: float | None


class ReportedDeployment(BaseModel):
    """What one deployment served, how much of that was recorded, and what it consumed."""

    name: str
    simulated: bool
    measured_at: Vantage | None
    traffic: TrafficSummary
    previous: TrafficSummary | None  # Its traffic in the range before.
    days: list[DayTraffic]  # Every day, including those without requests.
    coverage: SpanCoverage
    requests_without_tenant: int | None = None  # None in a tenant's report.
    consumption: Consumption


class ReportedCause(BaseModel):
    """One cause of an incident. Its culprit is left out, because tenants read reports."""

    cause: Cause
    share: float  # Of the time that the load does not explain, from 0 to 1.
    responsible: ResponsibleParty


class ReportedIncident(BaseModel):
    """An incident, cut to the report's range."""

    id: int
    deployment: str
    simulated: bool
    start: datetime
    end: datetime
    cause: Cause
    responsible: ResponsibleParty
    slowdown: float | None
    in_maintenance: bool  # All of it lies within maintenance.
    # These three are None in a tenant's report, because they may reveal other tenants.
    replica: str | None
    requests: int | None
    summary: str | None
    symptom: Symptom | None = None  # None in a report that an older release issued.
    stalls: Stalls | None = None  # Set if the symptom is jitter.
    causes: list[ReportedCause] = []  # The largest first. `cause` and `responsible` are those of the first.

    @model_validator(mode="after")
    def _fill_in_causes(self) -> Self:
        """Gives the incident of an older report its one cause as a list."""
        if not self.causes:
            self.causes = [ReportedCause(cause=self.cause, share=1, responsible=self.responsible)]
        return self


class IncidentTotal(BaseModel):
    """The number and duration of the incidents that share a cause, or a responsible party."""

    key: str  # The value of a `Cause` or of a `ResponsibleParty`.
    label: str
    incidents: int
    seconds: float  # The time in which at least one was open, so overlaps count once.
    previous_incidents: int | None  # None if the range before had no traffic to compare with.


class MaintenanceExclusion(BaseModel):
    """A maintenance window, and the number of requests that it excluded from the objectives."""

    reason: str
    deployment: str | None  # None means all deployments.
    start: datetime
    end: datetime
    requests: int
    declared_afterwards: bool


class UnmonitoredPeriod(BaseModel):
    """A period in which neither spans nor metrics report a request, and nothing showed an idle service."""

    deployment: str
    start: datetime
    end: datetime
    seconds: float
    before_monitoring: bool  # It lies before the first span ever of the view that is evaluated.


class TermDefinition(BaseModel):
    """An entry of the report's glossary."""

    term: str
    meaning: str


class SlaReport(BaseModel):
    """The SLA report of one time range, for the whole fleet or for one tenant."""

    version: Literal[1] = 1  # The version of this JSON format.
    issuer: str | None
    tenant: str | None  # None means the whole fleet.
    week: str | None  # An ISO week such as 2026-W51, or None for any other range.
    zone: str  # All times in the report are in this time zone.
    start: datetime
    end: datetime
    previous_start: datetime  # The report is compared with the range from here to `start`.
    made_at: datetime
    revision: int | None  # It counts from 1. None marks a preview, which is not issued and may change.
    revision_note: str | None  # What this revision changed.
    preview_id: str | None = None  # Set if the collector saved this preview, so that it can be fetched again.
    simulated: bool

    verdict: Verdict
    headline: str
    reasons: list[str]  # Why the objectives were met or not.
    caveats: list[str]  # What limits the verdict, and which other objectives were breached.

    objectives: list[ReportedObjective]  # The contractual ones come first.
    deployments: list[ReportedDeployment]
    incidents: list[ReportedIncident]
    incidents_by_cause: list[IncidentTotal]
    incidents_by_responsible: list[IncidentTotal]
    exclusions: list[MaintenanceExclusion]
    # None in a report that was issued by a release that did not look for unmonitored time.
    unmonitored: list[UnmonitoredPeriod] | None = None
    # One for each objective that has credit tiers. The fleet's report adds those owed to single tenants.
    credits: list[ServiceCredit]
    currency: str | None  # None if the report shows no cost.
    definitions: list[TermDefinition]


def build_report_file_name(report: SlaReport, report_format: ReportFormat) -> str:
    """Returns a name such as "sla-acme-2026-W51-r1.pdf" that is safe in an HTTP header and on any disk.

    If the tenant's name had to be altered for that, a hash is added, so that two tenants never share a name.
    """
    tenant = report.tenant or ""
    safe_tenant = re.sub(r"[^A-Za-z0-9_]+", "-", tenant).strip("-")[:_MAX_FILE_NAME_TENANT_CHARACTERS]
    tenant_hash = f"{make_stable_id(report.tenant) % 2**32:08x}" if safe_tenant != tenant else ""
    period = report.week or f"{report.start:%Y%m%dT%H%M}-{report.end:%Y%m%dT%H%M}"
    edition = f"r{report.revision}" if report.revision else "preview"
    stem = "-".join(filter(None, ["sla", safe_tenant, tenant_hash, period, edition]))
    return f"{stem}.{report_format}"


class IssuedReport(BaseModel):
    """A short entry for one issued revision, as lists and announcements show it."""

    week: str
    tenant: str | None
    revision: int
    made_at: datetime
    verdict: Verdict
    headline: str
    simulated: bool


class IssuedReports(BaseModel):
    """The response of `GET /api/v1/reports`."""

    reports: list[IssuedReport]


class ReportChoices(BaseModel):
    """The weeks and tenants that the dashboard offers reports for."""

    weeks: list[str]  # From the current week back to the first one with data.
    tenants: list[str]


class ReissueRequest(BaseModel):
    """The body of `POST /api/v1/reports`, which issues a new revision of a week's report."""

    week: str
    tenant: str | None = None  # None means the whole fleet.
