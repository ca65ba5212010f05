"""Checks that a replica's spans and its node's samples are on one clock, and aligns them where they are not.

Requests leave the same short-lived marks in both: each arrival raises the engine's count of running requests,
and each prompt its prefill rate. The lag at which those marks coincide is the offset between the two clocks.
Latency and the suspects' activity take no part, so aligning cannot make up a coincidence between them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.grid import Grid, accumulated, nearby_sum, ratio
from tailgauge.analysis.owners import Owners
from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.samples import Series
from tailgauge.model.times import MINUTE_US, SECOND_US, Range
from tailgauge.model.windows import WINDOW_SECONDS

MAX_LAG_US = 15 * MINUTE_US

_BLOCK_US = 30 * MINUTE_US  # Clocks drift and are set, so each block of requests is checked by itself.
_MAX_LAG_SECONDS = MAX_LAG_US // SECOND_US
_TOLERATED_LAG_SECONDS = 3  # An engine's gauges trail its requests by a second or two.
_TREND_SECONDS = 5  # To each side. Slower changes would match at many lags.
_MIN_OVERLAP_SECONDS = 45
_MIN_REQUESTS = 10
_ROUNDING_RATIO = 1e-5
_DEVIATIONS_PER_MEDIAN = 1.48  # Of the absolute value of a normal variable.
# Scores are in standard deviations. Any of a thousand lags may win by chance, so moving the spans takes more
# than confirming that they are where they should be.
_CHANCE_SCORE = 2.0
_CONFIRMING_SCORE = 3.0
_CLEAR_SCORE = 5.0
_CLEAR_LEAD = 1.3  # Of the best lag's score over any other's.
_MIN_REQUESTS_TO_CONTRADICT = 100
_MAX_UNRELATED_CORRELATION = 0.3
_SAME_LOAD_RATIO = 1.25


class Alignment(NamedTuple):
    """How the clock of the spans in a time range stands to the node's."""

    time_range: Range  # On the node's clock, if the offset is known.
    offset_seconds: int | None  # Positive if the spans' clock is ahead. None if it cannot be told.


def align_clocks(requests: pd.DataFrame, owners: Owners) -> tuple[pd.DataFrame, list[Alignment]]:
    """Move the requests, which are in order, onto the node's clock.

    Also gives the time ranges in which they were moved, or could not be aligned.
    """
    if not owners.node_has_samples or requests.empty:
        return requests, []
    ends_us = requests["end_unix_us"].to_numpy().copy()
    alignments = []
    for block in list(_split_into_blocks(ends_us)):
        offset_seconds = _find_offset_seconds(requests.iloc[block], owners)
        if offset_seconds != 0:
            ends_us[block] -= (offset_seconds or 0) * SECOND_US
            time_range = Range(int(ends_us[block.start]), int(ends_us[block.stop - 1]) + 1)
            alignments.append(Alignment(time_range, offset_seconds))
    if any(alignment.offset_seconds for alignment in alignments):
        requests = requests.assign(end_unix_us=ends_us)
        requests = requests.sort_values("end_unix_us", kind="stable", ignore_index=True)
    return requests, alignments


def _split_into_blocks(ends_us: Ints) -> Iterator[slice]:
    """Cut each unbroken run of traffic into equal times of at most `_BLOCK_US`."""
    first = 0
    for run in np.split(ends_us, np.flatnonzero(np.diff(ends_us) > _BLOCK_US) + 1):
        blocks = int(run[-1] - run[0]) // _BLOCK_US + 1
        cuts = np.searchsorted(run, np.linspace(run[0], run[-1], blocks + 1)[1:-1]).tolist()
        for start, stop in zip([0, *cuts], [*cuts, len(run)], strict=True):
            if start < stop:
                yield slice(first + start, first + stop)
        first += len(run)


def _find_offset_seconds(requests: pd.DataFrame, owners: Owners) -> int | None:
    """An engine and its tap run on the node, so they share its clock unless the data says otherwise.

    A gateway or a client may run anywhere, so its clock is unknown until the data shows it.
    """
    presumed_seconds = 0 if owners.replica.runs_on_node else None
    if len(requests) < _MIN_REQUESTS:
        return presumed_seconds
    load = _LoadBySecond(requests, owners)
    lags_seconds, scores = load.score_lags()
    if not len(scores):
        return presumed_seconds
    best = int(scores.argmax())
    unmoved_score = scores[np.abs(lags_seconds) <= _TOLERATED_LAG_SECONDS].max(initial=0)
    if unmoved_score >= max(_CONFIRMING_SCORE, scores[best]):
        return 0
    rivals = scores[np.abs(lags_seconds - lags_seconds[best]) > _TREND_SECONDS]
    if scores[best] >= max(_CLEAR_SCORE, _CLEAR_LEAD * rivals.max(initial=0)):
        return int(lags_seconds[best])
    if unmoved_score < _CHANCE_SCORE and load.contradicts_engine():
        return None
    return presumed_seconds


