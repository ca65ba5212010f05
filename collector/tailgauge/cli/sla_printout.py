"""Objectives, alerts and deliveries for the terminal."""

from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from tailgauge.cli.terminal import VERDICT_STYLES, print_indented, terminal
from tailgauge.model.alerts import Alerts, Delivery, Severity, SilencePreview
from tailgauge.model.silence_captions import describe_coverage, list_coverage
from tailgauge.model.sla_captions import delivery_outcome, quiet_sentence, standing_basis
from tailgauge.model.standings import Standing

_SEVERITY_STYLES = {Severity.CRITICAL: "bold red", Severity.WARNING: "bold yellow", Severity.NOTICE: "bold"}


def print_standings(standings: Sequence[Standing]) -> None:
    console = terminal()
    for one in standings:
        marks = "".join(f" ({mark})" for mark in ("contractual", "simulated") if getattr(one, mark))
        verdict = (one.verdict_label, VERDICT_STYLES[one.verdict])
        console.print(Text.assemble((one.objective, "bold"), f" for {one.subject.label}{marks}: ", verdict))
        budget = f" Error budget ({one.budget.period}): {one.budget.label}." if one.budget else ""
        print_indented(console, f"{one.description}. {one.reason}{budget}")
        print_indented(console, Text(standing_basis(one), "dim"))


def print_alerts(alerts: Alerts) -> None:
    console = terminal()
    for problem in alerts.problems:
        console.print(Text.assemble(("tailgauge itself: ", "bold red"), problem))
    if sentence := quiet_sentence(alerts):
        console.print(sentence)
    for alert in (one for one in alerts.alerts if not one.resolved_at):
        muted = f", held back by {alert.silenced_by}" if alert.silenced_by else ""
        since = f" (since {alert.started_at:%Y-%m-%d %H:%M:%S} UTC{muted})"
        console.print(
            Text.assemble((alert.severity, _SEVERITY_STYLES[alert.severity]), f" {alert.title}{since}")
        )
        lines = [f"Observed: {alert.observed}", f"Expected: {alert.expected}", alert.cause, alert.next_step]
        print_indented(console, "\n".join(filter(None, lines)))
        print_indented(console, Text(_pairs(alert.labels), "dim"))
    for silence in alerts.silences:
        until = f"until {silence.end:%Y-%m-%d %H:%M} UTC"
        console.print(f"Silence {silence.id}: {_pairs(silence.match)}, {until}. {silence.comment}")


def print_silence_preview(preview: SilencePreview) -> None:
    console = terminal()
    console.print(Text(describe_coverage(preview)))
    for heading, lines in list_coverage(preview).items():
        console.print(Text(f"{heading}:", "bold"))
        print_indented(console, Text("\n".join(lines)))


def print_deliveries(deliveries: Sequence[Delivery]) -> None:
    if not deliveries:
        print("No message has been sent yet.")
        return
    titles = ("made (UTC)", "to", "event", "about", "outcome")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None)
    for one in deliveries:
        table.add_row(
            f"{one.created_at:%m-%d %H:%M:%S}", one.destination, one.event, one.title, delivery_outcome(one)
        )
    terminal().print(table)


def _pairs(labels: dict[str, str]) -> str:
    return " ".join(f"{label}={value}" for label, value in labels.items())
