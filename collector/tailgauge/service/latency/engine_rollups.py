"""Keeps a node's engine roll-ups up to date with its stored samples, and with the spans that cover them.

`service.slo.counter` calls this whenever either has changed. A change of spans can move the minutes around it
between spans and metrics too, and those are divided anew from their stored roll-ups.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import sqlalchemy as sa

from tailgauge.analysis.latency.engine_minutes import sum_engines_by_minute
from tailgauge.analysis.latency.span_coverage import (
    REACH_US,
    FinishedMinutes,
    SpanMinutes,
    compute_span_coverage,
    match_spans_to_engines,
)
from tailgauge.model.latency.engine_rollups import EngineRollup, add_engine_rollups
from tailgauge.model.names import make_stable_id
from tailgauge.model.retention import DataKind
from tailgauge.model.telemetry.replicas import Replica, make_engine_replica
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import MINUTE_US, TimeRange, merge_ranges, subtract_ranges
from tailgauge.store.db import tables
from tailgauge.store.db.database import Database
from tailgauge.store.latency import engine_rollups
from tailgauge.store.latency.engine_rollups import MinuteState
from tailgauge.store.retention.expiry import load_expired_ranges
from tailgauge.store.telemetry.dimensions import load_replicas_by_id
from tailgauge.store.telemetry.engine_replicas import find_engine_replica, load_engine_replicas
from tailgauge.store.telemetry.name_limits import save_replicas
from tailgauge.store.telemetry.samples import load_replica_series_labels

_MinuteKey = tuple[int, str | None, int]  # A replica's id, its model and the minute's start.


def ensure_engine_partitions(database: Database, time_range: TimeRange) -> None:
    """Creates the partitions for a range within one hour. Call it before the transaction begins."""
    for table in (tables.engine_rollups_minute, tables.engine_rollups_hour):
        database.ensure_partitions(table, [time_range.start_us])


def update_engine_rollups(
    connection: sa.Connection,
    node: str,
    time_range: TimeRange,
    node_series: Sequence[Series],
    replicas: Mapping[int, Replica],
) -> None:
    """Recomputes the roll-ups of some whole minutes. Those whose samples have expired keep their counts.

    `node_series` must reach a minute beyond both ends of the range. `replicas` are all that have spans.
    """
    expired = load_expired_ranges(connection, DataKind.SAMPLES, time_range, [make_stable_id(node)])
    retained = subtract_ranges(time_range, expired)
    stored = engine_rollups.load_minute_states(connection, node, time_range.widen(2 * REACH_US))
    fresh = _sum_samples(connection, node, retained, node_series)
    if not stored and not fresh:
        return
    kept = [state for state in stored if not _is_in_any(state.start_unix_us, retained)]
    all_states = [*kept, *(state for _, state in fresh)]
    states = {state[:3]: state for state in _divide_minutes(connection, all_states, replicas, time_range)}

    reach = time_range.widen(REACH_US)
    moved_starts_us = {state.start_unix_us for state in kept if state != states[state[:3]]}
    moved = merge_ranges(
        (TimeRange(start, start + MINUTE_US) for start in moved_starts_us if _is_in_any(start, [reach])), 0
    )
    rollups = [rollup for rollup, _ in fresh]
    for moved_range in moved:
        rollups += engine_rollups.load_whole_minutes(connection, node, moved_range)
    minutes = [(rollup, states[_get_key(rollup)]) for rollup in rollups]
    engine_rollups.replace_minutes(connection, node, [*retained, *moved], minutes)


def load_nodes_behind(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> set[str]:
    """Returns the nodes of the engines whose requests a replica's spans may report."""
    if replica.is_stamped and replica.node:
        return {replica.node}
    engines = _load_engines(connection, replica, time_range)
    matches = match_spans_to_engines([replica], engines)
    return {engine.node for engine, span_replicas in matches.items() if span_replicas and engine.node}


