"""Evaluates objectives on requests and samples that are all in memory, such as those read from files."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.analysis.diagnosis.replica.node_series import find_possible_nodes
from tailgauge.analysis.latency.recorded_engines import RecordedEngine, find_recorded_engines
from tailgauge.analysis.slo.evaluator import SloEvaluator
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.analysis.slo.sli_counts import build_sli_labels, count_by_minute
from tailgauge.analysis.slo.usage import SpanTotalsByMinute, compute_usage_by_minute
from tailgauge.model.slo.activity import (
    ENGINE_COUNTS_DTYPE,
    ENGINE_USAGE_FIELDS,
    NO_ACTIVITY,
    SPAN_COUNTS_DTYPE,
    TENANT_COUNTS_DTYPE,
    UNTRACED_COUNTS_DTYPE,
    CountRows,
    DeploymentActivity,
)
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.history import PolicyChange, PolicyHistory
from tailgauge.model.slo.objectives import LatencyMetric, Objective, SloPolicy
from tailgauge.model.slo.sli import CohortTotals, DeploymentUsage, LabeledCounts
from tailgauge.model.slo.status import SloStatus
from tailgauge.model.telemetry.histograms import LatencyValues, to_histogram
from tailgauge.model.telemetry.replicas import Replica, Vantage, Viewpoint
from tailgauge.model.telemetry.requests import Cohort, Outcome, RequestSet
from tailgauge.model.telemetry.rollups import count_gap_tokens
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.telemetry.skips import RequestLoss, Skip, apply_joins_to_losses
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE_TIMES, TimeRange, merge_ranges

_USAGE_DTYPE = np.dtype([("start_us", "i8"), *((name, "f8") for name in DeploymentUsage._fields)])


def evaluate_slos_in_memory(
    policy: SloPolicy, requests: RequestSet, series: Sequence[Series], skips: Sequence[Skip] = ()
) -> list[SloStatus]:
    """Returns the status of each objective and subject, from the first request's minute to the last one's.

    Where metrics stand in for spans, it runs to the last scrape, so that an engine which died is noticed.
    """
    source = InMemorySliSource(policy.objectives, requests, series, skips)
    ends_us = requests.frame["end_unix_us"].tolist()
    ends_us += [gap_span.end_unix_us for gap_span in requests.gap_spans]
    ends_us += _list_untraced_edges_us(source, series)
    if not ends_us:
        return []
    time_range = TimeRange(min(ends_us), max(ends_us) + 1).align_outward(MINUTE_US)
    history = PolicyHistory([PolicyChange(1, PLAUSIBLE_TIMES.start_us, policy)])
    evaluator = SloEvaluator(SliReader(source, history, time_range))
    return [
        evaluator.evaluate(version, subject, time_range)
        for version in history.versions
        for subject in evaluator.list_subjects(version, time_range)
    ]


def _list_untraced_edges_us(source: "InMemorySliSource", all_series: Sequence[Series]) -> list[int]:
    """Returns the first request and the last scrapes of each deployment whose metrics stand in for spans."""
    reader = SliReader(source, PolicyHistory([]), PLAUSIBLE_TIMES)
    counted = reader.count_untraced_by_deployment(PLAUSIBLE_TIMES)
    lifetimes = source.load_untraced_lifetimes()
    last_scrapes_us = [
        series.time_range.end_us - 1  # A sample covers the time before it.
        for series in all_series
        if series.key.scope == "engine" and series.labels.get("deployment") in counted and len(series.samples)
    ]
    return [*(lifetimes[name].start_us for name in counted if name in lifetimes), *last_scrapes_us]


class InMemorySliSource:
    """An `SliSource` that computes its sums from requests and samples in memory.

    `SliSource` documents the methods. A replica with a `role` serves only the prefill or the decode leg of
    requests. Its requests are not counted here, because they count once, after the legs are joined.
    """

    def __init__(
        self,
        objectives: Sequence[Objective],
        requests: RequestSet,
        series: Sequence[Series],
        skips: Sequence[Skip],
    ) -> None:
        self._objectives = objectives
        self._requests = requests
        self._skips = skips
        with_roles = {replica.deployment for replica in requests.replicas.values() if replica.role}
        self._engines = [
            engine
            for engine in find_recorded_engines(requests, series)
            if engine.replica.deployment not in with_roles
        ]
        # A week of a large fleet has too many minutes to keep each as an object.
        usage_parts: dict[str, list[CountRows]] = {}
        for node in {node_series.key.node for node_series in series}:
            rows_by_deployment: dict[str, list[tuple[float, ...]]] = {}
            for start_us, deployment, usage in self._compute_node_usage(node, series):
                rows_by_deployment.setdefault(deployment, []).append((start_us, *usage))
            for deployment, rows in rows_by_deployment.items():
                usage_parts.setdefault(deployment, []).append(np.array(rows, _USAGE_DTYPE))
        self._usage_by_minute = {
            deployment: np.concatenate(parts) for deployment, parts in usage_parts.items()
        }

    def load_cohort_totals(self, time_range: TimeRange, metric: LatencyMetric | None) -> list[CohortTotals]:
        """Sums the requests by replica and cohort, and adds an entry for each span of token gaps."""
        totals = [
            CohortTotals(
                labels=build_sli_labels(replica, cohort),
                prompt_band_tokens=cohort.prompt_band_tokens,
                outcome=cohort.outcome,
                requests=len(rows),
                prompt_tokens=int(rows["prompt_tokens"].sum()),
                output_tokens=int(rows["output_tokens"].sum()),
                gap_tokens=int(count_gap_tokens(rows).sum()),
                values=_collect_latencies(rows, metric),
            )
            for replica, cohort, rows in self._group_by_cohort(time_range)
            if not replica.role
        ]
        # An engine's plugin sends token gaps in spans of their own, which belong to no request.
        for gap_span in self._requests.gap_spans:
            if time_range.start_us <= gap_span.end_unix_us < time_range.end_us:
                replica = self._requests.replicas[gap_span.replica_id]
                cohort = self._requests.cohorts[gap_span.cohort_id]
                gap_totals = CohortTotals(
                    labels=build_sli_labels(replica, cohort),
                    prompt_band_tokens=None,
                    outcome=Outcome.FINISHED,
                    requests=0,
                    prompt_tokens=0,
                    output_tokens=0,
                    gap_tokens=gap_span.gap_tokens,
                    values=gap_span.token_gap_seconds if metric is LatencyMetric.TOKEN_GAP else b"",
                )
                totals.append(gap_totals)
        return totals

    def load_exact_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric, deployment: str
    ) -> list[CohortTotals]:
        cohorts = self.load_cohort_totals(time_range, metric)
        return [cohort for cohort in cohorts if cohort.labels.deployment == deployment]

    def find_expired_range(self, time_range: TimeRange) -> None:
        return None

    def load_sli_counts(self, time_range: TimeRange) -> dict[int, list[LabeledCounts]]:
        counts_by_rule: dict[int, list[LabeledCounts]] = {}
        for _, rows in self._select_requests(time_range).groupby("replica_id"):
            replica = self._get_replica(rows)
            if replica.role:
                continue
            minutes = count_by_minute(self._objectives, replica, rows, self._requests.cohorts)
            for rule_id, _, labels, counts in minutes:
                counts_by_rule.setdefault(rule_id, []).append(LabeledCounts(labels, counts))
        return counts_by_rule

    def load_usage(self, time_range: TimeRange) -> dict[str, DeploymentUsage]:
        totals = {}
        for deployment, minutes in self._usage_by_minute.items():
            rows = _select_rows(minutes, time_range)
            if len(rows):
                totals[deployment] = DeploymentUsage._make(
                    float(rows[name].sum()) for name in DeploymentUsage._fields
                )
        return totals

    def load_engine_totals(self, time_range: TimeRange) -> list[EngineTotals]:
        return [
            EngineTotals(engine.replica, rollup)
            for engine in self._engines
            for rollup in engine.roll_up(PLAUSIBLE_TIMES.end_us, time_range)
        ]

    def load_untraced_lifetimes(self) -> dict[str, TimeRange]:
        return {
            deployment: TimeRange(int(rows["start_us"].min()), int(rows["start_us"].max()) + MINUTE_US)
            for deployment, rows in self._untraced_by_minute.items()
            if len(rows)
        }

    def load_losses(self, time_range: TimeRange) -> list[RequestLoss]:
        if not any(skip.loss for skip in self._skips):
            return []
        lifetimes = [*self.load_lifetimes().values(), *self.load_untraced_lifetimes().values()]
        first_us = min(lifetime.start_us for lifetime in lifetimes)
        # An agent's report of a loss may be in the files several times, and must count once.
        skips_by_report = {skip.loss.report_id: skip for skip in self._skips if skip.loss}
        losses = []
        for skip in self._skips:
            if not skip.loss:
                continue
            is_repeat = skip.loss.report_id is not None and skips_by_report[skip.loss.report_id] is not skip
            end_us = skip.end_unix_us or first_us  # A span without a usable time counts in the first minute.
            if not is_repeat and time_range.start_us <= end_us < time_range.end_us:
                losses.append(skip.loss)
        joins = (
            (replica.provisional_name, replica.deployment) for replica in self._requests.replicas.values()
        )
        return apply_joins_to_losses(losses, joins)

    def load_lifetimes(self) -> dict[tuple[str, Viewpoint], TimeRange]:
        return {
            key: TimeRange(int(minutes["start_us"].min()), int(minutes["start_us"].max()) + MINUTE_US)
            for key, minutes in self._minutes_by_view.items()
        }

    def load_activity(
        self, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
    ) -> dict[str, DeploymentActivity]:
        whole_range = TimeRange(ranges[0].start_us, ranges[-1].end_us)
        span_rows: dict[str, dict[Viewpoint, CountRows]] = {deployment: {} for deployment in deployments}
        for (deployment, view), rows in self._select_minutes(
            whole_range, deployments, SPAN_COUNTS_DTYPE
        ).items():
            span_rows[deployment][view] = rows
        activity = {}
        for deployment in deployments:
            usage = _select_rows(
                self._usage_by_minute.get(deployment, np.zeros(0, _USAGE_DTYPE)), whole_range
            )
            activity[deployment] = DeploymentActivity(
                span_rows[deployment],
                usage[["start_us", *ENGINE_USAGE_FIELDS]].astype(ENGINE_COUNTS_DTYPE),
                _select_rows(self._untraced_by_minute.get(deployment, NO_ACTIVITY.untraced), whole_range),
            )
        return activity

    def load_tenant_counts(
        self, time_range: TimeRange, step_us: int, deployments: Collection[str]
    ) -> dict[tuple[str, Viewpoint], CountRows]:
        return self._select_minutes(time_range, deployments, TENANT_COUNTS_DTYPE)

    def load_first_request_times(self, time_range: TimeRange, label: str) -> dict[str | None, int]:
        first_times_us: dict[str | None, int] = {}
        for replica, cohort, rows in self._group_by_cohort(time_range):
            name = getattr(build_sli_labels(replica, cohort), label)
            first_us = int(rows["end_unix_us"].min())
            first_times_us[name] = min(first_us, first_times_us.get(name, first_us))
        return first_times_us

    def _select_requests(self, time_range: TimeRange) -> pd.DataFrame:
        frame = self._requests.frame
        return frame[frame["end_unix_us"].between(*time_range, inclusive="left")]

    def _get_replica(self, rows: pd.DataFrame) -> Replica:
        """Returns the replica of rows that all belong to the same one."""
        return self._requests.replicas[rows["replica_id"].iloc[0]]

    def _group_by_cohort(self, time_range: TimeRange) -> Iterator[tuple[Replica, Cohort, pd.DataFrame]]:
        for _, rows in self._select_requests(time_range).groupby(["replica_id", "cohort_id"]):
            yield self._get_replica(rows), self._requests.cohorts[rows["cohort_id"].iloc[0]], rows

    def _select_minutes(
        self, time_range: TimeRange, deployments: Collection[str], dtype: np.dtype[Any]
    ) -> dict[tuple[str, Viewpoint], CountRows]:
        """Returns the range's part of `_minutes_by_view`, as arrays with the columns that `dtype` names."""
        arrays = {}
        for (deployment, view), minutes in self._minutes_by_view.items():
            if deployment in deployments:
                in_range = minutes[minutes["start_us"].between(*time_range, inclusive="left")]
                arrays[deployment, view] = (
                    in_range[list(dtype.names or ())].to_records(index=False).astype(dtype)
                )
        return arrays

    @cached_property
    def _minutes_by_view(self) -> dict[tuple[str, Viewpoint], pd.DataFrame]:
        """The number of requests in each minute and cohort, by deployment and view."""
        # A span of token gaps holds no request, but it shows that the deployment was sending.
        request_counts: dict[Any, int] = {
            (gap_span.replica_id, gap_span.cohort_id, gap_span.end_unix_us // MINUTE_US): 0
            for gap_span in self._requests.gap_spans
        }
        frame = self._requests.frame
        groups = frame.groupby(["replica_id", "cohort_id", frame["end_unix_us"] // MINUTE_US])
        request_counts.update(groups.size().to_dict())

        rows_by_view: dict[tuple[str, Viewpoint], list[tuple[int, int, bool, bool]]] = {}
        for (replica_id, cohort_id, minute), request_count in request_counts.items():
            replica = self._requests.replicas[replica_id]
            cohort = self._requests.cohorts[cohort_id]
            requests = 0 if replica.role else request_count
            row = (minute * MINUTE_US, requests, cohort.outcome.is_failure, bool(cohort.tenant))
            rows_by_view.setdefault((replica.deployment, replica.viewpoint), []).append(row)
        columns = ["start_us", "requests", "failed", "has_tenant"]
        return {key: pd.DataFrame(rows, columns=columns) for key, rows in rows_by_view.items()}

    @cached_property
    def _untraced_by_minute(self) -> dict[str, CountRows]:
        """The requests that only metrics report, in each minute that has any, by deployment."""
        parts: dict[str, list[CountRows]] = {}
        for engine in self._engines:
            parts.setdefault(engine.replica.deployment, []).append(_count_untraced_by_minute(engine))
        return {deployment: np.concatenate(rows) for deployment, rows in parts.items()}

    def _compute_node_usage(
        self, node: str, all_series: Sequence[Series]
    ) -> Iterator[tuple[int, str, DeploymentUsage]]:
        node_series = [series for series in all_series if series.key.node == node]
        # Recordings that lie over a day apart are summed separately, so the minutes between cost no memory.
        sampled_ranges = (series.time_range.align_outward(MINUTE_US) for series in node_series)
        for time_range in merge_ranges(sampled_ranges, DAY_US):
            span_totals = self._sum_node_spans(node, time_range, all_series)
            yield from compute_usage_by_minute(time_range, node_series, span_totals)

    def _sum_node_spans(
        self, node: str, time_range: TimeRange, all_series: Sequence[Series]
    ) -> dict[Replica, SpanTotalsByMinute]:
        """Sums by minute the requests that an engine on this node should have counted."""
        served_cohort_ids = [
            cohort_id
            for cohort_id, cohort in self._requests.cohorts.items()
            if cohort.vantage is Vantage.ENGINE or not cohort.outcome.is_failure
        ]
        requests = self._select_requests(time_range)
        minute_count = time_range.length_us // MINUTE_US
        span_totals = {}
        for _, rows in requests[requests["cohort_id"].isin(served_cohort_ids)].groupby("replica_id"):
            replica = self._get_replica(rows)
            nodes = find_possible_nodes(replica, ((series.key.node, series.labels) for series in all_series))
            if node in nodes:
                minutes = (rows["end_unix_us"].to_numpy() - time_range.start_us) // MINUTE_US
                output_tokens = rows["output_tokens"].fillna(0).to_numpy()
                totals = SpanTotalsByMinute(
                    requests=np.bincount(minutes, minlength=minute_count).astype(float),
                    output_tokens=np.bincount(minutes, output_tokens, minute_count).astype(float),
                )
                span_totals[replica] = totals.share_among(len(nodes))
        return span_totals


def _select_rows(rows: CountRows, time_range: TimeRange) -> CountRows:
    return rows[(rows["start_us"] >= time_range.start_us) & (rows["start_us"] < time_range.end_us)]


def _count_untraced_by_minute(engine: RecordedEngine) -> CountRows:
    finished = engine.minutes.finished
    refused = np.nan_to_num(engine.minutes.amounts["refused_requests"])
    rows = np.zeros(len(finished.starts_us), UNTRACED_COUNTS_DTYPE)
    rows["start_us"] = finished.starts_us
    rows["requests"] = (
        (np.nan_to_num(finished.requests) + refused) * engine.coverage.untraced_ratios
    ).round()
    return rows[rows["requests"] > 0]


def _collect_latencies(rows: pd.DataFrame, metric: LatencyMetric | None) -> LatencyValues:
    """Returns the requests' latencies: exact ones, unless some token gaps exist only as a histogram."""
    if metric is None:
        return b""
    known = rows[metric.column].dropna()
    if metric is not LatencyMetric.TOKEN_GAP:
        return known.to_numpy()
    gaps_by_request = known.tolist()
    if gaps_by_request and not any(isinstance(gaps, bytes) for gaps in gaps_by_request):
        return np.concatenate(gaps_by_request)
    return b"".join(map(to_histogram, gaps_by_request))
