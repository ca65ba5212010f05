"""The base class for detectors of contention, in which something takes a resource that the replica needs."""

import copy
from abc import abstractmethod
from functools import cache, cached_property
from typing import Self

import numpy as np
import pandas as pd

from tailgauge.analysis.diagnosis.baseline.learner import BaselineLearner
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, WindowSignal
from tailgauge.analysis.diagnosis.causes.culprits import CulpritCandidate
from tailgauge.analysis.diagnosis.causes.detector import CauseDetector, CauseEvidence
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.jitter.bursts import ContentionBursts
from tailgauge.analysis.diagnosis.jitter.seconds import SecondCounters
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading, covers_period, was_read_everywhere
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.incidents import Stalls
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.units import Unit

# A neighbor that never leaves becomes part of the baseline. But data shorter than this cannot show that it
# never leaves, so a first baseline from such data is capped at this ratio.
_SHORT_DATA_SECONDS = 120
_MAX_SHORT_DATA_BASELINE_RATIO = 0.15
# If the replica's work moves the level, the margin is at least this many times a typical step between
# windows.
MARGIN_IN_TYPICAL_STEPS = 4
# Contention is presumed to extend this far into windows without samples. It bridges counters that come every
# 30 s.
_MAX_PRESUMED_WINDOWS = 8
# Faint contention must also raise the level by this share of its baseline, since a higher level varies more.
_MIN_FAINT_RISE_RATIO = 0.25
# A level near 1 would have an infinite cost.
_MAX_LOST_TIME_RATIO = 0.95


