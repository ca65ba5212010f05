"""How an objective stands over some range: the verdict, and all that it rests on."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tailgauge.model.objectives import ObjectiveKind
from tailgauge.model.requests import Vantage
from tailgauge.model.units import UNKNOWN, format_number, format_ratio, format_seconds

_FULLY_WATCHED = 0.99

Unit = Literal["seconds", "times", "tokens_per_second", "requests_per_second"]


class Verdict(StrEnum):
    MET = "met"
    BREACHED = "breached"
    TOO_LITTLE_DATA = "too_little_data"

    @property
    def label(self) -> str:
        return self.replace("_", " ")

    @property
    def order(self) -> int:
        """The worst first."""
        return (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET).index(self)


class Subject(NamedTuple):
    """Whose requests are judged together. None is all."""

    deployment: str | None = None
    model: str | None = None
    tenant: str | None = None

    @property
    def label(self) -> str:
        parts = [
            self.deployment,
            self.model and f"model {self.model}",
            self.tenant and f"tenant {self.tenant}",
        ]
        return ", ".join(filter(None, parts)) or "all deployments"


class SpanCoverage(BaseModel):
    """Spans received over the engine's own count, in the minutes for which it has one."""

    ratio: float | None = None
    # A tenant's report leaves both out, as they count others' requests too.
    spans: int | None = None
    finished: int | None = None
    checked_ratio: float | None = None  # The share of all spans that fell in those minutes.
    watched_ratio: float | None = None  # The share of the time that was monitored, outside maintenance.
    unmonitored_seconds: float | None = None
    lost: int | None = None  # Requests whose spans were rejected or lost. A tenant is not told either.

    @property
    def label(self) -> str:
        return "unknown" if self.ratio is None else f"{int(round(self.ratio * 100, 6))}%"

    def with_lost(self, received: int, lost: int) -> "SpanCoverage":
        """Counts lost requests against the ratio, unless the engine's own count shows a greater loss."""
        ratios = [self.ratio, received / (received + lost) if lost else None]
        ratio = min((one for one in ratios if one is not None), default=None)
        return self.model_copy(update={"ratio": ratio, "lost": lost})

    @property
    def watched_label(self) -> str:
        if self.watched_ratio is None:
            return "unknown"
        return "under 1%" if 0 < self.watched_ratio < 0.01 else f"{int(round(self.watched_ratio * 100, 6))}%"

    @property
    def has_holes(self) -> bool:
        return self.watched_ratio is not None and self.watched_ratio < _FULLY_WATCHED


class Budget(BaseModel):
    period: str
    start: datetime  # The period's, or later if this version of the objective began later.
    end: datetime
    total: int
    bad: int
    allowed: float
    left_ratio: float | None  # Below 0 once it is overspent. None without a verdict over the period.
    is_upper_bound: bool = False  # What is missing from the counts could have used up the rest.

    @property
    def label(self) -> str:
        if self.left_ratio is None:
            return "unknown"
        if self.left_ratio < 0:
            return f"{1 - self.left_ratio:,.1f}× spent" if self.left_ratio < -0.05 else "overspent"
        return f"{'at most ' * self.is_upper_bound}{int(round(self.left_ratio * 100, 6))}% left"


class Standing(BaseModel):
    objective: str
    version: int
    kind: ObjectiveKind
    description: str
    contractual: bool
    deployment: str | None
    model: str | None
    tenant: str | None
    simulated: bool
    start: datetime  # The range, cut to when this version was in force.
    end: datetime

    verdict: Verdict
    reason: str
    withheld: bool = False  # For low coverage. The verdict is then `too_little_data`.
    basis: str  # A `Latency`, several joined by "+", or "outcome".
    measured_at: Vantage | None  # None without requests.
    coverage: SpanCoverage

    counted: Literal["requests", "token gaps"]
    total: int
    good: int
    errors: int  # Failed requests. They are among the bad.
    unmeasured: int  # Successful requests that lack the figure. They are not in `total`.
    target_ratio: float
    attainment_ratio: float | None
    attainment_interval: tuple[float, float] | None  # 95%, Clopper-Pearson.

    # The percentile, ratio, speed or goodput of the successful requests, and what it may be.
    observed: float | None = None
    limit: float | None = None
    unit: Unit | None = None
    threshold_seconds: float | None = None  # For a tail ratio: above this a value is bad.
    budget: Budget | None = None

    @property
    def subject(self) -> Subject:
        return Subject(self.deployment, self.model, self.tenant)

    @property
    def verdict_label(self) -> str:
        if self.verdict is Verdict.MET and self.coverage.has_holes:
            return "met in the monitored time"
        return "withheld" if self.withheld else self.verdict.label

    def amount(self, value: float | None) -> str:
        """`observed` or `limit`, in words."""
        if value is None:
            return UNKNOWN
        match self.unit:
            case "seconds":
                return format_seconds(value)
            case "times":
                exact = value == self.limit
                return f"{format_number(value) if exact else format_ratio(value, self.limit or 0)}×"
            case "tokens_per_second":
                return f"{value:,.1f} tokens/s"
        return f"{value:,.{2 if value >= 0.1 else 4}f} requests/s"


def deciding(standings: Sequence[Standing]) -> Sequence[Standing]:
    """As in a report: the contractual ones, if there are any."""
    return [one for one in standings if one.contractual] or standings


class Credit(BaseModel):
    objective: str
    version: int
    subject: str
    tenant: str | None = (
        None  # Whose requests it rests on. None is all, or the tenant that the report is for.
    )
    simulated: bool | None = None  # None in a revision that was issued without it.
    state: Literal["due", "none", "withheld", "provisional"]
    credit_ratio: float | None  # Of the fee. None if it is withheld.
    reason: str

    @property
    def is_owed(self) -> bool:
        return self.state in ("due", "provisional")


class Standings(BaseModel):
    as_of: datetime  # All that had arrived by then is counted.
    objectives: list[Standing]
    credits: list[Credit] = []  # If each period ended as it stands.
    caveats: list[str] = []
