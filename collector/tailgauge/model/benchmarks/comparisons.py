"""The shapes of a comparison between two sides, A and B.

A side is the traffic of one benchmark run, load level, deployment or period. Every finding is about B,
measured against A. These models are printed by `compare --json` and stored with runs, so their field names
must not change.
"""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, ConfigDict

from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.latency.summary import CountedFrom, LatencyBounds, ViewSummary
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.tables import TableColumns

BLOCKS_PER_SIDE = 30  # Each side's requests are cut into this many `BootstrapBlock`s.


class BootstrapBlock(BaseModel):
    """A group of consecutive requests of one side.

    Slow requests and failures tend to come together, so confidence intervals are computed from these blocks
    and not from single requests. The counts cover an equal share of all requests. The histograms cover an
    equal share of the successful ones, which may be a different period.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    requests: int
    errors: int
    histograms: dict[LatencyMetric, bytes]
    # A side from engines' metrics has these in place of histograms: each latency's count and seconds.
    sums: dict[LatencyMetric, tuple[int, float]] = {}


class SideSummary(ViewSummary):
    """The figures of one side that a comparison shows."""

    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime
    # Both rates are None for a file that has no real times.
    requests_per_second: float | None
    output_tokens_per_second: float | None
    mean_prompt_tokens: float | None
    mean_output_tokens: float | None
    counted_from: CountedFrom = "spans"  # A side never has both.
    bounds: LatencyBounds = LatencyBounds()


class SideUnmonitoredTime(BaseModel):
    """The pauses in a side's requests that are too long for its traffic. An outage can look like this."""

    seconds: float
    ratio: float  # Their share of the side's whole time.
    longest_start: datetime
    longest_end: datetime


class SideData(BaseModel):
    """Everything that is needed to compare one side. It holds no single requests."""

    side: SideSummary
    blocks: list[BootstrapBlock]
    unmonitored: SideUnmonitoredTime | None = None
    warnings: list[str] = []  # From reading its file, or from the `certify` run that wrote the file.
    is_unsound: bool = False  # Whether its run was cut off, or its load generator could not keep up.


class DifferenceFinding(StrEnum):
    """How B compares with A in one figure."""

    BETTER = "better"
    WORSE = "worse"
    UNCLEAR = "no_clear_difference"
    TOO_LITTLE_DATA = "too_little_data"


class MetricDifference(BaseModel):
    """One row of a comparison: a latency's percentile or mean, or the share of requests that failed."""

    metric: str  # A value of `LatencyMetric`, or "errors".
    percentile: int | None  # None for errors, and for a mean.
    a: float | None  # In seconds. For errors, the share of requests that failed.
    b: float | None
    change: float | None  # B divided by A. For errors, B minus A.
    interval: tuple[float, float] | None  # The 95% confidence interval of `change`.
    finding: DifferenceFinding
    # For a side from engines' metrics, these take the place of a percentile's `a` or `b`.
    a_bounds: Bounds | None = None
    b_bounds: Bounds | None = None

    @property
    def has_a(self) -> bool:
        return self.a is not None or self.a_bounds is not None

    @property
    def has_b(self) -> bool:
        return self.b is not None or self.b_bounds is not None


class SideComparison(BaseModel):
    """The comparison of one pair of sides."""

    a: SideSummary
    b: SideSummary
    differences: list[MetricDifference]
    summary: str
    caveats: list[str]  # What the reader should know, such as that the prompts differ in length.
    # Why this cannot show that B is as good as A. They fail `--check`, and the summary ends with them.
    doubts: list[str] = []


class RunComparison(BaseModel):
    """The comparison of two runs, each of which may have several load levels."""

    comparisons: list[SideComparison]  # One for each level that both runs have.
    only_in_a: list[str]  # The names of the levels that had no partner.
    only_in_b: list[str]
    tables: list[TableColumns] = []  # Filled only by `tailgauge compare`, for each table of requests.
