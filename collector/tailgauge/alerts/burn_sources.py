"""Where an objective's bad requests come from, and whether an outage accounts for them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tailgauge.model.alerts import MAX_CLOCK_LEAD_US
from tailgauge.model.causes import Cause
from tailgauge.model.failures import FAILING_RATIO, MIN_FAILURES, Failure, OutcomeCount
from tailgauge.model.incidents import Finding
from tailgauge.model.requests import Outcome, Replica, Viewpoint
from tailgauge.model.standings import Subject
from tailgauge.model.times import MINUTE_US, Range, join_ranges
from tailgauge_agent.error_classes import ErrorClass

_FRESH_US = MINUTE_US
_LATELY_US = 15 * MINUTE_US
_MAJOR_SHARE = 0.1

_FIND_FAILURES = "Open the deployment in the dashboard to see when they failed, and read the engine's log."
_CLIENTS_FAULT = "Most failed with {}, which points to the caller. Find the client that sends them."
_NEXT_STEPS = {
    Outcome.RATE_LIMITED: "Most were refused with HTTP 429. Raise the limit, or spread the traffic.",
    Outcome.ABORTED: "Most were aborted by their clients. Compare the clients' timeouts with the latency.",
}


class Burn(NamedTuple):
    total: int
    bad: int
    failed: int = 0  # Those of the bad that failed. The others were slow.
    weight: float = 1  # How many of `total` one request stands for, where token gaps are counted.

    @property
    def bad_ratio(self) -> float:
        return self.bad / self.total if self.total else 0

    @property
    def is_mostly_failures(self) -> bool:
        return 2 * self.failed > self.bad

    def without(self, failed_requests: int) -> "Burn":
        """Returns the burn that there would be if these requests had not failed."""
        removed = min(round(failed_requests * self.weight), self.failed)
        return self._replace(bad=self.bad - removed, failed=self.failed - removed)


def deployments_behind(burns: Mapping[str, Burn], allowed_ratio: float) -> list[str]:
    """Returns the deployments that spend a shared budget faster than it allows, the worst first."""
    if len(burns) == 1:
        return list(burns)
    bad = sum(burn.bad for burn in burns.values())
    worst_first = sorted(
        (name for name in burns if burns[name].bad), key=lambda name: (-burns[name].bad, name)
    )
    return [
        name
        for name in worst_first
        if burns[name].bad_ratio > allowed_ratio and burns[name].bad >= min(MIN_FAILURES, _MAJOR_SHARE * bad)
    ] or worst_first[:1]


@dataclass(frozen=True)
class FailedRequests:
    """Answers questions about the failed requests of an objective's subject."""

    count_outcomes: Callable[[str, Range], Sequence[tuple[Replica, OutcomeCount]]]  # For a deployment.
    findings: Sequence[Finding]
    now_us: int

    def find_outages(
        self,
        subject: Subject,
        deployments: Sequence[str],
        still_fires: Callable[[Callable[[int], int]], bool],
    ) -> dict[str, int]:
        """Returns the deployments without whose outages an alert would not fire, each with its last failure.

        It is empty if the alert has another cause. Failures too new to be an incident count as an outage.
        `still_fires` gets a function that gives the failed requests to leave out of a window, by its length.
        """
        ranges = {name: self._incident_ranges(name) for name in deployments}
        ranges = {name: time_ranges for name, time_ranges in ranges.items() if time_ranges}

        def count_in_outages(length_us: int) -> int:
            window = self._last(length_us)
            # Clients give up on a server that does not answer, so aborts belong to the outage as well.
            return sum(
                self._count(
                    subject,
                    name,
                    part,
                    lambda count: count.is_server_failure or count.outcome is Outcome.ABORTED,
                )
                for name, time_ranges in ranges.items()
                for whole in join_ranges((time_range.outer(MINUTE_US) for time_range in time_ranges), 0)
                if (part := whole.cut_to(window)).length_us
            )

        def last_failures_us() -> dict[str, int]:
            return {name: min(time_ranges[-1].end_us, self.now_us) for name, time_ranges in ranges.items()}

        if ranges and not still_fires(count_in_outages):
            return last_failures_us()
        failing_now = [name for name in deployments if self._is_failing_now(subject, name)]
        for name in failing_now:
            ranges[name] = join_ranges([*ranges.get(name, []), self._last(_LATELY_US)], 0)
        return last_failures_us() if failing_now and not still_fires(count_in_outages) else {}

    def next_step(self, subject: Subject, deployments: Iterable[str]) -> str:
        """Returns the advice that fits the way in which most requests failed lately."""
        kinds: Counter[tuple[Outcome, str | None]] = Counter()
        for name in deployments:
            for _, count in self._counts(subject, name, self._last(_LATELY_US)):
                kinds[count.outcome, count.failure] += count.requests * count.outcome.failed
        if not kinds.total():
            return _FIND_FAILURES
        outcome, code = kinds.most_common(1)[0][0]
        if code is None:
            return _NEXT_STEPS.get(outcome, _FIND_FAILURES)
        failure = Failure.from_code(code)
        if failure.is_server_side:
            return f"Most failed with {failure.label}. {failure.next_step}"
        if failure.error is ErrorClass.TAP_STOPPED:
            return "Most were cut off when the tap stopped. Give it a longer --drain-seconds."
        return _CLIENTS_FAULT.format(failure.label)

    def _incident_ranges(self, deployment: str) -> list[Range]:
        return join_ranges(
            (
                Range(seen.start_us, seen.end_us if incident.end else self.now_us + MAX_CLOCK_LEAD_US)
                for incident, seen, _ in self.findings
                if incident.deployment == deployment and incident.cause is Cause.REQUEST_FAILURES
            ),
            0,
        )

    def _is_failing_now(self, subject: Subject, deployment: str) -> bool:
        fresh = self._last(_FRESH_US)
        failures = self._count(subject, deployment, fresh, lambda count: count.is_server_failure)
        requests = self._count(subject, deployment, fresh, lambda _: True)
        return failures > 0 and failures >= min(MIN_FAILURES, FAILING_RATIO * requests)

    def _count(
        self, subject: Subject, deployment: str, time_range: Range, is_wanted: Callable[[OutcomeCount], bool]
    ) -> int:
        """Counts by the view that saw most, as the objectives do. Views are never added up."""
        by_view: Counter[Viewpoint] = Counter()
        for replica, count in self._counts(subject, deployment, time_range):
            by_view[replica.viewpoint] += count.requests * is_wanted(count)
        return max(by_view.values(), default=0)

    def _counts(
        self, subject: Subject, deployment: str, time_range: Range
    ) -> list[tuple[Replica, OutcomeCount]]:
        return [
            (replica, count)
            for replica, count in self.count_outcomes(deployment, time_range)
            if subject.model in (None, count.model) and subject.tenant in (None, count.tenant)
        ]

    def _last(self, length_us: int) -> Range:
        return Range(self.now_us - length_us, self.now_us + MAX_CLOCK_LEAD_US).outer(MINUTE_US)
