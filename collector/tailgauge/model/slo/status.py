"""The result of evaluating an objective over a time range: its verdict, error budget and service credit.

These models are the JSON of the API and of issued reports, so their field names must not change.
"""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tailgauge.model.slo.objectives import ObjectiveKind
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.units import UNKNOWN, format_attainment, format_number, format_ratio, format_seconds

# If a smaller share of the time was monitored, "met" is shown as "met in the monitored time".
_MIN_FULLY_MONITORED_RATIO = 0.99
# A budget that is overspent by no more than this is shown as "overspent", since "1.0× spent" would mislead.
_MAX_SLIGHT_OVERSPEND_RATIO = 0.05

ObservedUnit = Literal["seconds", "times", "tokens_per_second", "requests_per_second"]
CountedUnit = Literal["requests", "token gaps"]
# The lowest and the highest value that a figure can have. The highest is None if there is no such limit.
ObservedBounds = tuple[float, float | None]
# "due" is final, "provisional" may still change, and "withheld" means that there is too little data to say.
CreditState = Literal["due", "none", "withheld", "provisional"]


def format_whole_percent(ratio: float) -> str:
    """Formats a ratio as a percentage that is rounded down, so that 99.9% never reads as 100%."""
    # The rounding keeps 0.29, which is 28.999...% as a float, at 29%.
    return f"{int(round(ratio * 100, 6))}%"


def format_attainment_or_bounds(
    ratio: float | None, bounds: tuple[float, float] | None, target_ratio: float
) -> str:
    """Formats an attainment, or its bounds if only those are known, as in "98.20 to 99.90%"."""
    if bounds is None:
        return format_attainment(ratio, target_ratio)
    low, high = (format_attainment(bound, target_ratio) for bound in bounds)
    return low if low == high else f"{low.removesuffix('%')} to {high}"


def format_count_bounds(count: int, undecided: int) -> str:
    """Formats a count that some undecided ones may add to, as in "1,200 to 1,250"."""
    return f"{count:,} to {count + undecided:,}" if undecided else f"{count:,}"


class Verdict(StrEnum):
    """Whether an objective was met. Too little data never counts as met."""

    MET = "met"
    BREACHED = "breached"
    TOO_LITTLE_DATA = "too_little_data"

    @property
    def label(self) -> str:
        return self.replace("_", " ")

    @property
    def sort_order(self) -> int:
        """A key that sorts the worst verdict first."""
        return (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET).index(self)


class SloSubject(NamedTuple):
    """The requests that get one verdict together, such as those of one tenant. None means all.

    An objective with a wildcard has one subject for each name that the wildcard matches.
    """

    deployment: str | None = None
    model: str | None = None
    tenant: str | None = None

    @property
    def label(self) -> str:
        """The subject in words, such as "chat, tenant acme"."""
        parts = [
            self.deployment,
            self.model and f"model {self.model}",
            self.tenant and f"tenant {self.tenant}",
        ]
        return ", ".join(filter(None, parts)) or "all deployments"


class SpanCoverage(BaseModel):
    """How complete the data behind a verdict is. None means unknown.

    The spans received are compared with the engine's own count of finished requests, in the minutes for which
    an agent read that count. A tenant is not shown the counts, because they include other tenants' requests.
    """

    # `spans` and `untraced` over `finished`, or less if requests were lost.
    ratio: float | None = None
    spans: int | None = None
    finished: int | None = None
    checked_ratio: float | None = None  # The share of all spans that fell in the minutes with a count.
    watched_ratio: float | None = None  # The share of the time outside maintenance that was monitored.
    unmonitored_seconds: float | None = None
    lost: int | None = None  # The requests whose spans were rejected or lost.
    untraced: int | None = 0  # The requests in time without spans that the engine's metrics stand in for.

    @property
    def label(self) -> str:
        return "unknown" if self.ratio is None else format_whole_percent(self.ratio)

    @property
    def monitored_label(self) -> str:
        if self.watched_ratio is None:
            return "unknown"
        if 0 < self.watched_ratio < 0.01:
            return "under 1%"
        return format_whole_percent(self.watched_ratio)

    @property
    def has_unmonitored_time(self) -> bool:
        """Whether so much time was unmonitored that a verdict should say so."""
        return self.watched_ratio is not None and self.watched_ratio < _MIN_FULLY_MONITORED_RATIO

    def with_lost(self, received: int, lost: int) -> "SpanCoverage":
        """Returns a copy whose ratio allows for lost requests, unless the engine's count is worse still."""
        ratio = self.ratio
        if lost:
            received_ratio = received / (received + lost)
            ratio = received_ratio if ratio is None else min(ratio, received_ratio)
        return self.model_copy(update={"ratio": ratio, "lost": lost})


