"""Files each engine's series under a replica, so that an engine needs no spans to be watched.

An engine without spans gets a replica of its own. Once its spans arrive, that is merged into theirs, with its
baselines and incidents, and it stays so if they stop again. Filing is rare: it happens when a series is new,
when its labels change, and when a replica sends its first span.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import sqlalchemy as sa

from tailgauge.analysis.diagnosis.replica.ownership import match_engine_replicas
from tailgauge.model.telemetry.renames import (
    SeriesOutline,
    derive_name,
    find_renames,
    is_from_prometheus,
    is_placeholder,
    rename_series,
    select_engines,
)
from tailgauge.model.telemetry.replicas import Replica, Vantage, make_engine_replica
from tailgauge.model.telemetry.requests import RequestBatch
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.model.times import MINUTE_US, TimeRange, ceil_to
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.slo import count_queue
from tailgauge.store.slo.policies import enqueue_new_rules, load_policy_history
from tailgauge.store.telemetry import engine_replicas, renames
from tailgauge.store.telemetry.dimensions import load_replicas_by_id
from tailgauge.store.telemetry.engine_replicas import Filing
from tailgauge.store.telemetry.name_limits import save_replicas
from tailgauge.store.telemetry.replica_merges import merge_replica
from tailgauge.store.telemetry.sample_writer import upsert_series

_LOCK_NAME = "engines"  # Spans and samples can arrive at once, and one of the two must see the other.
_MAX_REMEMBERED_REPLICAS = 200_000


class EngineFiler:
    """Keeps the filing up to date as samples and spans arrive. Threads can share it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._ids_with_spans: set[int] = set()  # The replicas whose spans have been taken into account.
        self._find_deployment = lru_cache(_MAX_REMEMBERED_REPLICAS)(self._load_deployment)

    def rename(self, node_series: Sequence[Series]) -> list[Series]:
        """Returns arriving series under the names by which they are to be stored."""
        with self._database.transaction() as connection:
            return renames.apply_stored_renames(connection, node_series)

    def file_series(self, node_series: list[Series]) -> list[Series]:
        """Files the engines among renamed series, before their samples are stored.

        That may call for further renames, so it returns the series as they are to be stored.
        """
        engines = select_engines(node_series)
        if not engines:
            return node_series
        with self._database.transaction() as connection:
            if _refresh_filings(connection, engines):
                return node_series
        with self._database.transaction() as connection:
            take_lock(connection, _LOCK_NAME)
            nodes = {series.key.node for series in engines}
            for node in sorted(nodes):
                take_lock(connection, "samples", node)
            upsert_series(
                connection, [series for series in node_series if series.key.scope in ("engine", "gpu")]
            )
            return _file(connection, nodes, set(), node_series)

    def name_spans(self, batch: RequestBatch) -> RequestBatch:
        """Moves spans whose service has no name into the deployment that their engine already has."""
        renamed = {}
        for replica_id, replica in batch.replicas.items():
            is_unnamed = replica.vantage is Vantage.ENGINE and is_placeholder(replica.deployment)
            # By the minute, the answer can be remembered.
            if is_unnamed and (
                name := self._find_deployment(replica, ceil_to(batch.time_range.end_us, MINUTE_US))
            ):
                renamed[replica_id] = replace(replica, deployment=name)
        return batch.reassign(renamed, {}) if renamed else batch

    def _load_deployment(self, replica: Replica, until_us: int) -> str | None:
        with self._database.transaction() as connection:
            return engine_replicas.find_engine_deployment(connection, replica, until_us)

    def file_under_spans(self, replicas: Iterable[Replica]) -> None:
        """Files the engines of these replicas under them, if their spans have just been stored."""
        new = [replica for replica in replicas if replica.id not in self._ids_with_spans]
        diagnosed = [replica for replica in new if replica.is_diagnosed and replica.runs_on_node]
        if diagnosed:
            with self._database.transaction() as connection:
                take_lock(connection, _LOCK_NAME)
                names = {replica.deployment for replica in diagnosed if replica.vantage is Vantage.ENGINE}
                renames.withdraw_renames(connection, [name for name in names if not is_placeholder(name)])
                unplaced = [replica for replica in diagnosed if not replica.node]
                nodes = {replica.node for replica in diagnosed if replica.node}
                nodes |= engine_replicas.load_pod_nodes(connection, unplaced) if unplaced else set()
                _file(connection, nodes, _find_pooled_deployments(unplaced), [])
        if len(self._ids_with_spans) > _MAX_REMEMBERED_REPLICAS:
            self._ids_with_spans.clear()
        self._ids_with_spans.update(replica.id for replica in new)


