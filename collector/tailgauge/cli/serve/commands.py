"""Defines the commands that run servers: `up`, `demo`, `collector` and `dashboard`.

Each flag but `--config` and `--url` overrides a key in the config file's `[server]` table. The parameters are
named after those keys, which is why the commands pass on `context.params` instead of using them one by one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tailgauge.cli.options import DATABASE_URL_VARIABLE, DEFAULT_URL, CollectorUrlOption, make_command_group
from tailgauge_agent.shared.credentials import ENCRYPTED_ELSEWHERE_HELP

commands = make_command_group()

_UP_HELP = """Run Postgres, the collector and the dashboard.

It starts an embedded Postgres unless you name your own, and migrates it. If Postgres, the dashboard or the
agent dies, it is started again. Ctrl-C or SIGTERM stops them all. Port 0 picks a free port, and the start-up
message shows which. Without --config, the stored objectives stay in force and no alert is sent.
"""
_DEMO_HELP = """Run everything on a simulated fleet and one real capture.

It sends 50 minutes of history from six simulated H100 nodes, and then continues live. A GPU neighbor, a CPU
neighbor, a traffic burst and a hot GPU each recur every 40 minutes. One deployment has no tracing, and has
had a rollout. The demo also replays a real capture of vLLM, moved to end a few minutes ago.

