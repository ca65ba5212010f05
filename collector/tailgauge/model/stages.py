"""What a child span adds to its request."""

from typing import NamedTuple


class Stage(NamedTuple):
    span_id: bytes
    parent_id: bytes
    start_ns: int
    model: str | None = None
    request_id: str | None = None
    queued_ns: int | None = None
    scheduled_ns: int | None = None
    call: tuple[int, bool] | None = None  # If it was itself a request: its maker, and whether it failed.
