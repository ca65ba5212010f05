"""Bounds an objective's counts from engines' metrics, which stand in wherever there are no spans.

A histogram tells only which bucket a value is in. So a value is good or slow only if its whole bucket is, and
is undecided otherwise.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tailgauge.model.latency.buckets import BoundedPercentiles, Bounds, BucketHistogram, CountBounds
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution

_PER_REQUEST_METRICS = (LatencyMetric.TTFT, LatencyMetric.TPOT, LatencyMetric.E2E)
# Histograms are sampled less often than counters, so at the edge of a range they may lack this many seconds
# of traffic, or this many requests. Those are counted on the other side of the edge.
_MAX_HISTOGRAM_DELAY_SECONDS = 10
_MAX_DELAYED_REQUESTS = 5
# The requests that are still running at the end of a range are taken to be at most this many times the mean.
_MAX_RUNNING_FACTOR = 5


class BucketLatencies(NamedTuple):
    """The latencies of successful requests, in a histogram that may hold some of failed requests too."""

    histogram: BucketHistogram
    failed: int = 0  # How many of its values are those of failed requests. They may be in any bucket.

    @classmethod
    def add_up(cls, parts: Iterable["BucketLatencies"]) -> "BucketLatencies":
        listed = list(parts)
        return cls(
            BucketHistogram.add_up(part.histogram for part in listed), sum(part.failed for part in listed)
        )

    @classmethod
    def from_distribution(cls, distribution: Distribution) -> "BucketLatencies":
        return cls(BucketHistogram.from_distribution(distribution))

    @classmethod
    def from_unknown(cls, count: int) -> "BucketLatencies":
        """Builds latencies of which nothing is known but their number."""
        return cls(BucketHistogram.from_buckets([0], [math.inf], [count], 0))

    @property
    def value_count(self) -> int:
        return self.histogram.value_count - self.failed

    def count_up_to(self, limit_seconds: float) -> CountBounds:
        lower, upper = self.histogram.count_up_to(limit_seconds)
        return CountBounds(max(lower - self.failed, 0), min(upper, self.value_count))

    def bound_percentile(self, ratio: float) -> Bounds:
        """Bounds a percentile, given as a share. There must be a value."""
        # It is lowest if the failed requests were the slowest, and highest if they were the fastest.
        rank = ratio * (self.value_count - 1)
        last_rank = max(self.histogram.value_count - 1, 1)
        percents = [100 * rank / last_rank, 100 * (rank + self.failed) / last_rank]
        lowest, highest = self.histogram.bound_percentiles(percents)
        return Bounds(lower=lowest.lower, upper=highest.upper)


def read_latencies(engines: Iterable[EngineTotals], metric: LatencyMetric) -> BucketLatencies:
    """Returns the engines' latencies. Those that their histograms lack are included as unknown."""
    parts = []
    for engine in engines:
        histogram = engine.rollup.get_histogram(metric)
        # An engine also times a request that then fails. A token gap belongs to no request in particular.
        surplus = 0 if metric is LatencyMetric.TOKEN_GAP else histogram.value_count - engine.successes
        parts.append(BucketLatencies(histogram, min(max(surplus, 0), engine.failures_after_admission)))
        parts.append(BucketLatencies.from_unknown(count_untimed(engine, metric)))
    return BucketLatencies.add_up(parts)


def summarize_buckets(
    metric: LatencyMetric, engines: Sequence[EngineTotals], span_latencies: Distribution
) -> BoundedPercentiles | None:
    """Bounds the percentiles of the engines' and the spans' latencies, or returns None without the former."""
    histograms = [engine.rollup.get_histogram(metric) for engine in engines]
    if not any(histograms):
        return None
    return BucketHistogram.add_up(
        [*histograms, BucketHistogram.from_distribution(span_latencies)]
    ).summarize()


def count_good(
    engine: EngineTotals, limits_seconds: Mapping[LatencyMetric, float]
) -> tuple[CountBounds, int]:
    """Bounds how many successful requests were within all of the limits, and returns their number too."""
    latencies = {metric: read_latencies([engine], metric) for metric in limits_seconds}
    if len(latencies) == 1:
        [(metric, limit_seconds)] = limits_seconds.items()
        return latencies[metric].count_up_to(limit_seconds), latencies[metric].value_count

    # At worst no request missed two limits, and at best all that missed any missed the same one too.
    successes = engine.successes
    fewest = most = successes
    for metric, limit_seconds in limits_seconds.items():
        within = latencies[metric].count_up_to(limit_seconds)
        # A TTFT is counted at the first token, so the histogram need not hold just the finished requests.
        timed = latencies[metric].value_count
        # A reply of one token has no TPOT, and passes that limit.
        fewest -= (timed if metric is LatencyMetric.TPOT else max(timed, successes)) - within.lower
        most = min(most, within.upper + max(successes - timed, 0))
    return CountBounds(max(fewest, 0), most), successes


def count_abandoned(engine: EngineTotals) -> int:
    """Counts the requests that got a first token and never finished, or returns 0 if they may be running.

    That is the only trace that vLLM keeps of a client that gave up.
    """
    rollup = engine.rollup
    unfinished = rollup.ttft_seconds.value_count - rollup.finished_requests
    mean_running = rollup.token_gap_seconds.sum_seconds / max(rollup.sampled_seconds, 1)
    return unfinished if unfinished > _MAX_RUNNING_FACTOR * (mean_running + 1) else 0


def count_untimed(engine: EngineTotals, metric: LatencyMetric) -> int:
    """Counts the successful requests, or the token gaps, that the engine's histogram does not hold."""
    rollup = engine.rollup
    has_histogram = bool(rollup.get_histogram(metric))
    if metric is LatencyMetric.TOKEN_GAP:
        return 0 if has_histogram else max(rollup.output_tokens - rollup.finished_requests, 0)
    # One histogram may rightly have fewer, such as that of TPOT. If all have, they were not always read.
    timed = max(rollup.get_histogram(other).value_count for other in _PER_REQUEST_METRICS)
    untimed = engine.successes - (timed if has_histogram else 0)
    delayed = engine.successes * _MAX_HISTOGRAM_DELAY_SECONDS / max(rollup.sampled_seconds, 60)
    return untimed if untimed > max(delayed, _MAX_DELAYED_REQUESTS) else 0
