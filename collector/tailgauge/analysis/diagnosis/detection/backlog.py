"""Finds where requests piled up in front of a replica. This needs no baseline."""

import numpy as np

from tailgauge.analysis.array_math import coalesce, find_quantile
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

# High latency that begins within this many windows of an incident may be that incident's backlog.
BACKLOG_GAP_WINDOWS = 2

# A backlog has at least this many requests waiting on average. One request waits for a step now and then.
_MIN_WAITING_REQUESTS = 2
# Its first tokens take at least this long, and this many times as long as in the replica's quick windows.
# A busy replica always has a few requests waiting, but not for long.
_MIN_TTFT_SECONDS = 1
_MIN_TTFT_FACTOR = 5
_QUICK_TTFT_QUANTILE = 0.05


def count_waiting_requests(data: SegmentData) -> Floats:
    """Return the mean number of requests that waited in each window, by the engine or else by the spans.

    Some spans have no queue time, or count the wait as prefill. So of the requests that have no first token
    yet, all but one are taken to wait.
    """
    traffic = data.traffic

    def count_until(ends: Floats) -> Floats:
        seconds = (ends - traffic.arrival) * ~traffic.is_rate_limited
        return data.grid.spread_amounts(traffic.arrival, ends, seconds) / WINDOW_SECONDS

    from_engine = data.window_traffic.counted_waiting
    if not np.isnan(from_engine).any():
        return from_engine
    from_spans = np.maximum(count_until(traffic.scheduled), count_until(traffic.first_token) - 1)
    return coalesce(from_engine, np.where(data.window_traffic.is_spanless, np.nan, from_spans))


def mark_backlog(data: SegmentData) -> Mask:
    """Mark the windows in which requests waited much longer than the replica needs to start one."""
    is_crowded = count_waiting_requests(data) >= _MIN_WAITING_REQUESTS
    ttft_seconds = data.window_traffic.ttft_seconds
    quick_seconds = find_quantile(ttft_seconds, _QUICK_TTFT_QUANTILE)
    if np.isnan(quick_seconds):
        return np.zeros(data.grid.size, bool)
    is_prompt = ttft_seconds < max(_MIN_TTFT_SECONDS, _MIN_TTFT_FACTOR * quick_seconds)
    return np.asarray(is_crowded & ~is_prompt)
