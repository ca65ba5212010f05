"""Compares a segment's long token gaps with those that its prefills explain. The rest are stalls.

A curve of the baseline predicts the time in long gaps, as other curves predict TPOT. The result has the form
of a slowdown: at 1.05, stalls added 5% to the time between tokens. A machine whose speed drifts moves the
ordinary gap and the long ones alike, so this is far steadier than the slowdown of the mean.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import (
    average_by_weight,
    coalesce,
    divide_or_nan,
    find_quantile,
    widen_mask,
)
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.detection.slowdown import WindowSlowdowns
from tailgauge.analysis.diagnosis.jitter.long_gaps import LongGaps, list_long_gaps
from tailgauge.analysis.diagnosis.jitter.prefills import PrefillHistory, list_prefill_histories
from tailgauge.analysis.diagnosis.replica.observations import LatencyObservations
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.baselines import LoadCurve
from tailgauge.model.diagnosis.incidents import Stalls
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

# With no suspect, stalls flag a window only if they add this much.
_MIN_STALL_SLOWDOWN = 1.03
# The noise of a window without prefills, and its rise with the share of time that they should take.
_CALM_NOISE = 0.01
_NOISE_PER_UNREST = 0.15
# Where prefills should take this share of the time, even the median gap holds one.
_MAX_PREFILL_TIME_RATIO = 0.7
# If the batch swung by more than this share between two scrapes, its own peaks are that sample's long gaps.
_MAX_UNEVENNESS = 0.4
# A prefill can end this long outside the row whose gap it lengthened, as neither time is exact.
_PREFILL_MARGIN_SECONDS = 1
# Steps at the same load differ, so a window's longest gap is above its prediction even on a healthy replica.
# By how much is learned as this quantile. The cap keeps stalls that never cease from passing for that.
_SCATTER_QUANTILE = 0.75
_MAX_SCATTER_FACTOR = 1.4
# The shortest long gaps are stalls of another kind than the longest if they are under this share of those.
_MAX_SHORT_RATIO = 0.5


class _Surplus(NamedTuple):
    """The long gaps of some lengths that a period has beyond those of quiet times."""

    score: float  # In standard errors.
    stall_seconds: float  # The typical excess of one.
    total_seconds: float


@dataclass(frozen=True)
class _LongGapModel:
    """One source of gaps, paired with one source of prefills and with the curve that links the two."""

    gaps: LongGaps
    prefills: PrefillHistory
    observations: LatencyObservations
    curve: LoadCurve


class WindowStalls:
    """The stalls of one segment. `slowdowns` is unknown in the windows without token gaps or a baseline.

    `decode` has the slowdowns of the mean gap, and `is_disturbed` marks the windows not to learn from.
    """

    def __init__(self, signals: SegmentSignals, decode: WindowSlowdowns, is_disturbed: Mask) -> None:
        self._data = signals.data
        self._decode = decode
        counters = self._data.counters
        # A preempted request pauses for any length of time, and is then computed again.
        self._has_preemptions = widen_mask(
            counters.read_sum(counters.engines, "preemptions_per_second") > 0, 1
        )
        self._sources = list_long_gaps(self._data)
        self._models = []
        for prefills in list_prefill_histories(self._data) if self._sources else []:
            for gaps in self._sources:
                observations = self._observe(gaps, prefills)
                if curve := signals.learner.get_curve(observations, is_disturbed):
                    self._models.append(_LongGapModel(gaps, prefills, observations, curve))
        self._models.sort(key=lambda model: model.gaps is not self._sources[0])
        self._slowdowns_by_model = [self._compute_slowdowns(model) for model in self._models]
        unknown = WindowSlowdowns.make_unknown(self._data.grid, _MIN_STALL_SLOWDOWN)
        self.slowdowns = reduce(WindowSlowdowns.fill_from, self._slowdowns_by_model, unknown)

        def learn_scatter_factor() -> float:
            ratios = divide_or_nan(*self._find_slowest_gaps(scatter_factor=1))
            return find_quantile(signals.learner.select_typical(ratios, ~is_disturbed), _SCATTER_QUANTILE)

        scatter_factor = signals.learner.get_level("longest_gap_scatter", learn_scatter_factor)
        self._scatter_factor = float(np.clip(np.nan_to_num(scatter_factor), 1, _MAX_SCATTER_FACTOR))

    def measure(self, windows: Mask, quiet_windows: Mask) -> Stalls | None:
        """Return how long and how frequent the stalls in `windows` were, or None if none stand out.

        Nothing tells a single stall from a prefill. So this compares how often gaps of each length occur with
        how often they do in the quiet windows, and counts the surplus of the lengths that differ most.
        """
        gaps = self._select_source(windows)
        if gaps is None:
            return None
        row_windows = self._data.grid.to_window_index((gaps.starts + gaps.ends) / 2)
        is_measured = ~np.isnan(gaps.ordinary_seconds) & self.slowdowns.is_evaluated[row_windows]
        is_during = windows[row_windows] & is_measured
        is_quiet = quiet_windows[row_windows] & is_measured
        decode_seconds = gaps.total_seconds[is_during].sum()
        stall_ratio = 1 - 1 / self.slowdowns.estimate(windows).value
        prefill_excess_seconds = max(gaps.excess_seconds[is_during].sum() - stall_ratio * decode_seconds, 0)
        quiet_excess_seconds = gaps.excess_seconds[is_quiet].sum()
        quiet_weight = prefill_excess_seconds / quiet_excess_seconds if quiet_excess_seconds else 0

        groups = np.flatnonzero((is_during | is_quiet)[gaps.group_rows])
        groups = groups[np.argsort(-gaps.group_excess_seconds[groups])]
        is_group_during = is_during[gaps.group_rows[groups]]
        surplus = gaps.group_counts[groups] * np.where(is_group_during, 1, -quiet_weight)
        excess_seconds = gaps.group_excess_seconds[groups]
        longest = _find_surplus(surplus, excess_seconds)
        shortest = _find_surplus(surplus[::-1], excess_seconds[::-1])
        if max(longest.score, shortest.score) <= 0:
            return None
        _, mean_seconds, stalled_seconds = longest
        if shortest.score > longest.score and shortest.stall_seconds < _MAX_SHORT_RATIO * mean_seconds:
            # A time-sliced neighbor slows many steps a little. What it adds to prefills counts as more.
            mean_seconds = shortest.stall_seconds
            stalled_seconds = max(shortest.total_seconds, stall_ratio * decode_seconds)
        # A stall is one gap of every running request, so each request meets all of them.
        every_seconds = decode_seconds * mean_seconds / stalled_seconds
        busy_seconds = np.sum(windows & self._data.is_busy) * WINDOW_SECONDS
        return Stalls(
            count=max(round(busy_seconds / every_seconds), 1),
            mean_seconds=round(mean_seconds, 4),
            every_seconds=round(every_seconds, 2),
            ordinary_gap_seconds=round(
                average_by_weight(gaps.ordinary_seconds, gaps.gap_counts * is_during), 5
            ),
            basis="engine_histogram" if gaps.source == "engine_histogram" else "token_gaps",
        )

    def find_slowest_gaps(self) -> tuple[Floats, Floats]:
        """Return the longest gap that ended in each window, and how much of it the load explains."""
        return self._find_slowest_gaps(self._scatter_factor)

    def _find_slowest_gaps(self, scatter_factor: float) -> tuple[Floats, Floats]:
        grid = self._data.grid
        slowest_seconds = grid.make_unknown()
        expected_seconds = grid.make_unknown()
        if not self._sources:
            return slowest_seconds, expected_seconds
        gaps = self._sources[0]
        # Write the rows into their windows from the fastest to the slowest, so that the slowest stays.
        rows = np.argsort(gaps.longest_seconds)[: np.count_nonzero(~np.isnan(gaps.longest_seconds))]
        end_windows = grid.to_window_index(gaps.ends[rows])
        slowest_seconds[end_windows] = gaps.longest_seconds[rows]
        predictions = [
            self._predict_longest_seconds(model, scatter_factor)
            for model in self._models
            if model.gaps is gaps
        ]
        expected_seconds[end_windows] = coalesce(np.full(len(gaps.ends), np.nan), *predictions)[rows]
        return slowest_seconds, np.where(self._has_preemptions, slowest_seconds, expected_seconds)

    def _observe(self, gaps: LongGaps, prefills: PrefillHistory) -> LatencyObservations:
        """Explain each row's time, as a multiple of what ordinary gaps would have taken, by its prefills."""
        grid = self._data.grid
        amounts_met = prefills.average_per_second(gaps.starts, gaps.ends) * gaps.total_seconds[:, None]
        terms = np.column_stack([np.ones(len(gaps.ends)), amounts_met / gaps.base_seconds[:, None]])
        is_final = prefills.is_known & ~self._has_preemptions
        if gaps.source == "engine_histogram":
            is_final &= self._data.engine.unevenness <= _MAX_UNEVENNESS
        return LatencyObservations(
            name=f"long_gaps.{gaps.source}.{prefills.name}",
            grid=grid,
            starts=gaps.starts,
            ends=gaps.ends,
            observed=gaps.total_seconds,
            units=gaps.base_seconds,
            terms=terms,
            terms_alone=terms,
            is_usable=~np.isnan(terms).any(axis=1)
            & ~grid.overlaps_windows(gaps.starts, gaps.ends, ~is_final),
            is_final=is_final,
            has_window_rows=gaps.source == "engine_histogram",
            windows_per_sample=self._data.engine.windows_per_sample
            if gaps.source == "engine_histogram"
            else 1,
        )

    def _compute_slowdowns(self, model: _LongGapModel) -> WindowSlowdowns:
        """Return the slowdown by stalls, less what a steady slowdown added to the gaps with a prefill."""
        observations = model.observations
        slowdowns = WindowSlowdowns.from_observations(observations, model.curve, _MIN_STALL_SLOWDOWN)
        # Both are multiples of the time that ordinary gaps would have taken.
        observed = divide_or_nan(observations.window_observed, observations.window_units)
        expected = observed / np.exp(slowdowns.log_slowdown)
        prefill_part = (expected - model.curve.coefficients[0] * model.curve.scale).clip(min=0)
        # A steady slowdown multiplies the prefills' part. This solves for the one that gives the mean.
        mean_slowdown = np.fmax(np.exp(self._decode.log_slowdown), 1)
        steady_slowdown = divide_or_nan(
            mean_slowdown * (expected - prefill_part), observed - mean_slowdown * prefill_part
        )
        steady_slowdown = np.fmin(steady_slowdown, mean_slowdown).clip(min=1)
        expected += (steady_slowdown - 1) * prefill_part
        # A window with much prefill, or with a changing batch, is far less exact than a calm one.
        unrest = prefill_part + _measure_batch_changes(self._data.batch_size)
        noise = slowdowns.noise / model.curve.deviation * (_CALM_NOISE + _NOISE_PER_UNREST * unrest)
        is_mostly_prefill = prefill_part > _MAX_PREFILL_TIME_RATIO * observed
        log_slowdown = np.where(is_mostly_prefill, np.nan, np.log(observed / expected))
        return replace(slowdowns, log_slowdown=log_slowdown, noise=noise)

    @cached_property
    def _steady_slowdowns(self) -> Floats:
        """The slowdown of each window's ordinary gaps, which is that of the mean without the stalls."""
        stall_log_slowdown = np.fmax(self.slowdowns.log_slowdown, 0)
        return np.asarray(np.exp(self._decode.log_slowdown - stall_log_slowdown).clip(min=1))

    def _predict_longest_seconds(self, model: _LongGapModel, scatter_factor: float) -> Floats:
        """Return the longest gap that each row's load explains, or NaN where the model cannot tell."""
        gaps = model.gaps
        steady_slowdowns = self._steady_slowdowns[self._data.grid.to_window_index(gaps.ends)]
        # The first coefficient is the constant. The others are seconds for each amount of prefill.
        seconds_per_amount = np.array(model.curve.coefficients[1:]) * model.curve.scale
        prefill_seconds = model.prefills.find_longest_seconds(
            seconds_per_amount, gaps.starts - _PREFILL_MARGIN_SECONDS, gaps.ends + _PREFILL_MARGIN_SECONDS
        )
        expected_seconds = np.minimum(
            (gaps.ordinary_seconds / steady_slowdowns + prefill_seconds) * scatter_factor,
            gaps.longest_seconds / steady_slowdowns,
        )
        return np.where(model.observations.is_usable, expected_seconds, np.nan)

    def _select_source(self, windows: Mask) -> LongGaps | None:
        """Return the most exact source of gaps by which any of the windows was evaluated."""
        for model, slowdowns in zip(self._models, self._slowdowns_by_model, strict=True):
            if slowdowns.is_evaluated[windows].any():
                return model.gaps
        return None


def _find_surplus(surplus: Floats, excess_seconds: Floats) -> _Surplus:
    """Return the surplus of the first so many groups of gaps, for the number at which it is most certain."""
    total_seconds = np.cumsum(surplus * excess_seconds)
    variances = np.cumsum(np.abs(surplus) * excess_seconds**2)
    scores = total_seconds / np.sqrt(variances.clip(min=1e-12))
    if scores.max(initial=0) <= 0:
        return _Surplus(0, np.inf, 0)
    last = int(scores.argmax())
    # Unlike a mean, the length at half of the time is not moved by a few stray prefills.
    middle = np.argmax(total_seconds >= total_seconds[last] / 2)
    return _Surplus(scores[last], excess_seconds[middle], total_seconds[last])


def _measure_batch_changes(batch_sizes: Floats) -> Floats:
    """Return by about what share the batch changed within each window, going by its neighbors."""
    log_sizes = np.pad(np.log(np.fmax(batch_sizes, 1)), 1, mode="edge")
    return np.asarray(np.abs(log_sizes[2:] - log_sizes[:-2]) / 4)
