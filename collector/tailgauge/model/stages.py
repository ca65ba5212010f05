"""What a child span adds to its request."""

from typing import NamedTuple


class Call(NamedTuple):
    """What became of a span that was read as a request."""

    maker: int
    failed: bool
    counted: bool = True  # Otherwise a span above or below it stands for it.
    model: str | None = None  # That it was filed under.
    inner_ids: tuple[str, ...] = ()  # In hex, the spans below it that are no requests.


class Stage(NamedTuple):
    span_id: bytes
    parent_id: bytes
    start_ns: int
    model: str | None = None
    request_id: str | None = None
    queued_ns: int | None = None
    scheduled_ns: int | None = None
    call: Call | None = None
