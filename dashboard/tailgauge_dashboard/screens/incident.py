"""The incident page: the finding, the evidence for it, and what to do. Without an id, it lists incidents."""

from collections.abc import Mapping
from functools import partial

import streamlit as st

from tailgauge.charts.colors import CAUSE_COLORS
from tailgauge.charts.latency import build_stall_heatmap_figure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.diagnosis import captions
from tailgauge.model.diagnosis.bundles import make_bundle_file_name
from tailgauge.model.diagnosis.incidents import CauseShare, Incident, Measurement
from tailgauge.model.diagnosis.notes import MAX_NOTE_CHARACTERS, NewNote
from tailgauge.model.pages.incident import IncidentPage
from tailgauge.model.times import format_rfc3339
from tailgauge.model.units import format_amount, format_count, format_seconds
from tailgauge_agent.shared.errors import BadPayloadError
from tailgauge_dashboard.components import actions, cards, silences
from tailgauge_dashboard.components.context import NO_RANGE, PageContext, format_range_parameters
from tailgauge_dashboard.components.figures import build_track_figures, draw_timeline
from tailgauge_dashboard.components.layout import PageLayout, render_heading
from tailgauge_dashboard.components.markup import (
    Html,
    badge,
    bullet_list,
    capitalize,
    draw,
    fact_tiles,
    format_error,
    jump_buttons,
    lead,
    link,
    muted,
    notice,
    section,
    tag,
)
from tailgauge_dashboard.components.request_table import render_request_table
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, render_table
from tailgauge_dashboard.screens.fleet import fetch_fleet

_MAX_LIST_ROWS = 50
# The titles of the sections that the buttons at the top scroll to.
_WORST_REQUESTS_TITLE = "The worst requests"
_EVIDENCE_TITLE = "Evidence for your provider"
_SILENCE_TITLE = "Silence its alert"
_NOTE_TITLE = "A note for the next person"


def draw_page() -> None:
    layout = PageLayout("incident")
    layout.draw_part(_draw_incident_or_list, refresh=not layout.url.get("to"))


def _draw_incident_or_list(context: PageContext) -> None:
    url = context.url
    if requested_id := url.get("id"):
        try:
            page = _fetch_incident(requested_id, context)
        except BadPayloadError as error:
            deployment_url = url.link_to("deployment", url.select("name", "replica"))
            deployment_link = (
                link("See its deployment at that time.", deployment_url) if url.get("name") else ""
            )
            draw(notice(format_error(error), " ", deployment_link))
        else:
            _draw_incident(page, requested_id, context)
            return
    _draw_list(context)


def _fetch_incident(requested_id: str, context: PageContext) -> IncidentPage:
    if not requested_id.isdecimal():
        raise BadPayloadError(f"an incident's id is a number, not {requested_id!r}")
    url = context.url
    parameters = url.select("id", "name", "replica")
    # The collector fits any end that is left out to the incident. A preset such as "last=1h" sets both.
    if context.is_range_from_url:
        parameters["from"] = format_rfc3339(context.start)
        if url.get("last") or not context.is_live:
            parameters["to"] = format_rfc3339(context.end)
    return context.client.get_page(IncidentPage, "incident", parameters)


def _draw_list(context: PageContext) -> None:
    fleet = fetch_fleet(context)
    incidents = [*fleet.open_incidents, *fleet.ended_incidents]
    headline = fleet.headline
    if fleet.ended_count:
        headline += f" {format_count(fleet.ended_count, 'incident')} ended in this range."
    if fleet.ended_count > len(fleet.ended_incidents):
        headline += f" The latest {len(fleet.ended_incidents):,} are listed."
    table = cards.render_incident_table(incidents, context, _MAX_LIST_ROWS) if incidents else ""
    draw(render_heading(context, "Incidents"), lead(headline), table)


def _draw_incident(page: IncidentPage, requested_id: str, context: PageContext) -> None:
    """Draws the finding, the charts, the evidence and the worst requests, and then the actions."""
    replacement_notice = ""
    if str(page.incident.id) != requested_id:
        replacement_notice = notice(f"A later analysis replaced incident {requested_id} with this one.")
    draw(replacement_notice, *_render_finding(page, context))

    axis = TimeAxis(page.start, page.end, page.incident_markers, context.zone, page.rollouts)
    figures = list(build_track_figures(page.tracks, axis, is_first_main=not page.gap_heatmap))
    if page.gap_heatmap and page.incident.stalls:
        figures.insert(0, build_stall_heatmap_figure(page.gap_heatmap, page.incident.stalls, axis))
    draw_timeline(figures, axis)

    if page.worst_requests:
        worst_requests = render_request_table("worst requests", page.worst_requests, context)
    elif page.has_spans:
        worst_requests = tag("p", "No request with that figure ended in it.")
    else:
        worst_requests = tag(
            "p", "Listing single requests needs spans, and this replica sent none at the time."
        )
    draw(
        *_render_evidence(page.incident),
        section(
            _WORST_REQUESTS_TITLE, muted(f"those that failed, and the slowest by {page.worst_metric.label}")
        ),
        worst_requests,
    )

    incident_id = page.incident.id or 0  # A stored incident always has an id.
    _draw_bundle_buttons(incident_id, context)
    left_column, right_column = st.columns(2, gap="large")
    with left_column:
        _draw_silences(page, context)
    with right_column:
        _draw_note_form(incident_id, context)


