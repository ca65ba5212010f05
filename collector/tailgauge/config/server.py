"""`[server]`, and the tables that may stand beside it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from tailgauge.config.table import Table
from tailgauge.config.values import holds_credential
from tailgauge.model.access import Grant, TokenRole
from tailgauge_agent.config import path_from
from tailgauge_agent.urls import is_loopback, is_url

TABLES = (
    *("server", "sla", "objective", "maintenance", "destination"),
    *("route", "alerts", "heartbeat", "reports", "costs", "retention"),
)
_PATHS = ("data_dir", "tls_cert", "tls_key")
_OIDC = ("oidc_issuer", "oidc_client_id", "oidc_people")
_WHO = re.compile(r"(group|sub):.+|(\*|[^@\s*:]+)@[^@\s*:]+")


def _public_url(url: str) -> str:
    if not is_url(url, ("http", "https")) or holds_credential(url):
        raise ValueError("it must be an http or https URL with no password")
    return url.strip()


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", name, re.ASCII):
        raise ValueError("it must be a host name such as tailgauge.example, with no scheme, port or *")
    return name


def _issuer(url: str) -> str:
    if not (_public_url(url).lower().startswith("https") or is_loopback(url.strip())):
        raise ValueError("it must be an https URL")
    return url.strip()


def _people(people: dict[str, str]) -> dict[str, str]:
    for who, role in people.items():
        if not _WHO.fullmatch(who) or Grant.parse(role).role is TokenRole.INGEST:
            raise ValueError("it must give people their roles")
    return {who if ":" in who else who.lower(): role for who, role in people.items()}


Port = Annotated[int, Field(ge=0, le=65535, strict=True, description="a whole number from 0 to 65535")]
Switch = Annotated[bool, Field(description="true or false")]


class Settings(BaseModel):
    """A description is the mend for a bad value."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data_dir: Path = Field(description="a folder's path, in quotes")
    database_url: Annotated[str, Field(min_length=1)] | None = Field(
        None, description='a URL such as "postgresql://user:password@host:5432/name"'
    )
    host: str = Field("127.0.0.1", min_length=1, description='an address such as "127.0.0.1"')
    port: Port = 4318
    grpc_port: Port = 4317
    dashboard_host: str = Field("127.0.0.1", min_length=1, description='an address such as "127.0.0.1"')
    dashboard_port: Port = 8501
    dashboard_url: Annotated[str, AfterValidator(_public_url)] | None = Field(
        None, description="an http or https URL with no password, as every alert shows it"
    )
    trace_url: Annotated[str, Field(pattern=r"\{trace_id\}"), AfterValidator(_public_url)] | None = Field(
        None, description="an http or https URL with {trace_id} in it, and no password"
    )
    dashboard: Switch = True
    agent: Switch = False
    auth: Switch = False
    allowed_hosts: list[Annotated[str, AfterValidator(_host_name)]] = Field(
        [], description='a list of host names with no port, such as ["tailgauge.example"]'
    )
    tls_cert: Path | None = Field(None, description="a file's path, in quotes")
    tls_key: Path | None = Field(None, description="a file's path, in quotes")
    encrypted_elsewhere: Switch = False
    oidc_issuer: Annotated[str, AfterValidator(_issuer)] | None = Field(
        None, description='an https URL such as "https://accounts.example"'
    )
    oidc_client_id: Annotated[str, Field(min_length=1)] | None = Field(None, description="the id, in quotes")
    oidc_scopes: str = Field(
        "openid email profile",
        pattern=r"(^| )openid( |$)",
        description='scopes with openid among them, such as "openid email groups"',
    )
    oidc_people: Annotated[dict[str, str], Field(min_length=1), AfterValidator(_people)] | None = Field(
        None,
        description='a table such as { "ana@example.com" = "admin", "*@example.com" = "read",'
        ' "group:acme" = "tenant:acme" }',
    )

    @property
    def asks_for_tokens(self) -> bool:
        """Even on loopback. A proxy's name means that others can reach it."""
        return self.auth or bool(self.allowed_hosts or self.oidc_issuer)


def read_server(top: Table, ignored: Collection[str] = ()) -> dict[str, Any]:
    """The settings that the file gives. The values of `ignored` keys are not looked at."""
    top.allow(TABLES, dict.fromkeys(Settings.model_fields, ("is outside any table", "Put it under [server]")))
    table = top.table("server")
    table.allow(Settings.model_fields)
    given = {key: table.values[key] for key in Settings.model_fields if key in table and key not in ignored}
    try:
        Settings.model_validate({"data_dir": Path()} | given)
    except ValidationError as error:
        unfit = [str(problem["loc"][0]) for problem in error.errors()]
    else:
        unfit = []
    if not re.match(r"postgres(ql)?(\+\w+)?://", str(given.get("database_url", "postgres://"))):
        unfit.append("database_url")
    for key in _PATHS:
        if isinstance(path := given.get(key), str):
            if "\0" in path:
                unfit.append(key)
            else:
                given[key] = path_from(top.source.path, path)
    for key in _OIDC if any(key in table for key in _OIDC) else ():
        table.lacks([key], f"OIDC needs {', '.join(_OIDC)}")
    for key in dict.fromkeys(unfit):
        table.fault(key, "cannot be used", f"Write {Settings.model_fields[key].description}")
    return given
