"""Keeps one outage from paging the same destination through several alerts."""

from collections.abc import Sequence
from typing import NamedTuple

from tailgauge.model.alert_state import Tracked
from tailgauge.model.alerts import AlertName
from tailgauge.model.causes import Cause
from tailgauge.model.config import Config
from tailgauge.model.times import MINUTE_US, to_unix_us

INHIBITING_NAMES = (
    AlertName.REQUEST_FAILURES,
    AlertName.ENGINE_STALL,
    AlertName.HARDWARE,
    AlertName.FAST_BURN,
)

_INCIDENT_WAIT_US = MINUTE_US
_MAX_TIMEOUT_US = 15 * MINUTE_US  # A stall's requests fail only once they time out.


class Inhibition(NamedTuple):
    destinations: frozenset[str] = frozenset()  # These need not be notified.
    reason: str | None = None


def find_inhibition(tracked: Tracked, others: Sequence[Tracked], config: Config, now_us: int) -> Inhibition:
    """Returns the destinations that another alert, of at least this severity, has notified of the outage.

    `others` are the firing alerts, and the alerts for outages that have resolved.
    """
    if not tracked.outages:
        return Inhibition()
    everyone = frozenset(destination.name for destination in config.destinations)
    spared, reason = everyone, None
    for deployment, last_failure_us in tracked.outages.items():
        sources = [other for other in others if _tells_of(other, tracked, deployment, last_failure_us)]
        if not sources and _awaits_incident(tracked, config, now_us):
            reason = reason or "a wait of up to a minute for the incident behind it"
            continue
        grave = [other for other in sources if other.alert.severity.rank >= tracked.alert.severity.rank]
        spared &= {name for other in grave for name in _informed_by(other)}
        reason = next((f"the alert “{other.alert.title}”" for other in grave if _informed_by(other)), reason)
    return Inhibition(spared, reason)


def _informed_by(other: Tracked) -> list[str]:
    return [*other.told, *other.inhibited] if other.alert.name is AlertName.REQUEST_FAILURES else other.told


def _tells_of(other: Tracked, tracked: Tracked, deployment: str, last_failure_us: int) -> bool:
    alert = other.alert
    if alert.id == tracked.alert.id or (
        alert.resolved_at and to_unix_us(alert.resolved_at) < last_failure_us
    ):
        return False
    if alert.name is AlertName.FAST_BURN:
        # A few failures can burn a tight budget long before they add up to an incident.
        began_with_it = to_unix_us(alert.started_at) >= to_unix_us(tracked.alert.started_at)
        return (
            tracked.alert.name is AlertName.REQUEST_FAILURES and began_with_it and deployment in other.outages
        )
    if alert.name is AlertName.REQUEST_FAILURES:
        if tracked.alert.name is AlertName.REQUEST_FAILURES:
            return False  # That was an earlier outage.
    elif tracked.alert.name is not AlertName.SILENT_DEPLOYMENT and (
        to_unix_us(tracked.alert.started_at) - to_unix_us(alert.started_at) > _MAX_TIMEOUT_US
    ):
        return False  # One replica has long been out, and the failures are news.
    is_outage = other.blame is not None and Cause(other.blame.cause).is_outage
    return is_outage and any(scope.get("deployment") == deployment for scope in other.scopes)


def _awaits_incident(tracked: Tracked, config: Config, now_us: int) -> bool:
    severity = config.policy.severities.get(AlertName.REQUEST_FAILURES)
    is_young = now_us - to_unix_us(tracked.alert.started_at) < _INCIDENT_WAIT_US
    is_of_objective = "objective" in tracked.alert.labels
    return (
        is_young and is_of_objective and severity is not None and severity.rank >= tracked.alert.severity.rank
    )
