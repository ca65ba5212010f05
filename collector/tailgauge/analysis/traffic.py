"""One replica's requests laid out in time: what each shared the GPU with, and totals per window."""

from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.grid import Grid, accumulated, quantile_known, ratio
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.requests import successful
from tailgauge.model.windows import WINDOW_SECONDS

_RECENT_SECONDS = 60


class Traffic:
    """Arrays by request unless they say by window. Times are seconds on the grid."""

    def __init__(self, requests: pd.DataFrame, grid: Grid) -> None:
        def column(name: str, unknown: float = np.nan) -> Floats:
            return requests[name].fillna(unknown).to_numpy(float)

        self.grid = grid
        self.end: Floats = grid.seconds(requests["end_unix_us"].to_numpy())
        self.decode_seconds = column("decode_seconds", 0)
        self.first_token: Floats = self.end - self.decode_seconds
        self.scheduled = self.first_token - column("prefill_seconds", 0)
        self.arrival = np.fmin(
            self.end - np.fmax(column("e2e_seconds"), column("duration_seconds")), self.scheduled
        )
        # A failed request loaded the replica, but its own latency means nothing.
        succeeded = requests.index.isin(successful(requests).index)
        self.ttft_seconds = np.where(succeeded, column("ttft_seconds"), np.nan)
        self.tpot_seconds = np.where(succeeded, column("tpot_seconds"), np.nan)
        self.timed: Mask = (self.tpot_seconds > 0) & (self.decode_seconds > 0)
        self.gaps = np.where(self.timed, ratio(self.decode_seconds, self.tpot_seconds), 0.0)
        self.prompt_tokens = column("prompt_tokens", np.nan_to_num(quantile_known(column("prompt_tokens"))))
        self.output_tokens = column("output_tokens", 0)
        self.prefill_tokens = np.maximum(self.prompt_tokens - column("cached_tokens", 0), 0)
        self.context_tokens = self.prompt_tokens + self.output_tokens / 2

    @cached_property
    def batch_size(self) -> Floats:
        """The mean number of requests decoding while this one did, itself included."""
        overlap_seconds = self._during_decode(self.first_token, self.end, self.decode_seconds)
        return np.fmax(ratio(overlap_seconds, self.decode_seconds), 1.0)

    @cached_property
    def load(self) -> Floats:
        """A row per request of what one of its tokens had to wait for. TPOT is fitted to these."""
        context = self._during_decode(self.first_token, self.end, self.decode_seconds * self.context_tokens)
        prefilled = self._during_decode(self.scheduled, self.first_token, self.prefill_tokens)
        attended = self._during_decode(
            self.scheduled, self.first_token, self.prefill_tokens * self.prompt_tokens
        )
        terms = [
            np.ones(len(self.end)),
            self.batch_size,
            np.log(self.batch_size),
            ratio(context, self.decode_seconds),
            ratio(prefilled, self.gaps),
            ratio(attended, self.gaps),
        ]
        return np.column_stack(terms)

    @cached_property
    def horizon(self) -> float:
        """Later than this, requests that are still running have no span yet, so the load looks too low."""
        last = float(self.end.max())
        recent = self.end > last - _RECENT_SECONDS
        return last - float(np.quantile((self.end - self.scheduled)[recent], 0.9))

    @cached_property
    def judgeable(self) -> Mask:
        """Requests whose company is known: whatever ended before the data begins is missing too."""
        middle: Floats = (self.first_token + self.end) / 2
        return self.timed & (self.first_token >= float(self.end.min())) & (middle <= self.horizon)

    def over_decodes(self, amounts: Floats, which: Mask) -> Floats:
        """By window: each chosen request's amount, spread over its decode."""
        return self.grid.spread(self.first_token[which], self.end[which], amounts[which])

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
    def window_offered(self) -> dict[str, Floats]:
        """What arrived. Unlike the batch, this does not grow when something else slows the replica."""
        amounts = {
            "requests": None,
            "prompt tokens": self.prefill_tokens,
            "output tokens": self.output_tokens,
        }
        windows = self.grid.index(self.arrival)
        return {
            name: np.bincount(windows, weights, self.grid.size).astype(float) / WINDOW_SECONDS
            for name, weights in amounts.items()
        }

    @cached_property
    def window_prefill_tokens(self) -> Floats:
        return self.grid.spread(self.scheduled, self.first_token, self.prefill_tokens)

    @cached_property
    def window_work(self) -> Floats:
        """A row per window of the work done: steps, tokens, context read and prompt tokens."""
        terms = [
            self._window_steps(),
            self.window_tokens,
            self.over_decodes(self.gaps * self.context_tokens, self.timed),
            self.window_prefill_tokens,
        ]
        return np.column_stack(terms)

    def decoding_in(self, windows: slice) -> Mask:
        start, stop = int(windows.start) * WINDOW_SECONDS, int(windows.stop) * WINDOW_SECONDS
        return (self.end > start) & (self.first_token < stop)

    def _window_steps(self) -> Floats:
        """One step serves the whole batch, so at each moment steps go at the mean pace of its requests."""
        starts, ends = self.first_token[self.timed], self.end[self.timed]
        moments = np.unique(np.concatenate([starts, ends]))
        tokens, seconds = (
            np.diff(accumulated(starts, ends, amounts[self.timed], moments))
            for amounts in (self.gaps, self.decode_seconds)
        )
        batch = np.maximum(seconds / np.diff(moments), 1)
        return self.grid.spread(moments[:-1], moments[1:], tokens / batch)

    def _during_decode(self, starts: Floats, ends: Floats, amounts: Floats) -> Floats:
        before, after = accumulated(starts, ends, amounts, np.stack([self.first_token, self.end]))
        return np.asarray(np.maximum(after - before, 0.0))
