"""Writes the good and bad counts of objectives, and the meters. Both are kept by minute and by hour."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from tailgauge.model.ledger import Audience, Counts, Meter
from tailgauge.model.names import stable_id
from tailgauge.model.objectives import EACH
from tailgauge.model.requests import LATENCIES, Cohort
from tailgauge.model.retention import Data
from tailgauge.model.times import HOUR_US, Range, without
from tailgauge.store import tables
from tailgauge.store.cohorts import load_cohorts
from tailgauge.store.database import Database, insert_new, upsert_from
from tailgauge.store.expired import expired_ranges
from tailgauge.store.terms import load_history

_MEASURES = (*LATENCIES, "output_tokens")
_ROW = np.dtype([("end_unix_us", ">i8"), ("cohort_id", ">i8"), *((name, ">f8") for name in _MEASURES)])


def prepare_tallies(database: Database, span: Range) -> None:
    for table in (tables.tallies_minute, tables.tallies_hour):
        database.prepare(table, [span.start_us])


def prepare_meters(database: Database, span: Range) -> None:
    for table in (tables.meters_minute, tables.meters_hour, tables.gpu_flags_hour):
        database.prepare(table, [span.start_us])


def load_for_counting(
    connection: sa.Connection, replica_id: int, span: Range
) -> tuple[pd.DataFrame, dict[int, Cohort]]:
    """The rows come as one string of bytes, which is ten times as fast."""
    table = tables.requests
    unknown: Any = sa.literal_column("'NaN'::float8")
    parts = [sa.func.timestamptz_send(table.c.end_time), sa.func.int8send(table.c.cohort_id)]
    parts += [sa.func.float8send(sa.func.coalesce(table.c[name], unknown)) for name in _MEASURES]
    row: Any = parts[0]
    for part in parts[1:]:
        row = row.op("||")(part)
    chosen = (table.c.replica_id == replica_id) & tables.within(table.c.end_time, span)
    rows = np.frombuffer(connection.scalar(sa.select(tables.joined_bytes(row)).where(chosen)) or b"", _ROW)
    frame = pd.DataFrame(rows.astype(_ROW.newbyteorder("=")))
    frame["end_unix_us"] += tables.POSTGRES_EPOCH_US
    return frame, load_cohorts(connection, frame["cohort_id"].unique().tolist())


def save_tallies(
    connection: sa.Connection,
    replica_id: int,
    span: Range,
    minutes: Sequence[tuple[int, int, Audience, Counts]],
) -> None:
    """The range lies within one hour. Nothing is deleted, so counts outlive their requests."""
    if not minutes:
        return
    ids = {one: stable_id(one.model, one.tenant, one.vantage) for one in {entry[2] for entry in minutes}}
    insert_new(
        connection,
        tables.audiences,
        [
            {"audience_id": key, "model": one.model, "tenant": one.tenant, "vantage": one.vantage}
            for one, key in ids.items()
        ],
    )
    rows = [(start_us, rule_id, ids[audience], *counts) for rule_id, start_us, audience, counts in minutes]
    names = ["start_time", "rule_id", "audience_id", *Counts._fields]
    given = tables.unnested(names, rows)
    start_time = sa.func.to_timestamp(given.c.start_time // 10**6)
    source = sa.select(
        sa.literal(replica_id, sa.BigInteger), start_time, *(given.c[name] for name in names[1:])
    )
    upsert_from(connection, tables.tallies_minute, ["replica_id", *names], source)
    _add_up_hour(connection, tables.tallies_minute, tables.tallies_hour, "replica_id", replica_id, span)


def clear_tallies(connection: sa.Connection, replica_id: int, minute: Range) -> None:
    """Deletes a minute's counts, for it to be counted again without requests that were taken back."""
    for table, time_range in ((tables.tallies_minute, minute), (tables.tallies_hour, minute.outer(HOUR_US))):
        chosen = (table.c.replica_id == replica_id) & tables.within(table.c.start_time, time_range)
        connection.execute(sa.delete(table).where(chosen))
    _add_up_hour(connection, tables.tallies_minute, tables.tallies_hour, "replica_id", replica_id, minute)


def forget_tallies(connection: sa.Connection, replica_id: int) -> None:
    """After a join, those of other deployments' objectives. The rest hold, and their requests may be gone."""
    replicas = tables.replicas
    deployment = connection.scalar(
        sa.select(replicas.c.deployment).where(replicas.c.replica_id == replica_id)
    )
    written = (one for change in load_history(connection).changes for one in change.terms.objectives)
    fitting = [one.rule_id for one in written if one.deployment in (None, EACH, deployment)]
    for table in (tables.tallies_minute, tables.tallies_hour):
        others = table.c.rule_id.not_in(fitting)
        connection.execute(sa.delete(table).where(table.c.replica_id == replica_id, others))


def save_meters(
    connection: sa.Connection, node: str, span: Range, minutes: Iterable[tuple[int, str, Meter]]
) -> None:
    """Late spans can give a GPU to another deployment, so the rows are replaced wherever samples are left."""
    node_id, table = stable_id(node), tables.meters_minute
    parts = without(span, expired_ranges(connection, Data.SAMPLES, span, [node_id]))
    rows = [
        {"node_id": node_id, "start_time": start_us, "deployment": name, **meter._asdict()}
        for start_us, name, meter in minutes
        if any(part.start_us <= start_us < part.end_us for part in parts)
    ]
    if rows:
        for own, part in (*((table, part) for part in parts), (tables.meters_hour, span.outer(HOUR_US))):
            connection.execute(
                sa.delete(own).where(own.c.node_id == node_id, tables.within(own.c.start_time, part))
            )
        connection.execute(sa.insert(table), rows)
        _add_up_hour(connection, table, tables.meters_hour, "node_id", node_id, span)


def _add_up_hour(
    connection: sa.Connection, minutes: sa.Table, hours: sa.Table, owner: str, owner_id: int, span: Range
) -> None:
    hour = span.outer(HOUR_US)
    keys = [column for column in minutes.primary_key if column.name != "start_time"]
    sums = [column for column in minutes.c if not column.primary_key]
    source = sa.select(sa.literal(hour.start_us, tables.Instant), *keys, *map(sa.func.sum, sums)).where(
        minutes.c[owner] == owner_id, tables.within(minutes.c.start_time, hour)
    )
    names = ["start_time", *(column.name for column in (*keys, *sums))]
    upsert_from(connection, hours, names, source.group_by(*keys))
