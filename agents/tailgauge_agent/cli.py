"""The `tailgauge-agent` command."""

import json
import socket
from pathlib import Path
from typing import Annotated

import typer

from tailgauge_agent import doctor as examination
from tailgauge_agent.errors import TailgaugeError, run_command
from tailgauge_agent.protocol import AGENT_GRPC_PORT, AGENT_HTTP_PORT
from tailgauge_agent.run import run_agent
from tailgauge_agent.serving import log_to_stderr, user_data_folder
from tailgauge_agent.sources.procfs import Procfs

app = typer.Typer(
    help="tailgauge's node agent: reads GPU and host counters and relays the engine's spans.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    collector: Annotated[str, typer.Option(metavar="URL", help="Such as http://127.0.0.1:4318.")],
    state_dir: Annotated[
        Path | None, typer.Option(help="Holds the spool. [default: ~/.local/share/tailgauge-agent]")
    ] = None,
    node: Annotated[str | None, typer.Option(help="This node's name. [default: the host name]")] = None,
    host: Annotated[str, typer.Option(help="The address to receive spans on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="OTLP over HTTP, and /metrics.")
    ] = AGENT_HTTP_PORT,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="OTLP over gRPC.")] = AGENT_GRPC_PORT,
) -> None:
    """Sample this node, and forward its engines' spans with the node and GPUs stamped on them."""
    name = (socket.gethostname() if node is None else node).strip()
    if not name or not name.isprintable():
        raise TailgaugeError(f"{name!r} cannot be a node's name; give another with --node")
    log_to_stderr()
    run_agent(collector, name, state_dir or user_data_folder("tailgauge-agent"), host, port, grpc_port)


@app.command()
def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show what this node can and cannot measure, and why."""
    report = examination.examine(socket.gethostname(), Procfs())
    print(json.dumps(report, indent=2) if as_json else examination.as_text(report))


def main() -> None:
    run_command("tailgauge-agent", app)
