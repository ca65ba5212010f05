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


def mark_restore(database: Database) -> None:
    with database.transaction() as connection:
        connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS {MARKER_TABLE} ()")


def finish_restore(database: Database) -> None:
    """Withdraw all access if a restore has left its marker. The database must be migrated."""
    with database.transaction() as connection:
        lock(connection, "tokens")
        if connection.scalar(sa.select(sa.func.to_regclass(MARKER_TABLE))):
            withdraw_access(connection)
            connection.exec_driver_sql(f"DROP TABLE {MARKER_TABLE}")


def withdraw_access(connection: sa.Connection) -> None:
    """Suspend every token and end every session."""
    suspend_tokens(connection, time.time_ns() // 1000)
    end_all_sessions(connection)
