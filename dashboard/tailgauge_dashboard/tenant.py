"""The one page for someone who may see a single tenant: its objectives and its reports."""

from functools import partial

import streamlit as st

from tailgauge_dashboard.parts.frame import Frame
from tailgauge_dashboard.parts.markup import muted, notice, show, tag
from tailgauge_dashboard.parts.standings import standing_table
from tailgauge_dashboard.parts.view import View
from tailgauge_dashboard.report_picker import draw_report


def page(name: str, tenant: str) -> None:
    """It stands in for every page, as an alert's link may lead to any."""
    st.html('<style>label:has(select[data-name="tenant"]) { display: none !important; }</style>')
    frame = Frame(name, ranged=False, tenant=tenant)
    frame.part(partial(_draw_objectives, tenant), refresh=False)
    frame.part(draw_report, refresh=False, first=False)


def _draw_objectives(tenant: str, view: View) -> None:
    found = view.client.objectives()
    elsewhere = view.address.page not in ("", "sla") or st.query_params.get("tenant", tenant) != tenant
    show(
        tag("h1", f"SLA for {tenant}"),
        muted(f"As of {view.time(found.as_of)}, each over its own period, by this tenant's requests alone."),
        notice("That link leads to more than this tenant's own figures, which are all that you may see.")
        if elsewhere
        else "",
        standing_table(found.objectives, view, with_budgets=True)
        if found.objectives
        else notice("No request of this tenant was seen, so nothing can be judged."),
    )
