"""The sentences that all kinds of destination share."""

from tailgauge.model.alerts import Alert, Announcement, Event
from tailgauge.model.units import format_duration


def lasted_seconds(alert: Alert) -> float | None:
    if alert.resolved_at is None:
        return None
    # The start may come from a node's clock and the end from ours.
    return max((alert.resolved_at - alert.started_at).total_seconds(), 0)


def heading(alert: Alert, event: Event) -> str:
    states = {Event.RESOLVED: "RESOLVED", Event.UPDATED: f"CORRECTION ({alert.severity})"}
    return f"{states.get(event, alert.severity.upper())}: {alert.title}"


def cause(alert: Alert, event: Event) -> str:
    known = alert.cause or "not established"
    if event is Event.UPDATED:
        return f"Corrected cause, in place of the one sent earlier: {known}"
    return f"Cause: {known}"


def ending(alert: Alert) -> str:
    seconds = lasted_seconds(alert)
    ended = "Ended" if seconds is None else f"Ended after {format_duration(seconds)}"
    return f"{ended}: {alert.resolution}" if alert.resolution else ended


def facts(alert: Alert, event: Event) -> dict[str, str]:
    """For destinations that take named fields."""
    seconds = lasted_seconds(alert)
    fields = {
        "resolution": alert.resolution,
        "lasted": None if seconds is None else format_duration(seconds),
        "correction": "This cause replaces the one sent earlier." if event is Event.UPDATED else None,
        "cause": alert.cause or "not established",
        "observed": alert.observed,
        "expected": alert.expected,
        "evidence": "\n".join(alert.evidence),
        "next_step": alert.next_step,
    }
    return {name: text for name, text in fields.items() if text}


def report_title(report: Announcement) -> str:
    label = "[simulated] " if report.simulated else ""
    revision = f", revision {report.revision}" if report.revision > 1 else ""
    whose = "the fleet" if report.tenant is None else f"tenant {report.tenant}"
    return f"{label}SLA {report.verdict.label}: {report.week}{revision}, for {whose}"
