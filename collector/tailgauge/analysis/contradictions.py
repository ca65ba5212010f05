"""Finds a view that shows better figures than the views behind it make possible.

A request cannot be faster at a gateway or a client than at the engine that served it. Either side may be
a sample of the other, so a view is compared by its share of slow requests, with room for chance.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tailgauge.model.distribution import Distribution
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import SYNTHETIC_SOURCES, Vantage, Viewpoint
from tailgauge.model.standings import SpanCoverage
from tailgauge.model.views import MOST_GAPS, Reach

# By how much an honest view may be faster, as a share and in seconds. Its first chunk may hold no token, and
# a proxy that buffers moves time from one token to the next. Every vantage defines end to end alike.
_MARGINS = {
    Latency.E2E: (0.05, 0.01),
    Latency.TTFT: (0.25, 0.05),
    Latency.TPOT: (0.25, 0.001),
    Latency.TOKEN_GAP: (0.25, 0.001),
}
_MARGIN_AT_LIMIT_RATIO = 0.1  # At an objective's limit, where the difference decides a verdict.
_PERCENTILES = (0, 10, 50, 90, 95, 99, 99.9)
_MAX_CHANCE_SIGMAS = 2.5
_SIMILAR_COUNT_RATIO = 0.8
_MAX_COUNTED_RATIO = 1.05  # A view's requests over the engine's count of them.
_MIN_CHECKED_RATIO = 0.9  # Of a view's requests, those in minutes in which the engine counted.


class ViewData(NamedTuple):
    """What one view saw. The figures are functions, so that only those that are compared get read."""

    requests: int
    errors: int
    reach: Callable[[Latency], Reach]
    distribution: Callable[[Latency], Distribution]

    @property
    def successes(self) -> int:
        return self.requests - self.errors


class _Share(NamedTuple):
    bad: int
    total: int


def find_contradiction(
    viewpoint: Viewpoint,
    views: Mapping[Viewpoint, ViewData],
    limits_seconds: Mapping[Latency, float | None],
    speaks_for_all: bool,
    covers_untraced: bool = False,
) -> str | None:
    """Returns a sentence that says why the view must be set aside, or None if it is sound.

    `limits_seconds` has the latencies in question, each with an objective's limit or None for the whole
    distribution. A view that `speaks_for_all` must be representative of the traffic. Any other may have
    seen only the faster part of it. `covers_untraced` says that the engine's counter confirms the view's
    requests, though the engine traced only some. Those may be the slow ones, so the rest count as good.
    """
    if viewpoint not in views:
        return None
    view, name = views[viewpoint], _describe(viewpoint)
    others = {
        other: data
        for other, data in sorted(views.items(), key=lambda pair: (pair[0].vantage.nearness, pair[0]))
        if other != viewpoint and other.source not in SYNTHETIC_SOURCES
    }
    behind = {other: data for other, data in others.items() if _is_behind(other, viewpoint)}
    checks = [(metric, limit, speaks_for_all) for metric, limit in limits_seconds.items()]
    checks.append((Latency.E2E, None, False))
    for other, data in behind.items():
        for metric, limit_seconds, is_strict in checks:
            is_selection = covers_untraced and other.vantage is Vantage.ENGINE
            if _is_faster(view, data, metric, limit_seconds, is_strict, is_selection):
                return (
                    f"The view from {name} was set aside: by {metric.label} it is faster than"
                    f" the {other.vantage} behind it."
                )
    most_successes = max((data.successes for data in others.values()), default=0)
    if behind and not covers_untraced and _SIMILAR_COUNT_RATIO * view.successes > most_successes:
        for other, data in others.items():
            is_witness = other.vantage is Vantage.ENGINE or data.errors > view.errors
            if is_witness and _flatters(
                _Share(view.errors, view.requests), _Share(data.errors, data.requests)
            ):
                return (
                    f"The view from {name} was set aside: it adds successful requests that no other view"
                    f" saw, which hides the failures at the {other.vantage}."
                )
    return None


def covers_untraced(view: SpanCoverage, engine: SpanCoverage) -> bool:
    """Whether a view saw as many requests as the engine counted, while the engine traced far fewer."""
    if not (view.spans and view.finished and engine.ratio is not None):
        return False
    return (
        engine.ratio < _SIMILAR_COUNT_RATIO <= view.spans / view.finished <= _MAX_COUNTED_RATIO
        and (view.checked_ratio or 0) >= _MIN_CHECKED_RATIO
    )


def _describe(viewpoint: Viewpoint) -> str:
    return f"the {viewpoint.vantage} ({viewpoint.source})" if viewpoint.source else f"the {viewpoint.vantage}"


def _is_behind(inner: Viewpoint, outer: Viewpoint) -> bool:
    return inner.vantage.nearness < outer.vantage.nearness or inner == Viewpoint(Vantage.ENGINE)


def _is_faster(
    outer: ViewData,
    inner: ViewData,
    metric: Latency,
    limit_seconds: float | None,
    is_strict: bool,
    is_selection: bool,
) -> bool:
    outer_values, inner_values = outer.distribution(metric), inner.distribution(metric)
    if not (outer_values.count and inner_values.count):
        return False
    # The gaps of some replicas do not speak for the others.
    if metric is Latency.TOKEN_GAP and inner.reach(metric).figure_ratio < MOST_GAPS:
        return False
    if limit_seconds is None:
        margin_ratio, margin_seconds = _MARGINS[metric]
        thresholds = [
            (seconds * (1 - margin_ratio) - margin_seconds, math.nextafter(seconds, 0))
            for seconds in inner_values.percentiles(_PERCENTILES)
        ]
    else:
        thresholds = [(limit_seconds * (1 - _MARGIN_AT_LIMIT_RATIO), limit_seconds)]
    # A request that was slow at the engine may be a timeout further out.
    timeouts = max(outer.errors - inner.errors, 0)
    for outer_seconds, inner_seconds in thresholds:
        outer_fast = outer_values.count_up_to(outer_seconds)
        inner_fast = inner_values.count_up_to(inner_seconds)
        outer_share = _Share(outer_values.count - outer_fast + timeouts, outer_values.count + timeouts)
        inner_total = max(inner_values.count, outer_share.total) if is_selection else inner_values.count
        inner_share = _Share(inner_values.count - inner_fast, inner_total)
        # A view of a part of the traffic is wrong only if there were not that many fast requests at all.
        is_small_part = outer_values.count < _SIMILAR_COUNT_RATIO * inner_values.count
        is_impossible = outer_fast > inner_fast * (2 if is_small_part else 1)
        if (is_impossible or (is_strict and not is_small_part)) and _flatters(outer_share, inner_share):
            return True
    return False


def _flatters(claimed: _Share, known: _Share) -> bool:
    """Whether `claimed` has fewer bad requests than chance explains, if the smaller one is a sample."""
    if not (sample_size := min(claimed.total, known.total)):
        return False
    expected, observed = (share.bad * sample_size / share.total for share in (known, claimed))
    sampled_ratio = sample_size / max(claimed.total, known.total)
    edge_requests = 1 + 0.02 * expected  # They end inside the range at one vantage, and outside at the other.
    # Twice the square root of a count has a standard deviation of about 1, whatever the count.
    distance = 2 * (math.sqrt(max(expected - edge_requests, 0)) - math.sqrt(observed))
    return distance > _MAX_CHANCE_SIGMAS * math.sqrt(1 - sampled_ratio)
