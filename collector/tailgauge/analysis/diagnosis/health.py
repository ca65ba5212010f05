"""Evaluates the present state of each replica, and whether a router should take traffic off it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import average_by_weight, average_known
from tailgauge.analysis.diagnosis.failing_replicas import FailureStatus
from tailgauge.model.diagnosis.causes import DrainPolicy
from tailgauge.model.diagnosis.health import HealthState, ReplicaHealth
from tailgauge.model.diagnosis.incidents import MIN_MAJOR_SLOWDOWN, Incident
from tailgauge.model.diagnosis.windows import SHARED_GPU_RATIO, WINDOW_US
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.times import SECOND_US, to_datetime

# Health is evaluated from the windows of this much recent time.
HEALTH_LOOKBACK_US = 60 * SECOND_US
# A replica whose latest data is older than this is in an unknown state.
MAX_DATA_AGE_US = 25 * SECOND_US

# The slowdown and the headroom are means over this many of the latest windows that have them.
_LATEST_WINDOW_COUNT = 4
# A slowdown has lasted if it is the mean of at least this many windows, which is half a minute.
_MIN_LASTING_WINDOW_COUNT = 6
# The reason mentions a shared GPU if it was shared in over this share of the windows.
_MOSTLY_SHARED_RATIO = 0.5


class RecentReplicaData(NamedTuple):
    """What is known about one replica right now."""

    replica: Replica
    windows: pd.DataFrame  # Those of the last `HEALTH_LOOKBACK_US` and of its delay, in order.
    open_incidents: Sequence[Incident]
    is_learning: bool
    failing: FailureStatus | None = None
    delay_us: int = 0  # How much later than an agent's its data may arrive, as from a Prometheus.


def evaluate_health(replicas: Sequence[RecentReplicaData], now_us: int) -> list[ReplicaHealth]:
    """Return each replica's health, in the same order.

    A replica that serves nothing is always drained, since it carries no traffic anyway. Replicas that still
    serve are drained, the worst first, only while at least half of their deployment stays in service.
    """
    healths = [_evaluate_replica(recent, now_us) for recent in replicas]
    # These two are by deployment.
    known_counts: Counter[str] = Counter()
    drained_counts: Counter[str] = Counter()
    drain_candidates = []
    for recent, health in zip(replicas, healths, strict=True):
        is_dead = _serves_nothing(recent)
        if recent.failing and recent.replica.vantage is not Vantage.ENGINE:
            # The view of a tap or a gateway stands for all replicas together, so it is not counted as one.
            health.drain = is_dead
            continue
        if health.state != "unknown":
            known_counts[health.deployment] += 1
        if is_dead:
            health.drain = True
            drained_counts[health.deployment] += 1
        elif health.drain:
            drain_candidates.append(health)

    # A replica without a slowdown has an outage, which is worse than any slowdown.
    for health in sorted(drain_candidates, key=lambda health: -(health.slowdown or np.inf)):
        if drained_counts[health.deployment] + 1 <= known_counts[health.deployment] / 2:
            drained_counts[health.deployment] += 1
        else:
            health.drain = False
            health.reason += " It is not drained, as too few replicas would be left."
    return healths


def _serves_nothing(recent: RecentReplicaData) -> bool:
    """Whether the replica fails every request, or has stopped and made no token in its latest window."""
    if recent.failing and recent.failing.is_dead:
        return True
    has_stopped = any(
        incident.cause.traits.stops_engine and incident.slowdown is None for incident in recent.open_incidents
    )
    if not has_stopped or recent.windows.empty:
        return False
    has_resumed = recent.windows["decoded_tokens"].iloc[-1] > 0
    return not has_resumed


def _evaluate_replica(recent: RecentReplicaData, now_us: int) -> ReplicaHealth:
    """Return one replica's health, without regard to how many of its siblings are drained."""
    replica = recent.replica
    windows = recent.windows
    slowdown = _compute_latest_slowdown(windows)
    headroom = average_known(windows["headroom_ratio"].dropna().tail(_LATEST_WINDOW_COUNT).to_numpy())
    incident = _choose_incident(recent, slowdown)

    state: HealthState = "degraded"
    if recent.failing:
        reason = recent.failing.reason
        if recent.failing.is_dead:
            slowdown = np.nan
    elif incident:
        reason = incident.summary
        if incident.slowdown is None:
            slowdown = np.nan
    else:
        state, reason = _evaluate_without_incident(recent, slowdown, now_us)
    return ReplicaHealth(
        deployment=replica.deployment,
        replica=replica.label,
        node=replica.node or (incident.node if incident else None),
        state=state,
        slowdown=None if np.isnan(slowdown) else round(slowdown, 2),
        headroom_ratio=None if np.isnan(headroom) else round(headroom, 2),
        drain=bool(incident and _calls_for_draining(incident, slowdown)),
        reason=reason,
        cause=incident.cause if incident else None,
        incident=incident.id if incident else None,
        symptom=incident.symptom if incident else None,
        as_of=None if windows.empty else to_datetime(_get_end_us(windows)),
        simulated=replica.simulated,
    )


