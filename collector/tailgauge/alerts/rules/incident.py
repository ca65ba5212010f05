"""The alert rule for incidents, such as a noisy neighbor, a GPU fault or failing requests.

Incidents that have the same origin share one alert. So one neighbor is one alert however many replicas it
slows, and a deployment's failing requests are one alert however many replicas fail. An incident with several
causes has an alert for each, because each needs a fix and may be routed to other people.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules.silent_sender import RETIRED_AFTER_US
from tailgauge.model.alerting.alerts import AlertContent, AlertName
from tailgauge.model.alerting.state import (
    AlertCause,
    AlertCondition,
    AlertLabels,
    build_alert_key,
    build_labels,
)
from tailgauge.model.diagnosis import captions
from tailgauge.model.diagnosis.causes import Cause, CauseKind, DrainPolicy
from tailgauge.model.diagnosis.incidents import MIN_MAJOR_SLOWDOWN, CauseShare, Finding, Incident
from tailgauge.model.telemetry.failures import Failure
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange, to_datetime
from tailgauge.model.units import format_amount, format_count, format_duration

# An incident that ended within this time is still reported. It may have been too short to be seen while it
# was open, or its data may have arrived late.
RECENT_INCIDENT_US = 15 * MINUTE_US

_ALERTS_BY_KIND = {
    CauseKind.NEIGHBOR: AlertName.NEIGHBOR,
    CauseKind.SUSPECTED: AlertName.SUSPECTED_CONTENTION,
    CauseKind.INFRASTRUCTURE: AlertName.HARDWARE,
}
_DEDICATED_ALERTS = {cause: AlertName(cause.value) for cause in Cause if cause.traits.has_dedicated_alert}
INCIDENT_ALERTS = (*_ALERTS_BY_KIND.values(), *_DEDICATED_ALERTS.values(), AlertName.OTHER_INCIDENT)

# Once a group's incidents have all ended, its alert describes those that ended within this time of the last.
_ENDED_TOGETHER_US = MINUTE_US
# A request confirms the recovery only if it ended at least this long after the incident.
_MIN_RECOVERY_DELAY_US = 2 * SECOND_US
_MAX_EVIDENCE_FIGURES = 6
# A cause with this share of a major incident is major too. Otherwise two small causes that add up to a large
# slowdown would wake nobody. It is well under a half, so that their order makes no difference.
_MIN_MAJOR_SHARE = 0.25


class _AlertedCause(NamedTuple):
    """The cause of one incident that an alert is about."""

    finding: Finding
    part: CauseShare
    # Set if the incident is minor as a whole, but its replica has lately been much slower than that.
    grown_slowdown: float | None

    @property
    def incident(self) -> Incident:
        return self.finding.incident

    @property
    def scope(self) -> AlertLabels:
        return build_labels(deployment=self.incident.deployment, node=self.incident.get_node(self.part))

    @property
    def is_minor(self) -> bool:
        """Whether this cause does too little harm to wake somebody."""
        if self.part.cause.traits.drain is not DrainPolicy.WHEN_SLOW:
            return False  # The slowdown does not measure the harm of a fault, or of more traffic.
        if self.incident.is_minor and not self.grown_slowdown:
            return True
        extra_time_ratio = (self.grown_slowdown or self.incident.slowdown or 1) - 1
        slowdown_by_itself = 1 + self.part.share * extra_time_ratio
        return self.part.share < _MIN_MAJOR_SHARE and slowdown_by_itself < MIN_MAJOR_SLOWDOWN


def evaluate_incidents(
    findings: Sequence[Finding],
    last_request_us: Mapping[int | None, int],
    grown_slowdowns: Mapping[int | None, float],
    links: DashboardLinks,
    now_us: int,
) -> Iterator[AlertCondition]:
    """Yields one condition for each group of incidents that share an alert, whether open or over.

    `last_request_us` says, by incident id, when the latest request of that incident's replica ended. For
    failing requests it is that of the whole deployment. `grown_slowdowns` has the last minute's slowdown for
    each minor incident that has become major in that minute.
    """
    groups: dict[str, list[_AlertedCause]] = {}
    for finding in sorted(findings, key=lambda finding: finding.time_range):
        grown_slowdown = grown_slowdowns.get(finding.incident.id)
        for key, part in _split_by_alert(finding.incident).items():
            groups.setdefault(key, []).append(_AlertedCause(finding, part, grown_slowdown))
    for key, group in groups.items():
        yield _evaluate_group(key, group, last_request_us, links, now_us)


def list_evidence(incident: Incident) -> list[str]:
    """Returns the lines of evidence that an alert shows for an incident."""
    lines = [figure.label for figure in incident.evidence[:_MAX_EVIDENCE_FIGURES]]
    if shares := captions.list_shares(incident):
        lines.insert(0, f"Shares: {'; '.join(shares)}")
    if incident.ruled_out:
        lines.append(f"Ruled out: {'; '.join(incident.ruled_out)}")
    if incident.unseen:
        lines.append(f"Not seen: {'; '.join(incident.unseen)}")
    lines.append(f"Responsible: {'; '.join(captions.list_responsible(incident))}")
    return lines


def list_silence_matches(incident: Incident) -> list[AlertLabels]:
    """Returns, for each of the incident's alerts, the labels of a silence that covers the whole of it.

    A neighbor's alert can span several deployments on a node, and a failing deployment's several nodes, so
    the label that varies is left out. `other_incident` comes last, because it is off by default.
    """
    matches = []
    for part in _split_by_alert(incident).values():
        deployment = None if _is_node_wide(incident, part) else incident.deployment
        node = None if part.cause is Cause.REQUEST_FAILURES else incident.get_node(part)
        matches.append(
            build_labels(alertname=_choose_alert_name(part.cause), deployment=deployment, node=node)
        )
    return sorted(matches, key=lambda match: match["alertname"] == AlertName.OTHER_INCIDENT)


def _is_node_wide(incident: Incident, part: CauseShare) -> bool:
    return bool(incident.get_node(part)) and part.cause.kind.is_node_wide


def _choose_alert_name(cause: Cause) -> AlertName:
    return _DEDICATED_ALERTS.get(cause) or _ALERTS_BY_KIND.get(cause.kind, AlertName.OTHER_INCIDENT)


def _split_by_alert(incident: Incident) -> dict[str, CauseShare]:
    """Returns the incident's causes by the key of their alert, in an order that their shares do not change.

    A job that takes both the GPU and the CPU has one alert, with the sum of those shares.
    """
    parts: dict[str, CauseShare] = {}
    for part in sorted(incident.causes, key=lambda part: part.cause.traits.priority):
        key = _build_key(incident, part)
        if earlier := parts.get(key):
            part = earlier.model_copy(update={"share": earlier.share + part.share})
        parts[key] = part
    return parts


def _build_key(incident: Incident, part: CauseShare) -> str:
    """Returns the key of a cause's alert. It leaves out the id, which a later analysis may replace."""
    name = _choose_alert_name(part.cause)
    if _is_node_wide(incident, part):
        return build_alert_key(name, incident.get_node(part), part.origin)
    if part.cause is Cause.REQUEST_FAILURES:
        return build_alert_key(name, incident.deployment)
    return build_alert_key(name, incident.deployment, incident.replica, part.cause)


