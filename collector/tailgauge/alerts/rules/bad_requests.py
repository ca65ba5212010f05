"""Finds which deployments the bad requests behind an objective's alert come from, and why they failed.

A bad request is one that was too slow or that failed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tailgauge.model.alerting.alerts import MAX_CLOCK_LEAD_US
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.failures import (
    MIN_INCIDENT_FAILURE_RATIO,
    MIN_INCIDENT_FAILURES,
    Failure,
    OutcomeCount,
)
from tailgauge.model.telemetry.replicas import Replica, Viewpoint
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.times import MINUTE_US, TimeRange, merge_ranges
from tailgauge_agent.shared.error_classes import ErrorClass

# Counts a deployment's requests in a time range, by replica and by how they ended.
OutcomeCounter = Callable[[str, TimeRange], Sequence[tuple[Replica, OutcomeCount]]]
# Counts the failed requests that are part of an outage, in the latest window of a length in µs.
OutageFailureCounter = Callable[[int], int]

# Failures within this time mean that a deployment is failing now.
_FAILING_NOW_US = MINUTE_US
# How far back failures are looked at, to choose the advice and to size an outage that has no incident yet.
_RECENT_FAILURES_US = 15 * MINUTE_US
# A deployment with only a few bad requests is still named if it has this share of them all.
_MIN_SHARE_OF_BAD_RATIO = 0.1

_DEFAULT_ADVICE = "Open the deployment in the dashboard to see when they failed, and read the engine's log."
_ADVICE_BY_OUTCOME = {
    Outcome.RATE_LIMITED: "Most were refused with HTTP 429. Raise the limit, or spread the traffic.",
    Outcome.ABORTED: "Most were aborted by their clients. Compare the clients' timeouts with the latency.",
}


class BurnCounts(NamedTuple):
    """An objective's events in one window. They are requests, or token gaps if the objective counts those."""

    total: int
    bad: int  # Those that are surely bad.
    failed: int = 0  # The bad events that are due to failed requests. The others were slow.
    events_per_failure: float = 1  # How many events one failed request counts as.
    undecided: int = 0  # Those that an engine's histogram cannot show to be good or bad.

    @property
    def max_bad_ratio(self) -> float:
        return (self.bad + self.undecided) / self.total if self.total else 0

    @property
    def bad_ratio(self) -> float:
        return self.bad / self.total if self.total else 0

    @property
    def is_mostly_failures(self) -> bool:
        return 2 * self.failed > self.bad

    def exclude_failures(self, failed_requests: int) -> "BurnCounts":
        """Returns the counts as they would be if this many of the failed requests had been good."""
        excluded = min(round(failed_requests * self.events_per_failure), self.failed)
        return self._replace(bad=self.bad - excluded, failed=self.failed - excluded)


def find_burning_deployments(counts: Mapping[str, BurnCounts], allowed_ratio: float) -> list[str]:
    """Returns the deployments that spend a shared error budget faster than it allows, the worst first.

    If none stands out, it returns the one with the most bad events.
    """
    if len(counts) == 1:
        return list(counts)
    total_bad = sum(deployment_counts.bad for deployment_counts in counts.values())
    min_bad = min(MIN_INCIDENT_FAILURES, _MIN_SHARE_OF_BAD_RATIO * total_bad)
    worst_first = [name for name in counts if counts[name].bad]
    worst_first.sort(key=lambda name: (-counts[name].bad, name))
    burning = [
        name for name in worst_first if counts[name].bad_ratio > allowed_ratio and counts[name].bad >= min_bad
    ]
    return burning or worst_first[:1]


