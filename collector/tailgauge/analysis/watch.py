"""A case seen beside its normal."""

from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.case import Case
from tailgauge.analysis.grid import mean_known
from tailgauge.analysis.memory import Memory
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Measurement
from tailgauge.model.units import Unit, format_amount


@dataclass(frozen=True)
class Signal:
    """Something by window, and its usual level."""

    what: str
    unit: Unit
    values: Floats
    normal: float

    def mean(self, windows: Mask) -> float:
        return mean_known(self.values[windows])

    def measured(self, windows: Mask) -> list[Measurement]:
        return measurement(self.what, self.mean(windows), self.normal, self.unit)

    def worded(self, windows: Mask, after: str = "") -> str:
        usually = "" if np.isnan(self.normal) else f" (usually {format_amount(self.normal, self.unit)})"
        return f"{format_amount(self.mean(windows), self.unit)}{after}{usually}"


def measurement(what: str, value: float, normal: float, unit: Unit) -> list[Measurement]:
    """Empty if it is unknown."""
    if not np.isfinite(value):
        return []
    usual = float(f"{normal:.4g}") if np.isfinite(normal) else None
    return [Measurement(what=what, value=float(f"{value:.4g}"), normal=usual, unit=unit)]


@dataclass(frozen=True)
class Watch:
    case: Case
    memory: Memory

    def signal(self, name: str, what: str, unit: Unit, values: Floats) -> Signal:
        """`name` is stored with the baseline."""
        return Signal(what, unit, values, self.memory.typical(name, values, self.case.busy))
