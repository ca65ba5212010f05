"""Loads from Postgres the sums that are needed to evaluate objectives.

A range is read from the hourly tables where it covers whole hours, and from the minute tables at its two
ends.
"""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sqlalchemy as sa

from tailgauge.model.retention import DataKind
from tailgauge.model.slo.activity import CountRows, DeploymentActivity
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.sli import CohortTotals, DeploymentUsage, LabeledCounts, SliCounts, SliLabels
from tailgauge.model.telemetry.replicas import Replica, Vantage, Viewpoint, get_source_family
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.telemetry.skips import RequestLoss, apply_joins_to_losses
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.db.database import tune_for_large_reads
from tailgauge.store.latency.engine_queries import load_engine_activity, load_engine_rollups
from tailgauge.store.retention.expiry import load_expired_ranges
from tailgauge.store.slo import activity
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.skips import load_losses

_REPLICAS = tables.replicas
_COHORTS = tables.cohorts
# The columns of a roll-up that are added up, in the order of `CohortTotals`.
_SUMMED_COLUMNS = ("requests", "prompt_tokens", "output_tokens", "gap_tokens")
_LABEL_COUNT = len(SliLabels._fields)
# A replica with a role serves only the prefill or the decode leg. Its requests count after the legs are
# joined.
_SERVES_WHOLE_REQUESTS = _REPLICAS.c.role.is_(None)


