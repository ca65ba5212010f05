"""A period of slow or failed requests of one replica, and its cause."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.names import place_of
from tailgauge.model.times import Range, to_datetime
from tailgauge.model.units import Unit, format_amount
from tailgauge_agent.error_classes import ErrorClass

MORE_TRAFFIC = "more traffic than usual"  # As `ruled_out` has it.


class Measurement(BaseModel):
    what: str
    value: float
    normal: float | None
    unit: Unit

    @property
    def label(self) -> str:
        usually = "" if self.normal is None else f" (usually {format_amount(self.normal, self.unit)})"
        return f"{self.what}: {format_amount(self.value, self.unit)}{usually}"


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
    """The defaults stand for what an incident from an older release did not record."""

    id: int | None = None
    deployment: str
    replica: str
    node: str | None
    start: datetime
    end: datetime | None  # None while it is open.
    cause: Cause
    responsible: Responsible = Responsible.UNKNOWN
    slowdown: float | None
    slowdown_interval: tuple[float, float] | None = None
    slowdown_basis: Literal["tpot", "ttft"] = "tpot"
    requests: int | None = None
    tenants: list[str] = []
    culprit: Culprit | None
    # Of `request_failures`: how most of them failed.
    http_status: int | None = None
    error: ErrorClass | None = None
    evidence: list[Measurement] = []
    ruled_out: list[str] = []
    unseen: list[str] = []
    summary: str
    next_step: str | None = None
    group: int | None = None  # The lowest id of those that one neighbor caused together.
    also_hurt: list[str] = []
    simulated: bool

    @property
    def place(self) -> str:
        return place_of(self.deployment, self.replica)

    @property
    def headline(self) -> str:
        return self.cause.label + (f": {self.culprit.name}" if self.culprit and self.culprit.name else "")


class Mark(NamedTuple):
    """As much of an incident as a chart needs."""

    start: datetime
    end: datetime | None
    cause: Cause
    headline: str

    @classmethod
    def of(cls, incident: Incident) -> "Mark":
        return cls(incident.start, incident.end, incident.cause, incident.headline)


class Finding(NamedTuple):
    incident: Incident
    seen: Range  # As far as the data goes, even if the incident is open.
    cleared: frozenset[Cause] = frozenset()  # As in `ruled_out`. It is not stored.

    def closed(self) -> "Finding":
        return self._replace(incident=self.incident.model_copy(update={"end": to_datetime(self.seen.end_us)}))


class Revision(NamedTuple):
    """A change to the stored incidents."""

    stored_id: int | None  # None adds one.
    finding: Finding | None  # None withdraws it.
