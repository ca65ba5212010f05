"""The latency summary that `tailgauge analyze --json` prints and `GET /api/v1/summary` returns.

A `FleetSummary` has a `DeploymentSummary` for each deployment, with its percentiles and the verdict on its
tail ratio, which is P99 divided by P50. In the JSON, the tail ratio is under the key `jitter`.

A field that holds a percentile is always one of spans. What an engine's histograms tell is in the fields that
are named for bounds.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tailgauge.model.benchmarks.nccl import NcclTest
from tailgauge.model.diagnosis.baselines import Redeploy
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.diagnosis.windows import TailBasis
from tailgauge.model.latency.buckets import BoundedPercentiles, Bounds
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT, LatencyMetric
from tailgauge.model.slo.status import SloStatus, Verdict
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.telemetry.tables import TableColumns

# If a larger share of a deployment's requests fails, that is a breach however fast the others were.
MAX_FAILED_RATIO = 0.01
# Spans stand for a deployment as long as no larger share of its requests is known only from metrics.
MAX_UNTRACED_RATIO = 0.1


class Percentiles(BaseModel):
    """The percentiles of a latency in seconds, and the number of values behind them."""

    count: int
    p50: float
    p90: float
    p95: float
    p99: float

    @property
    def min_p99(self) -> float:
        """The least that P99 can be, as for `BoundedPercentiles`."""
        return self.p99

    @property
    def max_p99(self) -> float:
        return self.p99


Latency = Percentiles | BoundedPercentiles
CountedFrom = Literal["spans", "metrics", "both"]

_LATENCY_LABELS = {
    LatencyMetric.TTFT: "TTFT",
    LatencyMetric.TPOT: "TPOT",
    LatencyMetric.TOKEN_GAP: "Token gap",
    LatencyMetric.E2E: "End to end",
}


class LatencyBounds(BaseModel):
    """Each latency to which engines' histograms add anything, over both the traced and the other requests."""

    ttft_seconds: BoundedPercentiles | None = None
    tpot_seconds: BoundedPercentiles | None = None
    token_gap_seconds: BoundedPercentiles | None = None
    e2e_seconds: BoundedPercentiles | None = None


class TailSplit(BaseModel):
    """Why the slowest requests or gaps were slower than the median, as three shares that add up to 1."""

    own_load_ratio: float  # The replica's own load, with its prefills, explains this much.
    outside_ratio: float  # This much arose during incidents with an outside cause, such as a neighbor.
    unexplained_ratio: float


class Jitter(BaseModel):
    """The tail ratio of a whole time range, and whether it is within its limit."""

    basis: TailBasis  # The latency whose percentiles are compared.
    p99_over_p50: float | None
    limit: float
    verdict: Verdict
    tail: TailSplit | None = None  # Set for a breach, if there was a baseline.
    # A range can meet the limit as a whole while some of its windows breach it.
    breached_windows: int = 0
    worst_p99_over_p50: float | None = None  # The highest ratio among those windows that spans give.
    # If the verdict rests on histograms, these bounds take the place of `p99_over_p50`.
    p99_over_p50_bounds: Bounds | None = None
    # If the limit lies between the bounds: the bucket edges that would settle it, and how to set them.
    suggested_edges_seconds: list[float] | None = None
    next_step: str | None = None

    @property
    def label(self) -> str:
        """The basis as it is written in a sentence."""
        return "TPOT" if self.basis == "tpot" else "token gaps"


class JitterWindow(BaseModel):
    """The tail ratio in one part of the time range, on the same basis as for the whole."""

    start: datetime
    end: datetime
    count: int
    p50: float | None
    p99: float | None
    p99_over_p50: float | None
    verdict: Verdict
    tail: TailSplit | None = None
    bounds: BoundedPercentiles | None = None  # If the verdict rests on histograms, in place of the figures.

    @property
    def min_p99_over_p50(self) -> float:
        """The ratio, or the least that it can be."""
        return self.bounds.tail_ratio.lower if self.bounds else self.p99_over_p50 or 0


class DiagnosisCoverage(BaseModel):
    """How much of the time with traffic could be diagnosed, summed over replicas.

    Finding no incident means something only for the time that was diagnosed.
    """

    decoding_seconds: int = 0  # The time with traffic. The other fields are parts of it.
    diagnosed_seconds: int = 0  # There was a baseline to compare with.
    gpu_counter_seconds: int = 0
    cpu_counter_seconds: int = 0
    shared_gpu_seconds: int = 0  # Another process was active on the replica's GPU.

    @classmethod
    def sum_for_replicas(
        cls, replicas: Iterable[Replica], by_replica: Mapping[int, "DiagnosisCoverage"]
    ) -> "DiagnosisCoverage":
        """Adds up the coverage of these replicas. One whose id is not in the mapping has none."""
        return cls.add_up([by_replica[replica.id] for replica in replicas if replica.id in by_replica])

    @classmethod
    def add_up(cls, parts: Sequence["DiagnosisCoverage"]) -> "DiagnosisCoverage":
        return cls(**{name: sum(getattr(part, name) for part in parts) for name in cls.model_fields})


