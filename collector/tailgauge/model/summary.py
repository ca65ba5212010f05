"""The shapes that `analyze --json` and the HTTP API give."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tailgauge.model.baselines import Redeploy
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE
from tailgauge.model.requests import Replica, Vantage
from tailgauge.model.standings import Standing, Verdict

MAX_FAILED_RATIO = 0.01  # Of requests. More is a breach, whatever the latency of the others.


class Percentiles(BaseModel):
    count: int
    p50: float
    p90: float
    p95: float
    p99: float


class Tail(BaseModel):
    """Shares of the distance from P50 to the tail. They add up to 1."""

    own_load_ratio: float
    outside_ratio: float
    unexplained_ratio: float


class Jitter(BaseModel):
    basis: Literal["token_gap", "tpot"]
    p99_over_p50: float | None
    limit: float
    verdict: Verdict
    tail: Tail | None = None  # Of a breach of TPOT, where there was a baseline.

    @property
    def label(self) -> str:
        return "TPOT" if self.basis == "tpot" else "token gaps"


class JitterWindow(BaseModel):
    start: datetime
    end: datetime
    count: int
    p50: float | None
    p99: float | None
    p99_over_p50: float | None
    verdict: Verdict
    tail: Tail | None = None


class Coverage(BaseModel):
    """How much of the time with traffic could be diagnosed. Without this, "no incident" means nothing."""

    decoding_seconds: int = 0
    diagnosed_seconds: int = 0  # There was a baseline to compare with.
    gpu_counter_seconds: int = 0
    cpu_counter_seconds: int = 0
    shared_gpu_seconds: int = 0  # A foreign process was active on its GPU.

    @classmethod
    def of(cls, replicas: Iterable[Replica], by_replica: Mapping[int, "Coverage"]) -> "Coverage":
        return cls.total([by_replica[one.id] for one in replicas if one.id in by_replica])

    @classmethod
    def total(cls, parts: Sequence["Coverage"]) -> "Coverage":
        return cls(**{name: sum(getattr(one, name) for one in parts) for name in cls.model_fields})


class View(BaseModel):
    """A deployment's requests as they were seen from one vantage."""

    vantage: Vantage
    source: str | None  # None for an engine's own spans.
    requests: int
    errors: int | None
    ttft_seconds: Percentiles | None
    tpot_seconds: Percentiles | None
    token_gap_seconds: Percentiles | None
    e2e_seconds: Percentiles | None
    tokens_per_chunk: float | None  # At least. Above 1, a gap is between chunks of several tokens.

    def latencies(self) -> dict[str, Percentiles | None]:
        return {
            "TTFT": self.ttft_seconds,
            "TPOT": self.tpot_seconds,
            "Token gap": self.token_gap_seconds,
            "End to end": self.e2e_seconds,
        }


class DeploymentSummary(View):
    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime
    exact: bool  # False if percentiles of requests come from histograms.
    token_gaps_at: Vantage | None  # Another vantage may have the gaps that this one lacks.
    jitter: Jitter
    windows: list[JitterWindow]
    coverage: Coverage
    views: list[View]  # The others.
    set_aside: list[str] = []  # Why a view that is nearer to the user decides nothing.

    @property
    def verdict(self) -> Verdict:
        """With failures, as refusing the slow requests is no way to meet the tail ratio."""
        if not self.errors or self.errors / self.requests <= MAX_FAILED_RATIO:
            return self.jitter.verdict
        if self.requests >= MIN_VALUES_TO_JUDGE or self.jitter.verdict is Verdict.BREACHED:
            return Verdict.BREACHED
        # A few requests can have enough token gaps for a verdict, but it would leave their failures out.
        return Verdict.TOO_LITTLE_DATA

    @property
    def jitter_values(self) -> Percentiles | None:
        return self.tpot_seconds if self.jitter.basis == "tpot" else self.token_gap_seconds


class Summary(BaseModel):
    deployments: list[DeploymentSummary]
    incidents: list[Incident]
    redeploys: list[Redeploy] = []
    objectives: list[Standing] = []  # Only from files, where a config was given.
    skipped: dict[str, int]


class KnownDeployment(BaseModel):
    name: str
    simulated: bool
    first_request: datetime
    last_request: datetime


class Catalog(BaseModel):
    now: datetime
    analysed_until: datetime  # When the analysis last had nothing left to do, or the collector started.
    deployments: list[KnownDeployment]


class SamplesReply(BaseModel):
    stored: int
    duplicates: int
    rejected: int
    problems: list[str]
