"""Reads a time range from a Prometheus as samples, page by page.

A sample belongs to the range that holds its end: after the range's start, and up to its end. For a `latency`
sample, that is the end of its step. Each page also fetches the scrapes before it, so a range gives the very
same samples in whichever pages it is read. At most two queries run at a time.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import TimeRange, format_rfc3339, merge_ranges, subtract_ranges, to_datetime
from tailgauge.readers.prometheus.duplicates import DuplicateFinder
from tailgauge.readers.prometheus.exporters import ExporterJoiner
from tailgauge.readers.prometheus.histograms import STORED_STEP_MS, HistogramSteps, choose_histogram_steps
from tailgauge.readers.prometheus.notes import SOUGHT_SERIES, EngineNotes
from tailgauge.readers.prometheus.pages import EnginePage, describe_targets
from tailgauge.readers.prometheus.scrapes import LOOKBACK_MS, MAX_GAP_MS
from tailgauge.readers.prometheus.targets import UP_SERIES, Target
from tailgauge.service.prometheus.client import PrometheusClient, QueryTooLargeError
from tailgauge.service.prometheus.queries import Buckets, EngineQueries
from tailgauge_agent.shared.errors import TailgaugeError

# Pages begin short, as nothing is known of the fleet's size, and then hold about this many scalar samples.
_PAGE_SAMPLES = 1_800_000
_MIN_PAGE_MS = 300_000  # Pages end at its multiples, which are also those of every step.
_FIRST_PAGE_MS = 1_800_000
_MAX_PAGE_MS = 12 * 3_600_000
_MAX_PAGE_GROWTH = 4
_MAX_GAP_US = MAX_GAP_MS * 1000


class Page(NamedTuple):
    """The samples of a part of the range that is being read."""

    time_range: TimeRange
    series: list[Series]


class NoEnginesError(TailgaugeError):
    """The server responds, but has no engine's series in the range."""


class _PendingPage(NamedTuple):
    start_ms: int
    end_ms: int
    engines: Future[tuple[list[Target], Buckets]]


