"""One replica's requests laid out in time: what each shared the GPU with, and totals per window."""

from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.engine_load import EngineLoad
from tailgauge.analysis.grid import Grid, Intervals, Spread, first_known, quantile_known, ratio
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.requests import Outcome, successful
from tailgauge.model.windows import WINDOW_SECONDS

_RECENT_SECONDS = 60


class Traffic:
    """Arrays by request unless they say by window. Times are seconds on the grid."""

    def __init__(self, requests: pd.DataFrame, grid: Grid, engine: EngineLoad) -> None:
        def column(name: str, unknown: float = np.nan) -> Floats:
            return requests[name].fillna(unknown).to_numpy(float)

        self.grid = grid
        self.end: Floats = grid.seconds(requests["end_unix_us"].to_numpy())
        self.decode_seconds = column("decode_seconds", 0)
        self.queue_seconds = column("queue_seconds", 0)
        self.first_token: Floats = self.end - self.decode_seconds
        self.scheduled = self.first_token - column("prefill_seconds", 0)
        self.arrival = np.fmin(
            self.end - np.fmax(column("e2e_seconds"), column("duration_seconds")), self.scheduled
        )
        # A failed request loaded the replica, unless it was refused, but its own latency means nothing.
        self.refused: Mask = (requests["outcome"] == Outcome.RATE_LIMITED).to_numpy()
        succeeded = requests.index.isin(successful(requests).index)
        self.ttft_seconds = np.where(succeeded, column("ttft_seconds"), np.nan)
        self.tpot_seconds = np.where(succeeded, column("tpot_seconds"), np.nan)
        self.timed: Mask = (self.tpot_seconds > 0) & (self.decode_seconds > 0)
        self.gaps = np.where(self.timed, ratio(self.decode_seconds, self.tpot_seconds), 0.0)
        usual_prompt = np.nan_to_num(quantile_known(column("prompt_tokens")))
        self.prompt_tokens = column("prompt_tokens", usual_prompt) * ~self.refused
        self.output_tokens = column("output_tokens", 0)
        # Most spans do not say what the prefix cache saved them, but the engine's hit rate does.
        self.cached_tokens = np.minimum(
            first_known(
                column("cached_tokens"), self.prompt_tokens * engine.cache_hit_ratio_at(self.scheduled)
            ),
            self.prompt_tokens,
        )
        self.prefill_tokens = self.prompt_tokens - np.nan_to_num(self.cached_tokens)
        self.attended_pairs = self.prefill_tokens * self.prompt_tokens
        self.context_tokens = self.prompt_tokens + self.output_tokens / 2
        self._decodes, self._prefills = (
            Intervals(self.first_token, self.end),
            Intervals(self.scheduled, self.first_token),
        )
        self._spread_decodes = Spread(self.first_token, self.end, grid.size)

    @cached_property
    def batch_size(self) -> Floats:
        """The mean number of requests decoding while this one did, itself included."""
        overlap_seconds = self.decoded_between(self.decode_seconds, self.first_token, self.end)
        return np.fmax(ratio(overlap_seconds, self.decode_seconds), 1.0)

    @cached_property
    def horizon(self) -> float:
        """Later than this, requests that are still running have no span yet, so the load looks too low."""
        if not len(self.end):
            return 0.0
        last = float(self.end.max())
        recent = self.end > last - _RECENT_SECONDS
        return last - float(np.quantile((self.end - self.scheduled)[recent], 0.9))

    def decoded_between(self, amounts: Floats, starts: Floats, ends: Floats) -> Floats:
        """How much of all requests' amounts, each spread over its decode, falls in each interval."""
        return _between(self._decodes, amounts, starts, ends)

    def prefilled_between(self, amounts: Floats, starts: Floats, ends: Floats) -> Floats:
        return _between(self._prefills, amounts, starts, ends)

    def over_decodes(self, amounts: Floats, which: Mask) -> Floats:
        """By window: each chosen request's amount, spread over its decode."""
        return self._spread_decodes(np.where(which, amounts, 0.0))

    def by_arrival(self, amounts: Floats | Mask) -> Floats:
        """By window: the sum over the requests that arrived in it."""
        return np.bincount(self.grid.index(self.arrival), amounts, self.grid.size).astype(float)

    def overlapping(self, run: slice) -> Mask:
        start, stop = int(run.start) * WINDOW_SECONDS, int(run.stop) * WINDOW_SECONDS
        return (self.end >= start) & (self.arrival < stop)

    @cached_property
    def window_tokens(self) -> Floats:
        return self.over_decodes(self.gaps, self.timed)

    @cached_property
    def window_tpot_seconds(self) -> Floats:
        return ratio(self.over_decodes(self.decode_seconds, self.timed), self.window_tokens)

    @cached_property
    def window_batch_size(self) -> Floats:
        return ratio(self.over_decodes(self.gaps * self.batch_size, self.timed), self.window_tokens)

    @cached_property
    def window_ttft_seconds(self) -> Floats:
        medians = pd.Series(self.ttft_seconds).groupby(self.grid.index(self.first_token)).median()
        return np.asarray(medians.reindex(range(self.grid.size)), np.float64)

    @cached_property
    def window_prefill_tokens(self) -> Floats:
        return self.grid.spread(self.scheduled, self.first_token, self.prefill_tokens)

    @cached_property
    def window_steps(self) -> Floats:
        """One step serves the whole batch, so at each moment steps go at the mean pace of its requests."""
        starts, ends = self.first_token[self.timed], self.end[self.timed]
        moments = np.unique(np.concatenate([starts, ends]))
        tokens, seconds = (
            np.diff(self._decodes.accumulated(np.where(self.timed, amounts, 0.0), moments))
            for amounts in (self.gaps, self.decode_seconds)
        )
        batch = np.maximum(seconds / np.diff(moments), 1)
        return self.grid.spread(moments[:-1], moments[1:], tokens / batch)


def _between(intervals: Intervals, amounts: Floats, froms: Floats, tos: Floats) -> Floats:
    before, after = intervals.accumulated(amounts, np.stack([froms, tos]))
    return np.asarray(np.maximum(after - before, 0.0))
