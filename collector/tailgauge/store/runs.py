"""Stored benchmark runs and certificates."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.runs import Run, RunEntry, RunFigures
from tailgauge.store import tables
from tailgauge_agent.errors import NotFoundError

_TABLE = tables.runs


def save_run(connection: sa.Connection, digest: str, run: Run) -> RunEntry:
    """A file that is there already keeps its first entry."""
    values = {"entry": run.entry.model_dump_json(), "document": run.figures.model_dump_json()}
    connection.execute(insert(_TABLE).values(digest=digest, **values).on_conflict_do_nothing())
    query = sa.select(_TABLE.c.id, _TABLE.c.entry).where(_TABLE.c.digest == digest)
    return _entry(*connection.execute(query).one())


def list_runs(connection: sa.Connection) -> list[RunEntry]:
    """The latest first."""
    query = sa.select(_TABLE.c.id, _TABLE.c.entry).order_by(_TABLE.c.id.desc())
    return [_entry(*row) for row in connection.execute(query)]


def load_run(connection: sa.Connection, run_id: int) -> Run:
    row = (
        connection.execute(sa.select(_TABLE).where(_TABLE.c.id == run_id)).first()
        if 0 < run_id < 2**63
        else None
    )
    if not row:
        raise NotFoundError(f"there is no run {run_id}")
    return Run(entry=_entry(row.id, row.entry), figures=RunFigures.model_validate_json(row.document))


def delete_run(connection: sa.Connection, run_id: int) -> RunEntry:
    entry = load_run(connection, run_id).entry
    connection.execute(sa.delete(_TABLE).where(_TABLE.c.id == run_id))
    return entry


def _entry(run_id: int, text: str) -> RunEntry:
    return RunEntry.model_validate_json(text).model_copy(update={"id": run_id})
