"""Each replica's state now, and whether a router should take traffic off it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.dead_replicas import Failing
from tailgauge.analysis.grid import mean_known, weighted_mean
from tailgauge.model.causes import Cause
from tailgauge.model.health import ReplicaHealth, State
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Replica, Vantage
from tailgauge.model.times import SECOND_US, to_datetime
from tailgauge.model.windows import SHARED_GPU_RATIO, WINDOW_US

LATELY_US = 60 * SECOND_US

FRESH_US = 25 * SECOND_US
_RECENT_WINDOWS = 4
_DRAIN_FROM_SLOWDOWN = 1.2


class Lately(NamedTuple):
    replica: Replica
    windows: pd.DataFrame  # Of the last `LATELY_US`, in order.
    open_incidents: Sequence[Incident]
    learning: bool
    failing: Failing | None = None


def health_of(replicas: Sequence[Lately], now_us: int) -> list[ReplicaHealth]:
    """Returns each replica's state. One that serves nothing is always drained, as it carries no traffic.

    Those that still serve are drained, the worst first, only while half of the deployment is left.
    """
    states = [_state(lately, now_us) for lately in replicas]
    known: Counter[str] = Counter()
    drained: Counter[str] = Counter()
    serving = []
    for lately, state in zip(replicas, states, strict=True):
        is_dead = _serves_nothing(lately)
        state.drain |= is_dead
        if lately.failing and lately.replica.vantage is not Vantage.ENGINE:
            state.drain = is_dead  # A view stands for all of the deployment's replicas together.
            continue
        known[state.deployment] += state.state != "unknown"
        drained[state.deployment] += is_dead
        if state.drain and not is_dead:
            serving.append(state)
    for state in sorted(serving, key=lambda state: -(state.slowdown or np.inf)):
        if 2 * (drained[state.deployment] + 1) > known[state.deployment]:
            state.drain = False
            state.reason += " It is not drained, as too few replicas would be left."
        drained[state.deployment] += state.drain
    return states


def _serves_nothing(lately: Lately) -> bool:
    if lately.failing and lately.failing.is_dead:
        return True
    has_stopped = any(
        incident.cause in (Cause.ENGINE_STALL, Cause.GPU_FAULT) and incident.slowdown is None
        for incident in lately.open_incidents
    )
    return has_stopped and not lately.windows.empty and not lately.windows["decoded_tokens"].iloc[-1] > 0


def _state(lately: Lately, now_us: int) -> ReplicaHealth:
    replica, windows = lately.replica, lately.windows
    judged = windows.dropna(subset="expected_tpot_seconds").tail(_RECENT_WINDOWS)
    tokens = judged["decoded_tokens"].to_numpy()
    slowdown = weighted_mean(
        (judged["observed_tpot_seconds"] / judged["expected_tpot_seconds"]).to_numpy(), tokens
    )
    headroom = mean_known(windows["headroom_ratio"].dropna().tail(_RECENT_WINDOWS).to_numpy())
    incident = min(
        lately.open_incidents,
        key=lambda one: (not _calls_for_draining(one, slowdown), one.start),
        default=None,
    )
    state: State
    if lately.failing:
        state, reason, incident = "degraded", lately.failing.reason, lately.failing.incident
        slowdown = np.nan if lately.failing.is_dead else slowdown
    elif windows.empty:
        state, reason, incident = "unknown", "Nothing has been heard of it for a minute.", None
    elif incident:
        state, reason = "degraded", incident.summary
        slowdown = np.nan if incident.slowdown is None else slowdown
    elif windows["start_unix_us"].iloc[-1] + WINDOW_US < now_us - FRESH_US:
        state, reason = "unknown", "Nothing has been heard of it lately. It may be idle, or stalled."
    elif slowdown >= _DRAIN_FROM_SLOWDOWN and not lately.learning:
        state, reason = (
            "degraded",
            "It is slow for its load, though not yet for long enough to be an incident.",
        )
    elif lately.learning:
        state, reason = "learning", "It has no baseline yet."
    elif not windows["decoded_tokens"].any():
        state, reason = "idle", "It has served nothing for a minute."
    elif judged.empty:
        state, reason = "unknown", "Its latest traffic could not be judged."
    else:
        state, reason = "healthy", "No incident is open."
        if (windows["foreign_sm_active_ratio"] >= SHARED_GPU_RATIO).mean() > 0.5:
            reason += " Its GPU is shared, and a steady cost of that cannot be seen."
    return ReplicaHealth(
        deployment=replica.deployment,
        replica=replica.label,
        node=(incident and incident.node) or replica.node,
        state=state,
        slowdown=None if np.isnan(slowdown) else round(slowdown, 2),
        headroom_ratio=None if np.isnan(headroom) else round(headroom, 2),
        drain=bool(incident and _calls_for_draining(incident, slowdown)),
        reason=reason,
        cause=incident.cause if incident else None,
        incident=incident.id if incident else None,
        as_of=None if windows.empty else to_datetime(windows["start_unix_us"].iloc[-1] + WINDOW_US),
        simulated=replica.simulated,
    )


def _calls_for_draining(incident: Incident, slowdown_now: float) -> bool:
    """Trouble that follows the traffic would only move, and a cold engine needs traffic to warm up."""
    if incident.cause.follows_traffic or incident.cause in (Cause.COLD_START, Cause.RATE_LIMITED):
        return False
    return incident.cause.is_outage or np.fmax(incident.slowdown or 0, slowdown_now) >= _DRAIN_FROM_SLOWDOWN
