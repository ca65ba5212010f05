"""Finds the periods in which a deployment was not monitored, and estimates the requests missed in them.

`pauses` decides which pauses are too long. This module loads the counts for it, and decides when a deployment
was expected to serve at all: not during maintenance, not before it existed, and not after it was replaced.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.slo.missing.pauses import (
    MinuteActivity,
    classify_hours,
    classify_minutes,
    count_spanless_by_hour,
    find_long_pauses,
    generalize_view,
)
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.model.arrays import Floats
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.slo.activity import NO_ACTIVITY, DeploymentActivity
from tailgauge.model.telemetry.replicas import BENCHMARK_SOURCES, SYNTHETIC_SOURCES, Vantage, Viewpoint
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    SECOND_US,
    TimeRange,
    merge_ranges,
    subtract_ranges,
)

# A deployment that served a subject this recently is still expected to serve it.
_LOOKBACK_US = 7 * DAY_US
# A deployment that is younger than this may just be being tried out. Its latest pause is then forgiven for
# up to the grace time, so that a first test does not lose its verdict as soon as it stops.
_MAX_NEW_DEPLOYMENT_AGE_US = DAY_US
_NEW_DEPLOYMENT_GRACE_US = HOUR_US
# Deployments that are first seen within this time of the very first one were there before monitoring began.
_MONITORING_ROLLOUT_US = HOUR_US
# A new deployment replaces an old one if it begins between this long before and this long after the old
# one's end.
_MAX_HANDOVER_OVERLAP_US = DAY_US
_MAX_HANDOVER_DELAY_US = HOUR_US
# A replica's samples may leave this much uncovered without a scrape having been missed.
_MAX_UNREMARKED_UNSCRAPED_SECONDS = 10
# These bound the size of one query for minutes.
_MAX_DEPLOYMENTS_PER_READ = 16
_MAX_RANGES_PER_READ = 20


def get_lookback_range(time_range: TimeRange) -> TimeRange:
    """Returns the week before the range, which shows what traffic to expect in it."""
    return TimeRange(time_range.start_us - _LOOKBACK_US, time_range.start_us)


def extend_by_lookback(time_range: TimeRange) -> TimeRange:
    """Returns the range together with the week before it."""
    return TimeRange(time_range.start_us - _LOOKBACK_US, time_range.end_us)


class MonitoringGap(NamedTuple):
    """A period in which one view of a deployment was not monitored."""

    time_range: TimeRange
    missed_requests: float  # An estimate, for all of the deployment's tenants together.
    is_before_monitoring: bool = False  # It lies before the view's first span ever.
    is_in_grace_time: bool = False  # It is a new deployment's latest pause, and is still short.

    def clip_to(self, time_range: TimeRange) -> "MonitoringGap":
        """Returns the part within the range, with its share of the missed requests."""
        part = self.time_range.clip_to(time_range)
        share = part.length_us / self.time_range.length_us
        return self._replace(time_range=part, missed_requests=self.missed_requests * share)


class UnscrapedTime(NamedTuple):
    """How long single replicas had no metrics between two scrapes, summed over the replicas."""

    seconds: float = 0
    missed_requests: float = 0  # An estimate, from each replica's own traffic.


class MonitoringGapFinder:
    """Finds the gaps in monitoring.

    It searches the reader's full range once and cuts the results, so that a day's gaps agree with its week's.
    """

    def __init__(self, reader: SliReader) -> None:
        self._reader = reader
        self.count_spanless_requests = cache(self._count_spanless_requests)
        self.find_unscraped_time = cache(self._find_unscraped_time)
        self._get_gaps_by_deployment = cache(self._find_gaps_by_deployment)
        self._get_hourly_activity = cache(self._load_hourly_activity)
        self._get_spanless_by_hour = cache(self._count_spanless_by_hour)

    @cached_property
    def lifetimes(self) -> dict[str, TimeRange]:
        """Each deployment's time from its first request to its last, not counting benchmarks."""
        return {deployment: _enclose(views.values()) for deployment, views in self._view_lifetimes.items()}

    def find_gaps(
        self, deployment: str, view: Viewpoint, time_range: TimeRange, is_finished: bool = False
    ) -> list[MonitoringGap]:
        """Returns the view's gaps within the range.

        The time before monitoring began, and a new deployment's grace time, are gaps only if `is_finished`
        says that the range is over.
        """
        if view.source in BENCHMARK_SOURCES:  # A benchmark is meant to end.
            return []
        searched = self._reader.get_enclosing_range(time_range)
        return [
            gap.clip_to(time_range)
            for gap in self._get_gaps_by_deployment(generalize_view(view), searched).get(deployment, [])
            if gap.time_range.overlaps(time_range)
            if is_finished or not (gap.is_before_monitoring or gap.is_in_grace_time)
        ]

    def find_expected_ranges(self, deployment: str, time_range: TimeRange) -> list[TimeRange]:
        """Returns the parts of the range that follow the deployment's first span, outside maintenance."""
        first_span_us = self.lifetimes.get(deployment, time_range).start_us
        since_first_span = time_range.clip_to(TimeRange(first_span_us, time_range.end_us))
        return self._subtract_maintenance(deployment, since_first_span)

    def _count_spanless_requests(self, deployment: str, time_range: TimeRange) -> float:
        """Counts the requests that the engine finished without a span, in the hours with low coverage."""
        coverage = self._reader.compute_coverage(time_range, deployment, with_metrics=True)
        shortfall = (coverage.finished or 0) - (coverage.spans or 0) - (coverage.untraced or 0)
        if shortfall <= 0:
            return 0
        searched = self._reader.get_enclosing_range(time_range)
        spanless_by_hour = self._get_spanless_by_hour(deployment, searched)
        hour_starts_us = searched.align_outward(HOUR_US).start_us + HOUR_US * np.arange(len(spanless_by_hour))
        is_included = np.zeros(len(spanless_by_hour), bool)
        for part in self._subtract_maintenance(deployment, time_range):
            is_included |= (hour_starts_us < part.end_us) & (hour_starts_us + HOUR_US > part.start_us)
        # The range may hold only a part of an hour, so the range's own shortfall is the upper limit.
        return min(float(spanless_by_hour[is_included].sum()), shortfall)

    def _find_unscraped_time(self, deployment: str, time_range: TimeRange) -> UnscrapedTime:
        """Finds the time in which a replica without spans was down or not scraped, and came back afterwards.

        The deployment has no gap then, as long as its other replicas report. The time between two pods of
        the same name is left out, since the replica was scaled down or replaced.
        """
        rollups_by_replica: dict[int, list[EngineRollup]] = {}
        for replica, rollup in self._reader.read_engine_totals(time_range):
            if replica.deployment == deployment:
                rollups_by_replica.setdefault(replica.id, []).append(rollup)
        seconds = missed_requests = 0.0
        for rollups in rollups_by_replica.values():
            untraced_requests = sum(rollup.requests for rollup in rollups if not rollup.is_traced)
            sampled_seconds = sum(rollup.sampled_seconds for rollup in rollups)
            expected_us = sum(
                part.length_us
                for lifetime in _find_pod_lifetimes(rollups)
                for part in self._subtract_maintenance(deployment, lifetime)
            )
            unscraped_seconds = expected_us / SECOND_US - sampled_seconds
            if (
                untraced_requests
                and sampled_seconds
                and unscraped_seconds > _MAX_UNREMARKED_UNSCRAPED_SECONDS
            ):
                seconds += unscraped_seconds
                missed_requests += untraced_requests * unscraped_seconds / sampled_seconds
        return UnscrapedTime(seconds, missed_requests)

    def _count_spanless_by_hour(self, deployment: str, searched: TimeRange) -> Floats:
        hourly = self._get_hourly_activity(searched).get(deployment, NO_ACTIVITY)
        min_coverage_ratio = self._reader.history.latest_policy.min_coverage_ratio
        return count_spanless_by_hour(hourly, searched.align_outward(HOUR_US), min_coverage_ratio)

    def _subtract_maintenance(self, deployment: str, time_range: TimeRange) -> list[TimeRange]:
        windows = self._reader.maintenance_windows
        return subtract_ranges(
            time_range, (window.time_range for window in windows if window.applies_to(deployment))
        )

    @cached_property
    def _view_lifetimes(self) -> dict[str, dict[Viewpoint, TimeRange]]:
        """The lifetime of each generalized view of each deployment, not counting benchmarks."""
        lifetimes: dict[str, dict[Viewpoint, TimeRange]] = {}
        for (deployment, view), lifetime in self._reader.source.load_lifetimes().items():
            if view.source not in BENCHMARK_SOURCES:
                views = lifetimes.setdefault(deployment, {})
                general_view = generalize_view(view)
                views[general_view] = _enclose(
                    [lifetime.align_outward(MINUTE_US), views.get(general_view, lifetime)]
                )
        for deployment, lifetime in self._untraced_lifetimes.items():
            views = lifetimes.setdefault(deployment, {})
            minutes = lifetime.align_outward(MINUTE_US)
            for view in {Viewpoint(Vantage.ENGINE), *views}:
                if view.source not in SYNTHETIC_SOURCES:
                    views[view] = _enclose([minutes, views.get(view, minutes)])
        return lifetimes

    @cached_property
    def _untraced_lifetimes(self) -> dict[str, TimeRange]:
        """The time in which metrics stand in for spans, for the deployments where they lately have."""
        lifetimes = self._reader.source.load_untraced_lifetimes()
        if not lifetimes:
            return {}
        full_range = self._reader.full_range
        return {
            engine.replica.deployment: lifetimes[engine.replica.deployment]
            for time_range in (get_lookback_range(full_range), full_range)
            for engine in self._reader.read_untraced_totals(time_range, with_maintenance=True)
            if engine.replica.deployment in lifetimes
        }

    def _load_activity(
        self, ranges: Sequence[TimeRange], step_us: int, deployments: Collection[str]
    ) -> dict[str, DeploymentActivity]:
        """Loads the activity, without the requests from metrics that cannot stand in for spans."""
        return {
            name: activity
            if name in self._untraced_lifetimes
            else activity._replace(untraced=NO_ACTIVITY.untraced)
            for name, activity in self._reader.source.load_activity(ranges, step_us, deployments).items()
        }

    def _load_hourly_activity(self, searched: TimeRange) -> Mapping[str, DeploymentActivity]:
        """Loads the hours of each deployment that existed in the range or in the week before."""
        recent_range = extend_by_lookback(searched)
        deployments = [name for name, lifetime in self.lifetimes.items() if lifetime.overlaps(recent_range)]
        if not deployments or not searched.length_us:
            return {}
        return self._load_activity([searched.align_outward(HOUR_US)], HOUR_US, deployments)

    def _find_gaps_by_deployment(
        self, view: Viewpoint, searched: TimeRange
    ) -> dict[str, list[MonitoringGap]]:
        hours = searched.align_outward(HOUR_US)
        hourly = self._get_hourly_activity(searched)
        deployments = sorted(deployment for deployment in hourly if view in self._view_lifetimes[deployment])
        gaps = {}
        for first in range(0, len(deployments), _MAX_DEPLOYMENTS_PER_READ):
            batch = {name: hourly[name] for name in deployments[first : first + _MAX_DEPLOYMENTS_PER_READ]}
            for deployment, minutes in self._load_minutes(batch, view, hours):
                gaps[deployment] = list(
                    self._find_deployment_gaps(deployment, view, minutes, hours, searched)
                )
        return gaps

    def _load_minutes(
        self, hourly: dict[str, DeploymentActivity], view: Viewpoint, hours: TimeRange
    ) -> Iterator[tuple[str, MinuteActivity]]:
        """Yields every minute of the hours for each deployment, and loads only the hours that are unclear."""
        hours_by_deployment = {
            name: classify_hours(activity, view, hours) for name, activity in hourly.items()
        }
        unclear_deployments = []
        unclear_starts_us = set()
        for deployment, hour_activity in hours_by_deployment.items():
            unclear_hours = np.flatnonzero(~hour_activity.is_complete & ~hour_activity.is_empty).tolist()
            if unclear_hours:
                unclear_deployments.append(deployment)
                unclear_starts_us.update([hours.start_us + hour * HOUR_US for hour in unclear_hours])

        activity_by_minute: Mapping[str, DeploymentActivity] = {}
        if unclear_deployments:
            ranges = _merge_for_query(
                [TimeRange(start_us, start_us + HOUR_US) for start_us in unclear_starts_us]
            )
            activity_by_minute = self._load_activity(ranges, MINUTE_US, unclear_deployments)

        for deployment, hour_activity in hours_by_deployment.items():
            minutes = classify_minutes(activity_by_minute.get(deployment, NO_ACTIVITY), view, hours)
            # The requests of a complete hour are spread evenly over its minutes.
            is_complete = np.repeat(hour_activity.is_complete, 60)
            minutes.requests[is_complete] = np.repeat(hour_activity.requests / 60, 60)[is_complete]
            minutes.is_monitored[is_complete] = True
            yield deployment, minutes

    def _find_deployment_gaps(
        self, deployment: str, view: Viewpoint, minutes: MinuteActivity, hours: TimeRange, searched: TimeRange
    ) -> Iterator[MonitoringGap]:
        """Yields the gaps within `searched`. `minutes` covers `hours`, which encloses that range."""
        until_replaced = TimeRange(
            searched.start_us, self._find_replacement_time(deployment) or searched.end_us
        )
        serving_ranges = self._subtract_maintenance(deployment, until_replaced.clip_to(searched))
        if not serving_ranges:
            return
        # The minutes of maintenance are cut out, so that those on its two sides become neighbors.
        minute_starts_us = np.concatenate([np.arange(*part, MINUTE_US) for part in serving_ranges])
        serving_minutes = minutes.select((minute_starts_us - hours.start_us) // MINUTE_US)
        first_span_us = self._view_lifetimes[deployment][view].start_us
        is_new_deployment = self.lifetimes[deployment].length_us < _MAX_NEW_DEPLOYMENT_AGE_US

        for start, end, missed_requests in find_long_pauses(serving_minutes):
            pause = TimeRange(int(minute_starts_us[start]), int(minute_starts_us[end - 1]) + MINUTE_US)
            is_before_monitoring = pause.start_us < first_span_us
            is_ongoing = end == len(minute_starts_us)
            is_in_grace_time = is_new_deployment and is_ongoing and pause.length_us < _NEW_DEPLOYMENT_GRACE_US
            if is_before_monitoring:
                pause = pause.clip_to(TimeRange(self._find_assumed_start(deployment), pause.end_us))
            for serving_range in serving_ranges:  # Maintenance may split the pause into several gaps.
                gap_range = serving_range.clip_to(pause)
                if gap_range.length_us:
                    share = gap_range.length_us / MINUTE_US / (end - start)
                    yield MonitoringGap(
                        gap_range, missed_requests * share, is_before_monitoring, is_in_grace_time
                    )

    def _find_assumed_start(self, deployment: str) -> int:
        """Returns the time from which the deployment is assumed to have served, or 0 for all time.

        One that appears while others are already monitored is new. The first ones may be far older than
        their first span.
        """
        first_span_us = self.lifetimes[deployment].start_us
        monitoring_start_us = min(lifetime.start_us for lifetime in self.lifetimes.values())
        return first_span_us if first_span_us > monitoring_start_us + _MONITORING_ROLLOUT_US else 0

    def _find_replacement_time(self, deployment: str) -> int | None:
        """Returns when the deployment ended for good, if a new one took over its models around then."""
        lifetime = self.lifetimes[deployment]
        overlap_start_us = lifetime.end_us - _MAX_HANDOVER_OVERLAP_US
        # One that was first seen together with this deployment is no successor.
        handover = TimeRange(
            max(overlap_start_us, lifetime.start_us + _MONITORING_ROLLOUT_US),
            lifetime.end_us + _MAX_HANDOVER_DELAY_US,
        )
        successors = [
            name
            for name, other in self.lifetimes.items()
            if handover.start_us <= other.start_us < handover.end_us < other.end_us
        ]
        if not successors:
            return None

        models_by_deployment: dict[str, set[str | None]] = {}
        around_handover = TimeRange(overlap_start_us, handover.end_us).align_outward(HOUR_US)
        for cohort in self._reader.read_cohort_totals(around_handover, None, with_maintenance=True):
            models_by_deployment.setdefault(cohort.labels.deployment, set()).add(cohort.labels.model)
        for engine in self._reader.read_untraced_totals(around_handover, with_maintenance=True):
            models_by_deployment.setdefault(engine.replica.deployment, set()).add(engine.rollup.model)
        models = models_by_deployment.get(deployment, set())
        successor_starts_us = [
            self.lifetimes[name].start_us
            for name in successors
            if models & models_by_deployment.get(name, set())
        ]
        return max(lifetime.end_us, min(successor_starts_us)) if successor_starts_us else None


def _enclose(ranges: Iterable[TimeRange]) -> TimeRange:
    """Returns the smallest range that contains all of these."""
    starts_us, ends_us = zip(*ranges, strict=True)
    return TimeRange(min(starts_us), max(ends_us))


def _find_pod_lifetimes(rollups: Iterable[EngineRollup]) -> list[TimeRange]:
    """Returns the time from the first sample to the last of each of a replica's pods, without overlaps."""
    ranges_by_pod: dict[str | None, list[TimeRange]] = {}
    for rollup in rollups:
        sampled = TimeRange(rollup.first_end_unix_us, rollup.last_end_unix_us)
        ranges_by_pod.setdefault(rollup.pod_uid, []).append(sampled)
    return merge_ranges(map(_enclose, ranges_by_pod.values()), 0)


def _merge_for_query(ranges: Sequence[TimeRange]) -> list[TimeRange]:
    """Merges the ranges that lie closest together, until few enough are left for one query."""
    merged = merge_ranges(ranges, 0)
    distances_us = [later.start_us - earlier.end_us for earlier, later in pairwise(merged)]
    distances_us.sort(reverse=True)
    return merge_ranges(merged, max(distances_us[_MAX_RANGES_PER_READ - 1 :], default=0))
