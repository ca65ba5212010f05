"""Time partitions: a UTC day each, or a month for hourly sums. They are made when data needs them."""

from collections.abc import Iterable
from datetime import date, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from tailgauge.model.times import DAY_US, floor_to, to_datetime


class Partition(NamedTuple):
    parent: str
    start: date
    end: date

    def create(self, connection: sa.Connection) -> None:
        name = f"{self.parent}_{self.start:%Y%m%d}"
        if connection.scalar(sa.select(sa.func.to_regclass(name))) is None:
            # Attaching takes a weaker lock than CREATE ... PARTITION OF, so ingest and queries go on.
            connection.exec_driver_sql(f"CREATE TABLE {name} (LIKE {self.parent} INCLUDING ALL)")
            bounds = f"FROM ('{self.start} 00:00+00') TO ('{self.end} 00:00+00')"
            connection.exec_driver_sql(
                f"ALTER TABLE {self.parent} ATTACH PARTITION {name} FOR VALUES {bounds}"
            )


class Partitions:
    """Remembers which exist, to keep the catalog out of the ingest path."""

    def __init__(self) -> None:
        self._known: set[Partition] = set()

    def missing(self, table: sa.Table, times_us: Iterable[int]) -> set[Partition]:
        days = {to_datetime(day_us).date() for day_us in {floor_to(time_us, DAY_US) for time_us in times_us}}
        return {_partition(table, day) for day in days} - self._known

    def remember(self, partitions: Iterable[Partition]) -> None:
        self._known.update(partitions)

    def forget(self) -> None:
        self._known = set()


def _partition(table: sa.Table, day: date) -> Partition:
    if table.name.endswith("_hour"):
        first = day.replace(day=1)
        return Partition(table.name, first, (first + timedelta(days=31)).replace(day=1))
    return Partition(table.name, day, day + timedelta(days=1))
