"""Finds the short bursts in a level of contention, which a five-second window averages away."""

from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import average_known, find_quantile
from tailgauge.analysis.diagnosis.detection.costs import CostFactor
from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs
from tailgauge.analysis.diagnosis.jitter.seconds import EngineSeconds, SecondCounters
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.incidents import Stalls
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

# The level between bursts is this quantile of the seconds, since bursts may touch most of them.
_QUIET_QUANTILE = 0.15
# A second belongs to a burst if it rises by this share of what the highest seconds do.
_PEAK_QUANTILE = 0.95
_MIN_BURST_RISE_RATIO = 0.25
# A level comes in bursts if there are this many, they typically touch at most this many seconds, and their
# peak is this many times the level between them. A steady user of a GPU also gets more of it whenever the
# engine pauses, but not that much more.
_MIN_BURSTS = 4
_MAX_BURST_SECONDS = 4
_MIN_PEAK_FACTOR = 3
# Contention that takes this share of a working engine's time is neither short nor harmless. It can still look
# like bursts, since a steady user of a GPU gets less of it during long prefills.
_MIN_SUSTAINED_LEVEL = 0.25
# Bursts in nearly every second have no seconds between them. The level still changes by this share of itself.
_MIN_UNEVEN_CHANGE_RATIO = 0.3
# A job follows the bursts if its use has this correlation with them, and that is this many standard errors.
_MIN_CORRELATION = 0.4
_MIN_CORRELATION_DEVIATIONS = 4
# It does not follow them if its correlation is under that one by this many standard errors.
_MIN_UNRELATED_DEVIATIONS = 2
# A level that is drawn comes in bursts only if the engine lost time when it was high, by this many standard
# errors. Its timing can clear a suspect only if this share of its variance is more than chance.
_MIN_DRAWN_BURST_DEVIATIONS = 3
_MIN_RELIABILITY = 0.4
# Above this mean, it is more likely pulses of many seconds, in which chance leaves holes.
_MAX_DRAWN_BURST_LEVEL = 0.14
# Such a level is that of a GPU, where a burst does not stop the engine. Each step takes this many times as
# long, with the switching.
_TIME_SLICED_SLOWDOWN = 2.2
_MIN_STALLS_PER_BURST = 2


