"""Prints the results of `tailgauge analyze` to the terminal."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.files.overview import print_cause_table, print_deployment_table
from tailgauge.cli.terminal import VERDICT_STYLES, make_console, print_indented
from tailgauge.model.benchmarks.nccl import ROW_TITLES, NcclTest, format_row_cells
from tailgauge.model.captions import (
    describe_latency_source,
    describe_request_count,
    describe_tail_verdict,
    label_tail_verdict,
    list_blind_spots,
)
from tailgauge.model.diagnosis.captions import describe_incident_period, format_causes, list_incident_facts
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.ranking import group_by_cause
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.buckets import BoundedPercentiles
from tailgauge.model.latency.captions import PERCENTILE_NAMES, format_mean, format_percentile
from tailgauge.model.latency.summary import DeploymentSummary, FleetSummary, ViewSummary
from tailgauge.model.names import format_location
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.telemetry.tables import TableColumns
from tailgauge.model.times import to_datetime
from tailgauge.model.units import format_count, format_duration
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

# With more than these, the output is an overview.
_MAX_DEPLOYMENTS = 3
_MAX_INCIDENTS = 10
_MAX_ROLLOUTS = 10
_MAX_SHOWN_IN_OVERVIEW = 3  # The incidents, and the rollouts, that an overview has in full.


def print_tables(tables: Sequence[TableColumns]) -> None:
    """Prints what each column of each table of requests was read as, and which were ignored."""
    console = make_console()
    for table in tables:
        console.print(Text.assemble("Columns of ", (table.file, "bold")), soft_wrap=True)
        rows = Table(Column(overflow="fold"), Column(), box=None, show_header=False, pad_edge=False)
        for column in table.columns:
            unit = f", {column.unit} ({column.unit_source})" if column.unit else ""
            rows.add_row(column.heading, column.field + unit + (", by --column" * column.is_chosen_by_user))
        for ignored in table.ignored:
            if ignored.reason:
                rows.add_row(ignored.heading, f"ignored: {ignored.reason}")
        print_indented(console, rows)
        if unknown_headings := [ignored.heading for ignored in table.ignored if not ignored.reason]:
            print_indented(console, f"Ignored as unknown: {', '.join(unknown_headings)}")
        console.print()


def print_summary(summary: FleetSummary) -> None:
    """Prints each deployment with its percentiles, verdict, rollouts and incidents, and what was skipped.

    If that would be long, it prints an overview and only the worst of them.
    """
    console = make_console()
    if not summary.deployments:
        console.print(
            "No inference requests found, and no engine's metrics, so there is nothing to evaluate."
        )
    # The levels of a benchmark are deployments too, and their percentiles are all that there is to show.
    untraced_count = sum(deployment.counted_from == "metrics" for deployment in summary.deployments)
    is_long = len(summary.incidents) > _MAX_INCIDENTS or len(summary.rollouts) > _MAX_ROLLOUTS
    if summary.deployments and (is_long or untraced_count > _MAX_DEPLOYMENTS):
        _print_overview(console, summary)
    else:
        for deployment in summary.deployments:
            _print_deployment(console, deployment, summary)
            for rollout in summary.rollouts:
                if rollout.deployment == deployment.name:
                    _print_rollout(console, rollout)
            for incident in summary.incidents:
                if incident.deployment == deployment.name:
                    _print_incident(console, incident)
            console.print()
    _print_bucket_advice(console, summary.deployments)
    for reason, count in summary.skipped.items():
        console.print(f"Skipped {count:,}: {reason}")


def _print_overview(console: Console, summary: FleetSummary) -> None:
    """Prints the causes of all incidents, each deployment in short, and the worst incidents and rollouts."""
    end = max(deployment.last_request for deployment in summary.deployments)
    groups = group_by_cause(summary.incidents, end)
    if groups:
        print_cause_table(console, groups)
    if len(summary.deployments) > _MAX_DEPLOYMENTS:
        print_deployment_table(console, summary)
        blind_spots = Counter(spot for each in summary.deployments for spot in list_blind_spots(each))
        if blind_spots:
            limits = [
                f"{spot} ({format_count(count, 'deployment')})" for spot, count in blind_spots.most_common(4)
            ]
            console.print(f"Limits of the diagnosis: {'; '.join(limits)}.\n")
    else:
        for deployment in summary.deployments:
            _print_deployment(console, deployment, summary)
            console.print()

    if groups:
        console.print(Text("The worst incident of each main cause", "bold"))
    for group in groups[:_MAX_SHOWN_IN_OVERVIEW]:
        _print_incident(console, group.incidents[0], with_place=True)
    rollouts = sorted(summary.rollouts, key=lambda rollout: (rollout.regression, rollout.at), reverse=True)
    for rollout in rollouts[:_MAX_SHOWN_IN_OVERVIEW]:
        _print_rollout(console, rollout)
    console.print("\nWith --json, you get every deployment, incident and rollout in full.\n")


def _print_deployment(console: Console, deployment: DeploymentSummary, summary: FleetSummary) -> None:
    _print_latencies(console, deployment)
    incident_count = sum(incident.deployment == deployment.name for incident in summary.incidents)
    _print_verdict(console, deployment, incident_count)


def _print_latencies(console: Console, deployment: DeploymentSummary) -> None:
    """Prints a deployment's percentiles, and those of every other source that saw the same requests."""
    title = f"{deployment.name} (simulated)" if deployment.simulated else deployment.name
    console.print(Text.assemble((title, "bold"), f": {_describe_view(deployment)}"))
    _print_latency_table(console, deployment)
    if source := describe_latency_source(deployment):
        console.print(f"{source}\n")
    if deployment.token_gaps_at not in (None, deployment.vantage):
        console.print(f"Those token gaps are from the {deployment.token_gaps_at}.\n")
    for view in deployment.views:
        console.print(f"Also seen, and not counted again: {_describe_view(view)}")
        _print_latency_table(console, view)


