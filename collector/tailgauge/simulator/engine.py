"""One simulated replica, step by step: continuous batching with chunked prefill on an H100.

A step takes as long as its memory traffic and its arithmetic need, blended as in a roofline, plus
CPU time. Nothing here is shared with the analysis, which has to learn each replica from its spans.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

HBM_PEAK_BYTES_PER_SECOND = 3.352e12
_ACHIEVED_BYTES_PER_SECOND = 0.8 * HBM_PEAK_BYTES_PER_SECOND
_ACHIEVED_FLOPS = 550e12
_CPU_SECONDS_PER_STEP = 1.6e-3
_CPU_SECONDS_PER_REQUEST_STEP = 25e-6
_STEP_NOISE = 0.04


@dataclass(frozen=True)
class Model:
    name: str
    parameters: float
    kv_bytes_per_token: float
    max_batch: int = 64
    step_budget_tokens: int = 2048
    kv_capacity_tokens: int = 400_000


@dataclass(frozen=True)
class Workload:
    requests_per_second: float
    median_prompt_tokens: int
    median_output_tokens: int
    length_sigma: float = 0.5  # Lengths are log-normal.


@dataclass(frozen=True)
class Conditions:
    """What the world does to a replica at one moment."""

    load_factor: float = 1.0
    gpu_share_lost: float = 0.0  # To time-slicing with another process.
    cpu_share_lost: float = 0.0
    unseen_slowdown: float = 1.0  # Leaves no trace in any counter but our own falling throughput.


@dataclass
class Request:
    arrival: float
    prompt_tokens: int
    output_tokens: int
    prefilled_tokens: int = 0
    scheduled: float = math.nan
    first_token: float = math.nan
    end: float = math.nan


@dataclass
class Usage:
    """Totals of the replica's own work, from which counters are derived."""

    hbm_bytes: float = 0.0
    flops: float = 0.0
    gpu_seconds: float = 0.0
    cpu_seconds: float = 0.0
    cpu_wait_seconds: float = 0.0
    output_tokens: int = 0
    prefill_tokens: int = 0
    finished: list[Request] = field(default_factory=list)


class Engine:
    def __init__(
        self,
        model: Model,
        workload: Workload,
        conditions: Callable[[float], Conditions],
        start: float,
        seed: str,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.context_tokens = 0
        self._model, self._workload, self._conditions = model, workload, conditions
        self._random = random.Random(seed)
        self._now = start
        self._next_arrival = start + self._random.expovariate(workload.requests_per_second)
        self._steps = 0
        self._decoding: list[tuple[int, float, Request]] = []  # A heap by the step that finishes each.

    @property
    def running(self) -> int:
        return len(self._decoding)

    def run_until(self, until: float) -> Usage:
        """Times are Unix seconds. The last step may end a little after `until`."""
        usage = Usage()
        conditions = self._conditions(self._now)
        while self._now < until:
            self._admit_arrivals(conditions)
            if self.waiting or self._decoding:
                self._step(conditions, usage)
            else:
                self._now = min(self._next_arrival, until)
        return usage

    def _admit_arrivals(self, conditions: Conditions) -> None:
        workload = self._workload
        while self._next_arrival <= self._now:
            prompt, output = (
                max(2, round(median * self._random.lognormvariate(0, workload.length_sigma)))
                for median in (workload.median_prompt_tokens, workload.median_output_tokens)
            )
            self.waiting.append(Request(self._next_arrival, prompt, output))
            self._next_arrival += self._random.expovariate(
                workload.requests_per_second * conditions.load_factor
            )

    def _step(self, conditions: Conditions, usage: Usage) -> None:
        model, batch = self._model, len(self._decoding)
        prefill_tokens, attended_pairs, prefilled = self._schedule_prefills(model.step_budget_tokens - batch)
        hbm_bytes = 2 * model.parameters + model.kv_bytes_per_token * (self.context_tokens + prefill_tokens)
        flops = (
            2 * model.parameters * (batch + prefill_tokens) + 4 * model.kv_bytes_per_token * attended_pairs
        )
        gpu_seconds = ((hbm_bytes / _ACHIEVED_BYTES_PER_SECOND) ** 3 + (flops / _ACHIEVED_FLOPS) ** 3) ** (
            1 / 3
        )
        cpu_seconds = _CPU_SECONDS_PER_STEP + _CPU_SECONDS_PER_REQUEST_STEP * batch
        # A thread that sleeps on the GPU pays for a crowded CPU again each time it wakes.
        wait_seconds = 3 * cpu_seconds * conditions.cpu_share_lost / (1 - conditions.cpu_share_lost)
        seconds = gpu_seconds / (1 - conditions.gpu_share_lost) + cpu_seconds + wait_seconds
        self._now += (
            seconds * conditions.unseen_slowdown * (1 + _STEP_NOISE * (2 * self._random.random() - 1))
        )

        usage.hbm_bytes += hbm_bytes
        usage.flops += flops
        usage.gpu_seconds += gpu_seconds
        usage.cpu_seconds += cpu_seconds
        usage.cpu_wait_seconds += wait_seconds
        usage.output_tokens += batch + len(prefilled)
        usage.prefill_tokens += prefill_tokens
        self._steps += 1
        self.context_tokens += batch
        for request in prefilled:
            request.first_token = self._now
            self.context_tokens += request.prompt_tokens + 1
            heapq.heappush(
                self._decoding, (self._steps + request.output_tokens - 1, request.arrival, request)
            )
        while self._decoding and self._decoding[0][0] <= self._steps:
            request = heapq.heappop(self._decoding)[2]
            request.end = self._now
            self.context_tokens -= request.prompt_tokens + request.output_tokens
            usage.finished.append(request)

    def _schedule_prefills(self, budget_tokens: int) -> tuple[int, float, list[Request]]:
        tokens, attended_pairs, done = 0, 0.0, list[Request]()
        while self.waiting and tokens < budget_tokens and self.running + len(done) < self._model.max_batch:
            request = self.waiting[0]
            if not request.prefilled_tokens:
                request.scheduled = self._now
            chunk = min(request.prompt_tokens - request.prefilled_tokens, budget_tokens - tokens)
            attended_pairs += chunk * (request.prefilled_tokens + chunk / 2)
            request.prefilled_tokens += chunk
            tokens += chunk
            if request.prefilled_tokens == request.prompt_tokens:
                done.append(self.waiting.popleft())
        return tokens, attended_pairs, done
