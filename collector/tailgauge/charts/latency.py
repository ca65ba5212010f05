"""Charts latency over time: as percentile bands, as a heatmap, and as a sparkline for a table's row."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import altair as alt

from tailgauge.charts.colors import BLUE, GRAY, PURPLE, RED
from tailgauge.charts.figures import (
    BREAK_AT_NULLS,
    DASH_PATTERNS,
    DASHED,
    TOOLTIP,
    ChartFigure,
    ChartTemplate,
    DataRow,
    LegendEntry,
    choose_latency_unit,
    encode_row_color,
    encode_row_opacity,
    encode_y,
    expression,
    make_svg_url,
    make_y_axis,
    use_dataset,
)
from tailgauge.charts.time_axis import (
    TimeAxis,
    encode_time,
    make_incident_layers,
    make_tooltip_layer,
    to_unix_ms,
)
from tailgauge.model.captions import describe_tail_split, label_window_verdict
from tailgauge.model.diagnosis.incidents import Stalls
from tailgauge.model.latency.captions import PercentileName, format_mean, format_percentile
from tailgauge.model.latency.summary import JitterWindow, Percentiles
from tailgauge.model.pages.deployment import Heatmap, PercentileBand
from tailgauge.model.slo.status import Verdict
from tailgauge.model.units import format_seconds

SPARKLINE_WIDTH_PIXELS = 132
SPARKLINE_HEIGHT_PIXELS = 30

_BANDS_HEIGHT_PIXELS = 260
_HEATMAP_HEIGHT_PIXELS = 170
# The bands' axis reaches this many times the highest value, to leave room for the incidents' labels.
_BANDS_HEADROOM_RATIO = 1.3
# The opacity of a heatmap's cell with a single value, which must still be visible.
_MIN_CELL_OPACITY = 0.16
_P50_BOUNDS_OPACITY = 0.3
_P99_BOUNDS_OPACITY = 0.3
_CHARTED_PERCENTILES: tuple[PercentileName, ...] = ("p50", "p90", "p99")
_NOT_MEASURED_NOTE = "no request in this range has it"


@ChartTemplate
def _bands_template() -> list[alt.Chart]:
    """Layers the incidents, the bands, the median or the mean, the limit, and the markers for verdicts."""
    steps = use_dataset("steps").encode(x=encode_time("at"))

    def make_area(dataset: str, low_field: str, high_field: str, color: str, opacity: float) -> Any:
        area = use_dataset(dataset).mark_area(color=color, opacity=opacity, clip=True, invalid=BREAK_AT_NULLS)
        return area.encode(x=encode_time("at"), y=encode_y(low_field), y2=high_field)

    def make_markers(dataset: str, shape: str, color: str) -> Any:
        # A marker shrinks when windows are narrow, so that neighbors do not overlap.
        size = expression("min(42, pow(0.8 * width / windows, 2))")
        markers = use_dataset(dataset).mark_point(
            shape=shape, color=color, filled=True, opacity=1, size=size, yOffset=-7
        )
        return markers.encode(x=encode_time("at"), y=encode_y("p99"))

    median = steps.mark_line(color=BLUE, strokeWidth=2, clip=True, invalid=BREAK_AT_NULLS)
    mean = use_dataset("means").mark_line(color=PURPLE, strokeWidth=2, clip=True, invalid=BREAK_AT_NULLS)
    limit = use_dataset("limits").mark_line(
        color=RED, strokeWidth=1.3, strokeDash=list(DASH_PATTERNS[DASHED]), clip=True, invalid=BREAK_AT_NULLS
    )
    return [
        *make_incident_layers(),
        make_area("bounds", "p99_lower", "p99_upper", GRAY, _P99_BOUNDS_OPACITY),
        make_area("bounds", "p50_lower", "p50_upper", PURPLE, _P50_BOUNDS_OPACITY),
        mean.encode(x=encode_time("at"), y=encode_y("mean")),
        make_area("steps", "p90", "p99", BLUE, opacity=0.2),
        make_area("steps", "p50", "p90", BLUE, opacity=0.45),
        median.encode(y=encode_y("p50")),
        limit.encode(x=encode_time("at"), y=encode_y("limit")),
        make_markers("breaches", "triangle-up", RED),
        make_markers("too_little_data", "square", GRAY),
        make_tooltip_layer(),
    ]


def build_bands_figure(
    title: str, bands: Sequence[PercentileBand], ratio_limit: float, axis: TimeAxis
) -> ChartFigure:
    """Charts P50, P90 and P99 in each window. With verdicts, it adds the limit and its breaches.

    A window that rests on an engine's histogram has its mean, and the ranges in which P50 and P99 lie.
    """
    if not bands:
        return ChartFigure(title, None, note=_NOT_MEASURED_NOTE)
    levels_seconds = [_get_levels_seconds(band) for band in bands]
    highest_seconds = max(level for levels in levels_seconds for level in levels.values() if level < math.inf)
    unit, scale = choose_latency_unit(highest_seconds)
    top = highest_seconds * scale * _BANDS_HEADROOM_RATIO or 1
    # A field that a window lacks is null, which breaks its line.
    no_values = dict.fromkeys(field for levels in levels_seconds for field in levels)
    steps: list[DataRow] = []
    tooltips = []
    markers_by_verdict: dict[Verdict | None, list[DataRow]] = {}
    for band, levels, next_band in zip(bands, levels_seconds, [*bands[1:], None], strict=True):
        start_ms = to_unix_ms(max(band.start, axis.start))
        end_ms = to_unix_ms(min(band.end, axis.end))
        values = no_values | {field: min(level * scale, top) for field, level in levels.items()}
        # Each window is drawn flat. Its points end just before the next window's, to keep them in order.
        steps += [{**values, "at": start_ms}, {**values, "at": end_ms - 2}]
        if not next_band or next_band.start > band.end:
            steps.append({**no_values, "at": end_ms - 1})
        marked_seconds = band.seconds.max_p99 if band.seconds.max_p99 < math.inf else band.seconds.min_p99
        # Most windows from buckets are undecided, and a marker on each would only hide the breaches.
        if band.verdict is not Verdict.TOO_LITTLE_DATA or "p50" in levels:
            marker: DataRow = {"at": (start_ms + end_ms) // 2, "p99": marked_seconds * scale}
            markers_by_verdict.setdefault(band.verdict, []).append(marker)
        tooltips.append(axis.build_tooltip_row(start_ms, end_ms, _describe_band(band)))

    datasets = {
        "steps": steps if "p50" in no_values else [],
        "limits": steps if "limit" in no_values else [],
        "bounds": steps if "p50_lower" in no_values else [],
        "means": steps if "mean" in no_values else [],
        "breaches": markers_by_verdict.get(Verdict.BREACHED, []),
        "too_little_data": markers_by_verdict.get(Verdict.TOO_LITTLE_DATA, []),
        "tooltips": tooltips,
    }
    legend_by_dataset = {
        "steps": [
            LegendEntry("P50", BLUE),
            LegendEntry("to P90", BLUE, "area", opacity=0.5),
            LegendEntry("to P99", BLUE, "area", opacity=0.22),
        ],
        "limits": [LegendEntry(f"limit: {ratio_limit:g} × P50", RED, dash=DASHED)],
        "means": [LegendEntry("mean", PURPLE)],
        "bounds": [
            LegendEntry("P50 lies in here", PURPLE, "area", opacity=_P50_BOUNDS_OPACITY),
            LegendEntry("P99 lies in here", GRAY, "area", opacity=_P99_BOUNDS_OPACITY),
        ],
        "breaches": [LegendEntry("breached", RED, "triangle")],
        "too_little_data": [LegendEntry("too little data", GRAY, "square")],
    }
    spec = _bands_template.fill(
        _BANDS_HEIGHT_PIXELS,
        axis.build_incident_datasets(with_labels=True) | datasets,
        y_title=unit,
        **axis.parameters,
        bottom=0,
        top=top,
        windows=(axis.end - axis.start) / (bands[0].end - bands[0].start),
    )
    legend = [entry for name, entries in legend_by_dataset.items() if datasets[name] for entry in entries]
    return ChartFigure(title, spec, legend)


def _get_levels_seconds(band: PercentileBand) -> dict[str, float]:
    """Returns the heights that are drawn for a window, by their fields. A bound may be infinite."""
    latency = band.seconds
    if isinstance(latency, Percentiles):
        limit = {} if band.limit_seconds is None else {"limit": band.limit_seconds}
        return {"p50": latency.p50, "p90": latency.p90, "p99": latency.p99, **limit}
    levels = {"mean": latency.mean}
    if latency.has_bounds:
        for name, bounds in (("p50", latency.p50), ("p99", latency.p99)):
            levels[f"{name}_lower"] = bounds.lower
            levels[f"{name}_upper"] = math.inf if bounds.upper is None else bounds.upper
    return levels


def _describe_band(band: PercentileBand) -> list[str]:
    lines = [f"{name.upper()}: {format_percentile(band.seconds, name)}" for name in _CHARTED_PERCENTILES]
    if band.longest_seconds is None:
        lines.insert(0, f"Mean of {band.seconds.count:,}: {format_mean(band.seconds)}")
    else:
        lines.append(f"Longest of {band.seconds.count:,}: {format_seconds(band.longest_seconds)}")
    if band.verdict:
        lines.append(f"Tail ratio: {label_window_verdict(band.verdict, band.seconds)}")
    if band.tail:
        lines.append(f"Of the tail: {describe_tail_split(band.tail)}")
    return lines


@ChartTemplate
def _heatmap_template() -> list[alt.Chart]:
    scale = alt.Scale(type="log", domain=expression("[bottom, top]"), nice=False)
    y = alt.Y("low:Q", scale=scale, axis=make_y_axis(values=expression("levels"), grid=False))
    cells = (
        use_dataset("cells")
        .mark_rect(clip=True)
        .encode(
            x=encode_time("start"),
            x2="end",
            y=y,
            y2="high",
            color=encode_row_color(),
            opacity=encode_row_opacity(),
            tooltip=TOOLTIP,
        )
    )
    bands, strip, _, rollouts, _ = make_incident_layers()  # Labels would hide the longest values.
    return [bands, strip, cells, rollouts]


def build_stall_heatmap_figure(heatmap: Heatmap, stalls: Stalls, axis: TimeAxis) -> ChartFigure:
    """Charts the token gaps around a jitter incident, with those that may be its stalls in a strong color."""
    # Stalls differ in length, so the line is drawn halfway between an ordinary gap and a typical stalled one.
    long_from_seconds = stalls.ordinary_gap_seconds + stalls.mean_seconds / 2
    return build_heatmap_figure("Token gaps: every value", heatmap, axis, long_from_seconds)


def build_heatmap_figure(
    title: str, heatmap: Heatmap | None, axis: TimeAxis, long_from_seconds: float = math.inf
) -> ChartFigure:
    """Charts every value by its time and size. A cell is darker the more values it holds.

    With `long_from_seconds`, the rows from there up stand out however few values they hold, and the incidents
    are shaded.
    """
    if not heatmap:
        return ChartFigure(title, None, note=_NOT_MEASURED_NOTE)
    edges_seconds = heatmap.edges_seconds
    max_count = max(count for _, _, count in heatmap.cells)
    # On a log scale the small values matter too, so the unit goes by the lowest decade.
    unit, scale = choose_latency_unit(edges_seconds[0] * 10)
    row_labels = heatmap.bucket_labels or [
        f"{format_seconds(low)} to {format_seconds(high)}" for low, high in pairwise(edges_seconds)
    ]
    starts_ms = {start_ms for start_ms, _, _ in heatmap.cells}
    time_labels = {start_ms: axis.format_time(start_ms) for start_ms in starts_ms}
    first_long_row = bisect_left(edges_seconds, long_from_seconds)
    cells = [
        {
            "start": start_ms,
            "end": start_ms + heatmap.step_ms,
            "low": edges_seconds[row] * scale,
            "high": edges_seconds[row + 1] * scale,
            "color": PURPLE if row >= first_long_row else BLUE,
            "opacity": 1 if row >= first_long_row else _compute_cell_opacity(count, max_count),
            "tip": f"{time_labels[start_ms]}\n{row_labels[row]}: {count:,}",
        }
        for start_ms, row, count in heatmap.cells
    ]
    # A few of the edges get a label, rounded to two significant digits.
    labeled_edges = edges_seconds[2::4]
    if heatmap.bucket_labels:
        labeled_edges = edges_seconds[1:-1][:: len(edges_seconds) // 6 + 1] or edges_seconds
    labeled_levels = sorted({float(f"{edge * scale:.2g}") for edge in labeled_edges})
    shading = axis.build_incident_datasets(with_labels=False) if long_from_seconds < math.inf else {}
    spec = _heatmap_template.fill(
        _HEATMAP_HEIGHT_PIXELS,
        shading | {"cells": cells},
        y_title=f"{unit}, log scale",
        **axis.parameters,
        bottom=edges_seconds[0] * scale,
        top=edges_seconds[-1] * scale,
        levels=labeled_levels,
    )
    legend = [
        LegendEntry("1", BLUE, "area", opacity=_MIN_CELL_OPACITY),
        LegendEntry(f"{max_count:,} in a cell", BLUE, "area"),
    ]
    if first_long_row < len(row_labels):
        legend.append(
            LegendEntry(f"any over {format_seconds(edges_seconds[first_long_row])}", PURPLE, "area")
        )
    return ChartFigure(title, spec, legend)


def _compute_cell_opacity(count: int, max_count: int) -> float:
    """Grows with the logarithm of the count, so that rare values show beside common ones."""
    return _MIN_CELL_OPACITY + (1 - _MIN_CELL_OPACITY) * (math.log(count) / math.log(max_count + 1)) ** 2


def make_sparkline_url(
    windows: Sequence[JitterWindow], axis: TimeAxis, top_seconds: float | None = None
) -> str:
    """Returns the URL of a small image with a bar from P50 up to P99 for each window.

    A window from an engine's histogram has a line at its mean, and a bar over all that P50 and P99 can be.
    The scale runs from zero to `top_seconds`, or by default to the highest bar.
    """
    width = SPARKLINE_WIDTH_PIXELS
    height = SPARKLINE_HEIGHT_PIXELS
    top = top_seconds or find_sparkline_top_seconds(windows) or 1
    shapes = [f'<path d="M0 {height - 0.5}H{width}" stroke="{GRAY}" opacity=".4"/>']  # The zero line.
    for window in windows:
        if not (levels := _get_sparkline_levels_seconds(window)):
            continue
        left = (window.start - axis.start) / (axis.end - axis.start) * width
        right = (window.end - axis.start) / (axis.end - axis.start) * width
        low_y, line_y, high_y = (height - 1 - min(level / top, 1) * (height - 2) for level in levels)
        color = PURPLE if window.bounds else BLUE
        outline = f"M{left:.1f} {high_y:.1f}H{right:.1f}V{low_y:.1f}H{left:.1f}z"
        shapes += [
            f'<path d="{outline}" fill="{color}" opacity=".35"/>',
            f'<path d="M{left:.1f} {line_y:.1f}H{right:.1f}" stroke="{color}" stroke-width="1.5"/>',
        ]
    return make_svg_url(width, height, "".join(shapes))


def find_sparkline_top_seconds(windows: Iterable[JitterWindow]) -> float:
    """Returns the highest point that a sparkline of these windows has to show."""
    levels = (level for window in windows for level in _get_sparkline_levels_seconds(window))
    return max((level for level in levels if level < math.inf), default=0)


def _get_sparkline_levels_seconds(window: JitterWindow) -> tuple[float, ...]:
    """Returns the bottom of a window's bar, its line and its top, or nothing if it has no values."""
    if bounds := window.bounds:
        return (bounds.p50.lower, bounds.mean, bounds.max_p99) if bounds.has_bounds else (bounds.mean,) * 3
    return () if window.p50 is None or window.p99 is None else (window.p50, window.p50, window.p99)
