"""Finds the minutes in which a view of a deployment was silent, and nothing vouches that it was idle."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailgauge.model.activity import Activity, Rows
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.requests import BENCHMARK_SOURCES, Viewpoint
from tailgauge.model.times import HOUR_US, MINUTE_US, Range
from tailgauge_agent.protocol import CANARY_SOURCE

# A pause is compared with this many pauses on each side, so that a quiet night is held against nights.
_NEIGHBOR_PAUSES = 30
_MIN_NEIGHBOR_PAUSES = 8
# With twice the upper quartile, this is 11.6 mean pauses of Poisson traffic: one false gap in 100,000 pauses.
_SPREADS = 8
_MAX_NORMAL_PAUSE_MINUTES = 240
# Where this share of a range's pauses skip minutes, requests come in bursts, as in conversations.
_MIN_BURSTY_SHARE = 0.1
# Traffic at this rate, over this many monitored minutes on each side, does not skip minutes by chance.
_MIN_DENSE_REQUESTS_PER_MINUTE, _DENSE_MINUTES = 4, 5
# A shorter pause is a gap only if chance cannot explain it, and never while spans may be on their way.
_SHORT_MINUTES = 5
_MIN_EXPECTED_REQUESTS = 12
# Over a longer gap the traffic next to it may mislead, so the range's average is the least that is assumed.
_LONG_MINUTES = 60
_MAX_UNVOUCHED_SECONDS = 30
# An hour may lack as many spans as the engine finished in about a minute, as requests straddle its edges.
_MIN_SPAN_SHARE = 0.98
# A smaller shortfall may be requests that straddle an edge, or spans that are on their way.
_MIN_SHORTFALL_REQUESTS, _MIN_SHORTFALL_SECONDS = 20, 120


class Minutes(NamedTuple):
    """One view of a deployment, with an entry for each minute."""

    requests: Floats
    is_monitored: Mask
    counted_elsewhere: Floats  # Requests that the engine or another view counted.

    def select(self, chosen: Ints) -> "Minutes":
        return Minutes(self.requests[chosen], self.is_monitored[chosen], self.counted_elsewhere[chosen])


class LongPause(NamedTuple):
    """From minute `start` up to minute `end`, as indexes."""

    start: int
    end: int
    missed_requests: float  # An estimate.


def view_key(view: Viewpoint) -> Viewpoint:
    """Sources at one vantage stand in for each other, except for a canary or a benchmark."""
    return view if view.source in (CANARY_SOURCE, *BENCHMARK_SOURCES) else Viewpoint(view.vantage)


def find_settled_hours(hourly: Activity, view: Viewpoint, hours: Range) -> tuple[Floats, Mask, Mask]:
    """Returns each hour's requests, whether an agent accounts for all of it, and whether it has no data.

    Only the other hours need to be read by the minute.
    """
    requests = _view_requests(hourly, view, hours, HOUR_US)
    finished, unvouched, heard = (
        _add_up(hourly.engines, name, hours, HOUR_US)
        for name in ("finished_requests", "unvouched_seconds", "engine_seconds")
    )
    is_counted = np.zeros(len(requests), bool)
    whole_hours = hourly.engines[hourly.engines["checked_seconds"] >= 3600]
    is_counted[(whole_hours["start_us"] - hours.start_us) // HOUR_US] = True
    has_spans, has_failed_canary = np.zeros((2, len(requests)), bool)
    for other, rows in hourly.spans.items():
        has_spans[(rows["start_us"] - hours.start_us) // HOUR_US] = True
        if other.source == CANARY_SOURCE:
            has_failed_canary |= _add_up(rows[rows["failed"]], "requests", hours, HOUR_US) > 0
    is_complete = (requests + 0.5 >= _MIN_SPAN_SHARE * finished) & (unvouched < _MAX_UNVOUCHED_SECONDS)
    return requests, is_counted & is_complete & ~has_failed_canary, ~has_spans & (heard == 0)


def count_spanless_requests(hourly: Activity, hours: Range, min_coverage_ratio: float) -> Floats:
    """Returns the finished requests that left no span in any view, for each hour whose coverage is low."""
    finished, spans, checked_seconds = (
        _add_up(hourly.engines, name, hours, HOUR_US)
        for name in ("finished_requests", "checked_spans", "checked_seconds")
    )
    for view, rows in hourly.spans.items():
        if view.source in (CANARY_SOURCE, *BENCHMARK_SOURCES):  # They may go past the tap to the engine.
            spans += _add_up(rows, "requests", hours, HOUR_US)
    shortfall = finished - spans
    in_transit = finished * _MIN_SHORTFALL_SECONDS / np.clip(checked_seconds, 1, 3600)
    is_low = (spans < min_coverage_ratio * finished) & (
        shortfall > np.maximum(in_transit, _MIN_SHORTFALL_REQUESTS)
    )
    return np.where(is_low, shortfall, 0)


def classify_minutes(activity: Activity, view: Viewpoint, time_range: Range) -> Minutes:
    """A minute is monitored if it has a span of the view, or if an agent or a canary shows it idle."""

    def add_up(rows: Rows, name: str = "requests") -> Floats:
        return _add_up(rows, name, time_range, MINUTE_US)

    requests = _view_requests(activity, view, time_range, MINUTE_US)
    elsewhere = add_up(activity.engines, "finished_requests")
    canary_answers, canary_failures = np.zeros((2, len(requests)))
    for other, rows in activity.spans.items():
        if other.source == CANARY_SOURCE:
            canary_answers += add_up(rows[~rows["failed"]])
            canary_failures += add_up(rows[rows["failed"]])
        elif view_key(other) != view and other.source not in BENCHMARK_SOURCES:
            elsewhere = np.maximum(elsewhere, add_up(rows))
    elsewhere = np.maximum(elsewhere - canary_answers, 0)  # The engine counts the canary's requests too.
    engine_vouches = (add_up(activity.engines, "engine_seconds") > 0) & (
        add_up(activity.engines, "unvouched_seconds") < _MAX_UNVOUCHED_SECONDS
    )
    is_idle = ((canary_answers > 0) | (engine_vouches & (canary_failures == 0))) & (elsewhere < 0.5)
    return Minutes(requests, (requests > 0) | is_idle, elsewhere)


def find_long_pauses(minutes: Minutes) -> list[LongPause]:
    """Returns the runs of unmonitored minutes that are longer than the normal pauses around them."""
    length, monitored = len(minutes.requests), np.flatnonzero(minutes.is_monitored)
    if len(monitored) == length:
        return []
    if not len(monitored):
        return [LongPause(0, length, float(minutes.counted_elsewhere.sum()))] * (length >= _SHORT_MINUTES)
    edges = np.concatenate([[-1], monitored, [length]])
    pauses = np.diff(edges)  # 1 between two minutes in a row. The first and last are cut by the range.
    candidates = np.flatnonzero(pauses > 2)
    longest = _longest_normal_pauses(pauses, candidates)
    if len(candidates) >= _MIN_BURSTY_SHARE * len(pauses):
        # The short pauses within bursts would make an ordinary pause between two bursts look long.
        between_bursts = np.pad(pauses[candidates], 1)
        longest = np.maximum(longest, _longest_normal_pauses(between_bursts, np.arange(len(candidates)) + 1))
    else:  # The outages of a crash loop must not pass as normal for each other.
        longest[_is_amid_dense_traffic(minutes.requests[monitored], candidates)] = 0
    candidates = candidates[pauses[candidates] > longest]
    rates = _rates_around(minutes.requests[monitored], pauses, candidates)
    average_rate = minutes.requests.sum() / max(length - (pauses[candidates] - 1).sum(), 1)
    long_pauses = []
    for index, rate in zip(candidates.tolist(), rates.tolist(), strict=True):
        start, end = int(edges[index]) + 1, int(edges[index + 1])
        if end - start < _SHORT_MINUTES and (end == length or rate * (end - start) < _MIN_EXPECTED_REQUESTS):
            continue
        counted = minutes.counted_elsewhere[start:end]
        assumed_rate = max(rate, average_rate) if end - start >= _LONG_MINUTES else rate
        long_pauses.append(
            LongPause(start, end, float(np.where(counted >= 0.5, counted, assumed_rate).sum()))
        )
    return long_pauses


def _longest_normal_pauses(pauses: Ints, candidates: Ints) -> Floats:
    """For each candidate, the longest pause that the slower of its two sides would explain."""
    padding = np.full(_NEIGHBOR_PAUSES + 1, np.inf)
    windows = sliding_window_view(np.concatenate([padding, pauses[1:-1], padding]), _NEIGHBOR_PAUSES)
    longest = np.zeros(len(candidates))
    for first_neighbor in (candidates, candidates + _NEIGHBOR_PAUSES + 1):
        neighbors = np.sort(windows[first_neighbor], axis=1)
        known = np.isfinite(neighbors).sum(axis=1)
        rows = np.flatnonzero(known >= _MIN_NEIGHBOR_PAUSES)
        low, high, highest = (
            neighbors[rows, (share * known[rows]).astype(int)] for share in (0.25, 0.75, 0.9)
        )
        # Whole minutes hide the spread of traffic that only now and then skips one.
        spread = np.maximum(high - low, highest > low)
        longest[rows] = np.maximum(longest[rows], 2 * high + _SPREADS * spread)
    return np.minimum(longest, _MAX_NORMAL_PAUSE_MINUTES)


def _is_amid_dense_traffic(requests: Floats, candidates: Ints) -> Mask:
    windows = sliding_window_view(np.pad(requests, _DENSE_MINUTES), _DENSE_MINUTES)
    before, after = (np.median(windows[first], axis=1) for first in (candidates, candidates + _DENSE_MINUTES))
    return np.asarray(np.minimum(before, after) >= _MIN_DENSE_REQUESTS_PER_MINUTE)


def _rates_around(requests: Floats, pauses: Ints, candidates: Ints) -> Floats:
    """Requests a minute in the monitored time next to each candidate."""
    durations = pauses.astype(float)
    durations[candidates] = np.median(pauses[1:-1]) if len(pauses) > 2 * _MIN_NEIGHBOR_PAUSES else 1
    request_sums, minute_sums = (np.append(0, np.cumsum(values)) for values in (requests, durations[1:]))
    first, last = (np.clip(candidates + side * _NEIGHBOR_PAUSES, 0, len(requests)) for side in (-1, 1))
    return np.asarray((request_sums[last] - request_sums[first]) / (minute_sums[last] - minute_sums[first]))


def _view_requests(activity: Activity, view: Viewpoint, time_range: Range, step_us: int) -> Floats:
    parts = [rows for other, rows in activity.spans.items() if view_key(other) == view]
    if not parts:
        return np.zeros(time_range.length_us // step_us)
    rows = np.concatenate(parts)
    if not rows["requests"].any():  # An engine may send only its token gaps.
        rows["requests"] = 1
    return _add_up(rows, "requests", time_range, step_us)


def _add_up(rows: Rows, name: str, time_range: Range, step_us: int) -> Floats:
    steps, length = (rows["start_us"] - time_range.start_us) // step_us, time_range.length_us // step_us
    inside = (steps >= 0) & (steps < length)
    return np.bincount(steps[inside], rows[name][inside].astype(float), length).astype(float)
