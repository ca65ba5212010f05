"""HTML in which text stays text. Streamlit's own text calls read Markdown, so users' names never go there."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import streamlit as st


class Html(str):
    """Markup that `tag` made. Any other string is escaped."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{pairs}>{content}</{name}>")


def show(*parts: Html) -> None:
    st.html(tag("div", *parts, class_="tg"))


def show_each(parts: Iterable[Html]) -> None:
    """A refresh redraws only those that changed, so what the reader has unfolded stays so."""
    for part in parts:
        show(part)


def badge(text: str, colour: str = "#8a8f98") -> Html:
    return tag("span", text, class_="badge", style=f"--colour: {colour}")


def muted(*children: str) -> Html:
    return tag("div", *children, class_="muted")


def notice(text: str) -> Html:
    return tag("p", text, class_="notice", role="status")


def unfolding(title: str, facts: Mapping[str, Sequence[str]]) -> Html:
    parts = [
        part
        for heading, lines in facts.items()
        if any(lines)
        for part in (tag("dt", heading), tag("dd", *(tag("div", line) for line in lines)))
    ]
    return tag("details", tag("summary", title), tag("dl", *parts))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: range) -> Html:
    def cells(name: str, row: Sequence[str]) -> Html:
        return tag(
            "tr", *(tag(name, cell, class_="number" if at in numeric else "") for at, cell in enumerate(row))
        )

    body = tag("tbody", *(cells("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", cells("th", headings)), body), class_="scrolls")


def load_styles() -> None:
    st.html(Path(__file__).with_name("styles.css"))
