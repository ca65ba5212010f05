"""The probe as ordinary calls. Nothing else runs in this process while one of them measures."""

import asyncio
import contextlib
import gc
import math
import resource
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tailgauge.model.certificates import Measurement
from tailgauge.probe.caller import Attempt, Caller
from tailgauge.probe.endpoint import Endpoint
from tailgauge.probe.level import LevelRun, Progress
from tailgauge.probe.plans import Plan
from tailgauge.probe.polling import WatchfulSelector
from tailgauge.probe.preflight import Target, prepare
from tailgauge_agent.errors import TailgaugeError

_LOOK_SECONDS = 0.05
_SPARE_FILES = 64
_WANTED_FILES = 65536

T = TypeVar("T")


class Session:
    """It is `stopped` by Ctrl-C, SIGTERM or the end of `most_seconds`."""

    def __init__(self, runner: asyncio.Runner, caller: Caller, most_seconds: float) -> None:
        self.interrupted = False
        self._runner, self._caller = runner, caller
        self._deadline_seconds = time.monotonic() + most_seconds

    def stopped(self) -> bool:
        return self.interrupted or time.monotonic() >= self._deadline_seconds

    def prepare(self, model: str | None, prompt_tokens: int, output_tokens: int) -> Target | None:
        """None if it was stopped first."""
        return self._until_stopped(prepare(self._caller, model, prompt_tokens, output_tokens))

    def measure(self, target: Target, plan: Plan, tell: Callable[[Progress], None]) -> Measurement:
        with self._undisturbed():
            return self._runner.run(LevelRun(target, plan).run(self.stopped, tell))

    def ask_once(self, target: Target, prompt_tokens: int, output_tokens: int) -> Attempt | None:
        attempt = Attempt()
        with self._undisturbed():
            call = self._until_stopped(target.ask(prompt_tokens, output_tokens, attempt))
        self._caller.hang_up()
        return attempt if call else None

    def wait_until(self, seconds: float) -> None:
        while not self.stopped() and (left_seconds := seconds - time.monotonic()) > 0:
            time.sleep(min(left_seconds, 4 * _LOOK_SECONDS))

    def _until_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        async def watched() -> T | None:
            task = asyncio.create_task(work)
            while not task.done():
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
                if self.stopped():
                    task.cancel()
            return None if task.cancelled() else task.result()

        return self._runner.run(watched())

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """A full garbage collection, with pandas loaded, would stop the loop for tens of milliseconds."""
        was_enabled, self._caller.selector.watching = gc.isenabled(), True
        gc.disable()
        try:
            yield
        finally:
            self._caller.selector.watching = False
            if was_enabled:
                gc.enable()


@contextmanager
def open_session(
    endpoint: Endpoint, timeout_seconds: float, most_seconds: float = math.inf, streams: int = 1
) -> Iterator[Session]:
    _allow_sockets(streams)
    with WatchfulSelector() as selector, contextlib.ExitStack() as stack:
        caller = Caller(endpoint, selector, timeout_seconds)
        runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)))
        stack.callback(caller.hang_up)
        session = Session(runner, caller, most_seconds)

        def interrupt(*_: object) -> None:
            session.interrupted = True

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                    stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield session


def _allow_sockets(streams: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(_WANTED_FILES, streams + _SPARE_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= allowed < streams + _SPARE_FILES:
        raise TailgaugeError(f"{streams:,} streams need more than {allowed:,} open files; raise `ulimit -n`")