def _evaluate_group(
    key: str,
    group: Sequence[_AlertedCause],
    last_request_us: Mapping[int | None, int],
    links: DashboardLinks,
    now_us: int,
) -> AlertCondition:
    """Describes the group's open incidents, or else its latest ones. The one that hurts most is the lead."""
    end_us = max(member.finding.time_range.end_us for member in group)
    open_members = [member for member in group if member.incident.end is None]
    latest = [member for member in group if member.finding.time_range.end_us > end_us - _ENDED_TOGETHER_US]
    current = open_members or latest
    start_us = min(member.finding.time_range.start_us for member in current)
    lead = max(current, key=lambda member: (not member.is_minor, member.incident.slowdown or 0))
    lead_first = [lead, *(member for member in current if member is not lead)]

    served_until_us = last_request_us.get(lead.incident.id, 0)
    is_outage = lead.part.cause is Cause.REQUEST_FAILURES
    # Clients stop calling a dead service, so its failures end. Only a later request shows that it is back.
    may_still_be_down = is_outage and served_until_us <= end_us and now_us - end_us < RETIRED_AFTER_US
    resolution = None
    if not open_members and not may_still_be_down:
        is_confirmed = served_until_us >= lead.finding.time_range.end_us + _MIN_RECOVERY_DELAY_US
        resolution = _describe_end(TimeRange(start_us, end_us), is_confirmed)

    link = links.build_incident_url(lead.incident, start_us, end_us if resolution else None)
    culprit = lead.part.culprit
    return AlertCondition(
        key=key,
        name=_choose_alert_name(lead.part.cause),
        scopes=[member.scope for member in lead_first],
        content=_build_content(lead, [member.incident for member in lead_first], link),
        began_us=start_us,
        attribution=AlertCause(lead.part.cause, culprit.name if culprit else None),
        resolution=resolution,
        notify_if_over=end_us > now_us - RECENT_INCIDENT_US,
        outages={lead.incident.deployment: min(end_us, now_us)} if is_outage else {},
        is_minor=lead.is_minor,
    )


