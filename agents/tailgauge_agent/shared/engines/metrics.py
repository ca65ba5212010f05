"""Converts the scrapes of an engine's Prometheus endpoint into tailgauge's engine metrics.

Each engine has its own names for its series, which its module lists. The results have the same names
for all engines: the batch size, the queue, the use of the KV cache, rates of tokens and requests, and the
counts in the buckets of its latencies.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

from tailgauge_agent.shared.counters import CounterTracker
from tailgauge_agent.shared.engines.series import (
    COUNTERS,
    GAP_BUCKETS,
    GAUGES,
    OUTPUT_COUNTERS,
    RATE_COUNTERS,
    STEP_COUNTER_NAMES,
    ScrapedSample,
    find_histograms,
    group_by_outcome,
    group_by_selector,
    select_series,
)
from tailgauge_agent.shared.protocol import BUCKET_METRICS, RANK_MEAN_METRICS, format_edges
from tailgauge_agent.shared.token_gaps.long_gaps import estimate_long_gaps


class LatencyCounts(NamedTuple):
    """What one of an engine's histograms has gained."""

    labels: dict[str, str]  # The labels `metric` and `edges_seconds`.
    values: dict[str, float]  # The metric `sum_seconds`, and each bucket that is not empty.


class _EventCounters:
    """Follows counters whose series may appear only when they first rise, as those of SGLang do."""

    def __init__(self) -> None:
        self._totals: dict[bytes, float] | None = None

    def compute_increases(self, samples: Iterable[ScrapedSample]) -> dict[bytes, float] | None:
        """Returns each series' increase, by its key, or None at the first call and after a reset."""
        previous = self._totals
        totals = {sample.key: sample.value for sample in samples}
        self._totals = totals
        if previous is None:
            return None
        increases = {key: total - previous.get(key, 0) for key, total in totals.items()}
        if any(increase < 0 for increase in increases.values()):
            return None
        # A series that one page lacks must not count from zero when it is back.
        self._totals = previous | totals
        return increases


class LatencyConverter:
    """Converts the histograms of one engine or rank. It remembers the previous scrape that it was given."""

    def __init__(self) -> None:
        self._counters = _EventCounters()

    def convert(self, samples: Sequence[ScrapedSample]) -> list[LatencyCounts]:
        """Returns what each histogram has gained. `samples` is one of the groups of `split_by_rank`."""
        histograms = find_histograms(sample for sample in samples if math.isfinite(sample.value))
        increases = self._counters.compute_increases(
            sample
            for histogram in histograms
            for sample in chain(histogram.sums, histogram.zeros, *histogram.buckets)
        )
        if increases is None:
            return []
        all_counts = []
        for histogram in histograms:
            cumulative_counts = [sum(increases[part.key] for part in parts) for parts in histogram.buckets]
            zero_count = sum(increases[part.key] for part in histogram.zeros)
            counts = [upper - lower for lower, upper in pairwise([zero_count, *cumulative_counts])]
            if min(counts) < 0:
                continue
            values = {name: count for name, count in zip(BUCKET_METRICS, counts, strict=False) if count}
            values["sum_seconds"] = sum(increases[part.key] for part in histogram.sums)
            labels = {"metric": histogram.metric, "edges_seconds": format_edges(histogram.edges_seconds)}
            all_counts.append(LatencyCounts(labels, values))
        return all_counts


