"""What was asked of the replica, and where that was clearly more than usual."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailgauge.analysis.curves import MIN_CLEAN_WINDOWS
from tailgauge.analysis.grid import first_known, nearby_sum, ratio
from tailgauge.analysis.memory import OF_TRAFFIC
from tailgauge.analysis.runs import MIN_WINDOWS, high_scoring, marked
from tailgauge.analysis.watch import Signal, Watch
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.units import Unit
from tailgauge.model.windows import WINDOW_SECONDS

_LEAST_RISE = 0.25
_LEAST_SLACK_DEVIATIONS = 0.75
_MOST_DEVIATIONS = 5  # So that one odd window is no surge.
_UNMISTAKABLE_SCORE = 7
_CLEAR_DEVIATIONS = 3
_LEAST_MISS_RISE = 0.12
_SMOOTHED_WINDOWS = 3
_LAG_WINDOWS = 3


@dataclass(frozen=True)
class Strain(Signal):
    spread: float
    least_rise: float
    doubt: float

    @cached_property
    def unmistakable(self) -> Mask:
        slack = max(_LEAST_SLACK_DEVIATIONS, self.least_rise / self.spread)
        rises = np.nan_to_num((self.values - self.normal - self.doubt) / self.spread, nan=slack - 0.25)
        runs = []
        for rough in high_scoring(np.clip(rises - slack, -3, _MOST_DEVIATIONS), _UNMISTAKABLE_SCORE):
            # Chance adds some windows at each end. The change lies where half of the rise is reached.
            halfway = np.mean(rises[rough].clip(max=2 * _MOST_DEVIATIONS)) / 2
            scores = np.clip(rises[rough] - max(slack, halfway), -3, _MOST_DEVIATIONS)
            parts = high_scoring(scores, _UNMISTAKABLE_SCORE) or [slice(0, len(scores))]
            runs += [slice(rough.start + part.start, rough.start + part.stop) for part in parts]
        return marked([run for run in runs if run.stop - run.start >= MIN_WINDOWS], len(rises))

    def rose(self, run: slice) -> bool:
        """A backlog outlasts its burst, so each length is tried rather than the whole run."""
        values = self.values[run][~np.isnan(self.values[run])]
        lengths = np.arange(1, len(values) + 1)
        rises = np.cumsum(values) / lengths - self.normal - self.doubt
        clear = (rises >= self.least_rise) & (rises * np.sqrt(lengths) >= _CLEAR_DEVIATIONS * self.spread)
        return bool((clear & (lengths >= MIN_WINDOWS)).any())


class Demand:
    def __init__(self, watch: Watch) -> None:
        self._memory = watch.memory
        case = watch.case
        traffic, engine = case.traffic, case.engine
        # Windows that were disturbed count too: leaving them out could leave out the busier ones.
        self._usual: Mask = case.grid.edges[1:] <= case.horizon

        sampled = case.spans_settled.any() and not case.paces.spans_complete.any()

        def arriving(name: str, what: str, amounts: Floats | Mask) -> Strain:
            rates = np.where(case.spans_settled, traffic.by_arrival(amounts) / WINDOW_SECONDS, np.nan)
            return self._strain(name, what + (" in traces" if sampled else ""), "per_second", rates)

        # Unlike the batch, what arrives does not grow when something else slows the replica.
        self.requests = arriving("requests", "Requests arriving", ~traffic.refused)
        self.prompt_tokens = arriving("prompt_tokens", "Prompt tokens arriving", traffic.prompt_tokens)
        self.output_tokens = arriving("output_tokens", "Output tokens asked for", traffic.output_tokens)
        self.arriving = (self.requests, self.prompt_tokens, self.output_tokens)
        # These also count requests without spans, but rise too when a backlog is worked off.
        self.prefilled = self._strain(
            "prefilled", "Prompt tokens computed", "per_second", engine.by_window(engine.prefill)
        )
        self.produced = self._strain(
            "produced", "Tokens produced", "per_second", engine.by_window(engine.tokens)
        )
        self.served = (self.prefilled, self.produced)

        missed = ratio(
            traffic.by_arrival(traffic.prefill_tokens),
            traffic.by_arrival(traffic.prompt_tokens * ~np.isnan(traffic.cached_tokens)),
        )
        counted = 1 - case.counters.average(case.counters.engines, "prefix_cache_hit_ratio")
        self.misses = self._strain(
            "cache_misses",
            "Prompt tokens that missed the prefix cache",
            "ratio",
            np.minimum(first_known(counted, missed), 1),
            _LEAST_MISS_RISE,
        )
        self.preemptions = self._strain(
            "preemptions",
            "Preemptions",
            "per_second",
            case.counters.total(case.counters.engines, "preemptions_per_second"),
            0.02,
        )
        self.batch = watch.signal(f"{OF_TRAFFIC}batch", "Requests decoding at once", "count", case.batch_size)
        self.waiting = watch.signal(
            f"{OF_TRAFFIC}waiting", "Requests waiting", "count", engine.by_window(engine.waiting)
        )
        self.kv_cache = watch.signal(
            f"{OF_TRAFFIC}kv_cache", "KV cache in use", "ratio", engine.by_window(engine.kv_cache)
        )

    def _strain(self, name: str, what: str, unit: Unit, values: Floats, least_rise: float = 0) -> Strain:
        seen = self._memory.seen(values, self._usual)
        usual, spread = np.nan, np.nan
        if enough := len(seen) >= MIN_CLEAN_WINDOWS:
            # Neither a median of short means nor the size of steps between windows is moved by a burst.
            means = nearby_sum(seen, _SMOOTHED_WINDOWS) / nearby_sum(np.ones(len(seen)), _SMOOTHED_WINDOWS)
            usual = float(np.median(means))
            steps = np.abs(seen[_LAG_WINDOWS:] - seen[:-_LAG_WINDOWS])
            spread = 0.95 * float(np.minimum(steps, np.quantile(steps, 0.9)).mean())
        usual = self._memory.level(f"{OF_TRAFFIC}{name}", lambda: usual)
        spread = self._memory.level(f"{OF_TRAFFIC}{name}_spread", lambda: spread)
        # A usual level from the first minute or two may itself be off.
        doubt = self._memory.level(
            f"{OF_TRAFFIC}{name}_doubt", lambda: 2 * spread / np.sqrt(len(seen)) if enough else np.nan
        )
        least_rise = max(least_rise, (_LEAST_RISE * usual if unit != "ratio" else 0), 1e-9)
        return Strain(what, unit, values, usual, max(spread, least_rise / 2), least_rise, doubt)
