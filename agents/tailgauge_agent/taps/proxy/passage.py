"""A client's connection and its own one to the upstream. With no pool, replies can pass byte for byte."""

import asyncio
import socket
import struct
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic
from typing import Any

from tailgauge_agent import protocol
from tailgauge_agent.taps.proxy.answering import BadReplyError, ReplyReader
from tailgauge_agent.taps.proxy.asking import BadRequestError, Exchange, RequestReader
from tailgauge_agent.taps.proxy.resending import Spare
from tailgauge_agent.taps.proxy.server_side import ServerSide
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.upstream import UNREACHABLE, UnreachableError, Upstream
from tailgauge_agent.taps.proxy.watch import Watch
from tailgauge_agent.taps.proxy.wire import own_reply, set_option
from tailgauge_agent.taps.streams import CUT_OFF, NO_REPLY, UNREADABLE

TAP_STOPPED = "tap_stopped"

_MOST_UNSENT_BYTES = 2**18
_MOST_PUT_OFF = 24
_IDLE_SECONDS = 300
_LINGER_SECONDS = 2


class Passage(asyncio.Protocol):
    _client: asyncio.Transport

    def __init__(
        self,
        settings: Settings,
        upstream: Upstream,
        record: Callable[[Watch], None],
        all_open: set["Passage"],
    ) -> None:
        self._upstream, self._record, self._all_open = upstream, record, all_open
        self._requests = RequestReader(settings, self._begun)
        self._replies = ReplyReader(self._answered)
        self._server: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._unsent = bytearray()
        self._spare = Spare()
        self._put_off: list[tuple[bytes, float]] | None = None  # None where each read must be parsed at once.
        self._over = self._draining = self._client_is_full = False

    @property
    def is_busy(self) -> bool:
        return bool(self._replies.waiting)

    def drain(self) -> None:
        self._draining = True
        if not self.is_busy:
            self._end(None)

    def cut(self) -> None:
        self._end(TAP_STOPPED, "the tap is stopping", broken=True)
        self._client.abort()

    def connection_made(self, transport: Any) -> None:
        self._client = transport
        self._all_open.add(self)
        set_option(transport, socket.SO_KEEPALIVE, 1)
        self._closing = asyncio.get_running_loop().call_later(_IDLE_SECONDS, transport.close)

    def data_received(self, data: bytes) -> None:
        now_seconds = monotonic()
        try:
            onward, asked = self._requests.feed(data)
        except BadRequestError as error:
            self._end(str(HTTPStatus.BAD_REQUEST.value), str(error), HTTPStatus.BAD_REQUEST)
            self._client.close()
            return
        if self._over:
            if asked:
                self._client.close()
        elif self._server:
            self._server.write(onward)
            self._spare.add(onward, now_seconds)
        elif onward:
            self._connect_for(onward)
        for exchange in asked:
            exchange.asked = True
            if exchange.watch:
                exchange.watch.request_ended(now_seconds)
                exchange.watch.read_model()
            self._settle(exchange)

    def eof_received(self) -> None:
        self._end(protocol.ABORTED)

    def connection_lost(self, error: Exception | None) -> None:
        self._end(protocol.ABORTED)
        self._closing.cancel()
        self._all_open.discard(self)
        if unfinished := self._requests.under_way:
            unfinished.asked = True
            self._settle(unfinished)

    def pause_writing(self) -> None:
        self._client_is_full = True
        if self._server:
            self._server.pause_reading()
        if self.is_busy and (watch := self._replies.waiting[0].watch):
            watch.held_back = True

    def resume_writing(self) -> None:
        self._client_is_full = False
        if self._server:
            self._server.resume_reading()

    def _connect_for(self, data: bytes) -> None:
        self._unsent += data
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            self._client.pause_reading()

    async def _connect(self) -> None:
        try:
            await self._upstream.connect(lambda: ServerSide(self))
        except UnreachableError as error:
            self._connecting = None
            self._end(UNREACHABLE, str(error))

    def server_connected(self, transport: asyncio.Transport) -> None:
        if self._over:
            transport.abort()
            return
        self._server, self._connecting = transport, None
        self._client.resume_reading()
        transport.write(bytes(self._unsent))
        self._unsent.clear()
        if self._client_is_full:
            transport.pause_reading()
        set_option(transport, socket.SO_KEEPALIVE, 1)

    def server_sent(self, data: bytes) -> None:
        now_seconds = monotonic()
        # Parsing a stream's reads together costs a fifth as much, as its objects are then in the CPU's cache.
        if (put_off := self._put_off) is not None and len(put_off) < _MOST_PUT_OFF and _goes_on(data):
            self._client.write(data)
            put_off.append((data, now_seconds))
            return
        replies = self._replies
        if not replies.begun and not (replies.waiting and b"HTTP/".startswith(data[:5])):
            self._end(UNREADABLE, f"{self._upstream.name} did not answer in HTTP/1")
            return
        self._client.write(data)
        self._spare.drop()
        self._put_off = [*(put_off or ()), (data, now_seconds)]
        if not self._catch_up():
            self._end(UNREADABLE, broken=True)
        elif not replies.waiting and (self._draining or not replies.keep_alive):
            self._end(None)
        elif replies.is_in_chunks and len(replies.waiting) == 1:
            self._put_off = []

    def _catch_up(self) -> bool:
        """False if the reply is not HTTP."""
        reads, self._put_off = self._put_off or (), None
        try:
            for data, seconds in reads:
                self._replies.feed(data, seconds)
        except BadReplyError:
            return False
        return True

    def server_left(self, error: Exception | None) -> None:
        if self._over:
            return
        self._server = None
        self._catch_up()
        if not self.is_busy and not self._requests.under_way:
            self._client.resume_reading()
            self._closing = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._client.close)
        elif again := self._spare.take(monotonic()):
            self._connect_for(again)
        elif not self._replies.begun:
            self._end(NO_REPLY, f"{self._upstream.name} closed the connection without an answer")
        elif self._replies.ends_with_close and error is None:
            self._end(None)
        else:
            self._end(CUT_OFF, broken=True)

    def server_is_full(self, is_full: bool) -> None:
        (self._client.pause_reading if is_full else self._client.resume_reading)()

    def _begun(self, exchange: Exchange) -> None:
        if not self._over:
            self._catch_up()
            self._closing.cancel()
            self._spare.drop()
            if self._server and not self.is_busy:
                self._spare.begin(exchange)
            self._replies.expect(exchange)

    def _answered(self, exchange: Exchange) -> None:
        exchange.answered = True
        self._settle(exchange)

    def _settle(self, exchange: Exchange) -> None:
        # A refusal can come before the body that names the model.
        if exchange.asked and exchange.answered and exchange.watch:
            self._record(exchange.watch)
            exchange.watch = None

    def _end(
        self,
        error: str | None,
        message: str = "",
        status: HTTPStatus = HTTPStatus.BAD_GATEWAY,
        broken: bool = False,
    ) -> None:
        """Close both sides. The client gets `message` if it is waiting and has had nothing yet."""
        if self._over:
            return
        self._over = True
        self._catch_up()
        replies, now_seconds = self._replies, monotonic()
        if self._server:
            self._server.abort()
        if self._connecting:
            self._connecting.cancel()
        answers = bool(message) and not replies.begun and (self.is_busy or status is HTTPStatus.BAD_REQUEST)
        if answers:
            self._client.write(own_reply(status, message, error))
        elif broken and replies.ends_with_close:  # Here only a reset tells a break from the end.
            set_option(self._client, socket.SO_LINGER, struct.pack("ii", 1, 0))
        while replies.waiting:
            exchange = replies.waiting.popleft()
            if exchange.watch:
                exchange.watch.reply_ended(now_seconds, error, status.value if answers else None)
            self._answered(exchange)
            error = error or NO_REPLY  # For any that were sent behind it.
        self._closing.cancel()
        if self._requests.under_way:  # Closing on a client that is still sending would lose it the reply.
            self._client.resume_reading()
            self._closing = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._client.close)
        else:
            self._client.close()


def _goes_on(data: bytes) -> bool:
    """A chunked reply ends in an empty line, which a very short read could complete."""
    return len(data) > 4 and not data.endswith(b"\r\n\r\n")