def _refresh_filings(connection: sa.Connection, engines: Sequence[Series]) -> bool:
    """Updates the times and intervals of engines that are filed. Returns False if any needs filing."""
    stored = engine_replicas.load_filings(connection, [engine.key for engine in engines])
    for engine in engines:
        filing, used_range = stored.get(engine.key, (None, engine.time_range))
        if not filing or filing.engine_id != make_engine_replica(engine.key.node, engine.labels).id:
            return False
        if engine.time_range.clip_to(used_range) != engine.time_range:
            replicas = load_replicas_by_id(connection, {filing.replica_id})
            save_replicas(connection, replicas.values(), engine.time_range)
        interval_ms = _find_interval_ms(engine)
        if not filing.interval_ms / 2 < interval_ms < filing.interval_ms * 1.5:
            engine_replicas.save_interval(connection, engine.key, interval_ms)
    return True


def _find_interval_ms(engine: Series) -> int:
    """Returns the time between two scrapes. Only a missed one makes a sample longer than that."""
    return int(engine.samples.interval_ms.min())


def _file(
    connection: sa.Connection, nodes: set[str], deployments: set[str], arriving: list[Series]
) -> list[Series]:
    """Renames and files the engines on these nodes and in these deployments. Returns `arriving`, renamed."""
    outlines = engine_replicas.load_related_outlines(connection, nodes, deployments)
    if not select_engines(outlines):
        return arriving
    traced = engine_replicas.load_span_lifetimes(connection, select_engines(outlines))
    has_spans = cache(partial(engine_replicas.has_spans, connection))
    new_renames = find_renames(outlines, traced, has_spans, partial(engine_replicas.is_known, connection))
    old_history = load_policy_history(connection) if new_renames else None
    for rename in new_renames:
        renames.add_rename(connection, rename)
    arriving = [rename_series(series, new_renames) for series in arriving]
    nodes = nodes | {outline.key.node for outline in outlines}

    engines = select_engines(engine_replicas.load_related_outlines(connection, nodes, ()))
    span_lifetimes = engine_replicas.load_span_lifetimes(connection, engines)
    if pooled := _find_pooled_deployments(span_lifetimes):
        engines = select_engines(engine_replicas.load_related_outlines(connection, nodes, pooled))
        span_lifetimes = engine_replicas.load_span_lifetimes(connection, engines)
    intervals_ms = {series.key: _find_interval_ms(series) for series in select_engines(arriving)}
    _assign_replicas(connection, engines, span_lifetimes, intervals_ms)
    if old_history:  # An objective follows its deployment to the new name.
        enqueue_new_rules(connection, old_history)
    return arriving


def _find_pooled_deployments(traced: Iterable[Replica]) -> set[str]:
    """Returns the deployments with spans that name no place, and so are an engine's only if it is alone."""
    return {
        replica.deployment
        for replica in traced
        if replica.runs_on_node and not (replica.node or replica.pod or replica.pod_uid)
    }


