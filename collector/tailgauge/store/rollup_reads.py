"""Roll-ups over a range, read from the coarsest tables that fit it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.requests import GAPS, LATENCIES, SUCCESSES, Outcome
from tailgauge.model.rollups import Rollup
from tailgauge.model.times import DAY_US, HOUR_US, Range
from tailgauge.store import tables
from tailgauge.store.binary_rows import fetch_binary
from tailgauge.store.database import favour_large_reads

_HISTOGRAMS = (*LATENCIES, GAPS)
_COHORTS = tables.cohorts
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


class Whose(NamedTuple):
    replica_ids: list[int]
    cohort_ids: list[int] | None = None  # None is all.

    def rows_of(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        own = tables.among(table.c.replica_id, self.replica_ids)
        return own if self.cohort_ids is None else own & tables.among(table.c.cohort_id, self.cohort_ids)

    @property
    def ladder(self) -> Mapping[int, sa.Table]:
        return tables.TOTALS if self.cohort_ids is None else tables.ROLLUPS


def load_rollups(
    connection: sa.Connection,
    whose: Whose,
    span: Range,
    step_us: int,
    latencies: Collection[str] = _HISTOGRAMS,
) -> list[tuple[Outcome, Rollup]]:
    """Of whole minutes, added up by replica, step and outcome. Other latencies are left empty."""
    favour_large_reads(connection)
    rows = _rows(whose, whose.ladder, span, step_us)
    keys = [
        _COHORTS.c.outcome,
        rows.c.replica_id,
        tables.step_of(rows.c.start_time, step_us),
        rows.c.requests == sa.literal_column("0"),  # An engine's gaps stay apart from its requests.
    ]
    query = sa.select(
        *keys[:3],
        sa.literal(0),
        tables.total(rows.c.requests),
        tables.unix_us(sa.func.min(rows.c.first_end_time)),
        tables.unix_us(sa.func.max(rows.c.last_end_time)),
        tables.total(rows.c.prompt_tokens),
        tables.total(rows.c.output_tokens),
        *(
            tables.joined_bytes(rows.c[name]) if name in latencies else sa.literal(b"")
            for name in _HISTOGRAMS
        ),
        tables.total(rows.c.gap_tokens),
    )
    found = fetch_binary(connection, _with_cohorts(query, rows).group_by(*keys))
    return [(_OUTCOMES[row[0]], Rollup._make(row[1:])) for row in found]


def load_timed_rollups(
    connection: sa.Connection, whose: Whose, span: Range, step_us: int, timed: Collection[str]
) -> list[tuple[Outcome, Rollup]]:
    """The same, but each latency that is not `timed` lies whole in one of a replica's steps.

    Those come from the coarsest tables, which have a fraction of the bytes.
    """
    if not (summed := [name for name in _HISTOGRAMS if name not in timed]):
        return load_rollups(connection, whose, span, step_us)
    rollups, rows = (
        load_rollups(connection, whose, span, step_us, timed),
        _rows(whose, whose.ladder, span, DAY_US),
    )
    keys = [_COHORTS.c.outcome, rows.c.replica_id, rows.c.requests == sa.literal_column("0")]
    query = sa.select(*keys, *(tables.joined_bytes(rows.c[name]) for name in summed))
    places = {(outcome, one.replica_id, not one.requests): at for at, (outcome, one) in enumerate(rollups)}
    for name, key, only_gaps, *sums in fetch_binary(connection, _with_cohorts(query, rows).group_by(*keys)):
        outcome, rollup = rollups[at := places[name, key, only_gaps]]
        rollups[at] = outcome, rollup._replace(**dict(zip(summed, sums, strict=True)))
    return rollups


def load_ttft_by_band(connection: sa.Connection, whose: Whose, span: Range) -> dict[int | None, bytes]:
    """Of the successful requests in whole minutes, by the lower edge of their prompts' band."""
    rows, band = _rows(whose, tables.ROLLUPS, span, HOUR_US), _COHORTS.c.prompt_band_tokens
    query = _with_cohorts(sa.select(band, tables.joined_bytes(rows.c.ttft_seconds)), rows)
    found = fetch_binary(connection, query.where(_COHORTS.c.outcome.in_(SUCCESSES)).group_by(band))
    return {edge: histogram for edge, histogram in found if histogram}


def load_cohorts_used(connection: sa.Connection, replica_ids: list[int], span: Range) -> list[int]:
    """In the hours that the range touches."""
    rows = _rows(Whose(replica_ids), tables.ROLLUPS, span.outer(HOUR_US), HOUR_US)
    return list(connection.scalars(sa.select(rows.c.cohort_id).distinct()))


def _with_cohorts(query: Any, rows: sa.Subquery) -> Any:
    return query.join_from(rows, _COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)


def _rows(whose: Whose, ladder: Mapping[int, sa.Table], span: Range, step_us: int) -> sa.Subquery:
    fitting = {grain_us: table for grain_us, table in ladder.items() if step_us % grain_us == 0}
    return sa.union_all(
        *(
            sa.select(*(table.c[name] for name in tables.ROLLUP_COLUMNS)).where(
                whose.rows_of(table), tables.within(table.c.start_time, part)
            )
            for table, part in (*_pieces(span, fitting), (tables.rollups_pending, span))
        )
    ).subquery()


def _pieces(span: Range, ladder: Mapping[int, sa.Table]) -> Iterator[tuple[sa.Table, Range]]:
    """The coarsest steps in the middle, and finer ones towards the ends."""
    if not (span.length_us and ladder):
        return
    finer = dict(ladder)
    table, middle = finer.pop(grain_us := max(ladder)), span.inner(grain_us)
    if middle.length_us:
        yield table, middle
    for end in span.around(middle):
        yield from _pieces(end, finer)
