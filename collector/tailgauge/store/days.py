"""Which days take new rows."""

from collections.abc import Collection

import sqlalchemy as sa

from tailgauge.model.retention import Data, HoldReason
from tailgauge.model.times import DAY_US, Range, floor_to
from tailgauge.store import tables
from tailgauge.store.database import Database
from tailgauge.store.expired import load_expired
from tailgauge.store.holds import HeldDay, add_holds, load_late, load_late_days, lock_holds
from tailgauge.store.partitions import load_partitions

OwnerDay = tuple[int, int]  # A replica's or a node's id, and the start of a UTC day.

MOST_DAYS_AHEAD = 31
MOST_OLD_DAYS = 750

_AHEAD = f"its time is more than {MOST_DAYS_AHEAD} days ahead of the collector's clock"
_EXPIRED = "retention has dropped its day, so it could be counted twice"
_SCATTERED = (
    f"old data may lie on {MOST_OLD_DAYS} different days at most; check the sender's clock,"
    " or release holds with `tailgauge retention`"
)


def refused_days(
    database: Database, table: sa.Table, days: Collection[OwnerDay], now_us: int
) -> dict[OwnerDay, str]:
    """With the reason. Ingest asks before it writes to `requests` or `sample_chunks`.

    What is taken for a day before yesterday is held, as retention might otherwise drop it at once.
    """
    today_us = floor_to(now_us, DAY_US)
    refused = {one: _AHEAD for one in days if one[1] > today_us + MOST_DAYS_AHEAD * DAY_US}
    if not (old := {one: Range(one[1], one[1] + DAY_US) for one in days if one[1] < today_us - DAY_US}):
        return refused
    kind = Data.SAMPLES if table is tables.sample_chunks else Data.REQUESTS
    with database.transaction() as connection:
        whole, owners = Range(min(old.values()).start_us, max(old.values()).end_us), [key for key, _ in old]
        if old.keys() <= load_late(connection, kind, whole, owners):
            return refused
        lock_holds(connection)
        expired = load_expired(connection, kind, whole, owners)
        refused |= {
            one: _EXPIRED for one, day in old.items() if any(map(day.overlaps, expired.get(one[0], [])))
        }
        opened = load_late_days(connection, kind)
        if len(opened | (new := {one[1] for one in old if one not in refused})) > MOST_OLD_DAYS:
            # All of them, so that one wild batch does not use up the room that is left.
            new -= opened | {one.span.start_us for one in load_partitions(connection, [table.name])}
            refused |= {one: _SCATTERED for one in old if one[1] in new and one not in refused}
        add_holds(
            connection,
            [
                HeldDay(kind, one[0], HoldReason.LATE, None, day)
                for one, day in old.items()
                if one not in refused
            ],
        )
    return refused
