"""Turns runs of failed requests into incidents: one for each outage, however many sources saw it."""

from collections.abc import Mapping, Sequence

import pandas as pd

from tailgauge.analysis.failure_runs import FailureRun, find_failure_runs, server_failures
from tailgauge.model.causes import Cause
from tailgauge.model.failures import Failure
from tailgauge.model.incidents import Finding, Incident, Measurement
from tailgauge.model.requests import Replica, Vantage
from tailgauge.model.times import SECOND_US, Range, join_ranges, to_datetime
from tailgauge.model.units import counted
from tailgauge_agent import protocol

ReplicaFinding = tuple[Replica, Finding]

_MAX_LISTED_ERRORS = 3
_MAX_LAG_US = 45 * SECOND_US  # Each source exports its spans, and is analysed, in its own time.


def source_of(replica: Replica) -> object:
    """Identifies who recorded a replica's spans. A tap or a gateway has a view for each model."""
    return replica.id if replica.vantage is Vantage.ENGINE else (replica.deployment, replica.viewpoint)


def find_failure_incidents(views: Mapping[Replica, pd.DataFrame], node: str | None) -> list[ReplicaFinding]:
    """Finds the outages in the requests of one source. Models that fail together are one incident."""
    runs: list[tuple[Replica, FailureRun]] = []
    for replica, requests in views.items():
        # Often only failed requests lack a model's name, and alone those would look like a total outage.
        judged = requests if replica.model or len(views) == 1 else _with_other_successes(replica, views)
        runs += [(replica, run) for run in find_failure_runs(judged)]
    runs.sort(key=lambda pair: (pair[0].model is None, pair[1].time_range.start_us, pair[0].id))
    incidents = []
    for time_range in join_ranges((run.time_range for _, run in runs), 0):
        members = [(replica, run) for replica, run in runs if run.time_range.overlaps(time_range)]
        failing = dict.fromkeys(replica for replica, _ in members)
        lead = members[0][0]
        requests = pd.concat([views[replica] for replica in (failing if lead.model else views)])
        is_open = any(run.is_open for _, run in members)
        incidents.append((lead, _describe(lead, node, requests, time_range, is_open)))
    return incidents


def find_deployment_failures(
    requests: Mapping[Replica, pd.DataFrame], nodes: Mapping[Replica, str | None]
) -> list[ReplicaFinding]:
    """Finds the outages in the requests of all of a deployment's replicas and views."""
    sources: dict[object, dict[Replica, pd.DataFrame]] = {}
    for replica, rows in requests.items():
        sources.setdefault(source_of(replica), {})[replica] = rows
    return drop_repeats(
        [
            pair
            for views in sources.values()
            for pair in find_failure_incidents(views, nodes[next(iter(views))])
        ]
    )


def drop_repeats(incidents: Sequence[ReplicaFinding]) -> list[ReplicaFinding]:
    """Keeps each outage of a deployment once: as seen nearest to the engine, unless another saw more."""
    kept: list[ReplicaFinding] = []
    for replica, finding in sorted(incidents, key=lambda pair: _distance_from_engine(pair[0])):
        reach = finding.seen.widened(_MAX_LAG_US)
        nearer = [
            (other, seen)
            for other, seen in kept
            if other.viewpoint != replica.viewpoint and seen.seen.overlaps(finding.seen)
        ]
        if not _account_for([seen for _, seen in nearer], finding):
            repeated = [pair for pair in nearer if pair[1].seen.cut_to(reach) == pair[1].seen]
            kept = [*(pair for pair in kept if pair not in repeated), (replica, finding)]
    return kept


def _distance_from_engine(replica: Replica) -> tuple[bool, bool, int, str]:
    vantage, source = replica.origin
    return vantage is not Vantage.ENGINE, source not in ("", protocol.TAP_SOURCE), vantage.nearness, source


def _account_for(nearer: Sequence[Finding], finding: Finding) -> bool:
    """Whether the nearer findings last as long as this one, with at least half its rate of failures."""

    def rate(one_finding: Finding) -> float:
        return (one_finding.incident.requests or 0) / one_finding.seen.length_us

    covered = join_ranges((other.seen.widened(_MAX_LAG_US) for other in nearer), 0)
    is_covered = any(finding.seen.cut_to(time_range) == finding.seen for time_range in covered)
    return is_covered and sum(map(rate, nearer)) >= rate(finding) / 2


def _with_other_successes(replica: Replica, views: Mapping[Replica, pd.DataFrame]) -> pd.DataFrame:
    others = (rows[rows["failure"].isna()] for other, rows in views.items() if other != replica)
    return pd.concat([views[replica], *others], ignore_index=True)


def _describe(
    replica: Replica, node: str | None, requests: pd.DataFrame, time_range: Range, is_open: bool
) -> Finding:
    is_during = requests["end_unix_us"].between(*time_range, inclusive="left").to_numpy()
    is_failed = server_failures(requests).to_numpy()
    failed, total = requests[is_during & is_failed], int(is_during.sum())
    is_before = (requests["end_unix_us"] < time_range.start_us).to_numpy()
    by_count = sorted(failed["failure"].value_counts().items(), key=lambda pair: (-pair[1], pair[0]))
    errors = {Failure.from_code(str(code)): count for code, count in by_count[:_MAX_LISTED_ERRORS]}
    commonest = next(iter(errors))
    share = Measurement(
        what="Requests that failed",
        value=len(failed) / total,
        normal=float(is_failed[is_before].mean()) if is_before.any() else None,
        unit="ratio",
    )
    counts = [
        Measurement(what=f"Requests with {error.label}", value=count, normal=None, unit="count")
        for error, count in errors.items()
    ]
    seen = time_range.outer(SECOND_US)
    observer = "tap" if replica.source == protocol.TAP_SOURCE else replica.vantage.value
    how = "with" if len(errors) == 1 else "most often with"
    incident = Incident(
        deployment=replica.deployment,
        replica=replica.label,
        node=node,
        start=to_datetime(seen.start_us),
        end=None if is_open else to_datetime(seen.end_us),
        cause=Cause.REQUEST_FAILURES,
        slowdown=None,
        requests=len(failed),
        tenants=sorted(failed["tenant"].dropna().unique()),
        culprit=None,
        http_status=commonest.http_status,
        error=commonest.error,
        simulated=replica.simulated,
        summary=f"The {observer} saw {len(failed):,} of {counted(total, 'request')} fail,"
        f" {how} {commonest.label}.",
        next_step=commonest.next_step,
        evidence=[share, *counts],
        unseen=["why the server failed, as error messages are never stored"],
    )
    return Finding(incident, seen)
