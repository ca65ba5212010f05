"""The deployment page: its latency over time and against its load, and by replica, prompt length and hour."""

import streamlit as st

from tailgauge.charts import latency, patterns
from tailgauge.charts.figures import ChartFigure
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.model.captions import describe_latency_source, describe_tail_verdict, list_blind_spots
from tailgauge.model.diagnosis.captions import describe_harm
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.latency.captions import format_mean
from tailgauge.model.latency.summary import KnownDeployment
from tailgauge.model.pages.deployment import DeploymentBreakdowns, DeploymentLatencies, DeploymentPage
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import Verdict
from tailgauge_dashboard.components import cards
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.figures import build_track_figures, draw_figure, draw_timeline
from tailgauge_dashboard.components.forms import select_field, url_form
from tailgauge_dashboard.components.layout import PageLayout, render_heading
from tailgauge_dashboard.components.markup import (
    Html,
    capitalize,
    collapsible,
    draw,
    lead,
    link,
    muted,
    notice,
    section,
    tag,
)
from tailgauge_dashboard.screens import fleet
from tailgauge_dashboard.screens.deployment_tables import render_percentile_table, render_replica_table

_FILTER_PARAMETERS = ("replica", "tenant", "model")
_MAX_INCIDENT_CARDS = 3
_NO_HISTOGRAM_NOTE = "this needs spans, or a histogram of it among the engine's metrics"


def draw_page() -> None:
    layout = PageLayout("deployment", is_about_deployment=True)
    layout.draw_part(_draw_deployment_or_list, refresh=not layout.url.get("to"))


def _draw_deployment_or_list(context: PageContext) -> None:
    name = context.url.get("name")
    deployments = context.catalog.deployments
    if deployment := next((deployment for deployment in deployments if deployment.name == name), None):
        _draw_deployment(deployment, context)
        return
    draw(
        render_heading(context, "Deployments"),
        notice(f"No deployment is called “{name}”.") if name else "",
        "" if deployments else lead("No requests have arrived yet."),
    )
    if deployments:
        fleet.draw_deployment_table(fleet.fetch_fleet(context), context)


def _draw_deployment(deployment: KnownDeployment, context: PageContext) -> None:
    """Draws the findings, the filters, the charts over time, the incidents, and then the breakdowns."""
    parameters = context.url.select("name", "metric", *_FILTER_PARAMETERS)
    page = context.fetch_for_range(DeploymentPage, "deployment", parameters)
    latencies = page.latencies
    axis = context.make_axis(page.incident_markers, page.rollouts)
    if latencies:
        findings = _render_findings(latencies, page.incidents, context)
    else:
        findings = [_render_no_requests_notice(deployment, context)]
    open_incidents = [incident for incident in page.incidents if not incident.end]
    draw(
        render_heading(context, deployment.name, " ", cards.render_simulated_badge(deployment.simulated)),
        *findings,
        *(cards.render_incident_card(incident, context) for incident in open_incidents[:_MAX_INCIDENT_CARDS]),
        *cards.render_rollout_notes(page.rollouts, context),
    )
    draw(_render_filters(page, context))
    if latencies:
        draw_timeline(
            [*_build_latency_figures(latencies, axis), *build_track_figures(page.tracks, axis)], axis
        )
    else:  # A stalled engine ends no request, but it still has counters.
        measured_tracks = [track for track in page.tracks if track.lines]
        draw_timeline(build_track_figures(measured_tracks, axis, is_first_main=True), axis)
    _draw_incidents_and_notes(page, context)
    if latencies:
        _draw_breakdowns(latencies, context)


def _render_no_requests_notice(deployment: KnownDeployment, context: PageContext) -> Html:
    if context.url.get("tenant") and not deployment.has_spans:
        return notice("Filtering by tenant needs spans, since an engine's metrics know no tenants.")
    is_filtered = any(context.url.get(name) for name in _FILTER_PARAMETERS)
    subject = "No request that fits the filters" if is_filtered else "No request"
    age = context.format_age(deployment.last_request)
    return notice(f"{subject} ended in this range, so nothing can be judged. The last was {age}.")


