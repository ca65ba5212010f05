"""Spreads the large tables over the workers of a Citus cluster. No query knows of it."""

from collections.abc import Iterator

import sqlalchemy as sa

from tailgauge.store import tables
from tailgauge.store.database import Database, lock
from tailgauge_agent.errors import TailgaugeError

# The large tables are joined with these, so each worker has a copy.
_EVERYWHERE = (tables.replicas, tables.cohorts, tables.audiences)
_SHARDS_PER_WORKER = 4  # Every day has a table in each shard, so Citus's 32 would make thousands.
_LARGE = """
    SELECT relname, attname FROM pg_class
    JOIN pg_index ON indrelid = pg_class.oid AND indisprimary
    JOIN pg_attribute ON attrelid = pg_class.oid AND attnum = indkey[0]
    WHERE relnamespace = current_schema()::regnamespace AND relname = ANY(%s)
        AND (relkind = 'p' OR relname = 'rollups_pending')
    ORDER BY relname
"""


def distribute(database: Database, shards: int | None = None) -> Iterator[str]:
    """Gives each table's name once it is moved, in a transaction of its own. It skips those that are done."""
    with database.transaction() as connection:
        workers = _workers(connection)
        found = connection.exec_driver_sql(_LARGE, (list(tables.metadata.tables),))
        owners: dict[str, str] = {row.relname: row.attname for row in found}
    for name, owner in (dict.fromkeys(table.name for table in _EVERYWHERE) | owners).items():
        with database.transaction() as connection:
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
            lock(connection, "schema")
            done = set(
                connection.exec_driver_sql("SELECT logicalrelid::text FROM pg_dist_partition").scalars()
            )
            if name in done:
                continue
            if owner is None:
                connection.exec_driver_sql("SELECT create_reference_table(%s)", (name,))
            elif first := min(done & owners.keys(), default=None):
                connection.exec_driver_sql(
                    "SELECT create_distributed_table(%s, %s, colocate_with => %s)", (name, owner, first)
                )
            else:
                connection.exec_driver_sql(
                    "SELECT create_distributed_table(%s, %s, shard_count => %s)",
                    (name, owner, shards or _SHARDS_PER_WORKER * workers),
                )
            connection.exec_driver_sql("SELECT truncate_local_data_after_distributing_table(%s)", (name,))
        yield name


def has_citus(connection: sa.Connection) -> bool:
    return bool(connection.exec_driver_sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'").scalar())


def size_of(connection: sa.Connection, relation: str) -> str:
    """SQL for a table's bytes with its indexes, wherever they are."""
    if not has_citus(connection):
        return f"pg_total_relation_size({relation})"
    return f"""CASE WHEN {relation} IN (SELECT logicalrelid FROM pg_dist_partition)
        THEN citus_total_relation_size({relation}) ELSE pg_total_relation_size({relation}) END"""


def _workers(connection: sa.Connection) -> int:
    if not has_citus(connection):
        raise TailgaugeError(
            "this database has no Citus; install it, and run CREATE EXTENSION citus on every node"
        )
    groups = connection.exec_driver_sql("SELECT groupid FROM pg_dist_node WHERE isactive").scalars().all()
    if 0 not in groups:
        raise TailgaugeError(
            "Citus does not know its coordinator; run citus_set_coordinator_host(HOST, PORT)"
        )
    if not (workers := len(set(groups) - {0})):
        raise TailgaugeError("Citus has no worker; add each with citus_add_node(HOST, PORT)")
    return workers
