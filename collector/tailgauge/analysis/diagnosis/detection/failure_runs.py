"""Finds sustained runs of server-side failures among requests. This needs no baseline and no counters.

The search walks through the failures in order. It keeps a balance in which each failure cancels the number
of successes that it would take to bring the failure rate down to the minimum for an incident. A run grows
while failures keep ahead in that balance, and ends once the successes show a recovery.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.model.arrays import Ints
from tailgauge.model.telemetry.failures import (
    MIN_INCIDENT_FAILURE_RATIO,
    MIN_INCIDENT_FAILURES,
    is_server_failure,
)
from tailgauge.model.telemetry.requests import SUCCESS_OUTCOMES
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange

# A shorter burst of failures is no incident.
_MIN_DURATION_US = 10 * SECOND_US
# A run ends if no request fails for this long, even if none succeeds either.
_MAX_PAUSE_US = 10 * MINUTE_US
# One failure cancels this many successes in the balance.
_SUCCESSES_PER_FAILURE = (1 - MIN_INCIDENT_FAILURE_RATIO) / MIN_INCIDENT_FAILURE_RATIO

# A run must be e^12 (160,000) times likelier at its failure rate than at the background rate of errors.
# The background rate is taken to be at least the minimum, even on a service that never fails.
_MIN_LOG_LIKELIHOOD_RATIO = 12
_MIN_BACKGROUND_RATIO = 0.02

# Recovery from a total outage takes this long without failures. After a partial outage, a lull can last
# longer by chance, so the time is divided by the failure rate, up to the maximum.
_RECOVERY_US = 25 * SECOND_US
_MAX_RECOVERY_US = 5 * MINUTE_US
# Recovery also takes a streak of successes that would be this unlikely at the run's failure rate.
_LUCKY_STREAK_PROBABILITY = 0.0001
_MIN_RECOVERY_SUCCESSES = 3
# A short run may owe its high failure rate to chance, so that rate is computed with this many extra
# successes.
_ASSUMED_SUCCESSES = 2


@dataclass(frozen=True)
class FailureRun:
    """A period in which requests kept failing."""

    time_range: TimeRange  # From the end of its first failed request to the end of its last.
    is_open: bool  # The data ends before any recovery.


def mark_server_failures(requests: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the requests that failed on the server's side.

    Rate limits, aborts and client errors do not count.
    """
    codes = requests["failure"].dropna().unique()
    return requests["failure"].isin([code for code in codes if is_server_failure(code)])


def find_failure_runs(requests: pd.DataFrame) -> list[FailureRun]:
    """Return each period in which enough of the requests failed, for long enough, to be an incident."""
    is_failed = mark_server_failures(requests)
    if is_failed.sum() < MIN_INCIDENT_FAILURES:
        return []
    ends_us = requests["end_unix_us"]
    failures_us = np.sort(ends_us[is_failed].to_numpy())
    successes_us = np.sort(ends_us[requests["outcome"].isin(SUCCESS_OUTCOMES)].to_numpy())
    successes_before = np.append(np.searchsorted(successes_us, failures_us), len(successes_us))
    return find_runs_among_times(np.append(failures_us, ends_us.max()), successes_before)


def find_runs_among_times(times_us: Ints, successes_before: Ints) -> list[FailureRun]:
    """Like `find_failure_runs`, given each failure's time in order, and the number of successes before it.

    Both arrays have one more entry, for the end of the data.
    """
    timeline = _FailureTimeline(times_us, successes_before)
    runs = []
    first = 0
    while first < timeline.failure_count:
        last, is_open = timeline.find_run_end(first)
        first = timeline.skip_leading_strays(first, last)
        time_range = TimeRange(timeline.times_us[first], timeline.times_us[last] + 1)
        background_ratio = timeline.estimate_background_ratio(first, last)
        if (
            timeline.is_significant(first, last, background_ratio)
            and time_range.length_us >= _MIN_DURATION_US
        ):
            runs.append(FailureRun(time_range, is_open))
        first = last + 1
    return runs


