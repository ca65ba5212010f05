"""Reports the current health of replicas, and lists, pins and resets their baselines.

Each function selects replicas by a deployment and by a replica's label, where None selects all.
"""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.diagnosis.health import HEALTH_LOOKBACK_US, RecentReplicaData, evaluate_health
from tailgauge.model.correlation.views import DiagnosisDepth
from tailgauge.model.diagnosis.baselines import Baseline, BaselineAction, BaselineList, BaselineStatus
from tailgauge.model.diagnosis.health import FleetHealth
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.names import clean_name
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import HOUR_US, TimeRange, ceil_to
from tailgauge.service.diagnosis.failing_replicas import load_failing_replicas
from tailgauge.service.diagnosis.loader import ReplicaLoader
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.diagnosis import baselines, incidents
from tailgauge.store.diagnosis.windows import load_windows
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge_agent.shared.errors import NotFoundError, TailgaugeError

_MAX_IDLE_US = HOUR_US  # A replica stays in the health list for this long after its last request.
_MAX_SUGGESTED_REPLICAS = 10  # How many labels an error message lists.


class _ReplicaBaseline(NamedTuple):
    """A replica with its current baseline."""

    replica: Replica
    baseline: Baseline
    is_learning: bool


def load_health(database: Database, deployment: str | None, label: str | None, now_us: int) -> FleetHealth:
    """Evaluates the health of the selected replicas from their latest windows and their open incidents."""
    recent_range = TimeRange(now_us - HEALTH_LOOKBACK_US, now_us + HEALTH_LOOKBACK_US)
    with database.snapshot() as connection:
        loader = ReplicaLoader(connection, recent_range)
        _select_replica_ids(loader.replicas, deployment, label)  # Raises an error for an unknown name.
        delays_us = {replica.id: loader.get_delay_us(replica) for replica in loader.lifetimes}
        max_delay_us = max(delays_us.values(), default=0)
        windows = load_windows(
            connection, recent_range._replace(start_us=recent_range.start_us - max_delay_us)
        )
        delayed_starts_us = windows["start_unix_us"] + windows["replica_id"].map(delays_us).fillna(0)
        windows = windows[delayed_starts_us >= recent_range.start_us]
        open_incidents = incidents.load_open_incidents(connection)
        failing_replicas = load_failing_replicas(connection, loader, deployment, windows, now_us)
        replicas = _list_active_replicas(loader, deployment, windows, now_us)
        replicas += [replica for replica in failing_replicas if replica not in replicas]
        current_baselines = baselines.load_current_baselines(connection, [replica.id for replica in replicas])
        ids_with_baseline = {
            replica_id for replica_id, _, is_learning in current_baselines if not is_learning
        }

    recent_data = [
        RecentReplicaData(
            replica,
            windows[windows["replica_id"] == replica.id],
            open_incidents.get(replica.id, []),
            replica.id not in ids_with_baseline,
            failing_replicas.get(replica),
            loader.get_delay_us(replica),
        )
        for replica in sorted(replicas, key=lambda replica: (replica.deployment, replica.label))
    ]
    # The label is applied last, because whether to drain a replica depends on the rest of its deployment.
    states = evaluate_health(recent_data, now_us)
    return FleetHealth(replicas=[state for state in states if label in (None, state.replica)])


def _list_active_replicas(
    loader: ReplicaLoader, deployment: str | None, recent_windows: pd.DataFrame, now_us: int
) -> list[Replica]:
    """Lists the fully diagnosed replicas that have had traffic lately and have not been replaced."""
    ids_with_windows = set(recent_windows["replica_id"].tolist())
    return [
        replica
        for replica, lifetime in loader.lifetimes.items()
        if deployment in (None, replica.deployment)
        and (lifetime.end_us > now_us - _MAX_IDLE_US or replica.id in ids_with_windows)
        and loader.is_current(replica)
        and loader.choose_depth(replica) is DiagnosisDepth.FULL
    ]


def list_baselines(database: Database, deployment: str | None, label: str | None) -> BaselineList:
    """Describes the current baseline of each selected replica."""
    with database.snapshot() as connection:
        selected = _load_current_baselines(connection, deployment, label)
    return BaselineList(
        baselines=[
            BaselineStatus.from_baseline(replica, baseline, is_learning)
            for replica, baseline, is_learning in selected
        ]
    )


def change_baselines(
    database: Database, action: BaselineAction, deployment: str, label: str | None, now_us: int
) -> BaselineList:
    """Pins, unpins or resets the baselines of the selected replicas, and returns their new state.

    Pinning skips the replicas that are still learning, and is an error if they all are.
    """
    with database.transaction() as connection:
        selected = _load_current_baselines(connection, deployment, label)
        if action == "pin":
            selected = [current for current in selected if not current.is_learning]
            if not selected:
                raise TailgaugeError(f"{deployment!r} is still learning, so there is no baseline to pin yet")
        for replica, baseline, _ in selected:
            take_lock(connection, "findings", replica.id)  # The analysis holds it while it saves a replica.
            if action == "reset":
                _reset_baseline(connection, replica.id, baseline, now_us)
            else:
                baselines.set_pinned(connection, replica.id, baseline.since_unix_us, action == "pin")
    return list_baselines(database, deployment, label)


def _reset_baseline(connection: sa.Connection, replica_id: int, current: Baseline, now_us: int) -> None:
    """Starts an empty baseline at the next window, and closes the incidents found against the old one."""
    since_us = max(ceil_to(now_us, WINDOW_US), current.chosen_unix_us + WINDOW_US)
    empty_baseline = Baseline(since_unix_us=since_us, chosen_unix_us=since_us, from_reset=True)
    baselines.save_baselines(connection, replica_id, [empty_baseline])
    incidents.close_open_incidents(connection, replica_id)


def _load_current_baselines(
    connection: sa.Connection, deployment: str | None, label: str | None
) -> list[_ReplicaBaseline]:
    replicas = load_replicas(connection)
    replica_ids = _select_replica_ids(replicas, deployment, label)
    selected = [
        _ReplicaBaseline(replicas[replica_id], baseline, is_learning)
        for replica_id, baseline, is_learning in baselines.load_current_baselines(connection, replica_ids)
    ]
    return sorted(
        selected,
        key=lambda current: (
            current.replica.deployment,
            current.replica.label,
            current.baseline.since_unix_us,
        ),
    )


def _select_replica_ids(
    replicas: Mapping[int, Replica], deployment: str | None, label: str | None
) -> list[int]:
    """Returns the ids of the selected replicas.

    An unknown name raises `NotFoundError`, so that a typo does not look like a fleet with nothing wrong.
    """
    labels_by_id = {
        replica_id: replica.label
        for replica_id, replica in replicas.items()
        if deployment in (None, replica.deployment)
    }
    if deployment is not None and not labels_by_id:
        raise NotFoundError(f"there is no deployment {clean_name(deployment)!r}")
    selected_ids = [
        replica_id for replica_id, replica_label in labels_by_id.items() if label in (None, replica_label)
    ]
    if label is not None and not selected_ids:
        known_labels = ", ".join(sorted(set(labels_by_id.values()))[:_MAX_SUGGESTED_REPLICAS])
        raise NotFoundError(f"there is no replica {clean_name(label)!r}; the known ones are: {known_labels}")
    return selected_ids
