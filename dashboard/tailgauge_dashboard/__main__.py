"""Runs the dashboard. `tailgauge dashboard` and `tailgauge up` put its settings in the environment."""

import gc
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import streamlit as st
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tailgauge_agent.origins import OwnOrigin
from tailgauge_agent.serving import log_to_stderr
from tailgauge_dashboard.login.visitors import settings

_PAGES = ("fleet", "deployment", "incident", "request", "gpus", "sla", "runs", "setup")
_OPTIONS = {
    "server.baseUrlPath": "",
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "logger.hideWelcomeMessage": True,  # For that, Streamlit would ask an outside service for our address.
    "client.toolbarMode": "viewer",
    "client.showErrorDetails": "none",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,
    "theme.light.primaryColor": "#0072b2",
    "theme.dark.primaryColor": "#1f7dbd",
}


def _warm_up() -> None:
    """Streamlit would leave these two seconds to the first visitor, who may just have been paged."""
    for name in _PAGES:
        import_module(f"tailgauge_dashboard.{name}")
    import_module("pyarrow")
    import_module("tailgauge.charts.figures").build_templates()
    gc.freeze()  # Each full collection would walk through all those modules.


def _origin_checked(app: ASGIApp) -> ASGIApp:
    """Streamlit would check it again, and refuse the websocket behind a proxy that rewrites `Host`."""

    async def without_origin(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != b"origin"]
        await app(scope, receive, send)

    return without_origin


def main() -> None:
    given = settings()
    log_to_stderr()
    # A name that others can reach is trusted only where they must sign in.
    public = [urlsplit(given.public_url).hostname or ""] if given.public_url and given.login else []
    middleware = [
        Middleware(OwnOrigin, [*given.allowed_hosts, *public], given.any_host),
        Middleware(_origin_checked),
    ]
    if given.login:
        from tailgauge_dashboard.login.gate import Gate

        middleware.append(Middleware(Gate))
    options = _OPTIONS | {"server.address": given.host, "server.port": given.port}
    if given.tls:
        options |= {"server.sslCertFile": str(given.tls[0]), "server.sslKeyFile": str(given.tls[1])}
    threading.Thread(target=_warm_up, daemon=True).start()
    with suppress(KeyboardInterrupt):
        st.App(Path(__file__).with_name("app.py").resolve(), middleware=middleware).run(config=options)


if __name__ == "__main__":
    main()
