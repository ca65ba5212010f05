"""Computes an engine's metrics for all of its scrapes at once.

The values are those that the agent's `EngineMetricsConverter` gives scrape by scrape, and a test holds the
two together. Both choose among the series with `shared.engines.series`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge.readers.prometheus.counters import Counters
from tailgauge.readers.prometheus.scrapes import MAX_GAP_MS, Row, Scrapes
from tailgauge_agent.shared.engines.series import (
    COUNTERS,
    GAUGES,
    OUTPUT_COUNTERS,
    RATE_COUNTERS,
    STEP_COUNTER_NAMES,
    group_by_outcome,
    group_by_selector,
    select_series,
    split_by_rank,
)
from tailgauge_agent.shared.protocol import RANK_MEAN_METRICS

Metrics = dict[str, Floats]  # By name, with a value or NaN for each scrape.

_PREFILL_RATE = "prefill_tokens_per_second"
_UNCACHED_TOKENS = "uncached_tokens"  # Not a metric: the prompt tokens less the hits, which can be negative.


class _Tables(NamedTuple):
    """Each has a row for each of an engine's scalar series, and a column for each scrape."""

    values: Floats
    increases: Floats
    event_counts: Floats


def compute_engine_metrics(scrapes: Scrapes, counters: Counters) -> dict[str | None, Metrics]:
    """Returns the metrics of each group that `split_by_rank` makes."""
    elapsed_seconds = (scrapes.time_unix_ms - counters.start_ms) / 1000
    tables = _Tables(scrapes.scalars.values, counters.compute_increases(), counters.count_events())
    metrics_by_rank: dict[str | None, Metrics] = {}
    for rows, columns in scrapes.scalars.group_by_layout(np.flatnonzero(scrapes.is_continued)):
        for rank, rank_rows in split_by_rank(rows).items():
            metrics = metrics_by_rank.setdefault(rank, {})
            run = _Run(rank_rows, columns, tables)
            for name, values in run.compute_metrics(elapsed_seconds[columns]).items():
                if name not in metrics:
                    metrics[name] = np.full(len(scrapes), np.nan)
                metrics[name][columns] = values

    for metrics in metrics_by_rank.values():
        if _UNCACHED_TOKENS in metrics:
            derived_tokens = _carry_surplus_hits(metrics.pop(_UNCACHED_TOKENS), scrapes.time_unix_ms)
            counted_rates = metrics.get(_PREFILL_RATE, np.nan)
            metrics[_PREFILL_RATE] = _choose_known(counted_rates, derived_tokens / elapsed_seconds)
    return metrics_by_rank


