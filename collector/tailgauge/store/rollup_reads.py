"""Roll-ups over a range, read from the coarsest tables that fit it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.requests import GAPS, LATENCIES, SUCCESSES, Outcome
from tailgauge.model.rollups import Rollup
from tailgauge.model.times import DAY_US, HOUR_US, Range
from tailgauge.store import tables
from tailgauge.store.database import favour_large_reads
from tailgauge.store.fetching import fetch_sums
from tailgauge.store.pieces import pieced_together
from tailgauge.store.rollups import Activity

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


class Detail(NamedTuple):
    """What a reader needs told apart. The less it is, the fewer rows and bytes are read."""

    timed: Collection[str] = _HISTOGRAMS  # The latencies that it needs step by step.
    stand_ins: Mapping[int, int] = {}  # If given: for each replica, the one under whose id it is added up.


def load_rollups(
    connection: sa.Connection,
    whose: Whose,
    span: Range,
    step_us: int,
    latencies: Collection[str] = _HISTOGRAMS,
    stand_ins: Mapping[int, int] | None = None,
) -> list[tuple[Outcome, Rollup]]:
    """Of whole minutes, added up by replica, step and outcome. Other latencies are left empty."""
    favour_large_reads(connection)
    return _added_up(
        connection, _rows(whose, whose.ladder, span, step_us), step_us, latencies, stand_ins or {}
    )


def load_detailed(
    connection: sa.Connection, whose: Whose, span: Range, step_us: int, detail: Detail
) -> list[tuple[Outcome, Rollup]]:
    """The same, but what needs no steps lies whole in one, and is read from the coarsest tables."""
    favour_large_reads(connection)
    fine, coarse = (_rows(whose, whose.ladder, span, one) for one in (step_us, DAY_US))
    summed = [name for name in _HISTOGRAMS if name not in detail.timed]
    if not summed or step_us % max(whose.ladder) == 0:
        return _added_up(connection, fine, step_us, _HISTOGRAMS, detail.stand_ins)
    stepped = _added_up(connection, fine, step_us, detail.timed, detail.stand_ins)
    places = {(outcome, one.replica_id, not one.requests): at for at, (outcome, one) in enumerate(stepped)}
    for outcome, whole in _added_up(connection, coarse, None, summed, detail.stand_ins):
        at = places[outcome, whole.replica_id, not whole.requests]
        stepped[at] = outcome, stepped[at][1]._replace(**{name: getattr(whole, name) for name in summed})
    return stepped


def _added_up(
    connection: sa.Connection,
    rows: sa.Subquery,
    step_us: int | None,
    latencies: Collection[str],
    stand_ins: Mapping[int, int],
) -> list[tuple[Outcome, Rollup]]:
    # An engine's gaps stay apart from its requests.
    keys = [
        _COHORTS.c.outcome,
        _standing_in(rows.c.replica_id, stand_ins),
        rows.c.requests == sa.literal_column("0"),
    ]
    bins = [tables.binned(rows.c.start_time, step_us)] if step_us else []
    query = sa.select(
        *keys[:2],
        tables.unix_us(bins[0] if bins else sa.func.min(rows.c.start_time)),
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
    found = fetch_sums(connection, _with_cohorts(query, rows).group_by(*keys, *bins))
    return [(_OUTCOMES[row[0]], Rollup._make(row[1:])) for row in found]


def _standing_in(replica_id: sa.ColumnElement[int], stand_ins: Mapping[int, int]) -> sa.ColumnElement[int]:
    """A binary search. It holds no parameter, so it can be grouped by."""
    if not stand_ins:
        return replica_id
    ids, others = (
        sa.literal_column(f"('{{{','.join(f'{key:d}' for key in column)}}}'::int8[])", ARRAY(sa.BigInteger))
        for column in zip(*sorted(stand_ins.items()), strict=True)
    )
    found: sa.ColumnElement[int] = others[sa.func.width_bucket(replica_id, ids)]
    return found


def load_ttft_by_band(connection: sa.Connection, whose: Whose, span: Range) -> dict[int | None, bytes]:
    """Of the successful requests in whole minutes, by the lower edge of their prompts' band."""
    rows, band = _rows(whose, tables.ROLLUPS, span, HOUR_US), _COHORTS.c.prompt_band_tokens
    query = _with_cohorts(sa.select(band, tables.joined_bytes(rows.c.ttft_seconds)), rows)
    found = fetch_sums(connection, query.where(_COHORTS.c.outcome.in_(SUCCESSES)).group_by(band))
    return {edge: histogram for edge, histogram in found if histogram}


def load_totals(connection: sa.Connection, span: Range) -> dict[int, Activity]:
    """As `load_activity`, from the coarsest tables."""
    everyone = Whose(list(connection.scalars(sa.select(tables.replicas.c.replica_id))))
    rows = _rows(everyone, tables.TOTALS, span.outer(HOUR_US), DAY_US)
    ends = (sa.func.min(rows.c.first_end_time), sa.func.max(rows.c.last_end_time))
    query = sa.select(rows.c.replica_id, tables.total(rows.c.requests), *ends).group_by(rows.c.replica_id)
    return {key: Activity(*figures) for key, *figures in connection.execute(query)}


def load_cohorts_used(connection: sa.Connection, replica_ids: list[int], span: Range) -> list[int]:
    """In the hours that the range touches."""
    rows = _rows(Whose(replica_ids), tables.ROLLUPS, span.outer(HOUR_US), HOUR_US)
    return list(connection.scalars(sa.select(rows.c.cohort_id).distinct()))


def load_replicas_serving(connection: sa.Connection, whose: Whose, time_range: Range) -> set[int]:
    """Returns the ids of the replicas that served these cohorts in the hours that the range touches."""
    rows = _rows(whose, tables.ROLLUPS, time_range.outer(HOUR_US), HOUR_US)
    return set(connection.scalars(sa.select(rows.c.replica_id).distinct()))


def _with_cohorts(query: Any, rows: sa.Subquery) -> Any:
    return query.join_from(rows, _COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)


def _rows(whose: Whose, ladder: Mapping[int, sa.Table], span: Range, step_us: int) -> sa.Subquery:
    fitting = {grain_us: table for grain_us, table in ladder.items() if step_us % grain_us == 0}
    rows = pieced_together([*_pieces(span, fitting), (tables.rollups_pending, span)], tables.ROLLUP_COLUMNS)
    return sa.select(rows).where(whose.rows_of(rows)).subquery()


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