class EngineMetricsConverter:
    """Converts the scrapes of one engine or rank. It remembers the previous one, to compute rates."""

    def __init__(self) -> None:
        self._counters: CounterTracker[bytes] = CounterTracker()
        self._gap_buckets: CounterTracker[bytes] = CounterTracker()
        self._outcomes = _EventCounters()
        self._previous_scrape_seconds = 0.0
        self._surplus_hit_tokens = 0.0

    def convert(self, samples: Sequence[ScrapedSample], now_seconds: float) -> dict[str, float]:
        """Returns the metrics that a scrape gives, with rates for the time since the previous scrape.

        `samples` is one of the groups of `split_by_rank`. The series of several models are added up, and
        their ratios are averaged.
        """
        elapsed_seconds = now_seconds - self._previous_scrape_seconds
        self._previous_scrape_seconds = now_seconds
        samples = [sample for sample in samples if math.isfinite(sample.value)]
        samples_by_name = group_by_selector(samples)
        metrics = _read_gauges(samples_by_name) | self._compute_outcome_rates(samples, elapsed_seconds)

        counter_samples = {name: select_series(samples_by_name, names) for name, names in COUNTERS.items()}
        increases = self._compute_increases(counter_samples)
        for name in RATE_COUNTERS:
            if name in increases:
                metrics[name] = increases[name] / elapsed_seconds
        output_parts = [name for name in OUTPUT_COUNTERS if counter_samples[name]]
        has_output_total = bool(counter_samples["output_tokens_per_second"])
        if output_parts and not has_output_total and all(name in increases for name in output_parts):
            output_tokens = sum(increases[name] for name in output_parts)
            metrics["output_tokens_per_second"] = output_tokens / elapsed_seconds
        metrics |= self._compute_long_gap_rates(select_series(samples_by_name, GAP_BUCKETS), elapsed_seconds)
        if tokens_per_step := _compute_tokens_per_step(metrics, increases):
            metrics["tokens_per_step"] = tokens_per_step
        else:
            metrics.pop("tokens_per_step", None)

        if any(sample.name in STEP_COUNTER_NAMES for sample in samples):
            # These are absent until they first rise, which on a decode leg is never.
            increases |= {
                name: 0 for name in ("computed_tokens", "reused_tokens") if not counter_samples[name]
            }
            if "computed_tokens" in increases and "reused_tokens" in increases:
                prompt_tokens = increases["computed_tokens"] + increases["reused_tokens"]
                metrics["prompt_tokens_per_second"] = prompt_tokens / elapsed_seconds
        hit_ratio = _compute_hit_ratio(increases)
        if hit_ratio is not None:
            metrics["prefix_cache_hit_ratio"] = hit_ratio

        if "computed_tokens" in increases:
            metrics["prefill_tokens_per_second"] = increases["computed_tokens"] / elapsed_seconds
        elif _can_derive_computed_tokens(counter_samples, increases, metrics):
            metrics["prefill_tokens_per_second"] = self._derive_computed_tokens(increases) / elapsed_seconds
        else:
            self._surplus_hit_tokens = 0
        return metrics

    def count_missed_outcomes(self, samples: Sequence[ScrapedSample]) -> dict[str, float]:
        """Returns how many requests had each outcome since the previous scrape, which was long ago.

        It then forgets that scrape, because a mean over so long would blur the other metrics.
        """
        counts = self._compute_outcome_rates([sample for sample in samples if math.isfinite(sample.value)], 1)
        self._counters = CounterTracker()
        self._gap_buckets = CounterTracker()
        self._outcomes = _EventCounters()
        return counts

    def _compute_increases(self, counter_samples: Mapping[str, list[ScrapedSample]]) -> dict[str, float]:
        """Returns each counter's increase, added up over its series.

        A counter is left out if one of its series is new or was reset, because the sum would be too low.
        """
        increases_by_series = self._counters.compute_increases(
            {sample.key: sample.value for samples in counter_samples.values() for sample in samples}
        )
        return {
            name: sum(increases_by_series[sample.key] for sample in samples)
            for name, samples in counter_samples.items()
            if samples and all(sample.key in increases_by_series for sample in samples)
        }

    def _compute_outcome_rates(
        self, samples: Sequence[ScrapedSample], elapsed_seconds: float
    ) -> dict[str, float]:
        samples_by_outcome = group_by_outcome(samples)
        increases = self._outcomes.compute_increases(chain(*samples_by_outcome.values()))
        if increases is None:
            return {}
        return {
            outcome: sum(increases[sample.key] for sample in outcome_samples) / elapsed_seconds
            for outcome, outcome_samples in samples_by_outcome.items()
        }

    def _compute_long_gap_rates(
        self, buckets: Sequence[ScrapedSample], elapsed_seconds: float
    ) -> dict[str, float]:
        """Returns the metrics of long gaps, or none if no gap has ended or a bucket's increase is unknown."""
        increases = self._gap_buckets.compute_increases({bucket.key: bucket.value for bucket in buckets})
        if len(increases) < len(buckets):
            return {}
        cumulative_counts: dict[float, float] = {}  # By upper edge.
        for bucket in buckets:
            with suppress(KeyError, ValueError):
                edge_seconds = float(bucket.labels["le"])
                cumulative_counts[edge_seconds] = (
                    cumulative_counts.get(edge_seconds, 0) + increases[bucket.key]
                )
        edges_seconds = sorted(edge for edge in cumulative_counts if edge > 0)
        counts = [0, *(cumulative_counts[edge] for edge in edges_seconds)]
        long_gaps = estimate_long_gaps(
            edges_seconds, [max(upper - lower, 0) for lower, upper in pairwise(counts)]
        )
        if long_gaps is None:
            return {}
        return {
            "long_gaps_per_second": long_gaps.gap_count / elapsed_seconds,
            "long_gap_excess_seconds_per_second": long_gaps.excess_seconds / elapsed_seconds,
        }

    def _derive_computed_tokens(self, increases: Mapping[str, float]) -> float:
        """Returns the prompt tokens that came neither from the prefix cache nor from another server.

        An engine counts a request's hits when it schedules the request, and its prompt tokens later. So one
        scrape can show more hits than prompt tokens. That surplus is carried over to the next scrape.
        """
        hit_tokens = increases.get("hit_tokens", 0) + increases.get("transferred_tokens", 0)
        tokens = increases["prompt_tokens"] - hit_tokens - self._surplus_hit_tokens
        self._surplus_hit_tokens = max(-tokens, 0)
        return max(tokens, 0)


