"""Reads when deployments were heard from, and when their requests named a tenant."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sqlalchemy as sa

from tailgauge.model.activity import (
    ENGINE_COUNTS,
    ENGINE_FIELDS,
    NO_ACTIVITY,
    SPAN_COUNTS,
    TENANT_COUNTS,
    Activity,
    Rows,
)
from tailgauge.model.requests import SUCCESSES, Vantage, Viewpoint, source_family
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE, Range
from tailgauge.store import tables
from tailgauge.store.pieces import pieced_together

_REPLICAS, _COHORTS = tables.replicas, tables.cohorts
_VIEW = (_REPLICAS.c.deployment, _REPLICAS.c.vantage, sa.func.coalesce(_REPLICAS.c.view, _REPLICAS.c.source))
_METERS = {MINUTE_US: tables.meters_minute, HOUR_US: tables.meters_hour}


def load_activity_counts(
    connection: sa.Connection, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
) -> dict[str, Activity]:
    """Reads the deployments' spans and engine counts by minute or hour. The ranges are in order."""
    spans: dict[str, dict[Viewpoint, Rows]] = defaultdict(dict)
    succeeded = _COHORTS.c.outcome.in_(SUCCESSES)
    counts = _load_counts(connection, tables.TOTALS[step_us], ranges, deployments, ~succeeded, SPAN_COUNTS)
    for (deployment, view), rows in counts.items():
        spans[deployment][view] = rows
    engines = _load_engine_counts(connection, ranges, step_us, deployments)
    return {name: Activity(spans[name], engines.get(name, NO_ACTIVITY.engines)) for name in deployments}


def load_tenant_counts(
    connection: sa.Connection, time_range: Range, step_us: int, deployments: Collection[str]
) -> dict[tuple[str, Viewpoint], Rows]:
    """Reads each view's requests with and without a tenant, by minute or hour."""
    has_tenant = _COHORTS.c.tenant.is_not(None)
    return _load_counts(
        connection, tables.ROLLUPS[step_us], [time_range], deployments, has_tenant, TENANT_COUNTS
    )


def load_lifetimes(connection: sa.Connection) -> dict[tuple[str, Viewpoint], Range]:
    """Reads each view's time from its first span on record to its last."""
    pieces = [(tables.TOTALS[max(tables.TOTALS)], PLAUSIBLE), (tables.rollups_pending, PLAUSIBLE)]
    rows = pieced_together(pieces, ["replica_id", "first_end_time", "last_end_time"])
    query = sa.select(
        *_VIEW, sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time)
    ).join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
    lifetimes: dict[tuple[str, Viewpoint], Range] = {}
    for *view, first_us, last_us in connection.execute(query.group_by(*_VIEW)):
        known = lifetimes.get(key := _view_key(*view), Range(first_us, last_us + 1))
        lifetimes[key] = Range(min(known.start_us, first_us), max(known.end_us, last_us + 1))
    return lifetimes


def load_first_requests(connection: sa.Connection, time_range: Range, label: str) -> dict[str | None, int]:
    """Reads when each deployment's, model's or tenant's first request ended, in the range's whole hours."""
    hours = time_range.outer(HOUR_US)
    rows = pieced_together(
        [(tables.rollups_hour, hours), (tables.rollups_pending, hours)],
        ["replica_id", "cohort_id", "first_end_time"],
    )
    name = (_REPLICAS if label == "deployment" else _COHORTS).c[label]
    query = _with_names(sa.select(name, sa.func.min(rows.c.first_end_time)), rows).group_by(name)
    return {row[0]: row[1] for row in connection.execute(query)}


def _load_counts(
    connection: sa.Connection,
    table: sa.Table,
    ranges: Sequence[Range],
    deployments: Collection[str],
    flag: sa.ColumnElement[bool],
    dtype: np.dtype[Any],
) -> dict[tuple[str, Viewpoint], Rows]:
    whole = Range(ranges[0].start_us, ranges[-1].end_us)
    rows = pieced_together(
        [(table, whole), (tables.rollups_pending, whole)],
        ["replica_id", "cohort_id", "start_time", "requests"],
    )
    own = sa.select(_REPLICAS.c.replica_id).where(_REPLICAS.c.deployment.in_(deployments))
    packed = _packed(rows.c.start_time, sa.func.int8send(rows.c.requests), sa.func.boolsend(flag))
    query = _with_names(sa.select(*_VIEW, packed), rows).where(
        tables.among(rows.c.replica_id, list(connection.scalars(own))),
        _within_any(rows.c.start_time, ranges),
        # The legs of a request count once they are joined. An engine's token gaps belong to no request.
        _REPLICAS.c.role.is_(None) | (rows.c.requests == 0),
    )
    parts: dict[tuple[str, Viewpoint], bytes] = defaultdict(bytes)
    for *view, content in connection.execute(query.group_by(*_VIEW)):
        parts[_view_key(*view)] += content
    return {key: _unpacked(content, dtype) for key, content in parts.items()}


def _load_engine_counts(
    connection: sa.Connection, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
) -> dict[str, Rows]:
    hours, meters = tables.meters_hour.c, _METERS[step_us].c
    whole = Range(ranges[0].start_us, ranges[-1].end_us).outer(HOUR_US)
    # Naming the nodes lets Postgres use the primary key.
    nodes = sa.select(hours.node_id).where(
        hours.deployment.in_(deployments), tables.within(hours.start_time, whole)
    )
    if not (node_ids := list(connection.scalars(nodes.distinct()))):
        return {}
    packed = _packed(meters.start_time, *(sa.func.float8send(meters[name]) for name in ENGINE_FIELDS))
    query = sa.select(meters.deployment, packed).where(
        tables.among(meters.node_id, node_ids),
        meters.deployment.in_(deployments),
        _within_any(meters.start_time, ranges),
    )
    return {
        name: _unpacked(content, ENGINE_COUNTS)
        for name, content in connection.execute(query.group_by(meters.deployment))
    }


def _with_names(query: sa.Select[*tuple[Any, ...]], rows: sa.Subquery) -> sa.Select[*tuple[Any, ...]]:
    return query.join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id).join(
        _COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id
    )


def _within_any(column: sa.ColumnElement[int], ranges: Sequence[Range]) -> sa.ColumnElement[bool]:
    return sa.or_(*(tables.within(column, time_range) for time_range in ranges))


def _view_key(deployment: str, vantage: Vantage, source: str | None) -> tuple[str, Viewpoint]:
    return deployment, Viewpoint(vantage, source_family(source))


def _packed(start_time: sa.ColumnElement[int], *fields: Any) -> sa.ColumnElement[bytes]:
    """A group's rows as one string of bytes, which is ten times as fast to fetch."""
    start: Any = sa.func.timestamptz_send(start_time)
    return tables.joined_bytes(reduce(lambda row, field: row.op("||")(field), fields, start))


def _unpacked(content: bytes, dtype: np.dtype[Any]) -> Rows:
    rows = np.frombuffer(content, dtype).copy()
    rows["start_us"] += tables.POSTGRES_EPOCH_US
    return rows
