"""Decides which replica is diagnosed from an engine's metrics at each time, so that exactly one is.

An engine's series make a replica (`make_engine_replica`). Its spans make one too, which users see under the
same label, but which has another id if the spans name its GPUs.
"""

from collections.abc import Collection, Mapping

from tailgauge.analysis.diagnosis.replica.node_series import infer_node, select_by_labels
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange

# Spans that have not come for this long have stopped.
_MAX_SPAN_PAUSE_US = 2 * MINUTE_US


def match_engine_replicas(
    engine_replicas: Collection[Replica], span_lifetimes: Mapping[Replica, TimeRange]
) -> dict[Replica, list[Replica]]:
    """Return, for each engine, the replicas with spans that are diagnosed with its metrics, oldest first.

    `span_lifetimes` has each replica with spans, and the time from its first request to its last.
    """
    # Only an engine's series have a kind, which tells its node from those of its workers.
    labeled = [(engine, engine.to_series_labels() | {"kind": ""}) for engine in engine_replicas]
    matches: dict[Replica, list[Replica]] = {engine: [] for engine in engine_replicas}
    for replica in sorted(span_lifetimes, key=lambda replica: (span_lifetimes[replica], replica.id)):
        if choose_diagnosis_depth(replica, span_lifetimes) is not DiagnosisDepth.FULL:
            continue
        node = infer_node(replica, ((engine.node or "", labels) for engine, labels in labeled))
        on_node = [(engine, labels, None) for engine, labels in labeled if node and engine.node == node]
        for engine in select_by_labels(replica, on_node):
            matches[engine].append(replica)
    return matches


def divide_engine_time(
    engine_replicas: Collection[Replica],
    span_lifetimes: Mapping[Replica, TimeRange],
    spans_take_over: bool = False,
) -> dict[Replica, TimeRange]:
    """Return the time in which each replica is diagnosed from an engine's metrics, whether or not spans come.

    The engine's own replica has the time until the first span. A replica with spans has it from then on, also
    after its spans have stopped, until another replaces it. With `spans_take_over`, the first of those also
    gets the time before it, so that one baseline and one incident can span the change.

    An engine that is in `find_unplaced_times` has only the time after that.

    A replica that is missing from the result has no such time.
    """
    ranges: dict[Replica, TimeRange] = {}
    unplaced_times = find_unplaced_times(engine_replicas, span_lifetimes)
    for engine, matches in match_engine_replicas(engine_replicas, span_lifetimes).items():
        owners = matches if matches and spans_take_over else [engine, *matches]
        start_us = unplaced_times[engine].end_us if engine in unplaced_times else PLAUSIBLE_TIMES.start_us
        for owner, successor in zip(owners, [*owners[1:], None], strict=True):
            end_us = span_lifetimes[successor].start_us if successor else PLAUSIBLE_TIMES.end_us
            earlier = ranges.get(owner, TimeRange(start_us, end_us))
            ranges[owner] = TimeRange(min(start_us, earlier.start_us), max(end_us, earlier.end_us))
            start_us = end_us
    return ranges


def find_unplaced_times(
    engine_replicas: Collection[Replica], span_lifetimes: Mapping[Replica, TimeRange]
) -> dict[Replica, TimeRange]:
    """Return, for each engine that may have sent spans that match no engine, the time of those spans.

    Such spans name no node, in a deployment on several. They are diagnosed by themselves.
    """
    if not any(map(_is_unplaced_engine, span_lifetimes)):
        return {}
    matches_by_engine = match_engine_replicas(engine_replicas, span_lifetimes)
    matched = {replica for matches in matches_by_engine.values() for replica in matches}
    times: dict[str, TimeRange] = {}
    for replica, lifetime in span_lifetimes.items():
        if replica not in matched and _is_unplaced_engine(replica):
            time = TimeRange(lifetime.start_us, lifetime.end_us + _MAX_SPAN_PAUSE_US)
            times[replica.deployment] = times.get(replica.deployment, time).extend_to(time)
    return {
        engine: times[engine.deployment]
        for engine, matches in matches_by_engine.items()
        if not matches and engine.deployment in times
    }


def _is_unplaced_engine(replica: Replica) -> bool:
    is_placed = replica.node or replica.pod or replica.pod_uid
    return replica.vantage is Vantage.ENGINE and replica.is_diagnosed and not is_placed
