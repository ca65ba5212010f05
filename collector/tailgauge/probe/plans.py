"""What one level is to send, and when."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tailgauge.model.certificates import Load


class Arrival(NamedTuple):
    pause_seconds: float  # Since the one before.
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Plan:
    load: Load
    requests: int
    most_seconds: float  # After this, no further request is measured.
    warmup: int | None = None
    trace: Sequence[Arrival] = ()
    spares: int = 0  # Each stands in for a reply of one chunk, which has no TPOT for a verdict to count.

    @property
    def most_fillers(self) -> int:
        """Unmeasured requests hold the load until the last measured one ends. This bounds them."""
        return max(self.requests, 3 * (self.load.concurrency or 0))

    def warmup_requests(self, e2e_seconds: float) -> int:
        if self.warmup is not None:
            return self.warmup
        if self.load.concurrency:
            return self.load.concurrency
        return min(math.ceil(self.load.amount * min(e2e_seconds, self.most_seconds / 2)), self.requests)

    def arrivals(self, warmup: int) -> Iterator[Arrival]:
        """Endless, and the same in every run. Those after the first `warmup` are measured."""
        rate = self.load.amount
        if self.trace:
            scale = len(self.trace) / rate / sum(one.pause_seconds for one in self.trace)
            for place in itertools.count(-warmup):
                one = self.trace[place % len(self.trace)]
                yield one._replace(pause_seconds=one.pause_seconds * scale)
        draw = random.Random(0).expovariate
        for count in itertools.chain([warmup], itertools.repeat(self.requests)):
            # Poisson, given their number: left to chance, 100 arrivals would miss the rate by 10%.
            pauses = [draw(1) for _ in range(count)]
            scale = count / rate / (sum(pauses) or 1)
            for pause in pauses:
                yield Arrival(pause * scale, self.load.prompt_tokens or 1, self.load.output_tokens or 1)
