"""Benchmark runs and certificates that a collector keeps. These shapes are stored."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.certificates import Certificate
from tailgauge.model.comparisons import Evidence
from tailgauge.model.standings import Standing, Verdict

RUN_MEDIA_TYPE = "application/octet-stream"
MAX_RUN_MEBIBYTES = 64  # As for any body.


class RunEntry(BaseModel):
    id: int = 0
    name: str
    stored_at: datetime
    is_certificate: bool
    requests: int
    parts: list[str]  # Its deployments, or the levels of a sweep.
    verdict: Verdict
    headline: str
    simulated: bool


class RunFigures(BaseModel):
    """All that is kept of the file, which may also have held prompts and outputs."""

    parts: list[Evidence]
    standings: list[Standing]  # By the objectives in force when it was stored. A certificate has its own.
    certificate: Certificate | None
    warnings: list[str]


class Run(BaseModel):
    entry: RunEntry
    figures: RunFigures


class Runs(BaseModel):
    runs: list[RunEntry]
