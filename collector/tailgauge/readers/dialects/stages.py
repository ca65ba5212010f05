"""What child spans add to a request. They may come in an earlier batch."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

_MOST_TRACES = 50_000
_MOST_IN_A_TRACE = 256


class Stage(NamedTuple):
    span_id: bytes
    parent_id: bytes
    start_ns: int
    model: str | None = None
    request_id: str | None = None
    queued_ns: int | None = None
    scheduled_ns: int | None = None
    call: tuple[Hashable, bool] | None = None  # If it was itself a request: its maker, and whether it failed.


class Stages:
    """The latest only. Without its stages a request is still counted, and lacks those figures."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._young: dict[bytes, list[Stage]] = {}
        self._old: dict[bytes, list[Stage]] = {}

    def add(self, trace_id: bytes, stage: Stage) -> None:
        with self._lock:
            if len(self._young) >= _MOST_TRACES // 2:
                self._old, self._young = self._young, {}
            known = self._young.setdefault(trace_id, [])
            known.append(stage)
            del known[:-_MOST_IN_A_TRACE]

    def of(self, trace_id: bytes) -> list[Stage]:
        with self._lock:
            return [*self._old.get(trace_id, ()), *self._young.get(trace_id, ())]
