"""A second process for analysis and counting, once a fleet needs more than the core that Python gives one."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Concatenate, ParamSpec, TypeVar, cast

from tailgauge.service.tuning import tune_process
from tailgauge.store.database import Database
from tailgauge_agent.errors import TailgaugeError, UnavailableError

log = logging.getLogger(__name__)

Given = ParamSpec("Given")
Result = TypeVar("Result")

_NICENESS = 5  # Ingest and Postgres come first.


class Helper:
    """Until it is `wanted`, the work is done in the caller's thread, which saves a small fleet memory."""

    def __init__(self, database: Database) -> None:
        self.wanted = False
        self._database, self._lock = database, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        return process.pid if (process := self._process) else None

    def call(
        self, work: Callable[Concatenate[Database, Given], Result], *given: Given.args, **named: Given.kwargs
    ) -> Result:
        """One at a time. `work` is a module's function, and is given the database first."""
        if not self.wanted:
            return work(self._database, *given, **named)
        with self._lock:
            try:
                process = self._process or self._start()
                _send(process.stdin, (work, given, named))
                result, error = pickle.load(cast(IO[bytes], process.stdout))
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                self._end()
                raise UnavailableError("the helper process ended, and its work is still queued") from None
        if error:
            raise error
        return cast(Result, result)

    def close(self) -> None:
        self._is_closed = True
        if process := self._process:
            process.kill()  # Its transaction is rolled back.
        with self._lock:
            self._end()

    def _start(self) -> subprocess.Popen[bytes]:
        if self._is_closed:
            raise EOFError
        # It ends with its input, so also when the collector is killed. Its own session keeps Ctrl-C from it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        _send(self._process.stdin, self._database.url)
        log.info("analysis and counting now run in process %d", self._process.pid)
        return self._process

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _send(stream: Any, message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _serve(orders: IO[bytes], replies: IO[bytes]) -> None:
    database = Database(pickle.load(orders))
    while True:
        work, given, named = pickle.load(orders)
        try:
            reply: tuple[object, Exception | None] = work(database, *given, **named), None
        except TailgaugeError as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(traceback.format_exc())
        _send(replies, reply)


if __name__ == "__main__":
    os.nice(_NICENESS)
    tune_process()
    own_output, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        _serve(sys.stdin.buffer, own_output)