def _describe_view(view: ViewSummary) -> str:
    errors = "errors unknown" if view.errors is None else f"{view.errors:,} failed"
    source = f" ({view.source})" if view.source else ""
    is_from_metrics = isinstance(view, DeploymentSummary) and view.counted_from == "metrics"
    place = "by the engine's metrics" if is_from_metrics else f"at the {view.vantage}{source}"
    return f"{describe_request_count(view)}, {errors}, {place}"


def _print_latency_table(console: Console, view: ViewSummary) -> None:
    latencies = view.get_latencies_by_label()
    has_bounds = any(isinstance(latency, BoundedPercentiles) for latency in latencies.values())
    # Bounds are wide, and five columns of them would not fit a terminal.
    names = [name for name in PERCENTILE_NAMES if not (has_bounds and name == "p95")]
    table = Table("", box=None, padding=(0, 1, 0, 0 if has_bounds else 1))
    for heading in ("count", *["mean"] * has_bounds, *map(str.upper, names)):
        table.add_column(heading, justify="right")
    for label, latency in latencies.items():
        if latency:
            mean = [format_mean(latency)] * has_bounds
            table.add_row(
                label, f"{latency.count:,}", *mean, *(format_percentile(latency, name) for name in names)
            )
        else:
            table.add_row(label, "no data")
    console.print(Padding(table, (1, 0, 1, 2 if has_bounds else 1), expand=False))


def _print_verdict(console: Console, deployment: DeploymentSummary, incident_count: int) -> None:
    incidents = format_count(incident_count, "incident") if incident_count else None
    label = label_tail_verdict(deployment, incidents)
    style = VERDICT_STYLES[deployment.verdict] if label == deployment.verdict.label else "bold yellow"
    console.print(Text.assemble("Tail ratio ", (label, style), f". {describe_tail_verdict(deployment)}"))
    if blind_spots := list_blind_spots(deployment):
        console.print(f"Limits of the diagnosis: {'; '.join(blind_spots)}.")
    if not incident_count and deployment.coverage.diagnosed_seconds:
        console.print("No incident found.")


