"""Turns an exporter's raw series into columns of values at common times, and those into a `Series`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.names import clean_name
from tailgauge.model.telemetry.samples import MetricMatrix, Samples, Series, SeriesKey
from tailgauge.readers.prometheus.exporters.queries import LOOKBACK_MS
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge_agent.shared.protocol import METRICS, ORIGIN_LABEL, PROMETHEUS_ORIGIN

# A sample repeats another scrape's if it is nearer to it than this share of the scrape interval.
_MIN_DISTANCE_RATIO = 0.75


def combine_times(copies: Iterable[RawSeries]) -> Ints:
    """Return the scrape times of series that measure the same thing, with only one scraper at a time.

    Two jobs, or a pair of Prometheus servers, often scrape one exporter. Its series also get new labels when
    its pod is replaced. The longest series counts, and the others fill in where it has nothing.
    """
    longest, *others = sorted(copies, key=lambda copy: -len(copy.values))
    times_ms = longest.time_unix_ms
    for other in others:
        other_ms = other.time_unix_ms
        if np.array_equal(other_ms, times_ms):
            continue
        min_distance_ms = _MIN_DISTANCE_RATIO * np.median(np.diff(times_ms)) if len(times_ms) > 1 else 1
        bounds_ms = np.concatenate([[-np.inf], times_ms, [np.inf]])
        following = np.searchsorted(bounds_ms, other_ms)
        distances_ms = np.minimum(bounds_ms[following] - other_ms, other_ms - bounds_ms[following - 1])
        times_ms = np.union1d(times_ms, other_ms[distances_ms >= min_distance_ms])
    return times_ms


def read_at(series: RawSeries, times_ms: Ints) -> Floats:
    """Return the series' value at each time, or NaN where it has no sample at exactly that time."""
    if np.array_equal(series.time_unix_ms, times_ms):
        return series.values
    indexes = np.searchsorted(series.time_unix_ms, times_ms).clip(max=len(series.values) - 1)
    return np.where(series.time_unix_ms[indexes] == times_ms, series.values[indexes], np.nan)


def combine_copies(copies: Sequence[RawSeries]) -> RawSeries:
    """Return one series in place of several that measure the same thing."""
    if len(copies) == 1:
        return copies[0]
    times_ms = combine_times(copies)
    values = np.fmax.reduce([read_at(copy, times_ms) for copy in copies])
    return replace(copies[0], time_unix_ms=times_ms, values=values)


def subtract_previous(values: Floats | Ints) -> Floats:
    """Return each value less the one before it, and NaN for the first."""
    differences = np.full(len(values), np.nan)
    differences[1:] = values[1:] - values[:-1]
    return differences


def measure_intervals_ms(times_ms: Ints) -> Floats:
    """Return the time since the sample before each, or NaN if there was none within the lookback."""
    intervals_ms = subtract_previous(times_ms)
    return np.where(intervals_ms <= LOOKBACK_MS, intervals_ms, np.nan)


def compute_increases(totals: Floats) -> Floats:
    """Return how much a counter rose since the value before each. It is unknown across a reset."""
    increases = subtract_previous(totals)
    return np.asarray(np.where(increases >= 0, increases, np.nan))


def compute_rates(counter: RawSeries, times_ms: Ints) -> Floats:
    """Return a counter's rise per second between each time and the one before it.

    Where the counter was sampled at other times, it is taken to have risen evenly between its samples.
    """
    own_ms = counter.time_unix_ms
    increases = compute_increases(counter.values)
    own_rates = divide(increases * 1000, measure_intervals_ms(own_ms))
    if np.array_equal(own_ms, times_ms):
        return own_rates
    is_known = ~np.isnan(own_rates)

    def sum_between_times(amounts: Floats) -> Floats:
        totals = np.interp(times_ms, own_ms, np.cumsum(np.where(is_known, amounts, 0)))
        return subtract_previous(totals)

    known_ms = sum_between_times(measure_intervals_ms(own_ms))
    return divide(sum_between_times(increases) * 1000, known_ms.round())


def divide(numerators: Floats, denominators: Floats) -> Floats:
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.nan))


def build_series(
    key: SeriesKey,
    labels: Mapping[str, str],
    times_ms: Ints,
    intervals_ms: Floats,
    columns: Mapping[str, Floats],
    is_wanted: Mask,
) -> list[Series]:
    """Return a series of the wanted samples, or nothing if there are none. Impossible values are unknown."""
    is_wanted = is_wanted & ~np.isnan(intervals_ms)
    if not is_wanted.any():
        return []
    rows = {}
    for name, column in columns.items():
        values = column[is_wanted]
        is_possible = (values >= METRICS[name].minimum) & (values <= METRICS[name].maximum)
        if is_possible.any():
            rows[name] = np.where(is_possible, values, np.nan)
    matrix = np.array(list(rows.values()), np.float32).reshape(len(rows), np.count_nonzero(is_wanted))
    samples = Samples(
        times_ms[is_wanted], intervals_ms[is_wanted].astype(np.int64), MetricMatrix(tuple(rows), matrix)
    )
    gpu = clean_name(key.gpu) if key.gpu else None
    all_labels = {name: clean_name(value) for name, value in labels.items() if value}
    all_labels |= {ORIGIN_LABEL: PROMETHEUS_ORIGIN} | ({"gpu": gpu} if gpu else {})
    return [Series(key._replace(id=clean_name(key.id), gpu=gpu), all_labels, samples)]