def _assign_replicas(
    connection: sa.Connection,
    engines: Sequence[SeriesOutline],
    span_lifetimes: Mapping[Replica, TimeRange],
    arriving_intervals_ms: Mapping[SeriesKey, int],
) -> None:
    """Files the series that have just arrived, and files again those that were filed before.

    The others were stored by a release that did not file series, and their time has been analyzed without.
    """
    stored = engine_replicas.load_filings(connection, [engine.key for engine in engines])
    replicas = load_replicas_by_id(connection, {filing.replica_id for filing, _ in stored.values()})
    previous = {key: replicas[filing.replica_id] for key, (filing, _) in stored.items()}
    intervals_ms = {key: filing.interval_ms for key, (filing, _) in stored.items()} | dict(
        arriving_intervals_ms
    )
    series_by_engine: dict[Replica, list[SeriesOutline]] = {}
    for outline in engines:
        series_by_engine.setdefault(outline.describe_engine(), []).append(outline)

    filings = {}
    moves = []
    for described, matches in match_engine_replicas(series_by_engine, span_lifetimes).items():
        outlines = series_by_engine[described]
        engine = make_engine_replica(outlines[0].key.node, outlines[0].labels)
        traced = [replica for replica in matches if _may_take_over(replica, described)]
        untraced = _choose_untraced_replica(engine, outlines, previous, span_lifetimes)
        for outline in outlines:
            if outline.key not in intervals_ms:
                continue
            begun = [
                replica for replica in traced if span_lifetimes[replica].start_us < outline.time_range.end_us
            ]
            chosen = (begun[-1:] or traced or [untraced])[0]
            old = previous.get(outline.key)
            if outline.key in arriving_intervals_ms or not old or old.id != chosen.id:
                [chosen] = save_replicas(connection, [chosen], outline.time_range)
            filing = Filing(chosen.id, engine.id, intervals_ms[outline.key])
            if not old or filing != stored[outline.key][0]:
                filings[outline.key] = filing
            if old and old.id != chosen.id:
                moves.append((outline, old, chosen))
    engine_replicas.save_filings(connection, filings)

    merged_ids = set()
    for outline, old, new in moves:
        # The roll-ups of the engine's metrics are stored by replica.
        count_queue.enqueue(connection, "node", [(outline.key.node, outline.time_range)])
        if old.id not in merged_ids and _is_replaced_by(connection, old, new, outline):
            first_span_us = span_lifetimes[new].start_us if new in span_lifetimes else None
            merge_replica(connection, old, new, first_span_us)
            merged_ids.add(old.id)


def _may_take_over(traced: Replica, engine: Replica) -> bool:
    """Whether a replica with spans is the engine itself, and not a view of it or a replica beside it."""
    if traced.vantage is not Vantage.ENGINE:
        return False
    has_other_name = bool(traced.name and engine.name and traced.name != engine.name)
    return not has_other_name or traced.matches_pod_labels(engine.to_series_labels())


def _choose_untraced_replica(
    engine: Replica,
    outlines: Sequence[SeriesOutline],
    previous: Mapping[SeriesKey, Replica],
    traced: Collection[Replica],
) -> Replica:
    """Returns the replica for an engine that has no spans. One that it has keeps its id, and its alerts."""
    for outline in outlines:
        old = previous.get(outline.key)
        if old and old == engine:
            return old
        # An agent that is installed later has another name for the replica, and knows it by its pod.
        is_known_by_pod = is_from_prometheus(outline) and engine.pod and old not in traced
        if old and is_known_by_pod and replace(old, name=engine.name) == engine:
            return old
    return engine


def _is_replaced_by(connection: sa.Connection, old: Replica, new: Replica, outline: SeriesOutline) -> bool:
    """Whether the old replica was only another name for the one under which its series is now filed."""
    if old.is_overflow or new.is_overflow or engine_replicas.is_in_use(connection, old.id):
        return False
    # A series whose deployment changes for any other reason is a new engine at the old one's address.
    return old.deployment in (new.deployment, derive_name(outline)) or engine_replicas.has_spans(
        connection, new.deployment
    )
