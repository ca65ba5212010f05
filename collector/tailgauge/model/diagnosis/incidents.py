"""An incident: a period in which one replica's requests were slow or failed, with its cause and evidence."""

from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, model_validator

from tailgauge.model.diagnosis.causes import Cause, CauseKind, ResponsibleParty
from tailgauge.model.names import format_location
from tailgauge.model.times import TimeRange, to_datetime
from tailgauge.model.units import Unit, format_amount
from tailgauge_agent.shared.error_classes import ErrorClass

# The entry of `Incident.ruled_out` that says that traffic did not rise. Stored incidents have these words.
RULED_OUT_MORE_TRAFFIC = "more traffic than usual"

# Users hardly notice a smaller slowdown, so it wakes nobody and drains no replica.
MIN_MAJOR_SLOWDOWN = 1.2
# Jitter is major if a stall makes a gap at least this many times as long as an ordinary one, and stalls take
# at least this share of the time. Stalls of that length which double the P99 of the gaps take half as much.
_MIN_MAJOR_STALL_FACTOR = 2
_MIN_MAJOR_STALLED_RATIO = 0.02
# A smaller part of an incident rounds to 0%, and is not shown as unexplained.
_MIN_UNEXPLAINED_SHARE = 0.005


class Measurement(BaseModel):
    """One figure in an incident's evidence: its value during the incident, beside its baseline."""

    what: str  # What was measured, in words.
    value: float
    normal: float | None  # The baseline value, if it is known.
    unit: Unit

    @property
    def label(self) -> str:
        baseline = "" if self.normal is None else f" (usually {format_amount(self.normal, self.unit)})"
        return f"{self.what}: {format_amount(self.value, self.unit)}{baseline}"


class Culprit(BaseModel):
    """The process that caused an incident."""

    pid: str | None
    name: str | None
    pod: str | None = None
    deployment: str | None = None  # Set if the process is another engine that tailgauge monitors.

    @property
    def label(self) -> str:
        """The process in words, such as "trainer (pid 7001, pod batch-1)"."""
        identifiers = {"pid": self.pid, "pod": self.pod, "deployment": self.deployment}
        details = ", ".join(f"{kind} {value}" for kind, value in identifiers.items() if value)
        name = self.name or "an unnamed process"
        return f"{name} ({details})" if details else name


class Symptom(StrEnum):
    """What a replica's users saw during an incident. The values are stored."""

    SLOWDOWN = "slowdown"  # Most tokens came later.
    JITTER = "jitter"  # Most tokens came on time, and now and then all of the batch stalled.
    OUTAGE = "outage"  # Requests got no tokens, or failed.


class Stalls(BaseModel):
    """The long token gaps of a jitter incident that the replica's own prefills do not explain.

    One stall delays every running request, and counts once.
    """

    count: int
    mean_seconds: float  # How much longer than an ordinary gap one of them was.
    ordinary_gap_seconds: float  # The median gap of that time, or the mean if there are no single gaps.
    every_seconds: float  # The mean time from one to the next.
    # What they were measured from: token gaps, the engine's histogram, or the suspect's bursts and TPOT.
    basis: Literal["token_gaps", "engine_histogram", "tpot"]
    # How many come in a row, if each burst of a neighbor slowed several steps, as time slicing does.
    per_burst: int | None = None

    @property
    def burst_seconds(self) -> float:
        """How long one stalled gap, or one burst of them, lasts."""
        return (self.per_burst or 1) * (self.ordinary_gap_seconds + self.mean_seconds)

    @property
    def burst_every_seconds(self) -> float:
        """The mean time from one stall, or one burst of them, to the next."""
        return (self.per_burst or 1) * self.every_seconds

    @property
    def is_major(self) -> bool:
        """Whether the stalls are both long against an ordinary gap, and frequent for their length."""
        stalled_gap_seconds = self.ordinary_gap_seconds + self.mean_seconds
        is_long = stalled_gap_seconds >= _MIN_MAJOR_STALL_FACTOR * self.ordinary_gap_seconds
        return is_long and self.mean_seconds >= _MIN_MAJOR_STALLED_RATIO * self.every_seconds


class CauseShare(BaseModel):
    """One cause of an incident, with its share of the time that the replica's load does not explain."""

    cause: Cause
    share: float  # From 0 to 1. What the shares of an incident leave of 1 is unexplained.
    share_interval: tuple[float, float] | None = None  # About a 95% interval, if there are several causes.
    culprit: Culprit | None
    responsible: ResponsibleParty = ResponsibleParty.UNKNOWN
    node: str | None = None  # Where it was found. None stands for the incident's node.

    @property
    def headline(self) -> str:
        """The cause, and the culprit's name if there is one, such as "GPU neighbor: trainer"."""
        if self.culprit and self.culprit.name:
            return f"{self.cause.label}: {self.culprit.name}"
        return self.cause.label

    @property
    def origin(self) -> object:
        """A key for the job behind the cause, or just the cause if no culprit is named.

        The key leaves out the pid, because each of a job's workers has one. It leaves out the cause too,
        because a job can hurt one replica's GPU and another's CPU. It is stored in the keys of alerts.
        """
        culprit = self.culprit
        return (culprit.name or culprit.pid, culprit.pod, culprit.deployment) if culprit else self.cause


