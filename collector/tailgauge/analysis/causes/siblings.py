"""Evidence from the replicas that serve the same deployment on other nodes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tailgauge.analysis.causes.shared_paths import ASK_THE_PROVIDER
from tailgauge.analysis.causes.suspect import Evidence
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import measurement
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Measurement
from tailgauge.model.units import counted
from tailgauge.model.windows import WINDOW_US

_UNMOVED = 0.07
_ENOUGH_WINDOWS = 12


class Siblings:
    def __init__(self, windows: Sequence[pd.DataFrame]) -> None:
        self._windows = windows

    def slowdowns(self, period: Period) -> list[float]:
        """Of those that were judged for a minute of the period, or half of it."""
        span = period.case.grid.range_of(period.run)
        found = []
        for frame in self._windows:
            rows = frame[frame["start_unix_us"].between(*span, inclusive="left")]
            ratios = (rows["observed_tpot_seconds"] / rows["expected_tpot_seconds"]).dropna()
            if len(ratios) >= min((span.end_us - span.start_us) / WINDOW_US / 2, _ENOUGH_WINDOWS):
                found.append(float(np.exp(np.log(ratios).mean())))
        return found

    def measured(self, period: Period) -> list[Measurement]:
        slowest = max(self.slowdowns(period), default=np.nan)
        return measurement("Highest slowdown of its siblings on other nodes", slowest, 1, "times")

    def evidence(self, period: Period) -> Evidence | None:
        others = self.slowdowns(period)
        if (
            not others
            or period.basis != "tpot"
            or max(others) - 1 > max(_UNMOVED, (period.decode.value - 1) / 4)
        ):
            return None
        return Evidence(
            Cause.HIDDEN_CONTENTION,
            f"while {counted(len(others), 'sibling')} elsewhere did not slow and nothing on its own node"
            " accounts for it, which is consistent with contention that this machine cannot see",
            ASK_THE_PROVIDER,
            self.measured(period),
        )
