"""The data of the deployment page. It comes in two responses, so that the upper half can be drawn first."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.diagnosis.incidents import Incident, IncidentMarker
from tailgauge.model.diagnosis.notes import Note
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentSummary, JitterWindow, Latency, Percentiles, TailSplit
from tailgauge.model.pages.tracks import Track
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import Verdict


class PageFilters(BaseModel):
    """Which requests a page covers, and which latency it shows."""

    replica: str | None = None
    tenant: str | None = None
    model: str | None = None
    metric: LatencyMetric | None = None  # None lets the page choose, such as the latency of its verdict.


class PercentileBand(BaseModel):
    """The percentiles of a latency in one window of time."""

    start: datetime
    end: datetime
    seconds: Latency
    longest_seconds: float | None  # None if the window has values from an engine's histogram.
    # These are set only for the latency that the tail ratio is evaluated on.
    limit_seconds: float | None  # The highest P99 that the window's P50 allows.
    verdict: Verdict | None
    tail: TailSplit | None = None


class Heatmap(BaseModel):
    """Counts of latencies, with a column for each step in time and a row for each range of values."""

    step_ms: int
    edges_seconds: list[float]  # Row n holds the values between edges n and n + 1.
    cells: list[tuple[int, int, int]]  # The step's start in Unix milliseconds, the row, and the count.
    # The rows are an engine's buckets. The outer two may have no limit, so these say what each row holds.
    bucket_labels: list[str] = []


class ReplicaRow(BaseModel):
    """One row of the table of replicas. Its plain fields are also the columns of the table's CSV."""

    replica: str
    node: str | None
    requests: int
    seconds: Latency | None  # Of the latency that the page shows.
    ttft_seconds: Latency | None
    windows: list[JitterWindow]  # For the sparkline.
    slowdown: float | None  # Observed TPOT divided by the TPOT expected for the load.
    batch_size: float | None
    incidents: int


class PromptLengthBand(BaseModel):
    """The TTFT of the requests whose prompts fall in one range of lengths."""

    label: str
    ttft_seconds: Percentiles


class ConcurrencyLevel(BaseModel):
    """The TPOT of the analysis windows in which about this many requests were decoding on a replica."""

    concurrent_requests: int
    window_count: int
    p50_seconds: float
    slowest_seconds: float
    expected_seconds: float | None  # The median of what the baseline predicted for those windows.


class WeekHour(BaseModel):
    """The latency in one hour of the week, over several weeks."""

    weekday: int  # Monday is 0.
    hour: int
    seconds: Latency
    has_enough_data: bool  # Whether there are enough values for a P99.

    @property
    def charted_seconds(self) -> float:
        """Its P99, or its mean if that comes from buckets, which are too wide to show a pattern."""
        return self.seconds.p99 if isinstance(self.seconds, Percentiles) else self.seconds.mean


class DeploymentLatencies(BaseModel):
    """The deployment's summary, and the charts that come from its requests."""

    summary: DeploymentSummary
    is_silent: bool  # No request ended in the last minutes of the range.
    metric: LatencyMetric  # The latency that the bands and the heatmap show.
    bands: list[PercentileBand]
    heatmap: Heatmap | None
    failures: Track | None  # None if no request failed.
    failing_ratio: float | None  # The share of its latest requests that failed, if that share is high.
    by_concurrency: list[ConcurrencyLevel]
    by_concurrency_finding: str


class DeploymentPage(BaseModel):
    """The upper half of the page: latency and load over time, and the incidents."""

    latencies: DeploymentLatencies | None  # None if no request ended in the range.
    tracks: list[Track]
    incidents: list[Incident]  # Open ones first, then the latest. A long list is cut off.
    incident_markers: list[IncidentMarker]  # One for every incident, however many there are.
    rollouts: list[Rollout]
    notes: list[Note]
    filter_choices: dict[str, list[str]]  # The names on offer for "replica", "tenant" and "model".


class DeploymentBreakdowns(BaseModel):
    """The lower half of the page: latency by replica, by prompt length, and by hour of the week."""

    replicas: list[ReplicaRow]
    replicas_finding: str
    by_prompt: list[PromptLengthBand]
    by_prompt_finding: str
    week: list[WeekHour]
    week_finding: str
