"""The sums from which objectives are judged. Ranges are whole minutes."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from tailgauge.model.activity import Activity, Rows
from tailgauge.model.arrays import Floats
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import Outcome, Vantage, Viewpoint
from tailgauge.model.skips import Loss
from tailgauge.model.times import Range


class Audience(NamedTuple):
    deployment: str
    model: str | None
    tenant: str | None
    vantage: Vantage
    simulated: bool
    source: str = ""

    @property
    def viewpoint(self) -> Viewpoint:
        return Viewpoint(self.vantage, self.source)


class Cell(NamedTuple):
    """The requests of one cohort of a deployment."""

    audience: Audience
    prompt_band_tokens: int | None
    outcome: Outcome
    requests: int
    prompt_tokens: int
    output_tokens: int
    gap_tokens: int
    values: bytes | Floats  # Of the latency that was asked for: a histogram, or exact.


class Counts(NamedTuple):
    good: int = 0
    slow: int = 0
    errors: int = 0
    unmeasured: int = 0


class Tally(NamedTuple):
    audience: Audience
    counts: Counts
    undecided: int = 0  # Expired requests, of which the histograms cannot say whether they were good.


class Meter(NamedTuple):
    """What a deployment's engines and GPUs counted. Each pair is over the same minutes."""

    engine_seconds: float = 0  # In which an engine said anything.
    checked_seconds: float = 0  # In which it counted its requests.
    finished_requests: float = 0
    checked_spans: float = 0
    gpu_seconds: float = 0
    gpu_output_tokens: float = 0
    energy_joules: float = 0
    energy_output_tokens: float = 0
    metered_span_tokens: float = 0  # The output tokens on spans, in the minutes of `gpu_seconds`.
    # Of `engine_seconds`, those in which it was stuck, or in which its requests could have gone uncounted.
    unvouched_seconds: float = 0

    def plus(self, other: "Meter") -> "Meter":
        return Meter._make(ours + theirs for ours, theirs in zip(self, other, strict=True))


class Ledger(Protocol):
    def cells(self, span: Range, metric: Latency | None) -> Sequence[Cell]: ...

    def exact_cells(self, span: Range, metric: Latency, deployment: str) -> Sequence[Cell]:
        """From single requests, which may be gone."""

    def expired(self, span: Range) -> Range | None:
        """The part of the range in which single requests are gone."""

    def tallies(self, span: Range) -> Mapping[int, Sequence[Tally]]:
        """By `Objective.rule_id`."""

    def meters(self, span: Range) -> Mapping[str, Meter]: ...

    def losses(self, span: Range) -> Sequence[Loss]:
        """The requests whose spans were rejected or lost, under their deployment's name after any join."""

    def lifetimes(self) -> Mapping[tuple[str, Viewpoint], Range]:
        """For each view of each deployment, the time from its first span on record to its last."""

    def activity(
        self, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
    ) -> Mapping[str, Activity]:
        """The counts in the ranges, which are in order, in steps of a minute or at most `step_us`."""

    def tenant_counts(
        self, span: Range, step_us: int, deployments: Collection[str]
    ) -> Mapping[tuple[str, Viewpoint], Rows]:
        """Likewise, each view's requests with and without a tenant."""

    def first_requests(self, span: Range, label: str) -> Mapping[str | None, int]:
        """When the first request of each "deployment", "model" or "tenant" ended."""
