"""The commands that serve, and their flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tailgauge.cli.options import DATABASE_URL_VARIABLE, DEFAULT_URL, Url, command_group
from tailgauge_agent.credentials import ENCRYPTED_ELSEWHERE_HELP

commands = command_group()

Config = Annotated[
    Path | None, typer.Option(readable=False, help="A TOML file with objectives, alerts and these flags.")
]
Host = Annotated[str | None, typer.Option(help="The collector's address. [default: 127.0.0.1]")]
Port = Annotated[int | None, typer.Option(help="The API and OTLP over HTTP. [default: 4318]")]
GrpcPort = Annotated[int | None, typer.Option(help="OTLP over gRPC. [default: 4317]")]
Auth = Annotated[bool, typer.Option("--auth", help="Ask for tokens on loopback too.")]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option("--allow-host", metavar="NAME", help="A reverse proxy's host name. It implies --auth."),
]
TlsCert = Annotated[Path | None, typer.Option(readable=False, help="Serve TLS with this PEM certificate.")]
TlsKey = Annotated[Path | None, typer.Option(readable=False, help="Its private key.")]
EncryptedElsewhere = Annotated[bool, typer.Option("--encrypted-elsewhere", help=ENCRYPTED_ELSEWHERE_HELP)]


def _flags(context: typer.Context) -> dict[str, Any]:
    """A switch that is off, or an empty list, leaves the matter to the config file."""
    given = {key: value for key, value in context.params.items() if key not in ("config", "url")}
    given = {key: value for key, value in given.items() if value is not False and value not in ((), [])}
    return given | {"dashboard": False} if given.pop("no_dashboard", False) else given


def _all_in_one(demo: bool) -> Callable[..., None]:
    folder = "tailgauge-demo" if demo else "tailgauge"
    # Simulated requests must not land among real ones because a variable was left set.
    variable = None if demo else DATABASE_URL_VARIABLE

    def command(
        context: typer.Context,
        data_dir: Annotated[
            Path | None, typer.Option(help=f"Holds the embedded database. [default: ~/.local/share/{folder}]")
        ] = None,
        database_url: Annotated[
            str | None,
            typer.Option(
                metavar="URL", envvar=variable, help="Use this Postgres instead of the embedded one."
            ),
        ] = None,
        config: Config = None,
        host: Host = None,
        port: Port = None,
        grpc_port: GrpcPort = None,
        dashboard_host: Annotated[
            str | None, typer.Option(help="The dashboard's address. [default: 127.0.0.1]")
        ] = None,
        dashboard_port: Annotated[int | None, typer.Option(help="Its port. [default: 8501]")] = None,
        no_dashboard: Annotated[
            bool, typer.Option("--no-dashboard", help="Leave the dashboard out.")
        ] = False,
        agent: Annotated[bool, typer.Option("--agent", help="Also watch this machine.")] = False,
        auth: Auth = False,
        allowed_hosts: AllowedHosts = None,
        tls_cert: TlsCert = None,
        tls_key: TlsKey = None,
        encrypted_elsewhere: EncryptedElsewhere = False,
    ) -> None:
        from tailgauge.cli.settings import load_settings
        from tailgauge_agent.serving import until_stopped, user_data_folder

        with until_stopped("tailgauge"):
            from tailgauge.cli.up import run_up

            run_up(load_settings(config, _flags(context), user_data_folder(folder), demo), config, demo)

    return command


commands.command("up", help="Run Postgres, the collector and the dashboard.")(_all_in_one(demo=False))
commands.command("demo", help="Like up, with a simulated fleet and a real capture, in a folder of its own.")(
    _all_in_one(demo=True)
)


@commands.command()
def collector(
    context: typer.Context,
    database_url: Annotated[
        str | None, typer.Option(metavar="URL", envvar=DATABASE_URL_VARIABLE, help="Your Postgres.")
    ] = None,
    config: Config = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    auth: Auth = False,
    allowed_hosts: AllowedHosts = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    encrypted_elsewhere: EncryptedElsewhere = False,
) -> None:
    """Run one collector on your own Postgres. It keeps nothing on disk, and several can share a database."""
    from tailgauge.cli.settings import load_settings
    from tailgauge_agent.errors import TailgaugeError
    from tailgauge_agent.serving import until_stopped

    with until_stopped("tailgauge"):
        flags = _flags(context) | {"dashboard": False, "agent": False}
        settings = load_settings(config, flags, Path(), demo=False)
        if not settings.database_url:
            raise TailgaugeError(f"say where Postgres is, with --database-url or {DATABASE_URL_VARIABLE}")
        from tailgauge.cli.up import run_up

        run_up(settings, config, demo=False, has_folder=False)


@commands.command()
def dashboard(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    config: Config = None,
    dashboard_host: Annotated[
        str | None, typer.Option("--host", help="The dashboard's address. [default: 127.0.0.1]")
    ] = None,
    dashboard_port: Annotated[int | None, typer.Option("--port", help="Its port. [default: 8501]")] = None,
    auth: Annotated[bool, typer.Option("--auth", help="Ask people to sign in on loopback too.")] = False,
    allowed_hosts: AllowedHosts = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run the dashboard alone, for the collector at --url."""
    from tailgauge.cli.dashboard_start import become_dashboard
    from tailgauge.cli.settings import load_settings

    names = {"dashboard_host": "--host", "dashboard_port": "--port"}
    become_dashboard(load_settings(config, _flags(context), Path(), False, names), url)
