"""Connecting to the server behind the tap."""

import asyncio
import logging
import math
import os
import socket
import ssl
import time
from collections.abc import Callable

import httpx

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.proxy.settings import Settings

log = logging.getLogger(__name__)

UNREACHABLE = "upstream_unreachable"

_CONNECT_SECONDS = 10
_BETWEEN_WARNINGS_SECONDS = 60


class UnreachableError(Exception):
    pass


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self.name = f"{settings.url.scheme}://{settings.authority.decode()}"
        self._host, self._port = settings.url.raw_host.decode(), settings.upstream_port
        self._tls = _tls(settings) if settings.url.scheme == "https" else None
        self._warned_seconds = -math.inf

    async def connect(self, make_protocol: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.create_connection(make_protocol, self._host, self._port, ssl=self._tls)
        except OSError as error:
            message = f"cannot reach {self.name}: {_cause(error)}"
            if time.monotonic() - self._warned_seconds > _BETWEEN_WARNINGS_SECONDS:
                self._warned_seconds = time.monotonic()
                log.warning("%s", message)
            raise UnreachableError(message) from None


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        if settings.ca_file:
            return ssl.create_default_context(cafile=settings.ca_file)
        return httpx.create_ssl_context()  # certifi's authorities, or those of SSL_CERT_FILE.
    except OSError as error:
        reason = "it holds none in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        source = settings.ca_file or "SSL_CERT_FILE"
        raise TailgaugeError(f"cannot read certificates from {source}: {reason}") from None


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); see --ca-file"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed ({error.reason}); does it speak HTTPS?"
    if isinstance(error, socket.gaierror):
        return f"its name was not found ({error.strerror})"
    if error.errno:
        return os.strerror(error.errno)
    if isinstance(error, TimeoutError):
        return f"no connection within {_CONNECT_SECONDS} s"
    return str(error) or "it closed the connection"
