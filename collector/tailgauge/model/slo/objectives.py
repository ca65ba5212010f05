"""What was promised: service level objectives (SLOs), and the policy that holds them.

The config file is translated into these models. Each version of the policy is stored as its JSON, so their
field names and defaults must not change.
"""

from collections.abc import Mapping
from datetime import time
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict

from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.units import format_number, format_percent

# In place of a deployment's, model's or tenant's name, this evaluates each one separately.
WILDCARD = "*"
# The name and the default limit of the built-in objective, P99 <= 1.15 x P50.
TAIL_RATIO_NAME = "tail-ratio"
TAIL_RATIO_LIMIT = 1.15
# With fewer values, none lies beyond P99.
MIN_VALUES_FOR_VERDICT = 100
# The longest rolling period. No calendar quarter is longer.
MAX_ROLLING_DAYS = 92

# The period of an error budget: a number of rolling days, or a unit of the calendar.
BudgetPeriod = int | Literal["week", "month", "quarter"]


class FrozenModel(BaseModel):
    """A pydantic model whose fields cannot be assigned to."""

    model_config = ConfigDict(frozen=True)


class LatencyMetric(StrEnum):
    """The latencies that an objective can set a limit on."""

    TTFT = "ttft"  # Time to first token.
    TPOT = "tpot"  # Time per output token: the mean of one request's token gaps.
    TOKEN_GAP = "token_gap"  # Each single pause between two tokens.
    E2E = "e2e"  # From a request's arrival to its last token.

    @property
    def column(self) -> str:
        """The name of its column in tables of requests and roll-ups."""
        return f"{self}_seconds"

    @property
    def label(self) -> str:
        """Its name in a sentence."""
        return {"token_gap": "time between tokens", "e2e": "end-to-end time"}.get(self, self.upper())


class ObjectiveKind(StrEnum):
    """What makes a request good. A failed request is bad for every kind."""

    TAIL_RATIO = "tail_ratio"  # Its latency is within a multiple of the median, or of another percentile.
    LATENCY = "latency"  # Its latency is within a fixed limit.
    TOKENS_PER_SECOND = "tokens_per_second"  # Its TPOT is within the inverse of a speed.
    AVAILABILITY = "availability"  # It succeeded.
    GOODPUT = "goodput"  # It is within several latency limits at once.


class CreditTier(FrozenModel):
    """A service credit: `credit_ratio` of the fee is owed if the attainment is below `below_ratio`."""

    below_ratio: float
    credit_ratio: float


class Objective(FrozenModel):
    """An SLO: at least `target_ratio` of the requests, or of the token gaps, must be good.

    A percentile is written the same way. "P99 <= 1 s" has a limit of one second and a target of 0.99.
    """

    name: str
    kind: ObjectiveKind
    target_ratio: float = 0.99
    # A latency objective has one limit, goodput has several, and tokens per second has one on TPOT.
    limits_seconds: dict[LatencyMetric, float] = {}
    # For a tail ratio, a value of `ratio_metric` is good up to `ratio_limit` times the base percentile.
    ratio_metric: LatencyMetric = LatencyMetric.TOKEN_GAP
    ratio_limit: float = TAIL_RATIO_LIMIT
    base_ratio: float = 0.5  # The base percentile as a share, so 0.5 is P50.

    # Which requests it covers. Each is a name, `WILDCARD` for each one separately, or None for all together.
    deployment: str | None = None
    model: str | None = None
    tenant: str | None = None
    # Requests are stored in bands of prompt length, so these must be edges of those bands.
    prompt_tokens_from: int = 0
    prompt_tokens_below: int | None = None
    measured_at: Vantage | None = None  # None chooses the view nearest to the user that has the data.

    period: BudgetPeriod = 30
    min_requests: int = MIN_VALUES_FOR_VERDICT  # With fewer there is no verdict.
    confidence_ratio: float | None = None  # If set, it is met only when a binomial test is this confident.
    contractual: bool = False  # It is part of an SLA, and so decides a report's verdict and credits.
    credits: tuple[CreditTier, ...] = ()
    replaces_history: bool = False  # This version also applies to the time of all earlier versions.

    @property
    def metric(self) -> LatencyMetric | None:
        """The one latency that it is about, or None for availability and goodput."""
        if self.kind is ObjectiveKind.TAIL_RATIO:
            return self.ratio_metric
        if self.kind is ObjectiveKind.GOODPUT:
            return None
        return next(iter(self.limits_seconds), None)

    @property
    def selectors(self) -> tuple[str | None, str | None, str | None]:
        """Its deployment, model and tenant, in the order of `SloSubject`."""
        return self.deployment, self.model, self.tenant

    @property
    def has_prompt_filter(self) -> bool:
        return bool(self.prompt_tokens_from or self.prompt_tokens_below)

    @property
    def is_counted_per_request(self) -> bool:
        """Whether each request can be classed as good or bad by itself, as it is stored.

        Other objectives are evaluated from histograms: a tail ratio depends on all requests of the range,
        and token gaps are stored only as histograms.
        """
        is_on_gaps = LatencyMetric.TOKEN_GAP in self.limits_seconds
        return self.kind is not ObjectiveKind.TAIL_RATIO and not is_on_gaps

    @property
    def is_cohort_specific(self) -> bool:
        """Whether it tells requests apart by model, tenant or prompt length."""
        return bool(self.model or self.tenant or self.has_prompt_filter)

    @property
    def metrics_obstacle(self) -> str | None:
        """Why an engine's metrics cannot judge it, as the end of a sentence about them. None if they can."""
        if self.tenant:
            return "do not tell tenants apart"
        if self.has_prompt_filter:
            return "do not tell prompt lengths apart"
        if self.measured_at not in (None, Vantage.ENGINE):
            return f"are not measured at the {self.measured_at}"
        return None

    @property
    def rule_id(self) -> int:
        """The key of its stored counts. Objectives that class requests alike share the key and the counts.

        The id is stored, so the way it is computed must never change.
        """
        names = [None if name == WILDCARD else name for name in self.selectors]
        limits = sorted((metric.value, seconds) for metric, seconds in self.limits_seconds.items())
        is_goodput = self.kind is ObjectiveKind.GOODPUT
        return make_stable_id(is_goodput, limits, names, self.prompt_tokens_from, self.prompt_tokens_below)

    @property
    def percentile_label(self) -> str:
        """The target as a percentile, such as "P99"."""
        return f"P{format_number(self.target_ratio * 100)}"

    @property
    def description(self) -> str:
        """The promise in words, such as "P99 of TTFT ≤ 1 s"."""
        bounds = []
        if self.prompt_tokens_from:
            bounds.append(f"from {self.prompt_tokens_from:,}")
        if self.prompt_tokens_below:
            bounds.append(f"below {self.prompt_tokens_below:,}")
        prompt_filter = f", for prompts {' to '.join(bounds)} tokens" if bounds else ""
        return self._describe_target() + prompt_filter

    @property
    def period_label(self) -> str:
        """The period in words, such as "rolling 30 days"."""
        if isinstance(self.period, str):
            return f"calendar {self.period}"
        return "rolling day" if self.period == 1 else f"rolling {self.period} days"

    def _describe_target(self) -> str:
        share = format_percent(self.target_ratio)
        limits = [
            f"{metric.label} ≤ {_format_limit(seconds)}" for metric, seconds in self.limits_seconds.items()
        ]
        match self.kind:
            case ObjectiveKind.TAIL_RATIO:
                threshold = f"{format_number(self.ratio_limit)} × P{format_number(self.base_ratio * 100)}"
                return f"{self.percentile_label} ≤ {threshold} of {self.ratio_metric.label}"
            case ObjectiveKind.LATENCY:
                return f"{self.percentile_label} of {limits[0]}"
            case ObjectiveKind.TOKENS_PER_SECOND:
                speed = format_number(1 / self.limits_seconds[LatencyMetric.TPOT])
                return f"{share} of requests get {speed} tokens a second or more"
            case ObjectiveKind.AVAILABILITY:
                return f"{share} of requests succeed"
            case ObjectiveKind.GOODPUT:
                return f"{share} of requests have {' and '.join(limits)}"