@dataclass(frozen=True)
class FailureInspector:
    """Examines the failed requests of the deployment, model or tenant that an objective covers."""

    subject: SloSubject
    count_outcomes: OutcomeCounter
    findings: Sequence[Finding]
    now_us: int  # By the clock of the subject's sender, which may be behind.

    def find_outages(
        self, deployments: Sequence[str], fires_without: Callable[[OutageFailureCounter], bool]
    ) -> dict[str, int]:
        """Returns the deployments whose outages account for an alert, each with the time of its last failure.

        `fires_without` says whether the alert would fire without the failures that it is given a counter for.
        If it would, the alert has another cause too, and the result is empty.
        """
        outages = {}
        for deployment in deployments:
            if time_ranges := self._list_outage_ranges(deployment):
                outages[deployment] = time_ranges
        if outages and not fires_without(partial(self._count_outage_failures, outages)):
            return self._find_last_failures_us(outages)

        # Failures that are too new to have become an incident may account for the rest.
        failing_now = [deployment for deployment in deployments if self._is_failing_now(deployment)]
        recent = self._build_window(_RECENT_FAILURES_US)
        for deployment in failing_now:
            outages[deployment] = merge_ranges([*outages.get(deployment, []), recent], 0)
        if failing_now and not fires_without(partial(self._count_outage_failures, outages)):
            return self._find_last_failures_us(outages)
        return {}

    def choose_next_step(self, deployments: Iterable[str]) -> str:
        """Returns the advice that fits the most common way in which requests have failed recently."""
        failures: Counter[tuple[Outcome, str | None]] = Counter()
        for deployment in deployments:
            for _, count in self._list_counts(deployment, self._build_window(_RECENT_FAILURES_US)):
                failures[count.outcome, count.failure] += count.requests if count.outcome.is_failure else 0
        if not failures.total():
            return _DEFAULT_ADVICE
        outcome, failure_code = failures.most_common(1)[0][0]
        if failure_code is None:
            return _ADVICE_BY_OUTCOME.get(outcome, _DEFAULT_ADVICE)
        failure = Failure.from_code(failure_code)
        if failure.is_server_side:
            return f"Most failed with {failure.label}. {failure.next_step}"
        if failure.error is ErrorClass.TAP_STOPPED:
            return "Most were cut off when the tap stopped. Give it a longer --drain-seconds."
        return (
            f"Most failed with {failure.label}, which points to the caller. Find the client that sends them."
        )

    def _list_outage_ranges(self, deployment: str) -> list[TimeRange]:
        """Returns the times of the deployment's `request_failures` incidents. An open one runs on."""
        time_ranges = []
        for finding in self.findings:
            incident = finding.incident
            if incident.deployment == deployment and incident.cause is Cause.REQUEST_FAILURES:
                end_us = finding.time_range.end_us if incident.end else self.now_us + MAX_CLOCK_LEAD_US
                time_ranges.append(TimeRange(finding.time_range.start_us, end_us))
        return merge_ranges(time_ranges, 0)

    def _count_outage_failures(self, outages: Mapping[str, list[TimeRange]], window_us: int) -> int:
        """Counts the requests that failed during these outages, within the latest window of this length."""
        window = self._build_window(window_us)
        failures = 0
        for deployment, time_ranges in outages.items():
            # Requests are counted by the minute. Merging keeps a minute from being counted twice.
            whole_minutes = [time_range.align_outward(MINUTE_US) for time_range in time_ranges]
            for time_range in merge_ranges(whole_minutes, 0):
                overlap = time_range.clip_to(window)
                if overlap.length_us:
                    failures += self._count_requests(deployment, overlap, _is_due_to_outage)
        return failures

    def _find_last_failures_us(self, outages: Mapping[str, list[TimeRange]]) -> dict[str, int]:
        return {
            deployment: min(time_ranges[-1].end_us, self.now_us)
            for deployment, time_ranges in outages.items()
        }

    def _is_failing_now(self, deployment: str) -> bool:
        window = self._build_window(_FAILING_NOW_US)
        failures = self._count_requests(deployment, window, lambda count: count.is_server_failure)
        requests = self._count_requests(deployment, window, lambda _: True)
        return failures > 0 and failures >= min(MIN_INCIDENT_FAILURES, MIN_INCIDENT_FAILURE_RATIO * requests)

    def _count_requests(
        self, deployment: str, time_range: TimeRange, is_included: Callable[[OutcomeCount], bool]
    ) -> int:
        """Counts requests in the view that saw most of them, as objectives do.

        An engine and a gateway may each report the same request, so views are never added up.
        """
        requests_by_view: Counter[Viewpoint] = Counter()
        for replica, count in self._list_counts(deployment, time_range):
            if is_included(count):
                requests_by_view[replica.viewpoint] += count.requests
        return max(requests_by_view.values(), default=0)

    def _list_counts(self, deployment: str, time_range: TimeRange) -> list[tuple[Replica, OutcomeCount]]:
        """Returns the deployment's counts that belong to the subject's model and tenant."""
        return [
            (replica, count)
            for replica, count in self.count_outcomes(deployment, time_range)
            if self.subject.model in (None, count.model) and self.subject.tenant in (None, count.tenant)
        ]

    def _build_window(self, window_us: int) -> TimeRange:
        return TimeRange(self.now_us - window_us, self.now_us + MAX_CLOCK_LEAD_US).align_outward(MINUTE_US)


def _is_due_to_outage(count: OutcomeCount) -> bool:
    # Clients give up on a server that does not answer, so aborted requests are part of the outage too.
    return count.is_server_failure or count.outcome is Outcome.ABORTED
