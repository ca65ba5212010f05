"""Stored baselines: one for each setup that a replica has run, and for each reset."""

from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.baselines import Baseline, Redeploy
from tailgauge.model.times import Range
from tailgauge.store import tables

_TABLE = tables.baselines
_OWN_COLUMNS = {"since_unix_us", "chosen_unix_us", "pinned", "curves", "redeploy"}
_MOST_RECENT = 20


def load_baselines(connection: sa.Connection, replica_id: int) -> list[Baseline]:
    """Those that were in use last, with the present one at the end."""
    query = sa.select(_TABLE).where(_TABLE.c.replica_id == replica_id).order_by(_TABLE.c.chosen_at.desc())
    return [_baseline(row, row.curves) for row in connection.execute(query.limit(_MOST_RECENT))][::-1]


def latest_baselines(
    connection: sa.Connection, replica_ids: list[int]
) -> Iterator[tuple[int, Baseline, bool]]:
    """The one that each replica uses, without its bulky curves, and whether it is still learning."""
    newest = (
        sa.select(_TABLE.c.replica_id, sa.func.max(_TABLE.c.chosen_at))
        .where(tables.among(_TABLE.c.replica_id, replica_ids))
        .group_by(_TABLE.c.replica_id)
    )
    query = sa.select(*(column for column in _TABLE.c if column.name != "curves")).where(
        sa.tuple_(_TABLE.c.replica_id, _TABLE.c.chosen_at).in_(newest)
    )
    return ((row.replica_id, _baseline(row, {}), row.learning) for row in connection.execute(query))


def load_redeploys(connection: sa.Connection, replica_ids: list[int], span: Range) -> list[Redeploy]:
    query = sa.select(_TABLE.c.redeploy).where(
        tables.among(_TABLE.c.replica_id, replica_ids),
        tables.within(_TABLE.c.since, span),
        _TABLE.c.redeploy.is_not(None),
    )
    return [Redeploy.model_validate(one) for one in connection.scalars(query.order_by(_TABLE.c.since))]


def save_baselines(connection: sa.Connection, replica_id: int, baselines: Iterable[Baseline]) -> None:
    """What a pinned one has learned stays as it is, even if it was pinned a moment ago."""
    for baseline in baselines:
        dumped = baseline.model_dump(mode="json")
        learned = {
            "learning": baseline.learning,
            "facts": {name: value for name, value in dumped.items() if name not in _OWN_COLUMNS},
            "curves": dumped["curves"],
            "redeploy": dumped["redeploy"],
        }
        statement = insert(_TABLE).values(
            replica_id=replica_id,
            since=baseline.since_unix_us,
            chosen_at=baseline.chosen_unix_us,
            pinned=False,
            **learned,
        )
        changes: dict[str, Any] = {
            name: sa.case((_TABLE.c.pinned, _TABLE.c[name]), else_=statement.excluded[name])
            for name in learned
        }
        changes["chosen_at"] = sa.func.greatest(_TABLE.c.chosen_at, statement.excluded.chosen_at)
        connection.execute(statement.on_conflict_do_update(index_elements=_TABLE.primary_key, set_=changes))


def set_pinned(connection: sa.Connection, replica_id: int, since_us: int, pinned: bool) -> None:
    chosen = (_TABLE.c.replica_id == replica_id) & (_TABLE.c.since == since_us)
    connection.execute(sa.update(_TABLE).where(chosen).values(pinned=pinned))


def _baseline(row: sa.Row[Any], curves: dict[str, Any]) -> Baseline:
    return Baseline(
        since_unix_us=row.since,
        chosen_unix_us=row.chosen_at,
        pinned=row.pinned,
        curves=curves,
        redeploy=row.redeploy,
        **row.facts,
    )
