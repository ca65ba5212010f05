"""Works out when each stored replica is diagnosed from an engine's metrics, and how late those arrive."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailgauge.analysis.diagnosis.replica.ownership import divide_engine_time
from tailgauge.model.config import FOLLOW_INTERVAL_US
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange
from tailgauge.store.telemetry.engine_replicas import FiledEngine

# The usual limits on the age of data already allow for an engine that is scraped this often.
_USUAL_INTERVAL_US = SECOND_US
# An engine is still read by an agent, and not only by Prometheus, if the agent's samples end at most this
# long before the last of all.
_MAX_AGENT_LAG_US = MINUTE_US // 2


class EngineTime(NamedTuple):
    """The part of an engine's metrics that belongs to one replica."""

    metrics_range: TimeRange  # As `ReplicaAnalyzer` takes it.
    sampled_range: TimeRange  # From the first sample in that range to the last. It may be empty.
    interval_us: int  # The longest time between two scrapes, of the agent's or Prometheus's.
    delay_us: int  # How much older than an agent's its latest sample may be while all is well.


def assign_engine_times(
    engines: Sequence[FiledEngine],
    replicas: Mapping[int, Replica],
    span_lifetimes: Mapping[Replica, TimeRange],
    prometheus_delay_us: int,
) -> dict[Replica, EngineTime]:
    """Return the time of each replica that has any. `replicas` are all stored ones, by id."""
    # A replica may have been stored since the others were loaded. Its samples will come up again.
    engines = [filed for filed in engines if filed.filing.replica_id in replicas]
    times: dict[Replica, EngineTime] = {}
    for group, lifetimes in _group_rivals(engines, replicas, span_lifetimes):
        series_by_engine: dict[Replica, list[FiledEngine]] = {}
        for filed in group:
            series_by_engine.setdefault(filed.outline.describe_engine(), []).append(filed)
        # A tap or a gateway is only a view of the engine, which keeps what came before it.
        spans_take_over = any(replica.vantage is Vantage.ENGINE for replica in lifetimes)
        for owner, metrics_range in divide_engine_time(series_by_engine, lifetimes, spans_take_over).items():
            owned = series_by_engine.get(owner) or _select_filed_under(owner, group)
            replica = owner if owner in lifetimes else replicas[owned[0].filing.replica_id]
            sampled = [filed for filed in owned if filed.outline.time_range.widen(1).overlaps(metrics_range)]
            if replica.is_diagnosed:
                time = _describe_time(sampled or owned, metrics_range, prometheus_delay_us)
                times[replica] = _combine(times.get(replica, time), time)
    return times


def _group_rivals(
    engines: Sequence[FiledEngine],
    replicas: Mapping[int, Replica],
    span_lifetimes: Mapping[Replica, TimeRange],
) -> Iterator[tuple[list[FiledEngine], dict[Replica, TimeRange]]]:
    """Yield groups of engines, each with the replicas whose spans may be theirs.

    Matching compares every pair, so it is done node by node unless some spans name no node.
    """
    lifetimes_by_deployment: dict[str, dict[Replica, TimeRange]] = {}
    for replica, lifetime in span_lifetimes.items():
        lifetimes_by_deployment.setdefault(replica.deployment, {})[replica] = lifetime
    unplaced_deployments = set()
    lifetimes_by_place: dict[tuple[str, str | None], dict[Replica, TimeRange]] = {}
    for deployment, lifetimes in lifetimes_by_deployment.items():
        for replica, lifetime in lifetimes.items():
            lifetimes_by_place.setdefault((deployment, replica.node), {})[replica] = lifetime
            if not replica.node and choose_diagnosis_depth(replica, lifetimes) is DiagnosisDepth.FULL:
                unplaced_deployments.add(deployment)

    groups: dict[tuple[str, str | None], list[FiledEngine]] = {}
    for filed in engines:
        # Spans that are matched by their pod may call the deployment something else than the series do.
        deployment = replicas[filed.filing.replica_id].deployment
        node = None if deployment in unplaced_deployments else filed.outline.key.node
        groups.setdefault((deployment, node), []).append(filed)
    for (deployment, node), group in groups.items():
        yield (
            group,
            lifetimes_by_place.get((deployment, node), {}) if node else lifetimes_by_deployment[deployment],
        )


def _select_filed_under(replica: Replica, group: list[FiledEngine]) -> list[FiledEngine]:
    """Return the series of a replica with spans. A view, or one that was replaced, may have any of them."""
    return [filed for filed in group if filed.filing.replica_id == replica.id] or group


def _describe_time(
    series: Sequence[FiledEngine], metrics_range: TimeRange, prometheus_delay_us: int
) -> EngineTime:
    starts_us, ends_us = zip(*(filed.outline.time_range for filed in series), strict=True)
    delays_us = [
        max(filed.filing.interval_ms * 1000 - _USUAL_INTERVAL_US, 0)
        + (prometheus_delay_us + FOLLOW_INTERVAL_US if is_from_prometheus(filed.outline) else 0)
        for filed in series
        if filed.outline.time_range.end_us >= max(ends_us) - _MAX_AGENT_LAG_US
    ]
    sampled_range = TimeRange(min(starts_us), max(ends_us) + 1).clip_to(metrics_range)
    interval_us = max(filed.filing.interval_ms for filed in series) * 1000
    return EngineTime(metrics_range, sampled_range, interval_us, min(delays_us))


def _combine(first: EngineTime, second: EngineTime) -> EngineTime:
    return EngineTime(
        first.metrics_range.extend_to(second.metrics_range),
        first.sampled_range.extend_to(second.sampled_range),
        max(first.interval_us, second.interval_us),
        max(first, second, key=lambda time: time.sampled_range.end_us).delay_us,
    )
