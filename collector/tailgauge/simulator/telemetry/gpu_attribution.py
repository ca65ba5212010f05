"""Divides a GPU's busy time among its processes, as NVIDIA's driver does.

The driver does not measure each process's share. Every 200 ms it credits all of the GPU's busy time to the
process whose context ran last. So a second's reading is the sum of five draws, and is right only on average.
"""

import math
import random
from typing import NamedTuple

from tailgauge.simulator.hardware import SWITCHING_SHARE_OF_LOST_TIME
from tailgauge.simulator.micro_bursts import BusyPeriod
from tailgauge.simulator.telemetry.readings import RankWork

_DRAWS_PER_SECOND = 5
_DRAW_SECONDS = 1 / _DRAWS_PER_SECOND
_LIGHT_KERNEL_SECONDS = 5e-4
_TYPICAL_STEP_SECONDS = 0.01


class CreditedTime(NamedTuple):
    """The share of one second that the driver reports for each process on one GPU."""

    engine: float
    neighbor: float
    light_user: float


def credit_gpu_time(work: RankWork, gpu: int, rng: random.Random) -> CreditedTime:
    """Draws what the driver reports for one second of one of the replica's GPUs."""
    conditions = work.conditions
    engine_ratio = work.compute_engine_time_ratio(gpu)
    neighbor_ratio = work.compute_neighbor_time_ratio(gpu)
    wakes_per_second = 0.0 if gpu else conditions.light_user_wakes_per_second
    if not neighbor_ratio and not wakes_per_second:
        return CreditedTime(engine_ratio, 0.0, 0.0)

    second = work.unix_second
    pauses = list(work.totals.idle_periods)
    if conditions.cpu_bursts:
        pauses += conditions.cpu_bursts.list_periods(second, second + 1)
    # A steady neighbor is one burst that fills the second.
    bursts = [BusyPeriod(second, second + 2)]
    burst_ratio = neighbor_ratio
    if conditions.gpu_bursts and neighbor_ratio:
        bursts = conditions.gpu_bursts.list_periods(second, second + 1)
        burst_ratio = conditions.gpu_bursts.intensity
    kernel_ratio = burst_ratio * (1 - SWITCHING_SHARE_OF_LOST_TIME)

    def measure_engine_seconds(start: float, end: float) -> float:
        """Returns the time in which the engine neither paused nor had to leave the GPU to the neighbor."""
        working_seconds = end - start - _measure_overlap_seconds(pauses, start, end)
        return working_seconds * (
            1 - burst_ratio * _measure_overlap_seconds(bursts, start, end) / (end - start)
        )

    # The share of that time in which the engine had a kernel on the GPU.
    working_ratio = min(engine_ratio / max(measure_engine_seconds(second, second + 1), 1e-3), 1)
    credited = dict.fromkeys(CreditedTime._fields, 0.0)
    for draw in range(_DRAWS_PER_SECOND):
        start = second + draw * _DRAW_SECONDS
        end = start + _DRAW_SECONDS
        busy_seconds = working_ratio * measure_engine_seconds(start, end)
        busy_seconds += burst_ratio * _measure_overlap_seconds(bursts, start, end)
        busy_seconds += wakes_per_second * _LIGHT_KERNEL_SECONDS * _DRAW_SECONDS
        pause = next((pause for pause in pauses if pause.start < end <= pause.end), None)
        if pause:
            quiet_seconds = end - pause.start
            neighbor_chance = float(bool(burst_ratio and _measure_overlap_seconds(bursts, pause.start, end)))
        else:
            # The engine also leaves the GPU between its steps, for a part of each.
            quiet_seconds = (1 - working_ratio) ** 2 * _TYPICAL_STEP_SECONDS / 2
            is_in_burst = any(burst.start < end <= burst.end for burst in bursts)
            neighbor_chance = is_in_burst * kernel_ratio / (1 - burst_ratio + kernel_ratio)
        light_user_chance = -math.expm1(-wakes_per_second * (quiet_seconds + _LIGHT_KERNEL_SECONDS))
        if rng.random() < neighbor_chance:
            last_process = "neighbor"
        else:
            last_process = "light_user" if rng.random() < light_user_chance else "engine"
        credited[last_process] += min(busy_seconds, _DRAW_SECONDS)
    return CreditedTime(*(round(seconds, 2) for seconds in credited.values()))


def _measure_overlap_seconds(periods: list[BusyPeriod], start: float, end: float) -> float:
    seconds = sum(max(min(period.end, end) - max(period.start, start), 0) for period in periods)
    return min(seconds, end - start)
