"""Notes on incidents."""

from collections.abc import Sequence

import sqlalchemy as sa

from tailgauge.model.notes import Note
from tailgauge.model.requests import Replica
from tailgauge.model.times import Range, to_datetime
from tailgauge.store import tables

_TABLE = tables.notes


def add_note(connection: sa.Connection, replica: Replica, about: Range, text: str, now_us: int) -> Note:
    values = {"start_time": about.start_us, "end_time": about.end_us, "written_at": now_us, "text": text}
    added = connection.execute(sa.insert(_TABLE).values(replica_id=replica.id, **values).returning(_TABLE))
    return _note(added.mappings().one(), replica)


def load_notes(connection: sa.Connection, replicas: Sequence[Replica], span: Range) -> list[Note]:
    """The oldest first."""
    by_id = {one.id: one for one in replicas}
    query = sa.select(_TABLE).where(
        tables.among(_TABLE.c.replica_id, list(by_id)),
        _TABLE.c.start_time < span.end_us,
        _TABLE.c.end_time > span.start_us,
    )
    rows = connection.execute(query.order_by(_TABLE.c.id)).mappings()
    return [_note(row, by_id[row["replica_id"]]) for row in rows]


def _note(row: sa.RowMapping, replica: Replica) -> Note:
    about, written_at = to_datetime(row["start_time"]), to_datetime(row["written_at"])
    return Note(id=row["id"], replica=replica.label, about=about, written_at=written_at, text=row["text"])
