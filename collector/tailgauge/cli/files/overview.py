"""Prints the tables that stand in for a long list of deployments or incidents in `tailgauge analyze`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES, print_indented
from tailgauge.model.captions import label_verdict
from tailgauge.model.diagnosis.captions import format_harm
from tailgauge.model.diagnosis.incidents import Incident, Symptom
from tailgauge.model.latency.captions import format_percentile
from tailgauge.model.latency.summary import FleetSummary
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.units import UNKNOWN, format_count, format_duration

_MAX_DEPLOYMENT_ROWS = 20
_MAX_CAUSE_ROWS = 8


def print_deployment_table(console: Console, summary: FleetSummary) -> None:
    """Prints a row for each deployment. Those with incidents come first, and then those with a breach."""
    incident_counts = Counter(incident.deployment for incident in summary.incidents)
    deployments = sorted(
        summary.deployments, key=lambda each: (-incident_counts[each.name], each.verdict.sort_order)
    )
    table = Table(Column("deployment", overflow="fold"), box=None, pad_edge=False)
    for heading in ("requests", "failed", "TTFT P99", "incidents"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("tail ratio")
    for deployment in deployments[:_MAX_DEPLOYMENT_ROWS]:
        # Without a baseline, finding no incident means nothing.
        is_count_known = incident_counts[deployment.name] or deployment.coverage.diagnosed_seconds
        table.add_row(
            f"{deployment.name} (simulated)" if deployment.simulated else deployment.name,
            f"{deployment.requests:,}",
            UNKNOWN if deployment.errors is None else f"{deployment.errors:,}",
            format_percentile(deployment.get_latency(LatencyMetric.TTFT), "p99"),
            f"{incident_counts[deployment.name]:,}" if is_count_known else UNKNOWN,
            Text(label_verdict(deployment), VERDICT_STYLES[deployment.verdict]),
        )
    console.print(table)
    if others := deployments[_MAX_DEPLOYMENT_ROWS:]:
        verdicts = ", ".join(
            f"{count} {label}" for label, count in Counter(map(label_verdict, others)).items()
        )
        console.print(f"And {format_count(len(others), 'more deployment')}: {verdicts}.")
    console.print()


def print_cause_table(console: Console, incidents: Sequence[Incident], end: datetime) -> None:
    """Prints the incidents' causes and culprits, those that did the most harm first."""
    groups: dict[str, list[Incident]] = {}
    for incident in sort_by_harm(incidents, end):
        groups.setdefault(incident.headline, []).append(incident)
    table = Table(Column("cause", overflow="fold"), box=None, pad_edge=False)
    for heading in ("incidents", "replicas", "in all", "worst"):
        table.add_column(heading, justify="right")
    for headline, group in list(groups.items())[:_MAX_CAUSE_ROWS]:
        worst = max(group, key=lambda incident: incident.slowdown or 0)
        table.add_row(
            headline,
            f"{len(group):,}",
            f"{len({incident.place for incident in group}):,}",
            format_duration(sum(_measure_seconds(incident, end) for incident in group)),
            "outage" if worst.symptom is Symptom.OUTAGE else format_harm(worst.slowdown, worst.stalls),
        )
    console.print(Text(format_count(len(incidents), "incident"), "bold"))
    print_indented(console, table)
    if others := list(groups.values())[_MAX_CAUSE_ROWS:]:
        print_indented(console, f"And {sum(map(len, others)):,} more, with other causes or culprits.")
    console.print()


def sort_by_harm(incidents: Sequence[Incident], end: datetime) -> list[Incident]:
    """Puts outages first and a replica's own causes last, and otherwise goes by the time that was lost."""

    def rank(incident: Incident) -> tuple[bool, bool, float]:
        lost_ratio = 1 - 1 / incident.slowdown if incident.slowdown else 1
        is_outage = incident.symptom is Symptom.OUTAGE
        return not is_outage, incident.is_own and not is_outage, -lost_ratio * _measure_seconds(incident, end)

    return sorted(incidents, key=rank)


def _measure_seconds(incident: Incident, end: datetime) -> float:
    """Returns how long an incident lasted. One that is still open has lasted until `end`."""
    return max(((incident.end or end) - incident.start).total_seconds(), 0)
