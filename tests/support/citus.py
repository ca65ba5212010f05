"""A Citus coordinator with two workers, where one is given."""

import os
import secrets
from contextlib import contextmanager

import psycopg

CITUS_URL = os.environ.get("TAILGAUGE_TEST_CITUS_URL")


@contextmanager
def citus_schema():
    """The URL of an empty schema. A database of its own would have to be made on every node."""
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(CITUS_URL, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
        try:
            yield f"{CITUS_URL}{'&' if '?' in CITUS_URL else '?'}options=-csearch_path%3D{name}"
        finally:
            connection.execute(f"DROP SCHEMA {name} CASCADE")


def empty_tables(url):
    """Distributing them again for each test would take several seconds."""
    with psycopg.connect(url, autocommit=True) as connection:
        found = connection.execute(
            """SELECT relname, relkind, relispartition FROM pg_class WHERE relkind IN ('r', 'S')
            AND relnamespace = current_schema()::regnamespace AND relname <> 'tailgauge_version'"""
        ).fetchall()
        for name, kind, is_partition in found:
            if kind == "S":
                connection.execute("SELECT setval(%s, 1, false)", [name])
            else:
                connection.execute(f"DROP TABLE {name}" if is_partition else f"DELETE FROM {name}")
