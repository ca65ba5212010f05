"""Builds the fleet page: says what is wrong, and ranks the deployments by urgency."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tailgauge.analysis.pages.tail_verdicts import find_tail_ratio_slo
from tailgauge.model.alerting.alerts import Alert, AlertName
from tailgauge.model.captions import describe_hidden_breaches, label_verdict
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentSummary, KnownDeployment
from tailgauge.model.pages.fleet import FleetPage, FleetRow
from tailgauge.model.slo.status import SloStatus, SloStatuses, Verdict
from tailgauge.model.units import format_count

# A deployment without requests, or a node without samples, is shown as silent after this long.
SILENT_AFTER = timedelta(minutes=2)

# Metrics arrive up to a scrape and a poll of Prometheus late, and are summed only once their minute is over.
# The `delay` with which a Prometheus is followed comes on top of this.
_MAX_METRICS_LAG = timedelta(minutes=3)
# After this long without requests, a deployment is taken to be retired, and is not flagged as silent.
_RETIRED_AFTER = timedelta(days=1)
_ENDED_PHRASE = "ended in this range."


@dataclass(frozen=True, kw_only=True)
class FleetData:
    """What the fleet page is built from. Each mapping is by the deployment's name."""

    end: datetime  # The end of the range, or the present if that is earlier.
    deployments: Sequence[KnownDeployment] = ()  # All that match the search, whenever they had traffic.
    summaries: Mapping[str, DeploymentSummary] = field(default_factory=dict)
    failing_ratios: Mapping[str, float | None] = field(default_factory=dict)
    last_samples: Mapping[str, Mapping[str, datetime]] = field(default_factory=dict)  # Then by node.
    incidents: Sequence[Incident] = ()
    ended_incident_counts: Mapping[str, dict[Cause, int]] = field(default_factory=dict)
    total_open_count: int = 0  # The incidents that are open now, whatever the range and the search.
    rollouts: Sequence[Rollout] = ()
    slo_statuses: SloStatuses | None = None  # None while they are still being computed.
    firing_alerts: Sequence[Alert] = ()
    prometheus_delay: timedelta = timedelta(0)


def is_silent(summary: DeploymentSummary, end: datetime, prometheus_delay: timedelta) -> bool:
    lag = timedelta(0) if summary.counted_from == "spans" else _MAX_METRICS_LAG + prometheus_delay
    return end - summary.last_request > SILENT_AFTER + lag


def sort_by_severity(incidents: Sequence[Incident]) -> list[Incident]:
    """Puts open incidents first, and then those that have ended, the latest first.

    Among open ones, outages come first, the user's own causes last, and larger harm before smaller.
    """

    def rank(incident: Incident) -> tuple[object, ...]:
        if incident.end:
            return True, -incident.start.timestamp()
        is_outage = incident.cause.traits.is_outage
        return False, not is_outage, incident.is_own, not incident.is_major, -(incident.slowdown or 0)

    return sorted(incidents, key=rank)


def build_fleet_page(fleet: FleetData) -> FleetPage:
    """Ranks the incidents and the deployments, picks the alerts worth showing, and writes the headline."""
    incidents = sort_by_severity(fleet.incidents)
    open_incidents = [incident for incident in incidents if not incident.end]
    ended_incidents = [incident for incident in incidents if incident.end]
    open_elsewhere_count = max(fleet.total_open_count - len(open_incidents), 0)

    # An alert that names no deployment, such as one about a node, is shown whatever the search.
    names = {None, *(deployment.name for deployment in fleet.deployments)}
    alerts = [alert for alert in fleet.firing_alerts if alert.labels.get("deployment") in names]
    other_alerts = _drop_redundant_alerts(alerts, open_incidents, ended_incidents)

    rows = [_build_row(deployment, fleet, open_incidents) for deployment in fleet.deployments]
    rows.sort(key=lambda row: _rank_row(row, open_incidents, other_alerts))
    ended_count = sum(sum(row.ended_incident_counts.values()) for row in rows)

    if open_incidents or other_alerts:
        state = _describe_open_problems(len(open_incidents), len(other_alerts))
    else:
        state = _describe_quiet_fleet(rows, ended_count, open_elsewhere_count > 0)
    unmentioned_ended_count = 0 if state.endswith(_ENDED_PHRASE) else ended_count
    regressions = [rollout for rollout in fleet.rollouts if rollout.regression]
    return FleetPage(
        headline=_describe_failing_deployments(rows) + state,
        details=_describe_details(rows, unmentioned_ended_count, len(alerts) - len(other_alerts)),
        open_incidents=open_incidents,
        open_elsewhere_count=open_elsewhere_count,
        other_alerts=other_alerts,
        rows=rows,
        ended_incidents=ended_incidents,
        ended_count=ended_count,
        regressions=sorted(regressions, key=lambda rollout: rollout.at, reverse=True),
        budgets_as_of=fleet.slo_statuses.as_of if fleet.slo_statuses else None,
    )


