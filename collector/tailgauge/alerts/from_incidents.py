"""Alerts for incidents. One neighbor is one alert, however many replicas it hurts."""

from collections.abc import Iterator, Mapping, Sequence

from tailgauge.alerts.gone_quiet import FORGOTTEN_US
from tailgauge.alerts.links import Links
from tailgauge.model.alert_state import Blame, Condition, Labels, alert_key, labels_of
from tailgauge.model.alerts import AlertName, Story
from tailgauge.model.captions import RESPONSIBLE, affected, slowdown_in_words
from tailgauge.model.causes import Cause, Kind
from tailgauge.model.failures import Failure
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.times import MINUTE_US, SECOND_US, to_datetime
from tailgauge.model.units import counted, format_amount, format_duration

# One that ended within this time is still told of: it may have been too short, or its data too late.
RECENT_US = 15 * MINUTE_US

_NAMES = {
    Kind.NEIGHBOR: AlertName.NEIGHBOR,
    Kind.SUSPECTED: AlertName.SUSPECTED_CONTENTION,
    Kind.INFRASTRUCTURE: AlertName.HARDWARE,
}
_OWN_NAMES = {Cause.ENGINE_STALL: AlertName.ENGINE_STALL, Cause.REQUEST_FAILURES: AlertName.REQUEST_FAILURES}
NAMES = (*_NAMES.values(), *_OWN_NAMES.values(), AlertName.OTHER_INCIDENT)
_SERVED_AFTER_US = 2 * SECOND_US
_MOST_EVIDENCE = 6


def incident_conditions(
    findings: Sequence[Finding], last_request_us: Mapping[int | None, int], links: Links, now_us: int
) -> Iterator[Condition]:
    """`last_request_us` is by the incident's id: of its replica, or for failed requests of its deployment."""
    groups: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda one: one.seen):
        groups.setdefault(_key(finding.incident), []).append(finding)
    for key, members in groups.items():
        still_open = [one for one in members if one.incident.end is None]
        end_us = max(one.seen.end_us for one in members)
        current = still_open or [one for one in members if one.seen.end_us > end_us - MINUTE_US]
        lead = max(current, key=lambda one: one.incident.slowdown or 0)
        start_us = min(one.seen.start_us for one in current)
        last_us = last_request_us.get(lead.incident.id, 0)
        is_failing = lead.incident.cause is Cause.REQUEST_FAILURES
        # Clients stop calling a dead service, so only a later request shows that it is back.
        is_unconfirmed = is_failing and last_us <= end_us and now_us - end_us < FORGOTTEN_US
        goes_on = bool(still_open) or is_unconfirmed
        link = links.incident(lead.incident, start_us, None if goes_on else end_us)
        yield Condition(
            key,
            _name(lead.incident),
            [
                labels_of(deployment=one.incident.deployment, node=one.incident.node)
                for one in (lead, *current)
            ],
            _story(lead.incident, [one.incident for one in current], link),
            start_us,
            Blame(lead.incident.cause, lead.incident.culprit.name if lead.incident.culprit else None),
            None if goes_on else _ending(lead, start_us, end_us, last_us),
            worth_telling=end_us > now_us - RECENT_US,
            outages={lead.incident.deployment: min(end_us, now_us)} if is_failing else {},
        )


def evidence_of(incident: Incident) -> list[str]:
    lines = [figure.label for figure in incident.evidence[:_MOST_EVIDENCE]]
    lines += [f"Ruled out: {'; '.join(incident.ruled_out)}"] if incident.ruled_out else []
    lines += [f"Not seen: {'; '.join(incident.unseen)}"] if incident.unseen else []
    return [*lines, f"Responsible: {RESPONSIBLE[incident.responsible]}"]


def silence_match(incident: Incident) -> Labels:
    """A neighbor's alert is one for its whole node, and is held back only if all that it hurts are."""
    is_of_node = incident.node and incident.cause.kind in (Kind.NEIGHBOR, Kind.SUSPECTED)
    deployment = None if is_of_node else incident.deployment
    # Failed requests are one alert for the deployment, on however many nodes.
    node = None if incident.cause is Cause.REQUEST_FAILURES else incident.node
    return labels_of(alertname=_name(incident), deployment=deployment, node=node)


def _name(incident: Incident) -> AlertName:
    return _OWN_NAMES.get(incident.cause) or _NAMES.get(incident.cause.kind, AlertName.OTHER_INCIDENT)


def _key(incident: Incident) -> str:
    """Not the incident's id, which a later analysis may replace."""
    culprit = incident.culprit
    if incident.node and incident.cause.kind in (Kind.NEIGHBOR, Kind.SUSPECTED):
        who = (culprit.name or culprit.pid, culprit.pod, culprit.deployment) if culprit else incident.cause
        return alert_key(_name(incident), incident.node, who)
    if incident.cause is Cause.REQUEST_FAILURES:
        return alert_key(_name(incident), incident.deployment)
    return alert_key(_name(incident), incident.deployment, incident.replica, incident.cause)


def _story(lead: Incident, members: Sequence[Incident], link: str | None) -> Story:
    others = sorted({one.place for one in members} - {lead.place})
    where = lead.place + (f" and {counted(len(others), 'other replica')}" if others else "")
    if lead.slowdown is None:
        figure = next((one for one in lead.evidence if one.normal is not None), None)
        observed = f"{figure.what}: {format_amount(figure.value, figure.unit)}" if figure else lead.summary
        expected = (
            f"Usually {format_amount(figure.normal or 0, figure.unit)}" if figure else "Requests are served"
        )
    else:
        observed, expected = str(slowdown_in_words(lead)), "1.00×, as when it is undisturbed"
    hurt = [f"Affected: {whom}"] if (whom := affected(lead)) else []
    hurt += [f"Also hurt: {', '.join(others)}"] if others else []
    return Story(
        title=_title(lead, where),
        observed=observed,
        expected=expected,
        cause=lead.summary,
        evidence=[*evidence_of(lead), *hurt],
        next_step=lead.next_step or "Open the incident in the dashboard.",
        link=link,
        incidents=[one.id for one in (lead, *(other for other in members if other is not lead)) if one.id],
        simulated=any(one.simulated for one in members),
    )


def _title(lead: Incident, where: str) -> str:
    if lead.cause is Cause.REQUEST_FAILURES:
        return f"Requests to {where} fail with {Failure(lead.http_status, lead.error).label}"
    return f"{lead.headline} {'in' if lead.cause.kind is Kind.OWN else 'hurts'} {where}"


def _ending(lead: Finding, start_us: int, end_us: int, last_request_us: int) -> str:
    when = f"{to_datetime(end_us):%H:%M:%S} UTC, after {format_duration((end_us - start_us) / SECOND_US)}"
    if last_request_us < lead.seen.end_us + _SERVED_AFTER_US:
        return f"It was last seen at {when}. No request has ended since, so recovery is not confirmed."
    return f"It ended at {when}."
