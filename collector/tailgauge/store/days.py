"""Which days take new rows."""

from collections.abc import Collection

import sqlalchemy as sa

from tailgauge.store.database import Database

OwnerDay = tuple[int, int]  # A replica's or a node's id, and the start of a UTC day.


def refused_days(
    database: Database, table: sa.Table, days: Collection[OwnerDay], now_us: int
) -> dict[OwnerDay, str]:
    """With the reason. Ingest asks before it writes to `requests` or `sample_chunks`."""
    return {}
