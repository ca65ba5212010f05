"""Creates the HTTP session to a Prometheus, with its credentials, headers and certificate authority."""

import re
import ssl
from collections.abc import Callable
from pathlib import Path

import httpx2

from tailgauge.model.prometheus import PrometheusSource, is_secret_header
from tailgauge_agent.shared.credentials import Credentials
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.http_client import (
    CONNECTION_LIMITS,
    is_loopback_url,
    is_valid_url,
    require_encryption,
)
from tailgauge_agent.shared.text import decode_text

# A query may take a while on a busy server. One that takes longer is asked again in smaller parts.
_TIMEOUT = httpx2.Timeout(60, connect=10)
# People paste the address of the API, or of a page of Prometheus's or VictoriaMetrics' own.
_PAGE_PATH = re.compile(r"(/api/v1(/query(_range)?)?|/graph|/query|/targets|/vmui)?/*$")
_TOKEN = re.compile(r"(?i:bearer +)?([!-~]+)")
_MAX_SECRET_FILE_BYTES = 2**16  # A token of a cloud's identity service can have several thousand.


def create_session(source: PrometheusSource) -> httpx2.Client:
    """Returns an HTTP client for the source. Raises if its URL is invalid, or would expose a secret.

    The client follows no redirect, so credentials go to the given server and nowhere else.
    """
    if not is_valid_url(source.url, ("http", "https")):
        quoted_url = "that" if "@" in source.url or "?" in source.url else repr(source.url)
        raise TailgaugeError(
            f"{quoted_url} is not a Prometheus's URL; give one such as http://127.0.0.1:9090"
        )
    url = httpx2.URL(source.url.strip())
    auth = _choose_auth(source, url)
    if auth or any(is_secret_header(name) for name, _ in source.headers):
        require_encryption(str(url), source.encrypted_elsewhere)

    is_local = is_loopback_url(str(url))
    # Compressing takes a server longer than the query itself, and saves nothing on one machine.
    headers = httpx2.Headers(
        {"User-Agent": "tailgauge", "Accept-Encoding": "identity" if is_local else "gzip"}
    )
    headers.update(source.headers)
    verify: ssl.SSLContext | bool = False  # Plain HTTP has no use for the system's certificates.
    if url.scheme == "https":
        verify = Credentials(ca_file=source.ca_file).create_ssl_context() or True
    path = _PAGE_PATH.sub("", url.raw_path.decode().partition("?")[0], count=1)
    return httpx2.Client(
        base_url=url.copy_with(userinfo=b"", raw_path=f"{path}/".encode(), fragment=None),
        auth=auth,
        headers=headers,
        timeout=_TIMEOUT,
        limits=CONNECTION_LIMITS,
        trust_env=not is_local,  # A proxy from the environment cannot reach our loopback.
        verify=verify,
    )


def read_secret_file(path: Path, description: str) -> str:
    """Returns a file's text. An error omits the path, which may be the secret itself, given by mistake."""
    try:
        with path.open("rb") as file:
            return decode_text(file.read(_MAX_SECRET_FILE_BYTES), errors="replace").strip()
    except OSError as error:
        raise TailgaugeError(f"cannot read the file with {description}: {error.strerror}") from None


def _choose_auth(
    source: PrometheusSource, url: httpx2.URL
) -> httpx2.Auth | Callable[[httpx2.Request], httpx2.Request] | None:
    user = source.user or url.username
    password = source.password or url.password
    has_token = source.token or source.token_file
    if has_token and (user or password):
        raise TailgaugeError("give either a token for Prometheus or a user and a password, and not both")
    if password and not user:
        raise TailgaugeError("a password for Prometheus needs a user")
    if not has_token:
        return httpx2.BasicAuth(user, password) if user else None

    first_token = _read_token(source)
    can_read_again = source.token_file and source.token_file.is_file()  # A pipe can be read only once.

    def add_token(request: httpx2.Request) -> httpx2.Request:
        request.headers["Authorization"] = f"Bearer {_read_token(source) if can_read_again else first_token}"
        return request

    return add_token


def _read_token(source: PrometheusSource) -> str:
    text = read_secret_file(source.token_file, "Prometheus's token") if source.token_file else source.token
    match = _TOKEN.fullmatch((text or "").strip())
    if not match:
        raise TailgaugeError("the token for Prometheus must be one word of ASCII characters")
    return match[1]
