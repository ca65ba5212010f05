"""Turns runs of failed requests into `request_failures` incidents: one for each outage, whoever saw it.

This cause has no `CauseDetector`, because it is not about one replica's windows. The same outage can be seen
by an engine, the tap, a gateway and a client. Each of those is a "source". The tap, a gateway or a client has
one "view" for each model, and each view is represented by a `Replica`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from tailgauge.analysis.diagnosis.detection.failure_runs import (
    FailureRun,
    find_failure_runs,
    mark_server_failures,
)
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Finding, Incident, Measurement
from tailgauge.model.telemetry.failures import Failure
from tailgauge.model.telemetry.replicas import Replica, Vantage
from tailgauge.model.times import SECOND_US, TimeRange, merge_ranges, to_datetime
from tailgauge.model.units import format_count
from tailgauge_agent.shared import protocol

_MAX_LISTED_ERRORS = 3
# Each source exports its spans, and is analyzed, in its own time. So two can see one outage this far apart.
_MAX_SOURCE_LAG_US = 45 * SECOND_US
# Sources nearer to the engine account for an outage if they saw at least this share of its rate of failures.
_MIN_ACCOUNTED_RATE_RATIO = 0.5


class ReplicaFinding(NamedTuple):
    """A finding, with the replica or view that it belongs to."""

    replica: Replica
    finding: Finding


class _ViewRun(NamedTuple):
    """A run of failures, with the view in whose requests it was found."""

    view: Replica
    run: FailureRun


def identify_source(replica: Replica) -> object:
    """Return a key that is equal for all views of one source. Each engine is a source by itself."""
    return replica.id if replica.vantage is Vantage.ENGINE else (replica.deployment, replica.viewpoint)


def find_deployment_failures(
    requests_by_replica: Mapping[Replica, pd.DataFrame],
    nodes: Mapping[Replica, str | None],
    counted: Iterable[ReplicaFinding] = (),
) -> list[ReplicaFinding]:
    """Return the outages in the requests of all of a deployment's replicas and views, each outage once.

    `counted` are the outages that its engines' counters show.
    """
    sources: dict[object, dict[Replica, pd.DataFrame]] = {}
    for replica, requests in requests_by_replica.items():
        sources.setdefault(identify_source(replica), {})[replica] = requests
    outages = list(counted)
    for requests_by_view in sources.values():
        first_view = next(iter(requests_by_view))
        outages += find_source_failures(requests_by_view, nodes[first_view])
    return deduplicate_outages(outages)


def find_source_failures(
    requests_by_view: Mapping[Replica, pd.DataFrame], node: str | None
) -> list[ReplicaFinding]:
    """Return the outages that one source saw. Models that fail at the same time make one incident."""
    view_runs = [
        _ViewRun(view, run)
        for view in requests_by_view
        for run in find_failure_runs(_select_requests_to_evaluate(view, requests_by_view))
    ]
    # An incident belongs to the view that failed first, preferring views that name a model.
    view_runs.sort(
        key=lambda view_run: (view_run.view.model is None, view_run.run.time_range.start_us, view_run.view.id)
    )
    outages = []
    for time_range in merge_ranges((run.time_range for _, run in view_runs), 0):
        members = [view_run for view_run in view_runs if view_run.run.time_range.overlaps(time_range)]
        lead_view = members[0].view
        affected_views = dict.fromkeys(view for view, _ in members) if lead_view.model else requests_by_view
        requests = pd.concat([requests_by_view[view] for view in affected_views])
        is_open = any(run.is_open for _, run in members)
        outages.append(
            ReplicaFinding(lead_view, _make_finding(lead_view, node, requests, time_range, is_open))
        )
    return outages


def _select_requests_to_evaluate(
    view: Replica, requests_by_view: Mapping[Replica, pd.DataFrame]
) -> pd.DataFrame:
    """Return the view's requests. If it names no model, add the successes of the other views.

    Often only failed requests lack a model's name. By themselves, they would look like a total outage.
    """
    if view.model or len(requests_by_view) == 1:
        return requests_by_view[view]
    other_successes = [
        requests[requests["failure"].isna()]
        for other_view, requests in requests_by_view.items()
        if other_view != view
    ]
    return pd.concat([requests_by_view[view], *other_successes], ignore_index=True)


def deduplicate_outages(outages: Sequence[ReplicaFinding]) -> list[ReplicaFinding]:
    """Keep each outage once: as seen nearest to the engine, unless another source saw more of it."""
    unique_outages: list[ReplicaFinding] = []
    for outage in sorted(outages, key=lambda outage: _rank_distance_from_engine(outage.replica)):
        time_range = outage.finding.time_range
        nearer_outages = [
            other
            for other in unique_outages
            if other.replica.viewpoint != outage.replica.viewpoint
            and other.finding.time_range.overlaps(time_range)
        ]
        if _is_accounted_for(outage.finding, [other.finding for other in nearer_outages]):
            continue
        # This source saw more, so its outage replaces the nearer ones that lie within it.
        extent = time_range.widen(_MAX_SOURCE_LAG_US)
        replaced = [other for other in nearer_outages if _contains(extent, other.finding.time_range)]
        unique_outages = [other for other in unique_outages if other not in replaced]
        unique_outages.append(outage)
    return unique_outages


def _rank_distance_from_engine(replica: Replica) -> tuple[bool, bool, int, str]:
    """Return a sort key that puts engines first, then the tap, and then other sources from the inside out."""
    vantage, source = replica.source_viewpoint
    is_indirect = source not in ("", protocol.TAP_SOURCE)
    return vantage is not Vantage.ENGINE, is_indirect, vantage.nearness_to_user, source


def _is_accounted_for(finding: Finding, nearer_findings: Sequence[Finding]) -> bool:
    """Whether the nearer findings last as long as this one, and have enough of its rate of failures."""
    nearer_ranges = merge_ranges(
        (nearer.time_range.widen(_MAX_SOURCE_LAG_US) for nearer in nearer_findings), 0
    )
    is_covered = any(_contains(time_range, finding.time_range) for time_range in nearer_ranges)
    nearer_rate = sum(_compute_failures_per_us(nearer) for nearer in nearer_findings)
    return is_covered and nearer_rate >= _MIN_ACCOUNTED_RATE_RATIO * _compute_failures_per_us(finding)


def _compute_failures_per_us(finding: Finding) -> float:
    return (finding.incident.requests or 0) / finding.time_range.length_us


def _contains(outer: TimeRange, inner: TimeRange) -> bool:
    return inner.clip_to(outer) == inner


def _make_finding(
    replica: Replica, node: str | None, requests: pd.DataFrame, time_range: TimeRange, is_open: bool
) -> Finding:
    """Describe an outage. `requests` includes those from before it, which give the baseline failure rate."""
    is_during = requests["end_unix_us"].between(*time_range, inclusive="left").to_numpy()
    is_before = (requests["end_unix_us"] < time_range.start_us).to_numpy()
    is_failed = mark_server_failures(requests).to_numpy()
    failed_requests = requests[is_during & is_failed]
    request_count = int(is_during.sum())
    error_counts = _count_commonest_errors(failed_requests)
    commonest_error = next(iter(error_counts))

    # This must stay the first measurement, because replica health reads it from stored incidents.
    failed_ratio = Measurement(
        what="Requests that failed",
        value=len(failed_requests) / request_count,
        normal=float(is_failed[is_before].mean()) if is_before.any() else None,
        unit="ratio",
    )
    error_measurements = [
        Measurement(what=f"Requests with {error.label}", value=count, normal=None, unit="count")
        for error, count in error_counts.items()
    ]
    observer = "tap" if replica.source == protocol.TAP_SOURCE else replica.vantage.value
    how_often = "with" if len(error_counts) == 1 else "most often with"
    whole_seconds = time_range.align_outward(SECOND_US)
    incident = Incident(
        deployment=replica.deployment,
        replica=replica.label,
        node=node,
        start=to_datetime(whole_seconds.start_us),
        end=None if is_open else to_datetime(whole_seconds.end_us),
        cause=Cause.REQUEST_FAILURES,
        slowdown=None,
        requests=len(failed_requests),
        tenants=sorted(failed_requests["tenant"].dropna().unique()),
        culprit=None,
        http_status=commonest_error.http_status,
        error=commonest_error.error,
        simulated=replica.simulated,
        summary=f"The {observer} saw {len(failed_requests):,} of {format_count(request_count, 'request')}"
        f" fail, {how_often} {commonest_error.label}.",
        next_step=commonest_error.next_step,
        evidence=[failed_ratio, *error_measurements],
        unseen=["why the server failed, as error messages are never stored"],
    )
    return Finding(incident, whole_seconds)


def _count_commonest_errors(failed_requests: pd.DataFrame) -> dict[Failure, int]:
    """Return the few commonest ways in which the requests failed, with their counts, the commonest first."""
    counts = {str(code): count for code, count in failed_requests["failure"].value_counts().items()}
    commonest_codes = sorted(counts, key=lambda code: (-counts[code], code))[:_MAX_LISTED_ERRORS]
    return {Failure.from_code(code): counts[code] for code in commonest_codes}