class ContentionBursts:
    """A level of contention in each second. The methods take runs of windows.

    `is_busy` marks the windows with traffic. Contention while the engine is idle delays nothing, and is left
    out.

    With `draw_seconds`, the level is a sum of draws that each stand for that long. Even a steady level then
    looks like bursts, and many short bursts do not show at all.
    """

    def __init__(
        self, counters: SecondCounters, level: Floats, is_busy: Mask, draw_seconds: float = 0
    ) -> None:
        self.counters = counters
        self.is_drawn = draw_seconds > 0
        self._draw_seconds = draw_seconds
        self._engine = EngineSeconds(counters)
        self._costs_by_run: dict[tuple[int, int], CostFactor | None] = {}
        self._level = np.where(is_busy.repeat(WINDOW_SECONDS) & ~self._engine.is_idle, level, np.nan)

    @cached_property
    def quiet_level(self) -> float:
        """The level between bursts, or NaN if it is unknown."""
        return find_quantile(self._level, _QUIET_QUANTILE)

    def count_bursts(self, run: slice) -> int:
        """Return the number of short bursts in the run, or 0 if the level did not come in such bursts."""
        if self.is_sustained(run) or self._dips_during_prefills(run):
            return 0
        if not self.is_drawn:
            return count_bursts(self._level, run)
        if average_known(self._level[_to_seconds(run)]) >= _MAX_DRAWN_BURST_LEVEL:
            return 0
        factor = self.fit_cost(run)
        if not factor or not factor.is_beyond_chance(_MIN_DRAWN_BURST_DEVIATIONS):
            return 0
        return count_bursts(self._level, run)

    def _measure_burst_cost_seconds(self, run: slice) -> float:
        """Return the time that the engine lost to one burst, or NaN if that is not certain.

        Unlike a count of the bursts, this is right even if the draws missed many of them.
        """
        if not self.count_bursts(run):
            return np.nan
        is_hit = self._level > self.quiet_level
        factor = self._engine.fit_cost(np.where(np.isnan(self._level), np.nan, is_hit), _to_seconds(run))
        if not factor or not factor.is_beyond_chance(_MIN_DRAWN_BURST_DEVIATIONS):
            return np.nan
        return factor.value

    def measure_reliability(self, run: slice) -> float:
        """Return how much of the level's variance from second to second is real, or 0 if too little is.

        Chance in the level lowers a fitted cost to this share of the true one, at worst.
        """
        if not self.is_drawn:
            return 1.0
        level = self._level[_to_seconds(run)]
        mean_level = average_known(level)
        variance = average_known(np.diff(level) ** 2) / 2
        chance_variance = self._draw_seconds * mean_level * (1 - mean_level)
        return 1 - chance_variance / variance if chance_variance < (1 - _MIN_RELIABILITY) * variance else 0.0

    def is_sustained(self, run: slice) -> bool:
        """Whether the level is too high on average for short bursts, however much it varies."""
        return average_known(self._level[_to_seconds(run)]) >= _MIN_SUSTAINED_LEVEL

    def is_uneven(self, run: slice) -> bool:
        """Whether the level varies enough from second to second for its timing to show anything."""
        if self._dips_during_prefills(run):
            return False
        level = self._level[_to_seconds(run)]
        changes = np.diff(level)
        return bool(np.sqrt(average_known(changes**2)) >= _MIN_UNEVEN_CHANGE_RATIO * average_known(level) > 0)

    def measure_peak_seconds(self, run: slice) -> float:
        """Return how much time the longer bursts took. For a steady level, it is the time of one second."""
        level = self._level[_to_seconds(run)]
        # A burst can straddle two seconds.
        pair_peak = find_quantile(level[1:] + level[:-1], _PEAK_QUANTILE) - find_quantile(level)
        peak_seconds = np.fmax(find_quantile(level, _PEAK_QUANTILE), pair_peak)
        return float(np.maximum(peak_seconds, self._draw_seconds))

    def correlate_with(self, use: Floats, run: slice) -> float:
        """Return how closely a job's use in each second follows the level. Chance counts as 0."""
        correlation, second_count = self._correlate(use, run)
        return correlation if _is_clear(correlation, second_count) else 0.0

    def may_follow(self, use: Floats, run: slice) -> bool:
        """Whether a job's use may follow the level, as too few seconds have been seen to rule that out."""
        correlation, second_count = self._correlate(use, run)
        return bool((_MIN_CORRELATION - correlation) * np.sqrt(second_count) < _MIN_UNRELATED_DEVIATIONS)

    def _dips_during_prefills(self, run: slice) -> bool:
        """Whether the level falls while the engine prefills, as a steady neighbor's does.

        It then varies with the engine's own work, so its timing says nothing about the neighbor.
        """
        correlation, second_count = self._correlate(self._engine.prefill_token_rate, run)
        return _is_clear(-correlation, second_count)

    def _correlate(self, use: Floats, run: slice) -> tuple[float, int]:
        """Return the correlation of a job's use with the level, and the number of seconds behind it."""
        level = self._level[_to_seconds(run)]
        is_known = ~np.isnan(level)
        second_count = int(is_known.sum())
        if not second_count:
            return 0.0, 0
        # An agent reports every process that is active, so a process without a sample was idle.
        known_use = _clip_outliers(np.nan_to_num(use[_to_seconds(run)][is_known]))
        known_level = _clip_outliers(level[is_known])
        if not known_use.std() or not known_level.std():
            return 0.0, second_count
        return float(np.corrcoef(known_level, known_use)[0, 1]), second_count

    def fit_cost(self, run: slice) -> CostFactor | None:
        """Return how much of each burst's time the engine lost, or None if its metrics cannot tell."""
        key = (run.start, run.stop)
        if key not in self._costs_by_run:
            self._costs_by_run[key] = self._engine.fit_cost(self._level, _to_seconds(run))
        return self._costs_by_run[key]

    def estimate_stalls(
        self, run: slice, count: int, lost_time_ratio: float, tpot_seconds: float
    ) -> Stalls | None:
        """Describe the stalls that `count` bursts made, or return None if there were none."""
        if not count or np.isnan(tpot_seconds):
            return None
        second_count = np.count_nonzero(~np.isnan(self._level[_to_seconds(run)]))
        if self.is_drawn and (burst_cost_seconds := self._measure_burst_cost_seconds(run)) > 0:
            count = max(round(lost_time_ratio * second_count / burst_cost_seconds), 1)
        every_seconds = second_count / count
        ordinary_gap_seconds = (1 - lost_time_ratio) * tpot_seconds
        stalls_per_burst = 1.0
        if self.is_drawn:
            stall_seconds = (_TIME_SLICED_SLOWDOWN - 1) * ordinary_gap_seconds
            stalls_per_burst = max(lost_time_ratio * every_seconds / stall_seconds, 1)
        every_seconds /= stalls_per_burst
        return Stalls(
            count=round(count * stalls_per_burst),
            mean_seconds=round(lost_time_ratio * every_seconds, 4),
            every_seconds=round(every_seconds, 2),
            ordinary_gap_seconds=round(ordinary_gap_seconds, 5),
            basis="engine_histogram" if self._engine.has_gap_counts else "tpot",
        )

    def group_stalls(self, stalls: Stalls, run: slice) -> Stalls:
        """Return the stalls with how many of them one burst made, if it certainly made several."""
        if not self.is_drawn or not stalls.mean_seconds:
            return stalls
        per_burst = self._measure_burst_cost_seconds(run) / stalls.mean_seconds
        if not _MIN_STALLS_PER_BURST <= per_burst <= stalls.count / _MIN_BURSTS:
            return stalls
        return stalls.model_copy(update={"per_burst": round(per_burst)})


