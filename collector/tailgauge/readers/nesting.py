"""Where one program wraps a call's span in another, they are one request."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailgauge.model.requests import Measures
from tailgauge.model.stages import Call
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge_agent.otlp.messages import Span

Key = tuple[bytes, bytes]  # A trace's id and a span's.

_MOST_INNER_SPANS = 32
_DEEPEST = 64  # Or a batch that is one long line of spans would take quadratic time.


class Found(NamedTuple):
    span: Span
    reading: Reading
    maker: int  # Spans of another maker are another view, and no duplicate.


def once_each(found: Sequence[Found], parents: Mapping[Key, bytes], earlier: Stages) -> dict[Key, Reading]:
    """The spans that count. `parents` are of the whole batch. What an earlier batch decided stands."""
    if not (by_key := {_key(one): one for one in found}):
        return {}
    decided = _decided(by_key, earlier)
    counted = _choose(by_key, parents, decided)
    for trace_id, stage in _notes(by_key, parents, counted):
        if (trace_id, stage.span_id) not in decided:
            earlier.add(trace_id, stage)

    def holds(later: Stages) -> bool:
        news = decided | _decided(by_key, later)
        return news == decided or _choose(by_key, parents, news) == counted

    earlier.rely_on(holds)
    return counted


def _decided(by_key: Mapping[Key, Found], stages: Stages) -> dict[Key, Stage]:
    traces = {trace_id for trace_id, _ in by_key}
    return {(trace_id, one.span_id): one for trace_id in traces for one in stages.of(trace_id) if one.call}


def _choose(
    by_key: Mapping[Key, Found], parents: Mapping[Key, bytes], decided: Mapping[Key, Stage]
) -> dict[Key, Reading]:
    calls = {key: Call(one.maker, one.reading.outcome.failed, counted=False) for key, one in by_key.items()}
    calls |= {key: stage.call for key, stage in decided.items() if stage.call}
    links = {(key[0], bytes.fromhex(one)): key[1] for key, call in calls.items() for one in call.inner_ids}
    links |= {key: stage.parent_id for key, stage in decided.items()} | dict(parents)
    above = {
        key: [one for one in _ancestors(key, links) if one in calls and calls[one].maker == call.maker]
        for key, call in calls.items()
    }
    wrappers = {one for own in above.values() for one in own}
    families: dict[Key, list[Key]] = {}
    for key, own in above.items():
        families.setdefault(own[-1] if own else key, []).append(key)
    counted: dict[Key, Reading] = {}
    for top, family in families.items():
        innermost = [key for key in family if key not in wrappers]
        is_chain = sum(not calls[key].failed for key in innermost) > 1
        wanted = innermost if is_chain else [top]
        # One that was counted stands for another of its outcome. A failure that it did not show still counts.
        owed = Counter(calls[key].failed for key in wanted)
        owed.subtract(calls[key].failed for key in family if calls[key].counted)
        chosen = [key for key in family if key in by_key and calls[key].counted]
        for key in wanted:
            if key not in decided and owed[calls[key].failed] > 0:
                owed[calls[key].failed] -= 1
                chosen.append(key)
        for key in chosen:
            reading = by_key[key].reading
            if key in wrappers:
                inner = [by_key[one] for one in family if one in by_key and key in above[one]]
                reading = _filled_in(by_key[key], [by_key[key], *inner])
            # The model is part of a view's key, so a replay must get the same.
            counted[key] = reading._replace(model=calls[key].model) if key in decided else reading
    return counted


def _notes(
    by_key: Mapping[Key, Found], parents: Mapping[Key, bytes], counted: Mapping[Key, Reading]
) -> Iterator[tuple[bytes, Stage]]:
    """The spans between two calls are not kept, so each call's note bridges those of its batch."""

    def next_call(key: Key) -> bytes:
        """Above it, or else the span at which the batch ends."""
        line = [key, *_ancestors(key, parents)]
        return next((one[1] for one in line[1:] if one in by_key), parents[line[-1]])

    inner_ids: dict[Key, list[str]] = {}
    for key in parents:
        if key not in by_key:
            inner_ids.setdefault((key[0], next_call(key)), []).append(key[1].hex())
    for key, (span, reading, maker) in by_key.items():
        inner = tuple(inner_ids.get(key, ())[:_MOST_INNER_SPANS])
        call = Call(maker, reading.outcome.failed, key in counted, counted.get(key, reading).model, inner)
        yield key[0], Stage(key[1], next_call(key), span.start_time_unix_nano, call=call)


def _key(one: Found) -> Key:
    return one.span.trace_id, one.span.span_id


def _ancestors(key: Key, parents: Mapping[Key, bytes]) -> list[Key]:
    chain = {key: None}
    while (key := (key[0], parents.get(key, b""))) in parents and key not in chain:
        chain[key] = None
        if len(chain) > _DEEPEST:
            break
    return list(chain)[1:]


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
