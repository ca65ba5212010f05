"""One stretch of one replica's data, during which the same engine ran, laid out on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.clock_offsets.alignment import MAX_LAG_US, Alignment
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.engine_load import EngineLoad
from tailgauge.analysis.grid import Grid, first_known, quantile_known, ratio
from tailgauge.analysis.paces import Paces
from tailgauge.analysis.runs import marked, unbroken
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.baselines import Setup
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series
from tailgauge.model.times import Range
from tailgauge.model.windows import WINDOW_SECONDS

_LONGEST_PAUSE_WINDOWS = 36
_LEAST_LIKENESS = 0.3


@dataclass(frozen=True)
class Stretch:
    span: Range
    requests: pd.DataFrame
    setup: Setup
    started_unix_us: int | None  # Of the engine's process, if the data shows it starting.
    alignments: Sequence[Alignment] = ()  # Where the spans were not on the node's clock.


class Case:
    """Arrays are by window. Each takes the spans' figure where that is whole, and else the engine's."""

    def __init__(self, replica: Replica, stretch: Stretch, node_series: Sequence[Series]) -> None:
        self.stretch = stretch
        self.grid = grid = Grid.covering(stretch.span)
        self.counters = Counters(replica, node_series, grid)
        self.counters.engines = _own_engines(self.counters, stretch.requests)
        self.engine = EngineLoad(self.counters.engines, grid)
        self.traffic = Traffic(stretch.requests, grid, self.engine)
        self.paces = Paces(self.traffic, self.engine, from_the_start=stretch.started_unix_us is not None)
        self.horizon = max(self.traffic.horizon, self.engine.horizon)
        self.spans_settled: Mask = grid.edges[1:] <= self.traffic.horizon

    @cached_property
    def unaligned(self) -> Mask:
        """Where nobody can say which of the node's samples belong to the moments of the spans."""
        return self.grid.inside(
            alignment.time_range.widened(MAX_LAG_US)
            for alignment in self.stretch.alignments
            if alignment.offset_seconds is None
        )

    @cached_property
    def tokens(self) -> Floats:
        counted = self.engine.by_window(self.engine.tokens) * WINDOW_SECONDS
        return self._whole_or(self.traffic.window_tokens, counted)

    @cached_property
    def busy(self) -> Mask:
        return self.tokens > 0

    @cached_property
    def paused(self) -> Mask:
        """Without traffic, for no more than a few minutes."""
        pauses = [run for run in unbroken(~self.busy) if run.stop - run.start <= _LONGEST_PAUSE_WINDOWS]
        return marked(pauses, self.grid.size)

    @cached_property
    def batch_size(self) -> Floats:
        pace = self.paces.engine
        return self._whole_or(self.traffic.window_batch_size, np.where(pace.usable, pace.terms[:, 1], np.nan))

    @cached_property
    def tpot_seconds(self) -> Floats:
        pace, spanned = self.paces.engine, self.traffic.window_tpot_seconds
        settled = np.where(self.spans_settled, spanned, np.nan)
        counted = np.where(pace.usable, ratio(pace.seconds, pace.units), np.nan)
        # A gauge of running requests includes those in prefill, so the two differ by a steady factor.
        factor = np.nan_to_num(quantile_known(ratio(settled, counted)), nan=1)
        return first_known(settled, counted * factor, spanned)

    def _whole_or(self, spanned: Floats, counted: Floats) -> Floats:
        return np.where(self.paces.spans_complete, spanned, first_known(counted, spanned))


def _own_engines(counters: Counters, requests: pd.DataFrame) -> list[Series]:
    """Where a deployment runs several engines on the node and no label tells them apart, their tokens do."""
    engines, grid = counters.engines, counters.grid
    if len(engines) < 2 or np.sum([counters.reported([one]) for one in engines], axis=0).mean() < 1.5:
        return engines
    ends = grid.seconds(requests["end_unix_us"].to_numpy())
    seconds, tokens = (
        requests[name].fillna(0).to_numpy(float) for name in ("decode_seconds", "output_tokens")
    )
    spanned = grid.spread(ends - seconds, ends, tokens)

    def likeness(group: list[Series]) -> float:
        counted = np.nan_to_num(counters.total(group, "output_tokens_per_second"))
        return float(np.corrcoef(spanned, counted)[0, 1]) if spanned.std() and counted.std() else 0.0

    best = max([engines, *([one] for one in engines)], key=likeness)
    return best if likeness(best) >= _LEAST_LIKENESS else []
