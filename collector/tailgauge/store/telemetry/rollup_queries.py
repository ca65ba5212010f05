"""Reads the roll-ups of a time range, from the tables with the longest steps that fit into it.

For example, 09:58 to 13:07 is read as two minutes, three hours, five minutes and two more minutes. The rows
that are still pending are always added.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES, Outcome
from tailgauge.model.telemetry.rollups import HISTOGRAM_COLUMNS, Rollup
from tailgauge.model.times import DAY_US, HOUR_US, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.db.bulk import fetch_aggregates
from tailgauge.store.db.database import tune_for_large_reads
from tailgauge.store.telemetry.rollups import ReplicaActivity

_OUTCOMES_BY_VALUE = {outcome.value: outcome for outcome in Outcome}  # Faster than calling the enum.


class RequestFilter(NamedTuple):
    """Selects the requests of some replicas, and optionally only those of some cohorts."""

    replica_ids: list[int]
    cohort_ids: list[int] | None = None  # None selects every cohort.

    def build_condition(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        """Returns the filter as a condition on a table that has `replica_id` and `cohort_id`."""
        condition = sql.is_among(table.c.replica_id, self.replica_ids)
        if self.cohort_ids is not None:
            condition &= sql.is_among(table.c.cohort_id, self.cohort_ids)
        return condition

    @property
    def tables_by_step(self) -> Mapping[int, sa.Table]:
        """The smallest roll-up tables that can answer for this filter. Totals cannot tell cohorts apart."""
        return tables.TOTALS_BY_STEP if self.cohort_ids is None else tables.ROLLUPS_BY_STEP


class RollupDetail(NamedTuple):
    """How much detail a caller needs. The less it asks for, the fewer rows and bytes are read."""

    # The latencies that it needs for each time step. The others are needed only for the whole range.
    stepped_latencies: Collection[str] = HISTOGRAM_COLUMNS
    # Replicas that need not be told apart are added up under one of their ids. Unless this is empty, it maps
    # the id of every replica that is read to the id that represents it.
    representative_ids: Mapping[int, int] = {}


def load_rollups(
    connection: sa.Connection,
    request_filter: RequestFilter,
    time_range: TimeRange,
    step_us: int,
    latencies: Collection[str] = HISTOGRAM_COLUMNS,
    representative_ids: Mapping[int, int] | None = None,
) -> list[tuple[Outcome, Rollup]]:
    """Loads a roll-up for each outcome, replica and time step. The range must consist of whole minutes.

    Only the histograms of `latencies` are filled. Cohorts are added together, so `cohort_id` is 0. An
    engine's gap spans get separate roll-ups, which have no requests. For `representative_ids`, see
    `RollupDetail`.
    """
    tune_for_large_reads(connection)
    rows = _select_rollups(request_filter, request_filter.tables_by_step, time_range, step_us)
    return _sum_rollups(connection, rows, step_us, latencies, representative_ids or {})


def load_rollups_in_detail(
    connection: sa.Connection,
    request_filter: RequestFilter,
    time_range: TimeRange,
    step_us: int,
    detail: RollupDetail,
) -> list[tuple[Outcome, Rollup]]:
    """Like `load_rollups`, but it fills every histogram and saves work on those not needed for each step.

    Such a histogram is read for the whole range from the tables with the longest steps, and put into just
    one of the replica's roll-ups. So it is correct only once the roll-ups are added up.
    """
    tune_for_large_reads(connection)
    tables_by_step = request_filter.tables_by_step
    stepped_rows = _select_rollups(request_filter, tables_by_step, time_range, step_us)
    overall_latencies = [name for name in HISTOGRAM_COLUMNS if name not in detail.stepped_latencies]
    uses_longest_steps = step_us % max(tables_by_step) == 0
    if not overall_latencies or uses_longest_steps:
        return _sum_rollups(connection, stepped_rows, step_us, HISTOGRAM_COLUMNS, detail.representative_ids)

    rollups = _sum_rollups(
        connection, stepped_rows, step_us, detail.stepped_latencies, detail.representative_ids
    )
    coarse_rows = _select_rollups(request_filter, tables_by_step, time_range, DAY_US)
    overall = _sum_rollups(connection, coarse_rows, None, overall_latencies, detail.representative_ids)
    index_by_group = {_get_group(outcome, rollup): index for index, (outcome, rollup) in enumerate(rollups)}
    for outcome, overall_rollup in overall:
        index = index_by_group[_get_group(outcome, overall_rollup)]
        histograms = {name: getattr(overall_rollup, name) for name in overall_latencies}
        _, stepped_rollup = rollups[index]
        rollups[index] = outcome, stepped_rollup._replace(**histograms)
    return rollups


def load_ttft_by_band(
    connection: sa.Connection, request_filter: RequestFilter, time_range: TimeRange
) -> dict[int | None, bytes]:
    """Loads a TTFT histogram of the successful requests for each band of prompt lengths, by its lower edge.

    The range must consist of whole minutes.
    """
    rows = _select_rollups(request_filter, tables.ROLLUPS_BY_STEP, time_range, HOUR_US)
    band_column = tables.cohorts.c.prompt_band_tokens
    query = (
        _join_cohorts(sa.select(band_column, sql.concatenate_bytes(rows.c.ttft_seconds)), rows)
        .where(tables.cohorts.c.outcome.in_(SUCCESS_OUTCOMES))
        .group_by(band_column)
    )
    return {band: histogram for band, histogram in fetch_aggregates(connection, query) if histogram}


def load_activity_coarsely(connection: sa.Connection, time_range: TimeRange) -> dict[int, ReplicaActivity]:
    """Returns the same as `rollups.load_activity`, but reads fewer rows when the range is long."""
    every_replica = RequestFilter(list(connection.scalars(sa.select(tables.replicas.c.replica_id))))
    rows = _select_rollups(every_replica, tables.TOTALS_BY_STEP, time_range.align_outward(HOUR_US), DAY_US)
    query = sa.select(
        rows.c.replica_id,
        sql.sum_as_bigint(rows.c.requests),
        sa.func.min(rows.c.first_end_time),
        sa.func.max(rows.c.last_end_time),
    ).group_by(rows.c.replica_id)
    return {replica_id: ReplicaActivity(*values) for replica_id, *values in connection.execute(query)}


def load_used_cohort_ids(
    connection: sa.Connection, replica_ids: list[int], time_range: TimeRange
) -> list[int]:
    """Returns the ids of the cohorts that these replicas served in the hours that the range touches."""
    hours = time_range.align_outward(HOUR_US)
    rows = _select_rollups(RequestFilter(replica_ids), tables.ROLLUPS_BY_STEP, hours, HOUR_US)
    return list(connection.scalars(sa.select(rows.c.cohort_id).distinct()))


def load_serving_replica_ids(
    connection: sa.Connection, request_filter: RequestFilter, time_range: TimeRange
) -> set[int]:
    """Returns the ids of the replicas that had matching requests in the hours that the range touches."""
    rows = _select_rollups(request_filter, tables.ROLLUPS_BY_STEP, time_range.align_outward(HOUR_US), HOUR_US)
    return set(connection.scalars(sa.select(rows.c.replica_id).distinct()))


def load_busiest_tenants(
    connection: sa.Connection, time_range: TimeRange, count: int
) -> list[tuple[str, str]]:
    """Returns the busiest pairs of deployment and tenant in the hours that the range touches."""
    hours = time_range.align_outward(HOUR_US)
    pieces = [(tables.rollups_hour, hours), (tables.rollups_pending, hours)]
    rows = sql.union_time_ranges(pieces, tables.ROLLUP_COLUMNS)
    names = (tables.replicas.c.deployment, tables.cohorts.c.tenant)
    query = (
        _join_cohorts(sa.select(*names), rows)
        .join(tables.replicas, tables.replicas.c.replica_id == rows.c.replica_id)
        .where(tables.cohorts.c.tenant.is_not(None))
        .group_by(*names)
        .order_by(sa.func.sum(rows.c.requests).desc(), *names)
        .limit(count)
    )
    return [(deployment, tenant) for deployment, tenant in connection.execute(query)]


def _get_group(outcome: Outcome, rollup: Rollup) -> tuple[Outcome, int, bool]:
    """Returns what `_sum_rollups` grouped this roll-up by, apart from its time step."""
    return outcome, rollup.replica_id, rollup.requests == 0


def _sum_rollups(
    connection: sa.Connection,
    rows: sa.Subquery,
    step_us: int | None,
    latencies: Collection[str],
    representative_ids: Mapping[int, int],
) -> list[tuple[Outcome, Rollup]]:
    """Adds rows up in the database by outcome, replica and time step. A step of None covers all times."""
    replica_id = _map_to_representative(rows.c.replica_id, representative_ids)
    is_from_gap_spans = rows.c.requests == sa.literal_column("0")
    group_by = [tables.cohorts.c.outcome, replica_id, is_from_gap_spans]
    if step_us:
        start_time = sql.floor_time(rows.c.start_time, step_us)
        group_by.append(start_time)
    else:
        start_time = sa.func.min(rows.c.start_time)
    histograms = (
        sql.concatenate_bytes(rows.c[name]) if name in latencies else sa.literal(b"")
        for name in HISTOGRAM_COLUMNS
    )
    # After the outcome, the columns are the fields of `Rollup`.
    query = sa.select(
        tables.cohorts.c.outcome,
        replica_id,
        sql.to_unix_us(start_time),
        sa.literal(0),
        sql.sum_as_bigint(rows.c.requests),
        sql.to_unix_us(sa.func.min(rows.c.first_end_time)),
        sql.to_unix_us(sa.func.max(rows.c.last_end_time)),
        sql.sum_as_bigint(rows.c.prompt_tokens),
        sql.sum_as_bigint(rows.c.output_tokens),
        *histograms,
        sql.sum_as_bigint(rows.c.gap_tokens),
    )
    sums = fetch_aggregates(connection, _join_cohorts(query, rows).group_by(*group_by))
    return [(_OUTCOMES_BY_VALUE[row[0]], Rollup._make(row[1:])) for row in sums]


def _map_to_representative(
    replica_id: sa.ColumnElement[int], representative_ids: Mapping[int, int]
) -> sa.ColumnElement[int]:
    """Returns an expression that maps a replica's id to the id that represents it.

    `width_bucket` does a binary search in the sorted ids. The arrays are written into the SQL, because an
    expression with bound parameters cannot be grouped by.
    """
    if not representative_ids:
        return replica_id
    sorted_ids = sorted(representative_ids)
    targets = _to_array_literal([representative_ids[source_id] for source_id in sorted_ids])
    position = sa.func.width_bucket(replica_id, _to_array_literal(sorted_ids))
    representative_id: sa.ColumnElement[int] = targets[position]
    return representative_id


def _to_array_literal(ids: list[int]) -> sa.ColumnElement[Any]:
    return sa.literal_column(f"('{sql.format_array(map(int, ids))}'::int8[])", ARRAY(sa.BigInteger))


def _join_cohorts(query: Any, rows: sa.Subquery) -> Any:
    return query.join_from(rows, tables.cohorts, tables.cohorts.c.cohort_id == rows.c.cohort_id)


def _select_rollups(
    request_filter: RequestFilter, tables_by_step: Mapping[int, sa.Table], time_range: TimeRange, step_us: int
) -> sa.Subquery:
    """Selects rows that cover the range once, none of which crosses a boundary between steps of `step_us`."""
    usable_tables = {
        table_step_us: table
        for table_step_us, table in tables_by_step.items()
        if step_us % table_step_us == 0
    }
    pieces = [*_split_by_table(time_range, usable_tables), (tables.rollups_pending, time_range)]
    rows = sql.union_time_ranges(pieces, tables.ROLLUP_COLUMNS)
    return sa.select(rows).where(request_filter.build_condition(rows)).subquery()


def _split_by_table(
    time_range: TimeRange, tables_by_step: Mapping[int, sa.Table]
) -> Iterator[tuple[sa.Table, TimeRange]]:
    """Cuts a range into pieces with their tables: long steps in the middle, shorter ones at the ends."""
    if not time_range.length_us or not tables_by_step:
        return
    shorter_steps = dict(tables_by_step)
    longest_step_us = max(tables_by_step)
    table = shorter_steps.pop(longest_step_us)
    middle = time_range.align_inward(longest_step_us)
    if middle.length_us:
        yield table, middle
    for remainder in time_range.split_around(middle):
        yield from _split_by_table(remainder, shorter_steps)
