"""The periods in which a deployment was not monitored, and the requests that it may have served in them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.pauses import (
    Minutes,
    classify_minutes,
    count_spanless_requests,
    find_long_pauses,
    find_settled_hours,
    view_key,
)
from tailgauge.model.activity import NO_ACTIVITY, Activity
from tailgauge.model.arrays import Floats
from tailgauge.model.requests import BENCHMARK_SOURCES, Viewpoint
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, Range, join_ranges, without

LOOKBACK_US = 7 * DAY_US  # A deployment that served a subject this recently is still expected to.

_MAX_TRIAL_US, _MAX_TRIAL_PAUSE_US = DAY_US, HOUR_US
_DEPLOYMENTS_PER_READ = 16
_MAX_RANGES_PER_READ = 20


class Gap(NamedTuple):
    time_range: Range
    missed_requests: float  # An estimate, of all the deployment's tenants.
    is_before_monitoring: bool = False  # The view's first span ever came after it.
    is_trial_pause: bool = False  # The first hour since a deployment that is being tried out was last used.

    def cut_to(self, time_range: Range) -> "Gap":
        part = self.time_range.cut_to(time_range)
        share = part.length_us / self.time_range.length_us
        return self._replace(time_range=part, missed_requests=self.missed_requests * share)


class GapFinder:
    """Finds gaps over the whole reach of the books at once, so that a day's gaps agree with its week's."""

    def __init__(self, books: Books) -> None:
        self._books, self._ledger = books, books.ledger
        self._gaps_of_view, self._hourly = cache(self._find_gaps_of_view), cache(self._read_hours)
        self._spanless_by_hour = cache(self._count_spanless_by_hour)
        self.spanless_requests = cache(self._count_spanless)

    def gaps(
        self, deployment: str, view: Viewpoint, time_range: Range, is_settled: bool = False
    ) -> list[Gap]:
        """The time before monitoring began and a trial's pause count only in a range that `is_settled`."""
        if view.source in BENCHMARK_SOURCES:  # A benchmark is meant to end.
            return []
        searched = self._range_to_search(time_range)
        return [
            gap.cut_to(time_range)
            for gap in self._gaps_of_view(view_key(view), searched).get(deployment, [])
            if gap.time_range.overlaps(time_range)
            if is_settled or not (gap.is_before_monitoring or gap.is_trial_pause)
        ]

    def _count_spanless(self, deployment: str, time_range: Range) -> float:
        """Counts the requests that the engine finished without a span, in the hours with low coverage."""
        coverage = self._books.coverage(time_range, deployment)
        if (shortfall := (coverage.finished or 0) - (coverage.spans or 0)) <= 0:
            return 0
        searched = self._range_to_search(time_range)
        by_hour = self._spanless_by_hour(deployment, searched)
        starts_us = searched.outer(HOUR_US).start_us + HOUR_US * np.arange(len(by_hour))
        is_open = np.zeros(len(by_hour), bool)
        for part in self._open_ranges(deployment, time_range):
            is_open |= (starts_us < part.end_us) & (starts_us + HOUR_US > part.start_us)
        # The range may hold only a part of an hour.
        return min(float(by_hour[is_open].sum()), shortfall)

    def expected_ranges(self, deployment: str, time_range: Range) -> list[Range]:
        """The parts of the range since the deployment's first span, outside maintenance."""
        began_us = self.lifetimes.get(deployment, time_range).start_us
        return self._open_ranges(deployment, time_range.cut_to(Range(began_us, time_range.end_us)))

    def _open_ranges(self, deployment: str, time_range: Range) -> list[Range]:
        """The parts of the range in which the deployment was not in maintenance."""
        windows = self._books.windows
        return without(time_range, (window.span for window in windows if window.applies_to(deployment)))

    @cached_property
    def lifetimes(self) -> dict[str, Range]:
        """Each deployment's time from its first span on record to its last, without benchmarks."""
        return {name: _hull(list(views.values())) for name, views in self._view_lifetimes.items()}

    @cached_property
    def _view_lifetimes(self) -> dict[str, dict[Viewpoint, Range]]:
        lifetimes: dict[str, dict[Viewpoint, Range]] = {}
        for (name, view), lifetime in self._ledger.lifetimes().items():
            if view.source not in BENCHMARK_SOURCES:
                views, key = lifetimes.setdefault(name, {}), view_key(view)
                views[key] = _hull([lifetime.outer(MINUTE_US), views.get(key, lifetime)])
        return lifetimes

    def _range_to_search(self, time_range: Range) -> Range:
        reach = self._books.reach
        return reach if time_range.cut_to(reach) == time_range else time_range

    def _read_hours(self, searched: Range) -> Mapping[str, Activity]:
        """Reads each deployment that had spans in the range, or in the week before."""
        recently = Range(searched.start_us - LOOKBACK_US, searched.end_us)
        names = [name for name, lifetime in self.lifetimes.items() if lifetime.overlaps(recently)]
        if not (names and searched.length_us):
            return {}
        return self._ledger.activity([searched.outer(HOUR_US)], HOUR_US, names)

    def _count_spanless_by_hour(self, deployment: str, searched: Range) -> Floats:
        hourly = self._hourly(searched).get(deployment, NO_ACTIVITY)
        min_coverage_ratio = self._books.history.latest.min_coverage_ratio
        return count_spanless_requests(hourly, searched.outer(HOUR_US), min_coverage_ratio)

    def _find_gaps_of_view(self, view: Viewpoint, searched: Range) -> dict[str, list[Gap]]:
        hours, hourly = searched.outer(HOUR_US), self._hourly(searched)
        names = sorted(name for name in hourly if view in self._view_lifetimes[name])
        return {
            name: list(self._gaps_in(name, view, minutes, hours, searched))
            for first in range(0, len(names), _DEPLOYMENTS_PER_READ)
            for batch in [{name: hourly[name] for name in names[first : first + _DEPLOYMENTS_PER_READ]}]
            for name, minutes in self._read_minutes(batch, view, hours)
        }

    def _read_minutes(
        self, hourly: dict[str, Activity], view: Viewpoint, hours: Range
    ) -> Iterator[tuple[str, Minutes]]:
        settled = {name: find_settled_hours(activity, view, hours) for name, activity in hourly.items()}
        unclear = {
            name: np.flatnonzero(~is_complete & ~is_empty).tolist()
            for name, (_, is_complete, is_empty) in settled.items()
        }
        starts_us = {hours.start_us + hour * HOUR_US for indexes in unclear.values() for hour in indexes}
        ranges = _few_ranges([Range(start_us, start_us + HOUR_US) for start_us in starts_us])
        names = [name for name, indexes in unclear.items() if indexes]
        by_minute = self._ledger.activity(ranges, MINUTE_US, names) if names else {}
        for name, (requests, is_complete, _) in settled.items():
            minutes = classify_minutes(by_minute.get(name, NO_ACTIVITY), view, hours)
            complete = np.repeat(is_complete, 60)
            minutes.requests[complete] = np.repeat(requests / 60, 60)[complete]
            minutes.is_monitored[complete] = True
            yield name, minutes

    def _gaps_in(
        self, name: str, view: Viewpoint, minutes: Minutes, hours: Range, searched: Range
    ) -> Iterator[Gap]:
        expected = Range(searched.start_us, self._replaced_at_us(name) or searched.end_us).cut_to(searched)
        open_ranges = self._open_ranges(name, expected)
        if not open_ranges:
            return
        # Maintenance is cut out, so that the minutes on its two sides become neighbors.
        starts_us = np.concatenate([np.arange(*part, MINUTE_US) for part in open_ranges])
        first_span_us = self._view_lifetimes[name][view].start_us
        for start, end, missed_requests in find_long_pauses(
            minutes.select((starts_us - hours.start_us) // MINUTE_US)
        ):
            pause = Range(int(starts_us[start]), int(starts_us[end - 1]) + MINUTE_US)
            is_before_monitoring = pause.start_us < first_span_us
            counted_from_us = self._expected_from_us(name) if is_before_monitoring else pause.start_us
            is_trial_pause = (
                end == len(starts_us)
                and pause.length_us < _MAX_TRIAL_PAUSE_US
                and self.lifetimes[name].length_us < _MAX_TRIAL_US
            )
            for part in open_ranges:
                if (gap := part.cut_to(pause).cut_to(Range(counted_from_us, pause.end_us))).length_us:
                    share = gap.length_us / MINUTE_US / (end - start)
                    yield Gap(gap, missed_requests * share, is_before_monitoring, is_trial_pause)

    def _expected_from_us(self, name: str) -> int:
        """A deployment that appears while others are monitored is new. The first ones may be far older."""
        began_us = self.lifetimes[name].start_us
        monitoring_began_us = min(lifetime.start_us for lifetime in self.lifetimes.values())
        return began_us if began_us > monitoring_began_us + HOUR_US else 0

    def _replaced_at_us(self, name: str) -> int | None:
        """When the deployment ended for good, if a new one took over its models at about that time."""
        lifetime = self.lifetimes[name]
        handover = Range(
            max(lifetime.end_us - DAY_US, lifetime.start_us + HOUR_US), lifetime.end_us + HOUR_US
        )
        successors = {
            other: later.start_us
            for other, later in self.lifetimes.items()
            if handover.start_us <= later.start_us < handover.end_us and later.end_us > handover.end_us
        }
        if not successors:
            return None
        models: dict[str, set[str | None]] = {}
        around = Range(lifetime.end_us - DAY_US, handover.end_us).outer(HOUR_US)
        for cell in self._books.cells(around, None, with_maintenance=True):
            models.setdefault(cell.audience.deployment, set()).add(cell.audience.model)
        starts_us = [
            start_us
            for other, start_us in successors.items()
            if models.get(name, set()) & models.get(other, set())
        ]
        return max(lifetime.end_us, min(starts_us)) if starts_us else None


def _hull(ranges: Sequence[Range]) -> Range:
    return Range(min(part.start_us for part in ranges), max(part.end_us for part in ranges))


def _few_ranges(ranges: Sequence[Range]) -> list[Range]:
    """Joins the ranges that lie closest together, until a query can name them all."""
    joined = join_ranges(ranges, 0)
    distances_us = sorted(
        (later.start_us - earlier.end_us for earlier, later in pairwise(joined)), reverse=True
    )
    return join_ranges(joined, max(distances_us[_MAX_RANGES_PER_READ - 1 :], default=0))
