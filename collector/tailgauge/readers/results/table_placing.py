"""When a table's requests began and how long they took, from whichever of the two it gives."""

from collections.abc import Iterator, Sequence

from tailgauge.readers.results import values
from tailgauge.readers.results.placing import in_turn, place
from tailgauge.readers.results.runs import Origin
from tailgauge.readers.results.table_calls import Entry
from tailgauge_agent.errors import TailgaugeError


def set_lengths(entries: Sequence[Entry]) -> Iterator[str]:
    """E2E where no cell has it: from the two times, or else from TTFT and TPOT. Yields what is assumed."""
    lacking = [entry for entry in entries if not entry.call.e2e_seconds]
    timed = [(call, (end.ns - start.ns) / 1e9) for call, start, end, _ in lacking if start and end]
    if timed and all(length % 1 == 0 for _, length in timed):
        if any(length < (call.ttft_seconds or 0) for call, length in timed):
            timed = []
            yield "its start and end times are rounded too far to give E2E"
        else:
            yield "E2E is from its start and end times, which are in whole seconds"
    for call, length in timed:
        call.e2e_seconds = values.seconds(length)
    for call, *_ in lacking:
        if not call.e2e_seconds and call.ttft_seconds and call.decode_seconds is not None:
            call.e2e_seconds = call.ttft_seconds + call.decode_seconds


def set_starts(entries: Sequence[Entry], has_dates: bool, origin: Origin) -> Iterator[str]:
    """Yields what is assumed."""
    calls, starts_ns = [entry.call for entry in entries], []
    for call, start, end, _ in entries:
        if any(time and time.is_dated != has_dates for time in (start, end)):
            raise TailgaugeError(f"{origin.name}: only some of its times have a date; give them all one")
        if start:
            starts_ns.append(start.ns)
        elif end:
            starts_ns.append(end.ns - round((call.e2e_seconds or 0) * 1e9))
    if has_dates:
        for call, start_ns in zip(calls, starts_ns, strict=True):
            call.start_unix_ns = start_ns
    elif starts_ns:
        words = place(calls, [start_ns / 1e9 for start_ns in starts_ns], origin)
        if not origin.facts.start:
            yield f"its times have no date, and it was placed {words}"
    else:
        words = place(calls, in_turn(calls, 1, None), origin)
        yield f"its rows have no times, and were laid out one after another {words}"
