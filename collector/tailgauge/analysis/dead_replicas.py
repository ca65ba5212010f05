"""Works out which replicas an incident of failed requests is about, and which of them serve nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailgauge.analysis.failure_incidents import ReplicaFinding, source_of
from tailgauge.model.failures import RecentRequest, is_server_failure
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.requests import Replica, Vantage
from tailgauge.model.times import MINUTE_US, SECOND_US

LATEST_REQUESTS = 20

_DEAD_AFTER_FAILURES = 10  # In a row. In light traffic, all of an incident's failures are enough.
_SKEW_US = 5 * SECOND_US
_EXPORT_LAG_US = 15 * SECOND_US
_SERVED_BEFORE_US = 2 * MINUTE_US
_MIN_SIBLING_REQUESTS = 10  # For each sibling. With fewer, a replica may have got none by chance.


class Failing(NamedTuple):
    incident: Incident
    is_dead: bool  # It serves nothing.
    reason: str


def find_failing(
    incidents: Sequence[ReplicaFinding],
    latest: Mapping[Replica, Sequence[RecentRequest]],
    reporting: Sequence[Replica],
) -> dict[Replica, Failing]:
    """Returns the replicas and views of one deployment whose requests fail.

    `incidents` are open or have just ended. `latest` has each replica's last requests, the newest first.
    `reporting` are the replicas whose engine an agent still sees at work.
    """
    failing: dict[Replica, Failing] = {}
    for owner, finding in incidents:
        incident = finding.incident
        views = [view for view in latest if source_of(view) == source_of(owner) and incident.end is None]
        seen_failing = {
            view: Failing(incident, _fails_every_request(latest[view], finding), incident.summary)
            for view in views
            if view == owner or _fails_every_request(latest[view], finding)
        }
        failing |= seen_failing
        if owner.vantage is not Vantage.ENGINE:
            is_dead = owner in seen_failing and seen_failing[owner].is_dead
            is_total = is_dead and not _still_serves(finding, latest)
            reason = f"{incident.summary} This replica has stopped serving."
            for replica in _stopped_engines(finding, is_total, latest, reporting):
                failing.setdefault(replica, Failing(incident, True, reason))
    return failing


def _fails_every_request(latest: Sequence[RecentRequest], finding: Finding) -> bool:
    needed = min(_DEAD_AFTER_FAILURES, finding.incident.requests or _DEAD_AFTER_FAILURES)
    decided = [request for request in latest if not request.failure or is_server_failure(request.failure)]
    return len(decided) >= needed and all(request.failure for request in decided[:needed])


def _still_serves(finding: Finding, latest: Mapping[Replica, Sequence[RecentRequest]]) -> bool:
    """Whether any source shows a success during the outage, as when one model or one client alone fails."""
    start_us, end_us = finding.seen
    failed_ratio = finding.incident.evidence[0].value
    # An outage that began as a partial one has successes of its own.
    since_us = max(start_us + _SKEW_US, end_us - _EXPORT_LAG_US if failed_ratio < 1 else 0)
    return any(
        request.end_unix_us > since_us and not request.failure
        for requests in latest.values()
        for request in requests
    )


def _stopped_engines(
    finding: Finding,
    is_total: bool,
    latest: Mapping[Replica, Sequence[RecentRequest]],
    reporting: Sequence[Replica],
) -> Iterator[Replica]:
    """A tap or a gateway does not say which replica failed, but a dead one sends no spans of its own."""
    start_us = finding.seen.start_us
    successes_us = {
        replica: [request.end_unix_us for request in requests if not request.failure]
        for replica, requests in latest.items()
        if replica.vantage is Vantage.ENGINE
    }
    counts = (sum(at_us > start_us + _SKEW_US for at_us in times_us) for times_us in successes_us.values())
    served_since = [count for count in counts if count]
    had_its_turn = sum(served_since) >= _MIN_SIBLING_REQUESTS * max(len(served_since), 1)
    for replica, times_us in successes_us.items():
        fell_silent = start_us - _SERVED_BEFORE_US <= max(times_us, default=0) <= start_us + _SKEW_US
        if is_total or (fell_silent and had_its_turn and replica not in reporting):
            yield replica
