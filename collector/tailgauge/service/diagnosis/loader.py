"""Loads from the database all that the analysis of one replica needs: its rows, baselines and siblings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.correlation.legs import list_id_spellings
from tailgauge.analysis.correlation.tap_gaps import (
    MATCH_CONTEXT_US,
    add_tap_gaps,
    list_taps_in_front,
    match_tap_gaps,
)
from tailgauge.analysis.diagnosis.analyzer import ReplicaAnalyzer
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries, infer_node, is_current_replica
from tailgauge.analysis.diagnosis.replica.worker_nodes import find_worker_nodes
from tailgauge.model.correlation.views import DiagnosisDepth, choose_diagnosis_depth
from tailgauge.model.diagnosis.baselines import Baseline
from tailgauge.model.diagnosis.bundles import SiblingReplica
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.telemetry.requests import GapSpan
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge.service.diagnosis.engine_times import assign_engine_times
from tailgauge.store.correlation.joins import load_requests_sharing_ids
from tailgauge.store.diagnosis.baselines import load_baselines
from tailgauge.store.diagnosis.windows import load_windows
from tailgauge.store.prometheus.sources import load_max_delay_us
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.engine_replicas import load_filed_engines
from tailgauge.store.telemetry.requests import load_gap_spans, load_named_requests
from tailgauge.store.telemetry.rollup_queries import RequestFilter
from tailgauge.store.telemetry.rollups import load_activity
from tailgauge.store.telemetry.samples import load_replica_series_labels, load_samples, load_series_extents

# A replica is compared with only this many running siblings, and this many that are gone. Otherwise the cost
# of a deployment would grow with the square of its size.
_MAX_RUNNING_SIBLINGS = 3
_MAX_FORMER_SIBLINGS = 2
_BASELINES_PER_SIBLING = 2


@dataclass(frozen=True)
class LoadedReplica:
    """An analyzer that is ready to run, with the data that it was given and the siblings to compare with."""

    analyzer: ReplicaAnalyzer
    requests: pd.DataFrame
    series: list[Series]
    siblings: list[SiblingReplica]


class ReplicaLoader:
    """Knows which replicas served within a day of a time range, and loads any of them for analysis.

    One loader serves a whole pass of the worker. Data after `until_us` does not count as activity.
    """

    def __init__(
        self, connection: sa.Connection, time_range: TimeRange, until_us: int = PLAUSIBLE_TIMES.end_us
    ) -> None:
        self.replicas = load_replicas(connection)  # All that exist, by id.
        known_range = time_range.widen(DAY_US).clip_to(TimeRange(0, until_us))
        activities = load_activity(connection, known_range)
        # For each replica with spans that is diagnosed at all, the time from its first request to its last.
        self.span_lifetimes = {
            self.replicas[replica_id]: TimeRange(activity.first_end_unix_us, activity.last_end_unix_us + 1)
            for replica_id, activity in activities.items()
            if replica_id in self.replicas and self.replicas[replica_id].is_diagnosed
        }
        engines = load_filed_engines(connection, known_range)
        self.engine_times = assign_engine_times(
            engines, self.replicas, self.span_lifetimes, load_max_delay_us(connection) if engines else 0
        )
        # The same for every replica that is diagnosed, and including the time of its engine's samples.
        self.lifetimes = self.span_lifetimes | {
            replica: time.sampled_range.extend_to(self.span_lifetimes.get(replica, time.sampled_range))
            for replica, time in self.engine_times.items()
            if time.sampled_range.length_us
        }
        self._sibling_baselines: dict[Replica, list[Baseline]] = {}

    def is_current(self, replica: Replica) -> bool:
        """Whether no other replica has taken this one's place."""
        if replica in self.span_lifetimes:
            return is_current_replica(replica, self._last_request_us_by_deployment[replica.deployment])
        if replica not in self.lifetimes:
            return True
        # A new pod on the same GPU is another replica with the same label.
        is_latest = (
            self.lifetimes[replica].end_us >= self._last_seen_us_by_label[replica.deployment, replica.label]
        )
        return is_latest and self.engine_times[replica].metrics_range.end_us == PLAUSIBLE_TIMES.end_us

    def choose_depth(self, replica: Replica) -> DiagnosisDepth:
        """Return how far to diagnose a replica. A tap that has its engine's metrics is the nearest view."""
        return choose_diagnosis_depth(
            replica, self.span_lifetimes if replica in self.engine_times else self.lifetimes
        )

    def list_handovers(self, replica: Replica) -> list[tuple[Replica, Replica]]:
        """Return pairs that include the replica: an engine without spans, and the view that took it over.

        From its first span on, a tap or a gateway is diagnosed in place of the only engine behind it.
        """
        if replica not in self.engine_times or (
            replica.vantage is Vantage.ENGINE and replica in self.span_lifetimes
        ):
            return []
        traced = self._last_request_us_by_deployment.get(replica.deployment, {})
        return [
            (engine, view)
            for view in traced
            if view.vantage is not Vantage.ENGINE and view in self.engine_times
            for engine, time in self.engine_times.items()
            if replica in (engine, view) and engine not in traced and engine.deployment == view.deployment
            if time.metrics_range.end_us == self.engine_times[view].metrics_range.start_us
        ]

    def get_delay_us(self, replica: Replica) -> int:
        """Return how much later than an agent's the replica's data may arrive while all is well."""
        return self.engine_times[replica].delay_us if replica in self.engine_times else 0

    def get_interval_us(self, replica: Replica) -> int:
        """Return the time between two samples of the replica's engine, or 0 if it has none."""
        return self.engine_times[replica].interval_us if replica in self.engine_times else 0

    def load(
        self, connection: sa.Connection, replica: Replica, time_range: TimeRange, with_ids: bool = False
    ) -> LoadedReplica:
        """Load one replica's data in a range. `with_ids` adds the requests' trace ids and request ids."""
        gap_spans = load_gap_spans(connection, RequestFilter([replica.id]), time_range)
        requests = self.load_requests(connection, replica, time_range, gap_spans, with_ids)
        depth = self.choose_depth(replica)
        node = None
        if depth is DiagnosisDepth.FULL:
            ends_us = requests["end_unix_us"]
            active_range = TimeRange(int(ends_us.min()), int(ends_us.max())) if len(ends_us) else time_range
            node = _find_node(connection, replica, active_range)
        node_series = _load_node_series(connection, node, time_range) if node else []
        worker_nodes = self._find_worker_nodes(connection, replica, node, node_series, time_range)
        for worker_node in worker_nodes:
            node_series += _load_node_series(connection, worker_node, time_range)
        stored_baselines = load_baselines(connection, replica.id)
        analyzer = ReplicaAnalyzer(
            replica,
            node,
            requests,
            node_series,
            stored_baselines,
            self.is_current(replica),
            depth,
            gap_spans,
            worker_nodes,
            self.engine_times[replica].metrics_range if replica in self.engine_times else None,
        )
        siblings = [
            self._load_sibling(connection, sibling, time_range)
            for sibling in self._choose_siblings(replica, time_range)
        ]
        return LoadedReplica(analyzer, requests, node_series, siblings)

    def list_taps(self, replica: Replica) -> list[Replica]:
        """Return the taps whose token gaps the replica's diagnosis may use."""
        return list_taps_in_front(replica, self._last_request_us_by_deployment.get(replica.deployment, {}))

    def load_requests(
        self,
        connection: sa.Connection,
        replica: Replica,
        time_range: TimeRange,
        gap_spans: Sequence[GapSpan],
        with_ids: bool = False,
    ) -> pd.DataFrame:
        """Load a replica's requests with their token gaps, which are a tap's if it has no `gap_spans`."""
        tap_ids = [tap.id for tap in self.list_taps(replica) if self.lifetimes[tap].overlaps(time_range)]
        if gap_spans or not tap_ids:
            return load_named_requests(connection, replica.id, time_range, with_ids, with_gaps=True)

        requests = load_named_requests(connection, replica.id, time_range, with_ids=True, with_gaps=True)
        request_ids = {
            spelling
            for request_id in requests["request_id"].dropna()
            for spelling in list_id_spellings(request_id)
        }
        counterparts = load_requests_sharing_ids(
            connection, requests["trace_id"], request_ids, time_range.widen(MATCH_CONTEXT_US)
        )
        deployment_replicas = self._last_request_us_by_deployment[replica.deployment]
        serving_ids = [other.id for other in deployment_replicas if other.viewpoint == replica.viewpoint]
        gaps = match_tap_gaps(
            counterparts[counterparts["replica_id"].isin(serving_ids)],
            counterparts[counterparts["replica_id"].isin(tap_ids)],
        )
        return add_tap_gaps(requests, gaps)

    def _find_worker_nodes(
        self,
        connection: sa.Connection,
        replica: Replica,
        head_node: str | None,
        head_series: list[Series],
        time_range: TimeRange,
    ) -> dict[str, TimeRange]:
        """Return the other nodes that the replica depended on in the range, even if they sent nothing."""
        name = ReplicaSeries(replica, head_series).name
        if not head_node or not name:
            return {}
        namesakes = load_series_extents(connection, replica.deployment, name)
        worker_nodes = find_worker_nodes(replica, head_node, namesakes, self.lifetimes)
        return {node: extent for node, extent in worker_nodes.items() if extent.overlaps(time_range)}

    @cached_property
    def _last_request_us_by_deployment(self) -> dict[str, dict[Replica, int]]:
        by_deployment: dict[str, dict[Replica, int]] = {}
        for replica, lifetime in self.span_lifetimes.items():
            by_deployment.setdefault(replica.deployment, {})[replica] = lifetime.end_us
        return by_deployment

    @cached_property
    def _last_seen_us_by_label(self) -> dict[tuple[str, str], int]:
        """When each deployment's replicas with each label were last seen."""
        by_end = sorted(self.lifetimes.items(), key=lambda entry: entry[1].end_us)
        return {(replica.deployment, replica.label): lifetime.end_us for replica, lifetime in by_end}

    @cached_property
    def _replicas_by_deployment(self) -> dict[str, list[Replica]]:
        by_deployment: dict[str, list[Replica]] = {}
        for replica in self.lifetimes:
            by_deployment.setdefault(replica.deployment, []).append(replica)
        return by_deployment

    def _choose_siblings(self, replica: Replica, time_range: TimeRange) -> list[Replica]:
        """Return the few siblings that are most useful to compare with, both running and former ones."""
        siblings = [
            other
            for other in self._replicas_by_deployment.get(replica.deployment, [])
            if other != replica and other.is_sibling_of(replica)
        ]
        running = [sibling for sibling in siblings if self.lifetimes[sibling].overlaps(time_range)]
        # Those on other nodes tell more, and those that have run longest have the surest baselines.
        running.sort(
            key=lambda sibling: (sibling.node == replica.node, self.lifetimes[sibling].start_us, sibling.id)
        )
        former = [sibling for sibling in siblings if self.lifetimes[sibling].end_us <= time_range.start_us]
        former.sort(key=lambda sibling: -self.lifetimes[sibling].end_us)
        return running[:_MAX_RUNNING_SIBLINGS] + former[:_MAX_FORMER_SIBLINGS]

    def _load_sibling(
        self, connection: sa.Connection, sibling: Replica, time_range: TimeRange
    ) -> SiblingReplica:
        if sibling not in self._sibling_baselines:
            self._sibling_baselines[sibling] = load_baselines(connection, sibling.id)[
                -_BASELINES_PER_SIBLING:
            ]
        windows = load_windows(connection, time_range.align_outward(WINDOW_US), [sibling.id])
        node = _find_node(connection, sibling, time_range)
        return SiblingReplica(sibling, node, self._sibling_baselines[sibling], windows)


def _find_node(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> str | None:
    """Return the node that the replica's spans name, or else the one whose samples match it in that range."""
    if replica.node:
        return replica.node
    return infer_node(replica, load_replica_series_labels(connection, replica, time_range.widen(MINUTE_US)))


def _load_node_series(connection: sa.Connection, node: str, time_range: TimeRange) -> list[Series]:
    clipped = (series.clip_to(time_range) for series in load_samples(connection, node, time_range))
    return [series for series in clipped if len(series.samples)]
