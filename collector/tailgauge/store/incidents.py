"""Stored incidents."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tailgauge.model.incidents import Finding, Incident, Revision
from tailgauge.model.requests import Replica
from tailgauge.model.times import Range, to_datetime
from tailgauge.store import tables
from tailgauge.store.requests import REPLICA_COLUMNS

_TABLE = tables.incidents


def load_findings(
    connection: sa.Connection, span: Range, replica_id: int | None = None
) -> dict[int, Finding]:
    """By id, those that overlap the range, oldest first. An open one has no end, so it always reaches it."""
    query = (
        sa.select(_TABLE, *(column.label(f"replica_{column.name}") for column in REPLICA_COLUMNS))
        .join(tables.replicas, tables.replicas.c.replica_id == _TABLE.c.replica_id)
        .where(_TABLE.c.start_time < span.end_us, _TABLE.c.is_open | (_TABLE.c.seen_until > span.start_us))
        .order_by(_TABLE.c.start_time, _TABLE.c.id)
    )
    if replica_id is not None:
        query = query.where(_TABLE.c.replica_id == replica_id)
    return {row.id: _finding(row) for row in connection.execute(query)}


def apply_revisions(
    connection: sa.Connection, replica_id: int, revisions: Sequence[Revision], now_us: int
) -> None:
    for stored_id, finding in revisions:
        if finding is None:
            connection.execute(sa.delete(_TABLE).where(_TABLE.c.id == stored_id))
            continue
        incident = finding.incident
        statement = (
            sa.insert(_TABLE) if stored_id is None else sa.update(_TABLE).where(_TABLE.c.id == stored_id)
        )
        values = {
            "replica_id": replica_id,
            "start_time": finding.seen.start_us,
            "seen_until": finding.seen.end_us,
            "is_open": incident.end is None,
            "updated_at": now_us,
        }
        values |= incident.model_dump(
            mode="json", include={"node", "cause", "slowdown", "culprit", "summary"}
        )
        connection.execute(statement.values(values))


def close_abandoned(connection: sa.Connection, updated_before_us: int) -> None:
    """With no more data, an incident ends where its data did."""
    abandoned = _TABLE.c.is_open & (_TABLE.c.updated_at < updated_before_us)
    connection.execute(sa.update(_TABLE).where(abandoned).values(is_open=False))


def _finding(row: sa.Row[Any]) -> Finding:
    replica = Replica(*row[-len(REPLICA_COLUMNS) :])
    incident = Incident(
        deployment=replica.deployment,
        replica=replica.label,
        node=row.node,
        start=to_datetime(row.start_time),
        end=None if row.is_open else to_datetime(row.seen_until),
        cause=row.cause,
        slowdown=row.slowdown,
        culprit=row.culprit,
        summary=row.summary,
        simulated=replica.simulated,
    )
    return Finding(incident, Range(row.start_time, row.seen_until))
