"""Shows when requests failed. The latency charts cannot, because they cover only requests that succeeded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tailgauge.analysis.array_math import divide_or_nan
from tailgauge.analysis.diagnosis.detection.failure_runs import mark_server_failures
from tailgauge.analysis.latency.deployment_traffic import DeploymentTraffic
from tailgauge.analysis.latency.window_widths import round_up_window_width_us
from tailgauge.analysis.pages.latencies import MAX_CHART_WINDOWS
from tailgauge.analysis.pages.tracks import Panel, StepValues, TimeSteps
from tailgauge.model.arrays import Ints
from tailgauge.model.latency.engine_rollups import EngineRollup
from tailgauge.model.pages.tracks import Track
from tailgauge.model.telemetry.failures import MIN_INCIDENT_FAILURE_RATIO, MIN_INCIDENT_FAILURES
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange

# A deployment's latest requests are those that ended within this time of its last one.
_LATEST_REQUESTS_US = 5 * MINUTE_US

_OUTCOMES_BY_LINE = {"failed": (Outcome.ERROR, Outcome.RATE_LIMITED), "aborted": (Outcome.ABORTED,)}
_FAILURES_PANEL = Panel(
    title="Failed requests",
    unit="%",
    scale=100,
    line_labels={"failed": "errors and refusals", "aborted": "aborted by the client"},
)
SERVER_FAILURES_PANEL = Panel(
    title="Failed requests",
    unit="%",
    scale=100,
    line_labels={"failed": "failed by the server"},
    full_scale=100,
)
_REQUEST_RATE_PANEL = Panel(title="All requests", unit="a second", scale=1, line_labels={"ended": "ended"})


class _OutcomeCounts(NamedTuple):
    """Arrays with an element for each single request and each roll-up of a deployment's traffic."""

    ends_us: Ints  # When its last request ended.
    totals: Ints  # How many requests it stands for.
    matches: Ints  # How many of them had one of the outcomes that were asked for.


def measure_failing_ratio(traffic: DeploymentTraffic) -> float | None:
    """Returns the share of a deployment's latest requests that failed, if it is high enough for an incident.

    Aborted requests do not count as failed, because clients that leave are no sign of an outage.
    """
    counts = _count_outcomes(traffic, _OUTCOMES_BY_LINE["failed"])
    is_latest = counts.ends_us > counts.ends_us.max(initial=0) - _LATEST_REQUESTS_US
    failed = counts.matches[is_latest].sum()
    total = counts.totals[is_latest].sum()
    if failed < max(MIN_INCIDENT_FAILURES, MIN_INCIDENT_FAILURE_RATIO * total):
        return None
    return float(failed / total)


def build_failure_track(traffic: DeploymentTraffic, time_range: TimeRange) -> Track:
    """Builds the deployment page's track of the shares of requests that failed and that were aborted."""
    has_engine_counts = any(rollup.errors or not rollup.is_traced for rollup in traffic.engines.rollups)
    finest_step_us = math.lcm(traffic.rollup_step_us, traffic.engines.step_us if has_engine_counts else 1)
    step_us = round_up_window_width_us(time_range.length_us / MAX_CHART_WINDOWS, finest_step_us)
    steps = TimeSteps(time_range.align_outward(step_us), step_us)

    def measure_share(line: str) -> StepValues:
        counts = _count_outcomes(traffic, _OUTCOMES_BY_LINE[line])
        step_indexes = (counts.ends_us - steps.time_range.start_us) // step_us
        matches = np.bincount(step_indexes, counts.matches, len(steps.starts_us)).astype(float)
        totals = np.bincount(step_indexes, counts.totals, len(steps.starts_us)).astype(float)
        return StepValues(divide_or_nan(matches, totals))

    return steps.build_track(_FAILURES_PANEL, measure_share)


def build_outage_tracks(requests: pd.DataFrame, steps: TimeSteps) -> list[Track]:
    """Builds an outage's two tracks: the share of requests that the server failed, and the request rate."""
    step_count = len(steps.starts_us)
    step_indexes = (requests["end_unix_us"].to_numpy() - steps.time_range.start_us) // steps.step_us
    is_inside = (step_indexes >= 0) & (step_indexes < step_count)
    is_failure = mark_server_failures(requests).to_numpy()
    failures = np.bincount(step_indexes[is_inside], is_failure[is_inside], step_count).astype(float)
    totals = np.bincount(step_indexes[is_inside], minlength=step_count).astype(float)
    return [
        steps.build_track(SERVER_FAILURES_PANEL, lambda _: StepValues(divide_or_nan(failures, totals))),
        steps.build_track(_REQUEST_RATE_PANEL, lambda _: StepValues(totals * SECOND_US / steps.step_us)),
    ]


def build_engine_outage_tracks(minutes: Sequence[EngineRollup], time_range: TimeRange) -> list[Track]:
    """Like `build_outage_tracks`, from what an engine without spans counted in each minute."""
    steps = TimeSteps(time_range.align_outward(MINUTE_US), MINUTE_US)
    counted = pd.DataFrame(
        [
            (rollup.start_unix_us, rollup.errors, rollup.requests, rollup.sampled_seconds)
            for rollup in minutes
        ],
        columns=["start_us", "errors", "requests", "seconds"],
    )
    sums = counted.astype(float).groupby(counted["start_us"]).sum(min_count=1).reindex(steps.starts_us)
    errors, requests, seconds = (sums[name].to_numpy() for name in ("errors", "requests", "seconds"))
    return [
        steps.build_track(SERVER_FAILURES_PANEL, lambda _: StepValues(divide_or_nan(errors, requests))),
        steps.build_track(_REQUEST_RATE_PANEL, lambda _: StepValues(divide_or_nan(requests, seconds))),
    ]


def _count_outcomes(traffic: DeploymentTraffic, outcomes: tuple[Outcome, ...]) -> _OutcomeCounts:
    """Counts the requests with these outcomes. It reads a single view, so that none counts twice."""
    _, view = traffic.select_primary_view("ttft_seconds")
    ends_us = [*view.requests["end_unix_us"], *(rollup.last_end_unix_us for _, rollup in view.rollups)]
    totals = np.array([1] * len(view.requests) + [rollup.requests for _, rollup in view.rollups], np.int64)
    is_match = [
        *view.requests["outcome"].isin(outcomes),
        *(outcome in outcomes for outcome, _ in view.rollups),
    ]
    counts = [_OutcomeCounts(np.array(ends_us, np.int64), totals, totals * np.array(is_match, bool))]
    rollups = traffic.engines.untraced
    # An engine's spans report no failure, but its metrics do.
    has_span_failures = view.compute_view_counts("ttft_seconds").errors > 0
    if not has_span_failures and any(rollup.errors for rollup in traffic.engines.rollups):
        return _count_engine_outcomes(traffic.engines.rollups, outcomes)
    if rollups:
        counts = [*counts[: traffic.has_users_spans], _count_engine_outcomes(rollups, outcomes)]
    return _OutcomeCounts._make(map(np.concatenate, zip(*counts, strict=True)))


def _count_engine_outcomes(rollups: Sequence[EngineRollup], outcomes: tuple[Outcome, ...]) -> _OutcomeCounts:
    """Counts the requests with these outcomes, leaving out the roll-ups of engines that do not count them."""
    rows = [
        (rollup.last_end_unix_us - 1, rollup.requests, matches)
        for rollup in rollups
        if (matches := rollup.aborted_requests if Outcome.ABORTED in outcomes else rollup.errors) is not None
        and rollup.requests
    ]
    return _OutcomeCounts._make(np.array(rows, np.int64).reshape(-1, 3).T)
