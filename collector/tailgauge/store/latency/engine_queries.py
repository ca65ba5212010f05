"""Reads the engine roll-ups of a time range: whole hours where they fit, and minutes at the ends."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from tailgauge.model.latency.engine_rollups import COUNT_FIELDS, EngineRollup
from tailgauge.model.names import make_stable_id
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.db.bulk import fetch_aggregates
from tailgauge.store.latency.engine_rollups import build_rollup
from tailgauge.store.telemetry.rollups import ReplicaActivity


def load_engine_rollups(
    connection: sa.Connection,
    replicas: Collection[Replica],
    time_range: TimeRange,
    step_us: int | None = None,
    pool_replicas: bool = False,
    with_traced_gaps: bool = False,
    with_histograms: bool = True,
) -> list[EngineRollup]:
    """Loads a roll-up for each replica, pod, model and time step, with the traced ones apart.

    A step of None covers the whole range. With `pool_replicas`, those of a deployment are added up under one
    of their ids. A traced roll-up has no histograms but its token gaps, and those only `with_traced_gaps`.
    """
    if not replicas:
        return []
    rows = _select_rows(time_range, step_us or HOUR_US)
    columns = rows.c
    group_by: list[Any] = [columns.is_traced, columns.model]
    group_by += [tables.replicas.c.deployment] if pool_replicas else [columns.replica_id, columns.pod_uid]
    start_time: Any = sa.func.min(columns.start_time)
    if step_us:
        start_time = sql.floor_time(columns.start_time, step_us)
        group_by.append(start_time)

    def is_needed(metric: LatencyMetric) -> sa.ColumnElement[bool]:
        if not with_histograms:
            return sa.false()
        return sa.true() if with_traced_gaps and metric is LatencyMetric.TOKEN_GAP else ~columns.is_traced

    query = sa.select(
        sa.func.min(columns.replica_id),
        sql.to_unix_us(start_time),
        columns.is_traced,
        sa.func.max(columns.kind),
        columns.model,
        sql.to_unix_us(sa.func.min(columns.first_end_time)),
        sql.to_unix_us(sa.func.max(columns.last_end_time)),
        sa.func.sum(columns.sampled_seconds),
        sql.to_unix_us(sa.func.max(columns.last_traffic_time)),
        *(sql.sum_as_bigint(columns[name]) for name in COUNT_FIELDS),
        sa.func.max(columns.pod_uid),
        *(
            sql.concatenate_bytes(sa.case((is_needed(metric), columns[f"{metric}_buckets"]), else_=b""))
            for metric in LatencyMetric
        ),
        *(
            sa.func.sum(sa.case((is_needed(metric), columns[f"{metric}_sum_seconds"]), else_=0.0))
            for metric in LatencyMetric
        ),
    ).where(sql.is_among(columns.replica_id, [replica.id for replica in replicas]))
    if pool_replicas:
        query = query.join_from(rows, tables.replicas, tables.replicas.c.replica_id == columns.replica_id)
    if all(replica.node for replica in replicas):  # Naming the nodes lets Postgres use the primary key.
        node_ids = {make_stable_id(replica.node) for replica in replicas}
        query = query.where(sql.is_among(columns.node_id, list(node_ids)))
    return list(map(build_rollup, fetch_aggregates(connection, query.group_by(*group_by))))


def load_engine_activity(connection: sa.Connection, time_range: TimeRange) -> dict[int, ReplicaActivity]:
    """Loads each replica whose engine was read in the whole hours that the range touches, by its id.

    It gives the requests that have no spans, and the time of the first and of the last sample.
    """
    columns = tables.engine_rollups_hour.c
    requests = columns.finished_requests + sa.func.coalesce(columns.refused_requests, 0)
    query = (
        sa.select(
            columns.replica_id,
            sql.sum_as_bigint(sa.case((columns.is_traced, 0), else_=requests)),
            sa.func.min(columns.first_end_time),
            sa.func.max(columns.last_end_time),
        )
        .where(sql.is_within(columns.start_time, time_range.align_outward(HOUR_US)))
        .group_by(columns.replica_id)
    )
    return {replica_id: ReplicaActivity(*values) for replica_id, *values in connection.execute(query)}


def load_untraced_periods(connection: sa.Connection) -> dict[int, tuple[int, int | None]]:
    """Loads, by replica, when its metrics first counted in place of spans, and when they last had traffic."""
    columns = tables.engine_rollups_hour.c
    first_time = sa.func.min(columns.first_end_time)
    query = (
        sa.select(
            columns.replica_id,
            sa.func.coalesce(first_time.filter(columns.last_traffic_time.is_not(None)), first_time),
            sa.func.max(columns.last_traffic_time),
        )
        .where(~columns.is_traced)
        .group_by(columns.replica_id)
    )
    return {replica_id: (first_us, last_us) for replica_id, first_us, last_us in connection.execute(query)}


def _select_rows(time_range: TimeRange, step_us: int) -> sa.Subquery:
    """Selects rows that cover the range once, none of which crosses a boundary between steps.

    A minute cannot be divided, so one that the range cuts counts if the middle of its samples lies inside.
    """
    minutes = time_range.align_outward(MINUTE_US)
    hours = time_range.align_inward(HOUR_US)
    pieces = [(tables.engine_rollups_minute, minutes)]
    if hours.length_us and step_us % HOUR_US == 0:
        pieces = [(tables.engine_rollups_minute, end) for end in minutes.split_around(hours) if end.length_us]
        pieces.append((tables.engine_rollups_hour, hours))
    rows = sql.union_time_ranges(pieces, ["node_id", *tables.ENGINE_ROLLUP_COLUMNS])
    twice_middle_us = sql.to_unix_us(rows.c.first_end_time) + sql.to_unix_us(rows.c.last_end_time)
    is_inside = sql.is_within(rows.c.start_time, time_range.align_inward(MINUTE_US)) | (
        (twice_middle_us > 2 * time_range.start_us) & (twice_middle_us <= 2 * time_range.end_us)
    )
    return sa.select(rows).where(is_inside).subquery()
