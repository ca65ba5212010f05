"""Many rows to and from Postgres as NumPy columns, with no Python object for a cell."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, cast

import numpy as np
import pandas as pd
import psycopg
import sqlalchemy as sa

from tailgauge.model.requests import Columns
from tailgauge.store import tables

_HEAD, _TAIL, _NULL = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff", b"\xff" * 4
_LENGTH = struct.Struct(">i").pack
# Each fixed-width type's form on the wire, and the function that gives it.
_WIRE: dict[type[Any], tuple[str, str]] = {
    tables.Instant: (">i8", "timestamptz_send"),
    sa.BigInteger: (">i8", "int8send"),
    sa.Integer: (">i4", "int4send"),
    sa.Double: (">f8", "float8send"),
    sa.REAL: (">f4", "float4send"),
    sa.Uuid: ("V16", "uuid_send"),
}


def copy_columns(
    connection: sa.Connection, table: sa.Table, columns: Columns, into: str | None = None
) -> None:
    """The fast way in, which cannot skip duplicates. NaN and None are NULL."""
    names, content = encoded(table, columns)
    cursor = cast(psycopg.Connection[Any], connection.connection.driver_connection).cursor()
    with cursor, cursor.copy(f"COPY {into or table.name} ({names}) FROM STDIN (FORMAT binary)") as copy:
        copy.write(content)


def run_statements(connection: sa.Connection, statements: Sequence[str]) -> list[Any]:
    """Runs them in one round trip, and returns the last one's rows. They must hold no user's text."""
    cursor = cast(psycopg.Connection[Any], connection.connection.driver_connection).cursor()
    with cursor:
        cursor.execute("; ".join(statements).encode())
        while cursor.nextset():
            pass
        return cursor.fetchall()


def encoded(table: sa.Table, columns: Columns) -> tuple[str, bytes]:
    """The columns' names, and their rows in COPY's binary format."""
    fixed = {name: wire[0] for name in columns if (wire := _WIRE.get(type(table.c[name].type)))}
    # A column without a value is left to its default.
    others = [name for name in columns if name not in fixed and pd.notna(columns[name]).any()]
    fields = [
        ("count", ">i2"),
        *chain(*(((f"{name} size", ">i4"), (name, kind)) for name, kind in fixed.items())),
    ]
    rows = np.zeros(len(next(iter(columns.values()))), fields)
    rows["count"] = len(fixed) + len(others)
    offsets = dict(
        zip(
            (name for name, _ in fields),
            accumulate((np.dtype(kind).itemsize for _, kind in fields), initial=0),
            strict=False,
        )
    )
    kept = np.ones((len(rows), rows.itemsize), bool)
    for name in fixed:
        values, kind, offset = columns[name], rows.dtype[name], offsets[name]
        rows[f"{name} size"] = kind.itemsize
        if values.dtype == object:
            values = np.frombuffer(b"".join(values), kind)
        elif isinstance(table.c[name].type, tables.Instant):
            values = values - tables.POSTGRES_EPOCH_US
        elif values.dtype == float and (unknown := np.isnan(values)).any():
            rows[f"{name} size"][unknown], kept[unknown, offset : offset + kind.itemsize] = -1, False
            values = np.where(unknown, 0, values)
        rows[name] = values
    packed = rows.view(np.uint8)[kept.ravel()].tobytes()
    edges = pairwise([0, *np.count_nonzero(kept, axis=1).cumsum().tolist()])
    cells = [[packed[start:end] for start, end in edges], *(_with_lengths(columns[name]) for name in others)]
    return ", ".join([*fixed, *others]), b"".join(
        [_HEAD, *chain.from_iterable(zip(*cells, strict=True)), _TAIL]
    )


def _with_lengths(cells: Iterable[bytes | str | None]) -> list[bytes]:
    contents = [one.encode() if isinstance(one, str) else one for one in cells]
    return [_NULL if one is None else _LENGTH(len(one)) + one for one in contents]


def packed(columns: Sequence[sa.Column[Any]]) -> Any:
    """A query for `unpacked`, with each column as one string of bytes. That is ten times as fast as rows."""

    def sent(column: sa.Column[Any]) -> Any:
        unknown: Any = sa.literal_column("-1" if type(column.type) is sa.Integer else "'NaN'")
        value = (
            column
            if isinstance(column.type, tables.Instant | sa.BigInteger)
            else sa.func.coalesce(column, unknown)
        )
        return getattr(sa.func, _WIRE[type(column.type)][1])(value)

    return sa.select(*(tables.joined_bytes(sent(column)) for column in columns))


def unpacked(columns: Mapping[str, sa.Column[Any]], row: Sequence[bytes | None]) -> Columns:
    """Counts come as floats, so that NaN can stand for NULL."""
    found: Columns = {}
    for (name, column), content in zip(columns.items(), row, strict=True):
        values = np.frombuffer(content or b"", _WIRE[type(column.type)][0])
        if isinstance(column.type, tables.Instant | sa.BigInteger):
            found[name] = values.astype(np.int64) + tables.POSTGRES_EPOCH_US * isinstance(
                column.type, tables.Instant
            )
        else:
            found[name] = np.where(values < 0, np.nan, values.astype(float))
    return found
