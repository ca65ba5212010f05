"""Loads deployments' traffic from the store: as single requests if they are few, or else as roll-ups."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.engine_legs import find_engine_roles, trim_leg
from tailgauge.analysis.latency.window_widths import MAX_WINDOWS, round_up_window_width_us
from tailgauge.model.latency.engine_rollups import NO_ENGINES, EngineRollup, EngineTraffic
from tailgauge.model.retention import DataKind
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.telemetry.replicas import Replica, ReplicaRole
from tailgauge.model.telemetry.requests import TOKEN_GAP_COLUMN, Outcome
from tailgauge.model.telemetry.rollups import Rollup
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange, ceil_to, floor_to
from tailgauge.store.latency.engine_queries import load_engine_activity, load_engine_rollups
from tailgauge.store.retention.expiry import load_expired_ranges
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.telemetry.dimensions import load_replicas, load_replicas_by_id
from tailgauge.store.telemetry.requests import load_gap_spans, load_requests
from tailgauge.store.telemetry.rollup_queries import RequestFilter, RollupDetail, load_rollups_in_detail
from tailgauge.store.telemetry.rollups import ReplicaActivity

# Up to this many requests are read singly, which gives exact percentiles. More are read as roll-ups.
MAX_EXACT_REQUESTS = 50_000
# The latencies that a tail ratio can be based on. They are all that a summary needs for each window.
TAIL_RATIO_LATENCIES = ("tpot_seconds", TOKEN_GAP_COLUMN)

# With more deployments than this, a range of many days is read in multiples of the longest stored step.
_MAX_DEPLOYMENTS_IN_SHORT_STEPS = 5
_LONGEST_STORED_STEP_US = 6 * HOUR_US
_MIN_STEP_ROUNDED_TO_HOUR_US = 15 * MINUTE_US
_FULL_DETAIL = RollupDetail()


def load_replicas_by_deployment(
    connection: sa.Connection, replica_ids: Collection[int]
) -> dict[str, list[Replica]]:
    """Loads these replicas and groups them by deployment. Deployments and replicas are sorted by name."""
    replicas = [
        replica for replica_id, replica in load_replicas(connection).items() if replica_id in replica_ids
    ]
    replicas_by_deployment: dict[str, list[Replica]] = {}
    for replica in sorted(replicas, key=lambda replica: (replica.deployment, replica.label)):
        replicas_by_deployment.setdefault(replica.deployment, []).append(replica)
    return replicas_by_deployment


def build_summary_detail(replicas_by_deployment: Mapping[str, Sequence[Replica]]) -> RollupDetail:
    """Returns the detail that a summary needs. It tells only deployments, views and roles apart."""
    first_id_by_group: dict[object, int] = {}
    representative_ids = {}
    for deployment, replicas in replicas_by_deployment.items():
        for replica in replicas:
            group = (deployment, replica.viewpoint, replica.role)
            representative_ids[replica.id] = first_id_by_group.setdefault(group, replica.id)
    return RollupDetail(TAIL_RATIO_LATENCIES, representative_ids)


def sum_activity(activities: Iterable[ReplicaActivity]) -> ReplicaActivity:
    """Combines the activity of several replicas. With none, every field is 0."""
    parts = list(activities)
    return ReplicaActivity(
        requests=sum(part.requests for part in parts),
        first_end_unix_us=min((part.first_end_unix_us for part in parts), default=0),
        last_end_unix_us=max((part.last_end_unix_us for part in parts), default=0),
    )


def load_deployment_traffic(
    connection: sa.Connection,
    replicas_by_name: Mapping[str, Sequence[Replica]],
    activity: Mapping[int, ReplicaActivity],
    time_range: TimeRange,
    cohort_ids: list[int] | None = None,
    max_exact_requests: int = MAX_EXACT_REQUESTS,
    max_windows: int = MAX_WINDOWS,
    detail: RollupDetail = _FULL_DETAIL,
    engines_by_name: Mapping[str, EngineTraffic] | None = None,
) -> list[DeploymentTraffic]:
    """Loads the traffic of each named group of replicas, usually a deployment, that had any in the range.

    `activity` must have every one of the replicas. It decides whether to read single requests or roll-ups.
    With roll-ups, the partial minutes at the range's ends are still read singly, so counts are always exact.
    `engines_by_name` is from `load_engine_traffic`. A deployment in it needs no replica with spans.
    """
    names_by_replica = {
        replica.id: name for name, replicas in replicas_by_name.items() for replica in replicas
    }
    request_filter = RequestFilter(list(names_by_replica), cohort_ids)
    total_activity = sum_activity(activity[replica_id] for replica_id in names_by_replica)
    expired_ranges = load_expired_ranges(connection, DataKind.REQUESTS, time_range, names_by_replica)
    time_range = _extend_over_expired_minutes(time_range, expired_ranges)

    if total_activity.requests <= max_exact_requests and not expired_ranges:
        step_us = MINUTE_US
        rollup_range = TimeRange(time_range.end_us, time_range.end_us)  # It is empty.
    else:
        step_us = _choose_rollup_step_us(time_range, total_activity, len(replicas_by_name), max_windows)
        rollup_range = time_range.align_inward(MINUTE_US)
    requests, rollups = _load_requests_and_rollups(
        connection, request_filter, time_range, rollup_range, step_us, detail
    )

    requests_by_name = dict(list(requests.groupby(requests["replica_id"].map(names_by_replica))))
    rollups_by_name: dict[str, list[tuple[Outcome, Rollup]]] = {}
    for outcome, rollup in rollups:
        rollups_by_name.setdefault(names_by_replica[rollup.replica_id], []).append((outcome, rollup))
    no_requests = requests[:0]
    policy = load_policy_history(connection).get_policy_at(time_range.end_us - 1)
    engines_by_name = engines_by_name or {}
    untraced_names = {name for name, engines in engines_by_name.items() if engines.untraced}
    return [
        DeploymentTraffic(
            name=name,
            replicas=replicas_by_name.get(name, []),
            requests=requests_by_name.get(name, no_requests),
            rollups=rollups_by_name.get(name, []),
            rollup_step_us=step_us,
            tail_ratio_limit=policy.p99_over_p50_limit,
            stepped_latencies=detail.stepped_latencies,
            engines=engines_by_name.get(name, NO_ENGINES),
        )
        for name in sorted({*requests_by_name, *rollups_by_name, *untraced_names})
    ]


def load_engine_traffic(
    connection: sa.Connection,
    time_range: TimeRange,
    is_selected: Callable[[Replica], bool] = lambda _: True,
    model: str | None = None,
    max_windows: int = MAX_WINDOWS,
    pool_replicas: bool = True,
) -> dict[str, EngineTraffic]:
    """Loads what the engines of the selected replicas counted in the range, by deployment.

    With `pool_replicas`, each deployment's roll-ups are added up under the id of one of its replicas.
    """
    activity = load_engine_activity(connection, time_range)
    all_replicas = load_replicas_by_id(connection, set(activity)) if activity else {}
    replicas = sorted(filter(is_selected, all_replicas.values()), key=lambda replica: replica.label)
    total_activity = sum_activity(activity[replica.id] for replica in replicas)
    step_us = _choose_rollup_step_us(time_range, total_activity, 1, max_windows)
    # Hours are stored, so a step just under one would cost sixty times as much for little more detail.
    step_us = max(step_us, HOUR_US) if step_us >= _MIN_STEP_ROUNDED_TO_HOUR_US else step_us
    rollups_by_name: dict[str, list[EngineRollup]] = {}
    for rollup in load_whole_requests(connection, replicas, time_range, step_us, pool_replicas):
        if model in (None, rollup.model):
            rollups_by_name.setdefault(all_replicas[rollup.replica_id].deployment, []).append(rollup)
    return {
        name: EngineTraffic([replica for replica in replicas if replica.deployment == name], rollups, step_us)
        for name, rollups in rollups_by_name.items()
    }


def load_whole_requests(
    connection: sa.Connection,
    replicas: Sequence[Replica],
    time_range: TimeRange,
    step_us: int,
    pool_replicas: bool,
) -> list[EngineRollup]:
    """Loads engine roll-ups in which a request counts once, even if a prefill and a decode engine saw it."""
    replicas_by_id = {replica.id: replica for replica in replicas}
    totals = load_engine_rollups(connection, replicas, time_range, with_histograms=False)
    roles = find_engine_roles(EngineTotals(replicas_by_id[rollup.replica_id], rollup) for rollup in totals)
    roles_by_id = {replica_id: role for (replica_id, _), role in roles.items()}
    return [
        trim_leg(rollup, roles)
        for role in (None, *ReplicaRole)  # Engines are pooled only with those that do the same job.
        for rollup in load_engine_rollups(
            connection,
            [replica for replica in replicas if roles_by_id.get(replica.id) is role],
            time_range,
            step_us,
            pool_replicas,
            with_traced_gaps=True,
        )
    ]


def _extend_over_expired_minutes(time_range: TimeRange, expired_ranges: Sequence[TimeRange]) -> TimeRange:
    """Moves an end of the range out to a whole minute if the requests there have expired.

    Without its requests, a minute's roll-up cannot be split, so it has to count as a whole.
    """
    start_us, end_us = time_range
    if expired_ranges and expired_ranges[0].start_us <= start_us:
        start_us = floor_to(start_us, MINUTE_US)
    if expired_ranges and expired_ranges[-1].end_us >= end_us:
        end_us = ceil_to(end_us, MINUTE_US)
    return TimeRange(start_us, end_us)


def _choose_rollup_step_us(
    time_range: TimeRange, activity: ReplicaActivity, deployment_count: int, max_windows: int
) -> int:
    """Chooses a step that cuts the time with traffic into at most `max_windows` windows."""
    traffic_start_us = max(activity.first_end_unix_us, time_range.start_us)
    traffic_end_us = min(activity.last_end_unix_us, time_range.end_us)
    step_us = round_up_window_width_us((traffic_end_us - traffic_start_us) / max_windows, MINUTE_US)
    if step_us > HOUR_US and deployment_count > _MAX_DEPLOYMENTS_IN_SHORT_STEPS:
        return round_up_window_width_us(step_us, _LONGEST_STORED_STEP_US)
    return step_us


def _load_requests_and_rollups(
    connection: sa.Connection,
    request_filter: RequestFilter,
    time_range: TimeRange,
    rollup_range: TimeRange,
    step_us: int,
    detail: RollupDetail,
) -> tuple[pd.DataFrame, list[tuple[Outcome, Rollup]]]:
    """Loads roll-ups for `rollup_range`, and single requests and gap spans for the rest of the time range."""
    single_ranges = time_range.split_around(rollup_range)
    frames = [load_requests(connection, request_filter, single_range) for single_range in single_ranges]
    rollups = []
    if rollup_range.length_us:
        rollups = load_rollups_in_detail(connection, request_filter, rollup_range, step_us, detail)
    for single_range in single_ranges:
        gap_spans = load_gap_spans(connection, request_filter, single_range)
        rollups += [(Outcome.FINISHED, Rollup.from_gap_span(span)) for span in gap_spans]
    return pd.concat(frames, ignore_index=True), rollups
