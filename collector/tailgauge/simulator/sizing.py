"""Rough steady states, used only to choose how hard a scenario loads and troubles a replica.

A scenario's truth is measured from its run, never taken from here.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.hardware import Hardware, Model, StepTimer, Work


class Steady(NamedTuple):
    decode: Work  # A step without a prefill.
    mixed: Work  # A step with one request's whole prefill.
    prefill_share: float  # Of the time; from 1 on, the queue grows without end.
    tpot_seconds: float


class Sizing:
    def __init__(self, model: Model, hardware: Hardware, workload: Workload) -> None:
        self._model, self._hardware, self._workload = model, hardware, workload
        if trace := workload.trace:
            self._prompt_tokens = statistics.fmean(trace.prompt_tokens)
            self._output_tokens = statistics.fmean(trace.output_tokens)
        else:
            mean_over_median = math.exp(workload.length_sigma**2 / 2)
            self._prompt_tokens = workload.median_prompt_tokens * mean_over_median
            self._output_tokens = workload.median_output_tokens * mean_over_median
        self.calm = self.steady(CALM)

    def steady(self, conditions: Conditions) -> Steady:
        timer = StepTimer(self._model, self._hardware, conditions)
        rate = self._workload.requests_per_second * conditions.load_factor
        prompt = self._prompt_tokens * conditions.prompt_factor
        output = self._output_tokens * conditions.output_factor
        cached = prompt * self._workload.prefix_hit_ratio * (1 - conditions.cache_miss_ratio)
        batch = 1.0
        for _ in range(20):  # The batch follows from the step's length, and the length from the batch.
            decode = Work(batch, batch * (prompt + output / 2))
            mixed = Work(batch, decode.context_tokens, prompt - cached, (prompt**2 - cached**2) / 2, cached)
            prefill_share = rate * (timer.seconds(mixed) - timer.seconds(decode))
            tpot_seconds = timer.seconds(decode) / max(1 - prefill_share, 0.01)
            batch = min(rate * output * tpot_seconds, self._model.max_batch)
        return Steady(decode, mixed, prefill_share, tpot_seconds)

    def load_slowdown(self, conditions: Conditions) -> float:
        return self.steady(conditions).tpot_seconds / self.calm.tpot_seconds

    def step_slowdown(self, conditions: Conditions) -> float:
        share = self.calm.prefill_share
        decode = self._slowdown(self.calm.decode, conditions)
        return (1 - share) * decode + share * self.prefill_slowdown(conditions)

    def prefill_slowdown(self, conditions: Conditions) -> float:
        return self._slowdown(self.calm.mixed, conditions)

    def _slowdown(self, work: Work, conditions: Conditions) -> float:
        troubled, calm = (StepTimer(self._model, self._hardware, one) for one in (conditions, CALM))
        return troubled.seconds(work) / calm.seconds(work)


def solve(effect: Callable[[float], float], wanted: float, mildest: float, harshest: float) -> float:
    """The strength that has the wanted effect, or the nearer end of the range."""
    for _ in range(16):
        middle = (mildest + harshest) / 2
        mildest, harshest = (middle, harshest) if effect(middle) < wanted else (mildest, middle)
    return harshest