class ContentionDetector(CauseDetector):
    """Measures a level of contention in each window, and compares it with that level's baseline.

    A subclass sets the attributes below, computes the level in its constructor, and implements `explain`.
    It need not check that the contention and the slowdown really go together. `confirmation.py` does that for
    all contention detectors, before it calls `explain`.
    """

    level_name: str
    """The name under which the level's baseline is stored. It must be unique, and must never change."""

    level_label: str
    """What an incident's evidence calls the level."""

    ruled_out_label: str | None
    """Completes "Ruled out: ..." in other incidents, if the level was low. None if that proves nothing."""

    unseen_label: str | None
    """Completes "Could not see: ..." in other incidents, if the level was unknown. None says nothing."""

    required_readings: tuple[RequiredReading, ...] = ()
    """What every GPU, process or host of the replica must have reported for the cause to be ruled out."""

    unit: Unit = "ratio"

    margin: float
    """A window is contended if its level is at least `baseline_factor` times the baseline, plus this."""

    baseline_factor = 1.0

    max_baseline = np.inf
    """A level above this is contention even if it never ends."""

    varies_with_load = False
    """Whether the replica's work moves the level too. The margin is then widened to clear that."""

    measures_time_lost = False
    """Whether the level is the share of time that the replica lost. Other levels show only a presence."""

    cost_factor = 1.0
    cost_factor_deviation = 0.3
    """If the level measures time: how much of `expected_cost` it usually costs, give or take this much."""

    max_cost_factor = np.inf
    """The most of `expected_cost` that it can cost, if its nature sets a limit."""

    faint_margin: float | None = None
    """If set, even this small a rise of the level is examined for harm. See `incidents/spells.py`."""

    draw_seconds = 0.0
    """If the level is not measured but drawn, the time that each draw stands for. See `ContentionBursts`."""

    min_steady_cost = 0.01
    """Faint contention that does not come in bursts is examined only if its `expected_cost` is this much."""

    is_sensitive = False
    """Whether this is a copy from `make_sensitive`, whose contention needs stronger proof of a culprit."""

    min_share_of_loss = 0.0
    """The level's rise must be at least this share of the time that the slowdown cost."""

    can_hurt_prefill_alone = True
    """Whether it can delay first tokens without slowing the later ones."""

    harmless_reason: str | None = None
    """A constructor sets this if the replica does not depend on the resource. See also `was_unused`."""

    def __init__(
        self,
        signals: SegmentSignals,
        detectors: SegmentDetectors,
        level: Floats,
        other_losses: Floats | None = None,
    ) -> None:
        """Both arrays have one value for each window.

        `level` is higher for more contention, and NaN where it could not be seen. `other_losses` is the share
        of time that other causes are known to have cost, for a level that rises by itself under those causes.
        """
        super().__init__(signals, detectors)
        self.level = level
        self._get_bursts = cache(self._read_bursts)
        self.other_losses = np.zeros(len(level)) if other_losses is None else other_losses
        self.baseline = self._get_baseline(signals.learner)
        if self.varies_with_load:
            typical_step = signals.learner.get_typical_step(
                f"{self.level_name}_swing", level, self.data.is_busy
            )
            self.margin = float(np.fmax(self.margin, MARGIN_IN_TYPICAL_STEPS * typical_step))
        self._compare_with_baseline()

    @abstractmethod
    def explain(self, period: CandidatePeriod) -> CauseEvidence | None:
        """Return the evidence for a period that was contended and slow.

        Return None if the replica may have raised the level itself.
        """

    def rank_culprits(self, windows: Mask) -> list[CulpritCandidate]:
        """Return the jobs that may be behind the contention in these windows, the likeliest first."""
        return []

    def estimate_min_cost_factor(self, period: CandidatePeriod) -> float:
        """Return the least share of `expected_cost` that it cost. Other causes are looked for in the rest."""
        return self.cost_factor

    def read_level_by_second(self, counters: SecondCounters) -> Floats | None:
        """Return the level in each second, if it can come in short bursts."""
        return None

    def make_sensitive(self, min_margin: float = 0, baseline: float = np.inf) -> Self:
        """Return a copy that counts faint contention too. It uses `baseline` if that is the lower one."""
        if self.faint_margin is None:
            return self
        sensitive = copy.copy(self)
        sensitive.is_sensitive = True
        sensitive.baseline = float(np.fmin(self.baseline, baseline))
        faint_margin = self.faint_margin + _MIN_FAINT_RISE_RATIO * sensitive.baseline
        sensitive.margin = min(max(faint_margin, min_margin), self.margin)
        sensitive._compare_with_baseline()
        return sensitive

    def mark_observable(self) -> Mask:
        """Mark the windows in which contention would have been seen, so that a low level rules it out."""
        return ~np.isnan(self.level)

    def was_observed(self, windows: Mask) -> bool:
        """Whether contention anywhere in the replica would have been seen in nearly all of these windows."""
        return covers_period(self.mark_observable(), windows) and all(
            was_read_everywhere(self.counters, reading, windows) for reading in self.required_readings
        )

    def was_unused(self, windows: Mask) -> bool:
        """Whether the `harmless_reason` was seen to hold in these windows too, which rules the cause out."""
        return False

    def mark_disturbed(self) -> Mask:
        return super().mark_disturbed() if self.harmless_reason else self.is_contended

    def was_present(self, windows: Mask) -> bool:
        """Whether at least half of those of the windows that have a reading were contended."""
        contended_count = int((windows & self.is_contended).sum())
        measured_count = int((windows & ~np.isnan(self.level)).sum())
        return contended_count > 0 and 2 * contended_count >= measured_count

    @property
    def lost_time_ratio(self) -> Floats:
        """The share of each window that the contention took from the replica, if the level measures time."""
        return self.excess_level

    @property
    def expected_cost(self) -> Floats:
        """The logarithm of the slowdown that `lost_time_ratio` makes."""
        return np.asarray(-np.log1p(-self.lost_time_ratio.clip(max=_MAX_LOST_TIME_RATIO)))

    @property
    def bursts(self) -> ContentionBursts | None:
        """The level second by second. It is read on first use, and shared with all sensitive copies."""
        return self._get_bursts()

    def _read_bursts(self) -> ContentionBursts | None:
        counters = SecondCounters(self.counters)
        level = self.read_level_by_second(counters)
        return (
            None if level is None else ContentionBursts(counters, level, self.data.is_busy, self.draw_seconds)
        )

    def count_bursts(self, run: slice) -> int:
        """Return the number of short bursts in the run, or 0 if the contention did not come in bursts."""
        return self.bursts.count_bursts(run) if self.bursts else 0

    def estimate_stalls(self, period: CandidatePeriod, cost: float) -> Stalls | None:
        """Return the stalls that its bursts made, if it came in bursts and had this cost."""
        if not self.bursts or not cost > 0:
            return None
        count = self.count_bursts(period.run)
        return self.bursts.estimate_stalls(period.run, count, -float(np.expm1(-cost)), period.tpot_seconds)

    def group_stalls(self, stalls: Stalls | None, run: slice) -> Stalls | None:
        """Return the stalls with how many of them each of its bursts made, if that was several."""
        return self.bursts.group_stalls(stalls, run) if stalls and self.bursts else stalls

    @cached_property
    def is_presumed_contended(self) -> Mask:
        """The contended windows, and windows without a reading shortly before or after them."""
        readings = pd.Series(np.where(np.isnan(self.level), np.nan, self.is_contended))
        follows_contention = readings.ffill(limit=_MAX_PRESUMED_WINDOWS) == 1
        precedes_contention = readings.bfill(limit=_MAX_PRESUMED_WINDOWS) == 1
        return np.asarray(follows_contention | precedes_contention)

    def _mark_contended(self) -> Mask:
        return self.level >= self.baseline_factor * self.baseline + self.margin

    def _compare_with_baseline(self) -> None:
        self.is_contended = self._mark_contended()
        self.is_quiet: Mask = self.data.is_busy & ~self.is_contended
        # How far the level is above its baseline. It is zero where it is lower or unknown.
        self.excess_level: Floats = np.nan_to_num(self.level - self.baseline).clip(min=0)
        self.signal = WindowSignal(self.level_label, self.unit, self.level, self.baseline)

    def _get_baseline(self, learner: BaselineLearner) -> float:
        """Return the level when the node is quiet: the lowest that lasted, or zero if it is unknown."""
        max_baseline = self.max_baseline
        is_data_short = self.data.is_busy.sum() * WINDOW_SECONDS < _SHORT_DATA_SECONDS
        if is_data_short and self.unit == "ratio" and self.level_name not in learner.levels:
            max_baseline = min(max_baseline, _MAX_SHORT_DATA_BASELINE_RATIO)
        # Another fault can slow a constant neighbor too. If that set the baseline, all other time would be
        # contended, and none would be left to learn from.
        is_usual = self.data.is_busy & ~(self.other_losses >= self.margin)
        lowest_level = learner.get_lowest_lasting_level(self.level_name, self.level, is_usual)
        baseline = min(float(np.nan_to_num(lowest_level)), max_baseline)
        learner.cap_level(self.level_name, baseline)
        return baseline