def _render_finding(page: IncidentPage, context: PageContext) -> list[str]:
    """Returns the top of the page: what happened, what to do next, and the main facts."""
    incident = page.incident
    state_badge = badge("ended") if incident.end else badge("open now", CAUSE_COLORS[incident.cause])
    reset_link = ""
    if context.is_range_from_url and not page.shows_whole_incident:
        reset_link = link("Back to the whole incident", context.url.link_here(NO_RANGE))
    next_step = [tag("strong", "Next: "), incident.next_step, " "] if incident.next_step else []
    section_titles = {
        "Silence": _SILENCE_TITLE,
        "Add a note": _NOTE_TITLE,
        "Evidence": _EVIDENCE_TITLE,
        "Worst requests": _WORST_REQUESTS_TITLE,
    }
    return [
        tag("h1", incident.headline),
        muted(
            cards.render_cause_badges(incident),
            state_badge,
            cards.render_simulated_badge(incident.simulated),
            f"Incident {incident.id}: {cards.format_incident_period(incident, context)}. ",
            reset_link,
        ),
        lead(incident.summary),
        tag("p", *next_step, _render_runbook_links(incident, context), class_="next"),
        _render_facts(page, context),
        _render_shares(page, context),
        jump_buttons(section_titles),
        _render_related_incidents(page, context),
        *(cards.render_note_card(note, context) for note in page.notes),
    ]


def _render_runbook_links(incident: Incident, context: PageContext) -> Html:
    """Links to the runbook of each cause, and to that for jitter. A single link is just called "Runbook"."""
    labels_by_name = {part.cause.value: part.cause.label for part in incident.causes}
    if incident.stalls:
        labels_by_name[incident.symptom.value] = capitalize(incident.symptom.value)
    if len(labels_by_name) == 1:
        return cards.render_runbook_link("Runbook", incident.cause.value, context)
    links = [cards.render_runbook_link(label, name, context) for name, label in labels_by_name.items()]
    return Html(f"Runbooks: {', '.join(links)}")


def _format_linked_range(page: IncidentPage) -> Mapping[str, str | None]:
    """Returns the parameters that keep this page's range on another. For an open incident, it stays live."""
    return format_range_parameters(page.start, page.end if page.incident.end else None)


def _build_gpus_url(page: IncidentPage, node: str | None, context: PageContext) -> str:
    moment = format_rfc3339(page.moment) if page.incident.end else None
    return context.url.link_to("gpus", {"node": node, "at": moment, **_format_linked_range(page)})


def _render_shares(page: IncidentPage, context: PageContext) -> str:
    """Returns a tile for each cause and for the unexplained rest, unless one cause accounts for it all."""
    incident = page.incident
    if not incident.is_divided:
        return ""

    def list_lines(part: CauseShare) -> list[str]:
        return [
            captions.format_share(part),
            link(part.culprit.label, _build_gpus_url(page, incident.get_node(part), context))
            if part.culprit
            else "",
            f"Responsible: {captions.RESPONSIBLE_LABELS[part.responsible]}",
        ]

    tiles = {part.headline: list_lines(part) for part in incident.causes}
    if incident.unexplained_share:
        tiles["Unexplained"] = [f"{incident.unexplained_share:.0%}", "No cause was found for this part."]
    return tag("div", muted("Shares of the time that its load does not explain"), fact_tiles(tiles))


def _render_facts(page: IncidentPage, context: PageContext) -> Html:
    """Returns the tiles for the culprit, the location, the harm, and who is affected and responsible.

    If the incident is divided, each cause's tile has its culprit and who is responsible.
    """
    incident = page.incident
    gpus_url = _build_gpus_url(page, incident.node, context)
    location = {"name": incident.deployment, "replica": incident.replica}
    deployment_url = context.url.link_to("deployment", {**location, **_format_linked_range(page)})

    tiles: dict[str, list[str]] = {}
    if (culprit := incident.culprit) and not incident.is_divided:
        details = {"pid": culprit.pid, "pod": culprit.pod, "deployment": culprit.deployment}
        tiles["Culprit"] = [
            link(culprit.name or "an unnamed process", gpus_url),
            ", ".join(f"{name} {value}" for name, value in details.items() if value),
        ]
    tiles["Where"] = [link(incident.place, deployment_url)]
    if incident.node:
        tiles["Where"].append(link(f"GPUs of {incident.node}", gpus_url))
    if stalls := incident.stalls:
        tiles["Stalls"] = [
            captions.format_stalls(stalls),
            f"{stalls.count:,} in all, on top of gaps of {format_seconds(stalls.ordinary_gap_seconds)}",
            captions.STALL_CAVEATS.get(stalls.basis, ""),
        ]
    elif incident.slowdown is not None:
        basis = (
            "of the TPOT expected" if incident.slowdown_basis == "tpot" else "of the prefill time expected"
        )
        if incident.slowdown_interval:
            basis += ", from {:.2f} to {:.2f}".format(*incident.slowdown_interval)
        tiles["Slowdown"] = [f"{incident.slowdown:.2f}×", basis]
    if affected := captions.describe_affected_requests(incident):
        requests, _, tenants = affected.partition(" of ")
        tiles["Affected"] = [requests, f"of {tenants}" if tenants else ""]
    if not incident.is_divided:
        tiles["Responsible"] = [captions.RESPONSIBLE_LABELS[incident.responsible]]
    return fact_tiles(tiles)


