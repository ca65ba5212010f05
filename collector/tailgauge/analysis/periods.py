"""The figures of one suspicious period, against the replica's normal."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.baseline import Baseline
from tailgauge.analysis.grid import mean_known, quantile_known
from tailgauge.analysis.runs import MIN_WINDOWS
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.windows import WINDOW_SECONDS

_MIN_SURGE = 1.2
_MIN_SURGE_DEVIATIONS = 3.0
_NEW_BATCH_SIZE = 1.25


class Surge(NamedTuple):
    what: str
    per_second: float
    usual_per_second: float
    deviations: float


class Period:
    def __init__(self, run: slice, traffic: Traffic, baseline: Baseline, calm: Mask) -> None:
        self.run, self.baseline = run, baseline
        self._traffic, self._calm = traffic, calm
        self._requests = traffic.decoding_in(run)
        self.requests = int(self._requests.sum())
        self.tpot_seconds = self._per_token(traffic.window_tpot_seconds)
        self.expected_tpot_seconds = self._per_token(traffic.window_tpot_seconds / baseline.slowdown)
        self.slowdown = self.tpot_seconds / self.expected_tpot_seconds
        self.batch_size = self._per_token(traffic.window_batch_size)
        self.usual_batch_size = quantile_known(traffic.window_batch_size[calm])
        self.ttft_seconds = quantile_known(traffic.ttft_seconds[self._requests])

    @property
    def is_slow(self) -> bool:
        return self.slowdown > self.baseline.slowdown_limit

    @cached_property
    def blur_windows(self) -> int:
        """A span has only its mean speed, so a slowdown seems to start early and end late by this much."""
        return math.ceil(
            float(np.nan_to_num(quantile_known(self._traffic.decode_seconds[self._requests], 0.9)))
            / WINDOW_SECONDS
        )

    @cached_property
    def surge(self) -> Surge | None:
        """The clearest rise in what arrived, counted from when the period's first requests did."""
        if not self.requests or not self._calm.any():
            return None
        first = int(self._traffic.grid.index(np.quantile(self._traffic.arrival[self._requests], [0.05]))[0])
        surges = []
        for what, rates in self._traffic.window_offered.items():
            usual, spread = float(rates[self._calm].mean()), max(float(rates[self._calm].std()), 1e-9)
            # The backlog outlasts a burst, so try each length rather than the whole period.
            lengths = np.arange(1, self.run.stop - first + 1)
            means = np.cumsum(rates[first : self.run.stop]) / lengths
            risen = (means >= _MIN_SURGE * usual) & (lengths >= MIN_WINDOWS)
            deviations = np.where(risen, (means - usual) / spread * np.sqrt(lengths), 0)
            best = int(deviations.argmax())
            surges.append(Surge(what, float(means[best]), usual, float(deviations[best])))
        clear = [surge for surge in surges if surge.deviations >= _MIN_SURGE_DEVIATIONS]
        return max(clear, key=lambda surge: surge.deviations, default=None)

    @property
    def load_could_explain(self) -> bool:
        """Whether more came in, and batches beyond any that the model learned from could be this slow."""
        baseline = self.baseline
        unseen_growth = self.batch_size / baseline.largest_batch_size
        if self.surge is None or unseen_growth < _NEW_BATCH_SIZE:
            return False
        if baseline.largest_batch_size < _NEW_BATCH_SIZE * baseline.smallest_batch_size:
            # The model has seen one batch size only. At worst, a step grows in proportion to its batch.
            return self.slowdown <= baseline.slowdown_limit * unseen_growth
        return self._load_share_of_excess >= 0.5

    @property
    def load_explains_most(self) -> bool:
        return self.surge is not None and self._load_share_of_excess >= 0.75

    @property
    def _load_share_of_excess(self) -> float:
        usual = self.baseline.usual_tpot_seconds
        return (self.expected_tpot_seconds - usual) / max(self.tpot_seconds - usual, 1e-9)

    def _per_token(self, by_window: Floats) -> float:
        tokens = np.where(self.baseline.judged, self._traffic.window_tokens, np.nan)[self.run]
        total = mean_known(tokens)
        return mean_known(tokens * by_window[self.run]) / total if total > 0 else np.nan
