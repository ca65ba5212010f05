"""Tracks when each agent and deployment last sent data, so that one that stops can raise an alert.

Ingest records arrivals in memory, which costs it no write. The check for silent senders stores them.
"""

import threading
from collections.abc import Sequence

import sqlalchemy as sa

from tailgauge.model.alerting.alerts import MAX_CLOCK_LAG_US
from tailgauge.model.alerting.state import LastSeen
from tailgauge.model.prometheus_status import SourceStatus
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series, drop_failed_scrapes
from tailgauge.model.times import DAY_US, MINUTE_US, SECOND_US, TimeRange, ceil_to, to_unix_us
from tailgauge.store.alerting.alerts import load_last_seen
from tailgauge.store.latency.engine_queries import load_engine_activity
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge_agent.shared.protocol import ORIGIN_LABEL, PROMETHEUS_ORIGIN

# Data is live if it is newer than this. Older data is an import or a backlog, whose sender is not expected
# to go on sending.
_MAX_LIVE_AGE_US = 3 * MINUTE_US
# A Prometheus is followed with a delay. Samples that are later than this come from catching up.
_MAX_FOLLOWED_AGE_US = 15 * MINUTE_US
# Older spans are live after all if they keep arriving equally late, to within this jitter and for this long.
# Their sender's clock is then behind.
_MAX_LAG_JITTER_US = 15 * SECOND_US
_MIN_STEADY_LAG_US = 30 * SECOND_US
# A replica that has served a request within this time counts as still running on its node.
_ACTIVE_WITHIN_US = 2 * DAY_US


class LastSeenTracker:
    """Collects arrivals from the ingest threads until they are drained."""

    def __init__(self) -> None:
        self.last_stored_us: int | None = None  # When this collector last stored any data.
        self._lock = threading.Lock()
        # Each sender's latest arrival, by kind and name.
        self._live: dict[tuple[str, str], LastSeen] = {}
        self._catching_up: dict[tuple[str, str], LastSeen] = {}
        self._lags_us: dict[int, tuple[int, int]] = {}  # By replica id, its lag and since when it has had it.

    def record_requests(self, replica: Replica, at_us: int, newest_data_us: int) -> None:
        """Records that a replica's spans arrived at `at_us`, and detects whether its clock is behind."""
        lag_us = at_us - newest_data_us
        if _MAX_LIVE_AGE_US <= lag_us <= MAX_CLOCK_LAG_US and self._track_lag(replica.id, lag_us, at_us):
            self.record(LastSeen("lagging_replica", str(replica.id), at_us, replica.simulated), at_us)
            newest_data_us = at_us
        self.record(LastSeen("deployment", replica.deployment, at_us, replica.simulated), newest_data_us)

    def record_samples(self, all_series: Sequence[Series], at_us: int, is_followed: bool = False) -> None:
        """Records that samples arrived at `at_us`, from an agent or from a Prometheus.

        A Prometheus's samples are live only if `is_followed`. Otherwise they are an import, however recent.
        """
        from_agents = [series for series in all_series if not _is_from_prometheus(series)]
        if from_agents:
            is_simulated = any("simulated" in series.labels for series in from_agents)
            agent = LastSeen("agent", from_agents[0].key.node, at_us, is_simulated)
            self.record(agent, max(series.time_range.end_us for series in from_agents))

        max_age_us = _MAX_FOLLOWED_AGE_US if is_followed else _MAX_LIVE_AGE_US
        engines = [
            series
            for series in map(drop_failed_scrapes, all_series if is_followed else from_agents)
            if series.key.scope == "engine" and "deployment" in series.labels
            if len(series.samples) and series.time_range.end_us > at_us - max_age_us
        ]
        with self._lock:
            if all_series:
                self.last_stored_us = at_us
            for engine in sorted(engines, key=lambda engine: engine.time_range.end_us):
                arrival = LastSeen(
                    "metrics", engine.labels["deployment"], at_us, "simulated" in engine.labels
                )
                newest = arrival._replace(kind="newest_metrics", at_us=min(engine.time_range.end_us, at_us))
                self._live.update({(sender.kind, sender.name): sender for sender in (arrival, newest)})

    def record(self, sender: LastSeen, newest_data_us: int) -> None:
        """Records an arrival. `newest_data_us` is the latest timestamp in the data that arrived."""
        is_live = newest_data_us > sender.at_us - _MAX_LIVE_AGE_US
        with self._lock:
            self.last_stored_us = sender.at_us
            if is_live:
                self._live[sender.kind, sender.name] = sender
            elif sender.kind == "agent":
                # An agent that is sending its backlog is alive. Old spans prove nothing about a deployment.
                self._catching_up[sender.kind, sender.name] = sender

    def drain(self) -> tuple[list[LastSeen], list[LastSeen]]:
        """Returns and forgets the senders of live data, and the agents that have sent older data."""
        with self._lock:
            live = list(self._live.values())
            catching_up = list(self._catching_up.values())
            self._live.clear()
            self._catching_up.clear()
        return live, catching_up

    def _track_lag(self, replica_id: int, lag_us: int, at_us: int) -> bool:
        """Records how late a replica's spans are, and returns whether that lag has been steady."""
        with self._lock:
            steady_lag_us, steady_since_us = self._lags_us.setdefault(replica_id, (lag_us, at_us))
            if abs(lag_us - steady_lag_us) > _MAX_LAG_JITTER_US:
                self._lags_us[replica_id] = (lag_us, at_us)
                return False
        return at_us - steady_since_us >= _MIN_STEADY_LAG_US


