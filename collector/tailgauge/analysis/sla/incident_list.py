"""A report's incidents, and their totals by cause and by who is responsible."""

from collections.abc import Callable, Sequence, Set
from zoneinfo import ZoneInfo

from tailgauge.model.calendars import local
from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.history import Window
from tailgauge.model.incidents import Finding
from tailgauge.model.sla_report import IncidentTotal, ReportedIncident
from tailgauge.model.times import SECOND_US, Range, join_ranges, to_unix_us

_RESPONSIBLE = {
    Responsible.US: "The service's operator",
    Responsible.PROVIDER: "The infrastructure provider",
    Responsible.UNKNOWN: "Not established",
}
OUTAGES = (Cause.ENGINE_STALL, Cause.GPU_FAULT)


def listed(
    findings: Sequence[Finding],
    span: Range,
    zone: ZoneInfo,
    windows: Sequence[Window],
    tenant: str | None,
    deployments: Set[str],
) -> list[ReportedIncident]:
    """A tenant gets those that touched its requests, and outages in which no span says whose they were."""
    rows = []
    for incident, seen, _ in findings:
        outage = incident.cause in OUTAGES and not incident.tenants and incident.deployment in deployments
        part = seen.cut_to(span)
        if part.length_us and (tenant is None or tenant in incident.tenants or outage):
            closed = join_ranges((one.span for one in windows if one.applies_to(incident.deployment)), 0)
            rows.append(
                ReportedIncident(
                    id=incident.id or 0,
                    deployment=incident.deployment,
                    simulated=incident.simulated,
                    start=local(part.start_us, zone),
                    end=local(part.end_us, zone),
                    cause=incident.cause,
                    responsible=incident.responsible,
                    slowdown=incident.slowdown,
                    in_maintenance=any(part.cut_to(one) == part for one in closed),
                    replica=None if tenant else incident.replica,
                    requests=None if tenant else incident.requests,
                    summary=None if tenant else incident.summary,
                )
            )
    return rows


def totals(
    incidents: Sequence[ReportedIncident], earlier: Sequence[ReportedIncident] | None
) -> tuple[list[IncidentTotal], list[IncidentTotal]]:
    def by(key_of: Callable[[ReportedIncident], str], labels: dict[str, str]) -> list[IncidentTotal]:
        rows = [
            IncidentTotal(
                key=key,
                label=label,
                incidents=len(own := [one for one in incidents if key_of(one) == key]),
                seconds=_open_seconds(own),
                previous_incidents=None if earlier is None else sum(key_of(one) == key for one in earlier),
            )
            for key, label in labels.items()
        ]
        return sorted(
            (row for row in rows if row.incidents or row.previous_incidents), key=lambda row: -row.seconds
        )

    return (
        by(lambda one: one.cause, {cause.value: cause.label for cause in Cause}),
        by(lambda one: one.responsible, {who.value: label for who, label in _RESPONSIBLE.items()}),
    )


def _open_seconds(incidents: Sequence[ReportedIncident]) -> float:
    spans = join_ranges((Range(to_unix_us(one.start), to_unix_us(one.end)) for one in incidents), 0)
    return sum(span.length_us for span in spans) / SECOND_US
