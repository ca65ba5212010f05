"""A replica's normal, learned from its uncontended windows, and how each window compares with it."""

from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.fit import center_and_deviation, robust_fit
from tailgauge.analysis.grid import quantile_known, ratio
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask

MIN_CLEAN_REQUESTS = 30
MIN_CLEAN_WINDOWS = 6
MIN_SLOWDOWN = 1.12
_FAR_ABOVE_TPOT = 1.3
_FAR_ABOVE_TTFT = 2.0
_NOTICEABLE_TTFT_SECONDS = 0.1
_RAISED_TPOT = 1.5


@dataclass(frozen=True)
class Baseline:
    """Arrays are by window."""

    slowdown: Floats  # Observed over expected for the replica's own load.
    slowdown_limit: float
    usual_tpot_seconds: float
    tpot_limit_seconds: float
    usual_ttft_seconds: float
    ttft_limit_seconds: float
    smallest_batch_size: float  # Outside these the model is guessing.
    largest_batch_size: float

    @property
    def judged(self) -> Mask:
        return ~np.isnan(self.slowdown)

    @property
    def slow(self) -> Mask:
        return self.slowdown > self.slowdown_limit

    def far_above_usual(self, tpot_seconds: float, ttft_seconds: float) -> bool:
        return tpot_seconds > self.tpot_limit_seconds or ttft_seconds > self.ttft_limit_seconds

    def raised(self, tpot_seconds: Floats, ttft_seconds: Floats) -> Mask:
        """A lower bar, as users feel half as much again even where latency always swings widely."""
        tpot_bar = min(self.tpot_limit_seconds, _RAISED_TPOT * self.usual_tpot_seconds)
        return (tpot_seconds > tpot_bar) | (ttft_seconds > self.ttft_limit_seconds)


def learn_baseline(traffic: Traffic, contended: Mask) -> Baseline | None:
    """None while too little clean data is left: a neighbor that is learned as normal is never found."""
    grid, judgeable = traffic.grid, traffic.judgeable
    clean = judgeable & ~grid.touches(traffic.first_token, traffic.end, contended)
    if clean.sum() < MIN_CLEAN_REQUESTS:
        return None
    fit = robust_fit(traffic.load[clean], traffic.tpot_seconds[clean])
    expected_seconds = fit.predict(traffic.load) * traffic.gaps

    def slowdown_of(which: Mask) -> Floats:
        observed, expected = (
            traffic.over_decodes(seconds, which) for seconds in (traffic.decode_seconds, expected_seconds)
        )
        return np.where(
            (grid.edges[1:] <= traffic.horizon) & (observed > 0), ratio(observed, expected), np.nan
        )

    slowdown = slowdown_of(judgeable)
    # A long request carries a neighbor's slowdown into quiet windows, so the limit is from clean ones only.
    clean_slowdown = slowdown_of(clean)
    clean_windows = ~np.isnan(clean_slowdown) & ~np.isnan(slowdown) & (traffic.window_tokens > 0)
    if clean_windows.sum() < MIN_CLEAN_WINDOWS:
        return None

    slowdown_limit = max(_usual_and_limit(clean_slowdown[clean_windows], 1.0)[1], MIN_SLOWDOWN)
    normal = clean_windows & (slowdown <= slowdown_limit)
    usual_tpot, tpot_limit = _usual_and_limit(traffic.window_tpot_seconds[normal], _FAR_ABOVE_TPOT)
    usual_ttft, ttft_limit = _usual_and_limit(traffic.window_ttft_seconds[normal], _FAR_ABOVE_TTFT)
    return Baseline(
        slowdown=slowdown,
        slowdown_limit=slowdown_limit,
        usual_tpot_seconds=usual_tpot,
        tpot_limit_seconds=tpot_limit,
        usual_ttft_seconds=usual_ttft,
        ttft_limit_seconds=float(np.maximum(ttft_limit, usual_ttft + _NOTICEABLE_TTFT_SECONDS)),
        smallest_batch_size=quantile_known(traffic.window_batch_size[normal], 0.02),
        largest_batch_size=quantile_known(traffic.window_batch_size[normal], 0.98),
    )


def _usual_and_limit(values: Floats, least_factor: float) -> tuple[float, float]:
    """The median, and a limit that is above it by both the factor and three robust deviations."""
    positive = values[values > 0]
    if not len(positive):
        return np.nan, np.nan
    center, deviation = center_and_deviation(np.log(positive))
    return float(np.exp(center)), float(np.exp(center) * max(least_factor, np.exp(3 * deviation)))
