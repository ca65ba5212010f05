"""Prints the tables that stand in for a long list of deployments or incidents in `tailgauge analyze`."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES, print_indented
from tailgauge.model.captions import label_verdict
from tailgauge.model.diagnosis.ranking import CauseGroup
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


def print_cause_table(console: Console, groups: Sequence[CauseGroup]) -> None:
    """Prints a row for each cause and culprit, in the given order."""
    table = Table(Column("cause", overflow="fold"), box=None, pad_edge=False)
    for heading in ("incidents", "replicas", "in all", "worst"):
        table.add_column(heading, justify="right")
    for group in groups[:_MAX_CAUSE_ROWS]:
        counts = (f"{len(group.incidents):,}", f"{group.replica_count:,}")
        table.add_row(group.headline, *counts, format_duration(group.seconds), group.worst_label)
    console.print(Text(format_count(sum(len(group.incidents) for group in groups), "incident"), "bold"))
    print_indented(console, table)
    if other_count := sum(len(group.incidents) for group in groups[_MAX_CAUSE_ROWS:]):
        print_indented(console, f"And {other_count:,} more, with other causes or culprits.")
    console.print()