class ViewSummary(BaseModel):
    """A deployment's requests as one view saw them. The percentiles cover only the successful requests."""

    vantage: Vantage
    source: str | None  # None for the spans that an engine itself emits.
    requests: int
    errors: int | None  # None if the source cannot report failures.
    ttft_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    token_gap_seconds: Percentiles | None
    e2e_seconds: Percentiles | None
    # A lower bound. Above 1, the token gaps were measured between chunks of several tokens.
    tokens_per_chunk: float | None

    def get_latency(self, metric: LatencyMetric) -> Latency | None:
        latency: Latency | None = getattr(self, metric.column)
        return latency

    def get_latencies_by_label(self) -> dict[str, Latency | None]:
        return {label: self.get_latency(metric) for metric, label in _LATENCY_LABELS.items()}


class DeploymentSummary(ViewSummary):
    """A deployment's latency over a time range. The inherited fields are those of its primary view."""

    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime
    exact: bool  # False if the percentiles of requests come from histograms.
    token_gaps_at: Vantage | None  # Where the token gaps were measured, which may be in another view.
    jitter: Jitter
    windows: list[JitterWindow]
    coverage: DiagnosisCoverage
    views: list[ViewSummary]  # All but the primary view.
    set_aside: list[str] = []  # Why each view that would have been the primary one was excluded.
    counted_from: CountedFrom = "spans"
    untraced_requests: int = 0  # Those of the requests that only the engines' metrics counted.
    bounds: LatencyBounds = LatencyBounds()

    def get_latency(self, metric: LatencyMetric) -> Latency | None:
        """Returns a latency of all the requests, which is bounded if not all of it comes from spans."""
        return getattr(self.bounds, metric.column) or super().get_latency(metric)

    @property
    def breaching_engine_gaps(self) -> BoundedPercentiles | None:
        """The engines' token gaps, if they surely breach the limit and the tail ratio of TPOT does not."""
        gaps = self.bounds.token_gap_seconds
        is_breached = gaps and gaps.evaluate_tail_ratio(self.jitter.limit) is Verdict.BREACHED
        is_hidden = self.jitter.basis == "tpot" and self.jitter.verdict is not Verdict.BREACHED
        return gaps if is_breached and is_hidden else None

    @property
    def deciding_jitter(self) -> Jitter:
        """The tail ratio on which the verdict rests, which is `jitter` unless the gaps overrule it."""
        if not (gaps := self.breaching_engine_gaps):
            return self.jitter
        return Jitter(
            basis="token_gap",
            p99_over_p50=None,
            p99_over_p50_bounds=gaps.tail_ratio,
            limit=self.jitter.limit,
            verdict=Verdict.BREACHED,
        )

    @property
    def verdict(self) -> Verdict:
        """The verdict on the tail ratio and the failures together.

        Failures count so that a deployment cannot meet the tail ratio by rejecting its slow requests.
        """
        if self.breaching_engine_gaps:
            return Verdict.BREACHED
        if not self.errors or self.errors / self.requests <= MAX_FAILED_RATIO:
            return self.jitter.verdict
        if self.requests >= MIN_VALUES_FOR_VERDICT or self.jitter.verdict is Verdict.BREACHED:
            return Verdict.BREACHED
        # A few requests can have enough token gaps to meet the tail ratio, but that ignores their failures.
        return Verdict.TOO_LITTLE_DATA

    @property
    def jitter_percentiles(self) -> Percentiles | None:
        """The percentiles from which the tail ratio was computed, as far as spans give them."""
        return self.tpot_seconds if self.jitter.basis == "tpot" else self.token_gap_seconds

    @property
    def jitter_latency(self) -> Latency | None:
        """The percentiles, or the bounds on them, on which the tail ratio's verdict rests."""
        return self.get_latency(LatencyMetric(self.jitter.basis))

    @property
    def is_mostly_traced(self) -> bool:
        """Whether its spans can stand for all of its requests."""
        return self.counted_from != "metrics" and self.untraced_requests <= MAX_UNTRACED_RATIO * self.requests

    @property
    def worst_window(self) -> JitterWindow | None:
        """The breached window with the highest ratio. Among those with the same bounds, the mean decides."""
        breached_windows = [window for window in self.windows if window.verdict is Verdict.BREACHED]
        return max(
            breached_windows,
            key=lambda window: (window.min_p99_over_p50, window.bounds.mean if window.bounds else 0),
            default=None,
        )


class FleetSummary(BaseModel):
    """The latency and the incidents of every deployment over a time range."""

    deployments: list[DeploymentSummary]
    incidents: list[Incident]
    rollouts: list[Rollout] = []
    redeploys: list[Redeploy] = []
    objectives: list[SloStatus] = []  # Filled only by `tailgauge analyze --config`.
    skipped: dict[str, int]  # How many spans or records were not used, by reason.
    tables: list[TableColumns] = []  # Filled only by `tailgauge analyze`, for each table of requests.
    nccl_tests: list[NcclTest] = []  # Likewise, for the output of nccl-tests.


class KnownDeployment(BaseModel):
    """A deployment that has stored requests, or whose engines' metrics are stored."""

    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime
    has_spans: bool = True


class DeploymentCatalog(BaseModel):
    """The deployments that a collector knows, and how current its analysis is."""

    now: datetime
    analysed_until: datetime  # When the analysis last had nothing left to do, or the collector started.
    deployments: list[KnownDeployment]
