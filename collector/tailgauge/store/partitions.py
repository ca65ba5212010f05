"""Time partitions: a UTC day each, or a month for hourly sums. They are made when data needs them."""

from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from time import monotonic
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.model.times import DAY_US, Range, floor_to, to_datetime, to_unix_us

# Retention may drop an old one, though only minutes after it last took rows.
_OLD_KNOWN_SECONDS = 60
# For the small table from which long summaries come, which would spend a third of their time unpacking it.
_UNCOMPRESSED = " WITH (toast_tuple_target = 8160)"


class Partition(NamedTuple):
    parent: str
    start: date
    end: date

    @property
    def name(self) -> str:
        return f"{self.parent}_{self.start:%Y%m%d}"

    @property
    def span(self) -> Range:
        return _span(self.start, self.end)

    @property
    def month(self) -> Range:
        return _span(*_month(self.start))

    @property
    def attachment(self) -> str:
        bounds = f"FROM ('{self.start} 00:00+00') TO ('{self.end} 00:00+00')"
        return f"ALTER TABLE {self.parent} ATTACH PARTITION {self.name} FOR VALUES {bounds}"

    def exists(self, connection: sa.Connection) -> bool:
        # `to_regclass` alone answers from a cache, which misses a drop while we waited for an advisory lock.
        query = sa.text("SELECT EXISTS (SELECT FROM pg_class WHERE oid = to_regclass(:name))")
        return bool(connection.scalar(query, {"name": self.name}))

    def create(self, connection: sa.Connection) -> None:
        if not self.exists(connection):
            # Attaching takes a weaker lock than CREATE ... PARTITION OF, so ingest and queries go on.
            options = _UNCOMPRESSED if self.parent == "totals_6_hour" else ""
            connection.exec_driver_sql(
                f"CREATE TABLE {self.name} (LIKE {self.parent} INCLUDING ALL){options}"
            )
            connection.exec_driver_sql(self.attachment)


class Partitions:
    """Remembers which exist, to keep the catalog out of the ingest path."""

    def __init__(self) -> None:
        self._known: set[Partition] = set()
        self._checked_at = monotonic()

    def missing(self, table: sa.Table, times_us: Iterable[int]) -> set[Partition]:
        if monotonic() - self._checked_at > _OLD_KNOWN_SECONDS:
            yesterday, self._checked_at = datetime.now(UTC).date() - timedelta(days=1), monotonic()
            self._known = {one for one in self._known.copy() if one.end >= yesterday}
        days = {to_datetime(day_us).date() for day_us in {floor_to(time_us, DAY_US) for time_us in times_us}}
        return {_partition(table.name, day) for day in days} - self._known

    def remember(self, partitions: Iterable[Partition]) -> None:
        self._known.update(partitions)

    def forget(self) -> None:
        self._known = set()


def load_partitions(connection: sa.Connection, parents: Sequence[str]) -> list[Partition]:
    """Those that tailgauge made."""
    query = sa.text("""
        SELECT parent, to_date(right(relname, 8), 'YYYYMMDD') FROM unnest(CAST(:parents AS text[])) AS parent
        JOIN pg_inherits ON inhparent = to_regclass(parent) JOIN pg_class ON oid = inhrelid
        WHERE relname ~ ('^' || parent || '_[0-9]{8}$')
    """)
    return [_partition(*row) for row in connection.execute(query, {"parents": list(parents)})]


def _partition(parent: str, day: date) -> Partition:
    return Partition(parent, *(_month(day) if parent.endswith("_hour") else (day, day + timedelta(days=1))))


def _month(day: date) -> tuple[date, date]:
    first = day.replace(day=1)
    return first, (first + timedelta(days=31)).replace(day=1)


def _span(*days: date) -> Range:
    return Range._make(to_unix_us(datetime.combine(day, time(), UTC)) for day in days)
