"""The certificate's charts. No name that a user or a server gave enters them."""

from collections.abc import Sequence
from typing import Any

from tailgauge.charts.colours import VERDICT_COLOURS
from tailgauge.model.certificate_captions import METRICS
from tailgauge.model.certificates import Certificate, Level
from tailgauge.model.objectives import Latency, Objective
from tailgauge.model.standings import Verdict
from tailgauge.reports.sla.blocks import Figure

Spec = dict[str, Any]

_INK, _MUTED, _RULE, _LINE = "#1c2127", "#5b636e", "#e3e6ea", "#b4bac2"
_COLOURS = ("#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#1c2127", "#8a8f98")
_SHAPES = {Verdict.MET: "circle", Verdict.BREACHED: "triangle-down", Verdict.TOO_LITTLE_DATA: "square"}
_TEXT = {"labelColor": _MUTED, "labelFontSize": 11, "titleColor": _MUTED, "titleFontWeight": 400}
_CONFIG = {
    "font": "Noto Sans, Liberation Sans, Helvetica, Arial, sans-serif",
    "aria": False,
    "view": {"stroke": None},
    "title": {"anchor": "start", "color": _INK, "fontSize": 12, "fontWeight": 600},
    "axis": _TEXT | {"gridColor": _RULE, "domainColor": _LINE, "tickColor": _LINE},
    "axisY": {"domain": False, "ticks": False, "minExtent": 44, "tickCount": 4},
    "legend": _TEXT | {"orient": "bottom", "title": None, "columnPadding": 24, "padding": 6},
}
_WIDE_RANGE = 30  # Beyond this ratio, a linear axis would flatten the lower loads.


def figures(certificate: Certificate) -> list[Figure]:
    levels = [level for level in certificate.levels if level.requests]
    if not levels:
        return []
    axes = _Axes(levels)
    rates = [
        axes.panel("Throughput, output tokens a second", axes.rows("output_tokens_per_second")),
        axes.panel("Goodput, requests a second", axes.rows("goodput_per_second")),
    ]
    latencies = []
    for field, label in METRICS.items():
        percentiles = ["P99"] if axes.has_lines else ["P99", "P50"]
        rows = [row for name in percentiles for row in axes.rows(field, name)]
        scale = 1000 if all(row["value"] < 2 for row in rows) else 1
        limits = [scale * one for one in _limits_seconds(certificate.settings.objectives, field)]
        title = f"{label}{' P99' if axes.has_lines else ''}, {'ms' if scale > 1 else 's'}"
        scaled = [row | {"value": row["value"] * scale} for row in rows]
        latencies.append(axes.panel(title, scaled, limits, may_be_log=True))
    captions = (
        "What each load delivered. A mark shows the level's verdict.",
        "Latency of successful requests. A dashed line is an objective's limit.",
    )
    return [
        Figure(caption, {"concat": shown, "columns": 2, "spacing": 22, "config": _CONFIG})
        for caption, panels in zip(captions, (rates, latencies), strict=True)
        if (shown := [panel for panel in panels if panel])
    ]


def _limits_seconds(objectives: Sequence[Objective], field: str) -> set[float]:
    metric = Latency(field.removesuffix("_seconds"))
    return {one.limits_seconds[metric] for one in objectives if metric in one.limits_seconds}


class _Axes:
    """Load runs along x, with a line for each prompt length. With one load, the lengths run along x."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self._levels = levels
        has_lengths = len({level.load.prompt_tokens for level in levels}) > 1
        self._by_length = has_lengths and len({level.load.amount for level in levels}) == 1
        self.has_lines = has_lengths and not self._by_length
        load_title = "Streams" if levels[0].load.concurrency else "Requests offered a second"
        self._title = "Prompt tokens" if self._by_length else load_title

    def rows(self, field: str, percentile: str | None = None) -> list[Spec]:
        return [
            {
                "x": self._x(level),
                "value": getattr(found, percentile.lower()) if percentile else found,
                "line": f"prompts of {level.load.prompt_tokens}" if self.has_lines else percentile,
                "verdict": None if percentile else level.verdict.label,
            }
            for level in self._levels
            if (found := getattr(level, field)) is not None
        ]

    def panel(
        self, title: str, rows: list[Spec], limits: Sequence[float] = (), may_be_log: bool = False
    ) -> Spec | None:
        if not rows:
            return None
        values = [*(row["value"] for row in rows), *limits]
        is_log = may_be_log and max(values) > _WIDE_RANGE * min(values) > 0
        y: Spec = {"field": "value", "type": "quantitative", "title": None, "axis": {"format": ",~r"}}
        y["scale"] = {"type": "log"} if is_log else {"zero": True}
        x = {
            "field": "x",
            "type": "ordinal",
            "title": self._title,
            "scale": {"type": "point", "domain": sorted(set(map(self._x, self._levels))), "padding": 0.3},
            "axis": {"labelAngle": 0, "labelOverlap": True},
        }
        place: Spec = {"x": x, "y": y}
        line: Spec = {"mark": {"type": "line", "strokeWidth": 1.6, "color": _LINE}, "encoding": place}
        if names := [name for name in dict.fromkeys(row["line"] for row in rows) if name]:
            scale = {"domain": names, "range": list(_COLOURS)}
            line["encoding"] = place | {"color": {"field": "line", "type": "nominal", "scale": scale}}
        points: Spec = {"mark": {"type": "point", "filled": True, "opacity": 1, "size": 70}}
        if rows[0]["verdict"]:
            verdicts = {"field": "verdict", "type": "nominal"}
            domain = [one.label for one in Verdict]
            points["encoding"] = place | {
                "fill": verdicts
                | {"scale": {"domain": domain, "range": [VERDICT_COLOURS[one] for one in Verdict]}},
                "shape": verdicts | {"scale": {"domain": domain, "range": [_SHAPES[one] for one in Verdict]}},
            }
        else:
            points["mark"]["size"] = 30
            points["encoding"] = place | {"color": line["encoding"]["color"]}
        rules = {
            "data": {"values": [{"value": limit} for limit in limits]},
            "mark": {"type": "rule", "strokeDash": [4, 3], "color": _MUTED},
            "encoding": {"y": y},
        }
        return {
            "title": title + (", log scale" if is_log else ""),
            "width": 350,
            "height": 150,
            "data": {"values": rows},
            "layer": [*([rules] if limits else []), line, points],
        }

    def _x(self, level: Level) -> float:
        return (level.load.prompt_tokens or 0) if self._by_length else level.load.amount
