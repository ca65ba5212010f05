"""Turns true readings into those that an agent would send: noisy, sometimes coarse, and sometimes missing."""

import random
import statistics
from collections.abc import Iterable, Iterator

from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.telemetry.readings import TrueReading
from tailgauge_agent.shared.protocol import INCREMENT_METRICS, LATENCY_SCOPE, METRICS, Reading

_NOISE_RATIO = 0.02  # The standard deviation of a reading, relative to its true value.
_HOLE_SECONDS_RANGE = (5, 30)
_DECIMALS = 6
_METRICS_WITHOUT_NOISE = INCREMENT_METRICS | {
    "sm_clock_mhz",
    "clock_event_reasons",
    "temperature_celsius",
    "gpu_available",
    "gpu_sampler_up",
    "xid_code",
    "gpu_memory_bytes",
    "clock_offset_seconds",
}
_MAXIMUM_BY_METRIC = {name: metric.maximum for name, metric in METRICS.items()}


class NoisySampler:
    """Applies the flaws of a node's telemetry to its readings."""

    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._rng = random.Random(f"sampling:{seed}")
        self._hole_end_unix_seconds = 0
        # For a series that is read less than once a second: each metric's values since its last reading.
        self._pending_by_series: dict[str, dict[str, list[float]]] = {}

    def read(self, unix_second: int, true_readings: Iterable[TrueReading]) -> Iterator[Reading]:
        """Yields what is sent for the second that ends at `unix_second`, labeled as simulated."""
        spec = self._spec
        if unix_second > self._hole_end_unix_seconds and self._rng.random() < spec.holes_per_hour / 3600:
            self._hole_end_unix_seconds = unix_second + self._rng.randint(*_HOLE_SECONDS_RANGE)
        is_in_hole = unix_second < self._hole_end_unix_seconds

        for scope, series_id, labels, true_values, seconds in true_readings:
            labels = labels | {"simulated": "true"}
            if (
                scope == LATENCY_SCOPE
            ):  # The agent carries a histogram's counts over any scrapes that it misses.
                yield Reading(scope, series_id, labels, unix_second * 1000, seconds * 1000, true_values)
                continue
            values = true_values if scope == "engine" else add_noise(true_values, self._rng)
            interval_seconds = spec.gpu_interval_seconds if scope == "gpu" else 1
            if interval_seconds > 1:
                pending = self._pending_by_series.setdefault(series_id, {})
                for name, value in values.items():
                    pending.setdefault(name, []).append(value)
                if unix_second % interval_seconds:
                    continue
                values = {name: aggregate(name, history) for name, history in pending.items()}
                pending.clear()
            if not is_in_hole and self._rng.random() >= spec.dropped_sample_ratio:
                yield Reading(scope, series_id, labels, unix_second * 1000, interval_seconds * 1000, values)


def add_noise(true_values: dict[str, float], rng: random.Random) -> dict[str, float]:
    """Returns the values as a counter would give them, each a little off."""
    values = dict(true_values)
    for name, value in true_values.items():
        if value and name not in _METRICS_WITHOUT_NOISE:
            noisy_value = value * rng.gauss(1, _NOISE_RATIO)
            values[name] = round(min(noisy_value, _MAXIMUM_BY_METRIC[name]), _DECIMALS)
    return values


def aggregate(metric_name: str, values: list[float]) -> float:
    """Combines a metric's values of single seconds into one reading for their whole interval."""
    if metric_name in INCREMENT_METRICS:
        return sum(values)
    if metric_name == "gpu_available":
        return min(values)
    if metric_name in ("clock_event_reasons", "xid_code"):
        return max(values)
    return round(statistics.fmean(values), _DECIMALS)