DEFAULT_TAIL_RATIO_OBJECTIVE = Objective(
    name=TAIL_RATIO_NAME, kind=ObjectiveKind.TAIL_RATIO, deployment=WILDCARD, period=7
)


class WeeklyRecurrence(FrozenModel):
    """The days and times at which weekly maintenance recurs, on the wall clock of the policy's zone."""

    weekdays: tuple[int, ...]  # Monday is 0.
    start: time
    end: time  # If it is not after `start`, it is on the next day.


class MaintenanceEntry(FrozenModel):
    """Planned maintenance, as the config declares it: either once, from `start` to `end`, or `weekly`.

    All its times are whole minutes.
    """

    reason: str
    deployment: str | None = None  # None means all deployments.
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None
    weekly: WeeklyRecurrence | None = None


class CostRates(FrozenModel):
    """The prices from which reports compute the cost of serving. None means that no price is set."""

    currency: str = "USD"
    per_gpu_hour: float | None = None
    per_kwh: float | None = None
    in_tenant_reports: bool = False  # Whether tenants are shown costs too.


class SloPolicy(FrozenModel):
    """Everything in the config that affects verdicts and reports. Each change is stored with its time."""

    # One of them is always named `TAIL_RATIO_NAME`.
    objectives: tuple[Objective, ...] = (DEFAULT_TAIL_RATIO_OBJECTIVE,)
    maintenance: tuple[MaintenanceEntry, ...] = ()
    zone: str = "UTC"
    min_coverage_ratio: float = 0.9  # Below this coverage, contractual verdicts are withheld.
    issuer: str | None = None  # Who the reports are from.
    costs: CostRates = CostRates()

    def rename_deployments(self, new_names: Mapping[str, str]) -> "SloPolicy":
        """Returns the policy with these names of deployments replaced, in objectives and in maintenance."""

        def rename(entries: tuple[Objective | MaintenanceEntry, ...]) -> tuple[FrozenModel, ...]:
            return tuple(
                entry.model_copy(update={"deployment": new_names[entry.deployment]})
                if entry.deployment and entry.deployment in new_names
                else entry
                for entry in entries
            )

        changes = {"objectives": rename(self.objectives), "maintenance": rename(self.maintenance)}
        return self.model_copy(update=changes)

    @property
    def p99_over_p50_limit(self) -> float:
        """The limit that summaries apply to P99 over P50 of the time between tokens.

        It is the limit of the built-in objective, unless that was changed to other percentiles or another
        metric, which a summary does not show.
        """
        for objective in self.objectives:
            is_p99_over_p50 = (objective.target_ratio, objective.base_ratio) == (0.99, 0.5)
            is_between_tokens = objective.metric in (LatencyMetric.TOKEN_GAP, LatencyMetric.TPOT)
            if objective.name == TAIL_RATIO_NAME and is_p99_over_p50 and is_between_tokens:
                return objective.ratio_limit
        return TAIL_RATIO_LIMIT


def _format_limit(seconds: float) -> str:
    """Formats a limit without rounding it, since it is a promised figure."""
    return f"{format_number(seconds * 1000)} ms" if seconds < 1 else f"{format_number(seconds)} s"