def _print_bucket_advice(console: Console, deployments: Sequence[DeploymentSummary]) -> None:
    """Prints how to settle the tail ratio of the busiest deployment whose buckets leave it undecided."""
    undecided = [deployment for deployment in deployments if deployment.jitter.next_step]
    if undecided:
        busiest = max(undecided, key=lambda deployment: deployment.requests)
        others = f" (--json has this for {len(undecided) - 1:,} more)" if len(undecided) > 1 else ""
        # Without line breaks of ours, the flag can be copied.
        advice = f"The tail ratio of {busiest.name} needs finer buckets{others}. {busiest.jitter.next_step}"
        console.print(advice, soft_wrap=True)


def _print_rollout(console: Console, rollout: Rollout) -> None:
    place = rollout.replicas[0] if len(rollout.replicas) == 1 else f"{len(rollout.replicas):,} replicas"
    details = f" of {format_location(rollout.deployment, place)}, {rollout.at:%Y-%m-%d %H:%M:%S} UTC"
    console.print(Text.assemble("\n", ("rollout", "bold"), details))
    print_indented(console, rollout.summary)


def _print_incident(console: Console, incident: Incident, with_place: bool = False) -> None:
    node = f" on {incident.node}" if incident.node else ""
    place = f" in {incident.place}" if with_place else node
    details = f"{place}, {describe_incident_period(incident)} (incident {incident.id})"
    title = format_causes(incident) + (" (jitter)" if incident.stalls else "")
    console.print(Text.assemble("\n", (title, "bold"), details))
    print_indented(console, f"{incident.summary} {incident.next_step or ''}")
    facts = Table(
        Column(style="dim", no_wrap=True),
        Column(overflow="fold"),
        box=None,
        show_header=False,
        pad_edge=False,
    )
    for heading, lines in list_incident_facts(incident).items():
        facts.add_row(heading, "\n".join(lines))
    print_indented(console, facts)


def print_gpus(all_series: Sequence[Series]) -> None:
    """Prints the median and highest value of each GPU's metrics.

    This is for GPU samples that no diagnosis used, so that the user still sees what was read.
    """
    console = make_console()
    for series in all_series:
        # A fleet's Prometheus has hundreds of GPUs, which the user did not ask about.
        if series.key.scope != "gpu" or series.labels.get(ORIGIN_LABEL) == PROMETHEUS_ORIGIN:
            continue
        times_ms = series.samples.time_unix_ms
        start = to_datetime(times_ms[0] * 1000)
        duration = format_duration((times_ms[-1] - times_ms[0]) / 1000)
        console.print(Text(f"{series.key.id} on {series.key.node}", "bold"))
        console.print(
            f"{format_count(len(times_ms), 'sample')} from {start:%Y-%m-%d %H:%M:%S} UTC, over {duration}"
        )
        table = Table("", Column("median", justify="right"), Column("highest", justify="right"), box=None)
        for metric, values in sorted(series.samples.values.items()):
            known_values = values[~np.isnan(values)]
            if len(known_values):
                median = float(np.median(known_values))
                table.add_row(metric, _format_reading(median), _format_reading(known_values.max()))
        console.print(table, "")


def print_nccl_tests(tests: Sequence[NcclTest]) -> None:
    """Prints each run of nccl-tests, with its time and bus bandwidth at each size."""
    console = make_console()
    for test in tests:
        console.print(Text.assemble((test.title, "bold"), f" ({test.file})"))
        console.print(Text.assemble(f"{test.summary} ", (" ".join(test.problems), "bold red")))
        table = Table(*(Column(title, justify="right") for title in ROW_TITLES), box=None)
        for row in test.rows:
            table.add_row(*format_row_cells(row))
        console.print(table, "")


def _format_reading(value: float) -> str:
    return f"{value:,.2f}" if value < 10 else f"{value:,.0f}"
