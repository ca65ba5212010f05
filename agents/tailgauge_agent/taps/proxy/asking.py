"""Reading a client's requests, and writing them as the upstream is to get them."""

from collections.abc import Callable
from dataclasses import dataclass

import httptools

from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import INFERENCE_PATHS, READABLE_ENCODINGS, Watch

MOST_HEAD_BYTES = 2**16
_FRAMING = (b"content-length", b"transfer-encoding")
_FOR_THIS_HOP = frozenset(
    b"host connection keep-alive proxy-connection proxy-authorization te trailer upgrade".split()
)


class BadRequestError(Exception):
    pass


@dataclass
class Exchange:
    watch: Watch | None  # Only for inference.
    is_head: bool
    is_repeatable: bool
    keep_alive: bool
    asked: bool = False  # The whole request has come.
    answered: bool = False


class RequestReader:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, settings: Settings, begun: Callable[[Exchange], None]) -> None:
        self.under_way: Exchange | None = None
        self._settings, self._begun = settings, begun
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._framing: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._out: list[bytes] = []
        self._ended: list[Exchange] = []

    def feed(self, data: bytes) -> tuple[bytes, list[Exchange]]:
        """The bytes to send on, and the exchanges whose requests they complete."""
        self._head_bytes += len(data)  # Since the last progress: the parser holds a header until it ends.
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client offers HTTP/2 with every request. The parser stops there, before the body.
                data = b"POST / HTTP/1.1\r\n%b\r\n%b" % (_lines(self._framing), data[upgrade.args[0] :])
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                raise BadRequestError("this is not an HTTP/1 request for a path") from None
        if self._head_bytes > MOST_HEAD_BYTES:
            raise BadRequestError("the request's headers are too long")
        out, ended = b"".join(self._out), self._ended
        self._out, self._ended = [], []
        return out, ended

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.under_way:  # The stand-in head after an offer to upgrade.
            return
        if not self._target.startswith(b"/"):
            raise BadRequestError
        method, keep_alive = self._parser.get_method(), self._parser.should_keep_alive()
        known = {name.lower(): value for name, value in self._headers}
        self._framing = {name: known[name] for name in _FRAMING if name in known}
        named = {name.strip() for name in known.get(b"connection", b"").lower().split(b",")}
        dropped = named.difference(_FRAMING) | _FOR_THIS_HOP
        added = {b"Host": self._settings.authority, b"Connection": b"keep-alive" if keep_alive else b"close"}
        watch = None
        if method == b"POST" and self._target.partition(b"?")[0].rstrip(b"/").endswith(INFERENCE_PATHS):
            watch = Watch(self._settings, known)
            added[b"traceparent"] = watch.trace.traceparent
            if b"accept-encoding" in known:
                added[b"Accept-Encoding"] = _readable(known[b"accept-encoding"])
            dropped |= {b"traceparent", b"accept-encoding"}
            if watch.trace.parent_id is None:
                dropped.add(b"tracestate")
        # The client's version, so that the reply is framed in a way that it can read.
        version = self._parser.get_http_version().encode()
        self._out += (b"%b %b HTTP/%b\r\n" % (method, self._upstream_target(), version), _lines(added))
        self._out += (b"%b: %b\r\n" % pair for pair in self._headers if pair[0].lower() not in dropped)
        self._out.append(b"\r\n")
        is_repeatable = watch is not None or method in (b"GET", b"HEAD")
        self.under_way = Exchange(watch, method == b"HEAD", is_repeatable, keep_alive)
        self._begun(self.under_way)

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        self._out.append(b"%x\r\n%b\r\n" % (len(part), part) if self._is_chunked else part)
        if self.under_way and self.under_way.watch:
            self.under_way.watch.request_part(part)

    def on_message_complete(self) -> None:
        if self.under_way and not self._parser.should_upgrade():
            if self._is_chunked:
                self._out.append(b"0\r\n\r\n")
            self._ended.append(self.under_way)
            self.under_way, self._target, self._headers = None, b"", []

    @property
    def _is_chunked(self) -> bool:
        return bool(self._framing.get(b"transfer-encoding"))

    def _upstream_target(self) -> bytes:
        base_path = self._settings.base_path
        # People give both the tap and their client an address that ends in /v1.
        return (base_path.removesuffix(b"/v1") if self._target[:4] == b"/v1/" else base_path) + self._target


def _lines(headers: dict[bytes, bytes]) -> bytes:
    return b"".join(b"%b: %b\r\n" % pair for pair in headers.items())


def _readable(accepted: bytes) -> bytes:
    offers = [offer.strip() for offer in accepted.split(b",")]
    kept = [offer for offer in offers if offer.partition(b";")[0].strip().lower() in READABLE_ENCODINGS]
    return b", ".join(kept) or b"identity"