class DatabaseSliSource:
    """An `SliSource` on the collector's database. `SliSource` documents the methods."""

    def __init__(
        self,
        connection: sa.Connection,
        replica_ids: list[int] | None = None,
        use_totals: bool = False,
        metrics_deployments: Collection[str] | None = None,
    ) -> None:
        """`connection` should be a snapshot, so that the results agree with each other.

        `replica_ids` restricts totals and SLI counts to those replicas. With `use_totals`, cohort totals come
        from the smaller tables that do not tell models, tenants or prompt lengths apart. With
        `metrics_deployments`, only those deployments have engine totals.
        """
        self._connection = connection
        self._replica_ids = replica_ids
        self._rollup_tables = tables.TOTALS_BY_STEP if use_totals else tables.ROLLUPS_BY_STEP
        self._metrics_deployments = metrics_deployments
        tune_for_large_reads(connection)

    def load_cohort_totals(self, time_range: TimeRange, metric: LatencyMetric | None) -> list[CohortTotals]:
        """Sums the roll-ups, including pending ones, and merges their histograms of `metric`."""
        column_names = ["replica_id", "cohort_id", *_SUMMED_COLUMNS]
        if metric:
            column_names.append(metric.column)
        minute_table = self._rollup_tables[MINUTE_US]
        hour_table = self._rollup_tables[HOUR_US]
        rollups = _union_hours_and_minutes(
            minute_table, hour_table, time_range, column_names, tables.rollups_pending
        )

        # The rows are first summed by their two ids, which is far quicker than by their labels.
        has_only_gaps = (rollups.c.requests == sa.literal_column("0")).label("only_gaps")
        keys = [rollups.c.replica_id, rollups.c.cohort_id, has_only_gaps]
        sums = [sql.sum_as_bigint(rollups.c[name]).label(name) for name in _SUMMED_COLUMNS]
        # Histograms are merged by concatenating them.
        histogram = (
            sql.concatenate_bytes(rollups.c[metric.column]) if metric else sa.cast(sa.null(), sa.LargeBinary)
        )
        by_id = (
            sa.select(*keys, *sums, histogram.label("histogram"))
            .where(self._is_selected_replica(rollups))
            .group_by(*keys)
            .subquery()
        )

        aggregates = [
            *(sql.sum_as_bigint(by_id.c[name]) for name in _SUMMED_COLUMNS),
            sql.concatenate_bytes(by_id.c.histogram),
        ]
        # A decode replica's token gaps are the user's, although its requests are only legs.
        cohorts = self._sum_by_labels(by_id, aggregates, _SERVES_WHOLE_REQUESTS | by_id.c.only_gaps)
        return [cohort._replace(values=cohort.values or b"") for cohort in cohorts]

    def load_exact_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric, deployment: str
    ) -> list[CohortTotals]:
        """Sums the single requests, and fetches their latencies as packed floats."""
        requests = tables.requests
        aggregates = [
            sa.func.count(),
            sa.func.coalesce(sql.sum_as_bigint(requests.c.prompt_tokens), 0),
            sa.func.coalesce(sql.sum_as_bigint(requests.c.output_tokens), 0),
            sa.literal(0),  # Token gaps are never read this way.
            sql.concatenate_bytes(sa.func.float8send(requests.c[metric.column])),
        ]
        replicas_query = sa.select(_REPLICAS.c.replica_id).where(_REPLICAS.c.deployment == deployment)
        replica_ids = list(self._connection.scalars(replicas_query))
        condition = (
            _SERVES_WHOLE_REQUESTS
            & sql.is_among(requests.c.replica_id, replica_ids)
            & sql.is_within(requests.c.end_time, time_range)
        )
        return [
            cohort._replace(values=np.frombuffer(cohort.values or b"", ">f8").astype(float))
            for cohort in self._sum_by_labels(requests, aggregates, condition)
        ]

    def find_expired_range(self, time_range: TimeRange) -> TimeRange | None:
        overlapping = [expired for expired in self._expired_ranges if expired.overlaps(time_range)]
        if not overlapping:
            return None
        return TimeRange(overlapping[0].start_us, overlapping[-1].end_us).clip_to(time_range)

    def load_sli_counts(self, time_range: TimeRange) -> dict[int, list[LabeledCounts]]:
        column_names = ["replica_id", "rule_id", "audience_id", *SliCounts._fields]
        rows = _union_hours_and_minutes(tables.tallies_minute, tables.tallies_hour, time_range, column_names)
        keys = [rows.c.rule_id, *_list_label_columns(tables.audiences)]
        query = (
            sa.select(*keys, *(sql.sum_as_bigint(rows.c[name]) for name in SliCounts._fields))
            .join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
            .join(tables.audiences, tables.audiences.c.audience_id == rows.c.audience_id)
            .where(_SERVES_WHOLE_REQUESTS, self._is_selected_replica(rows))
            .group_by(*keys)
        )
        counts_by_rule: dict[int, list[LabeledCounts]] = {}
        for rule_id, *values in self._connection.execute(query):
            entry = LabeledCounts(_build_labels(*values[:_LABEL_COUNT]), SliCounts(*values[_LABEL_COUNT:]))
            counts_by_rule.setdefault(rule_id, []).append(entry)
        return counts_by_rule

    def load_engine_totals(self, time_range: TimeRange) -> list[EngineTotals]:
        """Sums the engine roll-ups of the replicas that have requests without spans in or near the range."""
        replicas = {
            replica_id: self._replicas_with_metrics[replica_id]
            for replica_id, engine in load_engine_activity(self._connection, time_range).items()
            if engine.requests and replica_id in self._replicas_with_metrics
        }
        rollups = load_engine_rollups(self._connection, replicas.values(), time_range)
        return [EngineTotals(replicas[rollup.replica_id], rollup) for rollup in rollups]

    def load_untraced_lifetimes(self) -> dict[str, TimeRange]:
        return activity.load_untraced_lifetimes(self._connection)

    def load_usage(self, time_range: TimeRange) -> dict[str, DeploymentUsage]:
        column_names = ["deployment", *DeploymentUsage._fields]
        rows = _union_hours_and_minutes(tables.meters_minute, tables.meters_hour, time_range, column_names)
        query = sa.select(rows.c.deployment, *(sa.func.sum(rows.c[name]) for name in DeploymentUsage._fields))
        results = self._connection.execute(query.group_by(rows.c.deployment))
        return {deployment: DeploymentUsage(*sums) for deployment, *sums in results}

    def load_losses(self, time_range: TimeRange) -> list[RequestLoss]:
        losses = load_losses(self._connection, time_range)
        if not losses:
            return []
        joins = sa.select(_REPLICAS.c.provisional_name, _REPLICAS.c.deployment).distinct()
        return apply_joins_to_losses(losses, self._connection.execute(joins))

    def load_lifetimes(self) -> dict[tuple[str, Viewpoint], TimeRange]:
        return activity.load_lifetimes(self._connection)

    def load_activity(
        self, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
    ) -> dict[str, DeploymentActivity]:
        return activity.load_deployment_activity(self._connection, ranges, step_us, deployments)

    def load_tenant_counts(
        self, time_range: TimeRange, step_us: int, deployments: Collection[str]
    ) -> dict[tuple[str, Viewpoint], CountRows]:
        return activity.load_tenant_counts(self._connection, time_range, step_us, deployments)

    def load_first_request_times(self, time_range: TimeRange, label: str) -> dict[str | None, int]:
        return activity.load_first_request_times(self._connection, time_range, label)

    @cached_property
    def _expired_ranges(self) -> list[TimeRange]:
        return load_expired_ranges(self._connection, DataKind.REQUESTS, PLAUSIBLE_TIMES, self._replica_ids)

    @cached_property
    def _replicas_with_metrics(self) -> dict[int, Replica]:
        """The replicas whose engines' metrics may count. One with a role serves only legs of requests."""
        replicas = load_replicas(self._connection)
        with_roles = {replica.deployment for replica in replicas.values() if replica.role}
        return {
            replica_id: replica
            for replica_id, replica in replicas.items()
            if replica.deployment not in with_roles
            if self._replica_ids is None or replica_id in self._replica_ids
            if self._metrics_deployments is None or replica.deployment in self._metrics_deployments
        }

    def _is_selected_replica(self, rows: sa.FromClause) -> sa.ColumnElement[bool]:
        return sa.true() if self._replica_ids is None else sql.is_among(rows.c.replica_id, self._replica_ids)

    def _sum_by_labels(
        self, rows: sa.FromClause, aggregates: Sequence[Any], condition: sa.ColumnElement[bool]
    ) -> list[CohortTotals]:
        """Groups rows by labels, prompt band and outcome. `aggregates` give the rest of `CohortTotals`."""
        keys = [*_list_label_columns(_COHORTS), _COHORTS.c.prompt_band_tokens, _COHORTS.c.outcome]
        query = (
            sa.select(*keys, *aggregates)
            .join_from(rows, _REPLICAS, _REPLICAS.c.replica_id == rows.c.replica_id)
            .join(_COHORTS, _COHORTS.c.cohort_id == rows.c.cohort_id)
            .where(condition)
            .group_by(*keys)
        )
        cohorts = []
        for row in self._connection.execute(query):
            prompt_band_tokens, outcome, *totals = row[_LABEL_COUNT:]
            labels = _build_labels(*row[:_LABEL_COUNT])
            cohorts.append(CohortTotals(labels, prompt_band_tokens, Outcome(outcome), *totals))
        return cohorts


