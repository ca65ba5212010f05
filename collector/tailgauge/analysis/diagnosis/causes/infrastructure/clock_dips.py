"""Tells the dips that a GPU's own work makes in its clock from a clock that is held down.

A healthy GPU reaches its power cap in each stretch of arithmetic, such as a prefill. An H100's clock then
dips by up to a third, and comes back at once. Under heavy load it stays low, while the GPU draws all it may.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series

_PEAK_READINGS = 5
# A reading is low if it is this far under the usual peak. The clock also moves by a step or two all the time.
_MIN_LOW_RATIO = 0.04
# A reading falls into a dip about as often as the tensor cores are active, divided by this.
_TENSOR_RATIO_DURING_DIP = 0.6
_DIP_CHANCE_RANGE = (0.05, 0.9)
_DIP_CHANCE_IF_UNKNOWN = 0.3
# Low readings in a row are dips unless they last this long, and chance makes that many less often than this.
_MIN_HELD_SECONDS = 2 * WINDOW_SECONDS
_MAX_CHANCE = 0.02
# A reading that fell by more than this counts twice. Only GPUs with a low power limit dip so far.
_MAX_USUAL_DIP_RATIO = 0.36
# A GPU that draws this share of its usual peak has the power limit that it always had.
_MIN_FULL_POWER_RATIO = 0.95


def read_peak_clock_mhz(counters: NodeCounters, gpu: Series) -> Floats:
    """Return the clock that the GPU had between its dips, in each window."""
    readings = _list_readings(gpu)
    is_read = ~np.isnan(readings)
    readings[is_read] = pd.Series(readings[is_read]).rolling(_PEAK_READINGS, 1, center=True).max()
    return _average_by_window(counters, gpu, readings)


def read_held_fall(
    counters: NodeCounters, gpu: Series, usual_peak_mhz: float, usual_peak_watts: float, is_busy: Mask
) -> Floats:
    """Return the share by which the clock was held under its usual peak in each window, leaving out dips."""
    falls = np.maximum(1 - _list_readings(gpu) / usual_peak_mhz, 0)
    readings = np.flatnonzero(~np.isnan(falls))
    is_low = falls[readings] >= _MIN_LOW_RATIO
    edges = np.flatnonzero(np.diff(is_low, prepend=False, append=False))
    interval_seconds = gpu.samples.find_usual_interval_ms("sm_clock_mhz") / 1000
    held_falls = np.where(np.isnan(falls), np.nan, 0)
    for start, stop in edges.reshape(-1, 2)[np.diff(edges)[::2] * interval_seconds >= _MIN_HELD_SECONDS]:
        run = readings[start:stop]
        # A dip lasts for a fraction of a second, so readings within a second are not independent.
        independent_count = np.sum(1 + (falls[run] > _MAX_USUAL_DIP_RATIO)) * min(interval_seconds, 1)
        ends = counters.grid.to_seconds(gpu.samples.time_unix_ms[run[[0, -1]]] * 1000)
        first, last = counters.grid.to_window_index(ends - interval_seconds / 2)
        windows = np.arange(first, last + 1)
        tensor_ratio, watts = (
            pd.Series(counters.read(gpu, metric)[windows[is_busy[windows]]]).mean()
            for metric in ("tensor_active_ratio", "power_watts")
        )
        tensor_ratio *= 1 - falls[run].mean()  # At a low clock, the same work keeps them active for longer.
        dip_chance = np.nan_to_num(tensor_ratio / _TENSOR_RATIO_DURING_DIP, nan=_DIP_CHANCE_IF_UNKNOWN)
        is_by_chance = np.clip(dip_chance, *_DIP_CHANCE_RANGE) ** independent_count > _MAX_CHANCE
        if not is_by_chance and len(run) > 1 and not watts >= _MIN_FULL_POWER_RATIO * usual_peak_watts:
            held_falls[run] = falls[run]
    return _average_by_window(counters, gpu, held_falls)


def _list_readings(gpu: Series) -> Floats:
    """Return the clock in each sample. No GPU's clock stands still, so zero is a counter that is stuck."""
    clock_mhz = gpu.samples.values.get("sm_clock_mhz", np.zeros(len(gpu.samples)))
    return np.where(clock_mhz > 0, clock_mhz, np.nan)


def _average_by_window(counters: NodeCounters, gpu: Series, readings: Floats) -> Floats:
    samples = replace(gpu.samples, values={"sm_clock_mhz": readings.astype(np.float32)})
    return counters.grid.average_by_window(samples, "sm_clock_mhz")
