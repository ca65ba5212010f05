"""The bar on every page, and forms that write their choices into the address."""

from collections.abc import Iterable, Mapping
from functools import cache
from zoneinfo import available_timezones

import streamlit as st

from tailgauge_dashboard.parts.markup import Html, link, tag
from tailgauge_dashboard.parts.view import NO_RANGE, RANGE_KEYS, RANGES, Address, View, between

_PAGES = {
    "": "Fleet",
    "deployment": "Deployments",
    "incident": "Incidents",
    "request": "Requests",
    "gpus": "GPUs",
    "sla": "SLA",
    "runs": "Runs",
    "setup": "Set-up",
}


def bar(address: Address, view: View | None, ranged: bool) -> Html:
    # The range around one incident or request is of no use elsewhere.
    carried = NO_RANGE if address.get("id") or address.get("at") else {}
    pages = [
        link(title, address.to(page, carried), aria_current="page" if page == address.page else None)
        for page, title in _PAGES.items()
    ]
    last = None if address.get("from") or address.get("to") else address.get("last")
    ranges = [
        link(
            name,
            address.here(NO_RANGE | {"last": name, "at": None}),
            aria_current="true" if name == last else None,
        )
        for name in RANGES
    ]
    picker = tag(
        "div", *(ranges if ranged else ()), _clock(address, view, ranged) if view else "", class_="ranges"
    )
    return tag(
        "header", tag("nav", tag("strong", "tailgauge"), *pages, aria_label="Pages"), picker, class_="bar"
    )


def form(address: Address, *fields: Html, drop: Iterable[str] = (), stay: bool = True) -> Html:
    """The address keeps whatever the fields do not set, less `drop`."""
    return tag(
        "form",
        *fields,
        action=address.here(dict.fromkeys(drop)),
        class_="choices",
        data_stay="" if stay else None,
    )


def choice(title: str, name: str, options: Mapping[str, str], chosen: str | None) -> Html:
    """What the address holds is shown even if it is not among the options."""
    known = {**options, **({chosen: chosen} if chosen and chosen not in options else {})}
    entries = (
        tag("option", text, value=value, selected="" if value == (chosen or "") else None)
        for value, text in known.items()
    )
    return tag("label", tag("span", title), tag("select", *entries, data_name=name, aria_label=title))


def entry(title: str, name: str, value: str | None, **more: str) -> Html:
    return tag("label", tag("span", title), tag("input", data_name=name, value=value, **more))


def submit(text: str) -> Html:
    return tag("button", text, type="submit")


def _clock(address: Address, view: View, ranged: bool) -> Html:
    zones = dict.fromkeys(filter(None, ["UTC", st.context.timezone, *_zones()]))
    zone = choice("Time zone", "zone", {name: name for name in zones}, view.zone.key)
    exact = between(view.start, view.end)
    # A time on the old zone's clock must stay the same moment.
    pinned = Address(
        address.page,
        {
            **address.parameters,
            **{key: exact[key] or "" for key in ("from", "to") if address.get(key) and view.chosen},
        },
    )
    ends = (
        entry(
            title,
            name,
            f"{at.astimezone(view.zone):%Y-%m-%dT%H:%M}",
            type="datetime-local",
            data_unchanged=exact[name] or "",
        )
        for title, name, at in (("From", "from", view.start), ("To", "to", view.end))
    )
    custom = form(address, *ends, submit("Show"), drop=[*RANGE_KEYS, "at"]) if ranged else ""
    title = f"{view.zone.key.rpartition('/')[2].replace('_', ' ')}{', or a range' * ranged}"
    return tag("details", tag("summary", title), tag("div", form(pinned, zone), custom))


@cache
def _zones() -> list[str]:
    return sorted(name for name in available_timezones() if "/" in name and not name.startswith("Etc/"))