So that simulated requests stay apart from real ones, it has a separate data folder, and ignores
TAILGAUGE_DATABASE_URL and a config file's data_dir and database_url. It uses the objectives of
examples/demo.toml unless you give --config, and it sends no heartbeat.
"""
_DASHBOARD_HOST_HELP = (
    "The address that the dashboard listens on. Any but loopback needs tokens and TLS. [default: 127.0.0.1]"
)
_DASHBOARD_PORT_HELP = "The dashboard's port. [default: 8501]"
_DATABASE_URL_FORM = "as postgresql://user:password@host:5432/name"

_ConfigOption = Annotated[
    Path | None,
    typer.Option(readable=False, help="A TOML file with objectives, alerts and settings. Flags override it."),
]
_HostOption = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="The address that the collector listens on. Any but loopback needs tokens and TLS."
        " [default: 127.0.0.1]",
    ),
]
_PortOption = Annotated[
    int | None, typer.Option(help="The port for the API and OTLP over HTTP. [default: 4318]")
]
_GrpcPortOption = Annotated[int | None, typer.Option(help="The port for OTLP over gRPC. [default: 4317]")]
_AuthOption = Annotated[bool, typer.Option("--auth", help="Require tokens on loopback too.")]
_AllowedHostsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        metavar="NAME",
        help="Accept requests for this host name, such as a reverse proxy's. It can be repeated, and"
        " implies --auth.",
    ),
]
_TlsCertOption = Annotated[
    Path | None, typer.Option(readable=False, help="Serve TLS with this PEM certificate.")
]
_TlsKeyOption = Annotated[Path | None, typer.Option(readable=False, help="The certificate's private key.")]
_EncryptedElsewhereOption = Annotated[
    bool, typer.Option("--encrypted-elsewhere", help=ENCRYPTED_ELSEWHERE_HELP)
]


def _collect_overrides(context: typer.Context) -> dict[str, Any]:
    """Returns the settings that flags override. A switch that is off, or an empty list, overrides nothing."""
    overrides = {
        name: value
        for name, value in context.params.items()
        if name not in ("config", "url") and value is not False and value not in ((), [])
    }
    if overrides.pop("no_dashboard", False):
        overrides["dashboard"] = False
    return overrides


def _make_up_command(demo: bool) -> Callable[..., None]:
    """Returns the function of `up` or of `demo`. They take the same flags, with different defaults."""
    folder_name = "tailgauge-demo" if demo else "tailgauge"
    # Simulated requests must not be stored among real ones because a variable was left set.
    database_variable = None if demo else DATABASE_URL_VARIABLE
    data_dir_help = (
        "The folder for the embedded Postgres and the logs. The default follows XDG_DATA_HOME."
        f" [default: ~/.local/share/{folder_name}]"
    )

    def run_everything(
        context: typer.Context,
        data_dir: Annotated[Path | None, typer.Option(help=data_dir_help)] = None,
        database_url: Annotated[
            str | None,
            typer.Option(
                metavar="URL",
                envvar=database_variable,
                help=f"Use this Postgres instead of the embedded one, {_DATABASE_URL_FORM}.",
            ),
        ] = None,
        config: _ConfigOption = None,
        host: _HostOption = None,
        port: _PortOption = None,
        grpc_port: _GrpcPortOption = None,
        dashboard_host: Annotated[
            str | None, typer.Option(metavar="ADDRESS", help=_DASHBOARD_HOST_HELP)
        ] = None,
        dashboard_port: Annotated[int | None, typer.Option(help=_DASHBOARD_PORT_HELP)] = None,
        no_dashboard: Annotated[
            bool, typer.Option("--no-dashboard", help="Do not run the dashboard.")
        ] = False,
        agent: Annotated[
            bool,
            typer.Option("--agent", help="Also run an agent for this machine, on ports 14317 and 14318."),
        ] = False,
        auth: _AuthOption = False,
        allowed_hosts: _AllowedHostsOption = None,
        tls_cert: _TlsCertOption = None,
        tls_key: _TlsKeyOption = None,
        encrypted_elsewhere: _EncryptedElsewhereOption = False,
    ) -> None:
        from tailgauge.cli.serve.settings import load_settings
        from tailgauge_agent.shared.daemon import exit_on_signal, find_user_data_folder

        with exit_on_signal("tailgauge"):
            from tailgauge.cli.serve.up import run_up

            overrides = _collect_overrides(context)
            settings = load_settings(config, overrides, find_user_data_folder(folder_name), demo)
            run_up(settings, config, demo)

    return run_everything


commands.command("up", help=_UP_HELP)(_make_up_command(demo=False))
commands.command("demo", help=_DEMO_HELP)(_make_up_command(demo=True))


@commands.command()
def collector(
    context: typer.Context,
    database_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar=DATABASE_URL_VARIABLE,
            help=f"Your Postgres, {_DATABASE_URL_FORM}. Prefer the variable if it holds a password.",
        ),
    ] = None,
    config: _ConfigOption = None,
    host: _HostOption = None,
    port: _PortOption = None,
    grpc_port: _GrpcPortOption = None,
    auth: _AuthOption = False,
    allowed_hosts: _AllowedHostsOption = None,
    tls_cert: _TlsCertOption = None,
    tls_key: _TlsKeyOption = None,
    encrypted_elsewhere: _EncryptedElsewhereOption = False,
) -> None:
    """Run only the collector, on your own Postgres.

    It keeps nothing on disk, and several collectors can share a database. Its alerts link to the
    dashboard_url of the config file.
    """
    from tailgauge.cli.serve.settings import load_settings
    from tailgauge_agent.shared.daemon import exit_on_signal
    from tailgauge_agent.shared.errors import TailgaugeError

    with exit_on_signal("tailgauge"):
        overrides = _collect_overrides(context) | {"dashboard": False, "agent": False}
        settings = load_settings(config, overrides, Path(), demo=False)
        if not settings.database_url:
            raise TailgaugeError(f"say where Postgres is, with --database-url or {DATABASE_URL_VARIABLE}")
        from tailgauge.cli.serve.up import run_up

        run_up(settings, config, demo=False, has_data_folder=False)


@commands.command()
def dashboard(
    context: typer.Context,
    url: CollectorUrlOption = DEFAULT_URL,
    config: _ConfigOption = None,
    dashboard_host: Annotated[
        str | None, typer.Option("--host", metavar="ADDRESS", help=_DASHBOARD_HOST_HELP)
    ] = None,
    dashboard_port: Annotated[int | None, typer.Option("--port", help=_DASHBOARD_PORT_HELP)] = None,
    auth: Annotated[bool, typer.Option("--auth", help="Require people to sign in on loopback too.")] = False,
    allowed_hosts: _AllowedHostsOption = None,
    tls_cert: _TlsCertOption = None,
    tls_key: _TlsKeyOption = None,
) -> None:
    """Run only the dashboard, for the collector at --url."""
    from tailgauge.cli.serve.dashboard import exec_dashboard
    from tailgauge.cli.serve.settings import load_settings

    flags_by_setting = {"dashboard_host": "--host", "dashboard_port": "--port"}
    settings = load_settings(config, _collect_overrides(context), Path(), False, flags_by_setting)
    exec_dashboard(settings, url)
