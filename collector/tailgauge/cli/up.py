"""`tailgauge up`, `demo` and `collector`: start everything in order, watch it, and stop it in reverse."""

import gc
import logging
import os
import shlex
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tailgauge.bundled import bundled_folder
from tailgauge.cli.companions import Companion, agent_companion, dashboard_companion
from tailgauge.cli.dashboard_start import dashboard_settings
from tailgauge.cli.options import DATABASE_URL_VARIABLE
from tailgauge.cli.settings import Settings
from tailgauge.cli.tokens import demand_a_token, record_supplied, supplied_tokens
from tailgauge.client import Client
from tailgauge.model.access import TokenRole
from tailgauge.service.access.keyring import Keyring
from tailgauge.service.live_config import LiveConfig
from tailgauge.store.database import Database
from tailgauge.store.embedded import EmbeddedPostgres, embedded_postgres
from tailgauge.store.restored_access import finish_restore
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.credentials import Credentials
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import AGENT_GRPC_PORT, AGENT_HTTP_PORT
from tailgauge_agent.tls import checked_tls, require_tls

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_WATCH_SECONDS = 1
_RESTART_PAUSE_SECONDS = 10


def run_up(settings: Settings, config_path: Path | None, demo: bool, has_folder: bool = True) -> None:
    serving.log_to_stderr()
    # A demo's heartbeat would hide that the real collector is down.
    config = LiveConfig(config_path or (bundled_folder("examples") / "demo.toml" if demo else None), not demo)
    tls, supplied = checked_tls(settings.tls_cert, settings.tls_key), supplied_tokens()
    with ExitStack() as stack:
        # Ports first: a taken one should not cost a database start.
        ports = _Ports(settings, stack)
        if ports.exposed:
            require_tls(ports.exposed, bool(tls), settings.encrypted_elsewhere)
        why_tokens = ports.why_tokens()
        pages = ports.dashboard and dashboard_settings(settings, ports.dashboard, bool(why_tokens))
        if has_folder:
            stack.enter_context(serving.own_folder(settings.data_dir, "--data-dir"))

        postgres = (
            None if settings.database_url else stack.enter_context(embedded_postgres(settings.data_dir))
        )
        database = stack.enter_context(
            closing(Database(postgres.url if postgres else settings.database_url or ""))
        )
        migrate(database)
        finish_restore(database)
        record_supplied(database, supplied)
        if why_tokens:
            demand_a_token(database, why_tokens, _flags_for_the_database(settings))
        # These take a second to load, which a mistake above need not wait for.
        from tailgauge.service.collector import Doors, run_collector

        host, listener, keyring = ports.http.getsockname()[0], ports.http, Keyring(database)
        collector_url = own_url = serving.url_to_dial(
            host, serving.port_of(listener), "https" if tls else "http"
        )
        private = None
        # The certificate need not name an address that our own programs can dial.
        if (demo or pages or ports.agent) and (tls or serving.is_exposed(listener)):
            private = stack.enter_context(serving.listen(_LOOPBACK, 0, ""))
            own_url = serving.url_to_dial(_LOOPBACK, serving.port_of(private))
        companions = []
        if pages and ports.dashboard:
            pages.collector_url = collector_url
            token = keyring.issue_own("dashboard", TokenRole.ADMIN) if pages.oidc else ""
            companions.append(dashboard_companion(ports.dashboard, own_url, settings.data_dir, pages, token))
        if ports.agent:
            token = keyring.issue_own("agent", TokenRole.INGEST)
            companions.append(agent_companion(ports.agent, own_url, settings.data_dir, token))

        grpc_port = serving.release(ports.grpc)
        dashboard_url = settings.dashboard_url or (companions[0].address if pages else None)
        doors = Doors(keyring if why_tokens else None, [settings.host, *settings.allowed_hosts], tls, private)
        stack.enter_context(
            run_collector(
                database, listener, host, grpc_port, config, dashboard_url, settings.trace_url, doors
            )
        )
        gc.freeze()  # Each full collection would walk through all the modules, and stall a page.
        if demo:
            _start_demo(own_url, keyring.issue_own("demo", TokenRole.ADMIN), stack)
        for companion in companions:
            stack.callback(companion.stop)
            companion.start()
        for companion in companions:
            companion.wait_until_ready()

        places = {companion.title: companion.address for companion in companions}
        grpc_url = serving.url_to_dial(host, grpc_port, "grpcs" if tls else "grpc")
        places["Collector"] = f"{collector_url} (API, OTLP over HTTP), {grpc_url}"
        places["Data"] = str(settings.data_dir.absolute()) if postgres else "in the database that you named"
        if why_tokens:
            places["Access"] = "by token; see `tailgauge token --help`"
        print(
            "tailgauge is running. Ctrl-C stops it.",
            *(f"  {title:<10} {place}" for title, place in places.items()),
            sep="\n",
            flush=True,
        )
        _keep_running([*filter(None, [postgres]), *companions])


class _Ports:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self._settings = settings
        self.exposed: str | None = None

        def claim(host: str, port: int, flag: str) -> socket.socket:
            listener = stack.enter_context(serving.listen(host, port, flag))
            self.exposed = self.exposed or (host if serving.is_exposed(listener) else None)
            return listener

        self.http = claim(settings.host, settings.port, "--port")
        self.grpc = claim(settings.host, settings.grpc_port, "--grpc-port")
        self.dashboard = (
            claim(settings.dashboard_host, settings.dashboard_port, "--dashboard-port")
            if settings.dashboard
            else None
        )
        flag = "a separate `tailgauge-agent run`"
        self.agent = [
            claim(_LOOPBACK, port, flag) for port in (AGENT_HTTP_PORT, AGENT_GRPC_PORT) if settings.agent
        ]

    def why_tokens(self) -> str | None:
        settings = self._settings
        if self.exposed:
            return f"the address {self.exposed}"
        if settings.allowed_hosts:
            return f"the host name {settings.allowed_hosts[0]}"
        return "this set-up" if settings.asks_for_tokens else None


def _flags_for_the_database(settings: Settings) -> str:
    if not settings.database_url:
        return f" --data-dir {shlex.quote(str(settings.data_dir.absolute()))}"
    # The URL is not repeated, as it may hold a password.
    return "" if settings.database_url == os.environ.get(DATABASE_URL_VARIABLE) else " --database-url URL"


def _start_demo(collector_url: str, token: str, stack: ExitStack) -> None:
    from tailgauge.cli.demo import DemoFeed

    print("Simulating the fleet's last hour and loading the real capture...", flush=True)
    feed = DemoFeed(stack.enter_context(closing(Client(collector_url, Credentials(token=token)))))
    feed.send_history()
    stack.enter_context(serving.background("demo", feed.run))


def _keep_running(parts: list[EmbeddedPostgres | Companion]) -> None:
    while True:
        time.sleep(_WATCH_SECONDS)
        for part in parts:
            if not part.running:
                log.warning("%s stopped; starting it again", part.title)
                try:
                    part.start()
                except (TailgaugeError, OSError) as error:
                    log.error("%s", error)
                time.sleep(_RESTART_PAUSE_SECONDS)