def _build_row(deployment: KnownDeployment, fleet: FleetData, open_incidents: Sequence[Incident]) -> FleetRow:
    """Gathers one deployment's figures, and works out whether it or one of its nodes has fallen silent."""
    name = deployment.name
    summary = fleet.summaries.get(name)
    if summary:
        has_fallen_silent = is_silent(summary, fleet.end, fleet.prometheus_delay)
    else:
        lag = timedelta(0) if deployment.has_spans else _MAX_METRICS_LAG + fleet.prometheus_delay
        has_fallen_silent = lag < fleet.end - deployment.last_request < _RETIRED_AFTER

    last_samples = fleet.last_samples.get(name, {})
    quietest_node = min(last_samples, key=lambda node: last_samples[node], default=None)
    last_sample = last_samples[quietest_node] if quietest_node else None
    # The counters of a deployment with spans can come from a Prometheus too.
    has_only_agents = summary and summary.counted_from == "spans" and not fleet.prometheus_delay
    lag = timedelta(0) if has_only_agents else _MAX_METRICS_LAG + fleet.prometheus_delay
    have_samples_stopped = last_sample and fleet.end - last_sample > SILENT_AFTER + lag

    statuses = fleet.slo_statuses.objectives if fleet.slo_statuses else []
    return FleetRow(
        deployment=deployment,
        summary=summary,
        is_silent=has_fallen_silent,
        failing_ratio=fleet.failing_ratios.get(name),
        open_incidents=[incident for incident in open_incidents if incident.deployment == name],
        ended_incident_counts=fleet.ended_incident_counts.get(name, {}),
        tightest_slo=_find_tightest_slo(statuses, name),
        tail_ratio_slo=find_tail_ratio_slo(statuses, name),
        last_sample=last_sample,
        silent_node=quietest_node if have_samples_stopped else None,
    )


def _drop_redundant_alerts(
    alerts: Sequence[Alert], open_incidents: Sequence[Incident], ended_incidents: Sequence[Incident]
) -> list[Alert]:
    """Leaves out the alerts that would repeat something else on the page."""
    open_ids = {incident.id for incident in open_incidents}
    ended_ids = {incident.id for incident in ended_incidents}
    fast_burn_subjects = [_get_slo_subject(alert) for alert in alerts if alert.name is AlertName.FAST_BURN]

    def is_redundant(alert: Alert) -> bool:
        if alert.name is AlertName.TAIL_RATIO:  # The table has a column for the tail ratio.
            return True
        if not open_ids.isdisjoint(alert.incidents):
            return True
        if "objective" in alert.labels:
            return alert.name is AlertName.SLOW_BURN and _get_slo_subject(alert) in fast_burn_subjects
        # An alert whose incidents have all ended is about to resolve.
        return bool(alert.incidents) and ended_ids.issuperset(alert.incidents)

    return [alert for alert in alerts if not is_redundant(alert)]


def _get_slo_subject(alert: Alert) -> list[str | None]:
    return [alert.labels.get(label) for label in ("objective", "deployment", "model", "tenant")]


def _find_tightest_slo(statuses: Sequence[SloStatus], deployment: str) -> SloStatus | None:
    """Returns the objective with the least budget left that covers the deployment, contractual if possible.

    An unknown budget counts as none left.
    """

    def rank(status: SloStatus) -> tuple[bool, float]:
        left_ratio = status.budget.min_left_ratio if status.budget else None
        return not status.contractual, left_ratio or 0

    covering = [status for status in statuses if status.deployment in (None, deployment)]
    return min(covering, key=rank, default=None)


