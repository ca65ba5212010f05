"""One neighbor that hurts several replicas is one problem."""

from collections.abc import Sequence
from datetime import UTC, datetime

from tailgauge.model.causes import Kind
from tailgauge.model.incidents import Incident

_NEVER = datetime.max.replace(tzinfo=UTC)


def grouped(incidents: Sequence[Incident]) -> list[Incident]:
    """The same incidents, with `group` and `also_hurt` set where one culprit overlaps itself on a node."""
    chains: dict[tuple[object, ...], list[list[Incident]]] = {}
    for incident in sorted(incidents, key=lambda one: one.start):
        if incident.node and incident.cause.kind in (Kind.NEIGHBOR, Kind.SUSPECTED):
            culprit = incident.culprit
            # One job's workers have a pid each, and it can hurt one replica's GPU and another's CPU.
            who = (
                (culprit.name or culprit.pid, culprit.pod, culprit.deployment) if culprit else incident.cause
            )
            groups = chains.setdefault((incident.node, who), [])
            if groups and incident.start < max(one.end or _NEVER for one in groups[-1]):
                groups[-1].append(incident)
            else:
                groups.append([incident])
    changes: dict[int | None, dict[str, object]] = {}
    for members in (group for groups in chains.values() for group in groups):
        if len(places := {one.place for one in members}) > 1:
            first = min(one.id or 0 for one in members)
            changes |= {
                one.id: {"group": first, "also_hurt": sorted(places - {one.place})} for one in members
            }
    return [one.model_copy(update=changes[one.id]) if one.id in changes else one for one in incidents]
