"""The `tailgauge-agent` command."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from tailgauge_agent import doctor as examination
from tailgauge_agent import record as recording
from tailgauge_agent import verify as verification
from tailgauge_agent.config import load_config
from tailgauge_agent.credentials import ENCRYPTED_ELSEWHERE_HELP, Credentials
from tailgauge_agent.errors import run_command
from tailgauge_agent.run import run_agent
from tailgauge_agent.serving import log_to_stderr
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.taps.proxy import settings as tapping

EXIT_WRONG_READING = 1
EXIT_NO_READING = 3

app = typer.Typer(
    help="tailgauge's node agent: reads GPU and host counters and relays the engine's spans.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[
    Path | None, typer.Option(readable=False, help="A TOML file of these settings. Flags win.")
]
Collector = Annotated[str | None, typer.Option(metavar="URL", help="Such as http://127.0.0.1:4318.")]
TokenFile = Annotated[
    Path | None,
    typer.Option(readable=False, help="Holds the collector's ingest token. [default: $TAILGAUGE_TOKEN]"),
]
CaFile = Annotated[
    Path | None, typer.Option(readable=False, help="Trust these PEM certificates for an HTTPS collector.")
]
EncryptedElsewhere = Annotated[
    bool | None, typer.Option("--encrypted-elsewhere", help=ENCRYPTED_ELSEWHERE_HELP)
]
Node = Annotated[str | None, typer.Option(help="This node's name. [default: the host name]")]
Instance = Annotated[
    str | None, typer.Option(help="The provider's id of this machine. [default: from cloud-init or DMI]")
]
Host = Annotated[str | None, typer.Option(help="The address to receive spans on. [default: 127.0.0.1]")]
Port = Annotated[int | None, typer.Option(help="OTLP over HTTP, and /metrics. [default: 14318]")]
GrpcPort = Annotated[int | None, typer.Option(help="OTLP over gRPC. [default: 14317]")]
SenderTokenFile = Annotated[
    Path | None,
    typer.Option(readable=False, help="Holds a token with which any program may send spans off loopback."),
]
SenderNamespace = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Off loopback, trust only this Kubernetes namespace's engines and taps. Repeatable.",
    ),
]
Interval = Annotated[int | None, typer.Option(help="Between readings of a GPU. [default: 250]")]
DcgmUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Also read dcgm-exporter, such as http://127.0.0.1:9400/metrics."),
]
ForwardTo = Annotated[
    str | None, typer.Option(metavar="URL", help="Pass a copy of every span to this OTLP endpoint.")
]
ProbeMemory = Annotated[
    bool | None,
    typer.Option(
        "--probe-memory/--no-probe-memory",
        help="Time a small copy in host memory every 5 s, to show a neighbor in another VM. [default: off]",
    ),
]


@app.command()
def run(
    context: typer.Context,
    collector: Collector = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    encrypted_elsewhere: EncryptedElsewhere = None,
    config: ConfigFile = None,
    state_dir: Annotated[
        Path | None, typer.Option(help="Holds the spool. [default: ~/.local/share/tailgauge-agent]")
    ] = None,
    node: Node = None,
    instance: Instance = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    sender_token_file: SenderTokenFile = None,
    sender_namespace: SenderNamespace = None,
    gpu_interval_ms: Interval = None,
    spool_mib: Annotated[int | None, typer.Option(help="The spool's limit. [default: 256]")] = None,
    dcgm_url: DcgmUrl = None,
    forward_to: ForwardTo = None,
    probe_memory: ProbeMemory = None,
) -> None:
    """Sample this node, and forward its engines' spans with the node and GPUs stamped on them."""
    log_to_stderr()
    run_agent(load_config(config, context.params))


@app.command()
def record(
    context: typer.Context,
    output: Annotated[Path, typer.Option(help="The folder for the files.")],
    seconds: Annotated[
        float | None, typer.Option(min=1, max=1e7, help="How long. [default: until Ctrl-C]")
    ] = None,
    config: ConfigFile = None,
    encrypted_elsewhere: EncryptedElsewhere = None,
    node: Node = None,
    instance: Instance = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    sender_token_file: SenderTokenFile = None,
    sender_namespace: SenderNamespace = None,
    gpu_interval_ms: Interval = None,
    dcgm_url: DcgmUrl = None,
    forward_to: ForwardTo = None,
    probe_memory: ProbeMemory = None,
) -> None:
    """As run, but into files that `tailgauge analyze` reads. It needs no collector."""
    log_to_stderr()
    recording.record(load_config(config, context.params), output, seconds)


