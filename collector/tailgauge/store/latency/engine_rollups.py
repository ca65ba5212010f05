"""Writes one node's engine roll-ups by minute, and keeps those by hour equal to their sums.

Rows are always replaced and never added to, so writing the same minutes again changes nothing. The caller
must hold the node's lock for counting.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.latency.engine_rollups import (
    COUNT_FIELDS,
    EngineRollup,
    add_engine_rollups,
    merge_engine_rollups,
)
from tailgauge.model.names import make_stable_id
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange
from tailgauge.store.db import sql, tables

_MINUTES = tables.engine_rollups_minute
_HOURS = tables.engine_rollups_hour


class MinuteState(NamedTuple):
    """What decides how an engine's minute is divided between spans and metrics, and how it was divided."""

    replica_id: int
    model: str | None
    start_unix_us: int
    finished_requests: int
    output_tokens: int
    earlier_requests: float
    untraced_ratio: float = 1
    untraced_gap_ratio: float = 1


def load_minute_states(connection: sa.Connection, node: str, time_range: TimeRange) -> list[MinuteState]:
    """Loads the state of each of a node's minutes, without its histograms."""
    columns = _MINUTES.c
    shared = columns[tuple(tables.ENGINE_MINUTE_COLUMNS)]  # By a minute's two rows.
    query = (
        sa.select(
            columns.replica_id,
            sa.func.nullif(columns.model, ""),
            sql.to_unix_us(columns.start_time),
            sql.sum_as_bigint(columns.finished_requests),
            sql.sum_as_bigint(columns.output_tokens),
            *shared,
        )
        .where(_is_selected(_MINUTES, node, time_range))
        .group_by(columns.replica_id, columns.model, columns.start_time, *shared)
    )
    return list(map(MinuteState._make, connection.execute(query)))


def load_whole_minutes(connection: sa.Connection, node: str, time_range: TimeRange) -> list[EngineRollup]:
    """Loads a roll-up for each engine and minute, with its traced and untraced parts added up."""
    parts: dict[tuple[int, str | None, int], list[EngineRollup]] = {}
    for rollup in _load_minutes(connection, node, time_range):
        parts.setdefault((rollup.replica_id, rollup.model, rollup.start_unix_us), []).append(rollup)
    return [add_engine_rollups(group) for group in parts.values()]


def replace_minutes(
    connection: sa.Connection,
    node: str,
    ranges: Sequence[TimeRange],
    minutes: Iterable[tuple[EngineRollup, MinuteState]],
) -> None:
    """Replaces all of a node's minutes in some ranges with whole roll-ups, divided as their states say."""
    rows = [
        _to_row(node, part) | {name: getattr(state, name) for name in tables.ENGINE_MINUTE_COLUMNS}
        for rollup, state in minutes
        for part in rollup.split(state.untraced_ratio, state.untraced_gap_ratio)
    ]
    _replace_rows(connection, _MINUTES, node, ranges, rows)
    hour_starts_us = {
        start_us for part in ranges for start_us in range(*part.align_outward(HOUR_US), HOUR_US)
    }
    for start_us in sorted(hour_starts_us):
        hour = TimeRange(start_us, start_us + HOUR_US)
        sums = merge_engine_rollups(_load_minutes(connection, node, hour), HOUR_US)
        _replace_rows(connection, _HOURS, node, [hour], [_to_row(node, rollup) for rollup in sums])


def load_span_minutes(
    connection: sa.Connection, replica_ids: Collection[int], time_range: TimeRange
) -> dict[int, list[tuple[int, int, int]]]:
    """Returns, by replica, the start of each minute with spans, its requests, and its gap spans' tokens.

    It counts only what an engine would have counted too. Outside an engine, that is the successes.
    """
    pieces = [(tables.TOTALS_BY_STEP[MINUTE_US], time_range), (tables.rollups_pending, time_range)]
    rows = sql.union_time_ranges(pieces, ["replica_id", "cohort_id", "start_time", "requests", "gap_tokens"])
    cohorts = tables.cohorts.c
    reached_engine = (cohorts.vantage == Vantage.ENGINE) | cohorts.outcome.in_(SUCCESS_OUTCOMES)
    gap_span_tokens = sa.case((rows.c.requests == 0, rows.c.gap_tokens), else_=0)
    query = (
        sa.select(rows.c.replica_id, sql.to_unix_us(rows.c.start_time), rows.c.requests, gap_span_tokens)
        .join_from(rows, tables.cohorts, cohorts.cohort_id == rows.c.cohort_id)
        .where(sql.is_among(rows.c.replica_id, list(replica_ids)), reached_engine)
    )
    minutes_by_replica: dict[int, list[tuple[int, int, int]]] = {}
    for replica_id, start_us, requests, gap_tokens in connection.execute(query):
        minutes_by_replica.setdefault(replica_id, []).append((start_us, requests, gap_tokens))
    return minutes_by_replica


def build_rollup(values: Sequence[Any]) -> EngineRollup:
    """Builds a roll-up from values in the order of `tables.ENGINE_ROLLUP_COLUMNS`."""
    metric_count = len(LatencyMetric)
    plain = values[: -2 * metric_count]
    histograms = map(BucketHistogram, values[-2 * metric_count : -metric_count], values[-metric_count:])
    rollup = EngineRollup._make([*plain, *histograms])
    return rollup._replace(model=rollup.model or None, last_traffic_unix_us=rollup.last_traffic_unix_us or 0)


def _load_minutes(connection: sa.Connection, node: str, time_range: TimeRange) -> list[EngineRollup]:
    query = sa.select(*_MINUTES.c[tuple(tables.ENGINE_ROLLUP_COLUMNS)]).where(
        _is_selected(_MINUTES, node, time_range)
    )
    return list(map(build_rollup, connection.execute(query.order_by(*_MINUTES.primary_key))))


def _to_row(node: str, rollup: EngineRollup) -> dict[str, Any]:
    row = {
        "node_id": make_stable_id(node),
        "start_time": rollup.start_unix_us,
        "model": rollup.model or "",  # A key cannot be null.
        "first_end_time": rollup.first_end_unix_us,
        "last_end_time": rollup.last_end_unix_us,
        "last_traffic_time": rollup.last_traffic_unix_us or None,
    }
    for name in ("replica_id", "is_traced", "kind", "pod_uid", "sampled_seconds", *COUNT_FIELDS):
        row[name] = getattr(rollup, name)
    for metric in LatencyMetric:
        row[f"{metric}_buckets"], row[f"{metric}_sum_seconds"] = rollup.get_histogram(metric)
    return row


def _replace_rows(
    connection: sa.Connection,
    table: sa.Table,
    node: str,
    ranges: Sequence[TimeRange],
    rows: list[dict[str, Any]],
) -> None:
    for time_range in ranges:
        connection.execute(sa.delete(table).where(_is_selected(table, node, time_range)))
    if rows:
        connection.execute(sa.insert(table), rows)


def _is_selected(table: sa.Table, node: str, time_range: TimeRange) -> sa.ColumnElement[bool]:
    return (table.c.node_id == make_stable_id(node)) & sql.is_within(table.c.start_time, time_range)
