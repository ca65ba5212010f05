"""The incident page: the finding, what it rests on, and what to do about it."""

from functools import partial

import streamlit as st

from tailgauge.charts.colours import CAUSE_COLOURS
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.bundles import bundle_file_name
from tailgauge.model.captions import RESPONSIBLE, affected
from tailgauge.model.incidents import Incident, Measurement
from tailgauge.model.notes import MAX_NOTE_CHARACTERS, NewNote
from tailgauge.model.pages.incident import IncidentPage
from tailgauge.model.times import rfc3339
from tailgauge.model.units import counted, format_amount
from tailgauge_agent.errors import BadPayloadError
from tailgauge_dashboard.fleet import load_fleet
from tailgauge_dashboard.parts import actions, cards
from tailgauge_dashboard.parts.figures import draw_timeline, track_figures
from tailgauge_dashboard.parts.frame import Frame, heading, sentence
from tailgauge_dashboard.parts.markup import (
    Html,
    badge,
    facts,
    jumps,
    lead,
    link,
    listing,
    muted,
    notice,
    section,
    show,
    tag,
)
from tailgauge_dashboard.parts.requests import request_table
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import NO_RANGE, View, between

_MOST_LISTED = 50
_WORST, _EVIDENCE = "The worst requests", "Evidence for your provider"
_SILENCE, _NOTE = "Silence its alert", "A note for the next person"


def page() -> None:
    frame = Frame("incident")
    frame.part(_draw, refresh=not frame.address.get("to"))


def _draw(view: View) -> None:
    address = view.address
    if not (given := address.get("id")):
        _draw_list(view)
        return
    ends = (
        {"from": rfc3339(view.start), "to": None if view.live else rfc3339(view.end)} if view.chosen else {}
    )
    if address.get("last") and view.chosen:
        ends["to"] = rfc3339(view.end)
    try:
        if not given.isdecimal():
            raise BadPayloadError(f"an incident's id is a number, not {given!r}")
        place = {key: address.get(key) for key in ("id", "name", "replica")}
        found = view.client.page(IncidentPage, "incident", place | ends)
    except BadPayloadError as error:
        there = address.to("deployment", {key: address.get(key) for key in ("name", "replica")})
        show(
            notice(
                sentence(error),
                " ",
                link("See its deployment at that time.", there) if address.get("name") else "",
            )
        )
        _draw_list(view)
        return
    incident, axis = found.incident, TimeAxis(found.start, found.end, found.marks, view.zone)
    replaced = (
        f"A later analysis replaced incident {given} with this one." if str(incident.id) != given else ""
    )
    show(notice(replaced) if replaced else "", *_finding(found, view))
    draw_timeline(track_figures(found.tracks, axis, leading=True), axis)
    worst = (
        request_table("worst requests", found.worst, view)
        if found.worst
        else tag("p", "No request with that figure ended in it.")
    )
    show(
        *_grounds(incident),
        section(_WORST, muted(f"those that failed, and the slowest by {found.worst_by.label}")),
        worst,
    )
    _draw_actions(found, view)


def _draw_list(view: View) -> None:
    fleet = load_fleet(view)
    incidents = [*fleet.open_incidents, *fleet.past_incidents]
    shown = f" The latest {len(fleet.past_incidents):,} are listed." * (
        fleet.past_count > len(fleet.past_incidents)
    )
    show(
        heading(view, "Incidents"),
        lead(
            fleet.headline,
            f" {counted(fleet.past_count, 'incident')} ended in this range.{shown}" * bool(fleet.past_count),
        ),
        cards.incident_table(incidents, view, _MOST_LISTED) if incidents else "",
    )


