"""Every version of the terms, with the time from which it holds."""

from functools import lru_cache

import sqlalchemy as sa

from tailgauge.model.history import Change, History
from tailgauge.model.objectives import Terms
from tailgauge.model.times import MINUTE_US, PLAUSIBLE, Range, ceil_to
from tailgauge.store import count_queue, tables
from tailgauge.store.database import lock

_TABLE = tables.terms


def load_history(connection: sa.Connection) -> History:
    rows = connection.execute(sa.select(_TABLE).order_by(_TABLE.c.id))
    return History([Change(row.id, row.since, _parsed(row.document)) for row in rows])


def record_terms(connection: sa.Connection, terms: Terms | None, now_us: int) -> None:
    """None keeps those on record. What the new objectives reach back to is queued for counting."""
    lock(connection, "terms")
    before = load_history(connection)
    last = before.changes[-1]
    terms = terms or last.terms
    if last.id and terms == last.terms:
        return
    since_us = max(ceil_to(now_us, MINUTE_US), last.since_us)
    connection.execute(sa.insert(_TABLE).values(since=since_us, document=terms.model_dump_json()))
    counted = {(one.objective.rule_id, one.in_force) for one in before.current if one.objective.is_tallied}
    starts_us = [
        one.in_force.start_us
        for one in load_history(connection).current
        if one.objective.is_tallied and (one.objective.rule_id, one.in_force) not in counted
    ]
    if starts_us:
        _queue_stored(connection, Range(min(starts_us), PLAUSIBLE.end_us))


def _queue_stored(connection: sa.Connection, span: Range) -> None:
    selects = (
        sa.select(table.c.replica_id, table.c.first_end_time, table.c.last_end_time).where(
            table.c.last_end_time >= span.start_us
        )
        for table in (tables.rollups_hour, tables.rollups_pending)
    )
    rows = sa.union_all(*selects).subquery()
    hour = sa.func.date_trunc("hour", rows.c.first_end_time, "UTC")
    query = sa.select(
        rows.c.replica_id, sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time)
    )
    found = connection.execute(query.group_by(rows.c.replica_id, hour))
    count_queue.enqueue(
        connection, "replica_id", [(key, Range(first, last + 1)) for key, first, last in found]
    )


@lru_cache(maxsize=1024)
def _parsed(document: str) -> Terms:
    return Terms.model_validate_json(document)
