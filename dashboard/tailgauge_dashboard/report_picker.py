"""Choosing a report, reading its answer, and downloading it."""

from datetime import timedelta
from functools import partial

import streamlit as st

from tailgauge.charts import VERDICT_COLOURS
from tailgauge.client import Client
from tailgauge.model.sla_report import MEDIA_TYPES, Format, Report, ReportChoices, file_name
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.cards import VERDICT_SIGNS, simulated_badge
from tailgauge_dashboard.markup import badge, muted, notice, show, tag

_FLEET = ""


def report_picker(client: Client) -> None:
    show(tag("h2", "Report"))
    choices = client.report_choices()
    with st.container(horizontal=True):
        week = _select("Week", "week", choices.weeks, _default_week(choices), width=200)
        tenant = _select("For", "tenant", [_FLEET, *choices.tenants], _FLEET, width=320)
    wanted = {"week": week} | ({"tenant": tenant} if tenant else {})
    try:
        report = Report.model_validate_json(client.report(wanted, "json").content)
    except TailgaugeError as error:
        show(notice(f"There is no such report: {error}"))
        return
    state = (
        f"Revision {report.revision}. {report.revision_note or ''}"
        if report.revision
        else "A preview, not issued."
    )
    verdict = badge(
        f"{VERDICT_SIGNS[report.verdict]} {report.verdict.label}", VERDICT_COLOURS[report.verdict]
    )
    last_day = report.end - timedelta(seconds=1)
    show(
        tag("p", verdict, simulated_badge(report.simulated), report.headline, class_="lead"),
        tag("ul", *(tag("li", line) for line in report.reasons)),
        *map(
            muted,
            [*report.caveats, f"{report.start:%Y-%m-%d} to {last_day:%Y-%m-%d}, {report.zone}. {state}"],
        ),
    )
    wanted |= {"revision": str(report.revision)} if report.revision else {}
    with st.container(horizontal=True):
        for kind, media_type in MEDIA_TYPES.items():
            content = partial(_content, client, wanted, kind)
            st.download_button(kind.upper(), content, file_name(report, kind), media_type, on_click="ignore")


def _default_week(choices: ReportChoices) -> str:
    """The last that is over, if there is data from before this one."""
    return choices.weeks[min(1, len(choices.weeks) - 1)]


def _select(title: str, parameter: str, options: list[str], default: str, width: int) -> str:
    """The choice lives in the URL."""
    chosen = st.query_params.get(parameter, default)
    st.session_state[parameter] = chosen
    st.selectbox(
        title,
        options if chosen in options else [chosen, *options],
        key=parameter,
        width=width,
        format_func=lambda option: option or "The whole fleet",
        on_change=lambda: st.query_params.update({parameter: st.session_state[parameter]}),
    )
    return chosen


def _content(client: Client, wanted: dict[str, str], kind: Format) -> bytes:
    return client.report(wanted, kind).content