def count_bursts(values: Floats, run: slice) -> int:
    """Count the short bursts in values by second, during a run of windows. It is 0 if they are not bursty."""
    level = values[_to_seconds(run)]
    quiet_level = find_quantile(level, _QUIET_QUANTILE)
    peak_level = find_quantile(level, _PEAK_QUANTILE)
    if not peak_level > _MIN_PEAK_FACTOR * quiet_level:
        return 0
    rises = level - quiet_level
    bursts = find_unbroken_runs(rises >= _MIN_BURST_RISE_RATIO * (peak_level - quiet_level))
    if (
        len(bursts) < _MIN_BURSTS
        or np.median([burst.stop - burst.start for burst in bursts]) > _MAX_BURST_SECONDS
    ):
        return 0
    # Bursts in neighboring seconds run together. The smaller groups show how large a single one is.
    sizes = np.array([rises[burst].sum() for burst in bursts])
    return int(np.maximum(np.round(sizes / np.quantile(sizes, 1 / 3)), 1).sum())


def _is_clear(correlation: float, second_count: int) -> bool:
    """Whether a correlation is positive, large enough to matter, and beyond chance."""
    deviations = np.arctanh(np.clip(correlation, 0, 0.999)) * np.sqrt(second_count)
    return bool(correlation >= _MIN_CORRELATION and deviations >= _MIN_CORRELATION_DEVIATIONS)


def _clip_outliers(values: Floats) -> Floats:
    """Lower the highest values to that of the last of `_MIN_BURSTS`, so that no single second decides."""
    return np.asarray(np.minimum(values, np.sort(values)[-_MIN_BURSTS:][0]))


def _to_seconds(run: slice) -> slice:
    return slice(run.start * WINDOW_SECONDS, run.stop * WINDOW_SECONDS)
