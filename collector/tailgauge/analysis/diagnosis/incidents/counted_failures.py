"""Makes `request_failures` incidents from an engine's counts of failed requests, where it sends no spans."""

from collections.abc import Iterator

import numpy as np

from tailgauge.analysis.diagnosis.detection.failure_runs import FailureRun, find_runs_among_times
from tailgauge.analysis.diagnosis.replica.segment_data import SegmentData
from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, Incident, Measurement
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.failures import MIN_INCIDENT_FAILURES
from tailgauge.model.times import SECOND_US, TimeRange, to_datetime
from tailgauge.model.units import format_count

_FAILED_STEP = "Read the engine's log for the error."
_REFUSED_STEP = "Add replicas, or raise the engine's limit on the requests that it admits."


class CountedOutcomes:
    """How one segment's requests ended, by its engine's counters, in the windows without spans."""

    def __init__(self, data: SegmentData) -> None:
        self._data = data
        self._failed = self._accumulate("requests_failed_per_second")
        self._refused = self._accumulate("requests_refused_per_second")
        self._succeeded = self._accumulate("requests_succeeded_per_second")

    def find_incidents(self, node: str | None) -> Iterator[Finding]:
        """Yield an incident for each period in which enough requests failed, or were refused."""
        grid = self._data.grid
        failures = self._failed + self._refused
        failure_count = round(float(failures[-1]))
        if failure_count < MIN_INCIDENT_FAILURES:
            return
        # A counter does not say when in its interval each request failed, so they are spread evenly.
        times_seconds = np.interp(np.arange(failure_count) + 0.5, failures, grid.edges)
        times_seconds = np.append(
            times_seconds, max(self._data.engine.known_until_seconds, times_seconds[-1])
        )
        successes_before: Ints = (
            np.interp(times_seconds, grid.edges, self._succeeded).round().astype(np.int64)
        )
        times_us: Ints = grid.start_us + (times_seconds * SECOND_US).astype(np.int64)
        for run in find_runs_among_times(times_us, successes_before):
            yield self._make_finding(run, node)

    def _accumulate(self, rate_metric: str) -> Floats:
        """Return how many requests had ended in this way at each edge of the grid."""
        counters = self._data.counters
        rates = np.nan_to_num(counters.read_sum(counters.engines, rate_metric))
        amounts = rates * WINDOW_SECONDS * self._data.window_traffic.is_spanless
        return np.append(0, np.cumsum(amounts))

    def _make_finding(self, run: FailureRun, node: str | None) -> Finding:
        grid = self._data.grid
        replica = self._data.counters.replica
        first, last = grid.to_window_index(grid.to_seconds(np.array(run.time_range)))
        time_range: TimeRange = grid.to_time_range(slice(int(first), int(last) + 1))
        failed, refused, succeeded = (
            round(float(totals[last + 1] - totals[first]))
            for totals in (self._failed, self._refused, self._succeeded)
        )
        request_count = failed + refused + succeeded
        failures_before = self._failed[first] + self._refused[first]
        requests_before = failures_before + self._succeeded[first]
        # This must stay the first measurement, because replica health reads it from stored incidents.
        failed_ratio = Measurement(
            what="Requests that failed",
            value=(failed + refused) / request_count,
            normal=float(failures_before / requests_before) if requests_before else None,
            unit="ratio",
        )
        counts = {"Requests that ended in an error": failed, "Requests that the engine refused": refused}
        outcomes = " and ".join(
            f"{verb} {count:,}" for verb, count in (("failed", failed), ("refused", refused)) if count
        )
        incident = Incident(
            deployment=replica.deployment,
            replica=replica.label,
            node=node,
            start=to_datetime(time_range.start_us),
            end=None if run.is_open else to_datetime(time_range.end_us),
            cause=Cause.REQUEST_FAILURES,
            slowdown=None,
            requests=failed + refused,
            culprit=None,
            simulated=replica.simulated,
            summary=f"By its own count, the engine {outcomes} of {format_count(request_count, 'request')}.",
            next_step=_FAILED_STEP if failed >= refused else _REFUSED_STEP,
            evidence=[
                failed_ratio,
                *(
                    Measurement(what=what, value=count, normal=None, unit="count")
                    for what, count in counts.items()
                    if count
                ),
            ],
            unseen=["how and for whom those requests failed, which only the tap or a gateway's spans show"],
        )
        return Finding(incident, time_range)
