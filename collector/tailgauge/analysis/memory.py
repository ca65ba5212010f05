"""Everything that counts as normal passes through here, so that it can be stored, kept or learned anew."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailgauge.analysis.curves import MIN_CLEAN_WINDOWS, learn_curve
from tailgauge.analysis.grid import quantile_known
from tailgauge.analysis.paces import Pace
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.baselines import Baseline, Curve

OF_TRAFFIC = "traffic."  # Levels that depend on what a replica is sent, so a sibling's do not apply.


class Memory:
    """What the baseline lacks is learned from the data at hand. With `relearn`, so is all that can be.

    `sound` are the windows in which nothing was wrong with the replica, and `calm` those of them
    in which its traffic caused no incident either.
    """

    def __init__(self, known: Baseline, sound: Mask, calm: Mask, relearn: bool = False) -> None:
        self.levels, self.curves = dict(known.levels), dict(known.curves)
        self.sound, self.calm = sound, calm
        self._relearn = relearn

    def level(self, name: str, learn: Callable[[], float]) -> float:
        if (self._relearn or name not in self.levels) and np.isfinite(learned := learn()):
            self.levels[name] = float(learned)
        return self.levels.get(name, np.nan)

    def cap(self, name: str, highest: float) -> None:
        if name in self.levels:
            self.levels[name] = min(self.levels[name], highest)

    def typical(self, name: str, values: Floats, where: Mask, share: float = 0.5) -> float:
        def learn() -> float:
            seen = self.seen(values, where)
            return quantile_known(seen, share) if self._suffices(name, seen) else np.nan

        return self.level(name, learn)

    def lowest_lasting(self, name: str, values: Floats, where: Mask) -> float:
        """The lowest level that lasted long enough to learn from, however long it was higher afterwards."""

        def learn() -> float:
            if not self._suffices(name, seen := self.seen(values, where)):
                return np.nan
            return float(
                np.median(sliding_window_view(seen, min(MIN_CLEAN_WINDOWS, len(seen))), axis=1).min()
            )

        return self.level(name, learn)

    def curve(self, pace: Pace, disturbed: Mask) -> Curve | None:
        known = self.curves.get(pace.name)
        if (self._relearn or not known) and (learned := learn_curve(pace, disturbed | ~self.sound, known)):
            self.curves[pace.name] = learned
        return self.curves.get(pace.name)

    def seen(self, values: Floats, where: Mask) -> Floats:
        return values[where & self.calm & ~np.isnan(values)]

    def _suffices(self, name: str, seen: Floats) -> bool:
        return len(seen) >= (MIN_CLEAN_WINDOWS if name in self.levels else 1)
