"""A node's counters by window."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from tailgauge.analysis.grid import Grid, ratio
from tailgauge.analysis.owners import Owners
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series


class Counters(Owners):
    """Every array is by window, with NaN where nothing was measured."""

    def __init__(self, replica: Replica, node_series: Sequence[Series], grid: Grid) -> None:
        cut = (series.within(grid.range_of(slice(0, grid.size))) for series in node_series)
        super().__init__(replica, [series for series in cut if len(series.samples)])
        self.grid = grid
        self._means: dict[tuple[Series, str], Floats] = {}
        self._covered: dict[Series, Mask] = {}

    def mean(self, series: Series, metric: str) -> Floats:
        if (series, metric) not in self._means:
            self._means[series, metric] = self.grid.mean(series.samples, metric)
        return self._means[series, metric]

    def highest(self, group: Iterable[Series], metric: str) -> Floats:
        return reduce(np.fmax, (self.mean(series, metric) for series in group), self.grid.unknown())

    def lowest(self, group: Iterable[Series], metric: str) -> Floats:
        return reduce(np.fmin, (self.mean(series, metric) for series in group), self.grid.unknown())

    def total(self, group: Iterable[Series], metric: str) -> Floats:
        sums, known = self._sums(group, metric)
        return np.where(known > 0, sums, np.nan)

    def average(self, group: Iterable[Series], metric: str) -> Floats:
        return ratio(*self._sums(group, metric))

    def reported(self, group: Iterable[Series]) -> Mask:
        """Windows in which one of the series has a sample, whatever its values."""
        covered = np.zeros(self.grid.size, bool)
        for series in group:
            if series not in self._covered:
                self._covered[series] = self.grid.covered(series.samples)
            covered |= self._covered[series]
        return covered

    def _sums(self, group: Iterable[Series], metric: str) -> tuple[Floats, Floats]:
        sums, known = np.zeros(self.grid.size), np.zeros(self.grid.size)
        for series in group:
            values = self.mean(series, metric)
            sums += np.nan_to_num(values)
            known += ~np.isnan(values)
        return sums, known
