"""A summary for the terminal."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES, print_indented, terminal
from tailgauge.model.baselines import Baselines, Redeploy
from tailgauge.model.captions import blind_spots, incident_facts, verdict_sentence, when
from tailgauge.model.explanations import Explanations
from tailgauge.model.incidents import Incident
from tailgauge.model.samples import Series
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, Summary, View
from tailgauge.model.times import to_datetime
from tailgauge.model.units import UNKNOWN, Unit, counted, format_amount, format_duration, format_seconds

_SPLIT_TITLES = ("Queue", "Own prefill", "Own decode", "Waiting on the batch", "Unexplained")
_BAR_CHARACTERS = 30


def print_summary(summary: Summary) -> None:
    console = terminal()
    if not summary.deployments:
        console.print("No inference requests found, so there is nothing to judge.")
    for deployment in summary.deployments:
        incidents = [incident for incident in summary.incidents if incident.deployment == deployment.name]
        redeploys = [redeploy for redeploy in summary.redeploys if redeploy.deployment == deployment.name]
        _print_deployment(console, deployment, incidents, redeploys)
    for reason, count in summary.skipped.items():
        console.print(f"Skipped {count:,}: {reason}")


def _print_deployment(
    console: Console, deployment: DeploymentSummary, incidents: list[Incident], redeploys: list[Redeploy]
) -> None:
    label = " (simulated)" if deployment.simulated else ""
    console.print(Text.assemble((deployment.name + label, "bold"), f": {_counts(deployment)}"))
    console.print(Padding(_latency_table(deployment), (1, 0, 1, 1), expand=False))
    if deployment.token_gaps_at not in (None, deployment.vantage):
        console.print(f"Those token gaps are from the {deployment.token_gaps_at}.\n")
    for view in deployment.views:
        console.print(f"Also seen, and not counted again: {_counts(view)}")
        console.print(Padding(_latency_table(view), (1, 0, 1, 1), expand=False))
    verdict = deployment.verdict
    label, style = verdict.label, VERDICT_STYLES[verdict]
    if verdict is Verdict.MET and incidents:  # One that slows every request alike leaves the ratio met.
        label, style = f"{label}, but with {counted(len(incidents), 'incident')}", "bold yellow"
    console.print(Text.assemble("Tail ratio ", (label, style), f". {verdict_sentence(deployment)}"))
    if limits := blind_spots(deployment):
        console.print(f"Limits of the diagnosis: {'; '.join(limits)}.")
    if not incidents and deployment.coverage.diagnosed_seconds:
        console.print("No incident found.")
    for redeploy in redeploys:
        console.print(
            Text.assemble(
                "\n", ("redeploy", "bold"), f" of {redeploy.replica}, {redeploy.at:%Y-%m-%d %H:%M:%S} UTC"
            )
        )
        print_indented(console, redeploy.summary)
    for incident in incidents:
        place = f" on {incident.node}" if incident.node else ""
        console.print(
            Text.assemble(
                "\n", (incident.cause.value, "bold"), f"{place}, {when(incident)} (incident {incident.id})"
            )
        )
        print_indented(console, f"{incident.summary} {incident.next_step or ''}")
        facts = Table(
            Column(style="dim", no_wrap=True),
            Column(overflow="fold"),
            box=None,
            show_header=False,
            pad_edge=False,
        )
        for heading, lines in incident_facts(incident).items():
            facts.add_row(heading, "\n".join(lines))
        print_indented(console, facts)
    console.print()


def print_explanations(explanations: Explanations) -> None:
    console = terminal()
    for one in explanations.requests:
        name = (one.request_id or one.trace_id) + (" (simulated)" if one.simulated else "")
        whose = f", for {one.tenant}" if one.tenant else ""
        console.print(
            Text.assemble(
                (name, "bold"),
                f"\n{one.deployment} on {one.replica}, {one.start:%Y-%m-%d %H:%M:%S} UTC{whose}",
            )
        )
        if one.prompt_tokens is not None and one.output_tokens is not None:
            batch = f", in a batch of {one.batch_size:.0f}" if one.batch_size else ""
            console.print(f"{one.prompt_tokens:,} tokens in and {one.output_tokens:,} out{batch}")
        console.print(f"\n{one.summary}\n")
        for view in one.views:
            times = f"TTFT {format_seconds(view.ttft_seconds)}, {format_seconds(view.e2e_seconds)} in all"
            console.print(f"At the {view.vantage}: {view.outcome}, {times}.\n")
        if one.split and one.e2e_seconds:
            table = Table(
                "", Column(justify="right"), Column(justify="right"), "", box=None, show_header=False
            )
            for title, (_, seconds) in zip(_SPLIT_TITLES, one.split, strict=True):
                share = seconds / one.e2e_seconds
                shown = "-" * (seconds < 0) + format_seconds(abs(seconds))
                table.add_row(title, shown, f"{share:.0%}", "#" * round(_BAR_CHARACTERS * min(share, 1)))
            console.print(table, "")
        for gpu in dict.fromkeys([*one.prefill.gpus, *one.decode.gpus]):
            phases = [phase.gpus.get(gpu, {}) for phase in (one.prefill, one.decode)]
            table = Table(
                gpu, Column("prefill", justify="right"), Column("decode", justify="right"), box=None
            )
            for metric in dict.fromkeys([*phases[0], *phases[1]]):
                unit = next(unit for unit in get_args(Unit) if metric.endswith(unit) and unit != "per_second")
                table.add_row(
                    metric,
                    *(format_amount(one[metric], unit) if metric in one else UNKNOWN for one in phases),
                )
            console.print(table, "")
        for incident in one.incidents:
            console.print(Text.assemble((f"Incident {incident.id}", "bold"), f": {incident.summary}\n"))
    if explanations.omitted_spans:
        console.print(
            f"Those are the slowest. {counted(explanations.omitted_spans, 'more span')} had this id."
        )


def print_baselines(baselines: Baselines) -> None:
    if not baselines.baselines:
        print("No replica has been analysed yet.")
        return
    columns = (
        Column(title, overflow="fold")
        for title in ("deployment", "replica", "state", "since (UTC)", "learned from", "setup")
    )
    table = Table(*columns, box=None)
    for one in baselines.baselines:
        name = one.deployment + (" (simulated)" if one.simulated else "")
        table.add_row(
            name,
            one.replica,
            one.state,
            f"{one.since:%Y-%m-%d %H:%M}",
            format_duration(one.clean_seconds),
            one.setup,
        )
    terminal().print(table)


def _counts(view: View) -> str:
    errors = "errors unknown" if view.errors is None else f"{view.errors:,} failed"
    return (
        f"{counted(view.requests, 'request')}, {errors}, at the {view.vantage}"
        + f" ({view.source})" * bool(view.source)
    )


def _latency_table(view: View) -> Table:
    table = Table("", box=None)
    for heading in ("count", "P50", "P90", "P95", "P99"):
        table.add_column(heading, justify="right")
    for name, latency in view.latencies().items():
        if latency:
            table.add_row(
                name,
                f"{latency.count:,}",
                *map(format_seconds, (latency.p50, latency.p90, latency.p95, latency.p99)),
            )
        else:
            table.add_row(name, "no data")
    return table


def print_gpus(all_series: Sequence[Series]) -> None:
    """What was read of GPUs that no diagnosis used."""
    console = terminal()
    for series in (one for one in all_series if one.key.scope == "gpu"):
        times_ms = series.samples.time_unix_ms
        first, length = to_datetime(times_ms[0] * 1000), format_duration((times_ms[-1] - times_ms[0]) / 1000)
        console.print(Text(f"{series.key.id} on {series.key.node}", "bold"))
        console.print(f"{counted(len(times_ms), 'sample')} from {first:%Y-%m-%d %H:%M:%S} UTC, over {length}")
        table = Table("", Column("median", justify="right"), Column("highest", justify="right"), box=None)
        for metric, values in sorted(series.samples.values.items()):
            if len(known := values[~np.isnan(values)]):
                table.add_row(
                    metric,
                    *(f"{value:,.{2 if value < 10 else 0}f}" for value in (np.median(known), known.max())),
                )
        console.print(table, "")
