"""The deployment page: its latency over time, against its load, and by replica, prompt and hour."""

import streamlit as st

from tailgauge.charts import latency, patterns
from tailgauge.model.captions import blind_spots, slowdown_in_words, verdict_sentence
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.deployment import Breakdowns, DeploymentPage, Latencies
from tailgauge.model.standings import Verdict
from tailgauge_dashboard import fleet
from tailgauge_dashboard.deployment_tables import percentile_table, replica_table
from tailgauge_dashboard.parts import cards
from tailgauge_dashboard.parts.controls import choice, form
from tailgauge_dashboard.parts.figures import draw_figure, draw_timeline, track_figures
from tailgauge_dashboard.parts.frame import Frame, heading
from tailgauge_dashboard.parts.markup import Html, lead, link, muted, notice, section, show, tag
from tailgauge_dashboard.parts.view import View

_FILTERS = ("replica", "tenant", "model")
_MOST_CARDS = 3


def page() -> None:
    frame = Frame("deployment", of_deployment=True)
    frame.part(_draw, refresh=not frame.address.get("to"))


def _draw(view: View) -> None:
    name = view.address.get("name")
    known = next((one for one in view.catalog.deployments if one.name == name), None)
    if not known:
        problem = notice(f"No deployment is called “{name}”.") if name else ""
        show(
            heading(view, "Deployments"),
            problem,
            "" if view.catalog.deployments else lead("No requests have arrived yet."),
        )
        if view.catalog.deployments:
            fleet.draw_deployments(fleet.load_fleet(view), view)
        return
    wanted = {key: view.address.get(key) for key in ("name", "metric", *_FILTERS)}
    found = view.ask(DeploymentPage, "deployment", wanted)
    figures, axis = found.latencies, view.axis(found.marks)
    narrowed = " that fits the filters" * any(map(view.address.get, _FILTERS))
    none = f"No request{narrowed} ended in this range, so nothing can be judged."
    none += f" The last was {view.ago(known.last_request)}."
    show(
        heading(view, known.name, " ", cards.simulated_badge(known.simulated)),
        *(_findings(figures, found, view) if figures else [notice(none)]),
        *(cards.incident_card(one, view) for one in found.incidents[:_MOST_CARDS] if not one.end),
        *cards.redeploy_notes(found.redeploys, view),
    )
    show(_filters(found, view))
    if not figures:
        # A stalled engine ends no request, and still has counters.
        draw_timeline(track_figures([one for one in found.tracks if one.lines], axis, leading=True), axis)
        _draw_incidents(found, view)
        return
    label = figures.metric.label[0].upper() + figures.metric.label[1:]
    over_time = [
        latency.bands_figure(f"{label}: percentiles", figures.bands, figures.summary.jitter.limit, axis),
        latency.heatmap_figure(f"{label}: every value", figures.heatmap, axis),
    ]
    if figures.failures:
        over_time.insert(0 if figures.failing_ratio else 2, *track_figures([figures.failures], axis))
    draw_timeline([*over_time, *track_figures(found.tracks, axis)], axis)
    _draw_incidents(found, view)
    parts = view.ask(Breakdowns, "breakdowns", wanted | {"metric": figures.metric, "zone": view.zone.key})
    slowest = {key: wanted[key] for key in ("name", *_FILTERS)}
    show(
        section("Replicas"),
        tag("p", parts.replicas_finding),
        replica_table(parts.replicas, figures, view),
        section("Percentiles", link("Its slowest requests", view.address.to("request", slowest))),
        *percentile_table(figures.summary),
        section("Patterns"),
    )
    left, right = st.columns(2, gap="large")
    with left:
        draw_figure(patterns.prompt_figure(parts.by_prompt), parts.by_prompt_finding)
    with right:
        draw_figure(patterns.concurrency_figure(figures.by_concurrency), figures.by_concurrency_finding)
    title = f"P99 of {figures.metric.label} by hour and weekday, over four weeks"
    draw_figure(patterns.week_figure(title, parts.week, view.zone.key), parts.week_finding)


def _findings(figures: Latencies, found: DeploymentPage, view: View) -> list[Html]:
    summary, silent = figures.summary, figures.silent or view.is_old
    verdict = [cards.tail_badge(summary, silent, bool(found.incidents)), verdict_sentence(summary)]
    parts = [lead(*verdict)]
    if found.incidents and summary.verdict is not Verdict.BREACHED:
        parts = [
            _incident_lead(found.incidents[0], view),
            tag("p", "Tail ratio: ", verdict[0], " ", verdict[1]),
        ]
    if figures.failing_ratio:
        parts.append(notice(f"It failed {figures.failing_ratio:.0%} of its latest requests in this range."))
    if silent:
        parts.append(notice(f"Its last request in this range ended {view.ago(summary.last_request)}."))
    if found.incidents and (latest := found.incidents[0]).end and summary.verdict is Verdict.BREACHED:
        told = cards.incident_link(f"{latest.headline} in {latest.place}", latest, view)
        parts.append(
            tag(
                "p",
                "Its incidents in this range have ended. The latest was ",
                told,
                f": {cards.when(latest, view)}.",
            )
        )
    if not found.incidents and summary.coverage.diagnosed_seconds:
        parts.append(tag("p", "No incident found in this range."))
    if limits := blind_spots(summary):
        parts.append(
            muted(f"Limits of the diagnosis: {'; '.join(limits)}. ", link("Set-up", view.address.to("setup")))
        )
    if view.address.get("tenant") or view.address.get("model"):
        parts.append(
            muted("Incidents, load and expected TPOT are of whole replicas, whatever the tenant or model.")
        )
    return parts


def _incident_lead(incident: Incident, view: View) -> Html:
    """Leads the page where the tail ratio shows nothing of an incident in the range."""
    slowdown = None if incident.cause.follows_traffic else slowdown_in_words(incident)
    return lead(
        tag("strong", "This range holds an incident: "),
        cards.incident_link(f"{incident.headline} in {incident.place}", incident, view),
        f", {cards.when(incident, view)}.",
        f" Requests had {slowdown}." if slowdown else "",
    )


def _filters(found: DeploymentPage, view: View) -> Html:
    metrics = {"": "That of the verdict"} | {
        one.value: one.label[0].upper() + one.label[1:] for one in Latency
    }
    fields = [
        choice(key.capitalize(), key, {"": "All"} | {name: name for name in names}, view.address.get(key))
        for key, names in found.choices.items()
        if len(names) > 1 or view.address.get(key)
    ]
    return form(view.address, choice("Latency", "metric", metrics, view.address.get("metric")), *fields)


def _draw_incidents(found: DeploymentPage, view: View) -> None:
    listed = (
        [
            section("Incidents", cards.latest_of(found.incidents, len(found.marks))),
            cards.incident_table(found.incidents, view),
        ]
        if found.incidents
        else []
    )
    show(*listed, *(cards.note_card(one, view) for one in found.notes))
