"""Stored incidents."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Incident, Revision
from tailgauge.model.requests import Replica
from tailgauge.model.times import Range, to_datetime
from tailgauge.store import tables
from tailgauge.store.expired import beyond_analysis
from tailgauge.store.requests import REPLICA_COLUMNS

_TABLE = tables.incidents
_OWN_COLUMNS = {"node", "cause", "slowdown", "culprit", "summary"}
_NOT_STORED = {"id", "deployment", "replica", "start", "end", "simulated", "group", "also_hurt"}
_ALL = (
    sa.select(_TABLE, *(column.label(f"replica_{column.name}") for column in REPLICA_COLUMNS))
    .join(tables.replicas, tables.replicas.c.replica_id == _TABLE.c.replica_id)
    .order_by(_TABLE.c.start_time, _TABLE.c.id)
)


def load_findings(connection: sa.Connection, span: Range, replica_id: int) -> dict[int, Finding]:
    """By id, oldest first."""
    query = _ALL.where(_overlaps(span), _TABLE.c.replica_id == replica_id)
    return {row.id: _finding(row) for row in connection.execute(query)}


def load_all_findings(
    connection: sa.Connection, span: Range, replica_ids: list[int] | None = None
) -> list[tuple[int, Finding]]:
    """Each with its replica's id, oldest first."""
    query = _ALL.where(_overlaps(span), _of(replica_ids))
    return [(row.replica_id, _finding(row)) for row in connection.execute(query)]


def load_latest(
    connection: sa.Connection, span: Range, replica_ids: list[int], most_ended: int
) -> list[Incident]:
    """All that are open, and the latest of the others."""
    own = _ALL.where(_overlaps(span), _of(replica_ids)).order_by(None).order_by(_TABLE.c.start_time.desc())
    queries = (own.where(_TABLE.c.is_open), own.where(~_TABLE.c.is_open).limit(most_ended))
    return [_finding(row).incident for query in queries for row in connection.execute(query)]


def count_ended(connection: sa.Connection, span: Range) -> dict[str, dict[Cause, int]]:
    """By deployment, the commonest cause first."""
    keys = (tables.replicas.c.deployment, _TABLE.c.cause)
    query = _ALL.with_only_columns(*keys, sa.func.count()).where(_overlaps(span), ~_TABLE.c.is_open)
    found: dict[str, dict[Cause, int]] = {}
    for name, cause, count in connection.execute(
        query.group_by(*keys).order_by(None).order_by(sa.func.count().desc())
    ):
        found.setdefault(name, {})[Cause(cause)] = count
    return found


def count_by_replica(connection: sa.Connection, span: Range, replica_ids: list[int]) -> dict[int, int]:
    query = sa.select(_TABLE.c.replica_id, sa.func.count()).where(_overlaps(span), _of(replica_ids))
    return dict(connection.execute(query.group_by(_TABLE.c.replica_id)).all())


def load_finding(connection: sa.Connection, incident_id: int) -> tuple[int, Finding] | None:
    row = (
        connection.execute(_ALL.where(_TABLE.c.id == incident_id)).first()
        if 0 < incident_id < 2**63
        else None
    )
    return (row.replica_id, _finding(row)) if row else None


def load_open(connection: sa.Connection) -> dict[int, list[Incident]]:
    by_replica: dict[int, list[Incident]] = {}
    for row in connection.execute(_ALL.where(_TABLE.c.is_open)):
        by_replica.setdefault(row.replica_id, []).append(_finding(row).incident)
    return by_replica


def apply_revisions(
    connection: sa.Connection, replica_id: int, revisions: Sequence[Revision], now_us: int
) -> None:
    for stored_id, finding in revisions:
        if _is_settled(connection, replica_id, Revision(stored_id, finding)):
            continue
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
            "evidence_due": True,
            "details": incident.model_dump(mode="json", exclude=_OWN_COLUMNS | _NOT_STORED),
        }
        values |= incident.model_dump(mode="json", include=_OWN_COLUMNS)
        connection.execute(statement.values(values))


def _is_settled(connection: sa.Connection, replica_id: int, revision: Revision) -> bool:
    """An incident that is over is neither revised nor doubled once some of what it rests on has expired."""
    same = _TABLE.c.id == revision.stored_id
    if revision.finding and revision.stored_id is None:
        same = (_TABLE.c.replica_id == replica_id) & _overlaps(revision.finding.seen)
    over = connection.execute(
        sa.select(_TABLE.c.start_time, _TABLE.c.seen_until).where(same, ~_TABLE.c.is_open)
    )
    return any(beyond_analysis(connection, replica_id, Range(*seen)) for seen in over.all())


def close_abandoned(connection: sa.Connection, updated_before_us: int) -> None:
    """With no more data, an incident ends where its data did."""
    abandoned = _TABLE.c.is_open & (_TABLE.c.updated_at < updated_before_us)
    connection.execute(sa.update(_TABLE).where(abandoned).values(is_open=False))


def close_open(connection: sa.Connection, replica_id: int) -> None:
    connection.execute(
        sa.update(_TABLE).where(_TABLE.c.is_open, _TABLE.c.replica_id == replica_id).values(is_open=False)
    )


def _of(replica_ids: list[int] | None) -> sa.ColumnElement[bool]:
    return sa.true() if replica_ids is None else tables.among(_TABLE.c.replica_id, replica_ids)


def _overlaps(span: Range) -> sa.ColumnElement[bool]:
    """An open incident has no end, so it reaches any later range."""
    return (_TABLE.c.start_time < span.end_us) & (_TABLE.c.is_open | (_TABLE.c.seen_until > span.start_us))


def _finding(row: sa.Row[Any]) -> Finding:
    replica = Replica(*row[-len(REPLICA_COLUMNS) :])
    incident = Incident(
        id=row.id,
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
        **row.details,
    )
    return Finding(incident, Range(row.start_time, row.seen_until))
