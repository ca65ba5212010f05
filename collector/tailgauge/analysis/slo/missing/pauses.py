"""Tells a normal pause in a deployment's requests from one that may have been an outage.

`classify_minutes` marks the minutes that are accounted for, by a span or by evidence that the engine was
idle. `find_long_pauses` then compares each run of the other minutes with the pauses around it, since a pause
that is alarming at noon may be normal at night.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.slo.activity import CountRows, DeploymentActivity
from tailgauge.model.telemetry.replicas import BENCHMARK_SOURCES, SYNTHETIC_SOURCES, Viewpoint
from tailgauge.model.times import HOUR_US, MINUTE_US, TimeRange
from tailgauge_agent.shared.protocol import CANARY_SOURCE

# A pause is compared with this many pauses on each side, so that a quiet night is compared with the night.
_NEIGHBOR_PAUSES = 30
# A side with fewer pauses than this says nothing about what is normal.
_MIN_NEIGHBOR_PAUSES = 8
# A pause is normal up to twice the upper quartile plus this many interquartile ranges. For Poisson traffic
# that is 11.6 mean pauses, which gives one false gap in 100,000 pauses.
_NORMAL_INTERQUARTILE_RANGES = 8
# A longer pause is never normal, however sparse the traffic is.
_MAX_NORMAL_PAUSE_MINUTES = 240
# If this share of a range's pauses skip minutes, requests are taken to come in bursts, as in conversations.
_MIN_BURSTY_PAUSE_RATIO = 0.1
# Traffic at this rate, over this many monitored minutes on each side, does not skip minutes by chance.
_MIN_DENSE_REQUESTS_PER_MINUTE = 4
_DENSE_TRAFFIC_MINUTES = 5
# A pause shorter than this counts only if it should have held so many requests that chance cannot explain it.
# At the end of the range it never counts, because spans may still be on their way.
_SHORT_PAUSE_MINUTES = 5
_MIN_SHORT_PAUSE_REQUESTS = 12
# From this length on, the traffic next to a pause may mislead, so at least the range's average is assumed.
_LONG_PAUSE_MINUTES = 60
# An engine that was stuck or not counting for this long does not vouch for the minute or the hour.
_MAX_UNVOUCHED_SECONDS = 30
# An hour is complete with this share of the engine's count in spans. It may lack about a minute's requests,
# because those at its edges can fall on either side.
_MIN_COMPLETE_HOUR_SPAN_RATIO = 0.98
# A shortfall of spans is ignored unless it exceeds both this many requests and this many seconds of traffic.
# A smaller one may be requests at an hour's edge, or spans that are still on their way.
_MIN_SHORTFALL_REQUESTS = 20
_MIN_SHORTFALL_SECONDS = 120
# An engine's counts come from rates and are fractional. Less than this is taken as no request.
_HALF_A_REQUEST = 0.5


class MinuteActivity(NamedTuple):
    """What is known of one view of a deployment. Each array has an entry per minute."""

    requests: Floats
    is_monitored: Mask  # The minute has a request, or something shows that the deployment was idle.
    counted_elsewhere: Floats  # The requests that the engine or another view counted.

    def select(self, indexes: Ints) -> "MinuteActivity":
        """Returns only the minutes at these indexes."""
        return MinuteActivity(
            self.requests[indexes], self.is_monitored[indexes], self.counted_elsewhere[indexes]
        )


class HourActivity(NamedTuple):
    """What hourly counts say of one view of a deployment. Each array has an entry per hour.

    An hour that is neither complete nor empty has to be read minute by minute.
    """

    requests: Floats
    is_complete: Mask  # An agent read the engine throughout, and the spans match its count.
    is_empty: Mask  # There are no spans and no readings at all.


class LongPause(NamedTuple):
    """A run of unmonitored minutes, from the index `start` up to but not including `end`."""

    start: int
    end: int
    missed_requests: float  # An estimate of the requests that were served, or turned away, in it.


def generalize_view(view: Viewpoint) -> Viewpoint:
    """Drops the view's source, because all sources at one vantage stand in for each other.

    A canary or a benchmark does not stand in for real traffic, so it stays a view by itself.
    """
    return view if view.source in SYNTHETIC_SOURCES else Viewpoint(view.vantage)


def classify_hours(hourly: DeploymentActivity, view: Viewpoint, hours: TimeRange) -> HourActivity:
    """Finds the hours whose hourly counts already show that they were monitored throughout, or not at all."""

    def sum_by_hour(rows: CountRows, column: str) -> Floats:
        return _sum_by_step(rows, column, hours, HOUR_US)

    requests = _count_view_requests(hourly, view, hours, HOUR_US)
    is_fully_checked = np.zeros(len(requests), bool)
    fully_checked_rows = hourly.engines[hourly.engines["checked_seconds"] >= 3600]
    is_fully_checked[(fully_checked_rows["start_us"] - hours.start_us) // HOUR_US] = True

    has_spans = np.zeros(len(requests), bool)
    has_failed_canary = np.zeros(len(requests), bool)
    for other_view, rows in hourly.spans.items():
        has_spans[(rows["start_us"] - hours.start_us) // HOUR_US] = True
        if other_view.source == CANARY_SOURCE:
            has_failed_canary |= sum_by_hour(rows[rows["failed"]], "requests") > 0

    finished = sum_by_hour(hourly.engines, "finished_requests")
    has_enough_spans = requests + _HALF_A_REQUEST >= _MIN_COMPLETE_HOUR_SPAN_RATIO * finished
    engine_vouches = sum_by_hour(hourly.engines, "unvouched_seconds") < _MAX_UNVOUCHED_SECONDS
    return HourActivity(
        requests=requests,
        is_complete=is_fully_checked & has_enough_spans & engine_vouches & ~has_failed_canary,
        is_empty=~has_spans & (requests == 0) & (sum_by_hour(hourly.engines, "engine_seconds") == 0),
    )


def count_spanless_by_hour(hourly: DeploymentActivity, hours: TimeRange, min_coverage_ratio: float) -> Floats:
    """Counts the finished requests that left no span in any view, in each hour whose coverage is low."""
    finished = _sum_by_step(hourly.engines, "finished_requests", hours, HOUR_US)
    spans = _sum_by_step(hourly.engines, "checked_spans", hours, HOUR_US)
    checked_seconds = _sum_by_step(hourly.engines, "checked_seconds", hours, HOUR_US)
    for view, rows in hourly.spans.items():
        # A canary or a benchmark may bypass the tap. The engine still counts its requests.
        if view.source in SYNTHETIC_SOURCES:
            spans += _sum_by_step(rows, "requests", hours, HOUR_US)
    spans += _sum_by_step(hourly.untraced, "requests", hours, HOUR_US)  # The engine's metrics report those.
    shortfall = finished - spans
    in_transit = finished * _MIN_SHORTFALL_SECONDS / np.clip(checked_seconds, 1, 3600)
    is_significant = shortfall > np.maximum(in_transit, _MIN_SHORTFALL_REQUESTS)
    return np.where((spans < min_coverage_ratio * finished) & is_significant, shortfall, 0)


def classify_minutes(activity: DeploymentActivity, view: Viewpoint, time_range: TimeRange) -> MinuteActivity:
    """Marks a minute as monitored if it has a span of the view, or if an agent or a canary shows it idle."""

    def sum_by_minute(rows: CountRows, column: str = "requests") -> Floats:
        return _sum_by_step(rows, column, time_range, MINUTE_US)

    requests = _count_view_requests(activity, view, time_range, MINUTE_US)
    counted_elsewhere = sum_by_minute(activity.engines, "finished_requests")
    canary_successes = np.zeros(len(requests))
    canary_failures = np.zeros(len(requests))
    for other_view, rows in activity.spans.items():
        if other_view.source == CANARY_SOURCE:
            canary_successes += sum_by_minute(rows[~rows["failed"]])
            canary_failures += sum_by_minute(rows[rows["failed"]])
        elif generalize_view(other_view) != view and other_view.source not in BENCHMARK_SOURCES:
            counted_elsewhere = np.maximum(counted_elsewhere, sum_by_minute(rows))
    # The engine counts the canary's requests too.
    counted_elsewhere = np.maximum(counted_elsewhere - canary_successes, 0)

    engine_was_read = sum_by_minute(activity.engines, "engine_seconds") > 0
    engine_vouches = sum_by_minute(activity.engines, "unvouched_seconds") < _MAX_UNVOUCHED_SECONDS
    was_up = (canary_successes > 0) | (engine_was_read & engine_vouches & (canary_failures == 0))
    was_idle = was_up & (counted_elsewhere < _HALF_A_REQUEST)
    return MinuteActivity(requests, (requests > 0) | was_idle, counted_elsewhere)


def find_long_pauses(minutes: MinuteActivity) -> list[LongPause]:
    """Returns the runs of unmonitored minutes that are longer than the normal pauses around them."""
    minute_count = len(minutes.requests)
    monitored = np.flatnonzero(minutes.is_monitored)
    if len(monitored) == minute_count:
        return []
    if not len(monitored):
        if minute_count < _SHORT_PAUSE_MINUTES:
            return []
        return [LongPause(0, minute_count, float(minutes.counted_elsewhere.sum()))]

    # A pause is the distance between two monitored minutes, so it is 1 for two minutes in a row. The first
    # and the last pause are cut off by the edges of the range.
    edges = np.concatenate([[-1], monitored, [minute_count]])
    pauses = np.diff(edges)
    monitored_requests = minutes.requests[monitored]
    abnormal = _find_abnormal_pauses(pauses, monitored_requests)
    nearby_rates = _compute_nearby_rates(monitored_requests, pauses, abnormal)
    average_rate = minutes.requests.sum() / max(minute_count - (pauses[abnormal] - 1).sum(), 1)

    long_pauses = []
    for index, nearby_rate in zip(abnormal.tolist(), nearby_rates.tolist(), strict=True):
        start = int(edges[index]) + 1
        end = int(edges[index + 1])
        length_minutes = end - start
        could_be_chance = nearby_rate * length_minutes < _MIN_SHORT_PAUSE_REQUESTS
        if length_minutes < _SHORT_PAUSE_MINUTES and (end == minute_count or could_be_chance):
            continue
        rate = max(nearby_rate, average_rate) if length_minutes >= _LONG_PAUSE_MINUTES else nearby_rate
        counted = minutes.counted_elsewhere[start:end]
        missed_requests = np.where(counted >= _HALF_A_REQUEST, counted, rate).sum()
        long_pauses.append(LongPause(start, end, float(missed_requests)))
    return long_pauses


def _find_abnormal_pauses(pauses: Ints, monitored_requests: Floats) -> Ints:
    """Returns the indexes of the pauses that the traffic around them does not explain."""
    candidates = np.flatnonzero(pauses > 2)  # A single skipped minute is always normal.
    max_normal = _compute_max_normal_pauses(pauses, candidates)
    if len(candidates) >= _MIN_BURSTY_PAUSE_RATIO * len(pauses):
        # The short pauses within bursts would make an ordinary pause between two bursts look long. So the
        # candidates are also compared with each other. The padding stands for the two edges of the range.
        between_bursts = np.pad(pauses[candidates], 1)
        max_between_bursts = _compute_max_normal_pauses(between_bursts, np.arange(len(candidates)) + 1)
        max_normal = np.maximum(max_normal, max_between_bursts)
    else:
        # The outages of a crash loop must not make each other look normal.
        max_normal[_is_amid_dense_traffic(monitored_requests, candidates)] = 0
    return candidates[pauses[candidates] > max_normal]


def _compute_max_normal_pauses(pauses: Ints, candidates: Ints) -> Floats:
    """Returns, for each candidate, the longest pause that would be normal on its quieter side."""
    # Infinity marks neighbors that do not exist, and replaces the two pauses that the range cuts off.
    padding = np.full(_NEIGHBOR_PAUSES + 1, np.inf)
    windows = sliding_window_view(np.concatenate([padding, pauses[1:-1], padding]), _NEIGHBOR_PAUSES)
    windows_before = candidates
    windows_after = candidates + _NEIGHBOR_PAUSES + 1
    max_normal = np.zeros(len(candidates))
    for side in (windows_before, windows_after):
        neighbors = np.sort(windows[side], axis=1)
        neighbor_counts = np.isfinite(neighbors).sum(axis=1)
        rows = np.flatnonzero(neighbor_counts >= _MIN_NEIGHBOR_PAUSES)
        p25, p75, p90 = (
            neighbors[rows, (quantile * neighbor_counts[rows]).astype(int)] for quantile in (0.25, 0.75, 0.9)
        )
        # Whole minutes hide the spread of traffic that skips one only now and then, so it is at least 1 then.
        spread = np.maximum(p75 - p25, p90 > p25)
        max_normal[rows] = np.maximum(max_normal[rows], 2 * p75 + _NORMAL_INTERQUARTILE_RANGES * spread)
    return np.minimum(max_normal, _MAX_NORMAL_PAUSE_MINUTES)


def _is_amid_dense_traffic(monitored_requests: Floats, candidates: Ints) -> Mask:
    """Marks the candidates that have dense traffic both just before and just after them."""
    windows = sliding_window_view(np.pad(monitored_requests, _DENSE_TRAFFIC_MINUTES), _DENSE_TRAFFIC_MINUTES)
    rate_before = np.median(windows[candidates], axis=1)
    rate_after = np.median(windows[candidates + _DENSE_TRAFFIC_MINUTES], axis=1)
    return np.asarray(np.minimum(rate_before, rate_after) >= _MIN_DENSE_REQUESTS_PER_MINUTE)


def _compute_nearby_rates(monitored_requests: Floats, pauses: Ints, abnormal: Ints) -> Floats:
    """Returns the requests per minute around each abnormal pause."""
    # The abnormal pauses would dilute the rate, so they are given a typical length.
    durations = pauses.astype(float)
    durations[abnormal] = np.median(pauses[1:-1]) if len(pauses) > 2 * _MIN_NEIGHBOR_PAUSES else 1
    cumulative_requests = np.append(0, np.cumsum(monitored_requests))
    cumulative_minutes = np.append(0, np.cumsum(durations[1:]))
    first = np.clip(abnormal - _NEIGHBOR_PAUSES, 0, len(monitored_requests))
    last = np.clip(abnormal + _NEIGHBOR_PAUSES, 0, len(monitored_requests))
    requests = cumulative_requests[last] - cumulative_requests[first]
    return np.asarray(requests / (cumulative_minutes[last] - cumulative_minutes[first]))


def _count_view_requests(
    activity: DeploymentActivity, view: Viewpoint, time_range: TimeRange, step_us: int
) -> Floats:
    """Counts the requests in each step, over all sources that `generalize_view` maps to the view.

    The requests that only an engine's metrics report count toward every view of real traffic.
    """
    untraced = _sum_by_step(activity.untraced, "requests", time_range, step_us)
    if view.source in SYNTHETIC_SOURCES:
        untraced[:] = 0
    parts = [rows for other_view, rows in activity.spans.items() if generalize_view(other_view) == view]
    if not parts:
        return untraced
    rows = np.concatenate(parts)
    if not rows["requests"].any():  # An engine may send only token gaps. Each row then stands for a request.
        rows["requests"] = 1
    return untraced + _sum_by_step(rows, "requests", time_range, step_us)


def _sum_by_step(rows: CountRows, column: str, time_range: TimeRange, step_us: int) -> Floats:
    """Sums a column into one entry for each minute or hour of the range."""
    steps = (rows["start_us"] - time_range.start_us) // step_us
    step_count = time_range.length_us // step_us
    is_inside = (steps >= 0) & (steps < step_count)
    return np.bincount(steps[is_inside], rows[column][is_inside].astype(float), step_count).astype(float)
