"""Reads when deployments sent spans, when agents read their engines, and when requests named a tenant.

`analysis.slo.missing` uses this to find unmonitored time. Every query also reads the pending roll-ups, so
that the newest spans are included.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from tailgauge.model.slo.activity import (
    ENGINE_COUNTS_DTYPE,
    ENGINE_USAGE_FIELDS,
    NO_ACTIVITY,
    SPAN_COUNTS_DTYPE,
    TENANT_COUNTS_DTYPE,
    UNTRACED_COUNTS_DTYPE,
    CountRows,
    DeploymentActivity,
)
from tailgauge.model.telemetry.replicas import Vantage, Viewpoint, get_source_family
from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.latency.engine_queries import load_engine_activity
from tailgauge.store.slo.packed_rows import pack_rows, unpack_rows
from tailgauge.store.telemetry.rollups import load_activity

_REPLICAS = tables.replicas
_COHORTS = tables.cohorts
# The columns that identify one view of one deployment. They are the arguments of `_build_view_key`.
_VIEW_COLUMNS = (
    _REPLICAS.c.deployment,
    _REPLICAS.c.vantage,
    sa.func.coalesce(_REPLICAS.c.view, _REPLICAS.c.source),
)
_USAGE_TABLES_BY_STEP = {MINUTE_US: tables.meters_minute, HOUR_US: tables.meters_hour}
_ENGINE_ROLLUPS_BY_STEP = {MINUTE_US: tables.engine_rollups_minute, HOUR_US: tables.engine_rollups_hour}


def load_deployment_activity(
    connection: sa.Connection, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
) -> dict[str, DeploymentActivity]:
    """Loads the deployments' span and engine counts by minute or by hour. The ranges must be in order."""
    is_failure = ~_COHORTS.c.outcome.in_(SUCCESS_OUTCOMES)
    table = tables.TOTALS_BY_STEP[step_us]
    span_counts = _load_request_counts(connection, table, ranges, deployments, is_failure, SPAN_COUNTS_DTYPE)
    spans: dict[str, dict[Viewpoint, CountRows]] = defaultdict(dict)
    for (deployment, view), rows in span_counts.items():
        spans[deployment][view] = rows
    engines = _load_engine_counts(connection, ranges, step_us, deployments)
    untraced = _load_untraced_counts(connection, ranges, step_us, deployments)
    return {
        deployment: DeploymentActivity(
            spans[deployment],
            engines.get(deployment, NO_ACTIVITY.engines),
            untraced.get(deployment, NO_ACTIVITY.untraced),
        )
        for deployment in deployments
    }


def load_tenant_counts(
    connection: sa.Connection, time_range: TimeRange, step_us: int, deployments: Collection[str]
) -> dict[tuple[str, Viewpoint], CountRows]:
    """Loads each view's requests with and without a tenant, by minute or by hour."""
    has_tenant = _COHORTS.c.tenant.is_not(None)
    table = tables.ROLLUPS_BY_STEP[step_us]
    return _load_request_counts(connection, table, [time_range], deployments, has_tenant, TENANT_COUNTS_DTYPE)


def load_first_traffic_times(connection: sa.Connection, time_range: TimeRange) -> dict[int, int]:
    """Loads about when each replica first had a request in the range, by its spans or by its metrics."""
    first_times_us = {
        replica_id: spans.first_end_unix_us
        for replica_id, spans in load_activity(connection, time_range).items()
    }
    for replica_id, engine in load_engine_activity(connection, time_range).items():
        if engine.requests:
            first_us = engine.first_end_unix_us - 1  # A sample covers the time before it.
            first_times_us[replica_id] = min(first_us, first_times_us.get(replica_id, first_us))
    return first_times_us


def load_lifetimes(connection: sa.Connection) -> dict[tuple[str, Viewpoint], TimeRange]:
    """Loads the time from the first stored span to the last, by deployment and view."""
    coarsest_totals = tables.TOTALS_BY_STEP[max(tables.TOTALS_BY_STEP)]
    rows = sql.union_time_ranges(
        [(coarsest_totals, PLAUSIBLE_TIMES), (tables.rollups_pending, PLAUSIBLE_TIMES)],
        ["replica_id", "first_end_time", "last_end_time"],
    )
    query = (
        sa.select(*_VIEW_COLUMNS, sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time))
        .join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
        .group_by(*_VIEW_COLUMNS)
    )
    lifetimes: dict[tuple[str, Viewpoint], TimeRange] = {}
    for deployment, vantage, source, first_us, last_us in connection.execute(query):
        key = _build_view_key(deployment, vantage, source)
        # Several sources of one family share a key.
        known = lifetimes.get(key, TimeRange(first_us, last_us + 1))
        lifetimes[key] = TimeRange(min(known.start_us, first_us), max(known.end_us, last_us + 1))
    return lifetimes


def load_untraced_lifetimes(connection: sa.Connection) -> dict[str, TimeRange]:
    """Loads the time in which each deployment's engines have reported requests without spans."""
    hours = tables.engine_rollups_hour
    query = (
        sa.select(
            _REPLICAS.c.deployment,
            sa.func.min(hours.c.first_end_time),
            sa.func.max(hours.c.last_traffic_time),
        )
        .join_from(hours, _REPLICAS, _REPLICAS.c.replica_id == hours.c.replica_id)
        .where(~hours.c.is_traced, hours.c.last_traffic_time.is_not(None))
        .group_by(_REPLICAS.c.deployment)
    )
    # A sample covers the time before it.
    return {name: TimeRange(first_us - 1, last_us) for name, first_us, last_us in connection.execute(query)}


