"""A slow period of one replica, and its cause."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel

from tailgauge.model.times import Range, to_datetime


class Cause(StrEnum):
    GPU_NEIGHBOR = "gpu_neighbor"
    CPU_NEIGHBOR = "cpu_neighbor"
    OWN_LOAD = "own_load"
    UNEXPLAINED = "unexplained"

    @property
    def label(self) -> str:
        return _LABELS[self]


_LABELS = {
    Cause.GPU_NEIGHBOR: "GPU neighbor",
    Cause.CPU_NEIGHBOR: "CPU neighbor",
    Cause.OWN_LOAD: "Own load",
    Cause.UNEXPLAINED: "Unexplained",
}


class Culprit(BaseModel):
    pid: str | None
    name: str | None
    pod: str | None = None
    deployment: str | None = None  # Set if it is another watched engine.

    @property
    def label(self) -> str:
        parts = {"pid": self.pid, "pod": self.pod, "deployment": self.deployment}
        details = ", ".join(f"{kind} {value}" for kind, value in parts.items() if value)
        return (self.name or "an unnamed process") + (f" ({details})" if details else "")


class Incident(BaseModel):
    deployment: str
    replica: str
    node: str | None
    start: datetime
    end: datetime | None  # None while it is open.
    cause: Cause
    slowdown: float | None
    culprit: Culprit | None
    summary: str
    simulated: bool

    @property
    def headline(self) -> str:
        return self.cause.label + (f": {self.culprit.name}" if self.culprit and self.culprit.name else "")


class Finding(NamedTuple):
    incident: Incident
    seen: Range  # As far as the data goes, even if the incident is open.

    def closed(self) -> "Finding":
        return self._replace(incident=self.incident.model_copy(update={"end": to_datetime(self.seen.end_us)}))


class Revision(NamedTuple):
    """A change to the stored incidents."""

    stored_id: int | None  # None adds one.
    finding: Finding | None  # None withdraws it.
