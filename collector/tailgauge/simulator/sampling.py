"""From true values to the readings that arrive: noise, slow counters, drops and holes."""

import random
import statistics
from collections.abc import Iterable, Iterator

from tailgauge.simulator.gpu_counters import Row
from tailgauge.simulator.spec import NodeSpec
from tailgauge_agent.protocol import AMOUNTS, METRICS, Reading

_NOISE = 0.02
_HOLE_SECONDS = (5, 30)
_EXACT = AMOUNTS | {
    *("sm_clock_mhz", "clock_event_reasons", "temperature_celsius", "gpu_available", "xid_code"),
    *("gpu_memory_bytes", "clock_offset_seconds"),
}
_MAXIMUM = {name: metric.maximum for name, metric in METRICS.items()}


class Sampler:
    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._random = random.Random(f"sampling:{seed}")
        self._hole_ends = 0
        self._gathered: dict[str, dict[str, list[float]]] = {}

    def read(self, unix_second: int, rows: Iterable[Row]) -> Iterator[Reading]:
        spec, draw = self._spec, self._random
        if unix_second > self._hole_ends and draw.random() < spec.holes_per_hour / 3600:
            self._hole_ends = unix_second + draw.randint(*_HOLE_SECONDS)
        for scope, source_id, labels, true_values in rows:
            values = self._noisy(true_values) if scope != "engine" else true_values
            seconds = spec.gpu_interval_seconds if scope == "gpu" else 1
            if seconds > 1:
                gathered = self._gathered.setdefault(source_id, {})
                for name, value in values.items():
                    gathered.setdefault(name, []).append(value)
                if unix_second % seconds:
                    continue
                values = {name: _over_interval(name, seen) for name, seen in gathered.items()}
                gathered.clear()
            if unix_second >= self._hole_ends and draw.random() >= spec.dropped_sample_ratio:
                simulated = labels | {"simulated": "true"}
                yield Reading(scope, source_id, simulated, unix_second * 1000, seconds * 1000, values)

    def _noisy(self, values: dict[str, float]) -> dict[str, float]:
        gauss = self._random.gauss
        return {
            name: round(min(value * gauss(1, _NOISE), _MAXIMUM[name]), 6)
            if value and name not in _EXACT
            else value
            for name, value in values.items()
        }


def _over_interval(name: str, values: list[float]) -> float:
    if name in AMOUNTS:
        return sum(values)
    if name == "gpu_available":
        return min(values)
    if name in ("clock_event_reasons", "xid_code"):
        return max(values)
    return round(statistics.fmean(values), 6)
