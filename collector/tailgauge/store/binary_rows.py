"""Reads in Postgres's binary format."""

from collections.abc import Sequence
from typing import Any

import psycopg
import sqlalchemy as sa


def fetch_binary(connection: sa.Connection, query: Any) -> Sequence[Any]:
    """As text, bytes travel as twice as many hex digits, which both sides spend most of a query on."""

    def ask_for_binary(_: sa.Connection, cursor: psycopg.Cursor[Any], *__: object) -> None:
        cursor.format = psycopg.pq.Format.BINARY

    sa.event.listen(connection, "before_cursor_execute", ask_for_binary)
    try:
        return connection.execute(query).all()
    finally:
        sa.event.remove(connection, "before_cursor_execute", ask_for_binary)
