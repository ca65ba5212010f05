"""The SLA page."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.standings import Credit, Standing


class BurnDown(BaseModel):
    standing: Standing
    points: list[tuple[datetime, float | None]]  # The share that was left. None after a step without data.
    finding: str


class SlaPage(BaseModel):
    as_of: datetime
    staleness: str  # A warning if `as_of` is too long ago to pass for the present.
    headline: str
    caveats: list[str]
    credits: list[Credit]  # Those that are owed if each period ends as it stands.
    standings: list[Standing]  # The worst first.
    burn_down: BurnDown | None  # None if no objective is the one that was asked for.
