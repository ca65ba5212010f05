"""What the dashboard's process is told when it starts. Secrets go in variables of their own."""

from pathlib import Path

from pydantic import BaseModel

from tailgauge.model.access import Grant

SETTINGS_VARIABLE = "TAILGAUGE_DASHBOARD_SETTINGS"
COOKIE_SECRET_VARIABLE = "TAILGAUGE_COOKIE_SECRET"
OIDC_SECRET_VARIABLE = "TAILGAUGE_OIDC_CLIENT_SECRET"


class Oidc(BaseModel):
    issuer: str
    client_id: str
    scopes: str
    people: dict[str, Grant]  # By `ADDRESS`, `*@DOMAIN`, `group:NAME` or `sub:ID`.


class DashboardSettings(BaseModel):
    host: str = "127.0.0.1"
    port: int = 8501
    any_host: bool = False
    allowed_hosts: list[str] = []
    login: bool = False
    oidc: Oidc | None = None
    tls: tuple[Path, Path] | None = None  # The certificate and its key.
    public_url: str | None = None
    collector_url: str | None = None  # For the commands that pages show, if it is not the one that we ask.