class _FailureTimeline:
    """The failures in order of time, each with the number of successes before it.

    Methods take indexes into that order. A run is given by its `first` and `last` failure, both included.
    One more entry, at the index `failure_count`, stands for the end of the data.
    """

    def __init__(self, times_us: Ints, successes_before: Ints) -> None:
        self.failure_count = len(times_us) - 1
        self.times_us: list[int] = times_us.tolist()
        self._successes_before: list[int] = successes_before.tolist()

    def find_run_end(self, first: int) -> tuple[int, bool]:
        """Return the last failure of the run that starts at `first`, and whether the run may still go on.

        The run ends where its failures are furthest ahead in the balance, so later stray errors stay out.
        """
        last = first
        for index in range(first + 1, self.failure_count + 1):
            if self.is_significant(first, last):
                is_over = self._shows_recovery(last, index, run=(first, last))
            else:
                # So far these are just stray errors. Give up once the successes have canceled them all.
                is_over = self._count_surplus_successes(first, index) >= _SUCCESSES_PER_FAILURE
            if is_over or self.times_us[index] - self.times_us[index - 1] > _MAX_PAUSE_US:
                return last, False
            is_failure = index < self.failure_count
            if is_failure and self._count_surplus_successes(last, index) < _SUCCESSES_PER_FAILURE:
                last = index
        return last, True

    def skip_leading_strays(self, first: int, last: int) -> int:
        """Return the run's true first failure, leaving out a few stray errors that came well before it."""
        for index in reversed(range(first + 1, min(first + MIN_INCIDENT_FAILURES, last))):
            if self.is_significant(index, last) and self._shows_recovery(index - 1, index, run=(index, last)):
                return index
        return first

    def estimate_background_ratio(self, first: int, last: int) -> float:
        """Return the failure rate outside the run, clipped to the range that can count as background."""
        failures = self.failure_count - (last - first + 1)
        requests = failures + self._successes_before[-1] - self._count_successes(first, last)
        return min(max(failures / max(requests, 1), _MIN_BACKGROUND_RATIO), MIN_INCIDENT_FAILURE_RATIO)

    def is_significant(self, first: int, last: int, background_ratio: float = _MIN_BACKGROUND_RATIO) -> bool:
        """Whether the run has too many failures to be chance, by a binomial likelihood ratio test."""
        failures = last - first + 1
        failure_ratio = self._compute_failure_ratio(first, last)
        if failures < MIN_INCIDENT_FAILURES or failure_ratio < MIN_INCIDENT_FAILURE_RATIO:
            return False
        log_likelihood_ratio = failures * math.log(failure_ratio / background_ratio)
        successes = self._count_successes(first, last)
        if successes:
            log_likelihood_ratio += successes * math.log((1 - failure_ratio) / (1 - background_ratio))
        return log_likelihood_ratio >= _MIN_LOG_LIKELIHOOD_RATIO

    def _shows_recovery(self, earlier: int, later: int, run: tuple[int, int]) -> bool:
        """Whether the requests between two failures went too well, for too long, to be part of the run."""
        first, last = run
        failures = last - first + 1
        cautious_ratio = failures / (failures + self._count_successes(first, last) + _ASSUMED_SUCCESSES)
        unlikely_streak = math.log(_LUCKY_STREAK_PROBABILITY) / math.log(1 - cautious_ratio)
        min_successes = max(unlikely_streak, _MIN_RECOVERY_SUCCESSES)
        min_duration_us = min(_RECOVERY_US / self._compute_failure_ratio(first, last), _MAX_RECOVERY_US)
        return (
            self._count_surplus_successes(earlier, later) >= min_successes
            and self.times_us[later] - self.times_us[earlier] >= min_duration_us
        )

    def _count_surplus_successes(self, earlier: int, later: int) -> float:
        """Count the successes between two failures, less those that the failures between them cancel."""
        return self._count_successes(earlier, later) - (later - earlier - 1) * _SUCCESSES_PER_FAILURE

    def _compute_failure_ratio(self, first: int, last: int) -> float:
        failures = last - first + 1
        return failures / (failures + self._count_successes(first, last))

    def _count_successes(self, earlier: int, later: int) -> int:
        return self._successes_before[later] - self._successes_before[earlier]
