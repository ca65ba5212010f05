"""Loads what the analysis needs to know about one replica."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.diagnosis import Study
from tailgauge.analysis.owners import infer_node, is_current
from tailgauge.model.baselines import Baseline
from tailgauge.model.bundles import Peer
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE, Range
from tailgauge.model.views import Depth, depth_of
from tailgauge.model.windows import WINDOW_US
from tailgauge.store.baselines import load_baselines
from tailgauge.store.requests import load_named_requests, load_replicas
from tailgauge.store.rollups import load_activity
from tailgauge.store.samples import load_samples, sightings
from tailgauge.store.windows import load_windows

# A large deployment would otherwise cost the square of its size.
_MOST_SIBLINGS = 3
_MOST_PREDECESSORS = 2


@dataclass(frozen=True)
class Loaded:
    study: Study
    requests: pd.DataFrame
    series: list[Series]
    peers: list[Peer]


class Fleet:
    """The replicas that served within a day of some range."""

    def __init__(self, connection: sa.Connection, span: Range, until_us: int = PLAUSIBLE.end_us) -> None:
        self.replicas = load_replicas(connection)
        activity = load_activity(connection, span.widened(DAY_US).cut_to(Range(0, until_us)))
        self.lifetimes = {
            self.replicas[key]: Range(active.first_end_unix_us, active.last_end_unix_us + 1)
            for key, active in activity.items()
            if key in self.replicas and self.replicas[key].is_diagnosed
        }
        self._baselines: dict[Replica, list[Baseline]] = {}

    def is_current(self, replica: Replica) -> bool:
        last_us = self._last_requests_us.get(replica.deployment, {})
        return replica not in last_us or is_current(replica, last_us)

    def load(
        self, connection: sa.Connection, replica: Replica, span: Range, with_ids: bool = False
    ) -> Loaded:
        requests = load_named_requests(connection, replica.id, span, with_ids)
        ends_us = requests["end_unix_us"]
        depth = depth_of(replica, self.lifetimes)
        node = (
            None
            if depth is not Depth.FULLY
            else _node_of(
                connection, replica, Range(int(ends_us.min()), int(ends_us.max())) if len(ends_us) else span
            )
        )
        found = (series.within(span) for series in (load_samples(connection, node, span) if node else []))
        series = [one for one in found if len(one.samples)]
        study = Study(
            replica,
            node,
            requests,
            series,
            load_baselines(connection, replica.id),
            self.is_current(replica),
            depth,
        )
        return Loaded(study, requests, series, self._peers(connection, replica, span))

    @cached_property
    def _last_requests_us(self) -> dict[str, dict[Replica, int]]:
        by_deployment: dict[str, dict[Replica, int]] = {}
        for replica, lifetime in self.lifetimes.items():
            by_deployment.setdefault(replica.deployment, {})[replica] = lifetime.end_us
        return by_deployment

    def _peers(self, connection: sa.Connection, replica: Replica, span: Range) -> list[Peer]:
        others = [
            other
            for other in self._last_requests_us.get(replica.deployment, {})
            if other != replica and other.is_kin_of(replica)
        ]
        # Those on other nodes tell more, and those that have run longest have the surest baselines.
        serving = sorted(
            (other for other in others if self.lifetimes[other].overlaps(span)),
            key=lambda other: (other.node == replica.node, self.lifetimes[other].start_us, other.id),
        )
        gone = sorted(
            (other for other in others if self.lifetimes[other].end_us <= span.start_us),
            key=lambda other: -self.lifetimes[other].end_us,
        )
        peers = []
        for other in serving[:_MOST_SIBLINGS] + gone[:_MOST_PREDECESSORS]:
            if other not in self._baselines:
                self._baselines[other] = load_baselines(connection, other.id)[-2:]
            windows = load_windows(connection, span.outer(WINDOW_US), [other.id])
            peers.append(Peer(other, _node_of(connection, other, span), self._baselines[other], windows))
        return peers


def _node_of(connection: sa.Connection, replica: Replica, span: Range) -> str | None:
    return replica.node or infer_node(replica, sightings(connection, replica, span.widened(MINUTE_US)))
