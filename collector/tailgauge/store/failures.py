"""Reads which requests failed, and how."""

import sqlalchemy as sa

from tailgauge.model.failures import OutcomeCount, RecentRequest
from tailgauge.model.requests import SUCCESSES, Outcome
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.store import tables
from tailgauge.store.pieces import pieced_together

_COHORTS = tables.cohorts


def load_latest_requests(
    connection: sa.Connection, replica_id: int, time_range: Range, limit: int
) -> list[RecentRequest]:
    """Returns a replica's latest successes and errors, the newest first."""
    requests = tables.requests
    query = (
        sa.select(tables.unix_us(requests.c.end_time), _COHORTS.c.failure)
        .join_from(requests, _COHORTS, _COHORTS.c.cohort_id == requests.c.cohort_id)
        .where(requests.c.replica_id == replica_id, tables.within(requests.c.end_time, time_range))
        .where(_COHORTS.c.outcome.in_(SUCCESSES) | _COHORTS.c.failure.is_not(None))
        .order_by(requests.c.end_time.desc())
    )
    return [RecentRequest(*row) for row in connection.execute(query.limit(limit))]


def count_outcomes(
    connection: sa.Connection, replica_ids: list[int], time_range: Range
) -> list[OutcomeCount]:
    """Counts requests by how they ended, over the whole minutes that the range touches."""
    minutes = time_range.outer(MINUTE_US)
    rows = pieced_together(
        [(tables.ROLLUPS[MINUTE_US], minutes), (tables.rollups_pending, minutes)],
        ["replica_id", "cohort_id", "requests"],
    )
    keys = (rows.c.replica_id, _COHORTS.c.model, _COHORTS.c.tenant, _COHORTS.c.outcome, _COHORTS.c.failure)
    query = (
        sa.select(*keys, tables.total(rows.c.requests))
        .join_from(rows, _COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)
        .where(tables.among(rows.c.replica_id, replica_ids))
        .group_by(*keys)
    )
    return [
        OutcomeCount(replica_id, model, tenant, Outcome(outcome), failure, requests)
        for replica_id, model, tenant, outcome, failure, requests in connection.execute(query)
    ]
