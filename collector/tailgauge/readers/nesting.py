"""Where one program wraps a call's span in another, they are one request."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailgauge.model.names import clean_name
from tailgauge.model.requests import Measures, Vantage
from tailgauge.model.stages import UNKNOWN_PARENT, Call
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge_agent.otlp.messages import Span

Key = tuple[bytes, bytes]  # A trace's id and a span's.

_MOST_INNER_SPANS = 32
_DEEPEST = 64  # Or a batch that is one long line of spans would take quadratic time.
_MAX_UNLINKED_CALLS = 256  # Of one trace. Each is compared with all the others.
_NESTING_SLACK_NS = 50 * 10**6
_MAX_WRAPPER_OVERHEAD_NS = 250 * 10**6


class Found(NamedTuple):
    span: Span
    reading: Reading
    maker: int  # Spans of another maker are another view, and no duplicate.


def once_each(found: Sequence[Found], parents: Mapping[Key, bytes], earlier: Stages) -> dict[Key, Reading]:
    """The spans that count. `parents` are of the whole batch. What an earlier batch decided stands."""
    if not (by_key := {_key(one): one for one in found}):
        return {}
    decided = _decided(by_key, earlier)
    notes = dict(_notes(by_key, parents))
    counted = _choose(by_key, parents, notes, decided)
    for key, note in notes.items():
        if key not in decided and note.call:
            model = counted.get(key, by_key[key].reading).model
            call = note.call._replace(counted=key in counted, model=model and clean_name(model))
            earlier.add(key[0], note._replace(call=call))

    def holds(later: Stages) -> bool:
        news = decided | _decided(by_key, later)
        return news == decided or _choose(by_key, parents, notes, news) == counted

    earlier.rely_on(holds)
    return counted


def _decided(by_key: Mapping[Key, Found], stages: Stages) -> dict[Key, Stage]:
    traces = {trace_id for trace_id, _ in by_key}
    return {(trace_id, one.span_id): one for trace_id in traces for one in stages.of(trace_id) if one.call}


def _choose(
    by_key: Mapping[Key, Found],
    parents: Mapping[Key, bytes],
    notes: Mapping[Key, Stage],
    decided: Mapping[Key, Stage],
) -> dict[Key, Reading]:
    stages = {**notes, **decided}
    calls = {key: stage.call for key, stage in stages.items() if stage.call}
    links = {(key[0], bytes.fromhex(one)): key[1] for key, call in calls.items() for one in call.inner_ids}
    links |= {key: stage.parent_id for key, stage in decided.items()} | dict(parents)
    links |= _guess_missing_links(stages, calls, links)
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
            is_fixed = key in decided and reading.vantage is not Vantage.ENGINE
            counted[key] = reading._replace(model=calls[key].model) if is_fixed else reading
    return counted


def _guess_missing_links(
    stages: Mapping[Key, Stage], calls: Mapping[Key, Call], links: Mapping[Key, bytes]
) -> dict[Key, bytes]:
    """Links a call whose line of parents breaks off to the shortest call that must be its wrapper."""
    families: dict[tuple[bytes, int], list[Key]] = {}
    for key, call in calls.items():
        families.setdefault((key[0], call.maker), []).append(key)
    guessed = {}
    for family in (keys for keys in families.values() if 1 < len(keys) <= _MAX_UNLINKED_CALLS):
        # Only a later one can wrap an earlier one, so the links form no circle.
        family.sort(key=lambda key: (calls[key].end_ns - stages[key].start_ns, _is_root(stages[key]), key))
        lines = {key: _ancestors(key, links) for key in family}
        # The first span above each of which nothing is known. It is empty if the line reaches the root.
        breaks = {key: links[[key, *lines[key]][-1]] for key in family}
        for place, inner in enumerate(family):
            if not breaks[inner] or any(key in lines for key in lines[inner]):
                continue
            for outer in family[place + 1 :]:
                is_beside = breaks[inner] != UNKNOWN_PARENT and (
                    breaks[inner] == breaks[outer] or breaks[inner].hex() in calls[outer].outer_ids
                )
                if not is_beside and inner not in lines[outer] and _wraps(stages[outer], stages[inner]):
                    guessed[inner] = outer[1]
                    break
    return guessed


def _is_root(stage: Stage) -> bool:
    return bool(stage.call and not stage.call.outer_ids and not stage.parent_id)


def _wraps(outer: Stage, inner: Stage) -> bool:
    """Whether one call wraps another of its trace, when the spans between them are not known."""
    assert outer.call and inner.call
    lead_ns, lag_ns = inner.start_ns - outer.start_ns, outer.call.end_ns - inner.call.end_ns
    if min(lead_ns, lag_ns) < -_NESTING_SLACK_NS or not inner.call.end_ns:
        return False
    if _is_root(outer):
        return True
    if outer.call.response_id and inner.call.response_id:
        return outer.call.response_id == inner.call.response_id
    # Otherwise they may be two calls that ran side by side, each under a parent of its own.
    if outer.parent_id == inner.parent_id == UNKNOWN_PARENT:
        return False
    tokens = outer.call.output_tokens
    if inner.parent_id == UNKNOWN_PARENT:  # Calls side by side do not arrive an hour apart.
        return tokens in (None, inner.call.output_tokens)
    is_tight = lead_ns + lag_ns <= _MAX_WRAPPER_OVERHEAD_NS
    return is_tight and inner.call.output_tokens is not None and tokens in (None, inner.call.output_tokens)


def _notes(by_key: Mapping[Key, Found], parents: Mapping[Key, bytes]) -> Iterator[tuple[Key, Stage]]:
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
        outer_ids = (parents[above] for above in [key, *_ancestors(key, parents)][:_MOST_INNER_SPANS])
        call = Call(
            maker,
            reading.outcome.failed,
            counted=False,
            inner_ids=inner,
            outer_ids=tuple(span_id.hex() for span_id in outer_ids if span_id),
            end_ns=span.end_time_unix_nano,
            output_tokens=reading.measures.output_tokens,
            response_id=reading.request_id and clean_name(reading.request_id),
        )
        yield key, Stage(key[1], next_call(key), span.start_time_unix_nano, call=call)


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
