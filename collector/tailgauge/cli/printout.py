"""A summary for the terminal."""

from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tailgauge.model.captions import blind_spots, verdict_sentence, when
from tailgauge.model.incidents import Incident
from tailgauge.model.samples import Series
from tailgauge.model.summary import DeploymentSummary, Summary, Verdict
from tailgauge.model.times import to_datetime
from tailgauge.model.units import counted, format_duration, format_seconds

_VERDICT_STYLES = {
    Verdict.MET: "bold green",
    Verdict.BREACHED: "bold red",
    Verdict.TOO_LITTLE_DATA: "bold yellow",
}


def print_summary(summary: Summary) -> None:
    console = _console()
    if not summary.deployments:
        console.print("No inference requests found, so there is nothing to judge.")
    for deployment in summary.deployments:
        incidents = [incident for incident in summary.incidents if incident.deployment == deployment.name]
        _print_deployment(console, deployment, incidents)
    for reason, count in summary.skipped.items():
        console.print(f"Skipped {count:,}: {reason}")


def _print_deployment(console: Console, deployment: DeploymentSummary, incidents: list[Incident]) -> None:
    errors = "errors unknown" if deployment.errors is None else f"{deployment.errors:,} failed"
    label = " (simulated)" if deployment.simulated else ""
    console.print(
        Text.assemble(
            (deployment.name + label, "bold"), f": {counted(deployment.requests, 'request')}, {errors}"
        )
    )
    console.print(Padding(_latency_table(deployment), (1, 0, 1, 1), expand=False))
    verdict = deployment.jitter.verdict
    console.print(
        Text.assemble(
            "Tail ratio ", (verdict.label, _VERDICT_STYLES[verdict]), f". {verdict_sentence(deployment)}"
        )
    )
    if limits := blind_spots(deployment):
        console.print(f"Limits of the diagnosis: {'; '.join(limits)}.")
    if not incidents and deployment.coverage.diagnosed_seconds:
        console.print("No incident found.")
    for incident in incidents:
        place = f" on {incident.node}" if incident.node else ""
        console.print(Text.assemble("\n", (incident.cause.value, "bold"), f"{place}, {when(incident)}"))
        console.print(Padding(incident.summary, (0, 0, 0, 2), expand=False))
    console.print()


def _latency_table(deployment: DeploymentSummary) -> Table:
    table = Table("", box=None)
    for heading in ("count", "P50", "P90", "P95", "P99"):
        table.add_column(heading, justify="right")
    for name, latency in deployment.latencies().items():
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
    console = _console()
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


def _console() -> Console:
    # Names are users' text, so nothing in them may be taken for markup.
    return Console(markup=False, emoji=False, highlight=False)
