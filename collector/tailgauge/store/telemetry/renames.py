"""Stores renames, and applies each new one to the series that are already stored.

Ingest applies them to what arrives later. So all stored series have their final names, and no query has to
know about any others.
"""

from collections.abc import Iterable, Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.renames import NODE, Rename, SeriesOutline, apply_renames, rename_series
from tailgauge.model.telemetry.samples import Series
from tailgauge.store.db import tables
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.engine_replicas import ENGINE_SERIES, get_label_column, load_outlines
from tailgauge.store.telemetry.sample_writer import move_samples

RENAMES = tables.define_table("renames", ["id"], id=sa.BigInteger, selector=JSONB, changes=JSONB)

# Selects the renames for some nodes, and those without a node for some deployments, through their index.
_SELECT_RENAMES = """
    SELECT id, selector, changes FROM renames
    WHERE coalesce(selector ->> 'node', selector ->> 'deployment') = ANY(%s) ORDER BY id"""


def apply_stored_renames(connection: sa.Connection, series: Sequence[Series]) -> list[Series]:
    """Returns arriving series under the names by which they are to be stored."""
    names = {part.key.node for part in series} | {part.labels.get("deployment", "") for part in series}
    while True:
        rows = connection.exec_driver_sql(_SELECT_RENAMES, (list(names),))
        renames = [Rename(selector, changes) for _, selector, changes in rows]
        # A later rename may select by the name that an earlier one has given.
        given = {rename.changes.get(label, "") for rename in renames for label in (NODE, "deployment")}
        if given <= names | {""}:
            return [rename_series(part, renames) for part in series]
        names |= given


def add_rename(connection: sa.Connection, rename: Rename) -> None:
    """Stores a rename in place of any with the same selector, and applies it to what is stored."""
    has_selector = RENAMES.c.selector == dict(rename.selector)
    if connection.scalar(sa.select(RENAMES.c.changes).where(has_selector)) != rename.changes:
        connection.execute(sa.delete(RENAMES).where(has_selector))
        connection.execute(insert(RENAMES).values(selector=rename.selector, changes=rename.changes))

    outlines = load_outlines(connection, _match_series(rename.selector))
    for outline in outlines:
        _rename_stored_series(connection, outline, rename)
    if outlines and rename.selector.keys() == {"deployment"}:
        _rename_replicas(connection, rename.selector["deployment"], rename.changes["deployment"])


def withdraw_renames(connection: sa.Connection, deployments: Iterable[str]) -> None:
    """Stops renaming these deployments, because engines now send spans under their names."""
    old_name, new_name = (column["deployment"].astext for column in RENAMES.c["selector", "changes"])
    connection.execute(sa.delete(RENAMES).where(old_name.in_(deployments), new_name != old_name))


def load_new_names(connection: sa.Connection) -> dict[str, str]:
    """Returns today's name of each deployment that has been renamed as a whole, by its former name."""
    old_name, new_name = (column["deployment"].astext for column in RENAMES.c["selector", "changes"])
    is_in_use = sa.exists().where(tables.replicas.c.deployment == old_name)
    query = sa.select(old_name, sa.func.min(new_name)).where(new_name != old_name, ~is_in_use)
    # One that was split among several has no single successor.
    query = query.group_by(sa.text("1")).having(sa.func.count(new_name.distinct()) == 1)
    successors: dict[str, str] = dict(connection.execute(query).all())
    new_names = dict(successors)
    for _ in successors:  # It may have been renamed again.
        new_names = {old: successors.get(new, new) for old, new in new_names.items()}
    return new_names


def prune_renames(connection: sa.Connection) -> None:
    """Deletes the renames of pods that no longer have any series."""
    pod = RENAMES.c.selector["pod"].astext
    has_series = sa.exists().select_from(tables.series).where(get_label_column("pod") == pod)
    connection.execute(sa.delete(RENAMES).where(pod.is_not(None), ~has_series))


def _match_series(selector: Mapping[str, str]) -> sa.ColumnElement[bool]:
    return sa.and_(
        *(
            (tables.series.c.node if label == NODE else get_label_column(label)) == value
            for label, value in selector.items()
        )
    )


def _rename_stored_series(connection: sa.Connection, outline: SeriesOutline, rename: Rename) -> None:
    key, labels = apply_renames(outline.key, outline.labels, [rename])
    series_id = make_stable_id(*outline.key)
    is_this_series = tables.series.c.series_id == series_id
    connection.execute(sa.update(tables.series).where(is_this_series).values(labels=labels))
    if key != outline.key:
        move_samples(connection, outline.key, key)
        filing = ENGINE_SERIES.c["replica_id", "engine_id", "interval_ms"]
        moved = sa.select(sa.literal(make_stable_id(*key), sa.BigInteger), *filing).where(
            ENGINE_SERIES.c.series_id == series_id
        )
        connection.execute(
            insert(ENGINE_SERIES).from_select(ENGINE_SERIES.c.keys(), moved).on_conflict_do_nothing()
        )
        connection.execute(sa.delete(tables.series).where(is_this_series))
    if key != outline.key or labels.get("deployment") != outline.labels.get("deployment"):
        # Usage is stored by node and by the deployment's name.
        count_queue.enqueue(connection, "node", [(key.node, outline.time_range)])


def _rename_replicas(connection: sa.Connection, old_name: str, new_name: str) -> None:
    """Moves the replicas of a deployment that has no spans into another. They keep their ids."""
    replicas = tables.replicas.c
    connection.execute(
        sa.update(tables.replicas)
        .where(replicas.deployment == old_name)
        .values(deployment=new_name, provisional_name=sa.func.coalesce(replicas.provisional_name, old_name))
    )
