"""Where one program wraps a call's span in another, they are one request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tailgauge.model.requests import Measures
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge_agent.otlp.messages import Span

Key = tuple[bytes, bytes]  # A trace's id and a span's.


class Found(NamedTuple):
    span: Span
    reading: Reading
    maker: int  # Spans of another maker are another view, and no duplicate.


def once_each(found: Sequence[Found], parents: Mapping[Key, bytes], earlier: Stages) -> dict[Key, Reading]:
    """The spans that count. `parents` are of the whole batch."""
    by_key = {_key(one): one for one in found}
    families: dict[Key, list[Found]] = {}
    wrappers: set[Key] = set()
    for one in by_key.values():
        above = [
            key for key in _ancestors(_key(one), parents) if key in by_key and by_key[key].maker == one.maker
        ]
        wrappers.update(above)
        families.setdefault(above[-1] if above else _key(one), []).append(one)
    counted: dict[Key, Reading] = {}
    for top, family in families.items():
        outer = by_key[top]
        calls = [one for one in family if _key(one) not in wrappers]
        if sum(not one.reading.outcome.failed for one in calls) > 1:  # It is a chain of calls, and not one.
            counted |= {_key(one): one.reading for one in calls}
        elif not _was_counted(outer, earlier):
            counted[top] = _filled_in(outer, family)
        span = outer.span
        inner = (outer.maker, outer.reading.outcome.failed)
        earlier.add(
            span.trace_id, Stage(span.span_id, span.parent_span_id, span.start_time_unix_nano, call=inner)
        )
    return counted


def _key(one: Found) -> Key:
    return one.span.trace_id, one.span.span_id


def _ancestors(key: Key, parents: Mapping[Key, bytes]) -> list[Key]:
    chain = {key: None}
    while (key := (key[0], parents.get(key, b""))) in parents and key not in chain:
        chain[key] = None
    return list(chain)[1:]


def _was_counted(outer: Found, earlier: Stages) -> bool:
    """As its child, in an earlier batch. A failure that the child did not show still counts."""
    below = [one.call for one in earlier.of(outer.span.trace_id) if one.parent_id == outer.span.span_id]
    return (outer.maker, outer.reading.outcome.failed) in below


def _filled_in(outer: Found, family: Sequence[Found]) -> Reading:
    """The outermost has the user's outcome and time, with any retries. The others may know more."""
    alike = (one for one in family if one.reading.outcome.failed == outer.reading.outcome.failed)
    richest = min(alike, key=lambda one: (one.reading.measures.count(None), one is not outer))
    ours, theirs = outer.reading.measures, richest.reading.measures
    if theirs.ttft_seconds is not None:
        lead_ns = max(richest.span.start_time_unix_nano - outer.span.start_time_unix_nano, 0)
        theirs = theirs._replace(ttft_seconds=theirs.ttft_seconds + lead_ns / 1e9)
    measures = Measures._make(other if own is None else own for own, other in zip(ours, theirs, strict=True))
    inner = next((one.reading for one in family if one.reading.model), richest.reading)
    return outer.reading._replace(
        measures=measures,
        model=outer.reading.model or inner.model,
        request_id=outer.reading.request_id or richest.reading.request_id,
    )
