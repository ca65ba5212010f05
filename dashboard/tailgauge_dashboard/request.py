"""The request page: one request's time among its company, or the slowest of a range."""

from datetime import timedelta

import streamlit as st

from tailgauge.charts.colours import AMBER, BLUE, GREY, PURPLE, RED
from tailgauge.charts.figures import Key
from tailgauge.charts.time_axis import TimeAxis
from tailgauge.charts.waterfall import waterfall_figure
from tailgauge.model.captions import status_label
from tailgauge.model.explanations import Explanation, Split
from tailgauge.model.failures import Failure
from tailgauge.model.names import place_of
from tailgauge.model.objectives import Latency
from tailgauge.model.pages.requests import RequestPage, Slowest
from tailgauge.model.times import rfc3339
from tailgauge.model.units import UNKNOWN, counted, format_seconds
from tailgauge_agent.errors import BadPayloadError
from tailgauge_dashboard.parts import cards
from tailgauge_dashboard.parts.controls import choice, entry, form, submit
from tailgauge_dashboard.parts.figures import draw_timeline, keys, track_figures
from tailgauge_dashboard.parts.frame import Frame, heading, sentence
from tailgauge_dashboard.parts.markup import (
    Html,
    facts,
    lead,
    link,
    muted,
    notice,
    section,
    show,
    tag,
    unfolding,
    with_code,
)
from tailgauge_dashboard.parts.requests import request_table
from tailgauge_dashboard.parts.view import View, between

_ORDERS = {Latency.E2E: "End-to-end time", Latency.TTFT: "TTFT", Latency.TPOT: "TPOT"}
_PARTS = {
    "queue_seconds": ("queue", GREY),
    "own_prefill_seconds": ("its own prefill", PURPLE),
    "own_decode_seconds": ("its own decode", BLUE),
    "batch_wait_seconds": ("waiting on its batch", AMBER),
    "unexplained_seconds": ("beyond its load", RED),
}
_MARGIN = timedelta(minutes=5)
_NO_VIEWER = "To open it in your trace viewer, set `trace_url` under `[server]` in the config file."


def page() -> None:
    frame = Frame("request", ranged=not st.query_params.get("id"))
    frame.part(_draw, refresh=not (frame.address.get("to") or frame.address.get("id")))


def _draw(view: View) -> None:
    address = view.address
    search = entry(
        "Trace id or request id", "id", address.get("id"), type="search", size="44", spellcheck="false"
    )
    finder = form(address, search, submit("Find"), drop=["span"])
    try:
        if address.get("id"):
            found = view.client.page(
                RequestPage, "request", {key: address.get(key) for key in ("id", "span")}
            )
            show(finder)
            _draw_one(found, view)
            return
        problem = ""
    except BadPayloadError as error:
        problem = notice(sentence(error), " It may not have ended yet, or its trace was not sampled.")
    wanted = {key: address.get(key) for key in ("name", "replica", "tenant", "model", "metric")}
    names = {"": "All"} | {one.name: one.name for one in view.catalog.deployments}
    filters = [
        choice(
            "Slowest by", "metric", {one.value: title for one, title in _ORDERS.items()}, wanted["metric"]
        ),
        choice("Deployment", "name", names, wanted["name"]),
        *(
            choice(key.capitalize(), key, {"": "All"}, wanted[key])
            for key in ("replica", "tenant", "model")
            if wanted[key]
        ),
    ]
    slowest = view.ask(Slowest, "slowest", wanted)
    show(heading(view, "Requests"), problem, lead(slowest.headline))
    show(finder, section("The slowest"), form(address, *filters, drop=["id", "span"]))
    show(request_table("slowest requests", slowest.requests, view, placed=True) if slowest.requests else "")


def _draw_one(found: RequestPage, view: View) -> None:
    request = found.request
    # One that covers the whole of it would only tint the page.
    edges = [one for one in request.incidents if one.start > found.start or (one.end and one.end < found.end)]
    axis = TimeAxis(found.start, found.end, edges, view.zone)
    viewer = (
        link("Open in your trace viewer", found.trace_url, target="_blank", rel="noopener noreferrer")
        if found.trace_url
        else with_code(_NO_VIEWER)
    )
    show(
        tag(
            "h1",
            f"Request {request.request_id or request.trace_id} ",
            cards.simulated_badge(request.simulated),
        ),
        muted(
            f"Ended {view.time(request.end)}, as seen at the {request.vantage}. Trace {request.trace_id}. ",
            viewer,
        ),
        lead(request.summary),
        *(_split(request.split) if request.split else []),
        _facts(request, view),
        *(cards.incident_card(one, view) for one in request.incidents),
        *(
            muted(
                f"At the {one.vantage}: {one.outcome}, TTFT {format_seconds(one.ttft_seconds)},"
                f" {format_seconds(one.e2e_seconds)} in all."
            )
            for one in request.views
        ),
        tag("p", found.company_finding),
    )
    draw_timeline(
        [waterfall_figure(found.company, axis), *track_figures(found.tracks, axis)], axis, zooms=False
    )
    omitted = f", without {counted(found.omitted_spans, 'faster span')}" if found.omitted_spans else ""
    others = [
        section("Other requests with this id", muted(f"the slowest first{omitted}")),
        request_table("same id", found.same_id, view, placed=True),
    ]
    company = request_table("company", found.company, view, numbered=True)
    show(
        unfolding("The requests in the waterfall, as a table", "companions", company),
        *(others if found.same_id else []),
    )


def _facts(request: Explanation, view: View) -> Html:
    tokens = " / ".join(
        UNKNOWN if count is None else f"{count:,}" for count in (request.prompt_tokens, request.output_tokens)
    )
    around = between(request.start - _MARGIN, request.end + _MARGIN)
    place = {"name": request.deployment, "replica": request.replica} | around
    on_node = {"node": request.node, "at": rfc3339(request.end.replace(microsecond=0))} | around
    return facts(
        {
            "Status": [status_label(request.outcome, Failure(request.http_status, request.error).code)],
            "End to end": [format_seconds(request.e2e_seconds)],
            "TTFT": [format_seconds(request.ttft_seconds)],
            "TPOT": [
                format_seconds(request.tpot_seconds),
                f"in a batch of {request.batch_size:.1f}" if request.batch_size else "",
            ],
            "Tokens in / out": [tokens, f"{request.cached_tokens:,} cached" if request.cached_tokens else ""],
            "Where": [
                link(place_of(request.deployment, request.replica), view.address.to("deployment", place)),
                link(f"GPUs of {request.node}", view.address.to("gpus", on_node)) if request.node else "",
            ],
            "Tenant": [request.tenant or ""],
        }
    )


def _split(split: Split) -> list[Html]:
    parts = [(title, colour, getattr(split, name)) for name, (title, colour) in _PARTS.items()]
    bar = (
        tag("span", title=title, style=f"--colour: {colour}; flex: {seconds * 1e6:.0f} 0 0")
        for title, colour, seconds in parts
        if seconds > 0
    )
    named = [
        Key(f"{title}: {format_seconds(seconds)}", colour, "area")
        if seconds >= 0
        else Key(f"faster than expected by {format_seconds(-seconds)}", "none", "area")
        for title, colour, seconds in parts
    ]
    return [tag("div", *bar, class_="split"), keys(named)]