def load_first_request_times(
    connection: sa.Connection, time_range: TimeRange, label: str
) -> dict[str | None, int]:
    """Loads when the first request of each "deployment", "model" or "tenant" ended.

    The range is widened to whole hours.
    """
    hours = time_range.align_outward(HOUR_US)
    rows = sql.union_time_ranges(
        [(tables.rollups_hour, hours), (tables.rollups_pending, hours)],
        ["replica_id", "cohort_id", "first_end_time"],
    )
    name_column = (_REPLICAS if label == "deployment" else _COHORTS).c[label]
    query = _join_labels(sa.select(name_column, sa.func.min(rows.c.first_end_time)), rows)
    return {row[0]: row[1] for row in connection.execute(query.group_by(name_column))}


def _load_request_counts(
    connection: sa.Connection,
    table: sa.Table,
    ranges: Sequence[TimeRange],
    deployments: Collection[str],
    flag: sa.ColumnElement[bool],
    dtype: np.dtype[Any],
) -> dict[tuple[str, Viewpoint], CountRows]:
    """Loads rows of (start, requests, flag) from a table of roll-ups, by deployment and view."""
    whole_range = TimeRange(ranges[0].start_us, ranges[-1].end_us)
    rows = sql.union_time_ranges(
        [(table, whole_range), (tables.rollups_pending, whole_range)],
        ["replica_id", "cohort_id", "start_time", "requests"],
    )
    replica_ids = connection.scalars(
        sa.select(_REPLICAS.c.replica_id).where(_REPLICAS.c.deployment.in_(deployments))
    )
    packed = pack_rows(rows.c.start_time, sa.func.int8send(rows.c.requests), sa.func.boolsend(flag))
    query = _join_labels(sa.select(*_VIEW_COLUMNS, packed), rows).where(
        sql.is_among(rows.c.replica_id, list(replica_ids)),
        _is_within_any(rows.c.start_time, ranges),
        # A replica with a role serves one leg of each request, which counts only after the legs are joined.
        # Its token gaps belong to no request, so those rows count as they are.
        _REPLICAS.c.role.is_(None) | (rows.c.requests == 0),
    )
    contents: dict[tuple[str, Viewpoint], bytes] = defaultdict(bytes)
    for deployment, vantage, source, content in connection.execute(query.group_by(*_VIEW_COLUMNS)):
        contents[_build_view_key(deployment, vantage, source)] += content
    return {key: unpack_rows(content, dtype) for key, content in contents.items()}


def _load_engine_counts(
    connection: sa.Connection, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
) -> dict[str, CountRows]:
    """Loads rows of `ENGINE_COUNTS_DTYPE` by deployment, with one for each node and step."""
    # The nodes are looked up first, because naming them lets Postgres use the primary key.
    hourly = tables.meters_hour.c
    hours = TimeRange(ranges[0].start_us, ranges[-1].end_us).align_outward(HOUR_US)
    nodes_query = sa.select(hourly.node_id).where(
        hourly.deployment.in_(deployments), sql.is_within(hourly.start_time, hours)
    )
    node_ids = list(connection.scalars(nodes_query.distinct()))
    if not node_ids:
        return {}

    usage = _USAGE_TABLES_BY_STEP[step_us].c
    packed = pack_rows(usage.start_time, *(sa.func.float8send(usage[name]) for name in ENGINE_USAGE_FIELDS))
    query = sa.select(usage.deployment, packed).where(
        sql.is_among(usage.node_id, node_ids),
        usage.deployment.in_(deployments),
        _is_within_any(usage.start_time, ranges),
    )
    return {
        deployment: unpack_rows(content, ENGINE_COUNTS_DTYPE)
        for deployment, content in connection.execute(query.group_by(usage.deployment))
    }


def _load_untraced_counts(
    connection: sa.Connection, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
) -> dict[str, CountRows]:
    """Loads rows of `UNTRACED_COUNTS_DTYPE` by deployment, with one for each replica and step."""
    rollups = _ENGINE_ROLLUPS_BY_STEP[step_us]
    requests = rollups.c.finished_requests + sa.func.coalesce(rollups.c.refused_requests, 0)
    query = (
        sa.select(_REPLICAS.c.deployment, pack_rows(rollups.c.start_time, sa.func.int8send(requests)))
        .join_from(rollups, _REPLICAS, _REPLICAS.c.replica_id == rollups.c.replica_id)
        .where(
            _REPLICAS.c.deployment.in_(deployments),
            ~rollups.c.is_traced,
            _is_within_any(rollups.c.start_time, ranges),
        )
        .group_by(_REPLICAS.c.deployment)
    )
    return {name: unpack_rows(content, UNTRACED_COUNTS_DTYPE) for name, content in connection.execute(query)}


def _join_labels(query: sa.Select[*tuple[Any, ...]], rows: sa.Subquery) -> sa.Select[*tuple[Any, ...]]:
    """Joins roll-up rows to their replicas and cohorts."""
    with_replicas = query.join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
    return with_replicas.join(_COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)


def _is_within_any(column: sa.ColumnElement[int], ranges: Sequence[TimeRange]) -> sa.ColumnElement[bool]:
    return sa.or_(*(sql.is_within(column, time_range) for time_range in ranges))


def _build_view_key(deployment: str, vantage: Vantage, source: str | None) -> tuple[str, Viewpoint]:
    return deployment, Viewpoint(vantage, get_source_family(source))
