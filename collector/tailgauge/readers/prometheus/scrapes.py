"""Lines an engine's series up by scrape, and finds where it restarted and where it could not be scraped.

What is decided about a scrape depends only on the `LOOKBACK_MS` before it. So it is the same in whichever
pages a range is read.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.readers.prometheus.raw_series import RawSeries, find_latest_before
from tailgauge.readers.prometheus.targets import Target

# Two scrapes that are further apart give no sample: a mean over so long would hide what happened meanwhile.
MAX_GAP_MS = 600_000
LOOKBACK_MS = MAX_GAP_MS + 300_000  # The rest shows which of two jobs was in use at the time.
# An engine that has not responded for this long is taken to be retired, and no longer to be down.
MAX_OUTAGE_MS = 86_400_000
END_OF_TIME_MS = 2**62

# A second job's scrape is used once the first job's is this many intervals old.
_FAILOVER_INTERVALS = 1.5
# A scrape's time is its start. So of two that are this close, the later may hold the earlier values.
_MIN_FAILOVER_GAP_MS = 2000


class Row(NamedTuple):
    """One of an engine's series, and where its values are in a `Table`."""

    name: str
    labels: Mapping[str, str]
    position: int


class Table(NamedTuple):
    """Some series of one engine, with a row for each and a column for each scrape. NaN is for no value."""

    rows: list[Row]
    values: Floats

    def select(self, rows: Sequence[Row]) -> "Table":
        """Returns a table with only these rows."""
        renumbered_rows = [row._replace(position=position) for position, row in enumerate(rows)]
        return Table(renumbered_rows, self.values[[row.position for row in rows]])

    def group_by_layout(self, columns: Ints) -> Iterator[tuple[list[Row], Ints]]:
        """Yields each set of rows that has values together, with those of these columns in which it does."""
        is_known = ~np.isnan(self.values[:, columns])
        run_starts = np.flatnonzero((is_known[:, 1:] != is_known[:, :-1]).any(axis=0)) + 1
        for first, run in zip([0, *run_starts], np.split(columns, run_starts), strict=True):
            if len(run):
                yield [row for row in self.rows if is_known[row.position, first]], run


class Source(NamedTuple):
    """A target during the time in which it was one certain engine's."""

    target: Target
    start_ms: int = 0
    end_ms: int = END_OF_TIME_MS  # It is excluded.

    def select(self, times_ms: Ints) -> Mask:
        return (times_ms >= self.start_ms) & (times_ms < self.end_ms)


class Scrapes:
    """The scrapes of one engine. If several jobs scrape it, the others only fill the first one's gaps."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        own_times_ms = [
            source.target.scrape_times_ms[source.select(source.target.scrape_times_ms)] for source in sources
        ]
        self.time_unix_ms, self.source_indexes = _choose_scrapes(own_times_ms)
        # Whether each scrape is soon enough after the one before to give a sample.
        self.is_continued = np.diff(self.time_unix_ms, prepend=0) <= MAX_GAP_MS
        self.failure_times_ms, self.failure_intervals_ms = _find_failures(sources, own_times_ms)
        self.scalars = self.tabulate(source.target.scalars for source in sources)

    def __len__(self) -> int:
        return len(self.time_unix_ms)

    def tabulate(self, series_by_source: Iterable[Sequence[RawSeries]]) -> Table:
        """Returns the values that these series, which are given for each source, had at the scrapes."""
        rows: dict[tuple[str, frozenset[tuple[str, str]]], Row] = {}
        placed_series = []
        for source_index, all_series in enumerate(series_by_source):
            for series in all_series if source_index in self.source_indexes else ():
                key = (series.name, frozenset(series.labels.items()))
                row = rows.setdefault(key, Row(series.name, series.labels, len(rows)))
                placed_series.append((row.position, source_index, series))

        values = np.full((len(rows), len(self)), np.nan)
        for position, source_index, series in placed_series:
            if len(self.sources) == 1 and np.array_equal(series.time_unix_ms, self.time_unix_ms):
                np.fmax(values[position], series.values, out=values[position])
                continue
            columns = np.minimum(self.time_unix_ms.searchsorted(series.time_unix_ms), len(self) - 1)
            is_at_scrape = self.time_unix_ms[columns] == series.time_unix_ms
            is_at_scrape &= self.source_indexes[columns] == source_index
            matched = columns[is_at_scrape]
            # Where a bucket's label changes its spelling, the later of the two series has the higher count.
            values[position, matched] = np.fmax(values[position, matched], series.values[is_at_scrape])
        values[np.isinf(values)] = np.nan
        return Table(list(rows.values()), values)

    def find_latest_failures_ms(self) -> Ints:
        """Returns the time of the last failed scrape before each scrape, or 0 if there was none."""
        return find_latest_before(self.failure_times_ms, self.time_unix_ms)


def _choose_scrapes(times_by_source_ms: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Returns the times of the scrapes to use, and the index of each one's source."""
    times_ms = times_by_source_ms[0]
    source_indexes = np.zeros(len(times_ms), np.int64)
    for source_index, other_ms in enumerate(times_by_source_ms[1:], 1):
        latest_ms = find_latest_before(times_ms, other_ms + 1)
        # Either job's last interval may hold a missed scrape, or be unknown.
        intervals_ms = np.stack(
            [latest_ms - find_latest_before(times_ms, latest_ms), np.diff(other_ms, prepend=0)]
        )
        interval_ms = np.where(intervals_ms <= LOOKBACK_MS - MAX_GAP_MS, intervals_ms, 0).max(axis=0)
        added_ms = other_ms[other_ms - latest_ms > _FAILOVER_INTERVALS * interval_ms]
        times_ms = np.append(times_ms, added_ms)
        source_indexes = np.append(source_indexes, np.full(len(added_ms), source_index))
        order = np.argsort(times_ms, kind="stable")
        times_ms, source_indexes = times_ms[order], source_indexes[order]
    is_kept = (np.diff(times_ms, prepend=0) >= _MIN_FAILOVER_GAP_MS) | (
        np.diff(source_indexes, prepend=0) == 0
    )
    return times_ms[is_kept], source_indexes[is_kept]


def _find_failures(sources: Sequence[Source], times_by_source_ms: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Returns the times at which no job could scrape the engine, and the interval that each one covers.

    A failure before the engine's first scrape is its start, and one after another program has responded at
    its address is not its own.
    """
    successes_ms = np.unique(np.concatenate(times_by_source_ms))
    failures_ms, previous_attempts_ms = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for source in sources:
        up = source.target.up
        if up is None or not (up.values == 0).any():
            continue
        times_ms = up.time_unix_ms[(up.values == 0) & source.select(up.time_unix_ms)]
        previous_ms = find_latest_before(up.time_unix_ms[~np.isnan(up.values)], times_ms)
        last_success_ms = find_latest_before(successes_ms, times_ms + 1)
        is_failure = (
            (last_success_ms <= previous_ms)
            & (last_success_ms >= find_latest_before(up.time_unix_ms[up.values == 1], times_ms))
            & (times_ms - last_success_ms <= MAX_OUTAGE_MS)
            & (times_ms - previous_ms <= MAX_GAP_MS)
        )
        failures_ms.append(times_ms[is_failure])
        previous_attempts_ms.append(previous_ms[is_failure])
    times_ms, indexes = np.unique(np.concatenate(failures_ms), return_index=True)
    starts_ms = np.maximum(
        np.concatenate(previous_attempts_ms)[indexes], find_latest_before(times_ms, times_ms)
    )
    return times_ms, times_ms - starts_ms
