"""The quickest way to add up some thousands of rows and fetch the result."""

from collections.abc import Sequence
from typing import Any

import psycopg
import sqlalchemy as sa

# Sorting copies every histogram, and starting a worker takes longer than such a query.
_SETTINGS = {"enable_sort": "off", "max_parallel_workers_per_gather": "0", "jit": "off"}
_SET = "; ".join(f"SET LOCAL {name} = {value}" for name, value in _SETTINGS.items())
_RESET = "; ".join(f"SET LOCAL {name} = DEFAULT" for name in _SETTINGS if name != "jit")


def fetch_sums(connection: sa.Connection, query: Any) -> Sequence[Any]:
    """In the binary format. As text, bytes are twice as many hex digits, which is most of the work."""

    def ask_for_binary(_: sa.Connection, cursor: psycopg.Cursor[Any], *__: object) -> None:
        cursor.format = psycopg.pq.Format.BINARY

    connection.exec_driver_sql(_SET)
    sa.event.listen(connection, "before_cursor_execute", ask_for_binary)
    try:
        rows = connection.execute(query).all()
    finally:
        sa.event.remove(connection, "before_cursor_execute", ask_for_binary)
    connection.exec_driver_sql(_RESET)
    return rows
