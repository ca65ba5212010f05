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
_MIN_SIBLING_REQUESTS = 10  # With fewer, a replica may have got none by chance.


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
            is_total = owner in seen_failing and seen_failing[owner].is_dead
            reason = f"{incident.summary} This replica has stopped serving."
            for replica in _stopped_engines(finding, is_total, latest, reporting):
                failing.setdefault(replica, Failing(incident, True, reason))
    return failing


def _fails_every_request(latest: Sequence[RecentRequest], finding: Finding) -> bool:
    needed = min(_DEAD_AFTER_FAILURES, finding.incident.requests or _DEAD_AFTER_FAILURES)
    decided = [request for request in latest if not request.failure or is_server_failure(request.failure)]
    return len(decided) >= needed and all(request.failure for request in decided[:needed])


def _stopped_engines(
    finding: Finding,
    is_total: bool,
    latest: Mapping[Replica, Sequence[RecentRequest]],
    reporting: Sequence[Replica],
) -> Iterator[Replica]:
    """A tap or a gateway does not say which replica failed, but a dead one sends no spans of its own."""
    start_us, end_us = finding.seen
    successes_us = {
        replica: [request.end_unix_us for request in requests if not request.failure]
        for replica, requests in latest.items()
        if replica.vantage is Vantage.ENGINE
    }
    served_since = sum(
        at_us > start_us + _SKEW_US for times_us in successes_us.values() for at_us in times_us
    )
    for replica, times_us in successes_us.items():
        last_us = max(times_us, default=0)
        if is_total:
            has_stopped = last_us <= max(start_us + _SKEW_US, end_us - _EXPORT_LAG_US)
        else:
            fell_silent = start_us - _SERVED_BEFORE_US <= last_us <= start_us + _SKEW_US
            has_stopped = fell_silent and served_since >= _MIN_SIBLING_REQUESTS and replica not in reporting
        if has_stopped:
            yield replica
