"""Withdraws the access that a backup holds, as it cannot know what was revoked after it was made.

A marker table is made before a restore and dropped with the withdrawal. So a restore that is interrupted
between the two is finished by whatever opens the database next.
"""

import time

import sqlalchemy as sa

from tailgauge.store.database import Database, lock
from tailgauge.store.sessions import end_all_sessions
from tailgauge.store.tokens import suspend_tokens

MARKER_TABLE = "tailgauge_restoring"
_FIND_MARKERS = """
    SELECT quote_ident(schemaname) || '.' || tablename FROM pg_tables
    WHERE tablename = %s AND schemaname IN (current_schema(), 'public') AND pg_has_role(tableowner, 'USAGE')
"""


def mark_restore(database: Database) -> None:
    with database.transaction() as connection:
        # The search path may name only a schema that the backup has yet to create.
        schema = "" if connection.scalar(sa.select(sa.func.current_schema())) else "public."
        connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS {schema}{MARKER_TABLE} ()")


def finish_restore(database: Database) -> None:
    """Withdraw all access if a restore has left its marker. The database must be migrated."""
    with database.transaction() as connection:
        lock(connection, "tokens")
        for marker in connection.exec_driver_sql(_FIND_MARKERS, (MARKER_TABLE,)).scalars().all():
            withdraw_access(connection)
            connection.exec_driver_sql(f"DROP TABLE {marker}")


def withdraw_access(connection: sa.Connection) -> None:
    """Suspend every token and end every session."""
    suspend_tokens(connection, time.time_ns() // 1000)
    end_all_sessions(connection)
