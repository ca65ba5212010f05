"""A socket, with or without TLS, whose bytes come with the time at which they arrived.

On Linux that time is the kernel's, so it holds however busy this process is. asyncio's transports hide it.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
import sys
import time
from typing import Any, Protocol

from tailgauge.probe.polling import WatchfulSelector

_SO_TIMESTAMPNS = 35  # Python has no name for it.
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_READ_BYTES = 65536


class Listener(Protocol):
    def received(self, data: bytes, seconds: float, doubt_seconds: float, by_kernel: bool) -> None:
        """All of `data` came within `doubt_seconds` before `seconds`. `by_kernel`: its end just then."""

    def closed(self, seconds: float) -> None: ...


class Connection:
    def __init__(self, family: int, selector: WatchfulSelector) -> None:
        self.listener: Listener | None = None
        self.is_open = False
        self.idle_since_seconds: float | None = None  # None until it has served a request.
        self._selector, self._loop = selector, asyncio.get_running_loop()
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._latest_seconds = 0.0

    async def open(self, address: Any, tls: ssl.SSLContext | None, host: str) -> None:
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            await self._loop.sock_connect(self._socket, address)
            if tls:
                self._tls = tls.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
                await self._shake_hands(self._tls)
        except BaseException:
            self.close()
            raise
        self.is_open = True
        self._loop.add_reader(self._socket, self._read)

    def sealed(self, data: bytes) -> bytes:
        """What `send` takes. It is a step of its own so that encrypting is not timed."""
        if not self._tls:
            return data
        self._tls.write(data)
        return self._outgoing.read()

    async def send(self, sealed: bytes) -> None:
        self._latest_seconds = time.monotonic()
        await self._loop.sock_sendall(self._socket, sealed)

    def close(self) -> None:
        if (descriptor := self._socket.fileno()) >= 0:
            # The number is free for the next socket at once, so the loop must forget it first.
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)
            self._socket.close()
        self.is_open, self.listener = False, None

    async def _shake_hands(self, tls: ssl.SSLObject) -> None:
        while True:
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                await self.send(self._outgoing.read())
                if not (data := await self._loop.sock_recv(self._socket, _READ_BYTES)):
                    raise ssl.SSLEOFError("closed during the handshake") from None
                self._incoming.write(data)
            else:
                return await self.send(self._outgoing.read())

    def _read(self) -> None:
        try:
            data, stamps, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data, stamps = b"", []
        seconds = time.monotonic()
        if stamps:
            whole, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            # The stamp is by the wall clock, which may be set at any time, so only its age is used.
            age_seconds = max(time.time() - whole - nanoseconds * 1e-9, 0)
            seconds = max(seconds - age_seconds, self._latest_seconds)
        doubt_seconds = seconds - max(self._selector.looked_seconds, self._latest_seconds)
        self._latest_seconds, ended = seconds, not data
        if self._tls and data:
            data, ended = self._opened(self._tls, data)
        if data and self.listener:
            self.listener.received(data, seconds, doubt_seconds, bool(stamps))
        elif data:
            ended = True  # Nobody asked, so it is a server's farewell.
        if ended:
            self.is_open = False
            self._loop.remove_reader(self._socket)
            if self.listener:
                self.listener.closed(seconds)

    def _opened(self, tls: ssl.SSLObject, data: bytes) -> tuple[bytes, bool]:
        """The plain text, and whether the connection is over."""
        self._incoming.write(data)
        plain = b""
        try:
            while self._incoming.pending or tls.pending():
                if not (part := tls.read(_READ_BYTES)):
                    return plain, True
                plain += part
        except ssl.SSLError as error:
            return plain, not isinstance(error, ssl.SSLWantReadError)
        return plain, False