def _render_related_incidents(page: IncidentPage, context: PageContext) -> str:
    if not page.related_incidents:
        return ""
    links = [cards.render_incident_link(other.place, other, context) for other in page.related_incidents]
    return tag("p", "It also hurt ", Html(", ".join(links)), ".")


def _render_evidence(incident: Incident) -> list[Html]:
    """Returns the measurements behind the finding, and lists of what was ruled out and what was not seen."""

    def format_baseline(measurement: Measurement) -> str:
        return "" if measurement.normal is None else format_amount(measurement.normal, measurement.unit)

    def to_csv_record(measurement: Measurement) -> CsvRecord:
        return measurement.model_dump() | {"simulated": incident.simulated}

    columns: list[HtmlColumn[Measurement]] = [
        HtmlColumn("Measured", lambda measurement: measurement.what),
        HtmlColumn(
            "During it",
            lambda measurement: format_amount(measurement.value, measurement.unit),
            is_numeric=True,
        ),
        HtmlColumn("Usually", format_baseline, is_numeric=True),
    ]
    parts = []
    if incident.evidence:
        parts += [
            section("What it rests on"),
            render_table("evidence", incident.evidence, columns, to_csv_record),
        ]
    ruled_out = _render_titled_list("Ruled out", incident.ruled_out, "Nothing else could be ruled out.")
    not_seen = _render_titled_list("Could not be seen", incident.unseen, "No blind spot is on record.")
    return [*parts, tag("div", ruled_out, not_seen, class_="pair")]


def _render_titled_list(title: str, lines: list[str], text_if_empty: str) -> Html:
    content = bullet_list([capitalize(line) for line in lines]) if lines else tag("p", text_if_empty)
    return tag("div", section(title), content)


def _draw_bundle_buttons(incident_id: int, context: PageContext) -> None:
    """Draws the buttons that download the evidence bundle. It is made only when one is clicked."""
    description = "A page that opens anywhere, with the raw rows and their checksums. Notes are left out."
    draw(section(_EVIDENCE_TITLE), tag("p", description))
    with st.container(horizontal=True):
        for label, with_pseudonyms in (
            ("Download the evidence", True),
            ("Download it with real names", False),
        ):
            st.download_button(
                label,
                partial(context.client.get_evidence_bundle, incident_id, with_pseudonyms),
                make_bundle_file_name(incident_id, with_pseudonyms),
                "application/zip",
                on_click="ignore",
                type="primary" if with_pseudonyms else "secondary",
            )


def _draw_silences(page: IncidentPage, context: PageContext) -> None:
    scope = f"A silence here holds back alerts with {silences.format_match(page.silence_match)}."
    draw(section(_SILENCE_TITLE), tag("p", *_describe_alerts(page, context), scope))
    silences.draw_silence_form(context, lambda: page.silence_match)
    silences.draw_silence_outcome()
    for silence in page.silences:
        silences.draw_active_silence(silence, context)


def _describe_alerts(page: IncidentPage, context: PageContext) -> list[str]:
    """Returns sentences on the incident's alert, and on other firing alerts that name the incident."""
    alert_name = page.silence_match["alertname"]
    main_alert = next((alert for alert in page.alerts if alert.name == alert_name), None)
    parts: list[str] = []
    if main_alert and main_alert.resolved_at:
        parts.append(f"Its alert was resolved {context.format_time(main_alert.resolved_at)}. ")
    elif main_alert and main_alert.silenced_by:
        parts.append(f"Its alert is firing, held back by {main_alert.silenced_by}. ")
    elif main_alert:
        parts.append("Its alert is firing. ")
    other_count = sum(alert is not main_alert and not alert.resolved_at for alert in page.alerts)
    if other_count:
        alerts_link = link(format_count(other_count, "other firing alert"), context.url.link_to("sla"))
        parts += ["It is also named in ", alerts_link, ", which this does not silence. "]
    return parts


def _draw_note_form(incident_id: int, context: PageContext) -> None:
    def save_note() -> str:
        context.client.add_note(NewNote(incident=incident_id, text=st.session_state["note"]))
        st.session_state["note"] = ""
        return "The note is at the top of this page."

    draw(section(_NOTE_TITLE))
    with st.form("notes", border=False):
        st.text_area("Note", key="note", max_chars=MAX_NOTE_CHARACTERS, label_visibility="collapsed")
        st.form_submit_button("Save the note", on_click=actions.make_callback("note", save_note))
    actions.draw_outcome("note")
