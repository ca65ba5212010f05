"""Measures how many tokens one step gives one request, which is more than one with speculative decoding.

A draft model proposes several tokens, and the engine accepts some of them. If it accepts fewer, tokens come
later although each step takes as long as ever. So a speculating replica's speed is that of its steps.
"""

from collections.abc import Sequence

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan, find_quantile
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.engine_load import EngineLoad
from tailgauge.analysis.diagnosis.replica.request_traffic import RequestTraffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.histograms import count_values
from tailgauge.model.telemetry.requests import GAP_SPAN_SECONDS, GapSpan

# An engine speculates if its steps usually give this many tokens. Less may be an error in counting them.
MIN_SPECULATIVE_TOKENS_PER_STEP = 1.15
# In a window with fewer gaps, a first token that is counted a second early or late would move the ratio.
_MIN_WINDOW_GAPS = 20


class StepYield:
    """The mean tokens per step and request in each window, from the best source that the replica has."""

    def __init__(
        self,
        counters: NodeCounters,
        engine: EngineLoad,
        traffic: RequestTraffic,
        are_spans_complete: Mask,
        gap_spans: Sequence[GapSpan],
    ) -> None:
        labels = counters.engines[-1].labels if counters.engines else {}
        reported = counters.read_mean(counters.engines, "tokens_per_step")
        # The engine says that it speculates, whether or not its acceptance can be seen.
        self.is_declared = labels.get("speculative") == "true" or not np.isnan(reported).all()
        self.is_denied = labels.get("speculative") == "false"

        tokens_per_gap = _count_tokens_per_gap(counters, engine, traffic, are_spans_complete)
        # vLLM counts one gap for each step and request. SGLang counts one for each token, so its ratio is
        # always 1, and proves nothing.
        self.are_gaps_steps = (
            labels.get("kind") == "vllm" or find_quantile(tokens_per_gap) >= MIN_SPECULATIVE_TOKENS_PER_STEP
        )
        from_engine = coalesce(reported, tokens_per_gap) if self.are_gaps_steps else reported
        if np.isnan(from_engine).all():
            from_engine = _read_gap_spans(traffic, gap_spans)
        self.tokens_per_step: Floats = np.maximum(from_engine, 1)


def _count_tokens_per_gap(
    counters: NodeCounters, engine: EngineLoad, traffic: RequestTraffic, are_spans_complete: Mask
) -> Floats:
    """Return the engine's output tokens over its gaps. A request's first token ends no gap."""
    is_known = ~np.isnan(engine.output_token_rate + engine.token_gap_rate)
    output_rate = engine.average_by_window(np.where(is_known, engine.output_token_rate, np.nan))
    gap_rate = engine.average_by_window(np.where(is_known, engine.token_gap_rate, np.nan))
    first_token_windows = traffic.grid.to_window_index(traffic.first_token[traffic.output_tokens > 0])
    first_token_rate = np.bincount(first_token_windows, minlength=traffic.grid.size) / WINDOW_SECONDS
    # Where neither spans nor the engine count first tokens, about as many requests begin as finish.
    finished_rate = counters.read_sum(counters.engines, "requests_finished_per_second")
    started_rate = coalesce(counters.read_sum(counters.engines, "first_tokens_per_second"), finished_rate)
    is_counted_by_spans = are_spans_complete & (engine.windows_per_sample == 1)
    first_token_rate = np.where(
        is_counted_by_spans, first_token_rate, coalesce(started_rate, first_token_rate)
    )
    has_enough_gaps = gap_rate * WINDOW_SECONDS >= _MIN_WINDOW_GAPS
    return divide_or_nan(output_rate - first_token_rate, np.where(has_enough_gaps, gap_rate, 0))


def _read_gap_spans(traffic: RequestTraffic, gap_spans: Sequence[GapSpan]) -> Floats:
    """Return the tokens over the gaps of the plugin's spans, which have one gap for each step and request."""
    grid = traffic.grid
    ends = grid.to_seconds(np.array([span.end_unix_us for span in gap_spans], np.int64))
    starts = ends - GAP_SPAN_SECONDS
    tokens = np.array([span.gap_tokens for span in gap_spans], float)
    gaps = np.array([count_values(span.token_gap_seconds) for span in gap_spans], float)
    return divide_or_nan(grid.spread_amounts(starts, ends, tokens), grid.spread_amounts(starts, ends, gaps))
