"""All data of one segment of a replica, laid out in five-second windows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import coalesce, divide_or_nan, find_quantile
from tailgauge.analysis.correlation.clock_offsets.alignment import MAX_LAG_US, shift_gap_spans
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs, mark_runs
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.engine_load import EngineLoad
from tailgauge.analysis.diagnosis.replica.grid import WindowGrid
from tailgauge.analysis.diagnosis.replica.observations import (
    BATCH_TERM,
    LatencyObservations,
    SegmentObservations,
    observe_engine,
)
from tailgauge.analysis.diagnosis.replica.request_traffic import RequestTraffic
from tailgauge.analysis.diagnosis.replica.segments import Segment
from tailgauge.analysis.diagnosis.replica.speculation import MIN_SPECULATIVE_TOKENS_PER_STEP, StepYield
from tailgauge.analysis.diagnosis.replica.window_traffic import WindowTraffic
from tailgauge.analysis.diagnosis.replica.worker_nodes import overlaps_beyond_handover
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.requests import GapSpan
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import TimeRange

# A time without traffic is a mere pause if it lasts up to three minutes. A pause does not end an incident.
_MAX_PAUSE_WINDOWS = 36
# If on average this many engines report at once, they ran side by side, and not one after the other.
_MIN_CONCURRENT_ENGINES = 1.5
# An engine is the replica's only if its token rate has at least this correlation with the spans' token rate.
_MIN_TOKEN_RATE_CORRELATION = 0.3


class SegmentData:
    """The requests, the engine's metrics and the node's counters of one segment.

    Each array property has one value for each window. It comes from the spans where those are complete, and
    from the engine's metrics elsewhere.
    """

    def __init__(
        self,
        replica: Replica,
        segment: Segment,
        node_series: Sequence[Series],
        gap_spans: Sequence[GapSpan],
        worker_nodes: Mapping[str, TimeRange],
    ) -> None:
        self.segment = segment
        start_us, end_us = segment.time_range
        gap_spans = shift_gap_spans(gap_spans, segment.clock_alignments)
        self.gap_spans = [span for span in gap_spans if start_us < span.end_unix_us <= end_us]  # In order.
        self.grid = WindowGrid.from_time_range(segment.time_range)
        # After a restart, a worker may be on another node.
        former_nodes = {
            node
            for node, time_range in worker_nodes.items()
            if not overlaps_beyond_handover(time_range, segment.time_range)
        }
        self.counters = NodeCounters(
            replica,
            [series for series in node_series if series.key.node not in former_nodes],
            self.grid,
            [node for node in worker_nodes if node not in former_nodes],
        )
        self.counters.engines = _select_matching_engines(self.counters, segment.requests)
        self.engine = EngineLoad(self.counters.engines, self.grid)
        self.traffic = RequestTraffic(segment.requests, self.grid, self.engine)
        self.window_traffic = WindowTraffic(self.traffic, self.engine, self.counters)
        self.observations = SegmentObservations(
            self.traffic,
            self.engine,
            self.window_traffic,
            starts_with_engine=segment.engine_started_us is not None,
        )
        # Up to this time, in grid seconds, at least one of the two sources shows the whole load.
        self.known_until_seconds = max(self.traffic.known_until_seconds, self.engine.known_until_seconds)

    @cached_property
    def rank_observations(self) -> dict[str, LatencyObservations]:
        """Each data-parallel rank's mean token gap and load, if the ranks have metrics of their own."""
        series_by_rank: dict[str, list[Series]] = {}
        for series in self.counters.engines:
            if rank := series.labels.get("rank"):
                series_by_rank.setdefault(rank, []).append(series)
        observations_by_rank = {}
        for rank, series_of_rank in sorted(series_by_rank.items()):
            observations = observe_engine(EngineLoad(series_of_rank, self.grid), self.grid)
            # Older releases of SGLang report only gauges by rank, which do not show a rank's speed.
            if observations.is_usable.any():
                observations_by_rank[rank] = replace(observations, name=f"{observations.name}.rank{rank}")
        return observations_by_rank if len(series_by_rank) > 1 else {}

    @cached_property
    def step_yield(self) -> StepYield:
        return StepYield(
            self.counters, self.engine, self.traffic, self.observations.are_spans_complete, self.gap_spans
        )

    @cached_property
    def is_unaligned(self) -> Mask:
        """Where the spans' clock could not be aligned with the node's, so that samples prove nothing."""
        return self.grid.mark_ranges(
            alignment.time_range.widen(MAX_LAG_US)
            for alignment in self.segment.clock_alignments
            if alignment.offset_seconds is None
        )

    @cached_property
    def decoded_tokens(self) -> Floats:
        engine_tokens = self.engine.average_by_window(self.engine.output_token_rate) * WINDOW_SECONDS
        return self._prefer_complete_spans(self.traffic.window_tokens, engine_tokens)

    @cached_property
    def is_busy(self) -> Mask:
        """Where the replica decoded any tokens."""
        return self.decoded_tokens > 0

    @cached_property
    def is_paused(self) -> Mask:
        """Where the replica decoded nothing, but for no more than a few minutes."""
        idle_runs = find_unbroken_runs(~self.is_busy)
        pauses = [run for run in idle_runs if run.stop - run.start <= _MAX_PAUSE_WINDOWS]
        return mark_runs(pauses, self.grid.size)

    @cached_property
    def batch_size(self) -> Floats:
        from_engine = self.observations.engine
        engine_batch_size = np.where(from_engine.is_usable, from_engine.terms[:, BATCH_TERM], np.nan)
        return self._prefer_complete_spans(self.traffic.window_batch_size, engine_batch_size)

    @cached_property
    def tpot_seconds(self) -> Floats:
        """The mean time per token. Even sampled spans show it, so they are used wherever they are final."""
        span_tpot = self.traffic.window_tpot_seconds
        final_span_tpot = np.where(self.observations.are_spans_final, span_tpot, np.nan)
        from_engine = self.observations.engine
        engine_tpot = np.where(
            from_engine.is_usable, divide_or_nan(from_engine.observed, from_engine.units), np.nan
        )
        counts_steps = self.step_yield.are_gaps_steps and from_engine.name.startswith("engine_gaps")
        if counts_steps and find_quantile(self.step_yield.tokens_per_step) >= MIN_SPECULATIVE_TOKENS_PER_STEP:
            engine_tpot = engine_tpot / self.step_yield.tokens_per_step
        # A gauge of running requests includes those in prefill, so the two sources differ by a steady factor.
        factor = np.nan_to_num(find_quantile(divide_or_nan(final_span_tpot, engine_tpot)), nan=1)
        return coalesce(final_span_tpot, engine_tpot * factor, span_tpot)

    def _prefer_complete_spans(self, from_spans: Floats, from_engine: Floats) -> Floats:
        return np.where(self.observations.are_spans_complete, from_spans, coalesce(from_engine, from_spans))


