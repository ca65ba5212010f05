"""A range of time whose pieces lie in different tables of the same shape."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import sqlalchemy as sa

from tailgauge.model.times import Range
from tailgauge.store import tables


def pieced_together(pieces: Sequence[tuple[sa.Table, Range]], names: Collection[str]) -> sa.Subquery:
    """Citus cannot join a union whose parts have conditions. Postgres moves these back into each part."""
    rows = _union(tuple(table for table, _ in pieces), tuple(dict.fromkeys([*names, "start_time"])))
    own = (
        (rows.c.piece == sa.literal_column(str(number))) & tables.within(rows.c.start_time, span)
        for number, (_, span) in enumerate(pieces)
    )
    return sa.select(*(rows.c[name] for name in names)).where(sa.or_(*own)).subquery()


@lru_cache(maxsize=256)
def _union(sources: tuple[sa.Table, ...], names: tuple[str, ...]) -> sa.Subquery:
    selects = (
        sa.select(*(table.c[name] for name in names), sa.literal_column(str(number)).label("piece"))
        for number, table in enumerate(sources)
    )
    return sa.union_all(*selects).subquery()
