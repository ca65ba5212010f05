"""Pairs each observed latency with the load that should explain it. Baselines are fitted to these pairs.

The load is described by "terms", the inputs of a linear model. The first term is always the constant 1.
The spans and the engine's metrics each show a different part of the truth, so there are several sets:

- `decode` and `prefill` take both the latency and the load from spans. They are the most exact, but only if
  every request has a span.
- `decode_by_engine_load` and `prefill_by_engine_load` take the latency from spans, and the load from the
  engine's metrics. They still work when traces are sampled.
- `engine_gaps` or `engine_gauge` takes both from the engine's metrics, so it need not wait for any span.
  `engine_gaps_coarse` does so where those are scraped too seldom for their gauges to show the load.
- `prefill_by_counters` takes the mean TTFT and the prompts from the engine's counters, where no spans come.

With speculative decoding, the decode sets and the engine's are also counted in steps (`to_steps`). With data
parallelism, each rank has a set from its own metrics too.

Stored baselines have one curve under each set's name. If you change a set's terms, rename the set.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import (
    MIN_INTERVAL_SECONDS,
    divide_or_nan,
    find_quantile,
    integrate_steps,
    sum_nearby,
    widen_mask,
)
from tailgauge.analysis.diagnosis.replica.engine_load import EngineLoad
from tailgauge.analysis.diagnosis.replica.grid import WindowGrid, WindowShares
from tailgauge.analysis.diagnosis.replica.request_traffic import RequestTraffic
from tailgauge.analysis.diagnosis.replica.window_traffic import WindowTraffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

BATCH_TERM = 1  # The position of the batch size among the terms of every decode set.
# From this position on, a decode set's terms are amounts of prefill work for each unit.
_FIRST_PREFILL_TERM = 4

# The spans count as complete if they hold at least this share of the tokens that the engine counted.
_MIN_SPAN_COVERAGE_RATIO = 0.88
# They count as incomplete where their share of the engine's prefill is this many times below its median.
_MAX_PREFILL_SHORTFALL_FACTOR = 1.3
# Those shares are taken over this many windows to each side, because a span spreads its tokens evenly and
# the engine does not.
_COVERAGE_RADIUS_WINDOWS = 3
# Subtracting a request's amount from a running sum leaves rounding errors. A remainder counts as zero if it
# is at most this share of the amount, or at most this share of the floor.
_ROUNDING_RATIO = 1e-3
_ROUNDING_FLOOR = 1000
# The engine's metrics come once a second at best, so they are averaged this far beyond each end of a prefill.
_PREFILL_MARGIN_SECONDS = 1
# With this many requests waiting on average, the mean TTFT is about the queue and not about the prefills.
_MIN_QUEUE_REQUESTS = 1
# Requests that come at once wait for each other's prefills, so TTFT rises this much more than a gap.
_TTFT_UNEVENNESS_FACTOR = 4
# Without a count of steps, the pauses between bursts are unseen too, so a swing misleads this much more.
_STEPLESS_UNEVENNESS_FACTOR = 1.4

Term = Floats | float  # A value for each row, or one value for all rows.


@dataclass(frozen=True)
class LatencyObservations:
    """A set of observations, each with its load. A row is either one request or one window.

    Row `i` took `observed[i]` seconds to do `units[i]` units of work. A unit is a token gap or a prefill.
    (The detector of unseen GPU neighbors uses the same shape to model a GPU counter instead of a time.)
    """

    name: str  # The name of the baseline's curve for this set.
    grid: WindowGrid
    starts: Floats  # In grid seconds.
    ends: Floats
    observed: Floats
    units: Floats
    terms: Floats  # For each row, the load that one unit had to share the replica with.
    terms_alone: Floats  # The same, had the request been the only one.
    is_usable: Mask  # For each row: whether its latency and its load are both known.
    is_final: Mask  # For each window: whether all rows that overlap it have arrived.
    has_window_rows: bool = False
    windows_per_sample: float = 1  # How many windows in a row share one reading of the load.
    # In each window, by what share the load swung unseen within its sample, which makes latency higher.
    unevenness: Floats | float = 0.0
    samples_per_window: Floats | float = 1.0  # In each window, the part of a sample that it has.

    @classmethod
    def from_windows(
        cls,
        name: str,
        grid: WindowGrid,
        observed: Floats,
        units: Floats,
        terms: Floats,
        is_usable: Mask,
        is_final: Mask,
        windows_per_sample: float = 1,
        unevenness: Floats | float = 0.0,
        samples_per_window: Floats | float = 1.0,
    ) -> "LatencyObservations":
        """Make a set that has one row for each window."""
        return cls(
            name=name,
            grid=grid,
            starts=grid.edges[:-1],
            # Just short of the edge, so that a row does not touch the next window.
            ends=grid.edges[1:] - 1e-6,
            observed=observed,
            units=units,
            terms=terms,
            terms_alone=terms,
            is_usable=is_usable & is_final,
            is_final=is_final,
            has_window_rows=True,
            unevenness=unevenness,
            samples_per_window=samples_per_window,
            windows_per_sample=windows_per_sample,
        )

    @property
    def has_coarse_gaps(self) -> bool:
        """Whether these are the mean token gaps of an engine, or of a rank, that is scraped seldom."""
        return self.name.startswith("engine_gaps_coarse")

    def to_window_rows(self) -> "LatencyObservations":
        """Return a set with one row for each window, which pools the usable rows that end in it."""
        windows = self.grid.to_window_index(self.ends[self.is_usable])

        def sum_rows(amounts: Floats) -> Floats:
            return np.bincount(windows, amounts[self.is_usable], self.grid.size).astype(float)

        units = sum_rows(self.units)
        mean_terms = np.column_stack(
            [divide_or_nan(sum_rows(term * self.units), units) for term in self.terms.T]
        )
        return LatencyObservations.from_windows(
            f"{self.name}_totals",
            self.grid,
            sum_rows(self.observed),
            units,
            mean_terms,
            is_usable=units > 0,
            is_final=self.is_final,
            windows_per_sample=self.windows_per_sample,
        )

    def to_steps(self, tokens_per_step: Floats) -> "LatencyObservations":
        """Return a decode set whose units are steps, given the tokens that a step gave in each window.

        A row is unusable unless that is known for most of its time.
        """
        starts = np.minimum(self.starts, self.ends - MIN_INTERVAL_SECONDS)
        edges = self.grid.edges
        known_windows = integrate_steps(1.0 * ~np.isnan(tokens_per_step), edges, starts, self.ends)
        is_mostly_known = 2 * known_windows * WINDOW_SECONDS >= self.ends - starts
        sums = integrate_steps(np.nan_to_num(tokens_per_step), edges, starts, self.ends)
        row_tokens_per_step = divide_or_nan(sums, np.where(is_mostly_known, known_windows, 0))
        terms = self.terms.copy()
        terms[:, _FIRST_PREFILL_TERM:] *= row_tokens_per_step[:, None]
        return replace(
            self,
            name=f"{self.name}.steps",
            units=self.units / row_tokens_per_step,
            terms=terms,
            is_usable=self.is_usable & is_mostly_known,
        )

    def sum_by_window(self, amounts: Floats, is_included: Mask) -> Floats:
        """Return each window's total, where each included row's amount is spread over the row's time."""
        included_amounts = np.where(is_included, amounts, 0.0)
        return included_amounts if self.has_window_rows else self._window_shares.spread(included_amounts)

    @cached_property
    def window_observed(self) -> Floats:
        """The observed seconds in each window."""
        return self.sum_by_window(self.observed, self.is_usable)

    @cached_property
    def window_units(self) -> Floats:
        """The units of work in each window."""
        return self.sum_by_window(self.units, self.is_usable)

    @cached_property
    def window_terms(self) -> Floats:
        """The mean load of the units in each window."""
        if self.has_window_rows:
            return self.terms
        totals = [self.sum_by_window(term * self.units, self.is_usable) for term in self.terms.T]
        return np.column_stack([divide_or_nan(total, self.window_units) for total in totals])

    @cached_property
    def _window_shares(self) -> WindowShares:
        return WindowShares(self.starts, self.ends, self.grid.size)


