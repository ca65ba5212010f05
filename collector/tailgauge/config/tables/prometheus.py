"""The `[[prometheus]]` tables: the servers that the collector keeps reading."""

import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr, ValidationInfo, field_validator

from tailgauge.config.secrets import http_url, read_secret, secret
from tailgauge.config.table import (
    ConfigTable,
    FileContext,
    IfMissing,
    LocatedError,
    MissingKeyError,
    RawTable,
    get_context,
    list_raw_tables,
    parse_or_none,
)
from tailgauge.config.toml_lines import TomlLines
from tailgauge.config.values import Flag, Name, ValueFormat, contains_credential, duration, parse_name
from tailgauge.model.config import FollowedPrometheus
from tailgauge.model.config_errors import InvalidValueError
from tailgauge.model.prometheus import PrometheusSource, is_secret_header, parse_header, parse_selector
from tailgauge_agent.shared.credentials import is_encrypted_elsewhere
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.files import resolve_config_path
from tailgauge_agent.shared.http_client import require_encryption

_DEFAULT_NAME = "prometheus"


def _parse_selector(value: object) -> str:
    try:
        if isinstance(value, str):
            parse_selector(value)
            return value.strip()
    except TailgaugeError:
        pass
    raise InvalidValueError("is not label matchers", """Write them like 'namespace="llm",pod=~"chat-.*"'""")


def _parse_token(text: str) -> str:
    if not re.fullmatch(r"(?i:bearer +)?[!-~]+", text):
        raise InvalidValueError("is not one word of ASCII characters", "Put only the token there")
    return text


def _parse_ca_file(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InvalidValueError("is not a path", "Write a file's path, in quotes")
    context = get_context(info)
    path = resolve_config_path(context.path, value)
    if context.with_secrets:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except ssl.SSLError:
            raise InvalidValueError("has no certificate", "Name a file in PEM format") from None
        except OSError as error:
            raise InvalidValueError(
                f"cannot be read ({error.strerror})",
                "Check its permissions and its path, which starts from this file's folder",
            ) from None
    return path


def _parse_headers(value: object, info: ValidationInfo) -> dict[str, SecretStr]:
    """Parses a table of headers, each of which is text or a secret."""
    if not isinstance(value, dict):
        raise InvalidValueError("must be one table", 'Write it like headers = { X-Scope-OrgID = "team-a" }')
    headers = {}
    for name, written in value.items():
        if isinstance(written, dict):
            headers[name] = read_secret(written, info, str)
        elif not isinstance(written, str):
            raise InvalidValueError("has a value that is not text", "Put it in quotes")
        elif is_secret_header(name) or contains_credential(written):
            raise InvalidValueError(
                "has a secret, which may not be written in this file", 'Give that header as { env = "NAME" }'
            )
        else:
            headers[name] = SecretStr(written)
        try:
            is_valid = parse_header(f"{name}: {headers[name].get_secret_value()}")[0] == name
        except TailgaugeError:
            is_valid = False
        if not is_valid:
            raise InvalidValueError("has a header that HTTP does not allow", "Use ASCII, on one line")
    return headers


class PrometheusTable(ConfigTable):
    """A server with Prometheus's query API, which the collector keeps reading.

    See [Follow a Prometheus](../guides/configuring.md#follow-a-prometheus).
    """

    url: Annotated[SecretStr, http_url(), IfMissing('Add one, such as url = "http://127.0.0.1:9090"')] = (
        Field(description="The address under which `/api/v1/query` is served.")
    )
    name: Name = Field(default=_DEFAULT_NAME, description="A unique name, which alerts and gauges show.")
    selector: Annotated[str | None, ValueFormat("label matchers", _parse_selector)] = Field(
        default=None,
        description="""Chooses the engines, as in `'namespace="llm"'`. Without it, all are read.""",
    )
    deployment: Name | None = Field(
        default=None, description="A name for the deployment of all those engines, in place of their own."
    )
    since_seconds: Annotated[float, duration("0s", "400d", example="7d")] = Field(
        default=FollowedPrometheus.since_seconds,
        alias="since",
        description="How far back the first reading starts.",
    )
    delay_seconds: Annotated[float, duration("10s", "10m", example="2m")] = Field(
        default=FollowedPrometheus.delay_seconds,
        alias="delay",
        description="How far reading stays behind the present, so that each scrape has arrived in full.",
    )
    token: Annotated[SecretStr, secret(_parse_token)] | None = Field(
        default=None, description="A bearer token."
    )
    user: Name | None = Field(default=None, description="The user for basic authentication.")
    password: Annotated[SecretStr, secret(str)] | None = Field(
        default=None, description="That user's password."
    )
    headers: Annotated[dict[str, SecretStr], ValueFormat("a table of text or secrets", _parse_headers)] = (
        Field(default={}, description='Further headers, as in `{ X-Scope-OrgID = "team-a" }`.')
    )
    ca_file: Annotated[Path | None, ValueFormat("a file's path", _parse_ca_file)] = Field(
        default=None, description="The certificate authority that signed the server's certificate."
    )
    encrypted_elsewhere: Flag = Field(
        default=False,
        validate_default=True,
        description="Whether credentials may be sent over plain HTTP, as a mesh or a tunnel encrypts it.",
    )

    @classmethod
    def check_raw_table(cls, table: RawTable, context: FileContext) -> Iterator[LocatedError]:
        if "token" in table and ("user" in table or "password" in table):
            yield LocatedError(
                (), InvalidValueError("has both a token and a user's login", "Remove one of them")
            )
        elif "password" in table and "user" not in table:
            yield LocatedError((), MissingKeyError(["user"], "Add the user whose password it is"))

    @field_validator("encrypted_elsewhere")
    @classmethod
    def _check_credentials_are_encrypted(cls, is_encrypted: bool, info: ValidationInfo) -> bool:
        url = info.data["url"].get_secret_value() if "url" in info.data else ""
        has_credentials = contains_credential(url) or any(map(is_secret_header, info.data.get("headers", ())))
        if url.startswith("http") and (has_credentials or info.data.get("token") or info.data.get("user")):
            try:
                require_encryption(url, is_encrypted or is_encrypted_elsewhere())
            except TailgaugeError:
                raise InvalidValueError(
                    "is false, and the credentials would travel in clear text",
                    "Use an https:// URL, or set it to true if a mesh or a tunnel encrypts the connection",
                ) from None
        return is_encrypted

    def to_followed(self) -> FollowedPrometheus:
        source = PrometheusSource(
            self.url.get_secret_value(),
            self.selector or "",
            token=self.token.get_secret_value() if self.token else None,
            user=self.user,
            password=self.password.get_secret_value() if self.password else None,
            ca_file=self.ca_file,
            headers=tuple((name, value.get_secret_value().strip()) for name, value in self.headers.items()),
            encrypted_elsewhere=self.encrypted_elsewhere or is_encrypted_elsewhere(),
            deployment=self.deployment,
        )
        return FollowedPrometheus(self.name, source, self.since_seconds, self.delay_seconds)


def find_duplicate_names(file_values: RawTable, lines: TomlLines) -> Iterator[LocatedError]:
    positions: dict[str, int] = {}
    for position, table in list_raw_tables(file_values, "prometheus"):
        name = parse_or_none(parse_name, table.get("name", _DEFAULT_NAME))
        if name and positions.setdefault(name, position) != position:
            problem = (
                f"has the same name as the one on line {lines.find_line(('prometheus', positions[name]))}"
            )
            yield LocatedError(("prometheus", position), InvalidValueError(problem, "Give each its own name"))
