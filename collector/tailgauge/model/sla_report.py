"""The SLA report. Every format is drawn from this alone, and an issued one is stored as its JSON."""

import re
from datetime import date, datetime
from typing import Literal

from pydantic import BaseModel

from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.names import stable_id
from tailgauge.model.requests import Vantage
from tailgauge.model.standings import Credit, SpanCoverage, Standing, Verdict
from tailgauge.model.summary import Percentiles

CREDIT_OPENING = "A service credit of"  # Of a reason that a page with a list of credits leaves out.

Format = Literal["pdf", "html", "xlsx", "csv", "json"]
MEDIA_TYPES: dict[Format, str] = {
    "pdf": "application/pdf",
    "html": "text/html; charset=utf-8",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "csv": "text/csv; charset=utf-8",
    "json": "application/json",
}


class Attainment(BaseModel):
    verdict: Verdict
    total: int
    good: int
    attainment_ratio: float | None
    observed: float | None


class DayAttainment(Attainment):
    day: date


class ReportedObjective(Standing):
    days: list[DayAttainment]  # Those on which this version was in force.
    previous: Attainment | None  # The week before, if this version judged requests in it.


class Traffic(BaseModel):
    """All of a deployment's requests, those in maintenance too. Latencies are of the successful ones."""

    requests: int
    errors: int | None  # None where the source cannot show failures.
    prompt_tokens: int
    output_tokens: int
    ttft_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    token_gap_seconds: Percentiles | None
    e2e_seconds: Percentiles | None


class DayTraffic(Traffic):
    day: date


class Consumption(BaseModel):
    """In the minutes when the deployment's GPUs were read, idle ones too. None is unknown or unpriced."""

    metered_ratio: float | None  # The share of output tokens that fell in those minutes.
    energy_kwh: float | None
    gpu_hours: float | None
    cost: float | None
    kwh_per_million_tokens: float | None  # Output tokens.
    cost_per_million_tokens: float | None


class ReportedDeployment(BaseModel):
    name: str
    simulated: bool
    measured_at: Vantage | None
    traffic: Traffic
    previous: Traffic | None
    days: list[DayTraffic]  # Every day, also those without requests.
    coverage: SpanCoverage
    requests_without_tenant: int | None = None  # A tenant's report leaves it out.
    consumption: Consumption


class ReportedIncident(BaseModel):
    id: int
    deployment: str
    simulated: bool
    start: datetime  # Cut to the report's range.
    end: datetime
    cause: Cause
    responsible: Responsible
    slowdown: float | None
    in_maintenance: bool
    # A tenant's report leaves these out, as they may tell of others.
    replica: str | None
    requests: int | None
    summary: str | None


class IncidentTotal(BaseModel):
    key: str  # A `Cause` or a `Responsible`.
    label: str
    incidents: int
    seconds: float  # In which at least one was open.
    previous_incidents: int | None


class Exclusion(BaseModel):
    reason: str
    deployment: str | None  # None is all.
    start: datetime
    end: datetime
    requests: int
    declared_afterwards: bool


class UnmonitoredPeriod(BaseModel):
    deployment: str
    start: datetime
    end: datetime
    seconds: float
    before_monitoring: bool  # The deployment's first span from where it is measured came only after it.


class Definition(BaseModel):
    term: str
    meaning: str


class Report(BaseModel):
    version: Literal[1] = 1
    issuer: str | None
    tenant: str | None  # None is the fleet.
    week: str | None  # Such as 2026-W51. None is another range.
    zone: str
    start: datetime  # All times are in `zone`.
    end: datetime
    previous_start: datetime  # Of the week or range that it is compared with, which ends at `start`.
    made_at: datetime
    revision: int | None  # From 1. None is a preview, which may change.
    revision_note: str | None
    preview_id: str | None = None  # Of a preview that the collector keeps, so that it can be asked for again.
    simulated: bool

    verdict: Verdict
    headline: str
    reasons: list[str]  # Why it is met or not.
    caveats: list[str]  # What limits that, and what is flagged besides.

    objectives: list[ReportedObjective]  # Contractual ones first.
    deployments: list[ReportedDeployment]
    incidents: list[ReportedIncident]
    incidents_by_cause: list[IncidentTotal]
    incidents_by_responsible: list[IncidentTotal]
    exclusions: list[Exclusion]
    unmonitored: list[UnmonitoredPeriod] | None = (
        None  # None in a report from a release that did not list them.
    )
    # For each contractual objective that has tiers. The fleet's report adds those owed to single tenants.
    credits: list[Credit]
    currency: str | None  # None without prices.
    definitions: list[Definition]


def file_name(report: Report, kind: Format) -> str:
    """Safe in a header and on any disk. Tenants whose names differ only in other letters still differ."""
    tenant = re.sub(r"[^A-Za-z0-9_]+", "-", report.tenant or "").strip("-")[:40]
    digest = f"{stable_id(report.tenant) % 2**32:08x}" if tenant != (report.tenant or "") else ""
    when = report.week or f"{report.start:%Y%m%dT%H%M}-{report.end:%Y%m%dT%H%M}"
    state = f"r{report.revision}" if report.revision else "preview"
    return "-".join(filter(None, ["sla", tenant, digest, when, state])) + f".{kind}"


class IssuedReport(BaseModel):
    week: str
    tenant: str | None
    revision: int
    made_at: datetime
    verdict: Verdict
    headline: str
    simulated: bool


class IssuedReports(BaseModel):
    reports: list[IssuedReport]


class ReportChoices(BaseModel):
    weeks: list[str]  # From this one back to the first with data.
    tenants: list[str]


class Reissue(BaseModel):
    week: str
    tenant: str | None = None
