"""A digest of each replica's windows in an hour, so that the tail of a long range is explained from few rows.

The windows are ranked by their slowest request, and cut into bands that grow with the rank. The middle
one of each band stands for it, so the slowest are all there and the rest are thinned.
"""

import numpy as np
import pandas as pd
import sqlalchemy as sa

from tailgauge.model.times import HOUR_US, SECOND_US, Range
from tailgauge.store import tables
from tailgauge.store.binary_rows import fetch_binary

TAILS = tables.table(
    "tails_hour",
    ["replica_id", "start_time"],
    replica_id=sa.BigInteger,
    start_time=tables.Instant,
    windows=sa.LargeBinary,
)

_TPOTS = [f"{name}_tpot_seconds" for name in ("slowest", "slowest_expected", "observed", "expected")]
_ENTRY = np.dtype([("weight", ">i2"), ("second", ">i2"), *((name, ">f4") for name in _TPOTS)])
_DIGEST = sa.text(f"""
    INSERT INTO tails_hour
    SELECT replica_id, hour, string_agg(entry, '' ORDER BY first) FROM (
        SELECT replica_id, hour, min(place) AS first,
            int2send(count(*)::int2) || (array_agg(figures ORDER BY place))[(count(*) + 1) / 2] AS entry
        FROM (
            SELECT replica_id, hour, int2send(date_part('epoch', start_time - hour)::int2)
                || {" || ".join(f"float4send(coalesce({name}, 'NaN'))" for name in _TPOTS)} AS figures,
                row_number() OVER (
                    PARTITION BY replica_id, hour ORDER BY slowest_tpot_seconds DESC NULLS LAST, start_time
                ) AS place
            FROM (SELECT *, date_bin('1 hour', start_time, 'epoch') AS hour FROM replica_windows) AS windows
            WHERE replica_id = :replica_id AND start_time >= :start AND start_time < :end
                AND coalesce(slowest_tpot_seconds, observed_tpot_seconds) IS NOT NULL
        ) AS ranked GROUP BY replica_id, hour, floor(3 * ln(place))
    ) AS bands GROUP BY replica_id, hour
    ON CONFLICT (replica_id, start_time) DO UPDATE SET windows = excluded.windows
""").bindparams(
    sa.bindparam("replica_id", type_=sa.BigInteger),
    *(sa.bindparam(name, type_=tables.Instant) for name in ("start", "end")),
)


def digest_hours(connection: sa.Connection, replica_id: int, span: Range) -> None:
    start_us, end_us = span.outer(HOUR_US)
    connection.execute(_DIGEST, {"replica_id": replica_id, "start": start_us, "end": end_us})


def load_digests(connection: sa.Connection, replica_ids: list[int], span: Range) -> pd.DataFrame:
    """Windows in the range, each with the `weight` of those that it stands for."""
    query = sa.select(TAILS.c.replica_id, tables.step_of(TAILS.c.start_time, HOUR_US), TAILS.c.windows).where(
        tables.among(TAILS.c.replica_id, replica_ids), tables.within(TAILS.c.start_time, span.outer(HOUR_US))
    )
    rows = fetch_binary(connection, query)
    keys, hours_us, digests = zip(*rows, strict=True) if rows else ((), (), ())
    entries = np.frombuffer(b"".join(digests), _ENTRY)
    sizes = np.fromiter(map(len, digests), np.int64) // _ENTRY.itemsize
    starts_us = np.array(hours_us, np.int64).repeat(sizes) + entries["second"].astype(np.int64) * SECOND_US
    inside = (starts_us >= span.start_us) & (starts_us < span.end_us)
    columns = {"replica_id": np.array(keys, np.int64).repeat(sizes), "start_unix_us": starts_us}
    columns |= {name: entries[name].astype(float) for name in ("weight", *_TPOTS)}
    return pd.DataFrame({name: column[inside] for name, column in columns.items()}, copy=False)
