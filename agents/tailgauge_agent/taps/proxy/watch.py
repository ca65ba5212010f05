"""What the tap learns about one inference request."""

import logging
import os
import re
import time
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from tailgauge_agent import protocol
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.events import parsed
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.streams import CUT_OFF, StreamTimer, name_or_none

log = logging.getLogger(__name__)

INFERENCE_PATHS = (b"/completions", b"/responses", b"/api/chat", b"/api/generate", b"/completion")
READABLE_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")

_MOST_REQUEST_BYTES = 2**20  # Parsing more would hold up the other streams.
_MOST_INFLATED_BYTES = 2**23
_LEADING_MODEL = re.compile(rb'\s*\{\s*"model"\s*:\s*("[^"]{1,400}")')
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
# A client that leaves after a longer silence than both of these has given up, not read enough.
_FLOWING_SECONDS = 1.0
_FLOWING_GAPS = 3


class Trace(NamedTuple):
    trace_id: int
    span_id: int
    parent_id: int | None
    flags: int

    @classmethod
    def under(cls, traceparent: bytes) -> "Trace":
        span_id = int.from_bytes(os.urandom(8)) | 1
        if match := _TRACEPARENT.fullmatch(traceparent if traceparent[:2] == b"00" else traceparent[:55]):
            return cls(int(match[1], 16), span_id, int(match[2], 16), int(match[3], 16))
        return cls(int.from_bytes(os.urandom(16)) | 1, span_id, None, 1)

    @property
    def traceparent(self) -> bytes:
        return b"00-%032x-%016x-%02x" % (self.trace_id, self.span_id, self.flags)


class Watch:
    def __init__(self, settings: Settings, headers: Mapping[bytes, bytes]) -> None:
        self.trace = Trace.under(headers.get(b"traceparent", b""))
        self.held_back = False  # The client read too slowly, so the gaps are its own.
        self._forgive_stops = settings.forgive_stops
        tenant = headers.get((settings.tenant_header or "").lower().encode(), b"")
        self._tenant = name_or_none(tenant.decode(errors="replace"))
        # They may show a mistyped --tenant-header.
        self.header_names = tuple(headers) if settings.tenant_header and not self._tenant else ()
        self._body = bytearray()
        self._model: str | None = None
        self._sent_seconds, self._start_unix_ns = time.monotonic(), time.time_ns()
        self._status: int | None = None
        self._timer: StreamTimer | None = None
        self._inflater: zlib._Decompress | None = None
        self._blind = False
        self._call: Call | None = None

    def request_part(self, data: bytes) -> None:
        if len(self._body) < _MOST_REQUEST_BYTES:
            self._body += data

    def request_ended(self, now_seconds: float) -> None:
        """The clock starts here, as a slow upload is not the server's doing."""
        if self._timer is None:
            self._start_unix_ns += round((now_seconds - self._sent_seconds) * 1e9)
            self._sent_seconds = now_seconds

    def read_model(self) -> None:
        """Keep the model's name, and let go of the prompt."""
        if leading := _LEADING_MODEL.match(self._body):
            self._model = name_or_none(parsed(leading[1]))
        elif 0 < len(self._body) < _MOST_REQUEST_BYTES and isinstance(asked := parsed(self._body), dict):
            self._model = name_or_none(asked.get("model"))
        self._body = bytearray()

    def reply_began(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status = status
        content_type = headers.get(b"content-type", b"").decode("latin-1")
        self._timer = StreamTimer(self._sent_seconds, self._start_unix_ns, content_type)
        encoding = headers.get(b"content-encoding", b"").lower()
        if encoding in READABLE_ENCODINGS:
            self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Either header.
        else:
            self._blind = encoding not in (b"", b"identity")

    def reply_part(self, data: bytes, now_seconds: float) -> None:
        if self._blind or self._timer is None:
            return
        try:
            if self._inflater:
                data = self._inflater.decompress(data, _MOST_INFLATED_BYTES)
                self._blind = bool(self._inflater.unconsumed_tail)
            self._timer.feed(data, now_seconds)
        except Exception as error:  # No fault in the timing may break the stream.
            self._blind = True
            log.warning("a reply passes on untimed, as reading it raised %r", type(error))

    def reply_ended(self, now_seconds: float, error: str | None = None, status: int | None = None) -> None:
        """`status` is the tap's own answer, where the upstream gave none."""
        timer = self._timer or StreamTimer(self._sent_seconds, self._start_unix_ns, "")
        status = self._status or status
        succeeding = self._status is not None and 200 <= self._status < 300
        # Clients hang up on reading the last event, or a refusal's status, before HTTP has ended the reply.
        if error == protocol.ABORTED and self._status and (timer.ended or not succeeding):
            error = None
        if error == CUT_OFF and not succeeding:
            error = None
        call = timer.finish(now_seconds, status, error)
        if succeeding and self._blind and error is None:
            call.error = None  # That we could not read it does not make it a failure.
        if error == protocol.ABORTED and self._forgive_stops and _was_flowing(timer, call, now_seconds):
            call.error = None
        call.paced_by_client = self.held_back and call.ttft_seconds is not None
        if not timer.only_loaded_model and not 300 <= (status or 0) < 400:
            self._call = call

    def call(self) -> Call | None:
        """None if it was no inference after all."""
        self.read_model()
        if self._call:
            # The name that was asked for keeps refusals with the successes, which may answer with another.
            self._call.model = self._model or self._call.model
            self._call.tenant = self._tenant
        return self._call


def _was_flowing(timer: StreamTimer, call: Call, now_seconds: float) -> bool:
    if timer.last_token_seconds is None:
        return False
    mean_gap_seconds = (call.decode_seconds or 0) / max(timer.chunks - 1, 1)
    return now_seconds - timer.last_token_seconds <= max(_FLOWING_SECONDS, _FLOWING_GAPS * mean_gap_seconds)
