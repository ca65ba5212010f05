"""An engine's latency and load at each scrape, and a quick estimate of what a baseline expects."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan, sum_nearby
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.telemetry.samples import Series

_MIN_FIT_ROWS = 12
_MIN_PREDICTION = 1e-6  # It keeps a prediction above zero, so that its logarithm exists.


class EngineScrapes:
    """The samples of one engine or rank. Each array has a value for each sample, or NaN if it is unknown."""

    def __init__(self, series: Series) -> None:
        self.samples = samples = series.samples
        self.rank = series.labels.get("rank")
        self.seconds: Floats = samples.interval_ms / 1000
        self.middles_ms = samples.time_unix_ms - samples.interval_ms // 2
        self.token_rate = self.read("output_tokens_per_second")
        self.is_busy: Mask = self.token_rate > 0
        # Their ratio is the mean token gap. Not every engine counts the first two.
        self.batch_size = coalesce(self.read("requests_decoding"), self.read("requests_running"))
        self.gap_rate = coalesce(self.read("token_gaps_per_second"), self.token_rate)
        # The full analysis does not judge a sample with under a second of decoding, or without a whole gap.
        is_usable = np.minimum(self.batch_size, self.gap_rate) * self.seconds >= 1
        self.gap_seconds = np.where(is_usable, divide_or_nan(self.batch_size, self.gap_rate), np.nan)
        self.prompt_rate = self.read("first_tokens_per_second")
        self.ttft_seconds = divide_or_nan(self.read("ttft_seconds_per_second"), self.prompt_rate)

    def read(self, metric: str) -> Floats:
        values = self.samples.values.get(metric)
        return np.full(len(self.samples), np.nan) if values is None else values.astype(float)

    def read_highest(self, group: Sequence[Series], metric: str) -> Floats:
        """Return the highest value that any of some other series had in the middle of each sample."""
        highest = np.full(len(self.samples), np.nan)
        for series in group:
            values = series.samples.values.get(metric)
            if values is None or not (is_known := ~np.isnan(values)).any():
                continue
            ends_ms = series.samples.time_unix_ms[is_known]
            following = np.minimum(np.searchsorted(ends_ms, self.middles_ms), len(ends_ms) - 1)
            lead_ms = ends_ms[following] - self.middles_ms
            is_covered = (lead_ms >= 0) & (lead_ms <= series.samples.interval_ms[is_known][following])
            highest = np.fmax(highest, np.where(is_covered, values[is_known][following], np.nan))
        return highest

    def average(self, values: Floats, count: int, weights: Floats | None = None) -> Floats:
        """Return the mean of the known values among about `count` samples around each one."""
        is_known = ~np.isnan(values)
        weights = 1.0 * is_known if weights is None else np.where(is_known & (weights > 0), weights, 0)
        sums = _sum_around(np.where(is_known, values, 0) * weights, count)
        return divide_or_nan(sums, _sum_around(weights, count))

    @cached_property
    def load_terms(self) -> Floats:
        """A row for each sample, of what makes its tokens slower. These follow the baseline's own terms."""
        gaps_per_step = divide_or_nan(self.gap_rate, self.read("steps_per_second"))
        batch_size = np.maximum(self.batch_size, np.fmax(gaps_per_step, 1))
        cache_per_request = divide_or_nan(
            sum_nearby(self.read("kv_cache_ratio"), 1), sum_nearby(self.read("requests_running"), 1)
        )
        prefill_per_step = np.nan_to_num(
            divide_or_nan(self.read("prefill_tokens_per_second") * batch_size, self.gap_rate)
        )
        hit_ratio = np.nan_to_num(self.read("prefix_cache_hit_ratio"))
        context = np.nan_to_num(coalesce(cache_per_request * batch_size, self.read("kv_cache_ratio")))
        terms = [batch_size, np.log(batch_size), context, prefill_per_step, prefill_per_step * hit_ratio]
        return np.column_stack([np.ones(len(batch_size)), *terms])


def fit_linear(terms: Floats, targets: Floats) -> Floats:
    """Return the coefficients that give positive targets with the least relative error, or NaN if too few."""
    is_usable = (targets > 0) & ~np.isnan(terms).any(axis=1)
    if is_usable.sum() < _MIN_FIT_ROWS:
        return np.full(terms.shape[1], np.nan)
    scaled_terms = terms[is_usable] / targets[is_usable, np.newaxis]
    return np.asarray(np.linalg.lstsq(scaled_terms, np.ones(len(scaled_terms)))[0])


def predict_linear(terms: Floats, coefficients: Floats) -> Floats:
    return np.asarray(np.maximum(terms @ coefficients, _MIN_PREDICTION))


def _sum_around(values: Floats, count: int) -> Floats:
    padded = np.concatenate([np.zeros(count // 2 + 1), values, np.zeros((count - 1) // 2)])
    totals = np.cumsum(padded)
    return totals[count:] - totals[:-count]
