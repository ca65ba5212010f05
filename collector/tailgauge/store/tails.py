"""A digest of each replica's windows in an hour, so that the tail of a long range is explained from few rows.

The windows are ranked by their slowest request, and cut into bands that grow with the rank. The middle
one of each band stands for it, so the slowest are all there and the rest are thinned.
"""

from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from tailgauge.model.times import HOUR_US, SECOND_US, Range
from tailgauge.model.windows import COVERAGE_COLUMNS
from tailgauge.store import tables
from tailgauge.store.fetching import fetch_sums

TAILS = tables.table(
    "tails_hour",
    ["replica_id", "start_time"],
    replica_id=sa.BigInteger,
    start_time=tables.Instant,
    **dict.fromkeys(COVERAGE_COLUMNS, sa.SmallInteger),
    windows=sa.LargeBinary,
)

_TPOTS = [f"{name}_tpot_seconds" for name in ("slowest", "slowest_expected", "observed", "expected")]
_ENTRY = np.dtype([("weight", ">i2"), ("second", ">i2"), *((name, ">f4") for name in _TPOTS)])
_HOUR = np.dtype([("start", ">i8"), ("bytes", ">i4")])
_OWN = "replica_id = :replica_id AND start_time >= :start AND start_time < :end"
_FIGURES = " || ".join(f"float4send(coalesce({name}, 'NaN'))" for name in _TPOTS)
_DIGEST = sa.text(f"""
    WITH ranked AS (
        SELECT hour, int2send(date_part('epoch', start_time - hour)::int2) || {_FIGURES} AS figures,
            row_number() OVER (
                PARTITION BY hour ORDER BY slowest_tpot_seconds DESC NULLS LAST, start_time
            ) AS place
        FROM (SELECT *, date_bin('1 hour', start_time, 'epoch') AS hour FROM replica_windows) AS windows
        WHERE {_OWN} AND coalesce(slowest_tpot_seconds, observed_tpot_seconds) IS NOT NULL
    ), bands AS (
        SELECT hour, min(place) AS first,
            int2send(count(*)::int2) || (array_agg(figures ORDER BY place))[(count(*) + 1) / 2] AS entry
        FROM ranked GROUP BY hour, floor(5 * ln(place))
    ), digests AS (
        SELECT hour, string_agg(entry, '' ORDER BY first) AS windows FROM bands GROUP BY hour
    ), covered AS (
        SELECT replica_id, date_bin('1 hour', start_time, 'epoch') AS hour,
            {", ".join(f"sum({name}) AS {name}" for name in COVERAGE_COLUMNS)}
        FROM replica_steps WHERE {_OWN} GROUP BY 1, 2
    )
    INSERT INTO tails_hour
    SELECT covered.*, coalesce(windows, '') FROM covered LEFT JOIN digests USING (hour)
    ON CONFLICT (replica_id, start_time) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in (*COVERAGE_COLUMNS, "windows"))}
""").bindparams(
    sa.bindparam("replica_id", type_=sa.BigInteger),
    *(sa.bindparam(name, type_=tables.Instant) for name in ("start", "end")),
)


def digest_hours(connection: sa.Connection, replica_id: int, span: Range) -> None:
    """With their coverage, so their steps must be added up first."""
    start_us, end_us = span.outer(HOUR_US)
    connection.execute(_DIGEST, {"replica_id": replica_id, "start": start_us, "end": end_us})


class Digests:
    """Of some replicas in a range. They stay packed until they are asked for."""

    def __init__(self, connection: sa.Connection, replica_ids: list[int], span: Range) -> None:
        hour = sa.func.timestamptz_send(TAILS.c.start_time).op("||")(
            sa.func.int4send(sa.func.length(TAILS.c.windows))
        )
        query = sa.select(
            TAILS.c.replica_id, tables.joined_bytes(hour), tables.joined_bytes(TAILS.c.windows)
        ).where(
            tables.among(TAILS.c.replica_id, replica_ids),
            tables.within(TAILS.c.start_time, span.outer(HOUR_US)),
        )
        rows = fetch_sums(connection, query.group_by(TAILS.c.replica_id)) if replica_ids else []
        self._span, self._packed = span, {key: (hours, entries) for key, hours, entries in rows}

    def windows_of(self, replica_ids: list[int]) -> dict[str, NDArray[Any]]:
        """As columns. Each window has the `weight` of those that it stands for."""
        packed = [self._packed.get(key, (b"", b"")) for key in replica_ids]
        hours = np.frombuffer(b"".join(one[0] for one in packed), _HOUR)
        entries = np.frombuffer(b"".join(one[1] for one in packed), _ENTRY)
        starts_us = (hours["start"] + tables.POSTGRES_EPOCH_US).repeat(hours["bytes"] // _ENTRY.itemsize)
        starts_us += entries["second"].astype(np.int64) * SECOND_US
        keys = np.array(replica_ids, np.int64).repeat([len(one[1]) // _ENTRY.itemsize for one in packed])
        inside = (starts_us >= self._span.start_us) & (starts_us < self._span.end_us)
        figures = {name: entries[name].astype(float)[inside] for name in ("weight", *_TPOTS)}
        return {"replica_id": keys[inside], "start_unix_us": starts_us[inside], **figures}
