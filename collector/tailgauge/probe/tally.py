"""What the requests of a level add up to."""

import itertools
from collections.abc import Iterable, Sequence

from tailgauge.model.certificates import Measurement, SavedCall
from tailgauge.probe.caller import Attempt
from tailgauge_agent import protocol
from tailgauge_agent.taps.calls import Call


def tally(measured: Sequence[Attempt], others: Sequence[Attempt]) -> Measurement:
    """Only we abort a request, so one that was aborted is unfinished and has not failed."""
    sent = [one for one in measured if not one.unsent]
    ended = [one for one in sent if one.call and one.call.error != protocol.ABORTED]
    calls = [one.call for one in ended if one.call]
    everyone = [*measured, *others]
    start_ns = min((call.start_unix_ns for call in calls), default=0)
    end_ns = max((call.end_unix_ns for call in calls), default=0)
    seconds = (end_ns - start_ns) / 1e9
    chunks = _chunks_between((one.call for one in everyone if one.call), start_ns, seconds)
    return Measurement(
        calls=[SavedCall.of(call) for call in calls],
        unfinished=len(sent) - len(ended),
        seconds=seconds,
        chunks_per_second=chunks / seconds if seconds else None,
        unsent=sum(one.unsent for one in everyone),
        timing_errors_seconds=[error for one in ended for error in one.timing_errors_seconds],
        late_starts_seconds=[one.late_seconds for one in ended if one.late_seconds is not None],
        connects_seconds=[one.connect_seconds for one in everyone if one.connect_seconds is not None],
    )


def _chunks_between(calls: Iterable[Call], start_ns: int, seconds: float) -> int:
    """Of every request that did not fail, measured or not: together they are the load."""
    count = 0
    for call in calls:
        if call.ttft_seconds is not None and call.error in (None, protocol.ABORTED):
            first_seconds = (call.start_unix_ns - start_ns) / 1e9 + call.ttft_seconds
            times = itertools.accumulate(call.gaps_seconds, initial=first_seconds)
            count += sum(0 <= one <= seconds + 1e-6 for one in times)
    return count
