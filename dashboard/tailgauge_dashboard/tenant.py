"""The one page for someone who may see a single tenant: its objectives and its reports."""

from functools import partial

import streamlit as st

from tailgauge_dashboard.parts.frame import Frame
from tailgauge_dashboard.parts.markup import muted, notice, section, show, tag
from tailgauge_dashboard.parts.standings import standing_table
from tailgauge_dashboard.parts.view import View
from tailgauge_dashboard.report_picker import draw_report

# The shared parts offer the fleet's report and a budget's chart, which a tenant cannot have.
_STYLES = """<style>
.tg label:has(select[data-name="tenant"]) { display: none; }
.tg a.number { pointer-events: none; color: inherit; }
</style>"""


def page(name: str, tenant: str) -> None:
    """It stands in for every page, as an alert's link may lead to any."""
    st.html(_STYLES)
    frame = Frame(name, ranged=False, tenant=tenant)
    frame.part(partial(_draw_report, tenant), refresh=False)
    frame.part(_draw_objectives, first=False)


def _draw_report(tenant: str, view: View) -> None:
    is_beyond = view.address.page not in ("", "sla") or st.query_params.get("tenant", tenant) != tenant
    beyond = notice(f"That link leads beyond {tenant}'s own figures, which are all that you may see.")
    show(tag("h1", f"SLA for {tenant}"), beyond if is_beyond else "")
    draw_report(view)


def _draw_objectives(view: View) -> None:
    found = view.client.objectives()
    show(
        section("Objectives"),
        muted(f"As of {view.time(found.as_of)}, each over its own period, by this tenant's requests alone."),
        *map(muted, found.caveats),
        standing_table(found.objectives, view, with_budgets=True)
        if found.objectives
        else notice("No request of this tenant was seen, so nothing can be judged."),
    )
