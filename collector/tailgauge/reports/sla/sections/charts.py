"""Builds the report's two charts as Vega-Lite specifications: attainment by day, and latency by day.

A chart has one small panel for each objective or metric. Users' names may be long or in any script, so only
plain ones appear inside a chart, and the text around it says whose it is.
"""

import math
import re
from collections.abc import Sequence
from datetime import date
from typing import Any

import altair as alt

from tailgauge.charts.colors import VERDICT_COLORS
from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.sla import ReportedDeployment, ReportedObjective, TrafficSummary
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import Verdict
from tailgauge.reports.sla.blocks import ChartBlock

LATENCY_LABELS = {
    LatencyMetric.TTFT: "TTFT",
    LatencyMetric.TPOT: "TPOT",
    LatencyMetric.TOKEN_GAP: "Token gap",
    LatencyMetric.E2E: "End to end",
}

_CHART_WIDTH_PIXELS = 720
_Y_AXIS_WIDTH_PIXELS = 46
_PANEL_SPACING_PIXELS = 12
_ATTAINMENT_HEIGHT_PIXELS = 92
_LATENCY_HEIGHT_PIXELS = 88
_FONT = "Noto Sans, Liberation Sans, Helvetica, Arial, sans-serif"
_TEXT_COLOR = "#1c2127"
_MUTED_COLOR = "#5b636e"
_LINE_COLOR = "#b4bac2"
_GRID_COLOR = "#e3e6ea"
_PERCENTILE_COLORS = {"P99": "#0072b2", "P50": "#e69f00"}
_VERDICT_SHAPES = {
    Verdict.MET: "circle",
    Verdict.BREACHED: "triangle-down",
    Verdict.TOO_LITTLE_DATA: "square",
}
_DAYS_PER_WEEK = 7
# With more days than this, panels are wider and their points smaller.
_MAX_DAYS_IN_NARROW_PANEL = 21
# A latency panel is in milliseconds if every day's P99 is below this, and otherwise in seconds.
_MAX_SECONDS_SHOWN_AS_MS = 2
# A name like this is sure to fit above its panel, and to be in the font.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9 ._-]{1,24}")
# This leaves a gap in a line at a day without data, and still shows that day on the axis.
_BREAK_AT_MISSING_DAYS: Any = "break-paths-show-domains"


def build_attainment_chart(
    numbered_objectives: Sequence[tuple[int, ReportedObjective]], days: Sequence[date]
) -> ChartBlock | None:
    """Returns a chart of each objective's daily attainment against its target, or None without any data."""
    panels = []
    rows: list[dict[str, Any]] = []
    for number, objective in numbered_objectives:
        attainments = {
            entry.day: entry
            for entry in objective.days
            if entry.attainment_ratio is not None or entry.attainment_bounds
        }
        if not attainments:
            continue
        is_plain = _PLAIN_NAME.fullmatch(objective.objective)
        panel = f"{number}. {objective.objective}" if is_plain else f"Objective {number}"
        panels.append(panel)
        for day in days:
            attainment = attainments.get(day)
            low, high = (attainment and attainment.attainment_bounds) or (None, None)
            rows.append(
                {
                    "panel": panel,
                    "day": str(day),
                    "target": objective.target_ratio,
                    "value": attainment.attainment_ratio if attainment else None,
                    "low": low,
                    "high": high,
                    "verdict": attainment.verdict.label if attainment else None,
                }
            )
    if not rows:
        return None

    columns = _count_attainment_columns(len(panels), len(days))
    y_axis = alt.Y(
        "value:Q",
        axis=alt.Axis(format=".4~%", tickCount=3),
        scale=alt.Scale(zero=False, nice=False, padding=8),
    )
    base = alt.Chart().encode(x=_build_day_axis(days, columns), y=y_axis)
    labels = [verdict.label for verdict in Verdict]
    color_scale = alt.Scale(domain=labels, range=[VERDICT_COLORS[verdict] for verdict in Verdict])
    shape_scale = alt.Scale(domain=labels, range=[_VERDICT_SHAPES[verdict] for verdict in Verdict])
    point_size = 16 if len(days) > _MAX_DAYS_IN_NARROW_PANEL else 48
    layers = [
        alt.Chart().mark_rule(strokeDash=[4, 3], color=_MUTED_COLOR).encode(y="max(target):Q"),
        base.mark_line(color=_LINE_COLOR, strokeWidth=1.2, invalid=_BREAK_AT_MISSING_DAYS),
        base.mark_point(filled=True, opacity=1, size=point_size).encode(
            color=alt.Color("verdict:N", scale=color_scale), shape=alt.Shape("verdict:N", scale=shape_scale)
        ),
    ]
    caption = "Attainment by day. The dashed line is the target, and a day without data is a gap."
    if any(row["low"] is not None for row in rows):
        layers.append(
            _mark_bounds(base, y_axis, math.sqrt(point_size)).encode(
                color=alt.Color("verdict:N", scale=color_scale)
            )
        )
        caption += " A bar spans the bounds."
    return ChartBlock(caption, _build_panel_spec(layers, rows, panels, columns, _ATTAINMENT_HEIGHT_PIXELS))


