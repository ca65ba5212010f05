"""Counts what an engine's histograms gained between some of its scrapes.

Buckets are most of an engine's series. Their counts are cumulative, so reading them only once in each step of
a minute or more loses nothing but resolution, provided that they are also read just before each restart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.readers.prometheus.counters import Counters
from tailgauge.readers.prometheus.scrapes import MAX_GAP_MS, Row, Scrapes, Table
from tailgauge_agent.shared.engines.series import Histogram, find_histograms, split_by_rank
from tailgauge_agent.shared.protocol import LONG_GAP_FACTOR

# The step of the samples that are stored. Roll-ups and objectives count by the minute.
STORED_STEP_MS = 60_000
# The step for a range that is analyzed at once and is up to so long. Longer ranges take the last.
_STEPS_BY_LENGTH_MS = {3 * 3_600_000: 0, 2 * 86_400_000: STORED_STEP_MS}
_LONGEST_STEP_MS = 300_000


class HistogramSteps(NamedTuple):
    """Divides time into the steps that `latency` samples cover. A step includes its end and not its start."""

    step_ms: int  # Steps end at its multiples. With 0, each scrape gives a sample.
    extra_ends_ms: tuple[int, ...] = ()  # A step that holds one of these times is cut in two there.

    def find_ends_ms(self, times_ms: Ints) -> Ints:
        """Returns the end of the step that holds each time."""
        ends_ms = -(-times_ms // self.step_ms) * self.step_ms if self.step_ms else times_ms
        for end_ms in self.extra_ends_ms:
            ends_ms = np.where(times_ms <= end_ms, np.minimum(ends_ms, end_ms), ends_ms)
        return ends_ms


class HistogramKey(NamedTuple):
    """Identifies one histogram of an engine."""

    rank: str | None
    metric: str
    edges_seconds: tuple[float, ...]


class HistogramCounts(NamedTuple):
    """What one histogram gained in some intervals, each of which ends at a scrape."""

    columns: Ints  # The indexes of those scrapes.
    start_ms: Ints
    counts: Floats  # A row for each bucket. They are not cumulative.
    sum_seconds: Floats


class _Run(NamedTuple):
    """Consecutive readings of a histogram, in which it has the same series."""

    columns: Ints
    sum_positions: set[int]
    totals: Floats  # The cumulative count of each bucket, and last the sum.


def choose_histogram_steps(start_ms: int, end_ms: int) -> HistogramSteps:
    """Returns the steps for a range that is read on its own. They count all of it, and nothing outside it."""
    fitting_steps_ms = (step for length, step in _STEPS_BY_LENGTH_MS.items() if end_ms - start_ms <= length)
    return HistogramSteps(next(fitting_steps_ms, _LONGEST_STEP_MS), (start_ms, end_ms))


def choose_histogram_scrapes(
    scrapes: Scrapes, counters: Counters, steps: HistogramSteps, start_ms: int, end_ms: int
) -> Ints:
    """Returns the scrapes at which the buckets are read for the steps that end in a range, and before it."""
    step_ends_ms = steps.find_ends_ms(scrapes.time_unix_ms)
    is_last = np.append((np.diff(step_ends_ms) > 0) | counters.has_restarted[1:], True)
    is_first = ~scrapes.is_continued & (step_ends_ms > start_ms)
    is_recent = step_ends_ms >= start_ms - steps.step_ms - MAX_GAP_MS
    return np.flatnonzero((is_last | is_first) & is_recent & (step_ends_ms <= end_ms))


def count_histograms(
    scrapes: Scrapes, counters: Counters, buckets: Table, columns: Ints
) -> dict[HistogramKey, HistogramCounts]:
    """Returns what each histogram gained up to each of these scrapes, from the one of them before."""
    scalars = scrapes.scalars
    bucket_rows = [Row(row.name, row.labels, len(scalars.rows) + row.position) for row in buckets.rows]
    table = Table(scalars.rows + bucket_rows, np.vstack([scalars.values, buckets.values]))
    runs_by_key: dict[HistogramKey, list[_Run]] = {}
    for rows, run_columns in table.group_by_layout(columns):
        values = table.values[:, run_columns]
        for rank, rank_rows in split_by_rank(rows).items():
            for histogram in find_histograms(rank_rows):
                key = HistogramKey(rank, histogram.metric, histogram.edges_seconds)
                runs_by_key.setdefault(key, []).append(_read_run(histogram, values, run_columns))

    counts_by_key = {}
    for key, runs in runs_by_key.items():
        parts = zip(*_count_runs(runs, scrapes, counters, columns), strict=True)
        counts_by_key[key] = HistogramCounts(*(np.concatenate(arrays, axis=-1) for arrays in parts))
    return counts_by_key


def estimate_long_gaps(edges_seconds: Sequence[float], counts: Floats) -> tuple[Floats, Floats]:
    """Returns the number of long gaps in each column of counts and their excess time, or NaN without gaps.

    This is `shared.token_gaps.long_gaps.estimate_long_gaps` for many intervals at once.
    """
    lower_seconds = np.array([0, *edges_seconds])
    upper_seconds = np.array([*edges_seconds, np.inf])
    middle_seconds = np.where(np.isinf(upper_seconds), lower_seconds, (lower_seconds + upper_seconds) / 2)
    total_counts = counts.sum(axis=0)
    median_buckets = (counts.cumsum(axis=0) >= total_counts / 2).argmax(axis=0)
    long_counts = counts * (lower_seconds[:, None] >= LONG_GAP_FACTOR * upper_seconds[median_buckets])
    excess_seconds = (long_counts * (middle_seconds[:, None] - middle_seconds[median_buckets])).sum(axis=0)
    has_gaps = total_counts > 0
    return np.where(has_gaps, long_counts.sum(axis=0), np.nan), np.where(has_gaps, excess_seconds, np.nan)


def _read_run(histogram: Histogram[Row], values: Floats, columns: Ints) -> _Run:
    positions = [[row.position for row in parts] for parts in (*histogram.buckets, histogram.sums)]
    totals = values[positions].sum(axis=1)
    totals[:-1] -= values[[row.position for row in histogram.zeros]].sum(axis=0)
    return _Run(columns, set(positions[-1]), totals)


def _count_runs(
    runs: Sequence[_Run], scrapes: Scrapes, counters: Counters, all_columns: Ints
) -> Iterator[HistogramCounts]:
    """Yields the gains in each run, without those that are unknown."""
    break_counts = np.cumsum(~scrapes.is_continued)
    for previous_run, run in zip([None, *runs], runs, strict=False):
        first_column, first_totals = _find_baseline(run, previous_run, scrapes, counters, all_columns)
        previous_columns = np.append(first_column, run.columns[:-1])
        restart_counts = np.cumsum(counters.is_restart[list(run.sum_positions)].any(axis=0))
        has_restarted: Mask = restart_counts[run.columns] > restart_counts[previous_columns]
        previous_totals = np.column_stack([first_totals, run.totals[:, :-1]])
        gains = run.totals - np.where(has_restarted, 0, previous_totals)
        counts = np.diff(gains[:-1], axis=0, prepend=0)
        is_known = (counts >= 0).all(axis=0) & (gains[-1] >= 0)
        is_known &= break_counts[run.columns] == break_counts[previous_columns]
        start_ms = counters.start_ms[previous_columns[is_known] + 1]
        yield HistogramCounts(run.columns[is_known], start_ms, counts[:, is_known], gains[-1, is_known])


def _find_baseline(
    run: _Run, previous_run: _Run | None, scrapes: Scrapes, counters: Counters, all_columns: Ints
) -> tuple[int, Floats]:
    """Returns the scrape from which a run's first reading counts, and the totals then, which may be NaN."""
    column = run.columns[0]
    before = all_columns[max(np.searchsorted(all_columns, column) - 1, 0)]
    totals = np.zeros(len(run.totals))
    old_positions: set[int] = set()
    if previous_run:
        last = previous_run.columns[-1]
        is_recent = scrapes.time_unix_ms[before] - scrapes.time_unix_ms[last] < MAX_GAP_MS / 2
        if counters.is_restart[list(previous_run.sum_positions), last + 1 : column + 1].any():
            return before, totals if is_recent else totals + np.nan
        if is_recent:
            before, totals, old_positions = last, previous_run.totals[:, -1], previous_run.sum_positions

    new_positions = list(run.sum_positions - old_positions)
    were_zero = counters.is_first_rise[new_positions, before + 1 : column + 1].any(axis=1).all()
    return before, totals if were_zero and old_positions <= run.sum_positions else totals + np.nan
