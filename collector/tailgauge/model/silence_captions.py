"""What a silence covers, in the words that the terminal and the dashboard share."""

from tailgauge.model.alerts import Alert, SilencePreview
from tailgauge.model.units import counted

_MAX_LISTED = 10


def describe_coverage(preview: SilencePreview) -> str:
    firing = len(preview.covered) + len(preview.partly_covered) + len(preview.uncovered)
    now = f"It matches {len(preview.covered)} of {counted(firing, 'alert')} firing now."
    later = f" Until it ends, it applies to these alerts: {', '.join(preview.alert_names)}."
    return (now if firing else "No alert is firing now.") + later * bool(preview.alert_names)


def list_coverage(preview: SilencePreview) -> dict[str, list[str]]:
    """Returns the firing alerts and the warnings, under headings."""
    sections = {
        "Covered": _titles(preview.covered),
        "Not covered, as it also hurts something else": _titles(preview.partly_covered),
        "Not covered": _titles(preview.uncovered),
        "It covers nothing as things stand": [f"{line[0].upper()}{line[1:]}" for line in preview.warnings],
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _titles(alerts: list[Alert]) -> list[str]:
    lines = [
        f"{alert.title} ({alert.name}, {alert.severity})"
        + (f", already held back by {alert.silenced_by}" if alert.silenced_by else "")
        for alert in alerts[:_MAX_LISTED]
    ]
    return lines + ([f"and {len(alerts) - _MAX_LISTED:,} more"] if len(alerts) > _MAX_LISTED else [])
