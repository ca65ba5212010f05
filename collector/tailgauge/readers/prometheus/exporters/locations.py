"""Defines where engines run, which is what each exporter's series are matched with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.telemetry.samples import Series
from tailgauge.readers.prometheus.exporters.labels import Labels, Machine, PodName

# An exporter's samples count as the engine's for this long before its first scrape and after its last.
MARGIN_MS = 60_000


@dataclass(frozen=True, eq=False)
class Location:
    """A pod in which an engine or one of its workers runs, or outside Kubernetes the engine's machine."""

    replica_key: tuple[str, str]  # The node and the id of the engine's `Placement`.
    target_labels: Labels
    kind: str
    node: str  # As it is in the keys of our series.
    machine: Machine
    pod: PodName | None
    pod_uid: str | None
    container: str | None  # Which of the pod's containers is the engine's, if that is known.
    start_ms: int
    end_ms: int
    process_labels: Mapping[str, str]  # These mark a process as the engine's own.

    @property
    def simulated_label(self) -> dict[str, str]:
        return {"simulated": "true"} if "simulated" in self.process_labels else {}

    def mark_running(self, times_ms: Ints) -> Mask:
        return (times_ms > self.start_ms) & (times_ms <= self.end_ms)

    def has_rival(self, locations: Iterable["Location"]) -> bool:
        """Whether another engine runs at the same time in its pod, or outside a pod on its machine."""
        return any(
            (other.node, other.pod) == (self.node, self.pod)
            and other.replica_key != self.replica_key
            and min(other.end_ms, self.end_ms) - max(other.start_ms, self.start_ms) > 2 * MARGIN_MS
            for other in locations
        )


class Outcome(StrEnum):
    """What came of looking for an exporter's series for a replica."""

    JOINED = "joined"
    AMBIGUOUS = "ambiguous"
    UNASSIGNED = "unassigned"  # Its machine was found, but not which of the GPUs or containers it uses.


@dataclass
class JoinResult:
    """The series that one exporter gave, and for which replicas. One that it has nothing about is absent."""

    series: list[Series] = field(default_factory=list)
    outcomes: dict[tuple[str, str], Outcome] = field(default_factory=dict)

    def record(self, location: Location, outcome: Outcome) -> None:
        if self.outcomes.get(location.replica_key) is not Outcome.JOINED:
            self.outcomes[location.replica_key] = outcome