def _choose_incident(recent: RecentReplicaData, slowdown: float) -> Incident | None:
    """Return the incident to report.

    Failing requests come first, then the oldest incident that calls for draining, and then the oldest of the
    others.
    """
    if recent.failing:
        return recent.failing.incident
    if recent.windows.empty:
        return None  # Without recent data, nobody can say that an open incident still goes on.
    return min(
        recent.open_incidents,
        key=lambda incident: (not _calls_for_draining(incident, slowdown), incident.start),
        default=None,
    )


def _evaluate_without_incident(
    recent: RecentReplicaData, slowdown: float, now_us: int
) -> tuple[HealthState, str]:
    """Return the state of a replica that has no incident to report, and the reason for it."""
    windows = recent.windows
    if windows.empty:
        return "unknown", "Nothing has been heard of it for a minute."
    if _get_end_us(windows) < now_us - MAX_DATA_AGE_US - recent.delay_us:
        return "unknown", "Nothing has been heard of it lately. It may be idle, or stalled."
    if recent.is_learning:
        return "learning", "It has no baseline yet."
    if slowdown >= MIN_MAJOR_SLOWDOWN:
        return "degraded", "It is slow for its load, though not yet for long enough to be an incident."
    if not windows["decoded_tokens"].any():
        return "idle", "It has served nothing for a minute."
    if windows["expected_tpot_seconds"].isna().all():
        return "unknown", "Its latest traffic could not be judged."
    if (windows["foreign_sm_active_ratio"] >= SHARED_GPU_RATIO).mean() > _MOSTLY_SHARED_RATIO:
        return "healthy", "No incident is open. Its GPU is shared, and a steady cost of that cannot be seen."
    return "healthy", "No incident is open."


def compute_lasting_slowdown(windows: pd.DataFrame) -> float:
    """Return the mean slowdown of the tokens in all of these windows, or NaN if too few were evaluated."""
    if windows["expected_tpot_seconds"].count() < _MIN_LASTING_WINDOW_COUNT:
        return np.nan
    return _compute_latest_slowdown(windows, len(windows))


def _compute_latest_slowdown(windows: pd.DataFrame, window_count: int = _LATEST_WINDOW_COUNT) -> float:
    """Return the mean slowdown of the tokens in the latest evaluated windows, or NaN if there are none."""
    latest = windows.dropna(subset="expected_tpot_seconds").tail(window_count)
    slowdowns = latest["observed_tpot_seconds"] / latest["expected_tpot_seconds"]
    return average_by_weight(slowdowns.to_numpy(), latest["decoded_tokens"].to_numpy())


def _get_end_us(windows: pd.DataFrame) -> int:
    return int(windows["start_unix_us"].iloc[-1]) + WINDOW_US


def _calls_for_draining(incident: Incident, latest_slowdown: float) -> bool:
    """Whether any of the incident's causes asks a router to take traffic off the replica."""
    policies = {cause.traits.drain for cause in incident.cause_set}
    is_major = incident.is_major or latest_slowdown >= MIN_MAJOR_SLOWDOWN
    return DrainPolicy.ALWAYS in policies or (DrainPolicy.WHEN_SLOW in policies and is_major)