@app.command()
def tap(
    upstream: Annotated[
        str, typer.Option(metavar="URL", help="An OpenAI-compatible or Ollama server, or a hosted API.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for clients.")] = tapping.PORT,
    otlp_endpoint: Annotated[
        str, typer.Option(metavar="URL", help="The agent or collector that takes the spans, over HTTP.")
    ] = tapping.OTLP_ENDPOINT,
    token_file: TokenFile = None,
    collector_ca_file: CaFile = None,
    encrypted_elsewhere: EncryptedElsewhere = None,
    deployment: Annotated[
        str | None, typer.Option(help="[default: the engine's, if it sends spans, or the upstream's address]")
    ] = None,
    vantage: Annotated[
        tapping.Vantage, typer.Option(help="Whether the tap stands beside the server or its callers.")
    ] = tapping.Vantage.GATEWAY,
    tenant_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="The request header that names the tenant.")
    ] = None,
    forgive_stops: Annotated[
        bool,
        typer.Option(
            "--forgive-stops", help="A client that leaves while tokens flow is a success, not an abort."
        ),
    ] = False,
    ca_file: Annotated[
        Path | None, typer.Option(readable=False, help="Trust these PEM certificates for an HTTPS upstream.")
    ] = None,
    drain_seconds: Annotated[
        float, typer.Option(min=0, max=86400, help="How long open streams may go on after a stop.")
    ] = tapping.DRAIN_SECONDS,
    state_dir: Annotated[
        Path | None, typer.Option(help="Holds the spool. [default: ~/.local/share/tailgauge-agent/tap-PORT]")
    ] = None,
    spool_mib: Annotated[int, typer.Option(min=1, max=2**20, help="The spool's limit.")] = tapping.SPOOL_MIB,
) -> None:
    """Pass requests on to a server, and record their token gaps, refusals, errors and aborts."""
    settings = tapping.Settings(
        upstream=upstream,
        host=host,
        port=port,
        otlp_endpoint=otlp_endpoint,
        credentials=Credentials.given(token_file, collector_ca_file, bool(encrypted_elsewhere)),
        deployment=deployment,
        vantage=vantage,
        tenant_header=tenant_header,
        forgive_stops=forgive_stops,
        ca_file=ca_file,
        drain_seconds=drain_seconds,
        state_dir=state_dir,
        spool_mib=spool_mib,
    )
    # Its imports would count against the memory of the other commands.
    from tailgauge_agent.taps.proxy.running import run_tap

    log_to_stderr()
    run_tap(settings)


@app.command()
def doctor(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigFile = None,
    collector: Collector = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
    encrypted_elsewhere: EncryptedElsewhere = None,
    instance: Instance = None,
    dcgm_url: DcgmUrl = None,
    probe_memory: ProbeMemory = None,
) -> None:
    """Show what this node can and cannot measure, and why."""
    logging.disable()  # The report says it all.
    report = examination.examine(load_config(config, context.params), Procfs())
    print(json.dumps(report, indent=2) if as_json else examination.as_text(report))


@app.command()
def verify(
    gpu: Annotated[int, typer.Option(help="The GPU, as PyTorch numbers it.")] = 0,
    seconds: Annotated[float, typer.Option(min=1, max=60, help="For each of the three loads.")] = 3,
    force: Annotated[bool, typer.Option("--force", help="Run although the GPU is in use.")] = False,
) -> None:
    """Move known amounts of data on a GPU with PyTorch, and compare the readings."""
    checks = verification.verify(gpu, seconds, force)
    print(*checks, sep="\n")
    if failed := [check for check in checks if not check.passed]:
        raise typer.Exit(
            EXIT_WRONG_READING if any(check.read is not None for check in failed) else EXIT_NO_READING
        )


def main() -> None:
    run_command("tailgauge-agent", lambda: app(prog_name="tailgauge-agent"))
