"""Each incident's raw rows, set aside so that they outlast the tables that they came from."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.times import Range
from tailgauge.store import tables

_INCIDENTS = tables.incidents


def evidence_due(connection: sa.Connection, unchanged_since_us: int, limit: int) -> list[tuple[int, int]]:
    """The id and last update of closed incidents whose evidence is missing or out of date."""
    query = sa.select(_INCIDENTS.c.id, _INCIDENTS.c.updated_at).where(
        _INCIDENTS.c.evidence_due, ~_INCIDENTS.c.is_open, _INCIDENTS.c.updated_at < unchanged_since_us
    )
    return [(key, at) for key, at in connection.execute(query.order_by(_INCIDENTS.c.updated_at).limit(limit))]


def awaits_evidence(connection: sa.Connection, span: Range) -> bool:
    """Whether that of an incident that began in the range has yet to be set aside."""
    waiting = sa.exists().where(_INCIDENTS.c.evidence_due, tables.within(_INCIDENTS.c.start_time, span))
    return bool(connection.scalar(sa.select(waiting)))


def keep_evidence(
    connection: sa.Connection, incident_id: int, updated_at_us: int, bundle: bytes | None
) -> None:
    """Does nothing if the incident has been revised since."""
    unchanged = (_INCIDENTS.c.id == incident_id) & (_INCIDENTS.c.updated_at == updated_at_us)
    if (
        connection.execute(sa.update(_INCIDENTS).where(unchanged).values(evidence_due=False)).rowcount
        and bundle
    ):
        statement = insert(tables.evidence).values(incident_id=incident_id, bundle=bundle)
        connection.execute(
            statement.on_conflict_do_update(index_elements=["incident_id"], set_={"bundle": bundle})
        )


def load_evidence(connection: sa.Connection, incident_id: int) -> bytes | None:
    query = sa.select(tables.evidence.c.bundle).where(tables.evidence.c.incident_id == incident_id)
    return connection.scalars(query).first()