class SegmentObservations:
    """All sets of observations of one segment. In each list, the set with the load from spans comes first.

    `starts_with_engine` says that the data begins when the engine started, so no earlier request is missing.
    """

    def __init__(
        self,
        traffic: RequestTraffic,
        engine: EngineLoad,
        window_traffic: WindowTraffic,
        starts_with_engine: bool,
    ) -> None:
        self._window_traffic = window_traffic
        self._traffic = traffic
        self._engine = engine
        self._grid = traffic.grid
        # These two masks are by window. First, where no more spans are to come.
        self.are_spans_final: Mask = self._grid.edges[1:] <= traffic.known_until_seconds
        # Second, where in addition the spans show all that the engine did.
        self.are_spans_complete = self._mark_complete_windows()
        self._is_load_in_spans = self._mark_requests_with_known_load(starts_with_engine)

        self.decode = [self._observe_decode(), self._observe_decode_by_engine_load()]
        self.prefill = [self._observe_prefill(), self._observe_prefill_by_engine_load()]
        # The engine's hit rate says little about one request's cached tokens, but much about a window's.
        self.prefill_totals = [observations.to_window_rows() for observations in self.prefill]
        self.engine = observe_engine(engine, self._grid)
        if window_traffic.is_spanless.any():
            self.prefill_totals.append(self._observe_prefill_by_counters())

    def _mark_complete_windows(self) -> Mask:
        """Mark the windows whose spans account for the engine's work. Sampling and aborts leave some out."""
        traffic = self._traffic
        output_tokens = traffic.spread_over_decodes(traffic.output_tokens, ~traffic.is_rate_limited)
        has_spans = ~self._window_traffic.is_spanless
        output_coverage = self._compute_coverage(output_tokens, self._engine.output_token_rate)
        if find_quantile(output_coverage[has_spans]) < _MIN_SPAN_COVERAGE_RATIO:
            return np.zeros(self._grid.size, bool)
        # Recomputing a request after a preemption is prefill that no span shows.
        prefill_coverage = self._compute_coverage(
            traffic.window_prefill_tokens, self._engine.prefill_token_rate
        )
        lacks_prefill = prefill_coverage * _MAX_PREFILL_SHORTFALL_FACTOR < find_quantile(
            prefill_coverage[has_spans]
        )
        lacks_output = output_coverage < _MIN_SPAN_COVERAGE_RATIO
        return self.are_spans_final & has_spans & ~widen_mask(lacks_output | lacks_prefill, 1)

    def _compute_coverage(self, span_tokens: Floats, engine_token_rate: Floats) -> Floats:
        """Return, around each window, the tokens in spans as a share of those that the engine counted."""
        engine_tokens = self._engine.average_by_window(engine_token_rate) * WINDOW_SECONDS
        engine_tokens = np.where(self.are_spans_final, engine_tokens, np.nan)
        span_tokens = np.where(np.isnan(engine_tokens), np.nan, span_tokens)
        radius = _COVERAGE_RADIUS_WINDOWS * self._engine.windows_per_sample
        return divide_or_nan(sum_nearby(span_tokens, radius), sum_nearby(engine_tokens, radius))

    def _mark_requests_with_known_load(self, starts_with_engine: bool) -> Mask:
        """Mark the requests for which the spans show all the concurrent requests."""
        traffic = self._traffic
        # Requests that ended before the data begins are missing, and so are those that have not ended yet.
        known_from = -np.inf if starts_with_engine else float(traffic.end.min(initial=np.inf))
        middle_of_decode = (traffic.first_token + traffic.end) / 2
        is_incomplete = ~self.are_spans_complete & self.are_spans_final
        return (
            (traffic.first_token >= known_from)
            & (middle_of_decode <= traffic.known_until_seconds)
            & ~self._grid.overlaps_windows(traffic.scheduled, traffic.end, is_incomplete)
        )

    def _observe_decode(self) -> LatencyObservations:
        """Explain each request's decode time by the other requests that ran meanwhile."""
        traffic = self._traffic

        def average_per_gap(prefill_amounts: Floats) -> Floats:
            """Return how much prefill work shared each of the request's steps, on average."""
            total = traffic.prefill_phases.sum_between(prefill_amounts, traffic.first_token, traffic.end)
            return divide_or_nan(total, traffic.gap_count)

        context_token_seconds = traffic.decode_phases.sum_between(
            traffic.decode_seconds * traffic.context_tokens, traffic.first_token, traffic.end
        )
        batch_context_tokens = divide_or_nan(context_token_seconds, traffic.decode_seconds)
        return self._make_decode_set(
            "decode",
            [
                (traffic.batch_size, 1.0),
                (np.log(traffic.batch_size), 0.0),
                (batch_context_tokens, traffic.context_tokens),
                (average_per_gap(traffic.prefill_tokens), 0.0),
                (average_per_gap(traffic.attention_pairs), 0.0),
                (average_per_gap(np.nan_to_num(traffic.cached_tokens)), 0.0),
            ],
            is_load_known=self._is_load_in_spans,
            is_final=self.are_spans_complete,
        )

    def _observe_decode_by_engine_load(self) -> LatencyObservations:
        """Explain each request's decode time by what the engine's metrics showed meanwhile."""
        traffic = self._traffic
        engine = self._engine

        def average_during_decode(second_values: Floats) -> Floats:
            return engine.average_during(second_values, traffic.first_token, traffic.end)

        batch_size = average_during_decode(engine.batch_size)
        kv_cache_ratio = average_during_decode(_zero_if_unreported(engine.kv_cache_ratio))
        prefill_token_rate = average_during_decode(_zero_if_unreported(engine.prefill_token_rate))
        reused_token_rate = average_during_decode(engine.reused_token_rate)
        gap_seconds = divide_or_nan(traffic.decode_seconds, traffic.gap_count)
        return self._make_decode_set(
            "decode_by_engine_load",
            [
                (batch_size, 1.0),
                (np.log(batch_size), 0.0),
                (kv_cache_ratio, kv_cache_ratio / batch_size),
                (prefill_token_rate * gap_seconds, 0.0),
                (reused_token_rate * gap_seconds, 0.0),
            ],
            is_load_known=traffic.has_tpot,
            is_final=self.are_spans_final,
            windows_per_sample=engine.windows_per_sample,
        )

    def _observe_prefill(self) -> LatencyObservations:
        """Explain each request's prefill time by its prompt, and by the other requests that ran meanwhile."""
        traffic = self._traffic
        # Before the queue time that it reports, a request waits for the step that is running.
        queued_at = np.maximum(traffic.scheduled - traffic.queue_seconds, traffic.arrival)

        def sum_other_prefills(amounts: Floats) -> Floats:
            """Return the prefill work of other requests that this one had to wait for."""
            before = traffic.prefill_phases.sum_between(amounts, traffic.arrival, queued_at)
            meanwhile = traffic.prefill_phases.sum_between(amounts, traffic.scheduled, traffic.first_token)
            others = before + meanwhile - amounts
            return np.where(others > _ROUNDING_RATIO * np.maximum(amounts, _ROUNDING_FLOOR), others, 0)

        starts = traffic.scheduled - MIN_INTERVAL_SECONDS
        overlap_seconds = traffic.decode_phases.sum_between(
            traffic.decode_seconds, starts, traffic.first_token
        )
        batch_size = overlap_seconds / (traffic.first_token - starts)
        return self._make_prefill_set(
            "prefill",
            [
                batch_size,
                batch_size * traffic.prefill_tokens,
                sum_other_prefills(traffic.prefill_tokens),
                sum_other_prefills(traffic.attention_pairs),
            ],
            is_load_known=self._is_load_in_spans,
            is_final=self.are_spans_complete,
        )

    def _observe_prefill_by_engine_load(self) -> LatencyObservations:
        """Explain each request's prefill time by its prompt, and by the engine's metrics meanwhile."""
        traffic = self._traffic
        engine = self._engine

        def average_around_prefill(second_values: Floats) -> Floats:
            starts = traffic.scheduled - _PREFILL_MARGIN_SECONDS
            return engine.average_during(second_values, starts, traffic.first_token + _PREFILL_MARGIN_SECONDS)

        running = average_around_prefill(engine.requests_running)
        waiting = average_around_prefill(_zero_if_unreported(engine.requests_waiting))
        total_prefill_rate = average_around_prefill(_zero_if_unreported(engine.prefill_token_rate))
        averaged_seconds = traffic.first_token - traffic.scheduled + 2 * _PREFILL_MARGIN_SECONDS
        others_prefill_rate = np.maximum(total_prefill_rate - traffic.prefill_tokens / averaged_seconds, 0)
        return self._make_prefill_set(
            "prefill_by_engine_load",
            [running, running * traffic.prefill_tokens, others_prefill_rate, np.minimum(waiting, 1)],
            is_load_known=~traffic.is_rate_limited,
            is_final=self.are_spans_final,
            windows_per_sample=engine.windows_per_sample,
        )

    def _observe_prefill_by_counters(self) -> LatencyObservations:
        """Explain each window's mean TTFT by its prompts and its batch, as long as no request queued."""
        traffic = self._window_traffic
        engine = self._engine
        first_tokens = traffic.counted_first_tokens
        prefill_token_rate = engine.average_by_window(engine.prefill_token_rate)
        prefill_tokens = divide_or_nan(prefill_token_rate * WINDOW_SECONDS, first_tokens)
        prompt_tokens = divide_or_nan(traffic.counted_prompt_tokens, first_tokens)
        batch_size = engine.average_by_window(engine.batch_size)
        terms = _stack_terms(
            self._grid.size,
            [
                prefill_tokens,
                prefill_tokens * prompt_tokens,
                np.maximum(prompt_tokens - prefill_tokens, 0),
                batch_size,
                batch_size * prefill_tokens,
                prefill_token_rate * prefill_tokens,
            ],
        )
        # A wait is counted when it ends, which can be a sample after the gauge showed it.
        has_queue = widen_mask(traffic.counted_waiting >= _MIN_QUEUE_REQUESTS, engine.windows_per_sample)
        return LatencyObservations.from_windows(
            "prefill_by_counters",
            self._grid,
            traffic.counted_ttft_seconds,
            first_tokens,
            terms,
            is_usable=(traffic.counted_ttft_seconds > 0) & ~has_queue & ~np.isnan(terms).any(axis=1),
            is_final=self.engine.is_final & traffic.is_spanless,
            unevenness=_TTFT_UNEVENNESS_FACTOR * engine.unevenness,
            samples_per_window=engine.samples_per_window,
            windows_per_sample=engine.windows_per_sample,
        )

    def _make_decode_set(
        self,
        name: str,
        term_pairs: Sequence[tuple[Term, Term]],
        is_load_known: Mask,
        is_final: Mask,
        windows_per_sample: int = 1,
    ) -> LatencyObservations:
        """Make a set of decode times.

        Each pair is a term as it was, and as it would be for a lone request.
        """
        traffic = self._traffic
        request_count = len(traffic.end)
        terms = _stack_terms(request_count, [actual for actual, _ in term_pairs])
        return LatencyObservations(
            name=name,
            grid=self._grid,
            starts=traffic.first_token,
            ends=traffic.end,
            observed=traffic.decode_seconds,
            units=traffic.gap_count,
            terms=terms,
            terms_alone=_stack_terms(request_count, [alone for _, alone in term_pairs]),
            is_usable=is_load_known & traffic.has_tpot & ~np.isnan(terms).any(axis=1),
            is_final=is_final,
            windows_per_sample=windows_per_sample,
        )

    def _make_prefill_set(
        self,
        name: str,
        concurrent_terms: Sequence[Floats],
        is_load_known: Mask,
        is_final: Mask,
        windows_per_sample: int = 1,
    ) -> LatencyObservations:
        """Make a set of prefill times, explained by each request's prompt and by `concurrent_terms`.

        The time is the TTFT less the reported queue time. Unlike the prefill time that vLLM reports, that
        includes the wait for the step that was running when the request arrived.
        """
        traffic = self._traffic
        request_count = len(traffic.end)
        prompt_terms = [traffic.prefill_tokens, traffic.attention_pairs, np.nan_to_num(traffic.cached_tokens)]
        terms = _stack_terms(request_count, [*prompt_terms, *concurrent_terms])
        no_concurrent_load = [0.0] * len(concurrent_terms)
        prefill_seconds = traffic.ttft_seconds - traffic.queue_seconds
        return LatencyObservations(
            name=name,
            grid=self._grid,
            starts=traffic.scheduled,
            ends=traffic.first_token,
            observed=prefill_seconds,
            units=np.ones(request_count),
            terms=terms,
            terms_alone=_stack_terms(request_count, [*prompt_terms, *no_concurrent_load]),
            is_usable=is_load_known & (prefill_seconds > 0) & ~np.isnan(terms).any(axis=1),
            is_final=is_final,
            windows_per_sample=windows_per_sample,
        )


