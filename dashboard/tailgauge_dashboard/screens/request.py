"""The request page: where one request's time went, or the slowest requests of a range."""

from datetime import timedelta

import streamlit as st

from tailgauge.charts.colors import AMBER, BLUE, GRAY, PURPLE, RED
from tailgauge.charts.figures import LegendEntry
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.charts.waterfall import build_waterfall_figure
from tailgauge.model.captions import describe_request_status
from tailgauge.model.latency.explanations import RequestExplanation, RequestTimeSplit
from tailgauge.model.names import format_location
from tailgauge.model.pages.requests import RequestPage, SlowestRequests
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.failures import Failure
from tailgauge.model.times import format_rfc3339
from tailgauge.model.units import format_count, format_seconds
from tailgauge_agent.shared.errors import BadPayloadError
from tailgauge_dashboard.components import cards
from tailgauge_dashboard.components.context import PageContext, format_range_parameters
from tailgauge_dashboard.components.figures import build_track_figures, draw_timeline, render_legend
from tailgauge_dashboard.components.forms import input_field, select_field, submit_button, url_form
from tailgauge_dashboard.components.layout import PageLayout, render_heading
from tailgauge_dashboard.components.markup import (
    Html,
    collapsible,
    draw,
    fact_tiles,
    format_error,
    lead,
    link,
    muted,
    notice,
    section,
    tag,
    text_with_code,
)
from tailgauge_dashboard.components.request_table import format_token_counts, render_request_table

_RANKING_LABELS = {
    LatencyMetric.E2E.value: "End-to-end time",
    LatencyMetric.TTFT.value: "TTFT",
    LatencyMetric.TPOT.value: "TPOT",
}
# Links to other pages show this much time before and after the request.
_LINK_MARGIN = timedelta(minutes=5)
_NO_TRACE_VIEWER_HINT = (
    "To open it in your trace viewer, set `trace_url` under `[server]` in the config file."
)


def draw_page() -> None:
    layout = PageLayout("request", has_range=not st.query_params.get("id"))
    layout.draw_part(_draw_request_or_list, refresh=not (layout.url.get("to") or layout.url.get("id")))


def _draw_request_or_list(context: PageContext) -> None:
    problem = ""
    if context.url.get("id"):
        try:
            page = context.client.get_page(RequestPage, "request", context.url.select("id", "span"))
        except BadPayloadError as error:
            reason = "It may not have ended yet, or its trace was not sampled."
            if context.catalog.deployments and not any(
                known.has_spans for known in context.catalog.deployments
            ):
                reason = "Finding a request needs spans, and none have arrived."
            problem = notice(format_error(error), " ", reason)
        else:
            draw(_render_search_form(context))
            _draw_request(page, context)
            return
    _draw_slowest(problem, context)


def _render_search_form(context: PageContext) -> Html:
    field = input_field(
        "Trace id or request id", "id", context.url.get("id"), type="search", size="44", spellcheck="false"
    )
    return url_form(context.url, field, submit_button("Find"), drop=["span"])


def _draw_slowest(problem: str, context: PageContext) -> None:
    """Draws the search form and the slowest requests. `problem` is a notice about a search that failed."""
    url = context.url
    parameters = url.select("name", "replica", "tenant", "model", "metric")
    slowest = context.fetch_for_range(SlowestRequests, "slowest", parameters)
    deployments = {"": "All"} | {
        deployment.name: deployment.name for deployment in context.catalog.deployments
    }
    filters = [
        select_field("Slowest by", "metric", _RANKING_LABELS, url.get("metric")),
        select_field("Deployment", "name", deployments, url.get("name")),
    ]
    # These filters come with a link from the deployment page. Here they can only be removed.
    for parameter in ("replica", "tenant", "model"):
        if url.get(parameter):
            filters.append(select_field(parameter.capitalize(), parameter, {"": "All"}, url.get(parameter)))
    table = ""
    if slowest.requests:
        table = render_request_table("slowest requests", slowest.requests, context, with_location=True)
    draw(render_heading(context, "Requests"), problem, lead(slowest.headline))
    # The forms are an element apart from the rest, so that a refresh keeps what is being typed.
    draw(_render_search_form(context), section("The slowest"), url_form(url, *filters, drop=["id", "span"]))
    draw(table)


