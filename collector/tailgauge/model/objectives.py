"""What was promised: objectives, and the terms around them. These shapes are stored."""

from datetime import time
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Vantage
from tailgauge.model.units import format_number, format_percent

EACH = "*"  # In place of a name: every one, each judged alone.
TAIL_RATIO_NAME = "tail-ratio"
TAIL_RATIO_LIMIT = 1.15
MIN_VALUES_TO_JUDGE = 100
MAX_ROLLING_DAYS = 92

Period = int | Literal["week", "month", "quarter"]  # Rolling days, or by the calendar.


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Latency(StrEnum):
    TTFT = "ttft"
    TPOT = "tpot"
    TOKEN_GAP = "token_gap"
    E2E = "e2e"

    @property
    def column(self) -> str:
        return f"{self}_seconds"

    @property
    def label(self) -> str:
        return {"token_gap": "time between tokens", "e2e": "end-to-end time"}.get(self, self.upper())


class ObjectiveKind(StrEnum):
    TAIL_RATIO = "tail_ratio"
    LATENCY = "latency"
    TOKENS_PER_SECOND = "tokens_per_second"
    AVAILABILITY = "availability"
    GOODPUT = "goodput"


class CreditTier(Frozen):
    below_ratio: float  # Of attainment.
    credit_ratio: float  # Of the fee.


class Objective(Frozen):
    """At least `target_ratio` of the requests, or token gaps, must be good. P99 ≤ X is a target of 0.99."""

    name: str
    kind: ObjectiveKind
    target_ratio: float = 0.99
    # One for `latency`, several for `goodput`, and TPOT's for `tokens_per_second`.
    limits_seconds: dict[Latency, float] = {}
    # For `tail_ratio`.
    ratio_metric: Latency = Latency.TOKEN_GAP
    ratio_limit: float = TAIL_RATIO_LIMIT
    base_ratio: float = 0.5

    # A name, `EACH`, or None for all of them together.
    deployment: str | None = None
    model: str | None = None
    tenant: str | None = None
    # Edges of prompt bands.
    prompt_tokens_from: int = 0
    prompt_tokens_below: int | None = None
    measured_at: Vantage | None = None  # None takes the one nearest to the user that has data.

    period: Period = 30
    min_requests: int = MIN_VALUES_TO_JUDGE
    confidence_ratio: float | None = None  # If set, it is met only when a binomial test says so.
    contractual: bool = False
    credits: tuple[CreditTier, ...] = ()
    replaces_history: bool = False

    @property
    def metric(self) -> Latency | None:
        """The one that it is about, if there is just one."""
        if self.kind is ObjectiveKind.TAIL_RATIO:
            return self.ratio_metric
        return None if self.kind is ObjectiveKind.GOODPUT else next(iter(self.limits_seconds), None)

    @property
    def is_tallied(self) -> bool:
        """Whether each request is good or bad by itself. The others are judged from histograms."""
        return self.kind is not ObjectiveKind.TAIL_RATIO and Latency.TOKEN_GAP not in self.limits_seconds

    @property
    def looks_at_cohorts(self) -> bool:
        return any((self.model, self.tenant, self.prompt_tokens_from, self.prompt_tokens_below))

    @property
    def rule_id(self) -> int:
        """The same for objectives that count alike. It is stored: never change it."""
        names = [None if name == EACH else name for name in (self.deployment, self.model, self.tenant)]
        limits = sorted((metric.value, seconds) for metric, seconds in self.limits_seconds.items())
        goodput = self.kind is ObjectiveKind.GOODPUT
        return stable_id(goodput, limits, names, self.prompt_tokens_from, self.prompt_tokens_below)

    @property
    def percentile(self) -> str:
        return f"P{format_number(self.target_ratio * 100)}"

    @property
    def description(self) -> str:
        share = format_percent(self.target_ratio)
        limits = [f"{metric.label} ≤ {_exactly(seconds)}" for metric, seconds in self.limits_seconds.items()]
        match self.kind:
            case ObjectiveKind.TAIL_RATIO:
                base = f"{format_number(self.ratio_limit)} × P{format_number(self.base_ratio * 100)}"
                text = f"{self.percentile} ≤ {base} of {self.ratio_metric.label}"
            case ObjectiveKind.LATENCY:
                text = f"{self.percentile} of {limits[0]}"
            case ObjectiveKind.TOKENS_PER_SECOND:
                speed = format_number(1 / self.limits_seconds[Latency.TPOT])
                text = f"{share} of requests get {speed} tokens a second or more"
            case ObjectiveKind.AVAILABILITY:
                text = f"{share} of requests succeed"
            case ObjectiveKind.GOODPUT:
                text = f"{share} of requests have {' and '.join(limits)}"
        lengths = [f"from {self.prompt_tokens_from:,}"] if self.prompt_tokens_from else []
        lengths += [f"below {self.prompt_tokens_below:,}"] if self.prompt_tokens_below else []
        return text + (f", for prompts {' to '.join(lengths)} tokens" if lengths else "")

    @property
    def period_label(self) -> str:
        if isinstance(self.period, str):
            return f"calendar {self.period}"
        return "rolling day" if self.period == 1 else f"rolling {self.period} days"


DEFAULT_TAIL_RATIO = Objective(name=TAIL_RATIO_NAME, kind=ObjectiveKind.TAIL_RATIO, deployment=EACH, period=7)


class Weekly(Frozen):
    weekdays: tuple[int, ...]  # Monday is 0.
    start: time  # On the wall clock of the terms' zone.
    end: time  # On the next day, unless it is after `start`.


class Maintenance(Frozen):
    """Has `start` and `end`, or `weekly`. All times are whole minutes."""

    reason: str
    deployment: str | None = None  # None is all.
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None
    weekly: Weekly | None = None


class Costs(Frozen):
    currency: str = "USD"
    per_gpu_hour: float | None = None
    per_kwh: float | None = None
    in_tenant_reports: bool = False


class Terms(Frozen):
    """All of a config that bears on verdicts and reports. Each change is kept, with its time."""

    objectives: tuple[Objective, ...] = (DEFAULT_TAIL_RATIO,)  # One is always named `TAIL_RATIO_NAME`.
    maintenance: tuple[Maintenance, ...] = ()
    zone: str = "UTC"
    min_coverage_ratio: float = 0.9
    issuer: str | None = None
    costs: Costs = Costs()

    @property
    def p99_over_p50_limit(self) -> float:
        """For summaries, which always hold P99 against P50 of the time between tokens."""
        for one in self.objectives:
            is_alike = (one.target_ratio, one.base_ratio) == (0.99, 0.5)
            if one.name == TAIL_RATIO_NAME and is_alike and one.metric in (Latency.TOKEN_GAP, Latency.TPOT):
                return one.ratio_limit
        return TAIL_RATIO_LIMIT


def _exactly(seconds: float) -> str:
    """A promised figure is never rounded."""
    return f"{format_number(seconds * 1000)} ms" if seconds < 1 else f"{format_number(seconds)} s"
