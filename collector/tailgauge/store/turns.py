"""Lets one ingest thread run until it waits for the database.

NumPy and zlib give up the interpreter hundreds of times in a batch. Passing it between cores each time takes
a third of a collector's CPU.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

_PATIENCE_SECONDS = 0.1  # Then a thread goes ahead anyway, so that no turn can hold up another for long.

_turn, _own = threading.Lock(), threading.local()


@contextmanager
def taking_turns() -> Iterator[None]:
    _own.takes_turns = True
    _take()
    try:
        yield
    finally:
        _own.takes_turns = False
        _give_up()


class YieldingConnection(psycopg.Connection[Any]):
    def wait(self, *arguments: Any, **options: Any) -> Any:
        _give_up()
        try:
            return super().wait(*arguments, **options)
        finally:
            if getattr(_own, "takes_turns", False):
                _take()


def _take() -> None:
    _own.has_turn = _turn.acquire(timeout=_PATIENCE_SECONDS)


def _give_up() -> None:
    if getattr(_own, "has_turn", False):
        _own.has_turn = False
        _turn.release()
