"""One level of load, from its warm-up to the end of its last measured request."""

import asyncio
import itertools
import math
import time
from array import array
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from tailgauge.model.certificates import Measurement
from tailgauge.probe.caller import Attempt
from tailgauge.probe.plans import Arrival, Plan
from tailgauge.probe.preflight import Target
from tailgauge.probe.tally import tally
from tailgauge_agent.taps.calls import Call

_LOOK_SECONDS = 0.02
_TELL_SECONDS = 1  # Drawing a progress bar holds up the loop.
_CONNECT_AHEAD_SECONDS = 0.5
_PAUSES_SECONDS = (0.1, 0.25, 0.5, 1)  # Of a stream, after so many failures in a row.
_MOST_RETRY_AFTER_SECONDS = 5
_SENT_PER_WARMUP = 4  # While the slowest warms up, the others go on. This bounds them.


class Progress(NamedTuple):
    warming: bool
    finished: int
    failed: int


class LevelRun:
    def __init__(self, target: Target, plan: Plan) -> None:
        self._target, self._plan = target, plan
        self._warmup = self._cold = plan.warmup_requests(target.e2e_seconds)
        self._measured: list[Attempt] = []
        self._wanted = plan.requests
        self._others: list[Attempt] = []
        self._turnarounds_seconds: list[float] = []
        self._finished = self._failed = self._fillers = self._in_flight = 0
        self._is_draining = False
        # Streams that are owed a measured request. Else those that are served could take them all, while
        # those that were refused wait to try again.
        streams = plan.load.concurrency or 0
        owed = min(streams, plan.requests)
        self._owed = {place * streams // owed for place in range(owed)}
        self._pausing: set[int] = set()
        self._began_seconds = time.monotonic()
        self._tasks: set[asyncio.Task[object]] = set()
        self._crash: BaseException | None = None
        self._clocks_at_start: tuple[float, float] | None = None

    async def run(self, stopped: Callable[[], bool], tell: Callable[[Progress], None]) -> Measurement:
        selector, lags_seconds, told_seconds = self._target.caller.selector, array("f"), -math.inf
        if streams := self._plan.load.concurrency:
            for number in range(streams):
                self._start(self._stream(number, streams))
        else:
            self._start(self._dispatch())
        try:
            while not (is_whole := self._is_full and self._finished == len(self._measured)) and not stopped():
                if self._crash:
                    raise self._crash
                if self._measured:
                    selector.lags_seconds = lags_seconds
                if time.monotonic() >= told_seconds + _TELL_SECONDS:
                    tell(Progress(not self._measured, self._finished, self._failed))
                    told_seconds = time.monotonic()
                await asyncio.sleep(_LOOK_SECONDS)
            cpu_ratio, selector.lags_seconds = self._cpu_ratio(), None
            # A tap or a gateway on the way would count a dropped request against the service.
            self._is_draining = True
            while is_whole and self._in_flight and not stopped():
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            selector.lags_seconds = None
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._target.caller.hang_up()
        return replace(
            tally(self._measured, self._others),
            cut_off=not is_whole,
            turnarounds_seconds=self._turnarounds_seconds,
            loop_lags_seconds=lags_seconds,
            cpu_ratio=cpu_ratio,
        )

    @property
    def _is_full(self) -> bool:
        is_late = time.monotonic() >= self._began_seconds + self._plan.most_seconds
        return is_late or len(self._measured) >= self._wanted

    async def _stream(self, number: int, streams: int) -> None:
        """A closed loop: its next request goes when the last has ended."""
        plan, failures = self._plan, 0
        prompt_tokens, output_tokens = plan.load.prompt_tokens or 1, plan.load.output_tokens or 1
        for turn in itertools.count():
            warms = turn * streams + number < self._warmup
            is_cold = (
                self._cold > 0
                and len(self._others) < _SENT_PER_WARMUP * max(self._warmup, streams)
                and time.monotonic() < self._began_seconds + plan.most_seconds / 2
            )
            if not (admitted := self._admit(warms or is_cold, stream=number)):
                return
            attempt, is_measured = admitted
            # Replies of unlike length at first, or all streams would ask at the same moment ever after.
            share = (number + 1) / streams if warms and not turn else 1
            arrival = Arrival(0, prompt_tokens, math.ceil(share * output_tokens))
            call = await self._ask(arrival, attempt, is_measured)
            self._cold -= warms
            if is_measured:
                self._turnarounds_seconds.append(max(time.time_ns() - call.end_unix_ns, 0) / 1e9)
            failures = failures + 1 if call.error else 0
            if failures:
                self._pausing.add(number)
                await asyncio.sleep(_pause_seconds(attempt, failures))
                self._pausing.remove(number)

    async def _dispatch(self) -> None:
        """An open loop: requests go at their times, whatever became of the others."""
        due_seconds = time.monotonic() + min(_CONNECT_AHEAD_SECONDS, self._plan.most_seconds / 4)
        for number, arrival in enumerate(self._plan.arrivals(self._warmup)):
            due_seconds += arrival.pause_seconds if number else 0
            await asyncio.sleep(due_seconds - _CONNECT_AHEAD_SECONDS - time.monotonic())
            if not (admitted := self._admit(number < self._warmup, due_seconds=due_seconds)):
                return
            self._start(self._ask(arrival, *admitted))

    def _admit(
        self, warming: bool, stream: int = -1, due_seconds: float | None = None
    ) -> tuple[Attempt, bool] | None:
        """The next request and whether it is measured, unless enough have been sent."""
        if self._is_draining:
            return None
        has_room = stream in self._owed or len(self._measured) + len(self._owed) < self._wanted
        attempt, is_measured = Attempt(due_seconds), has_room and not (warming or self._is_full)
        if is_measured:
            self._owed.discard(stream)
        elif not warming and self._pausing.isdisjoint(self._owed):
            if self._fillers >= self._plan.most_fillers:
                return None
            self._fillers += 1
        (self._measured if is_measured else self._others).append(attempt)
        if is_measured and not self._clocks_at_start:
            self._clocks_at_start = time.monotonic(), time.thread_time()
        return attempt, is_measured

    async def _ask(self, arrival: Arrival, attempt: Attempt, is_measured: bool) -> Call:
        self._in_flight += 1
        try:
            call = await self._target.ask(arrival.prompt_tokens, arrival.output_tokens, attempt)
        finally:
            self._in_flight -= 1
        call.gaps_seconds = array("d", call.gaps_seconds)
        is_lump = not (call.error or call.decode_seconds) and arrival.output_tokens > 1
        if is_measured and is_lump and self._fillers < self._plan.most_fillers:  # Or nobody is left to ask.
            self._wanted = min(self._wanted + 1, self._plan.requests + self._plan.spares)
        self._finished += is_measured
        self._failed += is_measured and call.error is not None
        return call

    def _start(self, work: Coroutine[Any, Any, object]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._crash = self._crash or task.exception()

    def _cpu_ratio(self) -> float | None:
        if not self._clocks_at_start:
            return None
        wall_seconds, cpu_seconds = self._clocks_at_start
        return (time.thread_time() - cpu_seconds) / (time.monotonic() - wall_seconds)


def _pause_seconds(attempt: Attempt, failures: int) -> float:
    asked = attempt.reply.headers.get(b"retry-after", b"")[:9] if attempt.reply else b""
    own_seconds = _PAUSES_SECONDS[min(failures, len(_PAUSES_SECONDS)) - 1]
    return max(own_seconds, min(int(asked), _MOST_RETRY_AFTER_SECONDS) if asked.isdigit() else 0)