def _rank_row(
    row: FleetRow, open_incidents: Sequence[Incident], alerts: Sequence[Alert]
) -> tuple[object, ...]:
    """Returns a sort key that puts the most urgent deployment first."""
    incident_rank = open_incidents.index(row.open_incidents[0]) if row.open_incidents else len(open_incidents)
    severities = [
        alert.severity.rank for alert in alerts if alert.labels.get("deployment") == row.deployment.name
    ]
    # An objective that the whole fleet shares says nothing about this deployment in particular.
    slo = row.tightest_slo
    breaches_contract = slo and slo.deployment and slo.contractual and slo.verdict is Verdict.BREACHED
    verdict_rank = row.summary.verdict.sort_order if row.summary else 0
    jitter = row.summary.deciding_jitter if row.summary else None
    tail_ratio = jitter and (
        jitter.p99_over_p50_bounds.lower if jitter.p99_over_p50_bounds else jitter.p99_over_p50
    )
    return (
        -(row.failing_ratio or 0),
        incident_rank,
        not severities,
        -max(severities, default=0),
        not (row.is_silent or row.silent_node),
        row.summary is None,
        not breaches_contract,
        verdict_rank,
        -(tail_ratio or 0),
    )


def _describe_failing_deployments(sorted_rows: Sequence[FleetRow]) -> str:
    """Returns a sentence, with a trailing space, on deployments that fail many requests. It may be empty."""
    failing_rows = [row for row in sorted_rows if row.failing_ratio]
    if not failing_rows:
        return ""
    worst, *other_rows = failing_rows
    sentence = f"{worst.deployment.name} failed {worst.failing_ratio:.0%} of its latest requests"
    if other_rows:
        sentence += f", and {format_count(len(other_rows), 'more deployment')} failed many"
    return f"{sentence}. "


def _describe_open_problems(incident_count: int, alert_count: int) -> str:
    clauses = []
    if incident_count:
        verb = "is" if incident_count == 1 else "are"
        clauses.append(f"{format_count(incident_count, 'incident')} {verb} open")
    if alert_count:
        noun = "other alert" if incident_count else "alert"
        verb = "is" if alert_count == 1 else "are"
        clauses.append(f"{format_count(alert_count, noun)} {verb} firing")
    return f"{' and '.join(clauses)}."


def _describe_quiet_fleet(rows: Sequence[FleetRow], ended_count: int, has_open_elsewhere: bool) -> str:
    """Says that no incident is open, with the most important reason why that may not mean all is well."""
    summaries = [row.summary for row in rows if row.summary]
    if not summaries:
        return "No request ended in this range, so nothing can be judged."
    opening = "No incident is open in this view" if has_open_elsewhere else "No incident is open"
    silent_names = [row.deployment.name for row in rows if row.is_silent]
    if silent_names:
        subject = silent_names[0] if len(silent_names) == 1 else format_count(len(silent_names), "deployment")
        return f"{opening}, but {subject} fell silent."
    undiagnosed_count = sum(not summary.coverage.diagnosed_seconds for summary in summaries)
    if undiagnosed_count:
        subject = f"{undiagnosed_count:,} of {format_count(len(summaries), 'deployment')}"
        return f"{opening}, but {subject} could not be diagnosed."
    if ended_count:
        return f"{opening}, but {format_count(ended_count, 'incident')} {_ENDED_PHRASE}"
    if partly_breached := [summary for summary in summaries if describe_hidden_breaches(summary)]:
        worst = max(
            partly_breached,
            key=lambda summary: summary.worst_window.min_p99_over_p50 if summary.worst_window else 0,
        )
        return f"{opening}, but the tail ratio of {worst.name} was {describe_hidden_breaches(worst)}."
    return f"{opening}."


def _label_verdict(summary: DeploymentSummary | None) -> str:
    if not summary:
        return "without data"
    label = label_verdict(summary)
    return f"{label} overall but breached in some windows" if describe_hidden_breaches(summary) else label


def _describe_details(rows: Sequence[FleetRow], ended_count: int, redundant_alert_count: int) -> str:
    sentences = []
    if rows:
        verdict_counts = Counter(_label_verdict(row.summary) for row in rows)
        verdicts = ", ".join(f"{count} {label}" for label, count in verdict_counts.items())
        sentences.append(f"Tail ratio: {verdicts}.")
    if ended_count:
        sentences.append(f"{format_count(ended_count, 'incident')} {_ENDED_PHRASE}")
    if redundant_alert_count:
        alerts = format_count(redundant_alert_count, "more alert")
        sentences.append(f"The SLA page has {alerts} on the same things.")
    silent_nodes = {row.silent_node for row in rows if row.silent_node}
    if silent_nodes:
        sentences.append(f"Counters have stopped on {format_count(len(silent_nodes), 'node')}.")
    return " ".join(sentences)
