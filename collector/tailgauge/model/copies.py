"""Recognizes a span that arrives again, by the same route or by another.

An agent stamps a span with its replica, and the collector corrects its time for the node's clock. So two
copies of a span may differ in both, and it is identified by its ids, its length and its time before
that correction.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np

from tailgauge.model.names import clean_name
from tailgauge.model.requests import Arrivals, GapSpan, Replica


class SpanCopy(NamedTuple):
    """What tells apart two spans with the same trace id and span id."""

    replica: Replica
    end_unix_us: int
    duration_seconds: float  # NaN is unknown.


def is_same_span(arriving: SpanCopy, earlier: SpanCopy, offsets_us: Set[int] = frozenset()) -> bool:
    """Whether two spans with the same ids are one. Senders that seed their random numbers repeat ids.

    `offsets_us` are the clock offsets by which either one's time may have been corrected.
    """
    replica, other = arriving.replica, earlier.replica
    if replica.is_joined != other.is_joined:  # A joined request has the ids of one of its legs.
        return False
    if not _ended_together(arriving.end_unix_us, earlier.end_unix_us, offsets_us):
        return False
    if arriving.end_unix_us == earlier.end_unix_us and (replica.id == other.id or other.is_overflow):
        return True
    if replica.is_joined or not _may_be_two_routes(replica, other):
        return False
    durations = np.array([arriving.duration_seconds, earlier.duration_seconds], np.float32)  # As stored.
    return bool(durations[0] == durations[1] or np.isnan(durations).all())


def is_same_gap_span(
    arriving: GapSpan, earlier: GapSpan, replicas: Mapping[int, Replica], offsets_us: Set[int] = frozenset()
) -> bool:
    """As `is_same_span`, for two spans of token gaps with the same ids."""
    return arriving.token_gap_seconds == earlier.token_gap_seconds and is_same_span(
        SpanCopy(replicas[arriving.replica_id], arriving.end_unix_us, np.nan),
        SpanCopy(replicas[earlier.replica_id], earlier.end_unix_us, np.nan),
        offsets_us,
    )


def _ended_together(end_us: int, other_end_us: int, offsets_us: Set[int]) -> bool:
    """Whether two times are one time of the sender's clock, each corrected by one of the offsets or not."""
    difference_us = end_us - other_end_us
    return difference_us == 0 or any(
        offset_us + difference_us == 0 or offset_us + difference_us in offsets_us
        for offset_us in (0, *offsets_us)
    )


def _may_be_two_routes(first: Replica, second: Replica) -> bool:
    """Only an engine's agent changes a span's deployment. Otherwise a user has sent it under two names."""
    names = [replica.provisional_name or replica.deployment for replica in (first, second)]
    # An earlier release stored names with their passwords.
    return clean_name(names[0]) == clean_name(names[1]) or first.is_stamped != second.is_stamped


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
    gap_spans: dict[tuple[int, int], list[GapSpan]] = {}
    for gap_span in sorted(arrivals.gap_spans, key=lambda span: _rank(arrivals.replicas[span.replica_id])):
        same_ids = gap_spans.setdefault((gap_span.span_key, gap_span.end_unix_us), [])
        if not any(is_same_gap_span(gap_span, other, arrivals.replicas) for other in same_ids):
            same_ids.append(gap_span)
    kept_gap_spans = [gap_span for same_ids in gap_spans.values() for gap_span in same_ids]
    if not len(repeated_keys) and len(kept_gap_spans) == len(arrivals.gap_spans):
        return arrivals
    is_kept = ~np.isin(keys, repeated_keys)
    copies = {row: copy_at(arrivals, row) for row in np.flatnonzero(~is_kept).tolist()}
    kept: dict[tuple[int, int], list[SpanCopy]] = {}
    for row in sorted(
        copies, key=lambda row: (_rank(copies[row].replica), -row if keys[row] in arrivals.revised else row)
    ):
        earlier = kept.setdefault((keys[row], copies[row].end_unix_us), [])
        if not any(is_same_span(copies[row], other) for other in earlier):
            earlier.append(copies[row])
            is_kept[row] = True
    return arrivals.keep(is_kept, kept_gap_spans)


def _rank(replica: Replica) -> tuple[bool, bool, bool]:
    return not replica.gpus, not replica.name, not replica.node
