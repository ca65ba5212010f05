"""Builds the SQL expressions that many queries share. Nothing here talks to the database."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.times import SECOND_US, TimeRange

_UNIX_EPOCH = "timestamptz 'epoch'"


def is_within(column: sa.ColumnElement[int], time_range: TimeRange) -> sa.ColumnElement[bool]:
    """Tests whether a time column lies in the range, which includes its start but not its end."""
    return (column >= time_range.start_us) & (column < time_range.end_us)


def is_among(column: sa.ColumnElement[int], ids: list[int]) -> sa.ColumnElement[bool]:
    """Tests whether a column is one of some ids.

    Unlike `IN`, it sends them as one array, because Postgres accepts at most 65,535 parameters.
    """
    return column == sa.any_(sa.literal(ids, ARRAY(sa.BigInteger)))


def sum_as_bigint(column: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    """Sums a column. Without the cast, a sum of bigints would arrive in Python as a `Decimal`."""
    return sa.cast(sa.func.sum(column), sa.BigInteger)


def to_unix_us(column: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    """Converts a time to Unix microseconds in the database.

    Building a Python datetime for each row would take longer than the rest of a large query.
    """
    # Citus allows only immutable functions in RETURNING. The epoch of an interval is one, and that of a
    # timestamptz is not.
    since_epoch = column.op("-")(sa.literal_column(_UNIX_EPOCH)).self_group()
    return sa.cast(sa.extract("epoch", since_epoch) * SECOND_US, sa.BigInteger)


def floor_time(column: sa.ColumnElement[Any], step_us: int) -> sa.ColumnElement[Any]:
    """Rounds a time down to a multiple of the step, which must be whole seconds.

    The expression has no bound parameter, so it can appear in both SELECT and GROUP BY.
    """
    step: Any = sa.literal_column(f"interval '{step_us // SECOND_US:d} seconds'")
    return sa.func.date_bin(step, column, sa.literal_column(_UNIX_EPOCH))


def floor_to_unix_us(column: sa.ColumnElement[Any], step_us: int) -> sa.ColumnElement[int]:
    """Like `floor_time`, but gives Unix microseconds."""
    unix_seconds = sa.func.date_part(sa.literal_column("'epoch'"), floor_time(column, step_us))
    return sa.cast(unix_seconds, sa.BigInteger) * sa.literal_column(str(SECOND_US))


def concatenate_bytes(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bytes]:
    """Aggregates a bytea column by concatenating it. For histograms, that adds them up."""
    return sa.func.string_agg(column, sa.literal_column("''::bytea"), type_=sa.LargeBinary)


def format_array(numbers: Iterable[float]) -> str:
    """Formats numbers as a Postgres array literal, such as "{1,2}", the fastest way to send many."""
    return "{" + ",".join(map(str, numbers)) + "}"


def unnest_rows(names: Sequence[str], rows: Sequence[Sequence[int]]) -> sa.TableValuedAlias:
    """Turns rows of integers into a table with the named columns, which a query can select from."""
    literals = (sa.cast(format_array(cells), sa.Text) for cells in zip(*rows, strict=True))
    arrays = (sa.cast(literal, ARRAY(sa.BigInteger)) for literal in literals)
    return sa.func.unnest(*arrays).table_valued(*names).render_derived()


def union_time_ranges(pieces: Sequence[tuple[sa.Table, TimeRange]], names: Collection[str]) -> sa.Subquery:
    """Selects the named columns from several tables of the same shape, each over its own time range.

    The conditions on `start_time` are outside the union, because Citus cannot join a union whose parts have
    conditions. Postgres pushes them back down into each part.
    """
    source_tables = tuple(table for table, _ in pieces)
    union = _union_tables(source_tables, tuple(dict.fromkeys([*names, "start_time"])))
    piece_conditions = (
        (union.c.piece == sa.literal_column(str(number))) & is_within(union.c.start_time, time_range)
        for number, (_, time_range) in enumerate(pieces)
    )
    return sa.select(*(union.c[name] for name in names)).where(sa.or_(*piece_conditions)).subquery()


@lru_cache(maxsize=256)
def _union_tables(source_tables: tuple[sa.Table, ...], names: tuple[str, ...]) -> sa.Subquery:
    """Builds a UNION ALL in which the column `piece` gives the position of each row's table."""
    selects = (
        sa.select(*(table.c[name] for name in names), sa.literal_column(str(number)).label("piece"))
        for number, table in enumerate(source_tables)
    )
    return sa.union_all(*selects).subquery()
