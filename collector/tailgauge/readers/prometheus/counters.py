"""Computes how much an engine's counters rose between scrapes, across restarts and late series."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.readers.prometheus.scrapes import MAX_GAP_MS, Row, Scrapes
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import GAUGES, group_by_outcome
from tailgauge_agent.shared.engines.spec import SUCCEEDED
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES

_GAUGE_NAMES = {*chain(*GAUGES.values()), CACHE_INFO_SERIES}
# No engine restarts and serves again this often. It is the mark of an address that leads to several engines.
_MIXED_RESTARTS = 4
_MIXED_SCRAPES = 12


class Counters:
    """The increases of the rows of `scrapes.scalars`. Each array has that table's shape."""

    def __init__(self, scrapes: Scrapes) -> None:
        rows, values = scrapes.scalars
        self._scrapes = scrapes
        self.is_restart = np.zeros(values.shape, bool)  # The row's process began since the scrape before.
        last_values = np.full(values.shape, np.nan)
        counters = [row for row in rows if row.name not in _GAUGE_NAMES]
        for positions in _group_by_rank(counters):
            self.is_restart[positions], last_values[positions] = _find_restarts(
                values[positions], scrapes.time_unix_ms
            )
        is_new = np.isnan(last_values) & ~np.isnan(values) & scrapes.is_continued
        self.is_first_rise = self._select_first_rises(is_new, counters)
        self.is_first_rise |= (last_values == 0) & ~np.isnan(values)  # Also one that is back after a restart.

        self.has_restarted: Mask = self.is_restart.sum(axis=0) > 0  # For each scrape.
        # When the interval of each scrape's sample begins. A restarted engine did nothing while it was down.
        previous_ms = np.append(0, scrapes.time_unix_ms[:-1])
        down_until_ms = np.where(self.has_restarted, scrapes.find_latest_failures_ms(), 0)
        self.start_ms: Ints = np.maximum(previous_ms, down_until_ms)

    @property
    def are_mixed(self) -> bool:
        """Whether the counters jump to and fro, as they do when a load balancer is scraped."""
        restarts = np.flatnonzero(self.has_restarted)
        return bool(
            (restarts[_MIXED_RESTARTS - 1 :] - restarts[: 1 - _MIXED_RESTARTS] < _MIXED_SCRAPES).any()
        )

    def compute_increases(self) -> Floats:
        """Returns the rises since the scrape before. As for the agent, that of a new series is unknown."""
        increases = np.diff(self._scrapes.scalars.values, prepend=np.nan)
        increases[self.is_restart | (increases < 0) | ~self._scrapes.is_continued] = np.nan
        return increases

    def count_events(self) -> Floats:
        """Returns the rises since each series' last value, or since zero. No event is left out."""
        values = self._scrapes.scalars.values
        last_values = _find_last_values(values, self._scrapes.time_unix_ms)
        counts = values - np.where(self.is_restart | self.is_first_rise, 0, last_values)
        counts[(counts < 0) | ~self._scrapes.is_continued] = np.nan
        return counts

    def _select_first_rises(self, is_new: Mask, counters: Sequence[Row]) -> Mask:
        """Returns which new series were zero before, as opposed to dropped or labeled differently.

        SGLang and TensorRT-LLM export a series only once it has risen. But a series that a change to
        Prometheus's configuration lets through holds all that has happened since the engine started.
        """
        is_first_rise = np.zeros_like(is_new)
        if not is_new.any():
            return is_first_rise
        values = self._scrapes.scalars.values
        previous_values = np.roll(values, 1, axis=1)

        def select_previous(*names: str) -> Floats:
            return previous_values[[row.position for row in counters if row.name in names]]

        positions = [row.position for row in counters]
        has_vanished = (np.isnan(values) & ~np.isnan(previous_values) & ~self.is_restart)[positions].any(
            axis=0
        )
        finished = select_previous(*ALL_SERIES.finished_requests)
        has_served = np.where(
            np.isnan(finished).all(axis=0),
            (select_previous(*ALL_SERIES.output_tokens) > 0).any(axis=0),
            (finished > 0).any(axis=0),
        )
        rows_by_outcome = group_by_outcome(counters)
        rare_names = {row.name for row in chain(*rows_by_outcome.values())}
        rare_names -= {row.name for row in rows_by_outcome.get(SUCCEEDED, ())}
        for row in counters:
            had_siblings = ~np.isnan(select_previous(row.name)).all(axis=0)
            could_be_zero = had_siblings | ~has_served | (row.name in rare_names)
            is_first_rise[row.position] = is_new[row.position] & could_be_zero & ~has_vanished
        return is_first_rise


def _group_by_rank(rows: Sequence[Row]) -> list[list[int]]:
    positions_by_rank: dict[tuple[str | None, ...], list[int]] = {}
    for row in rows:
        rank = tuple(row.labels.get(label) for label in ALL_SERIES.data_parallel_rank_labels)
        positions_by_rank.setdefault(rank, []).append(row.position)
    return list(positions_by_rank.values())


def _find_restarts(values: Floats, times_ms: Ints) -> tuple[Mask, Floats]:
    """Returns at which scrapes one process's counters began anew, and each one's last value before each.

    That is where most of them fell. The others then began anew too, even if they are higher than before.
    """
    values = values.copy()
    is_restart = np.zeros(len(times_ms), bool)
    while True:
        last_values = _find_last_values(values, times_ms)
        fall_counts = (values < last_values).sum(axis=0)
        compared_counts = ((last_values > 0) & ~np.isnan(values)).sum(axis=0)
        restarts = np.flatnonzero((fall_counts > 0) & (2 * fall_counts >= compared_counts) & ~is_restart)
        if not len(restarts):
            return is_restart, last_values
        is_restart[restarts[0]] = True
        # A series that is gone after a restart will come back from zero.
        is_gone = np.isnan(values[:, restarts[0]]) & ~np.isnan(last_values[:, restarts[0]])
        values[is_gone, restarts[0]] = 0


def _find_last_values(values: Floats, times_ms: Ints) -> Floats:
    """Returns each row's latest value before each column, or NaN if it has none that is recent enough."""
    padded_values = np.hstack([np.full((len(values), 1), np.nan), values[:, :-1]])
    padded_times_ms = np.append(0, times_ms[:-1])
    if np.isnan(values).any():
        columns = np.maximum.accumulate(
            np.where(np.isnan(padded_values), 0, np.arange(len(times_ms))), axis=1
        )
        padded_values = np.take_along_axis(padded_values, columns, axis=1)
        padded_times_ms = padded_times_ms[columns]
    return np.where(times_ms - padded_times_ms <= MAX_GAP_MS, padded_values, np.nan)
