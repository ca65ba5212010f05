"""One engine process, step by step: continuous batching, chunked prefill and preemption by recompute.

Nothing here is shared with the analysis, which has to learn each replica from its spans.
"""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field

from tailgauge.simulator.arrivals import Request, Workload
from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.hardware import Hardware, Model, StepTimer

__all__ = ["Conditions", "Engine", "Model", "Usage", "Workload"]

_STEP_NOISE = 0.04
_QUOTA_PERIOD_SECONDS = 0.1
_MAX_CONTEXT_TOKENS = 65_536


@dataclass(slots=True)
class Usage:
    """Totals of the steps that began in one second, from which counters are derived."""

    hbm_bytes: float = 0.0  # Per GPU, as are the flops.
    flops: float = 0.0
    gpu_seconds: float = 0.0
    link_seconds: float = 0.0
    cpu_seconds: float = 0.0
    cpu_wait_seconds: float = 0.0
    frozen_seconds: float = 0.0
    output_tokens: int = 0
    prefill_tokens: int = 0
    looked_up_tokens: int = 0
    cached_tokens: int = 0
    loaded_tokens: int = 0  # Cached ones again after a preemption.
    preemptions: int = 0
    token_gaps: int = 0
    token_gap_seconds: float = 0.0
    finished: list[Request] = field(default_factory=list)

    # The truth, which no counter may show: time taken, and what the same steps take untroubled.
    step_seconds: float = 0.0
    calm_step_seconds: float = 0.0
    prefill_seconds: float = 0.0
    calm_prefill_seconds: float = 0.0
    answered: list[Request] = field(default_factory=list)


