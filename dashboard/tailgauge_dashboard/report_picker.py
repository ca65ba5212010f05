"""Choosing a report, reading its answer, and downloading it."""

from datetime import timedelta
from functools import partial

import streamlit as st

from tailgauge.client import Client
from tailgauge.model.sla_report import MEDIA_TYPES, Format, Report, file_name
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_dashboard.parts.cards import simulated_badge, verdict_badge
from tailgauge_dashboard.parts.controls import choice, form
from tailgauge_dashboard.parts.markup import lead, link, listing, muted, notice, section, show
from tailgauge_dashboard.parts.view import View

_PREVIEW_PIXELS = 900


def draw_report(view: View) -> None:
    address, client = view.address, view.client
    choices, tenant = client.report_choices(), address.get("tenant")
    # The last that is over, if there is data from before this one.
    week = address.get("week") or choices.weeks[min(1, len(choices.weeks) - 1)]
    weeks = choice("Week", "week", {one: one for one in choices.weeks}, week)
    whom = choice("For", "tenant", {"": "The whole fleet"} | {one: one for one in choices.tenants}, tenant)
    show(section("Report"), form(address, weeks, whom, stay=False))
    wanted = {"week": week} | ({"tenant": tenant} if tenant else {})
    try:
        # Asking for the revision on record spares the collector a check of the week's data.
        issued = (
            one.revision
            for one in client.issued_reports().reports
            if (one.week, one.tenant) == (week, tenant)
        )
        with st.spinner("Making the report"):
            report = Report.model_validate_json(_content(client, wanted, max(issued, default=None), "json"))
    except TailgaugeError as error:
        show(
            notice(
                f"There is no such report: {error}"
                if isinstance(error, BadPayloadError)
                else f"The report could not be made: {error}"
            )
        )
        return
    state = (
        f"Revision {report.revision}. {report.revision_note or ''}"
        if report.revision
        else "A preview, not issued."
    )
    last_day, is_open = report.end - timedelta(seconds=1), address.get("read")
    toggle = address.here({"week": week, "read": None if is_open else "report"})
    show(
        lead(verdict_badge(report.verdict), simulated_badge(report.simulated), report.headline),
        listing(report.reasons),
        *map(muted, report.caveats),
        muted(
            f"{report.start:%Y-%m-%d} to {last_day:%Y-%m-%d}, {report.zone}. {state} ",
            link("Close the whole report" if is_open else "Read the whole report here", toggle),
        ),
    )
    content = partial(_content, client, wanted, report.revision)
    with st.container(horizontal=True):
        for kind, media_type in MEDIA_TYPES.items():
            st.download_button(
                kind.upper(), partial(content, kind), file_name(report, kind), media_type, on_click="ignore"
            )
    if is_open:
        with st.spinner("Drawing the report"):
            st.iframe(content("html").decode(), height=_PREVIEW_PIXELS)


def _content(client: Client, wanted: dict[str, str], revision: int | None, kind: Format) -> bytes:
    return client.report(wanted | ({"revision": str(revision)} if revision else {}), kind).content
