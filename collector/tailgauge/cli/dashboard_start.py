"""From the settings to the dashboard's process, for `up` and for `tailgauge dashboard`."""

import os
import socket
import sys
from contextlib import closing, suppress
from typing import NoReturn

from tailgauge.cli.settings import Settings
from tailgauge.client import URL_VARIABLE, Client
from tailgauge.model.access import Grant
from tailgauge.model.dashboard import (
    COOKIE_SECRET_VARIABLE,
    OIDC_SECRET_VARIABLE,
    SETTINGS_VARIABLE,
    DashboardSettings,
    Oidc,
)
from tailgauge_agent import serving
from tailgauge_agent.credentials import (
    ENCRYPTED_ELSEWHERE_VARIABLE,
    HOW_TO_GIVE,
    Credentials,
    NoTokenError,
    secret_in,
)
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.tls import checked_tls, require_tls
from tailgauge_agent.urls import require_encryption

# -P keeps files in the working folder from standing in for libraries.
COMMAND = [sys.executable, "-P", "-m", "tailgauge_dashboard"]
LEAST_SECRET_CHARACTERS = 32


def dashboard_settings(settings: Settings, claim: socket.socket, login: bool = False) -> DashboardSettings:
    secret = secret_in(COOKIE_SECRET_VARIABLE)
    if secret is not None and len(secret) < LEAST_SECRET_CHARACTERS:
        raise short_secret(COOKIE_SECRET_VARIABLE)
    is_exposed = serving.is_exposed(claim)
    return DashboardSettings(
        host=claim.getsockname()[0],
        port=serving.port_of(claim),
        any_host=is_exposed,
        allowed_hosts=[settings.dashboard_host, *settings.allowed_hosts],
        login=login or is_exposed or settings.asks_for_tokens,
        oidc=_oidc(settings),
        tls=checked_tls(settings.tls_cert, settings.tls_key),
        public_url=settings.dashboard_url,
    )


def address_of(dashboard: DashboardSettings) -> str:
    return serving.url_to_dial(dashboard.host, dashboard.port, "https" if dashboard.tls else "http")


def environment_for(dashboard: DashboardSettings, collector_url: str) -> dict[str, str]:
    return {URL_VARIABLE: collector_url, SETTINGS_VARIABLE: dashboard.model_dump_json()}


def short_secret(variable: str) -> TailgaugeError:
    return TailgaugeError(
        f"{variable} must be random and have at least {LEAST_SECRET_CHARACTERS} characters;"
        " make one with `openssl rand -hex 32`"
    )


def become_dashboard(settings: Settings, collector_url: str) -> NoReturn:
    if settings.encrypted_elsewhere:  # Each `Client` looks there, in this process and in the dashboard's.
        os.environ[ENCRYPTED_ELSEWHERE_VARIABLE] = "true"
    with serving.listen(settings.dashboard_host, settings.dashboard_port, "--port") as claim:
        dashboard = dashboard_settings(settings, claim)
        if serving.is_exposed(claim):
            require_tls(dashboard.host, bool(dashboard.tls), settings.encrypted_elsewhere)
        # A collector that is away is no reason not to start. The pages say so.
        with closing(Client(collector_url)) as client, suppress(UnavailableError):
            dashboard.login = _needs_login(dashboard, client)
    if dashboard.login:  # Visitors' tokens are passed on to the collector.
        require_encryption(collector_url, settings.encrypted_elsewhere)
    print(f"The dashboard is starting. Ctrl-C stops it.\n  Dashboard  {address_of(dashboard)}", flush=True)
    os.execve(COMMAND[0], COMMAND, os.environ | environment_for(dashboard, collector_url))


def _needs_login(dashboard: DashboardSettings, client: Client) -> bool:
    try:
        holder = client.whoami()
    except NoTokenError:
        if Credentials.given().current_token():
            raise
        if dashboard.oidc:
            raise TailgaugeError(f"for OIDC the dashboard needs a token of its own; {HOW_TO_GIVE}") from None
        return True
    if dashboard.oidc:
        if beyond := [one for one in dashboard.oidc.people.values() if not holder.covers(one)]:
            raise TailgaugeError(
                f"oidc_people gives {beyond[0].label}, but the dashboard's token has only {holder.label}"
            )
    elif dashboard.login and holder.name is None:
        raise TailgaugeError(
            f"people must sign in here, but the collector at {client.url} asks for no token; make one with"
            " `tailgauge token create me --role admin`, and start the collector with --auth"
        )
    return dashboard.login


def _oidc(settings: Settings) -> Oidc | None:
    if not (settings.oidc_issuer and settings.oidc_client_id and settings.oidc_people):
        return None
    if not secret_in(OIDC_SECRET_VARIABLE):
        raise TailgaugeError(f"OIDC needs the client's secret, in {OIDC_SECRET_VARIABLE}")
    return Oidc(
        issuer=settings.oidc_issuer,
        client_id=settings.oidc_client_id,
        scopes=settings.oidc_scopes,
        people={who: Grant.parse(role) for who, role in settings.oidc_people.items()},
    )