def _build_content(lead: _AlertedCause, incidents: Sequence[Incident], link: str | None) -> AlertContent:
    """Writes the alert's text about the lead incident, which is the first of `incidents`."""
    incident = lead.incident
    other_places = sorted({other.place for other in incidents} - {incident.place})
    evidence = list_evidence(incident)
    if affected_requests := captions.describe_affected_requests(incident):
        evidence.append(f"Affected: {affected_requests}")
    where = incident.place
    if other_places:
        where += f" and {format_count(len(other_places), 'other replica')}"
        evidence.append(f"Also hurt: {', '.join(other_places)}")

    observed, expected = _describe_observed_and_expected(incident)
    if lead.grown_slowdown:
        observed += f". In the last minute, the slowdown was {lead.grown_slowdown:.2f}×"
    return AlertContent(
        title=_build_title(incident, lead.part, where),
        observed=observed,
        expected=expected,
        cause=incident.summary,
        evidence=evidence,
        next_step=incident.next_step or "Open the incident in the dashboard.",
        link=link,
        incidents=[other.id for other in incidents if other.id],
        simulated=any(other.simulated for other in incidents),
        symptom=incident.symptom,
        stalls=incident.stalls,
        causes=incident.causes,
    )


def _describe_observed_and_expected(incident: Incident) -> tuple[str, str]:
    """Describes the stalls or the slowdown, or else the first figure with a baseline, or else the summary."""
    if incident.stalls:
        return captions.describe_stalls(incident.stalls), "No stalls beyond those of its own prefills"
    if slowdown := captions.describe_slowdown(incident):
        return slowdown, "1.00×, as when it is undisturbed"
    for figure in incident.evidence:
        if figure.normal is not None:
            observed = f"{figure.what}: {format_amount(figure.value, figure.unit)}"
            return observed, f"Usually {format_amount(figure.normal, figure.unit)}"
    return incident.summary, "Requests are served"


def _build_title(incident: Incident, part: CauseShare, where: str) -> str:
    if part.cause is Cause.REQUEST_FAILURES:
        return f"Requests to {where} fail with {Failure(incident.http_status, incident.error).label}"
    if part.cause is Cause.UNEXPLAINED:
        link_words = "jitter in" if incident.stalls else "slowdown in"
    elif not incident.stalls:
        link_words = "in" if part.cause.kind is CauseKind.OWN else "hurts"
    else:
        link_words = "causes jitter in"
    title = f"{part.headline} {link_words} {where}"
    other_causes = [other.headline for other in incident.causes if other.headline != part.headline]
    return f"{title}, together with {' and '.join(other_causes)}" if other_causes else title


def _describe_end(time_range: TimeRange, is_confirmed: bool) -> str:
    duration = format_duration((time_range.end_us - time_range.start_us) / SECOND_US)
    when = f"{to_datetime(time_range.end_us):%H:%M:%S} UTC, after {duration}"
    if is_confirmed:
        return f"It ended at {when}."
    return f"It was last seen at {when}. No request has ended since, so recovery is not confirmed."