def _is_from_prometheus(series: Series) -> bool:
    return series.labels.get(ORIGIN_LABEL) == PROMETHEUS_ORIGIN


def load_metrics_lags_us(
    connection: sa.Connection, sources: Sequence[SourceStatus] = (), now_us: int = 0
) -> dict[str, int]:
    """Returns how late the metrics arrive, in whole minutes, of each deployment that sends them live.

    A deployment whose metrics were only imported is left out. The lag is 0 while its spans arrive too,
    because those count in place of the metrics. It grows while their source cannot be read, so that
    no alert fires or resolves merely because data has left its window.
    """
    stops_us = [
        to_unix_us(source.read_until)
        for source in sources
        if source.read_until and source.state != "following"
    ]
    senders = load_last_seen(connection, ["deployment", "metrics", "newest_metrics"])
    times_us = {(sender.kind, sender.name): sender.at_us for sender in senders}
    lags_us = {}
    for kind, deployment in times_us:
        if kind == "metrics":
            arrival_us = times_us[kind, deployment]
            newest_us = times_us.get(("newest_metrics", deployment), arrival_us)
            if any(abs(stop_us - newest_us) < _MAX_LIVE_AGE_US for stop_us in stops_us):
                arrival_us = now_us
            has_spans = times_us.get(("deployment", deployment), 0) > newest_us - MINUTE_US
            lag_us = 0 if has_spans else max(arrival_us - newest_us - _MAX_LAG_JITTER_US, 0)
            lags_us[deployment] = ceil_to(lag_us, MINUTE_US)
    return lags_us


def load_clock_lags_us(connection: sa.Connection, now_us: int) -> dict[str, int]:
    """Returns how far behind the clock of each deployment's slowest sender is, rounded up to whole minutes.

    Deployments whose senders have no known lag are left out.
    """
    arrivals_us = {
        int(sender.name): sender.at_us
        for sender in load_last_seen(connection, ["lagging_replica"])
        if sender.at_us > now_us - MAX_CLOCK_LAG_US
    }
    if not arrivals_us:
        return {}
    replicas = load_replicas(connection)
    # The arrival may be an hour old, and its spans an hour older still.
    recent = TimeRange(now_us - 2 * MAX_CLOCK_LAG_US, now_us + 1)
    lags_us: dict[str, int] = {}
    for replica_id, activity in load_activity(connection, recent).items():
        lag_us = arrivals_us.get(replica_id, 0) - activity.last_end_unix_us
        if lag_us > 0:
            deployment = replicas[replica_id].deployment
            lags_us[deployment] = max(lags_us.get(deployment, 0), ceil_to(lag_us, MINUTE_US))
    return lags_us


def load_active_replicas(connection: sa.Connection, end_us: int) -> list[Replica]:
    """Returns the replicas that sent a span, or whose engine was read, in the two days before `end_us`."""
    replicas = load_replicas(connection)
    recent = TimeRange(end_us - _ACTIVE_WITHIN_US, end_us)
    activity = load_activity(connection, recent) | load_engine_activity(connection, recent)
    return [replicas[replica_id] for replica_id in activity if replica_id in replicas]