def _list_label_columns(cohort_table: sa.Table) -> list[sa.ColumnElement[Any]]:
    """Returns the columns of `SliLabels`, from the replicas and from a table with a cohort's labels."""
    return [
        _REPLICAS.c.deployment,
        cohort_table.c.model,
        cohort_table.c.tenant,
        cohort_table.c.vantage,
        _REPLICAS.c.simulated,
        sa.func.coalesce(_REPLICAS.c.view, _REPLICAS.c.source),
    ]


@lru_cache(maxsize=65536)
def _build_labels(
    deployment: str, model: str | None, tenant: str | None, vantage: str, simulated: bool, source: str | None
) -> SliLabels:
    """Builds labels from the columns above. It is cached, because the same labels recur in many rows."""
    return SliLabels(deployment, model, tenant, Vantage(vantage), simulated, get_source_family(source))


def _union_hours_and_minutes(
    minute_table: sa.Table,
    hour_table: sa.Table,
    time_range: TimeRange,
    column_names: Sequence[str],
    pending_table: sa.Table | None = None,
) -> sa.Subquery:
    """Returns the range's rows: whole hours, the minutes before and after them, and any pending rows."""
    hours = time_range.align_inward(HOUR_US)
    other_parts = [(minute_table, minutes) for minutes in time_range.split_around(hours)]
    if pending_table is not None:
        other_parts.append((pending_table, time_range))
    # The hours stay even if they are empty, so that the union always has a part.
    parts = [(hour_table, hours), *((table, part) for table, part in other_parts if part.length_us)]
    return sql.union_time_ranges(parts, column_names)
