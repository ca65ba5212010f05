"""The tap's flags, checked. Every command of the agent loads this, so it stays light."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import httpx

from tailgauge_agent import protocol
from tailgauge_agent.credentials import Credentials
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.variables import parse_pairs
from tailgauge_agent.urls import is_loopback, is_url, require_encryption

PORT = 14319
OTLP_ENDPOINT = f"http://127.0.0.1:{protocol.AGENT_HTTP_PORT}"
DRAIN_SECONDS = 20.0  # With the last export, this fits in the 30 s that Kubernetes gives.
SPOOL_MIB = 256
# The resource attributes that decide where a tap's requests are filed.
IDENTITY_KEYS = (*protocol.DEPLOYMENT_KEYS, protocol.VANTAGE_KEY, protocol.SOURCE_KEY)

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_HEADER = re.compile(
    r"authoriz|authenticat(e|ion)|auth$|cookie|key(?![a-z])|token|secret|passw|credential|jwt|bearer", re.I
)


def may_name_tenant(header: str) -> bool:
    """Whether this is a header's name, and one that suggests no credential."""
    return bool(_HEADER_NAME.fullmatch(header)) and not _SECRET_HEADER.search(header)


class Vantage(StrEnum):
    GATEWAY = "gateway"
    CLIENT = "client"


@dataclass(frozen=True)
class Settings:
    upstream: str
    host: str = "127.0.0.1"
    port: int = PORT
    otlp_endpoint: str = OTLP_ENDPOINT
    credentials: Credentials = field(default_factory=Credentials)
    deployment: str | None = None
    vantage: Vantage = Vantage.GATEWAY
    tenant_header: str | None = None
    forgive_stops: bool = False
    ca_file: Path | None = None
    drain_seconds: float = DRAIN_SECONDS
    state_dir: Path | None = None
    spool_mib: int = SPOOL_MIB

    def __post_init__(self) -> None:
        # Neither URL is repeated in a message, as it may hold a key.
        if not is_url(self.upstream, ("http", "https")):
            raise TailgaugeError("--upstream is not an HTTP URL; give one such as http://127.0.0.1:8000")
        if self.url.userinfo or self.url.query:
            raise TailgaugeError("--upstream takes no password or query; clients send their own")
        if is_loopback(str(self.url)) and self.upstream_port == self.port:
            raise TailgaugeError(f"--upstream is the tap's own port, {self.port}; choose another with --port")
        if not is_url(self.otlp_endpoint, ("http", "https")):
            raise TailgaugeError(f"--otlp-endpoint is not an HTTP URL; give one such as {OTLP_ENDPOINT}")
        if self.credentials.current_token():
            require_encryption(self.otlp_endpoint, self.credentials.encrypted_elsewhere)
        if self.ca_file and self.url.scheme != "https":
            raise TailgaugeError("--ca-file needs an --upstream that begins with https://")
        if self.deployment is not None and not (self.deployment.strip() and self.deployment.isprintable()):
            raise TailgaugeError("--deployment is blank, or holds a character that cannot be printed")
        if self.tenant_header is not None:
            if not _HEADER_NAME.fullmatch(self.tenant_header):
                raise TailgaugeError("--tenant-header takes only a header's name, such as X-Tenant")
            if _SECRET_HEADER.search(self.tenant_header):
                raise TailgaugeError(
                    f"--tenant-header {self.tenant_header} would store a credential; "
                    "use a header that holds a name, such as X-Tenant"
                )

    @cached_property
    def url(self) -> httpx.URL:
        return httpx.URL(self.upstream.strip())

    @cached_property
    def upstream_port(self) -> int:
        return self.url.port or (443 if self.url.scheme == "https" else 80)

    @cached_property
    def authority(self) -> bytes:
        return self.url.netloc

    @cached_property
    def base_path(self) -> bytes:
        return self.url.raw_path.rstrip(b"/?")

    def resource_attributes(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns the resource of the tap's spans. Flags win over OpenTelemetry's variables."""
        attributes = {"service.name": self.authority.decode(), "host.name": socket.gethostname()}
        attributes |= parse_pairs(environment.get("OTEL_RESOURCE_ATTRIBUTES", ""))
        if service := environment.get("OTEL_SERVICE_NAME", "").strip():
            attributes["service.name"] = service
        if self.deployment:
            attributes |= dict.fromkeys(protocol.DEPLOYMENT_KEYS, self.deployment)
        return attributes | {
            protocol.VANTAGE_KEY: self.vantage.value,
            protocol.SOURCE_KEY: protocol.TAP_SOURCE,
        }