class ErrorBudget(BaseModel):
    """How many bad requests the target allows in the objective's period, and how many there were."""

    period: str  # In words, such as "rolling 30 days".
    start: datetime  # The start of the period, or of this version of the objective if that is later.
    end: datetime
    total: int
    bad: int
    allowed: float
    # It is negative once overspent, and None if the period has no verdict or only `left_bounds` are known.
    left_ratio: float | None
    is_upper_bound: bool = False  # Missing data could have used up what is left.
    undecided: int = 0  # Those of `total` that may be good or bad. They are not in `bad`.
    # What is left if all of the undecided were bad, and if none was. It is set only if the verdict is known.
    left_bounds: tuple[float, float] | None = None

    @property
    def min_left_ratio(self) -> float | None:
        """What is left, or its lower bound."""
        return self.left_bounds[0] if self.left_bounds else self.left_ratio

    @property
    def label(self) -> str:
        if self.left_bounds:
            return self._describe_bounds(*self.left_bounds)
        if self.left_ratio is None:
            return "unknown"
        if self.left_ratio < -_MAX_SLIGHT_OVERSPEND_RATIO:
            return f"{1 - self.left_ratio:,.1f}× spent"
        if self.left_ratio < 0:
            return "overspent"
        left = f"{format_whole_percent(self.left_ratio)} left"
        return f"at most {left}" if self.is_upper_bound else left

    def _describe_bounds(self, low: float, high: float) -> str:
        if high < -_MAX_SLIGHT_OVERSPEND_RATIO:
            least, most = f"{1 - high:,.1f}", f"{1 - low:,.1f}"
            return f"{most}× spent" if least == most else f"{least} to {most}× spent"
        if high < 0:
            return "overspent"
        least, most = format_whole_percent(max(low, 0)), format_whole_percent(high)
        if self.is_upper_bound or low < 0:
            return f"at most {most} left"
        return f"{most} left" if least == most else f"{least.removesuffix('%')} to {most} left"


