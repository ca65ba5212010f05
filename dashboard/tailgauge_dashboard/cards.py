"""The pieces that several pages show: verdicts and incidents."""

from collections.abc import Sequence
from datetime import timedelta

from tailgauge.charts import CAUSE_COLOURS, VERDICT_COLOURS
from tailgauge.model.baselines import Redeploy
from tailgauge.model.captions import incident_facts, when
from tailgauge.model.incidents import Incident
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary
from tailgauge_dashboard.markup import Html, badge, muted, notice, tag, unfolding
from tailgauge_dashboard.view import SILENT_AFTER, View, between, deployment_link

VERDICT_SIGNS = {Verdict.MET: "✓", Verdict.BREACHED: "▲", Verdict.TOO_LITTLE_DATA: "?"}
_LEAST_MARGIN = timedelta(minutes=3)
_MAX_CARDS = 20
_MAX_REDEPLOYS = 3


def is_silent(deployment: DeploymentSummary, view: View) -> bool:
    return view.live and view.end - deployment.last_request > SILENT_AFTER


def verdict_badge(deployment: DeploymentSummary, view: View) -> Html:
    verdict = deployment.verdict
    if verdict is Verdict.MET and is_silent(deployment, view):
        return badge("met until it fell silent")  # No green over missing data.
    return badge(f"{VERDICT_SIGNS[verdict]} {verdict.label}", VERDICT_COLOURS[verdict])


def simulated_badge(simulated: bool) -> str:
    return badge("simulated") if simulated else ""


def incident_cards(incidents: Sequence[Incident], view: View) -> list[Html]:
    """Open ones first, then the newest."""
    ordered = sorted(incidents, key=lambda incident: (incident.end is None, incident.start), reverse=True)
    cards = [_card(incident, view) for incident in ordered[:_MAX_CARDS]]
    if older := len(ordered) - len(cards):
        cards.append(muted(f"{older} more in this range. Choose a shorter one to see them."))
    return cards


def redeploy_notes(redeploys: Sequence[Redeploy]) -> list[Html]:
    def note(one: Redeploy) -> Html:
        label = " (simulated)" if one.simulated else ""
        text = f"{one.deployment} on {one.replica}{label}, {one.at:%Y-%m-%d %H:%M} UTC. {one.summary}"
        return notice(text) if one.regression else muted(text)

    return [
        note(one)
        for one in sorted(redeploys, key=lambda one: (one.regression, one.at), reverse=True)[:_MAX_REDEPLOYS]
    ]


def _card(incident: Incident, view: View) -> Html:
    colour = CAUSE_COLOURS[incident.cause]
    margin = max(_LEAST_MARGIN, (incident.end or view.catalog.now) - incident.start)
    zoom = between(incident.start - margin, (incident.end or incident.start) + margin)
    if incident.end is None:
        del zoom["to"]
    head = tag(
        "div",
        badge(incident.headline, colour),
        deployment_link(incident.place, incident.deployment, {"replica": incident.replica} | zoom),
        " ",
        simulated_badge(incident.simulated),
        muted(f"{when(incident)}, incident {incident.id}"),
    )
    facts = incident_facts(incident) | {"Bundle": [tag("code", f"tailgauge evidence {incident.id}")]}
    also = [f" It also hurt {', '.join(incident.also_hurt)}."] if incident.also_hurt else []
    body = tag("p", incident.summary, *also, " ", tag("strong", incident.next_step or ""))
    return tag(
        "div", head, body, unfolding("Evidence", facts), class_="incident", style=f"--colour: {colour}"
    )
