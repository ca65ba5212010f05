"""Simulates one engine process step by step.

The engine batches continuously, prefills in chunks, and preempts by recomputing, as vLLM does.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from tailgauge.simulator.arrivals import SimulatedRequest
from tailgauge.simulator.conditions import HEALTHY, Conditions
from tailgauge.simulator.hardware import ModelSpec, StepCostModel
from tailgauge.simulator.micro_bursts import BusyPeriod, compute_cpu_delay_seconds, compute_gpu_delay_seconds
from tailgauge.simulator.noise import list_step_factors
from tailgauge.simulator.spec import NodeSpec

_STEP_NOISE_RATIO = 0.04  # Without `NodeSpec.noise`, each step is longer or shorter by up to this much.
_CPU_QUOTA_PERIOD_SECONDS = 0.1  # Linux's default for a cgroup.
_MAX_CONTEXT_TOKENS = 65_536
_ACCEPTANCE_SIGMA = 0.06  # Some texts are easier to draft than others.
_MAX_ACCEPTANCE_RATIO = 0.98
_BURST_LOOKAHEAD_SECONDS = 2  # A second's last step can run this far into the time after it.

# Token gaps that end together: when, their length in seconds, their number, and the tokens that end them.
# This and the next are plain tuples for speed, since every step makes one.
StepGaps = tuple[float, float, int, int]
_StepWorkFields = tuple[int, int, int, float, int]


@dataclass(slots=True)
class StepTotals:
    """Sums over the steps that began in one second. The node's counters are derived from them.

    A step that a micro-burst holds up counts when it ends, as it does in real counters.
    """

    hbm_bytes: float = 0.0  # Of each GPU, as are the flops.
    flops: float = 0.0
    gpu_seconds: float = 0.0
    link_seconds: float = 0.0
    cpu_seconds: float = 0.0
    cpu_wait_seconds: float = 0.0
    frozen_seconds: float = 0.0  # Spent waiting for the cgroup's next period.
    cpu_burst_seconds: float = 0.0  # Spent waiting for micro-bursts of another process.
    gpu_burst_seconds: float = 0.0
    output_tokens: int = 0
    prefill_tokens: int = 0
    looked_up_tokens: int = 0  # Prompt tokens that were looked up in the prefix cache.
    cached_tokens: int = 0  # Those of them that were there.
    loaded_tokens: int = 0  # Cached tokens that were loaded, which happens again after a preemption.
    preemptions: int = 0
    steps: int = 0  # Only those that gave a token, as vLLM counts them.
    token_gaps: int = 0  # One for each step and request, however many tokens the step gave it.
    gap_tokens: int = 0
    token_gap_seconds: float = 0.0
    step_gaps: list[StepGaps] = field(default_factory=list)
    idle_periods: list[BusyPeriod] = field(default_factory=list)  # When it had no step to run, or could not.
    got_first_token: list[SimulatedRequest] = field(default_factory=list)
    finished: list[SimulatedRequest] = field(default_factory=list)
    rejections: int = 0  # The node counts these, since they never reach a step.

    # The truth, for scoring a diagnosis. No counter may be derived from these.
    step_seconds: float = 0.0
    healthy_step_seconds: float = 0.0  # What the same steps would have taken without any fault.
    prefill_seconds: float = 0.0  # The same two, for the steps that held a prefill.
    healthy_prefill_seconds: float = 0.0
    slowed_steps: list[_StepWorkFields] = field(default_factory=list)


def add_totals(all_totals: Sequence[StepTotals]) -> StepTotals:
    """Returns the totals of several engines or seconds together."""
    if len(all_totals) == 1:
        return all_totals[0]
    combined = StepTotals()
    for name in (totals_field.name for totals_field in fields(StepTotals)):
        setattr(
            combined, name, sum((getattr(totals, name) for totals in all_totals), getattr(combined, name))
        )
    return combined


class _ScheduledPrefills(NamedTuple):
    """The prefill work of one step. See `StepWork` for the counts."""

    tokens: int
    attended_pairs: float
    loaded_tokens: int
    completed: list[SimulatedRequest]  # The requests whose prefill ends with this step.


_NO_PREFILLS = _ScheduledPrefills(0, 0.0, 0, [])


class SimulatedEngine:
    """Serves submitted requests on a simulated clock, which counts Unix seconds."""

    def __init__(self, spec: NodeSpec, model: ModelSpec, start_unix_seconds: int, seed: str) -> None:
        self.model = model
        self._hardware = spec.hardware
        self._keeps_request_gaps = spec.token_gaps == "tap"
        self._rng = random.Random(f"steps:{seed}")
        self._draft_rng = random.Random(f"drafts:{seed}")
        self._step_factors = list_step_factors(spec.noise.step_sigma) if spec.noise else ()
        self._healthy_costs = StepCostModel(model, spec.hardware, HEALTHY)
        self._next_totals = StepTotals()
        self._cpu_bursts: list[BusyPeriod] = []  # Those around the current second.
        self._gpu_bursts: list[BusyPeriod] = []
        self._now = float(start_unix_seconds)
        self._last_step_end = self._now
        self._step_count = 0
        self._admission_count = 0

        # A request moves through these four in order, and goes back to the queue if it is preempted.
        self._incoming: deque[SimulatedRequest] = deque()  # Submitted, but the clock has not reached them.
        self._queue: deque[SimulatedRequest] = deque()
        self._prefilling: SimulatedRequest | None = None
        # A heap of each request's last step, its number in the order of admission, and the request.
        self._decoding: list[tuple[int, int, SimulatedRequest]] = []

        # The KV cache in use: by decoding requests, and reserved for prefills.
        self._context_tokens = 0
        self._reserved_tokens = 0

    @property
    def running(self) -> int:
        """The number of requests that are being prefilled or decoded."""
        return len(self._decoding) + (self._prefilling is not None)

    @property
    def waiting(self) -> int:
        """The number of requests that are not running yet."""
        return len(self._queue) + len(self._incoming)

    @property
    def kv_cache_ratio(self) -> float:
        return min(1.0, (self._context_tokens + self._reserved_tokens) / self.model.kv_capacity_tokens)

    def submit(self, request: SimulatedRequest) -> None:
        """Accepts a request, cutting its lengths to what the cache can hold, as a context limit does."""
        limit_tokens = min(_MAX_CONTEXT_TOKENS, self.model.kv_capacity_tokens - 1)
        request.prompt_tokens = min(request.prompt_tokens, limit_tokens * 3 // 4)
        request.output_tokens = min(request.output_tokens, limit_tokens - request.prompt_tokens)
        request.cached_tokens = min(request.cached_tokens, request.prompt_tokens - 1)
        if self.model.draft_tokens:
            acceptance_ratio = self._draft_rng.gauss(self.model.acceptance_ratio, _ACCEPTANCE_SIGMA)
            request.acceptance_ratio = min(acceptance_ratio, _MAX_ACCEPTANCE_RATIO)
        self._incoming.append(request)

    def run_until(
        self, until: float, conditions: Conditions, drift: float = 1.0, cold_cpu_seconds: float = 0.0
    ) -> StepTotals:
        """Runs steps until the clock reaches `until`, and returns their totals.

        The last step may end a little later. `drift` multiplies the length of every step, and
        `cold_cpu_seconds` is added to each step's CPU time.
        """
        totals = self._next_totals
        self._next_totals = StepTotals()
        incoming = self._incoming
        costs = self._healthy_costs
        if cold_cpu_seconds or conditions is not HEALTHY:
            changed_costs = StepCostModel(self.model, self._hardware, conditions, cold_cpu_seconds)
            if not changed_costs.costs_the_same_as(costs):
                costs = changed_costs
        burst_range = (self._now, until + _BURST_LOOKAHEAD_SECONDS)
        self._cpu_bursts = conditions.cpu_bursts.list_periods(*burst_range) if conditions.cpu_bursts else []
        self._gpu_bursts = conditions.gpu_bursts.list_periods(*burst_range) if conditions.gpu_bursts else []
        while self._now < until:
            while incoming and incoming[0].arrived_at <= self._now:
                self._queue.append(incoming.popleft())
            if conditions.gpu_lost or (conditions.stalled and self._decoding):
                totals.idle_periods.append(BusyPeriod(self._now, until))
                self._now = until
            elif self._decoding or self._queue or self._prefilling:
                self._run_step(costs, conditions, drift, until, totals)
            else:
                idle_until = incoming[0].arrived_at if incoming else until
                totals.idle_periods.append(BusyPeriod(self._now, idle_until))
                self._now = idle_until
        return totals

    def _run_step(
        self, costs: StepCostModel, conditions: Conditions, drift: float, until: float, totals: StepTotals
    ) -> None:
        """Decodes for each running request, and prefills with what is left of the step's budget."""
        decoding = self._decoding
        while self._context_tokens + self._reserved_tokens + len(decoding) > self.model.kv_capacity_tokens:
            self._preempt_newest(totals)
        batch = len(decoding)
        prefills = self._schedule_prefills(totals) if self._queue or self._prefilling else _NO_PREFILLS

        work = (batch, self._context_tokens, prefills.tokens, prefills.attended_pairs, prefills.loaded_tokens)
        cost = costs.compute_cost(*work)
        hbm_bytes, flops, gpu_seconds, link_seconds, cpu_seconds, wait_seconds, seconds = cost
        healthy_seconds = seconds
        if costs is not self._healthy_costs:
            healthy_seconds = self._healthy_costs.compute_cost(*work)[-1]
            totals.slowed_steps.append(work)
        if step_factors := self._step_factors:
            noise_factor = drift * step_factors[int(self._rng.random() * len(step_factors))]
        else:
            noise_factor = drift * (1 + _STEP_NOISE_RATIO * (2 * self._rng.random() - 1))
        seconds *= noise_factor
        healthy_seconds *= noise_factor
        if conditions.cpu_frozen_share:
            # Kernels that were launched go on, but their tokens are not sent before the next period.
            seconds_to_next_period = -(self._now + seconds) % _CPU_QUOTA_PERIOD_SECONDS
            if seconds_to_next_period < conditions.cpu_frozen_share * _CPU_QUOTA_PERIOD_SECONDS:
                seconds += seconds_to_next_period
                totals.frozen_seconds += seconds_to_next_period
        if self._cpu_bursts or self._gpu_bursts:
            delay_seconds, totals = self._wait_for_bursts(conditions, seconds, until, totals)
            seconds += delay_seconds
        self._now += seconds

        totals.hbm_bytes += hbm_bytes
        totals.flops += flops
        totals.gpu_seconds += gpu_seconds * drift
        totals.link_seconds += link_seconds
        totals.cpu_seconds += cpu_seconds * drift
        totals.cpu_wait_seconds += wait_seconds
        totals.step_seconds += seconds
        totals.healthy_step_seconds += healthy_seconds
        self._step_count += 1
        totals.steps += bool(batch or prefills.completed)
        if batch:
            tokens = batch + self._accept_drafts(conditions) if self.model.draft_tokens else batch
            gap_seconds = self._now - self._last_step_end
            totals.output_tokens += tokens
            totals.gap_tokens += tokens
            totals.token_gaps += batch
            totals.token_gap_seconds += batch * gap_seconds
            totals.step_gaps.append((self._now, gap_seconds, batch, tokens))
            self._context_tokens += tokens
            if self._keeps_request_gaps:
                for _, _, request in decoding:
                    request.gaps_seconds.append(gap_seconds)
        self._last_step_end = self._now

        if prefills.tokens:
            totals.prefill_tokens += prefills.tokens
            totals.loaded_tokens += prefills.loaded_tokens
            totals.prefill_seconds += seconds
            totals.healthy_prefill_seconds += healthy_seconds
            for request in prefills.completed:
                self._start_decoding(request, totals)
        while decoding and decoding[0][0] <= self._step_count:
            _, _, request = heapq.heappop(decoding)
            request.ended_at = self._now
            self._context_tokens -= request.prompt_tokens + request.output_tokens
            totals.finished.append(request)

    def _wait_for_bursts(
        self, conditions: Conditions, step_seconds: float, until: float, totals: StepTotals
    ) -> tuple[float, StepTotals]:
        """Returns how long micro-bursts delay the step that starts now, and the totals that it counts in."""
        start = self._now
        share_lost = conditions.gpu_bursts.intensity if conditions.gpu_bursts else 0.0
        gpu_seconds = compute_gpu_delay_seconds(self._gpu_bursts, share_lost, start, start + step_seconds)
        cpu_seconds = compute_cpu_delay_seconds(self._cpu_bursts, start, start + step_seconds + gpu_seconds)
        delay_seconds = gpu_seconds + cpu_seconds
        if delay_seconds and start + step_seconds + delay_seconds > until:
            totals = self._next_totals
        totals.gpu_burst_seconds += gpu_seconds
        totals.cpu_burst_seconds += cpu_seconds
        return delay_seconds, totals

    def _accept_drafts(self, conditions: Conditions) -> int:
        """Returns how many draft tokens this step accepts. Each saves its request a step."""
        accepted_tokens = 0
        for position, (last_step, admission, request) in enumerate(self._decoding):
            chance = request.acceptance_ratio * conditions.acceptance_factor
            # The run of accepted tokens has a geometric distribution.
            run_tokens = int(math.log(1 - self._draft_rng.random(), chance))
            tokens = min(run_tokens, self.model.draft_tokens, max(last_step - self._step_count, 0))
            self._decoding[position] = (last_step - tokens, admission, request)
            accepted_tokens += tokens
        heapq.heapify(self._decoding)
        return accepted_tokens

    def _schedule_prefills(self, totals: StepTotals) -> _ScheduledPrefills:
        """Fills the step's token budget with prompts from the queue. The last may get only a chunk."""
        budget_tokens = self.model.step_budget_tokens - len(self._decoding)
        tokens = 0
        attended_pairs = 0.0
        loaded_tokens = 0
        completed: list[SimulatedRequest] = []
        while tokens < budget_tokens:
            request = self._prefilling
            if request is None:
                request = self._admit_next(len(completed), totals)
                if request is None:
                    break
                loaded_tokens += request.cached_tokens
            left_tokens = request.prompt_tokens + request.generated_tokens - request.prefilled_tokens
            chunk_tokens = min(left_tokens, budget_tokens - tokens)
            attended_pairs += chunk_tokens * (request.prefilled_tokens + chunk_tokens / 2)
            request.prefilled_tokens += chunk_tokens
            tokens += chunk_tokens
            self._prefilling = request if chunk_tokens < left_tokens else None
            if chunk_tokens == left_tokens:
                completed.append(request)
        return _ScheduledPrefills(tokens, attended_pairs, loaded_tokens, completed)

    def _admit_next(self, prefilled_in_step: int, totals: StepTotals) -> SimulatedRequest | None:
        """Takes the first request off the queue, or returns None if the batch or the cache is full."""
        batch = len(self._decoding) + prefilled_in_step
        if not self._queue or batch >= self.model.max_batch:
            return None
        request = self._queue[0]
        needed_tokens = request.prompt_tokens + request.generated_tokens
        used_tokens = self._context_tokens + self._reserved_tokens + batch
        if used_tokens + needed_tokens >= self.model.kv_capacity_tokens:
            return None
        self._reserved_tokens += needed_tokens
        request.prefilled_tokens = request.cached_tokens
        if math.isnan(request.scheduled_at):
            request.scheduled_at = self._now
            totals.looked_up_tokens += request.prompt_tokens
            totals.cached_tokens += request.cached_tokens
        return self._queue.popleft()

    def _start_decoding(self, request: SimulatedRequest, totals: StepTotals) -> None:
        """Emits the token that ends a prefill, and adds the request to the batch."""
        was_preempted = request.generated_tokens > 0
        if was_preempted:
            gap_seconds = self._now - request.preempted_at
            totals.token_gaps += 1
            totals.gap_tokens += 1
            totals.token_gap_seconds += gap_seconds
            totals.step_gaps.append((self._now, gap_seconds, 1, 1))
            if self._keeps_request_gaps:
                request.gaps_seconds.append(gap_seconds)
        else:
            request.first_token_at = self._now
            totals.got_first_token.append(request)
        totals.output_tokens += 1
        request.generated_tokens += 1
        self._reserved_tokens -= request.prefilled_tokens
        self._context_tokens += request.prefilled_tokens + 1
        self._admission_count += 1
        last_step = self._step_count + request.output_tokens - request.generated_tokens
        heapq.heappush(self._decoding, (last_step, self._admission_count, request))

    def _preempt_newest(self, totals: StepTotals) -> None:
        """Frees the newest request's cache. It will have to prefill its prompt and its output again."""
        newest = max(self._decoding, key=lambda entry: entry[1])
        self._decoding.remove(newest)
        heapq.heapify(self._decoding)
        last_step, _, request = newest
        request.generated_tokens = request.output_tokens - (last_step - self._step_count)
        request.preempted_at = self._last_step_end
        self._context_tokens -= request.prompt_tokens + request.generated_tokens
        self._queue.appendleft(request)
        totals.preemptions += 1
