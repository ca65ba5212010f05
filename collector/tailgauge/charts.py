"""Altair charts of one replica, all on the same time axis. Users' names enter them only as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final, NamedTuple

import altair as alt
import pandas as pd

from tailgauge.model.causes import Cause, Kind
from tailgauge.model.incidents import Incident
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, ReplicaTimeline

# From the Okabe-Ito palette, which colour-blind readers can tell apart. A word always goes with a colour.
_KIND_COLOURS = {
    Kind.NEIGHBOR: "#d55e00",
    Kind.SUSPECTED: "#cc79a7",
    Kind.INFRASTRUCTURE: "#0072b2",
    Kind.OWN: "#e69f00",
    Kind.PROVIDER: "#56b4e9",
    Kind.UNKNOWN: "#8a8f98",
}
CAUSE_COLOURS = {cause: _KIND_COLOURS[cause.kind] for cause in Cause}
VERDICT_COLOURS = {Verdict.MET: "#009e73", Verdict.BREACHED: "#d55e00", Verdict.TOO_LITTLE_DATA: "#8a8f98"}
_LINE_COLOURS = ("#2b8cce", "#8a8f98")
_VERDICT_SHAPES = {Verdict.MET: "circle", Verdict.BREACHED: "triangle-up", Verdict.TOO_LITTLE_DATA: "square"}
_AXIS_PIXELS = 58  # The same in every chart, so that their time axes line up.
_LABEL_ROWS = 3
_MAX_LABELS = 9


class Panel(NamedTuple):
    title: str
    unit: str
    scale: float  # From the stored unit to the one shown.
    lines: Mapping[str, str]  # Column: legend.
    why_missing: str
    full_scale: float | None = None


_NO_GPU = "no agent has sent this counter for this replica's GPUs"
LATENCY = Panel(
    "Time per output token (TPOT), observed against expected for its own load",
    "ms",
    1000,
    {"observed_tpot_seconds": "observed", "expected_tpot_seconds": "expected"},
    "no request in this range has been analysed",
)
COUNTERS = (
    Panel("HBM bandwidth", "% of peak", 100, {"hbm_bandwidth_ratio": "HBM bandwidth"}, _NO_GPU, 100),
    Panel(
        "SM occupancy",
        "%",
        100,
        {"sm_occupancy_ratio": "occupancy", "sm_active_ratio": "SMs active"},
        _NO_GPU,
        100,
    ),
    Panel(
        "PCIe traffic",
        "MB/s",
        1e-6,
        {"pcie_rx_bytes_per_second": "into the GPU", "pcie_tx_bytes_per_second": "out of the GPU"},
        _NO_GPU,
    ),
    Panel(
        "Contention",
        "% of time",
        100,
        {
            "runqueue_wait_ratio": "engine waiting for a CPU",
            "foreign_sm_active_ratio": "other processes on its GPU",
        },
        "no agent has seen this replica's processes",
        100,
    ),
    Panel(
        "Requests decoding at once", "requests", 1, {"batch_size": "decoding at once"}, LATENCY.why_missing
    ),
    Panel("Median time to first token (TTFT)", "ms", 1000, {"ttft_seconds": "median"}, LATENCY.why_missing),
)


# Shown only where they were measured, which is on GPUs without GPM and in nvidia-smi's logs.
LOWER_GRADE = (
    Panel(
        "Time with any activity (not bandwidth or occupancy)",
        "% of time",
        100,
        {"gpu_busy_time_ratio": "a kernel running", "memory_busy_time_ratio": "memory in use"},
        "",
        100,
    ),
    Panel(
        "PCIe traffic, in glimpses of 20 ms",
        "MB/s",
        1e-6,
        {"pcie_rx_spot_bytes_per_second": "into the GPU", "pcie_tx_spot_bytes_per_second": "out of the GPU"},
        "",
    ),
)


@dataclass(frozen=True)
class TimeAxis:
    """The range that the charts share, and the incidents that they all mark."""

    start: datetime
    end: datetime
    incidents: Sequence[Incident]

    def x(self, field: str) -> alt.X:
        seconds = (self.end - self.start).total_seconds()
        pattern = "%H:%M:%S" if seconds <= 900 else "%H:%M" if seconds <= 86400 else "%b %d %H:%M"
        scale = alt.Scale(type="utc", domain=[self.start, self.end], nice=False)
        axis = alt.Axis(
            format=pattern, tickCount=8, grid=False, labelOverlap=True, labelFlush=True, labelPadding=4
        )
        return alt.X(field, type="temporal", scale=scale, axis=axis, title=None)

    def marks(self, labelled: bool) -> list[alt.Chart]:
        rows: list[dict[str, Any]] = [
            {
                "start": _ms(max(incident.start, self.start)),
                "end": _ms(min(incident.end or self.end, self.end)),
                "colour": CAUSE_COLOURS[incident.cause],
                "incident": incident.headline,
            }
            for incident in self.incidents
        ]
        if not rows:
            return []
        colour = alt.Color("colour:N", scale=None, legend=None)
        bands = alt.Chart(pd.DataFrame(rows)).mark_rect(opacity=0.18)
        layers = [bands.encode(x=self.x("start"), x2="end:T", color=colour, tooltip=["incident:N"])]
        for position, row in enumerate(rows[-_MAX_LABELS:] if labelled else []):
            # Near the right edge a label runs leftwards from the band's end.
            late = row["start"] > _ms(self.start + (self.end - self.start) * 0.75)
            label = alt.Chart(pd.DataFrame([row])).mark_text(
                align="right" if late else "left",
                baseline="top",
                dx=-3 if late else 3,
                fontWeight="bold",
                limit=260,
            )
            top = alt.value(3 + 14 * (position % _LABEL_ROWS))
            layers.append(
                label.encode(x=self.x("end" if late else "start"), y=top, text="incident:N", color=colour)
            )
        return layers


def panel_chart(panel: Panel, timeline: ReplicaTimeline, step_seconds: int, axis: TimeAxis) -> Any | None:
    """None if nothing was measured: an empty chart would pass for zero."""
    lines = {
        legend: column
        for column, legend in panel.lines.items()
        if any(v is not None for v in timeline.values[column])
    }
    if not lines:
        return None
    step_ms = step_seconds * 1000
    wide = pd.DataFrame(
        {legend: timeline.values[column] for legend, column in lines.items()},
        timeline.time_unix_ms,
        dtype=float,
    )
    # Empty rows break the line where steps are missing.
    wide = wide.reindex(range(timeline.time_unix_ms[0], timeline.time_unix_ms[-1] + 1, step_ms)) * panel.scale
    wide["time"] = wide.index + step_ms // 2
    long = wide.melt("time", var_name="line", value_name="value")
    is_main = panel is LATENCY
    top = panel.full_scale or float(long["value"].max()) * (1.3 if is_main else 1.1) or 1
    positions = [list(panel.lines.values()).index(legend) for legend in lines]
    colours = alt.Scale(domain=list(lines), range=[_LINE_COLOURS[position] for position in positions])
    base = alt.Chart(long).encode(
        x=axis.x("time"),
        y=_y("value", panel.unit, alt.Scale(domain=[0, top], nice=False)),
        color=alt.Color("line:N", scale=colours, legend=_legend() if len(panel.lines) > 1 else None),
    )
    dashes = alt.Scale(domain=list(lines), range=[[4, 3] if position else [1, 0] for position in positions])
    curve = base.mark_line(clip=True, strokeWidth=1.6, invalid="break-paths-filter-domains").encode(
        strokeDash=alt.StrokeDash("line:N", scale=dashes, legend=None)
    )
    # Dots keep a lone step visible, and carry the tooltips.
    dots = base.mark_circle(clip=True, size=5, opacity=1, stroke="transparent", strokeWidth=10).encode(
        tooltip=[
            _utc_tooltip("time"),
            alt.Tooltip("line:N", title="series"),
            alt.Tooltip("value:Q", format=",.1f", title=panel.unit),
        ]
    )
    layers = alt.layer(*axis.marks(labelled=is_main), curve + dots).resolve_scale(color="independent")
    return layers.properties(height=280 if is_main else 125 if len(panel.lines) == 1 else 150)


def tail_ratio_chart(deployment: DeploymentSummary, axis: TimeAxis) -> Any | None:
    rows = []
    for window in deployment.windows:
        start, end = _ms(max(window.start, axis.start)), _ms(min(window.end, axis.end))
        if window.p99_over_p50 is not None:
            figures = {
                "ratio": window.p99_over_p50,
                "verdict": window.verdict.label,
                "requests": window.count,
            }
            rows.append({"start": start, "end": end, "middle": (start + end) // 2} | figures)
    if not rows:
        return None
    frame, limit = pd.DataFrame(rows), deployment.jitter.limit
    y_scale = alt.Scale(domain=[1, 1 + (max(frame["ratio"].max(), limit) - 1) * 1.2], nice=False, zero=False)
    names = [verdict.label for verdict in Verdict]
    base = alt.Chart(frame).encode(
        y=_y("ratio", "P99 ÷ P50", y_scale),
        color=alt.Color(
            "verdict:N",
            scale=alt.Scale(domain=names, range=[VERDICT_COLOURS[v] for v in Verdict]),
            legend=_legend(),
        ),
        tooltip=[_utc_tooltip("start"), "verdict:N", alt.Tooltip("ratio:Q", format=".3f"), "requests:Q"],
    )
    shapes = alt.Shape(
        "verdict:N",
        scale=alt.Scale(domain=names, range=[_VERDICT_SHAPES[v] for v in Verdict]),
        legend=_legend(),
    )
    points = base.mark_point(filled=True, size=55, opacity=1).encode(x=axis.x("middle"), shape=shapes)
    spans = base.mark_rule(opacity=0.6).encode(x=axis.x("start"), x2="end:T")
    at_limit = alt.Chart(pd.DataFrame({"ratio": [limit]})).encode(y=_y("ratio", "P99 ÷ P50", y_scale))
    rule = at_limit.mark_rule(strokeDash=[4, 3], color=_LINE_COLOURS[1])
    label = at_limit.mark_text(text=f"limit {limit:g}", align="left", dx=2, dy=-7, color=_LINE_COLOURS[1])
    layers = alt.layer(*axis.marks(labelled=False), rule, label.encode(x=alt.value(0)), spans + points)
    return layers.resolve_scale(color="independent", shape="independent").properties(height=180)


def token_gap_chart(deployment: DeploymentSummary, axis: TimeAxis) -> Any | None:
    """P50 and P99 of each window. Only a verdict on gaps has them."""
    rows = [
        {
            "start": _ms(max(one.start, axis.start)),
            "end": _ms(min(one.end, axis.end)),
            "line": line,
            "value": seconds * 1000,
        }
        for one in deployment.windows
        for line, seconds in (("P99", one.p99), ("P50", one.p50))
        if seconds is not None and deployment.jitter.basis == "token_gap"
    ]
    if not rows:
        return None
    colours = alt.Scale(domain=["P99", "P50"], range=_LINE_COLOURS[:2])
    steps = (
        alt.Chart(pd.DataFrame(rows))
        .mark_rule(strokeWidth=2.5, strokeCap="round")
        .encode(
            x=axis.x("start"),
            x2="end:T",
            y=_y("value", "ms", alt.Scale(zero=True)),
            color=alt.Color("line:N", scale=colours, legend=_legend()),
            tooltip=[_utc_tooltip("start"), "line:N", alt.Tooltip("value:Q", format=",.1f", title="ms")],
        )
    )
    return (
        alt.layer(*axis.marks(labelled=False), steps)
        .resolve_scale(color="independent")
        .properties(height=180)
    )


def _y(field: str, title: str, scale: alt.Scale) -> alt.Y:
    axis = alt.Axis(minExtent=_AXIS_PIXELS, maxExtent=_AXIS_PIXELS, tickCount=4, titlePadding=0)
    return alt.Y(field, type="quantitative", title=title, scale=scale, axis=axis)


def _legend() -> alt.Legend:
    return alt.Legend(title=None, orient="top", direction="horizontal", labelLimit=260, offset=4, padding=0)


def _utc_tooltip(field: str) -> alt.Tooltip:
    unit: Final = "utcyearmonthdatehoursminutesseconds"
    return alt.Tooltip(field, type="temporal", timeUnit=unit, format="%Y-%m-%d %H:%M:%S", title="UTC")


def _ms(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