class Incident(BaseModel):
    """A period in which one replica's requests were slow or failed.

    A field has a default if incidents stored by an older release may lack it.
    """

    id: int | None = None
    deployment: str
    replica: str
    node: str | None
    start: datetime
    end: datetime | None  # None while it is open.
    symptom: Symptom = Symptom.SLOWDOWN
    stalls: Stalls | None = None  # Set if the symptom is jitter.
    # Every cause found, the largest first. `cause`, `responsible` and `culprit` are those of the first.
    causes: list[CauseShare] = []
    cause: Cause
    responsible: ResponsibleParty = ResponsibleParty.UNKNOWN
    # Observed time over the time that its load explains. It is None if that could not be measured, and for a
    # stall, a lost GPU, rate limiting or failing requests.
    slowdown: float | None
    slowdown_interval: tuple[float, float] | None = None  # About a 95% interval.
    slowdown_basis: Literal["tpot", "ttft"] = "tpot"  # The latency that `slowdown` is about.
    requests: int | None = None  # How many were affected.
    tenants: list[str] = []
    culprit: Culprit | None
    # For the cause `request_failures`, these two say how most of the requests failed.
    http_status: int | None = None
    error: ErrorClass | None = None
    evidence: list[Measurement] = []
    ruled_out: list[str] = []  # Other causes that were looked for and not found, in words.
    unseen: list[str] = []  # What could not be observed, in words.
    summary: str
    next_step: str | None = None
    # If one neighbor hurt several replicas at once: the lowest id of their incidents, and the other replicas.
    group: int | None = None
    also_hurt: list[str] = []
    simulated: bool

    @model_validator(mode="after")
    def _fill_from_cause(self) -> Self:
        """Derive the symptom and the list of causes of an incident that was given only its one cause."""
        if not self.causes:
            self.causes = [
                CauseShare(cause=self.cause, share=1, culprit=self.culprit, responsible=self.responsible)
            ]
        traits = self.cause.traits
        if self.slowdown is None and (traits.is_outage or traits.fails_requests):
            self.symptom = Symptom.OUTAGE
        return self

    @property
    def place(self) -> str:
        """The deployment and replica in words, such as "chat on gpu-07"."""
        return format_location(self.deployment, self.replica)

    @property
    def headline(self) -> str:
        """Each cause with its culprit's name, such as "GPU neighbor: trainer and GPU throttling"."""
        causes = " and ".join(part.headline for part in self.causes)
        return f"{causes} (jitter)" if self.symptom is Symptom.JITTER else causes

    @property
    def cause_set(self) -> frozenset[Cause]:
        """Its causes without their order, which can change from one analysis to the next."""
        return frozenset(part.cause for part in self.causes)

    @property
    def culprits(self) -> list[Culprit]:
        """The culprits of all its causes, each once."""
        return list({part.culprit.label: part.culprit for part in self.causes if part.culprit}.values())

    def get_node(self, part: CauseShare) -> str | None:
        """Return the node of one of its causes. Those of a replica on several nodes can differ."""
        return part.node or self.node

    @property
    def has_outside_cause(self) -> bool:
        return any(cause.kind.is_outside for cause in self.cause_set)

    @property
    def is_own(self) -> bool:
        """Whether every cause lies in the replica's traffic, configuration or engine."""
        return all(cause.kind is CauseKind.OWN for cause in self.cause_set)

    @property
    def unexplained_share(self) -> float:
        """What the shares of its causes leave of 1."""
        rest = 1 - sum(part.share for part in self.causes)
        return rest if rest >= _MIN_UNEXPLAINED_SHARE else 0

    @property
    def is_divided(self) -> bool:
        """Whether it has several causes, or one that does not account for all of it."""
        return len(self.causes) > 1 or self.unexplained_share > 0

    @property
    def is_major(self) -> bool:
        """Whether its stalls or its slowdown are large enough to wake somebody, and to drain the replica."""
        return bool(self.stalls and self.stalls.is_major) or (self.slowdown or 1) >= MIN_MAJOR_SLOWDOWN

    @property
    def is_minor(self) -> bool:
        """Whether they are smaller than that. An incident with neither figure is not major or minor."""
        return (self.stalls is not None or self.slowdown is not None) and not self.is_major


class IncidentMarker(NamedTuple):
    """The part of an incident that a chart needs in order to shade it."""

    start: datetime
    end: datetime | None
    cause: Cause
    headline: str

    @classmethod
    def from_incident(cls, incident: Incident) -> "IncidentMarker":
        return cls(incident.start, incident.end, incident.cause, incident.headline)


class Finding(NamedTuple):
    """An incident, together with what the analysis knows about it and the API does not show."""

    incident: Incident
    time_range: TimeRange  # For an open incident, this ends where its data ends.
    ruled_out_causes: frozenset[Cause] = frozenset()  # Only a fresh analysis has these. They are not stored.

    def to_closed(self) -> "Finding":
        """Return a copy whose incident ends where its data ends."""
        closed = self.incident.model_copy(update={"end": to_datetime(self.time_range.end_us)})
        return self._replace(incident=closed)


class IncidentRevision(NamedTuple):
    """A change to the stored incidents. It adds, replaces or withdraws one."""

    stored_id: int | None  # None adds a new incident.
    finding: Finding | None  # None withdraws the stored incident.