def build_latency_chart(
    deployment: ReportedDeployment, days: Sequence[date], previous_period: str
) -> ChartBlock | None:
    """Returns a chart of a deployment's daily P50 and P99 of each metric, or None without any data.

    `previous_period` is what the caption calls the range before, such as "Last week".
    """
    rows = [row for metric in LATENCY_LABELS for row in _list_latency_rows(deployment, metric, days)]
    if not rows:
        return None
    panels = list(dict.fromkeys(row["panel"] for row in rows))
    has_many_days = len(days) > _MAX_DAYS_IN_NARROW_PANEL
    columns = min(len(panels), 2 if has_many_days else 4)

    color_scale = alt.Scale(domain=list(_PERCENTILE_COLORS), range=list(_PERCENTILE_COLORS.values()))
    colored = alt.Chart().encode(color=alt.Color("line:N", scale=color_scale))
    y_axis = alt.Y("value:Q", axis=alt.Axis(tickCount=3), scale=alt.Scale(nice=3))
    base = colored.encode(x=_build_day_axis(days, columns), y=y_axis)
    layers = [
        colored.mark_rule(strokeDash=[4, 3], opacity=0.8).encode(y="max(before):Q"),
        base.mark_line(strokeWidth=1.5, invalid=_BREAK_AT_MISSING_DAYS),
        # The dots keep a day visible that has no data on either side.
        base.mark_circle(size=7 if has_many_days else 20, opacity=1),
    ]
    caption = "P50 and P99 by day."
    if any(row["low"] is not None for row in rows):
        # P50 is drawn last and thinner, since both may lie in the same bucket.
        for line, width_pixels in (("P99", 7), ("P50", 3)):
            bars = _mark_bounds(base, y_axis, width_pixels / 2 if has_many_days else width_pixels)
            layers.append(bars.transform_filter(alt.datum.line == line))
        caption += " A bar spans the bounds. If there is no upper one, it marks the lower."
    if any(row["before"] for row in rows):
        caption += f" Dashed lines: {previous_period.lower()}."
    spec = _build_panel_spec(layers, rows, panels, columns, _LATENCY_HEIGHT_PIXELS)
    # A week's table is short enough to stay on the page of its chart.
    return ChartBlock(caption, spec, keeps_with_next=len(days) <= _DAYS_PER_WEEK)


def count_panel_rows(objective_count: int, day_count: int) -> int:
    """Returns how many rows of panels the attainment chart needs for this many objectives."""
    return math.ceil(objective_count / _count_attainment_columns(objective_count, day_count))


def _mark_bounds(base: alt.Chart, y_axis: alt.Y, width_pixels: float) -> alt.Chart:
    """Returns a layer with a bar from `low` to `high`. Round ends keep it visible if the two are equal."""
    low_axis = y_axis.copy()
    low_axis["shorthand"] = "low:Q"
    bars: alt.Chart = base.mark_rule(strokeWidth=width_pixels, strokeCap="round").encode(
        y=low_axis, y2="high:Q"
    )
    return bars


def _count_attainment_columns(objective_count: int, day_count: int) -> int:
    # Four panels make a square, instead of a row of three and a single one.
    max_columns = 2 if objective_count == 4 or day_count > _MAX_DAYS_IN_NARROW_PANEL else 3
    return min(max(objective_count, 1), max_columns)