def _finding(found: IncidentPage, view: View) -> list[str]:
    incident, address = found.incident, view.address
    moment = between(found.start, found.end if incident.end else None)
    where = {"name": incident.deployment, "replica": incident.replica}
    on_node = address.to(
        "gpus", {"node": incident.node, "at": rfc3339(found.moment) if incident.end else None} | moment
    )
    culprit, interval = incident.culprit, incident.slowdown_interval
    about = {"pid": culprit.pid, "pod": culprit.pod, "deployment": culprit.deployment} if culprit else {}
    what = "TPOT" if incident.slowdown_basis == "tpot" else "prefill time"
    tiles = {
        "Culprit": [
            link(culprit.name or "an unnamed process", on_node),
            ", ".join(f"{key} {value}" for key, value in about.items() if value),
        ]
        if culprit
        else [],
        "Where": [
            link(incident.place, address.to("deployment", where | moment)),
            link(f"GPUs of {incident.node}", on_node) if incident.node else "",
        ],
        "Slowdown": [
            f"{incident.slowdown:.2f}×",
            f"of the {what} expected" + (", from {:.2f} to {:.2f}".format(*interval) if interval else ""),
        ]
        if incident.slowdown is not None
        else [],
        "Affected": (affected(incident) or "").replace(" of ", "\nof ", 1).split("\n"),
        "Responsible": [RESPONSIBLE[incident.responsible]],
    }
    state = badge("ended") if incident.end else badge("open now", CAUSE_COLOURS[incident.cause])
    zoomed = (
        link("Back to the whole incident", address.here(NO_RANGE)) if view.chosen and not found.whole else ""
    )
    hurt = [part for one in found.together for part in (", ", cards.incident_link(one.place, one, view))][1:]
    return [
        tag("h1", incident.headline),
        muted(
            cards.cause_badge(incident.cause),
            state,
            cards.simulated_badge(incident.simulated),
            f"Incident {incident.id}: {cards.when(incident, view)}. ",
            zoomed,
        ),
        lead(incident.summary),
        tag("p", tag("strong", "Next: "), incident.next_step, class_="next") if incident.next_step else "",
        facts(tiles),
        jumps({"Silence": _SILENCE, "Add a note": _NOTE, "Evidence": _EVIDENCE, "Worst requests": _WORST}),
        tag("p", "It also hurt ", *hurt, ".") if hurt else "",
        *(cards.note_card(one, view) for one in found.notes),
    ]


def _grounds(incident: Incident) -> list[Html]:
    columns: list[Column[Measurement]] = [
        Column("Measured", lambda one: one.what),
        Column("During it", lambda one: format_amount(one.value, one.unit), True),
        Column(
            "Usually", lambda one: "" if one.normal is None else format_amount(one.normal, one.unit), True
        ),
    ]
    lists = (
        tag(
            "div",
            section(title),
            listing([line[:1].upper() + line[1:] for line in lines]) if lines else tag("p", none),
        )
        for title, lines, none in (
            ("Ruled out", incident.ruled_out, "Nothing else could be ruled out."),
            ("Could not be seen", incident.unseen, "No blind spot is on record."),
        )
    )
    measured = table(
        "evidence",
        incident.evidence,
        columns,
        lambda one: one.model_dump() | {"simulated": incident.simulated},
    )
    return [
        *([section("What it rests on"), measured] if incident.evidence else []),
        tag("div", *lists, class_="pair"),
    ]


def _draw_actions(found: IncidentPage, view: View) -> None:
    incident_id = found.incident.id or 0

    def note() -> str:
        view.client.add_note(NewNote(incident=incident_id, text=st.session_state["note"]))
        st.session_state["note"] = ""
        return "The note is at the top of this page."

    show(
        section(_EVIDENCE),
        tag(
            "p",
            "A page that opens anywhere, with the raw rows and their checksums. Notes are left out.",
        ),
    )
    with st.container(horizontal=True):
        for title, pseudonyms in (("Download the evidence", True), ("Download it with real names", False)):
            content, name = (
                partial(view.client.evidence, incident_id, pseudonyms),
                bundle_file_name(incident_id, pseudonyms),
            )
            st.download_button(
                title,
                content,
                name,
                "application/zip",
                on_click="ignore",
                type="primary" if pseudonyms else "secondary",
            )
    left, right = st.columns(2, gap="large")
    with left:
        match = f"A silence here holds back alerts with {actions.matching(found.silence_match)}."
        show(section(_SILENCE), tag("p", *_alert_states(found, view), match))
        actions.draw_silence_form(view, lambda: found.silence_match)
        actions.show_outcome("silence")
        for silence in found.silences:
            actions.draw_silence(silence, view)
    with right:
        show(section(_NOTE))
        with st.form("notes", border=False):
            st.text_area("Note", key="note", max_chars=MAX_NOTE_CHARACTERS, label_visibility="collapsed")
            st.form_submit_button("Save the note", on_click=actions.attempt("note", note))
        actions.show_outcome("note")


def _alert_states(found: IncidentPage, view: View) -> list[str]:
    own = next((one for one in found.alerts if one.name == found.silence_match["alertname"]), None)
    states: list[str] = []
    if own and own.resolved_at:
        states.append(f"Its alert was resolved {view.time(own.resolved_at)}. ")
    elif own:
        states.append(f"Its alert is firing{f', held back by {own.silenced_by}' * bool(own.silenced_by)}. ")
    if others := sum(one is not own and not one.resolved_at for one in found.alerts):
        elsewhere = link(counted(others, "other firing alert"), view.address.to("sla"))
        states += ["It is also named in ", elsewhere, ", which this does not silence. "]
    return states
