"""The report's charts. The text around one says whose it is, as only the plainest names enter it."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

import altair as alt

from tailgauge.charts.colours import VERDICT_COLOURS
from tailgauge.model.objectives import Latency
from tailgauge.model.sla_report import ReportedDeployment, ReportedObjective
from tailgauge.model.standings import Verdict
from tailgauge.reports.sla.blocks import Figure

LATENCY_LABELS = {
    Latency.TTFT: "TTFT",
    Latency.TPOT: "TPOT",
    Latency.TOKEN_GAP: "Token gap",
    Latency.E2E: "End to end",
}

_WIDTH_PIXELS = 720
_AXIS_PIXELS = 46
_GAP_PIXELS = 12
_FONT = "Noto Sans, Liberation Sans, Helvetica, Arial, sans-serif"
_INK, _MUTED, _RULE = "#1c2127", "#5b636e", "#e3e6ea"
_PERCENTILE_COLOURS = {"P99": "#0072b2", "P50": "#e69f00"}
_SHAPES = {Verdict.MET: "circle", Verdict.BREACHED: "triangle-down", Verdict.TOO_LITTLE_DATA: "square"}
_MANY_DAYS = 21
_PLAIN_NAME = re.compile(r"[A-Za-z0-9 ._-]{1,24}")  # Sure to fit, and to be in the font.


def attainment_by_day(
    objectives: Sequence[tuple[int, ReportedObjective]], days: Sequence[date]
) -> Figure | None:
    rows, panels = [], []
    for number, objective in objectives:
        by_day = {day.day: day for day in objective.days if day.attainment_ratio is not None}
        if not by_day:
            continue
        is_plain = _PLAIN_NAME.fullmatch(objective.objective)
        panels.append(f"{number}. {objective.objective}" if is_plain else f"Objective {number}")
        for day in days:
            own = by_day.get(day)
            figures = {"value": own and own.attainment_ratio, "verdict": own and own.verdict.label}
            rows.append({"panel": panels[-1], "day": str(day), "target": objective.target_ratio} | figures)
    if not rows:
        return None
    columns = _columns(len(panels), len(days))
    labels = [verdict.label for verdict in Verdict]
    axis, scale = alt.Axis(format=".4~%", tickCount=3), alt.Scale(zero=False, nice=False, padding=8)
    base = alt.Chart().encode(x=_day_axis(days, columns), y=alt.Y("value:Q", axis=axis, scale=scale))
    points = base.mark_point(filled=True, opacity=1, size=16 if len(days) > _MANY_DAYS else 48).encode(
        color=alt.Color(
            "verdict:N", scale=alt.Scale(domain=labels, range=[VERDICT_COLOURS[v] for v in Verdict])
        ),
        shape=alt.Shape("verdict:N", scale=alt.Scale(domain=labels, range=[_SHAPES[v] for v in Verdict])),
    )
    target = alt.Chart().mark_rule(strokeDash=[4, 3], color=_MUTED).encode(y="max(target):Q")
    line = base.mark_line(color="#b4bac2", strokeWidth=1.2, invalid="break-paths-show-domains")
    caption = "Attainment by day. The dashed line is the target, and a day without data is a gap."
    return Figure(caption, _facets([target, line, points], rows, panels, columns, 92))


def percentiles_by_day(deployment: ReportedDeployment, days: Sequence[date], previous: str) -> Figure | None:
    rows, panels, by_day = [], [], {day.day: day for day in deployment.days}
    for latency, label in LATENCY_LABELS.items():
        own = [getattr(by_day.get(day), latency.column, None) for day in days]
        if not any(own):
            continue
        in_ms = max(each.p99 for each in own if each) < 2
        panels.append(f"{label}, {'ms' if in_ms else 's'}")
        before, scale = getattr(deployment.previous, latency.column, None), 1000 if in_ms else 1
        rows += [
            {
                "panel": panels[-1],
                "day": str(day),
                "line": name,
                "value": each and getattr(each, name.lower()) * scale,
                "before": before and getattr(before, name.lower()) * scale,
            }
            for name in _PERCENTILE_COLOURS
            for day, each in zip(days, own, strict=True)
        ]
    if not rows:
        return None
    columns = min(len(panels), 2 if len(days) > _MANY_DAYS else 4)
    scale_of_lines = alt.Scale(domain=list(_PERCENTILE_COLOURS), range=list(_PERCENTILE_COLOURS.values()))
    coloured = alt.Chart().encode(color=alt.Color("line:N", scale=scale_of_lines))
    y = alt.Y("value:Q", axis=alt.Axis(tickCount=3), scale=alt.Scale(nice=3))
    base = coloured.encode(x=_day_axis(days, columns), y=y)
    layers = [
        coloured.mark_rule(strokeDash=[4, 3], opacity=0.8).encode(y="max(before):Q"),
        base.mark_line(strokeWidth=1.5, invalid="break-paths-show-domains"),
        # Dots keep a lone day visible.
        base.mark_circle(size=7 if len(days) > _MANY_DAYS else 20, opacity=1),
    ]
    compared = f" Dashed lines: {previous.lower()}." if any(row["before"] for row in rows) else ""
    return Figure(
        f"P50 and P99 by day.{compared}", _facets(layers, rows, panels, columns, 88), len(days) <= 7
    )


def rows_of_panels(objectives: int, days: int) -> int:
    return -(-objectives // _columns(objectives, days))


def _columns(objectives: int, days: int) -> int:
    return min(max(objectives, 1), 2 if objectives == 4 or days > _MANY_DAYS else 3)


def _day_axis(days: Sequence[date], columns: int) -> alt.X:
    labelled = [str(day) for day in days][:: -(-len(days) // (7 if columns < 3 or len(days) <= 7 else 3))]
    # The days are dates already, so no zone may move them.
    label = "utcFormat(toDate(datum.value), '%-d %b')"
    if len(days) <= 7 and columns > 2:
        label = "slice(utcFormat(toDate(datum.value), '%a'), 0, 2)"
    axis = alt.Axis(values=labelled, labelExpr=label, labelAngle=0, grid=False, labelOverlap=False)
    return alt.X("day:O", axis=axis, scale=alt.Scale(type="point", padding=0.5))


def _facets(
    layers: Sequence[Any], rows: list[dict[str, Any]], panels: list[str], columns: int, height_pixels: int
) -> dict[str, Any]:
    header = alt.Header(title=None, labelAnchor="start", labelFontWeight=600, labelColor=_INK, labelPadding=6)
    width_pixels = (_WIDTH_PIXELS + _GAP_PIXELS) // columns - _AXIS_PIXELS - _GAP_PIXELS
    chart = (
        alt.layer(*layers, data=alt.NamedData("rows"), width=width_pixels, height=height_pixels)
        .facet(alt.Facet("panel:N", sort=panels, header=header), columns=columns, spacing=_GAP_PIXELS)
        .resolve_scale(y="independent")
        .resolve_axis(x="independent")
    )
    text = {"labelColor": _MUTED, "labelFontSize": 10.5, "title": None}
    config = {
        "font": _FONT,
        "aria": False,
        "padding": {"left": 0, "right": 6, "top": 2, "bottom": 2},
        "view": {"stroke": None},
        "header": {"labelFontSize": 11.5},
        "axis": text | {"gridColor": _RULE, "domainColor": "#b4bac2", "tickColor": "#b4bac2", "tickSize": 3},
        "axisY": {
            "domain": False,
            "ticks": False,
            "labelFlush": True,
            "labelPadding": 5,
            "minExtent": _AXIS_PIXELS,
        },
        "legend": text | {"orient": "bottom", "offset": 8, "symbolSize": 50},
    }
    # Added here, since Altair would check every row against its schema.
    return dict(chart.to_dict(validate=False)) | {"config": config, "datasets": {"rows": rows}}
