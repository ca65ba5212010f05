"""Describes incidents in words, for the terminal, pages, alerts and reports."""

from collections.abc import Sequence

from tailgauge.model.diagnosis.causes import ResponsibleParty
from tailgauge.model.diagnosis.incidents import CauseShare, Incident, Stalls
from tailgauge.model.units import UNKNOWN, format_count, format_duration, format_seconds

RESPONSIBLE_LABELS = {
    ResponsibleParty.US: "the team that runs the replica",
    ResponsibleParty.PROVIDER: "the provider",
    ResponsibleParty.UNKNOWN: "not established",
}
# What to add to the figures of stalls that were not measured from single token gaps, by their basis.
STALL_CAVEATS = {
    "engine_histogram": "estimated from the engine's histogram",
    "tpot": "estimated from mean gaps",
}

_MAX_TENANTS_NAMED = 5


def describe_slowdown(incident: Incident) -> str | None:
    """Returns a phrase such as "1.43× (1.38 to 1.49) the TPOT expected for its load", if it was measured.

    Jitter has none, because a mean would make its stalls look harmless.
    """
    if incident.slowdown is None or incident.stalls:
        return None
    interval = " ({:.2f} to {:.2f})".format(*incident.slowdown_interval) if incident.slowdown_interval else ""
    latency = "TPOT" if incident.slowdown_basis == "tpot" else "prefill time"
    return f"{incident.slowdown:.2f}×{interval} the {latency} expected for its load"


def describe_stalls(stalls: Stalls) -> str:
    """Returns a phrase such as "27 stalls, one every 4.1 s, each adding 250 ms to a token gap of 160 ms"."""
    in_a_row = f"about {stalls.per_burst} in a row" if stalls.per_burst else "one"
    interval = _format_interval(stalls.burst_every_seconds)
    description = (
        f"{format_count(stalls.count, 'stall')}, {in_a_row} every {interval},"
        f" each adding {format_seconds(stalls.mean_seconds)} to a token gap of"
        f" {format_seconds(stalls.ordinary_gap_seconds)}"
    )
    caveat = STALL_CAVEATS.get(stalls.basis)
    return f"{description} ({caveat})" if caveat else description


def describe_harm(incident: Incident) -> str | None:
    """Returns the phrase for the stalls of jitter, or else that for the slowdown."""
    return describe_stalls(incident.stalls) if incident.stalls else describe_slowdown(incident)


def format_stalls(stalls: Stalls) -> str:
    """Says in few words how long and how frequent stalls were, such as "250 ms every 4.1 s"."""
    in_a_row = f", {stalls.per_burst} in a row" if stalls.per_burst else ""
    interval = _format_interval(stalls.burst_every_seconds)
    return f"{format_seconds(stalls.mean_seconds)}{in_a_row} every {interval}"


def format_harm(slowdown: float | None, stalls: Stalls | None) -> str:
    """Returns an incident's size for a table's cell, such as "1.43×" or "stalls of 250 ms every 4.1 s"."""
    if stalls:
        return f"stalls of {format_stalls(stalls)}"
    return UNKNOWN if slowdown is None else f"{slowdown:.2f}×"


def _format_interval(seconds: float) -> str:
    return format_seconds(seconds) if seconds < 1 else f"{seconds:,.1f} s"


def format_causes(incident: Incident) -> str:
    """Returns the causes as the API names them, such as "gpu_neighbor and gpu_throttling"."""
    return " and ".join(part.cause.value for part in incident.causes)


def format_share(part: CauseShare) -> str:
    """Returns a cause's share with any interval, such as "52% (44 to 60%)"."""
    if not part.share_interval:
        return f"{part.share:.0%}"
    low, high = part.share_interval
    return f"{part.share:.0%} ({100 * low:.0f} to {high:.0%})"


def list_shares(incident: Incident) -> list[str]:
    """Returns a line for each cause and for the unexplained rest, unless one cause accounts for it all."""
    if not incident.is_divided:
        return []
    lines = []
    for part in incident.causes:
        culprit = f", by {part.culprit.label}" if part.culprit else ""
        node = f", on {part.node}" if part.node not in (None, incident.node) else ""
        lines.append(f"{format_share(part)} {part.cause.label}{culprit}{node}")
    if incident.unexplained_share:
        lines.append(f"{incident.unexplained_share:.0%} unexplained")
    return lines


def list_responsible(incident: Incident) -> list[str]:
    """Says who has to fix the incident. If that differs between its causes, each cause has a line."""
    if len({part.responsible for part in incident.causes}) == 1:
        return [RESPONSIBLE_LABELS[incident.responsible]]
    return [f"{RESPONSIBLE_LABELS[part.responsible]} ({part.cause.label})" for part in incident.causes]


def describe_affected_requests(incident: Incident) -> str | None:
    """Returns a phrase such as "120 requests of acme, globex", or None if no request is known to be hurt."""
    if not incident.requests:
        return None
    description = format_count(incident.requests, "request")
    if incident.tenants:
        description += f" of {', '.join(incident.tenants[:_MAX_TENANTS_NAMED])}"
    if len(incident.tenants) > _MAX_TENANTS_NAMED:
        description += f" and {len(incident.tenants) - _MAX_TENANTS_NAMED} more"
    return description


def list_incident_facts(incident: Incident) -> dict[str, list[str]]:
    """Returns the facts behind an incident's summary, as lines under headings, without empty ones."""
    candidates: dict[str, Sequence[str | None]] = {
        "Jitter" if incident.stalls else "Slowdown": [describe_harm(incident)],
        "Shares": list_shares(incident),
        "Affected": [describe_affected_requests(incident)],
        "Also hurt": incident.also_hurt,
        "Responsible": list_responsible(incident),
        "Evidence": [measurement.label for measurement in incident.evidence],
        "Ruled out": ["; ".join(incident.ruled_out)],
        "Not seen": ["; ".join(incident.unseen)],
    }
    return {heading: [line for line in lines if line] for heading, lines in candidates.items() if any(lines)}


def describe_incident_period(incident: Incident) -> str:
    """Says when an incident began, in UTC, and how long it lasted or that it is still open."""
    start = f"{incident.start:%Y-%m-%d %H:%M:%S} UTC"
    if incident.end is None:
        return f"since {start}, still open"
    return f"{start}, for {format_duration((incident.end - incident.start).total_seconds())}"
