"""The commands and their flags. Each imports its own machinery, so that `--help` answers at once."""

import atexit
import gc
import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from tailgauge.cli import (
    certify_commands,
    data_commands,
    database_commands,
    server_commands,
    sla_commands,
    token_commands,
)
from tailgauge.cli.options import DEFAULT_URL, AsJson, Check, Url, command_group
from tailgauge.service.tuning import collect_seldom
from tailgauge_agent.errors import run_command

app = command_group()
app.add_typer(server_commands.commands)
app.add_typer(sla_commands.commands)
app.add_typer(certify_commands.commands)
app.add_typer(data_commands.commands)
app.add_typer(database_commands.commands)
app.add_typer(token_commands.commands, name="token")

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...",
        readable=False,
        help="OTLP traces, samples, benchmark results, CSV or nvidia-smi logs.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tailgauge {version('tailgauge')}")
        raise typer.Exit


@app.callback()
def tailgauge(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tail latency of LLM inference: when it strayed, and whose fault that was."""


LogNode = Annotated[str | None, typer.Option(help="For nvidia-smi logs: the node that they are from.")]
LogDeployment = Annotated[str | None, typer.Option(help="For results and nvidia-smi logs: their deployment.")]
LogZone = Annotated[str | None, typer.Option(help="For times without a zone. [default: this machine's]")]
LogStart = Annotated[str | None, typer.Option(help="For files without dates: when they begin, in RFC 3339.")]


@app.command()
def analyze(
    files: Files,
    as_json: AsJson = False,
    check: Check = False,
    config: Annotated[
        Path | None, typer.Option(readable=False, help="Also judge them by this file's objectives.")
    ] = None,
    node: LogNode = None,
    deployment: LogDeployment = None,
    zone: LogZone = None,
    start: LogStart = None,
) -> None:
    """Verdicts and incidents from files, with no server."""
    from tailgauge.cli.analyze import run_analyze
    from tailgauge.cli.log_facts import log_facts

    raise typer.Exit(run_analyze(files, log_facts(node, deployment, zone, start), as_json, check, config))


@app.command("import")
def import_(
    files: Files,
    url: Url = DEFAULT_URL,
    node: LogNode = None,
    deployment: LogDeployment = None,
    zone: LogZone = None,
    start: LogStart = None,
) -> None:
    """Load the same files into a running collector. Doing it twice changes nothing."""
    from tailgauge.cli.importing import run_import
    from tailgauge.cli.log_facts import log_facts

    run_import(files, log_facts(node, deployment, zone, start), url)


Operand = Annotated[
    str, typer.Argument(help="FILE, FILE#NAME, DEPLOYMENT, or DEPLOYMENT#PERIOD, such as chat#2026-W51.")
]


@app.command()
def compare(
    a: Operand,
    b: Operand,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if B is clearly worse, 3 on too little data.")
    ] = False,
) -> None:
    """Two runs, deployments or periods side by side, with intervals."""
    from tailgauge.cli.comparing import run_compare

    raise typer.Exit(run_compare(a, b, url, as_json, check))


@app.command()
def explain(
    given: Annotated[str, typer.Argument(metavar="ID", help="A trace id or a request id.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE...]", readable=False, help="Look here instead of asking a collector."),
    ] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Say where one request's time went."""
    from tailgauge.cli.asking import run_explain

    run_explain(given, files or [], url, as_json)


@app.command()
def evidence(
    incident: Annotated[int, typer.Argument(help="The incident's id.")],
    output: Annotated[
        Path | None,
        typer.Option(readable=False, help="[default: incident-ID.zip, or incident-ID-real-names.zip]"),
    ] = None,
    real_names: Annotated[
        bool, typer.Option("--real-names", help="Keep all names and ids, also those of other customers.")
    ] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Save an incident's evidence bundle, for a provider."""
    from tailgauge.cli.asking import run_evidence

    run_evidence(incident, output, real_names, url)


@app.command()
def baseline(
    action: Annotated[Literal["show", "pin", "unpin", "reset"], typer.Argument()] = "show",
    deployment: Annotated[str | None, typer.Argument(help="Needed for all but show.")] = None,
    replica: Annotated[str | None, typer.Option(help="Only this replica of it.")] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show what counts as normal, pin it so that it stays, or reset it so that it is learned anew."""
    from tailgauge.cli.asking import run_baseline

    run_baseline(None if action == "show" else action, deployment, replica, url, as_json)


def main() -> None:
    # Our children exec at once, so gRPC's fork handlers would only print noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # The fits are small, and more threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_seldom()
    atexit.register(gc.freeze)
    run_command("tailgauge", lambda: app(prog_name="tailgauge"))
