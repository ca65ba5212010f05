"""The pieces that several pages show: verdicts, incidents, alerts and notes."""

from collections.abc import Sequence

from tailgauge.charts.colours import (
    AMBER,
    CAUSE_COLOURS,
    CAUSE_SIGNS,
    GREY,
    RED,
    VERDICT_COLOURS,
    VERDICT_SIGNS,
)
from tailgauge.model.alerts import Alert, Severity
from tailgauge.model.baselines import Redeploy
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident
from tailgauge.model.names import place_of
from tailgauge.model.notes import Note
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary
from tailgauge.model.units import UNKNOWN, format_duration
from tailgauge_dashboard.parts.markup import Html, badge, link, muted, notice, tag
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import NO_RANGE, View

_SEVERITY_COLOURS = {Severity.CRITICAL: RED, Severity.WARNING: AMBER, Severity.NOTICE: GREY}
_MOST_REDEPLOYS = 3
_MOST_INCIDENTS = 8


def verdict_badge(verdict: Verdict, label: str | None = None) -> Html:
    """Only a plain "met" is green."""
    if verdict is Verdict.MET and label not in (None, verdict.label):
        return badge(str(label))
    return badge(f"{VERDICT_SIGNS[verdict]} {label or verdict.label}", VERDICT_COLOURS[verdict])


def tail_badge(summary: DeploymentSummary, silent: bool, has_incident: bool) -> Html:
    """An incident that slows every request alike leaves the ratio met, which must not look like health."""
    if summary.verdict is not Verdict.MET:
        return verdict_badge(summary.verdict)
    if has_incident:
        return badge("met, but with an incident", AMBER)
    return verdict_badge(Verdict.MET, "met until it fell silent" if silent else None)


def cause_badge(cause: Cause, more: str = "") -> Html:
    return badge(f"{CAUSE_SIGNS[cause]} {cause.label}{more}", CAUSE_COLOURS[cause])


def simulated_badge(simulated: bool) -> str:
    return badge("simulated") if simulated else ""


def incident_link(text: str, incident: Incident, view: View) -> Html:
    return link(text, view.address.to("incident", {"id": str(incident.id)} | NO_RANGE))


def when(incident: Incident, view: View) -> str:
    length = format_duration(((incident.end or view.catalog.now) - incident.start).total_seconds())
    return f"{view.time(incident.start)}, for {length}" + ("" if incident.end else " and still open")


def incident_card(incident: Incident, view: View) -> Html:
    culprit = incident.culprit and incident.culprit.name
    head = tag(
        "div",
        cause_badge(incident.cause),
        incident_link(f"{incident.place}, by {culprit}" if culprit else incident.place, incident, view),
        " ",
        simulated_badge(incident.simulated),
        muted(when(incident, view)),
    )
    body = tag("p", incident.summary, " ", tag("strong", incident.next_step or ""))
    return tag("div", head, body, class_="card", style=f"--colour: {CAUSE_COLOURS[incident.cause]}")


def latest_of(incidents: Sequence[Incident], count: int) -> Html:
    return muted(f"the latest {len(incidents):,} of {count:,}" * (count > len(incidents)))


def incident_table(incidents: Sequence[Incident], view: View, most: int = _MOST_INCIDENTS) -> Html:
    columns: list[Column[Incident]] = [
        Column(
            "Incident",
            lambda one: tag("div", incident_link(one.place, one, view), " ", simulated_badge(one.simulated)),
        ),
        Column("Cause", lambda one: cause_badge(one.cause)),
        Column("Culprit", lambda one: one.culprit.label if one.culprit else ""),
        Column("When", lambda one: when(one, view)),
        Column("Slowdown", lambda one: UNKNOWN if one.slowdown is None else f"{one.slowdown:.2f}×", True),
        Column("Requests", lambda one: UNKNOWN if one.requests is None else f"{one.requests:,}", True),
    ]
    fields = (
        "id",
        "deployment",
        "replica",
        "node",
        "start",
        "end",
        "cause",
        "responsible",
        "slowdown",
        "requests",
    )

    def record(one: Incident) -> dict[str, object]:
        told = {
            "culprit": one.culprit and one.culprit.label,
            "summary": one.summary,
            "simulated": one.simulated,
        }
        return {name: getattr(one, name) for name in fields} | told

    return table("incidents", incidents, columns, record, (most, view.address))


def alert_link(alert: Alert, view: View) -> Html:
    """Its own link may name this dashboard by another address."""
    name, node = alert.labels.get("deployment"), alert.labels.get("node")
    page, parameters = ("deployment", {"name": name}) if name else ("gpus" if node else "", {"node": node})
    if alert.incidents and "objective" not in alert.labels:  # Those of an objective only coincide with it.
        page, parameters = "incident", {"id": str(alert.incidents[0])}
    return link(alert.title, view.address.to(page, parameters | NO_RANGE))


def alert_card(alert: Alert, view: View) -> Html:
    colour, held = (
        _SEVERITY_COLOURS[alert.severity],
        f", held back by {alert.silenced_by}" * bool(alert.silenced_by),
    )
    since = muted(f"since {view.time(alert.started_at)}{held}")
    head = tag("div", badge(alert.severity, colour), alert_link(alert, view), " ", since)
    body = tag("p", f"{alert.observed.removesuffix('.')}. ", tag("strong", alert.next_step))
    return tag("div", head, body, class_="card", style=f"--colour: {colour}")


def redeploy_notes(redeploys: Sequence[Redeploy], view: View) -> list[Html]:
    def note(one: Redeploy) -> Html:
        label = " (simulated)" * one.simulated
        text = f"{place_of(one.deployment, one.replica)}{label}, {view.time(one.at)}. {one.summary}"
        return notice(text) if one.regression else muted(text)

    ordered = sorted(redeploys, key=lambda one: (one.regression, one.at), reverse=True)
    return list(map(note, ordered[:_MOST_REDEPLOYS]))


def note_card(note: Note, view: View) -> Html:
    about = muted(f"Noted {view.time(note.written_at)}, about {note.replica} at {view.time(note.about)}")
    return tag("div", about, tag("p", note.text), class_="card note", style=f"--colour: {GREY}")