class _Run:
    """Consecutive scrapes of one rank that have the same series."""

    def __init__(self, rows: Sequence[Row], columns: Ints, tables: _Tables) -> None:
        self._rows = rows
        self._columns = columns
        self._values = tables.values
        self._event_counts = tables.event_counts
        self._rows_by_name = group_by_selector(rows)
        self._counter_rows = {
            name: select_series(self._rows_by_name, names) for name, names in COUNTERS.items()
        }
        self._increases = {
            name: self._add_up(tables.increases, rows) for name, rows in self._counter_rows.items() if rows
        }
        self._unknown = np.full(len(columns), np.nan)

    def compute_metrics(self, elapsed_seconds: Floats) -> Metrics:
        increases = self._increases
        amounts = {name: increases[name] for name in RATE_COUNTERS if name in increases}
        for outcome, rows in group_by_outcome(self._rows).items():
            amounts[outcome] = self._add_up(self._event_counts, rows)
        output_parts = [increases[name] for name in OUTPUT_COUNTERS if name in increases]
        if output_parts and "output_tokens_per_second" not in amounts:
            amounts["output_tokens_per_second"] = np.sum(output_parts, axis=0)
        if any(row.name in STEP_COUNTER_NAMES for row in self._rows):
            # These are absent until they first rise, which on a decode leg is never.
            for name in ("computed_tokens", "reused_tokens"):
                increases.setdefault(name, np.zeros(len(self._columns)))
            amounts["prompt_tokens_per_second"] = increases["computed_tokens"] + increases["reused_tokens"]
        if "computed_tokens" in increases:
            amounts[_PREFILL_RATE] = increases["computed_tokens"]

        metrics = self._read_gauges() | {name: amount / elapsed_seconds for name, amount in amounts.items()}
        metrics["tokens_per_step"] = self._compute_tokens_per_step(metrics)
        metrics["prefix_cache_hit_ratio"] = self._compute_hit_ratio(metrics)
        metrics[_UNCACHED_TOKENS] = self._compute_uncached_tokens(metrics)
        return metrics

    def _add_up(self, values: Floats, rows: Sequence[Row]) -> Floats:
        sums: Floats = values[[row.position for row in rows]][:, self._columns].sum(axis=0)
        return sums

    def _get_increases(self, name: str) -> Floats:
        return self._increases.get(name, self._unknown)

    def _read_gauges(self) -> Metrics:
        return {
            metric: self._add_up(self._values, rows) / (len(rows) if metric in RANK_MEAN_METRICS else 1)
            for metric, names in GAUGES.items()
            if (rows := select_series(self._rows_by_name, names))
        }

    def _compute_tokens_per_step(self, metrics: Mapping[str, Floats]) -> Floats:
        drafts, accepted_tokens = self._get_increases("drafts"), self._get_increases("accepted_tokens")
        # A step without a draft gives one token. Only the count of gaps includes those steps.
        step_counts = np.fmax(drafts, self._get_increases("token_gaps_per_second"))
        # A gauge keeps its last value while the engine is idle.
        gauge = metrics.get("tokens_per_step", self._unknown)
        gauge = np.where((gauge >= 1) & (metrics.get("requests_running", self._unknown) != 0), gauge, np.nan)
        return np.where(np.isnan(drafts + accepted_tokens), gauge, 1 + _divide(accepted_tokens, step_counts))

    def _compute_hit_ratio(self, metrics: Mapping[str, Floats]) -> Floats:
        """Returns the prefix cache's hit ratio from the most timely pair of counters, or else its gauge."""
        ratios = np.minimum(
            _divide(self._get_increases("hit_tokens"), self._get_increases("query_tokens")), 1
        )
        for hit_name, miss_name in (("hit_blocks", "miss_blocks"), ("reused_tokens", "computed_tokens")):
            queries = self._get_increases(hit_name) + self._get_increases(miss_name)
            ratios = np.where(np.isnan(queries), ratios, _divide(self._get_increases(hit_name), queries))
        return _choose_known(ratios, metrics.get("prefix_cache_hit_ratio", self._unknown))

    def _compute_uncached_tokens(self, metrics: Mapping[str, Floats]) -> Floats:
        """Returns the prompt tokens that were neither hits nor transferred, where nothing counts them."""
        tokens = self._get_increases("prompt_tokens") - self._increases.get("transferred_tokens", 0)
        if "hit_tokens" in self._increases:
            tokens = tokens - self._increases["hit_tokens"]
        else:
            hit_blocks = self._add_up(self._values, self._counter_rows["hit_blocks"])
            tokens = np.where((metrics["prefix_cache_hit_ratio"] > 0) | (hit_blocks > 0), np.nan, tokens)
        return np.where(np.isnan(self._get_increases("computed_tokens")), tokens, np.nan)


def _carry_surplus_hits(uncached_tokens: Floats, times_ms: Ints) -> Floats:
    """Returns the computed tokens. Hits beyond a scrape's prompt tokens belong to those of the next scrapes.

    An engine counts a request's hits when it schedules the request, and its prompt tokens later. A surplus
    is forgotten after a while, so that the result does not depend on where a page begins.
    """
    surplus_tokens = np.zeros(len(times_ms))
    if (uncached_tokens < 0).any():
        balances = np.zeros(len(times_ms))  # Of the last `distance` scrapes before each one.
        for distance in range(1, len(times_ms)):
            is_recent = times_ms[distance:] - times_ms[:-distance] <= MAX_GAP_MS / 2
            if not is_recent.any():
                break
            balances[distance:] += np.where(is_recent, uncached_tokens[:-distance], np.nan)
            surplus_tokens = np.fmax(surplus_tokens, -balances)
    return np.maximum(uncached_tokens - surplus_tokens, 0)


def _divide(numerators: Floats, denominators: Floats) -> Floats:
    return numerators / np.where(denominators > 0, denominators, np.nan)


def _choose_known(preferred: Floats | float, fallback: Floats) -> Floats:
    return np.where(np.isnan(preferred), fallback, preferred)
