"""Reaching a collector over HTTP."""

import ipaddress
from collections.abc import Collection

import httpx
from google.protobuf.message import DecodeError
from google.rpc import status_pb2

from tailgauge_agent.credentials import (
    CA_FILE_VARIABLE,
    HOW_TO_GIVE,
    HOW_TO_STATE_ENCRYPTION,
    Credentials,
    DeniedError,
    NoTokenError,
)
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.otlp.over_http import PROTOBUF


def is_url(text: str, schemes: Collection[str]) -> bool:
    try:
        parsed = httpx.URL(text.strip())
        parsed.host.encode("idna")  # Raises for an empty or overlong part, as the resolver would.
        has_host = bool(parsed.host) and "%" not in parsed.host
        return parsed.scheme in schemes and has_host and 0 <= (parsed.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        return False


def is_loopback(url: str) -> bool:
    """Whether the URL names loopback, which a proxy from the environment cannot reach."""
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_encryption(url: str, encrypted_elsewhere: bool) -> None:
    """Refuse a URL to which a token would cross the network in clear text."""
    parsed = httpx.URL(url.strip())
    if not (parsed.scheme in ("https", "grpcs") or is_loopback(str(parsed)) or encrypted_elsewhere):
        raise TailgaugeError(
            f"a token would travel to {parsed.host} in clear text; use {parsed.scheme}s://, or,"
            f" {HOW_TO_STATE_ENCRYPTION}"
        )


def collector_session(
    url: str, timeout_seconds: float, credentials: Credentials | None = None
) -> httpx.Client:
    if not is_url(url, ("http", "https")):
        shown = "that" if "@" in url else repr(url)  # It may hold a password.
        raise TailgaugeError(f"{shown} is not a collector's URL; give one such as http://127.0.0.1:4318")
    given = credentials or Credentials.given()
    has_token = bool(given.token or given.token_file)
    if has_token or httpx.URL(url.strip()).password:
        require_encryption(url, given.encrypted_elsewhere)

    def with_token(request: httpx.Request) -> httpx.Request:
        request.headers["Authorization"] = f"Bearer {given.current_token()}"
        return request

    # People paste the address that they gave an exporter.
    base_url = url.rstrip("/").removesuffix("/v1/traces")
    # Loading the certificates costs memory, and plain HTTP has no use for them.
    return httpx.Client(
        base_url=base_url,
        auth=with_token if has_token else None,
        timeout=timeout_seconds,
        trust_env=not is_loopback(url),
        verify=url.lower().startswith("https") and (given.trust() or True),
    )


def unreachable(session: httpx.Client, error: httpx.HTTPError, otherwise: str = "") -> UnavailableError:
    """With the mend, where TLS is the likely cause."""
    mend = otherwise
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        mend = f"; its certificate must name that host, and --ca-file or {CA_FILE_VARIABLE} its authority"
    elif "[SSL" in str(error):
        mend = "; if it has no TLS, use http://"
    elif isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and session.base_url.scheme == "http":
        mend = "; if it has TLS, use https://"
    return UnavailableError(f"cannot reach the collector at {shown_url(session)} ({error}){mend}")


def reason_in(response: httpx.Response) -> str | None:
    """None if it is no error of a collector's."""
    try:
        if response.headers.get("content-type") == PROTOBUF:
            return str(status_pb2.Status.FromString(response.content).message)
        return str(response.json()["error"])
    except (DecodeError, ValueError, KeyError, TypeError):
        return None


def denial(session: httpx.Client, response: httpx.Response) -> DeniedError | None:
    if response.status_code not in (NoTokenError.status, DeniedError.status):
        return None
    reason = (reason_in(response) or "no reason was given, so it may be a proxy's answer")[:400]
    told = f"the collector at {shown_url(session)} refused with HTTP {response.status_code}: {reason}"
    return NoTokenError(f"{told}; {HOW_TO_GIVE}") if response.status_code == 401 else DeniedError(told)


def shown_url(session: httpx.Client) -> str:
    """The collector's address without any password in it."""
    return str(session.base_url.copy_with(userinfo=b"")).rstrip("/")
