"""The commands for objectives, alerts and reports, and their flags."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tailgauge.cli.options import DEFAULT_URL, AsJson, Check, Url, command_group

commands = command_group()
commands.add_typer(config_commands := command_group("Check a config file."), name="config")
commands.add_typer(alert_commands := command_group("List, try and silence alerts."), name="alerts")


@config_commands.command("check")
def check_config(
    file: Annotated[Path, typer.Argument(metavar="FILE", readable=False)],
    skip_secrets: Annotated[
        bool, typer.Option("--skip-secrets", help="Do not read the variables and files that hold secrets.")
    ] = False,
) -> None:
    """Name the line and the mend of each mistake, or say what the file means."""
    from tailgauge.cli.config_check import run_check

    raise typer.Exit(run_check(file, with_secrets=not skip_secrets))


@commands.command()
def objectives(url: Url = DEFAULT_URL, as_json: AsJson = False, check: Check = False) -> None:
    """Show how each objective stands over its period, with its error budget."""
    from tailgauge.cli.reporting import run_objectives

    raise typer.Exit(run_objectives(url, as_json, check))


@commands.command()
def report(
    week: Annotated[str | None, typer.Option(help="Such as 2026-W51. [default: the last one]")] = None,
    month: Annotated[str | None, typer.Option(help="Such as 2026-12, instead of a week.")] = None,
    start: Annotated[str | None, typer.Option("--from", help="With --to: any range, in RFC 3339.")] = None,
    end: Annotated[str | None, typer.Option("--to", help="Its end, which is not included.")] = None,
    tenant: Annotated[str | None, typer.Option(help="For this tenant alone.")] = None,
    zone: Annotated[str | None, typer.Option(help="Such as Europe/Berlin. [default: the config's]")] = None,
    kind: Annotated[
        Literal["pdf", "html", "xlsx", "csv", "json"] | None,
        typer.Option("--format", case_sensitive=False, help="[default: by the output's suffix, or pdf]"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(readable=False, help="A file, or - to print it. [default: named for it]")
    ] = None,
    revision: Annotated[int | None, typer.Option(help="An earlier revision of an issued week.")] = None,
    reissue: Annotated[
        bool, typer.Option("--reissue", help="First issue a new revision of the week, under today's terms.")
    ] = False,
    check: Check = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Save the SLA report of a week, a month or any range."""
    from tailgauge.cli.reporting import run_report

    wanted = {"week": week, "month": month, "from": start, "to": end, "tenant": tenant, "zone": zone}
    raise typer.Exit(run_report(wanted | {"revision": revision}, kind, output, reissue, check, url))


@alert_commands.command("list")
def list_alerts(url: Url = DEFAULT_URL, as_json: AsJson = False) -> None:
    """Show the alerts that fire, the silences, and any trouble of tailgauge's own."""
    from tailgauge.cli.alerting import run_list

    run_list(url, as_json)


@alert_commands.command("log")
def delivery_log(
    limit: Annotated[int, typer.Option(help="How many.")] = 30,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show the latest messages, and what became of each."""
    from tailgauge.cli.alerting import run_log

    run_log(limit, url, as_json)


@alert_commands.command("test")
def trial(
    destination: Annotated[str | None, typer.Argument(help="[default: all]")] = None,
    config: Annotated[
        Path | None, typer.Option(readable=False, help="Send from here, by this file, with no collector.")
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Send a trial alert and its resolve. Exits with 1 if one does not arrive."""
    from tailgauge.cli.alerting import run_trial

    raise typer.Exit(run_trial(destination, config, url))


@alert_commands.command()
def silence(
    match: Annotated[list[str], typer.Argument(metavar="LABEL=VALUE...", help="Such as deployment=chat.")],
    length: Annotated[str, typer.Option("--for", help="Such as 30m or 2d.")] = "2h",
    comment: Annotated[str, typer.Option(help="Why.")] = "",
    allow_unknown: Annotated[
        bool,
        typer.Option(
            "--allow-unknown", help="Accept a deployment, node, model or tenant that is yet to be seen."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would cover, and save nothing.")
    ] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Hold back the alerts that have all of these labels."""
    from tailgauge.cli.alerting import run_silence

    run_silence(match, length, comment, allow_unknown, dry_run, url)


@alert_commands.command()
def unsilence(silence_id: Annotated[int, typer.Argument(metavar="ID")], url: Url = DEFAULT_URL) -> None:
    """End a silence now."""
    from tailgauge.cli.alerting import run_unsilence

    run_unsilence(silence_id, url)
