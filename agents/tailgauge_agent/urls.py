"""Reaching a collector over HTTP."""

from collections.abc import Collection

import httpx

from tailgauge_agent.errors import TailgaugeError

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def is_url(text: str, schemes: Collection[str]) -> bool:
    try:
        parsed = httpx.URL(text.strip())
        parsed.host.encode("idna")  # Raises for an empty or overlong part, as the resolver would.
        has_host = bool(parsed.host) and "%" not in parsed.host
        return parsed.scheme in schemes and has_host and 0 <= (parsed.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        return False


def is_loopback(url: str) -> bool:
    """A proxy from the environment cannot reach our loopback."""
    return httpx.URL(url).host in _LOOPBACK_HOSTS


def collector_session(url: str, timeout_seconds: float) -> httpx.Client:
    if not is_url(url, ("http", "https")):
        raise TailgaugeError(f"{url!r} is not a collector's URL; give one such as http://127.0.0.1:4318")
    # People paste the address that they gave an exporter.
    base_url = url.rstrip("/").removesuffix("/v1/traces")
    # Loading the certificates costs memory, and plain HTTP has no use for them.
    return httpx.Client(
        base_url=base_url,
        timeout=timeout_seconds,
        trust_env=not is_loopback(url),
        verify=url.lower().startswith("https"),
    )


def shown_url(session: httpx.Client) -> str:
    """The collector's address without any password in it."""
    return str(session.base_url.copy_with(userinfo=b"")).rstrip("/")
