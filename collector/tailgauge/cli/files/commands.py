"""Declares `tailgauge analyze` and `tailgauge import` with their flags.

Each command imports its implementation only when it runs, so that `--help` stays fast.
"""

from pathlib import Path
from typing import Annotated

import typer

from tailgauge.cli.options import (
    DEFAULT_URL,
    CheckOption,
    CollectorUrlOption,
    EncryptedElsewhereOption,
    JsonOption,
    make_command_group,
)
from tailgauge.cli.prometheus import flags

commands = make_command_group()

FilesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE",
        readable=False,
        help="OTLP traces, the agent's samples, saved replies of Prometheus, benchmark results, a table of"
        " requests or GPU logs. The format is recognized by the content, and may be gzipped.",
    ),
]
FileNodeOption = Annotated[
    str | None,
    typer.Option(
        help="The node on which the GPU logs were taken. It must match the node in the spans, if they"
        " name one. [default: the host in the log, or else unnamed-node, unnamed-node-2 and so on]"
    ),
]
FileDeploymentOption = Annotated[
    str | None,
    typer.Option(
        help="The deployment of all requests in benchmark results and tables. For GPU logs, the"
        " deployment that used the GPUs. For Prometheus, that of all the engines that are read."
    ),
]
FileZoneOption = Annotated[
    str | None,
    typer.Option(help="The zone of times that have none, such as Europe/Berlin. [default: this machine's]"),
]
FileStartOption = Annotated[
    str | None,
    typer.Option(
        help="When a file without dates begins, in RFC 3339. It also overrides the date of a vLLM benchmark."
        " [default: such that the file ends at its modification time]"
    ),
]
FileColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="FIELD=HEADING",
        help="What a column of a table of requests holds, as in e2e_ms=elapsed. run=HEADING names a column"
        " that separates runs, and ignore=HEADING leaves one out. It can be given several times.",
    ),
]


@commands.command()
def analyze(
    files: FilesArgument = None,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also write the result as one HTML page with charts, to pass round."
        ),
    ] = None,
    check: CheckOption = False,
    config: Annotated[
        Path | None,
        typer.Option(
            readable=False,
            help="Also evaluate the objectives in this config file. They then decide the result of --check.",
        ),
    ] = None,
    node: FileNodeOption = None,
    deployment: FileDeploymentOption = None,
    zone: FileZoneOption = None,
    start: FileStartOption = None,
    column: FileColumnOption = None,
    prometheus: flags.PrometheusOption = None,
    last: flags.LastOption = None,
    from_: flags.FromOption = None,
    to: flags.ToOption = None,
    selector: flags.SelectorOption = None,
    prometheus_token_file: flags.TokenFileOption = None,
    prometheus_user: flags.UserOption = None,
    prometheus_ca_file: flags.CaFileOption = None,
    prometheus_header: flags.HeaderOption = None,
    encrypted_elsewhere: EncryptedElsewhereOption = False,
) -> None:
    """Print latency percentiles, verdicts and incidents from files, or from a Prometheus.

    No collector is needed. Give spans and samples together, because without samples no neighbor can be named.
    It also reads an evidence bundle, which must then be the only file.
    """
    from tailgauge.cli.files.analyze import run_analyze
    from tailgauge.cli.files.file_options import parse_file_options, require_input
    from tailgauge.cli.prometheus.source import parse_prometheus_flags

    options = parse_file_options(node, deployment, zone, start, column)
    access = (prometheus_token_file, prometheus_user, prometheus_ca_file, prometheus_header)
    request = parse_prometheus_flags(prometheus, last, from_, to, selector, *access, deployment)
    require_input(files, request is not None)
    raise typer.Exit(run_analyze(files or [], options, as_json, check, config, request, html))


@commands.command("import")
def import_(
    files: FilesArgument = None,
    url: CollectorUrlOption = DEFAULT_URL,
    node: FileNodeOption = None,
    deployment: FileDeploymentOption = None,
    zone: FileZoneOption = None,
    start: FileStartOption = None,
    column: FileColumnOption = None,
    prometheus: flags.PrometheusOption = None,
    last: flags.LastOption = None,
    from_: flags.FromOption = None,
    to: flags.ToOption = None,
    selector: flags.SelectorOption = None,
    prometheus_token_file: flags.TokenFileOption = None,
    prometheus_user: flags.UserOption = None,
    prometheus_ca_file: flags.CaFileOption = None,
    prometheus_header: flags.HeaderOption = None,
) -> None:
    """Load files, or a Prometheus's history, into a running collector.

    It reads the same files as `analyze`, and waits up to 15 seconds for the collector to analyze them.
    Importing a file a second time changes nothing.
    """
    from tailgauge.cli.files.file_options import parse_file_options, require_input
    from tailgauge.cli.files.importer import run_import
    from tailgauge.cli.prometheus.source import parse_prometheus_flags

    options = parse_file_options(node, deployment, zone, start, column)
    access = (prometheus_token_file, prometheus_user, prometheus_ca_file, prometheus_header)
    request = parse_prometheus_flags(prometheus, last, from_, to, selector, *access, deployment)
    require_input(files, request is not None)
    run_import(files or [], options, url, request)
