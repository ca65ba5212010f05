"""The counts from which service level indicators (SLIs) are computed, and the interface that loads them.

Objectives are evaluated from sums rather than from single requests, so that a month costs little to read and
so that verdicts outlive the requests' retention.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from tailgauge.model.arrays import Floats
from tailgauge.model.slo.activity import CountRows, DeploymentActivity
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.replicas import Vantage, Viewpoint
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.telemetry.skips import RequestLoss
from tailgauge.model.times import TimeRange


class SliLabels(NamedTuple):
    """The labels that counts are kept apart by: whose requests they are, and where they were measured."""

    deployment: str
    model: str | None
    tenant: str | None
    vantage: Vantage
    simulated: bool
    source: str = ""  # What sent the spans, such as the tap or a gateway. It is empty for an engine.

    @property
    def viewpoint(self) -> Viewpoint:
        return Viewpoint(self.vantage, self.source)

    @property
    def names(self) -> SloSubject:
        """The three labels that an objective can select requests by."""
        return SloSubject(self.deployment, self.model, self.tenant)


class CohortTotals(NamedTuple):
    """The sums over a time range of requests that share their labels, prompt length band and outcome."""

    labels: SliLabels
    prompt_band_tokens: int | None  # The lower edge of the band, or None if the length is unknown.
    outcome: Outcome
    requests: int
    prompt_tokens: int
    output_tokens: int
    gap_tokens: int  # The output tokens whose token gaps were recorded.
    # The latencies of the one metric that was requested: an encoded histogram, or else the exact values.
    values: bytes | Floats


class SliCounts(NamedTuple):
    """How many requests fell into each class for one objective. The field names are SQL columns."""

    good: int = 0
    slow: int = 0  # They succeeded, but missed a latency limit.
    errors: int = 0
    unmeasured: int = 0  # They succeeded, but lack a metric that the objective needs.


class LabeledCounts(NamedTuple):
    """One objective's counts for one set of labels."""

    labels: SliLabels
    counts: SliCounts
    # Requests that expired before they were counted, and whose histograms cannot tell good from slow.
    undecided: int = 0


class DeploymentUsage(NamedTuple):
    """What agents read from a deployment's engines and GPUs. The field names are SQL columns.

    The fields that are divided by each other are summed over the same minutes, so that a minute with missing
    readings does not distort coverage or the energy per token.
    """

    engine_seconds: float = 0  # The time for which there are readings of an engine, summed over engines.
    checked_seconds: float = 0  # The time in which the engines counted their finished requests.
    finished_requests: float = 0  # The engines' count, in `checked_seconds`.
    checked_spans: float = 0  # The requests that left a span, in `checked_seconds`.
    gpu_seconds: float = 0  # The time for which there are readings of a GPU, summed over GPUs.
    gpu_output_tokens: float = 0  # The output tokens in the minutes of `gpu_seconds`.
    energy_joules: float = 0
    energy_output_tokens: float = 0  # The output tokens in the minutes of `energy_joules`.
    metered_span_tokens: float = 0  # Like `gpu_output_tokens`, but only those that spans reported.
    # The part of `engine_seconds` in which the engine was stuck, or could have finished requests uncounted.
    # An absence of spans in that time does not show that the engine was idle.
    unvouched_seconds: float = 0

    def add(self, other: "DeploymentUsage") -> "DeploymentUsage":
        """Returns the sum of the two, field by field."""
        return DeploymentUsage._make(left + right for left, right in zip(self, other, strict=True))


class SliSource(Protocol):
    """Loads the sums that objectives are evaluated from. All time ranges are whole minutes.

    The collector implements it on Postgres and `tailgauge analyze` on files, so both evaluate alike.
    """

    def load_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric | None
    ) -> Sequence[CohortTotals]:
        """Returns the totals of every cohort, with the latencies of `metric` if one is given."""

    def load_exact_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric, deployment: str
    ) -> Sequence[CohortTotals]:
        """Returns one deployment's totals with exact latencies. Requests that have expired are left out."""

    def find_expired_range(self, time_range: TimeRange) -> TimeRange | None:
        """Returns the part of the range whose single requests retention has dropped, if any."""

    def load_sli_counts(self, time_range: TimeRange) -> Mapping[int, Sequence[LabeledCounts]]:
        """Returns the good and bad counts of all objectives, by `Objective.rule_id`."""

    def load_engine_totals(self, time_range: TimeRange) -> Sequence[EngineTotals]:
        """Returns what each engine counted, with the traced part apart. That part may lack its histograms."""

    def load_untraced_lifetimes(self) -> Mapping[str, TimeRange]:
        """Returns the time from the first request that only metrics report to the last, by deployment."""

    def load_usage(self, time_range: TimeRange) -> Mapping[str, DeploymentUsage]:
        """Returns the usage of each deployment that an agent read."""

    def load_losses(self, time_range: TimeRange) -> Sequence[RequestLoss]:
        """Returns the requests whose spans were rejected or lost, under their deployment's current name."""

    def load_lifetimes(self) -> Mapping[tuple[str, Viewpoint], TimeRange]:
        """Returns the time from the first span to the last, by deployment and view."""

    def load_activity(
        self, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
    ) -> Mapping[str, DeploymentActivity]:
        """Returns each deployment's counts over time, in the ranges, which must be in order.

        `step_us` is a minute or an hour. A source may return minutes where hours were requested.
        """

    def load_tenant_counts(
        self, time_range: TimeRange, step_us: int, deployments: Collection[str]
    ) -> Mapping[tuple[str, Viewpoint], CountRows]:
        """Returns the requests with and without a tenant over time, by deployment and view."""

    def load_first_request_times(self, time_range: TimeRange, label: str) -> Mapping[str | None, int]:
        """Returns when the first request ended, for each value of "deployment", "model" or "tenant"."""
