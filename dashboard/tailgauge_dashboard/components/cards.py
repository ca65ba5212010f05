"""The badges, links and cards that pages show for verdicts, incidents, alerts, rollouts and notes."""

from collections.abc import Sequence

from tailgauge.charts.colors import AMBER, CAUSE_COLORS, CAUSE_SIGNS, GRAY, RED, VERDICT_COLORS, VERDICT_SIGNS
from tailgauge.model.alerting.alerts import Alert, Severity
from tailgauge.model.captions import describe_hidden_breaches, label_tail_verdict, label_verdict
from tailgauge.model.diagnosis.captions import format_harm
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.notes import Note
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentSummary
from tailgauge.model.slo.status import Verdict
from tailgauge.model.units import format_duration
from tailgauge_dashboard.components.context import NO_RANGE, PageContext
from tailgauge_dashboard.components.markup import Html, badge, link, muted, notice, tag
from tailgauge_dashboard.components.tables import (
    CsvRecord,
    HtmlColumn,
    RowLimit,
    format_optional,
    render_table,
)

_SEVERITY_COLORS = {Severity.CRITICAL: RED, Severity.WARNING: AMBER, Severity.NOTICE: GRAY}
_MAX_ROLLOUTS_SHOWN = 3
_MAX_INCIDENT_ROWS = 8


def render_verdict_badge(verdict: Verdict, label: str | None = None) -> Html:
    """Returns a verdict's badge. A "met" whose `label` qualifies it is gray, so only a plain one is green."""
    if verdict is Verdict.MET and label is not None and label != verdict.label:
        return badge(label)
    return badge(f"{VERDICT_SIGNS[verdict]} {label or verdict.label}", VERDICT_COLORS[verdict])


def render_tail_ratio_badge(summary: DeploymentSummary, is_silent: bool, has_incident: bool) -> Html:
    """Returns the badge for a deployment's tail ratio. Only a "met" that nothing qualifies is green."""
    if summary.verdict is not Verdict.MET:
        has_hidden_breaches = describe_hidden_breaches(summary)
        return (
            badge(label_tail_verdict(summary, None), AMBER)
            if has_hidden_breaches
            else render_verdict_badge(summary.verdict, label_verdict(summary))
        )
    label = label_tail_verdict(summary, "an incident" if has_incident else None)
    if label != Verdict.MET.label:
        return badge(label, AMBER)
    return render_verdict_badge(Verdict.MET, "met until it fell silent" if is_silent else None)


def render_cause_badge(cause: Cause, suffix: str = "") -> Html:
    return badge(f"{CAUSE_SIGNS[cause]} {cause.label}{suffix}", CAUSE_COLORS[cause])


def render_cause_badges(incident: Incident, suffix: str = "") -> Html:
    """Returns a badge for each of the incident's causes, with its share if it has several."""
    badges = []
    for part in incident.causes:
        share = f" {part.share:.0%}" if len(incident.causes) > 1 else ""
        jitter = ", jitter" if incident.stalls else ""
        badges.append(render_cause_badge(part.cause, f"{share}{jitter}{suffix}"))
    return Html(" ".join(badges))


def render_simulated_badge(is_simulated: bool) -> str:
    """Returns the badge that marks simulated data, or nothing for real data."""
    return badge("simulated") if is_simulated else ""


def render_name_cell(name: str, is_simulated: bool) -> Html:
    """Returns a table's cell with a name or a link, marked if its data is simulated."""
    return tag("div", name, " ", render_simulated_badge(is_simulated))


def render_runbook_link(text: str, name: str, context: PageContext) -> Html:
    """Links to the runbook for an alert's name or a cause."""
    return link(text, context.url.link_to("runbook", {"name": name} | NO_RANGE))


def render_incident_link(text: str, incident: Incident, context: PageContext) -> Html:
    return link(text, context.url.link_to("incident", {"id": str(incident.id)} | NO_RANGE))


def format_incident_period(incident: Incident, context: PageContext) -> str:
    """Says when an incident began, in the page's zone, and how long it has lasted."""
    end = incident.end or context.catalog.now
    duration = format_duration((end - incident.start).total_seconds())
    period = f"{context.format_time(incident.start)}, for {duration}"
    return period if incident.end else f"{period} and still open"


def render_incident_card(incident: Incident, context: PageContext) -> Html:
    title = incident.place
    if names := [culprit.name for culprit in incident.culprits if culprit.name]:
        title += f", by {' and '.join(names)}"
    head = tag(
        "div",
        render_cause_badges(incident),
        render_incident_link(title, incident, context),
        " ",
        render_simulated_badge(incident.simulated),
        muted(format_incident_period(incident, context)),
    )
    body = tag("p", incident.summary, " ", tag("strong", incident.next_step or ""))
    return tag("div", head, body, class_="card", style=f"--color: {CAUSE_COLORS[incident.cause]}")


