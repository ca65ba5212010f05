"""Latency over time: percentile bands, the heatmap, and sparklines."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import altair as alt

from tailgauge.charts.colours import BLUE, GREY, RED
from tailgauge.charts.figures import (
    BREAKS,
    DASHES,
    Figure,
    Key,
    given,
    latency_unit,
    of,
    svg_source,
    template,
    y_axis,
    y_up_to_top,
)
from tailgauge.charts.time_axis import TimeAxis, incident_layers, tip_layer, to_ms, x
from tailgauge.model.pages.deployment import Band, Heatmap
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import JitterWindow
from tailgauge.model.units import format_seconds

SPARKLINE_PIXELS = (132, 30)


@template
def _bands() -> list[alt.Chart]:
    steps = of("steps").encode(x=x("at"))

    def marked(name: str, shape: str, colour: str) -> Any:
        size = given("min(42, pow(0.8 * width / windows, 2))")
        points = of(name).mark_point(shape=shape, color=colour, filled=True, opacity=1, size=size, yOffset=-7)
        return points.encode(x=x("at"), y=y_up_to_top("p99"))

    return [
        *incident_layers(),
        *(
            steps.mark_area(color=BLUE, opacity=opacity, clip=True, invalid=BREAKS).encode(
                y=y_up_to_top(low), y2=high
            )
            for low, high, opacity in (("p90", "p99", 0.2), ("p50", "p90", 0.45))
        ),
        steps.mark_line(color=BLUE, strokeWidth=2, clip=True, invalid=BREAKS).encode(y=y_up_to_top("p50")),
        of("limits")
        .mark_line(color=RED, strokeWidth=1.3, strokeDash=list(DASHES[1]), clip=True, invalid=BREAKS)
        .encode(x=x("at"), y=y_up_to_top("limit")),
        marked("breaches", "triangle-up", RED),
        marked("unjudged", "square", GREY),
        tip_layer(),
    ]


def bands_figure(title: str, bands: Sequence[Band], limit: float, axis: TimeAxis) -> Figure:
    if not bands:
        return Figure(title, None, note="no request in this range has it")
    highest = max(max(one.seconds.p99, one.limit_seconds or 0) for one in bands)
    (unit, scale), steps, tips = latency_unit(highest), list[dict[str, object]](), []
    marks: dict[Verdict | None, list[dict[str, object]]] = {}
    for band, following in zip(bands, [*bands[1:], None], strict=True):
        start_ms, end_ms = to_ms(max(band.start, axis.start)), to_ms(min(band.end, axis.end))
        row = {name: getattr(band.seconds, name) * scale for name in ("p50", "p90", "p99")}
        lines = [f"{name.upper()}: {format_seconds(value / scale)}" for name, value in row.items()]
        lines += [f"Longest of {band.seconds.count:,}: {format_seconds(band.longest_seconds)}"]
        lines += [f"Tail ratio: {band.verdict.label}"] if band.verdict else []
        tips.append(axis.tips(start_ms, end_ms, lines))
        row["limit"] = (band.limit_seconds or 0) * scale
        steps += [row | {"at": start_ms}, row | {"at": end_ms - 2}]
        if not following or following.start > band.end:
            steps.append(dict.fromkeys(row) | {"at": end_ms - 1})
        marks.setdefault(band.verdict, []).append({"at": (start_ms + end_ms) // 2, "p99": row["p99"]})
    keys = [
        Key("P50", BLUE),
        Key("to P90", BLUE, "area", opacity=0.5),
        Key("to P99", BLUE, "area", opacity=0.22),
    ]
    keys += [Key(f"limit: {limit:g} × P50", RED, dash=1)] * (None not in marks)
    keys += [Key("breached", RED, "triangle")] * (Verdict.BREACHED in marks)
    keys += [Key("too little data", GREY, "square")] * (Verdict.TOO_LITTLE_DATA in marks)
    rows = {
        "steps": steps,
        "limits": [] if None in marks else steps,
        "breaches": marks.get(Verdict.BREACHED, []),
        "unjudged": marks.get(Verdict.TOO_LITTLE_DATA, []),
        "tips": tips,
    }
    windows = (axis.end - axis.start) / (bands[0].end - bands[0].start)
    ranges = {"unit": unit, "bottom": 0, "top": highest * scale * 1.3 or 1, "windows": windows}
    return Figure(title, _bands(260, axis.marks(named=True) | rows, **axis.values, **ranges), keys)


@template
def _heatmap() -> list[alt.Chart]:
    scale = alt.Scale(type="log", domain=given("[bottom, top]"), nice=False)
    y = alt.Y("low:Q", scale=scale, axis=y_axis(values=given("levels"), grid=False))
    opacity = alt.Opacity("strength:Q", scale=None, legend=None)
    cells = of("cells").mark_rect(color=BLUE, clip=True)
    return [
        cells.encode(x=x("start"), x2="end", y=y, y2="high", opacity=opacity, tooltip=alt.Tooltip("tip:N"))
    ]


def heatmap_figure(title: str, heatmap: Heatmap | None, axis: TimeAxis) -> Figure:
    if not heatmap:
        return Figure(title, None, note="no request in this range has it")
    edges, most = heatmap.edges_seconds, max(count for _, _, count in heatmap.cells)
    unit, scale = latency_unit(edges[0] * 10)
    rows = [f"{format_seconds(low)} to {format_seconds(high)}" for low, high in pairwise(edges)]
    times = {start_ms: axis.when(start_ms) for start_ms in {cell[0] for cell in heatmap.cells}}
    cells = [
        {
            "start": start_ms,
            "end": start_ms + heatmap.step_ms,
            "low": edges[row] * scale,
            "high": edges[row + 1] * scale,
            "strength": 0.16 + 0.84 * (math.log(count) / math.log(most + 1)) ** 2,
            "tip": f"{times[start_ms]}\n{rows[row]}: {count:,}",
        }
        for start_ms, row, count in heatmap.cells
    ]
    levels = sorted({float(f"{edge * scale:.2g}") for edge in edges[2::4]})
    ranges = {
        "unit": f"{unit}, log scale",
        "bottom": edges[0] * scale,
        "top": edges[-1] * scale,
        "levels": levels,
    }
    keys = [Key("1", BLUE, "area", opacity=0.16), Key(f"{most:,} in a cell", BLUE, "area")]
    return Figure(title, _heatmap(170, {"cells": cells}, **axis.values, **ranges), keys)


def sparkline(windows: Sequence[JitterWindow], axis: TimeAxis, top_seconds: float | None = None) -> str:
    """An image's source: from P50 up to P99 in each window, on a scale from zero."""
    width, height = SPARKLINE_PIXELS
    known = [(one, one.p50, one.p99) for one in windows if one.p50 is not None and one.p99 is not None]
    top = top_seconds or max((p99 for _, _, p99 in known), default=0) or 1
    shapes = [f'<path d="M0 {height - 0.5}H{width}" stroke="{GREY}" opacity=".4"/>']
    for window, p50, p99 in known:
        left, right = (
            (at - axis.start) / (axis.end - axis.start) * width for at in (window.start, window.end)
        )
        low, high = (height - 1 - seconds / top * (height - 2) for seconds in (p50, p99))
        shapes.append(f'<path d="M{left:.1f} {high:.1f}H{right:.1f}V{low:.1f}H{left:.1f}z" opacity=".35"/>')
        shapes.append(f'<path d="M{left:.1f} {low:.1f}H{right:.1f}" stroke="{BLUE}" stroke-width="1.5"/>')
    return svg_source(width, height, f'<g fill="{BLUE}">{"".join(shapes)}</g>')
