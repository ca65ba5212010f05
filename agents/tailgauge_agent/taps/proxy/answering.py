"""Following the upstream's replies, which have already been passed on as they came."""

from collections import deque
from collections.abc import Callable

import httptools

from tailgauge_agent.taps.proxy.asking import Exchange
from tailgauge_agent.taps.proxy.watch import Watch

_KEPT_HEADERS = (b"content-type", b"content-encoding", b"content-length", b"transfer-encoding")


class BadReplyError(Exception):
    pass


class ReplyReader:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, answered: Callable[[Exchange], None]) -> None:
        self.waiting: deque[Exchange] = deque()
        self.begun = False  # Some of a reply has passed, so it is too late for one of our own.
        self.ends_with_close = False
        self.keep_alive = True
        self.heads_waiting = 0
        self.is_in_chunks = False
        self._answered = answered
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[bytes, bytes] = {}
        self._watch: Watch | None = None
        self._now_seconds = 0.0

    def expect(self, exchange: Exchange) -> None:
        self.waiting.append(exchange)
        self.heads_waiting += exchange.is_head

    def feed(self, data: bytes, now_seconds: float) -> None:
        self._now_seconds = now_seconds
        try:
            # The parser cannot be told that a reply to HEAD has no body, so it is replaced after that line.
            for part in data.splitlines(keepends=True) if self.heads_waiting else (data,):
                self._parser.feed_data(part)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BadReplyError from None

    def on_message_begin(self) -> None:
        self.begun, self._headers = True, {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in _KEPT_HEADERS:
            self._headers[name] = value.strip()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            return
        exchange = self.waiting[0]
        if exchange.is_head:
            self.heads_waiting -= 1
            self._parser = httptools.HttpResponseParser(self)
            self._end()
            return
        self.keep_alive &= self._parser.should_keep_alive()
        self.ends_with_close = not self._headers.keys() & {b"content-length", b"transfer-encoding"}
        self.is_in_chunks = self._headers.get(b"transfer-encoding", b"").lower() == b"chunked"
        self._watch = exchange.watch
        if self._watch:
            self._watch.reply_began(status, self._headers)

    def on_body(self, part: bytes) -> None:
        if self._watch:
            self._watch.reply_part(part, self._now_seconds)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:  # It is 0 in a parser that has just been replaced.
            self._end()
        self.begun = False

    def _end(self) -> None:
        exchange = self.waiting.popleft()
        self.begun = self.ends_with_close = self.is_in_chunks = False
        self.keep_alive &= exchange.keep_alive
        self._watch = None
        if exchange.watch:
            exchange.watch.reply_ended(self._now_seconds)
        self._answered(exchange)