def render_truncation_note(listed_count: int, total_count: int) -> Html:
    """Says that a list has only the latest of its items, if that is so."""
    return muted(f"the latest {listed_count:,} of {total_count:,}" if total_count > listed_count else "")


def render_incident_table(
    incidents: Sequence[Incident], context: PageContext, max_rows: int = _MAX_INCIDENT_ROWS
) -> Html:
    def render_place(incident: Incident) -> Html:
        return render_name_cell(render_incident_link(incident.place, incident, context), incident.simulated)

    columns: list[HtmlColumn[Incident]] = [
        HtmlColumn("Incident", render_place),
        HtmlColumn("Cause", render_cause_badges),
        HtmlColumn("Culprit", lambda incident: ", ".join(culprit.label for culprit in incident.culprits)),
        HtmlColumn("When", lambda incident: format_incident_period(incident, context)),
        HtmlColumn(
            "Slowdown", lambda incident: format_harm(incident.slowdown, incident.stalls), is_numeric=True
        ),
        HtmlColumn("Requests", lambda incident: format_optional(incident.requests, "{:,}"), is_numeric=True),
    ]
    return render_table("incidents", incidents, columns, _to_incident_record, RowLimit(max_rows, context.url))


def _to_incident_record(incident: Incident) -> CsvRecord:
    return {
        "id": incident.id,
        "deployment": incident.deployment,
        "replica": incident.replica,
        "node": incident.node,
        "start": incident.start,
        "end": incident.end,
        "cause": incident.cause,
        "responsible": incident.responsible,
        "slowdown": incident.slowdown,
        "requests": incident.requests,
        "culprit": incident.culprit.label if incident.culprit else None,
        "summary": incident.summary,
        "simulated": incident.simulated,
        "symptom": incident.symptom,
        "stall_mean_seconds": incident.stalls.mean_seconds if incident.stalls else None,
        "stall_every_seconds": incident.stalls.every_seconds if incident.stalls else None,
        "causes": [part.cause for part in incident.causes],
        "shares": [part.share for part in incident.causes],
        "culprits": [culprit.label for culprit in incident.culprits],
    }


def render_alert_link(alert: Alert, context: PageContext) -> Html:
    """Links to the page that shows an alert best: its incident, its deployment, its node, or the fleet.

    The alert's `link` is not used, because it may name this dashboard by another address.
    """
    # The incidents of an objective's alert merely coincide with it, so they are not what it is about.
    if alert.incidents and "objective" not in alert.labels:
        url = context.url.link_to("incident", {"id": str(alert.incidents[0])} | NO_RANGE)
    elif deployment := alert.labels.get("deployment"):
        url = context.url.link_to("deployment", {"name": deployment} | NO_RANGE)
    elif node := alert.labels.get("node"):
        url = context.url.link_to("gpus", {"node": node} | NO_RANGE)
    else:
        url = context.url.link_to("", NO_RANGE)
    return link(alert.title, url)


def render_alert_card(alert: Alert, context: PageContext) -> Html:
    color = _SEVERITY_COLORS[alert.severity]
    state = f"since {context.format_time(alert.started_at)}"
    if alert.silenced_by:
        state += f", held back by {alert.silenced_by}"
    head = tag("div", badge(alert.severity, color), render_alert_link(alert, context), " ", muted(state))
    body = tag(
        "p",
        f"{alert.observed.removesuffix('.')}. ",
        tag("strong", alert.next_step),
        " ",
        render_runbook_link("Runbook", alert.runbook, context),
    )
    return tag("div", head, body, class_="card", style=f"--color: {color}")


def render_rollout_notes(rollouts: Sequence[Rollout], context: PageContext) -> list[Html]:
    """Returns a line for each of the latest rollouts. Regressions come first, and are highlighted."""
    ranked = sorted(rollouts, key=lambda rollout: (rollout.regression, rollout.at), reverse=True)
    notes = []
    for rollout in ranked[:_MAX_ROLLOUTS_SHOWN]:
        location = f"{rollout.deployment} (simulated)" if rollout.simulated else rollout.deployment
        replicas = (
            rollout.replicas[0] if len(rollout.replicas) == 1 else f"{len(rollout.replicas):,} replicas"
        )
        text = f"{location}, on {replicas}, {context.format_time(rollout.at)}. {rollout.summary}"
        notes.append(notice(text) if rollout.regression else muted(text))
    return notes


def render_note_card(note: Note, context: PageContext) -> Html:
    written_at = context.format_time(note.written_at)
    head = muted(f"Noted {written_at}, about {note.replica} at {context.format_time(note.about)}")
    return tag("div", head, tag("p", note.text), class_="card note", style=f"--color: {GRAY}")
