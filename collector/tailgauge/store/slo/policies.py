"""Stores every version of the SLO policy, as JSON, with the time from which it applies."""

from functools import lru_cache

import sqlalchemy as sa

from tailgauge.model.slo.history import PolicyChange, PolicyHistory
from tailgauge.model.slo.objectives import SloPolicy
from tailgauge.model.times import MINUTE_US, TimeRange, ceil_to
from tailgauge.store.db import tables
from tailgauge.store.db.database import take_lock
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.renames import load_new_names

_POLICIES = tables.terms


def load_policy_history(connection: sa.Connection) -> PolicyHistory:
    """Returns every version of the policy, in which a deployment that was renamed has today's name."""
    changes = _load_changes(connection)
    if new_names := load_new_names(connection):
        changes = [change._replace(policy=change.policy.rename_deployments(new_names)) for change in changes]
    return PolicyHistory(changes)


def _load_changes(connection: sa.Connection) -> list[PolicyChange]:
    rows = connection.execute(sa.select(_POLICIES).order_by(_POLICIES.c.id))
    return [PolicyChange(row.id, row.since, _parse_policy(row.document)) for row in rows]


def record_policy(connection: sa.Connection, policy: SloPolicy | None, now_us: int) -> None:
    """Stores the policy if it differs from the latest one. It applies from the next whole minute.

    None keeps the stored policy, or stores the default one if there is none. Requests that a new objective
    reaches back to are queued for counting.
    """
    take_lock(connection, "terms")
    old_history = load_policy_history(connection)
    latest = PolicyHistory(_load_changes(connection)).changes[-1]
    policy = policy or latest.policy
    if latest.id and policy == latest.policy:
        return
    # Another collector's clock may be ahead, and changes must stay in order.
    since_us = max(ceil_to(now_us, MINUTE_US), latest.since_us)
    connection.execute(sa.insert(_POLICIES).values(since=since_us, document=policy.model_dump_json()))
    enqueue_new_rules(connection, old_history)


def enqueue_new_rules(connection: sa.Connection, old_history: PolicyHistory) -> None:
    """Queues the requests that objectives now reach back to, and did not in the old history."""
    new_rules = _list_counted_rules(load_policy_history(connection)) - _list_counted_rules(old_history)
    if new_rules:
        _enqueue_stored_requests(connection, min(in_force.start_us for _, in_force in new_rules))


def _list_counted_rules(history: PolicyHistory) -> set[tuple[int, TimeRange]]:
    """Returns the rule id and the time in force of each current objective that has stored counts."""
    return {
        (version.objective.rule_id, version.in_force)
        for version in history.current_versions
        if version.objective.is_counted_per_request
    }


def _enqueue_stored_requests(connection: sa.Connection, since_us: int) -> None:
    """Queues every replica's hours that have requests from `since_us` on."""
    selects = (
        sa.select(table.c.replica_id, table.c.first_end_time, table.c.last_end_time).where(
            table.c.last_end_time >= since_us
        )
        for table in (tables.rollups_hour, tables.rollups_pending)
    )
    rollups = sa.union_all(*selects).subquery().c
    hour = sa.func.date_trunc("hour", rollups.first_end_time, "UTC")
    query = sa.select(
        rollups.replica_id, sa.func.min(rollups.first_end_time), sa.func.max(rollups.last_end_time)
    )
    rows = connection.execute(query.group_by(rollups.replica_id, hour))
    entries = [(replica_id, TimeRange(first_us, last_us + 1)) for replica_id, first_us, last_us in rows]
    count_queue.enqueue(connection, "replica_id", entries)


@lru_cache(maxsize=1024)
def _parse_policy(document: str) -> SloPolicy:
    """Parses a stored policy. It is cached, because every evaluation loads the whole history."""
    return SloPolicy.model_validate_json(document)