def _list_latency_rows(
    deployment: ReportedDeployment, metric: LatencyMetric, days: Sequence[date]
) -> list[dict[str, Any]]:
    """Returns the data of one metric's panel, or no rows if the metric was never measured."""
    traffic_by_day = {traffic.day: traffic for traffic in deployment.days}
    figures = {
        (line, day): _get_percentile(traffic_by_day.get(day), metric, line)
        for line in _PERCENTILE_COLORS
        for day in days
    }
    known = [figure for figure in figures.values() if figure is not None]
    if not known:
        return []
    max_seconds = max(
        (figure.upper or figure.lower) if isinstance(figure, Bounds) else figure for figure in known
    )
    unit, factor = ("ms", 1000) if max_seconds < _MAX_SECONDS_SHOWN_AS_MS else ("s", 1)
    rows = []
    for (line, day), figure in figures.items():
        before = _get_percentile(deployment.previous, metric, line)
        seconds = {
            "value": None if isinstance(figure, Bounds) else figure,
            "low": figure.lower if isinstance(figure, Bounds) else None,
            "high": figure.upper or figure.lower if isinstance(figure, Bounds) else None,
            "before": None if isinstance(before, Bounds) else before,
        }
        amounts = {name: value and value * factor for name, value in seconds.items()}
        rows.append({"panel": f"{LATENCY_LABELS[metric]}, {unit}", "day": str(day), "line": line, **amounts})
    return rows


def _get_percentile(
    traffic: TrafficSummary | None, metric: LatencyMetric, name: str
) -> float | Bounds | None:
    """Returns a percentile such as "P99" in seconds, or its bounds, or None if nothing is known of it."""
    figure: float | Bounds | None = getattr(traffic and traffic.get_latency(metric), name.lower(), None)
    return None if figure == Bounds(lower=0, upper=None) else figure


def _build_day_axis(days: Sequence[date], columns: int) -> alt.X:
    """Returns an axis of days, with only as many labels as a panel has room for."""
    is_narrow = columns >= 3
    fits_in_week = len(days) <= _DAYS_PER_WEEK
    max_labels = 3 if is_narrow and not fits_in_week else 7
    labeled_days = [str(day) for day in days][:: math.ceil(len(days) / max_labels)]
    # The days are already local dates, so they are formatted as UTC to keep any zone from moving them.
    if is_narrow and fits_in_week:
        label_expression = "slice(utcFormat(toDate(datum.value), '%a'), 0, 2)"  # Such as "Mo".
    else:
        label_expression = "utcFormat(toDate(datum.value), '%-d %b')"  # Such as "19 Oct".
    axis = alt.Axis(
        values=labeled_days, labelExpr=label_expression, labelAngle=0, grid=False, labelOverlap=False
    )
    return alt.X("day:O", axis=axis, scale=alt.Scale(type="point", padding=0.5))


def _build_panel_spec(
    layers: Sequence[Any], rows: list[dict[str, Any]], panels: list[str], columns: int, height_pixels: int
) -> dict[str, Any]:
    """Returns the specification that repeats the layers in a grid, once for each value of `panel`."""
    header = alt.Header(
        title=None, labelAnchor="start", labelFontWeight=600, labelColor=_TEXT_COLOR, labelPadding=6
    )
    column_width_pixels = (_CHART_WIDTH_PIXELS + _PANEL_SPACING_PIXELS) // columns
    width_pixels = column_width_pixels - _Y_AXIS_WIDTH_PIXELS - _PANEL_SPACING_PIXELS
    chart = (
        alt.layer(*layers, data=alt.NamedData("rows"), width=width_pixels, height=height_pixels)
        .facet(
            alt.Facet("panel:N", sort=panels, header=header), columns=columns, spacing=_PANEL_SPACING_PIXELS
        )
        .resolve_scale(y="independent")
        .resolve_axis(x="independent")
    )
    label_style = {"labelColor": _MUTED_COLOR, "labelFontSize": 10.5, "title": None}
    axis_style = {
        "gridColor": _GRID_COLOR,
        "domainColor": _LINE_COLOR,
        "tickColor": _LINE_COLOR,
        "tickSize": 3,
    }
    config = {
        "font": _FONT,
        "aria": False,
        "padding": {"left": 0, "right": 6, "top": 2, "bottom": 2},
        "view": {"stroke": None},
        "header": {"labelFontSize": 11.5},
        "axis": label_style | axis_style,
        "axisY": {
            "domain": False,
            "ticks": False,
            "labelFlush": True,
            "labelPadding": 5,
            "minExtent": _Y_AXIS_WIDTH_PIXELS,
        },
        "legend": label_style | {"orient": "bottom", "offset": 8, "symbolSize": 50},
    }
    # The data is added afterwards, because Altair would check every row against its schema.
    return dict(chart.to_dict(validate=False)) | {"config": config, "datasets": {"rows": rows}}
