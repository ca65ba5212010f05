"""What a child span adds to its request."""

from functools import lru_cache
from typing import NamedTuple

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Replica, Vantage

UNKNOWN_PARENT = b"?"  # Of a call that is known only from its stored request.

_CLIENT_LIBRARY_SOURCES = ("genai", "openinference")  # One program may use both.


class Call(NamedTuple):
    """What became of a span that was read as a request."""

    maker: int
    failed: bool
    counted: bool = True  # Otherwise a span above or below it stands for it.
    model: str | None = None  # That it was filed under.
    inner_ids: tuple[str, ...] = ()  # In hex, the spans below it that are no requests.
    # These find its wrapper when a span between the two is missing.
    outer_ids: tuple[str, ...] = ()  # In hex, the spans above it, as far as its batch shows them.
    end_ns: int = 0
    output_tokens: int | None = None
    response_id: str | None = None


class Stage(NamedTuple):
    span_id: bytes
    parent_id: bytes
    start_ns: int
    model: str | None = None
    request_id: str | None = None
    queued_ns: int | None = None
    scheduled_ns: int | None = None
    call: Call | None = None
    waiting_request: str | None = None  # Its scrubbed export in base64, if later stages may add to it.


def maker_of(replica: Replica) -> int:
    """Nested spans of one maker are one request. Outside an engine, their route is no part of it."""
    return (
        replica.id
        if replica.vantage is Vantage.ENGINE
        else _maker_of_view(replica.provisional_name or replica.deployment, replica.vantage, replica.source)
    )


@lru_cache(maxsize=4096)
def _maker_of_view(name: str, vantage: Vantage, source: str | None) -> int:
    return stable_id(name, vantage, None if source in _CLIENT_LIBRARY_SOURCES else source)
