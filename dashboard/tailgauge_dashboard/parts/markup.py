"""HTML in which text stays text. Streamlit's own text calls read Markdown, so users' names never go there."""

from collections.abc import Mapping, Sequence
from html import escape

import streamlit as st

from tailgauge.charts.colours import GREY

_VOID = ("img", "input")


class Html(str):
    """Markup that `tag` made. Any other string is escaped."""


def tag(element: str, /, *children: str, **attributes: str | None) -> Html:
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{element}{pairs}>" + ("" if element in _VOID else f"{content}</{element}>"))


def show(*parts: str) -> None:
    st.html(tag("div", *parts, class_="tg"))


def link(text: str, address: str, **attributes: str | None) -> Html:
    return tag("a", text, href=address, **attributes)


def badge(text: str, colour: str = GREY) -> Html:
    return tag("span", text, class_="badge", style=f"--colour: {colour}")


def muted(*children: str) -> Html:
    return tag("div", *children, class_="muted")


def lead(*children: str) -> Html:
    return tag("p", *children, class_="lead")


def notice(*children: str) -> Html:
    return tag("p", *children, class_="notice", role="status")


def section(title: str, *beside: str) -> Html:
    return tag("div", tag("h2", title), *beside, class_="section", data_section=title)


def jumps(titles: Mapping[str, str]) -> Html:
    """Buttons that scroll to sections, by their titles."""
    buttons = (tag("button", text, type="button", data_jump=title) for text, title in titles.items())
    return tag("div", *buttons, class_="choices")


def with_code(text: str) -> Html:
    """For our own sentences, which have commands in backticks."""
    return tag("span", *(tag("code", part) if at % 2 else part for at, part in enumerate(text.split("`"))))


def listing(lines: Sequence[str]) -> Html:
    return tag("ul", *(tag("li", line) for line in lines))


def facts(entries: Mapping[str, Sequence[str]]) -> Html:
    """Each is a figure, and then its details."""
    tiles = (
        tag("div", tag("dt", title), tag("dd", lines[0], *map(muted, lines[1:])))
        for title, given in entries.items()
        if (lines := [line for line in given if line])
    )
    return tag("dl", *tiles, class_="facts")


def unfolding(title: str, name: str, *content: str) -> Html:
    """By its `name` it stays open through a refresh."""
    return tag("details", tag("summary", title), *content, data_keep=name)