def _render_findings(
    latencies: DeploymentLatencies, incidents: list[Incident], context: PageContext
) -> list[Html]:
    """Returns the page's opening: the verdict, any incident, and whatever qualifies them."""
    summary = latencies.summary
    is_breached = summary.verdict is Verdict.BREACHED
    is_silent = latencies.is_silent or context.is_showing_old_data
    verdict_badge = cards.render_tail_ratio_badge(summary, is_silent, bool(incidents))
    verdict = describe_tail_verdict(summary)
    if incidents and not is_breached:  # The tail ratio shows nothing of the incident, which matters more.
        parts = [
            _render_incident_lead(incidents[0], context),
            tag("p", "Tail ratio: ", verdict_badge, " ", verdict),
        ]
    else:
        parts = [lead(verdict_badge, verdict)]

    if summary.jitter.next_step:
        parts.append(
            collapsible(
                "The bucket edges that would settle it",
                "edges",
                tag("pre", summary.jitter.next_step, class_="wrapped"),
            )
        )
    if latencies.failing_ratio:
        parts.append(notice(f"It failed {latencies.failing_ratio:.0%} of its latest requests in this range."))
    if is_silent:
        parts.append(
            notice(f"Its last request in this range ended {context.format_age(summary.last_request)}.")
        )
    if is_breached and incidents and incidents[0].end:  # Open incidents come first, so all have ended.
        latest = incidents[0]
        opening = "Its incidents in this range have ended. The latest was "
        period = cards.format_incident_period(latest, context)
        parts.append(tag("p", opening, _render_incident_name(latest, context), f": {period}."))
    if not incidents and summary.coverage.diagnosed_seconds:
        parts.append(tag("p", "No incident found in this range."))
    if blind_spots := list_blind_spots(summary):
        setup_link = link("Set-up", context.url.link_to("setup"))
        parts.append(muted(f"Limits of the diagnosis: {'; '.join(blind_spots)}. ", setup_link))
    if summary.counted_from != "spans":
        parts.append(muted(describe_latency_source(summary)))
    if context.url.get("tenant") or context.url.get("model"):
        parts.append(
            muted("Incidents, load and expected TPOT are of whole replicas, whatever the tenant or model.")
        )
    return parts


def _render_incident_lead(incident: Incident, context: PageContext) -> Html:
    # If the traffic itself is the cause, requests are as slow as expected for it, which would only confuse.
    harm = None if incident.cause.traits.follows_traffic else describe_harm(incident)
    return lead(
        tag("strong", "This range holds an incident: "),
        _render_incident_name(incident, context),
        f", {cards.format_incident_period(incident, context)}.",
        f" Requests had {harm}." if harm else "",
    )


def _render_incident_name(incident: Incident, context: PageContext) -> Html:
    return cards.render_incident_link(f"{incident.headline} in {incident.place}", incident, context)


def _render_filters(page: DeploymentPage, context: PageContext) -> Html:
    url = context.url
    metrics = {"": "That of the verdict"} | {
        metric.value: capitalize(metric.label) for metric in LatencyMetric
    }
    fields = [select_field("Latency", "metric", metrics, url.get("metric"))]
    for parameter, names in page.filter_choices.items():
        if len(names) > 1 or url.get(parameter):
            options = {"": "All"} | {name: name for name in names}
            fields.append(select_field(parameter.capitalize(), parameter, options, url.get(parameter)))
    return url_form(url, *fields)


def _build_latency_figures(latencies: DeploymentLatencies, axis: TimeAxis) -> list[ChartFigure]:
    """Returns the bands, the heatmap and any failures. The failures come first if many requests fail."""
    label = capitalize(latencies.metric.label)
    ratio_limit = latencies.summary.jitter.limit
    figures = [
        latency.build_bands_figure(f"{label}: percentiles", latencies.bands, ratio_limit, axis),
        latency.build_heatmap_figure(f"{label}: every value", latencies.heatmap, axis),
    ]
    if latencies.summary.counted_from == "metrics":
        figures = [figure if figure.spec else figure._replace(note=_NO_HISTOGRAM_NOTE) for figure in figures]
    if not latencies.failures:
        return figures
    [failure_figure] = build_track_figures([latencies.failures], axis)
    return [failure_figure, *figures] if latencies.failing_ratio else [*figures, failure_figure]


def _draw_incidents_and_notes(page: DeploymentPage, context: PageContext) -> None:
    parts = []
    if page.incidents:
        truncation_note = cards.render_truncation_note(len(page.incidents), len(page.incident_markers))
        parts += [section("Incidents", truncation_note), cards.render_incident_table(page.incidents, context)]
    draw(*parts, *(cards.render_note_card(note, context) for note in page.notes))


def _draw_breakdowns(latencies: DeploymentLatencies, context: PageContext) -> None:
    """Fetches and draws the lower half of the page. By now the browser is already drawing the upper half."""
    selection = context.url.select("name", *_FILTER_PARAMETERS)
    parameters = selection | {"metric": latencies.metric, "zone": context.zone.key}
    breakdowns = context.fetch_for_range(DeploymentBreakdowns, "breakdowns", parameters)
    has_spans = latencies.summary.counted_from != "metrics"
    slowest_link = (
        link("Its slowest requests", context.url.link_to("request", selection)) if has_spans else ""
    )
    draw(
        section("Replicas"),
        tag("p", breakdowns.replicas_finding),
        render_replica_table(breakdowns.replicas, latencies, context),
        section("Percentiles", slowest_link),
        *render_percentile_table(latencies.summary),
        section("Patterns"),
    )
    left_column, right_column = st.columns(2, gap="large")
    with left_column:
        draw_figure(patterns.build_prompt_figure(breakdowns.by_prompt), breakdowns.by_prompt_finding)
    with right_column:
        draw_figure(
            patterns.build_concurrency_figure(latencies.by_concurrency), latencies.by_concurrency_finding
        )
    figure = "Mean" if any(format_mean(hour.seconds) for hour in breakdowns.week) else "P99 of"
    title = f"{figure} {latencies.metric.label} by hour and weekday, over four weeks"
    draw_figure(patterns.build_week_figure(title, breakdowns.week, context.zone.key), breakdowns.week_finding)
