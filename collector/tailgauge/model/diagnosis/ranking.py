"""Orders and groups incidents by the harm that they did, for an overview of many.

An incident that is still open counts as having lasted until `end`.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from tailgauge.model.diagnosis.captions import format_harm
from tailgauge.model.diagnosis.incidents import Incident, Symptom


class CauseGroup(NamedTuple):
    """The incidents that have the same causes and culprits, the most harmful first."""

    headline: str
    incidents: list[Incident]
    seconds: float  # Their durations together.

    @property
    def replica_count(self) -> int:
        return len({incident.place for incident in self.incidents})

    @property
    def worst_label(self) -> str:
        """The size of the one with the highest slowdown."""
        return label_size(max(self.incidents, key=lambda incident: incident.slowdown or 0))


def sort_by_harm(incidents: Iterable[Incident], end: datetime) -> list[Incident]:
    """Puts outages first and a replica's own causes last, and otherwise goes by the time that was lost."""

    def rank(incident: Incident) -> tuple[bool, bool, float]:
        lost_ratio = 1 - 1 / incident.slowdown if incident.slowdown else 1
        is_outage = incident.symptom is Symptom.OUTAGE
        return not is_outage, incident.is_own and not is_outage, -lost_ratio * measure_seconds(incident, end)

    return sorted(incidents, key=rank)


def group_by_cause(incidents: Iterable[Incident], end: datetime) -> list[CauseGroup]:
    """Returns the groups in the order of their most harmful incidents."""
    groups: dict[str, list[Incident]] = {}
    for incident in sort_by_harm(incidents, end):
        groups.setdefault(incident.headline, []).append(incident)
    return [
        CauseGroup(headline, group, sum(measure_seconds(incident, end) for incident in group))
        for headline, group in groups.items()
    ]


def measure_seconds(incident: Incident, end: datetime) -> float:
    return max(((incident.end or end) - incident.start).total_seconds(), 0)


def label_size(incident: Incident) -> str:
    """Returns how bad an incident was, in few words."""
    if incident.symptom is Symptom.OUTAGE:
        return "outage"
    # Its slowdown is measured against its load, so it would read about 1× however slow the requests were.
    if all(cause.traits.follows_traffic for cause in incident.cause_set) and not incident.is_major:
        return "from its load"
    return format_harm(incident.slowdown, incident.stalls)
