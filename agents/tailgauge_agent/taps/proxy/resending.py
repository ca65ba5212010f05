"""A request can cross the close of a used connection, as llama-server's after each stream."""

import math

from tailgauge_agent.taps.proxy.asking import Exchange

_CROSSING_SECONDS = 1.0  # A later close may be a server that failed at work on the request.
_MOST_BYTES = 2**24


class Spare:
    """A copy of the request that went out on a used connection, until its reply begins."""

    def __init__(self) -> None:
        self._parts: list[bytes] | None = None
        self._bytes = 0
        self._sent_seconds = -math.inf

    def begin(self, exchange: Exchange) -> None:
        self._parts, self._bytes = [] if exchange.is_repeatable else None, 0

    def add(self, data: bytes, now_seconds: float) -> None:
        self._bytes += len(data)
        self._sent_seconds = now_seconds
        if self._bytes > _MOST_BYTES:
            self.drop()
        elif self._parts is not None:
            self._parts.append(data)

    def drop(self) -> None:
        self._parts = None

    def take(self, now_seconds: float) -> bytes:
        """Empty if it must not be sent again."""
        parts, self._parts = self._parts or [], None
        return b"".join(parts) if now_seconds - self._sent_seconds < _CROSSING_SECONDS else b""
