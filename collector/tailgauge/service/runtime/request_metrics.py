"""Counts the requests that this collector stores, for the counters and histograms at /metrics.

The database says which spans of a batch are new, so a request is counted by one collector, once. Ingest only
puts them in a queue. They are counted at the next scrape, or at the next refresh of the counting rules if
those do not cover them yet.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from tailgauge.model.arrays import Ints
from tailgauge.model.frames import Columns
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.requests import LATENCY_COLUMNS, TOKEN_GAP_COLUMN, Outcome, RequestBatch
from tailgauge.model.times import DAY_US, MINUTE_US, TimeRange
from tailgauge.service.clock import get_now_us
from tailgauge.service.runtime.counted_views import CountingRule, CountingRules, load_counting_rules
from tailgauge.service.runtime.request_series import RequestLabels, RequestSeries
from tailgauge.store.db.database import Database
from tailgauge.store.telemetry.rollup_queries import load_busiest_tenants

OTHER_TENANTS = "(other)"  # The label of the tenants that are not among the busiest.

# Prometheus dates a count by its scrape, so a request that ended longer ago would show as traffic now.
_MAX_AGE_US = 5 * MINUTE_US
# While a replica's history is arriving, as in an import, its last minutes would show as a burst too. Then
# only the requests count that ended at most this long before the latest of its old spans arrived.
_MAX_AGE_AFTER_HISTORY_US = MINUTE_US // 4
# The busiest tenants are chosen again at multiples of this time, so that all collectors change together.
_TENANT_PERIOD_US = 5 * MINUTE_US
_TENANT_WINDOW_US = 60 * MINUTE_US
# The series of a deployment without requests are exported for this long.
_IDLE_LIFETIME_US = DAY_US
# Those of a tenant that has lost its place stay this long, so that their last counts are scraped.
_REPLACED_TENANT_LIFETIME_US = 5 * MINUTE_US

_GAP_SPAN = "gap_span"  # Stands in the column `outcome` for a span that has only token gaps.
_FAILURES = [outcome for outcome in Outcome if outcome.is_failure]
_QUEUED_COLUMNS = ("replica_id", "end_unix_us", "outcome", *LATENCY_COLUMNS, TOKEN_GAP_COLUMN)


class RequestMetrics(Collector):
    """A Prometheus collector of request counts and latency histograms, by deployment and tenant."""

    def __init__(self) -> None:
        self.clock_us: Callable[[], int] = get_now_us  # Tests replace it.
        # Spans that are not counted yet. Each item has `_QUEUED_COLUMNS`, `tenant` and `arrived_unix_us`.
        self._queue: deque[Columns] = deque()
        self._lock = threading.Lock()  # For all that follows. Ingest never takes it.
        self._series = RequestSeries()
        self._rules: CountingRules = {}
        self._named_tenants: set[tuple[str, str]] = set()  # Each with its deployment first.
        self._max_tenants = 0
        self._tenant_period = 0
        self._history_arrived_us: dict[int, int] = {}  # By replica id.
        self._waiting: list[pd.DataFrame] = []  # Spans that wait for the next refresh.
        self._late_requests = 0

    def record(self, new_spans: RequestBatch, delay_us: int = 0) -> None:
        """Queues spans that have just been committed for the first time.

        `delay_us` is how long the collector itself has held them back, which does not make them history.
        """
        arrived_us = self.clock_us() - delay_us
        tenants = {cohort_id: cohort.tenant or "" for cohort_id, cohort in new_spans.cohorts.items()}
        for columns in _to_columns(new_spans):
            cohort_ids = columns["cohort_id"].tolist()
            queued = {name: columns[name] for name in _QUEUED_COLUMNS}
            queued["tenant"] = np.array([tenants[cohort_id] for cohort_id in cohort_ids], object)
            queued["arrived_unix_us"] = np.full(len(cohort_ids), arrived_us)
            self._queue.append(queued)

    def refresh(self, database: Database, max_tenants: int) -> None:
        """Reloads the counting rules and the busiest tenants, and counts the spans that waited for them."""
        now_us = self.clock_us()
        # These are taken first, so that the rules are loaded from a database that has all of them.
        with self._lock:
            self._waiting += self._take_recent_spans()
            covered = list(self._waiting)
        replica_ids = {
            replica_id for spans in covered for replica_id in spans["replica_id"].unique().tolist()
        }
        named_tenants = self._named_tenants
        with database.snapshot() as connection:
            rules = load_counting_rules(connection, replica_ids, now_us)
            if len(named_tenants) != max_tenants or now_us // _TENANT_PERIOD_US != self._tenant_period:
                window = TimeRange(now_us - _TENANT_WINDOW_US, now_us + MINUTE_US)
                named_tenants = set(load_busiest_tenants(connection, window, max_tenants))

        with self._lock:
            self._rules = rules
            self._named_tenants = named_tenants
            self._max_tenants = max_tenants
            self._tenant_period = now_us // _TENANT_PERIOD_US
            del self._waiting[: len(covered)]
            self._count(covered, are_rules_current=True)
            self._forget_unused(now_us)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            self._count(self._take_recent_spans(), are_rules_current=False)
            families = self._series.scrape(self.clock_us())
        help_text = "Requests that arrived too late for the counters and histograms, such as imported ones."
        return iter(
            [*families, CounterMetricFamily("tailgauge_late_requests", help_text, self._late_requests)]
        )

    def _take_recent_spans(self) -> list[pd.DataFrame]:
        """Empties the queue, and returns the spans in it that are not history."""
        batches = [self._queue.popleft() for _ in range(len(self._queue))]
        if not batches:
            return []
        spans = pd.DataFrame(
            {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        )
        is_late = spans["arrived_unix_us"] - spans["end_unix_us"] > _MAX_AGE_US
        latest_arrivals_us = spans[is_late].groupby("replica_id")["arrived_unix_us"].max()
        self._history_arrived_us.update(zip(latest_arrivals_us.index, latest_arrivals_us, strict=True))
        history_arrived_us = (
            spans["replica_id"].map(self._history_arrived_us).clip(upper=spans["arrived_unix_us"])
        )
        is_late |= history_arrived_us - spans["end_unix_us"] > _MAX_AGE_AFTER_HISTORY_US
        self._late_requests += int((is_late & (spans["outcome"] != _GAP_SPAN)).sum())
        return [spans[~is_late]]

    def _count(self, frames: Sequence[pd.DataFrame], are_rules_current: bool) -> None:
        """Counts spans, or makes them wait. Rules are current if they were loaded after the spans."""
        if not frames:
            return
        spans = pd.concat(frames, ignore_index=True)
        columns = {str(name): column.to_numpy() for name, column in spans.items()}
        # Groups are merged by their labels first, because a fleet has far fewer of those than replicas.
        rows_by_target: dict[tuple[CountingRule, str, str], list[Ints]] = {}
        waiting_rows = []
        groups: dict[Any, Any] = spans.groupby(["replica_id", "tenant", "outcome"], sort=False).indices
        for (replica_id, tenant, outcome), rows in groups.items():
            rule = self._rules.get(replica_id)
            if rule and (are_rules_current or not self._needs_current_rules(rule, tenant, outcome)):
                is_named = not tenant or (rule.deployment, tenant) in self._named_tenants
                rows_by_target.setdefault((rule, tenant if is_named else OTHER_TENANTS, outcome), []).append(
                    rows
                )
            elif replica_id in self._rules or not are_rules_current:
                waiting_rows.append(rows)
        if waiting_rows:
            self._waiting.append(spans.iloc[np.concatenate(waiting_rows)])
        for (rule, tenant, outcome), row_groups in rows_by_target.items():
            rows = np.concatenate(row_groups)
            latencies = {name: columns[name][rows] for name in (*LATENCY_COLUMNS, TOKEN_GAP_COLUMN)}
            self._add(rule, tenant, outcome, latencies)

    def _needs_current_rules(self, rule: CountingRule, tenant: str, outcome: str) -> bool:
        """Whether spans may change the rules by which they are counted."""
        may_get_name = len(self._named_tenants) < self._max_tenants
        if tenant and may_get_name and (rule.deployment, tenant) not in self._named_tenants:
            return True
        # Failures come from the view that has the most, and the first ones decide which that is.
        return rule.has_other_views and outcome in _FAILURES

    def _add(self, rule: CountingRule, tenant: str, outcome: str, latencies: Columns) -> None:
        now_us = self.clock_us()
        labels = RequestLabels(rule.deployment, rule.simulated, tenant)
        count = len(latencies[TOKEN_GAP_COLUMN])
        if outcome in _FAILURES:
            if rule.counts_failures:
                self._series.add_requests(labels, count, now_us)
                self._series.add_failures(labels, outcome, count, now_us)
            return
        if rule.counts_token_gaps:
            gaps = Distribution.from_parts(latencies[TOKEN_GAP_COLUMN])
            self._series.add_latencies(labels, TOKEN_GAP_COLUMN, gaps, now_us)
        if outcome == Outcome.OK and (rule.counts_successes or rule.counts_failures):
            # This source can report failures, so it is known that there were none.
            for failure in _FAILURES:
                self._series.add_failures(labels, failure, 0, now_us)
        if outcome != _GAP_SPAN and rule.counts_successes:
            self._series.add_requests(labels, count, now_us)
            for name in LATENCY_COLUMNS:
                self._series.add_latencies(labels, name, Distribution.from_values(latencies[name]), now_us)

    def _forget_unused(self, now_us: int) -> None:
        for labels, updated_us in self._series.list_update_times().items():
            is_replaced = labels.tenant not in ("", OTHER_TENANTS) and (
                (labels.deployment, labels.tenant) not in self._named_tenants
            )
            if now_us - updated_us > (_REPLACED_TENANT_LIFETIME_US if is_replaced else _IDLE_LIFETIME_US):
                self._series.remove(labels)
        self._history_arrived_us = {
            replica_id: arrived_us
            for replica_id, arrived_us in self._history_arrived_us.items()
            if now_us - arrived_us < _MAX_AGE_US
        }


def _to_columns(batch: RequestBatch) -> Iterator[Columns]:
    """Yields a batch's requests, and its gap spans in the same form, if it has any."""
    if len(batch):
        yield batch.columns
    if spans := batch.gap_spans:
        yield {
            **{
                name: np.array([getattr(span, name) for span in spans], np.int64)
                for name in ("replica_id", "cohort_id", "end_unix_us")
            },
            **dict.fromkeys(LATENCY_COLUMNS, np.full(len(spans), np.nan)),
            "outcome": np.full(len(spans), _GAP_SPAN, object),
            TOKEN_GAP_COLUMN: np.array([span.token_gap_seconds for span in spans], object),
        }