class _LoadBySecond:
    """The replica's load in each second, as its spans tell it and as its node's samples do."""

    def __init__(self, requests: pd.DataFrame, owners: Owners) -> None:
        ends_us = requests["end_unix_us"].to_numpy()
        self._owners = owners
        self._grid = Grid.covering(Range(int(ends_us[0]), int(ends_us[-1]) + 1))
        self._size = self._grid.size * WINDOW_SECONDS
        ends = self._grid.seconds(ends_us)
        e2e_seconds = np.nan_to_num(requests["e2e_seconds"].to_numpy(float))
        starts = ends - e2e_seconds + np.nan_to_num(requests["queue_seconds"].to_numpy(float))
        starts = np.minimum(starts, ends)
        decode_seconds = requests["decode_seconds"].to_numpy(float)
        first_tokens = np.where(np.isnan(decode_seconds), starts, np.fmax(ends - decode_seconds, starts))
        prompt_tokens = np.nan_to_num(requests["prompt_tokens"].to_numpy(float), nan=1)
        edges = np.arange(self._size + 1.0)
        self._running = np.diff(accumulated(starts, ends, ends - starts, edges))
        self._prefill_tokens = np.diff(accumulated(starts, first_tokens, prompt_tokens, edges))
        self._finished = np.diff(np.searchsorted(ends, edges)).astype(float)
        self._sampled_running = self._sampled(owners.engines, "requests_running")

    def score_lags(self) -> tuple[Ints, Floats]:
        """Each lag at which the two overlap, and how far its match stands above the other lags'."""
        matches, variances = np.zeros((2, 2 * _MAX_LAG_SECONDS + 1))
        compared = np.zeros(len(matches), bool)
        for spanned, sampled in self._pair_signals():
            if np.isnan(sampled).all():
                continue
            compared |= _correlate(1.0 * ~np.isnan(sampled), np.ones(self._size)) >= _MIN_OVERLAP_SECONDS
            spanned, sampled = _keep_quick_changes(spanned), _keep_quick_changes(sampled)
            matches += _correlate(sampled, spanned)
            # Against their own variance, a few large coincidences score lower than many small ones.
            variances += _correlate(sampled**2, spanned**2)
        scores = matches[compared] / np.sqrt(np.maximum(variances[compared], 1))
        # Neighboring seconds are alike, which spreads the scores of chance beyond a deviation of 1.
        deviation = _DEVIATIONS_PER_MEDIAN * np.median(np.abs(scores)) if len(scores) else 1
        return _MAX_LAG_SECONDS - np.flatnonzero(compared), scores / max(deviation, 1)

    def contradicts_engine(self) -> bool:
        """Whether the spans hold all of the engine's load, and yet at other moments than the engine's."""
        sampled = self._sampled_running[_MAX_LAG_SECONDS:-_MAX_LAG_SECONDS]
        known = ~np.isnan(sampled)
        spanned, sampled = self._running[known], sampled[known]
        if self._finished[known].sum() < _MIN_REQUESTS_TO_CONTRADICT or not sampled.std() * spanned.std():
            return False
        is_same_load = 1 / _SAME_LOAD_RATIO < spanned.mean() / sampled.mean() < _SAME_LOAD_RATIO
        return bool(is_same_load and np.corrcoef(spanned, sampled)[0, 1] < _MAX_UNRELATED_CORRELATION)

    def _pair_signals(self) -> list[tuple[Floats, Floats]]:
        """What the spans say, beside the reading that should follow it. The engine's own are the best."""
        owners = self._owners
        if not np.isnan(self._sampled_running).all():
            return [
                (self._running, self._sampled_running),
                (self._prefill_tokens, self._sampled(owners.engines, "prefill_tokens_per_second")),
                (self._finished, self._sampled(owners.engines, "requests_finished_per_second")),
            ]
        busy = np.minimum(self._running, 1)
        return [
            (busy, self._sampled(owners.own_processes, "cpu_cores")),
            (busy, self._sampled(owners.gpus, "sm_active_ratio")),
            (busy, self._sampled(owners.gpus, "gpu_busy_time_ratio")),
            (self._prefill_tokens, self._sampled(owners.gpus, "tensor_active_ratio")),
        ]

    def _sampled(self, group: Sequence[Series], metric: str) -> Floats:
        """The group's total in each second, from `_MAX_LAG_SECONDS` before the spans to as long after."""
        edges = np.arange(-_MAX_LAG_SECONDS, self._size + _MAX_LAG_SECONDS + 1.0)
        time_range = self._grid.range_of(slice(0, self._grid.size)).widened(MAX_LAG_US)
        total = np.full(len(edges) - 1, np.nan)
        for series in group:
            if metric not in series.samples.values:
                continue
            samples = series.within(time_range).samples
            if len(samples) and samples.interval_ms.min() <= _TREND_SECONDS * 1000:
                means = self._grid.mean_between(samples, metric, edges)
                total = np.where(np.isnan(total), means, total + np.nan_to_num(means))
        return total


def _keep_quick_changes(values: Floats) -> Floats:
    """Each value's deviation from those around it, in units of their own, so that a burst outweighs nothing.

    Unknown values become 0.
    """
    known = 1.0 * ~np.isnan(values)
    trend = ratio(nearby_sum(values, _TREND_SECONDS), nearby_sum(known, _TREND_SECONDS))
    changes = np.nan_to_num(values - trend)
    variances = ratio(nearby_sum(changes**2, _TREND_SECONDS), nearby_sum(known, _TREND_SECONDS))
    is_rounding = np.abs(changes) <= _ROUNDING_RATIO * np.nanmax(np.abs(values))
    return np.where(is_rounding, 0, np.nan_to_num(ratio(changes, np.sqrt(variances.clip(min=0)))))


def _correlate(longer: Floats, shorter: Floats) -> Floats:
    """The sum of their products, for each place of `shorter` within `longer`."""
    size = 1 << len(longer).bit_length()
    sums = np.fft.irfft(np.fft.rfft(longer, size) * np.fft.rfft(shorter, size).conj(), size)
    return sums[: len(longer) - len(shorter) + 1]
