"""What every page does: reach the collector, settle the time range, refresh, and fail in words."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import urlencode

import streamlit as st

from tailgauge.client import DEFAULT_URL, URL_VARIABLE, Client
from tailgauge.model.summary import Catalog
from tailgauge.model.times import parse_rfc3339, rfc3339
from tailgauge.model.units import format_duration
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.markup import Html, muted, notice, show, tag

SILENT_AFTER = timedelta(minutes=2)

_RANGES = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "6h": timedelta(hours=6),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
}
_DEFAULT_RANGE = "1h"
_REFRESH_SECONDS = 10
_ANALYSIS_LATE_AFTER = timedelta(minutes=2)


@dataclass(frozen=True)
class View:
    client: Client
    catalog: Catalog
    start: datetime
    end: datetime
    live: bool  # The range ends now.
    range_parameters: dict[str, str]

    def heading(self, *title: str) -> Html:
        same_day = self.start.date() == self.end.date()
        end = f"{self.end:%H:%M:%S}" if same_day else f"{self.end:%Y-%m-%d %H:%M:%S}"
        refresh = f", refreshed every {_REFRESH_SECONDS} s" if self.live else ""
        return tag("div", tag("h1", *title), muted(f"{self.start:%Y-%m-%d %H:%M:%S} to {end} UTC{refresh}"))

    def ago(self, moment: datetime) -> str:
        seconds = (self.catalog.now - moment).total_seconds()
        return f"{format_duration(seconds)} ago" if seconds >= 0 else f"{format_duration(-seconds)} from now"


def deployment_link(text: str, deployment: str, parameters: dict[str, str]) -> Html:
    return tag("a", text, href=f"deployment?{urlencode({'name': deployment} | parameters)}", target="_self")


def between(start: datetime, end: datetime) -> dict[str, str]:
    return {"from": rfc3339(start.replace(microsecond=0)), "to": rfc3339(end.replace(microsecond=0))}


@st.cache_resource
def collector() -> Client:
    return Client(os.environ.get(URL_VARIABLE, DEFAULT_URL))


def run_page(draw: Callable[[View], None], deployment: str | None = None) -> None:
    @st.fragment(run_every=None if "to" in st.query_params else _REFRESH_SECONDS)
    def refreshed() -> None:
        try:
            draw(_view(deployment))
        except TailgaugeError as error:
            show(tag("h1", "No data to show"), notice(f"Nothing can be judged right now: {error}"))

    _range_picker()
    refreshed()


def _range_picker() -> None:
    def pick() -> None:
        st.query_params.pop("from", None)
        st.query_params.pop("to", None)
        st.query_params["last"] = st.session_state["range"] or _DEFAULT_RANGE

    chosen = st.query_params.get("last")
    st.session_state["range"] = chosen if chosen in _RANGES else None
    st.segmented_control(
        "Time range", list(_RANGES), key="range", on_change=pick, label_visibility="collapsed"
    )


def _view(deployment: str | None) -> View:
    catalog, parameters = collector().catalog(), st.query_params
    now = catalog.now
    if now - catalog.analysed_until > _ANALYSIS_LATE_AFTER:
        behind = format_duration((now - catalog.analysed_until).total_seconds())
        show(notice(f"The analysis is {behind} behind, so recent incidents may be missing."))
    if "from" in parameters or "to" in parameters:
        try:
            start = parse_rfc3339(parameters.get("from", ""), "from")
            end = parse_rfc3339(parameters["to"], "to") if "to" in parameters else now
            if start >= end:
                raise TailgaugeError("'from' must be earlier than 'to'")
            kept = {key: parameters[key] for key in ("from", "to") if key in parameters}
            return View(collector(), catalog, start, end, "to" not in parameters, kept)
        except TailgaugeError as error:
            show(notice(f"The time range in this link was ignored: {error}"))
    if (chosen := parameters.get("last", "")) in _RANGES:
        return View(collector(), catalog, now - _RANGES[chosen], now, True, {"last": chosen})
    return _default_view(catalog, deployment)


def _default_view(catalog: Catalog, deployment: str | None) -> View:
    """The last hour, narrowed to its data. If it has none, the latest hour that has."""
    known = [one for one in catalog.deployments if deployment in (None, one.name)]
    now, length = catalog.now, _RANGES[_DEFAULT_RANGE]
    live = not known or any(one.first_request < now and one.last_request > now - length for one in known)
    end = now if live else max(one.last_request for one in known) + timedelta(seconds=1)
    first = min((one.first_request for one in known), default=end - length)
    view = View(collector(), catalog, max(end - length, first - timedelta(seconds=30)), end, live, {})
    if not live:
        show(
            notice(f"No request has ended in the last hour. These are the latest on record, {view.ago(end)}.")
        )
    return view
