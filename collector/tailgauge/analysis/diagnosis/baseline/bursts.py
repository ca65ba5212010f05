"""Remembers how much a replica's bursts delayed its requests, to tell a usual burst from a rare one.

The measure is the "delay": the seconds that all requests together spent beyond the baseline's TTFT and TPOT.
It grows with a burst's height, its length and the number of requests that it hurts. A baseline keeps the
delay of each minute of the last day, because the collector sees only a few minutes at a time.
"""

from collections.abc import Mapping

import numpy as np

from tailgauge.analysis.array_math import widen_mask
from tailgauge.analysis.diagnosis.detection.anomalies import WindowAnomalies
from tailgauge.analysis.diagnosis.detection.backlog import BACKLOG_GAP_WINDOWS
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs, mark_runs
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.diagnosis.windows import WINDOW_US
from tailgauge.model.times import MINUTE_US

# A whole day, so that the morning's bursts are compared with those of the day before.
_REMEMBERED_MINUTES = 24 * 60
# Latency that is raised for longer than this (six minutes) is an overload, and no burst.
MAX_BURST_WINDOWS = 72
# Nothing is usual until the bursts have gone on for this long. A short load test is not a replica's habit.
_MIN_REMEMBERED_MINUTES = 15
# Another burst is comparable if the period's delay is at most this many times as large. A queue's delay grows
# with the square of the burst, so this is about 1.7 times the traffic.
_COMPARABLE_DELAY_FACTOR = 3
# A burst is usual if there were at least this many comparable ones, and one for every so many minutes.
_MIN_COMPARABLE_BURSTS = 2
_MAX_MINUTES_PER_BURST = 60
# They must lie this share of the remembered time apart, within these bounds. Otherwise the waves of one
# overload would make each other look usual.
_SPACING_RATIO = 1 / 10
_MIN_SPACING_MINUTES = 3
_MAX_SPACING_MINUTES = 15


def record_burst_delays(
    stored_delays: Mapping[int, float], data: SegmentData, anomalies: WindowAnomalies, has_other_cause: Mask
) -> dict[int, float]:
    """Return the delays by Unix minute, with this segment's added and those of over a day before it dropped.

    `has_other_cause` marks the other incidents. Neither they nor their backlogs may become usual.
    """
    minutes = _to_unix_minutes(data, np.arange(data.grid.size))
    first_minute = int(minutes[0])
    is_near_other = widen_mask(has_other_cause, BACKLOG_GAP_WINDOWS)
    bursts = [run for run in find_unbroken_runs(anomalies.is_raised) if not is_near_other[run].any()]
    window_delays = _measure_window_delays(data, anomalies) * mark_runs(bursts, data.grid.size)
    minute_delays = np.bincount(minutes - first_minute, window_delays).round(1)
    delays = {
        minute: delay
        for minute, delay in stored_delays.items()
        if minute >= first_minute - _REMEMBERED_MINUTES
    }
    # The segment begins within its first minute, so what is stored for that minute is more complete.
    for offset, delay in enumerate(minute_delays.tolist()):
        if offset or first_minute not in delays:
            delays[first_minute + offset] = delay
    return {minute: delay for minute, delay in delays.items() if delay}


def is_usual_burst(period: CandidatePeriod, stored_delays: Mapping[int, float]) -> bool:
    """Whether the replica's traffic has regularly delayed its requests about as much in as short a time."""
    if not stored_delays or period.anomalies.is_raised[period.run].sum() > MAX_BURST_WINDOWS:
        return False
    first_minute, last_minute = _to_unix_minutes(
        period.data, np.array([period.run.start, period.run.stop - 1])
    )
    minutes = np.array(sorted(stored_delays))
    minutes = minutes[np.abs(minutes - first_minute) <= _REMEMBERED_MINUTES]
    if not len(minutes):
        return False
    remembered_minutes = min(
        max(minutes[-1], last_minute) - min(minutes[0], first_minute), _REMEMBERED_MINUTES
    )
    if remembered_minutes < _MIN_REMEMBERED_MINUTES:
        return False
    spacing_minutes = np.clip(_SPACING_RATIO * remembered_minutes, _MIN_SPACING_MINUTES, _MAX_SPACING_MINUTES)

    # Sum the delay from each minute on, over as long as the period lasted. A burst can straddle two minutes.
    length_minutes = round((period.run.stop - period.run.start) * WINDOW_US / MINUTE_US) + 1
    totals = np.append(0, np.cumsum([stored_delays[minute] for minute in minutes.tolist()]))
    delays = totals[np.searchsorted(minutes, minutes + length_minutes)] - totals[:-1]
    period_delay = _measure_window_delays(period.data, period.anomalies)[period.run].sum()
    is_before = minutes + length_minutes + _MIN_SPACING_MINUTES <= first_minute + 1
    is_after = minutes >= last_minute + _MIN_SPACING_MINUTES
    is_comparable = (is_before | is_after) & (_COMPARABLE_DELAY_FACTOR * delays >= period_delay)

    burst_count = 0
    next_minute = -np.inf
    for minute in minutes[is_comparable].tolist():
        if minute >= next_minute:
            burst_count += 1
            next_minute = minute + max(spacing_minutes, length_minutes)
    return bool(burst_count >= max(_MIN_COMPARABLE_BURSTS, remembered_minutes / _MAX_MINUTES_PER_BURST))


def _measure_window_delays(data: SegmentData, anomalies: WindowAnomalies) -> Floats:
    """Return the delay in each window. A request's wait counts where its first token came."""
    traffic = data.traffic
    waits = np.fmax(traffic.ttft_seconds - anomalies.baseline_ttft_seconds, 0)
    window_waits = np.bincount(data.grid.to_window_index(traffic.first_token), waits, data.grid.size)
    counted = data.window_traffic
    if counted.is_counted.any():
        mean_waits = counted.ttft_seconds - anomalies.baseline_ttft_seconds
        window_waits = np.where(
            counted.is_counted, np.fmax(mean_waits * counted.counted_first_tokens, 0), window_waits
        )
    token_delays = data.decoded_tokens * (data.tpot_seconds - anomalies.baseline_tpot_seconds)
    return np.asarray(window_waits + np.fmax(token_delays, 0))


def _to_unix_minutes(data: SegmentData, windows: Ints) -> Ints:
    return (data.grid.start_us + windows * WINDOW_US) // MINUTE_US