def _select_matching_engines(counters: NodeCounters, requests: pd.DataFrame) -> list[Series]:
    """Return the engine series that belong to these requests.

    A deployment can run several engines on one node, with no label that tells them apart. The right one is
    then the one whose token rate follows the spans most closely. That can also be the sum of all, or none.
    The series of one engine's data-parallel ranks stay together.
    """
    engines = counters.engines
    series_by_engine: dict[str, list[Series]] = {}
    for series in engines:
        # A rank's id is that of its engine, a slash and the rank.
        engine_id = series.key.id.rpartition("/")[0] if "rank" in series.labels else series.key.id
        series_by_engine.setdefault(engine_id, []).append(series)
    groups = list(series_by_engine.values())
    if len(groups) < 2 or requests.empty:
        return engines
    engines_per_window = np.sum([counters.mark_reported(group) for group in groups], axis=0)
    if engines_per_window.mean() < _MIN_CONCURRENT_ENGINES:
        return engines
    ends = counters.grid.to_seconds(requests["end_unix_us"].to_numpy())
    decode_seconds = requests["decode_seconds"].fillna(0).to_numpy(float)
    output_tokens = requests["output_tokens"].fillna(0).to_numpy(float)
    span_tokens = counters.grid.spread_amounts(ends - decode_seconds, ends, output_tokens)

    def correlate_with_spans(group: list[Series]) -> float:
        engine_tokens = np.nan_to_num(counters.read_sum(group, "output_tokens_per_second"))
        if not span_tokens.std() or not engine_tokens.std():
            return 0.0
        return float(np.corrcoef(span_tokens, engine_tokens)[0, 1])

    best_group = max([engines, *groups], key=correlate_with_spans)
    return best_group if correlate_with_spans(best_group) >= _MIN_TOKEN_RATE_CORRELATION else []
