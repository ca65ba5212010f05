"""Bounds the memory that batches take. What does not fit is refused, and its sender tries again."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.requests import Request

from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp.bodies import MAX_BODY_BYTES, decompress, read_body

MOST_WAITING_BYTES = 2 * MAX_BODY_BYTES
# An exporter has 10 s for all its tries, so a refusal has to come well inside that.
LONGEST_WAIT_SECONDS = 4

_THREADS = 3
_MEMORY_SECONDS = 3
_LEAST_BYTES = 64 * 2**10  # What a request costs, however small its body.
_MOST_AT_WORK_BYTES = 16 * 2**20  # Parsed, a body is ten times as large. A larger one goes alone.
_BUSY = "is taking batches as fast as it can; try again"

Reply = TypeVar("Reply")


class Admission:
    def __init__(self, refused: Callable[[], None] = lambda: None) -> None:
        self._refused = refused
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="ingest")
        self._waiting_bytes = 0  # Only the event loop touches it.
        self._at_work, self._at_work_bytes, self._room = 0, 0, threading.Condition()
        self._saturation = (0.0, time.monotonic())

    def saturation(self) -> float:
        """The share of the last seconds in which all threads had a batch."""
        share, since = self._saturation
        kept = math.exp((since - time.monotonic()) / _MEMORY_SECONDS)
        return share * kept + (1 - kept) * (self._at_work >= _THREADS)

    async def take(self, request: Request, work: Callable[[bytes], Reply]) -> Reply:
        """`work` gets the plain body, in a thread."""
        held_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal held_bytes
            if self._waiting_bytes + size_bytes > MOST_WAITING_BYTES:
                raise self._refusal()
            self._waiting_bytes += size_bytes
            held_bytes += size_bytes

        def unpack_and_work(body: bytes, arrived: float) -> Reply:
            if time.monotonic() > arrived + LONGEST_WAIT_SECONDS:
                raise self._refusal()
            body = decompress(body, request.headers.get("content-encoding", ""))
            with self.turn(len(body), arrived):
                return work(body)

        try:
            hold(_LEAST_BYTES)
            body = await read_body(request, hold)
            return await asyncio.wrap_future(self._threads.submit(unpack_and_work, body, time.monotonic()))
        finally:
            self._waiting_bytes -= held_bytes

    @contextmanager
    def turn(self, size_bytes: int, arrived: float) -> Iterator[None]:
        size_bytes = min(size_bytes, _MOST_AT_WORK_BYTES)
        with self._room:
            left_seconds = arrived + LONGEST_WAIT_SECONDS - time.monotonic()
            if not self._room.wait_for(
                lambda: self._at_work_bytes + size_bytes <= _MOST_AT_WORK_BYTES, left_seconds
            ):
                raise self._refusal()
            self._count(1, size_bytes)
        try:
            yield
        finally:
            with self._room:
                self._count(-1, -size_bytes)
                self._room.notify_all()

    def _count(self, batches: int, size_bytes: int) -> None:
        self._saturation = (self.saturation(), time.monotonic())
        self._at_work += batches
        self._at_work_bytes += size_bytes

    def _refusal(self) -> UnavailableError:
        self._refused()
        return UnavailableError(_BUSY)
