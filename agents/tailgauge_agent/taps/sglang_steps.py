"""Which of SGLang's decode steps are new, and which are another rank's copies.

Every tensor- and pipeline-parallel rank reports every step, and a step's span does not name its rank: the
thread span does, when the request is over. So each step of a request counts once, from the rank that
delivers it first. Data-parallel ranks serve different requests, and all count.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

_RANK_SKEW_NS = 50_000_000  # Two ranks' times for one step differ by less.
_CLOCK_SHIFT_NS = 20_000  # SGLang keeps re-reading the wall clock, so one instant has two close stamps.
_MAX_TRACES = 8192
_MAX_STREAMS = 32768
_MAX_IN_A_TRACE = 256  # A caller may put any number of requests in one trace.

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Step(NamedTuple):
    number: int
    start_ns: int
    end_ns: int


Trace = tuple[str, bytes]  # The service and the trace id.
Stream = tuple[Trace, bytes]  # With the parent span's id, which stands for one request on one rank.


class Recent(Generic[_Key, _Value]):
    """A mapping that forgets what has gone unused the longest."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: OrderedDict[_Key, _Value] = OrderedDict()

    def get(self, key: _Key) -> _Value | None:
        if (value := self._items.get(key)) is not None:
            self._items.move_to_end(key)
        return value

    def put(self, key: _Key, value: _Value) -> _Value:
        self._items[key] = value
        if len(self._items) > self._most:
            self._items.popitem(last=False)
        return value


@dataclass(slots=True, eq=False)
class _Request:
    first: Step
    last: Step | None = None  # The latest that was counted.


class StepLedger:
    def __init__(self) -> None:
        self._streams: Recent[Stream, _Request] = Recent(_MAX_STREAMS)
        self._requests: Recent[Trace, list[_Request]] = Recent(_MAX_TRACES)
        self._waits: Recent[Trace, deque[tuple[int, int]]] = Recent(_MAX_TRACES)

    def note_wait(self, trace: Trace, start_ns: int, end_ns: int) -> None:
        """The time from a prefill's token until decoding is scheduled, which the next step's span omits."""
        waits = self._waits.get(trace) or self._waits.put(trace, deque(maxlen=_MAX_IN_A_TRACE))
        waits.append((start_ns, end_ns))

    def new_gaps(self, streams: Mapping[Stream, list[Step]]) -> tuple[list[tuple[int, int]], int]:
        """From one process's batch: each new gap's end and length in ns, and how many steps were new."""
        known = {stream: self._streams.get(stream) for stream in streams}
        # One process reports a request once, so its other streams are other requests.
        taken = {request: streams[stream][-1].number for stream, request in known.items() if request}
        gaps, counted = [], 0
        for stream, steps in streams.items():
            if (request := known[stream]) is None:
                steps[0] = self._with_wait(stream[0], steps[0])
                request = self._streams.put(stream, self._request_of(stream[0], steps[0], taken))
                taken[request] = steps[-1].number
            else:
                self._requests.get(stream[0])  # Still running, and not to be forgotten.
            last = request.last
            for step in steps:
                if last and step.number <= last.number:
                    continue
                if last and step.number == last.number + 1 and step.start_ns - last.end_ns > _RANK_SKEW_NS:
                    # No span covers a retraction, which ends with the token of a second prefill.
                    gaps.append((step.end_ns, step.start_ns - last.end_ns))
                gaps.append((step.end_ns, step.end_ns - step.start_ns))
                counted += 1
                last = step
            request.last = last
        return gaps, counted

    def _with_wait(self, trace: Trace, step: Step) -> Step:
        waits: Iterable[tuple[int, int]] = self._waits.get(trace) or ()
        starts = (start_ns for start_ns, end_ns in waits if abs(end_ns - step.start_ns) < _CLOCK_SHIFT_NS)
        return step._replace(start_ns=min(next(starts, step.start_ns), step.start_ns))

    def _request_of(self, trace: Trace, step: Step, taken: Mapping[_Request, int]) -> _Request:
        requests = self._requests.get(trace) or self._requests.put(trace, [])
        free = [request for request in requests if taken.get(request, -1) < step.number]
        if step.number == 0:
            free = [request for request in free if _could_have_begun_with(request.first, step)]
            found = min(free, key=lambda one: abs(one.first.end_ns - step.end_ns), default=None)
        else:  # It was retracted and has a new parent span, or it was under way when we started.
            found = max(free, key=lambda one: (one.last or one.first).end_ns, default=None)
        if found is None:
            requests.append(found := _Request(step))
            del requests[:-_MAX_IN_A_TRACE]
        return found


def _could_have_begun_with(first_seen: Step, step: Step) -> bool:
    if first_seen.number:
        return step.start_ns < first_seen.end_ns
    return abs(first_seen.end_ns - step.end_ns) < _RANK_SKEW_NS
