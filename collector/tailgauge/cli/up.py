"""`tailgauge up` and `tailgauge demo`: start everything in order, watch it, and stop it in reverse."""

import gc
import ipaddress
import logging
import socket
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tailgauge.bundled import bundled_folder
from tailgauge.cli.companions import Companion, agent_companion, dashboard_companion
from tailgauge.cli.settings import Settings
from tailgauge.service.live_config import LiveConfig
from tailgauge.store.database import Database
from tailgauge.store.embedded import EmbeddedPostgres, embedded_postgres
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import AGENT_GRPC_PORT, AGENT_HTTP_PORT

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_WATCH_SECONDS = 1
_RESTART_PAUSE_SECONDS = 10


def run_up(settings: Settings, config_path: Path | None, demo: bool) -> None:
    serving.log_to_stderr()
    # A demo's heartbeat would hide that the real collector is down.
    config = LiveConfig(config_path or (bundled_folder("examples") / "demo.toml" if demo else None), not demo)
    with ExitStack() as stack:
        # Ports first: a taken one should not cost a database start.
        listener = stack.enter_context(serving.listen(settings.host, settings.port, "--port"))
        grpc_claim = stack.enter_context(serving.listen(settings.host, settings.grpc_port, "--grpc-port"))
        collector_url = f"http://{serving.authority(_address_to_dial(listener), serving.port_of(listener))}"
        companions = _companions(settings, collector_url, stack)
        stack.enter_context(serving.own_folder(settings.data_dir, "--data-dir"))

        postgres = (
            None if settings.database_url else stack.enter_context(embedded_postgres(settings.data_dir))
        )
        database = stack.enter_context(
            closing(Database(postgres.url if postgres else settings.database_url or ""))
        )
        migrate(database)
        # These take a second to load, which a mistake above need not wait for.
        from tailgauge.service.collector import run_collector

        exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        grpc_address = serving.authority(_address_to_dial(listener), grpc_port := serving.release(grpc_claim))
        dashboard_url = settings.dashboard_url or (companions[0].address if settings.dashboard else None)
        stack.enter_context(
            run_collector(
                database, listener, settings.host, grpc_port, config, dashboard_url, settings.trace_url
            )
        )
        gc.freeze()  # Each full collection would walk through all the modules, and stall a page.
        if demo:
            from tailgauge.cli.demo import DemoFeed
            from tailgauge.client import Client

            print("Simulating the fleet's last hour and loading the real capture...", flush=True)
            feed = DemoFeed(stack.enter_context(closing(Client(collector_url))))
            feed.send_history()
            stack.enter_context(serving.background("demo", feed.run))
        for companion in companions:
            stack.callback(companion.stop)
            companion.start()
        for companion in companions:
            companion.wait_until_ready()

        places = {companion.title: companion.address for companion in companions}
        places["Collector"] = f"{collector_url} (API, OTLP over HTTP), grpc://{grpc_address}"
        places["Data"] = str(settings.data_dir.absolute()) if postgres else "in the database that you named"
        print(
            "tailgauge is running. Ctrl-C stops it.",
            *(f"  {title:<10} {place}" for title, place in places.items()),
            sep="\n",
            flush=True,
        )
        if exposed:
            log.warning(
                "the collector has no authentication: whoever reaches %s can read and write", settings.host
            )
        _keep_running([*filter(None, [postgres]), *companions])


def _companions(settings: Settings, collector_url: str, stack: ExitStack) -> list[Companion]:
    companions = []
    if settings.dashboard:
        claim = stack.enter_context(serving.listen(_LOOPBACK, settings.dashboard_port, "--dashboard-port"))
        companions.append(dashboard_companion(claim, collector_url, settings.data_dir))
    if settings.agent:
        flag = "a separate `tailgauge-agent run`"
        claims = [
            stack.enter_context(serving.listen(_LOOPBACK, port, flag))
            for port in (AGENT_HTTP_PORT, AGENT_GRPC_PORT)
        ]
        companions.append(agent_companion(claims, collector_url, settings.data_dir))
    return companions


def _address_to_dial(listener: socket.socket) -> str:
    address = str(listener.getsockname()[0])
    return {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(address, address)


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
