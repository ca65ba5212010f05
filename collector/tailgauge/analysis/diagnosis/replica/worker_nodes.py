"""Finds the other nodes of a replica that spans several.

Only the head node has the engine's metrics and sends spans. The others show only as processes with the same
`deployment` and `replica` labels. Unrelated replicas can share a name such as "0", so those labels alone do
not make two nodes one replica.
"""

from collections.abc import Iterable, Mapping, Sequence

from tailgauge.analysis.diagnosis.replica.engine_runs import MAX_HANDOVER_US
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import SeriesExtent
from tailgauge.model.times import TimeRange

# Workers could be another head's if that head was running for at least this share of their time.
_MIN_RIVAL_OVERLAP_RATIO = 0.5


def find_worker_nodes(
    replica: Replica,
    head_node: str,
    namesakes: Sequence[SeriesExtent],
    lifetimes: Mapping[Replica, TimeRange],
) -> dict[str, TimeRange]:
    """Return each of the replica's other nodes, with the time in which the replica depended on it.

    `namesakes` are the series, on any node, that have the replica's deployment and name. `lifetimes` has the
    time in which each replica sent spans. An engine cannot serve without its workers, so the time lasts as
    long as the head's processes do, even if the worker's samples stop earlier.
    """
    other_workers = [extent for extent in namesakes if extent.node != head_node and extent.scope == "process"]
    if not other_workers:
        return {}
    on_head = [extent for extent in namesakes if extent.node == head_node]
    head_ranges = (
        [extent.time_range for extent in on_head if extent.scope == "process"]
        or [extent.time_range for extent in on_head]
        or ([lifetimes[replica]] if replica in lifetimes else [])
    )
    other_heads = [
        *(extent for extent in namesakes if extent.scope == "engine"),
        *(
            SeriesExtent(other.node, "engine", lifetime)
            for other, lifetime in lifetimes.items()
            if other.node and other.name == replica.name and other.is_sibling_of(replica)
        ),
    ]
    other_heads = [head for head in other_heads if head.node != head_node]

    ranges_by_node: dict[str, list[TimeRange]] = {}
    for worker in other_workers:
        if not any(_may_belong_to(worker, head) for head in other_heads):
            for head_range in head_ranges:
                if overlaps_beyond_handover(head_range, worker.time_range):
                    ranges_by_node.setdefault(worker.node, []).append(head_range)
    return {node: _cover(time_ranges) for node, time_ranges in sorted(ranges_by_node.items())}


def overlaps_beyond_handover(time_range: TimeRange, other: TimeRange) -> bool:
    """Whether two ranges share more time than an old engine and its replacement can."""
    return time_range.clip_to(other).length_us > MAX_HANDOVER_US


def _may_belong_to(worker: SeriesExtent, head: SeriesExtent) -> bool:
    """Whether a process is on that head's node, or ran beside that head for much of its time."""
    shared_us = worker.time_range.clip_to(head.time_range).length_us
    if worker.node == head.node:
        return shared_us > 0
    return shared_us >= _MIN_RIVAL_OVERLAP_RATIO * worker.time_range.length_us


def _cover(time_ranges: Iterable[TimeRange]) -> TimeRange:
    """Return the shortest range that contains all of these."""
    starts_us, ends_us = zip(*time_ranges, strict=True)
    return TimeRange(min(starts_us), max(ends_us))
