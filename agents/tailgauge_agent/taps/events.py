"""Cutting a reply's body into JSON events, however the network has cut it."""

import json
import re
from collections.abc import Iterator
from typing import Any

MOST_EVENT_BYTES = 4 * 2**20
DONE, FAILED, TOO_LARGE = object(), object(), object()

_SSE_STARTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LEADING_BYTES = b"\xef\xbb\xbf \t\r\n"  # A byte-order mark, and white space.
_TEXT = re.compile(rb'(?:[^"\\\r\n]++|\\[^\r\n])++')  # The inside of a JSON string, if it is not empty.
_TEXT_FIELD = re.compile(rb'"(?:content|reasoning|reasoning_content|text)": ?"(%b)"' % _TEXT.pattern)
_decode = json.JSONDecoder(strict=False).raw_decode


def parsed(data: bytes | bytearray) -> Any:
    """None for what is not JSON."""
    try:
        return _decode(data.decode(errors="replace").lstrip())[0]
    except (ValueError, RecursionError):
        return None


class Shape:
    """Recognises an event that differs from `event` only in its text, far faster than parsing would.

    It keeps hashes, as the rest of an event may repeat the text.
    """

    def __init__(self, event: bytes, start: int, end: int) -> None:
        self._start, self._after = start, len(event) - end
        self._hashes = hash(event[:start]), hash(event[end:])

    @classmethod
    def of(cls, event: bytes) -> "Shape | None":
        field = _TEXT_FIELD.search(event)
        return cls(event, *field.span(1)) if field else None

    def fits(self, data: bytes) -> bool:
        start, end = self._start, len(data) - self._after
        same = (hash(data[:start]), hash(data[end:])) == self._hashes
        return same and _TEXT.fullmatch(data, start, end) is not None


class Events:
    """Server-sent events, lines of JSON, or one JSON body. It holds only the event that is under way."""

    def __init__(self, content_type: str) -> None:
        self.streamed = any(word in content_type.lower() for word in ("event-stream", "ndjson", "jsonl"))
        self._begun = False
        self._pending = bytearray()
        self._earlier_lines = bytearray()  # An event's data may take several lines.
        self._skipping = False
        self._after_return = False

    @property
    def is_between_events(self) -> bool:
        return not (self._pending or self._earlier_lines or self._skipping or self._after_return)

    def feed(self, data: bytes) -> Iterator[Any]:
        if not self._begun:
            data = (bytes(self._pending) + data).lstrip(_LEADING_BYTES)
            self._pending.clear()
            self._begun = len(data) >= len(b"event:")
            if not self._begun:
                self._pending += data
                return
            self.streamed |= data.startswith(_SSE_STARTS)  # Some servers mislabel their streams.
        if self.streamed and data:
            if self._after_return:
                data = data.removeprefix(b"\n")
            self._after_return = data.endswith(b"\r")
            lines = data.splitlines()
            data = lines.pop() if lines and data[-1] not in b"\r\n" else b""
            for line in lines:
                if self._skipping:
                    self._skipping = False
                    continue
                if self._pending:
                    line = bytes(self._pending) + line
                    self._pending.clear()
                if not line:
                    self._earlier_lines.clear()
                elif (event := self._event_of(line)) is not None:
                    yield event
        if data and not self._skipping:
            self._pending += data
            if len(self._pending) > MOST_EVENT_BYTES:
                self._pending.clear()
                self._skipping = True
                yield TOO_LARGE

    def rest(self) -> Any:
        """The whole body, or a last line without its end."""
        data = bytes(self._pending)
        event = self._event_of(data) if self.streamed else parsed(data)
        self._pending.clear()
        self._earlier_lines.clear()
        return event

    def _event_of(self, line: bytes) -> Any:
        if line.startswith(b"data:"):
            data = line[5:]
        elif line.startswith(b"{"):
            data = line
        else:
            return FAILED if line.startswith((b"event: error", b"event:error", b"error:")) else None
        event = parsed(self._earlier_lines + data if self._earlier_lines else data)
        if type(event) is dict:
            self._earlier_lines.clear()
            return event
        if data.strip() == b"[DONE]":
            return DONE
        # The limit is small, as each further line has them all parsed again.
        if line != data and len(self._earlier_lines) + len(data) < 2**14:
            self._earlier_lines += data
        return None
