"""Reads the sums that objectives are evaluated from, with maintenance left out and every read cached."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from tailgauge.analysis.latency.engine_legs import find_engine_roles, trim_leg
from tailgauge.model.latency.engine_rollups import EngineRollup, add_engine_rollups
from tailgauge.model.slo.activity import CountRows, DeploymentActivity
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.history import PolicyHistory
from tailgauge.model.slo.objectives import MAX_ROLLING_DAYS, LatencyMetric
from tailgauge.model.slo.sli import CohortTotals, DeploymentUsage, LabeledCounts, SliSource
from tailgauge.model.slo.status import SpanCoverage
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.replicas import Replica, Vantage, Viewpoint
from tailgauge.model.telemetry.skips import RequestLoss
from tailgauge.model.times import DAY_US, TimeRange

# Coverage is unknown if the engine finished fewer requests than this. A request near the edge of a minute can
# be in one minute for the engine and in the next by its span, and in a small count such requests would
# decide.
_MIN_FINISHED_REQUESTS = 20
# Requests from metrics count at the end of their scrape, and the engine's usage is spread over its interval.
# So the two can differ by the traffic of this long.
_MAX_SCRAPE_SECONDS = 60


class CachedSliSource:
    """An `SliSource` that loads each result from another source only once."""

    def __init__(self, source: SliSource) -> None:
        self.load_cohort_totals = cache(source.load_cohort_totals)
        self.load_exact_cohort_totals = cache(source.load_exact_cohort_totals)
        self.load_sli_counts = cache(source.load_sli_counts)
        self.load_engine_totals = cache(source.load_engine_totals)
        self.load_untraced_lifetimes = cache(source.load_untraced_lifetimes)
        self.load_usage = cache(source.load_usage)
        self.load_losses = cache(source.load_losses)
        self.load_lifetimes = cache(source.load_lifetimes)
        self.load_first_request_times = cache(source.load_first_request_times)
        self.find_expired_range = source.find_expired_range
        # These two take lists, which the methods below make hashable.
        self._load_activity = cache(source.load_activity)
        self._load_tenant_counts = cache(source.load_tenant_counts)

    def load_activity(
        self, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
    ) -> Mapping[str, DeploymentActivity]:
        return self._load_activity(tuple(ranges), step_us, frozenset(deployments))

    def load_tenant_counts(
        self, time_range: TimeRange, step_us: int, deployments: Collection[str]
    ) -> Mapping[tuple[str, Viewpoint], CountRows]:
        return self._load_tenant_counts(time_range, step_us, frozenset(deployments))


class SliReader:
    """Reads sums from an `SliSource`, without the requests that ended during maintenance.

    A range is cut into pieces at the edges of maintenance windows, and each piece is loaded only once. The
    reader never sees newer data, so make a new one for each evaluation.
    """

    def __init__(
        self, source: SliSource, history: PolicyHistory, full_range: TimeRange, edges_us: Iterable[int] = ()
    ) -> None:
        """`full_range` should enclose the ranges that will be read.

        `edges_us` are further times at which to cut. Pass the edges of the days, for example, and a week is
        added up from the same pieces as its days instead of being loaded again.
        """
        self.source = source
        self.history = history
        self.full_range = full_range
        # Error budgets and comparisons with earlier weeks read from before `full_range`.
        earliest_us = full_range.start_us - (MAX_ROLLING_DAYS + 1) * DAY_US
        self.maintenance_windows = history.get_maintenance_windows(TimeRange(earliest_us, full_range.end_us))
        maintenance_edges_us = (
            edge_us for window in self.maintenance_windows for edge_us in window.time_range
        )
        self._edges_us = sorted({*edges_us, *maintenance_edges_us})
        self._cached_source = CachedSliSource(source)

        # Each of these caches the method of the same name below, for the life of this reader.
        self.compute_coverage = cache(self._compute_coverage)
        self.find_poorly_covered = cache(self._find_poorly_covered)
        self.count_served_by_view = cache(self._count_served_by_view)
        self.count_served_by_deployment = cache(self._count_served_by_deployment)
        self.read_engine_totals = cache(self._read_engine_totals)
        self.read_untraced_totals = cache(self._read_untraced_totals)
        self.count_untraced_by_deployment = cache(self._count_untraced_by_deployment)
        self._get_deployments_in_maintenance = cache(self._find_deployments_in_maintenance)

    def get_enclosing_range(self, time_range: TimeRange) -> TimeRange:
        """Returns `full_range` if it contains the range, so that one search can serve all of its parts."""
        return self.full_range if time_range.clip_to(self.full_range) == time_range else time_range

    def read_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric | None, with_maintenance: bool = False
    ) -> list[CohortTotals]:
        """Returns the totals of each cohort in each piece, with the latencies of `metric` if it is given."""
        return [
            cohort
            for piece, excluded in self._split_into_pieces(time_range, with_maintenance)
            for cohort in self._cached_source.load_cohort_totals(piece, metric)
            if cohort.labels.deployment not in excluded
        ]

    def read_exact_cohort_totals(
        self, time_range: TimeRange, metric: LatencyMetric, deployment: str
    ) -> list[CohortTotals]:
        """Returns one deployment's totals with exact latencies, which takes reading every request."""
        return [
            cohort
            for piece, excluded in self._split_into_pieces(time_range)
            if deployment not in excluded
            for cohort in self._cached_source.load_exact_cohort_totals(piece, metric, deployment)
        ]

    def read_sli_counts(self, time_range: TimeRange, rule_id: int) -> list[LabeledCounts]:
        """Returns the good and bad counts that are stored under an objective's `rule_id`."""
        return [
            entry
            for piece, excluded in self._split_into_pieces(time_range)
            for entry in self._cached_source.load_sli_counts(piece).get(rule_id, ())
            if entry.labels.deployment not in excluded
        ]

    def read_usage(self, time_range: TimeRange, with_maintenance: bool = False) -> dict[str, DeploymentUsage]:
        """Returns the total usage of each deployment that an agent read."""
        totals: dict[str, DeploymentUsage] = {}
        for piece, excluded in self._split_into_pieces(time_range, with_maintenance):
            for deployment, usage in self._cached_source.load_usage(piece).items():
                if deployment not in excluded:
                    totals[deployment] = usage.add(totals.get(deployment, DeploymentUsage()))
        return totals

    def read_losses(self, time_range: TimeRange) -> list[RequestLoss]:
        """Returns the requests whose spans were rejected or lost."""
        return [
            loss
            for piece, excluded in self._split_into_pieces(time_range)
            for loss in self._cached_source.load_losses(piece)
            if loss.deployment not in excluded
        ]

    def _read_engine_totals(
        self, time_range: TimeRange, with_maintenance: bool = False
    ) -> list[EngineTotals]:
        """Returns an entry for each replica, model and pod, and another for what spans report too."""
        groups: dict[tuple[Replica, str | None, str | None, bool], list[EngineRollup]] = {}
        for piece, excluded in self._split_into_pieces(time_range, with_maintenance):
            for replica, rollup in self._cached_source.load_engine_totals(piece):
                if replica.deployment not in excluded:
                    key = (replica, rollup.model, rollup.pod_uid, rollup.is_traced)
                    groups.setdefault(key, []).append(rollup)
        return [EngineTotals(key[0], add_engine_rollups(rollups)) for key, rollups in groups.items()]

    def _read_untraced_totals(
        self, time_range: TimeRange, with_maintenance: bool = False
    ) -> list[EngineTotals]:
        """Returns the traffic that only engines' metrics report, in which each request counts once."""
        roles = find_engine_roles(self.read_engine_totals(time_range, with_maintenance))
        return [
            EngineTotals(
                replace(replica, role=roles.get((replica.id, rollup.model))), trim_leg(rollup, roles)
            )
            for replica, rollup in self._select_untraced(time_range, with_maintenance)
        ]

    def _select_untraced(self, time_range: TimeRange, with_maintenance: bool = False) -> list[EngineTotals]:
        """Returns what each engine counted in the time without spans.

        Metrics without any histogram cannot stand in for a deployment's spans. Its requests are then missing.
        """
        engines = [
            engine
            for engine in self.read_engine_totals(time_range, with_maintenance)
            if not engine.rollup.is_traced and engine.has_traffic
        ]
        without_buckets = {engine.replica.deployment for engine in engines}
        without_buckets -= {engine.replica.deployment for engine in engines if engine.has_buckets}
        if without_buckets:
            without_buckets &= {deployment for deployment, _ in self._cached_source.load_lifetimes()}
        return [engine for engine in engines if engine.replica.deployment not in without_buckets]

    def _count_untraced_by_deployment(self, time_range: TimeRange) -> Counter[str]:
        """Counts the requests that each deployment's engines finished and only their metrics report.

        Coverage compares this with the engines' own counts, so a prefill and a decode leg count as two.
        """
        finished: Counter[str] = Counter()
        for engine in self._select_untraced(time_range):
            finished[engine.replica.deployment] += engine.rollup.finished_requests
        return finished

    def _count_served_by_deployment(self, time_range: TimeRange) -> dict[str, int]:
        """Counts each deployment's served requests, in the view that saw the most."""
        return {
            deployment: max(served_by_view.values())
            for deployment, served_by_view in self.count_served_by_view(time_range).items()
        }

    def _count_served_by_view(self, time_range: TimeRange) -> dict[str, Counter[Viewpoint]]:
        """Counts, by deployment and view, the requests that the engine's own counter should include.

        A request that failed at a gateway or a client may never have reached the engine, so it is left out.
        """
        served: dict[str, Counter[Viewpoint]] = {}
        for cohort in self.read_cohort_totals(time_range, None):
            labels = cohort.labels
            reached_engine = labels.vantage is Vantage.ENGINE or not cohort.outcome.is_failure
            served_by_view = served.setdefault(labels.deployment, Counter())
            served_by_view[labels.viewpoint] += cohort.requests if reached_engine else 0
        return served

    def _compute_coverage(
        self,
        time_range: TimeRange,
        deployment: str,
        view: Viewpoint | None = None,
        with_metrics: bool = False,
    ) -> SpanCoverage:
        """Compares the spans of a view, by default the fullest one, with the engine's count of requests.

        `with_metrics` counts the requests that only the engine's metrics report as covered too.
        """
        usage = DeploymentUsage()
        for piece, excluded in self._split_into_pieces(time_range):
            if deployment not in excluded:
                usage = usage.add(self._cached_source.load_usage(piece).get(deployment, DeploymentUsage()))
        if usage.finished_requests < _MIN_FINISHED_REQUESTS:
            return SpanCoverage()

        # `checked_spans` is that of the fullest view, so it is scaled down for any other.
        served = self.count_served_by_deployment(time_range).get(deployment, 0)
        view_share = (
            self.count_served_by_view(time_range)[deployment][view] / served if served and view else 1
        )
        spans = round(usage.checked_spans * view_share)
        finished = round(usage.finished_requests)
        untraced = self.count_untraced_by_deployment(time_range)[deployment] if with_metrics else 0
        covered = spans + untraced
        if untraced and finished - covered <= finished * _MAX_SCRAPE_SECONDS / usage.checked_seconds:
            finished = covered

        # In a small count, a few requests on the wrong side of a minute's edge would look like a loss.
        shortfall = self.history.latest_policy.min_coverage_ratio * finished - covered
        if 0 < shortfall < min(math.sqrt(finished), _MIN_FINISHED_REQUESTS):
            return SpanCoverage()
        return SpanCoverage(
            ratio=min(covered / finished, 1),
            spans=spans,
            untraced=untraced,
            finished=finished,
            checked_ratio=min(usage.checked_spans / served, 1) if served else None,
        )

    def _find_poorly_covered(self, time_range: TimeRange) -> set[str]:
        """Returns the deployments whose coverage is known to be below the policy's minimum."""
        min_ratio = self.history.latest_policy.min_coverage_ratio
        poorly_covered = set()
        for deployment in self.read_usage(time_range):
            ratio = self.compute_coverage(time_range, deployment).ratio
            if ratio is not None and ratio < min_ratio:
                poorly_covered.add(deployment)
        return poorly_covered

    def _split_into_pieces(
        self, time_range: TimeRange, with_maintenance: bool = False
    ) -> Iterator[tuple[TimeRange, frozenset[str]]]:
        """Yields each piece of the range with the deployments that maintenance excludes from it.

        A piece in which all deployments are in maintenance is skipped.
        """
        first = bisect_right(self._edges_us, time_range.start_us)
        end = bisect_left(self._edges_us, time_range.end_us)
        edges_us = [time_range.start_us, *self._edges_us[first:end], time_range.end_us]
        for piece in map(TimeRange._make, pairwise(edges_us)):
            excluded = frozenset[str]() if with_maintenance else self._get_deployments_in_maintenance(piece)
            if piece.length_us and excluded is not None:
                yield piece, excluded

    def _find_deployments_in_maintenance(self, piece: TimeRange) -> frozenset[str] | None:
        """Returns their names, or None if all deployments are in maintenance."""
        names = {
            window.deployment for window in self.maintenance_windows if window.time_range.overlaps(piece)
        }
        return None if None in names else frozenset(filter(None, names))


def merge_success_latencies(cohorts: Iterable[CohortTotals]) -> Distribution:
    """Merges the latencies of the cohorts that succeeded into one distribution."""
    return Distribution.from_parts(cohort.values for cohort in cohorts if not cohort.outcome.is_failure)


def count_requests(cohorts: Iterable[CohortTotals]) -> int:
    return sum(cohort.requests for cohort in cohorts)


def count_failures(cohorts: Iterable[CohortTotals]) -> int:
    return sum(cohort.requests for cohort in cohorts if cohort.outcome.is_failure)
