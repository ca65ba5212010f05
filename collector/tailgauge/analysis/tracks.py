"""Windows and samples as tracks. Each step keeps its mean and its worst moment."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.grid import Grid, ratio
from tailgauge.model.arrays import Floats
from tailgauge.model.samples import Series
from tailgauge.model.times import DAY_US, SECOND_US, Range, ceil_to
from tailgauge.model.tracks import Line, Track

EXPECTED = "expected for its load"

_MAX_STEPS = 300
_STEPS_SECONDS = (
    0.25,
    0.5,
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    1200,
    1800,
    3600,
    7200,
    10800,
    21600,
    43200,
)


class Level(NamedTuple):
    means: Floats
    peaks: Floats | None = None


class Panel(NamedTuple):
    title: str
    unit: str
    scale: float  # From the stored unit to the one shown.
    lines: Mapping[str, str]  # Metric: label.
    why_missing: str  # Without this, it is left out where nothing was measured.
    full_scale: float | None = None


@dataclass(frozen=True)
class Steps:
    span: Range
    step_us: int

    @classmethod
    def over(cls, span: Range, grain_us: int, most: int = _MAX_STEPS) -> "Steps":
        """A round step that is made of whole grains."""
        needed_us = max(span.length_us // most, 1)
        fitting = (round(seconds * SECOND_US) for seconds in _STEPS_SECONDS)
        step_us = next(
            (one for one in fitting if one >= needed_us and one % grain_us == 0), ceil_to(needed_us, DAY_US)
        )
        return cls(span.outer(step_us), step_us)

    @property
    def starts_us(self) -> range:
        return range(*self.span, self.step_us)

    def of_windows(self, levels: pd.DataFrame) -> Callable[[str], Level]:
        """`levels` are by the start of each step."""
        whole = levels.reindex(self.starts_us)

        def level(name: str) -> Level:
            peaks = whole.get(f"peak_{name}")
            return Level(whole[name].to_numpy(float), None if peaks is None else peaks.to_numpy(float))

        return level

    def of_samples(self, group: Iterable[Series], metric: str, worst: np.ufunc = np.fmax) -> Level:
        """The mean over the series, and the worst sample of any."""
        count, grid = len(self.starts_us), Grid(self.span.start_us, 0)
        edges = np.arange(count + 1) * self.step_us / SECOND_US
        sums, known, peaks = np.zeros(count), np.zeros(count), np.full(count, np.nan)
        for samples in (one.samples for one in group if metric in one.samples.values):
            means = grid.mean_between(samples, metric, edges)
            sums, known, peaks = sums + np.nan_to_num(means), known + ~np.isnan(means), worst(peaks, means)
            steps = (samples.time_unix_ms * 1000 - 1 - self.span.start_us) // self.step_us
            inside = (steps >= 0) & (steps < count)
            worst.at(peaks, steps[inside], samples.values[metric][inside].astype(float))
        return Level(ratio(sums, known), peaks)

    def track(self, panel: Panel, level_of: Callable[[str], Level]) -> Track:
        return self.track_of(
            panel, [line_of(label, level_of(name), panel.scale) for name, label in panel.lines.items()]
        )

    def track_of(self, panel: Panel, lines: Sequence[Line]) -> Track:
        measured = [line for line in lines if any(value is not None for value in line.means)]
        return Track(
            title=panel.title,
            unit=panel.unit,
            start_unix_ms=self.span.start_us // 1000,
            step_ms=self.step_us // 1000,
            lines=measured,
            full_scale=panel.full_scale,
            note="" if measured else panel.why_missing,
        )


def line_of(label: str, level: Level, scale: float) -> Line:
    def listed(values: Floats) -> list[float | None]:
        return [float(f"{value:.4g}") if value == value else None for value in (values * scale).tolist()]

    means = listed(level.means)
    if label == EXPECTED:
        return Line(label=label, means=means, role="expected")
    if level.peaks is None or np.allclose(level.peaks, level.means, rtol=1e-3, equal_nan=True):
        return Line(label=label, means=means)
    return Line(label=label, means=means, peaks=listed(level.peaks))


def highest(levels: Sequence[Level]) -> Level:
    peaks = [one.means if one.peaks is None else one.peaks for one in levels]
    return Level(reduce(np.fmax, (one.means for one in levels)), reduce(np.fmax, peaks))


def worth_showing(tracks: Iterable[Track]) -> list[Track]:
    return [track for track in tracks if track.lines or track.note]