class HistoryReader:
    """Reads ranges from one server, and keeps notes about all that it has read."""

    def __init__(self, client: PrometheusClient) -> None:
        self._client = client
        self._queries = EngineQueries(client)
        self._joiner = ExporterJoiner()
        self._duplicates = DuplicateFinder()
        self._notes = EngineNotes()
        self._max_page_ms = _MAX_PAGE_MS
        self._read_range: TimeRange | None = None
        self._engine_ranges: list[TimeRange] = []  # When any engine had samples.

    def read(self, time_range: TimeRange, stands_alone: bool = False) -> Iterator[Page]:
        """Yields the pages of a range in order. It raises a `TailgaugeError` rather than leave anything out.

        A range that `stands_alone` is joined to no other. Its `latency` samples then begin and end with it,
        and their step depends on its length.
        """
        start_ms, end_ms = time_range.start_us // 1000, time_range.end_us // 1000
        steps = choose_histogram_steps(start_ms, end_ms) if stands_alone else HistogramSteps(STORED_STEP_MS)

        def start_page(page_start_ms: int, length_ms: int) -> _PendingPage | None:
            if page_start_ms >= end_ms:
                return None
            page_end_ms = _choose_page_end_ms(page_start_ms, min(length_ms, self._max_page_ms), end_ms)
            # For a short page, one query for all buckets is cheaper than three.
            step_ms = steps.step_ms if page_end_ms - page_start_ms > _MIN_PAGE_MS else 0
            engines = self._start_fetching(
                _find_lookback_start_ms(page_start_ms, steps), page_end_ms, step_ms
            )
            return _PendingPage(page_start_ms, page_end_ms, engines)

        pending = start_page(start_ms, _FIRST_PAGE_MS)
        while pending:
            targets, buckets = pending.engines.result()
            length_ms = pending.end_ms - pending.start_ms
            following = start_page(pending.end_ms, _choose_page_length_ms(targets, length_ms))
            try:
                all_series = self._convert(targets, buckets, steps, pending.start_ms, pending.end_ms)
            except QueryTooLargeError:
                if length_ms <= _MIN_PAGE_MS:
                    raise
                self._max_page_ms = length_ms // 2
                pending = start_page(pending.start_ms, self._max_page_ms)
                continue
            page = Page(TimeRange(pending.start_ms * 1000, pending.end_ms * 1000), all_series)
            self._remember(page)
            pending = following
            del targets, buckets  # They are most of a page's memory, and the next page's are arriving.
            yield page

    def require_engines(self) -> None:
        """Raises `NoEnginesError` unless something that was read had an engine's samples."""
        if self._engine_ranges:
            return
        if notes := self._notes.describe():
            raise NoEnginesError(notes[0])
        period = f" {_format_period(self._read_range)}" if self._read_range else ""
        if selector := self._client.source.selector:
            period += f" with {selector}"
        raise NoEnginesError(
            f"Prometheus at {self._client.url} has no {SOUGHT_SERIES},{period}; check the time range"
            f"{' and the selector' if selector else ''}, that it scrapes the engines' /metrics, and that"
            " SGLang runs with --enable-metrics"
        )

    def describe(self) -> list[str]:
        """Returns warnings about what was read, such as that it covers only a part of the range."""
        notes = self._notes.describe()
        if not self._read_range or not self._engine_ranges:
            return notes
        first, last = self._engine_ranges[0], self._engine_ranges[-1]
        extent = TimeRange(first.start_us, last.end_us)
        before, after = (part.length_us > _MAX_GAP_US for part in self._read_range.split_around(extent))
        if before or after:
            note = f"the engines' series cover only a part of the range, {_format_period(extent)}"
            if before and not self._has_history_at(first.start_us // 1000 - MAX_GAP_MS):
                note += "; the server's history goes back no further, so check its retention"
            notes.append(note)
        if gaps := subtract_ranges(extent, self._engine_ranges):
            longest = max(gaps, key=lambda gap: gap.length_us)
            others = f", or in {len(gaps) - 1} more of such gaps" if len(gaps) > 1 else ""
            notes.append(
                f"no engine has samples {_format_period(longest)}{others}, so that time is not judged"
            )
        return notes

    @property
    def lacks_engines(self) -> bool:
        return self._notes.lacks_engines

    def describe_exporters(self) -> list[str]:
        """Returns sentences that say which exporters were joined to the engines."""
        return [*self._joiner.describe(), *self._duplicates.describe()]

    def _start_fetching(
        self, start_ms: int, end_ms: int, step_ms: int
    ) -> Future[tuple[list[Target], Buckets]]:
        """Fetches a page's targets and buckets in the background, while the page before is converted."""
        engines: Future[tuple[list[Target], Buckets]] = Future()

        def fetch() -> None:
            try:
                targets = self._queries.fetch_targets(start_ms, end_ms)
                engines.set_result((targets, self._queries.fetch_buckets(targets, start_ms, end_ms, step_ms)))
            except Exception as error:
                engines.set_exception(error)

        # An executor's thread would keep a command that fails or is interrupted waiting for the server.
        threading.Thread(target=fetch, name="prometheus", daemon=True).start()
        return engines

    def _has_history_at(self, time_ms: int) -> bool:
        return bool(self._client.query(f"count({UP_SERIES})", time_ms))

    def _convert(
        self, targets: list[Target], buckets: Buckets, steps: HistogramSteps, start_ms: int, end_ms: int
    ) -> list[Series]:
        if not targets:
            return []
        targets = self._duplicates.resolve(targets)
        engine_targets = describe_targets(targets)
        exporter_series = self._joiner.fetch(engine_targets, self._client, start_ms, end_ms)
        joined = self._joiner.join(engine_targets, exporter_series, start_ms, end_ms)
        page = EnginePage(targets, joined, steps, start_ms, end_ms)
        self._queries.hand_out_buckets(buckets, page, targets)
        all_series = page.build_series(self._client.source.deployment)
        self._notes.add_page(all_series, page.mixed_targets, page.hidden_targets)
        return all_series

    def _remember(self, page: Page) -> None:
        self._read_range = _extend(self._read_range, page.time_range)
        ranges = list(self._engine_ranges)
        for series in page.series:
            if series.key.scope == "engine":
                ends_us = series.samples.time_unix_ms * 1000
                starts_us = ends_us - series.samples.interval_ms * 1000
                firsts = np.flatnonzero(starts_us[1:] - ends_us[:-1] > _MAX_GAP_US) + 1
                bounds = pairwise([0, *firsts, len(ends_us)])
                ranges += [TimeRange(int(starts_us[first]), int(ends_us[end - 1])) for first, end in bounds]
        self._engine_ranges = merge_ranges(ranges, _MAX_GAP_US)


def _find_lookback_start_ms(page_start_ms: int, steps: HistogramSteps) -> int:
    return page_start_ms - steps.step_ms - LOOKBACK_MS


def _choose_page_end_ms(start_ms: int, length_ms: int, range_end_ms: int) -> int:
    """Returns where a page ends. A long range's last steps, which may not be whole, get a short page."""
    if range_end_ms - start_ms <= _MIN_PAGE_MS:
        return range_end_ms
    end_ms = min(start_ms + max(length_ms, _MIN_PAGE_MS), range_end_ms)
    return end_ms - end_ms % _MIN_PAGE_MS


def _choose_page_length_ms(previous_targets: list[Target], previous_length_ms: int) -> int:
    sample_count = sum(len(series.values) for target in previous_targets for series in target.scalars)
    fitting_ms = (previous_length_ms + LOOKBACK_MS) * _PAGE_SAMPLES // max(sample_count, 1)
    # A shorter page would be mostly the scrapes before it. The client splits a query that is too large.
    return max(min(fitting_ms, previous_length_ms * _MAX_PAGE_GROWTH), _FIRST_PAGE_MS)


def _extend(time_range: TimeRange | None, other: TimeRange) -> TimeRange:
    if time_range is None:
        return other
    return TimeRange(min(time_range.start_us, other.start_us), max(time_range.end_us, other.end_us))


def _format_period(time_range: TimeRange) -> str:
    start, end = (format_rfc3339(to_datetime(time_us).replace(microsecond=0)) for time_us in time_range)
    return f"from {start} to {end}"
