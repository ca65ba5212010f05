"""The SLA page: objectives and their budgets, alerts, reports, and what became of each message."""

from collections.abc import Sequence

import streamlit as st

from tailgauge.charts import VERDICT_COLOURS
from tailgauge.client import Client
from tailgauge.model.alerts import Alert, Alerts, Delivery, Severity
from tailgauge.model.sla_captions import delivery_outcome, quiet_sentence, standing_basis
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.units import format_attainment, format_percent
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.cards import VERDICT_SIGNS, simulated_badge
from tailgauge_dashboard.markup import Html, badge, muted, notice, show, show_each, table, tag, unfolding
from tailgauge_dashboard.report_picker import report_picker
from tailgauge_dashboard.view import collector

_SEVERITY_COLOURS = {Severity.CRITICAL: "#d55e00", Severity.WARNING: "#e69f00", Severity.NOTICE: "#8a8f98"}
_VERDICT_ORDER = (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET)
_REFRESH_SECONDS = 30
_MOST_ALERTS = 20
_MOST_OBJECTIVES = 200
_MOST_DELIVERIES = 20


def sla_page() -> None:
    try:
        # An announcement's link is about its report, so that comes first.
        first = "week" in st.query_params
        show(tag("h1", "SLA"))
        if first:
            report_picker(collector())
        _standing_now()
        if not first:
            report_picker(collector())
        _log()
    except TailgaugeError as error:
        show(notice(f"Nothing can be judged right now: {error}"))


@st.fragment(run_every=_REFRESH_SECONDS)
def _standing_now() -> None:
    try:
        _draw_alerts(collector().alerts())
        _draw_objectives(collector())
    except TailgaugeError as error:
        show(notice(f"Nothing can be judged right now: {error}"))


@st.fragment(run_every=_REFRESH_SECONDS)
def _log() -> None:
    try:
        deliveries = collector().deliveries(_MOST_DELIVERIES).deliveries
    except TailgaugeError:
        return  # It is said above.
    show(
        tag("h2", "Deliveries"), _deliveries(deliveries) if deliveries else muted("No message has been sent.")
    )


def _draw_alerts(alerts: Alerts) -> None:
    firing = [one for one in alerts.alerts if not one.resolved_at]
    silences = [
        muted(
            f"Silence {one.id}: {', '.join(f'{label} = {value}' for label, value in one.match.items())},"
            f" until {one.end:%Y-%m-%d %H:%M} UTC. {one.comment}"
        )
        for one in alerts.silences
    ]
    show(*map(notice, alerts.problems), tag("h2", "Alerts"), muted(quiet_sentence(alerts)), *silences)
    show_each(map(_card, firing[:_MOST_ALERTS]))
    if len(firing) > _MOST_ALERTS:
        show(muted(f"{len(firing) - _MOST_ALERTS} more are firing. `tailgauge alerts list` has them all."))


def _card(alert: Alert) -> Html:
    colour = _SEVERITY_COLOURS[alert.severity]
    title = (
        tag("a", alert.title, href=alert.link, target="_self") if alert.link else tag("strong", alert.title)
    )
    held = f", held back by {alert.silenced_by}" if alert.silenced_by else ""
    head = tag(
        "div",
        badge(alert.severity, colour),
        title,
        " ",
        muted(f"since {alert.started_at:%Y-%m-%d %H:%M} UTC{held}"),
    )
    facts = {"Expected": [alert.expected], "Cause": [alert.cause or ""], "Evidence": alert.evidence}
    body = tag("p", f"{alert.observed.removesuffix('.')}. ", tag("strong", alert.next_step))
    return tag("div", head, body, unfolding("Details", facts), class_="incident", style=f"--colour: {colour}")


def _draw_objectives(client: Client) -> None:
    standings = sorted(
        client.objectives().objectives,
        key=lambda one: (not one.contractual, _VERDICT_ORDER.index(one.verdict)),
    )
    headings = ("Objective", "For", "Verdict", "Attained", "Target", "Error budget", "Why")
    more = len(standings) - _MOST_OBJECTIVES
    show(
        tag("h2", "Objectives"),
        table(headings, map(_row, standings[:_MOST_OBJECTIVES]), numeric=range(3, 6)),
        muted(f"{more} more. `tailgauge objectives` has them all." if more > 0 else ""),
    )


def _row(one: Standing) -> list[str]:
    return [
        tag(
            "div",
            tag("strong", one.objective),
            " ",
            badge("contractual") if one.contractual else "",
            muted(one.description),
        ),
        tag("div", one.subject.label, " ", simulated_badge(one.simulated)),
        badge(f"{VERDICT_SIGNS[one.verdict]} {one.verdict_label}", VERDICT_COLOURS[one.verdict]),
        format_attainment(one.attainment_ratio, one.target_ratio),
        format_percent(one.target_ratio),
        tag("div", one.budget.label, muted(one.budget.period)) if one.budget else "",
        tag("div", one.reason, muted(standing_basis(one))),
    ]


def _deliveries(deliveries: Sequence[Delivery]) -> Html:
    rows = [
        [f"{one.created_at:%m-%d %H:%M:%S}", one.destination, one.event, one.title, delivery_outcome(one)]
        for one in deliveries
    ]
    return table(("Made (UTC)", "To", "Event", "About", "Outcome"), rows, numeric=range(0))
