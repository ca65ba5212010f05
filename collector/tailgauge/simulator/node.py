"""A simulated node: runs its replica second by second, and gives what an agent would send."""

import math
import random
from collections import deque
from collections.abc import Callable
from typing import Any

from tailgauge.simulator.arrivals import Arrivals, Request
from tailgauge.simulator.counters import Counters
from tailgauge.simulator.engine import Engine, Usage
from tailgauge.simulator.gpu_counters import Row
from tailgauge.simulator.sampling import Sampler
from tailgauge.simulator.spans import SpanWriter
from tailgauge.simulator.spec import NodeSpec, Restart
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export

__all__ = ["Node", "NodeSpec", "Restart"]

_INTERVAL_MS = 1000
_DRIFT_PERIODS_SECONDS = ((200, 500), (900, 3000))


class Node:
    def __init__(
        self,
        spec: NodeSpec,
        start_unix_seconds: int,
        seed: int = 0,
        observe: Callable[[int, Usage], None] | None = None,
    ) -> None:
        """`observe` is told the truth about each second, by its start."""
        self._spec, self._second, self._observe = spec, start_unix_seconds, observe
        # Each part draws from its own generator, so a decoy or a lost sample changes no request.
        self._seed = key = f"{spec.node}:{start_unix_seconds}:{seed}"
        self._arrivals = Arrivals(spec.workload, spec.aborted_ratio, key)
        self._engine = Engine(spec.model, spec.hardware, start_unix_seconds, key)
        self._spans, self._counters = SpanWriter(spec, key), Counters(spec, key)
        self._sampler = Sampler(spec, key)
        self._config = spec.config
        self._coming = deque(sorted(spec.restarts, key=lambda restart: restart.at_unix_seconds))
        self._restart = Restart(start_unix_seconds, down_seconds=0)
        draw = random.Random(f"drift:{key}")
        self._waves = [(draw.uniform(*periods), draw.random()) for periods in _DRIFT_PERIODS_SECONDS]

    def advance(self, until_unix_seconds: int) -> tuple[Export, dict[str, Any]]:
        """The spans and the batch of samples since the last call."""
        export = Export()
        scope = self._spans.open(export, self._engine.model)
        readings: list[protocol.Reading] = []
        while self._second < until_unix_seconds:
            while self._coming and self._coming[0].at_unix_seconds <= self._second:
                self._replace_engine(self._coming.popleft())
                scope = self._spans.open(export, self._engine.model)
            for request in self._run_second(readings):
                self._spans.write(scope, request)
        batch = protocol.build_batch(self._spec.node, _INTERVAL_MS, readings)
        # The replica's first GPU leads, even if its first sample was late or lost.
        batch["series"].sort(key=lambda series: float(series["labels"].get("index", math.inf)))
        return export, batch

    def _replace_engine(self, restart: Restart) -> None:
        self._restart, self._config = restart, restart.config or self._config
        self._engine = Engine(
            restart.model or self._engine.model,
            self._spec.hardware,
            max(self._second, restart.at_unix_seconds + restart.down_seconds),
            f"{self._seed}:{self._second}",
        )

    def _run_second(self, readings: list[protocol.Reading]) -> list[Request]:
        """Adds the second's readings, and returns the requests that ended in it."""
        start, engine, restart = self._second, self._engine, self._restart
        self._second = end = start + 1
        conditions = self._spec.conditions(start)
        arrived = self._arrivals.during(start, conditions)
        usage, ended, rows = Usage(), list[Request](), list[Row]()
        # While the engine is down, a router sends its requests elsewhere.
        if start >= restart.at_unix_seconds + restart.down_seconds:
            for request in arrived:
                if request.rejected:
                    ended.append(request)
                else:
                    engine.submit(request)
            usage = engine.run_until(end, conditions, self._drift(start), restart.cold_cpu_seconds_at(start))
            restarts = len(self._spec.restarts) - len(self._coming)
            rows += self._counters.engine(engine, restarts, self._config, usage, conditions)
        rows += self._counters.machine(end, engine.model, usage, conditions)
        readings += self._sampler.read(end, rows)
        if self._observe:
            self._observe(start, usage)
        return ended + usage.finished

    def _drift(self, unix_second: int) -> float:
        swing = sum(math.sin(math.tau * (unix_second / period + phase)) for period, phase in self._waves)
        return 1 + self._spec.drift_ratio * swing / len(self._waves)