def _draw_request(page: RequestPage, context: PageContext) -> None:
    """Draws where one request's time went, its waterfall, and its GPUs' counters."""
    request = page.request
    if page.trace_url:
        viewer = link("Open in your trace viewer", page.trace_url, target="_blank", rel="noopener noreferrer")
    else:
        viewer = text_with_code(_NO_TRACE_VIEWER_HINT)
    title = f"Request {request.request_id or request.trace_id} "
    ended = context.format_time(request.end)
    other_views = [
        muted(
            f"At the {view.vantage}: {view.outcome}, TTFT {format_seconds(view.ttft_seconds)},"
            f" {format_seconds(view.e2e_seconds)} in all."
        )
        for view in request.views
    ]
    draw(
        tag("h1", title, cards.render_simulated_badge(request.simulated)),
        muted(f"Ended {ended}, as seen at the {request.vantage}. Trace {request.trace_id}. ", viewer),
        lead(request.summary),
        *(_render_time_split(request.split) if request.split else []),
        _render_facts(request, context),
        *(cards.render_incident_card(incident, context) for incident in request.incidents),
        *other_views,
        tag("p", page.concurrency_finding),
    )

    # An incident that covers the whole axis would only tint the charts, so it is not marked.
    marked_incidents = [
        incident
        for incident in request.incidents
        if incident.start > page.start or (incident.end and incident.end < page.end)
    ]
    axis = TimeAxis(page.start, page.end, marked_incidents, context.zone)
    waterfall = build_waterfall_figure(page.concurrent_requests, axis)
    draw_timeline([waterfall, *build_track_figures(page.tracks, axis)], axis, can_zoom=False)

    waterfall_table = render_request_table("company", page.concurrent_requests, context, with_numbers=True)
    draw(
        collapsible("The requests in the waterfall, as a table", "waterfall", waterfall_table),
        *_render_same_id_requests(page, context),
    )


def _render_same_id_requests(page: RequestPage, context: PageContext) -> list[Html]:
    if not page.same_id_requests:
        return []
    order = "the slowest first"
    if page.omitted_spans:
        order += f", without {format_count(page.omitted_spans, 'faster span')}"
    return [
        section("Other requests with this id", muted(order)),
        render_request_table("same id", page.same_id_requests, context, with_location=True),
    ]


def _render_facts(request: RequestExplanation, context: PageContext) -> Html:
    """Returns the tiles for a request's status, latencies, tokens, location and tenant."""
    time_range = format_range_parameters(request.start - _LINK_MARGIN, request.end + _LINK_MARGIN)
    location = {"name": request.deployment, "replica": request.replica}
    deployment_url = context.url.link_to("deployment", location | time_range)
    moment = format_rfc3339(request.end.replace(microsecond=0))
    gpus_url = context.url.link_to("gpus", {"node": request.node, "at": moment} | time_range)
    failure = Failure(request.http_status, request.error)
    tiles = {
        "Status": [describe_request_status(request.outcome, failure.code)],
        "End to end": [format_seconds(request.e2e_seconds)],
        "TTFT": [format_seconds(request.ttft_seconds)],
        "TPOT": [
            format_seconds(request.tpot_seconds),
            f"in a batch of {request.batch_size:.1f}" if request.batch_size else "",
        ],
        "Tokens in / out": [
            format_token_counts(request.prompt_tokens, request.output_tokens),
            f"{request.cached_tokens:,} cached" if request.cached_tokens else "",
        ],
        "Where": [
            link(format_location(request.deployment, request.replica), deployment_url),
            link(f"GPUs of {request.node}", gpus_url) if request.node else "",
        ],
        "Tenant": [request.tenant or ""],
    }
    return fact_tiles(tiles)


def _render_time_split(split: RequestTimeSplit) -> list[Html]:
    """Returns a bar that is divided in proportion to where the request's time went, and its legend."""
    parts = [
        ("queue", GRAY, split.queue_seconds),
        ("its own prefill", PURPLE, split.own_prefill_seconds),
        ("its own decode", BLUE, split.own_decode_seconds),
        ("waiting on its batch", AMBER, split.batch_wait_seconds),
        ("beyond its load", RED, split.unexplained_seconds),
    ]
    segments = []
    legend = []
    for label, color, seconds in parts:
        if seconds > 0:
            segments.append(
                tag("span", title=label, style=f"--color: {color}; flex: {seconds * 1e6:.0f} 0 0")
            )
        if seconds >= 0:
            legend.append(LegendEntry(f"{label}: {format_seconds(seconds)}", color, "area"))
        else:
            legend.append(LegendEntry(f"faster than expected by {format_seconds(-seconds)}", "none", "area"))
    return [tag("div", *segments, class_="split"), render_legend(legend)]
