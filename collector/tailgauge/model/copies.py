"""Recognizes a span that arrives again, by the same route or by another.

An agent stamps a span with its replica, and the collector corrects its time for the node's clock. So two
copies of a span may differ in both, and only their ids and their length identify them.
"""

from typing import NamedTuple

import numpy as np

from tailgauge.model.requests import SYNTHETIC_SOURCES, Arrivals, GapSpan, Replica
from tailgauge_agent import protocol


class SpanCopy(NamedTuple):
    """What tells apart two spans with the same trace id and span id."""

    replica: Replica
    end_unix_us: int
    duration_seconds: float  # NaN is unknown.


def is_same_span(arriving: SpanCopy, earlier: SpanCopy) -> bool:
    """Whether two spans with the same ids are one. Engines that seed their random numbers repeat ids."""
    replica, ends_together = arriving.replica, arriving.end_unix_us == earlier.end_unix_us
    if replica.is_joined != earlier.replica.is_joined:  # A joined request has the ids of one of its legs.
        return False
    if ends_together and (replica.id == earlier.replica.id or earlier.replica.is_overflow):
        return True
    # Our own spans take one route, and a user may import the same benchmark under two names.
    if replica.is_joined or replica.source in (protocol.TAP_SOURCE, *SYNTHETIC_SOURCES):
        return False
    if replica.simulated and not ends_together:  # A simulation repeats itself each time that it is run.
        return False
    durations = np.array([arriving.duration_seconds, earlier.duration_seconds], np.float32)  # As stored.
    return bool(durations[0] == durations[1] or np.isnan(durations).all())


def copy_at(arrivals: Arrivals, row: int) -> SpanCopy:
    replica_id, end_us, seconds = (
        arrivals.columns[name][row].item() for name in ("replica_id", "end_unix_us", "duration_seconds")
    )
    return SpanCopy(arrivals.replicas[replica_id], end_us, seconds)


def drop_copies(arrivals: Arrivals) -> Arrivals:
    """Keeps each span once: its latest revision, or else the first copy that says most about its replica."""
    keys = arrivals.columns["span_key"]
    sorted_keys = np.sort(keys)
    repeated_keys = sorted_keys[1:][np.diff(sorted_keys) == 0]
    gap_spans: dict[tuple[int, bytes], GapSpan] = {}
    for gap_span in sorted(arrivals.gap_spans, key=lambda span: _rank(arrivals.replicas[span.replica_id])):
        gap_spans.setdefault((gap_span.span_key, gap_span.token_gap_seconds), gap_span)
    if not len(repeated_keys) and len(gap_spans) == len(arrivals.gap_spans):
        return arrivals
    is_kept = ~np.isin(keys, repeated_keys)
    copies = {row: copy_at(arrivals, row) for row in np.flatnonzero(~is_kept).tolist()}
    kept: dict[int, list[SpanCopy]] = {}
    for row in sorted(
        copies, key=lambda row: (_rank(copies[row].replica), -row if keys[row] in arrivals.revised else row)
    ):
        earlier = kept.setdefault(keys[row], [])
        if not any(is_same_span(copies[row], other) for other in earlier):
            earlier.append(copies[row])
            is_kept[row] = True
    return arrivals.keep(is_kept, list(gap_spans.values()))


def _rank(replica: Replica) -> tuple[bool, bool, bool]:
    return not replica.gpus, not replica.name, not replica.node