def observe_engine(engine: EngineLoad, grid: WindowGrid) -> LatencyObservations:
    """Explain each window's mean token gap by its load, from the engine's metrics alone.

    By Little's law, the mean gap is the number of requests decoding, divided by the tokens per second.
    """
    if np.isnan(engine.requests_decoding + engine.token_gap_rate).all():
        # The gauge of running requests is a rougher stand-in, as it includes those in prefill.
        name = "engine_gauge"
        decoding = engine.requests_running
        gap_rate = engine.output_token_rate
    else:
        name = "engine_gaps_coarse" if engine.is_coarse else "engine_gaps"
        decoding = engine.requests_decoding
        gap_rate = engine.token_gap_rate
    kv_cache_ratio = _zero_if_unreported(engine.context_ratio)
    prefill_token_rate = _zero_if_unreported(engine.prefill_token_rate)
    is_unknown = np.isnan(decoding + gap_rate + engine.batch_size + kv_cache_ratio + prefill_token_rate)

    def sum_by_window(second_values: Floats) -> Floats:
        """Sum over only those seconds in which every metric is known, so that all sums match."""
        return engine.average_by_window(np.where(is_unknown, np.nan, second_values)) * WINDOW_SECONDS

    decode_seconds = sum_by_window(decoding)
    gap_count = sum_by_window(gap_rate)
    # Each term is a mean over the window's gaps. A prefill delays one gap of each request in the batch.
    weighted_terms = (
        gap_rate * engine.batch_size,
        gap_rate * np.log(engine.batch_size),
        gap_rate * kv_cache_ratio,
        prefill_token_rate * engine.batch_size,
        engine.reused_token_rate * engine.batch_size,
    )
    terms = [divide_or_nan(sum_by_window(term), gap_count) for term in weighted_terms]
    if engine.is_coarse:
        # Means understate how many gaps a prefill delays. In bursts, prefills come just when the batch is
        # large, and at any load the batch that a prefill meets is larger than the mean.
        batch_size, _, _, prefill_tokens, _ = terms
        terms += [prefill_tokens * engine.unevenness**2, prefill_tokens / batch_size]
    counts_steps = not np.isnan(engine.step_rate).all()
    return LatencyObservations.from_windows(
        name,
        grid,
        decode_seconds,
        gap_count,
        _stack_terms(grid.size, terms),
        is_usable=np.minimum(decode_seconds, gap_count) * engine.windows_per_sample >= 1,
        is_final=grid.edges[1:] <= engine.known_until_seconds + 1,
        unevenness=engine.unevenness * (1 if counts_steps else _STEPLESS_UNEVENNESS_FACTOR),
        samples_per_window=engine.samples_per_window,
        windows_per_sample=engine.windows_per_sample,
    )


def _stack_terms(row_count: int, terms: Sequence[Term]) -> Floats:
    """Return a matrix whose columns are the constant 1 and then the terms."""
    columns: list[Term] = [1.0, *terms]
    return np.column_stack([np.broadcast_to(column, row_count) for column in columns])


def _zero_if_unreported(values: Floats) -> Floats:
    """Replace a metric that this engine never reports with zeros, so that it drops out of the fit."""
    return np.zeros(len(values)) if np.isnan(values).all() else values