def _sum_samples(
    connection: sa.Connection, node: str, ranges: Sequence[TimeRange], node_series: Sequence[Series]
) -> list[tuple[EngineRollup, MinuteState]]:
    """Returns a whole roll-up for each engine and minute in the ranges, under its filed replica's id."""
    engines = sum_engines_by_minute(node_series)
    if not engines:
        return []
    filed_replicas = load_engine_replicas(connection, node)
    filed_by_engine = {
        make_engine_replica(node, series.labels): filed
        for series in sorted(node_series, key=lambda series: (series.time_range, series.key.id))
        if series.key.scope == "engine" and (filed := find_engine_replica(series, filed_replicas))
    }
    parts: dict[_MinuteKey, list[tuple[EngineRollup, float]]] = {}
    for engine in engines:
        is_selected = np.array([_is_in_any(start, ranges) for start in engine.finished.starts_us.tolist()])
        if not is_selected.any():
            continue
        replica = filed_by_engine.get(engine.replica)
        if not replica:  # Its series were stored by a release that did not file them.
            [replica] = save_replicas(connection, [engine.replica], ranges[0])
        rollups = replace(engine, replica=replica).sum_minutes(is_selected, MINUTE_US)
        for rollup, earlier in zip(
            rollups, engine.finished.earlier_requests[is_selected].tolist(), strict=True
        ):
            parts.setdefault(_get_key(rollup), []).append((rollup, earlier))
    minutes = []
    for key, group in parts.items():
        whole = add_engine_rollups([rollup for rollup, _ in group])
        minutes.append(
            (
                whole,
                MinuteState(
                    *key, whole.finished_requests, whole.output_tokens, sum(earlier for _, earlier in group)
                ),
            )
        )
    return minutes


def _divide_minutes(
    connection: sa.Connection,
    states: Sequence[MinuteState],
    replicas: Mapping[int, Replica],
    time_range: TimeRange,
) -> Iterator[MinuteState]:
    """Yields each state with the division that the stored spans call for."""
    states_by_engine: dict[tuple[int, str | None], list[MinuteState]] = {}
    for state in sorted(states, key=lambda state: state.start_unix_us):
        states_by_engine.setdefault((state.replica_id, state.model), []).append(state)
    engines = load_replicas_by_id(connection, {replica_id for replica_id, _ in states_by_engine})
    spans_by_engine = _load_spans(
        connection, list(engines.values()), replicas, time_range.widen(2 * REACH_US)
    )
    for (replica_id, _), engine_states in states_by_engine.items():
        _, _, starts_us, requests, tokens, earlier_requests, _, _ = zip(*engine_states, strict=True)
        finished = FinishedMinutes(
            np.array(starts_us), *np.array([requests, earlier_requests, tokens], float)
        )
        coverage = compute_span_coverage(finished, spans_by_engine.get(replica_id, {}))
        for state, ratio, gap_ratio in zip(engine_states, *coverage, strict=True):
            yield state._replace(untraced_ratio=float(ratio), untraced_gap_ratio=float(gap_ratio))


def _load_spans(
    connection: sa.Connection,
    engines: Sequence[Replica],
    replicas: Mapping[int, Replica],
    time_range: TimeRange,
) -> dict[int, dict[Replica, SpanMinutes]]:
    """Loads the minutes of the spans that may report each engine's requests, by the engine's id."""
    deployments = {engine.deployment for engine in engines}
    nodes = {engine.node for engine in engines}
    pods = {engine.pod for engine in engines if engine.pod}
    candidates = {
        replica_id: replica
        for replica_id, replica in {**replicas, **{engine.id: engine for engine in engines}}.items()
        if replica.deployment in deployments or replica.pod in pods
        if not (replica.is_stamped and replica.node) or replica.node in nodes or replica.pod in pods
    }
    spans = {
        candidates[replica_id]: SpanMinutes(*map(np.array, zip(*rows, strict=True)))
        for replica_id, rows in engine_rollups.load_span_minutes(connection, candidates, time_range).items()
    }
    # Spans that passed no agent may turn out to be those of an engine on another node.
    all_engines = set(engines)
    for replica in {replica.deployment: replica for replica in spans if not replica.is_stamped}.values():
        all_engines |= _load_engines(connection, Replica(replica.deployment), time_range)
    matches = match_spans_to_engines(spans, all_engines)
    return {engine.id: {replica: spans[replica] for replica in matches[engine]} for engine in engines}


def _load_engines(connection: sa.Connection, replica: Replica, time_range: TimeRange) -> set[Replica]:
    """Loads the replicas that the engines' series make in a replica's deployment and pod."""
    return {
        make_engine_replica(node, labels)
        for node, labels in load_replica_series_labels(connection, replica, time_range)
        if "kind" in labels and "deployment" in labels
    }


def _get_key(rollup: EngineRollup) -> _MinuteKey:
    return rollup.replica_id, rollup.model, rollup.start_unix_us


def _is_in_any(time_us: int, ranges: Sequence[TimeRange]) -> bool:
    return any(part.start_us <= time_us < part.end_us for part in ranges)
