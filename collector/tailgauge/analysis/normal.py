"""How each window compares with the replica's normal: for its load, and outright."""

import numpy as np

from tailgauge.analysis.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.fit import center_and_deviation
from tailgauge.analysis.memory import OF_TRAFFIC
from tailgauge.analysis.slowdown import MIN_SLOWDOWN, best_of
from tailgauge.analysis.watch import Watch
from tailgauge.model.arrays import Floats, Mask

_MIN_PREFILL_SLOWDOWN = 1.15
_FAR_ABOVE_TPOT = 1.3
_FAR_ABOVE_TTFT = 2.0
_NOTICEABLE_TTFT_SECONDS = 0.1
_RAISED_TPOT = 1.5
_POOR_FIT = 0.7
_STEADY = 0.04


class Normal:
    def __init__(self, watch: Watch, disturbed: Mask) -> None:
        self._memory = memory = watch.memory
        case, paces = watch.case, watch.case.paces
        decodes, prefills, totals, engine = (
            [(pace, memory.curve(pace, disturbed)) for pace in group]
            for group in (paces.decode, paces.prefill, paces.prefill_totals, [paces.engine])
        )
        self.learning = not any(curve for _, curve in (*decodes, *engine))
        self.decode = best_of(decodes, MIN_SLOWDOWN).blended(best_of(engine, MIN_SLOWDOWN))
        self.prefill = best_of(prefills, _MIN_PREFILL_SLOWDOWN).blended(
            best_of(totals, _MIN_PREFILL_SLOWDOWN)
        )
        self.slow = self.decode.slow_among(self.decode.judged)
        self.undisturbed: Mask = self.decode.judged & ~self.slow & ~disturbed

        self.usual_tpot_seconds, tpot_limit = self._usual_and_limit("tpot", case.tpot_seconds)
        self.usual_ttft_seconds, ttft_limit = self._usual_and_limit("ttft", case.traffic.window_ttft_seconds)
        self._tpot_limit_seconds = np.maximum(tpot_limit, _FAR_ABOVE_TPOT * self.usual_tpot_seconds)
        self._ttft_limit_seconds = np.max(
            [
                ttft_limit,
                _FAR_ABOVE_TTFT * self.usual_ttft_seconds,
                self.usual_ttft_seconds + _NOTICEABLE_TTFT_SECONDS,
            ]
        )
        # A lower bar, as users feel half as much again even where latency always swings widely.
        tpot_bar = np.minimum(self._tpot_limit_seconds, _RAISED_TPOT * self.usual_tpot_seconds)
        self.far_above: Mask = self.decode.judged & (
            (case.tpot_seconds > self._tpot_limit_seconds)
            | (case.traffic.window_ttft_seconds > self._ttft_limit_seconds)
        )
        self.raised: Mask = self.far_above | (self.decode.judged & (case.tpot_seconds > tpot_bar))

        # Sampled traces hide most of the load. Without the engine's series, that shows only as a poor fit.
        usual_swing = np.log(tpot_limit / self.usual_tpot_seconds) / 3
        fit_swing = min((curve.deviation for _, curve in decodes if curve), default=np.nan)
        self.sees_the_load = any(curve for _, curve in engine) or not fit_swing > _POOR_FIT * max(
            usual_swing, _STEADY
        )

    def far_above_usual(self, tpot_seconds: float, ttft_seconds: float) -> bool:
        return bool(tpot_seconds > self._tpot_limit_seconds or ttft_seconds > self._ttft_limit_seconds)

    def _usual_and_limit(self, name: str, seconds: Floats) -> tuple[float, float]:
        """The median, and three robust deviations above it."""
        seen = np.log(self._memory.seen(seconds, self.undisturbed & (seconds > 0)))
        center, deviation = center_and_deviation(seen) if len(seen) >= MIN_CLEAN_WINDOWS else (np.nan, np.nan)
        return (
            self._memory.level(f"{OF_TRAFFIC}{name}", lambda: np.exp(center)),
            self._memory.level(f"{OF_TRAFFIC}{name}_limit", lambda: np.exp(center + 3 * deviation)),
        )
