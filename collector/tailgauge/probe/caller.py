"""Sending one request over a pool of connections. Setting one up is not part of a request's time."""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from tailgauge.probe.connection import Connection
from tailgauge.probe.endpoint import Endpoint
from tailgauge.probe.polling import WatchfulSelector
from tailgauge.probe.reply import Reply
from tailgauge_agent import protocol
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call

TIMEOUT, NO_CONNECTION = "timeout", "no_connection"

_OUR_OWN_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_MOST_IDLE_SECONDS = 2  # uvicorn and llama-server hang up after 5.
_CONNECT_SECONDS = 10
_ADDRESSES_LAST_SECONDS = 60
_HANG_UP_SECONDS = 0.25  # A used connection that closes this soon was closing already.


@dataclass
class Attempt:
    """Filled in as the request goes, so that one that is cancelled still tells how far it got."""

    due_seconds: float | None = None  # If set, it is sent then and timed from then.
    keeps_body: bool = False
    call: Call | None = None
    reply: Reply | None = None
    late_seconds: float | None = None  # By our own fault.
    connect_seconds: float | None = None
    failure: OSError | None = field(default=None, repr=False)

    @property
    def unsent(self) -> bool:
        return self.failure is not None and self.failure.errno in _OUR_OWN_ERRNOS

    @property
    def timing_errors_seconds(self) -> Sequence[float]:
        return self.reply.timing_errors_seconds if self.reply else ()


class Caller:
    def __init__(self, endpoint: Endpoint, selector: WatchfulSelector, timeout_seconds: float) -> None:
        self.endpoint, self.selector, self.timeout_seconds = endpoint, selector, timeout_seconds
        try:
            self._tls = httpx.create_ssl_context() if endpoint.url.scheme == "https" else None
        except OSError as error:
            raise TailgaugeError(f"cannot read the certificates in SSL_CERT_FILE: {error}") from None
        self._idle: deque[Connection] = deque()
        self._addresses: list[tuple[int, Any]] = []
        self._resolved_seconds = 0.0

    async def ask(self, body: bytes, attempt: Attempt) -> Call:
        trace_id = os.urandom(16)
        return await self.send(self.endpoint.post(body, trace_id, os.urandom(8)), attempt, trace_id)

    async def send(self, request: bytes, attempt: Attempt, trace_id: bytes | None = None) -> Call:
        began_seconds, began_unix_ns = time.monotonic(), time.time_ns()
        ahead_seconds = max((attempt.due_seconds or 0) - began_seconds, 0)
        error: str | None = protocol.ABORTED
        try:
            async with asyncio.timeout(ahead_seconds + self.timeout_seconds):
                if not await self._exchange(self._reused(), request, attempt):
                    attempt.reply = None
                    await self._exchange(None, request, attempt)
            error = None
        except OSError as failure:
            attempt.failure = failure.with_traceback(None)
            error = TIMEOUT if isinstance(failure, TimeoutError) else NO_CONNECTION
        finally:
            if attempt.reply:
                attempt.call = attempt.reply.finish(error)
            else:
                attempt.call = Call(began_unix_ns, time.monotonic() - began_seconds, error=error)
            attempt.call.trace_id = trace_id
        return attempt.call

    def hang_up(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _exchange(self, connection: Connection | None, request: bytes, attempt: Attempt) -> bool:
        """False if the server had dropped a connection that was waiting, which is no failure."""
        began_seconds, due_seconds = time.monotonic(), attempt.due_seconds
        is_last_try = not connection and attempt.connect_seconds is not None
        stalled_before_seconds = self.selector.stalled_seconds
        connection = connection or await self._connect(attempt)
        stalled_seconds = self.selector.stalled_seconds - stalled_before_seconds
        try:
            sealed, ready_seconds = connection.sealed(request), time.monotonic()
            if due_seconds and due_seconds > ready_seconds:
                await asyncio.sleep(due_seconds - ready_seconds)
                if not connection.is_open and not is_last_try:
                    return False
            sent_seconds = time.monotonic()
            if due_seconds and attempt.late_seconds is None:
                # Waiting for a connection is the server's doing, unless we stalled meanwhile.
                waited_seconds = ready_seconds - max(began_seconds, due_seconds) - stalled_seconds
                attempt.late_seconds = max(sent_seconds - due_seconds - max(waited_seconds, 0), 0)
            since_seconds = min(due_seconds or sent_seconds, sent_seconds)
            reply = attempt.reply = connection.listener = Reply(since_seconds, attempt.keeps_body)
            if not connection.is_open:
                reply.closed(sent_seconds)
            with contextlib.suppress(OSError):  # A server may refuse before it has read it all.
                await connection.send(sealed)
            await reply.done
            was_closing = reply.is_silent and time.monotonic() - sent_seconds < _HANG_UP_SECONDS
            if was_closing and connection.idle_since_seconds is not None:
                return False
            if reply.reusable and connection.is_open:
                connection.listener, connection.idle_since_seconds = None, time.monotonic()
                self._idle.append(connection)
                connection = None
            return True
        finally:
            if connection:
                connection.close()

    def _reused(self) -> Connection | None:
        oldest_seconds = time.monotonic() - _MOST_IDLE_SECONDS
        while self._idle and (self._idle[0].idle_since_seconds or 0) < oldest_seconds:
            self._idle.popleft().close()
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
            connection.close()
        return None

    async def _connect(self, attempt: Attempt) -> Connection:
        url = self.endpoint.url
        host, port = url.raw_host.decode(), url.port or (443 if self._tls else 80)
        if not self._addresses or time.monotonic() > self._resolved_seconds + _ADDRESSES_LAST_SECONDS:
            self._resolved_seconds = time.monotonic()
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            self._addresses = [(family, address) for family, *_, address in found]
        failures = []
        for family, address in list(self._addresses):
            began_seconds = time.monotonic()
            try:
                connection = Connection(family, self.selector)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await connection.open(address, self._tls, host)
            except OSError as failure:
                failures.append(failure)
                continue
            attempt.connect_seconds = time.monotonic() - began_seconds
            self._addresses.sort(key=lambda one: one != (family, address))
            return connection
        # "localhost" on a machine without IPv6 fails first as if we had no ports left.
        raise next((one for one in failures if one.errno not in _OUR_OWN_ERRNOS), failures[0])