class Engine:
    def __init__(self, model: Model, hardware: Hardware, start_unix_seconds: int, seed: str) -> None:
        self.model = model
        self._hardware = hardware
        self._random = random.Random(f"steps:{seed}")
        self._now = self._last_step_end = float(start_unix_seconds)
        self._calm_timer = StepTimer(model, hardware, CALM)
        self._incoming: deque[Request] = deque()
        self._queue: deque[Request] = deque()
        self._prefilling: Request | None = None
        self._decoding: list[tuple[int, int, Request]] = []  # A heap by last step, then order of admission.
        self._steps = self._admissions = 0
        self._context_tokens = 0  # Of the decoding requests.
        self._held_tokens = 0  # For prefills.

    @property
    def running(self) -> int:
        return len(self._decoding) + (self._prefilling is not None)

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._incoming)

    @property
    def kv_cache_ratio(self) -> float:
        return min(1.0, (self._context_tokens + self._held_tokens) / self.model.kv_capacity_tokens)

    def submit(self, request: Request) -> None:
        """Lengths are cut to what the cache can hold, as a server's context limit does."""
        limit_tokens = min(_MAX_CONTEXT_TOKENS, self.model.kv_capacity_tokens - 1)
        request.prompt_tokens = min(request.prompt_tokens, limit_tokens * 3 // 4)
        request.output_tokens = min(request.output_tokens, limit_tokens - request.prompt_tokens)
        request.cached_tokens = min(request.cached_tokens, request.prompt_tokens - 1)
        self._incoming.append(request)

    def run_until(
        self, until: float, conditions: Conditions, drift: float = 1.0, cold_cpu_seconds: float = 0.0
    ) -> Usage:
        """Times are Unix seconds. The last step may end a little after `until`."""
        usage, incoming, timer = Usage(), self._incoming, self._calm_timer
        if cold_cpu_seconds or conditions != CALM:
            timer = StepTimer(self.model, self._hardware, conditions, cold_cpu_seconds)
        while self._now < until:
            while incoming and incoming[0].arrival <= self._now:
                self._queue.append(incoming.popleft())
            if conditions.gpu_lost or (conditions.stalled and self._decoding):
                self._now = until
            elif self._decoding or self._queue or self._prefilling:
                self._step(timer, conditions.cpu_frozen_share, drift, usage)
            else:
                self._now = incoming[0].arrival if incoming else until
        return usage

    def _step(self, timer: StepTimer, frozen_share: float, drift: float, usage: Usage) -> None:
        decoding = self._decoding
        while self._context_tokens + self._held_tokens + len(decoding) > self.model.kv_capacity_tokens:
            self._preempt(usage)
        batch = len(decoding)
        prefill_tokens, attended_pairs, loaded_tokens, prefilled = (
            self._schedule_prefills(usage) if self._queue or self._prefilling else (0, 0.0, 0, None)
        )
        work = (batch, self._context_tokens, prefill_tokens, attended_pairs, loaded_tokens)
        hbm_bytes, flops, gpu_seconds, link_seconds, cpu_seconds, wait_seconds, seconds = timer.cost(*work)
        calm_seconds = seconds if timer is self._calm_timer else self._calm_timer.cost(*work)[-1]
        noise = drift * (1 + _STEP_NOISE * (2 * self._random.random() - 1))
        seconds *= noise
        if frozen_share:
            # Launched kernels go on, but their tokens are not handed out before the next period.
            left_seconds = -(self._now + seconds) % _QUOTA_PERIOD_SECONDS
            if left_seconds < frozen_share * _QUOTA_PERIOD_SECONDS:
                seconds += left_seconds
                usage.frozen_seconds += left_seconds
        now = self._now = self._now + seconds

        usage.hbm_bytes += hbm_bytes
        usage.flops += flops
        usage.gpu_seconds += gpu_seconds * drift
        usage.link_seconds += link_seconds
        usage.cpu_seconds += cpu_seconds
        usage.cpu_wait_seconds += wait_seconds
        usage.output_tokens += batch
        usage.token_gaps += batch
        usage.token_gap_seconds += batch * (now - self._last_step_end)
        usage.step_seconds += seconds
        usage.calm_step_seconds += calm_seconds * noise
        self._last_step_end = now
        self._steps += 1
        self._context_tokens += batch
        if prefill_tokens:
            usage.prefill_tokens += prefill_tokens
            usage.loaded_tokens += loaded_tokens
            usage.prefill_seconds += seconds
            usage.calm_prefill_seconds += calm_seconds * noise
            for request in prefilled or ():
                self._start_decoding(request, usage)
        while decoding and decoding[0][0] <= self._steps:
            request = heapq.heappop(decoding)[2]
            request.end = now
            self._context_tokens -= request.prompt_tokens + request.output_tokens
            usage.finished.append(request)

    def _schedule_prefills(self, usage: Usage) -> tuple[int, float, int, list[Request]]:
        budget_tokens = self.model.step_budget_tokens - len(self._decoding)
        tokens, attended_pairs, loaded_tokens, done = 0, 0.0, 0, list[Request]()
        while tokens < budget_tokens:
            request = self._prefilling
            if request is None:
                if (request := self._admit(len(done), usage)) is None:
                    break
                loaded_tokens += request.cached_tokens
            left_tokens = request.prompt_tokens + request.generated_tokens - request.prefilled_tokens
            chunk = min(left_tokens, budget_tokens - tokens)
            attended_pairs += chunk * (request.prefilled_tokens + chunk / 2)
            request.prefilled_tokens += chunk
            tokens += chunk
            self._prefilling = request if chunk < left_tokens else None
            if chunk == left_tokens:
                done.append(request)
        return tokens, attended_pairs, loaded_tokens, done

    def _admit(self, prefilled_in_step: int, usage: Usage) -> Request | None:
        batch = len(self._decoding) + prefilled_in_step
        if not self._queue or batch >= self.model.max_batch:
            return None
        request = self._queue[0]
        needed_tokens = request.prompt_tokens + request.generated_tokens
        if self._context_tokens + self._held_tokens + batch + needed_tokens >= self.model.kv_capacity_tokens:
            return None
        self._held_tokens += needed_tokens
        request.prefilled_tokens = request.cached_tokens
        if math.isnan(request.scheduled):
            request.scheduled = self._now
            usage.looked_up_tokens += request.prompt_tokens
            usage.cached_tokens += request.cached_tokens
        return self._queue.popleft()

    def _start_decoding(self, request: Request, usage: Usage) -> None:
        if request.generated_tokens:
            usage.token_gaps += 1
            usage.token_gap_seconds += self._now - request.preempted
        else:
            request.first_token = self._now
            usage.answered.append(request)
        usage.output_tokens += 1
        request.generated_tokens += 1
        self._held_tokens -= request.prefilled_tokens
        self._context_tokens += request.prefilled_tokens + 1
        self._admissions += 1
        last_step = self._steps + request.output_tokens - request.generated_tokens
        heapq.heappush(self._decoding, (last_step, self._admissions, request))

    def _preempt(self, usage: Usage) -> None:
        """The newest request gives up its cache, and will compute its prompt and its output again."""
        entry = max(self._decoding, key=lambda entry: entry[1])
        self._decoding.remove(entry)
        heapq.heapify(self._decoding)
        last_step, _, request = entry
        request.generated_tokens = request.output_tokens - (last_step - self._steps)
        request.preempted = self._last_step_end
        self._context_tokens -= request.prompt_tokens + request.generated_tokens
        self._queue.appendleft(request)
        usage.preemptions += 1