class SloStatus(BaseModel):
    """The verdict on one objective for one subject and time range, with the counts that it rests on."""

    objective: str  # The objective's name.
    version: int
    kind: ObjectiveKind
    description: str
    contractual: bool
    deployment: str | None
    model: str | None
    tenant: str | None
    simulated: bool
    start: datetime  # The range is cut to when this version was in force.
    end: datetime

    verdict: Verdict
    reason: str
    # If bounds leave the verdict open: how to give the engine the bucket edges that would settle it.
    next_step: str | None = None
    withheld: bool = False  # Coverage is too low for a contractual verdict, so it is `too_little_data`.
    basis: str  # What was measured: a `LatencyMetric`, several joined by "+", or "outcome".
    measured_at: Vantage | None  # None if there were no requests.
    coverage: SpanCoverage

    counted: CountedUnit  # The unit of `total` and `good`.
    total: int
    good: int
    errors: int  # The failed requests. They are in `total`, as bad ones.
    unmeasured: int  # The successful requests that lack the metric. They are not in `total`.
    target_ratio: float
    # The SLI, `good` over `total`. None if that would mislead, or if only its bounds are known.
    attainment_ratio: float | None
    attainment_interval: tuple[float, float] | None  # Its 95% Clopper-Pearson interval.
    undecided: int = 0  # Those of `total` that histograms cannot show to be good or bad.
    attainment_bounds: tuple[float, float] | None = None  # If the undecided were all bad, and all good.
    traced_requests: int | None = None  # The requests that spans gave. None in a report of an older release.
    untraced_requests: int = 0  # The requests that an engine's metrics gave, in time without spans.

    # The percentile, tail ratio, speed or goodput of the successful requests, and the objective's limit.
    observed: float | None = None
    observed_bounds: ObservedBounds | None = None  # Set in place of `observed` if it comes from buckets.
    limit: float | None = None
    unit: ObservedUnit | None = None
    # For an objective that is evaluated from histograms, the latency above which a value counted as bad.
    threshold_seconds: float | None = None
    budget: ErrorBudget | None = None

    @property
    def subject(self) -> SloSubject:
        return SloSubject(self.deployment, self.model, self.tenant)

    @property
    def verdict_label(self) -> str:
        """The verdict as people are shown it, with its qualification if it has one."""
        if self.verdict is Verdict.MET and self.coverage.has_unmonitored_time:
            return "met in the monitored time"
        return "withheld" if self.withheld else self.verdict.label

    @property
    def bad(self) -> int:
        """Those that are surely bad."""
        return self.total - self.good - self.undecided

    @property
    def max_attainment_ratio(self) -> float | None:
        """The attainment, or its upper bound."""
        return self.attainment_bounds[1] if self.attainment_bounds else self.attainment_ratio

    @property
    def source_label(self) -> str:
        """Where the requests were measured and what reported them, such as "at the client"."""
        if self.measured_at is None:
            return "not measured"
        if not self.untraced_requests:
            return f"at the {self.measured_at}"
        if self.traced_requests and self.measured_at is Vantage.ENGINE:
            return "from the engine's spans and metrics"
        if self.traced_requests:
            return f"at the {self.measured_at}, and from the engine's metrics"
        return "from the engine's metrics"

    @property
    def attainment_label(self) -> str:
        """The attainment as people are shown it: one figure, or its two bounds."""
        return format_attainment_or_bounds(self.attainment_ratio, self.attainment_bounds, self.target_ratio)

    @property
    def observed_label(self) -> str:
        """The observed figure as people are shown it: one amount, or its bounds."""
        return self.format_amount_or_bounds(self.observed, self.observed_bounds)

    def format_amount_or_bounds(self, value: float | None, bounds: ObservedBounds | None) -> str:
        """Formats a value in the status's `unit`, or its bounds if only those are known."""
        if bounds is None:
            return self.format_amount(value)
        low, high = bounds
        if high is None:
            return f"at least {self.format_amount(low)}" if low else UNKNOWN
        if not low:
            return f"at most {self.format_amount(high)}"
        lowest, highest = map(self.format_amount, bounds)
        unit = highest.lstrip("0123456789.,")
        return highest if lowest == highest else f"{lowest.removesuffix(unit)} to {highest}"

    def format_amount(self, value: float | None) -> str:
        """Formats a value in the status's `unit`, such as `observed` or `limit`."""
        if value is None:
            return UNKNOWN
        match self.unit:
            case "seconds":
                return format_seconds(value)
            case "times" if value == self.limit:
                return f"{format_number(value)}×"
            case "times":
                return f"{format_ratio(value, self.limit or 0)}×"
            case "tokens_per_second":
                return f"{value:,.1f} tokens/s"
        digits = 2 if value >= 0.1 else 4
        return f"{value:,.{digits}f} requests/s"


def select_deciding_statuses(statuses: Sequence[SloStatus]) -> Sequence[SloStatus]:
    """Returns the statuses that decide an overall verdict: the contractual ones, or all if there are none."""
    return [status for status in statuses if status.contractual] or statuses


class ServiceCredit(BaseModel):
    """The share of the fee that is owed for one objective and subject."""

    objective: str
    version: int
    subject: str  # The subject's label.
    # The tenant whose requests it rests on. None means all tenants, or the one that the report is for.
    tenant: str | None = None
    simulated: bool | None = None  # None in a revision that was issued before this field existed.
    state: CreditState
    credit_ratio: float | None  # The share of the fee, or None if the credit is withheld.
    reason: str

    @property
    def is_owed(self) -> bool:
        return self.state in ("due", "provisional")


class SloStatuses(BaseModel):
    """The current status of every objective, each over the period of its error budget."""

    as_of: datetime  # Everything that had arrived by then is counted.
    objectives: list[SloStatus]
    credits: list[ServiceCredit] = []  # What would be owed if each period ended now.
    caveats: list[str] = []  # Sentences on requests that could not be counted.