def _read_gauges(samples_by_name: Mapping[str, list[ScrapedSample]]) -> dict[str, float]:
    gauges = {}
    for metric, names in GAUGES.items():
        values = [sample.value for sample in select_series(samples_by_name, names)]
        if values:
            gauges[metric] = sum(values) / len(values) if metric in RANK_MEAN_METRICS else sum(values)
    return gauges


def _compute_tokens_per_step(metrics: Mapping[str, float], increases: Mapping[str, float]) -> float | None:
    """Returns the tokens that a step gave a request, or None without speculative decoding or any step."""
    if "drafts" in increases and "accepted_tokens" in increases:
        # A step without a draft gives one token. Only the count of gaps includes those steps.
        step_count = max(increases["drafts"], increases.get("token_gaps_per_second", 0))
        return 1 + increases["accepted_tokens"] / step_count if step_count else None
    # A gauge keeps its last value while the engine is idle.
    is_current = metrics.get("tokens_per_step", 0) >= 1 and metrics.get("requests_running") != 0
    return metrics["tokens_per_step"] if is_current else None


def _compute_hit_ratio(increases: Mapping[str, float]) -> float | None:
    """Returns the prefix cache's hit ratio since the last scrape, from the most timely pair of counters."""
    for hit_name, miss_name in (("reused_tokens", "computed_tokens"), ("hit_blocks", "miss_blocks")):
        if hit_name in increases and miss_name in increases:
            queries = increases[hit_name] + increases[miss_name]
            return increases[hit_name] / queries if queries else None
    if "hit_tokens" in increases and increases.get("query_tokens"):
        return min(increases["hit_tokens"] / increases["query_tokens"], 1)
    return None


def _can_derive_computed_tokens(
    counter_samples: Mapping[str, list[ScrapedSample]],
    increases: Mapping[str, float],
    metrics: Mapping[str, float],
) -> bool:
    """Whether the increase of the prompt tokens is known, and that of all those which were not computed."""
    has_hits = metrics.get("prefix_cache_hit_ratio", 0) > 0 or any(
        sample.value for sample in counter_samples["hit_blocks"]
    )
    needed = {"prompt_tokens", "hit_tokens"} if has_hits else {"prompt_tokens"}
    needed.update(name for name in ("hit_tokens", "transferred_tokens") if counter_samples[name])
    return needed <= increases.keys()
