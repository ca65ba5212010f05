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
from tailgauge_dashboard.parts.standings import credit_table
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
            revision = max(issued, default=None)
            edition = {"revision": str(revision)} if revision else {"keep_preview": "true"}
            report = Report.model_validate_json(client.report(wanted | edition, "json").content)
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
        else f"A preview as of {view.time(report.made_at)}, not issued."
    )
    last_day, is_open = report.end - timedelta(seconds=1), address.get("read")
    toggle = address.here({"week": week, "read": None if is_open else "report"})
    with st.container(key=_key("answer")):
        show(
            lead(verdict_badge(report.verdict), simulated_badge(report.simulated), report.headline),
            listing(report.reasons),
            *map(muted, report.caveats),
            credit_table(report.credits, "credits of the report", view),
            muted(
                f"{report.start:%Y-%m-%d} to {last_day:%Y-%m-%d}, {report.zone}. {state} ",
                link("Close the whole report" if is_open else "Read the whole report here", toggle),
            ),
        )
    content = partial(_fetch_format, client, report)
    with st.container(horizontal=True):
        for kind, media_type in MEDIA_TYPES.items():
            name = file_name(report, kind)
            st.download_button(
                kind.upper(), partial(content, kind), name, media_type, key=_key(kind), on_click="ignore"
            )
    if is_open:
        with st.container(key=_key("whole")), st.spinner("Drawing the report"):
            st.iframe(content("html").decode(), height=_PREVIEW_PIXELS)


def _fetch_format(client: Client, report: Report, kind: Format) -> bytes:
    """Fetches the very revision or preview that the page shows, whatever has arrived since."""
    wanted = {"week": report.week, "tenant": report.tenant, "revision": report.revision}
    wanted["preview_id"] = report.preview_id
    return client.report({name: str(value) for name, value in wanted.items() if value}, kind).content


def _key(part: str) -> str:
    """Names a part after the choices in the address. `page.js` hides the parts of any other choices."""
    choices = "|".join(st.query_params.get(name, "") for name in ("week", "tenant"))
    return f"report-{choices.encode().hex()}-{part}"
