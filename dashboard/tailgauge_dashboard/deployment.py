"""The deployment page: latency against what its load explains, over the counters of the same moments."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from tailgauge import charts
from tailgauge.model.captions import blind_spots, verdict_sentence
from tailgauge.model.incidents import Incident
from tailgauge.model.summary import DeploymentSummary
from tailgauge.model.summary import View as Seen
from tailgauge.model.units import UNKNOWN, counted, format_seconds
from tailgauge_dashboard.cards import (
    incident_cards,
    is_silent,
    redeploy_notes,
    simulated_badge,
    verdict_badge,
)
from tailgauge_dashboard.markup import Html, muted, notice, show, show_each, table, tag
from tailgauge_dashboard.view import View, deployment_link, run_page

_CARDS_ABOVE_CHARTS = 3


def deployment_page() -> None:
    run_page(_draw, st.query_params.get("name"))


def _draw(view: View) -> None:
    name = st.query_params.get("name")
    known = {deployment.name: deployment for deployment in view.catalog.deployments}
    if name is None or name not in known:
        problem = "Choose a deployment:" if name is None else f"No deployment is called “{name}”."
        links = (tag("li", deployment_link(other, other, view.range_parameters)) for other in known)
        show(
            tag("h1", "Deployment"),
            tag("p", problem if known else "No requests have arrived yet."),
            tag("ul", *links),
        )
        return
    summary = view.client.summary(view.start, view.end, name)
    heading = view.heading(name, " ", simulated_badge(known[name].simulated))
    if not summary.deployments:
        last = view.ago(known[name].last_request)
        show(
            heading, notice(f"No request ended in this range, so nothing can be judged. The last was {last}.")
        )
        show_each(incident_cards(summary.incidents, view))  # A stalled engine ends none.
        return
    deployment = summary.deployments[0]
    cards = incident_cards(summary.incidents, view)
    show(heading, *_findings(deployment, summary.incidents, view), *redeploy_notes(summary.redeploys))
    show_each(cards[:_CARDS_ABOVE_CHARTS])
    _draw_charts(deployment, summary.incidents, view)
    more = cards[_CARDS_ABOVE_CHARTS:]
    show(
        tag("h2", "Percentiles"), *_percentiles(deployment), *([tag("h2", "More incidents")] if more else [])
    )
    show_each(more)


def _findings(deployment: DeploymentSummary, incidents: Sequence[Incident], view: View) -> list[Html]:
    parts = [tag("p", verdict_badge(deployment, view), verdict_sentence(deployment), class_="lead")]
    if is_silent(deployment, view):
        parts.append(
            notice(f"Its last request ended {view.ago(deployment.last_request)}. Nothing is known since.")
        )
    if not incidents and deployment.coverage.diagnosed_seconds:
        parts.append(tag("p", "No incident found in this range."))
    if limits := blind_spots(deployment):
        parts.append(muted(f"Limits of the diagnosis: {'; '.join(limits)}."))
    return parts


def _draw_charts(deployment: DeploymentSummary, incidents: Sequence[Incident], view: View) -> None:
    timeline = view.client.timeline(deployment.name, view.start, view.end)
    if not timeline.replicas:
        show(muted("These requests have not been diagnosed. Those of a benchmark or a canary never are."))
        _draw_tail(deployment, incidents, view, "")
        return
    labels = [replica.replica for replica in timeline.replicas]
    chosen = _choose_replica(labels, incidents)
    replica = timeline.replicas[labels.index(chosen)]
    axis = charts.TimeAxis(
        view.start, view.end, [incident for incident in incidents if incident.replica == chosen]
    )

    def draw_panel(panel: charts.Panel) -> None:
        _draw_chart(
            panel.title, charts.panel_chart(panel, replica, timeline.step_seconds, axis), panel.why_missing
        )

    draw_panel(charts.LATENCY)
    _draw_tail(deployment, incidents, view, ", all replicas together" if len(labels) > 1 else "")
    for panel in (*charts.COUNTERS, *charts.LOWER_GRADE):
        draw_panel(panel)


def _draw_tail(deployment: DeploymentSummary, incidents: Sequence[Incident], view: View, whole: str) -> None:
    tail_axis = charts.TimeAxis(view.start, view.end, incidents)
    _draw_chart(f"Token gaps by window{whole}", charts.token_gap_chart(deployment, tail_axis), "")
    _draw_chart(
        f"Tail ratio of {deployment.jitter.label} by window{whole}",
        charts.tail_ratio_chart(deployment, tail_axis),
        "no request has a TPOT",
    )


def _choose_replica(labels: list[str], incidents: Sequence[Incident]) -> str:
    """The one in the URL, or else the one with the latest incident."""
    wishes = [
        st.query_params.get("replica"),
        *(incident.replica for incident in reversed(incidents)),
        labels[0],
    ]
    chosen = next(wish for wish in wishes if wish is not None and wish in labels)
    if len(labels) > 1:
        st.session_state["replica"] = chosen
        st.selectbox(
            "Replica",
            labels,
            key="replica",
            width=360,
            on_change=lambda: st.query_params.update(replica=st.session_state["replica"]),
        )
    return chosen


def _draw_chart(title: str, chart: Any | None, why_missing: str) -> None:
    if chart is not None:
        show(tag("h3", title))
        st.altair_chart(chart, width="stretch")
    elif why_missing:
        show(tag("h3", title), muted(f"Not measured: {why_missing}."))


def _other_view(view: Seen) -> Html:
    ttft, e2e = (format_seconds(one.p99 if one else None) for one in (view.ttft_seconds, view.e2e_seconds))
    seen = f"Also seen at the {view.vantage}, and not counted again: {counted(view.requests, 'request')}"
    return muted(f"{seen}, with P99 of {ttft} to the first token and {e2e} in all.")


def _percentiles(deployment: DeploymentSummary) -> list[Html]:
    rows = [
        [
            name,
            f"{latency.count:,}",
            *map(format_seconds, (latency.p50, latency.p90, latency.p95, latency.p99)),
        ]
        if latency
        else [name, "no data", *[UNKNOWN] * 4]
        for name, latency in deployment.latencies().items()
    ]
    errors = (
        "Failures are unknown: an engine sends no span for them"
        if deployment.errors is None
        else f"{deployment.errors:,} failed"
    )
    method = "exact" if deployment.exact and not deployment.token_gaps_at else "within 0.5%"
    seen = f"{counted(deployment.requests, 'request')} at the {deployment.vantage}"
    return [
        table(("", "Count", "P50", "P90", "P95", "P99"), rows, numeric=range(1, 6)),
        muted(f"{seen}. {errors}. Percentiles are {method}."),
        *map(_other_view, deployment.views),
    ]
