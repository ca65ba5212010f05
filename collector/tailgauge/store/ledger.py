"""The ledger over the stored sums: whole hours in the middle of a range, and minutes at its ends."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sqlalchemy as sa

from tailgauge.model.activity import Activity, Rows
from tailgauge.model.ledger import Audience, Cell, Counts, Meter, Tally
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import Outcome, Vantage, Viewpoint, source_family
from tailgauge.model.retention import Data
from tailgauge.model.skips import Loss, rename_losses
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE, Range
from tailgauge.store import tables
from tailgauge.store.activity import (
    load_activity_counts,
    load_first_requests,
    load_lifetimes,
    load_tenant_counts,
)
from tailgauge.store.database import favour_large_reads
from tailgauge.store.expired import expired_ranges
from tailgauge.store.pieces import pieced_together
from tailgauge.store.skips import load_losses

_REPLICAS, _COHORTS = tables.replicas, tables.cohorts
_SUMS = ("requests", "prompt_tokens", "output_tokens", "gap_tokens")
_COUNTED = _REPLICAS.c.role.is_(None)


@lru_cache(maxsize=65536)
def _audience(
    deployment: str, model: str | None, tenant: str | None, vantage: str, simulated: bool, source: str | None
) -> Audience:
    return Audience(deployment, model, tenant, Vantage(vantage), simulated, source_family(source))


class StoredLedger:
    """Give it a snapshot, so that its answers agree with each other."""

    def __init__(
        self, connection: sa.Connection, replica_ids: list[int] | None = None, pooled: bool = False
    ) -> None:
        """Cells and tallies can be narrowed to some replicas. Pooled cells name no model, tenant or band."""
        self._connection, self._replica_ids = connection, replica_ids
        self._rollups = tables.TOTALS if pooled else tables.ROLLUPS
        favour_large_reads(connection)

    def cells(self, span: Range, metric: Latency | None) -> list[Cell]:
        names = ["replica_id", "cohort_id", *_SUMS, *([metric.column] if metric else [])]
        rows = _rows(self._rollups[MINUTE_US], self._rollups[HOUR_US], span, names, tables.rollups_pending)
        # Adding up by the two ids comes first, as it is far quicker than by the names.
        ids = [
            rows.c.replica_id,
            rows.c.cohort_id,
            (rows.c.requests == sa.literal_column("0")).label("only_gaps"),
        ]
        sums = [tables.total(rows.c[name]).label(name) for name in _SUMS]
        values = tables.joined_bytes(rows.c[metric.column]) if metric else sa.cast(sa.null(), sa.LargeBinary)
        rows = (
            sa.select(*ids, *sums, values.label("histogram")).where(self._own(rows)).group_by(*ids).subquery()
        )
        totals = [*(tables.total(rows.c[name]) for name in _SUMS), tables.joined_bytes(rows.c.histogram)]
        found = self._by_cohort(rows, totals, _COUNTED | rows.c.only_gaps)
        return [cell._replace(values=cell.values or b"") for cell in found]

    def exact_cells(self, span: Range, metric: Latency, deployment: str) -> list[Cell]:
        table = tables.requests
        sums = [
            sa.func.count(),
            *(sa.func.coalesce(tables.total(table.c[name]), 0) for name in _SUMS[1:3]),
            sa.literal(0),
        ]
        own = sa.select(_REPLICAS.c.replica_id).where(_REPLICAS.c.deployment == deployment)
        chosen = tables.among(table.c.replica_id, list(self._connection.scalars(own)))
        found = self._by_cohort(
            table,
            [*sums, tables.joined_bytes(sa.func.float8send(table.c[metric.column]))],
            _COUNTED & chosen & tables.within(table.c.end_time, span),
        )
        return [
            cell._replace(values=np.frombuffer(cell.values or b"", ">f8").astype(float)) for cell in found
        ]

    def expired(self, span: Range) -> Range | None:
        gone = [one for one in self._expired if one.overlaps(span)]
        return Range(gone[0].start_us, gone[-1].end_us).cut_to(span) if gone else None

    @cached_property
    def _expired(self) -> list[Range]:
        return expired_ranges(self._connection, Data.REQUESTS, PLAUSIBLE, self._replica_ids)

    def tallies(self, span: Range) -> dict[int, list[Tally]]:
        names = ["replica_id", "rule_id", "audience_id", *Counts._fields]
        rows = _rows(tables.tallies_minute, tables.tallies_hour, span, names)
        keys = [rows.c.rule_id, *_audience_columns(tables.audiences)]
        query = (
            sa.select(*keys, *(tables.total(rows.c[name]) for name in Counts._fields))
            .join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
            .join(tables.audiences, tables.audiences.c.audience_id == rows.c.audience_id)
        )
        found: dict[int, list[Tally]] = {}
        for rule_id, *row in self._connection.execute(query.where(_COUNTED, self._own(rows)).group_by(*keys)):
            found.setdefault(rule_id, []).append(Tally(_audience(*row[:6]), Counts(*row[6:])))
        return found

    def meters(self, span: Range) -> dict[str, Meter]:
        rows = _rows(tables.meters_minute, tables.meters_hour, span, ["deployment", *Meter._fields])
        query = sa.select(rows.c.deployment, *(sa.func.sum(rows.c[name]) for name in Meter._fields))
        return {
            name: Meter(*sums) for name, *sums in self._connection.execute(query.group_by(rows.c.deployment))
        }

    def losses(self, span: Range) -> list[Loss]:
        if not (losses := load_losses(self._connection, span)):
            return []
        joins = sa.select(_REPLICAS.c.provisional_name, _REPLICAS.c.deployment).distinct()
        return rename_losses(losses, self._connection.execute(joins))

    def lifetimes(self) -> dict[tuple[str, Viewpoint], Range]:
        return load_lifetimes(self._connection)

    def activity(
        self, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
    ) -> dict[str, Activity]:
        return load_activity_counts(self._connection, ranges, step_us, deployments)

    def tenant_counts(
        self, span: Range, step_us: int, deployments: Collection[str]
    ) -> dict[tuple[str, Viewpoint], Rows]:
        return load_tenant_counts(self._connection, span, step_us, deployments)

    def first_requests(self, span: Range, label: str) -> dict[str | None, int]:
        return load_first_requests(self._connection, span, label)

    def _own(self, rows: sa.FromClause) -> sa.ColumnElement[bool]:
        return sa.true() if self._replica_ids is None else tables.among(rows.c.replica_id, self._replica_ids)

    def _by_cohort(
        self, rows: sa.FromClause, sums: Sequence[Any], chosen: sa.ColumnElement[bool]
    ) -> list[Cell]:
        keys = [*_audience_columns(_COHORTS), _COHORTS.c.prompt_band_tokens, _COHORTS.c.outcome]
        query = (
            sa.select(*keys, *sums)
            .join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
            .join(_COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)
            .where(chosen)
            .group_by(*keys)
        )
        return [
            Cell(_audience(*row[:6]), row[6], Outcome(row[7]), *row[8:])
            for row in self._connection.execute(query)
        ]


def _audience_columns(source: sa.Table) -> list[sa.ColumnElement[Any]]:
    return [
        _REPLICAS.c.deployment,
        source.c.model,
        source.c.tenant,
        source.c.vantage,
        _REPLICAS.c.simulated,
        sa.func.coalesce(_REPLICAS.c.view, _REPLICAS.c.source),
    ]


def _rows(
    minutes: sa.Table, hours: sa.Table, span: Range, names: Sequence[str], pending: sa.Table | None = None
) -> sa.Subquery:
    middle = span.inner(HOUR_US)
    parts = [(hours, middle), (minutes, Range(span.start_us, middle.start_us))]
    parts += [(minutes, Range(middle.end_us, span.end_us)), *([] if pending is None else [(pending, span)])]
    return pieced_together(
        [(table, part) for table, part in parts if part.length_us or table is hours], names
    )
