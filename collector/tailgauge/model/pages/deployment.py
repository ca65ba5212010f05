"""The deployment page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.baselines import Redeploy
from tailgauge.model.incidents import Incident, Mark
from tailgauge.model.notes import Note
from tailgauge.model.objectives import Latency
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, JitterWindow, Percentiles
from tailgauge.model.tracks import Track


class Filters(BaseModel):
    replica: str | None = None
    tenant: str | None = None
    model: str | None = None
    metric: Latency | None = None  # None is the one that the verdict rests on.


class Band(BaseModel):
    start: datetime
    end: datetime
    seconds: Percentiles
    longest_seconds: float
    # Only for the latency that the verdict rests on.
    limit_seconds: float | None
    verdict: Verdict | None


class Heatmap(BaseModel):
    step_ms: int
    edges_seconds: list[float]
    cells: list[tuple[int, int, int]]  # The step's start in Unix milliseconds, the row, and the count.


class ReplicaRow(BaseModel):
    replica: str
    node: str | None
    requests: int
    seconds: Percentiles | None  # Of the page's latency.
    ttft_seconds: Percentiles | None
    windows: list[JitterWindow]
    slowdown: float | None
    batch_size: float | None
    incidents: int


class PromptBand(BaseModel):
    label: str
    ttft_seconds: Percentiles


class AtConcurrency(BaseModel):
    requests: int
    windows: int
    p50_seconds: float
    slowest_seconds: float
    expected_seconds: float | None


class WeekHour(BaseModel):
    weekday: int  # Monday is 0.
    hour: int
    seconds: Percentiles
    judged: bool  # There are enough values for a P99.


class Latencies(BaseModel):
    """Each chart comes with its finding in words."""

    summary: DeploymentSummary
    silent: bool = False
    metric: Latency
    bands: list[Band]
    heatmap: Heatmap | None
    failures: Track | None
    failing_ratio: float | None  # Of its latest requests, if many failed.
    by_concurrency: list[AtConcurrency]
    by_concurrency_finding: str


class Breakdowns(BaseModel):
    replicas: list[ReplicaRow]
    replicas_finding: str
    by_prompt: list[PromptBand]
    by_prompt_finding: str
    week: list[WeekHour]
    week_finding: str


class DeploymentPage(BaseModel):
    latencies: Latencies | None  # None if no request ended in the range.
    tracks: list[Track]
    incidents: list[Incident]  # Open ones first, then the latest.
    marks: list[Mark]  # Of all, however many.
    redeploys: list[Redeploy]
    notes: list[Note]
    choices: dict[str, list[str]]  # For the filters.
