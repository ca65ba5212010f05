"""Charts on a page, under their titles and keys."""

from collections.abc import Iterable, Sequence

import streamlit as st

from tailgauge.charts.figures import Figure, Key
from tailgauge.charts.latency import SPARKLINE_PIXELS
from tailgauge.charts.time_axis import TimeAxis, to_ms
from tailgauge.charts.tracks import track_figure
from tailgauge.model.tracks import Track
from tailgauge_dashboard.parts.markup import Html, muted, show, tag

_TRACK_PIXELS, _MAIN_PIXELS = 112, 200


def draw_figure(figure: Figure, finding: str = "") -> None:
    title, words = tag("h3", figure.title), tag("p", finding) if finding else ""
    if figure.spec is None:
        show(
            tag(
                "div", title, muted(f"Not measured: {figure.note}.") if figure.note else "", class_="caption"
            ),
            words,
        )
        return
    note = muted(figure.note) if figure.note else ""
    show(tag("div", title, note, keys(figure.keys), class_="caption"), words)
    st.vega_lite_chart(figure.spec, width="stretch")


def draw_timeline(figures: Iterable[Figure], axis: TimeAxis, zooms: bool = True) -> None:
    """On one axis: a line follows the pointer through them all, and dragging zooms."""
    with st.container(key="timeline"):
        span = f"{to_ms(axis.start)} {to_ms(axis.end)}" if zooms else None
        hint = muted("Drag across a chart to zoom in." * zooms)
        show(tag("div", keys(axis.keys), hint, class_="caption hint", data_span=span))
        for figure in figures:
            draw_figure(figure)


def track_figures(tracks: Sequence[Track], axis: TimeAxis, leading: bool = False) -> Iterable[Figure]:
    for place, track in enumerate(tracks):
        is_main = leading and not place
        yield track_figure(track, axis, _MAIN_PIXELS if is_main else _TRACK_PIXELS, named=is_main)


def keys(entries: Sequence[Key]) -> Html:
    return tag(
        "div", *(tag("span", tag("img", src=one.swatch, alt=""), one.label) for one in entries), class_="keys"
    )


def sparkline_image(source: str, words: str) -> Html:
    width, height = map(str, SPARKLINE_PIXELS)
    return tag("img", src=source, alt=words, title=words, width=width, height=height)
