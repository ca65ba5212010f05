"""The figures of one suspicious period, against the replica's normal."""

import math
from functools import cached_property
from typing import Literal

import numpy as np

from tailgauge.analysis.case import Case
from tailgauge.analysis.demand import Demand
from tailgauge.analysis.grid import quantile_known, weighted_mean
from tailgauge.analysis.normal import Normal
from tailgauge.analysis.runs import marked
from tailgauge.analysis.slowdown import Estimate, Slowdown
from tailgauge.model.arrays import Mask
from tailgauge.model.windows import WINDOW_SECONDS

_MIN_REQUESTS = 4
_LEAST_SLOWDOWN = 1.1  # Over the whole period, which includes its partly slow edges.
_LOAD_EXPLAINS = 0.75
_FELT_TPOT = 1.15
_FELT_TTFT = 1.5
_FELT_TTFT_SECONDS = 0.025


class Period:
    """`windows` are those of the run that count: all of them, unless the trouble came in pulses."""

    def __init__(
        self, run: slice, case: Case, normal: Normal, demand: Demand, only: Mask | None = None
    ) -> None:
        self.run, self.case, self.normal, self.demand = run, case, normal, demand
        self.windows = marked([run], case.grid.size) & (True if only is None else only)
        self.requests = case.traffic.overlapping(run)
        tokens = case.tokens * self.windows
        self.tpot_seconds = weighted_mean(case.tpot_seconds, tokens)
        started = self.windows[case.grid.index(case.traffic.first_token[self.requests])]
        self.ttft_seconds = quantile_known(case.traffic.ttft_seconds[self.requests][started])

    @property
    def has_substance(self) -> bool:
        """A request or two can be slow for reasons of their own. The engine's series may show more."""
        counted = self.case.paces.engine.usable[self.run].any() and self.case.engine.interval_windows == 1
        crowded = self.demand.batch.mean(self.windows) >= _MIN_REQUESTS / 2
        return bool(self.requests.sum() >= _MIN_REQUESTS or (counted and (crowded or self.is_slow)))

    @cached_property
    def decode(self) -> Estimate:
        return self._estimate(self.normal.decode)

    @cached_property
    def prefill(self) -> Estimate:
        return self._estimate(self.normal.prefill)

    @cached_property
    def basis(self) -> Literal["tpot", "ttft"]:
        only_prefill = not self.decode.exceeds(_LEAST_SLOWDOWN) and self.prefill.exceeds(
            self.normal.prefill.floor
        )
        return "ttft" if only_prefill else "tpot"

    @property
    def slowdown(self) -> Estimate:
        return self.decode if self.basis == "tpot" else self.prefill

    @property
    def view(self) -> Slowdown:
        return self.normal.decode if self.basis == "tpot" else self.normal.prefill

    @property
    def is_slow(self) -> bool:
        """Beyond what its load explains, and beyond what unfamiliar load might."""
        return self.slowdown.exceeds(_LEAST_SLOWDOWN)

    @property
    def is_felt(self) -> bool:
        normal = self.normal
        ttft_bar = max(_FELT_TTFT * normal.usual_ttft_seconds, normal.usual_ttft_seconds + _FELT_TTFT_SECONDS)
        return self.tpot_seconds >= _FELT_TPOT * normal.usual_tpot_seconds or self.ttft_seconds >= ttft_bar

    @property
    def is_far_above_usual(self) -> bool:
        return self.normal.far_above_usual(self.tpot_seconds, self.ttft_seconds)

    @cached_property
    def blur_windows(self) -> int:
        """A span has only its mean speed, so a slowdown seems to start early and end late by this much."""
        seconds = quantile_known(self.case.traffic.decode_seconds[self.requests], 0.9)
        return math.ceil(float(np.nan_to_num(seconds)) / WINDOW_SECONDS)

    @cached_property
    def since_arrivals(self) -> slice:
        """The run, from when its first requests arrived."""
        arrivals = self.case.traffic.arrival[self.requests]
        first = (
            int(self.case.grid.index(np.quantile(arrivals, [0.05]))[0]) if len(arrivals) else self.run.start
        )
        return slice(min(first, self.run.start), self.run.stop)

    @cached_property
    def more_arrived(self) -> bool:
        return any(strain.rose(self.since_arrivals) for strain in self.demand.arriving)

    @cached_property
    def busier(self) -> bool:
        demand = self.demand
        return self.more_arrived or any(strain.rose(self.run) for strain in (*demand.served, demand.misses))

    @property
    def load_explains_most(self) -> bool:
        usual, expected = self.normal.usual_tpot_seconds, self.tpot_seconds / self.decode.value
        return self.busier and (expected - usual) >= _LOAD_EXPLAINS * (self.tpot_seconds - usual)

    def _estimate(self, view: Slowdown) -> Estimate:
        estimate = view.over(self.windows, self.busier)
        if self.normal.sees_the_load or not self.more_arrived:
            return estimate
        # At worst, the time grows in proportion to what is asked.
        more = max(one.mean(self.windows) / one.normal for one in self.demand.arriving if one.normal > 0)
        return estimate._replace(doubt=float(np.fmax(estimate.doubt, np.log(max(more, 1)))))
