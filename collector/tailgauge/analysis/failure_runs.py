"""Finds sustained runs of server-side failures among requests. It needs no baseline and no counters."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.model.failures import FAILING_RATIO, MIN_FAILURES, is_server_failure
from tailgauge.model.requests import SUCCESSES
from tailgauge.model.times import MINUTE_US, SECOND_US, Range

_MIN_DURATION_US = 10 * SECOND_US
# After a total outage. The fewer requests fail, the longer a lull in the failures can last by chance.
_RECOVERY_US = 25 * SECOND_US
_MAX_RECOVERY_US = 5 * MINUTE_US
_MAX_PAUSE_US = 10 * MINUTE_US
# A run must be beyond what the stray errors around it would give by chance, by this log-likelihood ratio.
_MIN_STRAY_RATIO = 0.02
_MIN_LOG_LIKELIHOOD = 12
# Recovery takes so many successes in a row that the run's own failure rate would give them this rarely.
_LUCKY_STREAK_CHANCE = 0.0001
_MIN_RECOVERY_SUCCESSES = 3
_ASSUMED_SUCCESSES = 2  # A short run may owe its high rate to chance.
_SUCCESSES_PER_FAILURE = (1 - FAILING_RATIO) / FAILING_RATIO


@dataclass(frozen=True)
class FailureRun:
    time_range: Range  # From the end of its first failed request to the end of its last.
    is_open: bool


def server_failures(requests: pd.DataFrame) -> "pd.Series[bool]":
    """Marks the requests that the service failed. Refusals, aborts and clients' mistakes are not marked."""
    codes = requests["failure"].dropna().unique()
    return requests["failure"].isin(list(filter(is_server_failure, codes)))


def find_failure_runs(requests: pd.DataFrame) -> list[FailureRun]:
    """Returns each period in which at least `FAILING_RATIO` of the requests failed, for long enough."""
    failed = server_failures(requests)
    if failed.sum() < MIN_FAILURES:
        return []
    timeline = _Timeline(requests, failed)
    runs, first = [], 0
    while first < timeline.failure_count:
        last, is_open = timeline.extend(first)
        first = timeline.skip_strays(first, last)
        time_range = Range(timeline.times_us[first], timeline.times_us[last] + 1)
        stands_out = timeline.is_significant(first, last, timeline.stray_ratio_around(first, last))
        if stands_out and time_range.length_us >= _MIN_DURATION_US:
            runs.append(FailureRun(time_range, is_open))
        first = last + 1
    return runs


class _Timeline:
    """The failures in order of time, followed by one entry for the end of the data."""

    def __init__(self, requests: pd.DataFrame, failed: "pd.Series[bool]") -> None:
        ends_us = requests["end_unix_us"]
        failures_us = np.sort(ends_us[failed].to_numpy())
        successes_us = np.sort(ends_us[requests["outcome"].isin(SUCCESSES)].to_numpy())
        self.failure_count = len(failures_us)
        self.times_us: list[int] = [*failures_us.tolist(), int(ends_us.max())]
        self._successes_before: list[int] = [
            *np.searchsorted(successes_us, failures_us).tolist(),
            len(successes_us),
        ]

    def extend(self, first: int) -> tuple[int, bool]:
        """Returns the last failure of the run that starts at `first`, and whether the run may go on.

        The run ends where its failures lead its successes by most, so stray errors after it stay out.
        """
        last = first
        for index in range(first + 1, self.failure_count + 1):
            surplus = self._surplus_successes(last, index)
            if self.is_significant(first, last):
                is_over = self._shows_recovery(last, index, (first, last))
            else:
                is_over = self._surplus_successes(first, index) >= _SUCCESSES_PER_FAILURE
            if is_over or self.times_us[index] - self.times_us[index - 1] > _MAX_PAUSE_US:
                return last, False
            if index < self.failure_count and surplus < _SUCCESSES_PER_FAILURE:
                last = index
        return last, True

    def skip_strays(self, first: int, last: int) -> int:
        """Returns the run's first failure, leaving out any stray errors that came well before it."""
        for index in reversed(range(first + 1, min(first + MIN_FAILURES, last))):
            if self.is_significant(index, last) and self._shows_recovery(index - 1, index, (index, last)):
                return index
        return first

    def stray_ratio_around(self, first: int, last: int) -> float:
        """Returns the share of the other requests that failed, within what can count as stray errors."""
        failures = self.failure_count - (last - first + 1)
        requests = failures + self._successes_before[-1] - self._successes(first, last)
        return min(max(failures / max(requests, 1), _MIN_STRAY_RATIO), FAILING_RATIO)

    def is_significant(self, first: int, last: int, stray_ratio: float = _MIN_STRAY_RATIO) -> bool:
        failures, ratio = last - first + 1, self._failure_ratio(first, last)
        if failures < MIN_FAILURES or ratio < FAILING_RATIO:
            return False
        log_likelihood = failures * math.log(ratio / stray_ratio)
        if successes := self._successes(first, last):
            log_likelihood += successes * math.log((1 - ratio) / (1 - stray_ratio))
        return log_likelihood >= _MIN_LOG_LIKELIHOOD

    def _shows_recovery(self, last: int, index: int, run: tuple[int, int]) -> bool:
        """Whether the requests between two failures went too well to belong to the run."""
        failures = run[1] - run[0] + 1
        ratio = failures / (failures + self._successes(*run) + _ASSUMED_SUCCESSES)
        streak = math.log(_LUCKY_STREAK_CHANCE) / math.log(1 - ratio)
        has_succeeded = self._surplus_successes(last, index) >= max(streak, _MIN_RECOVERY_SUCCESSES)
        wait_us = min(_RECOVERY_US / self._failure_ratio(*run), _MAX_RECOVERY_US)
        return has_succeeded and self.times_us[index] - self.times_us[last] >= wait_us

    def _surplus_successes(self, after: int, before: int) -> float:
        """The successes between two failures, less those that the failures between them cancel."""
        return self._successes(after, before) - (before - after - 1) * _SUCCESSES_PER_FAILURE

    def _failure_ratio(self, first: int, last: int) -> float:
        failures = last - first + 1
        return failures / (failures + self._successes(first, last))

    def _successes(self, first: int, last: int) -> int:
        return self._successes_before[last] - self._successes_before[first]
