"""The requests that reach a replica: a Poisson stream, or a real trace replayed."""

import bisect
import itertools
import math
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.traces import ArrivalTrace
from tailgauge_agent.errors import TailgaugeError

_CACHED_SHARE_OF_A_HIT = (0.8, 0.98)

_Arrival = tuple[float, float, float]  # Seconds since the one before, prompt tokens, output tokens.


@dataclass(frozen=True)
class Workload:
    requests_per_second: float
    median_prompt_tokens: int
    median_output_tokens: int
    length_sigma: float = 0.5  # Lengths are log-normal.
    prefix_hit_ratio: float = 0.0  # Of prompt tokens; at most 0.89.
    trace: ArrivalTrace | None = None  # Gives times and lengths, with its clock scaled to the rate.
    trace_offset_seconds: float = 0.0

    @classmethod
    def replaying(
        cls, trace: ArrivalTrace, rate_scale: float = 1.0, offset_seconds: float = 0.0
    ) -> "Workload":
        if not 0 < rate_scale < math.inf:
            raise TailgaugeError(f"a trace's rate scale must be a number above 0, not {rate_scale}")
        return cls(
            trace.requests_per_second * rate_scale,
            statistics.median_low(trace.prompt_tokens),
            statistics.median_low(trace.output_tokens),
            trace=trace,
            trace_offset_seconds=offset_seconds,
        )


@dataclass(slots=True, eq=False)
class Request:
    arrival: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    aborted: bool = False
    rejected: bool = False
    prefilled_tokens: int = 0
    generated_tokens: int = 0  # As of its last prefill or preemption.
    scheduled: float = math.nan
    first_token: float = math.nan
    preempted: float = math.nan
    end: float = math.nan


class Arrivals:
    def __init__(self, workload: Workload, aborted_ratio: float, seed: str) -> None:
        self._workload, self._aborted_ratio = workload, aborted_ratio
        self._random = random.Random(f"arrivals:{seed}")
        self._stream = self._replayed(workload.trace) if workload.trace else self._poisson()
        self._due_seconds, self._prompt, self._output = next(self._stream)

    def during(self, unix_second: int, conditions: Conditions) -> list[Request]:
        """A burst runs the stream's clock faster, so a trace keeps its shape."""
        requests = []
        while self._due_seconds < conditions.load_factor:
            arrival = unix_second + self._due_seconds / conditions.load_factor
            requests.append(self._request(arrival, conditions))
            gap_seconds, self._prompt, self._output = next(self._stream)
            self._due_seconds += gap_seconds
        self._due_seconds -= conditions.load_factor
        return requests

    def _request(self, arrival: float, conditions: Conditions) -> Request:
        draw = self._random
        aborted = draw.random() < self._aborted_ratio
        hit_chance = self._workload.prefix_hit_ratio / statistics.fmean(_CACHED_SHARE_OF_A_HIT)
        hit = draw.random() < hit_chance * (1 - conditions.cache_miss_ratio)
        # Every draw is made every time, so that a trouble does not change the requests after it.
        cached_share, read_share = draw.uniform(*_CACHED_SHARE_OF_A_HIT), draw.random()
        prompt = max(2, round(self._prompt * conditions.prompt_factor))
        output = max(2, round(self._output * conditions.output_factor * (read_share if aborted else 1)))
        rejected = draw.random() < conditions.rejected_ratio
        return Request(arrival, prompt, output, int(prompt * cached_share) if hit else 0, aborted, rejected)

    def _poisson(self) -> Iterator[_Arrival]:
        workload, draw = self._workload, self._random
        while True:
            yield (
                draw.expovariate(workload.requests_per_second),
                workload.median_prompt_tokens * draw.lognormvariate(0, workload.length_sigma),
                workload.median_output_tokens * draw.lognormvariate(0, workload.length_sigma),
            )

    def _replayed(self, trace: ArrivalTrace) -> Iterator[_Arrival]:
        stretch = trace.requests_per_second / self._workload.requests_per_second
        last_seconds = self._workload.trace_offset_seconds % trace.seconds
        for position in itertools.count(bisect.bisect_left(trace.arrival_seconds, last_seconds)):
            lap, row = divmod(position, len(trace.arrival_seconds))
            seconds = lap * trace.seconds + trace.arrival_seconds[row]
            yield (seconds - last_seconds) * stretch, trace.prompt_tokens[row], trace.output_tokens[row]
            last_seconds = seconds
