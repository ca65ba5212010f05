"""Reaching a collector over HTTP."""

import httpx

from tailgauge_agent.errors import TailgaugeError

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def collector_session(url: str, timeout_seconds: float) -> httpx.Client:
    try:
        parsed = httpx.URL(url)
        valid = parsed.scheme in ("http", "https") and bool(parsed.host) and (parsed.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise TailgaugeError(f"{url!r} is not a collector's URL; give one such as http://127.0.0.1:4318")
    # People paste the address that they gave an exporter.
    base_url = url.rstrip("/").removesuffix("/v1/traces")
    # A proxy from the environment cannot reach our loopback.
    return httpx.Client(
        base_url=base_url, timeout=timeout_seconds, trust_env=parsed.host not in _LOOPBACK_HOSTS
    )


def shown_url(session: httpx.Client) -> str:
    """The collector's address without any password in it."""
    return str(session.base_url.copy_with(userinfo=b"")).rstrip("/")
