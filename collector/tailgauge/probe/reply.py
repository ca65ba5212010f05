"""One HTTP reply as it comes in."""

import asyncio
import time
from array import array

import httptools

from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.streams import CUT_OFF, NO_REPLY, UNREADABLE, StreamTimer

_MOST_KEPT_BYTES = 2**22


class Reply:
    """The clock starts at `since_seconds`. The body is kept only on request, and never leaves the probe."""

    def __init__(self, since_seconds: float, keeps_body: bool = False) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.is_silent = True
        self.reusable = self.by_kernel = False
        self.timing_errors_seconds = array("f")
        self._since_seconds = self._now_seconds = since_seconds
        self._start_unix_ns = time.time_ns() - round((time.monotonic() - since_seconds) * 1e9)
        self._keeps_body = keeps_body
        self._timer = StreamTimer(since_seconds, self._start_unix_ns, "")
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._error: str | None = None

    def received(self, data: bytes, seconds: float, doubt_seconds: float, by_kernel: bool) -> None:
        if self.done.done() or not self._parser:
            self.reusable = False
            return
        self._now_seconds, self.is_silent, self.by_kernel = seconds, False, by_kernel
        chunks = self._timer.chunks
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.reusable = False
            self._end(UNREADABLE)
        # The kernel's stamp is exact for the last thing in a read.
        doubtful = self._timer.chunks - chunks - (by_kernel and not self._timer.ended)
        if doubtful > 0 and doubt_seconds > 0:
            self.timing_errors_seconds.extend([doubt_seconds] * doubtful)

    def closed(self, seconds: float) -> None:
        if not self.done.done():
            self._now_seconds = seconds
            has_length = b"content-length" in self.headers or b"transfer-encoding" in self.headers
            is_cut = has_length and self.status == 200 and not self._timer.ended
            self._end(NO_REPLY if self.status is None else CUT_OFF if is_cut else None)

    def finish(self, interrupted_by: str | None = None) -> Call:
        self._parser = None  # It holds us, and the garbage collector is off.
        if interrupted_by and self._timer.ended:
            interrupted_by = None  # The answer is whole, and only the connection lingers.
        seconds = time.monotonic() if interrupted_by else self._now_seconds
        return self._timer.finish(seconds, self.status, interrupted_by or self._error)

    def _end(self, error: str | None) -> None:
        if not self.done.done():
            self._error = error
            self.done.set_result(None)

    # What httptools calls.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            content_type = self.headers.get(b"content-type", b"").decode("latin-1")
            self.status, self._timer = (
                status,
                StreamTimer(self._since_seconds, self._start_unix_ns, content_type),
            )

    def on_body(self, data: bytes) -> None:
        self._timer.feed(data, self._now_seconds)
        if self._keeps_body and len(self.body) < _MOST_KEPT_BYTES:
            self.body += data

    def on_message_complete(self) -> None:
        assert self._parser
        if self.status:
            self.reusable = self._parser.should_keep_alive()
            self._end(None)
