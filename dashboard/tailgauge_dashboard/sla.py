"""The SLA page: objectives and their budgets, alerts, silences, deliveries and reports."""

from collections.abc import Sequence

import streamlit as st

from tailgauge.charts.burn_down import burn_down_figure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.alerts import Alert, Alerts, Delivery
from tailgauge.model.pages.sla import SlaPage
from tailgauge.model.sla_captions import delivery_outcome, quiet_sentence
from tailgauge_dashboard.parts import actions, cards
from tailgauge_dashboard.parts.figures import draw_figure
from tailgauge_dashboard.parts.frame import Frame
from tailgauge_dashboard.parts.markup import Html, lead, muted, notice, section, show, tag, unfolding
from tailgauge_dashboard.parts.standings import credit_table, standing_table
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View
from tailgauge_dashboard.report_picker import draw_report

_MOST_CARDS = 4
_MOST_ROWS = 8
_MOST_DELIVERIES = 200


def page() -> None:
    frame = Frame("sla", ranged=False)
    # An announcement's link is about its report, so that comes first.
    is_of_report = bool(frame.address.get("week"))
    if is_of_report:
        frame.part(_draw_report_first, refresh=False)
    frame.part(_draw_standing, first=not is_of_report)
    if not is_of_report:
        frame.part(draw_report, refresh=False, first=False)


def _draw_report_first(view: View) -> None:
    show(tag("h1", "SLA"))
    draw_report(view)


def _draw_standing(view: View) -> None:
    wanted = {key: view.address.get(key) for key in ("objective", "name", "model", "of")}
    found, alerts = view.client.page(SlaPage, "sla", wanted), view.client.alerts()
    as_of = muted(f"As of {view.time(found.as_of)}, each over its own period.")
    title = section("Objectives") if view.address.get("week") else tag("h1", "SLA")
    show(
        title,
        notice(found.staleness) if found.staleness else "",
        as_of,
        lead(found.headline),
        *map(notice, alerts.problems),
        *map(muted, found.caveats),
        credit_table(found.credits, "credits", view),
    )
    with st.container():
        if burn := found.burn_down:
            times = [at for at, _ in burn.points] or [found.as_of]
            draw_figure(burn_down_figure(burn, TimeAxis(times[0], times[-1], zone=view.zone)), burn.finding)
        elif wanted["objective"]:
            show(notice(f"No objective “{wanted['objective']}” is judged for that subject."))
    show(
        standing_table(found.standings, view, with_budgets=True), *_alerts(alerts, view), section("Silences")
    )
    _draw_silences(alerts, view)
    deliveries = view.client.deliveries(_MOST_DELIVERIES).deliveries
    show(
        section("Deliveries"),
        _deliveries(deliveries, view) if deliveries else muted("No message has been sent."),
    )


def _alerts(alerts: Alerts, view: View) -> list[str]:
    def state(one: Alert) -> str:
        if one.resolved_at:
            return tag("div", f"resolved {view.time(one.resolved_at)}", muted(one.resolution or ""))
        return tag(
            "div",
            tag("strong", "firing"),
            muted(f"held back by {one.silenced_by}" if one.silenced_by else ""),
        )

    columns: list[Column[Alert]] = [
        Column("Alert", lambda one: cards.alert_link(one, view)),
        Column("Severity", lambda one: one.severity),
        Column("Began", lambda one: view.time(one.started_at)),
        Column("State", state),
    ]
    fields = (
        "id",
        "name",
        "severity",
        "title",
        "observed",
        "started_at",
        "resolved_at",
        "silenced_by",
        "simulated",
    )
    firing = [one for one in alerts.alerts if not one.resolved_at]
    listed = table(
        "alerts",
        alerts.alerts,
        columns,
        lambda one: {key: getattr(one, key) for key in fields},
        (_MOST_ROWS, view.address),
    )
    return [
        section("Alerts", muted(f"{len(firing):,} firing" if firing else "")),
        muted(quiet_sentence(alerts)),
        *(cards.alert_card(one, view) for one in firing[:_MOST_CARDS]),
        unfolding(f"All {len(alerts.alerts):,} of the last week", "all alerts", listed)
        if alerts.alerts
        else "",
    ]


def _draw_silences(alerts: Alerts, view: View) -> None:
    with st.container():
        for silence in alerts.silences:
            actions.draw_silence(silence, view)
        show(muted("" if alerts.silences else "None is in force."))
    actions.show_outcome("silence")
    with st.expander("Add a silence"):
        actions.draw_silence_picker(view)


def _deliveries(deliveries: Sequence[Delivery], view: View) -> Html:
    columns: list[Column[Delivery]] = [
        Column("About", lambda one: one.title),
        Column("Event", lambda one: one.event),
        Column("To", lambda one: one.destination),
        Column("Made", lambda one: view.time(one.created_at)),
        Column("Outcome", lambda one: delivery_outcome(one, view.time)),
    ]
    return table("deliveries", deliveries, columns, Delivery.model_dump, (_MOST_ROWS, view.address))
